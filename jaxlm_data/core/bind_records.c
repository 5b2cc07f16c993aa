/* Bindings of the parsers of ArrayRecord and TFRecord files, and of tf.train.Example. */
#include "bind.h"

static Status parse_all(Bytes data, Int64s record_ends, Bytes key, Int32s out, Int64s ends,
                        int64_t *i) {
  REQUIRE(ends.size == record_ends.size);
  Bytes record;
  int64_t count = 0;
  for (; *i < ends.size; ++*i) {
    TRY(item_of(data, record_ends, *i, &record));
    TRY(example_parse(record, key, out, &count));
    ends.at[*i] = count;
  }
  return OK;
}

BINDING(parse_examples) {
  LOANS;
  Bytes data, key;
  Int32s out;
  Int64s record_ends, ends;
  int64_t failed = 0;
  if (!parse(&loans, args, "BLBil", &data, &record_ends, &key, &out, &ends)) return NULL;
  Status status;
  RUN(true, status = parse_all(data, record_ends, key, out, ends, &failed));
  return status == BAD_ARGUMENT ? result_of(status)
                                : Py_BuildValue("iL", status, (long long)failed);
}

static Status sign_all(Bytes data, Int64s record_ends, Int64s out) {
  REQUIRE(out.size == record_ends.size);
  Bytes record;
  for (int64_t i = 0; i < out.size; i++) {
    TRY(item_of(data, record_ends, i, &record));
    out.at[i] = example_signature(record);
  }
  return OK;
}

BINDING(sign_examples) {
  LOANS;
  Bytes data;
  Int64s record_ends, out;
  if (!parse(&loans, args, "BLl", &data, &record_ends, &out)) return NULL;
  Status status;
  RUN(true, status = sign_all(data, record_ends, out));
  return result_of(status);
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

static Status unwrap_all(Bytes data, Int64s chunk_ends, Int64s offsets, Bytes out, Int64s ends,
                         Int64s decoded) {
  REQUIRE(chunk_ends.size == ends.size && offsets.size == ends.size && decoded.size == ends.size);
  Bytes chunk;
  int64_t filled = 0;
  for (int64_t i = 0; i < ends.size; i++) {
    Bytes room = {out.at + filled, out.size - filled};
    int64_t stored;
    TRY(item_of(data, chunk_ends, i, &chunk));
    TRY(riegeli_unwrap(chunk, offsets.at[i], room, &stored, &decoded.at[i]));
    filled += stored;
    ends.at[i] = filled;
  }
  return OK;
}

BINDING(unwrap_chunks) {
  LOANS;
  Bytes data, out;
  Int64s chunk_ends, offsets, ends, decoded;
  if (!parse(&loans, args, "BLLbll", &data, &chunk_ends, &offsets, &out, &ends, &decoded))
    return NULL;
  Status status;
  RUN(true, status = unwrap_all(data, chunk_ends, offsets, out, ends, decoded));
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

BINDING(record_checksum) {
  LOANS;
  Bytes data;
  if (!parse(&loans, args, "B", &data)) return NULL;
  return PyLong_FromUnsignedLong(tfrecord_checksum(data));
}

BINDING(unwrap_records) {
  LOANS;
  Bytes data, out;
  Int64s ends;
  int64_t count = 0;
  if (!parse(&loans, args, "Bbl", &data, &out, &ends)) return NULL;
  Status status;
  RUN(true, status = tfrecord_unwrap(data, out, ends, &count));
  return status == BAD_ARGUMENT ? result_of(status) : Py_BuildValue("iL", status, (long long)count);
}

PyMethodDef record_methods[] = {
    METHOD(parse_examples),  METHOD(encode_examples), METHOD(unwrap_chunks), METHOD(chunk_bounds),
    METHOD(record_checksum), METHOD(unwrap_records),  METHOD(sign_examples), {0}};
