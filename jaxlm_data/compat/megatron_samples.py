"""`MegatronSamples`: the rows that Megatron's `GPTDataset` cuts from one prefix, in its order.

The sequences of all epochs are shuffled and laid end to end, which makes the *stream*. Sample j
begins at token j * length of it, and the samples are shuffled in turn to make the rows. Megatron
shuffles with NumPy's generator, so this order needs tables, which are cached. Its rounding and its
masks are followed to the letter, since a run that is taken over must get the same batches.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Batch, Ints, count_up
from jaxlm_data.corpus.content import ends_digests
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.formats.megatron import sequence_lengths
from jaxlm_data.io.finding import StorageOptions
from jaxlm_data.lazy import PicklesWithoutCache, bare_copy, cached_property
from jaxlm_data.lazy_table import Table, part_of
from jaxlm_data.rows.base import Settings
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.urls import public_name, without_query

_STRETCH = 1 << 16
_FEW = 32  # values, which `isin` compares one by one if it is told to sort


class Sizes(NamedTuple):
    """With the sequences' lengths, all that decides the order."""

    length: int
    extra: int  # 1 if a sample holds one more token, which is only a target
    seed: int
    epochs: int
    rows: int
    early_rows: int | None  # the rows before the last epoch, if that is shuffled on its own


