/* Lays spans end to end in rows. Constants are written at once, and copies are left to a gather. */
#include "core.h"

typedef struct {
  Gather *gather;
  const Placing *placing;
  int64_t first_output;           /* of its batch */
  int64_t first;                  /* where its used slots begin in each output */
  int64_t used;                   /* the slots that are not padding */
  int64_t segment, segment_start; /* the last number given, and where the next segment begins */
} Row;

VECTORIZED static void write_run(int32_t *target, int64_t count, int32_t value, int32_t step) {
  for (int64_t at = 0; at < count; at += STRIDE) {
    prefetch_stride(target + at, AHEAD); /* most often, the next row follows this one */
    for (int64_t i = at; i < LESSER(at + STRIDE, count); i++, value += step) target[i] = value;
  }
}

static int32_t *slots_of(const Row *row, int column) {
  int64_t output = row->placing->outputs.at[column];
  return output < 0 ? NULL : row->gather->outputs[row->first_output + output].at + row->first;
}

/* Keeps a run within the used slots, and returns how many values fell off its front. In a joined
 * text, each target and its mask stand one slot before that token. */
static int64_t clip(const Row *row, int column, int64_t *at, int64_t *count) {
  int64_t start = *at - (column == TARGETS || column == MASK ? row->placing->joined : 0);
  *at = GREATER(start, 0);
  *count = LESSER(start + *count, row->used) - *at;
  return *at - start;
}

static void fill(const Row *row, int column, int64_t at, int64_t count, int32_t value,
                 int32_t step) {
  int32_t *slots = slots_of(row, column);
  clip(row, column, &at, &count);
  if (slots && count > 0) write_run(slots + at, count, value, step);
}

static Status copy(const Row *row, int column, int64_t at, int64_t count, const Stream *stream,
                   int64_t position) {
  int64_t output = row->placing->outputs.at[column];
  position += clip(row, column, &at, &count);
  if (output < 0 || count <= 0) return OK;
  return gather_add(row->gather, stream, position, count, row->first_output + output,
                    row->first + at);
}

static void end_segment(Row *row, int64_t stop) {
  int64_t start = row->segment_start, count = LESSER(stop, row->used) - start;
  if (count <= 0) return;
  fill(row, SEGMENT_IDS, start, count, (int32_t)++row->segment, 0);
  fill(row, POSITIONS, start, count, 0, 1);
  fill(row, ATTENTION_SPAN, start, count, (int32_t)(count - 1), -1);
  row->segment_start = stop;
}

static void place_ids(const Row *row, Int32s ids, int64_t at, bool is_scored) {
  const Placing *placing = row->placing;
  for (int64_t i = 0; i < ids.size; i++) {
    fill(row, TOKENS, at + i, 1, ids.at[i], 0);
    fill(row, TARGETS, at + i, 1, placing->joined ? ids.at[i] : (int32_t)placing->pad, 0);
    fill(row, MASK, at + i, 1, is_scored, 0);
  }
}

/* Returns how many bounds are at most `position`. */
static int64_t bounds_up_to(Int64s bounds, int64_t position) {
  if (!bounds.size) return 0;
  const int64_t *bound = bounds.at;
  LAST_UP_TO(bound, bounds.size, [0], position);
  return bound - bounds.at + (*bound <= position);
}

/* As `bounds_up_to`. In a view whose runs each begin at a bound, the number of a run says it. */
static int64_t bounds_from_run(Int64s bounds, int64_t position, int64_t run) {
  bool fits = run + 1 < bounds.size && bounds.at[run] <= position && position < bounds.at[run + 1];
  return fits ? run + 1 : bounds_up_to(bounds, position);
}

/* Copies a span's tokens and targets by turns, for each run that lies together in a view, so that
 * the two share a read. */
static Status copy_span(const Row *row, int64_t at, int64_t start, int64_t count) {
  const Placing *placing = row->placing;
  int64_t shift = placing->shift, size = count ? count + shift : 0;
  for (int64_t from = 0, to; from < size; from = to) {
    int64_t together;
    TRY(gather_run_length(row->gather, placing->tokens, start + from, &together));
    to = from + LESSER(size - from, together);
    int64_t target = GREATER(from, shift);
    TRY(copy(row, TOKENS, at + from, LESSER(to, count) - from, placing->tokens, start + from));
    TRY(copy(row, TARGETS, at + target - shift, to - target, placing->targets, start + target));
  }
  return OK;
}

