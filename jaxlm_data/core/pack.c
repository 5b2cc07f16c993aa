/* Best-fit decreasing, in time linear in the number of items. */
#include "core.h"

/* The open bins, stacked by their room. `bits` marks the rooms in use, and `summary` its words. */
typedef struct {
  int32_t *top, *under;
  uint64_t *bits, *summary;
  int64_t summary_size;
} Shelves;

static void put_bin(Shelves *open, int32_t bin, int64_t room) {
  open->under[bin] = open->bits[room >> 6] >> (room & 63) & 1 ? open->top[room] : -1;
  open->top[room] = bin;
  open->bits[room >> 6] |= 1ULL << (room & 63);
  open->summary[room >> 12] |= 1ULL << (room >> 6 & 63);
}

static int32_t take_bin(Shelves *open, int64_t room) {
  int32_t bin = open->top[room];
  open->top[room] = open->under[bin];
  if (open->top[room] < 0) open->bits[room >> 6] &= ~(1ULL << (room & 63));
  if (!open->bits[room >> 6]) open->summary[room >> 12] &= ~(1ULL << (room >> 6 & 63));
  return bin;
}

/* Returns the least room of `size` or more that an open bin has, or -1. */
static int64_t least_room(const Shelves *open, int64_t size) {
  uint64_t near = open->bits[size >> 6] >> (size & 63);
  if (near) return size + __builtin_ctzll(near);
  int64_t next = (size >> 6) + 1;
  for (int64_t i = next >> 6; i < open->summary_size; i++) {
    uint64_t words = open->summary[i] & (i == next >> 6 ? ~0ULL << (next & 63) : ~0ULL);
    if (!words) continue;
    int64_t word = i * 64 + __builtin_ctzll(words);
    return word * 64 + __builtin_ctzll(open->bits[word]);
  }
  return -1;
}

/* Lists the items that are not empty, largest first. Those of each size end at `ends[size]`. */
static Status sort_items(Int32s sizes, int64_t capacity, Int32s order, int64_t *ends) {
  for (int64_t i = 0; i < sizes.size; i++) {
    REQUIRE(0 <= sizes.at[i] && sizes.at[i] <= capacity);
    if (sizes.at[i]) ends[sizes.at[i] - 1]++;
  }
  for (int64_t size = capacity - 1; size >= 0; size--) ends[size] += ends[size + 1];
  REQUIRE(ends[0] == order.size);
  for (int64_t i = 0; i < sizes.size; i++)
    if (sizes.at[i]) order.at[ends[sizes.at[i]]++] = (int32_t)i;
  return OK;
}

/* Bin b gets items[starts[b] … starts[b + 1]), and `most` at most. `items` has a place for each
 * item that is not empty, `scratch` twice as many, and `starts` one more. */
Status pack_bins(Int32s sizes, int64_t capacity, int64_t most, Int32s scratch, Int32s items,
                 Int32s starts, int64_t *bin_count) {
  REQUIRE(0 < capacity && capacity < INT32_MAX && sizes.size <= INT32_MAX);
  REQUIRE(scratch.size == 2 * items.size && starts.size == items.size + 1);
  int32_t *order = scratch.at, *bin_of = scratch.at + items.size, *held = starts.at, used = 0;
  FREED int64_t *ends = calloc(capacity + 1, sizeof(int64_t));
  FREED int32_t *top = calloc(capacity + 1, sizeof(int32_t));
  FREED uint64_t *bits = calloc(capacity / 64 + 1, 8);
  FREED uint64_t *summary = calloc(capacity / 4096 + 2, 8);
  if (!ends || !top || !bits || !summary) return NO_MEMORY;
  TRY(sort_items(sizes, capacity, (Int32s){order, items.size}, ends));

  Shelves open = {top, items.at, bits, summary, capacity / 4096 + 2}; /* `items` is filled last */
  memset(held, 0, starts.size * sizeof(int32_t));
  for (int64_t size = capacity, i = 0; size > 0; size--) {
    for (; i < ends[size]; i++) {
      int64_t room = least_room(&open, size);
      int32_t bin = bin_of[i] = room < 0 ? used++ : take_bin(&open, room);
      room = (room < 0 ? capacity : room) - size;
      if (++held[bin] < most && room) put_bin(&open, bin, room);
    }
  }
  for (int32_t bin = 0; bin < used; bin++) starts.at[bin + 1] += starts.at[bin];
  for (int64_t i = items.size - 1; i >= 0; i--) items.at[--starts.at[bin_of[i]]] = order[i];
  *bin_count = used;
  return OK;
}
