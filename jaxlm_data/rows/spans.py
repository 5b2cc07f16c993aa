"""What windows, packed rows and pairs share: they are spans of a corpus, placed in a row."""

import warnings
import weakref
from typing import Any

from jaxlm_data.compiled import Ints, jit_inline
from jaxlm_data.errors import integer, token_id
from jaxlm_data.lazy import once
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.plan import MASK, TARGETS, TOKENS, put
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.corpus import Corpus
from jaxlm_data.storage.streams import Column

LONGEST = 1 << 24  # tokens in a row
Streams = tuple[int, int, int, int]  # the addresses of tokens, targets and loss mask; the shift

_warned: weakref.WeakSet[Column] = weakref.WeakSet()


def checked_corpus(name: str, corpus: Any) -> Corpus:
    if not isinstance(corpus, Corpus):
        raise TypeError(
            f"{name} must be a Corpus, not {type(corpus).__name__}. Use Corpus(path), or "
            "Corpus.from_documents(arrays)."
        )
    return corpus


def places_in(corpus: Corpus, stream: int, start: int, stop: int) -> list[tuple[str, int, int]]:
    tokens = corpus._streams["tokens"]
    return tokens.places(start, stop) if stream == tokens.address else []


def warn_of_chunks(column: Column, row: int) -> None:
    """Warns, once, if reading scattered rows of `row` elements decodes many times as much."""
    worst = max(column.arrays, key=lambda array: min(array.unit, array.size))
    unit = min(worst.unit, worst.size)
    if unit >= max(8 * row, 1 << 15) and column not in _warned:
        _warned.add(column)
        warnings.warn(
            f"{worst.path} is stored in chunks of {unit} values, so a full shuffle reads about "
            f"{unit // row} times what it needs. Use shuffle(seed, block={4 * unit // row}), or "
            "rewrite it with `jaxlm-data convert`.",
            stacklevel=2,
        )


class Spans(Rows):
    """Rows of `length` slots, filled from one corpus."""

    def __init__(self, corpus: Corpus, length: int, targets: bool, pad_id: int) -> None:
        self._corpus = checked_corpus("corpus", corpus)
        self._width = integer("length", length, 1, LONGEST)
        self._targets, self._pad = bool(targets), token_id("pad_id", pad_id)
        self._shift = int(self._targets and "labels" not in corpus.columns)

    def _columns(self, *more: str) -> dict[str, tuple[int, ...]]:
        names = ["tokens", *["targets"] * self._targets, "mask", *more]
        return dict.fromkeys(names, (self._width,))

    @once
    def _streams(self) -> Streams:
        found = {name: stream.address for name, stream in self._corpus._streams.items()}
        targets = found.get("labels", found["tokens"]) if self._targets else 0
        return found["tokens"], targets, found.get("loss_mask", 0), self._shift

    def _places(self, stream: int, start: int, stop: int) -> list[tuple[str, int, int]]:
        return places_in(self._corpus, stream, start, stop)

    def _holders(self) -> list[Any]:
        return [self._corpus]

    def _scattered(self) -> None:
        warn_of_chunks(self._corpus._store.columns["tokens"], self._width)


@jit_inline
def put_text(ops: Ints, n: int, streams: Streams, at: int, count: int, start: int) -> int:
    """Puts `count` tokens from `start` on, and their targets."""
    n = put(ops, n, TOKENS, at, count, streams[0], start)
    return put(ops, n, TARGETS, at, count if streams[1] else 0, streams[1], start + streams[3])


@jit_inline
def put_loss(ops: Ints, n: int, streams: Streams, at: int, count: int, start: int) -> int:
    """Marks `count` slots as scored, as far as their targets' loss mask allows."""
    if streams[2]:
        return put(ops, n, MASK, at, count, streams[2], start + streams[3])
    return put(ops, n, MASK, at, count, t.FILL, 1)


@jit_inline
def put_padding(
    ops: Ints, n: int, streams: Streams, at: int, count: int, pad: int, last: int
) -> int:
    """Pads every standard column up to number `last`."""
    for column in range(last + 1 if count else 0):
        if column != TARGETS or streams[1]:
            n = put(ops, n, column, at, count, t.PAD, pad if column <= TARGETS else 0)
    return n
