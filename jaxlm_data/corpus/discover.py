"""Which files make up a corpus."""

import contextlib
import fnmatch
import glob
import os
import posixpath
import warnings
from collections.abc import Iterable, Sequence

from jaxlm_data.errors import DataError, Forbidden
from jaxlm_data.formats import foreign, json_rows, manifest, mds
from jaxlm_data.formats.registry import data_files, formats
from jaxlm_data.io.files import Entry, File, System, file_at
from jaxlm_data.io.finding import Finder, PathLike, Paths, Systems, normalised, path_order


class CorpusFinder(Finder):
    """Takes a folder of ours by its manifest, and any other folder by its files' names."""

    def __init__(self, systems: Systems, whole: bool = True, ignore: Sequence[str] = ()) -> None:
        super().__init__(systems, whole, ignore)
        self.manifests: dict[str, manifest.Manifest] = {}  # by folder
        self.folders: set[str] = set()  # those that were named whole
        self._places: dict[str, list[str]] = {}  # how the files that an index lists are sorted

    def files(self, paths: Paths, sort: bool = True) -> list[File]:
        if isinstance(paths, File):  # found already, so its folder's manifest has been read
            return [paths]
        names = self.systems.credentials.take_from(normalised(_checked_paths(paths)))
        named = set(names)  # a shell's * names both an index and its data
        names = [name for name in names if self.stands_for(name, is_file=True) not in named]
        files = _without_side_files([file for found in self.find(names) for file in found])
        if sort:
            files.sort(key=lambda file: self._places.get(file.path) or path_order(file.path))
        seen: set[str] = set()
        for file in files:
            if file.path in seen:
                raise DataError(f"{file.path} is named twice. To see data twice, use repeat().")
            seen.add(file.path)
        homes = {posixpath.dirname(file.path): file.system for file in files}
        for folder, system in homes.items():
            with contextlib.suppress(Forbidden):
                if folder not in self.folders and (listed := manifest.read(system, folder)):
                    self.manifests[folder] = listed
        return files

    def stands_for(self, name: str, is_file: bool) -> str | None:
        others = (format.stands_for(name, is_file) for format in formats().values())
        return next(filter(None, others), None)

    def among(self, system: System, pattern: str, matches: list[str]) -> list[str]:
        if self.whole:
            for folder in dict.fromkeys(map(posixpath.dirname, matches)):
                manifest.read_whole(system, folder)
        if chosen := data_files(pattern, matches) or json_rows.select(system, matches):
            return chosen
        by_folder: dict[str, list[str]] = {}
        for path in data_files(pattern, matches, last_resort=True):
            by_folder.setdefault(posixpath.dirname(path), []).append(path)
        for folder, paths in by_folder.items():
            listed = self._indexed(system, folder, paths) or ()
            wanted = f"{glob.escape(folder)}/{posixpath.basename(pattern)}"
            # Mosaic's reader unpacks shards as it goes, so a folder may hold some in each form.
            chosen += [p for p in listed if fnmatch.filter(mds.both_names(p), wanted)] or paths
        return chosen or matches

    def _indexed(self, system: System, folder: str, paths: Sequence[str]) -> list[str] | None:
        """Returns the files that another tool's index of a folder lists, and notes their order."""
        for format in formats().values():
            if format.last_resort and (listed := format.listed(system, folder, paths)):
                for place, path in enumerate(listed):
                    self._places[path] = [*path_order(folder), f"{place:09}"]
                return listed
        return None

    def in_folder(self, system: System, folder: str, listing: Sequence[Entry]) -> list[str]:
        self.folders.add(folder)
        paths = [entry.path for entry in listing if not entry.is_folder]
        read = manifest.read_whole if self.whole else manifest.read
        if listed := read(system, folder):
            self.manifests[folder] = listed
            return _listed_shards(folder, listed, paths)
        if chosen := data_files(folder, paths):
            return chosen
        other = self.stands_for(folder, is_file=False)
        if other and system.stamp(other):  # Megatron names its cache folder as the prefix
            return [other]
        if chosen := json_rows.select(system, paths):
            return chosen
        if indexed := self._indexed(system, folder, paths):
            _warn_of_unlisted(folder, indexed, paths)
            return indexed
        if chosen := data_files(folder, paths, last_resort=True):
            return chosen
        raise DataError(
            f"{folder} holds no files of tokens (.h5, .hdf5, .array_record, .bin, .npy, .ds, "
            ".tfrecord, .arrow, .parquet, .mds). "
            f"Subfolders are not searched: name them, or use a glob.{_what_else(system, paths)}"
        )


def _without_side_files(files: list[File]) -> list[File]:
    paths = {file.path for file in files}
    side_files = {path for format in formats().values() for path in format.side_files(paths)}
    return [file for file in files if file.path not in side_files]


def _warn_of_unlisted(folder: str, listed: Sequence[str], paths: Sequence[str]) -> None:
    for format in formats().values():
        if format.matches(listed[0]) and (unlisted := format.select(paths) - set(listed)):
            warnings.warn(
                f"{min(unlisted)} is not in the index of {folder}, and is not read. Put new "
                "shards in a folder of their own.",
                stacklevel=2,
            )


def _checked_paths(paths: Paths) -> list[PathLike]:
    """Says what to call for data that is given in place of its files."""
    if isinstance(paths, str | os.PathLike):
        return [paths]
    kind, checked = type(paths).__name__, []
    is_table = hasattr(paths, "column_names") or hasattr(paths, "columns")
    if isinstance(paths, Iterable) and not is_table:
        for path in paths:
            if not isinstance(path, str | os.PathLike):
                kind = f"{kind} of {type(path).__name__}"
                break
            checked.append(path)
        else:
            return checked
    raise TypeError(
        f"paths must be files, folders, globs or URLs, not a {kind}. For ids in memory, call "
        "jd.Corpus.from_documents(documents), with a list of ids for each. For text or a data "
        "set, call jd.tokenize(records, tokenizer), or jd.prepare(records, out, tokenizer) to "
        "store it."
    )


def _what_else(system: System, paths: Sequence[str]) -> str:
    """Names the kind of a folder's last visible file, if it is a known one."""
    visible = [path for path in paths if not posixpath.basename(path).startswith(".")]
    try:
        if visible and (file := file_at(system, max(visible), may_be_folder=True)):
            foreign.refuse_as_tokens(file)
    except DataError as error:
        return f" {error}"
    return ""


def _listed_shards(folder: str, listed: manifest.Manifest, listing: Sequence[str]) -> list[str]:
    if listed["files"] == "tsv":
        raise DataError(
            f"{folder} holds rows exported as TSV, which are not read back. Write them "
            "again as jsonl, hdf5 or array_record."
        )
    shards = [f"{folder}/{shard['files'][0]['name']}" for shard in listed["shards"]]
    usual = [format for format in formats().values() if not format.last_resort]
    for path in sorted(set(listing) - set(shards)):
        hidden = posixpath.basename(path).startswith(".")
        if not hidden and any(format.matches(path) for format in usual):
            warnings.warn(
                f"{path} is not in the folder's {manifest.NAME}, and is not read. "
                "Put new shards in a folder of their own.",
                stacklevel=2,
            )
            break
    return shards
