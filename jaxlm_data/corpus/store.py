"""A set of opened files: their shards, joined into columns."""

import dataclasses
import json
import posixpath
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Int32s, Ints
from jaxlm_data.checks import as_int64, how_to_ignore
from jaxlm_data.corpus import labels
from jaxlm_data.corpus.discover import CorpusFinder
from jaxlm_data.corpus.gather import MaskOfRanges, Part, StoredColumn, blocks_of, last_block
from jaxlm_data.errors import DataError, Forbidden
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import UNCOUNTED, Format, OpenOptions, Shard, StoredArray, flat_files
from jaxlm_data.formats.metadata import Value
from jaxlm_data.formats.registry import format_of, formats, register_format
from jaxlm_data.io.files import File, file_at
from jaxlm_data.io.finding import Paths, StorageOptions, Systems
from jaxlm_data.io.threads import for_each
from jaxlm_data.terminal import progress

DOCUMENT_ENDS = "document_ends"  # what `ignore=` calls the documents that files store


class Store:
    """Opens files by their metadata. What is slow to learn, or large, is kept in the cache.

    Attributes:
        identity: Tells these files, as they are now, from all others. Stored jobs are named by it.
        content: Also changes with new content under the same size and time, for the cache's keys.
        has_placeholders: An empty document only keeps the number of a record that was left out.
        honoured: The columns and side files that make the tokens, mask or documents differ from
            those of the stored arrays by themselves, as names for `ignore=`.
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
        if options.ignore:
            description["options"] = [*description["options"], options.ignore]
        arrays = cache.cached(
            description, self._survey, self.cache, optional=True, current=self._is_current
        )
        layout = cache.json_in(arrays["layout"])
        # Optional files that are absent are left out, so that the identities in stored jobs hold.
        others = {
            path: stamp
            for path, stamp in layout["others"].items()
            if stamp or not path.endswith((".npy", ".csv.gz"))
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
        shards = [_shard_from_json(shard, arrays) for shard in layout["shards"]]
        for folder in {posixpath.dirname(shard.path) for shard in shards if shard.ours}:
            if folder in finder.folders and folder not in self.manifests:
                raise manifest.unfinished(folder)
        if options.key is None and not options.datasets:
            by_path = {shard.path: shard for shard in shards}
            for folder in finder.folders & self.manifests.keys():
                manifest.check_counts(folder, self.manifests[folder], by_path)
        self.shards = list(filter(_has_content, shards)) or shards[:1]
        if not any(len(shard.derived.get("unscored", [0])) for shard in self.shards):
            for shard in self.shards:  # whose labels or masks turn out to score every token
                del shard.arrays["loss_mask"]
        if DOCUMENT_ENDS in options.ignore:
            self.has_placeholders = False
            for shard in self.shards:
                shard.documents = None
        padding = [shard.derived.get("padding", NO_INTS) for shard in self.shards]
        self.columns = {
            name: StoredColumn(
                [self._part(shard, name) for shard in self.shards],
                arrays[f"blocks{i}"],
                "" if options.rows else name,
                padding=padding,
            )
            for i, name in enumerate(self.shards[0].arrays)
        }
        is_changed = any(
            shard.documents == UNCOUNTED or any(map(len, shard.derived.values()))
            for shard in self.shards
        )
        names = {name for shard in self.shards for name in shard.honoured}
        self.honoured = tuple(sorted(names)) if is_changed else ()
        if self.honoured:
            self.identity["honoured"] = self.honoured
        if "labels" in self.columns and not options.rows:
            key = {"corpus": self.identity, "content": self.content}
            self.columns = labels.as_loss_mask(self.columns, key, self.cache)
            self.identity = self.identity | ({} if "labels" in self.columns else {"labels": "mask"})

    def _part(self, shard: Shard, name: str) -> Part:
        format = self._formats[shard.format]
        if name == "loss_mask" and "unscored" in shard.derived:
            format = MaskOfRanges(shard.derived["unscored"])
        return Part(shard.arrays[name], format, self.files)

    def changes(self, with_documents: bool) -> Ints:
        """Returns places at which `honoured` has changed a stored mask, or begun a document."""
        kinds = ("remasked", "cuts") if with_documents else ("remasked",)
        shards = zip(self.shards, self.columns["tokens"].starts, strict=False)
        places = [shard.derived.get(kind, NO_INTS) + at for shard, at in shards for kind in kinds]
        return np.unique(np.concatenate(places))

    def _is_current(self, arrays: cache.Arrays) -> bool:
        layout = cache.json_in(arrays["layout"])
        for folder, digest in layout["listings"].items():
            if _digest_of(flat_files(self.systems(folder), folder)) != digest:
                return False
        for path, stamp in layout["others"].items():
            try:
                file = file_at(self.systems(path), path)
            except Forbidden:
                return False  # the format that wants it says what to do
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
        options = dataclasses.replace(self._options, seen={}, listings={})
        shards: list[Shard] = []
        tables, held = _BlockTables(), 0
        yield "derived", NO_INTS
        for file, shard in self._inspected(options):
            shards.append(shard)
            for name, values in shard.derived.items():  # the layout keeps where each lies
                yield "derived", values
                shard.derived[name] = np.array([held, held := held + len(values)])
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
            "listings": {folder: _digest_of(paths) for folder, paths in options.listings.items()},
            "samples": {file.path: file.take_sample() for file in local},
        }
        yield "layout", cache.json_piece(layout, default=_as_json)

    def document_ends(self, shard: Shard) -> Iterator[Ints]:
        """Yields the document ends that a shard stores."""
        if "document_ends" in shard.derived:
            yield shard.derived["document_ends"]
            return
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

    def count_documents(self, shard: Shard) -> int:
        if shard.documents == UNCOUNTED:
            return sum(map(len, self.document_ends(shard)))
        return shard.documents or 0

    def __reduce__(self) -> tuple[object, ...]:
        names = zlib.compress(json.dumps([file.path for file in self._given]).encode())
        kinds = [type(self._formats[name]) for name in {shard.format for shard in self.shards}]
        return _reopen, (names, kinds, self._options, self.systems.options, self._contents())

    def _contents(self) -> str:
        return cache.digest([(file.size, file.sample) for file in self.files.values()])


def _digest_of(listing: frozenset[str] | None) -> str:
    return cache.digest(sorted(listing or ()))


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
    for name, message in shard.cautions.items():
        if name not in options.ignore:
            raise DataError(f"{message} To pass it over, {how_to_ignore(name)}.")
    shard.format = format.name
    return shard


def _has_content(shard: Shard) -> bool:
    return bool(shard.documents) or any(array.size for array in shard.arrays.values())


def _as_json(value: StoredArray | Shard | np.generic | Array) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return {name: item for name, item in vars(value).items() if name != "blocks"}


def _shard_from_json(fields: dict[str, Any], cached: cache.Arrays) -> Shard:
    shard = Shard(fields["path"], {})
    vars(shard).update(fields)
    shard.arrays = {name: StoredArray(**array) for name, array in fields["arrays"].items()}
    shard.derived = {name: cached["derived"][a:b] for name, (a, b) in fields["derived"].items()}
    return shard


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
    ignore = honoured = ()

    def __init__(
        self,
        values: dict[str, Int32s],
        ends: Ints | None,
        metadata: dict[str, list[Value]] | None = None,
        has_placeholders: bool = False,
    ) -> None:
        self.has_placeholders = has_placeholders
        self._values, self._ends, self.metadata = values, ends, metadata or {}
        self.columns = {name: StoredColumn.in_memory(each, name) for name, each in values.items()}
        arrays = {name: column.parts[0].array for name, column in self.columns.items()}
        self.shards = [Shard("<memory>", arrays, None if ends is None else len(ends))]
        self.files: dict[str, File] = {}
        self.manifests: dict[str, manifest.Manifest] = {}

    def document_ends(self, shard: Shard) -> Iterator[Ints]:
        if self._ends is not None:
            yield self._ends

    def count_documents(self, shard: Shard) -> int:
        return shard.documents or 0

    def changes(self, with_documents: bool) -> Ints:
        return NO_INTS

    def __reduce__(self) -> tuple[object, ...]:
        return MemoryStore, (self._values, self._ends, self.metadata, self.has_placeholders)
