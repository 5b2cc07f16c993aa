/* TFRecord's framing: a length, its checksum, a record, and the record's checksum. */
#include "core.h"

/* CRC_STEP adds 8 bytes to a CRC-32C in one instruction, in functions that are marked WITH_CRC, on
 * a CPU for which HAS_CRC is true. */
#if defined(__x86_64__)
#define WITH_CRC __attribute__((target("sse4.2")))
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define CRC_STEP __builtin_ia32_crc32di
#elif defined(__aarch64__) && defined(__clang__)
#define WITH_CRC __attribute__((target("crc")))
#define CRC_STEP __builtin_arm_crc32cd
#elif defined(__aarch64__)
#define WITH_CRC __attribute__((target("+crc")))
#define CRC_STEP __builtin_aarch64_crc32cx
#endif

#if defined(__aarch64__) && defined(__ARM_FEATURE_CRC32) /* as on every Mac */
#define HAS_CRC true
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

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

#ifdef HAS_CRC
static uint32_t past_a_lane(uint32_t crc) {
  return after_lane[0][crc & 255] ^ after_lane[1][crc >> 8 & 255] ^ after_lane[2][crc >> 16 & 255] ^
         after_lane[3][crc >> 24];
}

/* Each step waits for the one before, so three lanes go side by side. A CRC is linear. */
WITH_CRC static uint32_t crc_of_words(const uint8_t *at, int64_t size) {
  uint64_t crc = UINT32_MAX;
  for (; size >= 3 * LANE; at += 3 * LANE, size -= 3 * LANE) {
    uint64_t second = 0, third = 0;
    for (int i = 0; i < LANE; i += 8) {
      crc = CRC_STEP(crc, word_at(at + i));
      second = CRC_STEP(second, word_at(at + LANE + i));
      third = CRC_STEP(third, word_at(at + 2 * LANE + i));
    }
    crc = past_a_lane(past_a_lane(crc) ^ second) ^ third;
  }
  for (int64_t i = 0; i < size; i += 8) crc = CRC_STEP(crc, word_at(at + i));
  return crc;
}
#endif

/* Returns the CRC-32C, masked as TFRecord stores it. */
uint32_t tfrecord_checksum(Bytes data) {
  uint32_t crc = UINT32_MAX;
  int64_t done = 0;
#ifdef HAS_CRC
  if (HAS_CRC) {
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
