"""Which files make up a corpus."""

import posixpath
import warnings
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.formats import manifest
from jaxlm_data.formats.registry import data_files, formats
from jaxlm_data.io.files import File, System
from jaxlm_data.io.finding import Finder, Paths, Systems, path_order


class CorpusFinder(Finder):
    """Takes a folder of ours by its manifest, and any other folder by its files' names."""

    def __init__(self, systems: Systems, whole: bool = True) -> None:
        super().__init__(systems, whole)
        self.manifests: dict[str, manifest.Manifest] = {}  # by folder
        self.folders: set[str] = set()  # those that were named whole

    def files(self, paths: Paths, sort: bool = True) -> list[File]:
        files = [file for found in self.find(paths) for file in found]
        if sort:
            files.sort(key=lambda file: path_order(file.path))
        seen: set[str] = set()
        for file in files:
            if file.path in seen:
                raise DataError(f"{file.path} is named twice. To see data twice, use repeat().")
            seen.add(file.path)
        homes = {posixpath.dirname(file.path): file.system for file in files}
        for folder, system in homes.items():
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
        return data_files(pattern, matches) or matches

    def in_folder(self, system: System, folder: str, listing: Sequence[str]) -> list[str]:
        self.folders.add(folder)
        read = manifest.read_whole if self.whole else manifest.read
        if listed := read(system, folder):
            self.manifests[folder] = listed
            return _listed_shards(folder, listed, listing)
        if chosen := data_files(folder, listing):
            return chosen
        raise DataError(
            f"{folder} holds no files of tokens (.h5, .hdf5, .array_record, .bin, .npy, .ds). "
            "Subfolders are not searched: name them, or use a glob."
        )


def _listed_shards(folder: str, listed: manifest.Manifest, listing: Sequence[str]) -> list[str]:
    if listed["files"] in ("jsonl", "tsv"):
        raise DataError(f"{folder} holds rows exported as text, which are not read back.")
    shards = [f"{folder}/{shard['files'][0]['name']}" for shard in listed["shards"]]
    for path in sorted(set(listing) - set(shards)):
        hidden = posixpath.basename(path).startswith(".")
        if not hidden and any(format.matches(path) for format in formats().values()):
            warnings.warn(
                f"{path} is not in the folder's {manifest.NAME}, and is not read. "
                "Put new shards in a folder of their own.",
                stacklevel=2,
            )
            break
    return shards
