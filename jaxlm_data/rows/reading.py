"""Reads a batch: follows each row down to its spans, and fills them all in one pass.

A batch may hold rows of a thousand sources, each behind its own shuffle, and reading them source by
source would spend its time in Python. So `_BatchReader.add` first goes down the pipeline, with
arrays of indices and epochs, and only collects spans. Each row keeps its *place* in the batch on
the way. `_BatchReader.read` then makes the arrays, and has the core fill all the spans at once.
Only a `Transform` breaks the pass, since it needs its parent's values before it can give its own.

Excluded documents become padding after the filling, and are called *holes* until then. A transform
that keeps each token in its slot is applied first, so that an exclusion changes nothing else in the
row. Its parent's holes are handed up past it.

`origins` goes down the same way without reading, for `trace` and for whatever else needs only to
know where rows come from.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlm_data import arrays
from jaxlm_data.arrays import NO_INTS, Array, Batch, Int32s, Ints
from jaxlm_data.corpus.gather import BadSpans
from jaxlm_data.corpus.layout import Layout, Spans, blank, fill
from jaxlm_data.errors import DataError
from jaxlm_data.order import hashing
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows, has_own_take
from jaxlm_data.rows.columns import PER_ROW, columns_in, to_batch, without_labels
from jaxlm_data.rows.continued import Continued
from jaxlm_data.rows.holes import Documents, Excluded, Holes, within_source
from jaxlm_data.rows.index_rows import IndexRows, parent_rows
from jaxlm_data.rows.span_rows import SpanRows, spans_by_layout
from jaxlm_data.rows.transform import Transform, side_by_side
from jaxlm_data.rows.tree import is_mixture


def read(
    rows: Rows, indices: Ints, epochs: Ints, share: float = 1.0, excluded: Excluded = None
) -> Batch:
    """Reads one or more rows, whose indices must be in range.

    Args:
        share: How much of each global batch this process reads, which tells a block shuffle whether
            whole blocks are worth keeping.
    """
    batch, holes = _read_unblanked(rows, indices, epochs, share, excluded)
    for some in holes:
        blank(batch, *some)
    return batch


def read_parts(rows: Rows, indices: Ints, epochs: Ints) -> Batch:
    """As `read`, but passes over the rows' own `take`, which may be the caller through `super`."""
    reader = _BatchReader(len(indices), 1.0)
    reader.add_parts(rows, indices, epochs, np.arange(len(indices)), None)
    return reader.read()


def _read_unblanked(
    rows: Rows, indices: Ints, epochs: Ints, share: float, excluded: Excluded
) -> tuple[Batch, list[Holes]]:
    reader = _BatchReader(len(indices), share)
    reader.add(rows, indices, epochs, np.arange(len(indices)), excluded)
    return reader.read(), reader.holes


