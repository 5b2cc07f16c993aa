"""ArrayRecord files of `tf.train.Example`.

Beside each shard of ours lies an index, itself HDF5, with each record's place, the true document
ends and any per-token columns. The records have those columns too, for other readers. Other
files are scanned once, and each record is a document.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from jaxlm_data import arrays, cache, core
from jaxlm_data.arrays import NO_INTS, Array, Batch, Int32s, Ints, count_up, run_starts
from jaxlm_data.errors import DataError, NotACorpus
from jaxlm_data.formats import foreign, meanings
from jaxlm_data.formats.base import (
    LIBRARY,
    Blocks,
    Buffer,
    Files,
    Format,
    OpenOptions,
    Shard,
    StoredArray,
    WriteOptions,
)
from jaxlm_data.formats.hdf5 import format, writer
from jaxlm_data.formats.hdf5.writer import Datasets
from jaxlm_data.formats.meanings import Lists
from jaxlm_data.formats.records import example
from jaxlm_data.formats.records.example import TokenFeature
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import base
from jaxlm_data.io.files import File, readable
from jaxlm_data.terminal import progress

# ----
# The container under ArrayRecord, for files with one record a chunk. See `core/riegeli.c`.


MAGIC = b"\x83\xafp\xd1\r\x88J?"
_FIRST_CHUNK, _WINDOW = 64, 1 << 17  # bytes


def chunk_bounds(path: str, records: int) -> Ints:
    """Returns where each record's chunk begins and the last ends; nothing for other layouts."""
    bounds, known = np.full(records + 1, _FIRST_CHUNK), 0
    with readable(path), open(path, "rb", buffering=0) as file:
        while known < records:
            offset = file.seek(bounds[known])
            found = core.chunk_bounds(file.read(_WINDOW), offset, bounds[known:])
            if found < 1:
                return NO_INTS
            known += found
    return bounds


def records_in(chunks: Blocks) -> tuple[Buffer, Ints]:
    """Returns the chunks' records, joined, and where each ends. Raises `ValueError` for damage."""
    stored = arrays.empty((len(chunks.data),), np.uint8).data
    ends, decoded_sizes = np.empty((2, len(chunks.ends)), np.int64)
    if not core.unwrap_chunks(
        chunks.data, chunks.ends, chunks.offsets, stored, ends, decoded_sizes
    ):
        raise ValueError("a chunk fails its checksum")
    if not decoded_sizes.any():
        return stored, ends
    bounds = np.append(0, ends)
    new_bounds = np.append(0, np.where(decoded_sizes, decoded_sizes, np.diff(bounds)).cumsum())
    records = arrays.empty((int(new_bounds[-1]),), np.uint8).data
    for first, stop in itertools.pairwise(run_starts(decoded_sizes > 0)):
        source, target = (
            stored[bounds[first] : bounds[stop]],
            records[new_bounds[first] : new_bounds[stop]],
        )
        if decoded_sizes[first]:
            _decompress(source, target)
        else:
            target[:] = source
    return records, new_bounds[1:]


def _decompress(frames: memoryview, target: memoryview) -> None:
    """Takes many frames in one call, so that the GIL is released once."""
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(
            frames, read_size=len(frames), read_across_frames=True
        )
        while target and (size := reader.readinto(target)):
            target = target[size:]
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
    if target:
        raise ValueError("a record is too short")


FEATURE = example.USUAL
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_AT_ONCE = 1024  # records


