"""Input files as people save them: reading their lines, and cutting them into pieces.

Workers each take a `Piece`, so a cut must fall between records, and an error must still name the
line in the whole file. Text may be compressed or in any encoding, and one undecodable line must not
spoil the others.
"""

import codecs
import contextlib
import dataclasses
import functools
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING

from jaxlm_data.errors import DataError, spell
from jaxlm_data.formats import foreign
from jaxlm_data.io import compression
from jaxlm_data.io.finding import StorageOptions, open_binary
from jaxlm_data.io.text import decode, is_unicode, marked_encoding, open_text
from jaxlm_data.urls import public_name

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

LONGEST = 1 << 26  # characters in a line or a document
MEMORY = "memory"  # the format of records that lie in no file of the user's
_WITHOUT_LINES = ("json", "parquet", "arrow", "array_record", "tfrecord")
_WIDE = ("utf-16", "utf-32")


class BadRecord(ValueError):
    """One record is unusable. Readers yield these, so that they can go on."""


class Unhonoured(BadRecord):
    """A record is sound, but the job's options would pass over a part of it."""


Record = str | dict[str, object]
# Each comes with its line or record number. None is a record that has nothing in it.
Records = Iterator[tuple[int, Record | BadRecord | None]]


@dataclasses.dataclass(frozen=True)
class Piece:
    """A file, or a run of whole records in it: from `start` to `stop` in its format's unit."""

    path: str
    format: str
    size: int
    start: int = 0
    stop: int | None = None
    before: int = 0  # records, where `cut_at` has counted them

    def place(self, number: int) -> str:
        """Names a record, or a line that was counted from the start of this piece."""
        if self.format == MEMORY:
            return f"record {number}"
        if self.format in _WITHOUT_LINES:
            return f"{self.path}, record {number}"
        if self.start:
            before = dataclasses.replace(self, start=0, stop=self.start)
            number += sum(1 for _ in lines(before, "utf-8"))
        return f"{self.path}:{number}"


