"""Views: which of a store's tokens a corpus shows, in what order, and where its documents lie.

A view is `Opened` (everything), a `Cut` of another view's tokens (`subset`, `split`), or a
`Selection` of another view's documents (by one of the choices in choices.py). unread.py has one
more. However many are stacked, reading goes through one run table, from the top view straight to
the store.

With a billion documents those tables take gigabytes. So a view holds, and pickles, only the steps
that made it. It builds its tables in the cache when they are first needed, and without building
those of the selections below it.

A document's *index* is its place in a view, and its *id* is its index in the opened corpus. Each
document of any view is one stretch of one document of the opened corpus.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Ints, count_up, in_chunks
from jaxlm_data.corpus import documents
from jaxlm_data.corpus.absent import Gap, Loss, NeedsMissingShard
from jaxlm_data.corpus.document_hashes import hash_documents
from jaxlm_data.corpus.documents import NO_MARKERS, Markers
from jaxlm_data.corpus.gather import StoredColumn, Stream
from jaxlm_data.corpus.store import Store
from jaxlm_data.digests import digest
from jaxlm_data.lazy import PicklesWithoutCache, bare_copy, cached_property
from jaxlm_data.lazy_table import Table, part_of
from jaxlm_data.order import hashing
from jaxlm_data.order.ranges import Ranges, compose_ranges, intersect_ranges, runs_between, table_of

_AT_ONCE = 1 << 16  # documents
FEW = 1 << 15  # documents that take too little time and memory to be worth the cache


class Extents(NamedTuple):
    """Some documents' ids, and the ranges of their tokens in the opened corpus."""

    ids: Ints
    starts: Ints
    stops: Ints


