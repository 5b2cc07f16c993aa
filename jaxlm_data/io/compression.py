"""Reads gzip, zstd, xz and bzip2, for every reader of compressed files.

The compression is told by content, since a download often keeps a suffix that is untrue. A file may
be several streams end to end, and `bz2.open` and `lzma.open` take a damaged second stream for the
end of the file. So all but zstd go through one loop here, which reports it.
"""

import contextlib
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from jaxlm_data.errors import DataError
from jaxlm_data.io.files import naming_read_errors
from jaxlm_data.urls import public_name

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

if TYPE_CHECKING:
    from bz2 import BZ2Decompressor
    from lzma import LZMADecompressor

    from _typeshed import WriteableBuffer

    Decompressor: TypeAlias = "BZ2Decompressor | LZMADecompressor | _Zlib"

SUFFIXES = r"\.gz|\.zstd?|\.xz|\.bz2"

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or a skippable one
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",  # a block, or the end of an empty stream
}
GZIP_OR_ZLIB = 47  # zlib's `wbits` for a stream with either header
_READ = 1 << 16  # bytes at a time


def codec_of(head: bytes) -> str | None:
    """Returns the compression that a file's first bytes show, or None."""
    return next((codec for codec, start in _SIGNATURES.items() if re.match(start, head)), None)


@contextlib.contextmanager
def open_plain(
    path: str,
    opener: Callable[[str], io.BufferedReader] = lambda path: open(path, "rb"),  # noqa: SIM115
) -> Iterator[tuple[io.BufferedReader, io.BufferedReader]]:
    """Gives a file and its plain content, which is the file itself if it is uncompressed."""
    with (
        naming_read_errors(path),
        opener(path) as file,
        decompressed(public_name(path), file, codec_of(file.peek())) as stream,
    ):
        yield file, stream


@contextlib.contextmanager
def decompressed(
    path: str, file: "io.BufferedReader[Any]", codec: str | None
) -> Iterator[io.BufferedReader]:
    """Gives a file's plain content, and reports any damage that reading it meets as a `DataError`.

    "gzip" also takes a zlib stream, whose signature is too short for `codec_of` to go by.
    """
    try:
        yield _reader(file, codec) if codec else file
    except (EOFError, zstd.ZstdError, _Damaged) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). Copy it again.") from error


def _reader(file: "io.BufferedReader[Any]", codec: str) -> io.BufferedReader:
    if codec == "zstd":
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
        return cast(io.BufferedReader, zstd.ZstdFile(file, options=options))  # it can do the same
    if codec == "gzip":
        streams = _Streams(file, _Zlib, zlib.error)
    elif codec == "xz":
        import lzma  # here, as is bz2, since Python is often built without them

        streams = _Streams(file, lzma.LZMADecompressor, lzma.LZMAError)
    else:
        import bz2

        streams = _Streams(file, bz2.BZ2Decompressor, OSError)
    return io.BufferedReader(streams, _READ)


class _Damaged(Exception):
    pass


class _Zlib:
    """zlib's decompressor, with the interface of those of bz2 and lzma."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(GZIP_OR_ZLIB)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        plain = self._stream.decompress(self._stream.unconsumed_tail + data, most)
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        self.needs_input = len(plain) < most
        return plain


class _Streams(io.RawIOBase):
    """Decompresses streams that lie end to end, as `cat` joins them."""

    def __init__(
        self, file: io.BufferedReader, new: Callable[[], "Decompressor"], fault: type[Exception]
    ) -> None:
        self._file, self._new, self._fault = file, new, fault
        self._stream = new()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        while True:
            data = b""
            if self._stream.eof:
                if not (data := self._after_padding()):
                    return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._file.read(_READ)):
                raise _Damaged("it ends within a compressed stream")
            try:
                plain = self._stream.decompress(data, len(target))
            except self._fault as error:
                raise _Damaged(error) from error
            if plain:
                target[: len(plain)] = plain
                return len(plain)

    def _after_padding(self) -> bytes:
        data = self._stream.unused_data.lstrip(b"\0")
        while not data and (more := self._file.read(_READ)):
            data = more.lstrip(b"\0")
        return data
