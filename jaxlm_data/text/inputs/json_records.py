"""JSON records: one a line, or in one array, or indented objects one after another.

Either suffix is used for each form, so the content decides. An array may be larger than memory, and
`json` parses only whole values, so `_Scanner` hands it one record at a time.
"""

import json
import re
from typing import IO

from jaxlm_data.errors import DataError, spell
from jaxlm_data.io.text import is_unicode
from jaxlm_data.text.inputs import base
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records
from jaxlm_data.text.inputs.records import ReadOptions

# Faster parsers refuse a whole line for half a surrogate pair, even in a field that is not read.
_JSON = json.JSONDecoder()

_SPACE = re.compile(r"[ \t\r\n]*")
_READ = 1 << 20  # characters at a time
_MARGIN = 16  # characters before the end of what was read, in which a value may just be cut off


def format_of(file: Piece, encoding: str) -> str:
    """Tells "json" from "jsonl" by a file's start, since either suffix is used for both."""
    with base.open_piece(file, encoding) as text:
        head = text.read(1 << 14).lstrip("\ufeff \t\n")
    line, _, rest = head.partition("\n")
    if line.strip() == "{":
        return "json" if rest.lstrip().startswith('"') else "jsonl"
    if not line.startswith("["):
        return "jsonl"
    is_one_of_many = line.rstrip().endswith("]") and rest.lstrip().startswith(("{", "["))
    return "jsonl" if is_one_of_many else "json"


def read_lines(piece: Piece, options: ReadOptions) -> Records:
    for number, line in base.lines(piece, options.encoding):
        if isinstance(line, BadRecord):
            yield number, line
        elif line and not line.isspace():
            yield number, _json_object(line.strip(" \t"))


def _json_object(line: str) -> Record | BadRecord:
    try:
        record, end = _JSON.raw_decode(line)  # on short lines, twice as fast as `json.loads`
    except json.JSONDecodeError as error:
        fault = f"not valid JSON ({error.msg})"
    except (ValueError, RecursionError):
        fault = "not valid JSON (too deep or too large)"
    else:
        if end == len(line) and isinstance(record, dict):
            return record
        fault = "not valid JSON (Extra data)" if end < len(line) else f"a {type(record).__name__}"
    remedy = ""
    if line[0] not in "{[":
        remedy = f" If {line!r:.40} is plain text, give {spell('format', 'text')}."
    return BadRecord(f"each line must be one whole JSON object, but this is {fault}.{remedy}")


def cut_lines(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return base.cut_text(file, size, options.encoding, at_blank_lines=False)


def read_array(piece: Piece, options: ReadOptions) -> Records:
    with base.open_piece(piece, options.encoding) as file:
        scanner, number = _Scanner(piece.path, file), 0
        while scanner.peek():  # files that were joined have several arrays
            if not scanner.skip("["):
                if scanner.peek() != "{":
                    raise scanner.error("this is not valid JSON (Extra data)")
                number += 1
                yield number, scanner.record(number, options.encoding)
                continue
            while not scanner.skip("]"):
                number += 1
                yield number, scanner.record(number, options.encoding)
                if not scanner.peek():
                    raise scanner.error(f"the file is truncated after record {number}")
                if not scanner.skip(",") and scanner.peek() != "]":
                    raise scanner.error(f"a comma or a ] must follow record {number}")


class _Scanner:
    """Holds only the text from the current record on."""

    def __init__(self, path: str, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at = file.read(_READ).removeprefix("\ufeff"), 0
        self._line, self._column = 1, 1  # at which `_text` begins

    def _position(self, at: int) -> tuple[int, int]:
        if lines := self._text.count("\n", 0, at):
            return self._line + lines, at - self._text.rfind("\n", 0, at)
        return self._line, self._column + at

    def _read_more(self) -> bool:
        more = self._file.read(max(_READ, len(self._text) - self._at))
        if more:
            self._line, self._column = self._position(self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def error(self, fault: str, at: int | None = None) -> DataError:
        line, column = self._position(self._at if at is None else at)
        return DataError(
            f"{self._path}:{line}, column {column}: {fault}. Nothing after it can be read, so "
            "fix the file or copy it again."
        )

    def peek(self) -> str:
        """Returns the next character that is not white space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        if found:
            self._at += 1
        return found

    def record(self, number: int, encoding: str) -> Record | BadRecord:
        if not self.peek():
            raise self.error(f"the file is truncated before record {number}")
        value, end = self._value(number)
        source, self._at = self._text[self._at : end], end
        if not is_unicode(source):
            return base.undecodable(encoding)
        if not isinstance(value, dict | str):
            return BadRecord(
                f"each item must be an object or a string, but this is {source!r:.40}."
            )
        return value

    def _value(self, number: int) -> tuple[object, int]:
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                may_go_on = is_open or error.pos + _MARGIN > len(self._text)
                if may_go_on and len(self._text) - self._at > base.LONGEST:
                    fault = f"record {number} has more than {base.LONGEST} characters"
                    raise self.error(fault) from None
                if not may_go_on or not self._read_more():
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    fault = f"record {number} is not valid JSON ({cause})"
                    raise self.error(fault, error.pos) from None
            except (ValueError, RecursionError):
                raise self.error(f"record {number} is too deep, or has too long a number") from None
            else:
                if end + _MARGIN <= len(self._text) or not self._read_more():
                    return value, end