class _BatchReader:
    """Collects spans and finished values for the rows of a batch, each known by its place."""

    def __init__(self, size: int, share: float) -> None:
        self.size, self.share = size, share
        self.span_rows: list[tuple[SpanRows, Ints]] = []
        self.spans: list[tuple[Layout, Ints, Spans]] = []
        self.values: list[tuple[Rows, Ints, Batch]] = []
        self.holes: list[Holes] = []
        self.row_values: list[tuple[Ints, Batch]] = []
        self.mixes_index = False  # then it is -1 for a source that has none
        self.labels: dict[str, tuple[Ints, Ints]] = {}  # places, and their `source` or `leaf`

    def add(
        self, rows: Rows, indices: Ints, epochs: Ints, places: Ints, excluded: Excluded
    ) -> None:
        if has_own_take(rows):
            values = to_batch(rows, rows.take(indices, epochs), len(indices))
            self.values.append((rows, places, _unshare(values, {})))
        else:
            self.add_parts(rows, indices, epochs, places, excluded)

    def add_parts(
        self, rows: Rows, indices: Ints, epochs: Ints, places: Ints, excluded: Excluded
    ) -> None:
        if isinstance(rows, IndexRows):
            indices, epochs = parent_rows(rows, indices, epochs)
            if not (rows.block and self.add_from_blocks(rows, indices, epochs, places, excluded)):
                self.add(rows.parent, indices, epochs, places, excluded)
        elif isinstance(rows, SpanRows):
            self.span_rows.append((rows, places))
            for layout, spans in spans_by_layout(rows, indices, epochs):
                self.spans.append((layout, places, spans))
                if isinstance(excluded, Documents):
                    self.holes.append(excluded.holes(layout, places, spans))
            if rows.row_columns:
                values = to_batch(rows, rows.row_values(indices, epochs), len(indices))
                self.row_values.append((places, values))
        elif is_mixture(rows):
            deal = rows._deal_rows(indices, epochs)
            places = places[deal.order]
            for name, source, mine in deal.runs:
                inner = None if excluded is None else within_source(excluded, name)
                self.add(source, deal.indices[mine], deal.epochs[mine], places[mine], inner)
            self.mixes_index |= "index" in deal.labels
            self.labels["source"] = places, deal.sources  # last, so that the outermost's stand
            if "leaf" in deal.labels:
                self.labels["leaf"] = places, deal.leaves(deal)
        elif isinstance(rows, Continued):
            for part, own_indices, own_epochs, which in rows.deal(indices, epochs):
                self.add(part, own_indices, own_epochs, places[which], excluded)
        elif isinstance(rows, Transform):
            self.add_values(rows, places, *_transform(rows, indices, epochs, self.share, excluded))
        else:
            raise NotImplementedError(f"{type(rows).__name__} must define take.")

    def add_values(self, rows: Rows, places: Ints, values: Batch, holes: list[Holes]) -> None:
        """Takes rows that are filled already, but for their holes."""
        self.values.append((rows, places, values))
        self.holes += [some._replace(places=places[some.places]) for some in holes]

    def add_from_blocks(
        self, rows: IndexRows, indices: Ints, epochs: Ints, places: Ints, excluded: Excluded
    ) -> bool:
        """Takes the rows from a block shuffle's cache, or returns False if that does not pay."""
        cache = rows._block_cache
        if not cache.is_worthwhile(rows.parent.shapes, len(indices), self.share):
            return False
        groups = cache.take(indices, epochs, functools.partial(read, rows.parent))
        if groups is None:
            return False
        self.values += [(rows, places[group], values) for group, values in groups]
        found = () if excluded is None else holes_in(rows.parent, indices, epochs, excluded)
        holed = np.unique(np.concatenate([NO_INTS, *(each.places_met() for each in found)]))
        if len(holed):  # the cache knows of no exclusion, so these rows are read again
            again = _read_unblanked(
                rows.parent, indices[holed], epochs[holed], self.share, excluded
            )
            self.add_values(rows, places[holed], *again)
        return True

    def read(self) -> Batch:
        if not self.spans and not self.labels and len(self.values) == 1:
            _, places, values = self.values[0]
            if (np.diff(places) == 1).all():
                return values
        if self.span_rows:  # they differ at most in a stored `source`, or in `index`
            columns = max((rows._filled_columns for rows, _ in self.span_rows), key=len)
        else:
            columns = columns_in(self.values[0][2])
        if self.mixes_index:
            columns = columns | {"index": PER_ROW}
        kinds = [((self.size, *column.shape), column.dtype) for column in columns.values()]
        batch = dict(zip(columns, arrays.empty_together(kinds), strict=True))
        if self.mixes_index:
            batch["index"].fill(-1)
        for places, values in self.row_values:
            for name, column in values.items():
                batch[name][places] = column
        if self.span_rows:
            self._fill(batch)
        for rows, places, values in self.values:
            given, labels = columns_in(values), ("source", "index", *self.labels)
            if without_labels(given, labels) != without_labels(columns, labels):
                raise DataError(f"All rows must have columns {columns}, but {rows!r} gave {given}.")
            for name in values.keys() & batch.keys():
                batch[name][places] = values[name]
        for name, (places, numbers) in self.labels.items():
            batch[name] = np.empty(self.size, np.int32)
            batch[name][places] = numbers
        return batch

    def _fill(self, batch: Batch) -> None:
        try:
            fill(batch, self.spans)
        except BadSpans as error:
            layout, places, spans = self.spans[error.number]
            rows = next(rows for rows, _ in self.span_rows if layout in rows.layouts)
            raise ValueError(
                f"{type(rows).__name__}.spans must give spans for each of {len(places)} rows, "
                f"within the corpus's {len(layout.corpus)} tokens, that fill at most "
                f"{layout.length} slots a row. It gave start={spans.start}, stop={spans.stop}."
            ) from None
        for rows, places in self.span_rows:
            rows._finish_rows(batch, places)


