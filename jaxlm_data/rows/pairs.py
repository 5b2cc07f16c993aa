"""`Pairs`: an encoder's input and a decoder's target, from two corpora."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Ints
from jaxlm_data.checks import integer, one_of, token_ids
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.documents import documents_meeting
from jaxlm_data.corpus.layout import Layout, Spans, checked_corpus
from jaxlm_data.reprs import call_text
from jaxlm_data.rows.base import Settings
from jaxlm_data.rows.records import KeptDocuments, files_of, placeholders, require_whole_documents
from jaxlm_data.rows.span_rows import LONGEST, SpanRows

_ENCODER = {name: f"encoder_{name}" for name in ("tokens", "mask", "segment_ids")}
_DECODER = {name: name for name in ("tokens", "targets", "mask", "segment_ids", "positions")}


class Pairs(SpanRows):
    """Rows for encoder-decoder models. Each holds a document of `inputs` for the encoder, and the
    document at the same index of `targets` for the decoder.

    The encoder's columns are `encoder_tokens`, `encoder_mask` and `encoder_segment_ids`. The
    decoder's text is its prefix, document and suffix: `tokens` is that text without its last id,
    `targets` is that text without its first, and `mask` is 1 where the target is in the document or
    the suffix. It also has `segment_ids` and `positions`. Truncation shortens only the documents,
    never a prefix or suffix.

    >>> inputs, targets = jd.Corpus.from_documents([[5, 6]]), jd.Corpus.from_documents([[7, 8]])
    >>> row = jd.Pairs(inputs, targets, 3, 4, target_prefix=[1], target_suffix=[2])[0]
    >>> row["encoder_tokens"].tolist(), row["tokens"].tolist(), row["targets"].tolist()
    ([5, 6, 0], [1, 7, 8, 0], [7, 8, 2, 0])

    Args:
        inputs: The encoder's documents.
        targets: The decoder's, just as many. A long one is truncated to its start.
        input_length: The encoder's sequence length, including its prefix and suffix.
        target_length: The decoder's sequence length.
        keep: Whether a long input is truncated to its "head" (start) or its "tail" (end).
        input_prefix: Ids before the input.
        input_suffix: Ids after it.
        target_prefix: Ids before the target. Give a start id, or its first token is not predicted.
        target_suffix: Ids after it, such as an EOS.
        pad_id: The token id of the padding.

    Raises:
        TypeError: `inputs` or `targets` is not a `Corpus`, or a number is not an integer.
        ValueError: A corpus has no documents, the two have different numbers of them or are
            views of different records, `keep` is invalid, or a prefix and suffix leave no room for
            the document.
    """

    def __init__(
        self,
        inputs: Corpus,
        targets: Corpus,
        input_length: int,
        target_length: int,
        *,
        keep: str = "head",
        input_prefix: Sequence[int] = (),
        input_suffix: Sequence[int] = (),
        target_prefix: Sequence[int] = (),
        target_suffix: Sequence[int] = (),
        pad_id: int = 0,
    ) -> None:
        encoder = Layout(
            checked_corpus("inputs", inputs),
            integer("input_length", input_length, 1, LONGEST),
            _ENCODER,
            prefix=token_ids("input_prefix", input_prefix),
            suffix=token_ids("input_suffix", input_suffix),
            pad_id=pad_id,
            loss_mask=False,
        )
        decoder = Layout(
            checked_corpus("targets", targets),
            integer("target_length", target_length, 1, LONGEST),
            _DECODER,
            prefix=token_ids("target_prefix", target_prefix),
            suffix=token_ids("target_suffix", target_suffix),
            pad_id=pad_id,
            joined=True,
        )
        self.layouts, self._keep = (encoder, decoder), one_of("keep", keep, "head", "tail")
        for side, layout in (("input", encoder), ("target", decoder)):
            layout.corpus.require_documents("Pairs")
            if layout.room < 1:
                raise ValueError(f"{side}_length leaves no room beside its prefix and suffix.")
        if inputs.num_documents != targets.num_documents:
            raise ValueError(
                f"Pairs needs as many inputs as targets, but there are {inputs.num_documents} and "
                f"{targets.num_documents} documents. Prepare both from the same records."
            )
        _check_same_records(inputs, targets)
        self.kept = KeptDocuments(np.union1d(placeholders(inputs), placeholders(targets)))
        self._length = inputs.view.count - len(self.kept.dropped)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return call_text(Pairs, *self.corpora, **self._options())

    def spans(self, indices: Ints, epochs: Ints) -> list[Spans]:
        sides, documents = [], self.kept.of_rows(indices)
        for layout, keep in zip(self.layouts, (self._keep, "head"), strict=True):
            start, stop = layout.corpus.document_bounds(documents)
            if keep == "head":
                sides.append(Spans(start, np.minimum(stop, start + layout.room)))
            else:
                sides.append(Spans(np.maximum(start, stop - layout.room), stop))
        return sides

    def rows_showing(self, corpus: Corpus, start: int, stop: int) -> Ints:
        return self.kept.rows_of(documents_meeting(corpus.bounds, start, stop))

    def _options(self) -> Settings:
        encoder, decoder = self.layouts
        return {
            "input_length": encoder.length,
            "target_length": decoder.length,
            "keep": self._keep,
            "input_prefix": list(encoder.prefix),
            "input_suffix": list(encoder.suffix),
            "target_prefix": list(decoder.prefix),
            "target_suffix": list(decoder.suffix),
            "pad_id": decoder.pad_id,
        }

    def settings(self) -> Settings:
        return {"kind": "Pairs", **self._options(), "rows": len(self)}

    def describe_data(self) -> Settings:
        # Empty documents leave no other mark.
        some = self.kept.of_rows(np.arange(65) * len(self) // 64)
        inputs, targets = (
            corpus.describe() | {"alignment": cache.digest(corpus.bounds[some].tolist())}
            for corpus in self.corpora
        )
        return {"inputs": inputs, "targets": targets}


def _check_same_records(inputs: Corpus, targets: Corpus) -> None:
    """To pair different documents of one corpus, or of two of different sizes, is no mistake."""
    same_count = inputs.whole.num_documents == targets.whole.num_documents
    has_views = inputs is not inputs.whole or targets is not targets.whole
    if not (has_views and same_count and files_of(inputs) != files_of(targets)):
        return
    for corpus in (inputs, targets):
        require_whole_documents(corpus, "Pairs")
    first, second = inputs.document_ids, targets.document_ids
    if len(differ := np.flatnonzero(first != second)):
        raise ValueError(
            f"These Pairs join different records, such as input {first[differ[0]]} and target "
            f"{second[differ[0]]}. Give both corpora the same select, drop or shuffle, and split "
            "the Pairs, not their corpora. To join them so on purpose, store each view with "
            "jd.write(view, folder), which numbers its documents anew."
        )
