"""Asks for a range of bytes over HTTP, and takes from the reply only what is surely that range.

RFC 9110 lets a server send just the start of a range, leave out the object's size, or send a plain
200 with the whole object. The last is accepted where the range covers the object. Elsewhere each
row would download its whole file.
"""

import re
from collections.abc import Mapping
from typing import Any

from jaxlm_data.errors import BadReply
from jaxlm_data.urls import public_name

_CONTENT_RANGE = re.compile(r"(?i)bytes[ =](\d+)-(\d+)/(\d+|\*)")
# A file with such a suffix is wanted as it is stored. Other encodings, such as S3's
# "aws-chunked", are labels that leave the bytes alone.
_COMPRESSIONS = {
    "gzip": (".gz", ".gzip"),
    "x-gzip": (".gz", ".gzip"),
    "zstd": (".zst", ".zstd"),
    "br": (".br",),
    "deflate": (),
}


def range_headers(offset: int, size: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}


async def read_range(
    url: str, offset: int, size: int, status: int, headers: Mapping[str, str], body: Any
) -> tuple[int | None, bytes]:
    """Returns the object's size if the reply gives it, and up to `size` bytes from `offset` on.

    Args:
        headers: Those of a successful reply, which can be looked up in lower case.
        body: Its stream, which must not decompress.
    """
    refuse_encoded(url, headers.get("content-encoding", ""))
    if stored := headers.get("x-goog-stored-content-encoding"):
        refuse_encoded(url, stored, is_decoded="content-encoding" not in headers)
    length = int(headers["content-length"]) if "content-length" in headers else None
    given = headers.get("content-range", "").strip()
    if status != 206 and not given:
        data = await _read_up_to(body, length, 0 if offset else size)
        if data is None:
            raise BadReply(
                f"The server of {public_name(url)} ignores range requests, so a part of the file "
                "cannot be read. Use a server that honours them, or copy the files to a disk."
            )
        return len(data), data

    found = _CONTENT_RANGE.fullmatch(given)
    if not found or int(found[1]) != offset or not offset <= int(found[2]) < offset + size:
        raise _other_range(url, offset, size, repr(given) if given else "no Content-Range")
    total, stop = None if found[3] == "*" else int(found[3]), int(found[2]) + 1
    count = max((stop if total is None else min(stop, total)) - offset, 0)
    data = await _read_up_to(body, length, count)
    if data is None:
        raise _other_range(url, offset, size, "more bytes than that")
    if len(data) < count:
        raise OSError(f"a short read, {len(data)} of {count} bytes")
    return total, data


async def _read_up_to(body: Any, length: int | None, most: int) -> bytes | None:
    """Returns a whole body, or None as soon as it proves to be longer than `most`."""
    if length is not None:
        return await body.read() if length <= most else None
    data = bytearray()
    while len(data) <= most and (more := await body.read(most + 1 - len(data))):
        data += more
    return bytes(data) if len(data) <= most else None


def _other_range(url: str, offset: int, size: int, answer: str) -> BadReply:
    return BadReply(
        f"The server of {public_name(url)} was asked for the range {offset}-{offset + size - 1}, "
        f"and answered with {answer}. Use a server or proxy that honours range requests, or copy "
        "the files to a disk."
    )


def refuse_encoded(url: str, encodings: str, is_decoded: bool = False) -> None:
    """Raises if a Content-Encoding means that the bytes sent are not those of the file."""
    name = public_name(url)
    for encoding in encodings.lower().replace(",", " ").split():
        if encoding in _COMPRESSIONS and (is_decoded or not name.endswith(_COMPRESSIONS[encoding])):
            raise BadReply(
                f"{name} is compressed by its store (Content-Encoding: {encoding}), so a part of "
                "it cannot be read. Upload it again without that encoding, or copy the files to a "
                "disk."
            )
