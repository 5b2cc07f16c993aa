/* Fetches byte ranges from local files.
 *
 * The kernel does all copying: touching a memory map ourselves would raise SIGBUS if the file had
 * shrunk. Short reads of cached files are copied from their maps, dozens to a system call, which
 * needs no descriptor. Once a read has had to wait for storage, the system is told of all that
 * remain, so that it works on them at once, and they are read with pread. A file is checked after
 * it has been read, so no bytes of a changed file are ever returned. One that has checksums needs
 * no such check: see checked.c. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "core.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

enum {
  ROUND_READS = 256,
  ROUND_BYTES = 1 << 17, /* fetched before they are delivered, so that the CPU still caches them */
  LONGEST_MAPPED = 1 << 15,
  LINE = 64, /* of the CPU's cache. The kernel copies faster between like alignments. */
  MOST_LOW = 64,
  MOST_MAPS = 1 << 14, /* a quarter of Linux's default limit */
};
/* Files are mapped only on Linux. */
#ifdef __linux__
static const int64_t MOST_MAPPED_BYTES = 1LL << 38; /* page tables cost up to 0.2% of this */
#endif
static _Atomic int64_t held_files, maps, mapped_bytes;
static atomic_bool maps_refused;

/* A file's first read keeps a descriptor and a map, as far as there is room for them. Once they
 * are of no more use, the file stays BUSY, since another thread may still be reading through them.
 */
enum { UNREAD, BUSY, KEPT };
struct File {
  int64_t size, most_held;
  _Atomic int64_t modified, changed;
  Checksums checksums;
  atomic_int state;
  int descriptor;
  uint8_t *map;
  ino_t inode;
  int64_t path_size; /* with its zero */
  char path[];
};

File *file_new(const char *path, int64_t size, Times times, int64_t most_held) {
  File *file = malloc(sizeof(File) + strlen(path) + 1);
  if (!file) return NULL;
  *file = (File){.size = size, .most_held = most_held, .descriptor = -1};
  file->modified = times.modified;
  file->changed = times.changed;
  file->path_size = strlen(path) + 1;
  strcpy(file->path, path);
  return file;
}

Checksums *file_checksums(File *file) { return &file->checksums; }

