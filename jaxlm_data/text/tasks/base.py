"""What a task is: it parses one record at a time, and encodes many documents at once.

The two steps are apart because a bad record must be reported with its place, or skipped alone,
while a tokenizer is fast only on a batch. Encoded documents lie end to end in one array for each
column, so a BOS or an EOS is added to all of them without a loop in Python.
"""

import datetime
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, Self

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.text.encoder import Counts, Encoder
from jaxlm_data.text.inputs.base import Record
from jaxlm_data.text.inputs.records import Document
from jaxlm_data.text.tokenizers.base import Ids, RawIds

WITH_MASK: tuple[str, ...] = ("tokens", "loss_mask")  # the columns of most tasks


class Encoded(NamedTuple):
    """Some documents, end to end."""

    columns: dict[str, Ids]
    lengths: Ints

    @classmethod
    def of(cls, tokens: Sequence[RawIds], **others: Sequence[RawIds]) -> "Encoded":
        columns = {"tokens": tokens} | others
        return cls({name: join_ids(arrays) for name, arrays in columns.items()}, lengths_of(tokens))

    def with_bos(self, bos: int | None, wanted: np.ndarray | bool = True) -> "Encoded":
        """Begins the documents that are `wanted` with an unscored token."""
        return self._insert(bos, np.cumsum(self.lengths) - self.lengths, wanted, 0)

    def with_missing_bos(self, bos: int | None) -> "Encoded":
        """As `with_bos`, for the documents that do not begin with it already."""
        return self if bos is None else self.with_bos(bos, self.firsts() != bos)

    def with_eos(
        self, eos: int | None, wanted: np.ndarray | bool = True, scored: Sequence[int] | int = 0
    ) -> "Encoded":
        """Ends the documents that are `wanted` with a token, whose mask is `scored`."""
        return self._insert(eos, np.cumsum(self.lengths), wanted, scored)

    def _insert(
        self,
        token: int | None,
        places: Ints,
        wanted: np.ndarray | bool,
        scored: Sequence[int] | int,
    ) -> "Encoded":
        if token is None:
            return self
        chosen = np.broadcast_to(wanted, len(places))
        values = {"tokens": token, "loss_mask": np.broadcast_to(scored, len(places))[chosen]}
        columns = {
            name: np.insert(column, places[chosen], values.get(name, 0))
            for name, column in self.columns.items()
        }
        return Encoded(columns, self.lengths + chosen)

    def _values_at(self, name: str, places: Ints) -> Ids:
        return np.where(self.lengths > 0, np.append(self.columns[name], 0)[places], -1)

    def firsts(self, name: str = "tokens") -> Ids:
        """Returns each document's first value, or -1 for an empty one."""
        return self._values_at(name, np.cumsum(self.lengths) - self.lengths)

    def lasts(self, name: str = "tokens") -> Ids:
        return self._values_at(name, np.cumsum(self.lengths) - 1)


class Task(Generic[Document]):
    """Makes one corpus. It is sent to the workers, so it must pickle.

    Attributes:
        is_complete: Whether its documents have their special tokens, and need no BOS or EOS.
        is_prompt: Whether its documents end where a model is to go on, with nothing scored.
        has_text: Whether it sees the text, and so counts its bytes.
    """

    columns: tuple[str, ...] = ("tokens",)
    is_complete = False
    is_prompt = False
    has_text = True

    def parse(self, record: Record) -> Document | None:
        """Returns a document, or None for an empty one, or raises `BadRecord`."""
        raise NotImplementedError

    def size(self, document: Document) -> int:
        """Returns about how many characters a document adds to a batch."""
        raise NotImplementedError

    def count(self, document: Document) -> int:
        """Returns how many documents of the corpus it makes, which is more for a packed record."""
        return 1

    def texts(self, document: Document) -> Iterable[str]:
        """Returns the text that a vocabulary must cover."""
        return ()

    def encode(self, documents: list[Document], encoder: Encoder, counts: Counts) -> Encoded:
        raise NotImplementedError

    @property
    def added_ids(self) -> Sequence[int]:
        """Ids that it adds, which may lie beyond the tokenizer's."""
        return ()

    def assets(self) -> dict[str, bytes]:
        """Returns the files to keep beside the corpus."""
        return {}

    def identity(self) -> dict[str, object]:
        """Returns what tells one job from another beyond its options, such as a template's text.

        A key that is an option's name replaces that option's value.
        """
        return {}

    @property
    def is_dated(self) -> bool:
        """Whether its tokens may depend on the date."""
        return False

    def with_date(self, time: datetime.datetime) -> Self:
        """Returns the task with the date to give a template, which a restart must not change."""
        return self


def join_ids(arrays: Sequence[RawIds]) -> Ids:
    return np.concatenate(arrays, dtype=np.int32, casting="unsafe")


def lengths_of(arrays: Sequence[RawIds]) -> Ints:
    return np.fromiter(map(len, arrays), np.int64, len(arrays))


def document_lengths(documents: Sequence[Sequence[object]], lengths: Ints) -> Ints:
    """Adds up the `lengths` of the passages or words of which each document is a list."""
    last_items = np.cumsum([len(document) for document in documents]) - 1
    return np.diff(np.cumsum(lengths)[last_items], prepend=0)
