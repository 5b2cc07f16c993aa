/* Checks what is fetched from files that have checksums, before any of it is delivered.
 *
 * The checksums of all reads are fetched first. Then each read is widened to whole blocks, which
 * lie in the same pages as the bytes that were asked for, and summed while the CPU caches it. */
#include "core.h"

typedef struct {
  const Read *reads; /* as they were asked for */
  const uint8_t *sums;
  Deliver deliver;
  void *context;
  int64_t damage; /* the offset of the block that failed */
} Check;

/* In the reads that are made here, `first` is the number of the one that was asked for, and `stop`
 * is where its checksums lie in `sums`. */
static Status keep_sums(void *sums, const Read *read, const Read *next, const uint8_t *bytes) {
  (void)next;
  memcpy((uint8_t *)sums + read->stop, bytes, read->size);
  return OK;
}

static Status check_and_deliver(void *context, const Read *wide, const Read *next,
                                const uint8_t *bytes) {
  Check *check = context;
  const Read *read = &check->reads[wide->first];
  const Checksums *checksums = file_checksums(read->file);
  if (checksums->home) {
    Bytes blocks = {(uint8_t *)bytes, wide->size};
    int64_t block = find_damage(blocks, checksums->seed, check->sums + wide->stop);
    if (block >= 0) return check->damage = wide->offset + block * CHECKED_BLOCK, MISMATCH;
  }
  bytes += read->offset - wide->offset;
  return check->deliver(check->context, read, &check->reads[next->first], bytes);
}

/* As `fetch`. After MISMATCH, the fault has the offset of the block. */
Status fetch_checked(const Read *reads, int64_t count, Deliver deliver, void *context,
                     Report *report) {
  int64_t unchecked = 0;
  while (unchecked < count && !file_checksums(reads[unchecked].file)->home) unchecked++;
  if (unchecked == count) return fetch(reads, count, deliver, context, report);

  FREED Read *wide = malloc(2 * count * sizeof(Read));
  if (!wide) return NO_MEMORY;
  Read *sum_reads = wide + count;
  int64_t sum_count = 0, sum_bytes = 0;
  for (int64_t i = 0; i < count; i++) {
    const Read *read = &reads[i];
    const Checksums *checksums = file_checksums(read->file);
    wide[i] = (Read){read->file, read->offset, read->size, i, sum_bytes};
    if (!checksums->home) continue;
    REQUIRE(read->offset >= 0 && read->size >= 0);
    if (read->offset > checksums->size - read->size)
      return report->fault = (Fault){.first = read->first}, DAMAGED;
    int64_t first = read->offset / CHECKED_BLOCK, stop = blocks_in(read->offset + read->size);
    wide[i].offset = first * CHECKED_BLOCK;
    wide[i].size = LESSER(stop * CHECKED_BLOCK, checksums->size) - wide[i].offset;
    int64_t size = 4 * (stop - first);
    sum_reads[sum_count++] =
        (Read){checksums->home, checksums->offset + 4 * first, size, i, sum_bytes};
    sum_bytes += size;
  }
  FREED uint8_t *sums = malloc(sum_bytes + 1);
  if (!sums) return NO_MEMORY;
  Check check = {reads, sums, deliver, context, 0};
  Status status = fetch(sum_reads, sum_count, keep_sums, sums, report);
  if (!status) status = fetch(wide, count, check_and_deliver, &check, report);
  Fault *fault = &report->fault;
  if (status) *fault = (Fault){reads[fault->first].first, fault->error, check.damage};
  return status;
}
