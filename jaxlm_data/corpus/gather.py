"""Fills outputs from streams. The core does all that lies plainly in local files, in one call.

It hands back the other *pieces*: runs of values, each from one block. Their blocks are fetched
here, decoded by their formats, and given back to the core to be widened into place.
"""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import NO_INTS, Array, Int32s, Ints, run_starts
from jaxlm_data.corpus.column import Column, Part, Stream
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import LIBRARY, Blocks, Buffer
from jaxlm_data.io.files import File, System

_FIELDS = ("column", "part", "offset", "size", "total", "skip", "count", "output", "at")
PIECE = np.dtype([(name, np.int64) for name in _FIELDS])  # `PieceRow` in core/bind_read.c

_MOST_FETCHED = 1 << 26  # bytes at a time
_MOST_DECODED = 1 << 18  # values at a time, so that the CPU still caches them when they are widened
_LONGEST_REQUEST = 1 << 22  # bytes
_REQUEST_GAP = 1 << 14  # unwanted bytes that are worth fetching to save a request
_RETRIES = 3  # a file may be touched again while it is being read
_FAULTS = {
    core.UNREADABLE: "could not be read{}. Check its disk, its permissions and `ulimit -n`.",
    core.DAMAGED: "is damaged: stored data fails its checksum or does not decode{}. Restore it.",
    core.TOO_WIDE: "holds an id that does not fit int32{}. Check that it is tokens of this type.",
}


class CoreLayout(NamedTuple):
    """How spans become columns. `Placing` in core/core.h describes the fields."""

    tokens: "core.Stream"
    targets: "core.Stream | None"
    loss: "core.Stream | None"
    bounds: Ints
    prefix: Int32s
    suffix: Int32s
    length: int
    pad: int
    shift: int
    joined: bool


# A layout; the output of each of its columns; the rows to fill; and the fields of `Spans`.
Request = tuple[CoreLayout, Ints, Ints, Ints, Ints, Ints, Ints]


class BadSpans(ValueError):
    """The spans of request `number` leave their corpus, or do not fit their rows."""

    def __init__(self, number: int) -> None:
        super().__init__("A span lies outside its corpus.")
        self.number = number


def gather(outputs: list[Int32s], requests: Sequence[Request]) -> None:
    tries: collections.Counter[str] | None = None
    while True:
        status, detail, table = core.gather(outputs, tuple(requests))
        if status == core.BAD_SPAN:
            raise BadSpans(detail)
        if not status:
            break
        tries = tries or collections.Counter()
        _recover(_parts_of(np.frombuffer(table, PIECE))[0], status, detail, tries)
    if table:
        _finish(outputs, np.frombuffer(table, PIECE))


def read(stream: Stream, starts: Ints, stops: Ints) -> Int32s:
    """Returns spans of a stream, joined."""
    out, no_ids = np.empty((stops - starts).sum(), np.int32), np.empty(0, np.int32)
    if len(out):
        layout = CoreLayout(
            stream.handle, None, None, NO_INTS, no_ids, no_ids, len(out), 0, 0, False
        )
        only_tokens, one_row = np.array([0, -1, -1, -1, -1, -1]), np.array([0])
        counts = np.array([len(starts)])
        gather([out], [(layout, only_tokens, one_row, counts, starts, stops, NO_INTS)])
    return out


def _parts_of(pieces: Array) -> list[Part]:
    numbers = zip(pieces["column"].tolist(), pieces["part"].tolist(), strict=True)
    return [Column.by_number[column].parts[part] for column, part in numbers]


def _error(part: Part, status: int, cause: object = None) -> DataError:
    part.file.refresh()  # a file that has changed is the likelier cause, and raises here
    return DataError(f"{part.array.path} {_FAULTS[status].format(f' ({cause})' if cause else '')}")


def _recover(part: Part, status: int, errno: int, tries: collections.Counter[str]) -> None:
    """Raises, unless the read is worth another try: a file that was only touched is read again."""
    error = _error(part, status, errno and os.strerror(errno))
    tries[part.array.path] += 1
    if tries[part.array.path] > (_RETRIES if status == core.UNREADABLE else 1):
        raise error