@register_format
class ArrayRecord(Format):
    name, pattern = "array_record", r".*\.array_?record(-\d+-of-\d+)?"
    magic, suffix, holds_rows = MAGIC, ".array_record", True
    has_records, version = True, 4

    def side_files(self, paths: Set[str]) -> Iterator[str]:
        return map(_index_path, filter(self.matches, paths))

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        index = options.beside(file, _index_path(file.path))
        head = index.head(256) if index else b""
        foreign.refuse_stand_in(_index_path(file.path), head)
        if index is not None and head.startswith(b"\x89HDF") and options.key in (None, FEATURE):
            return _inspect_ours(file, index, options)
        if file.head(len(self.magic)) != self.magic:
            foreign.refuse_as_tokens(file)
        if options.rows:
            raise DataError(
                f"{file.path} has no index, but Samples reads only the ArrayRecord rows that "
                "jaxlm_data wrote. Read other files with Corpus."
            )
        with opened(file.path, _RANDOM_ACCESS) as reader:
            count = min(4, reader.num_records())
            first = reader.read(list(range(count))) if count else []
        feature = TokenFeature(options.key or FEATURE)
        feature = example.choose(file.path, first, options) if first else feature
        scanned = _scanned(file, feature, options.cache)
        starts, chunks = scanned["starts"], scanned["chunks"]
        tokens = _array(file, feature, (starts[-1],), starts, chunks, options)
        shard = Shard(file.path, {"tokens": tokens}, documents=len(starts) - 1)
        late = cache.json_in(scanned["late"])
        if known := first and _meanings(file, first, feature, late, options):
            meanings.apply(shard, _findings(file, first, feature, known, options))
        return shard

    def document_ends(self, shard: Shard, files: Files) -> list[Ints]:
        if shard.ours:
            return [format.stored_ends(files[shard.notes["index"]])]
        return [_record_starts(shard.arrays["tokens"], files)[1:]]

    def decode(self, encoding: str, dtype: str, blocks: Blocks) -> Sequence[Buffer]:
        """An encoding here is a `TokenFeature`'s. A block is one record's chunk."""
        feature, expected = TokenFeature.of_encoding(encoding, dtype), blocks.counts.cumsum()
        values, ends = feature.decode(*records_in(blocks), int(expected[-1]))
        if not np.array_equal(ends, expected):
            raise ValueError("a record's length is not what its index says")
        return [values]

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        starts, bounds = _record_starts(array, files), np.array(ranges)
        lows, highs = bounds[:, 0], bounds[:, 1]
        firsts = starts.searchsorted(lows, "right") - 1
        numbers = np.unique(count_up(firsts, starts.searchsorted(highs) - firsts))
        with opened(array.path, _RANDOM_ACCESS) as reader:
            some = reader.read(numbers.tolist())
        found = _values(array.path, numbers, _joined(some), _feature_of(array))
        values, ends = found.values(), found.ends
        lengths = starts[numbers + 1] - starts[numbers]
        if not np.array_equal(ends, lengths.cumsum()):
            raise files[array.path].changed((files[array.path].size, None))
        places = (ends - lengths)[numbers.searchsorted(firsts)] + lows - starts[firsts]
        return [values[at : at + size] for at, size in zip(places, highs - lows, strict=True)]

    def writer(self, path: Path, options: WriteOptions) -> "ArrayRecordShardWriter":
        return ArrayRecordShardWriter(path, options)


def _index_path(path: str) -> str:
    return re.sub(r"(\.array_record)?$", ".index", path, count=1)


@contextlib.contextmanager
def opened(path: str, options: str = "") -> Iterator[ArrayRecordReader]:
    if "://" in path:
        raise DataError(
            f"{path} has no index of ours, so it can only be read from a local path. Mount the "
            "bucket, or convert the files with `jaxlm-data convert` and upload the result."
        )
    reader = ArrayRecordReader(path, options)
    try:
        if not reader.ok():
            reader.close()  # raises the cause
        yield reader
        reader.close()
    except RuntimeError as error:
        raise DataError(
            f"{path} is truncated, unclosed, damaged or not an ArrayRecord file ({error}). "
            "Copy or write it again."
        ) from error


def records(path: str, first: int = 0, stop: int | None = None) -> Iterator[bytes]:
    with opened(path) as reader:
        stop = reader.num_records() if stop is None else stop
        for start in range(first, stop, _AT_ONCE):
            yield from reader.read(start, min(start + _AT_ONCE, stop))


def _array(
    file: File,
    feature: TokenFeature,
    shape: tuple[int, ...],
    starts: Ints,
    chunks: Ints,
    options: OpenOptions,
) -> StoredArray:
    notes, dtype = {"cache": options.cache, "bytes": feature.dtype}, feature.dtype or "<i4"
    array = StoredArray(file.path, dtype, shape, encoding=LIBRARY, name=feature.name, notes=notes)
    if len(chunks):
        array.encoding = feature.encoding("feature:")
        array.blocks = np.c_[starts[:-1], chunks[:-1], np.diff(chunks)]
        array.unit = array.size // max(1, len(starts) - 1)
    return array


