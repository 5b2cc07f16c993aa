"""From the user's files, folders, globs and URLs to a list of files, for corpora and text alike.

A file that is silently missed, or found twice, changes what a model learns. So the globs here are
our own, and fail when a listing fails, where Python's and fsspec's leave that folder out. A file
that links give several names counts once, and what a folder or a glob finds must be one whole set
(file_sets.py). `Finder` does all this, and a subclass says which files are data.
"""

import contextlib
import copy
import fnmatch
import io
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxlm_data.checks import is_ignored_file
from jaxlm_data.errors import DataError, Forbidden, Unreachable
from jaxlm_data.io import file_sets
from jaxlm_data.io.files import LOCAL, Entry, File, FileStream, System, file_at, require_file
from jaxlm_data.urls import Credentials, is_in_archive, redact, without_cache, without_query

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
StorageOptions = Mapping[str, Any] | None

_CREDENTIALS = "url_credentials"  # the storage option that takes them to other processes
_READ_AHEAD = 1 << 22  # bytes, so that a file of settings takes one request
_WILDCARD = re.compile(r"[*?[]")
_SUFFIX = re.compile(r"\.[A-Za-z][^./]*$")  # of a file, unlike the ".7" of "dolma-v1.7"
_NOT_A_PATH = re.compile(r"[?#:]")  # such as an index page's links that sort it


class Systems:
    """Gives the file system of each path.

    Attributes:
        options: The storage options, with all that another process needs to open the same paths.
    """

    def __init__(self, options: StorageOptions = None) -> None:
        self._given = dict(options or {})
        self.credentials: Credentials = copy.deepcopy(self._given.pop(_CREDENTIALS, Credentials()))
        self._remote: dict[str, System] = {}

    @property
    def options(self) -> StorageOptions:
        if self.credentials == Credentials():
            return self._given or None
        return {**self._given, _CREDENTIALS: self.credentials}

    def __call__(self, path: str) -> System:
        protocols, is_url, _ = path.partition("://")
        if not is_url:
            return LOCAL
        if is_in_archive(path):
            raise DataError(
                f"{redact(path)} lies in an archive, which is not read in place. Unpack it."
            )
        if protocols not in self._remote:
            self._remote[protocols] = self._open(*protocols.split("::"))
        return self._remote[protocols]

    def look_ahead(self, paths: Iterable[str], folders: Iterable[str] = ()) -> None:
        """As `System.look_ahead`, for paths of any systems."""
        asked: dict[System, tuple[list[str], list[str]]] = {}
        for kind, some in enumerate((paths, folders)):
            for path in some:
                if "://" in path:
                    asked.setdefault(self(path), ([], []))[kind].append(path)
        for system, questions in asked.items():
            system.look_ahead(*questions)

    def store_options(self, *chain: str) -> dict[str, Any]:
        """Returns the options for the last protocol of a chain such as "simplecache", "s3".

        They may be given as they are, or under that protocol's name as fsspec has them.
        """
        flat = {k: v for k, v in self._given.items() if k not in (*chain, "cache_storage")}
        return flat | self._given.get(chain[-1], {})

    def _open(self, *chain: str) -> System:
        from jaxlm_data.io.remote.disk_cache import CACHES, DiskCached
        from jaxlm_data.io.remote.system import Remote

        *caches, protocol = chain
        if not caches:
            return Remote(protocol, self._given, self.credentials)
        if len(caches) > 1 or caches[0] not in CACHES:
            raise DataError(f"A chained URL must begin with one of {CACHES}, not {caches}.")
        for_cache = {key: value for key, value in self._given.items() if key == "cache_storage"}
        inner = Remote(protocol, self.store_options(*chain), self.credentials)
        return DiskCached(
            caches[0], inner, for_cache | self._given.get(caches[0], {}), self.credentials
        )


