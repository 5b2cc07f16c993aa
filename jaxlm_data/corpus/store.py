"""A set of opened files: their shards, joined into columns."""

import dataclasses
import json
import posixpath
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Int32s, Ints
from jaxlm_data.checks import as_int64
from jaxlm_data.corpus.column import Column, Part, blocks_of, last_block
from jaxlm_data.corpus.discover import CorpusFinder
from jaxlm_data.errors import DataError
from jaxlm_data.formats import manifest, masks
from jaxlm_data.formats.base import Format, OpenOptions, Shard, StoredArray
from jaxlm_data.formats.metadata import Value
from jaxlm_data.formats.registry import format_of, formats, register_format
from jaxlm_data.io.files import File, file_at
from jaxlm_data.io.finding import Paths, StorageOptions, Systems
from jaxlm_data.io.threads import for_each
from jaxlm_data.terminal import progress


class Store:
    """Opens files by their metadata. What is slow to learn, or large, is kept in the cache.

    Attributes:
        identity: Tells these files, as they are now, from all others. Stored jobs are named by it.
        content: Also changes with new content under the same size and time, for the cache's keys.
        has_placeholders: An empty document only keeps the number of a record that was left out.
    """

    def __init__(
        self, paths: Paths, options: OpenOptions, sort: bool, storage_options: StorageOptions
    ) -> None:
        self.systems, self.cache, self._options = Systems(storage_options), options.cache, options
        self.ignore = options.ignore
        finder = CorpusFinder(self.systems, ignore=options.ignore)
        self._given, self.manifests = finder.files(paths, sort), finder.manifests
        self.has_placeholders = any(each.get("placeholders") for each in self.manifests.values())
        self._formats = formats()
        description = {
            "kind": "layout",
            "first": self._given[0].path,
            "files": cache.digest([(file.path, file.size, file.version) for file in self._given]),
            "changes": cache.digest([file.change_time for file in self._given]),
            "probes": _probes(self._given),
            "options": [options.key, options.dtype, options.rows, options.datasets],
            "formats": {name: format.version for name, format in self._formats.items()},
        }
        arrays = cache.cached(
            description, self._survey, self.cache, optional=True, current=self._is_current
        )
        layout = json.loads(arrays["layout"].tobytes())
        # A mask that is absent is left out, so that the identities in stored jobs hold.
        others = {
            p: stamp for p, stamp in layout["others"].items() if stamp or not masks.is_mask(p)
        }
        self.identity: dict[str, Any] | None = {
            "first": description["first"],
            "files": cache.digest([description["files"], description["options"], others]),
        }
        self.content = cache.digest(
            [description["changes"], description["probes"], layout["changes"]]
        )
        self.files = {file.path: file for file in self._given}
        for path, stamp in layout["others"].items():
            if stamp:
                self.files[path] = File(self.systems(path), path, stamp)
        for path, sample in layout["samples"].items():
            self.files[path].sample = sample
        shards = [_shard_from_json(**shard) for shard in layout["shards"]]
        for folder in {posixpath.dirname(shard.path) for shard in shards if shard.ours}:
            if folder in finder.folders and folder not in self.manifests:
                raise manifest.unfinished(folder)
        if options.key is None and not options.datasets:
            by_path = {shard.path: shard for shard in shards}
            for folder in finder.folders & self.manifests.keys():
                manifest.check_counts(folder, self.manifests[folder], by_path)
        self.shards = list(filter(_has_content, shards)) or shards[:1]
        self.columns = {
            name: Column(
                [self._part(shard, name) for shard in self.shards],
                arrays[f"blocks{i}"],
                "" if options.rows else name,
            )
            for i, name in enumerate(self.shards[0].arrays)
        }

    def give_warnings(self) -> None:
        """Gives the first of the shards' cautions on each subject."""
        cautions: dict[str, str] = {}
        for shard in self.shards:
            cautions = shard.cautions | cautions
        for message in cautions.values():
            warnings.warn(message, stacklevel=3)

    def _part(self, shard: Shard, name: str) -> Part:
        return Part(shard.arrays[name], self._formats[shard.format], self.files)

    def _is_current(self, arrays: cache.Arrays) -> bool:
        layout = json.loads(arrays["layout"].tobytes())
        for path, stamp in layout["others"].items():
            file = file_at(self.systems(path), path)
            now = file and [file.size, file.version, file.change_time]
            if now != (stamp and [*stamp, layout["changes"][path]]):
                return False
        return True

    def _inspected(self, options: OpenOptions) -> Iterator[tuple[File, Shard]]:
        with (
            progress("Opening", len(self._given), "file") as bar,
            for_each(self._given, lambda file: _inspect(file, options)) as shards,
        ):
            for file, shard in zip(self._given, shards, strict=True):
                yield file, shard
                bar.update()

    def _survey(self) -> cache.Pieces:
        """Yields each column's table of blocks, and last the rest of the layout as JSON."""
        options = dataclasses.replace(self._options, seen={})
        shards: list[Shard] = []
        tables = _BlockTables()
        for file, shard in self._inspected(options):
            shards.append(shard)
            if _has_content(shard):
                files = (options.seen.get(array.path) or file for array in shard.arrays.values())
                yield from tables.add(shard, {home.path: home.size for home in files})
        yield from tables.close(shards[0])
        given = {file.path: file for file in self._given}
        others = {path: file for path, file in sorted(options.seen.items()) if path not in given}
        local = [file for file in (given | others).values() if file and file.system.local]
        layout = {
            "shards": shards,
            "others": {path: file and (file.size, file.version) for path, file in others.items()},
            "changes": {path: file.change_time for path, file in others.items() if file},
            "samples": {file.path: file.take_sample() for file in local},
        }
        yield "layout", np.frombuffer(json.dumps(layout, default=_as_json).encode(), np.uint8)

    def document_ends(self, shard: Shard) -> Iterator[Ints]:
        """Yields the document ends that a shard stores."""
        size, last = shard.arrays["tokens"].size, 0
        for stored in self._formats[shard.format].document_ends(shard, self.files):
            ends = as_int64(f"The document ends of {shard.path}", stored)
            if (np.diff(ends, prepend=last, append=size) < 0).any():
                raise DataError(
                    f"{shard.path} has a damaged index: document ends must rise, and stay within "
                    f"its {size} tokens. Restore the index."
                )
            last = int(ends[-1]) if len(ends) else last
            yield ends

    def __reduce__(self) -> tuple[object, ...]:
        names = zlib.compress(json.dumps([file.path for file in self._given]).encode())
        kinds = [type(self._formats[name]) for name in {shard.format for shard in self.shards}]
        return _reopen, (names, kinds, self._options, self.systems.options, self._contents())

    def _contents(self) -> str:
        return cache.digest([(file.size, file.sample) for file in self.files.values()])


