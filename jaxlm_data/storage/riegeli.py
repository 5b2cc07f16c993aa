"""The container under ArrayRecord, for files with one record a chunk.

A file is cut into 64 KiB blocks, each led by 24 bytes that interrupt whatever lies there. A chunk
is a 40-byte header (its hash; the data's size and hash; a type and a record count; the decoded
size), then a compression byte, the records' sizes, and the records. Hashes are HighwayHash-64.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxlm_data.compiled import Ints, address_of, jit, jit_inline, keep_alive, pointer
from jaxlm_data.storage import native
from jaxlm_data.storage.example import varint

_BLOCK, _BLOCK_HEADER, _HEADER, _FIRST_CHUNK = 65536, 24, 40, 64
_ONE_RECORD, _ZSTD = 1 << 8 | ord("r"), ord("z")
_SEEDS = np.array(
    [
        [0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3],
        [0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377],
    ],
    np.uint64,
)
_KEY = np.frombuffer(b"Riegeli/records\n" * 2, np.uint64)
_KEY_ROTATED = _KEY << np.uint64(32) | _KEY >> np.uint64(32)
_START = np.concatenate([_SEEDS[0] ^ _KEY, _SEEDS[1] ^ _KEY_ROTATED, *_SEEDS])  # v0 v1 mul0 mul1
_ZIPPER = (3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7)


@intrinsic
def _absorb(context: Any, state: Any, packet: Any) -> Any:
    """One round of HighwayHash on 32 bytes, as vector instructions."""

    def build(context: Any, b: Any, signature: Any, args: Any) -> Any:
        lanes, octets = ir.VectorType(ir.IntType(64), 4), ir.VectorType(ir.IntType(8), 32)
        zipper = ir.VectorType(ir.IntType(32), 32)([i + at for at in (0, 16) for i in _ZIPPER])

        def product(low: Any, high: Any) -> Any:
            return b.mul(b.and_(low, lanes([2**32 - 1] * 4)), b.lshr(high, lanes([32] * 4)))

        def zipped(value: Any) -> Any:
            value = b.bitcast(value, octets)
            return b.bitcast(b.shuffle_vector(value, value, zipper), lanes)

        addresses = [*(b.add(args[0], args[0].type(32 * i)) for i in range(4)), args[1]]
        slots = [b.inttoptr(address, lanes.as_pointer()) for address in addresses]
        v0, v1, mul0, mul1, data = (b.load(slot, align=1) for slot in slots)
        v1 = b.add(v1, b.add(mul0, data))
        mul0 = b.xor(mul0, product(v1, v0))
        v0 = b.add(v0, mul1)
        mul1 = b.xor(mul1, product(v0, v1))
        v0 = b.add(v0, zipped(v1))
        for slot, value in zip(slots, (v0, b.add(v1, zipped(v0)), mul0, mul1), strict=False):
            b.store(value, slot, align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), build


@jit
def _hash(data: int, size: int, scratch: int) -> Any:
    words, halves = pointer(scratch, np.uint64), pointer(scratch, np.uint32)
    packet, rest = scratch + 128, size & 31
    for i in range(16):
        words[i] = _START[i]
    for at in range(data, data + size - rest, 32):
        _absorb(scratch, at)
    if rest:
        for i in range(4):
            words[i] += np.uint64(rest << 32 | rest)
            words[16 + i] = 0
        for i in range(8, 16):
            half = np.int64(halves[i])
            halves[i] = half << rest | half >> 32 - rest
        native.copy(packet, data + size - rest, rest & ~3)
        if rest & 16:
            native.copy(packet + 28, data + size - 4, 4)
        elif rest & 3:
            odd, out = pointer(data + size - (rest & 3), np.uint8), pointer(packet, np.uint8)
            out[16], out[17], out[18] = odd[0], odd[(rest & 3) >> 1], odd[(rest & 3) - 1]
        _absorb(scratch, packet)
    for _ in range(4):
        for i in range(8):
            halves[32 + i] = halves[i ^ 5]
        _absorb(scratch, packet)
    return np.int64(words[0] + words[4] + words[8] + words[12])


@jit_inline
def unframe(source: int, size: int, offset: int, target: int) -> int:
    """Copies bytes that lay at `offset` in the file, less the block headers. Returns the size."""
    at = kept = 0
    while at < size:
        inside = (offset + at) % _BLOCK
        if inside < _BLOCK_HEADER:
            at += _BLOCK_HEADER - inside
        else:
            run = min(size - at, _BLOCK - inside)
            native.copy(target + kept, source + at, run)
            at, kept = at + run, kept + run
    return kept


@jit
def record_in(chunk: int, size: int, scratch: int) -> tuple[int, int, int]:
    """Checks an unframed chunk, and returns its record's address and stored size.

    The third value is its size after zstd, 0 if it is stored plainly, and -1 if it is damaged.
    """
    header, data, end = pointer(chunk, np.int64), chunk + _HEADER, chunk + size
    if size <= _HEADER or header[1] != size - _HEADER or header[3] != _ONE_RECORD:
        return 0, 0, -1
    if header[0] != _hash(chunk + 8, 32, scratch) or header[2] != _hash(data, header[1], scratch):
        return 0, 0, -1
    compression = pointer(data, np.uint8)[0]
    sizes, at = varint(data + 1, end)
    if not 0 <= sizes <= end - at or (compression != 0 and compression != _ZSTD):
        return 0, 0, -1
    decoded, at = varint(at + sizes, end) if compression else (0, at + sizes)
    return at, end - at, decoded if at <= end and decoded < 1 << 31 else -1


@jit
def chunk_bounds(descriptor: int, file_size: int, records: int, zstd: bool) -> Ints:
    """Returns where each record's chunk begins and the last ends; nothing for other layouts."""
    bounds, buffer = np.empty(records + 1, np.int64), np.empty(16 + _BLOCK // 8, np.int64)
    bounds[0], window = _FIRST_CHUNK, address_of(buffer) + 128
    start = stop = 0  # the bytes of the file that are in the window
    for i in range(records):
        if bounds[i] + 72 > stop:
            start, stop = bounds[i], min(bounds[i] + _BLOCK, file_size)
            if stop - start < 72 or not native.read_fully(descriptor, window, stop - start, start):
                return bounds[:0]
        unframe(window + bounds[i] - start, 72, bounds[i], address_of(buffer))
        compression, size = buffer[5] & 255, _HEADER + buffer[1]
        if buffer[3] != _ONE_RECORD or not (compression == 0 or (zstd and compression == _ZSTD)):
            return bounds[:0]
        if not _HEADER < size < file_size:
            return bounds[:0]
        usable = _BLOCK - _BLOCK_HEADER
        crossed = (size + (bounds[i] + usable - 1) % _BLOCK) // usable
        bounds[i + 1] = bounds[i] + size + crossed * _BLOCK_HEADER
    keep_alive(buffer)
    return bounds
