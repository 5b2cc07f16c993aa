"""Tagging, as in named-entity recognition: a label for each word.

Words are encoded one by one, since only then is it known which token begins each.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxlm_data.text.encoder import Counts, Encoder
from jaxlm_data.text.fields import Fields, field
from jaxlm_data.text.inputs import tagging
from jaxlm_data.text.inputs.base import BadRecord, Record
from jaxlm_data.text.tasks.base import Encoded, Task, document_lengths, join_ids, lengths_of
from jaxlm_data.text.tokenizers.base import Unencodable


class Word(NamedTuple):
    text: str
    label: int


def read_tagged_words(fields: Fields, record: Record) -> tuple[list[str], list[tagging.TaggedSpan]]:
    words_name, spans_name = fields.names
    given = field(record, words_name)
    if not isinstance(given, list):
        raise BadRecord(f"{words_name!r} must be a list of words, but is {given!r:.40}.")
    words = [fields.clean(word, words_name) for word in given]
    if not all(word.strip() for word in words):
        raise BadRecord("a word is blank, so it has no piece to label.")
    return words, tagging.parse_spans(field(record, spans_name), len(words))


@dataclasses.dataclass(frozen=True)
class Tags(Task[list[Word]]):
    """A word's first piece has its label. The others have label 0, and no loss."""

    columns = ("tokens", "labels", "loss_mask")
    fields: Fields
    label_ids: Mapping[str, int]

    def parse(self, record: Record) -> list[Word] | None:
        words, spans = read_tagged_words(self.fields, record)
        labels = tagging.word_labels(spans, len(words), self.label_ids)
        return list(map(Word, words, labels)) or None

    def size(self, document: list[Word]) -> int:
        return sum(len(word.text) + 16 for word in document)

    def texts(self, document: list[Word]) -> Iterable[str]:
        return (f"{word.text} " for word in document)

    def encode(self, documents: list[list[Word]], encoder: Encoder, counts: Counts) -> Encoded:
        words = [word for document in documents for word in document]
        written = encoder.tokenizer.word_format.format
        pieces = encoder.encode_data([written(word.text) for word in words], counts)
        sizes = lengths_of(pieces)
        if not sizes.all():
            raise Unencodable(
                "a word has no pieces, so its label would be lost. Replace it with one that has, "
                "such as '-'."
            )
        tokens = join_ids(pieces)
        labels = np.zeros_like(tokens)
        labels[np.cumsum(sizes) - sizes] = [word.label for word in words]
        columns = {"tokens": tokens, "labels": labels, "loss_mask": np.sign(labels)}
        encoded = Encoded(columns, document_lengths(documents, sizes))
        return encoded.with_missing_bos(encoder.bos).with_eos(encoder.eos)

    def assets(self) -> dict[str, bytes]:
        return {"labels.json": json.dumps(self.label_ids, indent=1).encode()}
