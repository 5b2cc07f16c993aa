"""Names for array types, a few operations that NumPy lacks, and memory for batches."""

import collections
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Int32s = NDArray[np.int32]
Keys = NDArray[np.uint64]
Batch = dict[str, Array]  # int32 or float32 columns, with an entry for each row

NO_INTS: Ints = np.empty(0, np.int64)

_LEAST_REUSED, _MOST_SPARE = 1 << 17, 1 << 28  # bytes
_spare: collections.deque[NDArray[np.uint8]] = collections.deque(maxlen=64)


def count_up(firsts: Ints | int, counts: Array) -> Ints:
    """Joins the runs firsts[i], firsts[i] + 1, … of counts[i] numbers each."""
    shifts = (firsts + counts - counts.cumsum()).repeat(counts)
    return np.arange(len(shifts)) + shifts


def run_starts(*columns: Array) -> Ints:
    """Returns where any of the columns differs from the place before, with 0 and their length."""
    changes = np.zeros(len(columns[0]) + 1, bool)
    changes[0] = changes[-1] = True
    for column in columns:
        changes[1:-1] |= column[1:] != column[:-1]
    return changes.nonzero()[0]


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """As `np.empty`, but in the memory of an earlier array that nothing refers to any more.

    malloc gives freed megabytes back to the system, and faulting them in again for each batch
    would cost more than filling them.
    """
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if not _LEAST_REUSED <= size <= _MOST_SPARE // 4:
        return np.empty(shape, dtype)
    memory = _take_spare(1 << (size - 1).bit_length())
    # Each view of `flat`, and a device array that aliases one, keeps `flat` itself alive.
    flat = np.frombuffer(memory.data, dtype, count)
    weakref.finalize(flat, _add_spare, memory).atexit = False
    return flat.reshape(shape)


def _take_spare(size: int) -> NDArray[np.uint8]:
    """It takes no lock, since a finalizer may run at any moment. A deque's steps are atomic."""
    for _ in range(len(_spare)):
        try:
            memory = _spare.pop()
        except IndexError:
            break
        if len(memory) == size:
            return memory
        _spare.appendleft(memory)
    return np.empty(size, np.uint8)


def _add_spare(memory: NDArray[np.uint8]) -> None:
    if sum(map(len, tuple(_spare))) + len(memory) > _MOST_SPARE:
        _spare.clear()
    _spare.append(memory)
