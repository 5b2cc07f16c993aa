"""The middle stage of the read path: byte ranges are fetched from local files, and decoded.

Reads are `pread`s, which cannot raise SIGBUS. They are first tried without waiting. Once one
misses the page cache, the system is told of all that remain, so that the disk works on them at
once. Many short reads of a warm file go through its memory map, dozens to a system call.
"""

from typing import Any

import numpy as np

from jaxlm_data.compiled import (
    Ints,
    address_of,
    int64,
    jit,
    jit_inline,
    keep_alive,
    pointer,
    prefetch,
)
from jaxlm_data.storage import decode, locate, native
from jaxlm_data.storage import tables as t

_ROUND_BYTES, _ROUND_READS = 1 << 17, 64  # fetched before each decode, which finds them cached
_PREFETCHED = 640  # bytes at the start of a mapped read


@jit_inline
def _local_file(reads: Ints, r: int) -> int:
    """Returns the address of the file that this loop has to read, or 0 if there is none."""
    part = pointer(reads[r, t.PART], np.int64)
    if part[t.PART_CODEC] == t.MEMORY or part[t.PART_CODEC] == t.LIBRARY:
        return 0
    return part[t.PART_FILE] if pointer(part[t.PART_FILE], np.int64)[t.FILE_PATH] else 0


@jit_inline
def _end_of_part(reads: Ints, r: int) -> int:
    stop = r + 1
    while stop < len(reads) and reads[stop, t.PART] == reads[r, t.PART]:
        stop += 1
    return stop


@jit_inline
def _open(file: Any) -> tuple[int, bool]:
    held = file[t.FILE_DESCRIPTOR]
    return (held, True) if held >= 0 else (int64(native.open_file(file[t.FILE_PATH])), False)


@jit
def _announce(reads: Ints, r: int) -> None:
    while r < len(reads):
        stop = _end_of_part(reads, r)
        if _local_file(reads, r):
            descriptor, held = _open(pointer(_local_file(reads, r), np.int64))
            for i in range(r, stop):
                native.will_need(descriptor, reads[i, t.SIZE], reads[i, t.OFFSET])
            if not held and descriptor >= 0:
                native.close(descriptor)
        r = stop


@jit
def _fetch_round(
    descriptor: int, mapped: int, reads: Ints, first: int, stop: int, cold: bool, scratch: int
) -> tuple[bool, bool]:
    """Fetches reads to their addresses, which adjoin. Returns (whether it worked, `cold`)."""
    for r in range(first, stop):
        target, size, offset = reads[r, t.READ_ADDRESS], reads[r, t.SIZE], reads[r, t.OFFSET]
        if r == first + 1 and stop - r > 2 and mapped and not cold:
            vectors, total = pointer(scratch + 8 * native.SCRATCH_WORDS, np.int64), 0
            for i in range(stop - r):
                vectors[2 * i] = mapped + reads[r + i, t.OFFSET]
                vectors[2 * i + 1] = reads[r + i, t.SIZE]
                total += reads[r + i, t.SIZE]
                for line in range(0, min(vectors[2 * i + 1] + 63, _PREFETCHED), 64):
                    prefetch(vectors[2 * i] + line)  # so that the cache misses overlap
                prefetch(vectors[2 * i] + vectors[2 * i + 1] - 1)
            where = scratch + 8 * native.SCRATCH_WORDS
            if native.copy_mapped(where, stop - r, target, total, scratch):
                break
        if not cold:
            if native.read_if_cached(descriptor, target, size, offset, scratch):
                continue
            cold = True
            _announce(reads, r)
        if not native.read_fully(descriptor, target, size, offset):
            return False, cold
    return True, cold


@jit
def deliver(pieces: Ints, reads: Ints, first: int) -> tuple[int, int, int]:
    """Fetches and decodes the reads from `first` on, but for those that Python has yet to fetch.

    Returns a fault, the first read of the part that had it, and how many reads were left.
    """
    longest = 0
    for r in range(len(reads)):
        longest = max(longest, reads[r, t.SIZE])
    reserved = native.SCRATCH_WORDS + 2 * _ROUND_READS
    buffer = np.empty(reserved + (_ROUND_BYTES + longest) // 8 + 1, np.int64)
    scratch, work = address_of(buffer), decode.new_work()
    fault, left, cold = t.OK, 0, False
    while first < len(reads):
        stop = _end_of_part(reads, first)
        if _local_file(reads, first):
            file = pointer(_local_file(reads, first), np.int64)
            descriptor, held = _open(file)
            r = first
            while r < stop and not fault:
                end, used = r, 0
                while end < min(stop, r + _ROUND_READS) and used < _ROUND_BYTES:
                    reads[end, t.READ_ADDRESS] = scratch + 8 * reserved + used
                    if reads[end, t.OFFSET] + reads[end, t.SIZE] > file[t.FILE_SIZE]:
                        fault = t.DAMAGED
                    end, used = end + 1, used + reads[end, t.SIZE]
                if not fault:
                    mapped = file[t.FILE_MAP]
                    done, cold = _fetch_round(descriptor, mapped, reads, r, end, cold, scratch)
                    fault = t.OK if done else t.UNREADABLE
                if not fault:
                    work, fault = decode.decode(work, pieces, reads, r, end)
                r = end
            size, modified = native.size_and_time(descriptor, scratch)
            if size != file[t.FILE_SIZE] or modified != file[t.FILE_MODIFIED]:
                fault = t.UNREADABLE
            if not held and descriptor >= 0:
                native.close(descriptor)
        else:
            if pointer(reads[first, t.PART], np.int64)[t.PART_CODEC] == t.MEMORY:
                for r in range(first, stop):
                    reads[r, t.READ_ADDRESS] = reads[r, t.OFFSET]
            if reads[first, t.READ_ADDRESS]:
                work, fault = decode.decode(work, pieces, reads, first, stop)
            else:
                left += stop - first
        if fault:
            break
        first = stop
    decode.free_work(work)
    keep_alive(buffer)
    return fault, first, left


@jit
def run(ops: Ints, columns: Ints) -> tuple[Ints, Ints, tuple[int, int, int]]:
    """The whole path for local files, in one release of the GIL."""
    pieces = locate.in_file_order(locate.pieces_of(ops, columns))
    reads = locate.reads_of(pieces)
    return pieces, reads, deliver(pieces, reads, int64(0))
