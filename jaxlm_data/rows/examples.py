"""`Examples`: one document a row, in order."""

from __future__ import annotations

import copy
import dataclasses

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Batch, Ints
from jaxlm_data.checks import INT32_MAX, one_of
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.documents import documents_meeting
from jaxlm_data.corpus.layout import Spans
from jaxlm_data.reprs import call_text
from jaxlm_data.rows.base import Settings
from jaxlm_data.rows.records import KeptDocuments, placeholders, require_whole_documents
from jaxlm_data.rows.span_rows import SpanRows


@dataclasses.dataclass(frozen=True)
class ExampleStats:
    """What the rows hold, and what `long` left out."""

    documents: int  # in the corpus
    rows: int
    real_slots: int
    padding_slots: int
    dropped_long_documents: int
    dropped_long_tokens: int
    truncated_documents: int
    truncated_tokens: int


class Examples(SpanRows):
    """Rows that each hold one document, padded to a fixed length and in the corpus's order. It
    suits fine-tuning and evaluation without packing.

    The columns are `tokens`, `targets`, `mask`, `segment_ids`, `positions` and `index`, which is
    the document's number in the corpus as it was opened. For a corpus from `prepare` or
    `tokenize`, that is its record's number, and a record that was left out gets no row.

    >>> corpus = jd.Corpus.from_documents([[1, 2, 3, 4, 5, 6], [7, 8, 9]])
    >>> rows = jd.Examples(corpus, 4, long="drop", pad="left")
    >>> rows[0]["tokens"].tolist(), int(rows[0]["index"]), rows.stats.dropped_long_documents
    ([0, 0, 7, 8], 1, 1)

    Args:
        corpus: A corpus that has documents.
        length: The sequence length. With next-token targets, a document takes one position fewer
            than it has tokens, since its last token is only a target.
        long: What to do with a document that does not fit: "truncate" keeps its start, and "drop"
            leaves it out. With None, it is an error.
        pad: Whether the padding is on the "right" or the "left".
        targets: Whether to give a `targets` column: the next tokens, or the corpus's labels.
        pad_id: The token id of the padding.

    Attributes:
        stats: Counts of the rows, the padding, and what was dropped or truncated.

    Raises:
        TypeError: `corpus` is not a `Corpus`, or a number is not an integer.
        ValueError: The corpus has no documents, an option is invalid, or a document is too long and
            `long` is None.
    """

    crosses_documents = False
    row_columns = ("index",)

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        *,
        long: str | None = None,
        pad: str = "right",
        targets: bool = True,
        pad_id: int = 0,
    ) -> None:
        super().__init__(corpus, length, targets=targets, segments=True, pad=pad, pad_id=pad_id)
        corpus.require_documents("Examples")
        if len(corpus.bounds) > INT32_MAX:
            raise ValueError("Examples takes fewer than 2^31 documents. Split the corpus, and mix.")
        one_of("long", long, None, "truncate", "drop")
        self._options = {"length": self.length, "long": long, "pad": pad, "targets": bool(targets)}
        self._options["pad_id"] = self.layouts[0].pad_id
        sizes = np.diff(corpus.bounds)
        too_long = np.flatnonzero(sizes > self.length + self.shift)
        if len(too_long) and long is None:
            raise ValueError(
                f"{len(too_long):,} documents do not fit in {length} slots, such as number "
                f"{corpus.ids_of(too_long[:1])[0]}. Choose long='truncate' or 'drop', or a length "
                f"of at least {sizes.max() - self.shift}."
            )
        if "loss_mask" in corpus.columns:  # a cut would part an answer from its prompt
            require_whole_documents(corpus, "Examples")
        empty = placeholders(corpus)
        self._num_placeholders = len(empty)
        self._drop(np.union1d(too_long if long == "drop" else NO_INTS, empty))

    def _drop(self, documents: Ints) -> None:
        self.kept = KeptDocuments(documents)
        sizes = np.diff(self.corpus.bounds)
        slots = np.maximum(np.delete(sizes, documents) - self.shift, 0)
        excess = slots[slots > self.length] - self.length
        real = int(slots.sum() - excess.sum())
        self.stats = ExampleStats(
            documents=len(sizes),
            rows=len(slots),
            real_slots=real,
            padding_slots=len(slots) * self.length - real,
            dropped_long_documents=len(documents) - self._num_placeholders,
            dropped_long_tokens=int(sizes[documents].sum()),
            truncated_documents=len(excess),
            truncated_tokens=int(excess.sum()),
        )

    def also_dropping(self, documents: Ints) -> Examples:
        """Returns these rows without some more documents, as `Zip` needs to keep sides together."""
        fewer = copy.copy(self)
        fewer._drop(np.union1d(self.kept.dropped, documents))
        return fewer

    def __len__(self) -> int:
        return self.stats.rows

    def __repr__(self) -> str:
        return call_text(Examples, self.corpus, **self._options)

    def spans(self, indices: Ints, epochs: Ints) -> Spans:
        start, stop = self.corpus.document_bounds(self.kept.of_rows(indices))
        return Spans(start, np.minimum(stop, start + self.length + self.shift))

    def rows_showing(self, corpus: Corpus, start: int, stop: int) -> Ints:
        return self.kept.rows_of(documents_meeting(corpus.bounds, start, stop))

    def row_values(self, indices: Ints, epochs: Ints) -> Batch:
        return {"index": self.corpus.view.ids_of(self.kept.of_rows(indices))}

    def filler(self) -> dict[str, int]:
        return super().filler() | {"index": -1}

    def settings(self) -> Settings:
        dropped = cache.digest(self.kept.dropped.tolist())
        return {"kind": "Examples", **self._options, "rows": len(self), "dropped": dropped}

    def padding_share(self) -> float:
        return self.stats.padding_slots / max(1, len(self) * self.length)