class View(PicklesWithoutCache):
    """The base class. A subclass defines `bounds`, `ids_of` and `extents`.

    Attributes:
        opened: The view that all others come from.
        recipe: A hash of the steps that made it, or None if none of them chose documents.
        ranges: Without a recipe, its tokens in `opened`. A `Cut` always has them, in its parent.
    """

    opened: Opened
    ranges: Ranges
    recipe: str | None = None

    @property
    def identity(self) -> str | Ranges:
        """Tells it from every other view of `opened`."""
        return self.recipe or self.ranges

    @cached_property
    def table(self) -> Table:
        """The run table from this view to the store's columns."""
        return table_of(self.ranges)

    @cached_property
    def stored_table(self) -> Table:
        """The same, but to the values as they are stored, with any padding between."""
        opened, table = self.opened, self.table
        column = opened.columns["tokens"]
        if not any(shard.padding for shard in opened.store.shards):
            return table
        key = joint_key([self], opened.derived_size + len(table), "stored-runs")
        built = cache.cached(
            key, lambda: [("table", column.skip_padding(table)[:])], opened.store.cache
        )
        return built["table"].reshape(-1, 2)

    @cached_property
    def size(self) -> int:
        return int(self.table[-1, 0])

    @cached_property
    def bounds(self) -> Table:
        """Document i is [bounds[i], bounds[i + 1]) of this view."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        """How many documents it has."""
        return len(self.bounds) - 1

    @property
    def selection_digest(self) -> str | None:
        """A hash of every document that was chosen, in order, if any were."""
        return None

    @cached_property
    def context(self) -> Table:
        """Where it has a token that is there only as context, and is not to be scored (unread.py).

        Each of those begins a document.
        """
        return NO_INTS

    def _context_from(self, parent: View, build: Callable[[], cache.Pieces]) -> Table:
        if not len(parent.context):
            return NO_INTS
        key = joint_key([self], parent.count, "context")
        return cache.cached(key, build, self.opened.store.cache)["context"]

    def ids_of(self, indices: Ints) -> Ints:
        raise NotImplementedError

    def extents(self, indices: Ints) -> Extents:
        raise NotImplementedError

    def cut(self, ranges: Ranges) -> Cut:
        return Cut(self, ranges)

    def cache_key(self, kind: str, **settings: object) -> dict[str, object] | None:
        """Describes something derived from this view, for `cache.cached`."""
        opened = self.opened
        if opened.store.identity is None:
            return None
        description = self._description(kind) | settings
        if kind == "corpus":  # which names a job, and so must outlive a chmod of the files
            return {"kind": kind, "corpus": opened.store.identity} | description
        key = opened.store.cache_key(description)
        return key | {"guessed": True} if "missing" in key and opened.guessed else key

    def _description(self, kind: str) -> dict[str, object]:
        opened = self.opened
        shown = {"ranges": self.ranges} if self.recipe is None else {"view": self.recipe}
        return {
            "kind": kind,
            **shown,
            "markers": None if opened.stores_documents else opened.markers,
        }

    @property
    def former_ranges(self) -> Ranges:
        """Its ranges of `opened` as they were before any shard was lost."""
        raise ValueError(
            f"{self.opened.store.lost[0]} is lost, so it is not known where a fraction of this "
            "view lay. Take fractions before any choice of documents, and split only once. "
            "To keep an earlier run's part, make it with allow_missing=True in place of lost, and "
            "select its document_ids here."
        )

    @property
    def former_size(self) -> int:
        """What fractions are taken of: its size, with any tokens that it has lost."""
        if not self.opened.loss.tokens:
            return self.size
        return sum(stop - start for start, stop in self.former_ranges)

    def part(self, ranges: Ranges, at_ends: bool = False) -> Cut:
        """As `cut`, for ranges of its `former_size`.

        Args:
            at_ends: The edges are from `nearest_ends`. One that meets a lost shard may have lain
                anywhere in it, so the part's own former size is then unknown.
        """
        opened = self.opened
        if not opened.loss.tokens:
            return self.cut(ranges)
        former = compose_ranges(self.former_ranges, ranges)
        is_known = not (at_ends and opened.loss.meets(np.setdiff1d(former, self.former_ranges)))
        return Cut(opened, opened.loss.surviving(former), former if is_known else None)

    def nearest_ends(self, points: list[int]) -> list[int] | None:
        """Moves points of its `former_size` to the nearest end of a document but the last. Returns
        None if it has only one document."""
        opened = self.opened
        if opened.loss.tokens or (opened.guessed and self.recipe is None):
            table = table_of(self.former_ranges)
            places = np.concatenate([runs_between(table, at, at + 1)[0] for at in points])
            now = opened.loss.now(places)
            opened.require_ends_in(now, now, strictly=True)
            near = opened.loss.ends_near(opened.bounds, places)
            ends = np.concatenate(list(documents.ends_within(near, self.former_ranges)))
            inner: Table = ends[:-1]
        else:
            inner = part_of(self.bounds, np.s_[1:-1])
        if not len(inner):
            return None
        moved = []
        for point in points:
            after = int(inner.searchsorted(point))
            near = inner[max(after - 1, 0) : after + 1]
            moved.append(int(near[np.abs(near - point).argmin()]))
        return moved

    def require_ends(self) -> None:
        """Raises if some of its documents lie in a missing shard, and their ends are not known."""
        if self.recipe is None and self.opened.guessed:  # no selection is made of any such
            self.opened.require_ends_in(*np.array(self.ranges).T)

    def places_of(self, ids: Ints) -> Ints:
        """Returns the indices at which this view shows each id in turn: none, one or several."""
        known, indices = self._by_id["ids"], self._by_id["places"]
        firsts = known.searchsorted(ids)
        return indices[count_up(firsts, known.searchsorted(ids, "right") - firsts)]

    @cached_property
    def _by_id(self) -> cache.Arrays:
        """The ids of all its documents, sorted, and the index of each."""

        key, build = self.cache_key("places"), bare_copy(self)._sort_by_id
        return cache.cached(key, build, self.opened.store.cache, optional=True)

    def _sort_by_id(self) -> cache.Pieces:
        indices = np.arange(self.count)
        ids = self.ids_of(indices)
        if self.opened.count * self.count < 2**63:  # a plain sort is several times faster
            ids, indices = np.divmod(np.sort(ids * self.count + indices), self.count)
        else:
            indices = ids.argsort(kind="stable")
            ids = ids[indices]
        return [("ids", ids), ("places", indices)]

    def from_opened(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Returns the sorted ranges of this view that show some sorted ranges of `opened`."""
        # First find stretches [firsts, lasts) of `opened` that this view shows from `at` on.
        if self.recipe is None:
            at, firsts = self.table[:-1].T
            lasts = firsts + np.diff(self.table[:, 0])
        else:  # only the documents that the ranges touch, since the table may be huge
            bounds = self.opened.bounds
            lows = bounds.searchsorted(starts, "right") - 1
            ids = np.unique(count_up(lows, bounds.searchsorted(stops) - lows))
            indices = np.sort(self.places_of(ids))
            at, (_, firsts, lasts) = self.bounds[indices], self.extents(indices)
        owners, starts, stops = intersect_ranges(firsts, lasts, starts, stops)
        shifts = (at - firsts)[owners]
        return starts + shifts, stops + shifts


