"""TFRecord's framing: each record is a length, its checksum, the data, and the data's checksum."""

import functools
import struct

import numpy as np

from jaxlm_data.arrays import Array

HEADER, FOOTER = struct.Struct("<QI"), struct.Struct("<I")

_WIDTH = 512  # bytes in a block
_PLACES = np.arange(_WIDTH) * 256
_AT_ONCE = 1024  # blocks
_START = b"\x54\x64\x1f\x64"  # takes a register of zeros to the ones that a CRC begins with


@functools.cache
def _shares() -> tuple[Array, list[list[int]]]:
    """Returns what each byte adds to the CRC from each place in a block; the first 4 as lists."""
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = last >> 1 ^ (last & 1) * np.uint32(0x82F63B78)
    shares = [last]
    while len(shares) < _WIDTH:
        shares.append(shares[-1] >> 8 ^ last[shares[-1] & 255])
    table = np.array(shares[::-1])
    return table.ravel(), table[:4].tolist()


def checksum(data: bytes) -> int:
    """Returns the masked CRC-32C. A CRC is linear, so NumPy can sum each block on its own."""
    table, (first, second, third, fourth) = _shares()
    padding = bytes(-(len(_START) + len(data)) % _WIDTH)
    blocks = np.frombuffer(padding + _START + data, np.uint8).reshape(-1, _WIDTH)
    crc = 0
    for start in range(0, len(blocks), _AT_ONCE):
        shares = table.take(blocks[start : start + _AT_ONCE] + _PLACES)
        for block in np.bitwise_xor.reduce(shares, axis=1).tolist():
            carried = first[crc & 255] ^ second[crc >> 8 & 255] ^ third[crc >> 16 & 255]
            crc = block ^ carried ^ fourth[crc >> 24]
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=1 << 14)
def length_in(header: bytes) -> int | None:
    """Returns the length that a record's header gives, or None if this is no header."""
    if len(header) != HEADER.size:
        return None
    length, expected = HEADER.unpack(header)
    return length if checksum(header[:8]) == expected else None


def is_tfrecord(head: bytes) -> bool:
    return length_in(head[: HEADER.size]) is not None
