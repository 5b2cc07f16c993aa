"""Keeps whole blocks of neighbouring rows in memory, for a shuffle by blocks.

Such an order takes its rows from a *window* of some blocks at a time, and uses each block up
before it moves on. Reading a block once, whole, then replaces hundreds of small reads, which
matters for remote or compressed files. The cache changes no row: where it cannot help, or has no
room, the rows are read singly.

A good window has about as many blocks as a batch has rows, so nearly every row of a batch lies in
another block. The blocks are therefore kept in the *slots* of one array for each column, from which
a batch is one copy.
"""

import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Callable

import numpy as np

from jaxlm_data.arrays import Batch, Ints, count_up
from jaxlm_data.errors import DataError, Unreachable
from jaxlm_data.io.threads import ReadingLock
from jaxlm_data.machine import memory_size
from jaxlm_data.rows.columns import Shapes, allocator_for, columns_in, row_bytes

_MOST_READ = 1 << 26  # bytes at once, or one block: they are held twice until they are in slots
_LEAST_SHARE = 4  # a host that gets fewer rows of each block gains nothing from the rest of it
_USUAL_BATCH = 512  # rows
# Bytes. A machine may run a process for each of eight devices, and a window is read all at once.
_MOST_ADVISED = 1 << 32
_WINDOW_RULE = "Keep window near the number of rows that a global batch takes from this source"

_Key = tuple[int, int]  # a block's epoch and number
_Read = Callable[[Ints, Ints], Batch]

# Room is promised for good. Caches that evicted each other would read each block many times.
_promised: weakref.WeakKeyDictionary["BlockCache", int] = weakref.WeakKeyDictionary()
_promising = threading.Lock()


def _most_kept() -> int:
    """Returns the bytes that all the caches of a process may take together."""
    return memory_size() // 4


