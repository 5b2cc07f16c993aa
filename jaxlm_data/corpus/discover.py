"""Which files make up a corpus.

A folder holds more than its shards: indexes, masks, notes and the text that was tokenized. Those
are passed over. Any other file that may hold tokens is read or refused, so that none is lost.
"""

import contextlib
import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Sequence, Set
from typing import Any

from jaxlm_data.checks import how_to_ignore, is_ignored_file
from jaxlm_data.corpus.absent import AbsentFile
from jaxlm_data.errors import BadReply, DataError, Forbidden, Unreachable
from jaxlm_data.formats import foreign, json_rows, manifest, npy
from jaxlm_data.formats.registry import data_files, formats
from jaxlm_data.formats.tables import base, mds
from jaxlm_data.formats.tables.base import TableFormat
from jaxlm_data.io import file_sets
from jaxlm_data.io.file_sets import COMPRESSED
from jaxlm_data.io.files import Entry, File, System, file_at, require_file
from jaxlm_data.io.finding import Finder, PathLike, Paths, Systems, make_absolute, path_order
from jaxlm_data.urls import without_cache

_UNFINISHED = re.compile(r"(\.(part|partial|tmp|incomplete|crdownload)|_\.gstmp)$")
_OTHER_ARRAYS = (".npz", ".pt", ".safetensors", ".tar")
_MEGATRON_CACHE = re.compile(r".*(_idx|_index)\.npy")
_NOT_INTEGERS = re.compile(rb"\x93NUMPY.{4,6}\{'descr': '.[fcSU]", re.DOTALL)


