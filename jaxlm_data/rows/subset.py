"""`rows.subset` and `rows.split`: ranges of the parent's first epoch."""

from __future__ import annotations

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.order.ranges import Ranges, within
from jaxlm_data.reprs import brief
from jaxlm_data.rows.base import Rows, Settings
from jaxlm_data.rows.index_rows import IndexRows


class Subset(IndexRows):
    def __init__(self, parent: Rows, ranges: Ranges) -> None:
        super().__init__(parent)
        self.ranges = ranges
        self._ends = np.cumsum([stop - start for start, stop in ranges])
        self._shifts = np.array([stop for _, stop in ranges]) - self._ends

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __repr__(self) -> str:
        return f"{self.parent!r}.subset({brief(list(self.ranges))})"

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, int]:
        return indices + self._shifts[self._ends.searchsorted(indices, "right")], 0

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, None]:
        starts, stops = np.array(self.ranges).T
        firsts = indices[epochs == 0]
        which, part = np.nonzero((starts <= firsts[:, None]) & (firsts[:, None] < stops))
        return firsts[which] - self._shifts[part], None

    def parent_draws(self, draws: int) -> int:
        return max((stop for _, stop in within(self.ranges, [(0, draws)])), default=0)

    def settings(self) -> Settings:
        return {"kind": "subset", "ranges": self.ranges}

    def settings_before(self, draws: int) -> Settings:
        reached = within(self.ranges, [(0, draws)])
        return (super().settings_before(draws) or {}) | {"ranges": reached}
