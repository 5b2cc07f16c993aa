"""Reads values from a corpus's files straight into the arrays of a batch.

A batch needs hundreds of short spans from all over many files, and a Python call for each would be
too slow. So all the spans go to the C core at once, which follows them down through three tables:

    position in a `Stream`        the tokens as a view shows them
    position in a `StoredColumn`  the tokens of all shards, end to end
    a *block* of a `ColumnPart`   values that lie together in one file

`plan_spans` checks the spans, and `gather` reads them. The core reads whatever it can from local
files and memory, and for most corpora that is all. It hands back a table of the *pieces* that it
cannot read: parts of blocks that are remote, compressed, or known only to a format's library.
`_fill_pieces` fetches each such block once, has its format decode it, and calls the core again to
copy the values into place.
"""

import bisect
import concurrent.futures
import dataclasses
import errno
import itertools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Array, Int32s, Ints, run_starts
from jaxlm_data.errors import DataError, adding_remedy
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
from jaxlm_data.io.checksums import LEAST_CHECKED, Mismatch, mismatch_error, read_checked
from jaxlm_data.io.files import STALE_PAUSES, File, System
from jaxlm_data.io.traffic import awaiting, current_read
from jaxlm_data.lazy import cached_property
from jaxlm_data.lazy_table import Table
from jaxlm_data.log import progress
from jaxlm_data.order.ranges import (
    as_ranges,
    compose_tables,
    runs_between,
    table_between,
)

T = TypeVar("T")

Place = tuple[str, int, int]  # a file, and a range of the values in it

# `Block` in core/core.h: a block's first position in its column, its bytes in its file, its part.
BLOCK = np.dtype([(name, np.int64) for name in ("first", "offset", "size", "part")])
# `PieceRow` in core/bind_read.c: a `BLOCK` of a column, and `count` of its `total` values, after
# the first `skip`, which go to place `at` of an output.
_PIECE_FIELDS = "column part first offset size total skip count output at".split()  # noqa: SIM905
_PIECE = np.dtype([(name, np.int64) for name in _PIECE_FIELDS])

_MOST_FETCHED = 1 << 26  # bytes at a time
_MOST_DECODED = 1 << 21  # values at a time
_LONGEST_FETCH = 1 << 22  # bytes
_FETCH_GAP = 1 << 14  # unwanted bytes that are worth fetching to save a request
_RETRIES = 3  # a file may be touched again while it is being read
_QUEUED = 32  # stretches for each thread of a scan, which bounds the results that wait

