"""From the user's files, folders, globs and URLs to a list of files, for corpora and text alike."""

import contextlib
import copy
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxlm_data.errors import DataError, Forbidden
from jaxlm_data.io import globbing
from jaxlm_data.io.credentials import Credentials
from jaxlm_data.io.files import LOCAL, Entry, File, System, existing, file_at
from jaxlm_data.io.urls import is_in_archive, redacted, without_query

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
StorageOptions = Mapping[str, Any] | None

_CREDENTIALS = "url_credentials"  # the storage option that takes them to other processes
_OF_N = re.compile(r"(.*\D)(\d+)-of-(\d+)(\D*|\.h(?:df)?5)")
_TRAINING = re.compile(r"(?i)(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?i)(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])")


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
                f"{redacted(path)} lies in an archive, which is not read in place. Unpack it."
            )
        if protocols not in self._remote:
            self._remote[protocols] = self._open(*protocols.split("::"))
        return self._remote[protocols]

    def _open(self, *chain: str) -> System:
        """Options may be given as they are, or under their protocol's name as fsspec has them."""
        from jaxlm_data.io.kept import CACHES, Kept
        from jaxlm_data.io.remote import Remote

        *caches, protocol = chain
        if not caches:
            return Remote(protocol, self._given, self.credentials)
        if len(caches) > 1 or caches[0] not in CACHES:
            raise DataError(f"A chained URL must begin with one of {CACHES}, not {caches}.")
        flat = {key: value for key, value in self._given.items() if key not in chain}
        for_cache = {key: flat.pop(key) for key in ["cache_storage"] if key in flat}
        inner = Remote(protocol, flat | self._given.get(protocol, {}), self.credentials)
        return Kept(caches[0], inner, for_cache | self._given.get(caches[0], {}), self.credentials)


def normalised(paths: Paths) -> list[str]:
    """Returns absolute paths and URLs, so that a change of directory changes nothing."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    names = [os.fspath(path).removeprefix("file://") for path in given]
    return [_absolute(name) for name in names]


def _absolute(name: str) -> str:
    if "://" not in name:
        return os.path.abspath(os.path.expanduser(name))
    return name if without_query(name) != name else name.rstrip("/")


def resolved(path: str, root: str) -> str:
    """Takes a relative path from `root`. A URL stays as it is."""
    return path if "://" in path else os.path.join(root, os.path.expanduser(path))


def path_order(path: str) -> list[str]:
    return path.split("/")


class Finder:
    """Expands paths. A subclass says which of the files in a folder or a glob are wanted."""

    def __init__(self, systems: Systems, whole: bool = True, ignore: Sequence[str] = ()) -> None:
        self.systems, self.ignore = systems, ignore
        self.whole = whole  # False finds what there is of an incomplete set

    def in_folder(self, system: System, folder: str, listing: Sequence[Entry]) -> list[str]:
        raise NotImplementedError

    def among(self, system: System, pattern: str, matches: list[str]) -> list[str]:
        return matches

    def stands_for(self, name: str, is_file: bool) -> str | None:
        """Returns the file that a name may mean, if it is not that file's own."""
        return None

    def find(self, paths: Paths) -> list[list[File]]:
        """Returns the files of each path."""
        names = self.systems.credentials.take_from(normalised(paths))
        if not names:
            raise DataError("There are no files: the list of paths is empty.")
        return [self._files_of(self.systems(name), name) for name in names]

    def _files_of(self, system: System, name: str) -> list[File]:
        refused = None
        try:
            file = file_at(system, name, may_be_folder=True)
        except Forbidden as refusal:
            if name in self.systems.credentials.signed:
                raise
            file, refused = None, refusal
        if file:
            other = self.stands_for(name, is_file=True)
            return [existing(system, other, f"{name} needs it.") if other else file]
        try:
            (listing,) = system.list_many([name])
        except Forbidden as refusal:
            return self._unlisted(system, name, refusal)
        if listing is not None:
            paths = self.in_folder(system, name, listing)
        elif file := self._file_meant(system, name):
            return [file]
        elif refused and not globbing.WILDCARD.search(name):
            raise refused
        elif globbing.WILDCARD.search(name):
            paths = self._matches(system, name)
        elif system.local and os.path.exists(name):
            raise DataError(f"{name} is not a regular file. Save its content to one first.")
        else:
            raise DataError(f"{name} does not exist. Give a file, a folder or a glob.")
        if not paths:
            raise DataError(f"No files match {name}. Check the path.")
        if not self.whole:
            return _once_each([file for path in paths if (file := file_at(system, path))])
        _check_sets(paths, name)
        _warn_of_splits(paths, name)
        return _once_each([existing(system, path, "Restore it.") for path in paths])

    def _file_meant(self, system: System, name: str) -> File | None:
        """Returns the file that a name such as a Megatron prefix stands for."""
        other = self.stands_for(name, is_file=False)
        with contextlib.suppress(Forbidden):  # the caller raises unless the name means something
            return file_at(system, other) if other else None
        return None

    def _unlisted(self, system: System, name: str, refusal: Forbidden) -> list[File]:
        """A folder with a manifest, and a Megatron prefix, open without permission to list."""
        try:
            paths = self.in_folder(system, name, [])
        except Forbidden:
            if file := self._file_meant(system, name):
                return [file]
            raise refusal from None
        except DataError as error:
            raise refusal from error
        return [existing(system, path, "Restore it.") for path in paths]

    def _matches(self, system: System, pattern: str) -> list[str]:
        matches = sorted(globbing.matches(system, pattern), key=lambda e: path_order(e.path))
        folders: list[str] = []
        loose: list[str] = []
        for match in matches:
            if not globbing.is_folder(system, match):
                loose.append(match.path)
            elif "**" not in pattern:  # which matches the folder's files itself
                folders.append(match.path)
        in_folders = []
        for folder, listing in zip(folders, system.list_many(folders), strict=True):
            if listing is None:
                raise globbing.unlisted(folder)
            in_folders += self.in_folder(system, folder, listing)
        return list(dict.fromkeys(in_folders + self.among(system, pattern, loose)))


