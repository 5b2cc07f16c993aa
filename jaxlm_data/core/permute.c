/* The hash behind all randomness, and seeded permutations that need no table. */
#include <math.h>

#include "core.h"

/* Returns output number `value` of the SplitMix64 stream that starts at `key`. */
static inline uint64_t combine(uint64_t key, uint64_t value) {
  uint64_t x = key + (value + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

static inline uint64_t key_of(uint64_t seed, uint64_t purpose, uint64_t epoch, uint64_t index) {
  return combine(combine(combine(combine(0, seed), purpose), epoch), index);
}

static inline uint64_t below(uint64_t key, uint64_t bound) {
  return (unsigned __int128)key * bound >> 64;
}

Status row_keys(int64_t seed, int64_t purpose, Int64s epochs, Int64s indices, Int64s out) {
  REQUIRE(epochs.size == out.size && indices.size == out.size);
  for (int64_t i = 0; i < out.size; i++)
    out.at[i] = key_of(seed, purpose, epochs.at[i], indices.at[i]);
  return OK;
}

/* In these two, the second array has one value for all keys, or one for each. */
Status combine_keys(Int64s keys, Int64s values, Int64s out) {
  REQUIRE(keys.size == out.size && (values.size == out.size || values.size == 1));
  for (int64_t i = 0; i < out.size; i++)
    out.at[i] = combine(keys.at[i], values.at[values.size > 1 ? i : 0]);
  return OK;
}

Status scale_keys(Int64s keys, Int64s bounds, Int64s out) {
  REQUIRE(keys.size == out.size && (bounds.size == out.size || bounds.size == 1));
  for (int64_t i = 0; i < out.size; i++)
    out.at[i] = below(keys.at[i], bounds.at[bounds.size > 1 ? i : 0]);
  return OK;
}

/* A Feistel network on a near-square grid, repeated until it lands below n. The halves are added,
 * not xored, so that odd permutations occur too. Small grids need many rounds to be fair. */
static inline uint64_t permuted(uint64_t index, uint64_t n, uint64_t key) {
  uint64_t width = (uint64_t)sqrt((double)n) + 1, height = (n - 1) / width + 1;
  uint64_t y = index / width, x = index % width, rounds = n < 1 << 16 ? 12 : 3;
  do {
    for (uint64_t round = 0; round < rounds; round++) {
      x += below(combine(key, y * 32 + 2 * round), width);
      x -= x >= width ? width : 0;
      y += below(combine(key, x * 32 + 2 * round + 1), height);
      y -= y >= height ? height : 0;
    }
  } while (y * width + x >= n);
  return y * width + x;
}

Status permute(Int64s indices, Int64s epochs, int64_t n, int64_t seed, int64_t purpose,
               Int64s out) {
  REQUIRE(indices.size == out.size && epochs.size == out.size);
  uint64_t key = 0;
  for (int64_t i = 0; i < out.size; i++) {
    REQUIRE(0 <= indices.at[i] && indices.at[i] < n);
    if (i == 0 || epochs.at[i] != epochs.at[i - 1]) key = key_of(seed, purpose, epochs.at[i], n);
    out.at[i] = permuted(indices.at[i], n, key);
  }
  return OK;
}

/* The short last block, which may be empty, takes a seeded slot among the whole ones. */
static uint64_t block_permuted(uint64_t index, uint64_t n, uint64_t key, uint64_t block,
                               uint64_t window) {
  uint64_t whole = n / block, tail = n % block, span = window * block, missing = block - tail;
  uint64_t tail_slot = below(combine(key, 0), whole + 1), tail_window = tail_slot / window;
  bool past_tail = index >= (tail_window + 1) * span - missing;
  uint64_t number = (index + (past_tail ? missing : 0)) / span;
  uint64_t start = number * span - (number > tail_window ? missing : 0);
  uint64_t stop = LESSER(n, (number + 1) * span - (number >= tail_window ? missing : 0));
  uint64_t place = start + permuted(index - start, stop - start, combine(key, 2 + number));
  if (place >= tail_slot * block) {
    if (place - tail_slot * block < tail) return whole * block + place - tail_slot * block;
    place -= tail;
  }
  return permuted(place / block, whole, combine(key, 1)) * block + place % block;
}

Status permute_blocks(Int64s indices, Int64s epochs, int64_t n, int64_t seed, int64_t purpose,
                      int64_t block, int64_t window, Int64s out) {
  REQUIRE(indices.size == out.size && epochs.size == out.size);
  REQUIRE(0 < block && block <= 1LL << 40 && 0 < window && window <= 1 << 20);
  for (int64_t i = 0; i < out.size; i++) {
    REQUIRE(0 <= indices.at[i] && indices.at[i] < n);
    uint64_t key = key_of(seed, purpose, epochs.at[i], n);
    out.at[i] = block_permuted(indices.at[i], n, key, block, window);
  }
  return OK;
}

/* Swaps pairs of places, one pair after another: the steps of a Fisher-Yates shuffle. */
Status swap_places(Int64s values, Int64s first, Int64s second) {
  REQUIRE(first.size == second.size);
  for (int64_t i = 0; i < first.size; i++) {
    int64_t a = first.at[i], b = second.at[i];
    REQUIRE(0 <= a && a < values.size && 0 <= b && b < values.size);
    int64_t value = values.at[a];
    values.at[a] = values.at[b];
    values.at[b] = value;
  }
  return OK;
}

/* Picks counts[i] of row i's eligible slots, by the first steps of a Fisher-Yates shuffle of them.
 * Step j takes draw 3 j + 1 of the row's key. `out` gets places in the flattened rows. */
Status pick_slots(Bytes eligible, Int64s keys, Int64s counts, Int64s out) {
  REQUIRE(keys.size > 0 && counts.size == keys.size && eligible.size % keys.size == 0);
  int64_t width = eligible.size / keys.size, done = 0;
  FREED int64_t *places = malloc((width + 1) * sizeof(int64_t));
  if (!places) return NO_MEMORY;
  for (int64_t row = 0; row < keys.size; row++) {
    int64_t size = 0, count = counts.at[row];
    for (int64_t at = row * width; at < (row + 1) * width; at++) {
      places[size] = at;
      size += eligible.at[at] != 0;
    }
    REQUIRE(0 <= count && count <= size && count <= out.size - done);
    for (int64_t j = 0; j < count; j++) {
      int64_t other = j + below(combine(keys.at[row], 3 * j + 1), size - j);
      out.at[done++] = places[other];
      places[other] = places[j];
    }
  }
  return done == out.size ? OK : BAD_ARGUMENT;
}
