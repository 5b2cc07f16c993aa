"""Columns that span many files, and streams, which are the ranges of a column that are in use."""

import bisect
import dataclasses
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import NO_INTS, Array, Ints, count_up
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import FRAMES, LIBRARY, PLAIN, Files, Format, StoredArray
from jaxlm_data.io.files import File, truncated
from jaxlm_data.lazy import cached_property
from jaxlm_data.order.ranges import Ranges

# ----
# Tables of *runs*: the stretches of a column that a view joins, in the view's order.
#
# A row is a run's start in the view and its start in the column, as `Range` in core/core.h. A last
# row holds the view's size. No run is empty, unless the whole table is.


def table_of(ranges: Ranges) -> Ints:
    rows, at = [], 0
    for start, stop in ranges:
        rows.append((at, start))
        at += stop - start
    return np.array([*rows, (at, 0)], np.int64)


def table_between(starts: Ints, stops: Ints) -> Ints:
    """As `table_of`, for arrays. Empty runs are left out."""
    sizes = (stops - starts)[starts < stops]
    if not len(sizes):
        return np.zeros((2, 2), np.int64)
    return np.c_[np.append(0, sizes.cumsum()), np.append(starts[starts < stops], 0)]


def composed(outer: Ints, inner: Ints) -> Ints:
    """Returns the runs in a column of a view of a view of it."""
    firsts = outer[:-1, 1]
    if len(outer) == 2 and not firsts[0] and outer[-1, 0] == inner[-1, 0]:
        return inner
    places = np.ascontiguousarray(inner[:, 0])
    _, starts, stops = overlaps(firsts, firsts + np.diff(outer[:, 0]), places[:-1], places[1:])
    which = places.searchsorted(starts, "right") - 1
    shifts = inner[which, 1] - places[which]
    return table_between(starts + shifts, stops + shifts)


def runs_between(table: Ints, start: int, stop: int) -> tuple[Ints, Ints]:
    """Returns the starts and stops in the column of a range of the view."""
    start, stop = max(start, 0), min(stop, int(table[-1, 0]))
    if start >= stop:
        return NO_INTS, NO_INTS
    first, last = table[:, 0].searchsorted([start, stop - 1], "right")
    rows = table[first - 1 : last + 1]
    starts, stops = rows[:-1, 1].copy(), rows[:-1, 1] + np.diff(rows[:, 0])
    starts[0] += start - rows[0, 0]
    stops[-1] -= rows[-1, 0] - stop
    return starts, stops


