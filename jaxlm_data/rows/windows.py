"""Windows over a corpus: consecutive, or at random starts.

A window scores `stride` positions. Before those come up to `overlap` tokens of context, and after
them one token that is only a target. Consecutive windows move on by the stride, so that each target
is scored exactly once, however much they overlap.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import integer, one_of
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import Spans
from jaxlm_data.order import hashing
from jaxlm_data.order.ranges import Ranges
from jaxlm_data.rows.base import ENDLESS, Options, Settings
from jaxlm_data.rows.span_rows import Reach, SpanRows, warn_of_chunks


class _Windowed(SpanRows):
    def __init__(
        self,
        kind: type[_Windowed],
        corpus: Corpus,
        length: int,
        overlap: int,
        targets: bool,
        segments: bool,
        prefix: Sequence[int],
        suffix: Sequence[int],
        pad_id: int,
        **own_options: Any,
    ) -> None:
        ids: dict[str, Any] = {"prefix": prefix, "suffix": suffix, "pad_id": pad_id}
        super().__init__(corpus, length, targets=targets, segments=segments, **ids)
        (layout,) = self.layouts
        self._overlap, around = integer("overlap", overlap), len(layout.prefix + layout.suffix)
        self._stride = self.length - around - self._overlap
        self._positions = max(0, len(corpus) - self.shift)
        if self._stride < 1:
            raise ValueError(
                f"length {length} must be more than overlap {overlap} plus the {around} ids of "
                "prefix and suffix. Lower the overlap."
            )
        # NumPy takes these faster than Python's integers.
        self._step, self._reach, self._end = map(
            np.array, (self._stride, self._stride + self.shift, len(corpus))
        )
        self._options = Options(
            kind,
            corpus,
            length=self.length,
            overlap=self._overlap,
            targets=bool(targets),
            segments=bool(segments),
            prefix=list(layout.prefix),
            suffix=list(layout.suffix),
            pad_id=layout.pad_id,
            **own_options,
        )

    def _spans_from(self, scored: Ints) -> Spans:
        """Returns the windows whose first scored positions are given."""
        stop = np.minimum(scored + self._reach, self._end)
        if not self._overlap:
            return Spans(scored, stop)
        start = np.maximum(scored - self._overlap, 0)
        return Spans(start, stop, context=scored - start)

    @property
    def _shows_documents(self) -> bool:
        return self._options.segments or self.layouts[0].document_column

    def _describe_data(self) -> Settings:
        return self.corpus.describe(with_documents=self._shows_documents)

    def _describe_in_full(self) -> list[Settings]:
        if type(self).spans not in (Windows.spans, RandomWindows.spans):
            return super()._describe_in_full()
        columns = self.layouts[0].columns_read
        described = self.corpus.describe_in_full(columns, self._shows_documents)
        if not self.layouts[0].document_column:
            described.pop("empty", None)  # such documents change only the numbers of the others
        return [described]


class Windows(_Windowed):
    """Rows that cut a corpus into consecutive windows of one length, across document boundaries. It
    is the usual choice for pretraining and for perplexity.

    The columns are `tokens`, `targets` and `mask`. Even if the windows overlap, an epoch has each
    target of the corpus in the loss just once; only a loss mask, `segments` and a dropped remainder
    leave some out.

    >>> corpus = jd.Corpus.from_documents([range(1, 9)])
    >>> batch = jd.Windows(corpus, 4).take([0, 1])
    >>> batch["tokens"].tolist(), batch["targets"].tolist()
    ([[1, 2, 3, 4], [5, 6, 7, 0]], [[2, 3, 4, 5], [6, 7, 8, 0]])

    Args:
        corpus: The tokens.
        length: The sequence length, including the prefix and suffix.
        overlap: How many tokens of the window before are repeated as context, with `mask` 0. The
            *stride* is what remains of `length` beside these, the prefix and the suffix.
        targets: Whether to give a `targets` column: the next tokens, or the corpus's labels.
        remainder: Whether to "pad" or "drop" a last row that is not full.
        segments: Adds `segment_ids` and `positions`, which restart at each document, and masks each
            target that lies in the next document.
        prefix: Ids to put before each window, with `mask` 0.
        suffix: Ids to put after it, likewise.
        pad_id: The token id of the padding.
        first: With an overlap, whether the first row's loss covers one "stride", or a "full" window
            as in the usual sliding-window perplexity.
        documents: Adds the column `document`: the number of the document of each slot's token, in
            the corpus as it was opened. It is -1 in padding, and in a prefix or suffix.

    Raises:
        TypeError: `corpus` is not a `Corpus`, or an id or length is not an integer.
        ValueError: An option is invalid; the overlap, prefix and suffix fill all of `length`; or
            `documents` is set and the corpus has none.
    """

    _keeping_all: ClassVar[Settings] = {"remainder": "pad"}

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        *,
        overlap: int = 0,
        targets: bool = True,
        remainder: str = "pad",
        segments: bool = False,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        pad_id: int = 0,
        first: str = "stride",
        documents: bool = False,
    ) -> None:
        one_of("first", first, "stride", "full")
        super().__init__(
            Windows,
            *(corpus, length, overlap, targets, segments, prefix, suffix, pad_id),
            first=first if overlap else "stride",
            remainder=one_of("remainder", remainder, "pad", "drop"),
            documents=bool(documents),
            _later=["first", "documents"],
            _outside_state=["remainder"],  # a state has the number of rows, where that matters
        )
        if documents:
            self._add_document_column()
        self._lead = self._overlap if first == "full" else 0  # what row 0 scores beyond its stride

    def __len__(self) -> int:
        strided = max(0, self._positions - self._lead)
        if self._options.remainder == "drop" or not self._positions:
            return strided // self._stride
        return max(1, -(-strided // self._stride))

    def spans(self, indices: Ints, epochs: Ints) -> Spans:
        start = indices * self._step
        if not self._lead:
            return self._spans_from(start)
        stop = np.minimum(start + self._lead + self._reach, self._end)
        return Spans(start, stop, context=np.where(indices == 0, 0, self._lead))

    def rows_showing(self, corpus: Corpus, start: int, stop: int) -> Ints:
        first = max(0, (start - self.length - 1) // self._stride)
        return np.arange(first, min(len(self), (stop + self._overlap) // self._stride + 1))

    def _tokens_reached(self, ranges: Ranges) -> Iterator[Reach]:
        """A row is taken to end where the next one begins."""
        if type(self).spans is not Windows.spans:
            yield from super()._tokens_reached(ranges)
            return
        edges = np.array(ranges).ravel()
        starts = self.spans(edges, np.zeros_like(edges)).start
        for start, stop in np.where(edges < len(self), starts, self._end).reshape(-1, 2).tolist():
            yield Reach.between(self.corpus, start, stop)

    def _padding_share(self) -> float:
        if not len(self):
            return 0.0
        if self._lead:
            lacking = max(0, self._lead + len(self) * self._stride - self._positions)
            return lacking / (len(self) * self.length)
        early = min(len(self), -(-self._overlap // self._stride))  # rows with too little context
        lacking = early * self._overlap - self._stride * early * (early - 1) // 2
        lacking += max(0, len(self) * self._stride - self._positions)
        return lacking / (len(self) * self.length)


class RandomWindows(_Windowed):
    """An infinite sequence of windows, each at a uniformly random position in a corpus, as in
    nanoGPT.

    The columns are those of `Windows`.

    >>> corpus = jd.Corpus.from_documents([range(100)])
    >>> jd.RandomWindows(corpus, 3, seed=1).take([0, 1])["tokens"].tolist()
    [[15, 16, 17], [85, 86, 87]]

    Args:
        corpus: The tokens.
        length: The sequence length, including the prefix and suffix.
        seed: Decides the positions.
        overlap: How many of each window's first tokens are only context, with `mask` 0.
        targets: Whether to give a `targets` column: the next tokens, or the corpus's labels.
        segments: Adds `segment_ids` and `positions`, which restart at each document, and masks each
            target that lies in the next document.
        prefix: Ids to put before each window, with `mask` 0.
        suffix: Ids to put after it, likewise.
        pad_id: The token id of the padding.

    Raises:
        TypeError: `corpus` is not a `Corpus`, or a number is not an integer.
        ValueError: The corpus is shorter than one window, or the overlap, prefix and suffix fill
            all of `length`.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        *,
        seed: int,
        overlap: int = 0,
        targets: bool = True,
        segments: bool = False,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        pad_id: int = 0,
    ) -> None:
        super().__init__(
            RandomWindows,
            *(corpus, length, overlap, targets, segments, prefix, suffix, pad_id),
            seed=integer("seed", seed),
        )
        if self._positions < self._stride:
            raise ValueError(
                f"RandomWindows of length {length} need {self._stride + self.shift} tokens, but "
                f"{corpus!r} has fewer. Lower the length, or use Windows, which pads."
            )
        warn_of_chunks(self)

    def __len__(self) -> int:
        return ENDLESS

    def spans(self, indices: Ints, epochs: Ints) -> Spans:
        keys = hashing.row_keys(self._options.seed, hashing.WINDOW, epochs, indices)
        return self._spans_from(hashing.below(keys, self._positions - self._stride + 1))

    def _padding_share(self) -> float:
        return 0.0

    def _rows_per_epoch(self) -> float:
        """Returns how many rows score as many positions as the corpus has."""
        return self._positions / self._stride
