/* TFRecord's framing: a length, its checksum, a record, and the record's checksum. */
#include "core.h"

enum { HEADER = 12, FOOTER = 4 };

enum { LANE = 128 }; /* bytes that are summed on their own */

/* What each byte of a CRC becomes after one byte of zeros, and after a LANE of them. */
static uint32_t crc_of_byte[256], after_lane[4][256];
__attribute__((constructor)) static void list_crcs(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * 0x82F63B78;
    crc_of_byte[byte] = crc;
  }
  for (int place = 0; place < 4; place++)
    for (uint32_t byte = 0; byte < 256; byte++) {
      uint32_t crc = byte << 8 * place;
      for (int i = 0; i < LANE; i++) crc = crc >> 8 ^ crc_of_byte[crc & 255];
      after_lane[place][byte] = crc;
    }
}

#ifdef __x86_64__
static uint32_t moved_on(uint32_t crc) {
  return after_lane[0][crc & 255] ^ after_lane[1][crc >> 8 & 255] ^ after_lane[2][crc >> 16 & 255] ^
         after_lane[3][crc >> 24];
}

/* Each step waits for the one before, so three lanes go side by side. A CRC is linear. */
__attribute__((target("sse4.2"))) static uint32_t crc_of_words(const uint8_t *at, int64_t size) {
  uint64_t crc = UINT32_MAX;
  for (; size >= 3 * LANE; at += 3 * LANE, size -= 3 * LANE) {
    uint64_t second = 0, third = 0;
    for (int i = 0; i < LANE; i += 8) {
      crc = __builtin_ia32_crc32di(crc, word_at(at + i));
      second = __builtin_ia32_crc32di(second, word_at(at + LANE + i));
      third = __builtin_ia32_crc32di(third, word_at(at + 2 * LANE + i));
    }
    crc = moved_on(moved_on(crc) ^ second) ^ third;
  }
  for (int64_t i = 0; i < size; i += 8) crc = __builtin_ia32_crc32di(crc, word_at(at + i));
  return crc;
}
#endif

/* Returns the CRC-32C, masked as TFRecord stores it. */
uint32_t tfrecord_checksum(Bytes data) {
  uint32_t crc = UINT32_MAX;
  int64_t done = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    done = data.size / 8 * 8;
    crc = crc_of_words(data.at, done);
  }
#endif
  for (; done < data.size; done++) crc = crc >> 8 ^ crc_of_byte[(crc ^ data.at[done]) & 255];
  crc = ~crc;
  return (crc >> 15 | crc << 17) + 0xA282EAD8;
}

/* Whether some bytes are followed by their checksum. */
static bool is_sound(uint8_t *at, int64_t size) {
  uint32_t stored;
  memcpy(&stored, at + size, FOOTER);
  return stored == tfrecord_checksum((Bytes){at, size});
}

/* Checks the frame at the start of `data`, and steps over it. If it is cut off, `record` is NULL.
 */
static Status next_record(Bytes *data, Bytes *record) {
  uint64_t size;
  *record = (Bytes){0};
  if (data->size < HEADER + FOOTER) return OK;
  if (!is_sound(data->at, 8)) return DAMAGED;
  memcpy(&size, data->at, 8);
  if (size > (uint64_t)(data->size - HEADER - FOOTER)) return OK;
  if (!is_sound(data->at + HEADER, size)) return DAMAGED;
  *record = (Bytes){data->at + HEADER, size};
  data->at += HEADER + size + FOOTER, data->size -= HEADER + size + FOOTER;
  return OK;
}

/* Joins in `out` the records of the whole frames at the start of `data`, as many as `ends` has room
 * for. `count` is how many it took, which at DAMAGED is the number of the one that failed. */
Status tfrecord_unwrap(Bytes data, Bytes out, Int64s ends, int64_t *count) {
  REQUIRE(out.size >= data.size);
  Bytes record;
  int64_t kept = 0;
  for (*count = 0; *count < ends.size; ++*count) {
    TRY(next_record(&data, &record));
    if (!record.at) break;
    memmove(out.at + kept, record.at, record.size);
    ends.at[*count] = kept += record.size;
  }
  return OK;
}

/* Fills an excerpt from the feature `key` of one record after another. */
Status tfrecord_excerpt(Bytes frames, Bytes key, Excerpt *excerpt) {
  for (Bytes record; excerpt->count < excerpt->out.size;) {
    TRY(next_record(&frames, &record));
    Status status = record.at ? example_excerpt(record, key, excerpt) : DAMAGED;
    if (status) return status == NO_FEATURE ? DAMAGED : status;
  }
  return OK;
}
