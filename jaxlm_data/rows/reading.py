"""Reads a batch: follows each row down to its spans, and fills them all in one pass."""

import functools

import numpy as np

from jaxlm_data import arrays
from jaxlm_data.arrays import NO_INTS, Batch, Int32s, Ints
from jaxlm_data.corpus.gather import BadSpans
from jaxlm_data.corpus.layout import Layout, Spans, blank, fill
from jaxlm_data.errors import DataError
from jaxlm_data.order import hashing
from jaxlm_data.rows.base import Rows, first_row_columns, has_own_take
from jaxlm_data.rows.columns import Column, Columns, checked, columns_in, without_labels
from jaxlm_data.rows.index_rows import IndexRows, block_cache, parent_rows
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import SpanRows, sides_of
from jaxlm_data.rows.tracing import (
    Documents,
    Excluded,
    Holes,
    origins,
    rows_meeting,
    used_slots,
    within_source,
)
from jaxlm_data.rows.transform import Transform, side_by_side


def read(
    rows: Rows, indices: Ints, epochs: Ints, share: float = 1.0, excluded: Excluded = None
) -> Batch:
    """Reads valid rows, at least one. This process reads `share` of each global batch."""
    batch, holes = _read_whole(rows, indices, epochs, share, excluded)
    for some in holes:
        blank(batch, *some)
    return batch


def _read_whole(
    rows: Rows, indices: Ints, epochs: Ints, share: float, excluded: Excluded
) -> tuple[Batch, list[Holes]]:
    """As `read`, but leaves the blanking to the caller."""
    reader = _BatchReader(len(indices), share)
    reader.add(rows, indices, epochs, np.arange(len(indices)), excluded)
    return reader.read(), reader.holes


def read_by_contract(rows: Rows, indices: Ints, epochs: Ints) -> Batch:
    """As `read`, for `Rows.take` itself, which an overriding `take` may have called."""
    reader = _BatchReader(len(indices), 1.0)
    reader.add_by_contract(rows, indices, epochs, np.arange(len(indices)), None)
    return reader.read()


def columns_of(rows: Rows) -> Columns:
    """Returns the columns of rows, without reading any if their kinds say."""
    declared = None if has_own_take(rows) else declared_columns(rows)
    return declared or first_row_columns(rows)


def declared_columns(rows: Rows) -> Columns | None:
    if isinstance(rows, SpanRows):
        return rows.filled_columns
    if isinstance(rows, IndexRows):
        return columns_of(rows.parent)
    if isinstance(rows, Mixture):
        return columns_of(rows.parents(0)[0].rows) | dict.fromkeys(rows.labels, Column(()))
    if isinstance(rows, Transform) and type(rows).columns_from is not Transform.columns_from:
        return rows.columns_from(side_by_side(rows, columns_of))
    return None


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
            values = checked(rows, rows.take(indices, epochs), len(indices))
            self.values.append((rows, places, _unshared(values, {})))
        else:
            self.add_by_contract(rows, indices, epochs, places, excluded)

    def add_by_contract(
        self, rows: Rows, indices: Ints, epochs: Ints, places: Ints, excluded: Excluded
    ) -> None:
        if isinstance(rows, IndexRows):
            indices, epochs = parent_rows(rows, indices, epochs)
            if not (rows.block and self.add_from_blocks(rows, indices, epochs, places, excluded)):
                self.add(rows.parent, indices, epochs, places, excluded)
        elif isinstance(rows, SpanRows):
            self.span_rows.append((rows, places))
            for layout, spans in sides_of(rows, indices, epochs):
                self.spans.append((layout, places, spans))
                if isinstance(excluded, Documents):
                    self.holes.append(
                        Holes(layout, places, spans, excluded.intervals(layout.corpus))
                    )
            if rows.row_columns:
                values = checked(rows, rows.row_values(indices, epochs), len(indices))
                self.row_values.append((places, values))
        elif isinstance(rows, Mixture):
            draws = rows.draws_at(indices, epochs)
            places = places[draws.order]
            for name, source, mine in draws.runs:
                inner = None if excluded is None else within_source(excluded, name)
                self.add(source, draws.indices[mine], draws.epochs[mine], places[mine], inner)
            self.mixes_index |= "index" in rows.labels
            self.labels["source"] = places, draws.sources  # last, so that the outermost's stand
            if "leaf" in rows.labels:
                self.labels["leaf"] = places, rows.leaf_column.at(draws)
        elif isinstance(rows, Transform):
            self.add_values(
                rows, places, *_transformed(rows, indices, epochs, self.share, excluded)
            )
        else:
            raise NotImplementedError(f"{type(rows).__name__} must define take.")

    def add_values(self, rows: Rows, places: Ints, values: Batch, holes: list[Holes]) -> None:
        """Their holes wait for ours, so that a transform further out sees whole rows too."""
        self.values.append((rows, places, values))
        self.holes += [some._replace(places=places[some.places]) for some in holes]

    def add_from_blocks(
        self, rows: IndexRows, indices: Ints, epochs: Ints, places: Ints, excluded: Excluded
    ) -> bool:
        cache = block_cache(rows)
        if not cache.is_worthwhile(rows.parent.shapes, len(indices), self.share):
            return False
        groups = cache.take(indices, epochs, functools.partial(read, rows.parent))
        if groups is None:
            return False
        self.values += [(rows, places[group], values) for group, values in groups]
        holed = NO_INTS if excluded is None else _with_holes(rows.parent, indices, epochs, excluded)
        if len(holed):  # the kept blocks are as in the files
            again = _read_whole(rows.parent, indices[holed], epochs[holed], self.share, excluded)
            self.add_values(rows, places[holed], *again)
        return True

    def read(self) -> Batch:
        if not self.spans and not self.labels and len(self.values) == 1:
            _, places, values = self.values[0]
            if (np.diff(places) == 1).all():
                return values
        if self.span_rows:  # they differ at most in a stored `source`, or in `index`
            columns = max((rows.filled_columns for rows, _ in self.span_rows), key=len)
        else:
            columns = columns_in(self.values[0][2])
        if self.mixes_index:
            columns = columns | {"index": Column(())}
        kinds = [((self.size, *shape), dtype) for shape, dtype in columns.values()]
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
            rows.finish(batch, places)


