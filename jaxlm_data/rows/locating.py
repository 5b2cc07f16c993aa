"""Runs the order backwards: from some tokens of one source to the draws that show them.

Draw d of some rows is their row `d % len(rows)` in epoch `d // len(rows)`. The search goes down the
pipeline to find which of the source's rows hold the tokens, and each order on the way back up turns
its parent's draws into its own. Where a user's kind gives no inverse, every draw is followed
forwards instead, which is slow but gives the same answer.
"""

from collections.abc import Callable

import numpy as np

from jaxlm_data.arrays import NO_INTS, Ints, in_chunks
from jaxlm_data.checks import as_int64
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.log import progress
from jaxlm_data.order.ranges import Intervals
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.continued import Continued
from jaxlm_data.rows.holes import Holes
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.origins import origins
from jaxlm_data.rows.span_rows import SpanRows, spans_by_layout
from jaxlm_data.rows.transform import Transform

_AT_ONCE = 1 << 16  # draws of a scan

Sought = Callable[[Corpus], Intervals]  # where the tokens lie in each of the source's corpora


def draws_showing(rows: Rows, path: Path, sought: Sought, among: range) -> Ints:
    """Returns, sorted, those of some draws whose spans meet the tokens."""
    if not among:
        return NO_INTS
    found = None
    if isinstance(rows, Transform):
        sides = rows.sides.values()
        found = np.concatenate([draws_showing(side, path, sought, among) for side in sides])
    elif isinstance(rows, Continued):
        parts = rows.parts()
        found = np.concatenate(
            [draws_showing(p.rows, path, sought, p.within(among)) - p.shift for p in parts]
        )
    elif isinstance(rows, Mixture):
        found = _in_mixture(rows, path, sought, among)
    elif isinstance(rows, IndexRows):
        found = _in_order(rows, path, sought, among)
    elif isinstance(rows, SpanRows):
        found = _in_spans(rows, sought, among)
    if found is None:
        return _scan(rows, path, sought, among)
    return np.unique(found[(among.start <= found) & (found < among.stop)])


def _in_mixture(rows: Mixture, path: Path, sought: Sought, among: range) -> Ints:
    if not path or path[0] not in rows.names:  # another side of a Zip has this source
        return NO_INTS
    number = rows.names.index(path[0])
    first, last = (rows._counts(draws)[number] for draws in (among.start, among.stop))
    inner = draws_showing(rows._sources[path[0]], path[1:], sought, range(first, last))
    return rows._draws_of_source(path[0], inner)


def _in_order(rows: IndexRows, path: Path, sought: Sought, among: range) -> Ints | None:
    if rows.from_parent(NO_INTS, NO_INTS) is None:
        return None
    reached = range(rows._parent_draws_behind(among.start), rows.parent_draws(among.stop))
    inner = draws_showing(rows.parent, path, sought, reached)
    parent_epochs, parent_indices = np.divmod(inner, len(rows.parent))
    inverse = rows.from_parent(parent_indices, parent_epochs)
    if inverse is None:
        return None
    indices = as_int64("The indices from from_parent", inverse[0])
    if inverse[1] is None:
        return _in_every_epoch(rows, indices, among)
    epochs = np.broadcast_to(as_int64("The epochs from from_parent", inverse[1]), indices.shape)
    is_reached = epochs <= among.stop // len(rows)  # an infinite kind has only epoch 0
    return indices[is_reached] + epochs[is_reached] * len(rows)


def _in_spans(rows: SpanRows, sought: Sought, among: range) -> Ints | None:
    found = [NO_INTS]
    for corpus in dict.fromkeys(rows.corpora):
        for start, stop in zip(*(ends.tolist() for ends in sought(corpus)), strict=True):
            some = rows.rows_showing(corpus, start, stop)
            if some is None:
                return None
            found.append(as_int64("The rows from rows_showing", some))
    indices = np.unique(np.concatenate(found))
    if len(indices):
        indices = indices[_rows_meeting(rows, indices, np.zeros_like(indices), sought)]
    return _in_every_epoch(rows, indices, among)


def _in_every_epoch(rows: Rows, indices: Ints, among: range) -> Ints:
    if not len(indices):
        return NO_INTS
    epochs = np.arange(among.start // len(rows), (among.stop - 1) // len(rows) + 1)
    return (epochs[:, None] * len(rows) + indices).ravel()


def _rows_meeting(rows: SpanRows, indices: Ints, epochs: Ints, sought: Sought) -> Ints:
    """Returns the places of those rows whose spans meet the tokens."""
    places, by_layout = np.arange(len(indices)), spans_by_layout(rows, indices, epochs)
    holes = (Holes(layout, places, spans, sought(layout.corpus)) for layout, spans in by_layout)
    return np.unique(np.concatenate([each.places_met() for each in holes]))


def _scan(rows: Rows, path: Path, sought: Sought, among: range) -> Ints:
    found = [NO_INTS]
    with progress("Following each row", len(among), "row") as bar:
        for draws in in_chunks(among.start, among.stop, _AT_ONCE):
            for origin in origins(rows, draws % len(rows), draws // len(rows)):
                if origin.path == path and isinstance(origin.rows, SpanRows):
                    meeting = _rows_meeting(origin.rows, origin.indices, origin.epochs, sought)
                    found.append(draws[origin.places[meeting]])
            bar.update(len(draws))
    return np.unique(np.concatenate(found))
