"""Blanks documents out of rows, and leaves every other slot as it is."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import Batch, Ints, count_up
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import COLUMNS, Layout, Spans
from jaxlm_data.lazy import PicklesWithoutCache, cached_property

Intervals = tuple[Ints, Ints]  # starts and stops, sorted and apart


class Documents(PicklesWithoutCache):
    """Some documents of one source, by their sorted numbers in its corpora as they were opened."""

    def __init__(self, numbers: Ints) -> None:
        self.numbers = numbers

    @cached_property
    def _intervals(self) -> dict[Corpus, Intervals]:
        return {}

    def intervals(self, corpus: Corpus) -> Intervals:
        """Returns where they lie in a corpus, which may be a view."""
        if corpus not in self._intervals:
            starts, stops = corpus.whole.document_bounds(self.numbers)
            has_tokens = starts < stops
            self._intervals[corpus] = corpus.from_whole(starts[has_tokens], stops[has_tokens])
        return self._intervals[corpus]


# What is excluded from some rows: from a mixture, by the names of its sources.
Excluded: TypeAlias = "Documents | Mapping[str, Excluded] | None"


def within_source(excluded: Excluded, *path: str) -> Excluded:
    for name in path:
        if isinstance(excluded, Mapping):
            excluded = excluded.get(name)
    return excluded


def overlaps(intervals: Intervals, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints]:
    """Returns the number of the span, the start and the stop of each part within an interval."""
    starts, stops = intervals
    first = stops.searchsorted(start, "right")
    spans = np.flatnonzero((first < len(starts)) & (start < stop))
    spans = spans[starts[first[spans]] < stop[spans]]
    if not len(spans):
        return spans, spans, spans
    counts = starts.searchsorted(stop[spans]) - first[spans]
    which, spans = count_up(first[spans], counts), spans.repeat(counts)
    return spans, np.maximum(starts[which], start[spans]), np.minimum(stops[which], stop[spans])


class Holes(NamedTuple):
    """Runs of slots to blank, as places in the flattened rows of one side of a batch."""

    layout: Layout
    starts: Ints
    target_starts: Ints  # a slot earlier, where that slot's target is the first token
    stops: Ints


def holes_in(layout: Layout, places: Ints, spans: Spans, documents: Documents) -> Holes | None:
    which, start, stop = overlaps(documents.intervals(layout.corpus), spans.start, spans.stop)
    if not len(which):
        return None
    rows, sizes = spans.row_numbers(), layout.slots_of(spans)
    before = sizes.cumsum() - sizes
    before = (before - before[rows.searchsorted(rows)])[which]  # within each row
    rows, first = rows[which], places[rows[which]] * layout.length
    end = first + layout.length
    if layout.pads_left or layout.joined:
        filled = layout.filled(spans, len(places))[rows]
        first = end - filled if layout.pads_left else first
        end = first + filled
    at = first + len(layout.prefix) + before
    shifts, limit = at - spans.start[which], np.minimum(at + sizes[which], end)
    starts, stops = start + shifts, np.minimum(stop + shifts, limit)
    target_starts = starts
    if layout.shift or layout.joined:
        target_starts = np.maximum(starts - 1, first if layout.joined else at)
    return Holes(layout, np.minimum(starts, stops), np.minimum(target_starts, stops), stops)


def blank(batch: Batch, holes: Holes) -> None:
    """Also blanks the usual columns that a transform has added to that side."""
    layout = holes.layout
    side = (layout.names[0] or "").removesuffix("tokens")
    for column, name in zip(COLUMNS, layout.names, strict=True):
        values = batch.get(name or side + column)
        if values is not None and values.shape[1:] == (layout.length,):
            starts = holes.target_starts if column in ("targets", "mask") else holes.starts
            value = layout.pad_id if column in ("tokens", "targets") else 0
            core.fill_runs(values.view(np.int32), starts, holes.stops, value)
