/* The loops that Python is too slow for. They take arrays and give arrays, and check every index
 * and size that they are handed. Only the files named bind_*.c know of Python. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "jaxlm_data needs a little-endian CPU"
#endif

/* Compiles a loop for AVX2 too, so that one wheel runs on any x86-64 CPU and is fast on most. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

#define INLINED inline __attribute__((always_inline)) /* so that it is vectorized too */

static INLINED uint64_t word_at(const uint8_t *bytes) {
  uint64_t word;
  return memcpy(&word, bytes, 8), word;
}

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* Writing a batch waits on memory, as each line is loaded before it is written. Asking for the
 * lines that come AHEAD values later, a STRIDE at a time, nearly doubles the rate. It never faults.
 */
enum { STRIDE = 128, AHEAD = 3 * STRIDE };
static inline void prefetch_stride(const int32_t *run, int64_t at) {
  for (int line = 0; line < STRIDE / 16; line++)
    __builtin_prefetch((const void *)((uintptr_t)run + 4 * at + 64 * line), 0, 3);
}

/* Marks a pointer from malloc, to be freed when it goes out of scope. */
#define FREED __attribute__((cleanup(free_pointer)))
static inline void free_pointer(void *pointer) { free(*(void **)pointer); }

// clang-format off
typedef struct { uint8_t *at; int64_t size; } Bytes;
typedef struct { int32_t *at; int64_t size; } Int32s;
typedef struct { int64_t *at; int64_t size; } Int64s;
typedef struct { double *at; int64_t size; } Doubles;
// clang-format on

typedef enum {
  OK,
  BAD_ARGUMENT, /* an index or a size is out of range */
  NO_MEMORY,
  UNREADABLE, /* a system call failed, or the file is not as it was when opened */
  DAMAGED,    /* stored bytes fail their checksum, or do not parse */
  TOO_WIDE,   /* a value does not fit int32 */
  NO_FEATURE, /* a record lacks the feature that was asked for */
  BAD_SPAN,   /* a span leaves its stream, or overfills its row */
  BAD_VALUE,  /* a value has a bit that its column forbids, as a negative id does */
  MISMATCH,   /* a block of a file fails the checksum that we wrote for it */
} Status;

#define REQUIRE(condition) \
  if (!(condition)) return BAD_ARGUMENT
#define TRY(call)                      \
  do {                                 \
    Status failure = (call);           \
    if (failure != OK) return failure; \
  } while (0)

/* Finds item i of some that lie end to end in `data`. */
static inline Status item_of(Bytes data, Int64s ends, int64_t i, Bytes *item) {
  int64_t start = i ? ends.at[i - 1] : 0, stop = ends.at[i];
  REQUIRE(0 <= start && start <= stop && stop <= data.size);
  *item = (Bytes){data.at + start, stop - start};
  return OK;
}

/* permute.c. These results are part of the stored order of rows. */
Status row_keys(int64_t seed, int64_t purpose, Int64s epochs, Int64s indices, Int64s out);
Status combine_keys(Int64s keys, Int64s values, Int64s out);
Status scale_keys(Int64s keys, Int64s bounds, Int64s out);
Status permute(Int64s indices, Int64s epochs, int64_t n, int64_t seed, int64_t purpose,
               bool backwards, Int64s out);
Status permute_blocks(Int64s indices, Int64s epochs, int64_t n, int64_t seed, int64_t purpose,
                      int64_t block, int64_t window, bool backwards, Int64s out);
Status swap_places(Int64s values, Int64s first, Int64s second);
Status pick_slots(Bytes eligible, Int64s keys, Int64s counts, Int64s out);

typedef struct Checks Checks;

/* blend.c. Leaves are numbered from 0, and nodes after them, each after its children. */
typedef struct {
  int64_t left, right;
  uint64_t share_high, share_low; /* the left child's share of the rows, to 128 binary places */
} Node;
typedef struct {
  const Node *nodes;
  int64_t node_count, leaves, root;
} Tree;
typedef struct {
  Doubles weights;
  Int64s limits; /* a source that has been drawn this often drops out */
  int64_t every; /* rows between two snapshots of the counts */
} Greedy;
Status even_locate(Tree tree, Int64s positions, Int64s sources, Int64s draws);
Status even_counts(Tree tree, int64_t position, Int64s counts);
Status greedy_advance(Greedy rule, Int64s counts, int64_t start, Int64s snapshots);
Status greedy_locate(Greedy rule, Int64s snapshots, const Checks *checks, Int64s positions,
                     Int64s sources, Int64s draws);

/* pack.c */
Status pack_bins(Int32s sizes, int64_t capacity, int64_t most, Int32s scratch, Int32s items,
                 Int32s starts, int64_t *bin_count);

