"""The argument checks that every layer shares, so that one mistake gets one message everywhere.

Each takes the argument's name and value, and returns the value in its plain type or raises.
"""

import difflib
import fnmatch
import math
import numbers
import operator
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import SupportsIndex, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Int32s, Ints
from jaxlm_data.errors import CALLER, spell

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
_INT64 = np.dtype(np.int64)
T = TypeVar("T")

_TOKENS = re.compile(r"(\d[\d_]{0,24}(?:\.\d{1,18})?) ?([KMBGT]?)(?: ?tokens)?", re.ASCII | re.I)
_POWERS = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}
_NEAR = 0.65  # difflib's likeness, from which one word is taken as a slip for another
_LONGEST_SLIP = 200  # characters


def integer(name: str, value: object, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, but is {number}.")
    return number


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a positive number, but is {value!r:.60}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, but is {value!r}.")
    return float(value)


def token_count(name: str, value: object, least: int = 1) -> int:
    """Reads a whole number, which may be written as 2e12, "2T", "1.5B", "300M" or "64K"."""
    exact = None
    if isinstance(value, str) and (found := _TOKENS.fullmatch(value.strip())):
        exact = Fraction(found[1].replace("_", "")) * 10 ** _POWERS[found[2].upper()]
    elif isinstance(value, float) and math.isfinite(value):
        exact = Fraction(str(value))
    elif not isinstance(value, str | float):
        return integer(name, value, least)
    if exact is None or exact.denominator > 1:
        raise ValueError(
            f"{name} must be a whole number of tokens, such as 2e12, 2T or 300B, but is "
            f"{value!r:.60}."
        )
    return integer(name, exact.numerator, least)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence, with a space before it, that names a very similar choice; or nothing."""
    if len(word) > _LONGEST_SLIP:  # difflib's time grows with the square of the length
        return ""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, 1, _NEAR)
    return f" The nearest is {by_lower[near[0]]!r}." if near else ""


def token_id(name: str, value: object) -> int:
    return integer(name, value, INT32_MIN, INT32_MAX)


def token_ids(name: str, values: object) -> tuple[int, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of ids such as (1,), but is {values!r}.")
    return tuple(token_id(f"each id in {name}", value) for value in values)


def share(name: str, value: float) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number between 0 and 1, but is {value!r:.60}.")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, but is {value!r}.")
    return float(value)


def one_of(name: str, value: T, *choices: object) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def mapping(name: str, value: T, example: str) -> T:
    """Takes a dict, or anything else with keys. `example` shows the form that is wanted."""
    if not hasattr(value, "keys"):
        raise TypeError(f"{name} must be a dict such as {example}, not {type(value).__name__}.")
    return value


def name_list(name: str, value: object, what: str) -> tuple[str, ...]:
    """Reads a list of names, or one string of them joined by commas. None gives no names."""
    if value is None:
        return ()
    given = map(str.strip, value.split(",")) if isinstance(value, str) else value
    names = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, str) and each for each in names):
        raise TypeError(f"{name} takes names of {what}, but got {value!r:.60}.")
    return tuple(map(str, names))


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


# `ignore=`: the fields, columns and files that a user has chosen to pass over.
#
# Whatever in the input could change what a model learns is honoured or refused. This is the one way
# to say that it should be neither, so every reader takes the same names and words the remedy alike.
Ignore = str | Iterable[str] | None


def ignored_names(ignore: Ignore) -> tuple[str, ...]:
    return tuple(sorted(set(name_list("ignore", ignore, "fields, columns or files"))))


def is_ignored_file(path: str, ignored: Sequence[str]) -> bool:
    """A file is named by the end of its path, in which wildcards may stand, as in "*.csv.gz"."""
    return bool(ignored) and any(
        f"/{path}".endswith(f"/{name}") or fnmatch.fnmatchcase(f"/{path}", f"*/{name}")
        for name in ignored
    )


def how_to_ignore(*names: str) -> str:
    """Spells the remedy, as in "To pass it over, give ignore=['labels']"."""
    whom = "the source " if CALLER.get() == "config" else ""
    return f"give {whom}{spell('ignore', list(names))}"
