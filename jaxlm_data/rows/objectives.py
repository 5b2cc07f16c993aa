"""The built-in transforms: BERT's masking, T5's span corruption and OLMo's n-gram filter.

Their originals draw from a random generator, row by row. Here each random choice is a hash of the
row's key and a counter, and a whole batch is done at once in NumPy. So a row is corrupted in the
same way on any host and after any resume, and differently in each epoch.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints, Keys, count_up
from jaxlm_data.checks import INT32_MAX, integer, one_of, share, token_id, token_ids
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.order import hashing
from jaxlm_data.order.hashing import cut_at_random, pick_slots
from jaxlm_data.rows.base import Options, Rows, as_rows
from jaxlm_data.rows.columns import Column, Columns
from jaxlm_data.rows.span_rows import LONGEST
from jaxlm_data.rows.transform import Transform
from jaxlm_data.rows.windows import Windows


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
        self._options = options = Options(
            Masked,
            self.parent,
            mask_id=integer("mask_id", mask_id, 0, INT32_MAX),
            vocab_size=integer("vocab_size", vocab_size, 1, INT32_MAX),
            seed=self.seed,
            rate=share("rate", rate),
            special_ids=sorted(set(token_ids("special_ids", special_ids))),
            column=one_of("column", column, "tokens", "encoder_tokens"),
        )
        self._mask_column = column.replace("tokens", "mask")
        self.needs_segment_ids = column == "tokens"  # since `mask` no longer shows the padding
        barred = {i for i in (*options.special_ids, options.mask_id) if 0 <= i < vocab_size}
        self._barred = np.array(sorted(barred), np.int64)
        if len(barred) == vocab_size or not rate:
            raise ValueError("Masked needs a rate above 0, and an ordinary id below vocab_size.")
        shapes = self.parent.shapes
        if len(shapes.get(column, ())) != 1 or shapes.get(self._mask_column) != shapes[column]:
            raise ValueError(
                f"Masked needs columns {column!r} and {self._mask_column!r} of one length, but the "
                f"rows have {shapes}."
            )
        if column == "tokens" and "targets" in shapes:
            raise ValueError(
                "Masked makes its own targets, but these rows have shifted targets or labels "
                "already. Make them with targets=False."
            )

    def _columns_from(self, parent: Columns) -> Columns:
        column = self._options.column
        added = ("targets", "mask", "segment_ids") if column == "tokens" else ()
        return parent | dict.fromkeys(added, parent[column])

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        options = self._options
        tokens, is_eligible = rows[options.column], rows[self._mask_column] == 1
        if options.special_ids:
            is_eligible &= ~np.isin(tokens, options.special_ids, kind="sort")
        counts = self._counts(is_eligible, keys)
        places = pick_slots(is_eligible, keys, counts)
        streams, picks = keys.repeat(counts), count_up(0, counts)
        if options.column == "tokens":
            rows["targets"], rows["mask"] = tokens.copy(), rows["mask"].astype(np.int32, copy=False)
            rows["mask"].fill(0)
            rows["mask"].reshape(-1)[places] = 1
        fates = hashing.below(hashing.combine(streams, 3 * picks + 2), 10)
        flat, swapped = tokens.reshape(-1), np.flatnonzero(fates == 8)
        flat[places[np.flatnonzero(fates < 8)]] = options.mask_id
        draws = hashing.combine(streams[swapped], 3 * picks[swapped] + 3)
        ids = hashing.below(draws, options.vocab_size - len(self._barred))
        ordinary_before = self._barred - np.arange(len(self._barred))
        flat[places[swapped]] = ids + ordinary_before.searchsorted(ids, "right")
        return rows

    def _counts(self, is_eligible: Array, keys: Keys) -> Ints:
        sizes = is_eligible.sum(1, dtype=np.int32)
        wanted = (self._options.rate * sizes + hashing.chance(hashing.combine(keys, 0))).astype(
            np.int64
        )
        return np.minimum(sizes, np.maximum(1, wanted))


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
        prefix_ids = list(token_ids("prefix", prefix))
        input_length = integer("input_length", input_length, len(prefix_ids) + 3, LONGEST)
        sentinel_id = token_id("sentinel_id", sentinel_id)
        density, mean_span = share("density", density), float(mean_span)
        if not 0 < density < 1 or not 1 <= mean_span < math.inf:
            raise ValueError(
                f"density must lie between 0 and 1, and mean_span be at least 1, but they are "
                f"{density} and {mean_span}."
            )
        self.raw_length, usual_target = _t5_lengths(
            input_length - len(prefix_ids), density, mean_span
        )
        noise, spans = map(int, _count_noise(self.raw_length, density, mean_span))
        available = min(integer("sentinels", sentinels, 1), sentinel_id + 1)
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
        self.corpus = corpus
        self._options = Options(
            SpanCorrupted,
            corpus,
            input_length=input_length,
            sentinel_id=sentinel_id,
            eos_id=token_id("eos_id", eos_id),
            seed=self.seed,
            density=density,
            mean_span=mean_span,
            prefix=prefix_ids,
            target_length=self.target_length,
            pad_id=token_id("pad_id", pad_id),
            sentinels=sentinels,
            _outside_state=["sentinels"],
        )

    def _columns_from(self, parent: Columns) -> Columns:
        decoder = dict.fromkeys(_DECODER, Column((self.target_length,)))
        return decoder | dict.fromkeys(_ENCODER, Column((self._options.input_length,)))

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        sizes = rows["segment_ids"].sum(1, dtype=np.int32).astype(np.int64)
        noise, spans = _count_noise(sizes, self._options.density, self._options.mean_span)
        noisy = cut_at_random(noise, spans, hashing.combine(keys, 0))
        clean = cut_at_random(sizes - noise, spans, hashing.combine(keys, 1))
        # Where each span starts in the flattened rows, which have padding after a short one.
        padding_before = np.arange(len(keys)) * self.raw_length - (sizes.cumsum() - sizes)
        starts = (clean + noisy).cumsum() - noisy + padding_before.repeat(spans)
        sentinels, tokens = (
            self._options.sentinel_id - count_up(0, spans),
            rows["tokens"].reshape(-1),
        )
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
        batch[ids][is_blank] = self._options.pad_id
        for name in others:
            batch[name][is_blank] = 0

    def _encoder(self, values: Array, counts: Ints) -> Batch:
        first = len(self._options.prefix)
        tokens, is_body, is_used = self._side(values, first, counts, self._options.input_length)
        tokens[:, :first] = self._options.prefix
        columns = tokens, is_body.astype(np.int32), is_used.astype(np.int32)
        return dict(zip(_ENCODER, columns, strict=True))

    def _decoder(self, values: Array, counts: Ints) -> Batch:
        targets, is_body, is_used = self._side(values, 0, counts, self.target_length)
        tokens, mask = np.full_like(targets, self._options.pad_id), is_used.astype(np.int32)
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
        rows = np.full(is_used.shape, self._options.pad_id, np.int32)
        rows[is_body], rows[ends] = values, self._options.eos_id
        return rows, is_body, is_used


def _count_noise(tokens: Ints | int, density: float, mean_span: float) -> tuple[Ints, Ints]:
    """Returns how many of so many tokens are noise, and in how many spans."""
    wanted = np.rint(np.multiply(tokens, density))
    noise = np.minimum(np.maximum(wanted, 1), np.subtract(tokens, 1))
    spans = np.minimum(np.rint(noise / mean_span), tokens - noise)
    return noise.astype(np.int64), np.maximum(spans, 1).astype(np.int64)


def _t5_lengths(slots: int, density: float, mean_span: float) -> tuple[int, int]:
    """Returns the most tokens that fit so many input slots, and their target's length."""

    def input_slots(tokens: int) -> int:
        noise, spans = _count_noise(tokens, density, mean_span)
        return int(tokens - noise + spans + 1)

    tokens = bisect.bisect_right(range(LONGEST + 1), slots, 2, key=input_slots) - 1
    target_slots = int(sum(_count_noise(tokens, density, mean_span))) + 1
    if density == 0.5 and target_slots > input_slots(tokens):
        return tokens - 1, target_slots - 1
    return tokens, target_slots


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
        self._options = Options(
            NgramFilter,
            self.parent,
            min_period=integer("min_period", min_period, 1),
            max_period=integer("max_period", max_period, min_period, 1 << 12),
            count=integer("count", count, 2),
        )
        shapes = self.parent.shapes
        if len(shapes.get("tokens", ())) != 1 or shapes.get("mask") != shapes["tokens"]:
            raise ValueError(f"NgramFilter needs tokens and a mask of one length, not {shapes}.")

    def _columns_from(self, parent: Columns) -> Columns:
        return parent

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        tokens, is_used = rows["tokens"], rows["segment_ids"] != 0
        for period in range(self._options.min_period, self._options.max_period + 1):
            needed = (self._options.count - 1) * period
            if needed + period > tokens.shape[1]:
                break
            repeats = tokens[:, period:] == tokens[:, :-period]
            suspects = np.flatnonzero(repeats.sum(1, dtype=np.int32) >= needed)
            repeats = repeats[suspects] & is_used[suspects, period:] & is_used[suspects, :-period]
            rows["mask"][suspects[_has_run(repeats, needed)]] = 0
        return {name: rows[name] for name in self.parent.shapes}


def _has_run(flags: Array, length: int) -> Array:
    """Whether each row has `length` true values in a row.

    A flag stands for `shown` neighbours that are all true, and each step about doubles that.
    """
    shown = 1
    while shown < length:
        step = min(shown, length - shown)
        flags, shown = flags[:, step:] & flags[:, :-step], shown + step
    return np.asarray(flags.any(1))
