"""Opens a corpus's files, and joins their arrays into columns.

To open a file, its format must inspect it, and that may take a request or a scan for each of ten
thousand shards. So all that the formats say, the *survey*, is kept in the cache, and a later
opening only checks that the files are the same. That includes the side files that a format looked
for: one that has appeared since may change what the tokens mean. Our own plain HDF5 shards need
neither, since their manifest says it all, and sooner than the cache could.

A store is pickled as its paths, and opens again in the worker process that receives it.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import posixpath
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Ints
from jaxlm_data.checks import as_int64, how_to_ignore
from jaxlm_data.corpus import absent, labels
from jaxlm_data.corpus.discover import CorpusFinder
from jaxlm_data.corpus.gather import ColumnPart, StoredColumn
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, Forbidden, adding_remedy
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import (
    LIBRARY,
    PLAIN,
    UNCOUNTED,
    Files,
    Format,
    OpenOptions,
    Shard,
    StoredArray,
    flat_files,
)
from jaxlm_data.formats.metadata import Value
from jaxlm_data.formats.registry import format_of, formats, register_format
from jaxlm_data.io.files import Checksums, File, file_at, truncation_error
from jaxlm_data.io.finding import Paths, StorageOptions, Systems
from jaxlm_data.io.threads import for_each
from jaxlm_data.lazy import bare_copy
from jaxlm_data.lazy_table import Table, part_of
from jaxlm_data.log import progress
from jaxlm_data.order.ranges import intersect_ranges
from jaxlm_data.urls import public_name

DOCUMENT_ENDS = "document_ends"  # what `ignore=` calls the documents that files store
_MOST_ENDS = 1 << 23  # of remote shards' documents, that are fetched at a time


@dataclasses.dataclass(frozen=True)
class KeptTokenizer:
    """What a folder keeps of the tokenizer that made it, for a corpus in memory."""

    record: dict[str, Any]  # as in a manifest
    files: dict[str, bytes]
    loaded: Any = None  # the tokenizer itself, which stays out of a pickle: it may be any code

    def __reduce__(self) -> tuple[object, ...]:
        return KeptTokenizer, (self.record, self.files)


class Store:
    """The shards behind a corpus, and their columns, whether in files or in memory.

    Attributes:
        files: By path, the data files and the side files that were read with them.
        manifests: By folder.
        listed: Each shard's entry in its manifest, by the path of its data file.
        cache: The folder for whatever is derived from this store.
        identity: Tells these files, as they are now, from all others. Jobs are named by it. It is
            None in memory, which keeps all that is derived out of the cache.
        content: Also changes with new content under the same size and time, for the cache's keys.
        listing: A hash of the shards as their manifests list them, if any does. It stays the same
            when a shard goes missing, and so finds the tables that were made with it.
        gaps: The lost and the missing shards, by path. absent.py explains them.
        lost, missing: The paths of the shards of each kind.
        has_placeholders: An empty document only keeps the number of a record that was left out.
        holds_prompts: Every document ends where a model is to go on, as the task "prompt" makes it.
        honoured: The columns and side files that make the tokens, mask or documents differ from
            those of the stored arrays by themselves, as names for `ignore=`.
    """

    shards: list[Shard]
    columns: dict[str, StoredColumn]
    files: dict[str, File]
    manifests: dict[str, manifest.Manifest]
    listed: Mapping[str, dict[str, Any]] = {}
    systems = Systems()
    cache: str | None = None
    ignore: Sequence[str] = ()
    identity: dict[str, Any] | None = None
    content = ""
    listing: str | None = None
    gaps: Mapping[str, absent.Gap] = {}
    has_placeholders = False
    holds_prompts = False
    honoured: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    kept_tokenizer: KeptTokenizer | None = None

    @property
    def tokenizers(self) -> list[dict[str, Any]]:
        """The record of each tokenizer that made it, with its "folder", which is None in memory."""
        if self.kept_tokenizer:
            return [self.kept_tokenizer.record | {"folder": None}]
        listed = () if "tokenizer" in self.ignore else self.manifests.items()
        return [{**m["tokenizer"], "folder": folder} for folder, m in listed if "tokenizer" in m]

    def read_asset(self, folder: str, name: str) -> bytes:
        """Reads a file that one of the `tokenizers` lists."""
        if self.kept_tokenizer:
            return self.kept_tokenizer.files[name]
        return manifest.read_asset(self.systems(folder), folder, name)

    def cache_key(self, description: dict[str, Any]) -> dict[str, Any]:
        """Completes the description of something derived from this store.

        With missing shards, it is that of the entry which an earlier opening left, if there is one.
        Otherwise it has the key "missing", so that no other opening takes the result for its own.
        """
        key = {**description, "corpus": self.identity, "content": self.content}
        if self.listing:
            key["listing"] = self.listing
        if not self.missing:
            return key
        earlier = cache.find_like(key, ("corpus", "content"), self.cache)
        return earlier or key | {"missing": self.missing}

    def document_ends(self, shard: Shard) -> Iterator[Ints]:
        """Yields the document ends that a shard stores, counted from its first token."""
        if "document_ends" in shard.derived:
            ends = shard.derived["document_ends"]
            yield from (ends[first : first + (1 << 20)] for first in range(0, len(ends), 1 << 20))

    def document_ends_of(self, shards: Iterable[Shard]) -> Iterator[Iterable[Ints]]:
        """Yields the `document_ends` of each shard in turn."""
        return map(self.document_ends, shards)

    def count_documents(self, shard: Shard) -> int:
        if shard.documents == UNCOUNTED:
            return sum(map(len, self.document_ends(shard)))
        return shard.documents or 0

    def honoured_positions(self, with_documents: bool) -> Ints:
        """Returns positions at which `honoured` has changed a stored mask, or begun a document."""
        kinds = ("remasked", "cuts") if with_documents else ("remasked",)
        shards = zip(self.shards, self.columns["tokens"].starts, strict=False)
        found = [shard.derived.get(kind, NO_INTS) + at for shard, at in shards for kind in kinds]
        return np.unique(np.concatenate(found))


class MemoryStore(Store):
    """Columns held in this process, as one shard."""

    def __init__(
        self,
        values: Mapping[str, Table],
        ends: Ints | None,
        metadata: dict[str, list[Value]] | None = None,
        has_placeholders: bool = False,
        tokenizer: KeptTokenizer | None = None,
        holds_prompts: bool = False,
    ) -> None:
        self.kept_tokenizer, self.holds_prompts = tokenizer, holds_prompts
        self._values, self._ends, self.metadata = values, ends, metadata or {}
        self.files, self.manifests, self.has_placeholders = {}, {}, has_placeholders
        self.columns = {name: StoredColumn.in_memory(each, name) for name, each in values.items()}
        arrays = {name: column.parts[0].array for name, column in self.columns.items()}
        self.shards = [Shard("<memory>", arrays, None if ends is None else len(ends))]
        if ends is not None:
            self.shards[0].derived["document_ends"] = ends

    def __reduce__(self) -> tuple[object, ...]:
        facts = self.metadata, self.has_placeholders, self.kept_tokenizer, self.holds_prompts
        return MemoryStore, (self._values, self._ends, *facts)


class FileStore(Store):
    """Opens files without reading their tokens."""

    def __init__(
        self, paths: Paths, options: OpenOptions, sort: bool, storage_options: StorageOptions
    ) -> None:
        with progress(f"Opening {_in_brief(paths)}"):
            self._open(paths, options, sort, storage_options)

    def _open(
        self, paths: Paths, options: OpenOptions, sort: bool, storage_options: StorageOptions
    ) -> None:
        self.systems, self.cache, self._options = Systems(storage_options), options.cache, options
        self.ignore, self._formats = options.ignore, formats()
        keeps_faults = bool(options.lost) or options.allow_missing
        finder = CorpusFinder(self.systems, ignore=options.ignore, keeps_faults=keeps_faults)
        found, self.manifests = finder.files(paths, sort), finder.manifests
        self._paths = [file.path for file in found]
        cache.share_options(self.cache, self.systems, self._paths)
        self.listed = {
            f"{folder.removesuffix('/')}/{name}": shard
            for folder, listed in self.manifests.items()
            for name, shard in manifest.shards_by_name(listed).items()
        }
        self.holds_prompts = all(
            path in self.listed and self._manifest_of(path).get("prompts") for path in self._paths
        )
        self._options = self._sort_out_absent(finder.shard_faults)
        self._absent = {*self._options.lost, *self.missing}
        self._given = [file for file in found if file.path not in self._absent]
        self._entries = {
            f"{folder}/{name}": entry
            for folder, listed in self.manifests.items()
            if listed["version"] > 1
            for name, entry in manifest.entries(listed).items()
        }

        self._check_listed(
            file for file in self._given if file is not finder.checked.get(file.path)
        )
        key = self._survey_key()
        shards, survey, arrays = self._surveyed(key)
        others = [File(self.systems(p), p, stamp) for p, stamp in survey["others"].items() if stamp]
        self._check_listed(others)
        self.files = {file.path: file for file in [*self._given, *others]}
        self._name_steps_without_shards()
        for path, sample in survey["samples"].items():
            self.files[path].watch(sample)
        for path, (home, *place) in survey["checksums"].items():
            self.files[path].checksums = Checksums(self.files.get(home), *place)
        self._check_our_folders(finder.folders, shards)

        self.shards = list(filter(self._is_kept, shards)) or shards[:1]
        if not any(len(shard.derived.get("unscored", [0])) for shard in self.shards):
            for shard in self.shards:  # whose labels or masks turn out to score every token
                del shard.arrays["loss_mask"]
        if DOCUMENT_ENDS in options.ignore:
            for shard in self.shards:
                shard.documents = None
        else:
            has_lost = any(shard.documents for shard in shards if shard.path in self._options.lost)
            listed = self.manifests.values()
            self.has_placeholders = has_lost or any(each.get("placeholders") for each in listed)
        self.columns = {
            name: self._join(name, arrays[f"blocks{i}"])
            for i, name in enumerate(self.shards[0].arrays)
        }
        self.gaps, self.listing = self._find_gaps(), self._listing(key["options"])
        self.lost = tuple(path for path, gap in self.gaps.items() if gap.is_lost)

        files = digest([key["files"], key["options"], survey["others"]])
        identity: dict[str, Any] = {"first": key["first"], "files": files}
        if self._absent:
            identity["absent"] = key["absent"]
        self.content = digest([key["changes"], key["probes"], key["manifests"], survey["changes"]])
        self.honoured = _honoured_names(self.shards)
        if self.honoured:
            identity["honoured"] = self.honoured
        self.identity = identity
        if "labels" in self.columns and not options.rows:
            unread = [(g.start, g.start + g.tokens) for g in self.gaps.values() if not g.is_lost]
            labels_key = self.cache_key({"kind": "labels"})
            self.columns = labels.as_loss_mask(self.columns, unread, labels_key, self.cache)
            if "labels" not in self.columns:
                self.identity = identity | {"labels": "mask"}

    def _sort_out_absent(self, faults: Mapping[str, DataError]) -> OpenOptions:
        """Finds the lost and the missing shards. Returns the options with the lost ones' paths."""
        options = self._options
        ours = [path for path in self._paths if "tokens" in self.listed.get(path, ())]
        known = list(dict.fromkeys([*ours, *faults]))  # a glob need not match a faulty shard
        lost = {absent.find_lost(name, known, faults) for name in options.lost}
        for path, fault in faults.items():
            if path not in lost and not (options.allow_missing and type(fault) is DataError):
                raise fault
        if lost.issuperset(self._paths):
            raise DataError(
                f"lost names every shard of {posixpath.dirname(ours[0])}, so no token is left. "
                "Leave this corpus out of the run."
            )
        self.missing = tuple(path for path in ours if path in faults and path not in lost)
        return dataclasses.replace(options, lost=tuple(sorted(lost)))

    def _find_gaps(self) -> dict[str, absent.Gap]:
        starts = next(iter(self.columns.values())).starts
        return {
            path: absent.gap_of(path, path not in self.missing, start, self._manifest_of(path))
            for path, start in zip((shard.path for shard in self.shards), starts, strict=False)
            if path in self._absent
        }

    def _name_steps_without_shards(self) -> None:
        for path, shard in self.listed.items():
            folder, steps = path.rpartition("/")[0], manifest.steps_without(shard)
            for entry in shard["files"]:
                if file := self.files.get(f"{folder}/{entry['name']}"):
                    file.last_resort = steps

    def _is_kept(self, shard: Shard) -> bool:
        return _has_content(shard) or shard.path in self._absent

    def _manifest_of(self, path: str) -> manifest.Manifest:
        return self.manifests[posixpath.dirname(path)]

    def _listing(self, options: object) -> str | None:
        if not any(path in self.listed for path in self._paths):
            return None
        shards: list[object] = []
        for path in self._paths:
            if path in self.listed:
                hashes = [entry["sha256"] for entry in self.listed[path]["files"]]
                shards.append([hashes, path in self._options.lost])
            else:
                file = self.files[path]
                shards.append([path, file.size, file.version, file.change_time, file.sample])
        return digest([shards, options])

    def _adding_steps(self, path: str) -> contextlib.AbstractContextManager[None]:
        """Within it, an error in a shard of ours says how to go on without that."""
        is_plain = path in self.listed and self._options.key is None and not self._options.rows
        return adding_remedy(manifest.steps_without(self.listed[path]) if is_plain else "")

    def _check_listed(self, files: Iterable[File]) -> None:
        """A layout holds only for the file that it was taken from, however that was named."""
        for file in files:
            if file.path in self._entries:
                with self._adding_steps(file.path):
                    manifest.check_file(file, self._entries[file.path])

    def _check_our_folders(self, folders: set[str], shards: list[Shard]) -> None:
        """Refuses a folder, named whole, that a job has not finished or whose counts are off."""
        for folder in {shard.path.rpartition("/")[0] for shard in shards if shard.ours}:
            if folder in folders and folder not in self.manifests:
                raise manifest.unfinished_error(folder)
        if self._options.key is None and not self._options.datasets:
            by_path = {shard.path: shard for shard in shards if shard.path not in self._absent}
            for folder in folders & self.manifests.keys():
                manifest.check_counts(folder, self.manifests[folder], by_path)

    def _join(self, name: str, blocks: Table) -> StoredColumn:
        parts = []
        for shard in self.shards:
            format = self._formats[shard.format]
            if shard.path in self._absent:
                format = absent.Unreadable()
            elif name == "loss_mask" and "unscored" in shard.derived:
                format = _MaskOfRanges(shard.derived["unscored"])
            parts.append(ColumnPart(shard.arrays[name], format, self.files))
        padding = [(each.padding, each.derived.get("padding", NO_INTS)) for each in self.shards]
        # The arrays of stored rows may hold any value, whatever they are called.
        return StoredColumn(parts, blocks, "" if self._options.rows else name, padding=padding)

    def document_ends(self, shard: Shard) -> Iterator[Ints]:
        if "document_ends" in shard.derived:
            yield from super().document_ends(shard)
        elif shard.path in self.gaps:
            yield self.gaps[shard.path].stand_in_ends(shard.documents or 0)
        else:
            with self._adding_steps(shard.path):
                yield from self._stored_ends(shard)

    def document_ends_of(self, shards: Iterable[Shard]) -> Iterator[Iterable[Ints]]:
        """Those of remote shards are fetched together, as many as may be held in memory."""
        for group in _in_groups(shards):
            ends = self._fetch_ends(group) if len(group) > 1 else {}
            for shard in group:
                yield ends.pop(shard.path) if shard.path in ends else self.document_ends(shard)

    def _fetch_ends(self, shards: list[Shard]) -> dict[str, list[Ints]]:
        remote = {s.path: s for s in shards if "://" in s.path and s.path not in self._absent}
        files = [self.files[path] for path in remote]
        with for_each(files, lambda file: list(self.document_ends(remote[file.path]))) as fetched:
            return dict(zip(remote, fetched, strict=True))

    def _stored_ends(self, shard: Shard) -> Iterator[Ints]:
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

    def _survey_key(self) -> dict[str, Any]:
        """Returns what decides the survey, apart from the side files that only it will reveal."""
        files, options = self._given, self._options
        # Some file systems keep no change time, so a few files are sampled at every opening.
        probed = [files[i] for i in sorted({0, len(files) // 2, len(files) - 1})] if files else []
        with for_each(probed, self._probe) as results:
            probes = list(results)
        gaps = [(i, p, p in self.missing) for i, p in enumerate(self._paths) if p in self._absent]
        return {
            "kind": "survey",
            "version": 2,
            "first": self._paths[0],
            "absent": digest([gaps, [self.listed[path] for _, path, _ in gaps]]),
            "files": digest([(file.path, file.size, file.version) for file in files]),
            "changes": digest([file.change_time for file in files]),
            "probes": probes,
            "manifests": [listed.get("checksum") for listed in self.manifests.values()],
            "options": [options.key, options.dtype, options.rows, options.datasets, options.ignore],
            "formats": {name: format.version for name, format in self._formats.items()},
        }

    def _probe(self, file: File) -> int | str:
        entry = self._entries.get(file.path)
        return entry["sha256"] if entry else file.take_sample()

    def _surveyed(self, key: dict[str, Any]) -> tuple[list[Shard], dict[str, Any], cache.Arrays]:
        """Returns the shards, what is known of the files, and the large arrays."""
        shards: list[Shard] = []
        survey: dict[str, Any] = {}
        if all(manifest.locates_all(self._entries.get(file.path, {})) for file in self._given):
            arrays = cache.cached(None, lambda: self._survey(shards, survey))
        else:
            build = bare_copy(self)._survey_for_cache
            arrays = cache.cached(key, build, self.cache, optional=True, current=self._is_current)
            shards = list(map(_shard_from_json, cache.json_in(arrays["shards"])))
            survey = cache.json_in(arrays["json"])
        for shard in shards:
            for name, place in shard.derived.items():
                shard.derived[name] = part_of(arrays["derived"], np.s_[place[0] : place[1]])
        return shards, survey, arrays

    def _survey_for_cache(self) -> cache.Pieces:
        shards: list[Shard] = []
        survey: dict[str, Any] = {}
        yield from self._survey(shards, survey)
        yield "shards", cache.json_piece(shards, default=_as_json)
        yield "json", cache.json_piece(survey, default=_as_json)

    def _survey(self, shards: list[Shard], survey: dict[str, Any]) -> cache.Pieces:
        """Inspects every file. Yields the large arrays as they come, and fills in the arguments."""
        options = dataclasses.replace(
            self._options, manifest_entries=self._entries, seen={}, listings={}
        )
        tables, derived_size = _BlockTables(), 0
        given = {file.path: file for file in self._given}

        def inspect(file: File) -> Shard:
            try:
                return _inspect(file, options, self._formats)
            except DataError:
                with self._adding_steps(file.path):
                    raise

        yield "derived", NO_INTS
        with (
            progress("Inspecting files", len(self._paths), "file") as bar,
            for_each(self._given, inspect) as inspected,
        ):
            for path, shard in zip(self._paths, self._with_absent(inspected), strict=True):
                shards.append(shard)
                for name, values in shard.derived.items():
                    yield "derived", values[:]  # the shard keeps only where they lie in this array
                    shard.derived[name] = np.array([derived_size, derived_size + len(values)])
                    derived_size += len(values)
                if self._is_kept(shard):
                    file = given.get(path) or absent.AbsentFile(self.systems(path), path)
                    yield from tables.add(shard, file, options.seen)
                bar.update()
        yield from tables.close(shards[0])
        # The side files that formats looked for, with None for those that are absent.
        others = {path: file for path, file in sorted(options.seen.items()) if path not in given}
        files = [file for file in (given | others).values() if file]
        sampled = [file for file in files if file.system.local and not file.checksums]
        survey |= {
            "others": {path: file and (file.size, file.version) for path, file in others.items()},
            "changes": {path: file.change_time for path, file in others.items() if file},
            "listings": {folder: _digest_of(paths) for folder, paths in options.listings.items()},
            "samples": {file.path: file.take_sample() for file in sampled},
            "checksums": {
                file.path: (sums.home and sums.home.path, *sums[1:])
                for file in files
                if (sums := file.checksums)
            },
        }

    def _with_absent(self, inspected: Iterable[Shard]) -> Iterator[Shard]:
        """Yields a shard for each path, with a stand-in for each that is absent."""
        present = iter(inspected)
        first = next(present, None)
        present = itertools.chain([first] if first else [], present)
        for path in self._paths:
            if path in self._absent:
                yield absent.stand_in(path, self._manifest_of(path), first, self._options)
            else:
                yield next(present)

    def _is_current(self, arrays: cache.Arrays) -> bool:
        """Whether the side files are still as a cached survey found them, or still absent."""
        survey = cache.json_in(arrays["json"])
        self.systems.look_ahead((), survey["listings"])
        for folder, listed in survey["listings"].items():
            if _digest_of(flat_files(self.systems(folder), folder)) != listed:
                return False
        self.systems.look_ahead(survey["others"])
        for path, stamp in survey["others"].items():
            try:
                file = file_at(self.systems(path), path)
            except Forbidden:
                return False  # the format that wants it says what to do
            now = file and [file.size, file.version, file.change_time]
            if now != (stamp and [*stamp, survey["changes"][path]]):
                return False
        return True

    def __reduce__(self) -> tuple[object, ...]:
        names = zlib.compress(json.dumps(self._paths).encode())
        kinds = [type(self._formats[name]) for name in {shard.format for shard in self.shards}]
        return _reopen, (names, kinds, self._options, self.systems.options, self._contents())

    def _contents(self) -> str:
        """A hash by which another process can tell that it has opened the same data."""
        files = self.files.values()
        return digest([(f.size, f.sample, f.checksums and f.checksums.seed) for f in files])


def _in_brief(paths: Paths) -> str:
    """Names what is being opened. The paths are not yet checked, and may be an iterator."""
    if isinstance(paths, list | tuple) and paths:
        return _in_brief(paths[0]) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
    return public_name(str(paths)) if isinstance(paths, str | os.PathLike) else "files"


def _reopen(
    names: bytes,
    kinds: list[type[Format]],
    options: OpenOptions,
    storage_options: StorageOptions,
    contents: str,
) -> FileStore:
    for kind in kinds:  # a worker process may not have imported a user's format
        if type(formats().get(kind.name)) is not kind:
            register_format(kind)
    store = FileStore(json.loads(zlib.decompress(names)), options, False, storage_options)
    if store._contents() != contents:
        raise DataError(
            f"{store.shards[0].path}, or a file read with it, changed after it was opened. "
            "Restore it, or start again on the new data."
        )
    return store


def _inspect(file: File, options: OpenOptions, known: Mapping[str, Format]) -> Shard:
    format = format_of(file, options, known)
    if options.rows and not format.holds_rows:
        raise DataError(f"{file.path} is a corpus ({format.name}), not rows. Read it with Corpus.")
    shard = format.inspect(file, options)
    for name, message in shard.cautions.items():
        if name not in options.ignore:
            raise DataError(f"{message} To pass it over, {how_to_ignore(name)}.")
    shard.format = format.name
    return shard


def _in_groups(shards: Iterable[Shard]) -> Iterator[list[Shard]]:
    """Yields runs of shards with up to `_MOST_ENDS` documents. A larger shard comes alone."""
    group: list[Shard] = []
    total = 0
    for shard in shards:
        is_guess = shard.documents == UNCOUNTED
        count = shard.arrays["tokens"].size // 256 if is_guess else shard.documents or 0
        if group and total + count > _MOST_ENDS:
            yield group
            group, total = [], 0
        group.append(shard)
        total += count
    if group:
        yield group


def _has_content(shard: Shard) -> bool:
    return bool(shard.documents) or any(array.size for array in shard.arrays.values())


def _honoured_names(shards: list[Shard]) -> tuple[str, ...]:
    """Returns the columns and side files that the formats have read, if any made a difference."""
    if any(each.documents == UNCOUNTED or any(map(len, each.derived.values())) for each in shards):
        return tuple(sorted({name for shard in shards for name in shard.honoured}))
    return ()


def _digest_of(listing: frozenset[str] | None) -> str:
    return digest(sorted(listing or ()))


def _as_json(value: StoredArray | Shard | np.generic | Array) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return {name: item for name, item in vars(value).items() if name != "blocks"}


def _shard_from_json(fields: dict[str, Any]) -> Shard:
    shard = Shard(fields["path"], {})
    vars(shard).update(fields)
    shard.arrays = {name: StoredArray(**array) for name, array in fields["arrays"].items()}
    return shard


class _BlockTables:
    """Builds each column's table of blocks, shard after shard, as pieces for the cache.

    A table may not fit in memory, and a write for each small shard would be slow, so the blocks are
    handed on about 65,000 at a time.
    """

    def __init__(self) -> None:
        self._first: Shard | None = None
        self._shard_count = self._pending_count = 0
        self._sizes: dict[str, int] = {}  # of each column so far
        self._pending: dict[str, list[Array]] = {}

    def add(self, shard: Shard, file: File, others: Mapping[str, File | None]) -> cache.Pieces:
        """The shard's arrays lie in its own file, or in some of the others."""
        if self._first is None:
            self._first, self._shapes = shard, _row_shapes(shard)
        _check_agreement(self._first, self._shapes, shard)
        for name in self._first.arrays:
            array, start = shard.arrays[name], self._sizes.get(name, 0)
            blocks = _blocks_of(array, others.get(array.path) or file, start, self._shard_count)
            array.blocks, self._sizes[name] = None, start + array.size
            self._pending.setdefault(name, []).append(blocks)
            self._pending_count += len(blocks)
        self._shard_count += 1
        return self._flush() if self._pending_count > 1 << 16 else ()

    def close(self, any_shard: Shard) -> cache.Pieces:
        """Ends each table with the block that only marks the column's size."""
        for name in (self._first or any_shard).arrays:
            last = np.array([(self._sizes.get(name, 0), 0, 0, 0)], np.int64)
            self._pending.setdefault(name, []).append(last)
        return self._flush()

    def _flush(self) -> cache.Pieces:
        pending, self._pending, self._pending_count = self._pending, {}, 0
        tables = (np.concatenate(some).ravel() for some in pending.values())
        return [(f"blocks{i}", table) for i, table in enumerate(tables)]


def _row_shapes(shard: Shard) -> dict[str, list[int]]:
    return {name: list(array.shape[1:]) for name, array in shard.arrays.items()}


def _check_agreement(first: Shard, expected: dict[str, list[int]], shard: Shard) -> None:
    shapes = _row_shapes(shard)
    if shapes != expected or first.notes.get("rows") != shard.notes.get("rows"):
        raise DataError(
            f"Shards must agree in their columns and the shape of a row, but {shard.path} has "
            f"{shapes} and {first.path} has {expected}. Open them separately."
        )
    if len(shapes) > 1 and len({array.shape[0] for array in shard.arrays.values()}) > 1:
        raise DataError(f"{shard.path} has arrays of unequal length. Write it again.")


def _blocks_of(array: StoredArray, file: File, start: int, part: int) -> Ints:
    """Returns an array's blocks, after checking that they cover it and lie in its file.

    Each is a row with the fields of `gather.BLOCK`, in a column where the array begins at `start`.
    """
    width, size = np.dtype(array.dtype).itemsize, array.size
    if array.blocks is None or array.encoding == LIBRARY:
        if array.encoding not in (PLAIN, LIBRARY):
            raise DataError(f"{array.path}: its format must give the blocks of an encoded array.")
        if array.encoding == PLAIN and not 0 <= array.offset <= file.size - size * width:
            raise truncation_error(array.path)
        offset = 0 if array.encoding == LIBRARY else array.offset
        return np.array([(start, offset, size * width, part)], np.int64)
    blocks = np.empty((len(array.blocks), 4), np.int64)
    if not size:
        return blocks[:0]
    blocks[:, :3], blocks[:, 3] = array.blocks, part
    firsts, offsets, sizes, _ = blocks.T
    counts = np.concatenate([firsts[1:], [size]]) - firsts
    least_size = counts * width if array.encoding == PLAIN else 1
    if firsts[0] or np.count_nonzero((counts < 0) | (offsets < 0) | (sizes < least_size)):
        raise DataError(f"{array.path} or its index is damaged: they disagree. Restore both.")
    if np.count_nonzero(sizes > file.size - offsets):
        raise truncation_error(array.path)
    firsts += start
    return blocks


class _MaskOfRanges(Format):
    """Reads a loss mask that lies in no file, from the start and stop of each unscored range."""

    def __init__(self, edges: Table) -> None:
        self._starts, self._stops = part_of(edges, np.s_[::2]), part_of(edges, np.s_[1::2])

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        firsts, lasts = np.array(ranges).T
        owners, starts, stops = intersect_ranges(firsts, lasts, self._starts, self._stops)
        ends = (lasts - firsts).cumsum()  # of each range, with all of them joined
        edges = (np.c_[starts, stops] + (ends - lasts)[owners, None]).ravel()
        lengths = np.diff(edges, prepend=0, append=ends[-1])  # scored and unscored, in turn
        mask = np.resize(np.array([1, 0], np.uint8), len(lengths)).repeat(lengths)
        return np.split(mask, ends[:-1])
