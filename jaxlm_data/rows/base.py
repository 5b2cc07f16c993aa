"""`Rows`, the interface that everything composes through."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import core
from jaxlm_data.arrays import Batch
from jaxlm_data.checks import as_int64, position_in
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.ranges import parts_between, split_points, subset_ranges
from jaxlm_data.reprs import shortened
from jaxlm_data.rows.columns import Columns, Shapes, checked, columns_in

ENDLESS = sys.maxsize  # the length of infinite rows, as in grain

Settings = dict[str, Any]  # JSON


class Rows(PicklesWithoutCache):
    """A sequence of rows, each a dict of arrays and a pure function of (index, epoch).

    A subclass needs only `__len__` and `take`, and is then known to a saved state by its name and
    length. A kind that reads a corpus or other rows should subclass `SpanRows`, `IndexRows` or
    `Transform` instead, which are also traced and checked in full.

    >>> class Counting(jd.Rows):
    ...     def __len__(self):
    ...         return 100
    ...
    ...     def take(self, indices, epochs=0):
    ...         return {"tokens": np.add.outer(indices, np.arange(3))}
    >>> Counting().subset("0.5-1")[2]
    {'tokens': array([52, 53, 54], dtype=int32)}
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if own := vars(cls).get("__repr__"):
            cls.__repr__ = shortened(own)  # type: ignore[method-assign]

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def take(self, indices: ArrayLike, epochs: ArrayLike = 0) -> Batch:
        """Reads many rows at once. `epochs` is one number, or one for each index."""
        from jaxlm_data.rows.reading import columns_of, read_by_contract

        rows, passes = as_int64("indices", indices).copy(), as_int64("epochs", epochs)
        if rows.ndim != 1 or passes.shape not in ((), rows.shape):
            raise ValueError("take needs a flat list of indices, and one epoch or one for each.")
        if not len(rows):
            columns = columns_of(self).items()
            return {name: np.empty((0, *shape), dtype) for name, (shape, dtype) in columns}
        if not core.all_below(rows, len(self)):
            outside = rows[(rows < 0) | (rows >= len(self))][0]
            raise IndexError(f"Index {outside} is out of range for {len(self)} rows.")
        if passes.min() < 0:
            raise ValueError(f"Epochs must not be negative, but one is {passes.min()}.")
        return read_by_contract(self, rows, np.full(len(rows), passes))

    def __getitem__(self, index: int) -> Batch:
        row = self.take([position_in(index, len(self), "rows")])
        return {name: values.reshape(values.shape[1:]) for name, values in row.items()}

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self)})"

    @cached_property
    def shapes(self) -> Shapes:
        """The shape of each column of one row."""
        from jaxlm_data.rows.reading import columns_of

        return {name: column.shape for name, column in columns_of(self).items()}

    @cached_property
    def _first_row_columns(self) -> Columns:
        from jaxlm_data.rows.reading import declared_columns

        rows = require_rows(self, "Learning the columns")
        if has_own_take(self) and (declared := declared_columns(self)):
            rows = copy.copy(self)  # whose `take` may ask for `shapes`, and gets the base's
            vars(rows)["shapes"] = {name: column.shape for name, column in declared.items()}
        first = rows.take(np.zeros(1, np.int64), np.zeros(1, np.int64))
        return columns_in(checked(self, first, 1))

    def shuffle(self, seed: int, *, block: int | None = None, window: int = 16) -> Rows:
        """Permutes the rows, anew each epoch and without a table.

        With `block`, permutes runs of that many neighbours, and then the rows within each
        `window` of runs. That suits storage where one request costs far more than one row.
        """
        from jaxlm_data.rows.shuffle import BlockShuffle, Shuffle

        return Shuffle(self, seed) if block is None else BlockShuffle(self, seed, block, window)

    def repeat(self, epochs: int | None = None) -> Rows:
        """Goes through the rows `epochs` times, or without end."""
        from jaxlm_data.rows.repeat import Repeat

        return Repeat(self, epochs)

    def sample(self, seed: int) -> Rows:
        """Draws rows with replacement, without end."""
        from jaxlm_data.rows.shuffle import Sample

        return Sample(self, seed)

    def subset(self, spec: str) -> Rows:
        """Keeps rows [int(n * a), int(n * b)) of each range in "a-b,c-d", as of epoch 0."""
        from jaxlm_data.rows.subset import Subset

        count = finite_length(require_rows(self, "subset"), "subset")
        return Subset(self, subset_ranges(spec, count, "rows"))

    def split(self, *weights: float) -> tuple[Rows, ...]:
        """Cuts the rows, as of epoch 0, into parts that share nothing and lose nothing."""
        from jaxlm_data.rows.subset import Subset

        points = split_points(weights, finite_length(require_rows(self, "split"), "split"))
        return tuple(Subset(self, part) for part in parts_between(points, f"{len(self)} rows"))

    def map(self, fn: Callable[..., Mapping[str, ArrayLike]], *, seed: int | None = None) -> Rows:
        """Applies `fn` to a dict of many rows. It must treat each row on its own.

        With `seed`, `fn` also gets one uint64 key for each row, which is new in each epoch.
        """
        from jaxlm_data.rows.map import Map

        return Map(self, fn, seed)


class Parent(NamedTuple):
    name: str | None  # a source's, in a mixture
    rows: Rows
    draws: int


def has_own_take(rows: Rows) -> bool:
    return type(rows).take is not Rows.take


def first_row_columns(rows: Rows) -> Columns:
    """Learns the columns by reading the first row, once."""
    return rows._first_row_columns


def require_rows(rows: Rows, purpose: str) -> Rows:
    if not len(rows):
        raise ValueError(
            f"{purpose} needs at least one row, but {rows!r:.300} is empty. Give it more data, or "
            "rows that drop less of it, such as shorter ones or Windows with remainder='pad'."
        )
    return rows


def finite_length(rows: Rows, purpose: str) -> int:
    if len(rows) == ENDLESS:
        raise ValueError(
            f"{purpose} needs finite rows, but these are infinite. Do it before repeat(), "
            "sample() or mixing, or give the mixture a size."
        )
    return len(rows)
