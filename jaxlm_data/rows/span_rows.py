"""`SpanRows`: the base of the kinds whose rows are spans of a corpus.

A kind says only where each row's tokens lie. Its `Layout` (in `corpus/layout.py`) turns those spans
into columns, so every kind gets the same targets, masks, segments and padding from one loop in C.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.checks import INT32_MAX, integer
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.gather import Place, StoredColumn
from jaxlm_data.corpus.layout import COLUMNS, Layout, Spans
from jaxlm_data.corpus.views import joint_key
from jaxlm_data.corpus.vocabularies import check_same_meaning
from jaxlm_data.digests import digest
from jaxlm_data.lazy import cached_property
from jaxlm_data.order.ranges import Ranges
from jaxlm_data.rows.base import ENDLESS, Options, Rows, Settings
from jaxlm_data.rows.blocks import advise_blocks
from jaxlm_data.rows.columns import PER_ROW, Column, Columns, assign_sides
from jaxlm_data.rows.tree import describe, lineage, walk

LONGEST = 1 << 24  # slots in a row
IN_FULL = "data in full"  # a key of a state; `feed/changes.py` compares it

_MOST_WASTE = 32  # how many times its own size an advised block may have to decode
_warned: weakref.WeakSet[StoredColumn] = weakref.WeakSet()


class SpanRows(Rows):
    """The base class for rows that are filled from spans (ranges of tokens) of a corpus, as
    `Windows` and `Packed` are. A subclass defines `__len__` and `spans`.

    The library reads the spans of a whole batch in one call, and makes the columns and the padding.
    A *slot* is one position in a row.

    >>> class Heads(jd.SpanRows):  # each row is the start of one document
    ...     def __len__(self):
    ...         return self.corpus.num_documents
    ...
    ...     def spans(self, indices, epochs):
    ...         start, stop = self.corpus.document_bounds(indices)
    ...         return jd.Spans(start=start, stop=np.minimum(stop, start + self.length + 1))
    >>> heads = Heads(jd.Corpus.from_documents([[1, 2, 3, 4, 5], [6, 7]]), 3)
    >>> heads.take([0, 1])["targets"].tolist()
    [[2, 3, 4], [7, 0, 0]]

    Args:
        corpus: The tokens.
        length: The sequence length, including the prefix and suffix.
        targets: Whether to give a `targets` column: the next tokens, or the corpus's labels.
        segments: Adds `segment_ids` and `positions`, with a segment for each span and document.
        attention_span: Adds those, and `attention_span`: how many later tokens of its segment
            follow each token.
        prefix: Ids to put before each row's spans, with `mask` 0.
        suffix: Ids to put after them, likewise.
        pad: Whether the padding is on the "right" or the "left".
        pad_id: The token id of the padding.

    Attributes:
        shift: 1 with next-token targets, since a span's last token is then only a target and takes
            no slot; otherwise 0.
        layouts: A subclass with several sequences in a row sets this to a `Layout` for each, and
            `spans` returns one `Spans` for each.
        crosses_documents: Set it to False if no span crosses a document's end, to save a search.
        stores_padding: Set it to True if the spans hold their own padding.
        row_columns: The names of the columns that `row_values` gives.

    Raises:
        TypeError: `corpus` is not a `Corpus`, or an id or length is not an integer.
        ValueError: `length` or `pad` is invalid; or, when rows are read, a span leaves the corpus
            or overfills its row.
    """

    _is_plain = False
    _passes_per_epoch = 1  # over the corpus: Megatron's samples hold several
    _keeping_all: ClassVar[Settings] = {}  # the options under which a kind leaves out no token
    crosses_documents: ClassVar[bool] = True
    stores_padding: ClassVar[bool] = False
    row_columns: tuple[str, ...] = ()

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        *,
        targets: bool = True,
        segments: bool = False,
        attention_span: bool = False,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        pad: str = "right",
        pad_id: int = 0,
    ) -> None:
        segments = segments or attention_span
        wanted = (True, targets, True, segments, segments, attention_span)
        layout = Layout(
            corpus,
            integer("length", length, 1, LONGEST),
            {name: name for name, is_wanted in zip(COLUMNS, wanted, strict=True) if is_wanted},
            prefix=prefix,
            suffix=suffix,
            pad=pad,
            pad_id=pad_id,
            cut_at_documents=segments and self.crosses_documents,
        )
        self.corpus, self.length, self.shift = corpus, layout.length, layout.shift
        self.layouts: Sequence[Layout] = (layout,)

    def spans(self, indices: Ints, epochs: Ints) -> Spans | Sequence[Spans]:
        """Returns the spans of the given rows, row after row. A subclass must define it.

        Args:
            indices: The rows' indices, as an int64 array.
            epochs: The epoch of each.
        """
        raise NotImplementedError(f"{type(self).__name__} must define spans.")

    def rows_showing(self, corpus: Corpus, start: int, stop: int) -> ArrayLike | None:
        """Optionally inverts `spans`: returns the indices of the rows that hold any of a range of
        tokens.

        It speeds up `Batches.locate`, which otherwise follows every row of the run. The indices
        must hold for every epoch, and may include rows that lack the tokens.

        Args:
            corpus: One of `corpora`.
            start: The position of the first token.
            stop: The position after the last.
        """
        return None

    def row_values(self, indices: Ints, epochs: Ints) -> Batch:
        """Returns one integer for each of the given rows, in each of `row_columns`."""
        raise NotImplementedError(f"{type(self).__name__} has row_columns, so needs row_values.")

    @property
    def corpora(self) -> list[Corpus]:
        return [layout.corpus for layout in self.layouts]

    def settings(self) -> Settings:
        if isinstance(self._options, Options):
            return super().settings()
        return super().settings() | {"layouts": [layout.settings() for layout in self.layouts]}

    def filler(self) -> dict[str, int]:
        return super().filler() | ({"document": -1} if self.layouts[0].document_column else {})

    def _add_document_column(self) -> None:
        self.corpus.require_documents("documents=True")
        if len(self.corpus.whole.bounds) > INT32_MAX:
            raise ValueError(
                "documents=True takes fewer than 2^31 documents. Open the files as several corpora."
            )
        self.layouts[0].document_column = True

    def _settings_before(self, draws: int) -> Settings:
        settings = super()._settings_before(draws) or {}
        if "data" in settings:
            raise ValueError(f"The settings of {type(self).__name__} may not use the key 'data'.")
        return settings | {"data": self._describe_data(), IN_FULL: self._data_in_full}

    def _describe_data(self) -> object:
        """Returns, as JSON, what a saved state knows the corpora by."""
        return [corpus.describe() for corpus in self.corpora]

    @cached_property
    def _data_in_full(self) -> list[Settings]:
        return self._describe_in_full()

    def _describe_in_full(self) -> list[Settings]:
        """Returns digests of all of each corpus in `_describe_data`, as far as they are cheap.

        A user's kind does not say whether it goes by documents, so it is taken to.
        """
        return [
            layout.corpus.describe_in_full(
                layout.columns_read, layout.cut_at_documents or layout.corpus.has_documents
            )
            for layout in self.layouts
        ]

    def _declare_columns(self) -> Columns:
        return self._filled_columns

    @cached_property
    def _filled_columns(self) -> Columns:
        """The columns that the layouts and `row_values` give."""
        return self._describe_columns()

    def _describe_columns(self) -> Columns:
        sequences = tuple((layout.names, layout.length) for layout in self.layouts)
        columns = _columns_of_layouts(sequences, tuple(self.row_columns))
        if self.layouts[0].document_column:
            return columns | {"document": columns["tokens"]}
        return columns

    def _finish_rows(self, batch: Batch, places: Ints) -> None:
        """May change these rows in place, once they are filled. They are `batch[name][places]`."""

    @cached_property
    def _needs_finishing(self) -> bool:
        """Whether filled rows need any more work, for which a batch must call on Python."""
        is_own = type(self)._finish_rows is not SpanRows._finish_rows
        return is_own or any(each._has_labels or each.document_column for each in self.layouts)

    def _trace_files(self, index: int, epoch: int, slots: range) -> list[Place]:
        """Returns (file, start, stop) for the tokens in some slots of a row."""
        stops: dict[tuple[Corpus, int], int] = {}
        for layout, spans in spans_by_layout(self, np.array([index]), np.array([epoch])):
            for _, start, stop in layout.shown(spans, slots):
                stops[layout.corpus, start] = max(stop, stops.get((layout.corpus, start), 0))
        runs = (corpus.streams["tokens"].places(at, stop) for (corpus, at), stop in stops.items())
        return list(dict.fromkeys(place for run in runs for place in run))

    def _first_documents(self, indices: Ints, epochs: Ints) -> Ints:
        """Returns the index of each row's first document, by which `Zip` checks its sides.

        It is -1 where that is unknown, or where a row is no record, as a window is not.
        """
        documents, corpus = np.full(len(indices), -1), self.corpora[0]
        if not self.crosses_documents and corpus.has_documents:
            _, spans = spans_by_layout(self, indices, epochs)[0]
            has_tokens = spans.start < spans.stop
            rows, firsts = np.unique(spans.row_numbers()[has_tokens], return_index=True)
            documents[rows] = (
                corpus.bounds.searchsorted(spans.start[has_tokens][firsts], "right") - 1
            )
        return documents

    def _spans_used_up(self, indices: Ints, epochs: Ints) -> Spans:
        """Returns what a later phase is not to read again, once these rows have been read."""
        return spans_by_layout(self, indices, epochs)[0][1]

    def _padding_share(self) -> float | None:
        """Returns the share of slots that is padding, if the kind knows it without a sample."""
        return None

    def _tokens_left_out(self) -> LeftOut:
        """Counts the corpora's tokens that the kind's options keep out of every row."""
        return LeftOut()

    def _tokens_reached(self, ranges: Ranges) -> Iterator[Reach]:
        """Yields the parts of the corpora that some ranges of rows can read.

        By default any row may lie anywhere, and holds an equal share of the tokens.
        """
        share = sum(stop - start for start, stop in ranges) / max(len(self), 1)
        for corpus in self.corpora:
            yield Reach(corpus, 0, len(corpus), round(share * len(corpus)))


class LeftOut(NamedTuple):
    dropped: int = 0  # tokens, with their whole documents
    truncated: int = 0
    unscored: int = 0  # documents that truncation left with nothing scored


class Reach(NamedTuple):
    """A range of a corpus that some rows can read."""

    corpus: Corpus
    start: int
    stop: int
    tokens: int  # how many of its values are those rows' tokens

    @classmethod
    def between(cls, corpus: Corpus, start: int, stop: int) -> Reach:
        return cls(corpus, start, stop, stop - start)


@functools.lru_cache(64)  # since a mixture's thousand sources all have the same
def _columns_of_layouts(
    sequences: tuple[tuple[tuple[str | None, ...], int], ...], per_row: tuple[str, ...]
) -> Columns:
    """Takes each layout's names and length. The usual names come first."""
    lengths = {name: length for names, length in sequences for name in names if name}
    ordered = sorted(lengths, key=lambda name: name not in COLUMNS)
    columns = {name: Column((lengths[name],)) for name in ordered} | dict.fromkeys(per_row, PER_ROW)
    return assign_sides(columns, {}, [names[0] or "" for names, _ in sequences])


