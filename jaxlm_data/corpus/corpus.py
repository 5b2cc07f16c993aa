"""`Corpus`: the tokens of many files as one stream, and views of it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxlm_data import cache as caching
from jaxlm_data.arrays import Int32s, Ints
from jaxlm_data.cache import Folder
from jaxlm_data.checks import as_int32, integer, token_id
from jaxlm_data.corpus import choices, documents
from jaxlm_data.corpus import labels as labelling
from jaxlm_data.corpus.base import BaseCorpus
from jaxlm_data.corpus.by_document import CorpusByDocument
from jaxlm_data.corpus.documents import NO_MARKERS, Markers
from jaxlm_data.corpus.search import occurrences
from jaxlm_data.corpus.store import MemoryStore, Store
from jaxlm_data.corpus.views import Cut, Opened, Selection, View
from jaxlm_data.formats.base import OpenOptions
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.finding import Paths, StorageOptions
from jaxlm_data.order.ranges import parts_between, split_points, subset_ranges
from jaxlm_data.reprs import brief, shortened


class Corpus(CorpusByDocument):
    """The tokens of many files as one stream.

    >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5]])
    >>> len(corpus), corpus.num_documents, corpus[1:4].tolist()
    (5, 2, [2, 3, 4])

    Args:
        paths: A file, folder, glob or URL, or a list of these. The files tell their format.
        key: The dataset, feature or column of the tokens, if it is not the usual or only one.
        dtype: The type of the tokens in files without a header.
        eos_id: The id that ends a document, where the files store no documents.
        bos_id: The id that begins one, likewise.
        sort: Sorts all files as `pathlib.Path`s. False keeps a list's order.
        cache: The folder for what is slow to work out; by default the user's cache.
        storage_options: Passed to fsspec for URLs.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        key: str | None = None,
        dtype: DTypeLike | None = None,
        eos_id: int | None = None,
        bos_id: int | None = None,
        sort: bool = True,
        cache: Folder = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if dtype is not None and np.dtype(dtype).kind not in "iu":
            raise ValueError(f"dtype must be an integer type such as 'uint16', not {dtype!r}.")
        markers = Markers(
            None if eos_id is None else token_id("eos_id", eos_id),
            None if bos_id in (None, eos_id) else token_id("bos_id", bos_id),
        )
        code = None if dtype is None else np.dtype(dtype).str
        options = OpenOptions(key, code, cache=caching.absolute(cache))
        store = Store(paths, options, sort, storage_options)
        store.give_warnings()
        self._open(store, markers)
        kinds = {shard.documents is None: shard.path for shard in self.store.shards}
        if len(kinds) > 1 and not self.has_documents:
            warnings.warn(
                f"{kinds[False]} stores documents but {kinds[True]} does not, so the corpus has "
                "none. Pass eos_id= or bos_id= to find the others.",
                stacklevel=2,
            )
        labelling.check(self.store.shards[0].path, self.store.columns)

    def _open(
        self, store: Store | MemoryStore, markers: Markers = NO_MARKERS, array: str | None = None
    ) -> None:
        arrays = {"tokens": array} if array else {name: name for name in store.columns}
        super().__init__(Opened(store, markers, store.columns[arrays["tokens"]].size), arrays)
        self.viewed = None

    @classmethod
    def _of(cls, store: Store | MemoryStore, array: str | None = None) -> Corpus:
        corpus = cls.__new__(cls)
        corpus._open(store, array=array)
        return corpus

    @classmethod
    def from_documents(
        cls,
        arrays: Iterable[ArrayLike],
        *,
        loss_mask: Iterable[ArrayLike] | None = None,
        labels: Iterable[ArrayLike] | None = None,
    ) -> Corpus:
        """Makes a corpus in memory. `loss_mask` and `labels` have an array for each document."""
        store = documents.in_memory(arrays, labels, loss_mask)
        labelling.check("this corpus", store.columns)
        return cls._of(store)

    @shortened
    def __repr__(self) -> str:
        store, view = self.store, self.view
        if isinstance(view, Selection):
            return f"{self._through(view.parent)!r}.{view.choice!r}"
        if isinstance(view, Cut) and view.recipe is not None:
            return f"{self._through(view.parent)!r}.subset({brief(list(view.ranges))})"
        where = self.fingerprint[:12] if store.identity is None else store.shards[0].path
        part = "" if self.viewed is None else f", ranges={brief(list(self.ranges))}"
        markers = zip(("eos_id", "bos_id"), self.markers, strict=True)
        ids = "".join(f", {name}={value}" for name, value in markers if value is not None)
        return f"Corpus({where!r}, files={len(store.shards)}, tokens={len(self)}{ids}{part})"

    def select(self, which: ArrayLike) -> Corpus:
        """Keeps some documents: places in this view, in the order given, or a boolean mask.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4], [5, 6]])
        >>> corpus.select([2, 0, 2])[:].tolist()
        [5, 6, 1, 2, 3, 5, 6]
        >>> corpus.select(corpus.document_lengths > 1).document_ids
        array([0, 2])
        """
        self.require_documents("select()")
        return self._choosing(choices.selected(which, self.view.count))

    def drop(self, which: ArrayLike) -> Corpus:
        """Leaves out some documents: places in this view, or a boolean mask.

        >>> jd.Corpus.from_documents([[1, 2, 3], [4], [5, 6]]).drop([1])[:].tolist()
        [1, 2, 3, 5, 6]
        """
        self.require_documents("drop()")
        return self._choosing(choices.without(which, self.view.count))

    def shuffle(self, seed: int) -> Corpus:
        """Puts the documents in a seeded order, which is the same in every epoch and release.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4], [5, 6]])
        >>> sorted(corpus.shuffle(0).document_ids.tolist())
        [0, 1, 2]
        """
        self.require_documents("shuffle()")
        return self._choosing(choices.Shuffled(self.view.count, integer("seed", seed)))

    def _choosing(self, choice: choices.Choice) -> Corpus:
        return self if choice.changes_nothing() else self._through(Selection(self.view, choice))

    def find(self, ids: ArrayLike) -> Ints:
        """Returns the positions at which a run of tokens begins, by reading the whole corpus.

        >>> jd.Corpus.from_documents([[7, 7, 7, 1], [7, 7]]).find([7, 7]).tolist()
        [0, 1, 4]
        """
        if isinstance(ids, str) or (pattern := as_int32("ids", ids)).ndim != 1 or not len(pattern):
            raise ValueError(f"find needs a list of ids, not {ids!r:.40}. For text, call jd.find.")
        return occurrences(self.streams["tokens"], len(self), [pattern])[0]

    def subset(self, spec: str) -> Corpus:
        """Keeps tokens [int(n * a), int(n * b)) of each range in "a-b,c-d"."""
        return self._through(self.view.cut(subset_ranges(spec, len(self), "tokens")))

    def split(self, *weights: float) -> tuple[Corpus, ...]:
        """Cuts the corpus into shares of its tokens, at the nearest end of a document."""
        points = split_points(weights, len(self))
        if self.has_documents and len(self.bounds) > 2:
            inner = self.bounds[1:-1]
            for i, point in enumerate(points[:-1]):
                after = int(np.searchsorted(inner, point))
                near = inner[max(after - 1, 0) : after + 1]
                points[i] = int(near[np.abs(near - point).argmin()])
        elif self.has_documents and len(points) > 1:
            raise ValueError(
                f"split cuts between documents, so a part of {self!r}, which has one, would be "
                "empty. Check eos_id, or use subset()."
            )
        parts = parts_between(points, repr(self))
        return tuple(self._through(self.view.cut(part)) for part in parts)

    def _through(self, view: View) -> Corpus:
        if view is self.whole.view:
            return self.whole
        part = Corpus.__new__(Corpus)
        BaseCorpus.__init__(part, view, self.arrays)
        part.viewed = self.whole
        return part


def corpus_of_tokens(tokens: Int32s) -> Corpus:
    """Makes a corpus without documents in memory."""
    return Corpus._of(MemoryStore({"tokens": np.ascontiguousarray(tokens)}, None))


def corpus_in_memory(
    columns: dict[str, Int32s], ends: Ints, metadata: dict[str, list[Value]] | None = None
) -> Corpus:
    """Makes a corpus of documents that lie end to end, from columns that are known to be sound."""
    return Corpus._of(MemoryStore(columns, ends, metadata))


def corpus_of_array(store: Store, name: str) -> Corpus:
    """Takes any stored array, flattened, as a corpus."""
    return Corpus._of(store, name)
