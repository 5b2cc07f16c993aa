"""Which files hold the text, and in which format."""

import glob
import os
import re
import warnings
from collections.abc import Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.formats import manifest
from jaxlm_data.io.files import System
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
    sizes: dict[str, int] = {}
    for files in _TextFinder(format).find(names):
        sizes |= {file.path: file.size for file in sorted(files, key=lambda f: path_order(f.path))}
    for path in sizes:
        if not format and re.search(r"\.(csv|xlsx?|zip|tar|bz2|xz|h5|hdf5|npy|bin)(\.gz)?$", path):
            raise DataError(
                f"{path} is not text, JSON Lines, Parquet or ArrayRecord. Convert it, or pass "
                "--format text to take its lines as they are."
            )
    return [
        Piece(path, format or _format_by_name(path) or "text", size) for path, size in sizes.items()
    ]


class _TextFinder(Finder):
    def __init__(self, format: str | None) -> None:
        super().__init__(Systems())
        self._formats = [format] if format else FORMATS

    def in_folder(self, system: System, folder: str, listing: Sequence[str]) -> list[str]:
        """Where some files have a known suffix, the others (a README, say) are left out."""
        every = system.glob(f"{glob.escape(folder)}/**")
        files = [path for path in every if not os.path.isdir(path)]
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
