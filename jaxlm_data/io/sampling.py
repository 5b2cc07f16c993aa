"""A checksum of a little of a file, which tells most that were rewritten from what they were."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

Read = Callable[[Sequence[tuple[int, int]]], Sequence[bytes]]  # of each (offset, size)

_SPOTS, _SPOT = 8, 1 << 10  # bytes in each
WHOLE = 2 * _SPOTS * _SPOT  # bytes up to which the checksum covers all of a file
_GOLDEN = 0.6180339887  # spreads the spots so that they do not all meet one part of a row
_RUNS = (1 << 16, 1 << 18, 1 << 20, 1 << 22)  # bytes
_ENOUGH = 1 << 14  # bytes that are not padding


def checksum(size: int, read: Read) -> int:
    """Takes a few spots. If they are mostly padding, it reads on until it has seen real content."""
    if size <= WHOLE:
        return zlib.crc32(read([(0, size)])[0]) if size else 0
    starts = [int(i * _GOLDEN % 1 * (size - _SPOT)) for i in range(_SPOTS)]
    spots = b"".join(read([(start, _SPOT) for start in starts]))
    total = zlib.crc32(spots)
    if _varied(spots) > len(spots) * 3 // 4:
        return total
    at = seen = 0
    for run in _RUNS:
        (data,) = read([(at, min(run, size - at))])
        total, at, seen = zlib.crc32(data, total), at + len(data), seen + _varied(data)
        if at == size or seen >= _ENOUGH:
            break
    return total


def _varied(data: bytes) -> int:
    """Counts the bytes outside runs of one value, of whatever width."""
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    return 8 * int(np.count_nonzero(words[1:] != words[:-1]))
