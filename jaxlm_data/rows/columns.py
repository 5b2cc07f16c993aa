"""The columns of rows, and checking those that a user's code gives."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Array, Batch
from jaxlm_data.checks import as_int32

_ALWAYS_INTEGERS = {"tokens", "encoder_tokens", "segment_ids", "positions", "attention_span"}

Shapes = dict[str, tuple[int, ...]]


class Column(NamedTuple):
    shape: tuple[int, ...]  # in one row
    dtype: np.dtype[Any] = np.dtype(np.int32)

    def __repr__(self) -> str:
        return f"{self.shape}" if self.dtype == np.int32 else f"{self.shape} of floats"


Columns = dict[str, Column]


def columns_in(batch: Batch) -> Columns:
    return {name: Column(values.shape[1:], values.dtype) for name, values in batch.items()}


def without_labels(columns: Columns, labels: Container[str]) -> Columns:
    """A mixture's sources need not agree in the columns that it sets, nor in having `index`."""
    return {
        name: column
        for name, column in columns.items()
        if name not in labels or (name == "index" and column != Column(()))
    }


def checked(origin: object, values: object, count: int) -> Batch:
    """Returns `count` rows from a user's code as int32 and float32, or says what is wrong."""
    if not isinstance(values, Mapping) or not values:
        raise TypeError(f"{origin} must give a dict of arrays, but gave {type(values).__name__}.")
    batch = {}
    for name, column in values.items():
        try:
            batch[name] = _narrowed(name, column)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the rows of {origin}: {error}") from error
        if batch[name].shape[:1] != (count,):
            raise ValueError(
                f"{origin} must give one row for each of the {count} that it is asked for, but "
                f"{name!r} has shape {batch[name].shape}."
            )
    return batch


def _narrowed(name: str, values: ArrayLike) -> Array:
    array = np.asarray(values)
    is_float = array.dtype.kind not in "iub" and np.can_cast(array.dtype, np.float64, "same_kind")
    if not is_float or not array.size or name in _ALWAYS_INTEGERS:
        return as_int32(f"column {name!r}", array)
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float32, copy=False)
    except FloatingPointError:
        raise ValueError(f"column {name!r} holds values that do not fit float32.") from None
