"""ArrayRecord files of `tf.train.Example`: reading anyone's, and writing ours.

The library reads one record at a time, slowly and only from a local path. So where a file has one
record a chunk, as ours do, the chunks' places are noted, and `core/riegeli.c` decodes them in bulk.

Beside each shard of ours lies an index, itself HDF5, with each record's place, the true document
ends and any per-token columns. The records have those columns too, for other readers. Any other
file is scanned once, as a `Table`.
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

from jaxlm_data import arrays, core
from jaxlm_data.arrays import NO_INTS, Array, Batch, Int32s, Ints, count_up, run_starts
from jaxlm_data.errors import DataError, NotACorpus
from jaxlm_data.formats import foreign
from jaxlm_data.formats.base import (
    LIBRARY,
    Blocks,
    Buffer,
    Files,
    OpenOptions,
    Shard,
    StoredArray,
    WriteOptions,
)
from jaxlm_data.formats.hdf5 import format, layout, writer
from jaxlm_data.formats.hdf5.writer import ENDS, Datasets
from jaxlm_data.formats.records import example
from jaxlm_data.formats.records.example import StoredRecords, TokenFeature
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import base
from jaxlm_data.io.files import File, naming_read_errors

FEATURE = example.USUAL
_INT64_ENCODING = "feature:"
_RECORD_ENDS = "record_ends"  # a dataset of our index
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_AT_ONCE = 1024  # records
_FIRST_CHUNK, _WINDOW = 64, 1 << 17  # bytes


@register_format
class ArrayRecord(base.TableFormat):
    name, title = "array_record", foreign.ARRAY_RECORD.name
    pattern = rf".*\.{foreign.SUFFIXES[name]}"
    magic, suffix = b"\x83\xafp\xd1\r\x88J?", ".array_record"
    last_resort, holds_rows = False, True

    def claims(self, file: File, options: OpenOptions) -> bool:
        return self.matches(file.path)  # `magic` finds the others

    def side_files(self, paths: Set[str]) -> Iterator[str]:
        return map(_index_path, filter(self.matches, paths))

    def table(self, file: File, dtype: str | None) -> "_Records":
        return _Records(file.path, dtype)

    def column_of_tokens(self, path: str, table: base.Table, key: str | None) -> str:
        assert isinstance(table, _Records)
        return table.feature_of_ids(key).name

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        index = options.beside(file, _index_path(file.path))
        if index and _is_our_index(index, options) and options.key in (None, FEATURE):
            return _inspect_ours(file, index, options)
        if options.rows:
            if file.head(len(self.magic)) != self.magic:
                foreign.refuse_as_tokens(file)
            raise DataError(
                f"{file.path} has no index, but Samples reads only the ArrayRecord rows that "
                "jaxlm_data wrote. Read other files with Corpus."
            )
        shard = super().inspect(file, options)
        if shard.arrays["tokens"].encoding == LIBRARY:
            shard.arrays["tokens"].unit = 0  # it is no stream: the library reads any record
        return shard

    def document_ends(self, shard: Shard, files: Files) -> list[Ints]:
        if shard.ours:
            return [format.read_dataset(files[shard.notes["index"]], ENDS, shard.notes[ENDS])]
        return super().document_ends(shard, files)

    def decode(self, encoding: str, dtype: str, blocks: Blocks) -> Sequence[Buffer]:
        """An encoding here is a `TokenFeature`'s. A block is one record's chunk."""
        feature, expected = TokenFeature.of_encoding(encoding, dtype), blocks.counts.cumsum()
        values, ends = feature.decode(*records_in(blocks), int(expected[-1]))
        if not np.array_equal(ends, expected):
            raise ValueError("a record's length is not what its index says")
        return [values]

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        """Reads through the library, where the core cannot decode the file's chunks."""
        if "records" not in array.notes:  # kept for this process, after the layout has been stored
            array.notes["records"] = self._locate_records(array, files)
        (feature, starts), (lows, highs) = array.notes["records"], np.array(ranges).T
        firsts = starts.searchsorted(lows, "right") - 1
        numbers = np.unique(count_up(firsts, starts.searchsorted(highs) - firsts))
        with open_reader(array.path, _RANDOM_ACCESS) as reader:
            data, record_ends = example.join(reader.read(numbers.tolist()))
        try:
            values, ends = feature.decode(data, record_ends, len(data))
        except example.BadExample as error:
            raise error.in_file(array.path, numbers[error.number] - error.number) from error
        lengths = starts[numbers + 1] - starts[numbers]
        if not np.array_equal(ends, lengths.cumsum()):
            raise files[array.path].changed((files[array.path].size, None))
        places = (ends - lengths)[numbers.searchsorted(firsts)] + lows - starts[firsts]
        return [values[at : at + size] for at, size in zip(places, highs - lows, strict=True)]

    def _locate_records(self, array: StoredArray, files: Files) -> tuple[TokenFeature, Ints]:
        """Returns an array's feature, and the value at which each record starts."""
        file, notes = files[array.path], array.notes
        if "index" in notes:
            ends = format.read_dataset(files[notes["index"]], _RECORD_ENDS, notes[_RECORD_ENDS])
            return TokenFeature(array.name), np.r_[0, ends]
        feature = self.table(file, notes["scan"]["dtype"]).feature_of_ids(array.name)
        return feature, np.r_[0, self.record_ends(file, notes)]

    def writer(self, path: Path, options: WriteOptions) -> "_Writer":
        return _Writer(path, options)


