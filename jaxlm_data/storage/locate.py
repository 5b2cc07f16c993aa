"""The first stage of the read path: ops become byte ranges, sorted and merged."""

from typing import Any

import numpy as np

from jaxlm_data.compiled import (
    Ints,
    address_of,
    count_up_to,
    int64,
    jit,
    jit_inline,
    keep_alive,
    pointer,
)
from jaxlm_data.storage import native
from jaxlm_data.storage import tables as t

_LONGEST_PIECE = 1 << 15  # elements; with the next line, it keeps local reads in the CPU's cache
_LONGEST_READ, _LONGEST_REQUEST = 1 << 18, 1 << 22  # bytes
_REQUEST_GAP = 1 << 14  # unwanted bytes that are worth fetching to save a remote request


@jit_inline
def _fill(target: int, count: int, what: int, value: int) -> None:
    out = pointer(target, np.int32)
    if what == t.UP or what == t.DOWN:
        step = 1 if what == t.UP else -1
        for i in range(count):
            out[i] = value + step * i
    else:
        for i in range(count):
            out[i] = value


@jit_inline
def _first_piece(stream: Any, position: int, count: int, piece: Any) -> int:
    """Describes as many of `count` elements as lie together, and returns how many those are."""
    ranges, n = pointer(stream[t.STREAM_RANGES], np.int64), stream[t.STREAM_RANGE_COUNT]
    if position < 0 or position + count > ranges[2 * n]:
        raise IndexError("An op reads outside its stream.")
    r = count_up_to(ranges, n, 2, position) - 1
    count = min(count, ranges[2 * r + 2] - position)
    position += ranges[2 * r + 1] - ranges[2 * r]
    blocks = pointer(stream[t.STREAM_BLOCKS], np.int64)
    b = count_up_to(blocks, stream[t.STREAM_BLOCK_COUNT], t.BLOCK_WIDTH, position) - 1
    block = pointer(stream[t.STREAM_BLOCKS] + 8 * t.BLOCK_WIDTH * b, np.int64)
    skip = position - block[t.BLOCK_FIRST]
    piece[t.PIECE_TOTAL] = block[t.BLOCK_WIDTH + t.BLOCK_FIRST] - block[t.BLOCK_FIRST]
    count = min(count, piece[t.PIECE_TOTAL] - skip)
    piece[t.PART] = stream[t.STREAM_PARTS] + 8 * t.PART_WIDTH * block[t.BLOCK_PART]
    part = pointer(piece[t.PART], np.int64)
    if part[t.PART_CODEC] >= t.GZIP:
        piece[t.OFFSET], piece[t.SIZE] = block[t.BLOCK_OFFSET], block[t.BLOCK_SIZE]
    else:
        width = part[t.PART_TYPE] & t.WIDTH_BITS
        count = min(count, _LONGEST_PIECE)
        piece[t.OFFSET], piece[t.SIZE] = block[t.BLOCK_OFFSET] + skip * width, count * width
        skip = 0
    piece[t.PIECE_SKIP], piece[t.PIECE_COUNT] = skip, count
    return count


@jit
def pieces_of(ops: Ints, columns: Ints) -> Ints:
    """Does the fills, and cuts the copies into pieces. `columns` has (address, size) rows."""
    pieces, n = np.empty((len(ops) + 16, t.PIECE_WIDTH), np.int64), 0
    for i in range(len(ops)):
        column, offset, count = ops[i, t.OP_COLUMN], ops[i, t.OP_OFFSET], ops[i, t.OP_COUNT]
        if count < 0 or offset < 0 or offset + count > columns[column, 1]:
            raise IndexError("An op writes outside its column.")
        target, what, value = columns[column, 0] + 4 * offset, ops[i, t.OP_WHAT], ops[i, t.OP_VALUE]
        if what <= t.DOWN:
            _fill(target, count, what, value)
            continue
        while count:
            if n == len(pieces):
                grown = np.empty((2 * n, t.PIECE_WIDTH), np.int64)
                native.copy(address_of(grown), address_of(pieces), 8 * pieces.size)
                keep_alive(pieces)
                pieces = grown
            piece = pointer(address_of(pieces) + 8 * t.PIECE_WIDTH * n, np.int64)
            done = _first_piece(pointer(what, np.int64), value, count, piece)
            piece[t.PIECE_TARGET] = target
            n, target, value, count = n + 1, target + 4 * done, value + done, count - done
    return pieces[:n]


@jit
def in_file_order(pieces: Ints) -> Ints:
    """Radix-sorts pieces by part and offset. Keys may collide: that only costs a merge."""
    n = len(pieces)
    keys, order, spare = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    varying = int64(0)
    for i in range(n):
        part = pointer(pieces[i, t.PART], np.int64)
        number = (part[t.PART_OWNER] & 0x7FFF) << 16 | part[t.PART_INDEX] & 0xFFFF
        keys[i], order[i] = number << 32 | pieces[i, t.OFFSET] >> 10 & 0xFFFFFFFF, i
        varying |= keys[i] ^ keys[0]
    places = np.empty(257, np.int64)
    for shift in range(0, 64, 8):
        if varying >> shift & 255:
            for digit in range(257):
                places[digit] = 0
            for i in range(n):
                places[(keys[i] >> shift & 255) + 1] += 1
            for digit in range(256):
                places[digit + 1] += places[digit]
            for j in range(n):
                i = order[j]
                spare[places[keys[i] >> shift & 255]] = i
                places[keys[i] >> shift & 255] += 1
            order, spare = spare, order
    out = np.empty_like(pieces)
    for i in range(n):
        for field in range(t.PIECE_WIDTH):
            out[i, field] = pieces[order[i], field]
    return out


@jit
def reads_of(pieces: Ints) -> Ints:
    """Merges neighbouring pieces whose bytes touch."""
    reads, n = np.empty((len(pieces), t.READ_WIDTH), np.int64), 0
    part = start = stop = gap = longest = int64(0)
    for i in range(len(pieces)):
        low, high = pieces[i, t.OFFSET], pieces[i, t.OFFSET] + pieces[i, t.SIZE]
        near = pieces[i, t.PART] == part and low <= stop + gap and high >= start - gap
        if near and max(stop, high) - min(start, low) <= max(longest, stop - start):
            start, stop = min(start, low), max(stop, high)
        else:
            if pieces[i, t.PART] != part:
                part = pieces[i, t.PART]
                file = pointer(part, np.int64)[t.PART_FILE]
                remote = file != 0 and pointer(file, np.int64)[t.FILE_PATH] == 0
                gap, longest = (_REQUEST_GAP, _LONGEST_REQUEST) if remote else (0, _LONGEST_READ)
            start, stop = low, high
            reads[n, t.PART], reads[n, t.READ_FIRST], reads[n, t.READ_ADDRESS] = part, i, 0
            n += 1
        reads[n - 1, t.OFFSET], reads[n - 1, t.SIZE] = start, stop - start
        reads[n - 1, t.READ_STOP] = i + 1
    return reads[:n]
