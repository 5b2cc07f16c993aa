"""A corpus as documents: their bounds, their numbers and their metadata."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import cache, core
from jaxlm_data.arrays import Array, Int32s, Ints
from jaxlm_data.checks import as_int64, position_in
from jaxlm_data.corpus import documents
from jaxlm_data.corpus.base import BaseCorpus
from jaxlm_data.corpus.metadata import Metadata
from jaxlm_data.formats.base import UNCOUNTED
from jaxlm_data.lazy import cached_property


class CorpusByDocument(BaseCorpus):
    """The part of `Corpus` that looks up documents.

    Attributes:
        viewed: What this view was made from, or None for the corpus as it was opened.
    """

    viewed: Self | None

    @property
    def num_documents(self) -> int | None:
        """The number of documents, or None if the corpus has no document boundaries.

        >>> jd.Corpus.from_documents([[1, 2, 3], [4, 5]]).num_documents
        2
        """
        return self.view.count if self.has_documents else None

    def document(self, index: int) -> Int32s:
        """Reads the tokens of one document, as an int32 array.

        >>> jd.Corpus.from_documents([[1, 2, 3], [4, 5]]).document(1)
        array([4, 5], dtype=int32)

        Args:
            index: The document's index in this corpus. A negative one counts from the end.

        Raises:
            IndexError: `index` is out of range.
            ValueError: The corpus has no documents.
            DataError: A file cannot be read, or has changed.
        """
        self.require_documents("document()")
        index = position_in(index, len(self.bounds) - 1, "documents")
        return self[int(self.bounds[index]) : int(self.bounds[index + 1])]

    def document_bounds(self, indices: ArrayLike) -> tuple[Ints, Ints]:
        """Returns two arrays of token positions: where each of the given documents starts, and
        where it stops (exclusive).

        >>> jd.Corpus.from_documents([[1, 2, 3], [4, 5]]).document_bounds([1, 0])
        (array([3, 0]), array([5, 3]))

        Args:
            indices: The documents' indices in this corpus.

        Raises:
            IndexError: An index is negative or out of range.
            TypeError: The indices are not integers.
            ValueError: The corpus has no documents.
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
        """The number of tokens in each document, as an array.

        >>> jd.Corpus.from_documents([[1, 2, 3], [], [4, 5]]).document_lengths
        array([3, 0, 2])

        Raises:
            ValueError: The corpus has no documents.
        """
        self.require_documents("document_lengths")
        return np.diff(self.bounds)

    @property
    def document_ids(self) -> Ints:
        """The number of each document: its index in the corpus as it was opened, before any
        `select`, `shuffle` or other view.

        >>> jd.Corpus.from_documents([[1, 2, 3], [], [4, 5]]).drop([0]).document_ids
        array([1, 2])

        Raises:
            ValueError: The corpus has no documents.
        """
        self.require_documents("document_ids")
        return self.view.ids_of(np.arange(self.view.count))

    def ids_of(self, indices: ArrayLike) -> Ints:
        """Returns the numbers that some documents of this view have in the corpus as it was opened.
        It is `document_ids[indices]`, without building that whole array.

        >>> jd.Corpus.from_documents([[1], [2], [3]]).select([2, 0]).ids_of([0])
        array([2])

        Args:
            indices: The documents' indices in this corpus.

        Raises:
            IndexError: An index is negative or out of range.
            TypeError: The indices are not integers.
            ValueError: The corpus has no documents.
        """
        self.require_documents("ids_of()")
        numbers = self._places(indices)
        return self.view.ids_of(numbers.ravel()).reshape(numbers.shape)

    def metadata(self, name: str) -> Array:
        """Returns a metadata value for each document, from a field that `prepare` or `tokenize`
        kept with `keep=`.

        Integers are int64, and other numbers float64, with NaN for a missing one. Strings, and
        whatever those types would change, are Python objects, with None for a missing one.

        >>> records = [{"text": "Hi", "score": 0.5}, {"text": "you", "score": 0.9}]
        >>> jd.tokenize(records, "bytes", keep=["score"]).select([1, 0]).metadata("score")
        array([0.9, 0.5])

        Args:
            name: One of `metadata_names`.

        Raises:
            ValueError: The corpus has no metadata of that name.
            DataError: A metadata file is missing or damaged.
        """
        return self.whole.stored_metadata.values(name).typed(self.document_ids)

    @property
    def metadata_names(self) -> tuple[str, ...]:
        """The names of the per-document fields that `metadata` can return.

        >>> jd.tokenize([{"text": "Hi", "id": 7}], "bytes", keep=["id"]).metadata_names
        ('id',)
        """
        return self.whole.stored_metadata.names

    @cached_property
    def stored_metadata(self) -> Metadata:
        return Metadata(self.view.opened)

    @property
    def whole(self) -> Self:
        """The corpus as it was opened, before any `select`, `shuffle` or other view.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5]])
        >>> corpus.drop([0]).whole is corpus
        True
        """
        return self if self.viewed is None else self.viewed

    def require_documents(self, purpose: str) -> None:
        if not self.has_documents:
            raise ValueError(
                f"{purpose} needs documents, but {self!r} has none. Pass eos_id= or bos_id= to "
                "Corpus."
            )

    def differs_from_marked_documents(self) -> bool:
        """Whether OLMo's list, or one id as both BOS and EOS, gives other documents than a plain
        cut at the ids. States of version 1 and 2 went by that cut, and hold only a sample of it.

        It scans the corpus, once for each cache, but only where either is in use.
        """
        opened = self.view.opened

        def build() -> cache.Pieces:
            plain = self.markers._replace(bos_id=None) if self.markers.is_one_id else self.markers
            ends = documents.ends_of(self.store, plain, listed=False)
            marked = np.concatenate([bounds for _, bounds in documents.closed(ends, opened.size)])
            yield "differs", np.array([not np.array_equal(marked, opened.bounds)])

        is_listed = any(shard.documents == UNCOUNTED for shard in self.store.shards)
        if not (self.markers.is_one_id or (is_listed and self.markers != documents.NO_MARKERS)):
            return False
        key = opened.cache_key("marked", markers=self.markers)
        return bool(cache.cached(key, build, self.store.cache, optional=True)["differs"][0])
