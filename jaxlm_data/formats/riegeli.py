"""The container under ArrayRecord, for files with one record a chunk. See `core/riegeli.c`."""

import itertools

import numpy as np
import zstandard

from jaxlm_data import arrays, core
from jaxlm_data.arrays import NO_INTS, Ints, run_starts
from jaxlm_data.formats.base import Blocks, Buffer
from jaxlm_data.io.files import readable

MAGIC = b"\x83\xafp\xd1\r\x88J?"
_FIRST_CHUNK, _WINDOW = 64, 1 << 17  # bytes


def chunk_bounds(path: str, records: int) -> Ints:
    """Returns where each record's chunk begins and the last ends; nothing for other layouts."""
    bounds, known = np.full(records + 1, _FIRST_CHUNK), 0
    with readable(path), open(path, "rb", buffering=0) as file:
        while known < records:
            offset = file.seek(bounds[known])
            found = core.chunk_bounds(file.read(_WINDOW), offset, bounds[known:])
            if found < 1:
                return NO_INTS
            known += found
    return bounds


def records_in(chunks: Blocks) -> tuple[Buffer, Ints]:
    """Returns the chunks' records, joined, and where each ends. Raises `ValueError` for damage."""
    stored = arrays.empty((len(chunks.data),), np.uint8).data
    ends, decoded_sizes = np.empty((2, len(chunks.ends)), np.int64)
    if not core.unwrap_chunks(
        chunks.data, chunks.ends, chunks.offsets, stored, ends, decoded_sizes
    ):
        raise ValueError("a chunk fails its checksum")
    if not decoded_sizes.any():
        return stored, ends
    bounds = np.append(0, ends)
    new_bounds = np.append(0, np.where(decoded_sizes, decoded_sizes, np.diff(bounds)).cumsum())
    records = arrays.empty((int(new_bounds[-1]),), np.uint8).data
    for first, stop in itertools.pairwise(run_starts(decoded_sizes > 0)):
        source, target = (
            stored[bounds[first] : bounds[stop]],
            records[new_bounds[first] : new_bounds[stop]],
        )
        if decoded_sizes[first]:
            _decompress(source, target)
        else:
            target[:] = source
    return records, new_bounds[1:]


def _decompress(frames: memoryview, target: memoryview) -> None:
    """Takes many frames in one call, so that the GIL is released once."""
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(
            frames, read_size=len(frames), read_across_frames=True
        )
        while target and (size := reader.readinto(target)):
            target = target[size:]
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
    if target:
        raise ValueError("a record is too short")
