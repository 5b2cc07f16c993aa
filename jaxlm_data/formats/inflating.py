"""Inflates zlib streams of one size. `core/bind_inflate.c` says why there are two ways."""

import functools
import os
import sys

import deflate
import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Array
from jaxlm_data.formats.base import Blocks


@functools.cache
def _has_libdeflate() -> bool:
    path = getattr(sys.modules.get(deflate.zlib_decompress.__module__), "__file__", None)
    return path is not None and core.borrow_libdeflate(os.fsencode(path))


def inflate(blocks: Blocks, size: int) -> Array:
    """Returns a row of `size` bytes for each block. Raises `ValueError` for damage."""
    chunks = arrays.empty((len(blocks.ends), size), np.uint8)
    if _has_libdeflate():
        if not core.inflate_chunks(blocks.data, blocks.ends, chunks):
            raise ValueError("a chunk does not inflate")
        return chunks
    for chunk, block in zip(chunks, blocks, strict=True):
        try:
            chunk.data[:] = deflate.zlib_decompress(block, size)
        except deflate.DeflateError as error:
            raise ValueError("a chunk does not inflate") from error
    return chunks
