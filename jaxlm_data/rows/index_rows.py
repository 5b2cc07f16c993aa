"""`IndexRows`: the contract for rows that are their parent's, in another order."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import core
from jaxlm_data.arrays import Ints
from jaxlm_data.checks import as_int64
from jaxlm_data.lazy import cached_property
from jaxlm_data.rows.base import ENDLESS, Parent, Rows
from jaxlm_data.rows.blocks import BlockCache
from jaxlm_data.rows.contract import Contract
from jaxlm_data.rows.foreign import as_rows

_PROBES = 1024


class IndexRows(Contract):
    """Each row is some (index, epoch) of the parent. Define `to_parent`, and perhaps `__len__`.

    >>> class Reversed(jd.IndexRows):
    ...     def to_parent(self, indices, epochs):
    ...         return len(self) - 1 - indices, epochs
    >>> windows = jd.Windows(jd.Corpus.from_documents([range(7)]), 2)
    >>> Reversed(windows).take([0, 1])["tokens"].tolist()
    [[4, 5], [2, 3]]

    Attributes:
        parent: The rows that these are made from.
        block: Set it if the parent's rows are wanted in aligned runs of this many neighbours. Each
            run is then read whole, once, and kept for its other rows.
        window: How many such runs are in use at a time.
        is_permutation: Set it if each epoch holds each row of that epoch of the parent once.
        keeps_order: Set it if each draw is the same draw of the parent. A mixture below can then
            be weighed from above.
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
        """Returns the parent's index and epoch for each row. There is an epoch for each index."""
        raise NotImplementedError(f"{type(self).__name__} must define to_parent.")

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[ArrayLike, ArrayLike | None] | None:
        """May return the index and epoch of every row that is one of these rows of the parent.

        That speeds `locate`, which otherwise follows every row that the run draws. Epochs of None
        say that those indices are such rows in every epoch.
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