/* Places `count` tokens from `start` on at slot `at`, with a segment for each document. */
static Status place_span(Row *row, int64_t at, int64_t start, int64_t count, int64_t context) {
  const Placing *placing = row->placing;
  Int64s bounds = placing->bounds;
  int64_t together;
  if (count) TRY(gather_run_length(row->gather, placing->tokens, start, &together));
  int64_t run = row->gather->last_range;
  if (run < bounds.size) __builtin_prefetch(&bounds.at[run]);
  TRY(copy_span(row, at, start, count));
  const Checks *checks = &placing->bound_checks;
  int64_t next = 0;
  CHECKED_SEARCH(next, bounds_from_run(bounds, start, run), checks, bounds.at, bounds.size, start);
  for (int64_t from = 0, to; from < count; from = to) {
    while (next < bounds.size && bounds.at[next] <= start + from)
      if (++next < bounds.size) TRY(check(checks, &bounds.at[next], sizeof *bounds.at));
    int64_t bound = next < bounds.size ? bounds.at[next] - start : INT64_MAX;
    to = LESSER(bound, count);
    if (at + from > placing->prefix.size) end_segment(row, at + from);
    /* A document's last slot is not scored if its target is the next document's first token. */
    int64_t scored = LESSER(GREATER(from, context), to);
    int64_t unscored = GREATER(scored, to == bound ? to - placing->shift : to);
    fill(row, MASK, at + from, scored - from, 0, 0);
    fill(row, MASK, at + unscored, to - unscored, 0, 0);
    if (placing->loss)
      TRY(copy(row, MASK, at + scored, unscored - scored, placing->loss,
               start + scored + placing->shift));
    else
      fill(row, MASK, at + scored, unscored - scored, 1, 0);
  }
  return OK;
}

/* Checks a row's spans, and works out which of its slots they use. */
static Status measure_row(Row *row, int64_t first_span, int64_t stop_span) {
  const Placing *placing = row->placing;
  int64_t size = placing->tokens->ranges[placing->tokens->range_count].start;
  int64_t text = placing->prefix.size + placing->suffix.size;
  for (int64_t i = first_span; i < stop_span; i++) {
    int64_t start = placing->start.at[i], stop = placing->stop.at[i];
    if (start < 0 || stop < start || stop > size) return BAD_SPAN;
    if (__builtin_add_overflow(text, GREATER(stop - start - placing->shift, 0), &text))
      return BAD_SPAN;
  }
  row->used = GREATER(text - placing->joined, 0);
  if (row->used > placing->length) return BAD_SPAN;
  if (placing->pads_left) row->first += placing->length - row->used;
  return OK;
}

static Status place_row(Row *row, int64_t first_span, int64_t stop_span) {
  const Placing *placing = row->placing;
  int64_t at = placing->prefix.size, padding = placing->length - row->used;
  place_ids(row, placing->prefix, 0, false);
  for (int64_t i = first_span; i < stop_span; i++) {
    int64_t count = GREATER(placing->stop.at[i] - placing->start.at[i] - placing->shift, 0);
    int64_t context = placing->context.size ? placing->context.at[i] : 0;
    TRY(place_span(row, at, placing->start.at[i], count, context));
    at += count;
  }
  place_ids(row, placing->suffix, at, placing->joined);
  end_segment(row, row->used);
  for (int column = 0; column < COLUMNS && padding; column++)
    if (slots_of(row, column))
      write_run(slots_of(row, column) + (placing->pads_left ? -padding : row->used), padding,
                column <= TARGETS ? (int32_t)placing->pad : 0, 0);
  return OK;
}

/* Makes padding of the slots whose tokens lie in holes, and clears each target that does. */
static Status blank_row(Row *row, int64_t first_span, int64_t stop_span) {
  const Placing *placing = row->placing;
  Int64s starts = placing->hole_starts, stops = placing->hole_stops;
  int64_t at = placing->prefix.size, shift = placing->shift;
  for (int64_t i = first_span; i < stop_span; i++) {
    int64_t start = placing->start.at[i], stop = placing->stop.at[i];
    int64_t count = GREATER(stop - start - shift, 0), hole = bounds_up_to(stops, start);
    for (; count && hole < starts.size && starts.at[hole] < stop; hole++) {
      REQUIRE(stops.at[hole] > start);
      int64_t from = GREATER(starts.at[hole], start) - start;
      int64_t to = LESSER(stops.at[hole] - start, count), before = GREATER(from - shift, 0);
      for (int column = 0; column < COLUMNS; column++) {
        int32_t value = column <= TARGETS ? (int32_t)placing->pad : 0;
        if (column == TARGETS || column == MASK)
          fill(row, column, at + before, to - before + placing->joined, value, 0);
        else
          fill(row, column, at + from, to - from, value, 0);
      }
    }
    at += count;
  }
  return OK;
}

