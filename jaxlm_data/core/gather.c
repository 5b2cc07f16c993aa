/* Copies runs of streams into int32 outputs: cuts them into pieces, fetches, and widens. */
#include "core.h"

enum { LONGEST_PIECE = 1 << 15, LONGEST_READ = 1 << 18 }; /* values; bytes */
enum { NEAR = 8 };          /* blocks on each side of the last one found, which are tried first */
enum { WIDEST_GAP = 4096 }; /* bytes between pieces that cost less than another read */

/* Stored values need not be aligned. Unrolling hides the cost of gathering their bits. */
#define WIDEN_AS(type)                                          \
  _Pragma("GCC unroll 8") for (int64_t i = 0; i < count; i++) { \
    type value;                                                 \
    memcpy(&value, source + i * sizeof value, sizeof value);    \
    target[i] = (int32_t)value;                                 \
    spilled |= (int64_t)value ^ (int32_t)value;                 \
    used |= (int32_t)value;                                     \
  }

static INLINED Status widen_some(const uint8_t *restrict source, Type type,
                                 int32_t *restrict target, int64_t count) {
  int64_t spilled = 0;
  int32_t used = 0; /* the bits that any value has */
  if (type.big_endian) {
    int unused = type.is_signed ? 64 - 8 * type.width : 0;
    for (int64_t i = 0; i < count; i++) {
      uint64_t bits = 0;
      for (int j = 0; j < type.width; j++) bits = bits << 8 | *source++;
      int64_t value = (int64_t)(bits << unused) >> unused;
      target[i] = (int32_t)value;
      spilled |= value ^ target[i];
      used |= target[i];
    }
  } else if (type.width == 1) {
    if (type.is_signed) WIDEN_AS(int8_t) else WIDEN_AS(uint8_t)
  } else if (type.width == 2) {
    if (type.is_signed) WIDEN_AS(int16_t) else WIDEN_AS(uint16_t)
  } else if (type.width == 4) {
    WIDEN_AS(int32_t)
  } else {
    WIDEN_AS(int64_t)
  }
  if (spilled || (!type.is_signed && used < 0)) return TOO_WIDE;
  return used & type.forbidden ? BAD_VALUE : OK;
}

/* Converts `count` values. `next` is where the caller will write after these. */
VECTORIZED Status widen(const uint8_t *source, Type type, int32_t *target, int64_t count,
                        const int32_t *next) {
  int64_t at = 0, ahead = LESSER(AHEAD, count);
  for (; at + STRIDE <= count; at += STRIDE) {
    bool is_own = at + ahead < count;
    prefetch_stride(is_own ? target : next, at + ahead - (is_own ? 0 : count));
    TRY(widen_some(source + at * type.width, type, target + at, STRIDE));
  }
  return widen_some(source + at * type.width, type, target + at, count - at);
}

/* Returns how many rows of a stream's run table start at or before a position. Most often the last
 * of them is the one found last, or the next. */
static int64_t ranges_up_to(const Gather *gather, const Stream *stream, int64_t position) {
  for (int64_t i = gather->last_range; i < LESSER(gather->last_range + 2, stream->range_count); i++)
    if (stream->ranges[i].start <= position && position < stream->ranges[i + 1].start) return i + 1;
  const Range *range = stream->ranges;
  LAST_UP_TO(range, stream->range_count + 1, ->start, position);
  return range - stream->ranges + (range->start <= position);
}

static int64_t blocks_up_to(const Gather *gather, const Stream *stream, int64_t position) {
  const Block *block = stream->blocks;
  int64_t count = stream->block_count + 1, near = gather->last_block - NEAR;
  bool is_near = near >= 0 && near + 2 * NEAR < count && block[near].first <= position &&
                 position < block[near + 2 * NEAR].first;
  if (is_near) block += near, count = 2 * NEAR;
  LAST_UP_TO(block, count, ->first, position);
  return block - stream->blocks + (block->first <= position);
}

static INLINED Status range_at(Gather *gather, const Stream *stream, int64_t position,
                               const Range **range) {
  int64_t above = 0;
  CHECKED_SEARCH(above, ranges_up_to(gather, stream, position), &stream->range_checks,
                 stream->ranges, stream->range_count + 1, position);
  REQUIRE(0 < above && above <= stream->range_count);
  *range = &stream->ranges[gather->last_range = above - 1];
  REQUIRE(0 <= (*range)->start && (*range)->start <= position && position < (*range)[1].start);
  return OK;
}

