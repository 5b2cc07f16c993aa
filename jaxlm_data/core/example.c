/* tf.train.Example records with int64 features, read and written in bulk.
 *
 * The wire form is nested length-delimited fields: Example.features (1) > map entry (1) >
 * {key (1), Feature (2) > int64_list (3) > varints (1)}. */
#include "core.h"
#include "vectors.h"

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
static bool read_field(Wire *wire, uint64_t *tag, Wire *value) {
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

static Halves places_of_bits[256];
__attribute__((constructor)) static void list_places_of_bits(void) {
  for (int bits = 0; bits < 256; bits++)
    for (int place = 0, count = 0; place < 8; place++)
      if (bits >> place & 1) places_of_bits[bits][count++] = place;
}

/* Takes varints of up to 3 bytes, 8 bytes at a time. A branch on each length would be
 * unpredictable, so it works out what would end at every byte, and then keeps the true ends. The
 * two bytes before `wire` lie in the record, and the last of them ends a varint. */
static INLINED int64_t unpack_short(Wire *wire, Int32s out, int64_t count) {
  const uint64_t MORE = 0x8080808080808080;
  const uint8_t *at = wire->at;
  for (; wire->end - at >= 10 && out.size - count >= 8; at += 8) {
    if (word_at(at - 2) & word_at(at - 1) & word_at(at) & MORE) break;
    Lanes words = {word_at(at - 2), 0, word_at(at + 2), 0};
    Halves x = (Halves)PICK(Octets, words, 0, 1, 2, 8, 1, 2, 3, 8, 2, 3, 4, 8, 3, 4, 5, 8, 16, 17,
                            18, 24, 17, 18, 19, 24, 18, 19, 20, 24, 19, 20, 21, 24);
    Halves has_two = -(x >> 15 & 1), has_three = has_two & -(x >> 7 & 1);
    Halves digits = (x & 0x7F) | (x >> 1 & 0x3F80) | (x >> 2 & 0x1FC000);
    Halves values = digits >> (14 - (has_two & 7) - (has_three & 7));
    int ends = (~word_at(at) & MORE) * 0x0002040810204081 >> 56;
#ifdef __clang__
    for (int i = 0; i < 8; i++) out.at[count + i] = values[places_of_bits[ends][i]];
#else
    values = __builtin_shuffle(values, places_of_bits[ends]);
    memcpy(out.at + count, &values, 32);
#endif
    count += __builtin_popcount(ends);
  }
  while (at > wire->at && at[-1] >= 128) at--; /* to the start of an unfinished varint */
  wire->at = at;
  return count;
}

VECTORIZED static Status unpack(Wire wire, Int32s out, int64_t *count) {
  while (wire.at < wire.end) {
    *count = unpack_short(&wire, out, *count);
    for (int i = 0; i < 8 && wire.at < wire.end; i++) {
      uint64_t value;
      if (!read_varint(&wire, &value) || *count >= out.size) return DAMAGED;
      if ((int64_t)value != (int32_t)value) return TOO_WIDE;
      out.at[(*count)++] = (int32_t)value;
    }
  }
  return OK;
}

/* Passes up to `count` varints, and lowers that by as many. It counts their last bytes. */
VECTORIZED static const uint8_t *pass_varints(Wire wire, int64_t *count) {
  int64_t left = *count;
  for (; wire.end - wire.at >= 128 && left > 128; wire.at += 128) {
    uint8_t ends = 0;
    for (int i = 0; i < 128; i++) ends += wire.at[i] < 128;
    left -= ends;
  }
  for (; wire.end - wire.at >= 8 && left > 8; wire.at += 8)
    left -= __builtin_popcountll(~word_at(wire.at) & 0x8080808080808080);
  while (wire.at < wire.end && left > 0) left -= *wire.at++ < 128;
  *count = left;
  return wire.at;
}

/* Appends a Feature's integers. One of bytes or floats gives NO_FEATURE. With `skip`, it passes
 * over that many first, and stops when `out` is full. */
static Status parse_feature(Wire feature, Int32s out, int64_t *count, int64_t *skip) {
  uint64_t tag;
  Wire list, values;
  while (feature.at < feature.end) {
    if (!read_field(&feature, &tag, &list)) return DAMAGED;
    if (tag != THIRD) return NO_FEATURE;
    while (list.at < list.end) {
      if (!read_field(&list, &tag, &values) || (tag != FIRST && tag != FIRST_VARINT))
        return DAMAGED;
      int64_t room = out.size - *count;
      if (skip) values.at = pass_varints(values, skip);
      if (skip && room < values.end - values.at) values.end = pass_varints(values, &room);
      TRY(unpack(values, out, count));
    }
  }
  return OK;
}

/* What is left of a record and of the map that is being read in it, and the last key found. */
typedef struct {
  Wire example, entries, name;
} Walk;

static Walk walk_of(Bytes record) {
  return (Walk){.example = {record.at, record.at + record.size}, .entries = {record.at, record.at}};
}

/* Finds the next feature named `key`, or of any name if that is empty, or gives NO_FEATURE. */
static Status next_feature(Walk *walk, Bytes key, Wire *feature) {
  uint64_t tag;
  Wire entry, value;
  while (walk->entries.at < walk->entries.end || walk->example.at < walk->example.end) {
    if (walk->entries.at == walk->entries.end) {
      if (!read_field(&walk->example, &tag, &value)) return DAMAGED;
      if (tag == FIRST) walk->entries = value;
      continue;
    }
    if (!read_field(&walk->entries, &tag, &entry) || tag != FIRST) return DAMAGED;
    Wire name = *feature = (Wire){entry.at, entry.at};
    while (entry.at < entry.end) {
      if (!read_field(&entry, &tag, &value) || (tag != FIRST && tag != SECOND)) return DAMAGED;
      *(tag == FIRST ? &name : feature) = value;
    }
    walk->name = name;
    if (!key.size || (name.end - name.at == key.size && !memcmp(name.at, key.at, key.size)))
      return OK;
  }
  return NO_FEATURE;
}

/* Appends to `out` the feature named `key`, or every feature if `key` is empty. */
Status example_parse(Bytes record, Bytes key, Int32s out, int64_t *count) {
  REQUIRE(0 <= *count && *count <= out.size);
  int64_t before = *count;
  Status result = NO_FEATURE, found;
  Walk walk = walk_of(record);
  for (Wire feature; (found = next_feature(&walk, key, &feature)) == OK;) {
    if (key.size) *count = before; /* of two entries with one key, the last counts */
    result = parse_feature(feature, out, count, NULL);
    if (result != OK && result != NO_FEATURE) return result;
  }
  return found == DAMAGED ? DAMAGED : result;
}

/* Adds to an excerpt from the feature named `key`, and decodes no other values. */
Status example_excerpt(Bytes record, Bytes key, Excerpt *excerpt) {
  Status found;
  Walk walk = walk_of(record);
  Wire feature, last = {0};
  while ((found = next_feature(&walk, key, &feature)) == OK) last = feature;
  if (found == DAMAGED || !last.at) return found;
  return parse_feature(last, excerpt->out, &excerpt->count, &excerpt->skip);
}

/* Hashes the keys of the features that have values, in any order, as far as the record is sound. */
uint64_t example_signature(Bytes record) {
  enum { EMPTY = 4 }; /* the most bytes that the headers of an empty list take */
  uint64_t total = 0;
  Walk walk = walk_of(record);
  for (Wire feature; next_feature(&walk, (Bytes){0}, &feature) == OK;) {
    uint64_t hash = 0xCBF29CE484222325; /* FNV-1a */
    for (const uint8_t *at = walk.name.at; at < walk.name.end; at++)
      hash = (hash ^ *at) * 0x100000001B3;
    if (feature.end - feature.at > EMPTY) total += hash ^ hash >> 29;
  }
  return total;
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
