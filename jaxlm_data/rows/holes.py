"""Excluded documents, from their numbers to the ranges of tokens that a batch must blank.

A document is excluded by its number in the corpus as it was opened, but rows may be made from a
view that has moved, cut or dropped it. `DocumentList` maps one to the other, once for each view.

A run may add to its exclusions at thousands of steps. So each source has one list for the whole
run, with the step of each document, and what is excluded at a step only points to that list.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxlm_data.arrays import NO_INTS, Ints, count_up
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import Layout, Spans, rows_meeting
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.ranges import Intervals, ranges_below
from jaxlm_data.order.steps import Piecewise


def bounds_in_whole(corpus: Corpus, numbers: Ints) -> Intervals:
    """Returns where some sorted documents start and stop. A `Zip`'s side may lack the last ones."""
    whole = corpus.whole
    if not whole.has_documents:
        return NO_INTS, NO_INTS
    return whole.document_bounds(numbers[numbers < (whole.num_documents or 0)])


class DocumentList(PicklesWithoutCache):
    """Some documents of one source, each with the first step that names it.

    Args:
        by_step: Their numbers in its corpora as they were opened, sorted and each once in a step.
    """

    def __init__(self, by_step: Mapping[int, Ints]) -> None:
        steps, lists = zip(*sorted(by_step.items()), strict=True)
        self._numbers, self._steps = np.concatenate(lists), np.repeat(steps, list(map(len, lists)))
        if len(lists) > 1:
            self._numbers, firsts = np.unique(self._numbers, return_index=True)
            self._steps = self._steps[firsts]
        self.last_step = int(self._steps.max(initial=0))

    def steps_of(self, numbers: Ints) -> Ints:
        return self._steps[self._numbers.searchsorted(numbers)]

    @cached_property
    def _ranges(self) -> dict[Corpus, tuple[Ints, Ints, Ints]]:
        return {}

    def ranges(self, corpus: Corpus) -> tuple[Ints, Ints, Ints]:
        """Returns their sorted ranges of tokens in a corpus or a view, and the step of each."""
        if corpus not in self._ranges:
            starts, stops = bounds_in_whole(corpus, self._numbers)
            kept = np.flatnonzero(starts < stops)
            starts, stops, steps = starts[kept], stops[kept], self._steps[kept]
            is_edge = np.ones(len(kept) + 1, bool)  # neighbours of one step become one range
            is_edge[1:-1] = (starts[1:] != stops[:-1]) | (steps[1:] != steps[:-1])
            starts, stops, steps = starts[is_edge[:-1]], stops[is_edge[1:]], steps[is_edge[:-1]]
            if corpus is not corpus.whole:
                in_whole, (starts, stops) = starts, corpus.from_whole(starts, stops)
                firsts, _ = ranges_below(corpus.view.table, starts, starts + 1)
                steps = steps[in_whole.searchsorted(firsts, "right") - 1]
            self._ranges[corpus] = starts, stops, steps
        return self._ranges[corpus]


class Documents(NamedTuple):
    """Those of a source's documents that are excluded at a step."""

    listed: DocumentList
    step: int

    @classmethod
    def of(cls, numbers: Ints) -> Documents:
        return cls(DocumentList({0: numbers}), 0)

    def intervals(self, corpus: Corpus) -> Intervals:
        """Returns their sorted ranges of tokens in a corpus, which may be a view."""
        starts, stops, steps = self.listed.ranges(corpus)
        if self.step >= self.listed.last_step:
            return starts, stops
        return starts[steps <= self.step], stops[steps <= self.step]

    def holes(self, layout: Layout, places: Ints, spans: Spans) -> Holes:
        """Returns what to blank in some rows, in a time that does not grow with the list."""
        starts, stops, steps = self.listed.ranges(layout.corpus)
        if self.step < self.listed.last_step:
            lows = stops.searchsorted(spans.start.ravel(), "right")
            counts = starts.searchsorted(spans.stop.ravel()) - lows
            met = np.unique(count_up(lows, np.maximum(counts, 0)))
            met = met[steps[met] <= self.step]
            starts, stops = starts[met], stops[met]
        return Holes(layout, places, spans, (starts, stops))


class Sources(NamedTuple):
    """What is excluded from the sources of a mixture at a step."""

    by_name: Mapping[str, Piecewise[Excluded]]
    step: int


Excluded: TypeAlias = Documents | Sources | None


def within_source(excluded: Excluded, *path: str) -> Excluded:
    for name in path:
        if isinstance(excluded, Sources):
            by_step = excluded.by_name.get(name)
            excluded = None if by_step is None else by_step.at(excluded.step)
    return excluded


class Holes(NamedTuple):
    """Some rows of a batch, and the ranges of their corpus to blank: the arguments of `blank`."""

    layout: Layout
    places: Ints
    spans: Spans
    intervals: Intervals

    def places_met(self) -> Ints:
        return rows_meeting(self.places, self.spans, self.intervals)
