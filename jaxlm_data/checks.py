"""The argument checks that every layer shares. Each returns the value, or names what is wrong."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Int32s, Ints

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
_INT64 = np.dtype(np.int64)
T = TypeVar("T")


def integer(name: str, value: object, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, but is {number}.")
    return number


def token_id(name: str, value: object) -> int:
    return integer(name, value, INT32_MIN, INT32_MAX)


def token_ids(name: str, values: object) -> tuple[int, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of ids such as (1,), but is {values!r}.")
    return tuple(token_id(f"each id in {name}", value) for value in values)


def share(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, but is {value!r}.")
    return float(value)


def one_of(name: str, value: T, *choices: object) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def position_in(index: SupportsIndex, count: int, unit: str) -> int:
    """Reads an index as a list does, so that -1 is the last."""
    number = operator.index(index)
    if not -count <= number < count:
        raise IndexError(f"Index {number} is out of range for {count} {unit}.")
    return number % count


def as_int32(name: str, values: ArrayLike) -> Int32s:
    """Converts without changing any value, or raises."""
    array = np.asarray(values)
    if array.size and array.dtype != np.int32:
        if array.dtype.kind not in "iub":
            raise TypeError(f"{name} must hold integers, but its type is {array.dtype}.")
        if int(array.min()) < INT32_MIN or int(array.max()) > INT32_MAX:
            raise ValueError(f"{name} holds values that do not fit int32.")
    return array.astype(np.int32, copy=False)


def as_int64(name: str, values: ArrayLike) -> Ints:
    """Returns integers as the core takes them, without a copy if they are so already."""
    if type(values) is np.ndarray and values.dtype is _INT64 and values.strides == (8,):
        return values  # a mixture asks several times for each source of each batch
    array = np.asarray(values)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, but their type is {array.dtype}.")
    return array.astype(np.int64, "C", copy=False)