def _advised_rows(shapes: Shapes) -> int:
    """Returns how many rows to allow in the windows of a run. It leaves room for another run's."""
    return min(_most_kept() // 2, _MOST_ADVISED) // (2 * row_bytes(shapes))


def advise_blocks(shapes: Shapes, least: int, best: int) -> str | None:
    """Says how to shuffle by blocks of `least` to `best` rows, if memory holds such blocks."""
    rows = _advised_rows(shapes)
    if (block := min(best, rows // _USUAL_BATCH)) < max(least, _LEAST_SHARE):
        return None
    return (
        f"shuffle(seed, block={block}, window={_USUAL_BATCH}) for batches of {_USUAL_BATCH} rows. "
        f"{_WINDOW_RULE}, and block * window at most {rows:,} over all sources."
    )


class BlockCache:
    """The blocks of one order.

    Args:
        block: The rows in each block.
        window: How many blocks the order draws from at a time.
        length: The rows in all the blocks of an epoch.
    """

    def __init__(self, block: int, window: int, length: int) -> None:
        self._block, self._window, self._length = block, window, length
        self._slot_rows, self._slot_bytes = min(block, length), 0
        self._lock, self._has_warned = ReadingLock(delays_fork=False), False
        self._columns: Batch = {}  # each has the rows of all slots, and is made at the first read
        self._slots: dict[_Key, int] = {}
        self._keys: list[_Key | None] = []  # of each slot
        self._last_used, self._calls = np.zeros(0, np.int64), 0

    def is_worthwhile(self, shapes: Shapes, indices: Ints, batches: int, share: float) -> bool:
        """Whether to read whole blocks for some of the order's own rows.

        Args:
            batches: How many they are for.
            share: How much of each global batch they are.
        """
        if self._block * share < _LEAST_SHARE:
            return False
        in_window = min(self._block * self._window, max(self._length, 1))
        if len(np.unique(indices // in_window)) > 3 + len(indices) / share / in_window:
            return False  # they are a sample from all over, and would each read a block
        count = -(-len(indices) // batches)
        if not self._keys and not self._reserve(shapes, count) and not self._has_warned:
            self._has_warned = True
            batch = round(count / share) if count > 1 else _USUAL_BATCH  # one row is a look-up
            warnings.warn(self._lack_of_room(shapes, batch), stacklevel=1)
        return bool(self._keys)

    def _reserve(self, shapes: Shapes, count: int) -> bool:
        self._slot_bytes = self._slot_rows * row_bytes(shapes)
        in_epoch = -(-self._length // self._block)  # a batch may span two epochs, and two windows
        slots = min(2 * self._window + count // self._block, 2 * in_epoch)
        with _promising:
            size = slots * self._slot_bytes
            if self not in _promised and sum(_promised.values()) + size <= _most_kept():
                _promised[self], self._last_used = size, np.zeros(slots, np.int64)
                self._keys = [None] * slots
            return self in _promised

    def _lack_of_room(self, shapes: Shapes, batch: int) -> str:
        rows = _advised_rows(shapes)
        block = min(rows // batch, self._block)
        helps = block >= _LEAST_SHARE and block * batch < self._block * self._window
        example = f", as one source does with block={block}, window={batch}" if helps else ""
        return (
            f"The blocks of this process's shuffles do not fit in {_most_kept() / 2**30:.3g} GiB, "
            f"a quarter of its memory, so some rows are read one by one. {_WINDOW_RULE}, and "
            f"block * window at most {rows:,} over all sources{example}. That changes the order, "
            "so in a run that has begun, do it in a new phase."
        )

    def take(self, indices: Ints, epochs: Ints, read: _Read) -> Batch | None:
        """Returns some rows of the order's parent, or None to have them read singly."""
        numbers, inside = np.divmod(indices, self._block)
        keys = list(zip(epochs.tolist(), numbers.tolist(), strict=True))
        wanted = set(keys)
        if len(wanted) > len(self._keys):  # as in a far larger read than the first
            return None
        with self._lock.held_for():
            self._calls += 1
            slots = self._find(keys)
            self._last_used[slots[slots >= 0]] = self._calls
            if slots.min() < 0:
                if not self._load(sorted(wanted.difference(self._slots)), read):
                    return None
                slots = self._find(keys)
            rows, kept = slots * self._slot_rows + inside, self._columns
            batch = allocator_for(columns_in(kept), len(rows)).empty()
            for name, column in kept.items():
                column.take(rows, 0, batch[name], "clip")  # any other mode makes a second copy
        return batch

    def _find(self, keys: list[_Key]) -> Ints:
        """Returns each block's slot, or -1."""
        return np.fromiter(map(self._slots.get, keys, itertools.repeat(-1)), np.int64, len(keys))

    def _load(self, keys: list[_Key], read: _Read) -> bool:
        """Reads blocks into the slots that have been unused the longest, and says if it could."""
        slots = self._last_used.argsort(kind="stable")[: len(keys)].tolist()
        at_once = max(1, _MOST_READ // self._slot_bytes)
        for first in range(0, len(keys), at_once):
            some = keys[first : first + at_once]
            epochs, numbers = np.transpose(some)
            sizes = np.minimum(self._block, self._length - numbers * self._block)
            try:
                rows = read(count_up(numbers * self._block, sizes), epochs.repeat(sizes))
            except Unreachable:
                raise
            except DataError:  # the damage may lie in a row that only a later step needs
                return False
            if not self._columns:
                count = len(self._keys) * self._slot_rows
                self._columns = {
                    n: np.empty((count, *v.shape[1:]), v.dtype) for n, v in rows.items()
                }
            if columns_in(rows) != columns_in(self._columns):  # which the reader will explain
                return False
            blocks = zip(some, slots[first:], sizes.cumsum().tolist(), sizes.tolist(), strict=False)
            for key, slot, stop, size in blocks:
                self._put(key, slot, {name: v[stop - size : stop] for name, v in rows.items()})
        return True

    def _put(self, key: _Key, slot: int, rows: Batch) -> None:
        """A fork may come at any line, so `_slots` never names a slot that is being written."""
        if (old := self._keys[slot]) is not None:
            self._slots.pop(old, None)
        for name, values in rows.items():
            self._columns[name][slot * self._slot_rows :][: len(values)] = values
        self._keys[slot], self._last_used[slot] = key, self._calls
        self._slots[key] = slot


def _renew_lock() -> None:
    """A forked child does not have the thread that may have held it."""
    global _promising
    _promising = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
