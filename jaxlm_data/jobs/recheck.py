"""Tells whether a user's code still gives the tokens of a shard that it wrote before.

Code may change through a closure, a global or a file that it reads, so only running it can tell.
It is run only on records that a finished shard holds, never ahead of a job: a function that drops
repeats, or that draws from a seeded generator, would otherwise write other tokens.
"""

import dataclasses
import datetime
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.arrays import Array
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.formats import manifest
from jaxlm_data.jobs.encode import Encoder
from jaxlm_data.text.encoding import Counts
from jaxlm_data.text.tasks.base import Encoded

_RECORDS, _CHARACTERS = 100, 1 << 18  # at most, from the start of a shard
_TRIES = 30  # that must all agree before code counts as not random


def is_reproduced(
    encoder: Encoder[Any], shard: Path, number: int, began: datetime.datetime, may_be_random: bool
) -> bool:
    """Encodes a shard's first records again, with the date on which its job began.

    Args:
        may_be_random: Accepts other tokens if they also differ from one try to the next.
    """
    encoder = dataclasses.replace(encoder, task=encoder.task.begun_at(began))
    now = _first_records(encoder, number)
    if _is_stored(now, Corpus(shard, ignore=[manifest.NAME])):
        return True
    tries = (_first_records(encoder, number) for _ in range(_TRIES if may_be_random else 0))
    return any(not all(map(np.array_equal, _arrays(now), _arrays(again))) for again in tries)


def _first_records(encoder: Encoder[Any], number: int) -> Encoded:
    batch, size = [], 0
    for placed in encoder.reader.documents(encoder.groups[number], encoder.task.parse, Counts()):
        batch.append(placed)
        size += 0 if placed[2] is None else encoder.task.size(placed[2])
        if len(batch) == _RECORDS or size >= _CHARACTERS:
            break
    return encoder.encode(batch)[0]


def _arrays(encoded: Encoded) -> list[Array]:
    return [np.asarray(encoded.lengths), *encoded.columns.values()]


def _is_stored(encoded: Encoded, corpus: Corpus) -> bool:
    ends = np.cumsum(encoded.lengths)
    return np.array_equal(corpus.bounds[1 : len(ends) + 1], ends) and all(
        name in corpus.columns and np.array_equal(corpus.read(name, slice(len(values))), values)
        for name, values in encoded.columns.items()
    )
