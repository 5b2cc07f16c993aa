"""From a row of a batch to its documents and files, and from a document back to its rows.

Neither direction reads a batch. `trace` follows one row down the pipeline, and `locate` runs the
order backwards (`rows/locating.py`). Both must report just what the model saw, so they allow for
skips, pieces, filler rows and exclusions.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.checks import integer, position_in
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.documents import documents_meeting
from jaxlm_data.corpus.gather import Place
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.feed.exclusions import NamedSources, document_numbers
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.order.ranges import Intervals, intersect_ranges
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import ENDLESS
from jaxlm_data.rows.holes import Documents, Excluded, within_source
from jaxlm_data.rows.locating import Sought, draws_showing
from jaxlm_data.rows.origins import Origin, origins
from jaxlm_data.rows.span_rows import SpanRows, spans_by_layout, trace_files

TokenRange = int | range | Sequence[int]


class BatchRow(NamedTuple):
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
            for layout, spans in spans_by_layout(kind, indices, epochs):
                for start, stop in _unblanked_ranges(layout, spans, self.slots, excluded):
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
                spans += trace_files(kind, int(indices[0]), int(epochs[0]), self.slots)
        first = self.origins[0]
        epoch = int(max(first.epochs[0], first.passes[0]))
        trace = Trace("/".join(first.path) or None, epoch, spans, self.is_filler)
        object.__setattr__(trace, "_row", self)  # no field, so it is not compared or printed
        return trace


def row_at(schedule: Schedule, step: int, row: int) -> BatchRow:
    """Looks up a row of this shard's batch."""
    step = schedule.step_at(step)
    numbers = schedule.row_numbers(step).ravel()
    number = numbers[position_in(row, len(numbers), "rows")]
    in_order, is_filler = schedule.order_in_batch(step, number)
    whole, piece = divmod(int(in_order), schedule.pieces.at(step))
    place = schedule.steps.place(step) + min(whole, schedule.real_rows(step) - 1)
    index = schedule.steps.row(place)
    sides = list(origins(schedule.rows, np.array([index]), np.array([0])))
    length = schedule.lengths.at(step) if schedule.lengths else ENDLESS
    slots = range(piece * length, (piece + 1) * length)
    return BatchRow(sides, slots, bool(is_filler), schedule.exclusions.at(step))


def _unblanked_ranges(
    layout: Layout, spans: Spans, slots: range, excluded: Excluded
) -> list[tuple[int, int]]:
    """Returns the ranges that some slots of a row show, but for the excluded documents."""
    shown = layout.shown(spans, slots)
    if not isinstance(excluded, Documents):
        return [(start, stop) for _, start, stop in shown]
    holes = excluded.intervals(layout.corpus)
    ranges, end, reached = [], min(slots.stop, layout.used(spans).stop), len(layout.prefix)
    for slot, start, stop in shown:
        _, starts, stops = intersect_ranges(np.array([start]), np.array([stop]), *holes)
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
        padding: Whether this is a filler row, which only pads a batch and has `mask` 0.
    """

    source: str | None
    epoch: int
    spans: list[Place]
    padding: bool = False

    @property
    def documents(self) -> list[int]:
        """The documents in the row, in order, by their numbers in the corpus as it was opened.

        A filler row has none. It is computed on demand, since that may scan the corpus for document
        boundaries.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5], [6, 7, 8]])
        >>> jd.Batches(jd.Windows(corpus, 4), size=2).trace(step=0, row=0).documents
        [0, 1]
        """
        row: BatchRow | None = vars(self).get("_row")
        return row.documents() if row else list(vars(self).get("_documents", ()))

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the documents' numbers, and not the rows and corpora behind them."""
        state = {name: value for name, value in vars(self).items() if name != "_row"}
        return state | {"_documents": self.documents}


