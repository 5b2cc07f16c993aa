"""`shuffle(group=…)`: an order in which neighbours have like lengths, so that little is padding.

Sorting by length is the easy part, and is done once, in the cache. The order must still be a
shuffle, which takes four things:

- Rows of equal length are sorted by a hash, or data that is sorted by class would give groups of
  one class.
- In each epoch, the sorted rows are shuffled within *pools* of a few groups, so that a row meets
  other rows.
- The groups are shuffled, so that each length is spread over the epoch.
- The rows that fill no group come last, where `remainder="drop"` leaves them out. So they are from
  another place among the sorted rows in each epoch, and not always the longest.

Only the sort needs a table. The rest is arithmetic, which runs backwards for `locate`.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Collection

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Ints, in_chunks, spread_evenly
from jaxlm_data.checks import INT32_MAX, integer
from jaxlm_data.corpus.layout import Layout
from jaxlm_data.lazy import cached_property
from jaxlm_data.order import hashing
from jaxlm_data.order.hashing import permute
from jaxlm_data.rows.base import Rows, Settings, has_own_take
from jaxlm_data.rows.index_rows import _Seeded
from jaxlm_data.rows.origins import origins, unpadded_spans
from jaxlm_data.rows.span_rows import SpanRows, corpora_of, key_of_rows, warn_of_chunks
from jaxlm_data.rows.tree import is_mixture, walk

# These two decide the order, so they must never change.
_POOLS, _LEAST_POOL = 256, 2  # in an epoch; and the groups in one
_AT_ONCE, _PROBES = 1 << 16, 1 << 10  # rows


def padded_layouts(rows: Rows, purpose: str) -> list[tuple[str, Layout]]:
    """Returns each sequence in some rows, after the name of its tokens. It refuses rows whose spans
    do not say where the padding is."""
    layouts = []
    for node in walk(rows):
        kind = node.rows
        if kind._is_plain or has_own_take(kind) or getattr(kind, "stores_padding", False):
            raise ValueError(
                f"{purpose} must know each row's length without reading it, and "
                f"{type(kind).__name__} does not say. Make the rows from a corpus, with Examples."
            )
        for layout in kind.layouts if isinstance(kind, SpanRows) else ():
            layouts.append((node.prefix + (layout.names[0] or ""), layout))
    return layouts


def real_lengths(rows: Rows, indices: Ints, epochs: Ints) -> Ints:
    """Returns how many slots of each row are not padding, on its longest side. It reads nothing."""
    lengths = np.zeros(len(indices), np.int64)
    for origin in origins(rows, indices, epochs):
        places, by_layout = origin.places, unpadded_spans(origin)
        assert by_layout  # `padded_layouts` has refused any others
        for layout, spans in by_layout:
            lengths[places] = np.maximum(lengths[places], layout.filled(spans, len(places)))
    return lengths


class GroupShuffle(_Seeded):
    """A row's *rank* is its place among the rows sorted by length, and its *seat* is that place
    once the pools are shuffled. A group is a run of seats."""

    is_permutation = True

    def __init__(self, parent: Rows, seed: int, group: int) -> None:
        super().__init__(parent, seed, "shuffle")
        self.group = integer("group", group, 1, INT32_MAX)
        if self._count > INT32_MAX:
            raise ValueError("group must have fewer than 2^31 rows to sort. Take a subset of them.")
        padded_layouts(parent, "group")  # which refuses rows of unknown lengths
        some = spread_evenly(self._count, _PROBES)
        first, second = (real_lengths(parent, some, np.full_like(some, e)) for e in (0, 1))
        if (first != second).any():
            raise ValueError(
                "group must have rows whose lengths are the same in each epoch, but these are "
                "shuffled or weighted already. Shuffle only here, and mix without weights."
            )
        self._groups, self._rest = divmod(self._count, self.group)
        self._pool = max(self._groups // _POOLS, _LEAST_POOL) * self.group
        warn_of_chunks(parent)
        _ = self._sorted  # now, so that `plan` builds it for the hosts

    def __repr__(self) -> str:
        return f"{self.parent!r}.shuffle({self._seed}, group={self.group})"

    def settings(self) -> Settings:
        return super().settings() | {"group": self.group}

    @cached_property
    def _sorted(self) -> cache.Arrays:
        key = key_of_rows([self.parent], self._count, "by-length")
        folder = corpora_of(self.parent)[0].store.cache
        return cache.cached(key, functools.partial(_sort_by_length, self.parent), folder)

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        numbers, seats = np.divmod(indices, self.group)
        is_full, short = numbers < self._groups, self._short_groups(epochs)
        numbers = self._shuffle_groups(numbers, epochs, is_full)
        seats += np.where(is_full, numbers, short) * self.group
        seats += (is_full & (numbers >= short)) * self._rest
        return self._sorted["rows"][self._shuffle_pools(seats, epochs)].astype(np.int64), epochs

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        ranks = self._sorted["ranks"][indices].astype(np.int64)
        seats = self._shuffle_pools(ranks, epochs, backwards=True)
        beyond = seats - self._short_groups(epochs) * self.group
        is_full = (beyond < 0) | (beyond >= self._rest)
        numbers, within = np.divmod(seats - (beyond >= self._rest) * self._rest, self.group)
        numbers = self._shuffle_groups(numbers, epochs, is_full, backwards=True)
        return np.where(is_full, numbers, self._groups) * self.group + within, epochs

    def _short_groups(self, epochs: Ints) -> Ints:
        """Returns how many full groups have seats before the short one, in each of some epochs."""
        keys = hashing.row_keys(self._seed, hashing.SHORT_GROUP, epochs, np.zeros_like(epochs))
        return hashing.below(keys, self._groups + 1)

    def _shuffle_groups(
        self, numbers: Ints, epochs: Ints, is_full: Array, backwards: bool = False
    ) -> Ints:
        order = max(self._groups, 1), self._seed, hashing.GROUPS
        return permute(numbers * is_full, epochs, *order, backwards)

    def _shuffle_pools(self, places: Ints, epochs: Ints, backwards: bool = False) -> Ints:
        (pools, within), (full, rest) = np.divmod(places, self._pool), divmod(len(self), self._pool)
        turns = epochs * (full + 1) + pools  # each pool of each epoch has a permutation of its own
        for size, some in ((self._pool, pools < full), (rest, pools == full)):
            if some.any():
                order = size, self._seed, hashing.POOLS
                within[some] = permute(within[some], turns[some], *order, backwards)
        return pools * self._pool + within


def _sort_by_length(rows: Rows) -> cache.Pieces:
    """Yields the row at each rank, and the rank of each row."""
    count = len(rows)
    keys = np.empty(count, np.int64)  # the length, and below it the row's place in a fixed shuffle
    for some in in_chunks(0, count, _AT_ONCE):
        ties = permute(some, 0 * some, count, 0, hashing.TIES)
        keys[some] = real_lengths(rows, some, 0 * some) << 31 | ties
    order, ranks = keys.argsort().astype(np.int32), np.empty(count, np.int32)
    ranks[order] = np.arange(count, dtype=np.int32)
    yield from (("rows", order), ("ranks", ranks))


def warn_of_split_groups(rows: Rows, draws: int, sizes: Collection[int], epoch: int | None) -> None:
    """Warns if the batches of a run take their rows from several groups each.

    Args:
        epoch: The rows in an epoch, if each ends on a batch.
    """
    for node in walk(rows, draws):
        if not isinstance(order := node.rows, GroupShuffle):
            continue
        runs_on = node.draws > len(order) and epoch != len(order)
        if any(is_mixture(above.rows) and len(above.below()) > 1 for above in node.upwards()):
            remedy = (
                "Mix the sources without weights, and shuffle that mixture with group. In a "
                "config, nest them under one source that has the key group."
            )
        elif any(order.group % size for size in sizes):
            remedy = f"Make group the batch size, or a multiple of it, as {math.lcm(*sizes)} is."
        elif runs_on and any(len(order) % size for size in sizes):
            remedy = "Give Batches epochs in place of repeat, so that each epoch begins a batch."
        else:
            continue
        warnings.warn(
            f"These batches mix rows of several groups, so buckets cut less padding. {remedy} "
            "That changes the order, so do it before the run begins.",
            stacklevel=4,
        )
        return
