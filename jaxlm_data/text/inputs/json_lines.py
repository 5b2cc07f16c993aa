"""JSON Lines."""

import json

from jaxlm_data.text.inputs import base
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records
from jaxlm_data.text.inputs.options import ReadOptions

# Faster parsers refuse a whole line for half a surrogate pair, even in a field that is not read.
_JSON = json.JSONDecoder()


def read(piece: Piece, options: ReadOptions) -> Records:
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
    remedy = "" if line[0] in "{[" else f" If {line!r:.40} is plain text, give --format text."
    return BadRecord(f"each line must be one whole JSON object, but this is {fault}.{remedy}")


def cut(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return base.cut_text(file, size, options.encoding, at_blank_lines=False)
