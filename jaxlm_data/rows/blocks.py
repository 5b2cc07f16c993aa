"""Keeps whole blocks of neighbouring rows, for orders that use them up within a window."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable

import numpy as np

from jaxlm_data.arrays import Batch, Ints, count_up, run_starts
from jaxlm_data.errors import DataError
from jaxlm_data.rows.columns import Shapes

_MOST_KEPT = 1 << 30  # bytes, for all the caches of a process together
_LEAST_SHARE = 4  # a host that gets fewer rows of each block gains nothing from the rest of it

# Room is promised for good. Caches that evicted each other would read each block many times.
_promised: weakref.WeakKeyDictionary["BlockCache", int] = weakref.WeakKeyDictionary()
_promising = threading.Lock()


class BlockCache:
    def __init__(self, block: int, window: int, length: int) -> None:
        self._block, self._window, self._length = block, window, length
        self._kept: dict[tuple[int, int], Batch] = {}  # by epoch and number, oldest first
        self._lock, self._has_room = threading.Lock(), False

    def is_worthwhile(self, shapes: Shapes, share: float) -> bool:
        """Whether to read whole blocks, for a process that reads `share` of each batch."""
        if self._block * share < _LEAST_SHARE:
            return False
        if not self._has_room:
            row_bytes = 4 * sum(map(math.prod, shapes.values()))
            size = min(2 * self._window * self._block, self._length) * row_bytes
            with _promising:
                if self not in _promised and sum(_promised.values()) + size <= _MOST_KEPT:
                    _promised[self] = size
                self._has_room = self in _promised
        return self._has_room

    def take(
        self, indices: Ints, epochs: Ints, read: Callable[[Ints, Ints], Batch]
    ) -> list[tuple[Ints, Batch]] | None:
        """Returns groups of the rows, each with its places; or None to have them read singly."""
        numbers, inside = np.divmod(indices, self._block)
        order = np.lexsort((numbers, epochs))
        edges = run_starts(epochs[order], numbers[order]).tolist()
        groups = [order[first:stop] for first, stop in itertools.pairwise(edges)]
        keys = [(int(epochs[group[0]]), int(numbers[group[0]])) for group in groups]
        room = 2 * self._window + len(indices) // self._block
        if len(keys) > room:  # no run of consecutive rows
            return None
        with self._lock:
            try:
                self._load([key for key in keys if key not in self._kept], read)
            except DataError:  # it may lie in a later step's row
                return None
            blocks = [self._kept[key] for key in keys]
            unused = [key for key in self._kept if key not in keys]
            for key in unused[: max(0, len(self._kept) - room)]:
                del self._kept[key]
        return [
            (group, {name: values[inside[group]] for name, values in block.items()})
            for group, block in zip(groups, blocks, strict=True)
        ]

    def _load(self, keys: list[tuple[int, int]], read: Callable[[Ints, Ints], Batch]) -> None:
        if not keys:
            return
        epochs, numbers = np.transpose(keys)
        sizes = np.minimum(self._block, self._length - numbers * self._block)
        rows = read(count_up(numbers * self._block, sizes), epochs.repeat(sizes))
        for key, stop, size in zip(keys, sizes.cumsum(), sizes, strict=True):
            self._kept[key] = {name: v[stop - size : stop].copy() for name, v in rows.items()}