def spans_by_layout(rows: SpanRows, indices: Ints, epochs: Ints) -> list[tuple[Layout, Spans]]:
    """Calls `spans`, checks what it gives, and returns each layout with its own."""
    spans, layouts = rows.spans(indices, epochs), rows.layouts
    if isinstance(spans, Spans) and len(layouts) == 1:
        return [(layouts[0], spans)]
    if not isinstance(spans, Sequence) or list(map(type, spans)) != [Spans] * len(layouts):
        raise TypeError(
            f"{type(rows).__name__}.spans must return a Spans for each of its {len(layouts)} "
            f"layouts, but returned {spans!r:.80}."
        )
    return list(zip(layouts, spans, strict=True))


def corpora_of(rows: Rows) -> list[Corpus]:
    """Returns the corpora that rows are made from, as far as they say."""
    kinds = (part for part in lineage(rows) if isinstance(part, SpanRows))
    return [corpus for part in kinds for corpus in part.corpora]


def key_of_rows(some: Sequence[Rows], count: int, kind: str) -> dict[str, object] | None:
    """Describes, for the cache, what follows from the first `count` of each of some rows.

    A user's class gets no key, since its code and attributes may change under the same name.
    """
    modules = {type(part).__module__ for rows in some for part in lineage(rows)}
    if not all(module.startswith("jaxlm_data.") for module in modules):
        return None
    key = joint_key([corpus.view for rows in some for corpus in corpora_of(rows)], count, kind)
    return key and key | {"rows": digest([describe(rows, count) for rows in some])}


