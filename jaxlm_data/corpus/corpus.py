"""`Corpus`: the tokens of many files as one stream, and views of it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxlm_data import cache as caching
from jaxlm_data.arrays import Int32s, Ints
from jaxlm_data.cache import Folder
from jaxlm_data.checks import Ignore, as_int32, ignored_names, integer, token_id
from jaxlm_data.corpus import documents, views
from jaxlm_data.corpus.base import BaseCorpus
from jaxlm_data.corpus.by_document import CorpusByDocument
from jaxlm_data.corpus.documents import NO_MARKERS, Markers
from jaxlm_data.corpus.search import occurrences
from jaxlm_data.corpus.store import MemoryStore, Store
from jaxlm_data.corpus.views import Cut, Opened, Selection, View
from jaxlm_data.corpus.vocabularies import check_same_meaning
from jaxlm_data.errors import DataError
from jaxlm_data.formats import npy
from jaxlm_data.formats.base import OpenOptions
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.finding import Paths, StorageOptions
from jaxlm_data.order.ranges import parts_between, split_points, subset_ranges
from jaxlm_data.reprs import brief, shortened


class Corpus(CorpusByDocument):
    """The tokens of one or many files as a single sequence, which is read in place and on demand.
    `len(corpus)` counts its tokens, and `corpus[start:stop]` reads some as an int32 array.

    Its documents are those that the files store, or else those that `eos_id` or `bos_id` marks.
    Columns beside the tokens, such as `attention_mask` and `labels`, are honoured or refused.
    `select`, `drop`, `shuffle`, `subset` and `split` return *views*: corpora over the same files
    that copy no tokens.

    >>> np.array([1, 2, 0, 3, 4, 5, 0], "uint16").tofile("tokens.bin")
    >>> corpus = jd.Corpus("tokens.bin", dtype="uint16", eos_id=0)
    >>> len(corpus), corpus.num_documents, corpus[3:6].tolist()
    (7, 2, [3, 4, 5])

    Args:
        paths: A file, folder, glob or URL, or a list of these. The format is detected.
        key: The dataset, feature or column of the tokens, if it is not the usual or only one.
        dtype: The integer type of the tokens in files without a header.
        eos_id: The id that ends a document, for files that store no document boundaries.
        bos_id: The id that begins a document, likewise. It may be the same as `eos_id`.
        ignore: Names of columns or files to pass over, which would else be honoured or refused.
        sort: Sorts all files as `pathlib.Path`s. False keeps a list's order.
        cache: The folder for indexes that are slow to build. By default it is `$JAXLM_DATA_CACHE`,
            or else `jaxlm_data` in the user's cache folder.
        storage_options: Passed to fsspec for URLs.

    Raises:
        TypeError: `paths` holds something other than paths, or an id is not an integer.
        ValueError: `dtype` is not an integer type.
        DataError: A file is missing or damaged, holds no tokens, or disagrees with the others in
            its columns, documents or tokenizer; or a column beside the tokens is not understood.
        ImportError: The format or the URL needs an extra that is not installed.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        key: str | None = None,
        dtype: DTypeLike | None = None,
        eos_id: int | None = None,
        bos_id: int | None = None,
        ignore: Ignore = None,
        sort: bool = True,
        cache: Folder = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if dtype is not None and np.dtype(dtype).kind not in "iu":
            raise ValueError(f"dtype must be an integer type such as 'uint16', not {dtype!r}.")
        markers = Markers(
            None if eos_id is None else token_id("eos_id", eos_id),
            None if bos_id is None else token_id("bos_id", bos_id),
        )
        code = None if dtype is None else np.dtype(dtype).str
        options = OpenOptions(
            key, code, cache=caching.absolute(cache), ignore=ignored_names(ignore)
        )
        store = Store(paths, options, sort, storage_options)
        self._open(store, markers)
        has_one_array = all(shard.format in ("flat", "megatron") for shard in store.shards)
        if has_one_array and key not in (None, "data", *npy.TOKENS):
            raise DataError(
                f"{store.shards[0].path} holds one array, so key={key!r} would choose nothing. "
                "Leave key out to read that array."
            )
        kinds = {shard.documents is None: shard.path for shard in self.store.shards}
        if len(kinds) > 1 and not self.has_documents:
            raise DataError(
                f"{kinds[False]} stores its documents but {kinds[True]} does not. Give the eos_id "
                "or bos_id that marks them there, or open each kind as a corpus of its own."
            )
        if self.stores_documents:
            documents.check_markers(store, markers)
        check_same_meaning([("", self)])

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
        """Makes a corpus in memory from token ids, with a list or array for each document.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5]])
        >>> len(corpus), corpus.num_documents, corpus[1:4].tolist()
        (5, 2, [2, 3, 4])

        Args:
            arrays: The token ids of each document.
            loss_mask: For each document, a 0 or 1 for each token: whether predicting it counts in
                the loss.
            labels: For each document, a target for each token. They replace next-token targets and
                are not shifted. A negative label has no loss. Labels that only repeat the ids, as
                Hugging Face's do, become a loss mask instead.

        Raises:
            TypeError: A document holds something other than integers, such as text.
            ValueError: A document is not flat, a value does not fit int32, `loss_mask` is not 0 or
                1, or it or `labels` does not match the documents' lengths.
        """
        return cls._of(documents.in_memory(arrays, labels, loss_mask))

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
        """Returns a view that keeps some documents, given by their indices or by a boolean mask.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4], [5, 6]])
        >>> corpus.select([2, 0, 2])[:].tolist()
        [5, 6, 1, 2, 3, 5, 6]
        >>> corpus.select(corpus.document_lengths > 1).document_ids
        array([0, 2])

        Args:
            which: Indices in this corpus, which are kept in the order given and may repeat; or a
                boolean for each document.

        Raises:
            TypeError: `which` is not a flat list or array of integers or booleans.
            ValueError: The corpus has no documents, an index is out of range, the mask has the
                wrong length, or nothing is kept.
        """
        self.require_documents("select()")
        return self._choosing(views.selected(which, self.view.count))

    def drop(self, which: ArrayLike) -> Corpus:
        """Returns a view that leaves out some documents, given by their indices or by a boolean
        mask.

        >>> jd.Corpus.from_documents([[1, 2, 3], [4], [5, 6]]).drop([1])[:].tolist()
        [1, 2, 3, 5, 6]

        Args:
            which: Indices in this corpus, or a boolean for each document that is true to drop it.

        Raises:
            TypeError: `which` is not a flat list or array of integers or booleans.
            ValueError: The corpus has no documents, an index is out of range, the mask has the
                wrong length, or nothing is left.
        """
        self.require_documents("drop()")
        return self._choosing(views.without(which, self.view.count))

    def shuffle(self, seed: int) -> Corpus:
        """Returns a view with the documents in a random order, so that windows join unrelated
        documents. The order is the same in every epoch.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4], [5, 6]])
        >>> corpus.shuffle(0)[:].tolist()
        [1, 2, 3, 5, 6, 4]

        Args:
            seed: A non-negative integer that decides the order.

        Raises:
            TypeError: `seed` is not an integer.
            ValueError: The corpus has no documents, or `seed` is negative.
        """
        self.require_documents("shuffle()")
        return self._choosing(views.Shuffled(self.view.count, integer("seed", seed)))

    def _choosing(self, choice: views.Choice) -> Corpus:
        return self if choice.changes_nothing() else self._through(Selection(self.view, choice))

    def find(self, ids: ArrayLike) -> Ints:
        """Returns every position at which a sequence of token ids begins, by scanning the whole
        corpus. Matches may overlap, and may cross documents.

        >>> jd.Corpus.from_documents([[7, 7, 7, 1], [7, 7]]).find([7, 7]).tolist()
        [0, 1, 4]

        Args:
            ids: The token ids to search for. To search for text, call `jd.find`.

        Raises:
            TypeError: `ids` holds something other than integers.
            ValueError: `ids` is a string, is empty or is not flat.
            DataError: A file cannot be read, or has changed.
        """
        if isinstance(ids, str) or (pattern := as_int32("ids", ids)).ndim != 1 or not len(pattern):
            raise ValueError(
                f"find needs a list of ids, not {ids!r:.40}. For text, call jd.find(batches, text)."
            )
        return occurrences(self.streams["tokens"], len(self), [pattern])[0]

    def subset(self, spec: str) -> Corpus:
        """Returns a view of the tokens in some fractional ranges, such as "0-0.9" for the first
        90%.

        A range may cut a document, and the end of each range then ends a document. `split` keeps
        documents whole.

        >>> jd.Corpus.from_documents([range(10)]).subset("0-0.2,0.5-0.7")[:].tolist()
        [0, 1, 5, 6]

        Args:
            spec: Ranges "start-stop" of fractions from 0 to 1, separated by commas. Each keeps the
                tokens from `int(len(corpus) * start)` up to, but not including, `int(len(corpus) *
                stop)`.

        Raises:
            TypeError: `spec` is not a string.
            ValueError: The ranges are malformed, overlap or hold no token.
        """
        return self._through(self.view.cut(subset_ranges(spec, len(self), "tokens")))

    def split(self, *weights: float) -> tuple[Corpus, ...]:
        """Splits the corpus into consecutive, disjoint views, such as a training and a validation
        set. If it has documents, each cut moves to the nearest document boundary.

        >>> train, valid = jd.Corpus.from_documents([[1, 2, 3], [4, 5, 6], [7, 8]]).split(4, 1)
        >>> train[:].tolist(), valid[:].tolist()
        ([1, 2, 3, 4, 5, 6], [7, 8])

        Args:
            *weights: The relative size of each part, in tokens.

        Raises:
            TypeError: A weight is not a number.
            ValueError: There are fewer than two weights, one is not positive, or a part would be
                empty.
        """
        points = split_points(weights, len(self))
        if self.has_documents and len(self.bounds) > 2:
            inner = self.bounds[1:-1]
            for i, point in enumerate(points[:-1]):
                after = int(np.searchsorted(inner, point))
                near = inner[max(after - 1, 0) : after + 1]
                points[i] = int(near[np.abs(near - point).argmin()])
        elif self.has_documents:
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
    """Makes a corpus of tokenized records, which lie end to end in columns known to be sound."""
    return Corpus._of(MemoryStore(columns, ends, metadata, has_placeholders=True))


def corpus_of_array(store: Store, name: str) -> Corpus:
    """Takes any stored array, flattened, as a corpus."""
    return Corpus._of(store, name)
