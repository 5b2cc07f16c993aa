"""Reads the records of a TFRecord file, for `Corpus` and `prepare` alike.

Each record is framed by its length, that length's checksum, and its own checksum. There is no index
and no signature, and the whole file may be compressed. So it is read from its start, or from a
record whose place is known, and the core checks a megabyte of frames at a time.
"""

import io
import re
from collections.abc import Iterator

import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.formats.records.example import BadExample, StoredRecords
from jaxlm_data.io import compression
from jaxlm_data.io.files import File, FileStream, truncation_error

LARGEST = 1 << 30  # bytes in a record
_HEADER, _FRAME = 12, 16  # bytes before each record, and around it
_ZLIB = (b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")  # TensorFlow's other compression


def codec_of(file: File) -> str | None:
    """Returns a TFRecord file's compression, or None."""
    head = file.head(_HEADER)
    if foreign.is_plain_tfrecord(head):  # it begins with a length, which can spell any signature
        return None
    if not head and re.search(rf"(?i)(\.zlib|{compression.SUFFIXES})[^./]*$", file.path):
        raise truncation_error(file.path)  # a compressed stream of no records still has a header
    return "gzip" if head.startswith(_ZLIB) else compression.codec_of(head)


def read(
    file: File, step: int, start: int = 0, stop: int | None = None, before: int = 0
) -> Iterator[StoredRecords]:
    """Yields a file's records, about `step` bytes of them at a time.

    Args:
        start, stop: The bytes of a run of whole records, in a file that is not compressed.
        before: The number of records that precede those.
    """
    codec, pending = codec_of(file), bytearray()
    for data in _content(file, codec, step, start, file.size if stop is None else stop):
        pending += data
        length = _length_in(bytes(pending[:_HEADER])) or 0
        if length > LARGEST:
            raise DataError(
                f"{file.path}, record {before + 1} has more than {LARGEST} bytes. Cut it up."
            )
        if len(pending) < length + _FRAME:
            continue
        try:
            records, ends = unwrap(pending)
        except BadExample as error:
            raise DataError(
                f"{file.path}, record {before + error.number + 1} is damaged: it {error}. Copy the "
                "file again."
            ) from error
        bounds = np.r_[0, frame_ends(ends)]
        yield StoredRecords(before, records, ends, None if codec else start + bounds)
        del pending[: bounds[-1]]
        before, start = before + len(ends), start + int(bounds[-1])
    if pending:
        raise truncation_error(file.path)


def _content(file: File, codec: str | None, step: int, start: int, stop: int) -> Iterator[bytes]:
    if codec is None:
        yield from (file.read(at, min(step, stop - at)) for at in range(start, stop, step))
        return
    stored = io.BufferedReader(FileStream(file), step)
    with compression.decompressed(file.path, stored, codec) as plain:
        while data := plain.read(step):
            yield data


def record_stops(file: io.BufferedReader) -> Iterator[int]:
    """Yields the byte at which each record ends, from the headers alone, up to any damage."""
    while (length := _length_in(file.read(_HEADER))) is not None and length <= LARGEST:
        yield file.seek(length + _FRAME - _HEADER, io.SEEK_CUR)


def _length_in(header: bytes) -> int | None:
    """Returns the length that a record's header gives, or None if this is no header."""
    return int.from_bytes(header[:8], "little") if foreign.is_plain_tfrecord(header) else None


def unwrap(data: bytes | bytearray | memoryview) -> tuple[Array, Ints]:
    """Returns the whole records at the start of `data`, joined, and where each ends."""
    records = arrays.empty((len(data),), np.uint8)
    ends = arrays.empty((len(data) // _FRAME,), np.int64)
    status, count = core.unwrap_records(data, records, ends)
    if status:
        raise BadExample("fails its checksum", count)
    return records, ends[:count]


def frame_ends(record_ends: Ints) -> Ints:
    """Returns where the records that `unwrap` gave ended in its data."""
    return record_ends + _FRAME * np.arange(1, len(record_ends) + 1)
