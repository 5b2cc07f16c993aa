"""`Masked`: masked-LM corruption, as a pure function of seed, epoch and row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints, Keys, count_up
from jaxlm_data.checks import INT32_MAX, integer, one_of, share, token_ids
from jaxlm_data.order import hashing
from jaxlm_data.order.permutation import pick_slots
from jaxlm_data.reprs import call_text
from jaxlm_data.rows.base import Rows, Settings
from jaxlm_data.rows.columns import Columns
from jaxlm_data.rows.foreign import as_rows
from jaxlm_data.rows.transform import Transform


class Masked(Transform):
    """Rows for masked language modelling, as in BERT. A share of each row's tokens is picked, of
    which 80% become `mask_id`, 10% become a random id and 10% stay.

    `targets` holds the original tokens, and `mask` is 1 at the picks. A token can be picked where
    the given rows' `mask` is 1, unless it is one of `special_ids`. A row with any such token gets
    at least one pick.

    >>> windows = jd.Windows(jd.Corpus.from_documents([range(10, 18)]), 8, targets=False)
    >>> row = jd.Masked(windows, mask_id=1, vocab_size=20, seed=0, rate=0.25)[0]
    >>> row["tokens"].tolist(), row["mask"].tolist()
    ([1, 11, 12, 13, 2, 15, 16, 17], [1, 0, 0, 0, 1, 0, 0, 0])

    Args:
        rows: Rows without targets, such as `Windows(corpus, length, targets=False)`.
        mask_id: The id of the mask token.
        vocab_size: Random ids are below this, and are neither special nor `mask_id`.
        seed: Decides the picks, which are new in each epoch.
        rate: The share to pick. The count is rounded at random, so that it is right on average.
        special_ids: Ids that are never picked.
        column: The column to corrupt. "encoder_tokens" corrupts that column of `Pairs`, and changes
            no other.

    Raises:
        TypeError: `rows` is not rows, or a number has the wrong type.
        ValueError: The rows have targets already, or lack the column or its mask; `rate` is not in
            (0, 1]; or no ordinary id is below `vocab_size`.
    """

    purpose = hashing.MASK
    gives_new_arrays = keeps_slots = True

    def __init__(
        self,
        rows: Rows,
        *,
        mask_id: int,
        vocab_size: int,
        seed: int,
        rate: float = 0.15,
        special_ids: Sequence[int] = (),
        column: str = "tokens",
    ) -> None:
        super().__init__(as_rows("rows", rows), seed)
        self._vocab_size = integer("vocab_size", vocab_size, 1, INT32_MAX)
        self._mask_id = integer("mask_id", mask_id, 0, INT32_MAX)
        self._rate = share("rate", rate)
        self._special = sorted(set(token_ids("special_ids", special_ids)))
        self._column = one_of("column", column, "tokens", "encoder_tokens")
        self._guide = column.replace("tokens", "mask")
        self.needs_segment_ids = column == "tokens"  # since `mask` no longer shows the padding
        barred = {i for i in (*self._special, self._mask_id) if 0 <= i < self._vocab_size}
        self._barred = np.array(sorted(barred), np.int64)
        if len(barred) == self._vocab_size or not rate:
            raise ValueError("Masked needs a rate above 0, and an ordinary id below vocab_size.")
        shapes = self.parent.shapes
        if len(shapes.get(column, ())) != 1 or shapes.get(self._guide) != shapes[column]:
            raise ValueError(
                f"Masked needs columns {column!r} and {self._guide!r} of one length, but the "
                f"rows have {shapes}."
            )
        if column == "tokens" and "targets" in shapes:
            raise ValueError(
                "Masked makes its own targets, but these rows have shifted targets or labels "
                "already. Make them with targets=False."
            )

    def __repr__(self) -> str:
        return call_text(Masked, self.parent, **self._options())

    def _options(self) -> Settings:
        return {
            "mask_id": self._mask_id,
            "vocab_size": self._vocab_size,
            "seed": self.seed,
            "rate": self._rate,
            "special_ids": self._special,
            "column": self._column,
        }

    def settings(self) -> Settings:
        return {"kind": "Masked", **self._options()}

    def columns_from(self, parent: Columns) -> Columns:
        added = ("targets", "mask", "segment_ids") if self._column == "tokens" else ()
        return parent | dict.fromkeys(added, parent[self._column])

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        tokens, is_eligible = rows[self._column], rows[self._guide] == 1
        if self._special:
            is_eligible &= ~np.isin(tokens, self._special, kind="sort")
        counts = self._counts(is_eligible, keys)
        places = pick_slots(is_eligible, keys, counts)
        streams, picks = keys.repeat(counts), count_up(0, counts)
        if self._column == "tokens":
            rows["targets"], rows["mask"] = tokens.copy(), rows["mask"].astype(np.int32, copy=False)
            rows["mask"].fill(0)
            rows["mask"].reshape(-1)[places] = 1
        fates = hashing.below(hashing.combine(streams, 3 * picks + 2), 10)
        flat, swapped = tokens.reshape(-1), np.flatnonzero(fates == 8)
        flat[places[np.flatnonzero(fates < 8)]] = self._mask_id
        draws = hashing.combine(streams[swapped], 3 * picks[swapped] + 3)
        ids = hashing.below(draws, self._vocab_size - len(self._barred))
        ordinary_before = self._barred - np.arange(len(self._barred))
        flat[places[swapped]] = ids + ordinary_before.searchsorted(ids, "right")
        return rows

    def _counts(self, is_eligible: Array, keys: Keys) -> Ints:
        sizes = is_eligible.sum(1, dtype=np.int32)
        wanted = (self._rate * sizes + hashing.chance(hashing.combine(keys, 0))).astype(np.int64)
        return np.minimum(sizes, np.maximum(1, wanted))
