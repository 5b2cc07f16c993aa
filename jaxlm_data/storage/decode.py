"""The last stage of the read path: fetched bytes become int32 values in a batch."""

from typing import Any

import numpy as np

from jaxlm_data.compiled import Ints, address_of, int64, jit, jit_inline, keep_alive, pointer
from jaxlm_data.storage import example, native, riegeli
from jaxlm_data.storage import tables as t

_INT32 = 4 + t.SIGNED
# The first words of the work area. The rest is scratch for one block.
_INFLATER, _ZSTD, _SCRATCH, _RESERVED = 0, 1, 8, 8 + native.SCRATCH_WORDS


@jit_inline
def _convert(source: Any, out: Any, count: int) -> bool:
    spilled = 0
    for i in range(count):
        value = int64(source[i])
        out[i] = value
        spilled |= value ^ int64(np.int32(value))
    return spilled == 0


@jit
def _widen(source: int, kind: int, target: int, count: int) -> bool:
    """Converts `count` integers of any type. Returns whether they all fit int32."""
    out, width = pointer(target, np.int32), kind & t.WIDTH_BITS
    if kind == 2:
        return _convert(pointer(source, np.uint16), out, count)
    if kind == _INT32:
        native.copy(target, source, 4 * count)
        return True
    if kind == 1:
        return _convert(pointer(source, np.uint8), out, count)
    if kind == 1 + t.SIGNED:
        return _convert(pointer(source, np.int8), out, count)
    if kind == 2 + t.SIGNED:
        return _convert(pointer(source, np.int16), out, count)
    fits, signs = True, 0
    if kind == 4:
        _convert(pointer(source, np.int32), out, count)
    elif not kind & t.SWAPPED:
        fits = _convert(pointer(source, np.int64), out, count)
    else:
        data, unused = pointer(source, np.uint8), 64 - 8 * width if kind & t.SIGNED else 0
        for i in range(count):
            value = 0
            for j in range(width):
                value = value << 8 | int64(data[i * width + j])
            value = value << unused >> unused
            out[i] = value
            fits &= value == out[i]
    for i in range(0 if kind & t.SIGNED else count):
        signs |= out[i]
    return fits and signs >= 0


@jit_inline
def _with_room(work: Ints, size: int) -> Ints:
    """Returns the work area, grown if need be to `size` bytes of scratch. Scratch is kept."""
    if _RESERVED + size // 8 + 8 <= len(work):
        return work
    grown = np.empty(_RESERVED + size // 4 + 8, np.int64)
    native.copy(address_of(grown), address_of(work), 8 * len(work))
    keep_alive(work)
    return grown


@jit
def _gunzip(work: Ints, source: int, size: int, part: Any) -> tuple[Ints, int]:
    unit, width = part[t.PART_UNIT], part[t.PART_TYPE] & t.WIDTH_BITS
    work = _with_room(work, 2 * unit)
    work[_INFLATER] = work[_INFLATER] or native.new_inflater()
    target = address_of(work) + 8 * _RESERVED
    if native.inflate(work[_INFLATER], source, size, target, unit, 0):
        return work, -t.DAMAGED
    if part[t.PART_CODEC] == t.GZIP:
        return work, target
    planes, out = pointer(target, np.uint8), pointer(target + unit, np.uint8)
    for byte in range(width):
        for i in range(unit // width):
            out[i * width + byte] = planes[byte * (unit // width) + i]
    return work, target + unit


@jit
def _unrecord(work: Ints, source: int, piece: Any, part: Any) -> tuple[Ints, int]:
    work = _with_room(work, piece[t.SIZE])
    chunk = address_of(work) + 8 * _RESERVED
    size = riegeli.unframe(source, piece[t.SIZE], piece[t.OFFSET], chunk)
    record, stored, decoded = riegeli.record_in(chunk, size, address_of(work) + 8 * _SCRATCH)
    if decoded < 0 or (decoded and not native.HAS_ZSTD):
        return work, -t.DAMAGED
    work = _with_room(work, size + decoded + 4 * (decoded or stored) + 16)
    record, chunk = record - chunk, address_of(work) + 8 * _RESERVED
    record += chunk
    if decoded:
        work[_ZSTD] = work[_ZSTD] or native.new_zstd()
        if native.unzstd(work[_ZSTD], chunk + size, decoded, record, stored) != decoded:
            return work, -t.DAMAGED
        record, stored = chunk + size, decoded
    target = (chunk + size + decoded + 7) & ~7
    count = example.parse(record, stored, part[t.PART_KEY], part[t.PART_KEY_SIZE], target)
    if count == piece[t.PIECE_TOTAL]:
        return work, target
    return work, -t.TOO_WIDE if count == -t.TOO_WIDE else -t.DAMAGED


@jit_inline
def new_work() -> Ints:
    return np.zeros(_RESERVED, np.int64)


@jit_inline
def free_work(work: Ints) -> None:
    if work[_INFLATER]:
        native.free_inflater(work[_INFLATER])
    if work[_ZSTD]:
        native.free_zstd(work[_ZSTD])


@jit
def decode(work: Ints, pieces: Ints, reads: Ints, first: int, stop: int) -> tuple[Ints, int]:
    """Delivers the pieces of fetched reads of one part. Returns the work area and a fault."""
    part = pointer(reads[first, t.PART], np.int64)
    codec = part[t.PART_CODEC]
    kind = _INT32 if codec == t.RIEGELI else part[t.PART_TYPE]
    unpacked, values = -1, 0
    for r in range(first, stop):
        for p in range(reads[r, t.READ_FIRST], reads[r, t.READ_STOP]):
            piece = pointer(address_of(pieces) + 8 * t.PIECE_WIDTH * p, np.int64)
            source = reads[r, t.READ_ADDRESS] + piece[t.OFFSET] - reads[r, t.OFFSET]
            if codec < t.GZIP:
                values = source
            elif piece[t.OFFSET] != unpacked:
                unpacked = piece[t.OFFSET]
                if codec == t.RIEGELI:
                    work, values = _unrecord(work, source, piece, part)
                else:
                    work, values = _gunzip(work, source, piece[t.SIZE], part)
                if values < 0:
                    return work, -values
            start = values + piece[t.PIECE_SKIP] * (kind & t.WIDTH_BITS)
            if not _widen(start, kind, piece[t.PIECE_TARGET], piece[t.PIECE_COUNT]):
                return work, t.TOO_WIDE
    return work, t.OK