/* crc.c. The size of a checked block is part of the stored format. */
enum { CHECKED_BLOCK = 1024 };
static inline int64_t blocks_in(int64_t size) {
  return size / CHECKED_BLOCK + (size % CHECKED_BLOCK > 0);
}
uint32_t crc32c(Bytes data, uint32_t crc);
Status sum_pieces(Bytes data, Int64s ends, Int64s out);
uint32_t crc_join(uint32_t first, uint32_t second, int64_t second_size);
Status sum_blocks(Bytes data, uint32_t seed, Bytes out);
int64_t find_damage(Bytes data, uint32_t seed, const uint8_t *stored);

/* table.c. A large table of the cache is checked as it is read. Any other has Checks of zeros. */
struct Checks {
  Bytes values, sums;
  Bytes passed;                               /* a bit for each block, which threads share */
  bool (*mend)(void *context, int64_t block); /* puts the right bytes at the same address */
  void *context;
};
typedef struct {
  int64_t start, stride, width; /* in bytes */
  int64_t count;
} RowLayout;
Status check_blocks(const Checks *checks, int64_t start, int64_t size);
Status check_rows(const Checks *checks, RowLayout rows, Int64s indices);

static inline bool has_passed(const Checks *checks, uint64_t block) {
  return __atomic_load_n(&checks->passed.at[block / 8], __ATOMIC_ACQUIRE) >> block % 8 & 1;
}

/* The usual case, which is worth no call: the bytes lie in one block, and that has passed. */
static inline bool have_passed(const Checks *checks, uint64_t start, uint64_t size) {
  return start < (uint64_t)checks->values.size && size <= CHECKED_BLOCK - start % CHECKED_BLOCK &&
         has_passed(checks, start / CHECKED_BLOCK);
}

/* Makes sure of some bytes of a table. What was read from them before this may have been wrong. */
static inline Status check(const Checks *checks, const void *at, int64_t size) {
  int64_t start = (uintptr_t)at - (uintptr_t)checks->values.at;
  return !checks->mend || have_passed(checks, start, size) ? OK : check_blocks(checks, start, size);
}

/* Finds the last of `count` rows whose `field`, such as ->start, is at most `value`, or else the
 * first row. A large table is seldom in the cache, so it asks ahead for the rows that may come two
 * steps later. */
#define LAST_UP_TO(row, count, field, value)                                            \
  for (int64_t left = (count); left > 1; left -= left / 2) {                            \
    for (int i = 1; left > 64 && i < 8; i += 2) __builtin_prefetch(&row[left / 8 * i]); \
    row += (row + left / 2) field <= (value) ? left / 2 : 0;                            \
  }

/* Sets `above` to what `search` gives: how many of `count` sorted rows begin with at most `value`.
 * Whatever damage a search meets, it is right if the sound rows on each side of its answer agree.
 * So only those are checked, and they can disagree only if the table has just been mended. */
#define CHECKED_SEARCH(above, search, checks, rows, count, value)                               \
  for (bool is_right = false; !is_right;) {                                                     \
    above = (search);                                                                           \
    if (!(checks)->mend) break;                                                                 \
    bool has_before = above > 0, has_after = above < (count);                                   \
    TRY(check(checks, &(rows)[above - has_before], (has_before + has_after) * sizeof *(rows))); \
    is_right = (!has_before || *(const int64_t *)&(rows)[above - 1] <= (value)) &&              \
               (!has_after || (value) < *(const int64_t *)&(rows)[above]);                      \
  }

/* fetch.c and checked.c */
typedef struct File File;
typedef struct {
  File *file;
  int64_t offset, size;
  int64_t first, stop; /* the caller's own notes */
} Read;
typedef struct {
  int64_t first;  /* of the read that failed */
  int error;      /* errno, or 0 */
  int64_t offset; /* after MISMATCH, where the block begins in its file */
} Fault;
/* What a fetch tells its caller, and while it runs, any thread that wonders why it takes so long.
 */
typedef struct {
  Fault fault;
  int64_t bytes; /* that it has asked of files */
  Bytes awaited; /* the paths of the files in its latest system call, each ended by a zero */
} Report;
typedef struct {
  int64_t modified, changed; /* in nanoseconds */
} Times;
/* The file `home` has, from `offset` on, what `sum_blocks` gives for a file's first `size` bytes.
 */
typedef struct {
  File *home; /* NULL if the file has no checksums */
  int64_t offset, size;
  uint32_t seed;
} Checksums;
typedef Status (*Deliver)(void *context, const Read *read, const Read *next, const uint8_t *bytes);
File *file_new(const char *path, int64_t size, Times times, int64_t most_held);
Checksums *file_checksums(File *file);
void file_renew(File *file, Times times);
void file_free(File *file);
Status fetch(const Read *reads, int64_t count, Deliver deliver, void *context, Report *report);
Status fetch_checked(const Read *reads, int64_t count, Deliver deliver, void *context,
                     Report *report);

