"""Which files hold the text, and in which format.

A downloaded data set comes with cards, licences, caches and indexes, often under the same suffixes
as its data. The well-known ones are passed over. Any other file is read or refused, so that no text
is lost, and no metadata is trained on.
"""

import os
import re
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign, manifest
from jaxlm_data.formats.tables.arrow import INFO, SPLITS, STATE, is_cache, saved_files
from jaxlm_data.io import compression, file_sets, finding
from jaxlm_data.io.file_sets import TFDS_SHARD
from jaxlm_data.io.files import LOCAL, Entry, File, System
from jaxlm_data.io.finding import Finder, Paths, Systems, make_absolute
from jaxlm_data.text.inputs.base import Piece
from jaxlm_data.urls import public_name

_SUFFIXES = {
    "text": r"txt|text|tsv",
    "jsonl": r"jsonl?|ndjson",
    "json": r"jsonl?|ndjson",
    "csv": r"csv",
    "tsv": r"tsv",
    **foreign.SUFFIXES,
    "conll": r"conll[up]?|iob2?|bio|iobes",
}
FORMATS = tuple(_SUFFIXES)
# Beside other inputs these are often an index or a copy, so the user must choose.
_SECOND_CHOICE = re.compile(
    rf"(?i)\.(csv|conll[up]|{_SUFFIXES['arrow']}|{_SUFFIXES['tfrecord']})({compression.SUFFIXES})?$"
)
_METADATA = re.compile(  # more that lies in the folders of `save_to_disk` and TFDS
    r"(features|metadata|nondeterministic_order)\.json|LICENSE"
    r"|.*\.(labels|vocab)\.txt|.*\.(lock|subwords|tokens)|.*-of-\d+_index\.json"
)
_PICTURE = re.compile(r"(?i)\.(png|jpe?g|gif|webp|svg)$")  # of a data set's card
_MDS = re.compile(r"\.mds(\.\w+)?$")


def has_suffix(path: str, format: str) -> bool:
    return bool(re.search(rf"(?i)\.({_SUFFIXES[format]})({compression.SUFFIXES})?$", path))


def format_by_name(path: str) -> str | None:
    return next((format for format in FORMATS if has_suffix(path, format)), None)


def find(paths: Paths, format: str | None, ignore: Sequence[str]) -> list[Piece]:
    """Expands files, folders and globs, each in sorted order."""
    names = make_absolute(paths)
    if urls := [public_name(name) for name in names if "://" in name]:
        raise DataError(f"{urls[0]} is a URL, but text is read from local files. Download it.")
    datasets = _DatasetFolders()
    files: dict[str, File] = {}
    for found in _TextFinder(format, datasets, ignore).find(names):
        data = {file.path: file for file in found if not datasets.is_metadata(file.path)}
        files |= {path: data[path] for path in sorted(data, key=datasets.sort_key)}
    if not files:
        raise DataError(
            f"{names[0]} is a data set's metadata or cache, not its data. Give its folder."
        )
    _refuse_stores(list(files))
    if not format:
        for file in files.values():
            _refuse_other_kinds(file)
    return [
        Piece(path, format or format_by_name(path) or "text", file.size)
        for path, file in files.items()
    ]


def _refuse_stores(paths: Sequence[str]) -> None:
    file_sets.refuse_other_stores(paths)
    if shard := next(filter(_MDS.search, paths), None):
        raise DataError(
            f"{os.path.dirname(shard)} holds MDS shards, which prepare does not read. If they hold "
            "ids, open the folder with Corpus. If they hold text, read them with Mosaic's "
            "streaming.LocalDataset, and pass its records to jd.prepare."
        )


def _refuse_other_kinds(file: File) -> None:
    """Refuses what would pass for text. Binary files are refused by their content, when read."""
    if file.path.endswith((".npy", ".bin", ".ds")):
        foreign.refuse_as_text(file.path, file.head(foreign.HEAD))
        raise DataError(
            f"{file.path} is not text, or in another format that prepare reads. If it holds ids, "
            "open it with Corpus. If it is text after all, rename it to end in .txt."
        )
    kind = foreign.TOKENIZER
    if file.path.endswith((".json", ".model", ".tiktoken")) and kind.fits(file.head(256)):
        raise DataError(f"{file.path} is {kind.name}. {kind.for_tokens}")


