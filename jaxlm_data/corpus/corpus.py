"""`Corpus`: the tokens of many files as one stream."""

import itertools
import posixpath
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxlm_data import cache as caching
from jaxlm_data import core
from jaxlm_data.arrays import Array, Int32s, Ints, count_up
from jaxlm_data.checks import as_int32, as_int64, position_in, token_id
from jaxlm_data.corpus import documents, fingerprint
from jaxlm_data.corpus import labels as labelling
from jaxlm_data.corpus.column import Stream
from jaxlm_data.corpus.documents import NO_MARKERS, Markers
from jaxlm_data.corpus.gather import read
from jaxlm_data.corpus.search import occurrences
from jaxlm_data.corpus.store import MemoryStore, Store
from jaxlm_data.formats.base import OpenOptions
from jaxlm_data.io.finding import Paths, StorageOptions
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.ranges import Ranges, parts_between, split_points, subset_ranges, within
from jaxlm_data.reprs import brief, shortened

_NO_ID = 1 << 40  # stands for a missing marker in the identities of stored jobs


class Corpus(PicklesWithoutCache):
    """The tokens of many files as one stream.

    >>> corpus = jd.Corpus.from_documents([[1, 2, 3], [4, 5]])
    >>> len(corpus), corpus.num_documents, corpus[1:4].tolist()
    (5, 2, [2, 3, 4])

    Args:
        paths: A file, folder, glob or URL, or a list of these. The files tell their format.
        key: The HDF5 dataset or ArrayRecord feature, if it is not the usual or only one.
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
        cache: caching.Folder = None,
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
        self._open(Store(paths, options, sort, storage_options), markers)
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
        self.store, self.markers = store, markers
        # The store's column behind each of the corpus's.
        self._arrays = {"tokens": array} if array else {name: name for name in store.columns}
        self._whole: Corpus | None = None  # what a subset was cut from
        self.ranges: Ranges = ((0, store.columns[self._arrays["tokens"]].size),)
        self.stores_documents = all(shard.documents is not None for shard in store.shards)

    @classmethod
    def _of(cls, store: Store | MemoryStore, array: str | None = None) -> "Corpus":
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
    ) -> "Corpus":
        """Makes a corpus in memory. `loss_mask` and `labels` have an array for each document."""
        values, lengths = {}, []
        for name, column in (("tokens", arrays), ("labels", labels), ("loss_mask", loss_mask)):
            if column is None:
                continue
            parts = documents.checked(name, column)
            if name == "tokens":
                lengths = [len(part) for part in parts]
            for i, (a, b) in enumerate(itertools.zip_longest(lengths, map(len, parts))):
                if a != b:
                    raise ValueError(
                        f"{name} needs one value for each token, but document {i} has {a} "
                        f"tokens and {b} values."
                    )
            values[name] = np.concatenate([np.empty(0, np.int32), *parts])
        if "loss_mask" in values and (values["loss_mask"] >> 1).any():
            raise ValueError("loss_mask must hold only 0 and 1.")
        store = MemoryStore(values, np.cumsum(lengths, dtype=np.int64))
        labelling.check("this corpus", store.columns)
        return cls._of(store)

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    def __getitem__(self, index: int | slice) -> Any:
        return self.read("tokens", index)

    def __iter__(self) -> Iterator[np.int32]:
        for start in range(0, len(self), 1 << 16):
            yield from self[start : start + (1 << 16)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    @shortened
    def __repr__(self) -> str:
        store = self.store
        where = self.fingerprint[:12] if store.identity is None else store.shards[0].path
        part = "" if self._whole is None else f", ranges={brief(list(self.ranges))}"
        markers = zip(("eos_id", "bos_id"), self.markers, strict=True)
        ids = "".join(f", {name}={value}" for name, value in markers if value is not None)
        return f"Corpus({where!r}, files={len(store.shards)}, tokens={len(self)}{ids}{part})"

    def read(self, column: str, index: int | slice) -> Any:
        """Indexes one of `columns`, as `corpus[index]` does the tokens."""
        if column not in self.streams:
            raise ValueError(f"This corpus has no column {column!r}, only {self.columns}.")
        if not isinstance(index, slice):
            position = position_in(index, len(self), "tokens")
            return self.read(column, slice(position, position + 1))[0]
        wanted = range(len(self))[index]
        low, high = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        return read(self.streams[column], np.array([low]), np.array([high + 1]))[:: wanted.step]

    @property
    def columns(self) -> tuple[str, ...]:
        """The per-token columns: "tokens", and perhaps "labels" and "loss_mask"."""
        return tuple(self._arrays)

    @property
    def files(self) -> list[str]:
        """The files, in order. Give them to `Corpus` to pin a folder as it is now."""
        return [shard.path for shard in self.store.shards]

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        """The manifest's record of the tokenizer, with the `folder` that it lies in."""
        return next(iter(self.tokenizers), None)

    @property
    def tokenizers(self) -> list[dict[str, Any]]:
        listed = self.store.manifests.items()
        return [{**m["tokenizer"], "folder": folder} for folder, m in listed if "tokenizer" in m]

    @property
    def text_bytes(self) -> int | None:
        """The size in UTF-8 of the text, if this is all of some folders that `prepare` wrote."""
        manifests = self.store.manifests.values()
        if not manifests or not all(type(each.get("text_bytes")) is int for each in manifests):
            return None
        tokens = sum(each.get("tokens", 0) for each in manifests)
        homes = {posixpath.dirname(shard.path) for shard in self.store.shards}
        is_whole = self.ranges == ((0, tokens),) and homes == self.store.manifests.keys()
        return sum(each["text_bytes"] for each in manifests) if is_whole else None

    @property
    def has_documents(self) -> bool:
        return self.stores_documents or self.markers != NO_MARKERS

    @property
    def num_documents(self) -> int | None:
        """How many documents there are, or None if the corpus knows of none."""
        return len(self.bounds) - 1 if self.has_documents else None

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
        numbers, bounds = as_int64("indices", indices), self.bounds
        if not core.all_below(numbers, len(bounds) - 1):
            raise IndexError(f"Each index must be one of the {len(bounds) - 1} documents, from 0.")
        return bounds[numbers], bounds[numbers + 1]

    @property
    def whole(self) -> "Corpus":
        """The corpus as it was opened, of which this may be a view."""
        return self if self._whole is None else self._whole

    def in_whole(self, start: int, stop: int) -> Ranges:
        """Returns where a range of these tokens lies in `whole`."""
        return within(self.ranges, [(start, stop)])

    def from_whole(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Returns the ranges of these tokens that show some ranges of `whole`, and nothing else.

        The ranges given and those returned are sorted, and neither empty nor overlapping.
        """
        if self._whole is None:
            return starts, stops
        firsts, lasts = np.array(self.ranges, np.int64).T
        shifts = np.cumsum(lasts - firsts) - lasts
        lows = stops.searchsorted(firsts, "right")
        counts = starts.searchsorted(lasts) - lows
        which, mine = count_up(lows, counts), np.arange(len(counts)).repeat(counts)
        return (
            np.maximum(starts[which], firsts[mine]) + shifts[mine],
            np.minimum(stops[which], lasts[mine]) + shifts[mine],
        )

    def ids_of(self, indices: Ints) -> Ints:
        """Returns the numbers that some of its documents have in the corpus as it was opened."""
        if self._whole is None:
            return indices
        ends = np.cumsum([stop - start for start, stop in self.ranges])
        shifts = np.array([stop for _, stop in self.ranges]) - ends
        starts = self.bounds[indices]
        starts = starts + shifts[np.minimum(ends.searchsorted(starts, "right"), len(ends) - 1)]
        return self._whole.bounds.searchsorted(starts, "right") - 1

    def find(self, ids: ArrayLike) -> Ints:
        """Returns the positions at which a run of tokens begins, by reading the whole corpus.

        >>> jd.Corpus.from_documents([[7, 7, 7, 1], [7, 7]]).find([7, 7]).tolist()
        [0, 1, 4]
        """
        if isinstance(ids, str) or (pattern := as_int32("ids", ids)).ndim != 1 or not len(pattern):
            raise ValueError(f"find needs a list of ids, not {ids!r:.40}. For text, call jd.find.")
        return occurrences(self.streams["tokens"], len(self), [pattern])[0]

    def subset(self, spec: str) -> "Corpus":
        """Keeps tokens [int(n * a), int(n * b)) of each range in "a-b,c-d"."""
        return self._part(subset_ranges(spec, len(self), "tokens"))

    def split(self, *weights: float) -> tuple["Corpus", ...]:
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
        return tuple(map(self._part, parts_between(points, repr(self))))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the length and of sampled content. Paths, formats and shards play no part."""
        return caching.digest([len(self), self._content_digest, self._document_digest])

    def _part(self, ranges: Ranges) -> "Corpus":
        part = Corpus.__new__(Corpus)
        part._open(self.store, self.markers)
        part._arrays, part.ranges = self._arrays, within(self.ranges, ranges)
        part._whole = self if self._whole is None else self._whole
        return part

    def require_documents(self, purpose: str) -> None:
        if not self.has_documents:
            raise ValueError(
                f"{purpose} needs documents, but {self!r} has none. Pass eos_id= or bos_id= to "
                "Corpus."
            )

    @cached_property
    def streams(self) -> dict[str, Stream]:
        columns = self.store.columns
        return {name: Stream(columns[array], self.ranges) for name, array in self._arrays.items()}

    def cache_key(self, kind: str, **settings: object) -> dict[str, Any] | None:
        """Describes something derived from this corpus. One in memory is never cached.

        The kind "corpus" names stored jobs, which must outlive a chmod, so it has no change times.
        """
        if self.store.identity is None:
            return None
        ids = [_NO_ID if marker is None else marker for marker in self.markers]
        key = {"kind": kind, "corpus": self.store.identity, "ranges": self.ranges}
        if kind != "corpus":
            key["content"] = self.store.content
        return key | {"ids": None if self.stores_documents else ids, **settings}

    @cached_property
    def bounds(self) -> Ints:
        """Document i is [bounds[i], bounds[i + 1]). Without documents, each range counts as one."""
        scans = self._whole is None and self.has_documents and not self.stores_documents

        def ends() -> Iterable[Ints]:
            if self._whole is not None:
                return documents.ends_within(self._whole.bounds, self.ranges)
            return documents.ends_of(self.store, self.markers) if self.has_documents else ()

        return caching.cached(
            self.cache_key("documents"),
            lambda: documents.closed(ends(), len(self)),
            self.store.cache,
            optional=not scans,
        )["bounds"]

    @property
    def has_stored_ends(self) -> bool:
        """Whether some documents end where the tokens alone do not show it."""
        stored = any(shard.documents is not None for shard in self.store.shards)
        return stored and self.has_documents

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

    def describe(self, with_documents: bool = True) -> dict[str, Any]:
        """Returns what a saved state knows this corpus by."""
        described = {"tokens": len(self), "content": self._content_digest}
        return described | {"documents": self._document_digest} if with_documents else described


def corpus_of_tokens(tokens: Int32s) -> Corpus:
    """Makes a corpus without documents in memory."""
    return Corpus._of(MemoryStore({"tokens": np.ascontiguousarray(tokens)}, None))


def corpus_in_memory(columns: dict[str, Int32s], ends: Ints) -> Corpus:
    """Makes a corpus of documents that lie end to end, from columns that are known to be sound."""
    return Corpus._of(MemoryStore(columns, ends))


def corpus_of_array(store: Store, name: str) -> Corpus:
    """Takes any stored array, flattened, as a corpus."""
    return Corpus._of(store, name)
