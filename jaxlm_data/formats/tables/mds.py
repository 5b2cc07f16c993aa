"""Mosaic's MDS shards, plain or compressed whole with zstd, and the `index.json` that lists them.

A shard is a count, the offsets of its samples, its settings as JSON, and the samples. A sample is
the size of each column that has no fixed one, and then the columns.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import math
import posixpath
import struct
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import Array, run_starts
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.formats.base import OpenOptions, Shard
from jaxlm_data.formats.meanings import Lists, ListsByColumn
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import base
from jaxlm_data.formats.tables.base import TableFormat
from jaxlm_data.io import compression
from jaxlm_data.io.files import File, FileStream, System, file_at
from jaxlm_data.io.text import parse_json, picking_apart

INDEX = "index.json"
_TYPES = {bits: f"uint{bits}" for bits in (8, 16, 32, 64)}  # by the code in a bare `ndarray`
_TYPES |= {bits + 1: f"int{bits}" for bits in (8, 16, 32, 64)}
_LISTS = ("ndarray", "bytes", "pkl", "json")  # encodings, of which the last two are not read
_FLOATS = {bits + 2: f"float{bits}" for bits in (16, 32, 64)}
_HASHES = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}
_NOT_PARSED = (ValueError, KeyError, TypeError, IndexError, RecursionError, struct.error)


class _Listed(NamedTuple):
    """What the index says of a file."""

    size: int
    hashes: dict[str, str]


@register_format
class Mds(TableFormat):
    name, pattern, title = "mds", r".*\.mds(\.(zstd|gz|bz2|br|snappy))?", "an MDS shard"
    for_text = "Save its text as JSON Lines, and give that to `jaxlm-data prepare`"

    def table(self, file: File, dtype: str | None) -> "_Shard":
        return _Shard(file, dtype)

    def claims(self, file: File, options: OpenOptions) -> bool:
        return self.matches(file.path)  # it has no signature

    def begins(self, head: bytes) -> bool:
        return compression.codec_of(head) == "zstd"

    def select(self, paths: Sequence[str]) -> set[str]:
        """Mosaic's reader may unpack a shard beside its compressed form."""
        files = super().select(paths)
        return {path for path in files if posixpath.splitext(path)[0] not in files}

    def side_files(self, paths: Set[str]) -> Iterator[str]:
        shards = set(filter(self.matches, paths))
        yield from shards - self.select(list(shards))
        if shards:
            yield from (path for path in paths if posixpath.basename(path) == INDEX)

    def listed(self, system: System, folder: str, paths: Sequence[str]) -> list[str] | None:
        has_shards, named = bool(self.select(paths)), set(paths)
        if not has_shards and f"{folder}/{INDEX}" not in named:
            return None
        index = file_at(system, f"{folder}/{INDEX}")
        if index is None:
            raise DataError(
                f"{folder} has MDS shards but no {INDEX}, which is written last. Restore it, or "
                "list the shards one by one to read those that there are."
            )
        if not has_shards and b'"column_encodings"' not in index.head(1 << 16):
            return None  # other tools have such a file too
        shards = []
        for forms in _read_index(index):
            there = [path for path in forms if path in named]
            there = there or [path for path in forms if system.stamp(path)]
            shards.append(there[0] if there else list(forms)[-1])  # which is then found missing
        return shards

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        foreign.refuse_stand_in(file.path, file.head(256))
        if index := options.hint_beside(file, f"{posixpath.dirname(file.path)}/{INDEX}"):
            listed = _index_by_path(index).get(file.path, _Listed(file.size, {}))
            if listed.size != file.size:
                cause = f"it has {file.size} bytes, but {index.path} says {listed.size}"
                raise base.damage_error(file.path, cause)
            _check_hash(file, listed.hashes)
        return super().inspect(file, options)


def both_names(path: str) -> list[str]:
    """Returns the plain and the compressed name of a shard, and any other path as it is."""
    plain = path.removesuffix(".zstd")
    return [plain, f"{plain}.zstd"] if plain.endswith(".mds") else [path]


