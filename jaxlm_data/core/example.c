/* tf.train.Example records with int64 features, read and written without protobuf.
 *
 * The wire form is nested length-delimited fields: Example.features (1) > map entry (1) >
 * {key (1), Feature (2) > int64_list (3) > varints (1)}. */
#include "core.h"

/* Tags: a field's number times 8, plus 0 for a varint or 2 for a length and its bytes. */
enum { FIRST_VARINT = 0x08, FIRST = 0x0A, SECOND = 0x12, THIRD = 0x1A };

bool read_varint(Wire *wire, uint64_t *value) {
  *value = 0;
  for (int shift = 0; shift < 64 && wire->at < wire->end; shift += 7) {
    uint8_t byte = *wire->at++;
    *value |= (uint64_t)(byte & 127) << shift;
    if (byte < 128) return true;
  }
  return false;
}

/* Steps over one field. Returns false if it is malformed. */
bool read_field(Wire *wire, uint64_t *tag, Wire *value) {
  uint64_t size = 0, ignored;
  if (!read_varint(wire, tag) || *tag < 8 || *tag > UINT32_MAX) return false;
  int kind = *tag & 7;
  if (kind == 2 && !read_varint(wire, &size)) return false;
  value->at = wire->at;
  if (kind == 0 && !read_varint(wire, &ignored)) return false;
  if (kind == 1 || kind == 5) size = kind == 1 ? 8 : 4;
  if ((kind > 2 && kind != 5) || size > (uint64_t)(wire->end - wire->at)) return false;
  value->end = wire->at += size;
  return true;
}

/* Takes the varints that end in the next 64 bytes, for as long as they have at most 4 bytes. It
 * finds all their ends first, since a branch on each length would be unpredictable. */
static inline int64_t unpack_short(Wire *wire, int32_t *out) {
  uint64_t ends = 0, word;
  for (int i = 0; i < 8; i++) {
    memcpy(&word, wire->at + 8 * i, 8);
    ends |= (~word & 0x8080808080808080) * 0x0002040810204081 >> 56 << 8 * i;
  }
  uint64_t long_ones = ~ends & ~ends >> 1 & ~ends >> 2 & ~ends >> 3;
  if (long_ones) ends &= (long_ones & -long_ones) - 1;
  int64_t count = 0, start = 0;
  for (; ends; ends &= ends - 1) {
    uint32_t bits;
    memcpy(&bits, wire->at + start, 4);
    uint32_t last = ~bits & 0x80808080;
    bits &= (last - 1) & ~last & 0x7F7F7F7F;
    bits -= bits >> 1 & 0x3F803F80;
    out[count++] = (int32_t)((bits & 0x3FFF) | (bits >> 2 & 0xFFFC000));
    start = __builtin_ctzll(ends) + 1;
  }
  wire->at += start;
  return count;
}

VECTORIZED static Status unpack(Wire wire, Int32s out, int64_t *count) {
  while (wire.at < wire.end) {
    if (wire.end - wire.at >= 68 && out.size - *count >= 64) {
      int64_t found = unpack_short(&wire, out.at + *count);
      *count += found;
      if (found) continue;
    }
    uint64_t value;
    if (!read_varint(&wire, &value) || *count >= out.size) return DAMAGED;
    if ((int64_t)value != (int32_t)value) return TOO_WIDE;
    out.at[(*count)++] = (int32_t)value;
  }
  return OK;
}

/* Appends a Feature's integers. One of bytes or floats gives NO_FEATURE. */
static Status parse_feature(Wire feature, Int32s out, int64_t *count) {
  uint64_t tag;
  Wire list, values;
  while (feature.at < feature.end) {
    if (!read_field(&feature, &tag, &list)) return DAMAGED;
    if (tag != THIRD) return NO_FEATURE;
    while (list.at < list.end) {
      if (!read_field(&list, &tag, &values) || (tag != FIRST && tag != FIRST_VARINT))
        return DAMAGED;
      TRY(unpack(values, out, count));
    }
  }
  return OK;
}

