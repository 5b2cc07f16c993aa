"""Excluded documents, from their numbers to the ranges of tokens that a batch must blank.

A document is excluded by its number in the corpus as it was opened, but rows may be made from a
view that has moved, cut or dropped it. `Documents` maps the one to the other, once for each view.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from jaxlm_data.arrays import NO_INTS, Ints
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.ranges import Intervals, intersect_ranges, merge_ranges


class Documents(PicklesWithoutCache):
    """Some documents of one source, by their sorted numbers in its corpora as they were opened."""

    def __init__(self, numbers: Ints) -> None:
        self.numbers = numbers

    @cached_property
    def _intervals(self) -> dict[Corpus, Intervals]:
        return {}

    def bounds(self, corpus: Corpus) -> tuple[Ints, Ints]:
        """Returns the starts and stops in the whole corpus. A `Zip`'s side may lack some."""
        whole = corpus.whole
        if not whole.has_documents:
            return NO_INTS, NO_INTS
        return whole.document_bounds(self.numbers[self.numbers < (whole.num_documents or 0)])

    def intervals(self, corpus: Corpus) -> Intervals:
        """Returns their ranges of tokens in a corpus, which may be a view."""
        if corpus not in self._intervals:
            starts, stops = self.bounds(corpus)
            has_tokens = starts < stops
            joined = merge_ranges(starts[has_tokens], stops[has_tokens])
            self._intervals[corpus] = corpus.from_whole(*joined)
        return self._intervals[corpus]


# What is excluded from some rows: from a mixture, by the names of its sources.
Excluded: TypeAlias = "Documents | Mapping[str, Excluded] | None"


def within_source(excluded: Excluded, *path: str) -> Excluded:
    for name in path:
        if isinstance(excluded, Mapping):
            excluded = excluded.get(name)
    return excluded


class Holes(NamedTuple):
    """Some rows of a batch, and the ranges of their corpus to blank: the arguments of `blank`."""

    layout: Layout
    places: Ints
    spans: Spans
    intervals: Intervals

    def places_met(self) -> Ints:
        """Returns the place of each row that holds a token of the ranges, once for each overlap."""
        which, _, _ = intersect_ranges(self.spans.start, self.spans.stop, *self.intervals)
        return self.places[self.spans.row_numbers()[which]]