/* Finds how many values, from `position` on, lie together in the stream's column. */
Status gather_run_length(Gather *gather, const Stream *stream, int64_t position, int64_t *length) {
  const Range *range;
  TRY(range_at(gather, stream, position, &range));
  *length = range[1].start - position;
  return OK;
}

/* Describes as many of the piece's values, from `position` on, as lie together in one block. */
static Status locate(Gather *gather, Piece *piece, int64_t position) {
  const Stream *stream = piece->stream;
  const Range *range;
  TRY(range_at(gather, stream, position, &range));
  piece->count = LESSER(piece->count, range[1].start - position);
  REQUIRE(!__builtin_add_overflow(position - range->start, range->column_start, &position));

  int64_t above = 0;
  CHECKED_SEARCH(above, blocks_up_to(gather, stream, position), &stream->block_checks,
                 stream->blocks, stream->block_count + 1, position);
  REQUIRE(0 < above && above <= stream->block_count);
  const Block *block = &stream->blocks[gather->last_block = above - 1];
  piece->block = *block;
  REQUIRE(0 <= block->first && block->first <= position);
  REQUIRE(position < block[1].first && 0 <= block->part && block->part < stream->part_count);
  REQUIRE(block->offset >= 0 && block->size >= 0 && block->size <= INT64_MAX - block->offset);
  piece->total = block[1].first - block->first;
  piece->skip = position - block->first;
  piece->count = LESSER(piece->count, piece->total - piece->skip);

  const Part *part = &stream->parts[block->part];
  if (part->is_encoded) return OK;
  /* Plain values can be read on their own, so the block shrinks to the piece. */
  int64_t size;
  REQUIRE(!__builtin_mul_overflow(piece->total, part->type.width, &size) && size <= block->size);
  piece->total = piece->count = LESSER(piece->count, LONGEST_PIECE);
  piece->block.first += piece->skip;
  piece->block.offset += piece->skip * part->type.width;
  piece->block.size = piece->count * part->type.width;
  piece->skip = 0;
  return OK;
}

static const Part *part_of(const Piece *piece) { return &piece->stream->parts[piece->block.part]; }

static int32_t *target_of(const Gather *gather, const Piece *piece) {
  return gather->outputs[piece->output].at + piece->at;
}

/* Notes that `count` values from `position` on go to `at` in an output. */
Status gather_add(Gather *gather, const Stream *stream, int64_t position, int64_t count,
                  int64_t output, int64_t at) {
  REQUIRE(stream && 0 <= output && output < gather->output_count);
  REQUIRE(at >= 0 && count >= 0 && count <= gather->outputs[output].size - at);
  while (count) {
    Piece piece = {.stream = stream, .count = count, .output = output, .at = at};
    TRY(locate(gather, &piece, position));
    position += piece.count, at += piece.count, count -= piece.count;
    if (stream->memory.size) {
      REQUIRE(piece.block.offset + piece.block.size <= stream->memory.size);
      TRY(check(&stream->memory_checks, stream->memory.at + piece.block.offset, piece.block.size));
      int32_t *target = target_of(gather, &piece);
      Status status = widen(stream->memory.at + piece.block.offset, part_of(&piece)->type, target,
                            piece.count, target + piece.count);
      if (status) return gather->refused = piece, status;
      continue;
    }
    if (gather->piece_count == gather->room) {
      Piece *grown = realloc(gather->pieces, (2 * gather->room + 1024) * sizeof(Piece));
      if (!grown) return NO_MEMORY;
      gather->pieces = grown, gather->room = 2 * gather->room + 1024;
    }
    gather->pieces[gather->piece_count++] = piece;
  }
  return OK;
}

