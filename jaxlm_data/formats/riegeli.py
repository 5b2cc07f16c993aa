"""The container under ArrayRecord, for files with one record a chunk. See `core/riegeli.c`."""

import numpy as np
import zstandard

from jaxlm_data import arrays, core
from jaxlm_data.arrays import NO_INTS, Ints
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


def records_in(chunks: Blocks) -> list[Buffer]:
    """Checks the chunks' hashes, and returns their records. Raises `ValueError` for damage."""
    data = arrays.empty((sum(map(len, chunks.data)),), np.uint8).data
    starts, stops, sizes = np.empty((3, len(chunks.data)), np.int64)
    if not core.unwrap_chunks(chunks.data, chunks.offsets, data, starts, stops, sizes):
        raise ValueError("a chunk fails its checksum")
    records: list[Buffer] = list(map(data.__getitem__, map(slice, starts.tolist(), stops.tolist())))
    compressed = sizes.nonzero()[0].tolist()
    if compressed:
        try:
            frames = zstandard.ZstdDecompressor().multi_decompress_to_buffer(
                [records[i] for i in compressed],  # type: ignore[misc]
                decompressed_sizes=sizes[compressed].tobytes(),
            )
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from error
        for frame, i in enumerate(compressed):
            records[i] = frames[frame]  # type: ignore[call-overload]
    return records
