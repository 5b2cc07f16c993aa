"""`verify`: whether all of some files can be read, and which of them cannot.

Opening a corpus stops at the first damaged file, and a native library may crash or hang on one.
`verify` has to go on, and name every one. So it compares files with their manifest first, and never
opens one that differs. It reads each of the others by itself, in another process (isolation.py).
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import posixpath
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxlm_data import cache
from jaxlm_data.arrays import Array, in_chunks
from jaxlm_data.checks import ignored_names, integer
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.discover import CorpusFinder
from jaxlm_data.errors import DataError, Unreachable
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import Format
from jaxlm_data.formats.registry import data_files, formats, register_format
from jaxlm_data.inspect.files import open_any
from jaxlm_data.inspect.isolation import CannotIsolate, Died, Isolated
from jaxlm_data.io.files import Entry, File, System, file_at
from jaxlm_data.io.finding import Paths, Systems, make_absolute
from jaxlm_data.log import progress
from jaxlm_data.rows.base import columns_of
from jaxlm_data.rows.columns import sides_in
from jaxlm_data.rows.samples import Samples
from jaxlm_data.urls import redact

_STRETCH = 1 << 22
# One native call may take this many CPU seconds, and one more for so many bytes of its file. The
# slowest decompressors would get through the whole file in that time.
_LEAST_ALLOWANCE, _BYTES_A_SECOND = 5, 4e6

_Options = dict[str, Any]
_Listed = dict[str, Any]  # a file's entry in its manifest


def verify(paths: Paths, *, vocab_size: int | None = None, **options: Any) -> list[str]:
    """Reads every token of some files, and returns a message for each file that is missing or
    damaged. An empty list means that all are sound.

    It checks the checksums of a folder that `prepare` or `write` made, the structure of each file,
    and the range of the token ids. Files that may be damaged are read in another process, so one
    that makes a library crash or hang is reported like any other.

    >>> _ = jd.prepare([{"text": "Hello"}], "web", "bytes")
    >>> jd.verify("web")
    []
    >>> jd.verify("web", vocab_size=200)  # doctest: +ELLIPSIS
    ['...h5 holds id 256, outside 0 to 199. Check the tokenizer and dtype.']

    Args:
        paths: A file, folder, glob or URL, or a list of these, with a corpus or ready-made rows.
        vocab_size: If given, every token id must be below it.
        **options: The keyword arguments of `Corpus`, such as `dtype`, `key` and `eos_id`.

    Raises:
        ValueError: `vocab_size` or an option has an invalid value. A bad file raises nothing.
        TypeError: An option is unknown.
        ImportError: The format or the URL needs an extra that is not installed.
    """
    limit = 2**31 if vocab_size is None else integer("vocab_size", vocab_size, 1)
    with contextlib.suppress(DataError):
        Corpus([], **options)  # checks the options, so that any later error is a file's
    paths = list(paths) if isinstance(paths, Iterator) else paths
    systems = Systems(options.get("storage_options"))
    finder = _TolerantFinder(systems, ignored_names(options.get("ignore")))
    try:
        files = finder.files(paths)
    except DataError as error:
        return [*finder.faults, str(error)]
    options["storage_options"] = systems.options  # with the signatures of side files
    problems: dict[str, str] = {}
    try:
        fault = _read_all(finder, files, make_absolute(paths), limit, options, problems)
    except Unreachable as error:  # each further file would wait as long
        fault = f"{error} The remaining files were not verified."
    faults = [*finder.faults, *problems.values()]
    if fault and not any(path in fault for path in problems):
        faults.append(fault)
    return list(dict.fromkeys(faults))


def _read_all(
    finder: _TolerantFinder,
    files: Sequence[File],
    paths: list[str],
    limit: int,
    options: _Options,
    problems: dict[str, str],
) -> str | None:
    """Adds each file's fault to `problems`, and returns that of the set as a whole."""
    ignore = [*finder.ignore, *(path.lstrip("/") for path in finder.damaged_indexes)]
    groups, unopened = _listed_files(finder, files), set[str]()
    with (
        progress("Verifying", len(groups) + len(files), "file") as bar,
        _empty_cache(options.get("cache")) as scratch,
        contextlib.closing(
            _GuardedReader(limit, options, {"cache": scratch, "ignore": ignore})
        ) as guarded,
    ):
        for group in groups:
            for path, listed in group.items():
                if fault := _checksum_fault(finder.systems, path, listed):
                    problems[path] = fault
                    unopened |= group.keys()
            bar.update()
        # Starting a process would be most of the work for a small folder of ours.
        reader = guarded.here if finder.are_all_checksummed(files) else guarded
        for file in files:
            if file.path not in unopened and (fault := reader.file_fault(file)):
                problems[file.path] = fault
            bar.update()
        return reader.set_fault(paths, may_open=not (finder.faults or problems))


