"""Where rows come from, without reading them: for traces, and for finding their padding."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxlm_data.arrays import NO_INTS, Array, Int32s, Ints
from jaxlm_data.checks import as_int64
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.ranges import merged, overlaps
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows, has_own_take
from jaxlm_data.rows.index_rows import IndexRows, parent_rows
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import SpanRows, sides_of
from jaxlm_data.rows.transform import Transform
from jaxlm_data.terminal import progress

# ----
# The documents that are to be blanked out of rows, as the reader follows them down.


Intervals = tuple[Ints, Ints]  # starts and stops, sorted and apart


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
        return whole.document_bounds(self.numbers[self.numbers < len(whole.bounds) - 1])

    def intervals(self, corpus: Corpus) -> Intervals:
        """Returns their ranges of tokens in a corpus, which may be a view."""
        if corpus not in self._intervals:
            starts, stops = self.bounds(corpus)
            has_tokens = starts < stops
            joined = merged(starts[has_tokens], stops[has_tokens])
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
    """What is still to be blanked in some rows of a batch. These are the arguments of `blank`."""

    layout: Layout
    places: Ints
    spans: Spans
    intervals: Intervals


class Origin(NamedTuple):
    """Some of the rows that were asked for, as rows of a kind that has no parent."""

    rows: Rows
    indices: Ints
    epochs: Ints
    places: Ints  # among those asked for
    path: tuple[str, ...]  # their source's name in each mixture on the way
    passes: Ints  # epochs that a kind on the way has set back, as `subset` does


def origins(rows: Rows, indices: Ints, epochs: Ints) -> Iterator[Origin]:
    return _follow(
        Origin(rows, indices, epochs, np.arange(len(indices)), (), np.zeros_like(epochs))
    )


def _follow(origin: Origin) -> Iterator[Origin]:
    rows, indices, epochs, places, path, passes = origin
    if isinstance(rows, Transform):
        for side in rows.sides.values():
            yield from _follow(origin._replace(rows=side))
    elif isinstance(rows, IndexRows):
        new_indices, new_epochs = parent_rows(rows, indices.copy(), epochs.copy())
        passes = np.maximum(passes, np.where(new_epochs < epochs, epochs, 0))
        yield from _follow(Origin(rows.parent, new_indices, new_epochs, places, path, passes))
    elif isinstance(rows, Mixture):
        draws = rows.draws_at(indices, epochs)
        for name, source, mine in draws.runs:
            order, inner = draws.order[mine], (draws.indices[mine], draws.epochs[mine])
            yield from _follow(Origin(source, *inner, places[order], (*path, name), passes[order]))
    else:
        yield origin


def filled_slots(rows: Rows, indices: Ints, epochs: Ints, width: int) -> Ints:
    """Returns how many of each row's `tokens` precede its padding, or -1 if no spans say."""
    filled = np.full(len(indices), -1)
    for origin in origins(rows, indices, epochs):
        kind = origin.rows
        if isinstance(kind, SpanRows) and not kind.stores_padding and not has_own_take(kind):
            for layout, spans in sides_of(kind, origin.indices, origin.epochs):
                if layout.names[0] == "tokens" and layout.length == width and not layout.pads_left:
                    filled[origin.places] = layout.filled(spans, len(origin.places))
    return filled


def used_slots(rows: Rows, indices: Ints, epochs: Ints, mask: Array) -> Int32s:
    """Returns 1 before each row's padding. Where spans cannot say, that follows its last loss."""
    width, used = mask.shape[1], np.ones(mask.shape, np.int32)
    filled = filled_slots(rows, indices, epochs, width)
    short = np.flatnonzero(filled < width)
    is_scored = mask[short] != 0
    scored = np.where(is_scored.any(1), width - is_scored[:, ::-1].argmax(1), 0)
    filled = np.where(filled[short] < 0, scored, filled[short])
    if (scored > filled).any():
        raise ValueError(
            f"A map has moved these rows' padding, so {type(rows).__name__} cannot tell where it "
            "is. Give the rows segment_ids (segments=True), and move those too."
        )
    used[short] = np.arange(width) < filled[:, None]
    return used


# ----
# Runs the order backwards: from some tokens of one source to the draws that show them.
#
# Draw d of some rows is their row `d % len(rows)` in epoch `d // len(rows)`.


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
    elif isinstance(rows, Mixture):
        found = _in_mixture(rows, path, sought, among)
    elif isinstance(rows, IndexRows):
        found = _in_order(rows, path, sought, among)
    elif isinstance(rows, SpanRows):
        found = _in_spans(rows, sought, among)
    if found is None:
        return _scanned(rows, path, sought, among)
    return np.unique(found[(among.start <= found) & (found < among.stop)])


def _in_mixture(rows: Mixture, path: Path, sought: Sought, among: range) -> Ints:
    if not path or path[0] not in rows.names:  # another side of a Zip has this source
        return NO_INTS
    number = rows.names.index(path[0])
    first, last = (rows.parents(draws)[number] for draws in (among.start, among.stop))
    inner = draws_showing(last.rows, path[1:], sought, range(first.draws, last.draws))
    return rows.draws_from(path[0], inner)


def _in_order(rows: IndexRows, path: Path, sought: Sought, among: range) -> Ints | None:
    if rows.from_parent(NO_INTS, NO_INTS) is None:
        return None
    reached = range(rows.parent_draws_passed(among.start), rows.parent_draws(among.stop))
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
        indices = indices[rows_meeting(rows, indices, np.zeros_like(indices), sought)]
    return _in_every_epoch(rows, indices, among)


def _in_every_epoch(rows: Rows, indices: Ints, among: range) -> Ints:
    if not len(indices):
        return NO_INTS
    epochs = np.arange(among.start // len(rows), (among.stop - 1) // len(rows) + 1)
    return (epochs[:, None] * len(rows) + indices).ravel()


def rows_meeting(rows: SpanRows, indices: Ints, epochs: Ints, sought: Sought) -> Ints:
    """Returns the places of those rows whose spans meet the tokens."""
    places = []
    for layout, spans in sides_of(rows, indices, epochs):
        which, _, _ = overlaps(spans.start, spans.stop, *sought(layout.corpus))
        places.append(spans.row_numbers()[which])
    return np.unique(np.concatenate(places))


def _scanned(rows: Rows, path: Path, sought: Sought, among: range) -> Ints:
    found = [NO_INTS]
    with progress("Following each row", len(among), "row") as bar:
        for start in among[::_AT_ONCE]:
            draws = np.arange(start, min(start + _AT_ONCE, among.stop))
            for origin in origins(rows, draws % len(rows), draws // len(rows)):
                if origin.path == path and isinstance(origin.rows, SpanRows):
                    meeting = rows_meeting(origin.rows, origin.indices, origin.epochs, sought)
                    found.append(draws[origin.places[meeting]])
            bar.update(len(draws))
    return np.unique(np.concatenate(found))
