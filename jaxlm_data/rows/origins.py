"""Follows rows down a pipeline as a `ReadPlan` does, but without reading.

It serves `trace`, and whatever else needs only to know where rows come from.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows, has_own_take
from jaxlm_data.rows.continued import Continued
from jaxlm_data.rows.holes import Documents, Excluded, Holes, within_source
from jaxlm_data.rows.index_rows import IndexRows, parent_rows
from jaxlm_data.rows.span_rows import SpanRows, spans_by_layout
from jaxlm_data.rows.transform import Transform
from jaxlm_data.rows.tree import is_mixture


class Origin(NamedTuple):
    """Some of the rows that were asked for, as rows of a kind that has no parent."""

    rows: Rows
    indices: Ints
    epochs: Ints
    places: Ints  # among those asked for
    path: Path  # their source's name in each mixture on the way
    passes: Ints  # their epochs before a kind on the way set those back to 0, as `subset` does


def origins(rows: Rows, indices: Ints, epochs: Ints) -> Iterator[Origin]:
    """Follows some rows down to where they come from. Each side of a `Zip` gives its own."""
    places = np.arange(len(indices))
    return _follow(Origin(rows, indices, epochs, places, (), np.zeros_like(epochs)))


def _follow(origin: Origin) -> Iterator[Origin]:
    rows, indices, epochs, places, path, passes = origin
    if isinstance(rows, Transform):
        for side in rows.sides.values():
            yield from _follow(origin._replace(rows=side))
    elif isinstance(rows, IndexRows):
        new_indices, new_epochs = parent_rows(rows, indices.copy(), epochs.copy())
        passes = np.maximum(passes, np.where(new_epochs < epochs, epochs, 0))
        yield from _follow(Origin(rows.parent, new_indices, new_epochs, places, path, passes))
    elif isinstance(rows, Continued):
        for part, indices, epochs, which in rows.deal(origin.indices, origin.epochs):
            yield from _follow(Origin(part, indices, epochs, places[which], path, passes[which]))
    elif is_mixture(rows):
        deal = rows._deal_rows(indices, epochs)
        for name, source, mine in deal.runs:
            order, inner = deal.order[mine], (deal.indices[mine], deal.epochs[mine])
            yield from _follow(Origin(source, *inner, places[order], (*path, name), passes[order]))
    else:
        yield origin


def unpadded_spans(origin: Origin) -> list[tuple[Layout, Spans]]:
    """Returns each layout with its spans, or none if those would not show where padding begins."""
    kind = origin.rows
    if not isinstance(kind, SpanRows) or kind.stores_padding or has_own_take(kind):
        return []
    return spans_by_layout(kind, origin.indices, origin.epochs)


def holes_in(rows: Rows, indices: Ints, epochs: Ints, excluded: Excluded) -> Iterator[Holes]:
    """Yields the spans of those rows whose source has any document excluded, without reading."""
    for origin in origins(rows, indices, epochs):
        documents = within_source(excluded, *origin.path)
        if isinstance(documents, Documents) and isinstance(origin.rows, SpanRows):
            for layout, spans in spans_by_layout(origin.rows, origin.indices, origin.epochs):
                yield documents.holes(layout, origin.places, spans)