class _TolerantFinder(CorpusFinder):
    """Goes on past a path that is missing, and past a damaged manifest or index of a folder."""

    def __init__(self, systems: Systems, ignore: Sequence[str]) -> None:
        super().__init__(systems, whole=False, ignore=ignore)
        self.faults: list[str] = []
        self.damaged_indexes: list[str] = []  # which must not hide the faults of their shards
        self._has_strays = False

    def _note(self, error: DataError) -> None:
        if isinstance(error, Unreachable):
            raise error
        self.faults.append(str(error))

    def find(self, paths: Paths) -> list[list[File]]:
        found = []
        for name in make_absolute(paths):
            try:
                found += super().find(name)
            except DataError as error:
                self._note(error)
        return found

    def manifest_beside(self, file: File) -> manifest.Manifest | None:
        try:
            return super().manifest_beside(file)
        except DataError as error:
            self._note(error)
            return None

    def in_folder(self, system: System, folder: str, listing: Sequence[Entry]) -> list[str]:
        paths = self.not_ignored(entry.path for entry in listing if not entry.is_folder)
        try:
            chosen = super().in_folder(system, folder, listing)
        except DataError as error:
            chosen = data_files(folder, paths) or data_files(folder, paths, last_resort=True)
            chosen = chosen or list(filter(manifest.SHARD.fullmatch, paths))
            if not chosen or folder in self.manifests:  # then nothing in it can be read
                raise
            self._note(error)
            self.damaged_indexes += [p for p in {*paths} - {*chosen} if str(error).startswith(p)]
        if listed := self.manifests.get(folder):
            known = {manifest.NAME, *manifest.entries(listed, assets=True)}
            self._has_strays |= not known.issuperset(map(posixpath.basename, paths))
        return chosen

    def are_all_checksummed(self, files: Sequence[File]) -> bool:
        """Whether nothing will be opened but what a manifest vouches for, with a checksum of its
        own. A file that matches such a manifest is the very one that we wrote."""
        folders = {posixpath.dirname(file.path) for file in files}
        sealed = {folder for folder, listed in self.manifests.items() if "checksum" in listed}
        return not self._has_strays and folders <= sealed & self.folders


def _listed_files(finder: CorpusFinder, files: Sequence[File]) -> list[dict[str, _Listed]]:
    """Returns the manifests' entries by path, for the files of one shard at a time."""
    named, groups = {file.path for file in files}, []
    for folder, listed in finder.manifests.items():
        shards = (shard["files"] for shard in listed["shards"])
        for entries in (*shards, *([asset] for asset in listed["assets"])):
            group = {f"{folder}/{e['name']}": e for e in entries}
            if folder in finder.folders or not named.isdisjoint(group):
                groups.append(group)
    return groups


def _checksum_fault(systems: Systems, path: str, listed: _Listed) -> str | None:
    try:
        file = file_at(systems(path), path)
        if file is None:
            fault = "is missing"
        elif file.size != listed["bytes"]:
            fault = f"has {file.size} bytes, not the manifest's {listed['bytes']}"
        elif file.digest() != listed["sha256"]:
            fault = "does not match the manifest's checksum"
        else:
            return None
    except Unreachable:
        raise
    except DataError as error:  # the file itself may be sound
        return str(error)
    return f"{path} {fault}. {manifest.remedy_for(listed, is_missing=file is None)}"


def _empty_cache(given: cache.Folder) -> tempfile.TemporaryDirectory[str]:
    """What was cached of a file before it decayed would be read in its place."""
    home = cache.local_folder(given)
    with contextlib.suppress(OSError):
        os.makedirs(home, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="verify-", dir=home, ignore_cleanup_errors=True)
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


