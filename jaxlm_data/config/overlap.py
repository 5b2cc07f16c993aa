"""Which tokens a source can read, and so whether an evaluation set is held out of training.

A view may have millions of ranges, and every host loads the config. So two sources are compared
only if they read the same tokens, and document by document only if their parts of those overlap.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Mapping

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.config.run import Leaf
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.views import Cut, Selection
from jaxlm_data.lazy import cached_property
from jaxlm_data.order.ranges import merged, overlaps, runs_between
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.measures import reach
from jaxlm_data.rows.span_rows import corpora_of

Arrays = list[tuple[Hashable, int, int]]  # a corpus's stored arrays, and where they lie in it
Extent = dict[Hashable, tuple[Ints, Ints]]  # sorted, disjoint ranges in each of some arrays


class _Source:
    """The stored tokens that some rows can read. It works out each thing once, and when asked."""

    def __init__(self, rows: Rows, arrays: Mapping[Corpus, Arrays]) -> None:
        self.rows, self.arrays = rows, arrays
        self.keys = {key for some in arrays.values() for key, _, _ in some}
        self.extent = functools.cache(functools.partial(_extent, rows, arrays))

    def as_copy_of(self, other: _Source) -> _Source:
        """Takes each corpus that is a copy of one of the other's to lie in the other's files."""
        copies = {
            whole: arrays
            for whole in self.arrays.keys() - other.arrays.keys()
            for original, arrays in other.arrays.items()
            if len(whole) == len(original) and whole.describe(False) == original.describe(False)
        }
        return _Source(self.rows, {**self.arrays, **copies}) if copies else self


class Training:
    """The tokens that the training sources can read, to compare each evaluation set with."""

    def __init__(self, leaves: Mapping[str, Leaf]) -> None:
        self._leaves, self._files_of = leaves, functools.cache(_files_of)

    @cached_property
    def _sources(self) -> dict[str, _Source]:
        return {name: self._source(leaf) for name, leaf in self._leaves.items()}

    def _source(self, leaf: Leaf) -> _Source:
        return _Source(leaf.kept, {c.whole: self._files_of(c.whole) for c in corpora_of(leaf.kept)})

    def refuse_shared_tokens(self, leaves: Mapping[str, Leaf]) -> None:
        for held_out in map(self._source, leaves.values()):
            for name, trained in self._sources.items():
                if share := _shared(trained, held_out.as_copy_of(trained)):
                    raise ValueError(
                        f"{100 * share:.3g}% of the tokens of this set are also in the training "
                        f"source {name!r}, so its loss would look too good. Give them different "
                        "parts, as with split: {weights: [99, 1], part: 0} there and part: 1 here. "
                        "If it is meant so, add overlaps_training: true here."
                    )


def _shared(trained: _Source, held_out: _Source) -> float:
    """Returns the share of the held-out tokens that training can read."""
    if trained.keys.isdisjoint(held_out.keys):
        return 0
    for before_choices in (True, False):
        mine, theirs = trained.extent(before_choices), held_out.extent(before_choices)
        both = (overlaps(*mine[key], *theirs[key])[1:] for key in mine.keys() & theirs.keys())
        if not (shared := sum(map(_size, both))):
            return 0
    return shared / sum(map(_size, theirs.values()))


def _size(ranges: tuple[Ints, ...]) -> int:
    return int((ranges[1] - ranges[0]).sum())


def _files_of(whole: Corpus) -> Arrays:
    column = whole.streams["tokens"].column
    keys: list[Hashable] = [
        (a.path if "://" in a.path else os.path.realpath(a.path), a.name, a.offset)
        for a in (part.array for part in column.parts)
    ]
    if whole.store.identity is None:
        keys = [whole.store]
    return list(zip(keys, column.starts, column.starts[1:], strict=False))


def _extent(rows: Rows, arrays: Mapping[Corpus, Arrays], before_choices: bool) -> Extent:
    """`before_choices` takes all the documents that a view has chosen from, which is quick."""
    found: dict[Hashable, list[Ints]] = {}
    for corpus, start, stop, _ in reach(rows):
        view = corpus.view
        while before_choices and view.recipe is not None and isinstance(view, Cut | Selection):
            view = view.parent
            start, stop = 0, view.size
        keys, firsts, lasts = zip(*arrays[corpus.whole], strict=True)
        ranges = merged(*runs_between(view.table, start, stop))
        owners, starts, stops = overlaps(np.array(firsts), np.array(lasts), *ranges)
        cuts = owners.searchsorted(np.arange(len(keys) + 1))
        for i in np.flatnonzero(np.diff(cuts)).tolist():
            mine = slice(cuts[i], cuts[i + 1])
            found.setdefault(keys[i], []).append(np.stack([starts[mine], stops[mine]]) - firsts[i])
    return {key: merged(*np.concatenate(some, 1)) for key, some in found.items()}