def _once_each(files: list[File]) -> list[File]:
    """Keeps one name of a file that links give several: its own, beside which side files lie."""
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
            number = parts[2] if (parts := _OF_N.fullmatch(file.path)) else None
            if seen and (number is None or number in seen or None in seen):
                repeats.add(file)
            seen.add(number)
    return [file for file in files if file not in repeats]


def _warn_of_splits(paths: Sequence[str], where: str) -> None:
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071  (URLs too)
    training = {path for path in paths if _TRAINING.search(path, shared)}
    held_out = {path for path in paths if _HELD_OUT.search(path, shared)} if training else set()
    if training - held_out and held_out - training:
        warnings.warn(
            f"{where} holds both training files and held-out files, such as "
            f"{min(training - held_out)} and {min(held_out - training)}, and all are read as one. "
            "Choose with a glob, or list the files.",
            stacklevel=2,
        )


def _check_sets(paths: Sequence[str], pattern: str) -> None:
    """Refuses a `-00003-of-00008` set with a gap. Sets may count from 0 or from 1."""
    if re.search(r"(\d[?*]+|\][?*]*)-of-", pattern):  # a glob that picks a part on purpose
        return
    sets: dict[tuple[str, int, str, str], set[int]] = {}
    for path in paths:
        if parts := _OF_N.fullmatch(path):
            name = (parts[1], len(parts[2]), parts[3], parts[4])
            sets.setdefault(name, set()).add(int(parts[2]))
    for (before, digits, count, after), numbers in sets.items():
        first = int(int(count) in numbers)
        gaps = (n for n in range(first, first + int(count)) if n not in numbers)
        names = [f"{before}{n:0{digits}}-of-{count}{after}" for n in itertools.islice(gaps, 20)]
        if names:
            raise DataError(
                f"{', '.join(names)}: missing from a set of {int(count)}. Restore the set, or list "
                "the files to read a part on purpose."
            )