def cut_text(piece: Piece, size: int, encoding: str, at_blank_lines: bool) -> list[Piece]:
    """Cuts plain UTF-8 into pieces of about `size` bytes, between records."""
    with compression.open_plain(piece.path) as (file, stream):
        if stream is not file or _encoding_of(piece.path, _head_of(file), encoding) != "utf-8":
            return [piece]
        starts = [0]
        while starts[-1] + size < piece.size:
            file.seek(starts[-1] + size)
            at_start = False  # the first line read is only the end of one
            while line := file.readline(1 << 20):
                ended = line.endswith(b"\n")
                if ended and (not at_blank_lines or (at_start and not line.strip())):
                    break
                at_start = ended
            starts.append(file.tell())
    stops = [*starts[1:], piece.size]
    spans = [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
    return [Piece(piece.path, piece.format, b - a, a, b) for a, b in spans] or [piece]


def cut_evenly(file: Piece, size: int, count: int) -> list[Piece]:
    """Cuts a file of `count` row groups or records, as if all were of one size."""
    step = max(1, count * size // file.size)
    spans = [(start, min(start + step, count)) for start in range(0, count, step)]
    return [Piece(file.path, file.format, file.size * (b - a) // count, a, b) for a, b in spans]


def cut_at(file: Piece, size: int, ends: Iterable[int]) -> list[Piece]:
    """Cuts a file into runs of bytes, given the byte at which each of its records ends."""
    pieces, start, before = [], 0, 0
    for count, end in enumerate(ends, 1):
        if start + size <= end < file.size:
            pieces.append(Piece(file.path, file.format, end - start, start, end, before))
            start, before = end, count
    return [*pieces, Piece(file.path, file.format, file.size - start, start, file.size, before)]


def group_pieces(pieces: Sequence[Piece], size: int) -> list[list[Piece]]:
    """Joins small neighbours into groups of up to `size` bytes."""
    groups: list[list[Piece]] = []
    used = 0
    for piece in pieces:
        if not groups or used + piece.size > size:
            groups.append([])
            used = 0
        groups[-1].append(piece)
        used += piece.size
    return groups


def _head_of(stream: io.BufferedReader) -> bytes:
    return stream.peek(foreign.HEAD)[: foreign.HEAD]


def _is_full_of_nuls(head: bytes) -> bool:
    return head.count(0) > max(1, len(head) // 8)


def _encoding_of(path: str, head: bytes, encoding: str) -> str:
    """Returns the encoding that a byte-order mark shows, or the given one. Binary files raise."""
    foreign.refuse_as_text(path, head)
    marked = marked_encoding(head)
    name = marked or codecs.lookup(encoding).name.removesuffix("-sig")
    if name in _WIDE and not marked and head:
        little = spell("encoding", f"{name}-le")
        raise DataError(f"{path} has no byte-order mark. Give {little} or {name}-be.")
    if not name.startswith(_WIDE) and _is_full_of_nuls(head):
        wide = spell("encoding", "utf-16-le")
        raise DataError(f"{path} is full of NUL bytes: it is binary, or needs {wide}.")
    controls = len(foreign.CONTROLS.findall(head))
    if name == "utf-8" and controls > max(8, len(head) // 16) and not foreign.is_utf8(head):
        raise DataError(
            f"{path} is binary, not UTF-8 text. If it holds ids, open it with Corpus. If it is "
            f"text, name its encoding with {spell('encoding')}."
        )
    return name


class _ByteRange(io.RawIOBase):
    """The bytes of a file from `start` to `stop`, as a stream of their own."""

    def __init__(self, file: io.BufferedReader, start: int, stop: int) -> None:
        file.seek(start)
        self._file, self._left = file, stop - start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        size = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= size
        return size


@contextlib.contextmanager
def open_piece(piece: Piece, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    """Opens a piece as text. Bad bytes become lone surrogates, so that their line can be named."""
    try:
        with compression.open_plain(piece.path) as (file, stream):
            encoding = _encoding_of(piece.path, _head_of(stream), encoding)
            if piece.stop is not None:
                stream = io.BufferedReader(_ByteRange(file, piece.start, piece.stop))
            with open_text(stream, encoding, newline) as text:
                yield text
    except UnicodeDecodeError as error:
        raise DataError(
            f"{piece.path} is not valid {encoding} ({error.reason}). Copy it again, or name its "
            f"encoding with {spell('encoding')}."
        ) from error


def too_long() -> BadRecord:
    return BadRecord(f"a document may have at most {LONGEST} characters. Cut it up.")


def undecodable(encoding: str) -> BadRecord:
    return BadRecord(
        f"the text is not valid {encoding}. Save the file as UTF-8, or if all the input has one "
        f"other encoding, name that with {spell('encoding')}."
    )


def lines(piece: Piece, encoding: str) -> Iterator[tuple[int, str | BadRecord]]:
    """Yields numbered lines without their ends. Only LF, CRLF and CR end a line."""
    with open_piece(piece, encoding) as file:
        number = 0
        while line := file.readline(LONGEST + 1):
            number += 1
            if len(line) > LONGEST and not line.endswith("\n"):
                yield number, too_long()
                while line and not line.endswith("\n"):
                    line = file.readline(1 << 20)
            elif is_unicode(line):
                yield number, line.removesuffix("\n").removeprefix("\ufeff")
            else:
                yield number, undecodable(encoding)


def whole_text(
    path: str | os.PathLike[str],
    keep_newlines: bool = False,
    most_bytes: int = 1 << 30,
    storage_options: StorageOptions = None,
) -> str:
    """Reads a whole UTF-8 file of settings, such as a vocabulary or a config. It may be a URL.

    No option says how such a file is read, so its errors must not name `encoding` or `format`.
    """
    data, given = bytearray(), os.fspath(path)
    path = public_name(given)
    opener = functools.partial(open_binary, options=storage_options)
    with compression.open_plain(given, opener) as (_, stream):
        head = _head_of(stream)
        foreign.refuse_as_text(path, head, has_format_option=False)
        if not (marked_encoding(head) or "").startswith(_WIDE) and _is_full_of_nuls(head):
            raise DataError(f"{path} is binary or UTF-16. Check the path, or save it as UTF-8.")
        while more := stream.read(1 << 16):
            data += more
            if len(data) > most_bytes:
                raise DataError(f"{path} may have {most_bytes} bytes at most. Check the path.")
    return decode(bytes(data), path, keep_newlines)
