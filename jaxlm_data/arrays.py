"""Names for array types, a few operations that NumPy lacks, and memory for batches."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxlm_data import core

Array = NDArray[Any]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Int32s = NDArray[np.int32]
Keys = NDArray[np.uint64]
Batch = dict[str, Array]  # int32 or float32 columns, with an entry for each row

NO_INTS: Ints = np.empty(0, np.int64)

_LEAST_REUSED, _MOST_SPARE = 1 << 15, 1 << 28  # bytes
_CACHE_LINE = 64


def count_up(firsts: Ints | int, counts: Array) -> Ints:
    """Joins the runs firsts[i], firsts[i] + 1, … of counts[i] numbers each."""
    shifts = (firsts + counts - counts.cumsum()).repeat(counts)
    return np.arange(len(shifts)) + shifts


def in_chunks(start: int, stop: int, size: int) -> Iterator[Ints]:
    """Yields `np.arange(start, stop)`, at most `size` numbers at a time."""
    for first in range(start, stop, size):
        yield np.arange(first, min(first + size, stop))


def spread_evenly(length: int, count: int) -> Ints:
    """Returns `count` indices at even steps from 0, or all below `length` if those are fewer."""
    return np.unique(np.arange(count) * length // count) if length else NO_INTS


def run_starts(*columns: Array) -> Ints:
    """Returns where each run of equal rows begins in some columns, and last their length.

    For one column [7, 7, 3], that is [0, 2, 3].
    """
    changes = np.zeros(len(columns[0]) + 1, bool)
    changes[0] = changes[-1] = True
    for column in columns:
        changes[1:-1] |= column[1:] != column[:-1]
    return changes.nonzero()[0]


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """As `np.empty`, but in the memory of earlier arrays that nothing refers to any more.

    malloc gives freed megabytes back to the system, and faulting them in again for each batch
    would cost more than filling them.
    """
    return Allocator({"": (shape, np.dtype(dtype))}).empty()[""]


class Allocator:
    """Makes arrays of some shapes and types, as `empty` does, side by side in one allocation."""

    def __init__(self, kinds: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]) -> None:
        self._arrays, size = [], 0
        for name, (shape, dtype) in kinds.items():
            self._arrays.append((name, shape, dtype, size))
            size += math.prod(shape) * dtype.itemsize
            size += -size % _CACHE_LINE
        # Few sizes make reuse likely, and these waste an eighth at most.
        self._size = size + -size % (1 << max(size.bit_length() - 4, 0))

    def empty(self) -> Batch:
        if not _LEAST_REUSED <= self._size <= _MOST_SPARE // 2:
            return {name: np.empty(shape, dtype) for name, shape, dtype, _ in self._arrays}
        whole = _pool.lend(self._size)
        return {
            name: np.ndarray(shape, dtype, whole, at) for name, shape, dtype, at in self._arrays
        }


class _Pool:
    """Memory that is lent as arrays, and comes back when nothing refers to them.

    It takes no lock, since memory may come back at any moment. A list's steps are atomic.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[mmap.mmap]] = {}  # by size
        self._spare_bytes, self._most_spare = 0, _MOST_SPARE  # the exit clears the module's names
        self._lent: dict[int, tuple[weakref.ref[Array], mmap.mmap]] = {}

    def lend(self, size: int) -> Array:
        """Each view of the array, and a device array that aliases one, keeps it alive."""
        try:
            memory = self._spare[size].pop()
            self._spare_bytes -= size
        except LookupError:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only some Linux has them
                memory.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(memory, np.uint8)
        loan = weakref.ref(whole, self._take_back)
        self._lent[id(loan)] = loan, memory
        return whole

    def _take_back(self, loan: weakref.ref[Array]) -> None:
        _, memory = self._lent.pop(id(loan), (None, None))  # a Ctrl-C may have cut `lend` short
        if memory is not None:
            if self._spare_bytes + len(memory) > self._most_spare:
                self._spare, self._spare_bytes = {}, 0
            self._spare_bytes += len(memory)
            self._spare.setdefault(len(memory), []).append(memory)


_pool = _Pool()


def block_sums(data: bytes | memoryview, seed: int = 0) -> bytearray:
    """Returns 4 bytes for each block of some bytes, to be checked by `core.find_damage`."""
    sums = bytearray(4 * -(-len(data) // core.CHECKED_BLOCK))
    core.sum_blocks(data, seed, sums)
    return sums
