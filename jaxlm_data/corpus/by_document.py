"""A corpus as documents: their bounds, their numbers and their metadata."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import core
from jaxlm_data.arrays import Array, Int32s, Ints
from jaxlm_data.checks import as_int64, position_in
from jaxlm_data.corpus.base import BaseCorpus
from jaxlm_data.corpus.metadata import Metadata
from jaxlm_data.lazy import cached_property


class CorpusByDocument(BaseCorpus):
    """The part of `Corpus` that looks up documents.

    Attributes:
        viewed: What this view was made from, or None for the corpus as it was opened.
    """

    viewed: Self | None

    @property
    def num_documents(self) -> int | None:
        """How many documents there are, or None if the corpus knows of none."""
        return self.view.count if self.has_documents else None

    def document(self, index: int) -> Int32s:
        self.require_documents("document()")
        index = position_in(index, len(self.bounds) - 1, "documents")
        return self[int(self.bounds[index]) : int(self.bounds[index + 1])]

    def document_bounds(self, indices: ArrayLike) -> tuple[Ints, Ints]:
        """Returns where each of the given documents starts and stops.

        >>> jd.Corpus.from_documents([[1, 2, 3], [4, 5]]).document_bounds([1, 0])
        (array([3, 0]), array([5, 3]))
        """
        self.require_documents("document_bounds()")
        numbers = self._places(indices)
        return self.bounds[numbers], self.bounds[numbers + 1]

    def _places(self, indices: ArrayLike) -> Ints:
        numbers = as_int64("indices", indices)
        if not core.all_below(numbers, self.view.count):
            raise IndexError(f"Each index must be one of the {self.view.count} documents, from 0.")
        return numbers

    @property
    def document_lengths(self) -> Ints:
        """The number of tokens in each document, in this view's order.

        >>> jd.Corpus.from_documents([[1, 2, 3], [], [4, 5]]).document_lengths
        array([3, 0, 2])
        """
        self.require_documents("document_lengths")
        return np.diff(self.bounds)

    @property
    def document_ids(self) -> Ints:
        """The number that each document has in the corpus as it was opened, in this view's order.

        >>> jd.Corpus.from_documents([[1, 2, 3], [], [4, 5]]).drop([0]).document_ids
        array([1, 2])
        """
        self.require_documents("document_ids")
        return self.view.ids_of(np.arange(self.view.count))

    def ids_of(self, indices: ArrayLike) -> Ints:
        """Returns the numbers that some of its documents have in the corpus as it was opened."""
        self.require_documents("ids_of()")
        numbers = self._places(indices)
        return self.view.ids_of(numbers.ravel()).reshape(numbers.shape)

    def metadata(self, name: str) -> Array:
        """Returns a value for each document, in this view's order, that `prepare` was told to keep.

        Integers are int64, and other numbers float64, with NaN for a missing one. Strings, and
        whatever those types would change, are Python objects, with None for a missing one.

        >>> records = [{"text": "Hi", "score": 0.5}, {"text": "you", "score": 0.9}]
        >>> jd.tokenize(records, "bytes", keep=["score"]).select([1, 0]).metadata("score")
        array([0.9, 0.5])
        """
        return self.whole.stored_metadata.values(name).typed(self.document_ids)

    @property
    def metadata_names(self) -> tuple[str, ...]:
        """The names that `metadata` takes.

        >>> jd.tokenize([{"text": "Hi", "id": 7}], "bytes", keep=["id"]).metadata_names
        ('id',)
        """
        return self.whole.stored_metadata.names

    @cached_property
    def stored_metadata(self) -> Metadata:
        return Metadata(self.view.opened)

    @property
    def whole(self) -> Self:
        """The corpus as it was opened, of which this may be a view."""
        return self if self.viewed is None else self.viewed

    def require_documents(self, purpose: str) -> None:
        if not self.has_documents:
            raise ValueError(
                f"{purpose} needs documents, but {self!r} has none. Pass eos_id= or bos_id= to "
                "Corpus."
            )
