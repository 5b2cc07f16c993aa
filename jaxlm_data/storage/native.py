"""The C functions that compiled loops call: the system's, libdeflate's and zstd's."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types

from jaxlm_data.compiled import jit_inline, pointer

_libc = ctypes.CDLL(None)
_int, _long = types.int32, types.int64
LINUX = sys.platform == "linux"


def _bundled(package: str, pattern: str) -> ctypes.CDLL | None:
    """Opens the C library inside a Python package."""
    spec = importlib.util.find_spec(package)
    found = sorted(Path(spec.origin).parent.glob(pattern)) if spec and spec.origin else []
    try:
        return ctypes.CDLL(str(found[0])) if found else None
    except OSError:
        return None


def _function(library: ctypes.CDLL | None, name: str, result: Any, *arguments: Any) -> Any:
    """Declares a C function. One that is missing links to `abort`, so check before calling it."""
    address = ctypes.cast(getattr(library, name, _libc.abort), ctypes.c_void_p).value
    binding.add_symbol(f"jaxlm_data_{name}", address)
    return types.ExternalFunction(f"jaxlm_data_{name}", result(*arguments))


_deflate, _zstd = _bundled("deflate", "_deflate*.so"), _bundled("zstandard", "_cffi*.so")
HAS_DEFLATE = hasattr(_deflate, "libdeflate_zlib_decompress")
HAS_ZSTD = hasattr(_zstd, "ZSTD_decompressDCtx")

new_inflater = _function(_deflate, "libdeflate_alloc_decompressor", _long)
free_inflater = _function(_deflate, "libdeflate_free_decompressor", types.void, _long)
inflate = _function(_deflate, "libdeflate_zlib_decompress", _int, *[_long] * 6)
new_zstd = _function(_zstd, "ZSTD_createDCtx", _long)
free_zstd = _function(_zstd, "ZSTD_freeDCtx", _long, _long)
unzstd = _function(_zstd, "ZSTD_decompressDCtx", _long, *[_long] * 5)

copy = _function(_libc, "memcpy", _long, _long, _long, _long)
close = _function(_libc, "close", _int, _int)
_open = _function(_libc, "open", _int, _long, _int)
_pread = _function(_libc, "pread", _long, _int, _long, _long, _long)
_preadv2 = _function(_libc, "preadv2", _long, _int, _long, _int, _long, _int)
_fadvise = _function(_libc, "posix_fadvise", _int, _int, _long, _long, _int)
_statx = _function(_libc, "statx", _int, _int, _long, _int, _int, _long)
_fstat = _function(_libc, "fstat", _int, _int, _long)
_getpid = _function(_libc, "getpid", _int)
_vm_writev = _function(_libc, "process_vm_writev", _long, _int, *[_long] * 5)

_READ_ONLY = os.O_RDONLY | os.O_CLOEXEC
SCRATCH_WORDS = 64  # what the functions below need at their `scratch` address


@jit_inline
def open_file(path: int) -> int:
    return _open(path, _READ_ONLY)


@jit_inline
def read_fully(descriptor: int, target: int, size: int, offset: int) -> bool:
    while size > 0:
        got = _pread(descriptor, target, size, offset)
        if got <= 0:
            return False
        target, size, offset = target + got, size - got, offset + got
    return True


@jit_inline
def read_if_cached(descriptor: int, target: int, size: int, offset: int, scratch: int) -> bool:
    """Reads only if no disk has to be waited for (RWF_NOWAIT)."""
    vector = pointer(scratch, np.int64)
    vector[0], vector[1] = target, size
    return LINUX and _preadv2(descriptor, scratch, 1, offset, 8) == size


@jit_inline
def will_need(descriptor: int, size: int, offset: int) -> None:
    """Has the system start reading, without waiting for it (POSIX_FADV_WILLNEED)."""
    if LINUX:
        _fadvise(descriptor, offset, size, 3)


@jit_inline
def copy_mapped(vectors: int, count: int, target: int, size: int, scratch: int) -> bool:
    """Has the kernel gather (address, size) pairs from a memory map, in one call.

    Touching the map ourselves would raise SIGBUS if the file had shrunk. This just fails.
    """
    vector = pointer(scratch, np.int64)
    vector[0], vector[1] = target, size
    return LINUX and _vm_writev(_getpid(), vectors, count, scratch, 1, 0) == size


@jit_inline
def size_and_time(descriptor: int, scratch: int) -> tuple[int, int]:
    """Returns a file's size and its modification time in nanoseconds, or (-1, -1)."""
    stat = pointer(scratch, np.int64)
    stat[32] = 0  # an empty path
    if LINUX:
        if _statx(descriptor, scratch + 256, 0x1000, 0x240, scratch) == 0:
            return stat[5], stat[14] * 10**9 + (stat[15] & 0xFFFFFFFF)
    elif _fstat(descriptor, scratch) == 0:  # macOS
        return stat[12], stat[6] * 10**9 + stat[7]
    return -1, -1
