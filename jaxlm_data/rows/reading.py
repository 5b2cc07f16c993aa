"""Reads batches: follows each row down to its spans, and fills them all in one pass.

A batch may hold rows of a thousand sources, each behind its own shuffle, and reading them source by
source would spend its time in Python. So a `ReadPlan` first goes down the pipeline, with arrays of
indices and epochs, and only collects spans. Each row keeps its *place* among the plan's rows on the
way. `ReadPlan.read` then makes the arrays, and has the core fill all the spans at once.

One plan may hold many batches, which then share the walk. Whatever reads or makes values in Python,
such as a `Transform` or a user's `take`, is put off until its batch is read, and gets the rows of
that batch alone. So a user's function sees the same rows, however many batches were planned.

Excluded documents become padding after the filling, and are called *holes* until then. A transform
that keeps each token in its slot is applied first, so that an exclusion changes nothing else in the
row. Its parent's holes are handed up past it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxlm_data.arrays import NO_INTS, Allocator, Array, Batch, Int32s, Ints, run_starts
from jaxlm_data.corpus.gather import BadSpans, gather
from jaxlm_data.corpus.layout import Layout, Spans, blank, plan_rows, split_spans, unscore_labels
from jaxlm_data.errors import DataError, Unreachable
from jaxlm_data.lazy import cached_property
from jaxlm_data.order import hashing
from jaxlm_data.rows.base import Rows, has_own_take
from jaxlm_data.rows.columns import (
    PER_ROW,
    Column,
    Columns,
    allocator_for,
    columns_in,
    to_batch,
    without_labels,
)
from jaxlm_data.rows.continued import Continued
from jaxlm_data.rows.holes import Documents, Excluded, Holes, within_source
from jaxlm_data.rows.index_rows import IndexRows, parent_rows
from jaxlm_data.rows.origins import holes_in, origins, unpadded_spans
from jaxlm_data.rows.span_rows import SpanRows, spans_by_layout
from jaxlm_data.rows.transform import Transform, side_by_side
from jaxlm_data.rows.tree import is_mixture

T = TypeVar("T")


def read(rows: Rows, indices: Ints, epochs: Ints) -> Batch:
    """Reads one or more rows, whose indices must be in range."""
    return next(ReadPlan(rows, indices, epochs).read(0, 1))


def is_worth_splitting(error: Exception, batches: int) -> bool:
    """Whether to try each of some batches alone, so that an error comes with its own batch.

    An outage belongs to none, and has been waited out once already.
    """
    return batches > 1 and not isinstance(error, Unreachable)


class _Values(NamedTuple):
    """Some rows of a batch that Python has made, and the holes that they still have."""

    rows: Rows
    places: Ints  # in the batch
    columns: Batch
    holes: Sequence[Holes] = ()  # whose places count only these rows


class _Run(NamedTuple):
    """Those of a kind's rows in a plan that lie in one batch."""

    number: int  # among the kind's runs
    own: slice  # among the kind's rows
    places: Ints  # in the batch


_Make = Callable[[_Run], list[_Values]]
_Finish = Callable[[_Run, Batch], list[Holes]]


class _PutOff(Generic[T]):
    """Work on some of a plan's rows, which is done a run at a time."""

    def __init__(self, edges: Ints) -> None:
        self._edges = edges
        self.by_batch: dict[int, list[tuple[T, Ints, int, int, int]]] = {}

    def split(self, places: Ints) -> Ints:
        """Returns where each run begins among some places, which rise, and last their number."""
        if len(self._edges) == 2:
            return np.array([0, len(places)])
        return run_starts(self._edges.searchsorted(places, "right"))

    def add(self, work: T, places: Ints, runs: Ints) -> None:
        batches = self._edges.searchsorted(places[runs[:-1]], "right") - 1
        by_run = zip(batches.tolist(), itertools.pairwise(runs.tolist()), strict=True)
        for number, (batch, (start, stop)) in enumerate(by_run):
            self.by_batch.setdefault(batch, []).append((work, places, number, start, stop))

    def of(self, batch: int) -> list[tuple[T, _Run]]:
        return [
            (work, _Run(number, slice(start, stop), places[start:stop] - self._edges[batch]))
            for work, places, number, start, stop in self.by_batch.get(batch, ())
        ]