def _rounds(weights: Ints, most: int, *groups: Array) -> Iterator[slice]:
    """Cuts a list into runs that weigh about `most`, and that mix no groups."""
    edges = run_starts((weights.cumsum() - weights) // most, *groups)
    return itertools.starmap(slice, itertools.pairwise(edges.tolist()))


def _finish(outputs: list[Int32s], pieces: Array) -> None:
    names = ("column", "part", "offset", "size")
    pieces = pieces.take(np.lexsort([pieces[name] for name in reversed(names)]))
    firsts = run_starts(*(pieces[name] for name in names))  # each block's pieces
    blocks, block_of = pieces.take(firsts[:-1]), np.arange(len(firsts) - 1).repeat(np.diff(firsts))
    for some in _rounds(blocks["size"], _MOST_FETCHED):
        mine = slice(firsts[some.start], firsts[some.stop])
        _deliver(outputs, blocks[some], pieces[mine], block_of[mine] - some.start)


def _deliver(outputs: list[Int32s], blocks: Array, pieces: Array, block_of: Ints) -> None:
    """Fetches sorted blocks all at once, and then decodes a few at a time."""
    edges = run_starts(blocks["column"], blocks["part"])
    distinct, counts = _parts_of(blocks.take(edges[:-1])), np.diff(edges)
    parts = np.array(distinct).repeat(counts).tolist()
    data = _fetch(parts, blocks, distinct, edges.tolist())
    numbers: dict[object, int] = {}  # parts that are encoded alike are decoded together
    kinds = [(part.format, part.array.encoding, part.array.dtype) for part in distinct]
    groups = np.repeat([numbers.setdefault(kind, len(numbers)) for kind in kinds], counts)
    offsets, totals = blocks["offset"].copy(), blocks["total"].copy()
    for some in _rounds(totals, _MOST_DECODED, groups):
        values = _decode(parts[some], Blocks(data[some], offsets[some], totals[some]))
        mine = slice(*block_of.searchsorted([some.start, some.stop]))
        which, dtype = block_of[mine] - some.start, parts[some.start].array.dtype
        status, i = core.scatter(outputs, values, dtype, pieces[mine].view(np.int64), which)
        if status:
            raise _error(parts[some][which[i]], status)


def _decode(parts: list[Part], blocks: Blocks) -> list[Buffer]:
    first = parts[0]
    if not first.is_encoded:
        return list(blocks.data)
    try:
        return list(first.format.decode(first.array.encoding, first.array.dtype, blocks))
    except ValueError as error:
        for i in range(1, len(parts)):  # to name the right file
            one = slice(i, i + 1)
            _decode(parts[one], Blocks(blocks.data[one], blocks.offsets[one], blocks.counts[one]))
        raise _error(first, core.DAMAGED, error) from error


def _fetch(
    parts: list[Part], blocks: Array, distinct: list[Part], edges: list[int]
) -> list[memoryview]:
    """Returns the bytes of each block. Those of distinct[i] lie from edges[i] to edges[i + 1]."""
    data: list[memoryview] = [memoryview(b"")] * len(blocks)
    local: list[int] = []
    remote: dict[System, list[tuple[File, _Run]]] = {}
    for part, (first, stop) in zip(distinct, itertools.pairwise(edges), strict=True):
        if part.array.encoding == LIBRARY:
            runs, width = _merged(blocks, first, stop, 0), np.dtype(part.array.dtype).itemsize
            found = part.read([(run.start // width, run.stop // width) for run in runs])
            for run, values in zip(runs, found, strict=True):
                run.share_out(
                    np.ascontiguousarray(values, part.array.dtype).view(np.uint8).data, data
                )
        elif part.file.system.local:
            local += range(first, stop)
        else:
            runs = _merged(blocks, first, stop, _REQUEST_GAP)
            remote.setdefault(part.file.system, []).extend((part.file, run) for run in runs)
    for system, wanted in remote.items():
        replies = system.read_many(
            [(file, run.start, run.stop - run.start) for file, run in wanted]
        )
        for (_, run), reply in zip(wanted, replies, strict=True):
            run.share_out(memoryview(reply), data)
    if local:
        for i, view in zip(
            local, _fetch_local([parts[i] for i in local], blocks.take(local)), strict=True
        ):
            data[i] = view
    return data


def _fetch_local(parts: list[Part], blocks: Array) -> list[memoryview]:
    offsets, sizes = blocks["offset"].copy(), blocks["size"].copy()
    ends, files = sizes.cumsum().tolist(), tuple([part.file.handle for part in parts])
    data, tries = arrays.empty((ends[-1],), np.uint8).data, collections.Counter[str]()
    while True:
        status, errno, i = core.fetch(files, offsets, sizes, data)
        if not status:
            return [data[start:stop] for start, stop in itertools.pairwise([0, *ends])]
        _recover(parts[i], status, errno, tries)


class _Run:
    """Bytes that are fetched together, and the blocks that lie in them."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self.blocks: list[tuple[int, int, int]] = []  # number, offset and size

    def share_out(self, fetched: memoryview, data: list[memoryview]) -> None:
        for number, offset, size in self.blocks:
            data[number] = fetched[offset - self.start :][:size]


def _merged(blocks: Array, first: int, stop: int, gap: int) -> list[_Run]:
    runs: list[_Run] = []
    for number, (offset, size) in enumerate(blocks[["offset", "size"]][first:stop].tolist(), first):
        near = bool(runs) and offset <= runs[-1].stop + gap
        if not near or offset + size - runs[-1].start > _LONGEST_REQUEST:
            runs.append(_Run(offset))
        runs[-1].stop = max(runs[-1].stop, offset + size)
        runs[-1].blocks.append((number, offset, size))
    return runs
