"""`Corpus`: the tokens of many files as one sequence, with its documents and its views.

This is the public face of the folder. A corpus is a *store* (the opened files, store.py) seen
through a *view* (which of their tokens it shows, views.py). The two together give a `Stream` for
each column, and gather.py reads from those. Opening must be quick for terabytes, so the documents,
the fingerprint and the view's tables are each worked out only when first asked for.
"""

from __future__ import annotations

import contextlib
import itertools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxlm_data import cache as caching
from jaxlm_data import core
from jaxlm_data.arrays import Array, Int32s, Ints
from jaxlm_data.cache import Folder
from jaxlm_data.checks import (
    Ignore,
    as_int32,
    as_int64,
    ignored_names,
    integer,
    one_of,
    position_in,
    token_id,
)
from jaxlm_data.corpus import choices, content, documents, fingerprint
from jaxlm_data.corpus.absent import NeedsMissingShard, lost_names
from jaxlm_data.corpus.document_hashes import HASHES
from jaxlm_data.corpus.documents import NO_MARKERS, Markers
from jaxlm_data.corpus.gather import Stream, read_range
from jaxlm_data.corpus.metadata import Metadata
from jaxlm_data.corpus.search import occurrences
from jaxlm_data.corpus.store import FileStore, KeptTokenizer, MemoryStore
from jaxlm_data.corpus.unread import Unread
from jaxlm_data.corpus.views import Choice, Cut, Opened, Selection, View, joint_key
from jaxlm_data.corpus.vocabularies import check_same_meaning
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.formats import npy
from jaxlm_data.formats.base import UNCOUNTED, OpenOptions
from jaxlm_data.formats.metadata import Value
from jaxlm_data.formats.registry import formats
from jaxlm_data.io.finding import Paths, StorageOptions
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.lazy_table import Table
from jaxlm_data.order.ranges import (
    Ranges,
    as_ranges,
    parts_between,
    runs_between,
    split_points,
    subset_ranges,
)
from jaxlm_data.reprs import brief


