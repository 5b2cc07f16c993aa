"""`Packed`: whole documents in rows of one length, arranged by their lengths alone.

The packing is worked out once and cached, since every host must arrive at the same one, and a
corpus may have a billion documents. So it has to be small. A long document first fills some whole
rows, which follow from its length and need no table. Only what is left of it, or all of a short
one, is an *item* to pack. Best-fit decreasing puts the items in *bins*, and each bin is one row.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import ClassVar

import numpy as np

from jaxlm_data import cache, core
from jaxlm_data.arrays import Array, Int32s, Ints, count_up
from jaxlm_data.checks import INT32_MAX, integer, one_of, share
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.lazy import cached_property
from jaxlm_data.order import hashing
from jaxlm_data.order.hashing import permute
from jaxlm_data.rows.base import Options, Settings
from jaxlm_data.rows.span_rows import LeftOut, SpanRows

_AT_ONCE = 1 << 15  # documents, so that the CPU caches all that is worked out for them


@dataclasses.dataclass(frozen=True)
class PackingStats:
    """What a packing holds, and what each option left out."""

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
    unscored_documents: int  # truncated ones that are left with nothing scored

    def __str__(self) -> str:
        """Leaves out the counts that are 0, among which a loss would be easy to miss."""
        counts = dataclasses.asdict(self).items()
        return ", ".join(f"{name}={n}" for name, n in counts if n or name == "rows")

    @property
    def padding(self) -> float:
        """The share of all slots that is padding."""
        return self.padding_slots / max(1, self.real_slots + self.padding_slots)


class Packed(SpanRows):
    """Rows that each hold several whole documents, bin-packed by best-fit decreasing to leave
    little padding.

    The columns are `tokens`, `targets`, `mask`, `segment_ids` and `positions`. No target crosses
    from one document into the next. The packing is computed from the documents' lengths, and
    cached.

    >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5]])
    >>> row = jd.Packed(corpus, 4)[0]
    >>> row["targets"].tolist(), row["segment_ids"].tolist()
    ([2, 3, 5, 0], [1, 1, 2, 0])
    >>> jd.Packed(corpus, 4, documents=True)[0]["document"].tolist()
    [0, 0, 1, -1]

    Args:
        corpus: A corpus that has documents.
        length: The sequence length. With next-token targets, a document takes one position fewer
            than it has tokens, since its last token is only a target.
        long: What to do with a document that does not fit: "fold" splits it over several rows,
            "drop" leaves it out, and "truncate" keeps its start. None folds, except in a corpus
            with a loss mask, where it is an error.
        targets: Whether to give a `targets` column: the next tokens, or the corpus's labels.
        min_length: Drops documents of fewer tokens.
        short_prob: The share of documents to cut to a random length, the same in each epoch.
        max_segments: The most documents in a row.
        attention_span: Adds that column: how many later tokens of its document follow each token.
        documents: Adds the column `document`: the number of the document of each slot's token, in
            the corpus as it was opened. It is -1 in padding.
        seed: For `short_prob`, and for the order of the rows, which is the same in each epoch.
        pad_id: The token id of the padding.

    Attributes:
        stats: Counts of the rows, the padding, and what was folded, dropped or truncated.

    Raises:
        TypeError: `corpus` is not a `Corpus`, or a number has the wrong type.
        ValueError: The corpus has no documents, an option is invalid, or the corpus has a loss mask
            and long documents while `long` is None.
    """

    crosses_documents = False
    _keeping_all: ClassVar[Settings] = {"long": "fold", "min_length": 0, "short_prob": 0.0}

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
        documents: bool = False,
        seed: int = 0,
        pad_id: int = 0,
    ) -> None:
        super().__init__(
            corpus,
            length,
            targets=targets,
            segments=True,
            attention_span=attention_span,
            pad_id=pad_id,
        )
        corpus.require_documents("Packed")
        self._options = Options(
            Packed,
            corpus,
            length=self.length,
            long=one_of("long", long, None, "fold", "drop", "truncate") or "fold",
            targets=bool(targets),
            min_length=max(integer("min_length", min_length), 1 + self.shift),
            short_prob=share("short_prob", short_prob),
            max_segments=None if max_segments is None else integer("max_segments", max_segments, 1),
            attention_span=bool(attention_span),
            documents=bool(documents),
            seed=integer("seed", seed),
            pad_id=self.layouts[0].pad_id,
            _later=["documents"],
        )
        if documents:
            self._add_document_column()
        if len(corpus.bounds) > INT32_MAX:
            raise ValueError("Packed takes fewer than 2^31 documents. Split the corpus, and mix.")
        self.stats = PackingStats(*self._packing["stats"][:].tolist())
        if long is None and "loss_mask" in corpus.columns and self.stats.folded_documents:
            raise ValueError(
                f"{self.stats.folded_documents} documents are longer than {length}, and folding "
                "one could part an answer from its prompt. Choose long='fold', 'drop' or "
                "'truncate', or raise the length."
            )

    def __len__(self) -> int:
        return self.stats.rows

    def settings(self) -> Settings:
        return super().settings() | {"rows": len(self)}

    def _describe_data(self) -> Settings:
        return self.corpus.describe() | {"document_count": self.stats.documents}

    def _padding_share(self) -> float:
        return self.stats.padding

    def _tokens_left_out(self) -> LeftOut:
        stats = self.stats
        dropped = stats.dropped_long_tokens + stats.dropped_short_tokens
        truncated = stats.truncated_tokens + stats.shortened_tokens
        return LeftOut(dropped, truncated, stats.unscored_documents)

    @cached_property
    def _packing(self) -> cache.Arrays:
        # The cache's key has every option but those that move no token, so that a new one is safe.
        key = self._options.to_settings()
        del key["kind"], key["attention_span"], key["pad_id"]
        key.pop("documents", None)
        key["stats"] = [field.name for field in dataclasses.fields(PackingStats)]
        if not self._options.short_prob:
            key["seed"] = 0
        return cache.cached(
            self.corpus.cache_key("packing", **key),
            functools.partial(_pack_corpus, self.layouts[0], self._options),
            self.corpus.store.cache,
        )

    def rows_showing(self, corpus: Corpus, start: int, stop: int) -> Ints:
        packing = self._packing
        whole, items = packing["whole"], packing["items"][:]
        starts = packing.get("starts", corpus.bounds)
        first = max(0, int(starts.searchsorted(start)) - 1)  # its last target may be at `start`
        last = int(starts.searchsorted(stop))
        held = np.flatnonzero((first <= items) & (items < last))
        rows = whole[-1] + packing["bins"].searchsorted(held.astype(np.int32), "right") - 1
        if whole[-1]:
            rows = np.concatenate([np.arange(whole[first], whole[last]), rows])
        return permute(
            rows, np.zeros_like(rows), len(self), self._options.seed, hashing.PACK, backwards=True
        )

    def spans(self, indices: Ints, epochs: Ints) -> Spans:
        packing = self._packing
        whole, bins = packing["whole"], packing["bins"]
        # Bins come out from long documents to short ones, so they get one fixed permutation.
        rows = permute(indices, 0 * epochs, len(self), self._options.seed, hashing.PACK)
        whole_rows = whole[-1]  # which come first, and are each one piece of a long text
        is_bin = rows >= whole_rows
        numbers = rows[is_bin] - whole_rows
        firsts, counts = bins[numbers], np.ones(len(rows), np.int64)
        counts[is_bin] = item_counts = bins[numbers + 1] - firsts
        items = packing["items"][count_up(firsts, item_counts)].astype(np.int64)
        starts = packing.get("starts", self.corpus.bounds)
        start, size = starts[items], packing["rest"][items]
        if not whole_rows:
            return Spans(start, start + size + self.shift, counts=counts)

        pieces, in_bin = rows[~is_bin], is_bin.repeat(counts)
        texts = whole.searchsorted(pieces, "right") - 1
        all_starts, sizes = np.empty(len(in_bin), np.int64), np.full(len(in_bin), self.length)
        all_starts[~in_bin] = starts[texts] + (pieces - whole[texts]) * self.length
        all_starts[in_bin] = start + (whole[items + 1] - whole[items]) * self.length
        sizes[in_bin] = size
        return Spans(all_starts, all_starts + sizes + self.shift, counts=counts)


def _pack_corpus(layout: Layout, options: Options) -> cache.Pieces:
    """Yields the tables of a packing.

    They count *texts*. A text is a document. With a loss mask, it is each piece of a document that
    has any loss, and the table `starts` says where those lie.

    - `whole`: how many whole rows the texts before each one fill.
    - `rest`: the slots that are left of each text, which are its item.
    - `items` and `bins`: bin b holds the texts `items[bins[b]:bins[b + 1]]`.
    """
    corpus, shift = layout.corpus, layout.shift
    bounds, length, tally = corpus.bounds, options.length, collections.Counter[str]()
    whole, rest = np.zeros(len(bounds), np.int64), np.empty(len(bounds) - 1, np.int32)
    for first in range(0, len(rest), _AT_ONCE):
        sizes = np.diff(bounds[first : first + _AT_ONCE + 1])
        slots = _kept_slots(sizes, first, options, shift, tally)
        if options.long == "truncate" and layout.has_stored_mask:
            cut = first + np.flatnonzero((slots == length) & (sizes - shift > length))
            has_loss = layout.has_loss(layout.truncated(bounds[cut], bounds[cut + 1], "head"))
            tally["unscored_documents"] += int(np.count_nonzero(~has_loss))
        rows = slots // length
        rest[first : first + len(slots)] = slots - rows * length
        whole[first + 1 : first + 1 + len(slots)] = whole[first] + rows.cumsum()
    if "loss_mask" in corpus.columns:
        starts, piece_sizes = _pieces(bounds[:], whole, rest, length)
        scored = layout.has_loss(Spans(starts, starts + piece_sizes + shift), by_labels=False)
        tally["dropped_no_loss_pieces"] = int(np.count_nonzero(~scored))
        tally["dropped_no_loss_slots"] = piece_sizes[~scored].sum()
        yield "starts", starts[scored]
        whole, rest = np.zeros(1, np.int64), piece_sizes[scored]
    items, bins = pack(rest, length, min(options.max_segments or length, length))
    tally["documents"], tally["rows"] = len(bounds) - 1, whole[-1] + len(bins) - 1
    tally["real_slots"] = whole[-1] * length + rest.sum(dtype=np.int64)
    tally["padding_slots"] = tally["rows"] * length - tally["real_slots"]
    yield "stats", np.array([tally[field.name] for field in dataclasses.fields(PackingStats)])
    yield from (("whole", whole), ("rest", rest), ("items", items), ("bins", bins))


def _kept_slots(
    sizes: Ints, first: int, options: Options, shift: int, tally: collections.Counter[str]
) -> Ints:
    """Returns the slots that each document from number `first` on fills, and counts the losses."""

    def count(fate: str, lost: Array) -> None:
        tally[f"{fate}_documents"] += len(lost)
        tally[f"{fate}_tokens"] += lost.sum()

    short = (sizes < options.min_length).nonzero()[0]
    count("dropped_short", sizes[short])
    if options.short_prob:
        choices = np.minimum(sizes, options.length + shift) - options.min_length
        numbers = first + np.arange(len(sizes))
        keys = hashing.row_keys(options.seed, hashing.SHORTEN, np.zeros_like(numbers), numbers)
        cut = (choices > 0) & (hashing.chance(keys) < options.short_prob)
        kept = options.min_length + hashing.below(hashing.combine(keys[cut], 0), choices[cut])
        count("shortened", sizes[cut] - kept)
        sizes[cut] = kept
    slots = sizes - shift
    slots[short] = 0
    is_long = slots > options.length
    if options.long == "fold":
        tally["folded_documents"] += int(np.count_nonzero(is_long))
    elif options.long == "drop":
        count("dropped_long", sizes[is_long])
        slots[is_long] = 0
    else:
        count("truncated", slots[is_long] - options.length)
        slots[is_long] = options.length
    return slots


def _pieces(bounds: Ints, whole: Ints, rest: Int32s, length: int) -> tuple[Ints, Int32s]:
    """Returns the start and the slots of each piece of each document."""
    has_rest = rest > 0
    counts = np.diff(whole) + has_rest
    starts = bounds[:-1].repeat(counts) + count_up(0, counts) * length
    sizes = np.full(len(starts), length, np.int32)
    sizes[counts.cumsum()[has_rest] - 1] = rest[has_rest]
    return starts, sizes


def pack(sizes: Int32s, capacity: int, most: int) -> tuple[Int32s, Int32s]:
    """Packs the items that are not empty into bins of `capacity`, `most` to a bin at most.

    It is best-fit decreasing, in time linear in the number of items. `core/pack.c` has the loops.

    Returns (items, starts): bin b holds items[starts[b]:starts[b + 1]].
    """
    count = int(np.count_nonzero(sizes))
    items, starts = np.empty(count, np.int32), np.empty(count + 1, np.int32)
    bins = core.pack_bins(sizes, capacity, most, np.empty(2 * count, np.int32), items, starts)
    return items, starts[: bins + 1]
