"""Many sorted ranges as a few bytes, for the file of a `Seen`.

Halfway through a shuffle, a trillion tokens have sixty million ranges. What is stored is the
distance from each edge to the next. Between windows, nearly all of those are small multiples of the
stride. So each is divided by the commonest, and the quotients and remainders are compressed apart,
a byte at a time. That leaves about one bit for each window, which is the least possible.
"""

import struct
import zlib

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.order.ranges import Intervals

# The number of ranges, the first start, the divisor, and the bytes in a quotient and a remainder.
_HEADER = struct.Struct("<qqqBB")
_SAMPLED = 4096


def pack_ranges(starts: Ints, stops: Ints) -> bytes:
    """Takes one or more ranges, sorted and disjoint."""
    distances = np.concatenate([[0], starts[1:] - stops[:-1], stops - starts])
    values, counts = np.unique(distances[:: 1 + len(distances) // _SAMPLED], return_counts=True)
    divisor = max(int(values[counts.argmax()]), 1)
    compressor, widths, compressed = zlib.compressobj(strategy=zlib.Z_RLE), [], []
    quotients = distances // divisor  # far faster in NumPy than divmod
    for numbers in (quotients, distances - quotients * divisor):
        widths.append(((largest := int(numbers.max())).bit_length() + 7) // 8)
        narrow = numbers.astype(np.min_scalar_type(largest))
        for byte in range(widths[-1]):
            compressed.append(compressor.compress((narrow >> 8 * byte).astype(np.uint8).data))
    header = _HEADER.pack(len(starts), starts[0], divisor, *widths)
    return b"".join([header, *compressed, compressor.flush()])


def unpack_ranges(packed: bytes) -> Intervals:
    count, first, divisor, *widths = _HEADER.unpack_from(packed)
    data = np.frombuffer(zlib.decompress(packed[_HEADER.size :]), np.uint8)
    planes, distances = iter(data.reshape(-1, 2 * count)), np.zeros(2 * count, np.int64)
    for factor, width in zip((divisor, 1), widths, strict=True):
        for byte in range(width):
            distances += next(planes) * np.int64(factor << 8 * byte)
    gaps, sizes = distances.reshape(2, count)
    stops = first + (gaps + sizes).cumsum()
    return stops - sizes, stops
