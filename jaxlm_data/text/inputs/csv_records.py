"""CSV and TSV with a header, quoted as spreadsheets and pandas do it.

An unclosed quote swallows the lines after it. So a bad row can be left out only if it is one line
long, and otherwise stops the job.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO

from jaxlm_data.errors import DataError, spell
from jaxlm_data.io.text import is_unicode
from jaxlm_data.text.inputs import base
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records
from jaxlm_data.text.inputs.records import ReadOptions

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t"}
_QUOTING = 'A cell with a quote, a delimiter or a newline must be in quotes, with each " doubled.'


def read(piece: Piece, options: ReadOptions) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), base.LONGEST))  # one for the whole process
    with base.open_piece(piece, options.encoding, newline="") as file:
        lines = _read_lines(piece, file)
        filled = ((n, line) for n, line in enumerate(lines, 1) if not _is_above_header(line))
        top, line = next(filled, (0, ""))
        if not line:
            return
        delimiter = _choose_delimiter(line, piece.format, options)
        is_spaced = line.count(delimiter) == line.count(f"{delimiter} ") > 0  # as in "id, text"
        rows = csv.reader(
            itertools.chain([line], lines),
            delimiter=delimiter,
            skipinitialspace=is_spaced,
            strict=True,
        )
        names: list[str] = []
        while True:
            number = top + rows.line_num
            try:
                cells = next(rows, None)
            except csv.Error as error:
                fault = f"the row is not valid {piece.format.upper()} ({error}). {_QUOTING}"
                if not names or top + rows.line_num > number + 1:  # where it ends is unknown
                    raise DataError(f"{piece.place(number)}: {fault}") from error
                yield number, BadRecord(fault)
                continue
            if cells is None:
                return
            if not names:
                names = _check_header(piece, number, cells, options)
            elif any(map(str.strip, cells)):
                yield number, _to_record(names, cells, options.encoding)
            elif len(cells) > 1 or cells == [""]:  # empty cells, as opposed to a blank line
                yield number, None


def _read_lines(piece: Piece, file: IO[str]) -> Iterator[str]:
    for number in itertools.count(1):
        line = file.readline(base.LONGEST + 1)
        if len(line) > base.LONGEST:
            raise DataError(f"{piece.place(number)}: {base.too_long()}")
        if not line:
            return
        yield line.removeprefix("\ufeff") if number == 1 else line


def _split_header(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _choose_delimiter(line: str, format: str, options: ReadOptions) -> str:
    """Takes the one under which the header has the needed columns, and then the most columns."""

    def merit(delimiter: str) -> tuple[int, int]:
        names = _split_header(line, delimiter)
        return -len(options.missing(names)), len(names)

    return max(_DELIMITERS[format], key=merit)


def _is_above_header(line: str) -> bool:
    """Whether it is an empty row, or the line in which Excel names the delimiter."""
    return bool(re.fullmatch(r'[\s,;|"]*|"?sep=."?\s*', line))


def _check_header(piece: Piece, number: int, cells: list[str], options: ReadOptions) -> list[str]:
    names = [cell.strip() for cell in cells]
    if missing := options.missing(names):
        raise DataError(
            f"{piece.place(number)}: the header has no column {missing[0]!r}. Choose "
            f"{spell('field')} from {names!s:.400}. If that is not the header, make the header the "
            f"first line, or give {spell('format', 'text')} and {spell('documents', 'line')} to "
            "take the lines as they are."
        )
    options.columns(piece.path, names)
    return names


def _to_record(names: list[str], cells: list[str], encoding: str) -> Record | BadRecord:
    if len(cells) != len(names):
        return BadRecord(f"the row has {len(cells)} cells, and the header {len(names)}. {_QUOTING}")
    if not all(map(is_unicode, cells)):
        return base.undecodable(encoding)
    return dict(zip(names, cells, strict=True))