/* Lists the part of each of a placing's rows, in the placing's own order. */
static Status split_placing(const Placing *placing, RowPart *parts) {
  REQUIRE(placing->tokens && placing->outputs.size == COLUMNS && placing->length > 0);
  REQUIRE((placing->shift | placing->joined) >> 1 == 0);
  const Stream *tokens = placing->tokens; /* whose last range gives `measure_row` its size */
  TRY(check(&tokens->range_checks, &tokens->ranges[tokens->range_count], sizeof(Range)));
  int64_t spans = placing->start.size, span = 0;
  if (placing->stop.size != spans || (placing->context.size && placing->context.size != spans) ||
      (placing->counts.size && placing->counts.size != placing->rows.size))
    return BAD_SPAN;
  for (int64_t i = 0; i < placing->rows.size; i++) {
    int64_t count = placing->counts.size ? placing->counts.at[i] : 1;
    if (count < 0 || count > spans - span) return BAD_SPAN;
    TRY(measure_row(&(Row){.placing = placing}, span, span + count));
    parts[i] = (RowPart){placing, span, span + count};
    span += count;
  }
  return span == spans ? OK : BAD_SPAN;
}

/* Checks a plan's placings, and sorts their parts by row. `failed` is the number of a bad one. The
 * caller frees `parts` and `first_parts`. */
Status list_parts(Plan *plan, int64_t *failed) {
  REQUIRE(0 <= plan->row_count && plan->row_count < INT32_MAX);
  int64_t count = 0;
  for (int64_t i = 0; i < plan->placing_count; i++) count += plan->placings[i].rows.size;
  FREED RowPart *parts = malloc((count + 1) * sizeof(RowPart));
  FREED int64_t *rows = malloc((count + 1) * sizeof(int64_t));
  plan->parts = malloc((count + 1) * sizeof(RowPart));
  int64_t *firsts = plan->first_parts = calloc(plan->row_count + 2, sizeof(int64_t));
  if (!parts || !rows || !plan->parts || !firsts) return NO_MEMORY;
  for (int64_t i = 0, at = 0; i < plan->placing_count; i++) {
    const Placing *placing = &plan->placings[ *failed = i];
    TRY(split_placing(placing, &parts[at]));
    for (int64_t j = 0; j < placing->rows.size; j++, at++) {
      rows[at] = placing->rows.at[j];
      REQUIRE(0 <= rows[at] && rows[at] < plan->row_count);
      firsts[rows[at] + 2]++;
    }
  }
  for (int64_t row = 0; row < plan->row_count; row++) firsts[row + 2] += firsts[row + 1];
  for (int64_t i = 0; i < count; i++) plan->parts[firsts[rows[i] + 1]++] = parts[i];
  return OK;
}

/* Visits a part in row `number` of the batch whose outputs begin at `first_output`. */
static Status visit_part(Gather *gather, const RowPart *part, int64_t first_output, int64_t number,
                         Status (*visit)(Row *, int64_t, int64_t)) {
  const Placing *placing = part->placing;
  Row row = {.gather = gather, .placing = placing, .first_output = first_output};
  REQUIRE(number >= 0 && !__builtin_mul_overflow(number, placing->length, &row.first));
  for (int column = 0; column < COLUMNS; column++) {
    int64_t output = placing->outputs.at[column];
    if (output < 0) continue;
    REQUIRE(output < gather->output_count - first_output);
    REQUIRE(row.first <= gather->outputs[first_output + output].size - placing->length);
  }
  TRY(measure_row(&row, part->first_span, part->stop_span));
  return visit(&row, part->first_span, part->stop_span);
}

/* Fills the batches that lie between `edges` among a plan's rows. Each has an equal share of the
 * outputs, in turn. Every slot of a row is written once, in each column that has an output. */
Status place(Gather *gather, const Plan *plan, Int64s edges) {
  for (int64_t batch = 0; batch + 1 < edges.size; batch++) {
    int64_t first = edges.at[batch], stop = edges.at[batch + 1];
    int64_t first_output = batch * (gather->output_count / (edges.size - 1));
    REQUIRE(0 <= first && stop <= plan->row_count);
    for (int64_t row = first; row < stop; row++)
      for (int64_t i = plan->first_parts[row]; i < plan->first_parts[row + 1]; i++)
        TRY(visit_part(gather, &plan->parts[i], first_output, row - first, place_row));
  }
  return OK;
}

Status blank(Gather *gather, const Placing *placing) {
  REQUIRE(placing->hole_starts.size == placing->hole_stops.size);
  FREED RowPart *parts = malloc((placing->rows.size + 1) * sizeof(RowPart));
  if (!parts) return NO_MEMORY;
  TRY(split_placing(placing, parts));
  for (int64_t i = 0; i < placing->rows.size; i++)
    TRY(visit_part(gather, &parts[i], 0, placing->rows.at[i], blank_row));
  return OK;
}
