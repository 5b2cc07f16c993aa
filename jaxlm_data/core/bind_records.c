/* Bindings of the parsers of ArrayRecord files and tf.train.Example. */
#include "bind.h"

BINDING(wire_fields) {
  LOANS;
  Bytes message;
  if (!parse(&loans, args, "B", &message)) return NULL;
  PyObject *fields = PyList_New(0);
  for (Wire wire = {message.at, message.at + message.size}, value; fields && wire.at < wire.end;) {
    uint64_t tag;
    if (!read_field(&wire, &tag, &value)) {
      Py_DECREF(fields);
      Py_RETURN_NONE;
    }
    PyObject *field =
        Py_BuildValue("Ky#", (unsigned long long)tag, value.at, (Py_ssize_t)(value.end - value.at));
    if (!field || PyList_Append(fields, field)) Py_CLEAR(fields);
    Py_XDECREF(field);
  }
  return fields;
}

BINDING(parse_examples) {
  LOANS;
  PyObject *list;
  Bytes key;
  Int32s out;
  Int64s ends;
  int64_t count, values = 0, i = 0;
  if (!parse(&loans, args, "OBil", &list, &key, &out, &ends)) return NULL;
  FREED Bytes *records = parse_list(&loans, list, 'B', &count);
  if (!records) return NULL;
  if (ends.size != count) return result_of(BAD_ARGUMENT);
  Status status = OK;
  RUN(true, while (i < count && !(status = example_parse(records[i], key, out, &values)))
                ends.at[i++] = values);
  return Py_BuildValue("iL", status, (long long)i);
}

BINDING(encode_examples) {
  LOANS;
  PyObject *list;
  Int32s values;
  Int64s ends, starts;
  Bytes out;
  int64_t count;
  if (!parse(&loans, args, "OILbl", &list, &values, &ends, &out, &starts)) return NULL;
  FREED Bytes *keys = parse_list(&loans, list, 'B', &count);
  if (!keys) return NULL;
  Status status;
  RUN(true, status = example_encode(keys, count, values, ends, out, starts));
  return result_of(status);
}

BINDING(unwrap_chunks) {
  LOANS;
  PyObject *list;
  Int64s offsets, starts, stops, decoded;
  Bytes out, record;
  int64_t count;
  if (!parse(&loans, args, "OLblll", &list, &offsets, &out, &starts, &stops, &decoded)) return NULL;
  FREED Bytes *chunks = parse_list(&loans, list, 'B', &count);
  if (!chunks) return NULL;
  if (offsets.size != count || starts.size != count || stops.size != count || decoded.size != count)
    return result_of(BAD_ARGUMENT);
  Status status = OK;
  RUN(
      true, for (int64_t i = 0, at = 0; i < count; i++) {
        Bytes rest = {out.at + at, out.size - at};
        if ((status = riegeli_unwrap(chunks[i], offsets.at[i], rest, &record, &decoded.at[i])))
          break;
        starts.at[i] = record.at - out.at;
        stops.at[i] = at = record.at - out.at + record.size;
      });
  return status == BAD_ARGUMENT ? result_of(status) : PyBool_FromLong(status == OK);
}

BINDING(chunk_bounds) {
  LOANS;
  Bytes window;
  Int64s bounds;
  int64_t offset;
  if (!parse(&loans, args, "Bnl", &window, &offset, &bounds)) return NULL;
  return PyLong_FromLongLong(riegeli_bounds(window, offset, bounds));
}

PyMethodDef record_methods[] = {METHOD(wire_fields),     METHOD(parse_examples),
                                METHOD(encode_examples), METHOD(unwrap_chunks),
                                METHOD(chunk_bounds),    {0}};
