"""`Transform`: the contract for rows whose values are worked out from their parent's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import ClassVar, TypeVar

from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch, Keys
from jaxlm_data.checks import integer
from jaxlm_data.order import hashing
from jaxlm_data.rows.base import Contract, Parent, Rows, Settings, as_rows, filler_of
from jaxlm_data.rows.columns import Columns

T = TypeVar("T")


class Transform(Contract):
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

    def columns_from(self, parent: Columns) -> Columns | None:
        """May say which columns `apply` gives. Otherwise the first row is read to find out."""
        return None

    def settings(self) -> Settings:
        return {"kind": type(self).__name__, "seed": self.seed}

    def settings_before(self, draws: int) -> Settings | None:
        """The sides' names become the columns' prefixes, whatever a subclass's settings say."""
        names = {} if list(self.sides) == [""] else {"sides": list(self.sides)}
        return names | (super().settings_before(draws) or {})

    def parents(self, draws: int) -> list[Parent]:
        return [Parent(None, rows, draws) for rows in self.sides.values()]

    def filler(self) -> dict[str, int]:
        return {"mask": 0} | side_by_side(self, filler_of)


def side_by_side(rows: Transform, columns: Callable[[Rows], Mapping[str, T]]) -> dict[str, T]:
    """Joins something about each column of each side."""
    joined: dict[str, T] = {}
    for side, parent in rows.sides.items():
        for column, value in columns(parent).items():
            name = f"{side}_{column}" if side else column
            if name in joined:
                raise ValueError(f"Two sides of {rows!r} both give {name!r}. Rename one of them.")
            joined[name] = value
    return joined


# ----
# `rows.map`: a function as a transform.


class Map(Transform):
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
