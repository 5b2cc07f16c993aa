/* Inflates many chunks in one call, with the libdeflate inside Python's `deflate` package.
 *
 * This is the one place that borrows another package's symbols. Its public call takes the GIL back
 * after each chunk, which costs two threads a quarter of their rate. formats/inflating.py falls
 * back to that call wherever the symbols are not found. */
#include "bind.h"

#include <dlfcn.h>

static void *(*new_inflater)(void);
static void (*free_inflater)(void *inflater);
static int (*inflate)(void *inflater, const void *in, size_t in_size, void *out, size_t out_size,
                      size_t *written);

BINDING(borrow_libdeflate) {
  const char *path;
  if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
  void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
  if (!library) Py_RETURN_FALSE;
  void *symbols[] = {dlsym(library, "libdeflate_alloc_decompressor"),
                     dlsym(library, "libdeflate_free_decompressor"),
                     dlsym(library, "libdeflate_zlib_decompress")};
  if (!symbols[0] || !symbols[1] || !symbols[2]) Py_RETURN_FALSE;
  new_inflater = symbols[0], free_inflater = symbols[1], inflate = symbols[2];
  Py_RETURN_TRUE;
}

static Status inflate_all(void *inflater, Bytes data, Int64s ends, Bytes out) {
  int64_t size = out.size / ends.size;
  for (int64_t i = 0; i < ends.size; i++) {
    Bytes chunk;
    TRY(item_of(data, ends, i, &chunk));
    if (inflate(inflater, chunk.at, chunk.size, out.at + i * size, size, NULL)) return DAMAGED;
  }
  return OK;
}

BINDING(inflate_chunks) {
  LOANS;
  Bytes data, out;
  Int64s ends;
  if (!parse(&loans, args, "BLb", &data, &ends, &out)) return NULL;
  if (!inflate || !ends.size) return result_of(BAD_ARGUMENT);
  void *inflater = new_inflater();
  if (!inflater) return PyErr_NoMemory();
  Status status;
  RUN(true, status = inflate_all(inflater, data, ends, out));
  free_inflater(inflater);
  return status == BAD_ARGUMENT ? result_of(status) : PyBool_FromLong(status == OK);
}

PyMethodDef inflate_methods[] = {METHOD(borrow_libdeflate), METHOD(inflate_chunks), {0}};