def locate(
    schedule: Schedule,
    source: str | None,
    document: ArrayLike | None,
    tokens: TokenRange | None,
    steps: range | None,
) -> list[tuple[int, int]]:
    path, kinds = NamedSources(schedule.rows).find(source)
    if document is not None and tokens is None:
        sought: Sought = Documents.of(document_numbers(document, kinds)).intervals
    elif document is None and tokens is not None:
        sought = _range_of_tokens(tokens, kinds)
    else:
        raise ValueError("locate needs either document= or tokens=.")
    return rows_showing(schedule, path, sought, _steps_to_search(schedule, steps))


def rows_showing(
    schedule: Schedule, path: Path, sought: Sought, steps: range
) -> list[tuple[int, int]]:
    """Returns the (step, row) pairs in which a source shows any of the tokens that are sought."""
    among = range(
        schedule.position(max(steps.start, schedule.start)), schedule.consumed(steps.stop)
    )
    draws, found = draws_showing(schedule.rows, path, sought, among), []
    for step, row in _rows_of(schedule, draws.tolist()):
        if step not in steps:
            continue
        # A piece of the row may lack the tokens, and an exclusion may have blanked them.
        shown = row_at(schedule, step, row).shown()
        if any(where == path and _meets(sought(corpus), *part) for where, corpus, *part in shown):
            found.append((step, row))
    return found


def _meets(intervals: Intervals, start: int, stop: int) -> bool:
    starts, stops = intervals
    return bool(stops.searchsorted(start, "right") < starts.searchsorted(stop))


def _range_of_tokens(tokens: TokenRange, kinds: list[SpanRows]) -> Sought:
    if isinstance(tokens, range) and tokens.step == 1:
        tokens = tokens.start, tokens.stop
    elif np.ndim(tokens) == 0:
        tokens = operator.index(tokens), operator.index(tokens) + 1  # type: ignore[arg-type]
    corpora = {corpus.whole for kind in kinds for corpus in kind.corpora}
    if len(corpora) > 1 or any(kind.stores_padding for kind in kinds):
        raise ValueError("tokens= needs a source that reads one corpus. For pairs, give document=.")
    bounds, size = np.asarray(tokens), len(corpora.pop())
    if (
        bounds.shape != (2,)
        or bounds.dtype.kind not in "iu"
        or not 0 <= bounds[0] < bounds[1] <= size
    ):
        raise ValueError(
            f"tokens must be a position or a range(start, stop) within the corpus's {size:,}, "
            f"but is {tokens!r:.60}. For a run of ids, corpus.whole.find(ids) gives positions."
        )
    starts, stops = bounds.astype(np.int64)[:, None]

    @functools.cache
    def sought(corpus: Corpus) -> Intervals:
        return corpus.from_whole(starts, stops)

    return sought


def _steps_to_search(schedule: Schedule, steps: range | None) -> range:
    if steps is None and len(schedule) == ENDLESS:
        raise ValueError("This run is infinite, so locate needs steps=range(stop).")
    if steps is None:
        return range(schedule.stop)
    if not isinstance(steps, range):
        steps = range(integer("steps, unless it is a range,", steps))
    if steps.start < 0 or steps.step < 1:
        raise ValueError(f"steps must rise, from step 0 or later, but is {steps}.")
    return range(min(steps.start, schedule.stop), min(steps.stop, schedule.stop), steps.step)


def _rows_of(schedule: Schedule, rows: list[int]) -> Iterator[tuple[int, int]]:
    """Yields the step and the row in this shard of each piece of each row that is not skipped."""
    steps = schedule.steps
    for row in rows:
        place = steps.delivered(row)
        if steps.row(place) != row:
            continue
        step = steps.step_of(place)
        in_order, is_filler = schedule.order_in_batch(step, schedule.row_numbers(step).ravel())
        is_piece = in_order // schedule.pieces.at(step) == place - steps.place(step)
        for number in np.flatnonzero(is_piece & ~is_filler).tolist():
            yield step, number
