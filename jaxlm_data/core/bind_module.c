/* The extension module, and the checks on every argument that enters the core. */
#include "bind.h"

void repay(Loans *loans) {
  while (loans->count) PyBuffer_Release(&loans->views[--loans->count]);
  free(loans->views);
}

/* Both return false, with an exception set. */
static bool out_of_memory(void) {
  PyErr_NoMemory();
  return false;
}

static bool wrong_type(const char *wanted, const char *given) {
  PyErr_Format(PyExc_TypeError, "The core needs an aligned array of type '%s', not '%s'.", wanted,
               given);
  return false;
}

/* Fills `array` from an object's buffer. bind.h lists the letters. */
static bool borrow(Loans *loans, PyObject *object, char letter, void *array) {
  if (object == Py_None && (letter == 'L' || letter == 'I')) {
    if (letter == 'L') *(Int64s *)array = (Int64s){0};
    if (letter == 'I') *(Int32s *)array = (Int32s){0};
    return true;
  }
  if (loans->count == loans->room) {
    Py_ssize_t room = 2 * loans->room + 8;
    Py_buffer *grown = realloc(loans->views, room * sizeof(Py_buffer));
    if (!grown) return out_of_memory();
    loans->views = grown;
    loans->room = room;
  }
  bool is_written = letter >= 'a';
  char kind = is_written ? letter - 'a' + 'A' : letter;
  int flags = (kind == 'B' ? 0 : PyBUF_FORMAT | PyBUF_ND) | (is_written ? PyBUF_WRITABLE : 0);
  Py_buffer *view = &loans->views[loans->count];
  if (PyObject_GetBuffer(object, view, flags)) return false;
  loans->count++;
  if (kind == 'B') {
    *(Bytes *)array = (Bytes){view->buf, view->len};
    return true;
  }

  const char *codes = kind == 'D' ? "d" : kind == 'I' ? "il" : "lLqQ";
  const char *code = view->format + strspn(view->format, "@=<");
  Py_ssize_t width = kind == 'I' ? 4 : 8, size = view->len / width;
  if (view->itemsize != width || !strspn(code, codes) || (size && (uintptr_t)view->buf % width))
    return wrong_type(codes, view->format);
  if (kind == 'I') *(Int32s *)array = (Int32s){view->buf, size};
  if (kind == 'L') *(Int64s *)array = (Int64s){view->buf, size};
  if (kind == 'D') *(Doubles *)array = (Doubles){view->buf, size};
  return true;
}

/* A LazyTable lends no buffer, lest it be read unchecked. It offers its values with their checks.
 */
static bool borrow_table(Loans *loans, PyObject *object, char letter, void *array, Checks *checks) {
  *checks = (Checks){0};
  if (object == Py_None || PyObject_CheckBuffer(object))
    return borrow(loans, object, letter, array);
  PyObject *pair = PyObject_GetAttrString(object, "for_core"), *values, *fields;
  bool parsed = pair && parse(NULL, pair, "OO", &values, &fields) &&
                borrow(loans, values, letter, array) && parse_checks(loans, fields, checks);
  Py_XDECREF(pair); /* the table keeps it */
  return parsed;
}

static bool parse_one(Loans *loans, PyObject *item, char letter, void *target) {
  if (letter == 'n')
    *(int64_t *)target = PyLong_AsLongLong(item);
  else if (letter == 'O')
    *(PyObject **)target = item;
  else if (letter == 'S')
    *(const Stream **)target = item == Py_None ? NULL : PyCapsule_GetPointer(item, "Stream");
  else
    return borrow(loans, item, letter, target);
  return !PyErr_Occurred();
}

bool parse(Loans *loans, PyObject *tuple, const char *letters, ...) {
  if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != (Py_ssize_t)strlen(letters)) {
    PyErr_Format(PyExc_TypeError, "The core needs %zu arguments here.", strlen(letters));
    return false;
  }
  va_list targets;
  va_start(targets, letters);
  bool parsed = true;
  for (Py_ssize_t i = 0; parsed && letters[i]; i++) {
    PyObject *item = PyTuple_GetItem(tuple, i);
    void *target = va_arg(targets, void *);
    if (letters[i] == 'T' || letters[i] == 'M')
      parsed = borrow_table(loans, item, letters[i] == 'T' ? 'L' : 'B', target,
                            va_arg(targets, Checks *));
    else
      parsed = parse_one(loans, item, letters[i], target);
  }
  va_end(targets);
  return parsed;
}

void *parse_list(Loans *loans, PyObject *list, char letter, int64_t *count) {
  if (!PyList_Check(list)) return PyErr_Format(PyExc_TypeError, "The core needs a list here.");
  size_t width = letter == 'B' ? sizeof(Bytes) : sizeof(Int32s);
  *count = PyList_Size(list);
  char *arrays = calloc(*count + 1, width);
  if (!arrays) return PyErr_NoMemory();
  for (int64_t i = 0; i < *count; i++) {
    PyObject *item = PyList_GetItem(list, i);
    if (!item || !borrow(loans, item, letter, arrays + i * width)) {
      free(arrays);
      return NULL;
    }
  }
  return arrays;
}

PyObject *result_of(Status status) {
  if (status == OK) Py_RETURN_NONE;
  if (PyErr_Occurred()) return NULL;
  if (status == NO_MEMORY) return PyErr_NoMemory();
  return PyErr_Format(PyExc_ValueError, "The core was given an index or a size out of range.");
}

#define QUOTED(word) #word
#define TEXT_OF(macro) QUOTED(macro)

PyMODINIT_FUNC PyInit__jaxlm_data_core(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_jaxlm_data_core"};
  PyObject *module = PyModule_Create(&definition), *mapping = PyType_FromSpec(&mapping_spec);
  bool failed =
      !module || !mapping || PyModule_AddObjectRef(module, "Mapping", mapping) ||
      PyModule_AddFunctions(module, crc_methods) || PyModule_AddIntMacro(module, CHECKED_BLOCK) ||
      PyModule_AddFunctions(module, order_methods) || PyModule_AddFunctions(module, read_methods) ||
      PyModule_AddFunctions(module, record_methods) ||
      PyModule_AddFunctions(module, table_methods) ||
      PyModule_AddStringConstant(module, "SOURCES", TEXT_OF(SOURCES_DIGEST)) ||
      PyModule_AddIntMacro(module, UNREADABLE) || PyModule_AddIntMacro(module, DAMAGED) ||
      PyModule_AddIntMacro(module, TOO_WIDE) || PyModule_AddIntMacro(module, BAD_VALUE) ||
      PyModule_AddIntMacro(module, NO_FEATURE) || PyModule_AddIntMacro(module, MISMATCH);
  Py_XDECREF(mapping);
  if (failed) Py_CLEAR(module);
  return module;
}
