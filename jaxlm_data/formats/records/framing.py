"""TFRecord's framing: each record is a length, its checksum, the data, and the data's checksum."""

import struct

import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.formats.records.example import BadExample

HEADER, FOOTER = struct.Struct("<QI"), struct.Struct("<I")
FRAME = HEADER.size + FOOTER.size  # bytes around each record
LARGEST = 1 << 30  # bytes in a record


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