class _Reader:
    """Reads in the process that it is in. Each method returns a message, or None if all is well.

    Args:
        for_one: The options that differ when a file is read by itself.
    """

    def __init__(self, limit: int, options: _Options, for_one: _Options) -> None:
        self._limit, self._options, self._for_one = limit, options, for_one
        self._systems = Systems(options["storage_options"])

    def file_fault(self, file: File) -> str | None:
        try:
            # As a `File`, so that no manifest is read again.
            for ids in _ids(open_any(file, **self._options | self._for_one)):
                if ids.size and not 0 <= ids.min() <= ids.max() < self._limit:
                    worst = ids.min() if ids.min() < 0 else ids.max()
                    return (
                        f"{file.path} holds id {worst}, outside 0 to {self._limit - 1}. Check the "
                        "tokenizer and dtype."
                    )
        except (ImportError, Unreachable):
            raise
        except DataError as error:
            is_named = posixpath.dirname(file.path) in str(error)  # it may be about a side file
            return str(error) if is_named else f"{file.path}: {error}"
        except Exception as error:  # libraries raise all kinds on damage, even `MemoryError`
            return _unreadable(file, f"raised {redact(repr(error)):.200}")
        return None

    def path_fault(self, path: str) -> str | None:
        """As `file_fault`, but raises `CannotIsolate` if only the caller's process has the file,
        as it has those of `memory://`, or of a protocol that it registered."""
        try:
            file = file_at(self._systems(path), path)
        except Unreachable:
            raise
        except (ValueError, ImportError):
            file = None
        if file is None:
            raise CannotIsolate(path)
        return self.file_fault(file)

    def set_fault(self, paths: list[str], may_open: bool) -> str | None:
        """Finds what is wrong with the set as a whole; without opening it, only by the names."""
        try:
            if may_open:
                open_any(paths, **self._options)
            else:
                ignore = ignored_names(self._options.get("ignore"))
                CorpusFinder(self._systems, ignore=ignore).files(paths)
        except DataError as error:
            return str(error)
        return None


class _GuardedReader:
    """As `_Reader`, but in another process, wherever that can have the formats and the options."""

    def __init__(self, limit: int, options: _Options, for_one: _Options) -> None:
        self.here = _Reader(limit, options, for_one)
        kinds = [type(format) for format in reversed(formats().values())]
        settings = sys.modules["fsspec"].config.conf if "fsspec" in sys.modules else {}
        make = functools.partial(_make_reader, kinds, settings, limit, options, for_one)
        self._there, self._read_here = Isolated(make), False

    def file_fault(self, file: File) -> str | None:
        try:
            allowance = _LEAST_ALLOWANCE + file.size / _BYTES_A_SECOND
            return self._there.call(allowance, "path_fault", file.path)
        except Died as death:
            return _unreadable(file, str(death))
        except CannotIsolate:
            self._read_here = True
            return self.here.file_fault(file)

    def set_fault(self, paths: list[str], may_open: bool) -> str | None:
        try:
            if not self._read_here:
                return self._there.call(None, "set_fault", paths, may_open)
        except Died as death:
            return f"A file in {redact(paths[0])} cannot be read: its reader {death}. Restore it."
        except CannotIsolate:
            pass
        return self.here.set_fault(paths, may_open)

    def close(self) -> None:
        self._there.close()


def _make_reader(kinds: list[type[Format]], settings: Mapping[str, Any], *given: Any) -> _Reader:
    """Runs in the other process, which knows nothing of what the caller has registered or set."""
    for kind in kinds:
        register_format(kind)
    if settings:
        import fsspec

        fsspec.config.conf.update(settings)
    return _Reader(*given)


def _unreadable(file: File, how: str) -> str:
    """Also names the files that differ only in their suffix, since the fault may be the index's."""
    stem, paths = posixpath.splitext(file.path)[0], set()
    with contextlib.suppress(DataError):
        (listing,) = file.system.list_many([posixpath.dirname(file.path)])
        paths = {e.path for e in listing or () if posixpath.splitext(e.path)[0] == stem}
    names = " or ".join([file.path, *sorted(paths - {file.path})])
    return f"{names} is damaged: its reader {how}. Restore it."


def _ids(opened: Corpus | Samples) -> Iterator[Array]:
    if isinstance(opened, Corpus):
        if opened.stores_documents:
            collections.deque(opened.store.document_ends(opened.store.shards[0]), 0)
        for start in range(0, len(opened), _STRETCH):
            columns = {n: opened.read(n, slice(start, start + _STRETCH)) for n in opened.columns}
            yield columns["tokens"]
        return
    step = max(1, _STRETCH // sum(map(math.prod, opened.shapes.values())))
    for rows in map(opened.take, in_chunks(0, len(opened), step)):
        yield from (rows[f"{side}tokens"] for side in sides_in(columns_of(opened)))
        if "targets" in rows and "mask" in rows:
            yield rows["targets"][rows["mask"] != 0]
