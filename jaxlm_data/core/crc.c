/* CRC-32C: of a run of bytes, of each of its blocks, and of two runs from theirs alone. */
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

enum { LANE = 336 }; /* bytes that are summed on their own: a third of a checked block */

/* A CRC is a polynomial whose highest bit is the constant term. */
static uint32_t times_x(uint32_t crc) { return crc >> 1 ^ (crc & 1) * 0x82F63B78; }

static uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a; a <<= 1, b = times_x(b)) product ^= (a >> 31) * b;
  return product;
}

/* What each byte of a CRC becomes after one byte of zeros, and after a LANE of them; and what
 * 2^i bytes of zeros multiply a CRC by. */
static uint32_t crc_of_byte[256], after_lane[4][256], after_zeros[63];

uint32_t crc_join(uint32_t first, uint32_t second, int64_t second_size) {
  for (int i = 0; i < 63; i++)
    if (second_size >> i & 1) first = multiply(first, after_zeros[i]);
  return first ^ second;
}

__attribute__((constructor)) static void list_crcs(void) {
  after_zeros[0] = 1U << (31 - 8);
  for (int i = 1; i < 63; i++) after_zeros[i] = multiply(after_zeros[i - 1], after_zeros[i - 1]);
  for (uint32_t byte = 0; byte < 256; byte++) {
    crc_of_byte[byte] = crc_join(byte, 0, 1);
    for (int place = 0; place < 4; place++)
      after_lane[place][byte] = crc_join(byte << 8 * place, 0, LANE);
  }
}

#ifdef HAS_CRC
static uint32_t past_a_lane(uint32_t crc) {
  return after_lane[0][crc & 255] ^ after_lane[1][crc >> 8 & 255] ^ after_lane[2][crc >> 16 & 255] ^
         after_lane[3][crc >> 24];
}

/* Each step waits for the one before, so three lanes go side by side. A CRC is linear. */
WITH_CRC static uint32_t add_words(uint64_t crc, const uint8_t *at, int64_t size) {
  for (; size >= 3 * LANE; at += 3 * LANE, size -= 3 * LANE) {
    uint64_t second = 0, third = 0;
    _Pragma("GCC unroll 42") for (int i = 0; i < LANE; i += 8) {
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

/* `crc` is that of the bytes before these, or 0. */
uint32_t crc32c(Bytes data, uint32_t crc) {
  int64_t done = 0;
  crc = ~crc;
#ifdef HAS_CRC
  if (HAS_CRC) {
    done = data.size / 8 * 8;
    crc = add_words(crc, data.at, done);
  }
#endif
  for (; done < data.size; done++) crc = crc >> 8 ^ crc_of_byte[(crc ^ data.at[done]) & 255];
  return ~crc;
}

/* Writes the CRC of each piece of `data`. The pieces lie end to end, from its start. */
Status sum_pieces(Bytes data, Int64s ends, Int64s out) {
  REQUIRE(out.size == ends.size);
  for (int64_t i = 0, start = 0; i < ends.size; i++) {
    int64_t end = ends.at[i];
    REQUIRE(start <= end && end <= data.size);
    out.at[i] = crc32c((Bytes){data.at + start, end - start}, 0);
    start = end;
  }
  return OK;
}

static uint32_t sum_of_block(Bytes data, int64_t block, uint32_t seed) {
  int64_t start = block * CHECKED_BLOCK;
  return crc32c((Bytes){data.at + start, LESSER(data.size - start, CHECKED_BLOCK)}, seed);
}

/* Writes 4 bytes for each block of `data`. The last block may be short. */
Status sum_blocks(Bytes data, uint32_t seed, Bytes out) {
  REQUIRE(out.size == 4 * blocks_in(data.size));
  for (int64_t block = 0; block < blocks_in(data.size); block++) {
    uint32_t sum = sum_of_block(data, block, seed);
    memcpy(out.at + 4 * block, &sum, 4);
  }
  return OK;
}

/* Returns the first block that does not give what `sum_blocks` wrote to `stored`, or -1. */
int64_t find_damage(Bytes data, uint32_t seed, const uint8_t *stored) {
  for (int64_t block = 0; block < blocks_in(data.size); block++) {
    uint32_t sum = sum_of_block(data, block, seed);
    if (memcmp(&sum, stored + 4 * block, 4)) return block;
  }
  return -1;
}