/* gather.c. A stream is some ranges of one column that is stored in parts, each in blocks. */
typedef struct {
  int width;
  bool is_signed, big_endian;
  int32_t forbidden; /* the bits that no value may have */
} Type;
typedef struct {
  File *file; /* NULL unless the core can read the values from a local file */
  Type type;
  int64_t is_encoded; /* its blocks are decoded whole */
  Bytes feature; /* if not empty, its blocks are TFRecord frames, end to end, with this feature */
} Part;
typedef struct {
  int64_t first, offset, size, part; /* a last block only marks the column's end */
} Block;
typedef struct {
  int64_t start, column_start; /* a last range only marks the stream's end */
} Range;
typedef struct {
  int64_t number;
  const Range *ranges;
  const Block *blocks;
  Part *parts;
  int64_t range_count, block_count, part_count;
  Bytes memory; /* if not empty, the values lie here */
  Checks range_checks, block_checks, memory_checks;
} Stream;
/* `count` of a block's `total` values, after the first `skip`, which go to `at` in an output. */
typedef struct {
  const Stream *stream;
  Block block;
  int64_t total, skip, count, output, at;
} Piece;
typedef struct {
  const Int32s *outputs;
  int64_t output_count;
  Piece *pieces;
  int64_t piece_count, room;
  int64_t last_range, last_block; /* of whichever stream; only hints */
  Piece refused;                  /* after BAD_VALUE, the piece that has it */
} Gather;
Status widen(const uint8_t *source, Type type, int32_t *target, int64_t count, const int32_t *next);
Status gather_add(Gather *gather, const Stream *stream, int64_t position, int64_t count,
                  int64_t output, int64_t at);
Status gather_run_length(Gather *gather, const Stream *stream, int64_t position, int64_t *length);
Status gather_run(Gather *gather, Report *report);

/* place.c */
enum { TOKENS, TARGETS, MASK, SEGMENT_IDS, POSITIONS, ATTENTION_SPAN, COLUMNS };
typedef struct {
  const Stream *tokens, *targets, *loss; /* without `loss`, every target is scored */
  Int64s bounds;                         /* a new segment begins at each of these positions */
  Checks bound_checks;
  Int32s prefix, suffix;
  int64_t length, pad;
  int64_t shift;       /* 1 if a span's last token is only a target */
  int64_t joined;      /* 1 if prefix, spans and suffix are one text that is shifted as a whole */
  int64_t pads_left;   /* 1 if the padding comes first */
  Int64s outputs;      /* for each of the COLUMNS, the output that it fills, or -1 */
  Int64s rows, counts; /* without `counts`, each row has one span */
  Int64s start, stop, context;    /* without `context`, no slot is only context */
  Int64s hole_starts, hole_stops; /* for `blank`: sorted ranges of positions */
} Placing;
/* The spans that one placing gives a row. */
typedef struct {
  const Placing *placing;
  int64_t first_span, stop_span;
} RowPart;
/* The placings of many batches, by row, so that any of the batches can be filled on its own. */
typedef struct {
  Placing *placings;
  int64_t placing_count, row_count;
  RowPart *parts;
  int64_t *first_parts; /* of each row, and last how many there are */
} Plan;
Status list_parts(Plan *plan, int64_t *failed);
Status place(Gather *gather, const Plan *plan, Int64s edges);
Status blank(Gather *gather, const Placing *placing);

/* example.c, riegeli.c and tfrecord.c */
typedef struct {
  const uint8_t *at, *end;
} Wire;
bool read_varint(Wire *wire, uint64_t *value);
Status example_parse(Bytes record, Bytes key, Int32s out, int64_t *count);
/* Takes values until `out` is full, after passing over `skip` of them. */
typedef struct {
  Int32s out;
  int64_t skip, count;
} Excerpt;
Status example_excerpt(Bytes record, Bytes key, Excerpt *excerpt);
uint64_t example_signature(Bytes record);
Status example_encode(const Bytes *keys, int64_t key_count, Int32s values, Int64s ends, Bytes out,
                      Int64s starts);
Status riegeli_unwrap(Bytes chunk, int64_t offset, Bytes out, int64_t *stored, int64_t *decoded);
int64_t riegeli_bounds(Bytes window, int64_t offset, Int64s bounds);
uint32_t tfrecord_checksum(Bytes data);
Status tfrecord_excerpt(Bytes frames, Bytes key, Excerpt *excerpt);
Status tfrecord_unwrap(Bytes data, Bytes out, Int64s ends, int64_t *count);
