"""Columns that span many files, and streams, which are the ranges of a column that are in use."""

import bisect
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints
from jaxlm_data.lazy import once
from jaxlm_data.order.ranges import Ranges, within
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.files import File
from jaxlm_data.storage.shard import Array


class Column(t.Keeper):
    """One array of each shard, joined."""

    alive: ClassVar[weakref.WeakValueDictionary[int, "Column"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, arrays: Sequence[Array], blocks: Ints, files: Mapping[str, File]) -> None:
        self.arrays, self.blocks, self.files = arrays, blocks, files
        self.starts = list(itertools.accumulate((array.size for array in arrays), initial=0))
        self.size = self.starts[-1]
        self.number = next(self._numbers)
        self.alive[self.number] = self

    @classmethod
    def in_memory(cls, values: NDArray[np.int32]) -> "Column":
        array = Array("<memory>", values.dtype.str, values.shape, t.MEMORY)
        blocks = [0, values.ctypes.data, values.nbytes, 0, len(values), 0, 0, 0]
        column = cls([array], np.array(blocks, np.int64), {})
        column.keep(values)
        return column

    @once
    def parts(self) -> int:
        """The address of the part records, which are made at the first read."""
        rows = []
        for index, array in enumerate(self.arrays):
            file = key = key_size = 0
            if array.codec != t.MEMORY:
                file = self.keep(self.files[array.path].record)
            if array.codec == t.RIEGELI and array.name:
                name = np.frombuffer(array.name.encode(), np.uint8)
                key, key_size = self.keep(name), len(name)
            kind = t.type_code(array.dtype)
            unit = array.unit * (kind & t.WIDTH_BITS)
            rows.append((file, array.codec, kind, unit, key, key_size, self.number, index))
        return self.keep(np.array(rows, np.int64))

    def places(self, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
        """Yields (file, start, stop) for a range of the column, counted within each file."""
        while start < stop:
            i = bisect.bisect_right(self.starts, start) - 1
            end = min(stop, self.starts[i + 1])
            yield self.arrays[i].path, start - self.starts[i], end - self.starts[i]
            start = end


class Stream(t.Keeper):
    def __init__(self, column: Column, ranges: Ranges | None = None) -> None:
        self.column, self.ranges = column, ((0, column.size),) if ranges is None else ranges

    @once
    def address(self) -> int:
        """What an op calls this stream."""
        sizes = itertools.accumulate((stop - start for start, stop in self.ranges), initial=0)
        firsts = [*(start for start, _ in self.ranges), 0]
        ranges, blocks = np.array([*zip(sizes, firsts, strict=True)], np.int64), self.column.blocks
        count = len(blocks) // t.BLOCK_WIDTH - 1
        fields = [self.keep(ranges), len(self.ranges), blocks.ctypes.data, count]
        return self.keep(np.array([*fields, self.column.parts], np.int64))

    def places(self, start: int, stop: int) -> list[tuple[str, int, int]]:
        ranges = within(self.ranges, [(start, stop)])
        return [place for low, high in ranges for place in self.column.places(low, high)]