@contextlib.contextmanager
def open_reader(path: str, options: str = "") -> Iterator[ArrayRecordReader]:
    """Opens a file with the library, for `Corpus` and `prepare` alike."""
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


def read_records(path: str, start: int = 0, stop: int | None = None) -> Iterator[list[bytes]]:
    """Yields a file's records, or a range of them, many at a time."""
    with open_reader(path) as reader:
        stop = reader.num_records() if stop is None else stop
        for first in range(start, stop, _AT_ONCE):
            yield reader.read(first, min(first + _AT_ONCE, stop))


class _Records(example.ExampleTable):
    """A file that has no index of ours."""

    int64_encoding = _INT64_ENCODING
    stored_masks = ()  # a second array would decompress each record again

    def __init__(self, path: str, dtype: str | None) -> None:
        with open_reader(path, _RANDOM_ACCESS) as reader:
            self._count = reader.num_records()
            numbers = list(range(min(example.SAMPLED, self._count)))
            first = reader.read(numbers) if numbers else []
        super().__init__(path, first, dtype)

    def usual_column(self) -> str | None:
        return next((name for name in (FEATURE, "input_ids") if name in self.lists), None)

    def stored_records(self) -> Iterator[StoredRecords]:
        chunks, before = chunk_bounds(self.path, self._count), 0
        for some in read_records(self.path):
            bounds = chunks[before : before + len(some) + 1] if len(chunks) else None
            yield StoredRecords(before, *example.join(some), bounds)
            before += len(some)


def chunk_bounds(path: str, records: int) -> Ints:
    """Returns where each record's chunk begins and the last ends; nothing for other layouts."""
    bounds, known = np.full(records + 1, _FIRST_CHUNK), 0
    with naming_read_errors(path), open(path, "rb", buffering=0) as file:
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


def _index_path(path: str) -> str:
    return re.sub(r"(\.array_record)?$", ".index", path, count=1)


def _is_our_index(index: File, options: OpenOptions) -> bool:
    if "layout" in options.manifest_entries.get(index.path, {}):
        return True
    head = index.head(256)
    foreign.refuse_stand_in(index.path, head)
    return head.startswith(b"\x89HDF")


def _inspect_ours(file: File, index: File, options: OpenOptions) -> Shard:
    with format.open_contents(index, options) as contents:
        mark = contents.mark
        if mark.get("bytes") != file.size:
            raise DataError(
                f"{file.path} is truncated or replaced: it has {file.size} bytes, but its index "
                f"{index.path} is for {mark.get('bytes')}. Copy or write both again."
            )
        if "rows" in mark and not options.rows:
            raise NotACorpus(f"{file.path} holds rows, not a corpus. Read it with Samples.")
        if options.rows and "rows" not in mark:
            raise DataError(f"{file.path} holds a corpus, not rows. Read it with Corpus.")
        ends, chunks = contents.read(_RECORD_ENDS, "chunk_bounds")
        starts = np.concatenate([[0], ends])
        if starts[-1] != mark["values"] or len(chunks) not in (0, len(starts)):
            raise DataError(f"{index.path} is damaged: it disagrees with itself. Restore it.")
        if isinstance(contents, layout.ByLayout):
            file.checksums = contents.checksums(layout.RECORD_CHECKSUMS, index)
        shard = Shard(file.path, {}, notes={"index": index.path}, ours=True)
        if options.rows:
            shape = (len(starts) - 1, sum(math.prod(shape) for shape in mark["rows"].values()))
            shard.arrays["data"] = _our_array(file, contents, "", shape, starts, chunks)
            shard.notes["rows"] = mark["rows"]
            return shard
        shard.arrays["tokens"] = _our_array(file, contents, FEATURE, (starts[-1],), starts, chunks)
        format.add_columns_and_documents(shard, contents, options)
        return shard


def _our_array(
    file: File,
    index: format.Contents,
    feature: str,
    shape: tuple[int, ...],
    starts: Ints,
    chunks: Ints,
) -> StoredArray:
    """Describes a feature of a shard of ours. "" stands for all of a row's features in turn."""
    array = StoredArray(file.path, "<i4", shape, encoding=LIBRARY, name=feature)
    if len(chunks):
        array.encoding = TokenFeature(feature).encoding(_INT64_ENCODING)
        array.blocks = np.array([starts[:-1], chunks[:-1], chunks[1:] - chunks[:-1]]).T
        array.unit = array.size // max(1, len(starts) - 1)
    else:
        array.notes = {"index": index.file.path, _RECORD_ENDS: index.note_on(_RECORD_ENDS)}
    return array


class _Writer:
    """Writes one shard and its index."""

    def __init__(self, path: Path, options: WriteOptions) -> None:
        self.paths, self.options = [path, Path(_index_path(str(path)))], options
        self.index = Datasets(self.paths[1])
        self.index.append(_RECORD_ENDS, np.empty(0, "<i8"))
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
        self.index.append(_RECORD_ENDS, self.written + record_ends)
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
        self.index.finish(records=self.paths[0])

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
