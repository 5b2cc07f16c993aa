"""The view of what an epoch has not yet scored: some *pieces* of another view, end to end.

A token is scored as the target of the one before it. So a piece may begin with that one token, as
*context*. It was scored already, and must not be again, though in this view it follows the last
token of another piece. The view lists where those tokens lie, and every `Layout` masks them.

Each piece ends a document, as each range of a `Cut` does. But there may be a hundred million, so
they are found once and kept in the cache. The documents have a table of their own, since windows
need none, and finding them may take a scan of every token.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.views import Extents, View
from jaxlm_data.digests import digest
from jaxlm_data.lazy import bare_copy, cached_property
from jaxlm_data.lazy_table import Table, part_of
from jaxlm_data.order.ranges import Intervals, intersect_ranges, ranges_below, table_between

_AT_ONCE = 1 << 20  # documents
_LARGE = 1 << 24  # tokens


class Pieces(NamedTuple):
    """Sorted, disjoint ranges of a view."""

    starts: Ints
    stops: Ints
    context: Ints  # those of `starts` at which a token must be masked
    unread: int  # how many of their tokens are still to be scored
    total: int  # and how many a whole epoch scores


class Unread(View):
    """The pieces of a view that `find` gives.

    Args:
        name: Tells `find` from any other that would give other pieces of this view.
    """

    def __init__(self, parent: View, name: str, find: Callable[[], Pieces]) -> None:
        self.parent, self.opened, self._find = parent, parent.opened, find
        self.recipe = digest([parent.identity, "unread", name])

    @cached_property
    def _built(self) -> cache.Arrays:
        return self._cached("unread", bare_copy(self)._build)

    def _cached(self, kind: str, build: Callable[[], cache.Pieces]) -> cache.Arrays:
        """A large corpus's tables are kept even if they are quick, since there may be hundreds."""
        is_small = self.opened.size < _LARGE
        return cache.cached(self.cache_key(kind), build, self.opened.store.cache, optional=is_small)

    def _build(self) -> cache.Pieces:
        starts, stops, context, *counts = self._find()
        pieces = table_between(starts, stops)
        yield "pieces", pieces
        if self.parent is not self.opened:
            yield "table", table_between(*ranges_below(self.parent.table, starts, stops))
        yield "context", pieces[starts.searchsorted(context), 0]
        yield "counts", np.array(counts)
        hasher = hashlib.sha256(pieces.astype("<i8", copy=False).data)
        hasher.update((self.parent.selection_digest or str(self.parent.ranges)).encode())
        yield "digest", np.frombuffer(hasher.digest()[:16], np.uint8)

    @property
    def counts(self) -> list[int]:
        """The `unread` and the `total` of its `Pieces`."""
        return self._built["counts"][:].tolist()

    @cached_property
    def _pieces(self) -> Table:
        """The run table from this view to its parent."""
        return self._built["pieces"].reshape(-1, 2)

    @cached_property
    def table(self) -> Table:
        return self._built.get("table", self._built["pieces"]).reshape(-1, 2)

    @cached_property
    def context(self) -> Table:
        return self._built["context"]

    @property
    def selection_digest(self) -> str:
        return self._built["digest"][:].tobytes().hex()

    @cached_property
    def bounds(self) -> Table:
        return self._cached("documents", bare_copy(self)._build_bounds)["bounds"]

    def _build_bounds(self) -> cache.Pieces:
        """Each part of a piece that lies in one document of the parent is a document."""
        yield "bounds", np.zeros(1, np.int64)
        bounds, size = self.parent.bounds, 0
        for first in range(0, len(bounds) - 1, _AT_ONCE):
            some = bounds[first : first + _AT_ONCE + 1]
            starts, stops = self._from_parent(some[:-1], some[1:])
            if len(starts):
                size = int(stops[-1])
                yield "bounds", stops
        assert size == self.size

    def _from_parent(self, starts: Ints, stops: Ints) -> Intervals:
        """Returns where this view shows some sorted ranges of its parent. None is merged."""
        if not len(starts):
            return starts, stops
        firsts = part_of(part_of(self._pieces, np.s_[:, 1]), np.s_[:-1])
        low = max(int(firsts.searchsorted(starts[0], "right")) - 1, 0)
        near = self._pieces[low : max(int(firsts.searchsorted(stops[-1])), low) + 1]
        at, firsts = near[:-1].T
        _, starts, stops = intersect_ranges(starts, stops, firsts, firsts + np.diff(near[:, 0]))
        shifts = (at - firsts)[firsts.searchsorted(starts, "right") - 1]
        return starts + shifts, stops + shifts

    def from_opened(self, starts: Ints, stops: Ints) -> Intervals:
        if self.parent is not self.opened:
            starts, stops = self.parent.from_opened(starts, stops)
        return self._from_parent(starts, stops)

    def _in_parent(self, indices: Ints) -> tuple[Ints, Ints]:
        """Returns where each document starts in the parent, and its index there."""
        starts = self.bounds[indices]
        runs = self._pieces[part_of(self._pieces, np.s_[:, 0]).searchsorted(starts, "right") - 1]
        starts = starts + runs[:, 1] - runs[:, 0]
        return starts, self.parent.bounds.searchsorted(starts, "right") - 1

    def ids_of(self, indices: Ints) -> Ints:
        return self.parent.ids_of(self._in_parent(indices)[1])

    def extents(self, indices: Ints) -> Extents:
        starts, in_parent = self._in_parent(indices)
        ids, firsts, _ = self.parent.extents(in_parent)
        firsts = firsts + starts - self.parent.bounds[in_parent]
        return Extents(ids, firsts, firsts + self.bounds[indices + 1] - self.bounds[indices])
