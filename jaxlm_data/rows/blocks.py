"""Keeps whole blocks of neighbouring rows in memory, for a shuffle by blocks.

Such an order takes its rows from a *window* of a few blocks at a time, and uses each block up
before it moves on. Reading a block once, whole, then replaces hundreds of small reads, which
matters for remote or compressed files. The cache changes no row: where it cannot help, or has no
room, the rows are read singly.
"""

import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from jaxlm_data.arrays import Batch, Ints, count_up, run_starts
from jaxlm_data.errors import DataError, Unreachable
from jaxlm_data.io.threads import ReadingLock
from jaxlm_data.rows.columns import Shapes

_MOST_KEPT = 1 << 30  # bytes, for all the caches of a process together
_MOST_READ = 1 << 26  # bytes at once, or one block: they are held twice while they are cut up
_LEAST_SHARE = 4  # a host that gets fewer rows of each block gains nothing from the rest of it

_Blocks = dict[tuple[int, int], Batch]  # by epoch and number

# Room is promised for good. Caches that evicted each other would read each block many times.
_promised: weakref.WeakKeyDictionary["BlockCache", int] = weakref.WeakKeyDictionary()
_promising = threading.Lock()


class BlockCache:
    """The blocks of one order.

    Args:
        block: The rows in each block.
        window: How many blocks the order draws from at a time.
        length: The rows in all the blocks of an epoch.
    """

    def __init__(self, block: int, window: int, length: int) -> None:
        self._block, self._window, self._length = block, window, length
        self._kept: _Blocks = {}  # the longest unused first
        self._lock, self._row_bytes = ReadingLock(delays_fork=False), 0
        self._room = 0  # in rows

    def is_worthwhile(self, shapes: Shapes, count: int, share: float) -> bool:
        """Whether to read whole blocks, for `count` rows that are `share` of a batch's."""
        if self._block * share < _LEAST_SHARE:
            return False
        if not self._room:
            self._row_bytes = 4 * sum(map(math.prod, shapes.values()))
            blocks = 2 * self._window + count // self._block
            room = min(blocks * self._block, 2 * self._length)  # a batch may span two epochs
            with _promising:
                size = room * self._row_bytes
                if self not in _promised and sum(_promised.values()) + size <= _MOST_KEPT:
                    _promised[self], self._room = size, room
        return bool(self._room)

    def take(
        self, indices: Ints, epochs: Ints, read: Callable[[Ints, Ints], Batch]
    ) -> list[tuple[Ints, Batch]] | None:
        """Returns some rows of the order's parent, or None to have them read singly.

        Returns:
            For each block, which of `indices` lie in it, and those rows.
        """
        numbers, inside = np.divmod(indices, self._block)
        order = np.lexsort((numbers, epochs))
        edges = run_starts(epochs[order], numbers[order]).tolist()
        groups = [order[first:stop] for first, stop in itertools.pairwise(edges)]
        groups.sort(key=lambda group: group[-1])  # so the blocks still in use are the newest
        keys = [(int(epochs[group[0]]), int(numbers[group[0]])) for group in groups]
        if len(keys) > 2 * self._window + len(indices) // self._block:  # the rows are too scattered
            return None
        with self._lock.held_for():
            found = {key: self._kept[key] for key in keys if key in self._kept}
            missing = [key for key in keys if key not in found]
            if missing:
                self._keep(found, spare=sum(self._size(number) for _, number in missing))
                try:
                    found |= self._load(missing, read)
                except Unreachable:
                    raise
                except DataError:  # the damage may lie in a row that only a later step needs
                    return None
                self._keep({key: found[key] for key in keys}, spare=0)
        blocks = [found[key] for key in keys]
        return [
            (group, {name: values[inside[group]] for name, values in block.items()})
            for group, block in zip(groups, blocks, strict=True)
        ]

    def _size(self, number: int) -> int:
        return min(self._block, self._length - number * self._block)

    def _keep(self, newest: _Blocks, spare: int) -> None:
        """Adds blocks, and drops the oldest until `spare` more rows would fit."""
        kept = {key: block for key, block in self._kept.items() if key not in newest} | newest
        excess = sum(self._size(number) for _, number in kept) + spare - self._room
        for key in list(kept):
            if excess <= 0:
                break
            excess -= self._size(key[1])
            del kept[key]
        self._kept = kept

    def _load(self, keys: list[tuple[int, int]], read: Callable[[Ints, Ints], Batch]) -> _Blocks:
        blocks, keys = {}, sorted(keys)
        at_once = max(1, _MOST_READ // max(1, self._size(0) * self._row_bytes))
        for first in range(0, len(keys), at_once):
            some = keys[first : first + at_once]
            epochs, numbers = np.transpose(some)
            sizes = np.minimum(self._block, self._length - numbers * self._block)
            rows = read(count_up(numbers * self._block, sizes), epochs.repeat(sizes))
            for key, stop, size in zip(some, sizes.cumsum(), sizes, strict=True):
                blocks[key] = {name: v[stop - size : stop].copy() for name, v in rows.items()}
        return blocks


def _renew_lock() -> None:
    """A forked child does not have the thread that may have held it."""
    global _promising
    _promising = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