def _probes(files: list[File]) -> list[int]:
    """Samples a few files at every opening, for the file systems that keep no change time."""
    return [files[i].take_sample() for i in sorted({0, len(files) // 2, len(files) - 1})]


def _reopen(
    names: bytes,
    kinds: list[type[Format]],
    options: OpenOptions,
    storage_options: StorageOptions,
    contents: str,
) -> Store:
    for kind in kinds:  # a worker process may not have imported a user's format
        if type(formats().get(kind.name)) is not kind:
            register_format(kind)
    store = Store(json.loads(zlib.decompress(names)), options, False, storage_options)
    if store._contents() != contents:
        raise DataError(
            f"{store.shards[0].path}, or a file read with it, changed after it was opened. "
            "Restore it, or start again on the new data."
        )
    return store


class _BlockTables:
    """Joins the blocks of each column, shard after shard, and hands them on in large pieces."""

    def __init__(self) -> None:
        self.first: Shard | None = None
        self.parts = self.waiting = 0
        self.sizes: dict[str, int] = {}
        self.pending: dict[str, list[Array]] = {}

    def add(self, shard: Shard, file_sizes: dict[str, int]) -> cache.Pieces:
        self.first = self.first or shard
        _check_agreement(self.first, shard)
        for name in self.first.arrays:
            array = shard.arrays[name]
            blocks, array.blocks = blocks_of(array, file_sizes[array.path]), None
            blocks["first"] += self.sizes.setdefault(name, 0)
            blocks["part"] = self.parts
            self.sizes[name] += array.size
            self.pending.setdefault(name, []).append(blocks.view(np.int64))
            self.waiting += len(blocks)
        self.parts += 1
        return self._flush() if self.waiting > 1 << 16 else ()

    def close(self, any_shard: Shard) -> cache.Pieces:
        for name in (self.first or any_shard).arrays:
            last = last_block(self.sizes.get(name, 0))
            self.pending.setdefault(name, []).append(last.view(np.int64))
        return self._flush()

    def _flush(self) -> cache.Pieces:
        pending, self.pending, self.waiting = self.pending, {}, 0
        return [(f"blocks{i}", np.concatenate(some)) for i, some in enumerate(pending.values())]


def _inspect(file: File, options: OpenOptions) -> Shard:
    format = format_of(file, options)
    if options.rows and not format.holds_rows:
        raise DataError(f"{file.path} is a corpus ({format.name}), not rows. Read it with Corpus.")
    shard = format.inspect(file, options)
    shard.format = format.name
    return shard


def _has_content(shard: Shard) -> bool:
    return bool(shard.documents) or any(array.size for array in shard.arrays.values())


def _as_json(value: StoredArray | Shard | np.generic) -> object:
    if isinstance(value, np.generic):
        return value.item()
    return {name: item for name, item in vars(value).items() if name != "blocks"}


def _shard_from_json(arrays: dict[str, Any], **fields: Any) -> Shard:
    return Shard(arrays={name: StoredArray(**array) for name, array in arrays.items()}, **fields)


def _check_agreement(first: Shard, shard: Shard) -> None:
    def shapes(of: Shard) -> dict[str, list[int]]:
        return {name: list(array.shape[1:]) for name, array in of.arrays.items()}

    if shapes(first) != shapes(shard) or first.notes.get("rows") != shard.notes.get("rows"):
        raise DataError(
            f"Shards must agree in their columns and the shape of a row, but {shard.path} has "
            f"{shapes(shard)} and {first.path} has {shapes(first)}. Open them separately."
        )
    if len({array.shape[0] for array in shard.arrays.values()}) > 1:
        raise DataError(f"{shard.path} has arrays of unequal length. Write it again.")


class MemoryStore:
    """Columns held in this process. Nothing derived from them is cached."""

    identity, content, cache, systems = None, "", None, Systems()
    ignore = ()

    def __init__(
        self,
        values: dict[str, Int32s],
        ends: Ints | None,
        metadata: dict[str, list[Value]] | None = None,
        has_placeholders: bool = False,
    ) -> None:
        self.has_placeholders = has_placeholders
        self._values, self._ends, self.metadata = values, ends, metadata or {}
        self.columns = {name: Column.in_memory(each, name) for name, each in values.items()}
        arrays = {name: column.parts[0].array for name, column in self.columns.items()}
        self.shards = [Shard("<memory>", arrays, None if ends is None else len(ends))]
        self.files: dict[str, File] = {}
        self.manifests: dict[str, manifest.Manifest] = {}

    def document_ends(self, shard: Shard) -> Iterator[Ints]:
        if self._ends is not None:
            yield self._ends

    def __reduce__(self) -> tuple[object, ...]:
        return MemoryStore, (self._values, self._ends, self.metadata, self.has_placeholders)
