"""Reads ranges of compressed streams, which can be decoded only from their start.

Decoding from the start for each range would take quadratic time. So each process keeps a few
decoders where they stopped, and reading in order decodes a stream once. It also keeps the latest
chunks that they gave, so that a block shuffle decodes a stream only a few times.
"""

import atexit
import bisect
import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import Array, Batch
from jaxlm_data.io.files import truncation_error
from jaxlm_data.io.threads import ReadingLock
from jaxlm_data.machine import memory_size

MOST_PASSING, MOST_KEPT = 1 << 26, min(1 << 32, memory_size() // 8)  # bytes
_MOST_DECODERS = 16
_LONG_READ = 1 << 18  # values that show a reader to be going in order

_Key = tuple[str, int]  # a source's name, and a stream's number


class StreamedFile(NamedTuple):
    path: str
    name: str  # changes with the file's content and the columns
    starts: Sequence[int]  # of each stream, in values, and the end of the last
    chunks: Callable[[int], Iterator[Batch]]  # decodes a stream into columns of equal length


class _Chunk(NamedTuple):
    start: int
    stop: int
    columns: Batch

    @property
    def size(self) -> int:
        return sum(values.nbytes for values in self.columns.values())


class _Pool:
    """Chunks by stream and start. Those of the stream that was used longest ago go first."""

    def __init__(self) -> None:
        self.streams: collections.OrderedDict[_Key, dict[int, _Chunk]] = collections.OrderedDict()
        self.size = 0

    def find(self, key: _Key, position: int) -> _Chunk | None:
        for chunk in self.streams.get(key, {}).values():
            if chunk.start <= position < chunk.stop:
                self.streams.move_to_end(key)
                return chunk
        return None

    def add(self, key: _Key, chunk: _Chunk, most: int) -> None:
        while self.streams and self.size + chunk.size > most:
            oldest, chunks = next(iter(self.streams.items()))
            self.size -= chunks.pop(next(iter(chunks))).size
            if not chunks:
                del self.streams[oldest]
        chunks = self.streams.setdefault(key, {})
        self.streams.move_to_end(key)
        if chunk.start not in chunks:
            chunks[chunk.start] = chunk
            self.size += chunk.size


class _Decoder(NamedTuple):
    position: int
    chunks: Iterator[Batch]
    is_repeat: bool  # the stream has been begun before


_lock = ReadingLock()
_passing, _kept = _Pool(), _Pool()
_decoders: dict[_Key, _Decoder] = {}
_begun: set[_Key] = set()
atexit.register(_decoders.clear)  # while the libraries that they are in can still close them


def read(source: StreamedFile, column: str, start: int, stop: int) -> Array:
    """Returns a range of a column's values, counted over all of a file's streams."""
    in_order = stop - start >= min(_LONG_READ, source.starts[-1])
    parts = []
    with _lock.held_for(source.path):
        while start < stop:
            key = source.name, bisect.bisect_right(source.starts, start) - 1
            chunk = _kept.find(key, start) or _passing.find(key, start)
            chunk = chunk or _decode(source, key, start, in_order)
            parts.append(chunk.columns[column][start - chunk.start : stop - chunk.start])
            start += len(parts[-1])
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")  # `_narrow` gives any types


def _decode(source: StreamedFile, key: _Key, position: int, in_order: bool) -> _Chunk:
    """Decodes up to a position. Much is kept only where short reads come back to a stream."""
    stream, decoder = key[1], _decoders.pop(key, None)
    if decoder is None or decoder.position > position:
        decoder = _Decoder(source.starts[stream], source.chunks(stream), key in _begun)
        _begun.add(key)
    stop = decoder.position
    for columns in decoder.chunks:
        start, stop = stop, stop + len(next(iter(columns.values())))
        if start == stop:  # it would take the place of the next chunk
            continue
        if decoder.is_repeat and not in_order:
            chunk = _Chunk(start, stop, {name: _narrow(each) for name, each in columns.items()})
            _kept.add(key, chunk, MOST_KEPT)
        else:
            chunk = _Chunk(start, stop, columns)
            _passing.add(key, chunk, MOST_PASSING)
        if stop > position:
            if stop < source.starts[stream + 1]:
                _decoders[key] = decoder._replace(position=stop)
            if len(_decoders) > _MOST_DECODERS:
                del _decoders[next(iter(_decoders))]
            return chunk
    raise truncation_error(source.path)


def _narrow(values: Array) -> Array:
    """Returns a copy, which holds on to no decoder's buffer, in as few bytes as will do."""
    if values.min(initial=0) < 0:
        return values.copy()
    return values.astype(np.min_scalar_type(values.max(initial=0)))
