"""The columns of a row: their shapes, their types and their sides.

Most rows hold one sequence, in `tokens`, `targets`, `mask` and so on. Those of `Pairs` and `Zip`
hold several. Each sequence is a *side*, known by the prefix that its columns share: "encoder_",
"chosen_", or "" for the plain one. Token budgets, `Batches(length=…)` and `show` all depend on the
sides, and a name alone can mislead: a user's `original_tokens` is a copy, and not a second side.
So a kind declares its sides, and a transform's columns inherit theirs. Only for a column that is
new, from a file or from a user's code, does `assign_sides` have to judge by its name and shape.
"""

import dataclasses
import math
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Allocator, Array, Batch
from jaxlm_data.checks import as_int32

_ALWAYS_INTEGERS = {"tokens", "encoder_tokens", "segment_ids", "positions", "attention_span"}
_BESIDE_TOKENS = ("targets", "mask", "segment_ids", "positions")

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(slots=True, repr=False)
class Column:
    """Columns are equal if their values can share an array, whatever their sides."""

    shape: tuple[int, ...]  # in one row
    dtype: np.dtype[Any] = dataclasses.field(default=np.dtype(np.int32))
    side: str | None = dataclasses.field(default=None, compare=False)  # None: it is part of none

    def __repr__(self) -> str:
        return f"{self.shape}" if self.dtype == np.int32 else f"{self.shape} of floats"


Columns = dict[str, Column]

PER_ROW = Column(())  # one integer for each row, as in `source` and `index`


def columns_in(batch: Batch) -> Columns:
    return {name: Column(values.shape[1:], values.dtype) for name, values in batch.items()}


def row_bytes(shapes: Shapes) -> int:
    return max(4 * sum(map(math.prod, shapes.values())), 1)


def allocator_for(columns: Columns, rows: int) -> Allocator:
    return Allocator({name: ((rows, *c.shape), c.dtype) for name, c in columns.items()})


def sides_in(columns: Columns) -> list[str]:
    """Returns the prefix of each side, with the plain one last."""
    sides = [c.side for name, c in columns.items() if c.side is not None and _is_tokens(name, c)]
    return sorted(sides, key=lambda side: not side)


def _is_tokens(name: str, column: Column) -> bool:
    return name == f"{column.side}tokens"


def is_encoder(side: str) -> bool:
    """An encoder's `mask` marks its text, and not a loss."""
    return side.endswith("encoder_")


def has_own_columns(side: str, columns: Container[str]) -> bool:
    """Whether a side has more than its tokens, such as a mask."""
    return any(side + name in columns for name in _BESIDE_TOKENS)


def assign_sides(columns: Columns, inherited: Columns, declared: Iterable[str] = ()) -> Columns:
    """Gives each column its side.

    Each `X_tokens` begins a side, unless it is only an extra column of one: of the same shape, and
    without a mask or the like of its own.

    Args:
        inherited: The columns from which a transform has made these.
        declared: The names of columns that are known to hold a side's tokens.
    """
    shapes = {
        name.removesuffix("tokens"): column.shape
        for name, column in columns.items()
        if name.rpartition("_")[2] == "tokens" and len(column.shape) == 1
    }
    before, known = sides_in(inherited), {"tokens", "encoder_tokens", "decoder_tokens", *declared}
    sides = [
        side
        for side in shapes
        if side in before or f"{side}tokens" in known or has_own_columns(side, columns)
    ]
    for side, shape in shapes.items():
        if side in sides:
            continue
        # A transform that has renamed a side has as many as before. In a file, only a name tells.
        owners = sides if before else filter(side.startswith, sides)
        if len(sides) < len(before) or shape not in [shapes[owner] for owner in owners]:
            sides.append(side)
    longest_first = sorted(sides, key=len, reverse=True)
    return {
        name: Column(c.shape, c.dtype, next(filter(name.startswith, longest_first), None))
        for name, c in columns.items()
    }


def without_labels(columns: Columns, labels: Container[str]) -> Columns:
    """A mixture's sources need not agree in the columns that it sets, nor in having `index`."""
    return {
        name: column
        for name, column in columns.items()
        if name not in labels or (name == "index" and column != PER_ROW)
    }


def to_batch(origin: object, values: object, count: int) -> Batch:
    """Returns `count` rows from a user's code as int32 and float32, or says what is wrong."""
    if not isinstance(values, Mapping) or not values:
        raise TypeError(f"{origin} must give a dict of arrays, but gave {type(values).__name__}.")
    batch = {}
    for name, column in values.items():
        try:
            batch[name] = _narrow(name, column)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the rows of {origin}: {error}") from error
        if batch[name].shape[:1] != (count,):
            raise ValueError(
                f"{origin} must give one row for each of the {count} that it is asked for, but "
                f"{name!r} has shape {batch[name].shape}."
            )
    return batch


def _narrow(name: str, values: ArrayLike) -> Array:
    array = np.asarray(values)
    is_float = array.dtype.kind not in "iub" and np.can_cast(array.dtype, np.float64, "same_kind")
    if not is_float or not array.size or name in _ALWAYS_INTEGERS:
        return as_int32(f"column {name!r}", array)
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float32, copy=False)
    except FloatingPointError:
        raise ValueError(f"column {name!r} holds values that do not fit float32.") from None