class CorpusFinder(Finder):
    """Takes a folder of ours by its manifest, and any other folder by its files' names.

    Args:
        keeps_faults: A shard of ours that is missing or has another size raises nothing. It is
            found as an `AbsentFile`, and its error is kept in `shard_faults`.
    """

    def __init__(
        self,
        systems: Systems,
        whole: bool = True,
        ignore: Sequence[str] = (),
        keeps_faults: bool = False,
    ) -> None:
        super().__init__(systems, whole, ignore)
        self.shard_faults: dict[str, DataError] = {}  # by the path of a shard's data file
        self.checked: dict[str, File] = {}  # the data files that were held to their manifests
        self._keeps_faults = keeps_faults
        self._shards_in: dict[str, dict[str, Any]] = {}  # folders whose shards were named singly
        self.manifests: dict[str, manifest.Manifest] = {}  # by folder
        self.folders: set[str] = set()  # those that were named whole
        self._index_order: dict[str, list[str]] = {}  # sort keys of files that an index lists

    def files(self, paths: Paths, sort: bool = True) -> list[File]:
        """Returns the data files that some paths mean, and notes their folders' manifests."""
        if isinstance(paths, File):  # found already, so its folder's manifest has been read
            return [paths]
        names = self.systems.credentials.take_from(make_absolute(_as_paths(paths)))
        named = set(names)  # a shell's * names both an index and its data
        names = [name for name in names if self.stands_for(name, is_file=True) not in named]
        files = [file for found in self.find(names) for file in found]
        if not all(map(self.is_one_set, names)):
            files = _without_side_files(files)
        if sort:
            files.sort(key=lambda file: self._index_order.get(file.path) or path_order(file.path))
        seen: set[str] = set()
        for file in files:
            if file.path in seen:
                raise DataError(
                    f"{file.path} is named twice. Name it once. To see data twice, call repeat(2) "
                    "on its rows."
                )
            seen.add(file.path)
        homes = {posixpath.dirname(file.path): file for file in files}
        homes = {folder: file for folder, file in homes.items() if folder not in self.folders}
        self.systems.look_ahead(f"{folder}/{manifest.NAME}" for folder in homes)
        for folder, file in homes.items():
            if listed := self.manifest_beside(file):
                self.manifests[folder] = listed
        return files

    def _files_of(self, system: System, name: str) -> list[File]:
        """A shard of ours that is named by itself is held to the manifest, if it cannot be found or
        might be lost."""
        if not (self.whole and manifest.SHARD.fullmatch(name)):
            return super()._files_of(system, name)
        if self._keeps_faults and self.not_ignored([name]):
            self._check_named_shard(system, name)
            return (
                [AbsentFile(system, name)]
                if name in self.shard_faults
                else super()._files_of(system, name)
            )
        try:
            return super()._files_of(system, name)
        except DataError as error:
            if type(error) is DataError:
                self._check_named_shard(system, name)
            raise

    def _check_named_shard(self, system: System, path: str) -> None:
        folder, name = posixpath.split(path)
        if folder not in self._shards_in:
            listed = self.manifest_beside(AbsentFile(system, path))
            self._shards_in[folder] = manifest.shards_by_name(listed) if listed else {}
        if shard := self._shards_in[folder].get(name):
            self._check_shard(system, folder, shard)

    def _read_whole(self, system: System, folder: str) -> manifest.Manifest | None:
        """Reads any manifest of a folder, and holds the folder to it."""
        listed = manifest.read_finished(system, folder)
        shards = listed["shards"] if listed else ()
        system.look_ahead(f"{folder}/{file['name']}" for shard in shards for file in shard["files"])
        for shard in shards:
            self._check_shard(system, folder, shard)
        return listed

    def _check_shard(self, system: System, folder: str, shard: dict[str, Any]) -> None:
        try:
            file = manifest.check_shard(system, folder, shard)
            self.checked[file.path] = file
        except DataError as error:
            if not self._keeps_faults or "tokens" not in shard or isinstance(error, Unreachable):
                raise
            self.shard_faults[f"{folder}/{shard['files'][0]['name']}"] = error

    def require(self, system: System, path: str) -> File:
        if path in self.shard_faults:
            return AbsentFile(system, path)
        return self.checked.get(path) or super().require(system, path)

    def is_one_set(self, name: str) -> bool:
        return "checksum" in self.manifests.get(name, ())

    def manifest_beside(self, file: File) -> manifest.Manifest | None:
        """Returns the manifest beside a file that was named by itself, if there is one.

        A store's refusal is taken for none, except beside a shard of ours, which does have one.
        """
        folder = posixpath.dirname(file.path)
        path = f"{folder}/{manifest.NAME}"
        if is_ignored_file(path, self.ignore):
            return None
        is_ours = bool(manifest.SHARD.fullmatch(file.path))
        try:
            return manifest.read(file.system, folder, expected=is_ours)
        except Forbidden as refusal:
            is_unsigned = self.systems.credentials.lacks_signature(without_cache(path))
            if is_unsigned or not is_ours:
                return None
            remedy = how_to_ignore(manifest.NAME)
            raise Forbidden(f"{refusal} If there is no such file, {remedy}.") from None

    def not_ignored(self, paths: Iterable[str]) -> list[str]:
        """Also leaves out the side files of those that are ignored."""
        every = list(paths)
        kept = super().not_ignored(every)
        if len(kept) == len(every):
            return kept
        orphans = _side_files(set(every)) - _side_files(set(kept))
        return [path for path in kept if path not in orphans]

    def stands_for(self, name: str, is_file: bool) -> str | None:
        others = (format.stands_for(name, is_file) for format in formats().values())
        return next(filter(None, others), None)

    def has_manifest(self, system: System, folder: str) -> bool:
        try:
            stamp = system.stamp(f"{folder}/{manifest.NAME}", may_be_folder=True)
        except (Unreachable, BadReply):
            raise
        except DataError:  # the caller has a better error, about the folder itself
            return False
        return bool(stamp and manifest.read(system, folder, expected=True))

    def among(self, system: System, pattern: str, matches: list[str]) -> list[str]:
        for folder, paths in _by_folder(matches).items() if self.whole else ():
            if listed := self._read_whole(system, folder):
                self._refuse_unlisted(system, folder, listed, paths)
                gone = [path for path in self.shard_faults if posixpath.dirname(path) == folder]
                gone = fnmatch.filter(gone, f"*/{posixpath.basename(pattern)}")
                matches = matches + [path for path in gone if path not in paths]
        chosen = self.not_ignored(self._data_among_matches(system, pattern, matches))
        if not chosen:  # files of any name are told by their content
            return file_sets.without_metadata(matches)
        self._refuse_unread(system, pattern, matches, chosen)
        return chosen

    def _data_among_matches(self, system: System, pattern: str, matches: list[str]) -> list[str]:
        if chosen := data_files(pattern, matches) or json_rows.select(system, matches):
            return chosen
        for folder, paths in _by_folder(data_files(pattern, matches, last_resort=True)).items():
            listed = self._listed_by_index(system, folder, paths) or ()
            wanted = f"{glob.escape(folder)}/{posixpath.basename(pattern)}"
            # Mosaic's reader unpacks shards as it goes, so a folder may hold some in each form.
            chosen += [p for p in listed if fnmatch.filter(mds.both_names(p), wanted)] or paths
        return chosen

    def _listed_by_index(
        self, system: System, folder: str, paths: Sequence[str]
    ) -> list[str] | None:
        """Returns the files that another tool's index of a folder lists, and notes their order."""
        for format in formats().values():
            if format.last_resort and (listed := format.listed(system, folder, paths)):
                for place, path in enumerate(listed):
                    self._index_order[path] = [*path_order(folder), f"{place:09}"]
                return listed
        return None

    def in_folder(self, system: System, folder: str, listing: Sequence[Entry]) -> list[str]:
        self.folders.add(folder)
        paths = self.not_ignored(entry.path for entry in listing if not entry.is_folder)
        read = self._read_whole if self.whole else manifest.read
        if listed := read(system, folder):
            self.manifests[folder] = listed
            self._refuse_unlisted(system, folder, listed, paths)
            return self.not_ignored(_listed_shards(folder, listed))
        chosen = self.not_ignored(self._data_in_folder(system, folder, paths))
        if not chosen and not any(entry.path in self.ignored for entry in listing):
            file_sets.refuse_other_stores([entry.path for entry in listing])
            raise DataError(
                f"{folder} holds no files of tokens (.h5, .hdf5, .array_record, .bin, .npy, .ds, "
                ".tfrecord, .arrow, .parquet, .mds). "
                "Subfolders are not searched: name them, or use a glob."
                f"{_hint_from_contents(system, paths)}"
            )
        if f"{folder}/{manifest.NAME}" in paths and any(map(manifest.SHARD.fullmatch, chosen)):
            manifest.read(system, folder, expected=True)  # which raises if it is garbled
        if chosen:
            self._refuse_unread(system, folder, paths, chosen)
        return chosen

    def _data_in_folder(self, system: System, folder: str, paths: list[str]) -> list[str]:
        if chosen := data_files(folder, paths):
            return chosen
        if file := self.file_meant(system, folder):  # Megatron names its cache folder as the prefix
            return [file.path]
        return (
            json_rows.select(system, file_sets.without_metadata(paths))
            or self._listed_by_index(system, folder, paths)
            or data_files(folder, paths, last_resort=True)
        )

    def _refuse_unlisted(
        self, system: System, folder: str, listed: manifest.Manifest, paths: list[str]
    ) -> None:
        """Raises if a folder of ours holds tokens that its manifest does not list."""
        ours = [f"{folder}/{name}" for name in manifest.entries(listed, assets=True)]
        if self.whole and (unread := _unread_tokens(system, paths, ours)):
            raise DataError(
                f"{unread[0]} is not in the folder's {manifest.NAME}. If it is a new shard, move "
                f"it to a folder of its own. Otherwise, {file_sets.how_to_pass_over(unread, ours)}."
            )

    def _refuse_unread(self, system: System, where: str, paths: list[str], read: list[str]) -> None:
        """Raises if some of `paths` may hold tokens but are not in `read`, or the reverse."""
        if self.whole and (others := npy.describing(read)):
            remedy = file_sets.how_to_pass_over(others, sorted(set(read) - set(others)))
            raise DataError(
                f"{others[0]} is named as if it described tokens, but would be read as more of "
                f"them. If it has no bearing on training, {remedy}. If it holds tokens, give the "
                "files as a list."
            )
        if not self.whole or not (unread := _unread_tokens(system, paths, read)):
            return
        remedy = file_sets.how_to_pass_over(unread, read)
        if COMPRESSED.sub("", unread[0]) in read:
            cause = "is a compressed copy of the file beside it"
        elif read[0] in self._index_order:
            cause = f"is not in the index of {posixpath.dirname(read[0])}"
        else:
            cause = f"may hold tokens too, but {where} is read as files such as {read[0]}"
        raise DataError(f"{unread[0]} {cause}. To pass it over, {remedy}.")


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(posixpath.dirname(path), []).append(path)
    return folders