def make_absolute(paths: Paths) -> list[str]:
    """Returns absolute paths and URLs, so that a change of directory changes nothing."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    names = [os.fspath(path).removeprefix("file://") for path in given]
    return [_absolute(name) for name in names]


def _absolute(name: str) -> str:
    if re.match(r"https?:/[^/]", name):
        raise TypeError("A URL was given as a Path, which drops one of its slashes. Give a string.")
    if "://" not in name:
        return os.path.abspath(os.path.expanduser(name))
    return name if without_query(name) != name else name.rstrip("/")


def resolve_path(path: str, root: str) -> str:
    """Takes a relative path from `root`, which may be a URL. Any other path stays as it is."""
    if "://" in path:
        return path
    if "://" not in root or os.path.isabs(path := os.path.expanduser(path)):
        return os.path.join(root, os.path.expanduser(path))
    protocol, _, folder = root.partition("://")
    top, _, folder = folder.partition("/")
    inside = posixpath.normpath(posixpath.join(folder, path))  # to a store, ".." is a name
    if inside.partition("/")[0] == "..":
        raise ValueError(
            f"{path} leads out of {redact(f'{protocol}://{top}')}. Correct it, or give a whole URL."
        )
    return f"{protocol}://{top}" + ("" if inside == "." else f"/{inside}")


def folder_of(path: str) -> str:
    """Returns the absolute folder of a file. That of a URL keeps its login, but not its query."""
    return posixpath.dirname(without_query(make_absolute(path)[0]))


def look_up(path: PathLike, options: StorageOptions = None) -> tuple[System, str]:
    """Returns the system of one path or URL, and its name there, which has no secrets."""
    systems = Systems(options)
    (name,) = systems.credentials.take_from(make_absolute([path]))
    return systems(name), name


def is_file(path: str, options: StorageOptions = None) -> bool:
    """As `os.path.isfile`, for URLs too. It is False also where a store will not say."""
    if "://" not in path:
        return os.path.isfile(path)
    return _is_file_in(*look_up(path, options))


def exists(path: str) -> bool:
    """As `is_file`, but for a folder too."""
    if "://" not in path:
        return os.path.exists(path)
    system, name = look_up(path)
    try:
        return _is_file_in(system, name) or bool(system.list_many([name])[0])
    except Forbidden:
        return False


def _is_file_in(system: System, name: str) -> bool:
    try:
        return file_at(system, name, may_be_folder=True) is not None
    except Forbidden:
        return False


def open_binary(path: str, options: StorageOptions = None) -> io.BufferedReader:
    """As `open(path, "rb")`, for URLs too."""
    if "://" not in path:
        return open(path, "rb")
    file = require_file(*look_up(path, options), "Check the URL.")
    return io.BufferedReader(FileStream(file), _READ_AHEAD)


def path_order(path: str) -> list[str]:
    """The sort key that orders paths as `pathlib` does, folder by folder."""
    return path.split("/")


class Finder:
    """Expands paths. A subclass says which of the files in a folder or a glob are wanted.

    Attributes:
        ignored: The files that were passed over because `ignore` names them.
    """

    def __init__(self, systems: Systems, whole: bool = True, ignore: Sequence[str] = ()) -> None:
        self.systems, self.ignore = systems, ignore
        self.whole = whole  # False finds what there is, whether or not it is one whole set
        self.ignored: set[str] = set()

    def not_ignored(self, paths: Iterable[str]) -> list[str]:
        paths = list(paths)
        if self.ignore:
            self.ignored.update(path for path in paths if is_ignored_file(path, self.ignore))
        return [path for path in paths if path not in self.ignored]

    def in_folder(self, system: System, folder: str, listing: Sequence[Entry]) -> list[str]:
        """Returns the wanted files of a folder."""
        raise NotImplementedError

    def has_manifest(self, system: System, folder: str) -> bool:
        """Whether a folder says itself which files it has."""
        return False

    def is_one_set(self, name: str) -> bool:
        """Whether the wanted files of a folder are known to be just the data of one whole set."""
        return False

    def among(self, system: System, pattern: str, matches: list[str]) -> list[str]:
        """Returns the wanted files among a glob's matches."""
        return file_sets.without_metadata(matches)

    def stands_for(self, name: str, is_file: bool) -> str | None:
        """Returns the data file that a name means instead, as a Megatron prefix or index does."""
        return None

    def require(self, system: System, path: str) -> File:
        """Opens one of the wanted files of a folder or a glob."""
        return require_file(system, path, "Restore it.")

    def find(self, paths: Paths) -> list[list[File]]:
        """Returns the files of each path."""
        names = self.systems.credentials.take_from(make_absolute(paths))
        if not names:
            raise DataError("There are no files: the list of paths is empty.")
        self._look_ahead([name for name in names if "://" in name])
        found = [self._files_of(self.systems(name), name) for name in names]
        if self.whole and not any(found):
            raise DataError(f"There are no files: ignore names {names[0]}. Take it out of ignore.")
        return found

    def _look_ahead(self, urls: list[str]) -> None:
        """Asks at once what `_files_of` will ask of each URL in turn."""
        if len(urls) < 2:
            return
        self.systems.look_ahead(urls)
        is_file = {url: self._is_file(url) for url in urls}
        meant = filter(None, itertools.starmap(self.stands_for, is_file.items()))
        self.systems.look_ahead(meant, [url for url in urls if not is_file[url]])

    def _is_file(self, url: str) -> bool:
        try:
            return bool(self.systems(url).stamp(url, may_be_folder=True))
        except Unreachable:
            raise
        except DataError:  # which `_files_of` will meet again
            return False

    def _files_of(self, system: System, name: str) -> list[File]:
        """Tries a name as a file, as a folder, as a prefix and as a glob, in that order."""
        is_signed = without_cache(name) in self.systems.credentials.signed
        # A store that serves a folder's files may answer anything for the folder itself.
        may_hide_folder = not (system.local or is_signed)
        refused = None
        try:
            file = file_at(system, name, may_be_folder=True)
        except DataError as failure:
            if not may_hide_folder or isinstance(failure, Unreachable):
                raise
            if not isinstance(failure, Forbidden):
                return self._files_without_listing(system, name, failure)
            file, refused = None, failure
        may_mark_folder = may_hide_folder and file and not file.size and not _SUFFIX.search(name)
        if file and not (may_mark_folder and self.has_manifest(system, name)):
            if not self.not_ignored([name]):
                return []
            other = self.stands_for(name, is_file=True)
            return [require_file(system, other, f"{name} needs it.") if other else file]
        try:
            (listing,) = ([],) if file else system.list_many([name])
        except DataError as failure:
            if not may_hide_folder or isinstance(failure, Unreachable):
                raise
            return self._files_without_listing(system, name, failure)
        if listing is not None:
            paths = self.in_folder(system, name, listing)
        elif file := self.file_meant(system, name):
            return [file]
        elif _WILDCARD.search(name):
            paths = self._matches(system, name)
        elif may_hide_folder and self.has_manifest(system, name):
            paths = self.in_folder(system, name, [])
        elif refused:
            raise refused
        elif system.local and os.path.exists(name):
            raise DataError(f"{name} is not a regular file. Save its content to one first.")
        else:
            raise DataError(f"{name} does not exist. Give a file, a folder or a glob.")
        if not paths:
            also = " and ignore" if self.ignored else ""
            raise DataError(f"No files match {name}. Check the path{also}.")
        system.look_ahead(paths)
        if not self.whole:
            return _without_repeats([file for path in paths if (file := file_at(system, path))])
        files = [self.require(system, path) for path in paths]
        if self.is_one_set(name):
            return files
        files = _without_repeats(files)
        file_sets.check_together(system, name, [f.path for f in files], self.ignore, self.ignored)
        return files

    def file_meant(self, system: System, name: str) -> File | None:
        """Returns the file that a name such as a Megatron prefix stands for."""
        other = self.stands_for(name, is_file=False)
        with contextlib.suppress(Forbidden):  # the caller raises unless the name means something
            return file_at(system, other) if other else None
        return None

    def _files_without_listing(self, system: System, name: str, failure: DataError) -> list[File]:
        """A folder with a manifest, and a Megatron prefix, need no listing or index page."""
        try:
            paths = self.in_folder(system, name, [])
        except DataError as error:
            if isinstance(error, Unreachable) or self.has_manifest(system, name):
                raise
            if isinstance(failure, Forbidden) and (file := self.file_meant(system, name)):
                return [file]
            raise failure from failure.__cause__
        return [self.require(system, path) for path in paths]

    def _matches(self, system: System, pattern: str) -> list[str]:
        """Returns the wanted files of a glob, with those in the folders that it matches."""
        matches = sorted(glob_matches(system, pattern), key=lambda e: path_order(e.path))
        folders: list[str] = []
        loose: list[str] = []
        for match in matches:
            if not is_folder(system, match):
                loose.append(match.path)
            elif "**" not in pattern:  # which matches the folder's files itself
                folders.append(match.path)
        in_folders, loose = [], self.not_ignored(loose)
        for folder, listing in zip(folders, system.list_many(folders), strict=True):
            if listing is None:
                raise _missing_listing(folder)
            in_folders += self.in_folder(system, folder, listing)
        if in_folders or file_sets.without_metadata(loose):
            loose = self.among(system, pattern, loose)
        return list(dict.fromkeys(in_folders + loose))