# By column, the bits of an int32 that no value may have. The core tests them as it copies.
_FORBIDDEN_BITS = {"tokens": -(1 << 31), "loss_mask": ~1}
_BAD_VALUES = {
    "tokens": "holds a negative id. If that is padding or a label, store the ids without it; if "
    "the file has no header, check that dtype is its type.",
    "loss_mask": "has mask values other than 0 and 1. Write it again with only those.",
}
_FAULTS = {
    core.UNREADABLE: "could not be read{}. Check its disk, its permissions and `ulimit -n`.",
    core.DAMAGED: "is damaged: stored data fails its checksum or does not decode{}. Restore it.",
    core.TOO_WIDE: "holds an id that does not fit int32{}. Check that it is tokens of this type.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnPart:
    """One shard's array of a column, with the format that can decode it."""

    array: StoredArray
    format: Format
    files: Files

    @cached_property
    def file(self) -> File:
        return self.files[self.array.path]

    @cached_property
    def is_encoded(self) -> bool:
        return self.array.encoding not in (PLAIN, LIBRARY)


class StoredColumn:
    """The same array of each shard, such as its tokens, joined end to end.

    Args:
        blocks: The `BLOCK` of each block in turn, and a last one whose `first` is the total size.
        name: "tokens" and "loss_mask" limit the values that are read. Any other name does not.
        memory: The values, if they lie in no file.
        padding: For each part, how many of its values are left out, and the start and the stop of
            each range of them. All positions in a column count only the values that are kept.

    Attributes:
        starts: The position at which each part begins, and last the column's size.
        number: What the core calls this column in the pieces and faults that it reports.
    """

    def __init__(
        self,
        parts: Sequence[ColumnPart],
        blocks: Table,
        name: str,
        memory: Table | None = None,
        padding: Sequence[tuple[int, Table]] = (),
    ) -> None:
        self.name, self.forbidden_bits = name, _FORBIDDEN_BITS.get(name, 0)
        self.parts, self.blocks, self.memory = parts, blocks, memory
        self._padding = [edges for _, edges in padding] if any(n for n, _ in padding) else []
        sizes = [part.array.size for part in parts]
        for i, (count, _) in enumerate(padding):
            sizes[i] -= count
        self.starts = list(itertools.accumulate(sizes, initial=0))
        self.size = self.starts[-1]
        self.number = next(_column_numbers)
        _columns[self.number] = self

    @classmethod
    def in_memory(cls, values: Table, name: str) -> "StoredColumn":
        array = StoredArray("<memory>", values.dtype.str, values.shape)
        blocks = np.array([(0, 0, values.nbytes, 0), (len(values), 0, 0, 0)], BLOCK)
        return cls([ColumnPart(array, Format(), {})], blocks.view(np.int64), name, values)

    def skip_padding(self, table: Table) -> Table:
        """Turns a run table over this column into one over the stored values, padding and all."""
        return compose_tables(table, self._kept) if self._padding else table

    @cached_property
    def _kept(self) -> Ints:
        """The run table of the stored values that are not padding."""
        stored = np.cumsum([0, *(part.array.size for part in self.parts)])
        padding = [edges + start for edges, start in zip(self._padding, stored, strict=False)]
        starts, stops = np.concatenate([[0], *padding, stored[-1:]]).reshape(-1, 2).T
        return table_between(starts, stops)

    def places(self, start: int, stop: int) -> Iterator[Place]:
        """Yields the files that hold a range of positions, each with its own range."""
        while start < stop:
            i = bisect.bisect_right(self.starts, start) - 1
            end = min(stop, self.starts[i + 1])
            yield self.parts[i].array.path, start - self.starts[i], end - self.starts[i]
            start = end


_columns = weakref.WeakValueDictionary[int, StoredColumn]()  # by number
_column_numbers = itertools.count()


class Stream:
    """A column as a view shows it: the runs of a run table, joined. By default it is all of it.

    Args:
        stored: What `skip_padding` makes of the table, if that is known.
    """

    def __init__(
        self, column: StoredColumn, table: Table | None = None, stored: Table | None = None
    ) -> None:
        self.column, self._stored = column, stored
        if table is None:
            table = np.array([(0, 0), (column.size, 0)], np.int64)
        self.table = table

    @cached_property
    def handle(self) -> "core.Stream":
        """This stream, for the core. The parts that get no file here come back as pieces."""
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
            column.skip_padding(self.table) if self._stored is None else self._stored,
            column.blocks,
            tuple(parts),
            memory,
            column.forbidden_bits,
        )

    def places(self, start: int, stop: int) -> list[Place]:
        """Returns the files that hold a range of positions, each with its own range."""
        runs = as_ranges(*runs_between(self.table, start, stop))
        return [place for run in runs for place in self.column.places(*run)]


class CoreLayout(NamedTuple):
    """A `Layout` as the core takes it. `Placing` in core/core.h describes the fields."""

    tokens: "core.Stream"
    targets: "core.Stream | None"
    loss: "core.Stream | None"
    bounds: Table | None
    prefix: Int32s | None
    suffix: Int32s | None
    length: int
    pad: int
    shift: int
    joined: bool
    pads_left: bool = False


# One layout's share of a batch: the layout; for each of its six columns, the number of the output
# to fill or -1; the rows to fill; and the counts, starts, stops and contexts of their `Spans`.
Request = tuple[CoreLayout, Ints, Ints, Ints | None, Ints, Ints, Ints | None]


class BadSpans(ValueError):
    """The spans of request `number` leave their corpus, or do not fit their rows."""

    def __init__(self, number: int) -> None:
        super().__init__("A span lies outside its corpus.")
        self.number = number


def plan_spans(requests: Sequence[Request], rows: int) -> "core.Plan":
    """Checks the requests for so many rows, which may be those of many batches."""
    plan = core.plan(tuple(requests), rows)
    if isinstance(plan, int):
        raise BadSpans(plan)
    return plan


def gather(outputs: list[Int32s], plan: "core.Plan", edges: Ints) -> None:
    """Fills the batches that lie between `edges` among a plan's rows.

    Args:
        outputs: The arrays of each of those batches in turn.
    """
    tries: dict[str, int] = {}
    read = current_read()
    while True:
        status, detail, pieces, size = core.gather(outputs, plan, edges, read.awaited_by_core)
        read.note_return(size)
        if not status:
            break
        (failed,) = np.frombuffer(pieces, _PIECE)  # after a fault, the one piece that has it
        if status == core.BAD_VALUE:
            column = _columns[int(failed["column"])]
            raise _bad_value(column, column.parts[failed["part"]])
        _allow_retry(failed, status, detail, tries)
    if pieces:
        _fill_pieces(outputs, np.frombuffer(pieces, _PIECE))


