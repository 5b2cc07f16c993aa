"""TFRecord's framing: each record is a length, its checksum, the data, and the data's checksum."""

import struct
import zlib

import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.formats.records.example import BadExample

HEADER, FOOTER = struct.Struct("<QI"), struct.Struct("<I")
FRAME = HEADER.size + FOOTER.size  # bytes around each record
LARGEST = 1 << 30  # bytes in a record
GZIP_OR_ZLIB = 47  # zlib's `wbits` for a stream with either header


def length_in(header: bytes) -> int | None:
    """Returns the length that a record's header gives, or None if this is no header."""
    if len(header) != HEADER.size:
        return None
    length, expected = HEADER.unpack(header)
    return length if core.record_checksum(header[:8]) == expected else None


def is_tfrecord(head: bytes) -> bool:
    return length_in(head[: HEADER.size]) is not None


def is_deflated(head: bytes) -> bool:
    """Whether a file begins as gzip or zlib does."""
    return head[:2] in (b"\x1f\x8b", b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")


def is_any_tfrecord(head: bytes) -> bool:
    """Whether a file is a TFRecord file, plain or compressed."""
    try:
        return is_tfrecord(head) or is_tfrecord(
            zlib.decompressobj(GZIP_OR_ZLIB).decompress(head, HEADER.size)
        )
    except zlib.error:
        return False


def unwrap(data: bytes | bytearray | memoryview) -> tuple[Array, Ints]:
    """Returns the whole records at the start of `data`, joined, and where each ends."""
    records = arrays.empty((len(data),), np.uint8)
    ends = arrays.empty((len(data) // FRAME,), np.int64)
    status, count = core.unwrap_records(data, records, ends)
    if status:
        raise BadExample("fails its checksum", count)
    return records, ends[:count]


def frame_ends(record_ends: Ints) -> Ints:
    """Returns where the records that `unwrap` gave ended in its data."""
    return record_ends + FRAME * np.arange(1, len(record_ends) + 1)
