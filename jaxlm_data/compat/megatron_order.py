"""The order of Megatron's samples of one prefix: index arithmetic, and its cached tables.

The sequences of all epochs are shuffled and laid end to end, which makes the *stream*. Sample j
begins at token j * length of it, and the samples are shuffled in turn to make the rows.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Ints, count_up
from jaxlm_data.corpus.layout import Spans

_STRETCH = 1 << 16
_FEW = 32  # values, which `isin` compares one by one if it is told to sort


class Shape(NamedTuple):
    """With the sequences' lengths, all that decides the order."""

    length: int
    extra: int  # 1 if a sample holds one more token, which is only a target
    seed: int
    epochs: int
    rows: int
    early_rows: int | None  # the rows before the last epoch, if that is shuffled on its own


def shape_of(
    tokens: int, samples: int | None, length: int, extra: int, seed: int, keeps_partial: bool
) -> Shape:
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
    return Shape(length, extra, seed, epochs, rows, early_rows)


def index_type(count: int) -> type[np.uint32] | type[np.int64]:
    return np.uint32 if count < 2**32 else np.int64


def tables(bounds: Ints, shape: Shape) -> Iterator[tuple[str, Array]]:
    """Yields the stream's `sequences`, their `edges` in it, and the `samples` that the rows are."""
    random = np.random.RandomState(shape.seed)
    lengths = np.subtract(bounds[1:], bounds[:-1], out=np.empty(len(bounds) - 1, np.int32))
    edges = np.zeros(1, np.int64)
    yield "edges", edges
    for epochs in [shape.epochs] if shape.early_rows is None else [shape.epochs - 1, 1]:
        sequences = np.tile(np.arange(len(lengths), dtype=np.int32), epochs)
        random.shuffle(sequences)
        yield "sequences", sequences
        for at in range(0, len(sequences), _STRETCH):
            some = lengths.take(sequences[at : at + _STRETCH])
            edges = np.cumsum(some, dtype=np.int64) + edges[-1]
            yield "edges", edges
    samples = np.arange(shape.rows, dtype=index_type(shape.rows))
    for run in [samples] if shape.early_rows is None else np.split(samples, [shape.early_rows]):
        random.shuffle(run)
    yield "samples", samples


def inverse_tables(forward: cache.Arrays) -> Iterator[tuple[str, Array]]:
    """Yields the `places` of each sequence in the stream, one an epoch, and each sample's row."""
    sequences, samples = forward["sequences"], forward["samples"]
    yield "places", sequences.argsort().astype(index_type(len(sequences)))
    rows = np.empty_like(samples)
    rows[samples] = np.arange(len(samples), dtype=samples.dtype)
    yield "rows", rows


def spans_of(rows: Ints, bounds: Ints, shape: Shape, forward: cache.Arrays) -> Spans:
    """Returns a span for each sequence in the rows, counted from the first sequence's start."""
    edges = forward["edges"]
    begin = forward["samples"][rows].astype(np.int64) * shape.length
    begin = np.minimum(begin, edges[-1] - 1)  # single precision can add a row beyond the end
    end = np.minimum(begin + shape.length + shape.extra, edges[-1])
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
    bounds: Ints,
    shape: Shape,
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
        places = inverse["places"][first * shape.epochs : last * shape.epochs].astype(np.int64)
    sequences = forward["sequences"][places]
    low, high = bounds[sequences], bounds[sequences + 1]
    shift = forward["edges"][places] - low
    begin, end = np.maximum(low, start) + shift, np.minimum(high, stop) + shift
    lowest = np.maximum((begin - shape.extra) // shape.length, 0)
    beyond = np.minimum((end - 1) // shape.length + 1, shape.rows)
    beyond[end == forward["edges"][-1]] = shape.rows  # with any row that single precision adds
    counts = np.where(begin < end, np.maximum(beyond - lowest, 0), 0)
    samples = count_up(lowest, counts).astype(forward["samples"].dtype)
    if inverse is None:
        method: Literal["sort", "table"] = "sort" if len(samples) < _FEW else "table"
        return np.flatnonzero(np.isin(forward["samples"], samples, kind=method))
    return np.unique(inverse["rows"][samples]).astype(np.int64)