def _inspect_ours(file: File, index: File, options: OpenOptions) -> Shard:
    with format.opened(index) as handle:
        mark = format.mark_of(index, handle)
        if mark.get("bytes") != file.size:
            raise DataError(
                f"{file.path} is truncated or replaced: it has {file.size} bytes, but its index "
                f"{index.path} is for {mark.get('bytes')}. Copy or write both again."
            )
        if "rows" in mark and not options.rows:
            raise NotACorpus(f"{file.path} holds rows, not a corpus. Read it with Samples.")
        if options.rows and "rows" not in mark:
            raise DataError(f"{file.path} holds a corpus, not rows. Read it with Corpus.")
        starts, chunks = np.r_[0, handle["record_ends"][:]], handle["chunk_bounds"][:]
        if starts[-1] != mark["values"] or len(chunks) not in (0, len(starts)):
            raise DataError(f"{index.path} is damaged: it disagrees with itself. Restore it.")
        shard = Shard(file.path, {}, notes={"index": index.path}, ours=True)
        if options.rows:
            shape = (len(starts) - 1, sum(math.prod(shape) for shape in mark["rows"].values()))
            shard.arrays["data"] = _array(file, TokenFeature(""), shape, starts, chunks, options)
            shard.notes["rows"] = mark["rows"]
            return shard
        feature = TokenFeature(FEATURE)
        shard.arrays["tokens"] = _array(file, feature, (starts[-1],), starts, chunks, options)
        for name in (name for name in mark["columns"] if name not in options.ignore):
            shard.arrays[name] = format.array_of(index, handle, name, options)
        shard.documents = len(handle[writer.ENDS]) if mark["documents"] else None
        return shard


def _meanings(
    file: File, first: list[bytes], feature: TokenFeature, late: list[str], options: OpenOptions
) -> dict[str, str]:
    lists = [n for n, kind in example.kinds_in(file.path, first).items() if kind != base.TEXT]
    usual = next((name for name in (FEATURE, "input_ids") if name in lists), None)
    words = meanings.related(feature.name, [*lists, *late], options.ignore, usual)
    names = [feature.name, *(name for name in lists if name in words)]
    sample = {name: example.sample(file.path, first, name, options.dtype) for name in names}
    tokens = sample.pop(feature.name)
    known = meanings.understand(file.path, tokens, sample, words) if tokens else {}
    meanings.refuse_late(file.path, {n: words[n] for n in late if n in words and n not in known})
    return known


def _findings(
    file: File,
    first: list[bytes],
    tokens: TokenFeature,
    known: dict[str, str],
    options: OpenOptions,
) -> cache.Arrays:
    chosen = [tokens, *(example.named(file.path, first, name, options.dtype) for name in known)]

    def scan() -> cache.Pieces:
        found = meanings.Findings(file.path, known, None)
        with opened(file.path) as reader:
            for start in range(0, reader.num_records(), _AT_ONCE):
                numbers = range(start, min(start + _AT_ONCE, reader.num_records()))
                some = _joined(reader.read(start, numbers.stop))
                run = {f.name: _values(file.path, numbers, some, f) for f in chosen}
                yield from found.add(run[tokens.name], run)
        yield from found.close()

    description = {"kind": "columns", "file": file.content_key(), "features": chosen}
    return cache.cached(description | {"known": known}, scan, options.cache)


def _feature_of(array: StoredArray) -> TokenFeature:
    return TokenFeature(array.name, array.notes["bytes"])


def _joined(some: list[bytes]) -> tuple[bytes, Ints]:
    return b"".join(some), np.cumsum(list(map(len, some)))


def _values(
    path: str, numbers: Sequence[int] | Ints, joined: tuple[bytes, Ints], feature: TokenFeature
) -> Lists:
    try:
        return Lists.of(*feature.decode(*joined, len(joined[0])))
    except example.BadExample as error:
        number = numbers[error.number]
        raise DataError(f"{path}: record {number} {error}. Write the file again.") from error


def _scanned(file: File, feature: TokenFeature, folder: cache.Folder) -> cache.Arrays:
    """Returns where each record starts, in tokens and (if the core can read it) in bytes, and the
    features that matter in later records only."""

    def scan() -> cache.Pieces:
        late: list[str] = []
        with opened(file.path) as reader:
            starts = np.zeros(reader.num_records() + 1, np.int64)
            numbers = range(len(starts) - 1)
            with progress(f"Indexing {Path(file.path).name}", len(numbers), "record") as bar:
                bar.leave = False
                for first in numbers[::_AT_ONCE]:
                    some = numbers[first : first + _AT_ONCE]
                    stored = reader.read(first, some.stop)
                    joined = _joined(stored)
                    tokens = _values(file.path, some, joined, feature)
                    starts[first + 1 : some.stop + 1] = starts[first] + tokens.ends
                    if not first:
                        latecomers = example.Latecomers(stored[0])
                    if new := latecomers.among(*joined):
                        late += meanings.mattering(feature.name, new | {feature.name: tokens}, new)
                    bar.update(len(some))
        yield "starts", starts
        yield "late", cache.json_piece(late)
        yield "chunks", chunk_bounds(file.path, len(numbers))

    description = {"kind": "records", "file": file.content_key(), "feature": feature}
    return cache.cached(description | {"version": ArrayRecord.version}, scan, folder)


