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

/* A Feistel network on a near-square grid. The halves are added, not xored, so that odd
 * permutations occur too. Small grids need many rounds to be fair. Each round waits for the one
 * before, so the CPU is given up to LANES indices to work on at once. */
enum { LANES = 4 };
static INLINED void scramble(uint64_t *indices, const uint64_t *keys, int count, uint64_t n) {
  uint64_t width = (uint64_t)sqrt((double)n) + 1, height = (n - 1) / width + 1;
  uint64_t x[LANES], y[LANES], rounds = n < 1 << 16 ? 12 : 3;
  for (int i = 0; i < count; i++) y[i] = indices[i] / width, x[i] = indices[i] % width;
  for (uint64_t round = 0; round < rounds; round++) {
    for (int i = 0; i < count; i++) {
      x[i] += below(combine(keys[i], y[i] * 32 + 2 * round), width);
      x[i] -= x[i] >= width ? width : 0;
    }
    for (int i = 0; i < count; i++) {
      y[i] += below(combine(keys[i], x[i] * 32 + 2 * round + 1), height);
      y[i] -= y[i] >= height ? height : 0;
    }
  }
  for (int i = 0; i < count; i++) indices[i] = y[i] * width + x[i];
}

/* The grid is a little larger than n, so the network is repeated until it lands below that. */
static inline uint64_t permuted(uint64_t index, uint64_t n, uint64_t key) {
  do scramble(&index, &key, 1, n);
  while (index >= n);
  return index;
}

static inline uint64_t unpermuted(uint64_t index, uint64_t n, uint64_t key) {
  uint64_t width = (uint64_t)sqrt((double)n) + 1, height = (n - 1) / width + 1;
  uint64_t y = index / width, x = index % width, rounds = n < 1 << 16 ? 12 : 3;
  do {
    for (uint64_t round = rounds; round-- > 0;) {
      y = (y + height - below(combine(key, x * 32 + 2 * round + 1), height)) % height;
      x = (x + width - below(combine(key, y * 32 + 2 * round), width)) % width;
    }
  } while (y * width + x >= n);
  return y * width + x;
}

Status permute(Int64s indices, Int64s epochs, int64_t n, int64_t seed, int64_t purpose,
               bool backwards, Int64s out) {
  REQUIRE(indices.size == out.size && epochs.size == out.size);
  uint64_t key = 0;
  for (int64_t first = 0; first < out.size; first += LANES) {
    uint64_t values[LANES] = {0}, keys[LANES] = {0};
    int count = LESSER(LANES, out.size - first);
    for (int64_t lane = 0, i = first; lane < count; lane++, i++) {
      REQUIRE(0 <= indices.at[i] && indices.at[i] < n);
      if (i == 0 || epochs.at[i] != epochs.at[i - 1]) key = key_of(seed, purpose, epochs.at[i], n);
      values[lane] = backwards ? unpermuted(indices.at[i], n, key) : (uint64_t)indices.at[i];
      keys[lane] = key;
    }
    if (!backwards) scramble(values, keys, LANES, n);
    for (int lane = 0; lane < count; lane++)
      out.at[first + lane] =
          values[lane] < (uint64_t)n ? values[lane] : permuted(values[lane], n, keys[lane]);
  }
  return OK;
}

/* The short last block, which may be empty, takes a seeded slot among the whole ones. */
typedef struct {
  uint64_t n, key, block, window, whole, tail, tail_slot;
} Blocks;

/* Permutes a place within its window of slots. */
static uint64_t within_window(const Blocks *b, uint64_t index, bool backwards) {
  uint64_t span = b->window * b->block, missing = b->block - b->tail;
  uint64_t tail_window = b->tail_slot / b->window;
  bool past_tail = index >= (tail_window + 1) * span - missing;
  uint64_t number = (index + (past_tail ? missing : 0)) / span;
  uint64_t start = number * span - (number > tail_window ? missing : 0);
  uint64_t stop = LESSER(b->n, (number + 1) * span - (number >= tail_window ? missing : 0));
  uint64_t key = combine(b->key, 2 + number);
  return start + (backwards ? unpermuted : permuted)(index - start, stop - start, key);
}

static uint64_t row_at(const Blocks *b, uint64_t place) {
  if (place >= b->tail_slot * b->block) {
    uint64_t past = place - b->tail_slot * b->block;
    if (past < b->tail) return b->whole * b->block + past;
    place -= b->tail;
  }
  return permuted(place / b->block, b->whole, combine(b->key, 1)) * b->block + place % b->block;
}

static uint64_t place_of(const Blocks *b, uint64_t row) {
  if (row >= b->whole * b->block) return b->tail_slot * b->block + row % b->block;
  uint64_t slot = unpermuted(row / b->block, b->whole, combine(b->key, 1));
  return slot * b->block + row % b->block + (slot >= b->tail_slot ? b->tail : 0);
}

Status permute_blocks(Int64s indices, Int64s epochs, int64_t n, int64_t seed, int64_t purpose,
                      int64_t block, int64_t window, bool backwards, Int64s out) {
  REQUIRE(indices.size == out.size && epochs.size == out.size);
  REQUIRE(0 < block && block <= 1LL << 40 && 0 < window && window <= 1 << 20);
  for (int64_t i = 0; i < out.size; i++) {
    REQUIRE(0 <= indices.at[i] && indices.at[i] < n);
    Blocks b = {n, key_of(seed, purpose, epochs.at[i], n), block, window, n / block, n % block, 0};
    b.tail_slot = below(combine(b.key, 0), b.whole + 1);
    out.at[i] = backwards ? within_window(&b, place_of(&b, indices.at[i]), true)
                          : row_at(&b, within_window(&b, indices.at[i], false));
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
