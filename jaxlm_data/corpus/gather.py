"""Fills outputs from streams. The core does all that lies plainly in local files, in one call."""

import bisect
import concurrent.futures
import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Array, Int32s, Ints, run_starts
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import (
    FRAMES,
    LIBRARY,
    PLAIN,
    Blocks,
    Buffer,
    Files,
    Format,
    StoredArray,
)
from jaxlm_data.io.files import File, System, truncated
from jaxlm_data.lazy import cached_property
from jaxlm_data.order.ranges import (
    Ranges,
    composed,
    overlaps,
    runs_between,
    table_between,
    table_of,
)
from jaxlm_data.terminal import progress

# ----
# Columns that span many files, and streams, which are the ranges of a column that are in use.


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


class StoredColumn:
    """One array of each shard, joined. The core knows it by its number.

    Args:
        name: What a corpus calls it, which limits its values. The arrays of stored rows have none.
        padding: For each part, the start and the stop of each range of values that is left out.
            All positions in a column count only the values that are kept.
    """

    by_number: ClassVar[weakref.WeakValueDictionary[int, "StoredColumn"]] = (
        weakref.WeakValueDictionary()
    )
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
    def in_memory(cls, values: Array, name: str) -> "StoredColumn":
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

    def __init__(self, column: StoredColumn, ranges: Ranges | Ints) -> None:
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


# ----
# The *pieces* that the core leaves to Python: runs of values, each from one block.
#
# Their blocks are encoded, remote, or read by a format's library. They are fetched here, decoded by
# their formats, and given back to the core to be widened into place.


_FIELDS = ("column", "part", "offset", "size", "total", "skip", "count", "output", "at")
PIECE = np.dtype([(name, np.int64) for name in _FIELDS])  # `PieceRow` in core/bind_read.c

_MOST_FETCHED = 1 << 26  # bytes at a time
_MOST_DECODED = 1 << 21  # values at a time
_LONGEST_REQUEST = 1 << 22  # bytes
_REQUEST_GAP = 1 << 14  # unwanted bytes that are worth fetching to save a request
_RETRIES = 3  # a file may be touched again while it is being read
_FAULTS = {
    core.UNREADABLE: "could not be read{}. Check its disk, its permissions and `ulimit -n`.",
    core.DAMAGED: "is damaged: stored data fails its checksum or does not decode{}. Restore it.",
    core.TOO_WIDE: "holds an id that does not fit int32{}. Check that it is tokens of this type.",
}
_BAD_VALUES = {
    "tokens": "holds a negative id. If that is padding or a label, store the ids without it; if "
    "the file has no header, check that dtype is its type.",
    "loss_mask": "has mask values other than 0 and 1. Write it again with only those.",
}


def parts_of(pieces: Array) -> list[Part]:
    numbers = zip(pieces["column"].tolist(), pieces["part"].tolist(), strict=True)
    return [StoredColumn.by_number[column].parts[part] for column, part in numbers]


def _error(part: Part, status: int, cause: object = None) -> DataError:
    part.file.refresh()  # a file that has changed is the likelier cause, and raises here
    return DataError(f"{part.array.path} {_FAULTS[status].format(f' ({cause})' if cause else '')}")


def bad_value(column: StoredColumn, part: Part) -> DataError:
    if column.memory is not None:
        return DataError(f"A corpus in memory {_BAD_VALUES[column.name]}")
    part.file.refresh()
    return DataError(f"{part.array.path} {_BAD_VALUES[column.name]}")


def recover(part: Part, status: int, errno: int, tries: dict[str, int]) -> None:
    """Raises, unless the read is worth another try: a file that was only touched is read again."""
    error = _error(part, status, errno and os.strerror(errno))
    tries[part.array.path] = tries.get(part.array.path, 0) + 1
    if tries[part.array.path] > (_RETRIES if status == core.UNREADABLE else 1):
        raise error


def finish(outputs: list[Int32s], pieces: Array) -> None:
    names = ("column", "part", "offset", "size")
    pieces = pieces.take(np.lexsort([pieces[name] for name in reversed(names)]))
    firsts = run_starts(*(pieces[name] for name in names))  # each block's pieces
    blocks, block_of = pieces.take(firsts[:-1]), np.arange(len(firsts) - 1).repeat(np.diff(firsts))
    for fetched in _rounds(blocks["size"], _MOST_FETCHED):
        stored = _Fetched(blocks[fetched])  # all at once, and then decoded a few at a time
        for some in _rounds(stored.counts, _MOST_DECODED, stored.groups):
            first, stop = fetched.start + some.start, fetched.start + some.stop
            mine = slice(firsts[first], firsts[stop])
            stored.deliver(some, outputs, pieces[mine], block_of[mine] - first)