class Opened(View):
    """All the tokens of a store.

    Args:
        array: Shows only this column of the store, as if it were the tokens.
    """

    def __init__(
        self, store: Store, markers: Markers = NO_MARKERS, array: str | None = None
    ) -> None:
        self.store, self.markers, self._array = store, markers, array
        self.ranges = ((0, self.columns["tokens"].size),)
        self.stores_documents = all(shard.documents is not None for shard in store.shards)
        self.has_documents = self.stores_documents or markers != NO_MARKERS

    @property
    def opened(self) -> Opened:  # type: ignore[override]
        return self  # as an attribute, it would keep the files open until a garbage collection

    @property
    def columns(self) -> dict[str, StoredColumn]:
        return {"tokens": self.store.columns[self._array]} if self._array else self.store.columns

    @property
    def derived_size(self) -> int:
        """How many ends and ranges the formats have found in the columns beside the tokens."""
        return sum(len(each) for shard in self.store.shards for each in shard.derived.values())

    @cached_property
    def loss(self) -> Loss:
        return Loss(self.store.gaps)

    @property
    def former_ranges(self) -> Ranges:
        return ((0, self.size + self.loss.tokens),)

    @cached_property
    def guessed(self) -> list[Gap]:
        """The missing shards for which `bounds` has only stand-ins, since no cache has the ends."""
        store = self.store
        if not store.missing or not self.has_documents:
            return []
        if "missing" not in store.cache_key(self._description("documents")):
            return []
        return [store.gaps[path] for path in store.missing]

    def require_ends_in(self, starts: Ints, stops: Ints, strictly: bool = False) -> None:
        """Raises if some ranges meet documents whose ends are guessed.

        Args:
            strictly: Passes a range that stops where those begin. Otherwise it fails, since it
                would hold any of them that are empty.
        """
        for gap in self.guessed:
            first, last = (gap.start + end for end in gap.unknown)
            if first < last and ((starts < last) & (stops >= first + strictly)).any():
                raise NeedsMissingShard(gap.path, "document ends")

    def require_ends_of(self, indices: Ints) -> None:
        """Raises if some documents are among those whose ends are guessed."""
        for gap in self.guessed:
            first, last = self.bounds.searchsorted(np.add(gap.start, gap.unknown), "right") - 1
            if ((first <= indices) & (indices < last)).any():
                raise NeedsMissingShard(gap.path, "document ends")

    @cached_property
    def bounds(self) -> Table:
        # Those of our folders are stored however small they are, in case a shard goes missing.
        is_quick = self.stores_documents and not self.store.listing
        return cache.cached(
            self.cache_key("documents"),
            functools.partial(bare_copy(self)._build_bounds, bool(self.guessed)),
            self.store.cache,
            optional=is_quick or not self.has_documents or bool(self.guessed),
        )["bounds"]

    def _build_bounds(self, may_guess: bool) -> cache.Pieces:
        if not self.has_documents:
            return documents.as_bounds((), self.size)
        if self.store.missing and not may_guess:  # the earlier run's table is damaged
            raise NeedsMissingShard(self.store.missing[0], "document ends")
        return documents.as_bounds(documents.ends_of(self.store, self.markers), self.size)

    @cached_property
    def hashes(self) -> Table:
        """The hash of each document's tokens."""
        tokens = Stream(self.columns["tokens"])
        build = functools.partial(hash_documents, self.store, tokens, self.bounds)
        return cache.cached(self.cache_key("hashes"), build, self.store.cache)["hashes"]

    def ids_of(self, indices: Ints) -> Ints:
        return indices

    def places_of(self, ids: Ints) -> Ints:
        return ids

    def extents(self, indices: Ints) -> Extents:
        return Extents(indices, self.bounds[indices], self.bounds[indices + 1])


