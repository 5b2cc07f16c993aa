"""Plain text, in which a record is a line, a paragraph or the whole file.

Nothing in the text says which, so `documents` does, and it also decides where a file may be cut for
the workers. A file may be one endless line or paragraph, so none is held beyond `base.LONGEST`.
"""

from collections.abc import Iterator

from jaxlm_data.errors import DataError, spell
from jaxlm_data.io.text import first_bad_line, is_unicode
from jaxlm_data.text.inputs import base
from jaxlm_data.text.inputs.base import BadRecord, Piece, Records
from jaxlm_data.text.inputs.records import ReadOptions


def read(piece: Piece, options: ReadOptions) -> Records:
    if options.documents == "file":
        yield whole_file(piece, options.encoding)
    elif options.documents == "paragraph":
        for number, lines in paragraphs(piece, options.encoding):
            yield number, lines if isinstance(lines, BadRecord) else "\n".join(lines)
    else:
        for number, line in base.lines(piece, options.encoding):
            if isinstance(line, BadRecord) or (line and not line.isspace()):
                yield number, line


def whole_file(piece: Piece, encoding: str) -> tuple[int, str | BadRecord]:
    """Returns line 1 and all the text, or else the line that cannot be decoded and its fault.

    A file that is too long raises, since skipping it as a bad record could lose most of the text.
    """
    with base.open_piece(piece, encoding) as file:
        text = file.read(base.LONGEST + 1).removeprefix("\ufeff")
    if len(text) > base.LONGEST:
        raise DataError(
            f"{piece.path} is read as one document, which may have at most {base.LONGEST} "
            f"characters. To make a document of each line, give {spell('documents', 'line')}."
        )
    if not is_unicode(text):
        return first_bad_line(text), base.undecodable(encoding)
    return 1, text


def cut(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    if options.documents == "file":
        return [file]
    return base.cut_text(file, size, options.encoding, options.documents == "paragraph")


def paragraphs(piece: Piece, encoding: str) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """Yields the runs of lines between blank ones. One bad line spoils its paragraph."""
    lines: list[str] = []
    first, size, spoiled = 0, 0, False
    for number, line in base.lines(piece, encoding):
        if isinstance(line, str) and not line.strip():
            if lines:
                yield first, lines
            lines, size, spoiled = [], 0, False
        elif spoiled:
            continue
        elif isinstance(line, BadRecord) or size + len(line) >= base.LONGEST:
            lines, spoiled = [], True
            yield number, line if isinstance(line, BadRecord) else base.too_long()
        else:
            first = first if lines else number
            size += len(line) + 1
            lines.append(line)
    if lines:
        yield first, lines
