/* The container under ArrayRecord, for files with one record a chunk.
 *
 * A file is cut into 64 KiB blocks, each led by 24 bytes that interrupt whatever lies there. A
 * chunk is a header, then a compression byte, the records' sizes, and the records. */
#include "core.h"
#include "vectors.h"

enum { BLOCK = 65536, BLOCK_HEADER = 24, ONE_RECORD = 1 << 8 | 'r', PLAIN = 0, ZSTD = 'z' };

typedef struct {
  uint64_t hash, data_size, data_hash, type_and_count, decoded_size;
} Header;

/* HighwayHash-64, with Riegeli's key. */
typedef struct {
  Lanes v0, v1, mul0, mul1;
} Highway;

#define ZIPPED(value)                                                                           \
  PICK(Octets, value, 3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7, 19, 28, 18, 21, 30, \
       17, 31, 16, 27, 20, 26, 29, 25, 22, 24, 23)

static INLINED void absorb(Highway *state, const void *packet) {
  Lanes data;
  memcpy(&data, packet, 32);
  state->v1 += state->mul0 + data;
  state->mul0 ^= (state->v1 & UINT32_MAX) * (state->v0 >> 32);
  state->v0 += state->mul1;
  state->mul1 ^= (state->v0 & UINT32_MAX) * (state->v1 >> 32);
  state->v0 += ZIPPED(state->v1);
  state->v1 += ZIPPED(state->v0);
}

VECTORIZED static uint64_t hash(const uint8_t *data, uint64_t size) {
  Lanes key;
  memcpy(&key, "Riegeli/records\nRiegeli/records\n", 32);
  Highway state = {
      .mul0 = {0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3},
      .mul1 = {0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377}};
  state.v0 = state.mul0 ^ key;
  state.v1 = state.mul1 ^ (key << 32 | key >> 32);
  uint32_t rest = size % 32, odd = rest % 4;
  for (uint64_t at = 0; at < size - rest; at += 32) absorb(&state, data + at);
  if (rest) {
    uint8_t packet[32] = {0};
    state.v0 += (uint64_t)rest << 32 | rest;
    state.v1 = (Lanes)((Halves)state.v1 << rest | (Halves)state.v1 >> (32 - rest));
    memcpy(packet, data + size - rest, rest - odd);
    if (rest >= 16) {
      memcpy(packet + 28, data + size - 4, 4);
    } else if (odd) {
      const uint8_t *last = data + size - odd;
      packet[16] = last[0], packet[17] = last[odd / 2], packet[18] = last[odd - 1];
    }
    absorb(&state, packet);
  }
  for (int i = 0; i < 4; i++) {
    Lanes turned = PICK(Halves, state.v0, 5, 4, 7, 6, 1, 0, 3, 2);
    absorb(&state, &turned);
  }
  return state.v0[0] + state.v1[0] + state.mul0[0] + state.mul1[0];
}

/* Copies bytes that lay at `offset` in the file, less the block headers. Returns their number. */
static int64_t unframe(Bytes source, int64_t offset, uint8_t *target) {
  int64_t kept = 0;
  for (int64_t at = 0; at < source.size;) {
    int64_t inside = (offset % BLOCK + at) % BLOCK;
    int64_t run = LESSER(source.size - at, (inside < BLOCK_HEADER ? BLOCK_HEADER : BLOCK) - inside);
    if (inside >= BLOCK_HEADER) memcpy(target + kept, source.at + at, run), kept += run;
    at += run;
  }
  return kept;
}

/* Checks a chunk, and leaves its record at the start of `out`, which needs room for the chunk.
 * `decoded` is the record's size after zstd, or 0. */
Status riegeli_unwrap(Bytes chunk, int64_t offset, Bytes out, int64_t *stored, int64_t *decoded) {
  REQUIRE(offset >= 0 && out.size >= chunk.size);
  Header header;
  int64_t inside = offset % BLOCK;
  if (inside < BLOCK_HEADER || inside + chunk.size > BLOCK) /* most need no such copy */
    chunk = (Bytes){out.at, unframe(chunk, offset, out.at)};
  uint64_t size = chunk.size, sizes, record_size = 0;
  if (size <= sizeof header) return DAMAGED;
  memcpy(&header, chunk.at, sizeof header);
  Wire data = {chunk.at + sizeof header, chunk.at + size};
  if (header.data_size != size - sizeof header || header.type_and_count != ONE_RECORD ||
      header.hash != hash(chunk.at + 8, 32) || header.data_hash != hash(data.at, header.data_size))
    return DAMAGED;
  uint8_t compression = *data.at++;
  if (!read_varint(&data, &sizes) || sizes > (uint64_t)(data.end - data.at)) return DAMAGED;
  data.at += sizes;
  if (compression != PLAIN && (compression != ZSTD || !read_varint(&data, &record_size)))
    return DAMAGED;
  if (record_size > INT32_MAX) return DAMAGED;
  *stored = data.end - data.at;
  memmove(out.at, data.at, *stored);
  *decoded = record_size;
  return OK;
}

/* Walks on from the chunk at bounds[0], while their headers lie in `window`, which was read at
 * `offset`. Returns how many bounds it added, or -1 at a chunk that is not one plain or zstd
 * record. */
int64_t riegeli_bounds(Bytes window, int64_t offset, Int64s bounds) {
  enum { PEEK = 72, USABLE = BLOCK - BLOCK_HEADER }; /* a header and a byte, despite a block's */
  if (offset < 0 || offset > 1LL << 60) return -1;
  int64_t found = 0;
  for (; found + 1 < bounds.size; found++) {
    int64_t start = bounds.at[found];
    if (start < offset || start - offset > window.size - PEEK) break;
    uint8_t bytes[PEEK];
    Header header;
    unframe((Bytes){window.at + (start - offset), PEEK}, start, bytes);
    memcpy(&header, bytes, sizeof header);
    uint8_t compression = bytes[sizeof header];
    if (header.type_and_count != ONE_RECORD || (compression != PLAIN && compression != ZSTD) ||
        header.data_size == 0 || header.data_size > 1ULL << 40)
      return -1;
    int64_t size = sizeof header + header.data_size;
    bounds.at[found + 1] =
        start + size + (size + (start + USABLE - 1) % BLOCK) / USABLE * BLOCK_HEADER;
  }
  return found;
}
