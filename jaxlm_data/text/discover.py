"""Which files hold the text, and in which format."""

import os
import re
import warnings
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign, manifest
from jaxlm_data.io import globbing
from jaxlm_data.io.files import Entry, File, System
from jaxlm_data.io.finding import Finder, Paths, Systems, normalised, path_order
from jaxlm_data.text.inputs import Piece

_SUFFIXES = {
    "text": r"txt|text|tsv",
    "jsonl": r"jsonl?|ndjson",
    "parquet": r"parquet",
    "array_record": r"array_?record(-\d+-of-\d+)?",
    "conll": r"conll|iob2?|bio|iobes",
}
FORMATS = tuple(_SUFFIXES)


def _format_by_name(path: str) -> str | None:
    for name, suffix in _SUFFIXES.items():
        if re.search(rf"\.({suffix})(\.gz|\.zstd?)?$", path, re.IGNORECASE):
            return name
    return None


def find(paths: Paths, format: str | None) -> list[Piece]:
    """Expands files, folders and globs, each in sorted order."""
    names = normalised(paths)
    if urls := [name for name in names if "://" in name]:
        raise DataError(f"{urls[0]} is a URL, but text is read from local files. Download it.")
    files: dict[str, File] = {}
    for found in _TextFinder(format).find(names):
        files |= {file.path: file for file in sorted(found, key=lambda f: path_order(f.path))}
    if not format:
        for file in files.values():
            _refuse_other_kinds(file)
    return [
        Piece(path, format or _format_by_name(path) or "text", file.size)
        for path, file in files.items()
    ]


def _refuse_other_kinds(file: File) -> None:
    """Refuses what would pass for text. Binary files are refused by their content, when read."""
    if re.search(r"\.csv(\.gz)?$", file.path):
        raise DataError(
            f"{file.path} is not text, JSON Lines, Parquet or ArrayRecord. Convert it, or pass "
            "--format text to take its lines as they are."
        )
    if file.path.endswith((".npy", ".bin", ".ds")):
        foreign.refuse_as_text(file.path, file.head(foreign.HEAD))
        raise DataError(
            f"{file.path} is not text, JSON Lines, Parquet or ArrayRecord. If it holds ids, open "
            "it with Corpus. If it is text after all, rename it to end in .txt."
        )
    kind = foreign.TOKENIZER
    if file.path.endswith((".json", ".model", ".tiktoken")) and kind.fits(file.head(256)):
        raise DataError(f"{file.path} is {kind.name}. {kind.for_tokens}")


class _TextFinder(Finder):
    def __init__(self, format: str | None) -> None:
        super().__init__(Systems())
        self._formats = [format] if format else FORMATS

    def in_folder(self, system: System, folder: str, listing: Sequence[Entry]) -> list[str]:
        """Where some files have a known suffix, the others (a README, say) are left out."""
        every = [entry.path for entry in globbing.walk(system, listing) if not entry.is_folder]
        files = [path for path in every if not os.path.basename(path).startswith(".")]
        homes = set(map(os.path.dirname, files)) - {folder}
        outputs = {home for home in homes if os.path.isdir(f"{home}/{manifest.JOB}")}
        files = [path for path in files if os.path.dirname(path) not in outputs]
        known = [path for path in files if _format_by_name(path) in self._formats]
        if known and len(known) < len(files):
            stray = min(set(files) - set(known))
            warnings.warn(
                f"{len(files) - len(known)} files such as {stray} have no known suffix, and are "
                "not read. Name them, or use a glob, to read them.",
                stacklevel=2,
            )
        return known or files