def _transformed(
    rows: Transform, indices: Ints, epochs: Ints, share: float, excluded: Excluded
) -> tuple[Batch, list[Holes]]:
    keys = hashing.row_keys(rows.seed, rows.purpose, epochs, indices)
    holes: list[Holes] = []
    if rows.keeps_slots and list(rows.sides) == [""]:
        given, holes = _read_whole(rows.parent, indices.copy(), epochs.copy(), share, excluded)
    else:
        given = side_by_side(
            rows, lambda side: read(side, indices.copy(), epochs.copy(), share, excluded)
        )
    adds_segments = rows.needs_segment_ids and "segment_ids" not in given
    if adds_segments:
        given["segment_ids"] = used_slots(rows, indices, epochs, given["mask"])
        if rows.keeps_slots and excluded is not None:
            _mark_blanked(given["segment_ids"], rows, indices, epochs, excluded, holes)
    values = checked(rows, rows.apply(dict(given), keys), len(indices))
    if adds_segments and "segment_ids" in values:
        values["segment_ids"] = values.pop("segment_ids")  # the newest column comes last
    if not rows.gives_new_arrays:
        values = _unshared(values, given)
    return values, holes


def _mark_blanked(
    used: Int32s, rows: Rows, indices: Ints, epochs: Ints, excluded: Excluded, later: list[Holes]
) -> None:
    """Clears the slots that became padding before a `map`, which would else pass for tokens."""
    is_whole = np.zeros(len(used), bool)
    for some in later:
        is_whole[some.places] = True
    places = np.flatnonzero(~is_whole)
    for origin in origins(rows, indices[places], epochs[places]) if len(places) else ():
        documents = within_source(excluded, *origin.path)
        if isinstance(documents, Documents) and isinstance(origin.rows, SpanRows):
            for layout, spans in sides_of(origin.rows, origin.indices, origin.epochs):
                holes = documents.intervals(layout.corpus)
                blank({"segment_ids": used}, layout, places[origin.places], spans, holes)


def _with_holes(rows: Rows, indices: Ints, epochs: Ints, excluded: Excluded) -> Ints:
    """Returns the places of the rows that have a token of an excluded document."""
    found = [NO_INTS]
    for origin in origins(rows, indices, epochs):
        documents = within_source(excluded, *origin.path)
        if isinstance(documents, Documents) and isinstance(origin.rows, SpanRows):
            meeting = rows_meeting(origin.rows, origin.indices, origin.epochs, documents.intervals)
            found.append(origin.places[meeting])
    return np.unique(np.concatenate(found))


def _unshared(values: Batch, ours: Batch) -> Batch:
    """Copies each array that a user's code may keep, or may have given twice."""
    unused = {id(array) for array in ours.values()}
    batch = {}
    for name, array in values.items():
        is_ours = id(array) in unused and array.flags.writeable
        unused.discard(id(array))
        batch[name] = array if is_ours else np.array(array, order="C")
    return batch
