"""Where a row of a batch comes from."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.documents import documents_meeting
from jaxlm_data.corpus.gather import Place
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.order.ranges import overlaps
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.span_rows import SpanRows, sides_of
from jaxlm_data.rows.tracing import Documents, Excluded, Origin, within_source


class Served(NamedTuple):
    """One row of a batch, which may be a piece of a longer one."""

    origins: list[Origin]  # one for each side of a `Zip`
    slots: range
    is_filler: bool
    excluded: Excluded

    def shown(self) -> Iterator[tuple[Path, Corpus, int, int]]:
        """Yields the ranges of corpora whose tokens it shows, as inputs or as targets."""
        if self.is_filler:
            return
        for kind, indices, epochs, _, path, _ in self.origins:
            if not isinstance(kind, SpanRows) or kind.stores_padding:
                continue
            excluded = within_source(self.excluded, *path)
            for layout, spans in sides_of(kind, indices, epochs):
                for start, stop in _unblanked(layout, spans, self.slots, excluded):
                    yield path, layout.corpus, start, stop

    def documents(self) -> list[int]:
        numbers: list[int] = []
        for _, corpus, start, stop in self.shown():
            if corpus.has_documents:
                numbers += corpus.ids_of(documents_meeting(corpus.bounds, start, stop)).tolist()
        return list(dict.fromkeys(numbers))

    def trace(self) -> Trace:
        spans = []
        for kind, indices, epochs, *_ in self.origins:
            if isinstance(kind, SpanRows):
                spans += kind.places(int(indices[0]), int(epochs[0]), self.slots)
        first = self.origins[0]
        epoch = int(max(first.epochs[0], first.passes[0]))
        trace = Trace("/".join(first.path) or None, epoch, spans, self.is_filler)
        object.__setattr__(trace, "served", self)  # no field, so it is not compared or printed
        return trace


def _unblanked(
    layout: Layout, spans: Spans, slots: range, excluded: Excluded
) -> list[tuple[int, int]]:
    """Returns the ranges that some slots of a row show, but for the excluded documents."""
    shown = layout.shown(spans, slots)
    if not isinstance(excluded, Documents):
        return [(start, stop) for _, start, stop in shown]
    holes = excluded.intervals(layout.corpus)
    ranges, end, reached = [], min(slots.stop, layout.used(spans).stop), len(layout.prefix)
    for slot, start, stop in shown:
        _, starts, stops = overlaps(np.array([start]), np.array([stop]), *holes)
        for first, last in zip([start, *stops.tolist()], [*starts.tolist(), stop], strict=True):
            # A token that is only a target is blanked with the slot before it.
            at = slot + first - start
            if layout.joined:
                is_lost = at == end and reached != end
            else:
                is_lost = first == stop - layout.shift
            if first < last and not is_lost:
                ranges.append((first, last))
                reached = at + last - first
    return ranges


@dataclasses.dataclass(frozen=True)
class Trace:
    """Where one row of a batch comes from, as `Batches.trace` returns it.

    Attributes:
        source: The source's name, or a path such as "web/de" in nested mixtures. It is None without
            a mixture.
        epoch: Which pass over that source the row belongs to, from 0.
        spans: (file, start, stop) for each range that the row was read from. These count tokens,
            including the last target; for `Samples`, they count stored rows.
        padding: Whether this is a filler row, which only pads the last batch and has `mask` 0.
    """

    source: str | None  # "web/de" for nested mixtures; None without a mixture
    epoch: int
    spans: list[Place]  # (file, start, stop) in tokens, or in ready-made rows
    padding: bool = False  # the row only fills the last batch, with mask 0

    @property
    def documents(self) -> list[int]:
        """The documents in the row, in order, by their numbers in the corpus as it was opened.

        A filler row has none. It is computed on demand, since that may scan the corpus for document
        boundaries.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5], [6, 7, 8]])
        >>> jd.Batches(jd.Windows(corpus, 4), size=2).trace(step=0, row=0).documents
        [0, 1]
        """
        served: Served | None = vars(self).get("served")
        return served.documents() if served else list(vars(self).get("listed", ()))

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the documents' numbers, and not the rows and corpora behind them."""
        state = {name: value for name, value in vars(self).items() if name != "served"}
        return state | {"listed": self.documents}