class ReadPlan:
    """Where the rows of some batches come from. Any threads may then read any of those batches.

    Args:
        indices: Of the rows, which must be in range.
        edges: Where each batch begins among those, and last their number. By default there is one.
        share: How much of each global batch this process reads, which tells a block shuffle whether
            whole blocks are worth keeping.
        is_within_take: Passes over the rows' own `take`, which may be the caller through `super`.
    """

    def __init__(
        self,
        rows: Rows,
        indices: Ints,
        epochs: Ints,
        edges: Ints | None = None,
        share: float = 1.0,
        excluded: Excluded = None,
        *,
        is_within_take: bool = False,
    ) -> None:
        self._size, self._share = len(indices), share
        self._edges = np.array([0, self._size]) if edges is None else edges
        self._span_rows: list[SpanRows] = []
        self._spans: list[tuple[Layout, Ints, Spans]] = []
        self._to_make: _PutOff[_Make] = _PutOff(self._edges)
        self._to_finish: _PutOff[_Finish] = _PutOff(self._edges)
        self._row_values: Batch = {}  # a value for each row, and -1 where a source has none
        self._labels: Batch = {}  # `source` and `leaf`, which stand over any that a source gives
        add = self._add_parts if is_within_take else self._add
        add(rows, indices, epochs, np.arange(self._size), excluded)
        self._columns: Columns | None = None  # without spans, each batch's own values say
        self._allocators: dict[int, Allocator] = {}
        if self._spans:
            self._plan_spans()

    def _add(
        self, rows: Rows, indices: Ints, epochs: Ints, places: Ints, excluded: Excluded
    ) -> None:
        if has_own_take(rows):
            take = functools.partial(_take, rows, indices, epochs)
            self._to_make.add(take, places, self._to_make.split(places))
        else:
            self._add_parts(rows, indices, epochs, places, excluded)

    def _add_parts(
        self, rows: Rows, indices: Ints, epochs: Ints, places: Ints, excluded: Excluded
    ) -> None:
        if isinstance(rows, IndexRows):
            by_blocks = rows.block and rows._block_cache.is_worthwhile(
                rows.parent.shapes, indices, len(self._edges) - 1, self._share
            )
            indices, epochs = parent_rows(rows, indices, epochs)
            if by_blocks:
                take = functools.partial(_take_blocks, rows, indices, epochs, self._share, excluded)
                self._to_make.add(take, places, self._to_make.split(places))
            else:
                self._add(rows.parent, indices, epochs, places, excluded)
        elif isinstance(rows, SpanRows):
            self._add_spans(rows, indices, epochs, places, excluded)
        elif is_mixture(rows):
            deal = rows._deal_rows(indices, epochs)
            places = places[deal.order]
            if "index" in deal.labels:
                self._column(self._row_values, "index")
            for name, source, mine in deal.runs:
                inner = None if excluded is None else within_source(excluded, name)
                self._add(source, deal.indices[mine], deal.epochs[mine], places[mine], inner)
            self._column(self._labels, "source")[places] = deal.sources  # the outermost's stand
            if "leaf" in deal.labels:
                self._column(self._labels, "leaf")[places] = deal.leaves(deal)
        elif isinstance(rows, Continued):
            for part, own_indices, own_epochs, which in rows.deal(indices, epochs):
                self._add(part, own_indices, own_epochs, places[which], excluded)
        elif isinstance(rows, Transform):
            runs = self._to_make.split(places)
            transform = _TransformPlan(rows, indices, epochs, runs, self._share, excluded)
            self._to_make.add(transform.apply, places, runs)
        else:
            raise NotImplementedError(f"{type(rows).__name__} must define take.")

    def _column(self, columns: Batch, name: str, like: Column = PER_ROW) -> Array:
        if name not in columns:
            columns[name] = np.full(self._size, -1, like.dtype)
        return columns[name]

    def _add_spans(
        self, rows: SpanRows, indices: Ints, epochs: Ints, places: Ints, excluded: Excluded
    ) -> None:
        self._span_rows.append(rows)
        by_layout = spans_by_layout(rows, indices, epochs)
        for layout, spans in by_layout:
            self._spans.append((layout, places, spans))
        if rows.row_columns:
            values = to_batch(rows, rows.row_values(indices, epochs), len(indices))
            for name, column in values.items():
                self._column(self._row_values, name, rows._filled_columns[name])[places] = column
        if excluded is not None or rows._needs_finishing:
            runs = self._to_finish.split(places)
            self._to_finish.add(_Finishing(rows, by_layout, runs, excluded).finish, places, runs)

    def _plan_spans(self) -> None:
        # The kinds' columns differ at most in a stored `source`, or in `index`.
        columns = max((rows._filled_columns for rows in self._span_rows), key=len)
        self._columns = self._with_index(columns)
        self._has_floats = any(each.dtype != np.int32 for each in self._row_values.values())
        try:
            self._core_plan = plan_rows(self._columns, self._spans, self._size)
        except BadSpans as error:
            layout, places, spans = self._spans[error.number]
            rows = next(rows for rows in self._span_rows if layout in rows.layouts)
            raise ValueError(
                f"{type(rows).__name__}.spans must give spans for each of {len(places)} rows, "
                f"within the corpus's {len(layout.corpus)} tokens, that fill at most "
                f"{layout.length} slots a row. It gave start={spans.start}, stop={spans.stop}."
            ) from None

    def _with_index(self, columns: Columns) -> Columns:
        return columns | {"index": PER_ROW} if "index" in self._row_values else columns

    def read(self, first: int, stop: int) -> Iterator[Batch]:
        """Gives some of the batches. An error comes in place of the batch that it belongs to."""
        put_off = self._to_make.by_batch or self._to_finish.by_batch
        if self._columns is not None and not (put_off or self._row_values or self._labels):
            return iter(self._fill(self._columns, first, stop))
        return itertools.starmap(_blanked, self.read_unblanked(first, stop))

    def read_unblanked(self, first: int, stop: int) -> Iterator[tuple[Batch, list[Holes]]]:
        """As `read`, but leaves the holes to the caller."""
        filled: Iterable[Batch | None] = [None] * (stop - first)
        if self._columns is not None:
            filled = self._fill(self._columns, first, stop)
        edges = itertools.pairwise(self._edges[first : stop + 1].tolist())
        for number, batch, (start, end) in zip(range(first, stop), filled, edges, strict=True):
            yield self._complete(number, batch, slice(start, end))

    def _fill(self, columns: Columns, first: int, stop: int) -> Iterable[Batch]:
        """Has the core fill the spans of some batches, each in memory of its own."""
        edges = self._edges[first : stop + 1]
        batches = []
        for start, end in itertools.pairwise(edges.tolist()):
            if end - start not in self._allocators:
                self._allocators[end - start] = allocator_for(columns, end - start)
            batches.append(self._allocators[end - start].empty())
        arrays = [array for batch in batches for array in batch.values()]
        if self._has_floats:  # the core takes only integers, and leaves those columns alone
            arrays = [array.view(np.int32) for array in arrays]
        try:
            gather(arrays, self._core_plan, edges)
        except Exception as error:
            if not is_worth_splitting(error, len(batches)):
                raise
            singly = (self._fill(columns, number, number + 1) for number in range(first, stop))
            return itertools.chain.from_iterable(singly)
        return batches

    def _complete(self, number: int, batch: Batch | None, own: slice) -> tuple[Batch, list[Holes]]:
        """Adds what the core does not give to a batch, whose rows are `own` among the plan's."""
        made: list[_Values] = []
        holes: list[Holes] = []
        if self._to_make.by_batch:
            made = [values for make, run in self._to_make.of(number) for values in make(run)]
            holes = [h._replace(places=each.places[h.places]) for each in made for h in each.holes]
        columns = self._columns
        if batch is None or columns is None:
            if len(made) == 1 and not self._labels and (np.diff(made[0].places) == 1).all():
                return made[0].columns, holes
            columns = self._with_index(columns_in(made[0].columns))
            batch = allocator_for(columns, own.stop - own.start).empty()
        for name, column in self._row_values.items():
            batch[name][:] = column[own]
        if self._to_finish.by_batch:
            for finish, run in self._to_finish.of(number):
                holes += finish(run, batch)
        for rows, places, values, _ in made:
            given, labels = columns_in(values), ("source", "index", *self._labels)
            if without_labels(given, labels) != without_labels(columns, labels):
                raise DataError(f"All rows must have columns {columns}, but {rows!r} gave {given}.")
            for name in values.keys() & batch.keys():
                batch[name][places] = values[name]
        for name, column in self._labels.items():
            batch[name] = column[own].copy()
        return batch, holes


