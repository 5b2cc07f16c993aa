"""ArrayRecord files of `tf.train.Example`.

Beside each shard of ours lies an index, itself HDF5, with each record's place, the true document
ends and any per-token columns. Other files are scanned once, and each record is a document.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from numpy.typing import NDArray

from jaxlm_data import cache
from jaxlm_data.compiled import Ints
from jaxlm_data.errors import DataError, NotACorpus
from jaxlm_data.storage import example, hdf5, native, riegeli
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.files import File, abandon, atomic, readable
from jaxlm_data.storage.shard import Array, Probe, Shard
from jaxlm_data.terminal import progress

SUFFIX = ".array_record"
FEATURE = "text"  # MaxText's default name
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"


def _index_path(path: str) -> str:
    return re.sub(r"(\.array_record)?$", ".index", path, count=1)


@contextlib.contextmanager
def opened(path: str, options: str = "") -> Iterator[Any]:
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
        for start in range(first, stop, 1024):
            yield from reader.read(start, min(start + 1024, stop))


def inspect(file: File, probe: Probe) -> Shard:
    index = probe.beside(file, _index_path(file.path))
    if index is not None and index.head(4) == b"\x89HDF" and probe.key in (None, FEATURE):
        return _inspect_ours(file, index, probe)
    if probe.rows:
        raise DataError(
            f"{file.path} has no index, but Samples reads only the ArrayRecord rows that "
            "jaxlm_data wrote. Read other files with Corpus."
        )
    feature = _choose_feature(file, probe.key)
    facts: dict[str, Any] = {"feature": feature, "cache_folder": probe.cache}
    scanned = _scanned(file, **facts)
    starts, chunks = scanned["starts"], scanned["chunks"]
    array = _array(file, feature, (int(starts[-1]),), starts, chunks)
    array.hints = facts
    return Shard(file.path, "array_record", {"tokens": array}, len(starts) - 1, facts=facts)


def _array(file: File, feature: str, shape: tuple[int, ...], starts: Ints, chunks: Ints) -> Array:
    array = Array(file.path, "<i4", shape, t.LIBRARY, "array_record", feature).at(0)
    if len(chunks):
        array.codec, array.blocks = t.RIEGELI, np.c_[starts[:-1], chunks[:-1], np.diff(chunks)]
        array.unit = array.size // max(1, len(starts) - 1)
    return array


def _inspect_ours(file: File, index: File, probe: Probe) -> Shard:
    with hdf5.opened(index) as handle:
        mark = hdf5.mark_of(index, handle)
        if mark.get("bytes") != file.size:
            raise DataError(
                f"{file.path} is truncated or replaced: it has {file.size} bytes, but its index "
                f"{index.path} is for {mark.get('bytes')}. Copy or write both again."
            )
        if "rows" in mark and not probe.rows:
            raise NotACorpus(f"{file.path} holds rows, not a corpus. Read it with Samples.")
        if probe.rows and "rows" not in mark:
            raise DataError(f"{file.path} holds a corpus, not rows. Read it with Corpus.")
        starts, chunks = np.r_[0, handle["record_ends"][:]], handle["chunk_bounds"][:]
        if starts[-1] != mark["values"] or len(chunks) not in (0, len(starts)):
            raise DataError(f"{index.path} is damaged: it disagrees with itself. Restore it.")
        if mark["compressed"] and not native.HAS_ZSTD:
            chunks = chunks[:0]
        shard = Shard(file.path, "array_record", {}, ours=True, facts={"index": index.path})
        if probe.rows:
            shape = (len(starts) - 1, sum(math.prod(shape) for shape in mark["rows"].values()))
            shard.arrays["data"] = array = _array(file, "", shape, starts, chunks)
            shard.facts["rows"] = mark["rows"]
        else:
            array = _array(file, FEATURE, (int(starts[-1]),), starts, chunks)
            shard.arrays["tokens"] = array
            for name in mark["columns"]:
                shard.arrays[name] = hdf5.array_of(index, handle, name, probe)
            shard.documents = len(handle[hdf5.ENDS]) if mark["documents"] else None
        array.hints = {"feature": array.name, "cache_folder": probe.cache}
        return shard


def _choose_feature(file: File, key: str | None) -> str:
    with opened(file.path, _RANDOM_ACCESS) as reader:
        if not reader.num_records():
            return key or FEATURE
        kinds = example.features(reader.read([0])[0])
    numeric = [name for name, kind in kinds.items() if kind == "int64"]
    name = key or (numeric[0] if FEATURE not in kinds and len(numeric) == 1 else FEATURE)
    if name in numeric:
        return name
    if kinds.get(name) == "bytes" or not (numeric or "float" in kinds.values()):
        other = f", or name a feature of ids with key= ({', '.join(numeric)})" if numeric else ""
        raise DataError(
            f"{file.path} holds raw text, not token ids. Tokenize it with `jaxlm-data prepare`"
            f"{other}."
        )
    raise DataError(f"{file.path} has no int64 feature {name!r}. Name one of {kinds} with key=.")


def _values(path: str, number: int, record: bytes, feature: str) -> NDArray[np.int32]:
    values = example.decode(record, feature)
    if isinstance(values, np.ndarray):
        return values
    fault = {
        example.NOT_FOUND: f"has no int64 feature {feature!r}",
        -t.TOO_WIDE: "holds an id that does not fit int32",
    }.get(values, "is not a valid tf.train.Example")
    raise DataError(f"{path}: record {number} {fault}. Write the file again.")


def _chunk_bounds(path: str, count: int, zstd: bool = native.HAS_ZSTD) -> Ints:
    with readable(path), open(path, "rb") as handle:
        return riegeli.chunk_bounds(handle.fileno(), os.path.getsize(path), count, zstd)


def _scanned(file: File, feature: str, cache_folder: cache.Folder) -> cache.Arrays:
    """Returns where each record starts, in tokens and (for the compiled path) in bytes."""

    def scan() -> cache.Pieces:
        with opened(file.path, _RANDOM_ACCESS) as reader:
            lengths = np.zeros(reader.num_records() + 1, np.int64)
        with progress(f"Indexing {Path(file.path).name}", len(lengths) - 1, "record") as bar:
            bar.leave = False
            for number, record in enumerate(records(file.path)):
                lengths[number + 1] = len(_values(file.path, number, record, feature))
                bar.update()
        yield "starts", np.cumsum(lengths)
        yield "chunks", _chunk_bounds(file.path, len(lengths) - 1)

    stamp = [file.path, file.size, file.version]
    description = {"kind": "records", "file": stamp, "feature": feature, "zstd": native.HAS_ZSTD}
    return cache.cached(description, scan, cache_folder)


def read(array: Array, spans: list[tuple[int, int]]) -> list[NDArray[Any]]:
    if "starts" not in array.hints:
        array.hints["starts"] = _scanned(array.files[array.path], **array.hints)["starts"]
    starts, results = array.hints["starts"], []
    firsts = np.searchsorted(starts, [start for start, _ in spans], "right") - 1
    stops = np.searchsorted(starts, [stop for _, stop in spans])
    numbers = sorted({n for a, b in zip(firsts, stops, strict=True) for n in range(a, b)})
    with opened(array.path, _RANDOM_ACCESS) as reader:
        found = zip(numbers, reader.read(numbers), strict=True)
    values = {n: _values(array.path, n, record, array.name) for n, record in found}
    for (start, stop), a, b in zip(spans, firsts, stops, strict=True):
        joined = np.concatenate([values[n] for n in range(a, b)])
        if len(joined) != starts[b] - starts[a]:
            raise array.files[array.path].changed((array.files[array.path].size, None))
        results.append(joined[start - starts[a] : stop - starts[a]])
    return results


def document_ends(shard: Shard, files: Mapping[str, File]) -> Iterator[Ints]:
    if shard.ours:
        yield from hdf5.document_ends(shard, files)
    else:
        yield _scanned(files[shard.path], **shard.facts)["starts"][1:]


class Writer:
    """Writes one shard and its index."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.paths, self.settings = [path, Path(_index_path(str(path)))], settings
        self.index = hdf5.Datasets(self.paths[1])
        self.index.append("record_ends", np.empty(0, "<i8"))
        self.mark: dict[str, Any] = {}
        self.count = self.written = self.records = 0
        self.rest = np.empty(0, np.int32)  # the start of a record that is not full yet
        self.stack = contextlib.ExitStack()
        self.temporary = str(self.stack.enter_context(atomic(path)))
        compression = "zstd:1" if settings["compress"] else "uncompressed"
        self.writer = ArrayRecordWriter(self.temporary, f"group_size:1,{compression}")

    def add_tokens(self, columns: Mapping[str, NDArray[np.int32]], ends: Ints | None) -> None:
        """Appends tokens, with their other columns and the ends that fall among them."""
        self.mark = hdf5.add_index(self.index, columns, ends, self.count)
        self.count += len(columns["tokens"])
        tokens, most = (
            np.concatenate([self.rest, columns["tokens"]]),
            self.settings["record_tokens"],
        )
        stops = np.r_[0, np.empty(0, np.int64) if ends is None else ends + len(self.rest)]
        stops = np.r_[stops, len(tokens) - (len(tokens) - stops[-1]) % most]
        pieces = -(-np.diff(stops) // most)
        number = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        cuts = np.repeat(stops[:-1], pieces) + (number + 1) * most
        self._write([FEATURE], tokens, np.minimum(cuts, np.repeat(stops[1:], pieces)))
        self.rest = tokens[stops[-1] :]

    def add_rows(self, rows: Mapping[str, NDArray[np.int32]]) -> None:
        self.mark = {"rows": {name: values.shape[1:] for name, values in rows.items()}}
        flat = [values.reshape(len(values), -1) for values in rows.values()]
        widths = np.tile([values.shape[1] for values in flat], len(flat[0]))
        self._write(list(rows), np.concatenate(flat, 1).ravel(), np.cumsum(widths))

    def _write(self, names: list[str], values: NDArray[np.int32], ends: Ints) -> None:
        if not len(ends):
            return
        with self._as_os_error():
            for record in example.encode(names, values, ends):
                self.writer.write(record)
        self.index.append("record_ends", self.written + ends[len(names) - 1 :: len(names)])
        self.written += int(ends[-1])
        self.records += len(ends) // len(names)

    def finish(self) -> None:
        if len(self.rest):
            self._write([FEATURE], self.rest, np.array([len(self.rest)]))
        with self._as_os_error():
            self.writer.close()
        self.index.append("chunk_bounds", _chunk_bounds(self.temporary, self.records, True))
        size = Path(self.temporary).stat().st_size
        facts = {"bytes": size, "values": self.written, "compressed": self.settings["compress"]}
        self.index.finish(self.mark | facts)
        self.stack.close()

    def close(self) -> None:
        self.index.close()
        with contextlib.suppress(RuntimeError):
            self.writer.close()
        abandon(self.stack)

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise OSError(str(error)) from error
