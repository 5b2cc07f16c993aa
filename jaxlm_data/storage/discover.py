"""From the user's paths to a list of files, each with its format."""

import dataclasses
import itertools
import os
import posixpath
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxlm_data.errors import DataError
from jaxlm_data.storage import manifest
from jaxlm_data.storage.files import LOCAL, File, System

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

_OF_N = re.compile(r"(.*\D)(\d+)-of-(\d+)(\D*|\.h(?:df)?5)")
# In a folder, the first of these kinds that is present is the data, and the rest are strays.
_KINDS = {
    "hdf5": re.compile(r".*\.(h5|hdf5)", re.IGNORECASE),
    "array_record": re.compile(r".*\.array_?record(-\d+-of-\d+)?"),
    "flat": re.compile(r".*\.(bin|npy|ds)"),
}


@dataclasses.dataclass
class Found:
    files: list[File]
    manifests: dict[str, dict[str, Any]]  # by folder
    whole_folders: set[str]  # folders that were named whole, and have a manifest
    unmarked: set[str]  # those that have none


class Systems:
    """Gives the file system of each path."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = options
        self._remote: dict[str, System] = {}

    def __call__(self, path: str) -> System:
        protocol, is_url, _ = path.partition("://")
        if is_url and protocol not in self._remote:
            from jaxlm_data.storage.remote import Remote

            self._remote[protocol] = Remote(protocol, self.options)
        return self._remote[protocol] if is_url else LOCAL


def normalised(paths: Paths) -> list[str]:
    """Returns absolute paths and URLs, so that a change of directory changes nothing."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    names = [os.fspath(path).removeprefix("file://") for path in given]
    return [n.rstrip("/") if "://" in n else os.path.abspath(os.path.expanduser(n)) for n in names]


def path_order(path: str) -> list[str]:
    return path.split("/")


def format_of(file: File, probe: Any) -> str:
    """Tells a file's format from its name, else from its first bytes."""
    kind = _kind(file.path)
    if kind == "flat" or (kind is None and probe.dtype):
        indexed = file.path.endswith(".bin") and probe.beside(file, f"{file.path[:-4]}.idx")
        return "megatron" if indexed else "flat"
    if kind is None:
        head = file.head(8)
        magic = {b"\x83\xafp\xd1\r\x88J?": "array_record", b"\x93NUMPY": "flat"}
        return magic.get(head) or magic.get(head[:6]) or "hdf5"
    return kind


def _kind(path: str) -> str | None:
    name = posixpath.basename(path)
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(name)), None)


def find(paths: Paths, sort: bool, systems: Systems, whole: bool = True) -> Found:
    """Expands files, folders, globs and Megatron prefixes. `whole` refuses incomplete sets."""
    found, names = Found([], {}, set(), set()), normalised(paths)
    if not names:
        raise DataError("There are no files: the list of paths is empty.")
    for name in names:
        found.files += _expand(systems(name), name, found, whole)
    if sort:
        found.files.sort(key=lambda file: path_order(file.path))
    seen: set[str] = set()
    for file in found.files:
        if file.path in seen:
            raise DataError(f"{file.path} is named twice. To see data twice, use repeat().")
        seen.add(file.path)
    for folder, system in {posixpath.dirname(f.path): f.system for f in found.files}.items():
        if folder not in found.manifests and (listed := manifest.read(system, folder)):
            found.manifests[folder] = listed
    return found


def _expand(system: System, name: str, found: Found, whole: bool) -> list[File]:
    if stamp := system.stamp(name):
        if not name.endswith(".idx"):
            return [File(system, name, stamp)]
        return [_existing(system, _data_of(name), f"The index {name} needs it.")]
    if (listing := system.list(name)) is not None:
        return _folder(system, name, listing, found, whole)
    if stamp := system.stamp(f"{name}.bin"):
        return [File(system, f"{name}.bin", stamp)]
    if not re.search(r"[*?[]", name):
        raise DataError(f"{name} does not exist. Give a file, a folder or a glob.")
    files, loose = [], []
    for match in sorted(system.glob(name), key=path_order):
        if (listing := system.list(match)) is not None:
            files += _folder(system, match, listing, found, whole) if "**" not in name else []
        else:
            loose.append(match)
    for folder in dict.fromkeys(map(posixpath.dirname, loose)) if whole else ():
        _check_ours(system, folder)
    if loose:
        chosen = _data_files(name, loose) or sorted(loose, key=path_order)
        if whole:
            check_sets(chosen, name)
        files += [_existing(system, path, "Restore it.") for path in chosen]
    if not files:
        raise DataError(f"No files match {name}. Check the pattern.")
    return files


