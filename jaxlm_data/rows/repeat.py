"""`rows.repeat`: several epochs as one."""

from __future__ import annotations

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import integer
from jaxlm_data.rows.base import ENDLESS, Rows, finite_length, require_rows
from jaxlm_data.rows.index_rows import IndexRows


class Repeat(IndexRows):
    keeps_order = True

    def __init__(self, parent: Rows, epochs: int | None) -> None:
        super().__init__(parent)
        self._count = finite_length(require_rows(parent, "repeat"), "repeat")
        most = (ENDLESS - 1) // self._count
        self._epochs = None if epochs is None else integer("epochs", epochs, 1, most)

    def __len__(self) -> int:
        return self._count * self._epochs if self._epochs else ENDLESS

    def __repr__(self) -> str:
        return f"{self.parent!r}.repeat({self._epochs or ''})"

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        passes = indices // self._count  # far faster in NumPy than divmod
        return indices - passes * self._count, epochs * (self._epochs or 1) + passes

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        own_epochs, passes = np.divmod(epochs, self._epochs or ENDLESS)
        return indices + passes * self._count, own_epochs

    def parent_draws(self, draws: int) -> int:
        return draws

    def parent_draws_passed(self, draws: int) -> int:
        return draws

    def settings_before(self, draws: int) -> None:
        return None  # so a resume may add epochs
