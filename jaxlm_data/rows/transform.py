"""`Transform`: the base of the kinds that work a row's values out from its parent's.

A transform that needs randomness gets a key for each row, which is a hash of its seed, the row and
the epoch. So a row is the same in whatever batch, on whatever host and at whatever time it is read.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import ClassVar, TypeVar

from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch, Keys
from jaxlm_data.checks import integer
from jaxlm_data.order import hashing
from jaxlm_data.rows.base import (
    Options,
    Parent,
    Rows,
    Settings,
    as_rows,
    columns_of,
    filler_of,
    parent_columns,
)
from jaxlm_data.rows.columns import Columns, assign_sides

T = TypeVar("T")


class Transform(Rows):
    """The base class for rows whose values are computed from a parent's rows and a random key for
    each row, as those of `Masked` are. A subclass defines `apply`.

    >>> class Dropout(jd.Transform):
    ...     def apply(self, rows, keys):
    ...         draws = jd.random_floats(keys[:, None], np.arange(rows["mask"].shape[1]))
    ...         return rows | {"mask": rows["mask"] * (draws > 0.5)}
    >>> windows = jd.Windows(jd.Corpus.from_documents([range(9)]), 8)
    >>> Dropout(windows, seed=0)[0]["mask"].tolist()
    [1, 0, 0, 1, 0, 1, 0, 0]

    Args:
        parent: The rows to transform. With a dict of equally many rows by name, `apply` gets the
            columns of them all, each with that name as a prefix.
        seed: For the keys. Transforms with the same seed and `purpose` get the same keys.

    Attributes:
        needs_segment_ids: Set it to have `segment_ids` in `rows` even where the parent has none.
            They are then 0 in the padding, and 1 elsewhere.
        gives_new_arrays: Set it if `apply` keeps no reference to its results and returns no array
            twice, which saves a copy.
        keeps_slots: Set it if each token stays at its position in the row. Documents in
            `Batches(exclude=…)` then become padding after `apply`, so that they change nothing else
            in the row; otherwise before it.
        purpose: A number that makes this class's keys independent of other classes' keys.

    Raises:
        TypeError: `parent` is not rows, or `seed` is not an integer.
        ValueError: The dict of rows is empty, its rows differ in number, or `seed` is negative.
    """

    _is_plain = False
    needs_segment_ids = gives_new_arrays = keeps_slots = False
    purpose: ClassVar[int] = hashing.MAP

    def __init__(self, parent: Rows | Mapping[str, Rows], seed: int = 0) -> None:
        given = parent if isinstance(parent, Mapping) else {"": parent}
        if not given:
            raise ValueError(f"{type(self).__name__} needs rows, but its dict of sides is empty.")
        self.sides = {name: as_rows(name or "parent", rows) for name, rows in given.items()}
        self.parent, self.seed = next(iter(self.sides.values())), integer("seed", seed)
        if any(len(rows) != len(self.parent) for rows in self.sides.values()):
            raise ValueError(f"The sides of {type(self).__name__} must have as many rows each.")

    def __len__(self) -> int:
        return len(self.parent)

    def apply(self, rows: Batch, keys: Keys) -> Mapping[str, ArrayLike]:
        """Returns the new columns of many rows, as a dict of arrays. A subclass must define it, and
        a row's result must not depend on the other rows.

        Args:
            rows: The parent's rows, as a dict of arrays that may be changed in place.
            keys: A uint64 random key for each row, which is new in each epoch.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply.")

    def settings(self) -> Settings:
        if isinstance(self._options, Options):
            return super().settings()
        return {"kind": type(self).__name__, "seed": self.seed}

    def filler(self) -> dict[str, int]:
        return {"mask": 0} | side_by_side(self, filler_of)

    def _settings_before(self, draws: int) -> Settings | None:
        """The sides' names become the columns' prefixes, whatever a subclass's settings say."""
        names = {} if list(self.sides) == [""] else {"sides": list(self.sides)}
        return names | (super()._settings_before(draws) or {})

    def _parents_at(self, draws: int) -> list[Parent]:
        return [Parent(rows, draws, prefix=_prefix(side)) for side, rows in self.sides.items()]

    def _columns_from(self, parent: Columns) -> Columns:
        """May say which columns `apply` gives. Otherwise the first row is read to find out."""
        raise NotImplementedError

    def _declare_columns(self) -> Columns | None:
        if type(self)._columns_from is Transform._columns_from:
            return None
        side_by_side(self, columns_of)  # which refuses a name that two sides give
        inherited = parent_columns(self)
        return assign_sides(self._columns_from(inherited), inherited)

    def _wrapped_rows(self) -> Rows | None:
        return self.parent if len(self.sides) == 1 else None

    def _wrap_instead(self, parent: Rows) -> Rows:
        changed = copy.copy(self)
        changed.parent, changed.sides = parent, dict.fromkeys(self.sides, parent)
        return changed


def _prefix(side: str) -> str:
    return f"{side}_" if side else ""


def side_by_side(rows: Transform, by_column: Callable[[Rows], Mapping[str, T]]) -> dict[str, T]:
    """Calls `by_column` on each side, and joins the results under their prefixed names."""
    joined: dict[str, T] = {}
    for side, parent in rows.sides.items():
        for column, value in by_column(parent).items():
            name = _prefix(side) + column
            if name in joined:
                raise ValueError(f"Two sides of {rows!r} both give {name!r}. Rename one of them.")
            joined[name] = value
    return joined


class Map(Transform):
    """`rows.map`: a function as a transform. A state knows the function by its name alone."""

    def __init__(
        self, parent: Rows, fn: Callable[..., Mapping[str, ArrayLike]], seed: int | None
    ) -> None:
        super().__init__(parent, 0 if seed is None else seed)
        if not callable(fn):
            raise TypeError(f"map needs a function, but got {fn!r}.")
        self.fn, self._given_seed = fn, None if seed is None else self.seed
        while isinstance(fn, functools.partial):
            fn = fn.func
        self._name: str = getattr(fn, "__name__", type(fn).__name__)

    def __repr__(self) -> str:
        return f"{self.parent!r}.map({self._name}, seed={self._given_seed})"

    def apply(self, rows: Batch, keys: Keys) -> Mapping[str, ArrayLike]:
        return self.fn(rows) if self._given_seed is None else self.fn(rows, keys)

    def settings(self) -> Settings:
        return {"kind": "map", "function": self._name, "seed": self._given_seed}