def _transform(
    rows: Transform, indices: Ints, epochs: Ints, share: float, excluded: Excluded
) -> tuple[Batch, list[Holes]]:
    keys = hashing.row_keys(rows.seed, rows.purpose, epochs, indices)
    holes: list[Holes] = []
    if rows.keeps_slots and list(rows.sides) == [""]:
        given, holes = _read_unblanked(rows.parent, indices.copy(), epochs.copy(), share, excluded)
    else:
        given = side_by_side(
            rows, lambda side: read(side, indices.copy(), epochs.copy(), share, excluded)
        )
    adds_segments = rows.needs_segment_ids and "segment_ids" not in given
    if adds_segments:
        given["segment_ids"] = _used_slots(rows, indices, epochs, given["mask"])
        if rows.keeps_slots and excluded is not None:
            _mark_blanked(given["segment_ids"], rows, indices, epochs, excluded, holes)
    values = to_batch(rows, rows.apply(dict(given), keys), len(indices))
    if adds_segments and "segment_ids" in values:
        values["segment_ids"] = values.pop("segment_ids")  # the newest column comes last
    if not rows.gives_new_arrays:
        values = _unshare(values, given)
    return values, holes


def _filled_slots(rows: Rows, indices: Ints, epochs: Ints, width: int) -> Ints:
    """Returns how many of each row's `tokens` precede its padding, or -1 if no spans say."""
    filled = np.full(len(indices), -1)
    for origin in origins(rows, indices, epochs):
        kind = origin.rows
        if isinstance(kind, SpanRows) and not kind.stores_padding and not has_own_take(kind):
            for layout, spans in spans_by_layout(kind, origin.indices, origin.epochs):
                if layout.names[0] == "tokens" and layout.length == width and not layout.pads_left:
                    filled[origin.places] = layout.filled(spans, len(origin.places))
    return filled


def _used_slots(rows: Rows, indices: Ints, epochs: Ints, mask: Array) -> Int32s:
    """Returns 1 before each row's padding. Where spans cannot say, that follows its last loss."""
    width, used = mask.shape[1], np.ones(mask.shape, np.int32)
    filled = _filled_slots(rows, indices, epochs, width)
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


def _mark_blanked(
    used: Int32s, rows: Rows, indices: Ints, epochs: Ints, excluded: Excluded, later: list[Holes]
) -> None:
    """Clears `used` where a transform further down, such as a `map`, has had holes blanked already.

    Those slots would otherwise pass for tokens. The rows in `later` still have theirs.
    """
    is_whole = np.zeros(len(used), bool)
    for some in later:
        is_whole[some.places] = True
    places = np.flatnonzero(~is_whole)
    if len(places):
        for holes in holes_in(rows, indices[places], epochs[places], excluded):
            blank({"segment_ids": used}, *holes._replace(places=places[holes.places]))


def _unshare(values: Batch, lent: Batch) -> Batch:
    """Copies each array that a user's code may keep, or may have given twice.

    An array that was `lent` to that code, and comes back once, needs no copy.
    """
    unused = {id(array) for array in lent.values()}
    batch = {}
    for name, array in values.items():
        is_lent = id(array) in unused and array.flags.writeable
        unused.discard(id(array))
        batch[name] = array if is_lent else np.array(array, order="C")
    return batch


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


def holes_in(rows: Rows, indices: Ints, epochs: Ints, excluded: Excluded) -> Iterator[Holes]:
    """Yields the spans of those rows whose source has any document excluded, without reading."""
    for origin in origins(rows, indices, epochs):
        documents = within_source(excluded, *origin.path)
        if isinstance(documents, Documents) and isinstance(origin.rows, SpanRows):
            for layout, spans in spans_by_layout(origin.rows, origin.indices, origin.epochs):
                yield documents.holes(layout, origin.places, spans)