/* Appends to `out` the feature named `key`, or every feature if `key` is empty. */
Status example_parse(Bytes record, Bytes key, Int32s out, int64_t *count) {
  REQUIRE(0 <= *count && *count <= out.size);
  int64_t before = *count;
  uint64_t tag;
  Status result = NO_FEATURE;
  Wire example = {record.at, record.at + record.size}, entries, entry, value;
  while (example.at < example.end) {
    if (!read_field(&example, &tag, &entries)) return DAMAGED;
    for (bool is_map = tag == FIRST; is_map && entries.at < entries.end;) {
      if (!read_field(&entries, &tag, &entry) || tag != FIRST) return DAMAGED;
      Wire name = {entry.at, entry.at}, feature = name;
      while (entry.at < entry.end) {
        if (!read_field(&entry, &tag, &value) || (tag != FIRST && tag != SECOND)) return DAMAGED;
        *(tag == FIRST ? &name : &feature) = value;
      }
      if (key.size && (name.end - name.at != key.size || memcmp(name.at, key.at, key.size)))
        continue;
      if (key.size) *count = before; /* of two entries with one key, the last counts */
      result = parse_feature(feature, out, count);
      if (result != OK && result != NO_FEATURE) return result;
    }
  }
  return result;
}

/* Records are written from their ends, so that each size is known when it has to be written. */
static uint8_t *put_varint(uint8_t *end, uint64_t value) {
  int digits = (70 - __builtin_clzll(value | 1)) / 7;
  for (int i = 0; i < digits; i++) end[i - digits] = (value >> 7 * i & 127) | 128;
  end[-1] &= 127;
  return end - digits;
}

static inline uint8_t *put_value(uint8_t *end, int32_t value) {
  if (value < 0 || value >= 1 << 21) return put_varint(end, (int64_t)value);
  int extra = (value >= 1 << 7) + (value >= 1 << 14); /* without a branch on the length */
  uint32_t spread = (value & 127) | (value & 127 << 7) << 1 | (value & 127 << 14) << 2;
  uint32_t word = (spread | 0x8080 >> 8 * (2 - extra)) << 8 * (3 - extra);
  memcpy(end - 4, &word, 4);
  return end - 1 - extra;
}

static uint8_t *put_header(uint8_t *start, const uint8_t *end, uint8_t tag) {
  start = put_varint(start, end - start);
  *--start = tag;
  return start;
}

/* `values` holds one feature after another, each up to its place in `ends`. Record i comes out as
 * out[starts[i] … starts[i + 1]). A feature needs 10 bytes a value, its key, and 80 more. */
Status example_encode(const Bytes *keys, int64_t key_count, Int32s values, Int64s ends, Bytes out,
                      Int64s starts) {
  REQUIRE(key_count > 0 && ends.size % key_count == 0 && starts.size == ends.size / key_count + 1);
  uint8_t *at = out.at + out.size, *record_end = at;
  starts.at[starts.size - 1] = out.size;
  for (int64_t i = ends.size - 1; i >= 0; i--) {
    Bytes key = keys[i % key_count];
    int64_t first = i ? ends.at[i - 1] : 0, stop = ends.at[i];
    REQUIRE(0 <= first && first <= stop && stop <= values.size);
    REQUIRE(at - out.at >= 10 * (stop - first) + key.size + 80);
    uint8_t *end = at;
    while (stop > first) at = put_value(at, values.at[--stop]);
    at = put_header(put_header(put_header(at, end, FIRST), end, THIRD), end, SECOND);
    memcpy(at - key.size, key.at, key.size);
    at = put_header(put_header(at - key.size, at, FIRST), end, FIRST);
    if (i % key_count == 0) {
      record_end = at = put_header(at, record_end, FIRST);
      starts.at[i / key_count] = at - out.at;
    }
  }
  return OK;
}