def _read_index(index: File) -> list[dict[str, _Listed]]:
    """Returns the plain form of each shard, and then any compressed one, by their paths."""
    foreign.refuse_stand_in(index.path, index.head(256))
    folder, shards = posixpath.dirname(index.path), []
    remedy = "It must list the MDS shards. Restore it."
    content = parse_json(index.head(index.size), index.path, remedy, dict)
    with picking_apart(index.path, remedy):
        if content["version"] != 2:
            raise ValueError(f"its version is {content['version']!r}, not 2")
        for shard in content["shards"]:
            forms = {}
            for form in [shard["raw_data"], *filter(None, [shard["zip_data"]])]:
                name = posixpath.normpath(form["basename"])
                if name.startswith(("/", "../")):
                    raise ValueError(f"{name} lies outside its folder")
                forms[f"{folder}/{name}"] = _Listed(int(form["bytes"]), dict(form["hashes"]))
            shards.append(forms)
    return shards


@functools.lru_cache(maxsize=4)
def _index_by_path(index: File) -> dict[str, _Listed]:
    return {path: listed for forms in _read_index(index) for path, listed in forms.items()}


def _check_hash(file: File, hashes: dict[str, str]) -> None:
    """Checks the first hash that Python has, if the writer was asked for any."""
    for name in sorted(hashes.keys() & _HASHES)[:1]:
        if file.digest(name) != hashes[name]:
            raise base.damage_error(file.path, f"its {name} is not the one in {INDEX}")


def _kind_of(encoding: str) -> str:
    form, _, rest = encoding.partition(":")
    dtype = rest.partition(":")[0]
    if form == "bytes" or (form == "ndarray" and dtype in ("", *_TYPES.values())):
        return base.IDS
    return base.TEXT if form == "str" else encoding


