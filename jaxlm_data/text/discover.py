"""Which files hold the text, and in which format."""

import os
import re
import warnings
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign, manifest
from jaxlm_data.io import globbing
from jaxlm_data.io.files import Entry, File, System
from jaxlm_data.io.finding import Finder, Paths, Systems, normalised
from jaxlm_data.io.urls import unsigned
from jaxlm_data.text import compression
from jaxlm_data.text.dataset_folders import DatasetFolders
from jaxlm_data.text.inputs import Piece

_OF_N = r"(-\d+-of-\d+)?"
_SUFFIXES = {
    "text": r"txt|text|tsv",
    "jsonl": r"jsonl?|ndjson",
    "json": r"jsonl?|ndjson",
    "csv": r"csv",
    "tsv": r"tsv",
    "parquet": rf"parquet{_OF_N}",
    "arrow": r"arrows?|feather",
    "array_record": rf"array_?record{_OF_N}",
    "tfrecord": rf"tfrec(ords?)?{_OF_N}",
    "conll": r"conll[up]?|iob2?|bio|iobes",
}
FORMATS = tuple(_SUFFIXES)
# Beside other inputs these are often an index or a copy, so a folder's others come first.
_SECOND_CHOICE = re.compile(
    rf"(?i)\.(csv|arrows?|feather|tfrec[^./]*|conll[up])({compression.SUFFIXES})?$"
)


def has_suffix(path: str, format: str) -> bool:
    return bool(re.search(rf"(?i)\.({_SUFFIXES[format]})({compression.SUFFIXES})?$", path))


def format_by_name(path: str) -> str | None:
    return next((format for format in FORMATS if has_suffix(path, format)), None)


def find(paths: Paths, format: str | None, ignore: Sequence[str]) -> list[Piece]:
    """Expands files, folders and globs, each in sorted order."""
    names = normalised(paths)
    if urls := [unsigned(name) for name in names if "://" in name]:
        raise DataError(f"{urls[0]} is a URL, but text is read from local files. Download it.")
    datasets = DatasetFolders()
    files: dict[str, File] = {}
    for name, found in zip(names, _TextFinder(format, datasets, ignore).find(names), strict=True):
        data = {file.path: file for file in found if not datasets.is_metadata(file.path)}
        datasets.check_splits(name, list(data))
        files |= {path: data[path] for path in sorted(data, key=datasets.sort_key)}
    if not files:
        raise DataError(
            f"{names[0]} is a data set's metadata or cache, not its data. Give its folder."
        )
    if not format:
        for file in files.values():
            _refuse_other_kinds(file)
    return [
        Piece(path, format or format_by_name(path) or "text", file.size)
        for path, file in files.items()
    ]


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


class _TextFinder(Finder):
    def __init__(self, format: str | None, datasets: DatasetFolders, ignore: Sequence[str]) -> None:
        super().__init__(Systems(), ignore=ignore)
        self._format, self._datasets = format, datasets

    def in_folder(self, system: System, folder: str, listing: Sequence[Entry]) -> list[str]:
        """Where some files have a known suffix, the others (a README, say) are left out."""
        every = [entry.path for entry in globbing.walk(system, listing) if not entry.is_folder]
        files = [path for path in every if not os.path.basename(path).startswith(".")]
        homes = set(map(os.path.dirname, files)) - {folder}
        outputs = {home for home in homes if os.path.isdir(f"{home}/{manifest.JOB}")}
        files = [path for path in files if os.path.dirname(path) not in outputs]
        self._datasets.check_whole(files)
        files = [path for path in files if not self._datasets.is_metadata(path)]
        known = list(filter(self._is_known, files))
        chosen = list(filter(self._is_first_choice, known)) or known
        self._datasets.check_splits(folder, [path for path in chosen if path.endswith(".arrow")])
        if chosen and len(chosen) < len(files):
            stray = min(set(files) - set(chosen))
            cause = "are unlike the rest" if format_by_name(stray) else "have no known suffix"
            warnings.warn(
                f"{len(files) - len(chosen)} files such as {stray} {cause}, and are not read. "
                "Name them, or use a glob, to read them.",
                stacklevel=2,
            )
        return chosen or files

    def _is_known(self, path: str) -> bool:
        if self._datasets.is_stray(path):
            return False
        return has_suffix(path, self._format) if self._format else bool(format_by_name(path))

    def _is_first_choice(self, path: str) -> bool:
        return self._datasets.holds(path) or not _SECOND_CHOICE.search(path)
