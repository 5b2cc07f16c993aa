/* TFRecord's framing: a length, its checksum, a record, and the record's checksum. */
#include "core.h"

enum { HEADER = 12, FOOTER = 4 };

static uint32_t crc_of_byte[256];
__attribute__((constructor)) static void list_crcs(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * 0x82F63B78;
    crc_of_byte[byte] = crc;
  }
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) static uint32_t crc_of_words(const uint8_t *at, int64_t count) {
  uint64_t crc = UINT32_MAX;
  for (int64_t i = 0; i < count; i++) {
    unsigned long long word;
    memcpy(&word, at + 8 * i, 8);
    crc = __builtin_ia32_crc32di(crc, word);
  }
  return crc;
}
#endif

/* Returns the CRC-32C, masked as TFRecord stores it. */
uint32_t tfrecord_checksum(Bytes data) {
  uint32_t crc = UINT32_MAX;
  int64_t done = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    crc = crc_of_words(data.at, data.size / 8);
    done = data.size / 8 * 8;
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

/* Joins in `out` the records of the whole frames at the start of `data`, as many as `ends` has room
 * for. `count` is how many it took, which at DAMAGED is the number of the one that failed. */
Status tfrecord_unwrap(Bytes data, Bytes out, Int64s ends, int64_t *count) {
  REQUIRE(out.size >= data.size);
  int64_t at = 0, kept = 0;
  for (*count = 0; *count < ends.size && data.size - at >= HEADER + FOOTER; ++*count) {
    uint64_t size;
    memcpy(&size, data.at + at, 8);
    if (!is_sound(data.at + at, 8)) return DAMAGED;
    if (size > (uint64_t)(data.size - at - HEADER - FOOTER)) break;
    if (!is_sound(data.at + at + HEADER, size)) return DAMAGED;
    memmove(out.at + kept, data.at + at + HEADER, size);
    ends.at[*count] = kept += size;
    at += HEADER + size + FOOTER;
  }
  return OK;
}