class _Shard(base.Table):
    """An opened shard."""

    def __init__(self, file: File, dtype: str | None) -> None:
        self.file, self.dtype = file, dtype
        self.in_place = compression.codec_of(file.head(4)) != "zstd"
        if self.in_place and file.path.endswith((".gz", ".bz2", ".br", ".snappy")):
            raise DataError(
                f"{file.path} is compressed, but not with zstd. Unpack each shard beside itself, "
                "or write them with compression='zstd'."
            )
        with self._opened(1 << 16) as stream:
            (count,) = struct.unpack("<I", _read_exactly(stream, 4))
            table = _read_exactly(stream, 4 * count + 4)
            self.offsets = np.frombuffer(table, "<u4").astype(np.int64)
            if (np.diff(self.offsets, prepend=4 * count + 8) < 0).any():
                raise ValueError("the offsets of its samples do not rise")
            settings = json.loads(_read_exactly(stream, int(self.offsets[0]) - 4 * count - 8))
            names = list(map(str, settings["column_names"]))
            encodings = map(str, settings["column_encodings"])
            if not names:
                raise ValueError("it has no columns")
            self.encodings = dict(zip(names, encodings, strict=True))
            self.sizes = dict(zip(names, settings["column_sizes"], strict=True))
        self.kinds = {name: _kind_of(encoding) for name, encoding in self.encodings.items()}
        self.lists = [name for name, each in self.encodings.items() if each.startswith(_LISTS)]
        self.head = struct.Struct(f"<{list(self.sizes.values()).count(None)}I")

    @contextlib.contextmanager
    def _opened(self, ahead: int) -> Iterator[io.BufferedIOBase]:
        path, stored = self.file.path, io.BufferedReader(FileStream(self.file), ahead)
        try:
            with compression.decompressed(path, stored, None if self.in_place else "zstd") as plain:
                yield plain
        except DataError:
            raise
        except _NOT_PARSED as error:
            raise base.damage_error(self.file.path, error) from error

    def sample(self, name: str) -> Lists | None:
        return None if self.encodings[name] in _LISTS[2:] else super().sample(name)

    def runs(self, names: Sequence[str], stream: int) -> Iterator[ListsByColumn]:
        edges = run_starts(self.offsets[:-1] // base.RUN).tolist()
        with self._opened(base.RUN) as content:
            content.seek(int(self.offsets[0]))
            for first, stop in itertools.pairwise(edges):
                bounds = (self.offsets[first : stop + 1] - self.offsets[first]).tolist()
                data = _read_exactly(content, bounds[-1])
                samples = [self._cells(data, *each) for each in itertools.pairwise(bounds)]
                offset = int(self.offsets[first])
                yield {n: self._lists(n, data, offset, [s[n] for s in samples]) for n in names}
            if content.read(1):
                raise ValueError("it goes on after its last sample")

    def _cells(self, data: bytes, start: int, stop: int) -> dict[str, tuple[int, int]]:
        """Returns where each column of a sample starts and stops."""
        stored, at, cells = iter(self.head.unpack_from(data, start)), start + self.head.size, {}
        for name, size in self.sizes.items():
            cells[name] = at, at + (next(stored) if size is None else size)
            at = cells[name][1]
        if at != stop:
            raise ValueError("the columns of a sample do not fill it")
        return cells

    def _lists(self, name: str, data: bytes, offset: int, cells: list[tuple[int, int]]) -> Lists:
        types, starts = zip(*(self._values_in(name, data, *cell) for cell in cells), strict=True)
        if len(set(types)) > 1:
            raise DataError(
                f"{self.file.path}: {name!r} must have one type, but has {sorted(set(types))}. "
                "Write it again."
            )
        dtype, stops = np.dtype(types[0]), [stop for _, stop in cells]
        sizes = np.subtract(stops, starts)
        counts = sizes // dtype.itemsize
        blocks = np.c_[counts.cumsum() - counts, np.add(starts, offset), sizes]

        def values() -> Array:
            parts = (data[start:stop] for start, stop in zip(starts, stops, strict=True))
            return np.frombuffer(b"".join(parts), dtype)

        return Lists(counts.cumsum(), dtype.str, values, blocks if self.in_place else None)

    def _values_in(self, name: str, data: bytes, start: int, stop: int) -> tuple[str, int]:
        """Returns the type of a cell's values, and where they start."""
        form, dtype, dims = (*self.encodings[name].split(":"), "", "")[:3]
        if form == "bytes":
            if not self.dtype or (stop - start) % np.dtype(self.dtype).itemsize:
                raise DataError(
                    f"{self.file.path} keeps {name!r} as bytes, {stop - start} of them in one "
                    "sample. Give the dtype of its ids: LLM Foundry writes 'int64'."
                )
            return self.dtype, start
        if not dtype:
            if data[start] not in _TYPES and data[start] not in _FLOATS:
                raise ValueError(f"an array of {name!r} has the unknown type {data[start]}")
            dtype, start = (_TYPES | _FLOATS)[data[start]], start + 1
        if dims:
            shape = tuple(map(int, dims.split(",")))
        else:
            rank, code = divmod(data[start], 4)
            shape = struct.unpack_from(f"<{rank}{'BHIQ'[code]}", data, start + 1)
            start += 1 + (rank << code)
        if math.prod(shape) * np.dtype(dtype).itemsize != stop - start:
            raise ValueError(f"an array of {name!r} does not have the size of its shape")
        if math.prod(shape) not in shape:
            raise DataError(
                f"{self.file.path}: {name!r} must hold flat arrays, but one has the shape {shape}. "
                "Write a sample for each document."
            )
        return dtype, start


def _read_exactly(stream: io.BufferedIOBase, size: int) -> bytes:
    """Reads a little at a time, since a damaged size may be huge."""
    parts = []
    while size:
        parts.append(stream.read(min(size, 4 * base.RUN)))
        if not parts[-1]:
            raise ValueError("it ends before its data does")
        size -= len(parts[-1])
    return b"".join(parts)
