"""`Masked`: masked-LM corruption, as a pure function of seed, epoch and row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints, count_up_to, jit
from jaxlm_data.errors import INT32_MAX, integer, one_of, share, token_ids
from jaxlm_data.lazy import once
from jaxlm_data.order import hashing
from jaxlm_data.order.packing import Int32s
from jaxlm_data.rows.base import Rows, as_rows, call_text
from jaxlm_data.rows.plan import Batch, Shapes
from jaxlm_data.rows.views import Transform


class Masked(Transform):
    """Picks `rate` of each row's eligible tokens: 80% become `mask_id`, 10% random, 10% stay.

    A token is eligible where the mask is 1, unless it is one of `special_ids`. A row with any
    gets at least one pick. `targets` are the original tokens, and `mask` marks the picks.

    Args:
        rows: Rows without targets, such as `Windows(corpus, length, targets=False)`.
        mask_id: The id that hides a token.
        vocab_size: Random ids are below this, and are neither special nor `mask_id`.
        seed: Each epoch has new picks.
        rate: The share to pick. The count is rounded at random, so that it is right on average.
        special_ids: Ids that are never picked.
        column: "encoder_tokens" corrupts that column of `Pairs`, and changes no other.
    """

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
        super().__init__(as_rows("rows", rows))
        self._vocab_size = integer("vocab_size", vocab_size, 1, INT32_MAX)
        self._mask_id = integer("mask_id", mask_id, 0, INT32_MAX)
        self._seed, self._rate = integer("seed", seed), share("rate", rate)
        self._special = sorted(set(token_ids("special_ids", special_ids)))
        self._column = one_of("column", column, "tokens", "encoder_tokens")
        self._guide = column.replace("tokens", "mask")
        barred = {i for i in (*self._special, self._mask_id) if 0 <= i < self._vocab_size}
        self._barred = np.array(sorted(barred), np.int64)
        if len(barred) == self._vocab_size or not rate:
            raise ValueError("Masked needs a rate above 0, and an ordinary id below vocab_size.")
        shapes = self._parent.shapes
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
        return call_text("Masked", self._parent, **self._options())

    @once
    def shapes(self) -> Shapes:
        added = ("targets", "segment_ids") if self._column == "tokens" else ()
        return self._parent.shapes | dict.fromkeys(added, self._parent.shapes[self._column])

    def _options(self) -> dict[str, Any]:
        names = ("mask_id", "vocab_size", "seed", "rate", "special_ids", "column")
        values = (
            self._mask_id,
            self._vocab_size,
            self._seed,
            self._rate,
            self._special,
            self._column,
        )
        return dict(zip(names, values, strict=True))

    def _settings(self, n: int) -> dict[str, Any]:
        return {"kind": "Masked", **self._options()}

    def _apply(self, rows: Batch, indices: Ints, epochs: Ints) -> Batch:
        tokens, guide = rows[self._column], rows[self._guide]
        picks = np.zeros_like(guide)
        if self._column == "tokens":
            rows["targets"], rows["mask"] = tokens.copy(), picks
            if "segment_ids" not in rows:
                width = tokens.shape[1]
                filled = self._parent._dry_plan(indices, epochs).filled(width)
                scored = (width - (guide[:, ::-1] != 0).argmax(1)) * guide.any(1)
                if (scored > filled)[filled >= 0].any():
                    raise ValueError(
                        "A map has moved these rows' padding, so Masked cannot tell where it is. "
                        "Give the rows segment_ids (segments=True), and move those too."
                    )
                real = np.arange(width) < np.where(filled < 0, scored, filled)[:, None]
                rows["segment_ids"] = real.astype(np.int32)
        keys = hashing.keys(self._seed, hashing.MASK, epochs, indices)
        ids = np.array(self._special, np.int64), self._barred, self._mask_id, self._vocab_size
        _corrupt(tokens, guide, picks, keys, self._rate, *ids)
        return rows


@jit
def _corrupt(
    tokens: Int32s,
    guide: Int32s,
    picks: Int32s,
    keys: NDArray[np.uint64],
    rate: float,
    special: Ints,
    barred: Ints,
    mask_id: int,
    vocab_size: int,
) -> None:
    eligible = np.empty(tokens.shape[1], np.int64)
    for row in range(len(tokens)):
        key, n = keys[row], 0
        for i in range(tokens.shape[1]):
            if guide[row, i] == 1:
                found = count_up_to(special, len(special), 1, tokens[row, i])
                if not found or special[found - 1] != tokens[row, i]:
                    eligible[n] = i
                    n += 1
        wanted = int(rate * n + hashing.chance(hashing.combine(key, 0)))
        for pick in range(min(n, max(1, wanted))):  # the first steps of a Fisher-Yates shuffle
            other = pick + hashing.below(hashing.combine(key, 3 * pick + 1), n - pick)
            i, eligible[other] = eligible[other], eligible[pick]
            picks[row, i] = 1
            fate = hashing.below(hashing.combine(key, 3 * pick + 2), 10)
            if fate < 8:
                tokens[row, i] = mask_id
            elif fate == 8:
                token = hashing.below(hashing.combine(key, 3 * pick + 3), vocab_size - len(barred))
                for taken in barred:
                    token += taken <= token
                tokens[row, i] = token
