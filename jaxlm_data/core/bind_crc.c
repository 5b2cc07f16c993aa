/* Bindings of the checksums. */
#include "bind.h"

enum { LONG_RUN = 1 << 16 }; /* bytes that are worth letting go of the GIL for */

BINDING(crc32c) {
  LOANS;
  Bytes data;
  int64_t crc;
  if (!parse(&loans, args, "Bn", &data, &crc)) return NULL;
  RUN(data.size > LONG_RUN, crc = crc32c(data, crc));
  return PyLong_FromLongLong(crc);
}

BINDING(join_crcs) {
  int64_t first, second, second_size;
  if (!parse(NULL, args, "nnn", &first, &second, &second_size)) return NULL;
  if (second_size < 0) return result_of(BAD_ARGUMENT);
  return PyLong_FromUnsignedLong(crc_join(first, second, second_size));
}

BINDING(sum_pieces) {
  LOANS;
  Bytes data;
  Int64s ends, out;
  if (!parse(&loans, args, "BLl", &data, &ends, &out)) return NULL;
  Status status;
  RUN(data.size > LONG_RUN, status = sum_pieces(data, ends, out));
  return result_of(status);
}

BINDING(sum_blocks) {
  LOANS;
  Bytes data, out;
  int64_t seed;
  if (!parse(&loans, args, "Bnb", &data, &seed, &out)) return NULL;
  Status status;
  RUN(data.size > LONG_RUN, status = sum_blocks(data, seed, out));
  return result_of(status);
}

BINDING(find_damage) {
  LOANS;
  Bytes data, sums;
  int64_t seed, block;
  if (!parse(&loans, args, "BnB", &data, &seed, &sums)) return NULL;
  if (sums.size != 4 * blocks_in(data.size)) return result_of(BAD_ARGUMENT);
  RUN(data.size > LONG_RUN, block = find_damage(data, seed, sums.at));
  return PyLong_FromLongLong(block);
}

PyMethodDef crc_methods[] = {METHOD(crc32c),     METHOD(join_crcs),   METHOD(sum_pieces),
                             METHOD(sum_blocks), METHOD(find_damage), {0}};