def read(stream: Stream, starts: Ints, stops: Ints) -> Int32s:
    """Returns some spans of a stream, joined. To the core they are one long row of only tokens."""
    out = np.empty((stops - starts).sum(), np.int32)
    if len(out):
        layout = CoreLayout(stream.handle, None, None, None, None, None, len(out), 0, 0, False)
        only_tokens, one_row = np.array([0, -1, -1, -1, -1, -1]), np.array([0])
        counts = np.array([len(starts)])
        plan = plan_spans([(layout, only_tokens, one_row, counts, starts, stops, None)], 1)
        gather([out], plan, np.array([0, 1]))
    return out


def read_range(stream: Stream, start: int, stop: int) -> Int32s:
    return read(stream, np.array([start]), np.array([stop]))


def scan(
    label: str | None, stream: Stream, starts: range, overlap: int, look: Callable[[int, Int32s], T]
) -> Iterator[T]:
    """Reads a long range in stretches, on several threads, and yields `look(start, tokens)` for
    each in order.

    Args:
        label: For `progress`.
        starts: Where the stretches begin. Its stop is the end of the range.
        overlap: How many tokens each stretch takes from the next, for matches that cross the seam.
    """
    threads, total = min(16, os.cpu_count() or 1), starts.stop - starts.start

    def look_from(start: int) -> T:
        stop = min(start + starts.step + overlap, starts.stop)
        return look(start, read_range(stream, start, stop))

    with (
        progress(label, total, "token") as bar,
        concurrent.futures.ThreadPoolExecutor(threads) as pool,
    ):
        for i in range(0, len(starts), _QUEUED * threads):
            for result in pool.map(look_from, starts[i : i + _QUEUED * threads]):
                bar.update(min(starts.step, total - bar.done))
                yield result


def _fill_pieces(outputs: list[Int32s], pieces: Array) -> None:
    """Fills in what the core left. Many blocks are fetched at once, to hide a store's latency, but
    only a few are decoded at once, since decoded values take far more memory."""
    key = ("column", "part", "offset", "size")  # of a piece's block
    pieces = pieces.take(np.lexsort([pieces[name] for name in reversed(key)]))
    first_pieces = run_starts(*(pieces[name] for name in key))  # of each block
    blocks = pieces.take(first_pieces[:-1])
    block_of_piece = np.arange(len(blocks)).repeat(np.diff(first_pieces))
    for to_fetch in _cut_by_weight(blocks["size"], _MOST_FETCHED):
        fetched = _FetchedBlocks(blocks[to_fetch])
        for to_decode in _cut_by_weight(fetched.counts, _MOST_DECODED, fetched.groups):
            first, stop = to_fetch.start + to_decode.start, to_fetch.start + to_decode.stop
            inside = slice(first_pieces[first], first_pieces[stop])
            fetched.fill(outputs, to_decode, pieces[inside], block_of_piece[inside] - first)


