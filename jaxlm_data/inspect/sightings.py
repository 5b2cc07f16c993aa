"""The steps and rows that show a document of some of a source's corpora.

`Batches.locate` takes a number to mean that document of every corpus of the source. But the sides
of a `Zip` may have unrelated documents, and a phrase may lie in only one of them.
"""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import NO_INTS
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.runs import overlaps
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.order.steps import at_step
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.exclusion import Documents, Intervals
from jaxlm_data.rows.inverse import draws_showing


class Hit(NamedTuple):
    """A document, or in a corpus without documents a range of tokens."""

    document: int | None
    tokens: tuple[int, int] | None


def sightings(
    schedule: Schedule, path: Path, hit: Hit, wholes: Collection[Corpus], stop: int
) -> list[tuple[int, int]]:
    """Returns the (step, row) pairs before step `stop` that show the hit in any of `wholes`."""

    @functools.cache
    def sought(corpus: Corpus) -> Intervals:
        if corpus.whole not in wholes:
            return NO_INTS, NO_INTS
        if hit.tokens is None:
            return Documents(np.array([hit.document])).intervals(corpus)
        return corpus.from_whole(np.array(hit.tokens[:1]), np.array(hit.tokens[1:]))

    def is_shown(step: int, row: int) -> bool:
        """A piece of the row may lack the tokens, and an exclusion may have blanked them."""
        return any(
            len(overlaps(np.array([start]), np.array([end]), *sought(corpus))[0])
            for where, corpus, start, end in schedule.served(step, row).shown()
            if where == path
        )

    draws = range(schedule.position(0), schedule.consumed(stop))
    rows = draws_showing(schedule.rows, path, sought, draws).tolist()
    return [pair for row in rows for pair in _pieces_of(schedule, row) if is_shown(*pair)]


def _pieces_of(schedule: Schedule, row: int) -> Iterator[tuple[int, int]]:
    """Yields the step and the row in this shard of each piece of a row, unless it is skipped."""
    steps = schedule.steps
    place = steps.delivered(row)
    if steps.row(place) == row:
        step = steps.step_of(place)
        wholes = schedule.row_numbers(step).ravel() // at_step(schedule.pieces, step)
        for number in np.flatnonzero(wholes == place - steps.place(step)).tolist():
            yield step, number
