"""`Packed`: whole documents in rows of one length, by a plan made from their lengths alone."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data import cache
from jaxlm_data.compiled import Ints, count_up_to, int64, jit, jit_brief, jit_inline
from jaxlm_data.errors import INT32_MAX, integer, one_of, share
from jaxlm_data.lazy import once
from jaxlm_data.order import hashing
from jaxlm_data.order.packing import Int32s, pack
from jaxlm_data.order.permutation import permute
from jaxlm_data.rows.base import call_text
from jaxlm_data.rows.plan import ATTENTION_SPAN, POSITIONS, SEGMENT_IDS, Plan, Shapes, put
from jaxlm_data.rows.spans import Spans, Streams, put_loss, put_padding, put_text
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.corpus import Corpus

_FOLD, _DROP, _TRUNCATE = range(3)
_LONG = {None: _FOLD, "fold": _FOLD, "drop": _DROP, "truncate": _TRUNCATE}
_SHORT, _SHORTENED, _DROPPED, _TRUNCATED, _FOLDED = range(5)  # rows of the tally


@dataclasses.dataclass(frozen=True)
class PackingStats:
    """What a plan holds, and what each option left out."""

    documents: int  # in the corpus
    rows: int
    real_slots: int
    padding_slots: int
    folded_documents: int
    dropped_short_documents: int  # by min_length
    dropped_short_tokens: int
    shortened_documents: int  # by short_prob
    shortened_tokens: int
    dropped_long_documents: int  # by long="drop"
    dropped_long_tokens: int
    truncated_documents: int  # by long="truncate"
    truncated_tokens: int
    dropped_no_loss_pieces: int  # where the loss mask is all zeros
    dropped_no_loss_slots: int

    @property
    def padding(self) -> float:
        """The share of all slots that is padding."""
        return self.padding_slots / max(1, self.real_slots + self.padding_slots)


class Packed(Spans):
    """Documents packed into rows by best-fit decreasing. Each is shifted on its own.

    Args:
        corpus: Tokens with documents.
        length: Slots in a row. A document of m tokens fills m - 1.
        long: "fold" a longer document into pieces (the default), "drop" it or "truncate" it.
        targets: Whether to give a `targets` column. Without, or with labels, nothing shifts.
        min_length: Drops documents of fewer tokens.
        short_prob: The share of documents to cut to a random length.
        max_segments: The most documents in a row.
        attention_span: Adds that column.
        seed: For `short_prob`, and for the order of the rows.
        pad_id: What fills the unused slots.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        *,
        long: str | None = None,
        targets: bool = True,
        min_length: int = 2,
        short_prob: float = 0.0,
        max_segments: int | None = None,
        attention_span: bool = False,
        seed: int = 0,
        pad_id: int = 0,
    ) -> None:
        super().__init__(corpus, length, targets, pad_id)
        corpus._need_documents("Packed")
        self._long, self._spans = one_of("long", long, *_LONG), bool(attention_span)
        self._least = max(integer("min_length", min_length), 1 + self._shift)
        self._short, self._seed = share("short_prob", short_prob), integer("seed", seed)
        self._most = None if max_segments is None else integer("max_segments", max_segments, 1)
        if len(corpus._bounds) > INT32_MAX:
            raise ValueError("Packed takes fewer than 2^31 documents. Split the corpus, and mix.")
        self.stats = PackingStats(*self._packing["stats"].tolist())
        if long is None and "loss_mask" in corpus.columns and self.stats.folded_documents:
            raise ValueError(
                f"{self.stats.folded_documents} documents are longer than {length}, and folding "
                "one could part an answer from its prompt. Choose long='fold', 'drop' or "
                "'truncate', or raise the length."
            )

    def __len__(self) -> int:
        return self.stats.rows

    def __repr__(self) -> str:
        return call_text("Packed", self._corpus, **self._options())

    @once
    def shapes(self) -> Shapes:
        return self._columns("segment_ids", "positions", *["attention_span"] * self._spans)

    def _options(self) -> dict[str, Any]:
        return {
            "length": self._width,
            "long": self._long or "fold",
            "targets": self._targets,
            "min_length": self._least,
            "short_prob": self._short,
            "max_segments": self._most,
            "attention_span": self._spans,
            "seed": self._seed,
            "pad_id": self._pad,
        }

    def _settings(self, n: int) -> dict[str, Any]:
        data = self._corpus._describe(True) | {"document_count": self.stats.documents}
        return {"kind": "Packed", **self._options(), "rows": len(self), "data": data}

    @once
    def _packing(self) -> cache.Arrays:
        shaping = ("length", "long", "targets", "min_length", "short_prob", "max_segments")
        settings = {name: value for name, value in self._options().items() if name in shaping}
        key = self._corpus._cache_key("packing", **settings, seed=self._seed if self._short else 0)
        return cache.cached(key, self._build, self._corpus._store.cache)

    def _build(self) -> cache.Pieces:
        """Each text fills some whole rows, and its `rest` is an item to pack.

        `whole` counts the whole rows before each text. A text is a document; with a loss mask,
        it is a piece that has some loss, and `starts` says where that lies.
        """
        bounds, width = self._corpus._bounds, self._width
        whole, rest = np.zeros(len(bounds), np.int64), np.zeros(len(bounds) - 1, np.int32)
        tally = np.zeros((5, 2), np.int64)
        rules = _LONG[self._long], self._least, self._short, self._seed
        _cut(bounds, width, self._shift, *rules, whole, rest, tally)
        lossless: list[Any] = [0, 0]
        if "loss_mask" in self._corpus.columns:
            starts, sizes = _pieces(bounds, whole, rest, width)
            scored = self._has_loss(starts, sizes)
            lossless = [np.count_nonzero(~scored), sizes[~scored].sum()]
            yield "starts", starts[scored]
            whole, rest = np.zeros(1, np.int64), sizes[scored]
        items, bins = pack(rest, width, min(self._most or width, width))
        rows, real = whole[-1] + len(bins) - 1, whole[-1] * width + rest.sum(dtype=np.int64)
        totals = [len(bounds) - 1, rows, real, rows * width - real, tally[_FOLDED, 0]]
        yield "stats", np.array([*totals, *tally[:_FOLDED].ravel(), *lossless], np.int64)
        yield from (("whole", whole), ("rest", rest), ("items", items), ("bins", bins))

    def _has_loss(self, starts: Ints, sizes: Int32s) -> NDArray[np.bool_]:
        scored, step = np.zeros(len(starts), bool), max(1, (1 << 23) // self._width)
        for i in range(0, len(starts), step):
            some = sizes[i : i + step]
            mask = self._corpus._read_spans("loss_mask", starts[i : i + step] + self._shift, some)
            scored[i : i + step] = np.maximum.reduceat(mask, np.cumsum(some) - some)
        return scored

    @once
    def _tables(self) -> Any:
        plan, last = self._packing, ATTENTION_SPAN if self._spans else POSITIONS
        starts = plan.get("starts", self._corpus._bounds)
        arrays = starts, plan["whole"], plan["rest"], plan["items"], plan["bins"]
        return *arrays, self._streams, self._width, self._pad, last

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        # Bins come out from long documents to short ones, so they get one fixed permutation.
        same = np.zeros(len(indices), np.int64)
        rows = permute(indices, same, self.stats.rows, self._seed, hashing.PACK)
        plan.add_ops(self, epochs, _packed_ops(rows, slots, *self._tables))


@jit_inline
def _count(tally: Ints, what: int, tokens: int) -> None:
    tally[what, 0] += 1
    tally[what, 1] += tokens


@jit
def _cut(
    bounds: Ints,
    width: int,
    shift: int,
    long: int,
    least: int,
    short: float,
    seed: int,
    whole: Ints,
    rest: Int32s,
    tally: Ints,
) -> None:
    for d in range(len(rest)):
        tokens = bounds[d + 1] - bounds[d]
        whole[d + 1] = whole[d]
        if tokens < least:
            _count(tally, _SHORT, tokens)
            continue
        if short and least < min(tokens, width + shift):
            key = hashing.key_of(seed, hashing.SHORTEN, 0, d)
            if hashing.chance(key) < short:
                choices = min(tokens, width + shift) - least
                kept = least + hashing.below(hashing.combine(key, 0), choices)
                _count(tally, _SHORTENED, tokens - kept)
                tokens = kept
        slots = tokens - shift
        if slots > width:
            if long == _DROP:
                _count(tally, _DROPPED, tokens)
                continue
            _count(tally, _FOLDED if long == _FOLD else _TRUNCATED, slots - width)
            slots = slots if long == _FOLD else width
        whole[d + 1] += slots // width
        rest[d] = slots % width


@jit
def _pieces(bounds: Ints, whole: Ints, rest: Int32s, width: int) -> tuple[Ints, Int32s]:
    count = whole[-1] + np.count_nonzero(rest)
    starts, sizes, n = np.empty(count, np.int64), np.empty(count, np.int32), 0
    for d in range(len(rest)):
        full = whole[d + 1] - whole[d]
        for i in range(full + (rest[d] > 0)):
            starts[n], sizes[n] = bounds[d] + i * width, width if i < full else rest[d]
            n += 1
    return starts, sizes


@jit_brief
def _packed_ops(
    rows: Ints,
    slots: Ints,
    starts: Ints,
    whole: Ints,
    rest: Int32s,
    items: Int32s,
    bins: Int32s,
    streams: Streams,
    width: int,
    pad: int,
    last_column: int,
) -> Ints:
    """The first whole[-1] rows are whole pieces, and the others are bins."""
    room = 0
    for row in rows:
        room += 6 * (
            1 if row < whole[-1] else 1 + bins[row - whole[-1] + 1] - bins[row - whole[-1]]
        )
    ops, n = np.empty((room, t.OP_WIDTH), np.int64), 0
    for i in range(len(rows)):
        at, b = slots[i] * width, rows[i] - whole[-1]
        for segment in range(1 if b < 0 else bins[b + 1] - bins[b]):
            if b < 0:
                d = count_up_to(whole, len(whole), 1, rows[i]) - 1
                start, count = starts[d] + (rows[i] - whole[d]) * width, width
            else:
                d = items[bins[b] + segment]
                folded = (whole[d + 1] - whole[d]) * width if whole[-1] else 0
                start, count = starts[d] + folded, int64(rest[d])
            n = put_text(ops, n, streams, at, count, start)
            n = put_loss(ops, n, streams, at, count, start)
            n = put(ops, n, SEGMENT_IDS, at, count, t.FILL, segment + 1)
            n = put(ops, n, POSITIONS, at, count, t.UP, 0)
            if last_column == ATTENTION_SPAN:
                n = put(ops, n, ATTENTION_SPAN, at, count, t.DOWN, count - 1)
            at += count
        n = put_padding(ops, n, streams, at, (slots[i] + 1) * width - at, pad, last_column)
    return ops[:n]