def _blanked(batch: Batch, holes: list[Holes]) -> Batch:
    for some in holes:
        blank(batch, *some)
    return batch


def _take(rows: Rows, indices: Ints, epochs: Ints, run: _Run) -> list[_Values]:
    given = rows.take(indices[run.own].copy(), epochs[run.own].copy())
    return [_Values(rows, run.places, _unshare(to_batch(rows, given, len(run.places)), {}))]


def _take_blocks(
    rows: IndexRows, indices: Ints, epochs: Ints, share: float, excluded: Excluded, run: _Run
) -> list[_Values]:
    indices, epochs = indices[run.own], epochs[run.own]

    def singly(which: Ints | slice) -> _Values:
        plan = ReadPlan(rows.parent, indices[which], epochs[which], None, share, excluded)
        return _Values(rows, run.places[which], *next(plan.read_unblanked(0, 1)))

    values = rows._block_cache.take(indices, epochs, functools.partial(read, rows.parent))
    if values is None:
        return [singly(slice(None))]
    made = [_Values(rows, run.places, values)]
    found = () if excluded is None else holes_in(rows.parent, indices, epochs, excluded)
    holed = np.unique(np.concatenate([NO_INTS, *(each.places_met() for each in found)]))
    # The cache knows of no exclusion, so those rows are read again.
    return [*made, singly(holed)] if len(holed) else made