def plan_sizes(
    tokens: int, samples: int | None, length: int, extra: int, seed: int, keeps_partial: bool
) -> Sizes:
    """Sizes the order for a positive number of tokens. Without `samples`, it has one epoch."""
    epochs, early_rows = 1, None
    if samples is not None and samples * length + extra > tokens:
        epochs = -(-(samples * length + extra) // tokens)
        before = ((epochs - 1) * tokens - extra) // length
        if samples - before < int(0.8 * ((tokens - extra) // length)):
            early_rows = before
    slots = epochs * tokens - extra
    rows = slots // length
    if keeps_partial:  # Megatron divides in single precision here
        rows = int(np.ceil(np.float32(slots) / np.float32(length)))
    return Sizes(length, extra, seed, epochs, rows, early_rows)


def index_type(count: int) -> type[np.uint32] | type[np.int64]:
    return np.uint32 if count < 2**32 else np.int64


def tables(bounds: Table, sizes: Sizes) -> Iterator[tuple[str, Array]]:
    """Yields the stream's `sequences`, their `edges` in it, and the `samples` that the rows are."""
    random = np.random.RandomState(sizes.seed)
    lengths = np.subtract(bounds[1:], bounds[:-1], out=np.empty(len(bounds) - 1, np.int32))
    edges = np.zeros(1, np.int64)
    yield "edges", edges
    for epochs in [sizes.epochs] if sizes.early_rows is None else [sizes.epochs - 1, 1]:
        sequences = np.tile(np.arange(len(lengths), dtype=np.int32), epochs)
        random.shuffle(sequences)
        yield "sequences", sequences
        for at in range(0, len(sequences), _STRETCH):
            some = lengths.take(sequences[at : at + _STRETCH])
            edges = np.cumsum(some, dtype=np.int64) + edges[-1]
            yield "edges", edges
    samples = np.arange(sizes.rows, dtype=index_type(sizes.rows))
    for run in [samples] if sizes.early_rows is None else np.split(samples, [sizes.early_rows]):
        random.shuffle(run)
    yield "samples", samples


def inverse_tables(forward: cache.Arrays) -> Iterator[tuple[str, Array]]:
    """Yields the `places` of each sequence in the stream, one an epoch, and each sample's row."""
    sequences, samples = forward["sequences"][:], forward["samples"][:]
    yield "places", sequences.argsort().astype(index_type(len(sequences)))
    rows = np.empty_like(samples)
    rows[samples] = np.arange(len(samples), dtype=samples.dtype)
    yield "rows", rows


def spans_of(rows: Ints, bounds: Table, sizes: Sizes, forward: cache.Arrays) -> Spans:
    """Returns a span for each sequence in the rows, counted from the first sequence's start."""
    edges = forward["edges"]
    begin = forward["samples"][rows].astype(np.int64) * sizes.length
    begin = np.minimum(begin, edges[-1] - 1)  # single precision can add a row beyond the end
    end = np.minimum(begin + sizes.length + sizes.extra, edges[-1])
    first = edges.searchsorted(begin, "right") - 1
    counts = edges.searchsorted(end) - first
    places = count_up(first, counts)
    low, high = edges[places], edges[places + 1]
    shift = bounds[forward["sequences"][places]] - bounds[0] - low
    start, stop = np.maximum(low, begin.repeat(counts)), np.minimum(high, end.repeat(counts))
    return Spans(start + shift, stop + shift, counts=counts)


def rows_of(
    start: int,
    stop: int,
    bounds: Table,
    sizes: Sizes,
    forward: cache.Arrays,
    inverse: cache.Arrays | None,
) -> Ints:
    """Returns the sorted rows that hold any of some tokens, counted as in `spans_of`.

    Without the inverse tables, it scans the forward ones.
    """
    start, stop = start + int(bounds[0]), stop + int(bounds[0])
    first, last = int(bounds.searchsorted(start, "right")) - 1, int(bounds.searchsorted(stop))
    if inverse is None:
        places = np.flatnonzero((forward["sequences"] >= first) & (forward["sequences"] < last))
    else:
        places = inverse["places"][first * sizes.epochs : last * sizes.epochs].astype(np.int64)
    sequences = forward["sequences"][places]
    low, high = bounds[sequences], bounds[sequences + 1]
    shift = forward["edges"][places] - low
    begin, end = np.maximum(low, start) + shift, np.minimum(high, stop) + shift
    lowest = np.maximum((begin - sizes.extra) // sizes.length, 0)
    beyond = np.minimum((end - 1) // sizes.length + 1, sizes.rows)
    beyond[end == forward["edges"][-1]] = sizes.rows  # with any row that single precision adds
    counts = np.where(begin < end, np.maximum(beyond - lowest, 0), 0)
    samples = count_up(lowest, counts).astype(forward["samples"].dtype)
    if inverse is None:
        method: Literal["sort", "table"] = "sort" if len(samples) < _FEW else "table"
        return np.flatnonzero(np.isin(forward["samples"], samples, kind=method))
    return np.unique(inverse["rows"][samples]).astype(np.int64)


_SCANS = 64  # reverse lookups without the inverse tables, which take about as long to build


class Masks(NamedTuple):
    """The arguments of `from_megatron` that change a row's values, but not the order."""

    eod_id: int | None
    pad_id: int | None
    eod_mask_loss: bool
    reset_position_ids: bool
    reset_attention_mask: bool
    segments: bool


class Prefix(PicklesWithoutCache):
    """A `.bin` with its `.idx`. Megatron reads it by sequences, and a document may have many."""

    def __init__(self, path: str, folder: cache.Folder, storage_options: StorageOptions) -> None:
        bare = without_query(path) if "://" in path else path
        query = path.removeprefix(bare)
        paths = [f"{bare}{ending}{query}" for ending in (".bin", ".idx")[: 1 + bool(query)]]
        self.corpus = Corpus(paths, cache=folder, storage_options=storage_options)
        if [shard.format for shard in self.corpus.store.shards] != ["megatron"]:
            raise DataError(
                f"{public_name(path)} must be the prefix of one .bin and its .idx. Correct it."
            )

    @cached_property
    def bounds(self) -> Table:
        """Sequence i is [bounds[i], bounds[i + 1])."""
        key, folder = self.corpus.cache_key("sequences"), self.corpus.store.cache
        return cache.cached(key, bare_copy(self)._bounds, folder, optional=True)["bounds"]

    def _bounds(self) -> Iterator[tuple[str, Ints]]:
        store, ends = self.corpus.store, np.zeros(1, np.int64)
        yield "bounds", ends
        for lengths in sequence_lengths(store.shards[0], store.files):
            lengths[0] += ends[-1]
            ends = np.cumsum(lengths, out=lengths)
            yield "bounds", ends

    def tokens_of(self, sequences: range) -> Corpus:
        start, stop = self.bounds[[sequences.start, sequences.stop]].tolist()
        size = len(self.corpus)
        if stop - start == size:
            return self.corpus
        # `subset` rounds down, so half a token more is exact whatever the floats' last digits are.
        return self.corpus.subset(f"{(start + 0.5) / size}-{min((stop + 0.5) / size, 1)}")


class MegatronSamples(SpanRows):
    """Megatron's `GPTDataset`. One pass over these rows holds all the epochs that it builds."""

    def __init__(self, prefix: Prefix, sequences: range, sizes: Sizes, masks: Masks) -> None:
        corpus = prefix.tokens_of(sequences)
        super().__init__(corpus, sizes.length)
        names = ["tokens", "targets", "mask"]
        if masks.segments:
            names += ["segment_ids", "positions"]
        columns = {name: name for name in names}
        suffix = () if sizes.extra else (0,)  # the last target, which is never scored
        layout = Layout(corpus, sizes.length, columns, suffix=suffix, joined=True, loss_mask=False)
        self.layouts, self.shift = (layout,), layout.shift
        self._prefix, self._sequences, self._sizes, self._masks = prefix, sequences, sizes, masks
        self._passes_per_epoch = sizes.epochs
        self._has_partial = sizes.rows * sizes.length + sizes.extra > sizes.epochs * len(corpus)
        self._tables  # noqa: B018  (build now, not in a reader thread)

    def __len__(self) -> int:
        return self._sizes.rows

    def __repr__(self) -> str:
        masks = {k: v for k, v in self._masks._asdict().items() if v is not None and v is not False}
        settings = ", ".join(f"{k}={v}" for k, v in (self._sizes._asdict() | masks).items())
        return f"MegatronSamples({self.corpus!r}, {settings})"

    @cached_property
    def _bounds(self) -> Table:
        return part_of(self._prefix.bounds, np.s_[self._sequences.start : self._sequences.stop + 1])

    def _key(self, kind: str) -> dict[str, object] | None:
        sequences = [self._sequences.start, self._sequences.stop]
        return self._prefix.corpus.cache_key(kind, sequences=sequences, **self._sizes._asdict())

    @cached_property
    def _tables(self) -> cache.Arrays:
        return cache.cached(
            self._key("megatron"),
            functools.partial(tables, self._bounds, self._sizes),
            self.corpus.store.cache,
            optional=True,
        )

    @cached_property
    def _inverse(self) -> cache.Arrays:
        return cache.cached(
            self._key("megatron-inverse"),
            functools.partial(inverse_tables, self._tables),
            self.corpus.store.cache,
            optional=True,
        )

    @cached_property
    def _lookups(self) -> Iterator[int]:
        return itertools.count()

    def spans(self, indices: Ints, epochs: Ints) -> Spans:
        return spans_of(indices, self._bounds, self._sizes, self._tables)

    def rows_showing(self, corpus: Corpus, start: int, stop: int) -> Ints:
        start, stop = max(start, 0), min(stop, len(self.corpus))
        if start >= stop:
            return NO_INTS
        inverse = None if next(self._lookups) < _SCANS else self._inverse
        return rows_of(start, stop, self._bounds, self._sizes, self._tables, inverse)

    def _finish_rows(self, batch: Batch, places: Ints) -> None:
        masks, tokens, mask = self._masks, batch["tokens"], batch["mask"]
        if self._has_partial or not self._sizes.extra:
            self._finish_ends(batch, places)
        if masks.eod_mask_loss:
            mask[places] &= tokens[places] != masks.eod_id
        if masks.segments:
            self._finish_segments(batch, places)
        if masks.pad_id is not None:
            mask[places] &= batch["targets"][places] != masks.pad_id
            for column in (tokens, batch["targets"]):
                values = column[places]
                column[places] = np.where(values == masks.pad_id, 0, values)

    def _finish_ends(self, batch: Batch, places: Ints) -> None:
        """Where no token follows a sample's last, that one is an input with no loss."""
        used = batch["mask"][places].sum(1)
        if not self._sizes.extra:
            batch["mask"][places, used - 1] = 0
            return
        is_short = (used > 0) & (used < self.length)
        places, used = places[is_short], used[is_short]
        batch["tokens"][places, used] = batch["targets"][places, used - 1]
        if self._masks.segments:
            batch["segment_ids"][places, used] = 1

    def _finish_segments(self, batch: Batch, places: Ints) -> None:
        """Megatron's segments follow the EOD tokens, wherever the sequences end."""
        masks, shape = self._masks, (len(places), self.length)
        is_padding = batch["segment_ids"][places] == 0 if self._has_partial else None
        begins = np.zeros(shape, bool)
        begins[:, 0] = True
        if masks.eod_id is not None:
            begins[:, 1:] = batch["tokens"][places, :-1] == masks.eod_id
        starts = np.flatnonzero(begins)
        sizes, slots = np.diff(starts, append=begins.size), starts % self.length

        def spread(values: Ints) -> Array:
            """Gives each slot the value of its segment."""
            return values.astype(np.int32).repeat(sizes).reshape(shape)

        segments, positions = np.ones(1, np.int32), np.arange(self.length, dtype=np.int32)
        if masks.reset_attention_mask:
            segments = spread(1 + np.arange(len(starts)) - starts.searchsorted(starts - slots))
        if masks.reset_position_ids:
            positions = positions - spread(slots)
        for name, values in (("segment_ids", segments), ("positions", positions)):
            batch[name][places] = values if is_padding is None else np.where(is_padding, 0, values)

    def _padding_share(self) -> float:
        slots = self._sizes.epochs * len(self.corpus) - self._sizes.extra
        return max(0.0, 1 - slots / max(1, len(self) * self.length))

    def settings(self) -> Settings:
        bounds = self._bounds
        sampled = bounds[:: 1 + len(bounds) // 1024] - bounds[0]
        sequences = digest([len(bounds), sampled.tolist()])
        settings = self._sizes._asdict() | self._masks._asdict()
        return {"kind": "MegatronSamples", **settings, "sequences": sequences}

    def _describe_in_full(self) -> list[Settings]:
        """The order goes by the lengths of the sequences, and not of the documents."""
        corpus, sequences = self._prefix.corpus, [self._sequences.start, self._sequences.stop]
        key = corpus.cache_key("sequence-ends", sequences=sequences)
        return [{"sequences": ends_digests(self._bounds, key, corpus.store.cache)}]