def overlaps(firsts: Ints, lasts: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
    """Cuts sorted, disjoint ranges by each [first, last).

    Returns:
        For each piece, the number of its [first, last), and its own start and stop.
    """
    lows = stops.searchsorted(firsts, "right")
    counts = np.where(firsts < lasts, starts.searchsorted(lasts) - lows, 0)
    which, owners = count_up(lows, counts), np.arange(len(counts)).repeat(counts)
    return (
        owners,
        np.maximum(starts[which], firsts[owners]),
        np.minimum(stops[which], lasts[owners]),
    )


def merged(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Sorts ranges, and joins those that touch or overlap."""
    if not len(starts):
        return starts, stops
    starts, stops = np.sort(starts), np.sort(stops)
    is_gap = starts[1:] > stops[:-1]
    return starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]


Place = tuple[str, int, int]  # a file, and a range of the values in it

# A block is values that lie together in a file. These are the fields of `Block` in core/core.h.
BLOCK = np.dtype([(name, np.int64) for name in ("first", "offset", "size", "part")])
# By column, the bits of an int32 that no value may have. The core tests them as it copies.
_FORBIDDEN = {"tokens": -(1 << 31), "loss_mask": ~1}


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One shard's share of a column."""

    array: StoredArray
    format: Format
    files: Files

    @cached_property
    def file(self) -> File:
        return self.files[self.array.path]

    @cached_property
    def is_encoded(self) -> bool:
        return self.array.encoding not in (PLAIN, LIBRARY)

    def read(self, ranges: list[tuple[int, int]]) -> list[Array]:
        """Reads through the format's library, which may give zeros for a file that has gone."""
        try:
            return self.format.read(self.array, ranges, self.files)
        finally:
            for path in (self.array.path, *self.array.needs):
                self.files[path].refresh()


class MaskOfRanges(Format):
    """Reads a loss mask that lies in no file, from the start and stop of each unscored range."""

    def __init__(self, edges: Ints) -> None:
        self._starts, self._stops = edges[::2], edges[1::2]

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        firsts, lasts = np.array(ranges).T
        owners, starts, stops = overlaps(firsts, lasts, self._starts, self._stops)
        ends = (lasts - firsts).cumsum()
        edges = (np.c_[starts, stops] + (ends - lasts)[owners, None]).ravel()
        lengths = np.diff(edges, prepend=0, append=ends[-1])
        return np.split(
            np.resize(np.array([1, 0], np.uint8), len(lengths)).repeat(lengths), ends[:-1]
        )


class Column:
    """One array of each shard, joined. The core knows it by its number.

    Args:
        name: What a corpus calls it, which limits its values. The arrays of stored rows have none.
        padding: For each part, the start and the stop of each range of values that is left out.
            All positions in a column count only the values that are kept.
    """

    by_number: ClassVar[weakref.WeakValueDictionary[int, "Column"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(
        self,
        parts: Sequence[Part],
        blocks: Ints,
        name: str,
        memory: Array | None = None,
        padding: Sequence[Ints] = (),
    ) -> None:
        self.name, self.forbidden = name, _FORBIDDEN.get(name, 0)
        self.parts, self.blocks, self.memory = parts, blocks, memory
        self._padding = padding if any(map(len, padding)) else ()
        sizes = [part.array.size for part in parts]
        for i, edges in enumerate(self._padding):
            sizes[i] -= int(np.sum(edges[1::2] - edges[::2]))
        self.starts = list(itertools.accumulate(sizes, initial=0))
        self.size = self.starts[-1]
        self.number = next(self._numbers)
        self.by_number[self.number] = self

    @classmethod
    def in_memory(cls, values: Array, name: str) -> "Column":
        array = StoredArray("<memory>", values.dtype.str, values.shape)
        blocks = np.concatenate([blocks_of(array, values.nbytes), last_block(len(values))])
        return cls([Part(array, Format(), {})], blocks.view(np.int64), name, values)

    def stored_runs(self, table: Ints) -> Ints:
        """Turns a table of runs in this column into one of runs in its parts' stored values."""
        return composed(table, self._kept) if self._padding else table

    @cached_property
    def _kept(self) -> Ints:
        stored = np.cumsum([0, *(part.array.size for part in self.parts)])
        padding = [edges + start for edges, start in zip(self._padding, stored, strict=False)]
        starts, stops = np.concatenate([[0], *padding, stored[-1:]]).reshape(-1, 2).T
        return table_between(starts, stops)

    def places(self, start: int, stop: int) -> Iterator[Place]:
        while start < stop:
            i = bisect.bisect_right(self.starts, start) - 1
            end = min(stop, self.starts[i + 1])
            yield self.parts[i].array.path, start - self.starts[i], end - self.starts[i]
            start = end


class Stream:
    """Some ranges of a column, or a table of runs in it, joined."""

    def __init__(self, column: Column, ranges: Ranges | Ints) -> None:
        self.column = column
        self.table = table_of(ranges) if isinstance(ranges, tuple) else ranges

    @cached_property
    def handle(self) -> "core.Stream":
        """This stream, for the core."""
        column = self.column
        parts = []
        for part in column.parts:
            encoding = part.array.encoding
            feature = encoding.removeprefix(FRAMES) if encoding.startswith(FRAMES) else ""
            is_for_core = column.memory is None and (encoding == PLAIN or feature)
            handle = part.file.handle if is_for_core and part.file.system.local else None
            parts.append((handle, part.array.dtype, part.is_encoded, feature.encode()))
        memory = b"" if column.memory is None else column.memory
        return core.open_stream(
            column.number,
            column.stored_runs(self.table),
            column.blocks,
            tuple(parts),
            memory,
            column.forbidden,
        )

    def places(self, start: int, stop: int) -> list[Place]:
        starts, stops = runs_between(self.table, start, stop)
        ranges = zip(starts.tolist(), stops.tolist(), strict=True)
        return [place for low, high in ranges for place in self.column.places(low, high)]


def blocks_of(array: StoredArray, file_size: int) -> Array:
    """Returns an array's blocks, after checking that they cover it and lie in its file."""
    width = np.dtype(array.dtype).itemsize
    if array.blocks is None or array.encoding == LIBRARY:
        if array.encoding not in (PLAIN, LIBRARY):
            raise DataError(f"{array.path}: its format must give the blocks of an encoded array.")
        if array.encoding == PLAIN and not 0 <= array.offset <= file_size - array.size * width:
            raise truncated(array.path)
        offset = 0 if array.encoding == LIBRARY else array.offset
        return np.array([(0, offset, array.size * width, 0)], BLOCK)
    blocks = np.zeros(len(array.blocks), BLOCK)
    if not array.size:
        return blocks[:0]
    blocks["first"], blocks["offset"], blocks["size"] = np.transpose(array.blocks)
    counts = np.diff(blocks["first"], append=array.size)
    least_size = counts * width if array.encoding == PLAIN else 1
    sound = (counts >= 0) & (blocks["offset"] >= 0) & (blocks["size"] >= least_size)
    if blocks["first"][0] or not sound.all():
        raise DataError(f"{array.path} or its index is damaged: they disagree. Restore both.")
    if (blocks["size"] > file_size - blocks["offset"]).any():
        raise truncated(array.path)
    return blocks


def last_block(size: int) -> Array:
    """Returns the block that only marks a column's end."""
    return np.array([(size, 0, 0, 0)], BLOCK)