def _side_files(paths: Set[str]) -> set[str]:
    return {path for format in formats().values() for path in format.side_files(paths)}


def _without_side_files(files: list[File]) -> list[File]:
    paths = [file.path for file in files]
    data = set(file_sets.without_metadata(paths) or paths) - _side_files(set(paths))
    return [file for file in files if file.path in data]


def _unread_tokens(system: System, paths: Sequence[str], read: Sequence[str]) -> list[str]:
    """Returns the files that may hold tokens, but are neither read nor go with one that is."""
    rest = set(paths) - set(read)
    rest &= set(file_sets.without_metadata(paths) if rest else ())
    alike: dict[str, list[str]] = {}  # of a numbered series, only the first is opened
    for path in sorted(rest and rest - _side_files(set(paths))):
        alike.setdefault(re.sub(r"\d+", "", path), []).append(path)
    return [path for some in alike.values() if _may_hold_tokens(system, some[0]) for path in some]


def _may_hold_tokens(system: System, path: str) -> bool:
    """Goes by the name, and then by the first bytes. In doubt, it says yes."""
    if json_rows.select(system, [path]):
        return True
    name = COMPRESSED.sub("", _UNFINISHED.sub("", path))
    format = next((each for each in formats().values() if each.matches(name)), None)
    if not (format or name.endswith(_OTHER_ARRAYS)) or _MEGATRON_CACHE.fullmatch(path):
        return False
    file = require_file(system, path, "Restore it.")
    head = file.head(foreign.HEAD)
    if isinstance(format, TableFormat) and format.begins(head):
        with contextlib.suppress(DataError, ImportError):
            kinds = format.table(file, None).kinds.values()
            return base.IDS in kinds or base.TEXT not in kinds
    is_note = foreign.is_printable(head)
    if is_note and not name.endswith(".bin"):  # unless it is what a failed download left
        return foreign.kind_of(head) in (foreign.PAGE, foreign.POINTER)
    return not _NOT_INTEGERS.match(head)


def _as_paths(paths: Paths) -> list[PathLike]:
    """Returns a list of paths. For data in their place, it says what to call instead."""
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


def _hint_from_contents(system: System, paths: Sequence[str]) -> str:
    """Returns a sentence on what a folder holds instead of tokens, if its last file shows that."""
    visible = file_sets.without_metadata(paths)
    try:
        if visible and (file := file_at(system, max(visible), may_be_folder=True)):
            foreign.refuse_as_tokens(file)
    except DataError as error:
        return f" {error}"
    return ""


def _listed_shards(folder: str, listed: manifest.Manifest) -> list[str]:
    if listed["files"] == "tsv":
        raise DataError(
            f"{folder} holds rows exported as TSV, which are not read back. Write them "
            "again as jsonl, hdf5 or array_record."
        )
    return [f"{folder}/{name}" for name in manifest.shards_by_name(listed)]
