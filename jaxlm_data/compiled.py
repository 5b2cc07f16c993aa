"""How hot loops are compiled, and the few machine operations that numba lacks."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.runtime import rtsys
from numba.extending import intrinsic
from numpy.typing import NDArray

Ints = NDArray[np.int64]
int64: Any = np.int64  # the cast, for loops in which NumPy's integers and Python's are one type
F = TypeVar("F", bound=Callable[..., Any])

# For each module, the files whose code or constants its loops contain.
_TABLES = os.path.join(os.path.dirname(__file__), "storage", "tables.py")
_sources: dict[str, set[str]] = {"jaxlm_data.storage.tables": {_TABLES}}


def _compile(fn: F, **options: Any) -> F:
    options["no_cfunc_wrapper"] = True
    try:
        loop = numba.njit(fn, cache=True, error_model="numpy", **options)
    except RuntimeError:  # nowhere to keep compiled code
        return numba.njit(fn, error_model="numpy", **options)
    saved = getattr(loop, "_cache", None)
    if hasattr(saved, "_cache_file") and hasattr(saved, "_load_overload"):
        _adjust(saved, fn)
    return loop


def _adjust(saved: Any, fn: Callable[..., Any]) -> None:
    """Makes two changes to numba's cache of one loop. Both use its private names."""
    # It notices edits to a loop's own file only, so after a `git pull` it would run stale copies
    # of the loops that this one calls. Make it depend on their files too.
    files = _sources.setdefault(fn.__module__, {__file__, fn.__code__.co_filename})
    for value in fn.__globals__.values():
        owner = getattr(value, "__module__", None) or getattr(value, "__name__", None)
        if isinstance(owner, str) and owner in _sources:
            files |= _sources[owner]
    if all(map(os.path.exists, files)):
        saved._cache_file._source_stamp = sorted((f, os.stat(f).st_mtime_ns) for f in files)

    # It imports its whole compiler and SciPy before it loads anything, which takes 0.6 s. Code
    # that is compiled already needs only the runtime.
    def load(signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with contextlib.suppress(OSError):
            return saved._load_overload(signature, context)

    saved.load_overload = load


def jit(fn: F) -> F:
    """Compiles a loop that releases the GIL while it runs."""
    return _compile(fn, nogil=True)


def jit_brief(fn: F) -> F:
    """Compiles a loop of a few microseconds, which keeps the GIL.

    Taking the GIL back from a busy training loop costs up to 5 ms, and a mixture makes a few such
    calls for each source of each batch.
    """
    return _compile(fn)


def jit_inline(fn: F) -> F:
    """Compiles a helper of other loops into its callers."""
    return _compile(fn, forceinline=True)


@intrinsic
def pointer(context: Any, address: Any, dtype: Any) -> Any:
    """Returns the memory at `address` as an unchecked array of `dtype`."""
    result = types.CPointer(dtype.dtype)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), build


@intrinsic
def high_product(context: Any, a: Any, b: Any) -> Any:
    """Returns the upper 64 bits of the 128-bit product of two unsigned integers."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), build


@intrinsic
def lowest_bit(context: Any, word: Any) -> Any:
    """Returns the number of the lowest set bit of a word that is not zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), build


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Asks the CPU to start loading a cache line. It never faults, whatever the address."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, line = ir.IntType(32), builder.inttoptr(args[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [line.type, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(call, [line, word(0), word(2), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), build


@intrinsic
def keep_alive(context: Any, array: Any) -> Any:
    """Counts as a use. numba frees an array after its last use, and an address is not one."""
    return types.void(array), lambda context, *_: context.get_dummy_value()


@jit_inline
def address_of(array: NDArray[Any]) -> int:
    """Returns where an array's data lies. Call `keep_alive` after the address's last use."""
    return int64(array.ctypes.data)


@jit_inline
def count_up_to(table: Any, rows: int, width: int, value: int) -> int:
    """Counts the rows of a flat, sorted table whose first field is at most `value`."""
    low, high = 0, rows
    while low < high:
        middle = (low + high) >> 1
        if table[middle * width] <= value:
            low = middle + 1
        else:
            high = middle
    return low