def glob_matches(system: System, pattern: str) -> list[Entry]:
    """Returns the files and folders that a pattern matches. `**` is any number of folders."""
    parts = pattern.split("/")
    first = next(i for i, part in enumerate(parts) if _WILDCARD.search(part))
    (entries,) = system.list_many(["/".join(parts[:first]) or "/"])
    found, steps = list(entries or ()), parts[first:]
    for i, step in enumerate(steps, 1):
        if step == "**":
            found = walk(system, found)
        else:
            found = _matching(found, step)
            found = found if i == len(steps) else _list_folders(system, found)
    return _matching(found, "*") if steps[-1] == "**" else found


def walk(system: System, entries: Sequence[Entry]) -> list[Entry]:
    """Returns some entries, and all that lies below those that are not hidden."""
    found = list(entries)
    while entries := _list_folders(system, [e for e in _matching(entries, "*") if not _is_loop(e)]):
        found += entries
    return found


def _is_loop(entry: Entry) -> bool:
    """Whether a link leads to a folder that the path has already passed through."""
    if not (entry.is_link and entry.is_folder):
        return False
    parts = entry.path.split("/")
    above = ("/".join(parts[:i]) or "/" for i in range(1, len(parts)))
    return posixpath.realpath(entry.path) in map(posixpath.realpath, above)


