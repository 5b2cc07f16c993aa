"""Bytes as text, as lines and as JSON, with errors that name the file.

Every reader needs these, and each has a corner that a copy would forget: a byte-order mark, a line
that spans two reads, or JSON so deep that the parser raises `RecursionError`.
"""

import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any, cast

from jaxlm_data.errors import DataError

_Path = str | os.PathLike[str]
_JSON_NAMES: dict[type, str] = {dict: "object", list: "list"}


def marked_encoding(head: bytes) -> str | None:
    """Returns the encoding that a byte-order mark declares, or None if there is no mark."""
    name = json.detect_encoding(head)  # its other answers are guesses
    return name.removesuffix("-sig") if name in ("utf-8-sig", "utf-16", "utf-32") else None


def open_text(stream: io.BufferedIOBase, encoding: str, newline: str | None = None) -> IO[str]:
    """Decodes a stream. A bad byte becomes a lone surrogate, so that its line can be named."""
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(cast(IO[bytes], stream), encoding, errors, newline)


def is_unicode(text: str) -> bool:
    """Whether `text` has no lone surrogate."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def first_bad_line(text: str) -> int:
    """Returns the number of the first line with a lone surrogate, in a text that has one."""
    return re.split("[\ud800-\udfff]", text, maxsplit=1)[0].count("\n") + 1


def decode(data: bytes, path: _Path, keep_newlines: bool = False) -> str:
    """Returns a whole file's text, without its byte-order mark, and with LF for CRLF and CR."""
    encoding, remedy = marked_encoding(data) or "utf-8", "Save it as UTF-8."
    try:
        text = open_text(io.BytesIO(data), encoding, "" if keep_newlines else None).read()
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not valid {encoding} ({error.reason}). {remedy}") from error
    if not is_unicode(text):
        raise DataError(f"{path}:{first_bad_line(text)}: this is not valid {encoding}. {remedy}")
    return text.removeprefix("\ufeff")


def split_lines(
    chunks: Iterable[bytes], path: _Path, longest: int = sys.maxsize
) -> Iterator[tuple[int, bytes]]:
    """Yields each line of a file with its end (LF, CRLF or CR), numbered from 1.

    Args:
        longest: The most bytes of one line to hold, so that a binary file cannot fill the memory.
    """
    number, rest = 1, b""
    for chunk in chunks:
        if len(rest) > longest:
            raise DataError(
                f"{path}:{number}: a line may have {longest} bytes at most. Check that the file "
                "has one record a line."
            )
        # The last line waits for the next chunk, which may hold more of it, or the LF of a CRLF.
        *lines, rest = (rest + chunk).splitlines(keepends=True) or [b""]
        yield from enumerate(lines, number)
        number += len(lines)
    if rest:
        yield number, rest


def parse_json(data: str | bytes, path: _Path, remedy: str, kind: type = object) -> Any:
    """Parses JSON, which must be of one `kind` if that is `dict` or `list`.

    Args:
        path: The file, or whatever else the error should name, such as "a.jsonl:7".
        remedy: The last sentence of the error.
    """
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}. {remedy}") from error
    if not isinstance(value, kind):
        raise DataError(f"{path} must hold one JSON {_JSON_NAMES[kind]}. {remedy}")
    return value


def try_json(data: str | bytes, default: object = None) -> Any:
    """Parses what may or may not be JSON, and returns `default` if it is not."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return default


@contextlib.contextmanager
def picking_apart(path: _Path, remedy: str) -> Iterator[None]:
    """Reports a missing key or a wrong type, in code that takes a parsed file apart, as damage."""
    try:
        yield
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise DataError(f"{path} is damaged ({fault:.200}). {remedy}") from error