class Corpus(PicklesWithoutCache):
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
        ignore: Columns or files to pass over, which would otherwise be honoured or refused.
        lost: Shards of our folders to do without, by their file names or paths. Their documents
            stay as empty placeholders, so the others keep their numbers, and `subset` and `split`
            cut where they did.
        allow_missing: Keeps the place of each shard of ours that is missing and not `lost`, to work
            out what an earlier run read. Its tokens cannot be read.
        sort: Sorts all files as `pathlib.Path`s. False keeps a list's order.
        cache: The folder or URL for indexes that are slow to build. By default it is
            `$JAXLM_DATA_CACHE`, or else `jaxlm_data` in the user's cache folder.
        storage_options: Passed to fsspec for URLs.

    Raises:
        TypeError: `paths` holds something other than paths, or an id is not an integer.
        ValueError: `dtype` is not an integer type.
        DataError: A file is missing or damaged, holds no tokens, or disagrees with the others in
            its columns, documents or tokenizer; a column beside the tokens is not understood; or
            a name in `lost` does not mean just one shard of ours.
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
        lost: str | Sequence[str] | None = None,
        allow_missing: bool = False,
        sort: bool = True,
        cache: Folder = None,
        storage_options: StorageOptions = None,
    ) -> None:
        code = None if dtype is None else _integer_type(dtype)
        markers = Markers(
            None if eos_id is None else token_id("eos_id", eos_id),
            None if bos_id is None else token_id("bos_id", bos_id),
        )
        options = OpenOptions(
            key,
            code,
            cache=caching.absolute(cache),
            ignore=ignored_names(ignore),
            lost=lost_names(lost),
            allow_missing=bool(allow_missing),
        )
        store = FileStore(paths, options, sort, storage_options)
        self._set_view(Opened(store, markers))
        used = [formats()[name] for name in {shard.format for shard in store.shards}]
        if all(format.has_one_array for format in used) and key not in (None, "data", *npy.TOKENS):
            raise DataError(
                f"{store.shards[0].path} holds one array, so key={key!r} would choose nothing. "
                "Leave key out to read that array."
            )
        example = {shard.documents is not None: shard.path for shard in store.shards}
        if len(example) > 1 and not self.has_documents:
            raise DataError(
                f"{example[True]} stores its documents but {example[False]} does not. Give the "
                "eos_id or bos_id that marks them there, or open each kind as a corpus of its own."
            )
        for shard in store.shards if markers != NO_MARKERS else ():
            if shard.documents is None and shard.path in store.lost:
                raise DataError(
                    f"{shard.path} is lost, and its documents were marked by eos_id or bos_id and "
                    "never counted, so the later ones cannot keep their numbers. To number them "
                    "anew, give the other shards as a list, without lost."
                )
        if self.stores_documents and markers != NO_MARKERS:
            documents.check_markers(self.streams["tokens"], store, markers)
        check_same_meaning([("", self)])

    def _set_view(self, view: View, whole: Corpus | None = None) -> None:
        self.view, self._whole = view, whole
        self.store, self.markers = view.opened.store, view.opened.markers
        self.stores_documents = view.opened.stores_documents

    @classmethod
    def _from_view(cls, view: View, whole: Corpus | None = None) -> Corpus:
        corpus = cls.__new__(cls)
        corpus._set_view(view, whole)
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
        return cls._from_view(Opened(documents.store_in_memory(arrays, labels, loss_mask)))

    def __repr__(self) -> str:
        store, view = self.store, self.view
        if isinstance(view, Selection):
            return f"{self._through(view.parent)!r}.{view.choice!r}"
        if isinstance(view, Unread):
            return (
                f"{self._through(view.parent)!r}.unread(<{len(self)} tokens, {view.recipe!s:.12}>)"
            )
        if isinstance(view, Cut) and view.recipe is not None:
            return f"{self._through(view.parent)!r}.subset({brief(list(view.ranges))})"
        where = self.fingerprint[:12] if store.identity is None else store.shards[0].path
        part = "" if self._whole is None else f", ranges={brief(list(self.ranges))}"
        markers = zip(("eos_id", "bos_id"), self.markers, strict=True)
        ids = "".join(f", {name}={value}" for name, value in markers if value is not None)
        lost = f", lost={brief(list(map(posixpath.basename, store.lost)))}" if store.lost else ""
        return f"Corpus({where!r}, files={len(store.shards)}, tokens={len(self)}{ids}{lost}{part})"

    def __len__(self) -> int:
        return self.view.size

    def __getitem__(self, index: int | slice) -> Any:
        return self.read("tokens", index)

    def __iter__(self) -> Iterator[np.int32]:
        for start in range(0, len(self), 1 << 16):
            yield from self[start : start + (1 << 16)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def read(self, column: str, index: int | slice) -> Any:
        """Reads one value or a slice of a per-token column, as `corpus[index]` does for the tokens.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3]], loss_mask=[[0, 1, 1]])
        >>> corpus.read("loss_mask", slice(0, 2))
        array([0, 1], dtype=int32)

        Args:
            column: One of `columns`.
            index: A token's position, or a slice of positions.

        Raises:
            IndexError: The position is out of range.
            TypeError: `index` is neither an integer nor a slice.
            ValueError: The corpus has no such column.
            DataError: A file cannot be read, or has changed.
        """
        if column not in self.streams:
            raise ValueError(f"This corpus has no column {column!r}, only {self.columns}.")
        if not isinstance(index, slice):
            position = position_in(index, len(self), "tokens")
            return self.read(column, slice(position, position + 1))[0]
        wanted = range(len(self))[index]
        low, high = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        return read_range(self.streams[column], low, high + 1)[:: wanted.step]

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

    @cached_property
    def streams(self) -> dict[str, Stream]:
        """What `gather` reads, for each column."""
        columns, tables = self.view.opened.columns, (self.view.table, self.view.stored_table)
        return {name: Stream(column, *tables) for name, column in columns.items()}

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the per-token columns: "tokens", and perhaps "labels" and "loss_mask".

        >>> jd.Corpus.from_documents([[1, 2]], loss_mask=[[0, 1]]).columns
        ('tokens', 'loss_mask')
        """
        return tuple(self.view.opened.columns)

    @property
    def files(self) -> list[str]:
        """The paths of the data files, in order. Pass them to `Corpus` later to ignore files that
        have been added to the folder since.

        >>> import os
        >>> np.save("a.npy", [1, 2, 3])
        >>> [os.path.basename(path) for path in jd.Corpus("*.npy").files]
        ['a.npy']
        """
        return [shard.path for shard in self.store.shards]

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        """A dict that describes the tokenizer, if `prepare` or `tokenize` made the corpus;
        otherwise None. Its "folder" is where the manifest lies, or None in memory. Of several
        folders' tokenizers, it is the one with the most tokens. `load_tokenizer(corpus)` loads it.

        >>> manifest = jd.prepare([{"text": "Hi"}, {"text": "you"}], "data", "bytes")
        >>> jd.Corpus("data").tokenizer["kind"]
        'bytes'
        """
        return max(self.tokenizers, key=lambda each: each["vocab_size"] or 0, default=None)

    @property
    def tokenizers(self) -> list[dict[str, Any]]:
        """The tokenizer that each manifest records, as `tokenizer` describes it."""
        return self.store.tokenizers

    @property
    def text_bytes(self) -> int | None:
        """The size of the original text in UTF-8 bytes, for computing bits per byte. It is None
        unless the corpus is the whole of some folders that `prepare` wrote.

        >>> manifest = jd.prepare([{"text": "Hi"}, {"text": "you"}], "data", "bytes")
        >>> jd.Corpus("data").text_bytes
        5
        """
        manifests = self.store.manifests.values()
        if not manifests or not all(type(each.get("text_bytes")) is int for each in manifests):
            return None
        tokens = sum(each.get("tokens", 0) for each in manifests)
        homes = {posixpath.dirname(shard.path) for shard in self.store.shards}
        is_all = self.view.recipe is None and self.view.ranges == ((0, tokens),)
        is_whole = is_all and homes == self.store.manifests.keys()
        return sum(each["text_bytes"] for each in manifests) if is_whole else None

    @property
    def has_documents(self) -> bool:
        """Whether the corpus has document boundaries, from its files or from `eos_id` or `bos_id`.

        >>> np.save("a.npy", [1, 2, 0, 3])
        >>> jd.Corpus("a.npy").has_documents, jd.Corpus("a.npy", eos_id=0).has_documents
        (False, True)
        """
        return self.view.opened.has_documents

    @cached_property
    def bounds(self) -> Table:
        """Document i is [bounds[i], bounds[i + 1]). Without documents, each range counts as one."""
        return self.view.bounds

    @property
    def has_stored_ends(self) -> bool:
        """Whether some document ends cannot be told from the two tokens around them."""
        stored = any(shard.documents is not None for shard in self.store.shards)
        stored = stored or self.markers.is_one_id
        return (stored and self.has_documents) or self.view.recipe is not None

    @property
    def num_documents(self) -> int | None:
        """The number of documents, or None if the corpus has no document boundaries.

        >>> jd.Corpus.from_documents([[1, 2, 3], [4, 5]]).num_documents
        2
        """
        if self._whole is not None:
            self.view.require_ends()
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
        self.require_documents("document()", with_ends=False)
        (start,), (stop,) = self.document_bounds([position_in(index, self.view.count, "documents")])
        return self[int(start) : int(stop)]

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
        self.require_documents("document_bounds()", with_ends=False)
        indices = self._as_indices(indices)
        starts, stops = self.bounds[indices], self.bounds[indices + 1]
        if self.store.missing and self._whole is None:
            self.view.opened.require_ends_of(indices)
        return starts, stops

    def _as_indices(self, indices: ArrayLike) -> Ints:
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
        self.require_documents("document_ids", with_ends=False)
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
        self.require_documents("ids_of()", with_ends=False)
        indices = self._as_indices(indices)
        return self.view.ids_of(indices.ravel()).reshape(indices.shape)

    def metadata(self, name: str) -> Array:
        """Returns a metadata value for each document, from a field that `prepare` or `tokenize`
        kept with `keep=`.

        The values are in this view's order, to choose documents by. A batch's `index` does not
        count in that order, so give it to `metadata_of`, and never index this array with it.

        Integers are int64, and other numbers float64, with NaN for a missing one. Strings, lists,
        dicts, and whatever those types would change, are Python objects, with None for a missing
        one. If each list in the field has just one number, it is given as that number.

        >>> records = [{"text": "Hi", "score": 0.5}, {"text": "you", "score": 0.9}]
        >>> jd.tokenize(records, "bytes", keep=["score"]).select([1, 0]).metadata("score")
        array([0.9, 0.5])

        Args:
            name: One of `metadata_names`.

        Raises:
            ValueError: The corpus has no metadata of that name.
            DataError: A metadata file is missing or damaged.
        """
        return self.whole.stored_metadata.scalars(name).typed(self.document_ids)

    def metadata_of(self, index: ArrayLike) -> dict[str, Array]:
        """Returns all the kept fields of some documents, such as those in a batch's `index`, by
        name. It gives the same through any view, and reads only those documents' values.

        Each array has the shape of `index`, and a type as in `metadata`, but a list stays a list.

        >>> records = [{"text": "1+1", "gold": [2, "two"]}, {"text": "1+2", "gold": [3]}]
        >>> view = jd.tokenize(records, "bytes", keep=["gold"]).select([1, 0])
        >>> batch = jd.Batches(jd.Examples(view, 4), size=3)[0]
        >>> view.metadata_of(batch["index"])["gold"].tolist()
        [[3], [2, 'two'], None]

        Args:
            index: The documents' numbers in the corpus as it was opened, as a list or an array of
                NumPy or JAX. For -1, which marks a filler row, a value is 0 or False in an array
                of numbers, and otherwise None.

        Raises:
            IndexError: A number is out of range.
            TypeError: The numbers are not integers.
            ValueError: The corpus has no metadata, or other hosts hold a part of `index`.
            DataError: A metadata file is missing or damaged.
        """
        is_here = ("is_fully_addressable", "is_fully_replicated")  # of a jax.Array
        if not any(getattr(index, name, True) for name in is_here):
            raise ValueError(
                "index is sharded over several hosts. On each, give what "
                "multihost_utils.process_allgather(index, tiled=True) returns, or for its own rows "
                "the data of index.addressable_shards."
            )
        whole, numbers = self.whole, as_int64("index", index)
        if not whole.metadata_names:
            raise ValueError(
                f"{self!r} has no metadata. To store fields of the records, prepare them with keep."
            )
        is_real = numbers != -1
        ids, fields = whole._as_indices(numbers[is_real]), {}
        for name in whole.metadata_names:
            values = whole.stored_metadata.values(name).typed(ids)
            fields[name] = np.full(
                numbers.shape, None if values.dtype == object else 0, values.dtype
            )
            fields[name][is_real] = values
        return fields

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

    def require_documents(self, purpose: str, with_ends: bool = True) -> None:
        """Raises unless there are documents.

        Args:
            purpose: Names what needs them.
            with_ends: False if their numbers will do, which a missing shard does not hide in the
                corpus as it was opened.
        """
        if not self.has_documents:
            raise ValueError(
                f"{purpose} needs documents, but {self!r} has none. Pass eos_id= or bos_id= to "
                "Corpus."
            )
        if with_ends or self._whole is not None:
            self.view.require_ends()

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
        return self._select(choices.choose(self.view, which))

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
        return self._select(choices.choose_all_but(self.view, which))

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
        return self._select(choices.ShuffledChoice(self.view.count, integer("seed", seed)))

    def _select(self, choice: Choice) -> Corpus:
        return self if choice.changes_nothing() else self._through(Selection(self.view, choice))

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
        return self._through(self.view.part(subset_ranges(spec, self.view.former_size, "tokens")))

    def split(self, *weights: float, by: str = "position") -> tuple[Corpus, ...]:
        """Splits the corpus into disjoint views, such as a training and a validation set.

        By "position", the parts are consecutive, and each cut moves to the nearest end of a
        document, if there are any. So they move when the corpus grows. By "content", a hash of its
        tokens places each document, so it and its exact copies stay in one part of any corpus. That
        reads all the tokens, once for each cache.

        >>> train, valid = jd.Corpus.from_documents([[1, 2, 3], [4, 5, 6], [7, 8]]).split(4, 1)
        >>> train[:].tolist(), valid[:].tolist()
        ([1, 2, 3, 4, 5, 6], [7, 8])
        >>> corpus = jd.Corpus.from_documents([[1, 2], [3], [4, 5], [1, 2], [6]])
        >>> [part.document_ids.tolist() for part in corpus.split(1, 1, by="content")]
        [[0, 3], [1, 2, 4]]

        Args:
            *weights: The relative size of each part: in tokens, or by "content" as each document's
                chance of lying in it.
            by: "position" or "content".

        Raises:
            TypeError: A weight is not a number.
            ValueError: There are fewer than two weights, one is not positive, or a part would be
                empty; or `by` is invalid, or is "content" and the corpus has no documents.
            DataError: A file cannot be read, or has changed.
        """
        if one_of("by", by, "position", "content") == "content":
            return self._split_by_content(weights)
        *points, size = split_points(weights, self.view.former_size)
        cuts = self.view.nearest_ends(points) if self.has_documents else points
        if cuts is None:
            raise ValueError(
                f"split cuts between documents, so a part of {self!r}, which has one, would be "
                "empty. Check eos_id, or use subset()."
            )
        # Two cuts in one lost shard may meet, although the part between them was not empty.
        parts = parts_between([*cuts, size], repr(self), may_be_empty=bool(self.store.lost))
        return tuple(self._through(self.view.part(part, self.has_documents)) for part in parts)

    def _split_by_content(self, weights: Sequence[float]) -> tuple[Corpus, ...]:
        edges = [0, *split_points(weights, HASHES)]
        self.require_documents('split(by="content")')
        call, parts = f"split({', '.join(map(str, weights))}, by='content')", []
        for i, (low, high) in enumerate(itertools.pairwise(edges)):
            choice = choices.ContentChoice(self.view, range(low, high), f"{call}[{i}]")
            if not (choice.has_tokens or self.store.lost):
                raise ValueError(
                    f"Part {i} of the split of {self!r} is empty: the hash of none of its "
                    f"{self.view.count:,} documents falls in it. Raise its weight."
                )
            parts.append(self._select(choice))
        return tuple(parts)

    def _through(self, view: View) -> Corpus:
        """Returns the corpus that shows another view of the same store."""
        return self.whole if view is self.whole.view else Corpus._from_view(view, self.whole)

    @property
    def whole(self) -> Corpus:
        """The corpus as it was opened, before any `select`, `shuffle` or other view.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5]])
        >>> corpus.drop([0]).whole is corpus
        True
        """
        return self if self._whole is None else self._whole

    @property
    def ranges(self) -> Ranges:
        """Where all its tokens lie in `whole`. After `shuffle`, that is a range a document."""
        return self.view.ranges if self.view.recipe is None else self.in_whole(0, len(self))

    def in_whole(self, start: int, stop: int) -> Ranges:
        """Returns where a range of these tokens lies in `whole`."""
        return as_ranges(*runs_between(self.view.table, start, stop))

    def from_whole(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Returns the ranges of these tokens that show some ranges of `whole`, and nothing else.

        The ranges given and those returned are sorted, and neither empty nor overlapping.
        """
        if self.view is self.view.opened:
            return starts, stops
        return self.view.from_opened(starts, stops)

    def cache_key(self, kind: str, **settings: object) -> dict[str, Any] | None:
        """Describes something derived from this corpus. It is None for one in memory."""
        return self.view.cache_key(kind, **settings)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the corpus's length, of a sample of its content, and of any selection or order
        of its documents. It does not depend on paths, file formats or sharding.

        >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5]])
        >>> manifest = jd.write(corpus, "copy")
        >>> jd.Corpus("copy").fingerprint == corpus.fingerprint
        True
        """
        if self.store.missing:
            raise NeedsMissingShard(self.store.missing[0], "tokens")
        return digest(list(self.describe().values()))

    def describe(self, with_documents: bool = True) -> dict[str, Any]:
        """Returns what a saved state holds of this corpus, to recognise it on a resume.

        This and `describe_in_full` leave out whatever needs a missing shard.
        """
        described: dict[str, Any] = {"tokens": len(self)}
        with contextlib.suppress(NeedsMissingShard):
            described["content"] = self._content_digest
            if with_documents:
                self.view.require_ends()
                described["documents"] = self._document_digest
        if self.view.selection_digest is not None:
            described["selection"] = self.view.selection_digest
        if self._has_unsampled_changes(with_documents):
            described["honoured"] = list(self.honoured)
        return described

    def describe_in_full(self, columns: Sequence[str], with_ends: bool) -> dict[str, Any]:
        """Returns the rest of what a state holds: digests of all of some columns, where those are
        at hand, and counts by which a refusal can say what has changed.

        Args:
            with_ends: Adds digests of all the documents' ends, which may take a scan to find.
        """
        view, shards = self.view, self.store.shards
        described = {"shards": len(shards), "columns": sorted(self.columns)}
        if digests := content.column_digests(view, columns):
            described["content"] = digests
        if view is not view.opened and (digests := content.column_digests(view.opened, columns)):
            described["whole"] = {"tokens": view.opened.size, "content": digests}
        is_listed = all(posixpath.dirname(each.path) in self.store.manifests for each in shards)
        if is_listed and not content.listed_shards(self.store, "tokens"):
            # Manifests of version 1 have no digests of the values, to go by once a shard is gone.
            described["listing"] = self.store.listing
        if self.store.missing:
            described["missing"] = len(self.store.missing)
            try:
                if with_ends:
                    view.require_ends()
                    _ = self.bounds
            except NeedsMissingShard:
                with_ends = False
        stored = [UNCOUNTED if each.documents is None else each.documents for each in shards]
        if with_ends or view.recipe is not None:
            described["documents"] = view.count
        elif view is view.opened and UNCOUNTED not in stored:
            described["documents"] = sum(stored)
        if view.recipe is not None:  # a selection's own digest has every end
            described["recipe"] = view.recipe[:16]
        elif with_ends:
            described |= content.ends_digests(self.bounds, self.cache_key("ends"), self.store.cache)
        return described

    @property
    def honoured(self) -> tuple[str, ...]:
        """What to give as `ignore=` to read the stored tokens without the columns and side files
        that change them. It is empty if none does."""
        return self.store.honoured

    def _has_unsampled_changes(self, with_documents: bool) -> bool:
        """Whether `honoured` changes the data only where the fingerprint's sample does not look.

        A state must then name those columns, or it could not tell this corpus from one that ignores
        them. Removed padding always shows, in the number of tokens, and so does a mask that is new.
        """
        if not self.honoured or any(shard.padding for shard in self.store.shards):
            return False

        def build() -> caching.Pieces:
            changes = self.store.honoured_positions(with_documents)
            places, _ = self.from_whole(changes, changes + 1)
            yield "any", np.array([len(places) > 0 and fingerprint.would_miss(places, len(self))])

        view = self.view
        key = joint_key([view], view.opened.derived_size, "unsampled", documents=with_documents)
        return bool(caching.cached(key, build, self.store.cache)["any"][0])

    @cached_property
    def _content_digest(self) -> str:
        return fingerprint.content_digest(self.streams, len(self))

    @cached_property
    def _document_digest(self) -> str:
        tokens = self.streams["tokens"]
        if self.has_stored_ends:
            return fingerprint.document_digest(tokens, len(self), self.bounds, NO_MARKERS)
        range_ends = np.cumsum([stop - start for start, stop in self.ranges])
        return fingerprint.document_digest(tokens, len(self), range_ends, self.markers)

    def differs_from_marked_documents(self) -> bool:
        """Whether OLMo's list, or one id as both BOS and EOS, gives other documents than a plain
        cut at the ids. States of version 1 and 2 went by that cut, and hold only a sample of it.

        It scans the corpus, once for each cache, but only where either is in use.
        """
        opened = self.view.opened

        def build() -> caching.Pieces:
            plain = self.markers._replace(bos_id=None) if self.markers.is_one_id else self.markers
            ends = documents.ends_of(self.store, plain, listed=False)
            marked = np.concatenate(
                [bounds for _, bounds in documents.as_bounds(ends, opened.size)]
            )
            yield "differs", np.array([not np.array_equal(marked, opened.bounds)])

        is_listed = any(shard.documents == UNCOUNTED for shard in self.store.shards)
        if not (self.markers.is_one_id or (is_listed and self.markers != documents.NO_MARKERS)):
            return False
        key = opened.cache_key("marked", ids=self.markers)
        return bool(caching.cached(key, build, self.store.cache, optional=True)["differs"][0])


def corpus_of_tokens(tokens: Table) -> Corpus:
    """Makes a corpus without documents from a contiguous array."""
    return Corpus._from_view(Opened(MemoryStore({"tokens": tokens}, None)))


def corpus_in_memory(
    columns: dict[str, Int32s],
    ends: Ints,
    metadata: dict[str, list[Value]] | None = None,
    tokenizer: KeptTokenizer | None = None,
    holds_prompts: bool = False,
) -> Corpus:
    """Makes a corpus of tokenized records, which lie end to end in columns known to be sound."""
    store = MemoryStore(
        columns,
        ends,
        metadata,
        has_placeholders=True,
        tokenizer=tokenizer,
        holds_prompts=holds_prompts,
    )
    return Corpus._from_view(Opened(store))


def corpus_of_array(store: FileStore, name: str) -> Corpus:
    """Takes any stored array, flattened, as a corpus."""
    return Corpus._from_view(Opened(store, array=name))


def _integer_type(dtype: DTypeLike) -> str:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):  # NumPy parses "01," as Python
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype).str
    raise ValueError(f"dtype must be an integer type such as 'uint16', not {dtype!r:.60}.")