class Cut(View):
    """Some ranges of the tokens of a view that is not itself a cut. Each ends a document."""

    def __init__(self, parent: View, ranges: Ranges, former: Ranges | None = None) -> None:
        self.parent, self.opened, self.ranges, self._former = parent, parent.opened, ranges, former
        self.recipe = parent.recipe and digest([parent.recipe, ranges])

    @property
    def former_ranges(self) -> Ranges:
        if self.opened.loss.tokens:
            return super().former_ranges if self._former is None else self._former
        return self.ranges

    def cut(self, ranges: Ranges) -> Cut:
        return Cut(self.parent, compose_ranges(self.ranges, ranges))

    @cached_property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @cached_property
    def table(self) -> Table:
        if self.recipe is None:
            return table_of(self.ranges)
        key, build = self.cache_key("runs"), bare_copy(self)._build_table
        built = cache.cached(key, build, self.opened.store.cache, optional=True)
        return built["table"].reshape(-1, 2)

    def _build_table(self) -> cache.Pieces:
        at = 0
        for start, stop in self.ranges:
            starts, stops = runs_between(self.parent.table, start, stop)
            sizes = stops - starts
            yield "table", np.stack([at + sizes.cumsum() - sizes, starts], 1)
            at += stop - start
        yield "table", np.array([at, 0], np.int64)

    @cached_property
    def bounds(self) -> Table:
        key, build = self.cache_key("documents"), bare_copy(self)._build_bounds
        return cache.cached(key, build, self.opened.store.cache, optional=True)["bounds"]

    def _build_bounds(self) -> cache.Pieces:
        ends = documents.ends_within(self.parent.bounds, self.ranges)
        return documents.as_bounds(ends, self.size)

    @property
    def selection_digest(self) -> str | None:
        selected = self.parent.selection_digest
        return selected and digest([selected, self.ranges])

    @cached_property
    def context(self) -> Table:
        return self._context_from(self.parent, bare_copy(self)._build_context)

    def _build_context(self) -> cache.Pieces:
        below, table = self.parent.context[:], table_of(self.ranges)
        starts, stops = np.array(self.ranges, np.int64).T
        which, places, _ = intersect_ranges(starts, stops, below, below + 1)
        yield "context", places + (table[:, 0] - table[:, 1])[which]

    @cached_property
    def _first_documents(self) -> tuple[Ints, Ints]:
        """For each range, the index of its first document in this view, and in the parent."""
        bounds, (starts, stops) = self.parent.bounds, np.array(self.ranges, np.int64).T
        firsts = np.where(starts > 0, bounds.searchsorted(starts, "right") - 1, 0)
        lasts = bounds.searchsorted(stops, "right") - 1
        counts = lasts - firsts + (bounds[lasts] != stops)
        return counts.cumsum() - counts, firsts

    def _in_parent(self, indices: Ints) -> tuple[Ints, Ints]:
        """Returns the range that each document lies in, and its index in the parent."""
        here, in_parent = self._first_documents
        which = here.searchsorted(indices, "right") - 1
        return which, indices + (in_parent - here)[which]

    def ids_of(self, indices: Ints) -> Ints:
        return self.parent.ids_of(self._in_parent(indices)[1])

    def extents(self, indices: Ints) -> Extents:
        which, in_parent = self._in_parent(indices)
        ids, starts, stops = self.parent.extents(in_parent)
        bounds, (firsts, lasts) = self.parent.bounds, np.array(self.ranges, np.int64).T
        heads = np.maximum(firsts[which] - bounds[in_parent], 0)  # what the cuts take off
        tails = np.maximum(bounds[in_parent + 1] - lasts[which], 0)
        return Extents(ids, starts + heads, stops - tails)


