"""Turns spans of a corpus into the columns of a batch.

Every kind of rows that reads a corpus comes down to this one step, so none of them touches a token:

1. The kind works out which tokens each row holds, by arithmetic alone, and says so as `Spans`.
2. Its `Layout` says what to make of them: the row's length, its padding, any prefix and suffix, and
   which of tokens, targets, mask and so on the batch wants.
3. `plan_rows` takes the layouts and spans of all the sources, for `gather` to fill in one call.
   There the core (core/place.c) reads the tokens into place and derives the rest.

A *slot* is one position in a row. The methods of `Layout` answer questions about slots from the
spans alone, without reading, so they must agree with what place.c does.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import core
from jaxlm_data.arrays import Array, Batch, Int32s, Ints, count_up
from jaxlm_data.checks import as_int64, integer, mapping, one_of, token_id, token_ids
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.gather import CoreLayout, Request, plan_spans, read
from jaxlm_data.corpus.labels import unscore_negative
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.ranges import Intervals, intersect_ranges
from jaxlm_data.urls import public_name

COLUMNS = ("tokens", "targets", "mask", "segment_ids", "positions", "attention_span")

_READ_AT_ONCE = 1 << 23  # values of a mask


class Spans:
    """Ranges of a corpus's tokens, which `SpanRows.spans` returns to say what each row holds. A
    row's spans are laid end to end in it.

    >>> spans = jd.Spans(start=[0, 9, 40], stop=[5, 12, 47], counts=[2, 1])
    >>> spans.row_numbers()  # the first row has two spans, and the second has one
    array([0, 0, 1])

    Args:
        start: The position of each span's first token.
        stop: The position after its last. With next-token targets, the last token is only a target.
        counts: How many spans each row has; by default one.
        context: How many of each span's first tokens are only context, with `mask` 0: one number,
            or one for each span. By default there are none.

    Raises:
        TypeError: An argument does not hold integers.
    """

    __slots__ = ("context", "counts", "start", "stop")

    def __init__(
        self,
        start: ArrayLike,
        stop: ArrayLike,
        *,
        counts: ArrayLike | None = None,
        context: ArrayLike | None = None,
    ) -> None:
        self.start, self.stop = as_int64("start", start), as_int64("stop", stop)
        self.counts = None if counts is None else as_int64("counts", counts)
        self.context = None if context is None else as_int64("context", context)
        if self.context is not None and not self.context.ndim:
            self.context = np.full(self.start.shape, self.context)

    def row_numbers(self) -> Ints:
        """Returns the row that each span lies in."""
        if self.counts is None:
            return np.arange(len(self.start))
        return np.arange(len(self.counts)).repeat(self.counts)


def split_spans(spans: Spans, edges: Ints) -> Callable[[int], Spans]:
    """Returns a function that gives the spans of the n-th run of rows between `edges`."""
    firsts = edges if spans.counts is None else np.append(0, spans.counts.cumsum())[edges]

    def run(number: int) -> Spans:
        rows, own = (slice(*each[number : number + 2]) for each in (edges, firsts))
        return Spans(
            spans.start.ravel()[own],
            spans.stop.ravel()[own],
            counts=None if spans.counts is None else spans.counts.ravel()[rows],
            context=None if spans.context is None else spans.context.ravel()[own],
        )

    return run


class Layout(PicklesWithoutCache):
    """Says how the spans of one corpus become columns of a row. A `SpanRows` subclass with several
    sequences in a row, as `Pairs` has, sets `layouts` to one for each.

    >>> class Copy(jd.SpanRows):  # an encoder and a decoder see the same tokens
    ...     def __init__(self, corpus):
    ...         names = ("encoder_tokens", "tokens")
    ...         self.layouts = [jd.Layout(corpus, 4, {"tokens": name}) for name in names]
    ...
    ...     def __len__(self):
    ...         return 2
    ...
    ...     def spans(self, indices, epochs):
    ...         return [jd.Spans(3 * indices, 3 * indices + 3)] * 2
    >>> Copy(jd.Corpus.from_documents([range(1, 7)]))[1]["encoder_tokens"].tolist()
    [4, 5, 6, 0]

    Args:
        corpus: The tokens.
        length: The sequence length, including the prefix and suffix.
        columns: The columns to give, as {usual name: name in the batch}. The usual names are
            "tokens", "targets", "mask", "segment_ids", "positions" and "attention_span".
        prefix: Ids before a row's spans, with `mask` 0.
        suffix: Ids after them, likewise.
        pad: Whether the padding is on the "right" or the "left".
        pad_id: The token id of the padding.
        joined: Treats the prefix, spans and suffix as one text, whose next tokens are the targets.
            The suffix then counts in the loss.
        cut_at_documents: Also begins a segment at each document inside a span, and masks each
            target that lies in the next document.
        loss_mask: Whether to apply the corpus's loss mask, if it has one.

    Raises:
        TypeError: `corpus` is not a `Corpus`, `columns` is not a dict, or a number is not an
            integer.
        ValueError: `length` or `pad` is invalid, or a key of `columns` is not a usual name.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        columns: Mapping[str, str],
        *,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        pad: str = "right",
        pad_id: int = 0,
        joined: bool = False,
        cut_at_documents: bool = False,
        loss_mask: bool = True,
    ) -> None:
        self.corpus, self.length = require_corpus("corpus", corpus), integer("length", length, 1)
        mapping("columns", columns, "{'tokens': 'encoder_tokens'}")
        if not columns.keys() <= set(COLUMNS):
            raise ValueError(f"A layout's columns must be among {COLUMNS}, not {list(columns)}.")
        # The batch's name for each of `COLUMNS`, or None for one that it does not want.
        self.names = tuple(columns.get(column) for column in COLUMNS)
        self.prefix, self.suffix = token_ids("prefix", prefix), token_ids("suffix", suffix)
        self.pad_id, self.joined = token_id("pad_id", pad_id), bool(joined)
        self.pads_left = one_of("pad", pad, "right", "left") == "left"
        self.cut_at_documents = bool(cut_at_documents)
        self._has_loss_mask = loss_mask and "loss_mask" in corpus.columns
        self._has_labels = "labels" in corpus.columns and not joined
        # How many of a span's last tokens are only targets.
        self.shift = 1 if "targets" in columns and not self._has_labels and not joined else 0
        # How many of its first tokens are no targets. After a prefix, a joined text has none.
        self.lead = 1 if self.shift or (joined and not self.prefix) else 0
        self.document_column = False  # whether `document` is wanted too, which Python fills
        # What a whole row becomes if an exclusion meets it, for columns that spans do not fill.
        self.excluded_row: dict[str, int] = {}
        if not self.lead and len(corpus.view.context):
            raise ValueError(
                "These rows have no next-token targets, so they would score the tokens of context "
                "in an unread view again. Make the view with seen.unread(corpus, context=False)."
            )

    @cached_property
    def _core_layout(self) -> CoreLayout:
        streams, context = self.corpus.streams, self.corpus.view.context
        # The core masks the target at each bound. Those of documents include the context's.
        bounds = self.corpus.bounds if self.cut_at_documents else context if len(context) else None
        return CoreLayout(
            tokens=streams["tokens"].handle,
            targets=streams["labels" if self._has_labels else "tokens"].handle,
            loss=streams["loss_mask"].handle if self._has_loss_mask else None,
            bounds=bounds,
            prefix=np.array(self.prefix, np.int32) if self.prefix else None,
            suffix=np.array(self.suffix, np.int32) if self.suffix else None,
            length=self.length,
            pad=self.pad_id,
            shift=self.shift,
            joined=self.joined,
            pads_left=self.pads_left,
        )

    @property
    def room(self) -> int:
        """How many slots a row has for its spans."""
        slots = self.length - len(self.prefix) - len(self.suffix)
        return slots + 1 if self.joined else slots

    def truncated(self, start: Ints, stop: Ints, keep: str) -> Spans:
        """Returns a span for each row: the "head" or the "tail" of a range, as far as it fits."""
        most = self.room + self.shift
        if keep == "head":
            return Spans(start, np.minimum(stop, start + most))
        return Spans(np.maximum(start, stop - most), stop)

    def settings(self) -> dict[str, object]:
        """Returns the arguments other than the corpus, as saved states hold them."""
        names = ("length", "names", "prefix", "suffix", "pad_id", "joined", "cut_at_documents")
        settings = {name: getattr(self, name) for name in names}
        return settings | {"pads_left": self.pads_left, "loss_mask": self._has_loss_mask}

    @property
    def columns_read(self) -> list[str]:
        """The corpus's columns that can change a row."""
        is_read = {
            "tokens": True,
            "labels": self._has_labels and self.names[COLUMNS.index("targets")] is not None,
            "loss_mask": self._has_loss_mask,
        }
        return [name for name in is_read if is_read[name]]

    def slots_of(self, spans: Spans) -> Ints:
        """Returns how many slots each span fills."""
        return np.maximum(spans.stop - spans.start - self.shift, 0)

    def filled(self, spans: Spans, rows: int) -> Ints:
        """Returns how many slots of each row are not padding."""
        filled = np.full(rows, len(self.prefix) + len(self.suffix))
        np.add.at(filled, spans.row_numbers(), self.slots_of(spans))
        return np.maximum(filled - 1, 0) if self.joined else filled

    @property
    def has_stored_mask(self) -> bool:
        """Whether the files, and not the spans alone, say which slots are scored."""
        return self._has_loss_mask or self._has_labels

    def scored(self, spans: Spans, rows: int) -> int:
        """Counts the slots of some rows that have `mask` 1, for a corpus without a stored mask.

        A target in the next document is masked. If only a scan for EOS ids would find those, they
        are counted as scored.
        """
        count = self.slots_of(spans).sum()
        if self.joined:
            count += rows * len(self.suffix)
            if not self.prefix:  # then the text's first id is no target
                count -= np.count_nonzero(self.filled(spans, rows))
        context = 0 if spans.context is None else spans.context
        count -= np.minimum(context, self.slots_of(spans)).sum()
        if self.cut_at_documents and self.shift and self.corpus.has_stored_ends:
            first = np.minimum(spans.start + context + 1, spans.stop)
            bounds = self.corpus.bounds
            count -= (bounds.searchsorted(spans.stop) - bounds.searchsorted(first)).sum()
        return int(count)

    def has_loss(self, spans: Spans, by_labels: bool = True) -> Array:
        """Whether the stored mask and labels score any target of each span. It reads those."""
        streams, starts = self.corpus.streams, spans.start + self.lead
        scored, step = np.zeros(len(starts), bool), max(1, _READ_AT_ONCE // self.length)
        for first in range(0, len(starts), step):
            ranges = starts[first : first + step], spans.stop[first : first + step]
            sizes = ranges[1] - ranges[0]
            mask = np.ones(sizes.sum(), bool)
            if self._has_loss_mask:
                mask &= read(streams["loss_mask"], *ranges) != 0
            if by_labels and "labels" in self.columns_read:
                mask &= read(streams["labels"], *ranges) >= 0
            has_any = np.logical_or.reduceat(mask, (sizes.cumsum() - sizes)[sizes > 0])
            scored[first : first + step][sizes > 0] = has_any
        return scored

    def documents(self, spans: Spans, rows: int) -> Int32s:
        """Returns the number of the document of each slot's token, and -1 outside the spans."""
        sizes, row = self.slots_of(spans), spans.row_numbers()
        before = sizes.cumsum() - sizes
        firsts = row * self.length + len(self.prefix) + before - before[row.searchsorted(row)]
        if self.pads_left:
            firsts += (self.length - self.filled(spans, rows))[row]
        # A run is the part of a span that lies in one document.
        bounds, stops = self.corpus.bounds, spans.start + sizes
        lows = bounds.searchsorted(spans.start, "right") - 1
        counts = np.where(sizes > 0, bounds.searchsorted(stops) - lows, 0)
        indices, span = count_up(lows, counts), np.arange(len(sizes)).repeat(counts)
        runs = np.stack([bounds[indices], bounds[indices + 1]]).clip(spans.start[span], stops[span])
        edges = (runs + (firsts - spans.start)[span]).T.ravel()
        numbers = np.full(len(edges) + 1, -1, np.int32)  # with a gap before and after each run
        numbers[1::2] = self.corpus.view.ids_of(indices)
        lengths = np.diff(edges, prepend=0, append=rows * self.length)
        return numbers.repeat(lengths).reshape(rows, self.length)

    def used(self, spans: Spans) -> range:
        """Returns the slots of one row that are not padding."""
        filled = int(self.filled(spans, 1)[0])
        return range(self.length - filled, self.length) if self.pads_left else range(filled)

    def shown(self, spans: Spans, slots: range) -> list[tuple[int, int, int]]:
        """Returns which tokens some slots of one row hold, as inputs or as targets.

        Returns:
            For each span that reaches into `slots`: its first slot there, and its start and stop
            in the corpus.
        """
        used = self.used(spans)
        stop_slot, at, shown = min(slots.stop, used.stop), used.start + len(self.prefix), []
        for start, count in zip(spans.start.tolist(), self.slots_of(spans).tolist(), strict=True):
            first = max(slots.start - at, 0)
            stop = min(stop_slot + 1 - at if self.joined else stop_slot - at, count)
            if first < stop and slots.start < stop_slot:
                shown.append((at + first, start + first, start + stop + self.shift))
            at += count
        return shown


def plan_rows(
    columns: Iterable[str], sources: Sequence[tuple[Layout, Ints, Spans]], rows: int
) -> core.Plan:
    """Returns what `gather` needs to fill any of so many rows.

    Args:
        columns: The names of a batch's arrays, in the order in which `gather` will get them.
        sources: Each layout, with the rows that it fills and their spans.
    """
    numbers: dict[str | None, int] = {name: i for i, name in enumerate(columns)}
    outputs_by_names: dict[tuple[str | None, ...], Ints] = {}  # a mixture's sources share these
    requests: list[Request] = []
    for layout, own, spans in sources:
        names = layout.names
        if names not in outputs_by_names:
            outputs_by_names[names] = np.array([numbers.get(name, -1) for name in names])
        core_layout, outputs = layout._core_layout, outputs_by_names[names]
        requests.append(
            (core_layout, outputs, own, spans.counts, spans.start, spans.stop, spans.context)
        )
    return plan_spans(requests, rows)


def unscore_labels(batch: Batch, layout: Layout, rows: Ints) -> None:
    """Masks the negative targets in rows that have been filled from a corpus's labels."""
    _, targets, mask, *_ = layout.names
    if layout._has_labels and targets in batch and mask in batch:
        unscore_negative(batch[targets], batch[mask], rows)


def blank(batch: Batch, layout: Layout, rows: Ints, spans: Spans, holes: Intervals) -> None:
    """Turns excluded tokens into padding, in rows that have already been filled.

    A transform may have added usual columns that the layout lacks, and those are blanked too.

    Args:
        rows: The rows of the batch that hold `spans`.
        holes: The starts and stops of the excluded ranges of the corpus, sorted.
    """
    side = (layout.names[0] or "").removesuffix("tokens")
    outputs: list[Int32s] = []
    numbers = []
    for column, name in zip(COLUMNS, layout.names, strict=True):
        values = batch.get(name or side + column)
        if values is not None and values.shape[1:] == (layout.length,):
            numbers.append(len(outputs))
            outputs.append(values.view(np.int32))  # a float's zero has the same bits
        else:
            numbers.append(-1)
    fields = spans.counts, spans.start, spans.stop, spans.context
    core.blank(outputs, (layout._core_layout, np.array(numbers), rows, *fields), *holes)
    if layout.document_column and "document" in batch:  # as tokens whose padding is -1
        only = np.array([0] + [-1] * (len(COLUMNS) - 1))
        request = layout._core_layout._replace(pad=-1), only, rows, *fields
        core.blank([batch["document"]], request, *holes)
    for name in layout.excluded_row.keys() & batch.keys():
        batch[name][rows_meeting(rows, spans, holes)] = layout.excluded_row[name]


def rows_meeting(rows: Ints, spans: Spans, ranges: Intervals) -> Ints:
    """Returns each of `rows` that holds a token of some sorted ranges, once for each overlap."""
    which, _, _ = intersect_ranges(spans.start, spans.stop, *ranges)
    return rows[spans.row_numbers()[which]]


def require_corpus(name: str, corpus: object) -> Corpus:
    if isinstance(corpus, Corpus):
        return corpus
    if isinstance(corpus, str | os.PathLike):
        remedy = f"Open it first, with jd.Corpus({public_name(os.fspath(corpus))!r:.200})."
    else:
        remedy = (
            "Use jd.Corpus(path) for files, jd.Corpus.from_documents(arrays) for ids, or "
            "jd.tokenize(records, tokenizer) for text. Rows go to jd.Batches as they are."
        )
    raise TypeError(f"{name} must be a Corpus, not {type(corpus).__name__}. {remedy}")