def _rounds(weights: Ints, most: int, *groups: Array) -> Iterator[slice]:
    """Cuts a list into runs that weigh about `most`, and that mix no groups."""
    edges = run_starts((weights.cumsum() - weights) // most, *groups)
    return itertools.starmap(slice, itertools.pairwise(edges.tolist()))


class _Fetched:
    """The bytes of some sorted blocks, end to end: those of block i lie from bounds[i] on."""

    def __init__(self, blocks: Array) -> None:
        self.offsets, self.sizes, self.counts = (
            blocks[n].copy() for n in ("offset", "size", "total")
        )
        self.bounds = np.append(0, self.sizes.cumsum())
        self.data = arrays.empty((int(self.bounds[-1]),), np.uint8).data
        edges = run_starts(blocks["column"], blocks["part"])
        self.parts = parts_of(blocks.take(edges[:-1]))
        self.part_of = np.arange(len(self.parts)).repeat(np.diff(edges))
        numbers: dict[object, int] = {}  # parts that are encoded alike are decoded together
        self.columns = [
            StoredColumn.by_number[each] for each in blocks["column"][edges[:-1]].tolist()
        ]
        kinds = [
            (part.format, part.array.encoding, part.array.dtype, column.forbidden)
            for part, column in zip(self.parts, self.columns, strict=True)
        ]
        self.groups = np.take(
            [numbers.setdefault(kind, len(numbers)) for kind in kinds], self.part_of
        )

        is_local = np.zeros(len(self.parts), bool)
        remote: dict[System, list[tuple[File, _Run]]] = {}
        for i, part in enumerate(self.parts):
            if part.array.encoding == LIBRARY:
                self._read_by_library(part, self._runs(edges[i], edges[i + 1], 0))
            elif part.file.system.local:
                is_local[i] = True
            else:
                runs = self._runs(edges[i], edges[i + 1], _REQUEST_GAP)
                remote.setdefault(part.file.system, []).extend((part.file, run) for run in runs)
        for system, wanted in remote.items():
            replies = system.read_many(
                [(file, run.start, run.stop - run.start) for file, run in wanted]
            )
            for (_, run), reply in zip(wanted, replies, strict=True):
                self._keep(run, memoryview(reply))
        self._read_locally(is_local[self.part_of].nonzero()[0])

    def _read_locally(self, numbers: Ints) -> None:
        files = tuple([self.parts[i].file.handle for i in self.part_of[numbers].tolist()])
        ranges = self.offsets[numbers], self.sizes[numbers], self.bounds[numbers]
        tries: dict[str, int] = {}
        while True:
            status, errno, i = core.fetch(files, *ranges, self.data)
            if not status:
                return
            recover(self.parts[self.part_of[numbers[i]]], status, errno, tries)

    def _read_by_library(self, part: Part, runs: list["_Run"]) -> None:
        width = np.dtype(part.array.dtype).itemsize
        found = part.read([(run.start // width, run.stop // width) for run in runs])
        for run, values in zip(runs, found, strict=True):
            if np.size(values) * width != run.stop - run.start:
                raise _error(part, core.DAMAGED)
            self._keep(run, np.ascontiguousarray(values, part.array.dtype).view(np.uint8).data)

    def _runs(self, first: int, stop: int, gap: int) -> list["_Run"]:
        """Merges blocks of one part that lie within `gap` of each other."""
        runs: list[_Run] = []
        columns = (
            values[first:stop].tolist() for values in (self.offsets, self.sizes, self.bounds)
        )
        for offset, size, at in zip(*columns, strict=True):
            is_near = bool(runs) and offset <= runs[-1].stop + gap
            if not is_near or offset + size - runs[-1].start > _LONGEST_REQUEST:
                runs.append(_Run(offset, offset, []))
            runs[-1].stop = max(runs[-1].stop, offset + size)
            runs[-1].blocks.append((offset, size, at))
        return runs

    def _keep(self, run: "_Run", fetched: memoryview) -> None:
        for offset, size, at in run.blocks:
            self.data[at : at + size] = fetched[offset - run.start :][:size]

    def deliver(self, some: slice, outputs: list[Int32s], pieces: Array, block_of: Ints) -> None:
        """Decodes some blocks of one group, and fills their pieces."""
        values, dtype = self._decoded(some), self.parts[self.part_of[some.start]].array.dtype
        which, starts = block_of, pieces["skip"].copy()
        counts = self.counts[some]
        sizes = [memoryview(buffer).nbytes for buffer in values]  # type: ignore[arg-type]
        expected = (counts * np.dtype(dtype).itemsize).tolist()
        if sizes == [sum(expected)]:  # one buffer for all the blocks
            which = np.zeros_like(block_of)
            starts += (counts.cumsum() - counts)[block_of]
        elif sizes != expected:
            pairs = enumerate(zip(sizes, expected, strict=False))
            wrong = next((i for i, (size, right) in pairs if size != right), 0)
            cause = f"a block does not give its {counts[wrong]} values of type {dtype}"
            raise _error(self.parts[self.part_of[some.start + wrong]], core.DAMAGED, cause)
        column, table = self.columns[self.part_of[some.start]], pieces.view(np.int64)
        status, i = core.scatter(outputs, values, dtype, column.forbidden, table, which, starts)
        if status:
            part = self.parts[self.part_of[some.start + block_of[i]]]
            raise bad_value(column, part) if status == core.BAD_VALUE else _error(part, status)

    def _decoded(self, some: slice) -> list[Buffer]:
        part, bounds = self.parts[self.part_of[some.start]], self.bounds[some.start : some.stop + 1]
        data = self.data[bounds[0] : bounds[-1]]
        if not part.is_encoded:
            return [data]
        blocks = Blocks(data, bounds[1:] - bounds[0], self.offsets[some], self.counts[some])
        try:
            return list(part.format.decode(part.array.encoding, part.array.dtype, blocks))
        except ValueError as error:
            for i in range(some.start + 1, some.stop):  # to name the right file
                self._decoded(slice(i, i + 1))
            raise _error(part, core.DAMAGED, error) from error


@dataclasses.dataclass
class _Run:
    """Bytes of a file that are fetched together, and the blocks that lie in them."""

    start: int
    stop: int
    blocks: list[tuple[int, int, int]]  # offset, size, and place in the fetched data


class CoreLayout(NamedTuple):
    """How spans become columns. `Placing` in core/core.h describes the fields."""

    tokens: "core.Stream"
    targets: "core.Stream | None"
    loss: "core.Stream | None"
    bounds: Ints | None
    prefix: Int32s | None
    suffix: Int32s | None
    length: int
    pad: int
    shift: int
    joined: bool
    pads_left: bool = False


# A layout; the output of each of its columns; the rows to fill; and the fields of `Spans`.
Request = tuple[CoreLayout, Ints, Ints, Ints | None, Ints, Ints, Ints | None]


class BadSpans(ValueError):
    """The spans of request `number` leave their corpus, or do not fit their rows."""

    def __init__(self, number: int) -> None:
        super().__init__("A span lies outside its corpus.")
        self.number = number


def gather(outputs: list[Int32s], requests: Sequence[Request]) -> None:
    status, detail, table = core.gather(outputs, tuple(requests))
    tries: dict[str, int] = {}
    while status:
        if status == core.BAD_SPAN:
            raise BadSpans(detail)
        failed = np.frombuffer(table, PIECE)
        (part,) = parts_of(failed)
        if status == core.BAD_VALUE:
            raise bad_value(StoredColumn.by_number[int(failed["column"][0])], part)
        recover(part, status, detail, tries)
        status, detail, table = core.gather(outputs, tuple(requests))
    if table:
        finish(outputs, np.frombuffer(table, PIECE))


def read(stream: Stream, starts: Ints, stops: Ints) -> Int32s:
    """Returns spans of a stream, joined."""
    out = np.empty((stops - starts).sum(), np.int32)
    if len(out):
        layout = CoreLayout(stream.handle, None, None, None, None, None, len(out), 0, 0, False)
        only_tokens, one_row = np.array([0, -1, -1, -1, -1, -1]), np.array([0])
        counts = np.array([len(starts)])
        gather([out], [(layout, only_tokens, one_row, counts, starts, stops, None)])
    return out


# ----
# Reads a long range of a stream on several threads, a stretch at a time.


T = TypeVar("T")

_QUEUED = 32  # stretches a thread, which bounds the results that wait to be taken


def scanned(
    label: str, stream: Stream, starts: range, overlap: int, look: Callable[[int, Int32s], T]
) -> Iterator[T]:
    """Yields `look(start, tokens)` for each stretch, in order, under a progress bar.

    The step of `starts` is the size of a stretch. `tokens` run on for `overlap` more, but not past
    the stop of `starts`.
    """
    threads, total = min(16, os.cpu_count() or 1), starts.stop - starts.start

    def look_from(start: int) -> T:
        stop = min(start + starts.step + overlap, starts.stop)
        return look(start, read(stream, np.array([start]), np.array([stop])))

    with (
        progress(label, total, "token") as bar,
        concurrent.futures.ThreadPoolExecutor(threads) as pool,
    ):
        for i in range(0, len(starts), _QUEUED * threads):
            for result in pool.map(look_from, starts[i : i + _QUEUED * threads]):
                bar.update(min(starts.step, total - bar.n))
                yield result