def trace_files(rows: SpanRows, index: int, epoch: int, slots: range) -> list[Place]:
    return rows._trace_files(index, epoch, slots)


class TokenColumn(NamedTuple):
    name: str
    source: str  # as a message calls it
    corpus: Corpus


def token_columns(sources: Mapping[str, Rows]) -> list[TokenColumn]:
    """Returns each column that is filled from a corpus, in each of some sources."""
    return [
        TokenColumn(node.prefix + (layout.names[0] or ""), source, layout.corpus)
        for source, rows in sources.items()
        for node in walk(rows)
        if isinstance(node.rows, SpanRows)
        for layout in node.rows.layouts
    ]


def check_tokenizers(columns: Iterable[TokenColumn]) -> None:
    """Refuses rows in whose ids one column has two meanings.

    Columns are compared one by one, since an encoder and a decoder may have a vocabulary each.
    """
    by_name: dict[str, list[tuple[str, Corpus]]] = {}
    for name, source, corpus in columns:
        by_name.setdefault(name, []).append((source, corpus))
    for corpora in by_name.values():
        check_same_meaning(corpora)


def warn_of_chunks(rows: Rows) -> None:
    """Warns, once for each corpus, if reading rows in no order decodes many times too much."""
    for part in lineage(rows):
        if not isinstance(part, SpanRows):
            continue
        corpus = part.corpora[0]
        column = corpus.streams["tokens"].column
        worst = max((each.array for each in column.parts), key=lambda a: min(a.unit, a.size))
        chunk = min(worst.unit, worst.size)
        row = sum(layout.length for layout in part.layouts if layout.corpus is corpus)
        if chunk >= max(8 * row, 1 << 15) and column not in _warned:
            _warned.add(column)
            remedy = "Rewrite it with `jaxlm-data convert`."
            least = chunk // (_MOST_WASTE * row)
            if blocks := advise_blocks(rows.shapes, least, best=4 * chunk // row):
                kind = "Windows and " if len(part) == ENDLESS else ""
                remedy += (
                    f" Or, unless a host reads only a few rows of each batch, use {kind}{blocks}"
                )
            warnings.warn(
                f"{worst.path} is stored in chunks of {chunk} values, so a full shuffle reads "
                f"about {chunk // row} times what it needs. {remedy}",
                stacklevel=2,
            )
