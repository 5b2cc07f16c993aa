"""From what a user gives as input to a `Reader` of its records."""

import dataclasses
import os

from jaxlm_data.io.finding import Paths, normalised
from jaxlm_data.text import tagging
from jaxlm_data.text.discover import find
from jaxlm_data.text.records import Reader, ReadOptions


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What the task says about files whose suffix does not."""

    tags: bool
    has_fields: bool  # the user has named some
    annotations: str | os.PathLike[str] | None


def open_reader(inputs: Paths, reading: ReadOptions, wanted: Wanted) -> Reader:
    """Finds the input files, and settles the format of each."""
    mead = None
    if wanted.annotations is None:
        files = find(inputs, reading.format)
    else:
        files = find(inputs, reading.format or "text")
        mead = tagging.Mead(os.path.dirname(files[0].path), normalised(wanted.annotations)[0])
        files = [file for file in files if not file.path.endswith(".vocab")]
    if wanted.tags and not mead and not reading.format:  # then plain text is CoNLL
        files = [dataclasses.replace(f, format="conll") if f.format == "text" else f for f in files]
    plain = [file for file in files if file.format == "text"]
    if plain and wanted.has_fields and reading.fields != ["text"]:
        raise ValueError(
            f"{plain[0].path} is read as plain text, which has no --field. If it is JSON Lines, "
            "give --format jsonl."
        )
    return Reader(files, reading, mead)
