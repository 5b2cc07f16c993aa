"""`rows.map`: a function as a transform."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch, Keys
from jaxlm_data.rows.base import Rows, Settings
from jaxlm_data.rows.transform import Transform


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
