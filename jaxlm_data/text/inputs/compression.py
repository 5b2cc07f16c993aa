"""Compressed input, told by its content, since a download often keeps a suffix that is untrue."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.io.files import readable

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
Stream = io.BufferedReader | gzip.GzipFile | zstd.ZstdFile

_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")  # a block, or the end of an empty stream
_READ = 1 << 16  # bytes at a time


class _Damaged(Exception):
    pass


class _Zlib:
    """zlib's decompressor, with the interface of those of bz2 and lzma."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj()
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        plain = self._stream.decompress(self._stream.unconsumed_tail + data, most)
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        self.needs_input = len(plain) < most
        return plain


class _Streams(io.RawIOBase):
    """Streams end to end. `bz2.open` and `lzma.open` would take a damaged one for the end."""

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


def decompressed(file: io.BufferedReader) -> Stream:
    """Returns `file` itself if it is not compressed."""
    head = file.peek()
    if foreign.is_tfrecord(head):  # it begins with a length, which can spell any signature
        return file
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if foreign.is_any_tfrecord(head):  # TensorFlow's other compression
        return io.BufferedReader(_Streams(file, _Zlib, zlib.error), _READ)
    if _ZSTD.match(head):
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    if head.startswith(b"\xfd7zXZ\0"):
        import lzma  # here, as is bz2, since Python is often built without them

        return io.BufferedReader(_Streams(file, lzma.LZMADecompressor, lzma.LZMAError), _READ)
    if _BZIP2.match(head):
        import bz2

        return io.BufferedReader(_Streams(file, bz2.BZ2Decompressor, OSError), _READ)
    return file


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[io.BufferedReader, Stream]]:
    """Gives a file and its plain content, and names the file if either cannot be read."""
    try:
        with readable(path), open(path, "rb") as file:
            yield file, decompressed(file)
    except (EOFError, zlib.error, zstd.ZstdError, _Damaged) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). Copy it again.") from error
