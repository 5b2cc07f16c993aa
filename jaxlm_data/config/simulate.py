"""`simulate`: cuts each source so that a short run repeats it as often as a long one would.

A source keeps the share of its rows that this run has of the long run's tokens. Whatever follows
from sizes, such as epochs, their limits and weights by rule, is then as in the long run. The cut is
a plain `Subset`, so states, `trace` and `plan` need know nothing of it.
"""

import math
from fractions import Fraction

import numpy as np

from jaxlm_data.config import schema
from jaxlm_data.config.yaml import Place, Refusal
from jaxlm_data.order.hashing import random_integers, random_keys
from jaxlm_data.order.ranges import Ranges
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.index_rows import Subset

_RUNS = 64  # of neighbouring rows; a state lists each


def check_source(source: schema.Blend | schema.Source, place: Place) -> None:
    """Refuses a part of the training run whose order or size does not follow from its rows."""
    for key in ("megatron", "cerebras"):
        if source.get(key) is not None:
            raise Refusal(
                (*place, key),
                "simulate cannot cut another tool's order. Give the files as plain sources, with "
                "path and weight, or leave simulate out.",
            )
    if place and isinstance(source.get("size"), int):
        raise Refusal(
            (*place, "size"),
            "it counts rows of sources that simulate cuts. Give size: epoch, or leave it out.",
        )


def cut(rows: Rows, source: schema.Source, share: Fraction, seed: int) -> Rows:
    """Returns a random share of some rows. It is rounded up, so that no limit on epochs breaks."""
    if len(rows) == ENDLESS:
        raise ValueError(
            "simulate cannot cut rows that never end. Use a finite kind, such as rows: windows."
        )
    if len(rows) * share < 1:
        raise ValueError(
            f"simulate leaves none of its {len(rows):,} rows. Make the run at least "
            f"{math.ceil(1 / (len(rows) * share)):,} times as long, or leave this source out."
        )
    count = math.ceil(len(rows) * share)
    if count == len(rows):
        return rows
    if source.block or source.shuffle is False:  # single rows would scatter its reads and its order
        return Subset(rows, _spread_runs(len(rows), count, seed))
    return Subset(rows.shuffle(seed), ((0, count),))


def _spread_runs(total: int, count: int, seed: int) -> Ranges:
    """Divides `total` rows into even parts, and takes a run from a random place in each."""
    parts = min(_RUNS, count)
    kept = [count * i // parts for i in range(parts + 1)]  # before each part
    left_out = [(total - count) * i // parts for i in range(parts + 1)]
    offsets = random_integers(random_keys(seed, range(parts)), np.diff(left_out) + 1).tolist()
    return tuple(
        (kept[i] + left_out[i] + offset, kept[i + 1] + left_out[i] + offset)
        for i, offset in enumerate(offsets)
    )
