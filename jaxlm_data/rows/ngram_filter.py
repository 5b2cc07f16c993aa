"""`NgramFilter`: OLMo's rule against rows that repeat themselves."""

from __future__ import annotations

import numpy as np

from jaxlm_data.arrays import Array, Batch, Keys
from jaxlm_data.checks import integer
from jaxlm_data.reprs import call_text
from jaxlm_data.rows.base import Rows, Settings
from jaxlm_data.rows.columns import Columns
from jaxlm_data.rows.transform import Transform


class NgramFilter(Transform):
    """Masks out the loss of each row in which some n-gram repeats `count` times back to back, as
    OLMo does to avoid loss spikes.

    Such a row keeps its index and its tokens, and its `mask` becomes 0. Repeats are looked for
    across document boundaries, but not in padding.

    >>> corpus = jd.Corpus.from_documents([[1, 2, 1, 2, 1, 2, 3, 4, 5, 6, 7, 7, 0]])
    >>> jd.NgramFilter(jd.Windows(corpus, 6), count=3).take([0, 1])["mask"].sum(1).tolist()
    [0, 6]

    Args:
        rows: Rows with `tokens` and a `mask`.
        min_period: The length of the shortest n-gram to look for.
        max_period: The length of the longest, up to 4,096.
        count: How many whole repeats mask a row; at least 2.

    Raises:
        TypeError: `rows` is not rows, or a number is not an integer.
        ValueError: The rows lack those columns, or a number is out of range.
    """

    needs_segment_ids = gives_new_arrays = keeps_slots = True

    def __init__(
        self, rows: Rows, *, min_period: int = 1, max_period: int = 13, count: int = 32
    ) -> None:
        super().__init__(rows)
        self._options = {
            "min_period": integer("min_period", min_period, 1),
            "max_period": integer("max_period", max_period, min_period, 1 << 12),
            "count": integer("count", count, 2),
        }
        shapes = self.parent.shapes
        if len(shapes.get("tokens", ())) != 1 or shapes.get("mask") != shapes["tokens"]:
            raise ValueError(f"NgramFilter needs tokens and a mask of one length, not {shapes}.")

    def __repr__(self) -> str:
        return call_text(NgramFilter, self.parent, **self._options)

    def settings(self) -> Settings:
        return {"kind": "NgramFilter", **self._options}

    def columns_from(self, parent: Columns) -> Columns:
        return parent

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        tokens, is_used = rows["tokens"], rows["segment_ids"] != 0
        for period in range(self._options["min_period"], self._options["max_period"] + 1):
            needed = (self._options["count"] - 1) * period
            if needed + period > tokens.shape[1]:
                break
            repeats = tokens[:, period:] == tokens[:, :-period]
            suspects = np.flatnonzero(repeats.sum(1, dtype=np.int32) >= needed)
            repeats = repeats[suspects] & is_used[suspects, period:] & is_used[suspects, :-period]
            rows["mask"][suspects[_has_run(repeats, needed)]] = 0
        return {name: rows[name] for name in self.parent.shapes}


def _has_run(flags: Array, length: int) -> Array:
    """Whether each row has so many true values on end. Each step doubles the run that one shows."""
    shown = 1
    while shown < length:
        step = min(shown, length - shown)
        flags, shown = flags[:, step:] & flags[:, :-step], shown + step
    return np.asarray(flags.any(1))
