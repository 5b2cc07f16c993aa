"""The steps and rows that show a document of some of a source's corpora.

`Batches.locate` takes a number to mean that document of every corpus of the source. But the sides
of a `Zip` may have unrelated documents, and a phrase may lie in only one of them.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import NO_INTS
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.feed.locating import rows_showing
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.exclusion import Documents, Intervals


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

    return rows_showing(schedule, path, sought, range(stop))