def _record_starts(array: StoredArray, files: Files) -> Ints:
    if "starts" not in array.notes:  # kept for this process, after the layout has been stored
        scanned = _scanned(files[array.path], _feature_of(array), array.notes["cache"])
        array.notes["starts"] = scanned["starts"]
    return array.notes["starts"]


class ArrayRecordShardWriter:
    """Writes one shard and its index."""

    def __init__(self, path: Path, options: WriteOptions) -> None:
        self.paths, self.options = [path, Path(_index_path(str(path)))], options
        self.index = Datasets(self.paths[1])
        self.index.append("record_ends", np.empty(0, "<i8"))
        self.mark: dict[str, Any] = {}
        self.count = self.written = self.records = 0
        self.rest: Batch = {}  # the start of a record that is not full yet
        compression = "zstd:1" if options.compress else "uncompressed"
        self.writer = ArrayRecordWriter(str(path), f"group_size:1,{compression}")

    def add_tokens(self, columns: Batch, ends: Ints | None) -> None:
        self.mark = writer.corpus_mark(columns, ends)
        writer.add_index(self.index, columns, ends, self.count)
        self.count += len(columns["tokens"])
        held, most = len(self.rest.get("tokens", ())), self.options.record_tokens
        if held:
            columns = {name: np.r_[self.rest[name], values] for name, values in columns.items()}
        size, stops = len(columns["tokens"]), np.r_[0, NO_INTS if ends is None else ends + held]
        stops = np.r_[stops, size - (size - stops[-1]) % most]
        pieces = -(-np.diff(stops) // most)
        cuts = stops[:-1].repeat(pieces) + count_up(1, pieces) * most
        self._write_tokens(columns, np.minimum(cuts, stops[1:].repeat(pieces)))
        self.rest = {name: values[stops[-1] :] for name, values in columns.items()}

    def _write_tokens(self, columns: Batch, ends: Ints) -> None:
        """Writes a record up to each end. Those of `columns` are joined record by record."""
        values, lengths = columns["tokens"], np.diff(ends, prepend=0)
        if len(columns) > 1 and len(ends):
            spans = itertools.pairwise([0, *ends.tolist()])
            values = np.concatenate([each[a:b] for a, b in spans for each in columns.values()])
        names = [FEATURE if name == "tokens" else name for name in columns]
        self._write(names, values, lengths.repeat(len(columns)).cumsum(), ends)

    def add_rows(self, rows: Batch) -> None:
        self.mark = {"rows": {name: values.shape[1:] for name, values in rows.items()}}
        flat = [values.reshape(len(values), -1) for values in rows.values()]
        widths = np.tile([values.shape[1] for values in flat], len(flat[0]))
        values, ends = np.concatenate(flat, 1).ravel(), np.cumsum(widths)
        self._write(list(rows), values, ends, ends[len(rows) - 1 :: len(rows)])

    def _write(self, names: list[str], values: Int32s, ends: Ints, record_ends: Ints) -> None:
        """`ends` are those of each feature. `record_ends` count only the values that we read."""
        if not len(ends):
            return
        with self._as_os_error():
            for record in example.encode(names, values, ends):
                self.writer.write(record)
        self.index.append("record_ends", self.written + record_ends)
        self.written += int(record_ends[-1])
        self.records += len(record_ends)

    def finish(self) -> None:
        if held := len(self.rest.get("tokens", ())):
            self._write_tokens(self.rest, np.array([held]))
        with self._as_os_error():
            self.writer.close()
        self.index.append("chunk_bounds", chunk_bounds(str(self.paths[0]), self.records))
        size = self.paths[0].stat().st_size
        facts = {"bytes": size, "values": self.written, "compressed": self.options.compress}
        self.index.mark = self.mark | facts
        self.index.finish()

    def close(self) -> None:
        self.index.close()
        with contextlib.suppress(RuntimeError):
            self.writer.close()

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise OSError(str(error)) from error
