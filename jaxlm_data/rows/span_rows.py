"""`SpanRows`: the contract for rows that are spans of a corpus."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.checks import integer
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.gather import Place, StoredColumn
from jaxlm_data.corpus.layout import COLUMNS, Layout, Spans
from jaxlm_data.lazy import cached_property
from jaxlm_data.rows.base import Contract, Rows, Settings
from jaxlm_data.rows.columns import Column, Columns
from jaxlm_data.rows.lineage import lineage

LONGEST = 1 << 24  # slots in a row

_LARGEST_KEPT_CHUNK = 12_000_000  # values: a block shuffle keeps about 80 chunks in 4 GiB
_warned: weakref.WeakSet[StoredColumn] = weakref.WeakSet()


class SpanRows(Contract):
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

    crosses_documents: ClassVar[bool] = True
    stores_padding: ClassVar[bool] = False
    row_columns: ClassVar[tuple[str, ...]] = ()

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

    def finish(self, batch: Batch, places: Ints) -> None:
        """May change these rows in place, once they are filled. They are `batch[name][places]`."""

    def places(self, index: int, epoch: int, slots: range) -> list[Place]:
        """Returns (file, start, stop) for the tokens in some slots of a row, for `trace`."""
        stops: dict[tuple[Corpus, int], int] = {}
        for layout, spans in sides_of(self, np.array([index]), np.array([epoch])):
            for _, start, stop in layout.shown(spans, slots):
                stops[layout.corpus, start] = max(stop, stops.get((layout.corpus, start), 0))
        runs = (corpus.streams["tokens"].places(at, stop) for (corpus, at), stop in stops.items())
        return list(dict.fromkeys(place for run in runs for place in run))

    def padding_share(self) -> float | None:
        """Returns the share of slots that is padding, for `plan`: by default, in 1,024 rows."""
        last = self.layouts[-1]
        if self.stores_padding or not len(self):
            return None
        some = np.unique([i * len(self) // 1024 for i in range(1024)])
        _, spans = sides_of(self, some, np.zeros_like(some))[-1]
        return float(1 - last.filled(spans, len(some)).mean() / last.length)

    @property
    def corpora(self) -> list[Corpus]:
        return [layout.corpus for layout in self.layouts]

    @cached_property
    def filled_columns(self) -> Columns:
        """The columns that the shared step gives, with those of the usual names first."""
        lengths = {name: side.length for side in self.layouts for name in side.names if name}
        names = sorted(lengths, key=lambda name: name not in COLUMNS)
        columns = {name: Column((lengths[name],)) for name in names}
        return columns | dict.fromkeys(self.row_columns, Column(()))

    def settings(self) -> Settings:
        return super().settings() | {"layouts": [layout.settings() for layout in self.layouts]}

    def settings_before(self, draws: int) -> Settings:
        settings = super().settings_before(draws) or {}
        if "data" in settings:
            raise ValueError(f"The settings of {type(self).__name__} may not use the key 'data'.")
        return settings | {"data": self.describe_data()}

    def describe_data(self) -> object:
        """Returns, as JSON, what a saved state knows the corpora by."""
        return [corpus.describe() for corpus in self.corpora]


def sides_of(rows: SpanRows, indices: Ints, epochs: Ints) -> list[tuple[Layout, Spans]]:
    """Returns each layout with its spans."""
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
            if chunk <= _LARGEST_KEPT_CHUNK:
                remedy = (
                    f"Use shuffle(seed, block={4 * chunk // row}), or rewrite it with "
                    "`jaxlm-data convert`."
                )
            warnings.warn(
                f"{worst.path} is stored in chunks of {chunk} values, so a full shuffle reads "
                f"about {chunk // row} times what it needs. {remedy}",
                stacklevel=2,
            )
