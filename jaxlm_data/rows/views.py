"""Rows made from other rows: repeated, cut, transformed, or borrowed from another library."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.compiled import Ints
from jaxlm_data.errors import DataError, integer
from jaxlm_data.lazy import once
from jaxlm_data.order import hashing
from jaxlm_data.order.ranges import Ranges, within
from jaxlm_data.rows.base import ENDLESS, Rows, owned
from jaxlm_data.rows.plan import Batch, Plan, Shapes
from jaxlm_data.storage.corpus import Corpus, as_int32


class View(Rows):
    """Rows with one parent, whose length and columns they share unless they say otherwise."""

    def __init__(self, parent: Rows) -> None:
        self._parent, self._length = parent, len(parent)

    def __len__(self) -> int:
        return self._length

    @once
    def shapes(self) -> Shapes:
        return self._parent.shapes

    def _parents(self, n: int) -> dict[str | None, tuple[Rows, int]]:
        return {None: (self._parent, n)}


class Repeat(View):
    def __init__(self, parent: Rows, epochs: int | None) -> None:
        super().__init__(parent)
        self._count = parent._finite("repeat")
        if not self._count:
            raise ValueError(f"repeat needs at least one row, but {parent!r} is empty.")
        most = (ENDLESS - 1) // self._count
        self._epochs = None if epochs is None else integer("epochs", epochs, 1, most)
        self._length = self._count * self._epochs if self._epochs else ENDLESS

    def __repr__(self) -> str:
        return f"{self._parent!r}.repeat({self._epochs or ''})"

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        passes, rows = np.divmod(indices, self._count)
        self._parent._plan(plan, rows, epochs * (self._epochs or 1) + passes, slots)

    def _describe(self, n: int) -> dict[str, Any]:
        return self._parent._describe(n)  # draw k is the parent's draw k, whatever `epochs` is


class Subset(View):
    def __init__(self, parent: Rows, ranges: Ranges) -> None:
        super().__init__(parent)
        self._ranges = ranges
        self._ends = np.cumsum([stop - start for start, stop in ranges])
        self._shifts = np.array([stop for _, stop in ranges]) - self._ends
        self._length = int(self._ends[-1])

    def __repr__(self) -> str:
        return f"{self._parent!r}.subset({list(self._ranges)})"

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        if plan.dry:
            plan.note(self, epochs)
        rows = indices + self._shifts[self._ends.searchsorted(indices, "right")]
        self._parent._plan(plan, rows, np.zeros(len(rows), np.int64), slots)

    def _parents(self, n: int) -> dict[str | None, tuple[Rows, int]]:
        reach = max((stop for _, stop in within(self._ranges, [(0, n)])), default=0)
        return {None: (self._parent, reach)}

    def _settings(self, n: int) -> dict[str, Any]:
        return {"kind": "subset", "ranges": [list(r) for r in within(self._ranges, [(0, n)])]}


class Transform(View):
    """Rows whose values are worked out from the same rows of the parent."""

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        if plan.dry:
            self._parent._plan(plan, indices, epochs, slots)
        else:
            rows = self._parent._read(indices, epochs, plan.share)
            plan.add_values(self, slots, self._apply(rows, indices, epochs))

    def _apply(self, rows: Batch, indices: Ints, epochs: Ints) -> Batch:
        raise NotImplementedError


class Map(Transform):
    shapes = Rows.shapes  # only calling the function tells

    def __init__(self, parent: Rows, fn: Callable[..., Any], seed: int | None) -> None:
        super().__init__(parent)
        if not callable(fn):
            raise TypeError(f"map needs a function, but got {fn!r}.")
        self._fn, self._seed = fn, None if seed is None else integer("seed", seed)
        while isinstance(fn, functools.partial):
            fn = fn.func
        self._name: str = getattr(fn, "__name__", type(fn).__name__)

    def __repr__(self) -> str:
        return f"{self._parent!r}.map({self._name}, seed={self._seed})"

    def _apply(self, rows: Batch, indices: Ints, epochs: Ints) -> Batch:
        seed = self._seed
        keys = () if seed is None else (hashing.keys(seed, hashing.MAP, epochs, indices),)
        return owned(f"map({self._name})", self._fn(rows, *keys), len(indices))

    def _settings(self, n: int) -> dict[str, Any]:
        return {"kind": "map", "function": self._name, "seed": self._seed}


class Foreign(Rows):
    """Any object with `len` and indexing that gives dicts of arrays."""

    def __init__(self, name: str, source: Any) -> None:
        indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if not indexable or isinstance(source, Corpus | str | Mapping):
            raise TypeError(
                f"{name} must be Rows, or have len and indexing that gives dicts of arrays, but "
                f"is a {type(source).__name__}. Make rows of a corpus with Windows or Packed."
            )
        self._name, self._source, self._length = name, source, len(source)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"{type(self._source).__name__}(rows={len(self)})"

    def take(self, indices: ArrayLike, epochs: ArrayLike = 0) -> Batch:
        numbers = np.asarray(indices).tolist()
        rows = [self._source[number] for number in numbers]
        layouts = [isinstance(r, Mapping) and {k: np.shape(r[k]) for k in r} for r in rows]
        for number, row, layout in zip(numbers, rows, layouts, strict=True):
            if not layout:
                raise TypeError(f"{self._name} must give dicts of arrays, but gave {row!r:.80}.")
            if layout != layouts[0]:
                raise DataError(
                    f"All rows of {self._name} must have the same columns and shapes, but row "
                    f"{number} has {layout} and row {numbers[0]} has {layouts[0]}."
                )
        return {
            name: as_int32(f"Column {name!r} of {self._name}", [row[name] for row in rows])
            for name in rows[0]
        }

    def _settings(self, n: int) -> dict[str, Any]:
        return {"kind": "foreign", "rows": len(self)}