class _DatasetFolders:
    """Knows the folders of `save_to_disk` and TFDS: which files are data, and in what order."""

    def __init__(self) -> None:
        self._is_dataset: dict[str, bool] = {}
        self._orders: dict[str, dict[str, int] | None] = {}

    def holds(self, path: str) -> bool:
        """Whether a file lies in such a folder."""
        folder = os.path.dirname(path)
        if folder not in self._is_dataset:
            names = _names(folder) if os.path.isfile(f"{folder}/{INFO}") else []
            shards = (n.endswith(".arrow") or TFDS_SHARD.fullmatch(n) for n in names)
            self._is_dataset[folder] = STATE in names or any(shards)
        return self._is_dataset[folder]

    def is_metadata(self, path: str) -> bool:
        name = os.path.basename(path)
        is_named_so = name in (INFO, STATE) or is_cache(path) or bool(_METADATA.fullmatch(name))
        return name == SPLITS or (is_named_so and self.holds(path))

    def _order(self, path: str) -> dict[str, int] | None:
        """Returns the place of each data file of the folder, if `save_to_disk` wrote it."""
        folder = os.path.dirname(path)
        if folder not in self._orders:
            listed = saved_files(LOCAL, folder) if self.holds(path) else None
            self._orders[folder] = None if listed is None else {p: i for i, p in enumerate(listed)}
        return self._orders[folder]

    def is_stray(self, path: str) -> bool:
        order = self._order(path)
        return order is not None and path not in order

    def sort_key(self, path: str) -> list[str]:
        """Sorts as `path_order` does, but for the files that a `state.json` lists."""
        parts, order = path.split("/"), self._order(path) or {}
        return [*parts[:-1], f"{order[path]:09}"] if path in order else parts

    def check_whole(self, paths: Sequence[str]) -> None:
        """Raises unless the folders of `paths` have every file that they list."""
        for path in {os.path.dirname(path): path for path in paths}.values():
            for listed in self._order(path) or ():
                if not LOCAL.stamp(listed):
                    raise DataError(f"{listed} is missing, but {STATE} lists it. Restore it.")


def _names(folder: str) -> list[str]:
    (listing,) = LOCAL.list_many([folder])
    return [os.path.basename(entry.path) for entry in listing or ()]


class _TextFinder(Finder):
    def __init__(
        self, format: str | None, datasets: _DatasetFolders, ignore: Sequence[str]
    ) -> None:
        super().__init__(Systems(), ignore=ignore)
        self._format, self._datasets = format, datasets

    def in_folder(self, system: System, folder: str, listing: Sequence[Entry]) -> list[str]:
        """Takes all files but metadata. They must all have a known suffix, or none of them."""
        every = [entry.path for entry in finding.walk(system, listing) if not entry.is_folder]
        homes = set(map(os.path.dirname, every)) - {folder}
        outputs = {home for home in homes if os.path.isdir(f"{home}/{manifest.JOB}")}
        files = self.not_ignored(path for path in every if os.path.dirname(path) not in outputs)
        _refuse_stores(files)
        self._datasets.check_whole(files)
        files = [path for path in files if not self._datasets.is_metadata(path)]
        files = [path for path in file_sets.without_metadata(files) if not _PICTURE.search(path)]
        known = list(filter(self._is_known, files))
        chosen = list(filter(self._is_first_choice, known)) or known or files
        if loose := sorted(set(files) - set(chosen)):
            cause = f"is not in its folder's {STATE}"
            if not self._datasets.is_stray(loose[0]):
                cause = f"is of another kind than {chosen[0]}, and may hold data too"
            remedy = file_sets.how_to_pass_over(loose, chosen)
            raise DataError(
                f"{loose[0]} {cause}. To pass it over, {remedy}. "
                "To read it, name it or match it with a glob."
            )
        return chosen

    def _is_known(self, path: str) -> bool:
        if self._datasets.is_stray(path):
            return False
        return has_suffix(path, self._format) if self._format else bool(format_by_name(path))

    def _is_first_choice(self, path: str) -> bool:
        return self._datasets.holds(path) or not _SECOND_CHOICE.search(path)
