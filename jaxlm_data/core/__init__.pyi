"""The core's functions. Arrays must be contiguous, and results go into the last arguments.

A bad index or size raises `ValueError`. What is wrong with a file comes back as a status.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Ints: TypeAlias = NDArray[np.int64]
_Int32s: TypeAlias = NDArray[np.int32]
_Keys: TypeAlias = NDArray[np.uint64]
_Floats: TypeAlias = NDArray[np.float64]
_Bytes: TypeAlias = bytes | bytearray | memoryview | NDArray[np.integer]
# `Checks` in core.h: a table's bytes, their sums, a bit for each block that has passed, and what
# to call with the number of one that fails.
_Checks: TypeAlias = tuple[memoryview, memoryview, _Bytes, Callable[[int], None]]

class _LazyTable(Protocol):
    for_core: tuple[NDArray[np.generic], _Checks]

UNREADABLE: int
DAMAGED: int
TOO_WIDE: int
NO_FEATURE: int
BAD_VALUE: int
MISMATCH: int
CHECKED_BLOCK: int  # bytes

# Index arithmetic: see permute.c, blend.c and pack.c.
def row_keys(seed: int, purpose: int, epochs: _Ints, indices: _Ints, out: _Keys, /) -> None: ...
def combine_keys(keys: _Keys, values: _Ints, out: _Keys, /) -> None: ...
def scale_keys(keys: _Keys, bounds: _Ints, out: _Ints, /) -> None: ...
def permute(
    indices: _Ints, epochs: _Ints, n: int, seed: int, purpose: int, backwards: bool, out: _Ints, /
) -> None: ...
def permute_blocks(
    indices: _Ints,
    epochs: _Ints,
    n: int,
    seed: int,
    purpose: int,
    block: int,
    window: int,
    backwards: bool,
    out: _Ints,
    /,
) -> None: ...
def swap_places(values: _Ints, first: _Ints, second: _Ints, /) -> None: ...
def pick_slots(eligible: NDArray[np.bool_], keys: _Keys, counts: _Ints, out: _Ints, /) -> None: ...
def all_below(values: _Ints, bound: int, /) -> bool:
    """Returns whether every value lies in 0 … bound - 1."""

def even_locate(
    nodes: _Keys, leaves: int, root: int, positions: _Ints, sources: _Ints, draws: _Ints, /
) -> None: ...
def even_counts(nodes: _Keys, leaves: int, root: int, position: int, counts: _Ints, /) -> None: ...
def greedy_advance(
    weights: _Floats, limits: _Ints, every: int, counts: _Ints, start: int, snapshots: _Ints, /
) -> None: ...
def greedy_locate(
    weights: _Floats,
    limits: _Ints,
    every: int,
    snapshots: _Ints | _LazyTable,
    positions: _Ints,
    sources: _Ints,
    draws: _Ints,
    /,
) -> None: ...
def pack_bins(
    sizes: _Int32s, capacity: int, most: int, scratch: _Int32s, items: _Int32s, starts: _Int32s, /
) -> int:
    """Returns the number of bins."""

# Checksums: see crc.c.
def crc32c(data: _Bytes, crc: int, /) -> int:
    """Returns the CRC-32C. `crc` is that of the bytes before these, or 0."""

def join_crcs(first: int, second: int, second_size: int, /) -> int:
    """Returns the CRC-32C of two runs of bytes, end to end, from that of each."""

def sum_pieces(data: _Bytes, ends: _Ints, out: _Ints, /) -> None:
    """Writes the CRC-32C of each piece of `data`, given the byte at which each ends."""

def sum_blocks(data: _Bytes, seed: int, out: _Bytes, /) -> None:
    """Writes `crc32c(block, seed)` in 4 bytes for each `CHECKED_BLOCK`. The last may be short."""

def find_damage(data: _Bytes, seed: int, sums: _Bytes, /) -> int:
    """Returns the first block that does not give what `sum_blocks` wrote, or -1."""

# The cache's tables: see table.c.
class Mapping(bytes):
    """A read-only buffer over a file, which holds no descriptor."""

    def __new__(cls, descriptor: int, size: int, /) -> Mapping: ...
    def remap(self, descriptor: int, /) -> None:
        """Shows another file of the same size, at the same address."""

def check_rows(checks: _Checks, layout: tuple[int, int, int, int], indices: _Ints, /) -> None:
    """Checks the blocks that some rows lie in. `layout` has the fields of `RowLayout`."""

# Reading: see fetch.c, checked.c, gather.c and place.c. The first two classes are capsules.
class File: ...
class Stream: ...
class Plan: ...

def open_file(
    path: bytes,
    size: int,
    modified: int,
    changed: int,
    most_held: int,
    checksums: tuple[File | None, int, int, int] | None,
    /,
) -> File:
    """Notes what a file must stay. It keeps a descriptor only while fewer than `most_held` do.

    `checksums` has the fields of `Checksums` in io/files.py.
    """

def renew_file(file: File, modified: int, changed: int, /) -> None: ...
def open_stream(
    number: int,
    ranges: _Ints | _LazyTable,
    blocks: _Ints | _LazyTable,
    parts: tuple[tuple[File | None, str, bool, bytes], ...],
    memory: _Bytes | _LazyTable,
    forbidden: int,
    /,
) -> Stream: ...
def plan(requests: tuple[tuple[object, ...], ...], rows: int, /) -> Plan | int:
    """Checks spans for so many rows. `Request` in corpus/gather.py has the fields of `Placing`.

    Returns a plan, or the number of a request whose spans are bad.
    """

def gather(
    outputs: list[_Int32s], plan: Plan, edges: _Ints, awaited: _Bytes, /
) -> tuple[int, int, bytes, int]:
    """Fills the batches between `edges` among a plan's rows. `outputs` has each one's in turn.

    Returns (0, 0, the pieces that are left for Python) or (another status, a detail, the piece that
    failed), and then how many bytes it read. The detail of MISMATCH is the offset of the block in
    its file, and any other is errno. `Report` in core.h describes `awaited`.
    """

def blank(outputs: list[_Int32s], request: object, starts: _Ints, stops: _Ints, /) -> None: ...
def fetch(
    files: tuple[File, ...],
    offsets: _Ints,
    sizes: _Ints,
    starts: _Ints,
    out: _Bytes,
    awaited: _Bytes,
    /,
) -> tuple[int, int, int]:
    """Reads ranges to their `starts` in `out`. Returns a status, a detail, and which failed."""

def scatter(
    outputs: list[_Int32s],
    values: Sequence[_Bytes],
    dtype: str,
    forbidden: int,
    pieces: _Ints,
    which: _Ints,
    starts: _Ints,
    /,
) -> tuple[int, int]:
    """Fills piece i from values[which[i]][starts[i]:]. Returns a status, and which failed."""

# Records: see example.c, riegeli.c and tfrecord.c.
def parse_examples(
    records: _Bytes, record_ends: _Ints, key: bytes, out: _Int32s, ends: _Ints, /
) -> tuple[int, int]:
    """Returns a status, and the record that failed."""

def sign_examples(records: _Bytes, record_ends: _Ints, out: _Ints, /) -> None:
    """Gives each record a hash of the names of its features that have values."""

def encode_examples(
    keys: list[bytes], values: _Int32s, ends: _Ints, out: _Bytes, starts: _Ints, /
) -> None: ...
def unwrap_chunks(
    chunks: _Bytes, chunk_ends: _Ints, offsets: _Ints, out: _Bytes, ends: _Ints, decoded: _Ints, /
) -> bool:
    """Joins the chunks' records in `out`. Returns whether every chunk is whole."""

def chunk_bounds(window: bytes, offset: int, bounds: _Ints, /) -> int: ...
def record_checksum(data: _Bytes, /) -> int:
    """Returns TFRecord's masked CRC-32C."""

def unwrap_records(data: _Bytes, out: _Bytes, ends: _Ints, /) -> tuple[int, int]:
    """Joins the whole records of a TFRecord file in `out`. Returns a status, and their number."""