class Choice(Protocol):
    """Which of its parent's documents a `Selection` has, and in what order."""

    @property
    def name(self) -> str:
        """Tells it from all other choices. Saved states hold a hash of it."""

    @property
    def count(self) -> int: ...

    def in_parent(self, indices: Ints) -> Ints: ...

    def changes_nothing(self) -> bool: ...


class Selection(View):
    """Some documents of another view. Building it does not build the selections below it."""

    def __init__(self, parent: View, choice: Choice) -> None:
        self.parent, self.opened, self.choice = parent, parent.opened, choice
        self.recipe = digest([parent.identity, choice.name])

    @property
    def count(self) -> int:
        return self.choice.count

    @cached_property
    def table(self) -> Table:
        return self._built["table"].reshape(-1, 2)

    @cached_property
    def bounds(self) -> Table:
        return self._built["bounds"]

    @property
    def selection_digest(self) -> str:
        return self._built["digest"][:].tobytes().hex()

    @cached_property
    def context(self) -> Table:
        return self._context_from(self.parent, bare_copy(self)._build_context)

    def _build_context(self) -> cache.Pieces:
        starts = self.parent.bounds[self.choice.in_parent(np.arange(self.count))]
        yield "context", self.bounds[np.flatnonzero(np.isin(starts, self.parent.context[:]))]

    def ids_of(self, indices: Ints) -> Ints:
        return self.parent.ids_of(self.choice.in_parent(indices))

    def extents(self, indices: Ints) -> Extents:
        return self.parent.extents(self.choice.in_parent(indices))

    @cached_property
    def _built(self) -> cache.Arrays:
        key = self.cache_key("selection")
        return cache.cached(key, bare_copy(self)._build, self.opened.store.cache, optional=True)

    def _build(self) -> cache.Pieces:
        """Yields the bounds, the run table and the digest, in one pass over the documents.

        Documents that follow each other in the store share a run, and so a read.
        """
        hasher, at, last_stop = hashlib.sha256(), 0, -1
        yield "bounds", np.zeros(1, np.int64)
        for indices in in_chunks(0, self.count, _AT_ONCE):
            ids, starts, stops = self.extents(indices)
            # Saved states hold this hash.
            keys = hashing.combine(hashing.combine(ids.view(np.uint64), starts), stops)
            hasher.update(keys.data)
            sizes = stops - starts
            ends = at + sizes.cumsum()
            yield "bounds", ends
            at, rows = int(ends[-1]), np.stack([ends - sizes, starts], 1)
            if not sizes.all():
                rows, starts, stops = rows[sizes > 0], starts[sizes > 0], stops[sizes > 0]
            if len(rows):
                yield "table", rows.compress(starts != np.append(last_stop, stops[:-1]), 0)
                last_stop = int(stops[-1])
        if not at:
            yield "table", np.zeros(2, np.int64)  # the core wants at least one run
        yield "table", np.array([at, 0], np.int64)
        yield "digest", np.frombuffer(hasher.digest()[:16], np.uint8)


def joint_key(
    views: Sequence[View], count: int, kind: str, **settings: object
) -> dict[str, object] | None:
    """Describes what follows from going through `count` documents or rows of some views.

    A host must not do that at each start, however small the result. So the key is None, which keeps
    the result out of the cache, only if they are few or if a view is in memory.
    """
    if count <= FEW or None in (others := [view.cache_key(kind) for view in views[1:]]):
        return None
    return views[0].cache_key(kind, beside=others, **settings)