def _cut_by_weight(weights: Ints, most: int, *groups: Array) -> Iterator[slice]:
    """Cuts a list into slices that weigh about `most`, and that mix no groups."""
    edges = run_starts((weights.cumsum() - weights) // most, *groups)
    return itertools.starmap(slice, itertools.pairwise(edges.tolist()))


@dataclasses.dataclass
class _Fetch:
    """A range of a file's bytes that is read in one request, and the blocks that lie in it."""

    start: int
    stop: int
    first_block: int  # the number of the first of `blocks`
    blocks: list[tuple[int, int, int]]  # offset in the file, size, and offset in the fetched data


class _FetchedBlocks:
    """Fetches the bytes of some blocks, which are sorted by column, part and offset.

    Attributes:
        counts: How many values each block decodes to.
        groups: A number for each block. Those of one group can be decoded in one call.
    """

    def __init__(self, blocks: Array) -> None:
        self._blocks = blocks
        self._offsets, self._sizes = blocks["offset"].copy(), blocks["size"].copy()
        self.counts = blocks["total"].copy()
        self._bounds = np.append(0, self._sizes.cumsum())  # of each block in `_data`
        self._data = arrays.empty((int(self._bounds[-1]),), np.uint8).data

        first_blocks = run_starts(blocks["column"], blocks["part"])  # of each part
        heads = blocks.take(first_blocks[:-1])
        self._columns = [_columns[number] for number in heads["column"].tolist()]
        numbered = zip(self._columns, heads["part"].tolist(), strict=True)
        self._parts = [column.parts[number] for column, number in numbered]
        self._part_of_block = np.arange(len(heads)).repeat(np.diff(first_blocks))

        numbers: dict[object, int] = {}
        kinds = [
            (part.format, part.array.encoding, part.array.dtype, column.forbidden_bits)
            for part, column in zip(self._parts, self._columns, strict=True)
        ]
        groups = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self.groups = np.take(groups, self._part_of_block)
        self._fetch(first_blocks)

    def _part(self, block: int) -> ColumnPart:
        return self._parts[self._part_of_block[block]]

    def _fetch(self, first_blocks: Ints) -> None:
        """Makes one call for each library's file, each remote store, and all local files."""
        is_local = np.zeros(len(self._parts), bool)
        remote: dict[System, list[tuple[File, _Fetch]]] = {}
        for i, part in enumerate(self._parts):
            first, stop = first_blocks[i], first_blocks[i + 1]
            if part.array.encoding == LIBRARY:
                self._read_by_library(part, self._merge_neighbours(first, stop, 0))
            elif part.file.system.local:
                is_local[i] = True
            else:
                fetches = self._merge_neighbours(first, stop, _FETCH_GAP)
                remote.setdefault(part.file.system, []).extend((part.file, f) for f in fetches)
        for system, wanted in remote.items():
            for (_, fetch), reply in zip(wanted, self._read_remotely(system, wanted), strict=True):
                self._keep(fetch, reply)
        self._read_locally(is_local[self._part_of_block].nonzero()[0])

    def _read_remotely(
        self, system: System, wanted: list[tuple[File, _Fetch]]
    ) -> Sequence[memoryview]:
        requests = [(file, fetch.start, fetch.stop - fetch.start) for file, fetch in wanted]
        least = 0 if system.has_local_bytes else LEAST_CHECKED.get()
        try:
            return read_checked(system, requests, least)
        except Mismatch as mismatch:
            fetch = wanted[mismatch.number][1]
            before = sum(offset + size <= mismatch.offset for offset, size, _ in fetch.blocks[:-1])
            raise _mismatch(self._blocks[fetch.first_block + before], mismatch.offset) from None

    def _merge_neighbours(self, first: int, stop: int, gap: int) -> list[_Fetch]:
        """Returns the fetches of some blocks of one part. Blocks within `gap` bytes share one."""
        fetches: list[_Fetch] = []
        fields = (each[first:stop].tolist() for each in (self._offsets, self._sizes, self._bounds))
        for block, (offset, size, at) in enumerate(zip(*fields, strict=True), first):
            is_near = bool(fetches) and offset <= fetches[-1].stop + gap
            if not is_near or offset + size - fetches[-1].start > _LONGEST_FETCH:
                fetches.append(_Fetch(offset, offset, block, []))
            fetches[-1].stop = max(fetches[-1].stop, offset + size)
            fetches[-1].blocks.append((offset, size, at))
        return fetches

    def _read_by_library(self, part: ColumnPart, fetches: list[_Fetch]) -> None:
        """Here a block's offset and size count the bytes of decoded values, not of the file."""
        array = part.array
        width = np.dtype(array.dtype).itemsize
        ranges = [(fetch.start // width, fetch.stop // width) for fetch in fetches]
        files = [part.files[path] for path in (array.path, *array.needs) if path in part.files]
        try:
            remedy = files[0].last_resort if files else ""  # a missing shard has none
            with adding_remedy(remedy), awaiting(array.path):
                found = part.format.read(array, ranges, part.files)
        finally:  # a library may give zeros for a file that has gone
            for file in files:
                file.refresh()
        for fetch, values in zip(fetches, found, strict=True):
            if np.size(values) * width != fetch.stop - fetch.start:
                raise _fault(part, core.DAMAGED)
            self._keep(fetch, np.ascontiguousarray(values, array.dtype).view(np.uint8).data)

    def _read_locally(self, blocks: Ints) -> None:
        files = tuple([self._parts[i].file.handle for i in self._part_of_block[blocks].tolist()])
        ranges = self._offsets[blocks], self._sizes[blocks], self._bounds[blocks]
        tries: dict[str, int] = {}
        read = current_read()
        while True:
            status, detail, i = core.fetch(files, *ranges, self._data, read.awaited_by_core)
            read.note_return(int(ranges[1].sum()))
            if not status:
                return
            _allow_retry(self._blocks[blocks[i]], status, detail, tries)

    def _keep(self, fetch: _Fetch, reply: memoryview) -> None:
        current_read().traffic.bytes += fetch.stop - fetch.start
        for offset, size, at in fetch.blocks:
            self._data[at : at + size] = reply[offset - fetch.start :][:size]

    def fill(self, outputs: list[Int32s], blocks: slice, pieces: Array, owners: Ints) -> None:
        """Decodes some blocks of one group, and copies their pieces to the outputs.

        Args:
            owners: The block of each piece, counted from the first of `blocks`.
        """
        buffers, dtype = self._decode(blocks), self._part(blocks.start).array.dtype
        buffer_of_piece, starts = owners, pieces["skip"].copy()
        counts = self.counts[blocks]
        sizes = [memoryview(buffer).nbytes for buffer in buffers]  # type: ignore[arg-type]
        expected = (counts * np.dtype(dtype).itemsize).tolist()
        if sizes == [sum(expected)]:  # a format may give one buffer for all the blocks
            buffer_of_piece = np.zeros_like(owners)
            starts += (counts.cumsum() - counts)[owners]
        elif sizes != expected:
            pairs = enumerate(zip(sizes, expected, strict=False))
            wrong = next((i for i, (size, right) in pairs if size != right), 0)
            cause = f"a block does not give its {counts[wrong]} values of type {dtype}"
            raise _fault(self._part(blocks.start + wrong), core.DAMAGED, cause)
        column, table = self._columns[self._part_of_block[blocks.start]], pieces.view(np.int64)
        status, i = core.scatter(
            outputs, buffers, dtype, column.forbidden_bits, table, buffer_of_piece, starts
        )
        if status:
            part = self._part(blocks.start + owners[i])
            raise _bad_value(column, part) if status == core.BAD_VALUE else _fault(part, status)

    def _decode(self, blocks: slice) -> list[Buffer]:
        part, bounds = self._part(blocks.start), self._bounds[blocks.start : blocks.stop + 1]
        data = self._data[bounds[0] : bounds[-1]]
        if not part.is_encoded:
            return [data]
        encoded = Blocks(data, bounds[1:] - bounds[0], self._offsets[blocks], self.counts[blocks])
        try:
            return list(part.format.decode(part.array.encoding, part.array.dtype, encoded))
        except ValueError as error:
            for i in range(blocks.start + 1, blocks.stop):  # singly, to name the right file
                self._decode(slice(i, i + 1))
            raise _fault(part, core.DAMAGED, error) from error


def _allow_retry(piece: Array, status: int, detail: int, tries: dict[str, int]) -> None:
    """Raises, unless the read is worth another try, as it is of a file that was only touched, or
    was restored, or whose descriptor went stale."""
    part = _columns[int(piece["column"])].parts[int(piece["part"])]
    pauses: Sequence[float] = [0] * (_RETRIES if status == core.UNREADABLE else 1)
    if status == core.MISMATCH:
        error = _mismatch(piece, detail)
    else:
        error = _fault(part, status, detail and os.strerror(detail))
        pauses = STALE_PAUSES if detail == errno.ESTALE else pauses
    tried = tries[part.array.path] = tries.get(part.array.path, -1) + 1
    if tried >= len(pauses):
        raise error
    with awaiting(part.array.path):
        time.sleep(pauses[tried])


def _check_unchanged(file: File) -> None:
    """A file that has changed is the likelier cause of a fault, and raises here."""
    file.refresh()
    if file.checksums and file.checksums.home:
        file.checksums.home.refresh()


def _fault(part: ColumnPart, status: int, cause: object = None) -> DataError:
    _check_unchanged(part.file)
    fault = _FAULTS[status].format(f" ({cause})" if cause else "")
    return DataError(f"{part.array.path} {fault}{part.file.last_resort}")


def _mismatch(piece: Array, offset: int) -> DataError:
    """Says which values lie in the bytes at `offset` that failed, when `piece` was read."""
    column, number = _columns[int(piece["column"])], int(piece["part"])
    part = column.parts[number]
    _check_unchanged(part.file)
    array = part.array
    start = int(piece["first"]) - sum(each.array.size for each in column.parts[:number])
    count = int(piece["total"])
    if not part.is_encoded:
        width = np.dtype(array.dtype).itemsize
        start, count = start + (offset - int(piece["offset"])) // width, core.CHECKED_BLOCK // width
    row = math.prod(array.shape[1:])
    first, last = np.clip([start, start + count - 1], 0, array.size - 1) // row
    what = f"its {'rows' if len(array.shape) > 1 else 'tokens'} {first:,} to {last:,}"
    if column.name not in ("", "tokens"):
        what = f"the values of {column.name!r} for {what}"
    return mismatch_error(part.file, what)


def _bad_value(column: StoredColumn, part: ColumnPart) -> DataError:
    if column.memory is not None:
        return DataError(f"A corpus in memory {_BAD_VALUES[column.name]}")
    part.file.refresh()
    return DataError(f"{part.array.path} {_BAD_VALUES[column.name]}{part.file.last_resort}")
