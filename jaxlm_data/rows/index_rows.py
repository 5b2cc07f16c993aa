"""`IndexRows`, and the orders that are built on it: `repeat`, `subset`, `shuffle` and `sample`.

An order maps each of its (index, epoch) pairs to one of its parent's, by arithmetic alone. It keeps
no table and no buffer, so it costs the same for ten rows as for 10^12, and it can be run backwards
for `locate`.
"""

from __future__ import annotations

import copy

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import core
from jaxlm_data.arrays import Ints
from jaxlm_data.checks import as_int64, integer
from jaxlm_data.lazy import cached_property
from jaxlm_data.order import hashing
from jaxlm_data.order.hashing import permute, permute_blocks
from jaxlm_data.order.ranges import Ranges, compose_ranges
from jaxlm_data.reprs import brief
from jaxlm_data.rows.base import (
    ENDLESS,
    Parent,
    Rows,
    Settings,
    as_rows,
    columns_of,
    finite_length,
    require_rows,
)
from jaxlm_data.rows.blocks import BlockCache
from jaxlm_data.rows.columns import Columns
from jaxlm_data.rows.span_rows import warn_of_chunks
from jaxlm_data.rows.tree import is_staged, lineage

_PROBES = 1024


class IndexRows(Rows):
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
    _is_plain = False
    _leaves_counted: tuple[int, Ints] | None = None  # the last result of `leaves.count_draws`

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

    def _parent_draws_behind(self, draws: int) -> int:
        """Returns how many of the parent's first draws are used up after so many of these rows'.

        `locate` need not search those. 0 is always safe.
        """
        return 0

    def _source_draws(self, draws: int) -> list[Parent] | None:
        """Over a mixture, may say how many of the first `draws` come from each of its sources."""
        return None

    def _parents_at(self, draws: int) -> list[Parent]:
        return [Parent(self.parent, self.parent_draws(draws))]

    def _declare_columns(self) -> Columns:
        return columns_of(self.parent)

    def _wrapped_rows(self) -> Rows | None:
        return self.parent if self.keeps_order else None

    def _wrap_instead(self, parent: Rows) -> Rows:
        changed = copy.copy(self)
        changed.parent = parent
        return changed

    @cached_property
    def _block_cache(self) -> BlockCache:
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


class Repeat(IndexRows):
    """Several epochs of the parent, as one."""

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

    def _parent_draws_behind(self, draws: int) -> int:
        return draws

    def _settings_before(self, draws: int) -> None:
        return None  # so a resume may add epochs


class Subset(IndexRows):
    """Some ranges of the parent's first epoch, in every epoch."""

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
        return max((stop for _, stop in compose_ranges(self.ranges, [(0, draws)])), default=0)

    def settings(self) -> Settings:
        return {"kind": "subset", "ranges": self.ranges}

    def _settings_before(self, draws: int) -> Settings:
        reached = compose_ranges(self.ranges, [(0, draws)])
        return (super()._settings_before(draws) or {}) | {"ranges": reached}


class _Seeded(IndexRows):
    """An order in which any draw of an epoch may be any of the parent's rows."""

    def __init__(self, parent: Rows, seed: int, kind: str) -> None:
        super().__init__(parent)
        self._count, self._kind = finite_length(parent, kind), kind
        self._seed = integer("seed", seed)
        if any(map(is_staged, lineage(parent))):
            raise ValueError(
                f"{kind} would scatter a mixture's stages over the whole run. Shuffle each "
                "source before mixing."
            )

    def __repr__(self) -> str:
        return f"{self.parent!r}.{self._kind}({self._seed})"

    def parent_draws(self, draws: int) -> int:
        rest_of_epoch = -draws % max(self._count, 1)  # any of its rows may have been drawn
        return min(draws + rest_of_epoch, ENDLESS)

    def _parent_draws_behind(self, draws: int) -> int:
        return draws - draws % self._count

    def settings(self) -> Settings:
        return {"kind": self._kind, "seed": self._seed, "rows": self._count}


class Shuffle(_Seeded):
    """A new permutation of all the rows in each epoch."""

    is_permutation = True

    def __init__(self, parent: Rows, seed: int) -> None:
        super().__init__(parent, seed, "shuffle")
        warn_of_chunks(parent)

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        return permute(indices, epochs, self._count, self._seed, hashing.SHUFFLE), epochs

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        rows = permute(indices, epochs, self._count, self._seed, hashing.SHUFFLE, backwards=True)
        return rows, epochs


class BlockShuffle(_Seeded):
    """A permutation of blocks, and then of the rows within each window of those."""

    block: int
    is_permutation = True

    def __init__(self, parent: Rows, seed: int, block: int, window: int) -> None:
        super().__init__(parent, seed, "shuffle")
        self.block = integer("block", block, 1, 1 << 40)
        self.window = integer("window", window, 1, 1 << 20)

    def __repr__(self) -> str:
        return f"{self.parent!r}.shuffle({self._seed}, block={self.block}, window={self.window})"

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        rows = permute_blocks(indices, epochs, self._count, self._seed, self.block, self.window)
        return rows, epochs

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        order = self._count, self._seed, self.block, self.window
        return permute_blocks(indices, epochs, *order, backwards=True), epochs

    def settings(self) -> Settings:
        return super().settings() | {"block": self.block, "window": self.window}


class Sample(_Seeded):
    """Draws with replacement, for ever."""

    def __init__(self, parent: Rows, seed: int) -> None:
        super().__init__(parent, seed, "sample")
        require_rows(parent, "sample")
        warn_of_chunks(parent)

    def __len__(self) -> int:
        return ENDLESS

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        keys = hashing.row_keys(self._seed, hashing.SAMPLE, epochs, indices)
        return hashing.below(keys, self._count), epochs + indices // self._count