static int64_t nanoseconds_of(struct timespec time) {
  return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

/* A writer can set the modification time back, but not the change time. That also moves when a file
 * loses its last name, after which no one can open it to write. */
static bool is_unchanged(const File *file, const struct stat *facts) {
  return facts->st_size == file->size && nanoseconds_of(facts->st_mtim) == file->modified &&
         (nanoseconds_of(facts->st_ctim) == file->changed || !facts->st_nlink);
}

/* Accepts new times. If another file has taken the path, what was kept is no longer used. */
void file_renew(File *file, Times times) {
  struct stat facts;
  if (file->state == KEPT && (stat(file->path, &facts) || facts.st_ino != file->inode))
    file->state = BUSY;
  file->modified = times.modified;
  file->changed = times.changed;
}

void file_free(File *file) {
  if (file->descriptor >= 0) {
    close(file->descriptor);
    held_files--;
  }
  if (file->map) {
    munmap(file->map, file->size);
    maps--;
    mapped_bytes -= file->size;
  }
  free(file);
}

static void keep(File *file, int descriptor, ino_t inode) {
  int expected = UNREAD;
  if (!atomic_compare_exchange_strong(&file->state, &expected, BUSY)) return;
  file->inode = inode;
#ifdef __linux__
  if (maps < MOST_MAPS && file->size <= MOST_MAPPED_BYTES - mapped_bytes) {
    void *map = mmap(NULL, file->size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (map != MAP_FAILED) {
      madvise(map, file->size, MADV_RANDOM);
      file->map = map;
      maps++;
      mapped_bytes += file->size;
    }
  }
#endif
  if (held_files < file->most_held) /* the low numbers are left to code that uses select() */
    file->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, held_files < MOST_LOW ? 3 : FD_SETSIZE);
  if (file->descriptor >= 0) {
    held_files++;
#ifdef POSIX_FADV_RANDOM
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
#endif
  }
  file->state = KEPT;
}

static int held_descriptor(const File *file) { return file->state == KEPT ? file->descriptor : -1; }

typedef struct {
  const Read *reads, *next, *end; /* in the order of their files; `next` has not been begun */
  Deliver deliver;
  void *context;
  Report *report;
  uint8_t *scratch;
  const Read *opened; /* the read that `descriptor` was opened for */
  int descriptor;
  bool is_held, is_cold;
  long sleeps;
  pid_t process;
  const Read *round[ROUND_READS];
  int64_t round_reads, round_bytes;
} Fetch;

static Status fail(Fetch *fetch, const Read *read, Status status, int error) {
  /* An NFS server has forgotten the descriptor. The next try opens the file by its path. */
  if (error == ESTALE && read->file->state == KEPT) read->file->state = BUSY;
  fetch->report->fault = (Fault){.first = read->first, .error = error};
  return status;
}

/* Adds a file to the report's list, which is `used` bytes long, and returns its new length. */
static int64_t list_awaited(const Fetch *fetch, int64_t used, const File *file) {
  Bytes list = fetch->report->awaited;
  if (file->path_size >= list.size - used) return used;
  memcpy(list.at + used, file->path, file->path_size);
  list.at[used + file->path_size] = 0; /* an empty path ends the list */
  return used + file->path_size;
}

static Status hand_over(Fetch *fetch, const Read *read, const uint8_t *bytes) {
  Status status = fetch->deliver(fetch->context, read, LESSER(read + 1, fetch->end - 1), bytes);
  return status ? fail(fetch, read, status, 0) : OK;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return nanoseconds_of(now);
}

/* How often this thread has slept, or 0 where the system does not say. */
static long sleeps(void) {
#ifdef RUSAGE_THREAD
  struct rusage usage;
  if (!getrusage(RUSAGE_THREAD, &usage)) return usage.ru_nvcsw;
#endif
  return 0;
}

static void announce(const Fetch *fetch) {
#ifdef POSIX_FADV_WILLNEED
  for (const Read *read = fetch->next, *end = fetch->end; read < end;) {
    const File *file = read->file;
    list_awaited(fetch, 0, file);
    int held = held_descriptor(file);
    int descriptor = held >= 0 ? held : open(file->path, O_RDONLY | O_CLOEXEC);
    for (; read < end && read->file == file; read++)
      posix_fadvise(descriptor, read->offset, read->size, POSIX_FADV_WILLNEED);
    if (held < 0 && descriptor >= 0) close(descriptor);
  }
#else
  (void)fetch;
#endif
}

/* Reads waited for storage if they were slow and the thread slept. Asking the page cache instead
 * (RWF_NOWAIT, mincore) does not work on every file system, or on other users' files. */
static void note_wait(Fetch *fetch, int64_t began, int64_t bytes) {
  if (fetch->is_cold || nanoseconds() - began < 15000 + bytes / 2) return;
  fetch->is_cold = !fetch->sleeps || sleeps() != fetch->sleeps;
  if (fetch->is_cold) announce(fetch);
}

/* Checks the file that has been read through a descriptor, and lets go of it. */
static Status finish_file(Fetch *fetch) {
  const Read *read = fetch->opened;
  fetch->opened = NULL;
  if (!read || (fetch->is_held && read->file->checksums.home)) return OK;
  list_awaited(fetch, 0, read->file);
  struct stat facts;
  int error = fstat(fetch->descriptor, &facts) ? errno : 0;
  bool same = !error && (read->file->checksums.home || is_unchanged(read->file, &facts));
  if (same && !fetch->is_held) keep(read->file, fetch->descriptor, facts.st_ino);
  if (!fetch->is_held) close(fetch->descriptor);
  return same ? OK : fail(fetch, read, UNREADABLE, error);
}

static Status read_plainly(Fetch *fetch, const Read *read) {
  if (fetch->opened && fetch->opened->file != read->file) TRY(finish_file(fetch));
  list_awaited(fetch, 0, read->file);
  if (!fetch->opened) {
    fetch->descriptor = held_descriptor(read->file);
    fetch->is_held = fetch->descriptor >= 0;
    if (!fetch->is_held) fetch->descriptor = open(read->file->path, O_RDONLY | O_CLOEXEC);
    if (fetch->descriptor < 0) return fail(fetch, read, UNREADABLE, errno);
    fetch->opened = read;
  }
  int64_t began = nanoseconds();
  for (int64_t done = 0; done < read->size;) {
    ssize_t got =
        pread(fetch->descriptor, fetch->scratch + done, read->size - done, read->offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return fail(fetch, read, UNREADABLE, got ? errno : 0);
    done += got;
  }
  note_wait(fetch, began, read->size);
  return hand_over(fetch, read, fetch->scratch);
}

/* Has the kernel copy the round's reads from their maps. It fails where a map would fault. */
static bool copy_round(Fetch *fetch) {
#ifdef __linux__
  struct iovec sources[ROUND_READS], target = {fetch->scratch, fetch->round_bytes};
  for (int64_t i = 0, listed = 0; i < fetch->round_reads; i++) {
    const Read *read = fetch->round[i];
    if (!i || read->file != fetch->round[i - 1]->file)
      listed = list_awaited(fetch, listed, read->file);
    sources[i] = (struct iovec){read->file->map + read->offset, read->size};
    for (int64_t at = 0; at < LESSER(read->size, 640); at += LINE) /* so that the misses overlap */
      __builtin_prefetch(read->file->map + read->offset + at, 0, 2);
  }
  int64_t began = nanoseconds();
  ssize_t got = process_vm_writev(fetch->process, sources, fetch->round_reads, &target, 1, 0);
  if (got < 0 && errno != EFAULT && errno != ENOMEM) maps_refused = true;
  note_wait(fetch, began, fetch->round_bytes);
  return got == fetch->round_bytes;
#else
  return (void)fetch, false;
#endif
}

static Status finish_round(Fetch *fetch) {
  bool copied = fetch->round_reads && copy_round(fetch);
  const uint8_t *bytes = fetch->scratch;
  for (int64_t i = 0; i < fetch->round_reads; bytes += fetch->round[i++]->size)
    TRY(copied ? hand_over(fetch, fetch->round[i], bytes) : read_plainly(fetch, fetch->round[i]));
  fetch->round_reads = fetch->round_bytes = 0;
  return OK;
}

static Status check_mapped(Fetch *fetch, const Read *read) {
  struct stat facts;
  const File *file = read->file;
  if (file->checksums.home) return OK;
  list_awaited(fetch, 0, file);
  if (file->descriptor >= 0 ? fstat(file->descriptor, &facts) : stat(file->path, &facts))
    return fail(fetch, read, UNREADABLE, errno);
  bool same = is_unchanged(file, &facts) && facts.st_ino == file->inode;
  return same ? OK : fail(fetch, read, UNREADABLE, 0);
}

/* `mapped` is room to list one read of each file whose map is used. */
static Status fetch_all(Fetch *fetch, const Read **mapped) {
  int64_t files = 0;
  while (fetch->next < fetch->end) {
    const Read *read = fetch->next++;
    const File *file = read->file;
    if (read->offset > file->size - read->size) return fail(fetch, read, DAMAGED, 0);
    /* The first read tells whether the files are cached, without faulting pages in one by one. */
    bool is_warm = read > fetch->reads && !fetch->is_cold;
    if (!is_warm || read->size > LONGEST_MAPPED || maps_refused || file->state != KEPT ||
        !file->map) {
      TRY(read_plainly(fetch, read));
      continue;
    }
    if (!files || mapped[files - 1]->file != file) mapped[files++] = read;
    fetch->round[fetch->round_reads++] = read;
    fetch->round_bytes += read->size;
    if (fetch->round_reads == ROUND_READS || fetch->round_bytes > ROUND_BYTES - LONGEST_MAPPED)
      TRY(finish_round(fetch));
  }
  TRY(finish_round(fetch));
  TRY(finish_file(fetch));
  for (int64_t i = 0; i < files; i++) TRY(check_mapped(fetch, mapped[i]));
  return OK;
}

/* Brings each file's reads together, in their old order: a counting sort by a hash table's slot. */
static Status group_by_file(const Read *reads, int64_t count, Read *grouped) {
  int bits = 64 - __builtin_clzll(2 * count);
  FREED const File **files = calloc(1ULL << bits, sizeof(File *));
  FREED int64_t *starts = calloc((1ULL << bits) + 1, sizeof(int64_t));
  FREED int64_t *slots = malloc(count * sizeof(int64_t));
  if (!files || !starts || !slots) return NO_MEMORY;
  for (int64_t i = 0; i < count; i++) {
    uint64_t slot = (uintptr_t)reads[i].file * 0x9E3779B97F4A7C15 >> (64 - bits);
    while (files[slot] && files[slot] != reads[i].file) slot = (slot + 1) % (1ULL << bits);
    files[slot] = reads[i].file;
    slots[i] = slot;
    starts[slot + 1]++;
  }
  for (uint64_t slot = 0; slot < 1ULL << bits; slot++) starts[slot + 1] += starts[slot];
  for (int64_t i = 0; i < count; i++) grouped[starts[slots[i]]++] = reads[i];
  return OK;
}

/* Calls `deliver` with the bytes of each read, in any order. */
Status fetch(const Read *reads, int64_t count, Deliver deliver, void *context, Report *report) {
  if (!count) return OK;
  int64_t room = ROUND_BYTES;
  for (int64_t i = 0; i < count; i++) {
    REQUIRE(reads[i].file && reads[i].offset >= 0 && reads[i].size >= 0);
    int64_t size = LESSER(reads[i].size, reads[i].file->size);
    room = GREATER(room, size);
    report->bytes += size;
  }
  FREED Read *grouped = malloc(count * sizeof(Read));
  FREED const Read **mapped = malloc(count * sizeof(Read *));
  FREED uint8_t *scratch = aligned_alloc(LINE, (room / LINE + 1) * LINE);
  if (!grouped || !mapped || !scratch) return NO_MEMORY;
  TRY(group_by_file(reads, count, grouped));
  Fetch state = {.reads = grouped,
                 .next = grouped,
                 .end = grouped + count,
                 .deliver = deliver,
                 .context = context,
                 .report = report,
                 .scratch = scratch,
                 .sleeps = sleeps(),
                 .process = getpid()};
  Status status = fetch_all(&state, mapped);
  if (state.opened && !state.is_held) close(state.descriptor);
  return status;
}
