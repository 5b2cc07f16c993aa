"""`Batches.locate`: the steps and rows that show some documents or tokens."""

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.checks import integer
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.feed.exclusions import document_numbers, source_named
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.order.steps import at_step
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import ENDLESS
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.rows.tracing import Documents, Intervals, Sought, draws_showing

Tokens = int | range | Sequence[int]


def locate(
    schedule: Schedule,
    source: str | None,
    document: ArrayLike | None,
    tokens: Tokens | None,
    steps: range | None,
) -> list[tuple[int, int]]:
    path, kinds = source_named(schedule.rows, source)
    if document is not None and tokens is None:
        sought: Sought = Documents(document_numbers(document, kinds)).intervals
    elif document is None and tokens is not None:
        sought = _range_of_tokens(tokens, kinds)
    else:
        raise ValueError("locate needs either document= or tokens=.")
    return rows_showing(schedule, path, sought, _checked_steps(schedule, steps))


def rows_showing(
    schedule: Schedule, path: Path, sought: Sought, steps: range
) -> list[tuple[int, int]]:
    """Returns the (step, row) pairs in which a source shows any of the tokens that are sought."""
    among = range(schedule.position(steps.start), schedule.consumed(steps.stop))
    draws, found = draws_showing(schedule.rows, path, sought, among), []
    for step, row in _rows_of(schedule, draws.tolist()):
        if step not in steps:
            continue
        # A piece of the row may lack the tokens, and an exclusion may have blanked them.
        shown = schedule.served(step, row).shown()
        if any(where == path and _meets(sought(corpus), *part) for where, corpus, *part in shown):
            found.append((step, row))
    return found


def _meets(intervals: Intervals, start: int, stop: int) -> bool:
    starts, stops = intervals
    return bool(stops.searchsorted(start, "right") < starts.searchsorted(stop))


def _range_of_tokens(tokens: Tokens, kinds: list[SpanRows]) -> Sought:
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


def _checked_steps(schedule: Schedule, steps: range | None) -> range:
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
        held = schedule.held_at(step, schedule.row_numbers(step).ravel())
        is_piece = held // at_step(schedule.pieces, step) == place - steps.place(step)
        for number in np.flatnonzero(is_piece).tolist():
            yield step, number
