"""Refuses an evaluation set that shares stored tokens with training.

Two sources can name the same tokens in many ways: by other paths, other subsets, or a copy of the
files. So each source is reduced to the ranges that it can read in each stored array.

A view may have millions of ranges, and every host loads the config. So two sources are compared
only if they read the same arrays, and document by document only if their parts of those overlap.
The cache keeps that answer. Parts of a split by content are told apart by their hashes alone.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.choices import ContentChoice
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.document_hashes import HASHES
from jaxlm_data.corpus.views import Cut, Selection, View, joint_key
from jaxlm_data.feed.seen import Seen
from jaxlm_data.lazy import cached_property
from jaxlm_data.order.ranges import intersect_ranges, merge_ranges, runs_between
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.measures import reach
from jaxlm_data.rows.span_rows import SpanRows, corpora_of
from jaxlm_data.rows.tree import ends

StoredRanges = list[tuple[Hashable, int, int]]  # a corpus's stored arrays, and where they lie in it
Extent = dict[Hashable, tuple[Ints, Ints]]  # sorted, disjoint ranges in each of some arrays


class Training:
    """The training sources by their paths, to compare each evaluation set with."""

    def __init__(self, sources: Mapping[str, Rows]) -> None:
        self._rows, self._arrays_of = sources, functools.cache(_arrays_of)

    def refuse_shared_tokens(self, evaluation: Iterable[Rows]) -> None:
        for held_out in map(self._locate, evaluation):
            for name, trained in self._sources.items():
                if share := _shared_fraction(trained, held_out.as_copy_of(trained)):
                    raise ValueError(
                        f"{100 * share:.3g}% of the tokens of this set are also in the training "
                        f"source {name!r}, so its loss would look too good. Give them different "
                        "parts, as with split: {weights: [99, 1], part: 0, by: content} there and "
                        "part: 1 here. If it is meant so, add overlaps_training: true here."
                    )

    @cached_property
    def _sources(self) -> dict[str, _Source]:
        return {name: self._locate(rows) for name, rows in self._rows.items()}

    def _locate(self, rows: Rows) -> _Source:
        return _Source(rows, {each.whole: self._arrays_of(each.whole) for each in corpora_of(rows)})


def refuse_read_tokens(evaluation: Iterable[Rows], after: Seen) -> None:
    """Refuses a set that the earlier phases are known to have trained on."""
    kinds = (node.rows for rows in evaluation for node in ends(rows))
    for kind in kinds:
        corpora = kind.corpora if isinstance(kind, SpanRows) and not kind.stores_padding else []
        for corpus in corpora:
            if count := after.count_read(corpus):
                raise ValueError(
                    f"The earlier phases have trained on at least {100 * count / len(corpus):.3g}% "
                    "of the tokens of this set, so its loss would look too good. Keep the hold-out "
                    "that they had, and add new data as a source of its own. If it is meant so, "
                    "add overlaps_training: true here."
                )


class _Source:
    """Some rows, with the arrays of each corpus that they read."""

    def __init__(self, rows: Rows, arrays: Mapping[Corpus, StoredRanges]) -> None:
        self.rows, self.arrays = rows, arrays
        self.keys = {key for some in arrays.values() for key, _, _ in some}
        self.extent = functools.cache(functools.partial(_extent, rows, arrays))

    def as_copy_of(self, other: _Source) -> _Source:
        """Treats each corpus that is a copy of one of the other's as if it were the original."""
        copies = {
            whole: arrays
            for whole in self.arrays.keys() - other.arrays.keys()
            for original, arrays in other.arrays.items()
            if len(whole) == len(original) and whole.describe(False) == original.describe(False)
        }
        return _Source(self.rows, {**self.arrays, **copies}) if copies else self


def _shared_fraction(trained: _Source, held_out: _Source) -> float:
    """Returns the share of the held-out tokens that training can read."""
    if trained.keys.isdisjoint(held_out.keys) or _have_other_hashes(trained, held_out):
        return 0
    if not _share_of_extent(trained, held_out, before_choices=True):
        return 0
    reached = [list(reach(each.rows)) for each in (trained, held_out)]
    views = [each.corpus.view for some in reached for each in some]
    chosen = max((view.count for view in views if view.recipe is not None), default=0)
    ranges = [[[each.start, each.stop] for each in some] for some in reached]
    share = cache.cached(
        joint_key(views, chosen, "overlap", ranges=ranges),
        lambda: [("share", np.array([_share_of_extent(trained, held_out, before_choices=False)]))],
        views[0].opened.store.cache,
    )
    return float(share["share"][0])


def _share_of_extent(trained: _Source, held_out: _Source, before_choices: bool) -> float:
    seen, held = trained.extent(before_choices), held_out.extent(before_choices)
    both = (intersect_ranges(*seen[key], *held[key])[1:] for key in seen.keys() & held.keys())
    shared = sum(map(_size, both))
    return shared / sum(map(_size, held.values())) if shared else 0.0


def _have_other_hashes(trained: _Source, held_out: _Source) -> bool:
    """Whether they read the files as the same documents, and keep no hash in common."""
    for one, other in itertools.product(corpora_of(trained.rows), corpora_of(held_out.rows)):
        a, b = _hashes_kept(one.view), _hashes_kept(other.view)
        is_alike = (one.markers, one.store.ignore) == (other.markers, other.store.ignore)
        if not is_alike or max(a.start, b.start) < min(a.stop, b.stop):
            return False
    return True


def _hashes_kept(view: View) -> range:
    low, high = 0, HASHES
    while isinstance(view, Cut | Selection):
        if isinstance(view, Selection) and isinstance(view.choice, ContentChoice):
            low, high = max(low, view.choice.hashes.start), min(high, view.choice.hashes.stop)
        view = view.parent
    return range(low, high)


def _size(ranges: tuple[Ints, ...]) -> int:
    return int((ranges[1] - ranges[0]).sum())


def _arrays_of(whole: Corpus) -> StoredRanges:
    column = whole.streams["tokens"].column
    keys: list[Hashable] = [
        (a.path if "://" in a.path else os.path.realpath(a.path), a.name, a.offset)
        for a in (part.array for part in column.parts)
    ]
    if whole.store.identity is None:
        keys = [whole.store]
    return list(zip(keys, column.starts, column.starts[1:], strict=False))


def _extent(rows: Rows, arrays: Mapping[Corpus, StoredRanges], before_choices: bool) -> Extent:
    """Returns the ranges that the rows can read.

    Args:
        before_choices: Counts all the documents that a view has chosen from, which is quicker.
    """
    found: dict[Hashable, list[Ints]] = {}
    for corpus, start, stop, _ in reach(rows):
        view = corpus.view
        while before_choices and view.recipe is not None and isinstance(view, Cut | Selection):
            view = view.parent
            start, stop = 0, view.size
        keys, firsts, lasts = zip(*arrays[corpus.whole], strict=True)
        ranges = merge_ranges(*runs_between(view.table, start, stop))
        owners, starts, stops = intersect_ranges(np.array(firsts), np.array(lasts), *ranges)
        cuts = owners.searchsorted(np.arange(len(keys) + 1))
        for i in np.flatnonzero(np.diff(cuts)).tolist():
            mine = slice(cuts[i], cuts[i + 1])
            found.setdefault(keys[i], []).append(np.stack([starts[mine], stops[mine]]) - firsts[i])
    return {key: merge_ranges(*np.concatenate(some, 1)) for key, some in found.items()}
