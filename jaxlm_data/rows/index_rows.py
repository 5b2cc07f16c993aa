"""`IndexRows`: the contract for rows that are their parent's, in another order."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import core
from jaxlm_data.arrays import Ints
from jaxlm_data.checks import as_int64, integer
from jaxlm_data.lazy import cached_property
from jaxlm_data.order.ranges import Ranges, within
from jaxlm_data.reprs import brief
from jaxlm_data.rows.base import (
    ENDLESS,
    Contract,
    Parent,
    Rows,
    Settings,
    as_rows,
    finite_length,
    require_rows,
)
from jaxlm_data.rows.blocks import BlockCache

_PROBES = 1024


class IndexRows(Contract):
    """The base class for rows that reorder, repeat or select the rows of a parent, as `shuffle` and
    `subset` do. A subclass defines `to_parent`, and `__len__` if its length differs.

    >>> class Reversed(jd.IndexRows):
    ...     def to_parent(self, indices, epochs):
    ...         return len(self) - 1 - indices, epochs
    >>> windows = jd.Windows(jd.Corpus.from_documents([range(7)]), 2)
    >>> Reversed(windows).take([0, 1])["tokens"].tolist()
    [[4, 5], [2, 3]]

    Args:
        parent: The rows that these are made from.

    Attributes:
        parent: Those rows.
        block: Set it if the parent's rows are used in aligned blocks of this many consecutive rows.
            Each block is then read whole, once, and cached.
        window: How many such blocks are in use at a time.
        is_permutation: Set it if each epoch holds each row of the parent's same epoch exactly once.
        keeps_order: Set it if it gives the parent's rows in the parent's order, epoch after epoch,
            as `repeat` does. A mixture inside it can then be reweighted from outside.

    Raises:
        TypeError: `parent` is not `Rows`, nor anything else with `len` and indexing.
        IndexError: When rows are read, `to_parent` gives an index outside the parent.
    """

    block: int | None = None
    window = 1
    is_permutation = keeps_order = False
    leaves_counted: tuple[int, Ints] | None = None  # some draws, and each leaf's rows among them

    def __init__(self, parent: Rows) -> None:
        self.parent = as_rows("parent", parent)
        self._parent_length = len(self.parent)

    def __len__(self) -> int:
        return self._parent_length

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[ArrayLike, ArrayLike]:
        """Returns the parent's indices and epochs for the given rows. A subclass must define it.

        Args:
            indices: The rows' indices, as an int64 array.
            epochs: The epoch of each.
        """
        raise NotImplementedError(f"{type(self).__name__} must define to_parent.")

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[ArrayLike, ArrayLike | None] | None:
        """Optionally inverts `to_parent`: returns the indices and epochs of all the rows that are
        the given rows of the parent.

        It speeds up `Batches.locate`, which otherwise follows every row of the run. Epochs of None
        say that those indices hold the parent's rows in every epoch.

        Args:
            indices: Indices in the parent, as an int64 array.
            epochs: The parent's epoch for each.
        """
        return None

    def parent_draws(self, draws: int) -> int:
        """Returns how many of the parent's draws the first `draws` reach, for `max_epochs`.

        By default it tries 1,024 of them, the last included, and counts each epoch of the parent
        that they reach as whole. For an infinite parent, it takes their furthest row. It
        never counts fewer than `draws`, since an order may repeat rows within an epoch.
        """
        if draws in (0, ENDLESS) or not len(self):
            return draws
        probes = np.array([(draws - 1) * i // (_PROBES - 1) for i in range(_PROBES)])
        indices, epochs = parent_rows(self, probes % len(self), probes // len(self))
        if self._parent_length == ENDLESS:
            return max(int(indices.max()) + 1, draws)
        return min(max((int(epochs.max()) + 1) * self._parent_length, draws), ENDLESS)

    def parent_draws_passed(self, draws: int) -> int:
        """May say how many of the parent's first draws no draw from number `draws` on reaches."""
        return 0

    def source_draws(self, draws: int) -> list[Parent] | None:
        """Over a mixture, may say how many of the first `draws` come from each of its sources."""
        return None

    def parents(self, draws: int) -> list[Parent]:
        return [Parent(None, self.parent, self.parent_draws(draws))]

    @cached_property
    def _blocks(self) -> BlockCache:
        return BlockCache(self.block or 1, self.window, self._parent_length)


def parent_rows(rows: IndexRows, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
    """Calls `to_parent`, and checks what it gives."""
    given, passes = rows.to_parent(indices, epochs)
    new_indices = as_int64("The indices from to_parent", given)
    new_epochs = epochs if passes is epochs else as_int64("The epochs from to_parent", passes)
    if not new_epochs.ndim:
        new_epochs = np.full(len(indices), new_epochs)
    if not (
        new_indices.shape == new_epochs.shape == indices.shape
        and core.all_below(new_indices, rows._parent_length)
        and (new_epochs is epochs or core.all_below(new_epochs, ENDLESS))
    ):
        raise IndexError(
            f"{type(rows).__name__}.to_parent must give each row an index below "
            f"{rows._parent_length} and an epoch, none negative, but gave {new_indices} and "
            f"{new_epochs}."
        )
    return new_indices, new_epochs


def block_cache(rows: IndexRows) -> BlockCache:
    return rows._blocks


# ----
# `rows.repeat`: several epochs as one.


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


# ----
# `rows.subset` and `rows.split`: ranges of the parent's first epoch.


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