class _Finishing:
    """What is left to do for a kind's rows once the core has filled them."""

    def __init__(
        self, rows: SpanRows, by_layout: list[tuple[Layout, Spans]], runs: Ints, excluded: Excluded
    ) -> None:
        self._rows, self._by_layout, self._runs, self._excluded = rows, by_layout, runs, excluded

    @cached_property
    def _spans_of_run(self) -> list[tuple[Layout, Callable[[int], Spans]]]:
        """This waits until the core has checked the spans."""
        return [(layout, split_spans(spans, self._runs)) for layout, spans in self._by_layout]

    def finish(self, run: _Run, batch: Batch) -> list[Holes]:
        for layout, _ in self._by_layout:
            unscore_labels(batch, layout, run.places)
        if self._rows.layouts[0].document_column:
            layout, spans_of = self._spans_of_run[0]
            batch["document"][run.places] = layout.documents(spans_of(run.number), len(run.places))
        self._rows._finish_rows(batch, run.places)
        if not isinstance(self._excluded, Documents):
            return []
        return [
            self._excluded.holes(layout, run.places, spans_of(run.number))
            for layout, spans_of in self._spans_of_run
        ]


class _TransformPlan:
    """A transform's rows, with a plan for each side whose batches are the transform's runs."""

    def __init__(
        self,
        rows: Transform,
        indices: Ints,
        epochs: Ints,
        runs: Ints,
        share: float,
        excluded: Excluded,
    ) -> None:
        self._rows, self._indices, self._epochs, self._excluded = rows, indices, epochs, excluded
        self._keys = hashing.row_keys(rows.seed, rows.purpose, epochs, indices)
        self._plans = {
            id(side): ReadPlan(side, indices.copy(), epochs.copy(), runs, share, excluded)
            for side in rows.sides.values()
        }

    def apply(self, run: _Run) -> list[_Values]:
        rows, excluded, batch = self._rows, self._excluded, (run.number, run.number + 1)
        indices, epochs = self._indices[run.own], self._epochs[run.own]
        holes: list[Holes] = []
        if rows.keeps_slots and list(rows.sides) == [""]:
            given, holes = next(self._plans[id(rows.parent)].read_unblanked(*batch))
        else:
            given = side_by_side(rows, lambda side: next(self._plans[id(side)].read(*batch)))
        adds_segments = rows.needs_segment_ids and "segment_ids" not in given
        if adds_segments:
            given["segment_ids"] = _used_slots(rows, indices, epochs, given["mask"])
            if rows.keeps_slots and excluded is not None:
                _mark_blanked(given["segment_ids"], rows, indices, epochs, excluded, holes)
        values = to_batch(rows, rows.apply(dict(given), self._keys[run.own].copy()), len(indices))
        if adds_segments and "segment_ids" in values:
            values["segment_ids"] = values.pop("segment_ids")  # the newest column comes last
        if not rows.gives_new_arrays:
            values = _unshare(values, given)
        return [_Values(rows, run.places, values, holes)]


def _filled_slots(rows: Rows, indices: Ints, epochs: Ints, width: int) -> Ints:
    """Returns how many of each row's `tokens` precede its padding, or -1 if no spans say."""
    filled = np.full(len(indices), -1)
    for origin in origins(rows, indices, epochs):
        for layout, spans in unpadded_spans(origin):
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