def _folder(
    system: System, folder: str, listing: Sequence[str], found: Found, whole: bool
) -> list[File]:
    if listed := _check_ours(system, folder) if whole else manifest.read(system, folder):
        found.manifests[folder] = listed
        found.whole_folders.add(folder)
        chosen = [f"{folder}/{shard['files'][0]['name']}" for shard in listed["shards"]]
        if listed["files"] not in _KINDS:
            raise DataError(f"{folder} holds rows exported as text, which are not read back.")
        unlisted = {path for path in _visible(listing) if _kind(path)} - set(chosen)
        if unlisted:
            warnings.warn(
                f"{min(unlisted)} is not in the folder's {manifest.NAME}, and is not read. "
                "Put new shards in a folder of their own.",
                stacklevel=2,
            )
    else:
        found.unmarked.add(folder)
        chosen = _data_files(folder, listing)
        if not chosen:
            raise DataError(
                f"{folder} holds no files of tokens (.h5, .hdf5, .array_record, .bin, .npy, .ds). "
                "Subfolders are not searched: name them, or use a glob."
            )
        if whole:
            check_sets(chosen, folder)
    return [_existing(system, p, "Restore it.") for p in chosen if whole or system.stamp(p)]


def _visible(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not posixpath.basename(path).startswith(".")]


def _data_of(index: str) -> str:
    return f"{index[:-4]}.bin"


def _data_files(where: str, paths: Sequence[str]) -> list[str]:
    by_kind: dict[str | None, set[str]] = {}
    for path in _visible(paths):
        path = _data_of(path) if path.endswith(".idx") else path
        by_kind.setdefault(_kind(path), set()).add(path)
    if "hdf5" in by_kind and "array_record" in by_kind:
        raise DataError(f"{where} holds both HDF5 and ArrayRecord files. Choose one with a glob.")
    chosen = next((by_kind[kind] for kind in _KINDS if kind in by_kind), set())
    indexed = {f"{path[:-4]}.bin" for path in paths if path.endswith(".idx")} & chosen
    if indexed or any(path.endswith(".ds") for path in chosen):  # then .npy are their caches
        chosen = {path for path in chosen if not path.endswith(".npy")}
    if (
        "flat" in by_kind
        and len(suffixes := {p.rpartition(".")[2] for p in chosen & by_kind["flat"]}) > 1
    ):
        raise DataError(f"{where} holds files of kinds {sorted(suffixes)}. Choose one with a glob.")
    return sorted(chosen, key=path_order)


def _existing(system: System, path: str, remedy: str) -> File:
    stamp = system.stamp(path)
    if stamp is None:
        raise DataError(f"{path} is missing. {remedy}")
    return File(system, path, stamp)


def _check_ours(system: System, folder: str) -> dict[str, Any] | None:
    """Returns the manifest of a folder of ours, if the folder is finished and whole."""
    listed = manifest.read(system, folder)
    if listed is None:
        if system.stamp(f"{folder}/{manifest.JOB}/job.json"):
            raise manifest.unfinished(folder)
        return None
    remedy = "Restore it, or run the command that wrote the folder again."
    for name, (size, _) in manifest.files(listed).items():
        file = _existing(system, f"{folder}/{name}", f"{manifest.NAME} lists it. {remedy}")
        if file.size != size:
            state = "truncated" if file.size < size else "changed"
            raise DataError(f"{file.path} is {state}: {file.size} bytes, not {size}. {remedy}")
    return listed


def check_sets(paths: Sequence[str], pattern: str) -> None:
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
