"""`SpanCorrupted`: T5's objective, as a pure function of seed, epoch and row."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints, Keys, count_up
from jaxlm_data.checks import integer, share, token_id, token_ids
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.order import hashing
from jaxlm_data.order.permutation import cut_at_random
from jaxlm_data.reprs import call_text
from jaxlm_data.rows.base import Settings
from jaxlm_data.rows.columns import Column, Columns
from jaxlm_data.rows.span_rows import LONGEST
from jaxlm_data.rows.transform import Transform
from jaxlm_data.rows.windows import Windows

_ENCODER = ("encoder_tokens", "encoder_mask", "encoder_segment_ids")
_DECODER = ("tokens", "targets", "mask", "segment_ids", "positions")
_BLANK = -(2**31)  # no token, so it shows which slots an exclusion has blanked


class SpanCorrupted(Transform):
    """Rows for T5's span corruption: consecutive windows of a corpus, with random spans moved from
    the encoder's input to the decoder's targets.

    A sentinel token replaces each span in the input, and comes before it in the targets. Both sides
    end in an EOS. The columns are those of `Pairs`, and the decoder's `tokens` begin with `pad_id`.

    >>> corpus = jd.Corpus.from_documents([range(10, 20)])
    >>> options = {"sentinel_id": 99, "eos_id": 1, "seed": 0, "density": 0.4, "mean_span": 2}
    >>> row = jd.SpanCorrupted(corpus, 9, **options)[0]
    >>> row["encoder_tokens"].tolist(), row["targets"].tolist()
    ([10, 11, 12, 13, 14, 99, 16, 98, 1], [99, 15, 98, 17, 18, 19, 1])

    Args:
        corpus: The tokens.
        input_length: The encoder's sequence length. Each window has as many tokens as fit in it
            once corrupted.
        sentinel_id: The id of the first sentinel. Later ones count down from it.
        eos_id: The id that ends each side.
        seed: Decides the spans, which are new in each epoch.
        density: The share of the tokens to corrupt: T5's `noise_density`.
        mean_span: The mean length of a span. There is always at least one, and the last ends the
            window.
        prefix: Ids before the input, such as UL2's mode token.
        target_length: The decoder's sequence length; by default T5's, which is just enough.
        pad_id: The token id of the padding.
        sentinels: How many sentinels the vocabulary has. T5's has 100.

    Attributes:
        raw_length: The number of tokens in a window, before corruption.
        target_length: The decoder's sequence length.

    Raises:
        TypeError: `corpus` is not a `Corpus`, or an id or length is not an integer.
        ValueError: `density` or `mean_span` is out of range, or a row needs more sentinels than
            there are, or a longer `target_length`.
    """

    purpose = hashing.SPANS
    needs_segment_ids = gives_new_arrays = True

    def __init__(
        self,
        corpus: Corpus,
        input_length: int,
        *,
        sentinel_id: int,
        eos_id: int,
        seed: int,
        density: float = 0.15,
        mean_span: float = 3.0,
        prefix: Sequence[int] = (),
        target_length: int | None = None,
        pad_id: int = 0,
        sentinels: int = 100,
    ) -> None:
        self._prefix = list(token_ids("prefix", prefix))
        self.input_length = integer("input_length", input_length, len(self._prefix) + 3, LONGEST)
        self._sentinel_id = token_id("sentinel_id", sentinel_id)
        self._eos_id = token_id("eos_id", eos_id)
        self._density, self._mean_span = share("density", density), float(mean_span)
        self._pad_id, self.corpus = token_id("pad_id", pad_id), corpus
        if not 0 < density < 1 or not 1 <= mean_span < math.inf:
            raise ValueError(
                f"density must lie between 0 and 1, and mean_span be at least 1, but they are "
                f"{density} and {mean_span}."
            )
        self.raw_length, usual_target = self._t5_lengths(self.input_length - len(self._prefix))
        noise, spans = map(int, self._counts(self.raw_length))
        available = min(integer("sentinels", sentinels, 1), self._sentinel_id + 1)
        if spans > available:
            raise ValueError(
                f"These settings need {spans} sentinels, but there are {available}. Lower the "
                "density or the length, raise mean_span, or give sentinels= if the vocabulary has "
                "more."
            )
        needed = noise + spans + 1
        given = max(needed, usual_target) if target_length is None else target_length
        self.target_length = integer("target_length", given, needed, LONGEST)
        super().__init__(Windows(corpus, self.raw_length, targets=False, pad_id=_BLANK), seed)

    def _counts(self, tokens: Ints | int) -> tuple[Ints, Ints]:
        """Returns how many of so many tokens are noise, and in how many spans."""
        wanted = np.rint(np.multiply(tokens, self._density))
        noise = np.minimum(np.maximum(wanted, 1), np.subtract(tokens, 1))
        spans = np.minimum(np.rint(noise / self._mean_span), tokens - noise)
        return noise.astype(np.int64), np.maximum(spans, 1).astype(np.int64)

    def _t5_lengths(self, slots: int) -> tuple[int, int]:
        """Returns the most tokens that fit so many input slots, and their target's length."""

        def input_slots(tokens: int) -> int:
            noise, spans = self._counts(tokens)
            return int(tokens - noise + spans + 1)

        tokens = bisect.bisect_right(range(LONGEST + 1), slots, 2, key=input_slots) - 1
        target_slots = int(sum(self._counts(tokens))) + 1
        if self._density == 0.5 and target_slots > input_slots(tokens):
            return tokens - 1, target_slots - 1
        return tokens, target_slots

    def _options(self) -> Settings:
        return {
            "input_length": self.input_length,
            "sentinel_id": self._sentinel_id,
            "eos_id": self._eos_id,
            "seed": self.seed,
            "density": self._density,
            "mean_span": self._mean_span,
            "prefix": self._prefix,
            "target_length": self.target_length,
            "pad_id": self._pad_id,
        }

    def __repr__(self) -> str:
        return call_text(SpanCorrupted, self.corpus, **self._options())

    def settings(self) -> Settings:
        return {"kind": "SpanCorrupted", **self._options()}

    def columns_from(self, parent: Columns) -> Columns:
        decoder = dict.fromkeys(_DECODER, Column((self.target_length,)))
        return decoder | dict.fromkeys(_ENCODER, Column((self.input_length,)))

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        sizes = rows["segment_ids"].sum(1, dtype=np.int32).astype(np.int64)
        noise, spans = self._counts(sizes)
        noisy = cut_at_random(noise, spans, hashing.combine(keys, 0))
        clean = cut_at_random(sizes - noise, spans, hashing.combine(keys, 1))
        # Where each span starts in the flattened rows, which have padding after a short one.
        padding_before = np.arange(len(keys)) * self.raw_length - (sizes.cumsum() - sizes)
        starts = (clean + noisy).cumsum() - noisy + padding_before.repeat(spans)
        sentinels, tokens = self._sentinel_id - count_up(0, spans), rows["tokens"].reshape(-1)
        has_blanks = tokens.min() == _BLANK  # asked now, since a sentinel may replace the only one

        moved = count_up(starts - 1, noisy + 1)  # with a slot for the sentinel before each span
        answers = tokens[moved]
        answers[(noisy + 1).cumsum() - noisy - 1] = sentinels
        stays = rows["segment_ids"].reshape(-1) != 0
        stays[moved] = False
        stays[starts - 1] = stays[starts] = True
        tokens[starts] = sentinels
        encoder = self._encoder(tokens[stays], sizes - noise + spans)
        batch = self._decoder(answers, noise + spans) | encoder
        if has_blanks:
            self._blank(batch, "targets", "mask")
            self._blank(batch, "tokens", "segment_ids", "positions", "mask")
            self._blank(batch, *_ENCODER)
        return batch

    def _blank(self, batch: Batch, ids: str, *others: str) -> None:
        is_blank = batch[ids] == _BLANK
        batch[ids][is_blank] = self._pad_id
        for name in others:
            batch[name][is_blank] = 0

    def _encoder(self, values: Array, counts: Ints) -> Batch:
        first = len(self._prefix)
        tokens, is_body, is_used = self._side(values, first, counts, self.input_length)
        tokens[:, :first] = self._prefix
        columns = tokens, is_body.astype(np.int32), is_used.astype(np.int32)
        return dict(zip(_ENCODER, columns, strict=True))

    def _decoder(self, values: Array, counts: Ints) -> Batch:
        targets, is_body, is_used = self._side(values, 0, counts, self.target_length)
        tokens, mask = np.full_like(targets, self._pad_id), is_used.astype(np.int32)
        np.copyto(tokens[:, 1:], targets[:, :-1], where=is_body[:, :-1])
        positions = mask * np.arange(self.target_length, dtype=np.int32)
        return dict(zip(_DECODER, (tokens, targets, mask, mask.copy(), positions), strict=True))

    def _side(self, values: Array, first: int, counts: Ints, length: int) -> tuple[Array, ...]:
        """Lays so many values in each row from slot `first` on, and then an EOS.

        Returns the rows, where the values lie, and where there is no padding.
        """
        slots, stops = np.arange(length, dtype=np.int32), (first + counts).astype(np.int32)
        is_used = slots <= stops[:, None]
        is_body, ends = is_used.copy(), (np.arange(len(counts)), stops)
        is_body[:, :first] = is_body[ends] = False
        rows = np.full(is_used.shape, self._pad_id, np.int32)
        rows[is_body], rows[ends] = values, self._eos_id
        return rows, is_body, is_used