def _matching(entries: Sequence[Entry], step: str) -> list[Entry]:
    """Keeps the entries whose names fit one step of a glob. A wildcard skips hidden ones."""
    fits, found = re.compile(fnmatch.translate(step)).match, []
    for entry in entries:
        name = entry.path.rpartition("/")[2]
        is_hidden = name.startswith(".") or name == "lost+found"
        if fits(name) and (not is_hidden or step.startswith(".") or name == step):
            if entry.is_link and not _SUFFIX.search(name):
                LOCAL.stamp(entry.path)  # raises if it dangles, as a lost folder would
            found.append(entry)
    return found


def _list_folders(system: System, entries: Sequence[Entry]) -> list[Entry]:
    folders = [entry.path for entry in entries if is_folder(system, entry)]
    found: list[Entry] = []
    for folder, listing in zip(folders, system.list_many(folders), strict=True):
        if listing is None:
            raise _missing_listing(folder)
        found += listing
    return found


def is_folder(system: System, entry: Entry) -> bool:
    """Whether an entry is a folder. A web index need not say, so the server may be asked."""
    name = entry.path.rpartition("/")[2]
    if entry.is_folder or system.local or _SUFFIX.search(name) or _NOT_A_PATH.search(name):
        return entry.is_folder
    return not system.stamp(entry.path, may_be_folder=True)


def _missing_listing(folder: str) -> DataError:
    return DataError(
        f"{folder} is listed as a folder, but its own listing is missing. Try again, or name the "
        "other folders to read without it."
    )


def _without_repeats(files: list[File]) -> list[File]:
    """Keeps one name of a file that links give several.

    The real name is preferred, since its side files lie beside it.
    """
    alike: dict[object, list[File]] = {}
    for file in files:
        if status := file.status:
            alike.setdefault((status.st_dev, status.st_ino, file.size), []).append(file)
    repeats: set[File] = set()
    for twins in (twins for twins in alike.values() if len(twins) > 1):
        real = {file: os.path.realpath(file.path) for file in twins}
        numbers: dict[str, set[str | None]] = {}
        for file in sorted(twins, key=lambda f: (real[f] != f.path, path_order(f.path))):
            # Some mounts give every file one inode. And equal shards of a set may share storage.
            is_hard_link = file.status is not None and file.status.st_nlink > 1
            seen = numbers.setdefault("" if is_hard_link else real[file], set())
            number = name.number if (name := file_sets.ShardName.of(file.path)) else None
            if seen and (number is None or number in seen or None in seen):
                repeats.add(file)
            seen.add(number)
    return [file for file in files if file not in repeats]


def from_shell(words: Sequence[str], ignore: Sequence[str]) -> list[str]:
    """Holds a command's paths to the rules for a glob, if the shell may have expanded one.

    That is so if they name every file with their suffixes in their folders. Well-known metadata is
    then left out. Any other list names its files on purpose.
    """
    if len(words) < 2 or not all(map(os.path.exists, words)):
        return list(words)
    given = dict(zip(make_absolute(words), words, strict=True))
    kinds = {(os.path.dirname(path), os.path.splitext(path)[1]) for path in given}
    homes = sorted({folder for folder, _ in kinds})
    for listing in LOCAL.list_many(homes):
        for entry in listing or ():
            folder, name = os.path.split(entry.path)
            is_alike = (folder, os.path.splitext(name)[1]) in kinds and not name.startswith(".")
            if is_alike and entry.path not in given:
                return list(words)
    data = file_sets.without_metadata(list(given)) or list(given)
    ignored = {path for path in data if is_ignored_file(path, ignore)}
    if kept := [path for path in data if path not in ignored]:
        file_sets.check_together(LOCAL, os.path.commonpath(homes), kept, ignore, ignored)
    metadata = {given[path] for path in given.keys() - set(data)}
    return [word for word in words if word not in metadata]