/* Decodes the values that a read's pieces span, once, and copies each piece from them. */
static Status deliver_frames(const Gather *gather, const Read *read, const Read *next,
                             const uint8_t *bytes) {
  const Piece *first = &gather->pieces[read->first], *stop = &gather->pieces[read->stop];
  int64_t low = INT64_MAX, high = 0;
  for (const Piece *piece = first; piece < stop; piece++) {
    low = LESSER(low, piece->block.first + piece->skip);
    high = GREATER(high, piece->block.first + piece->skip + piece->count);
  }
  if (low < first->block.first || high - low > read->size) return DAMAGED; /* a byte a value */
  FREED int32_t *values = malloc((high - low) * sizeof(int32_t));
  if (!values) return NO_MEMORY;
  Excerpt excerpt = {{values, high - low}, .skip = low - first->block.first};
  TRY(tfrecord_excerpt((Bytes){(uint8_t *)bytes, read->size}, part_of(first)->feature, &excerpt));
  Type decoded = {4, .is_signed = true, .forbidden = part_of(first)->type.forbidden};
  for (const Piece *piece = first; piece < stop; piece++) {
    const Piece *after = piece + 1 < stop ? piece + 1 : &gather->pieces[next->first];
    const int32_t *source = values + (piece->block.first + piece->skip - low);
    TRY(widen((const uint8_t *)source, decoded, target_of(gather, piece), piece->count,
              target_of(gather, after)));
  }
  return OK;
}

static Status deliver_pieces(void *context, const Read *read, const Read *next,
                             const uint8_t *bytes) {
  Gather *gather = context;
  if (part_of(&gather->pieces[read->first])->is_encoded) {
    Status status = deliver_frames(gather, read, next, bytes);
    if (status) gather->refused = gather->pieces[read->first];
    return status;
  }
  for (int64_t i = read->first; i < read->stop; i++) {
    const Piece *piece = &gather->pieces[i];
    const Piece *after = &gather->pieces[i + 1 < read->stop ? i + 1 : next->first];
    if (!part_of(piece)->file) continue;
    Status status = widen(bytes + (piece->block.offset - read->offset), part_of(piece)->type,
                          target_of(gather, piece), piece->count, target_of(gather, after));
    if (status) return gather->refused = *piece, status;
  }
  return OK;
}

/* Whether a piece can share the read before it. Frames are decoded for one part, without a break.
 */
static bool can_join(const Gather *gather, const Read *last, int64_t i) {
  const Part *part = part_of(&gather->pieces[i]), *other = part_of(&gather->pieces[last->first]);
  const Block *block = &gather->pieces[i].block;
  int64_t start = block->offset - last->offset;
  if (last->file != part->file || start < 0) return false;
  if (start + block->size > GREATER(LONGEST_READ, last->size)) return false;
  if (!part->is_encoded && !other->is_encoded) return start - last->size <= WIDEST_GAP;
  return part == other && last->stop == i && start <= last->size;
}

/* Of the pieces that shared a read, finds one that lies in the block that failed its checksum. */
static void blame_piece(const Gather *gather, Fault *fault) {
  const File *file = part_of(&gather->pieces[fault->first])->file;
  for (int64_t i = fault->first; i < gather->piece_count; i++) {
    const Block *block = &gather->pieces[i].block;
    if (part_of(&gather->pieces[i])->file == file && fault->offset < block->offset + block->size &&
        block->offset - fault->offset < CHECKED_BLOCK) {
      fault->first = i;
      return;
    }
  }
}

/* Fills the pieces that it can read from local files, and keeps only the others. Pieces that follow
 * each other and lie close, as tokens and their targets do, share a read. A fault names a piece. */
Status gather_run(Gather *gather, Report *report) {
  FREED Read *reads = malloc((gather->piece_count + 1) * sizeof(Read));
  if (!reads) return NO_MEMORY;
  int64_t count = 0, left = 0;
  for (int64_t i = 0; i < gather->piece_count; i++) {
    const Piece *piece = &gather->pieces[i];
    File *file = part_of(piece)->file;
    if (!file) continue;
    int64_t start = piece->block.offset, stop = start + piece->block.size;
    Read *last = count ? &reads[count - 1] : NULL;
    if (last && can_join(gather, last, i)) {
      last->size = GREATER(last->size, stop - last->offset);
      last->stop = i + 1;
    } else {
      reads[count++] = (Read){file, start, stop - start, i, i + 1};
    }
  }
  Status status = fetch_checked(reads, count, deliver_pieces, gather, report);
  if (status == MISMATCH) blame_piece(gather, &report->fault);
  if (status) return status;
  for (int64_t i = 0; i < gather->piece_count; i++)
    if (!part_of(&gather->pieces[i])->file) gather->pieces[left++] = gather->pieces[i];
  gather->piece_count = left;
  return OK;
}
