"""`Corpus`: the tokens of many files as one stream."""

import hashlib
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxlm_data import cache as caching
from jaxlm_data.compiled import Ints
from jaxlm_data.errors import INT32_MAX, INT32_MIN, token_id
from jaxlm_data.lazy import Lean, once
from jaxlm_data.order import hashing
from jaxlm_data.order.ranges import Ranges, parts_between, split_points, subset_ranges, within
from jaxlm_data.storage import documents
from jaxlm_data.storage.discover import Paths
from jaxlm_data.storage.gather import read
from jaxlm_data.storage.shard import Probe
from jaxlm_data.storage.store import MemoryStore, Store
from jaxlm_data.storage.streams import Stream

_SAMPLES, _SAMPLE_LENGTH = 64, 1024  # what a fingerprint reads; part of the state format


def as_int32(what: str, values: ArrayLike) -> NDArray[np.int32]:
    """Converts without changing any value, or raises."""
    array = np.asarray(values)
    if array.size and array.dtype != np.int32:
        if array.dtype.kind not in "iub":
            raise TypeError(f"{what} must hold integers, but its type is {array.dtype}.")
        if int(array.min()) < INT32_MIN or int(array.max()) > INT32_MAX:
            raise ValueError(f"{what} holds values that do not fit int32.")
    return array.astype(np.int32, copy=False)


def sample_starts(n: int, count: int, length: int) -> Ints:
    """Returns `count` spans' starts, spread over n > count * length places and fixed by n."""
    stride, numbers = n // count, np.arange(count)
    jitter = hashing.uniform(
        0, hashing.FINGERPRINT, np.full(count, n), numbers, stride - length + 1
    )
    starts = numbers * stride + jitter
    starts[0], starts[-1] = 0, n - length
    return starts


class Corpus(Lean):
    """The tokens of many files as one stream.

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
        dtype: Any = None,
        eos_id: int | None = None,
        bos_id: int | None = None,
        sort: bool = True,
        cache: caching.Folder = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if dtype is not None and np.dtype(dtype).kind not in "iu":
            raise ValueError(f"dtype must be an integer type such as 'uint16', not {dtype!r}.")
        marks = (
            documents.NO_ID if eos_id is None else token_id("eos_id", eos_id),
            documents.NO_ID if bos_id in (None, eos_id) else token_id("bos_id", bos_id),
        )
        folder = caching.absolute(cache)
        probe = Probe(key, None if dtype is None else np.dtype(dtype).str, cache=folder)
        self._view(Store(paths, probe, sort, storage_options), marks)
        kinds = {shard.documents is None: shard.path for shard in self._store.shards}
        if len(kinds) > 1 and not self.has_documents:
            warnings.warn(
                f"{kinds[False]} stores documents but {kinds[True]} does not, so the corpus has "
                "none. Pass eos_id= or bos_id= to find the others.",
                stacklevel=2,
            )

    def _view(
        self,
        store: Store | MemoryStore,
        marks: tuple[int, int] = (documents.NO_ID, documents.NO_ID),
        part: tuple["Corpus", Ranges] | None = None,
    ) -> "Corpus":
        self._store, self._marks = store, marks
        self._whole: Corpus | None
        self._ranges: Ranges
        self._whole, self._ranges = part or (None, ((0, store.columns["tokens"].size),))
        self._length = sum(stop - start for start, stop in self._ranges)
        stored = [shard.documents is not None for shard in store.shards]
        self._stored = all(stored)
        self._marked = not any(stored) or not self.has_documents  # tokens alone show each end
        return self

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
            parts = [as_int32(f"Document {i} of {name}", part) for i, part in enumerate(column)]
            if any(part.ndim != 1 for part in parts):
                raise ValueError(f"{name} must be a list of documents, each a flat list of ids.")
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
        return cls.__new__(cls)._view(MemoryStore(values, np.cumsum(lengths, dtype=np.int64)))

    @classmethod
    def _from_tokens(cls, tokens: NDArray[np.int32]) -> "Corpus":
        """Makes a corpus without documents in memory."""
        return cls.__new__(cls)._view(MemoryStore({"tokens": np.ascontiguousarray(tokens)}, None))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Any:
        return self.read("tokens", index)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 1 << 16):
            yield from self[start : start + (1 << 16)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        store = self._store
        where = self.fingerprint[:12] if store.identity is None else store.shards[0].path
        part = "" if self._whole is None else f", ranges={list(self._ranges)}"
        marks = zip(("eos_id", "bos_id"), self._marks, strict=True)
        ids = "".join(f", {name}={value}" for name, value in marks if value != documents.NO_ID)
        return f"Corpus({where!r}, files={len(store.shards)}, tokens={len(self)}{ids}{part})"

    def read(self, column: str, index: int | slice) -> Any:
        """Indexes one of `columns`, as `corpus[index]` does the tokens."""
        if column not in self._streams:
            raise ValueError(f"This corpus has no column {column!r}, only {self.columns}.")
        if not isinstance(index, slice):
            return read(self._streams[column], position_in(index, len(self), "tokens"), 1)[0]
        wanted = range(len(self))[index]
        low, high = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        return read(self._streams[column], low, high + 1 - low)[:: wanted.step]

    @property
    def columns(self) -> tuple[str, ...]:
        """The per-token columns: "tokens", and perhaps "labels" and "loss_mask"."""
        return tuple(self._store.columns)

    @property
    def files(self) -> list[str]:
        """The files, in order. Give them to `Corpus` to pin a folder as it is now."""
        return [shard.path for shard in self._store.shards]

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        """The manifest's record of the tokenizer, with the `folder` that it lies in."""
        return next(iter(self._tokenizers), None)

    @property
    def _tokenizers(self) -> list[dict[str, Any]]:
        listed = self._store.manifests.items()
        return [{**m["tokenizer"], "folder": folder} for folder, m in listed if "tokenizer" in m]

    @property
    def has_documents(self) -> bool:
        return self._stored or min(self._marks) != documents.NO_ID

    @property
    def num_documents(self) -> int | None:
        """How many documents there are, or None if the corpus knows of none."""
        return len(self._bounds) - 1 if self.has_documents else None

    def document(self, index: int) -> NDArray[np.int32]:
        self._need_documents("document()")
        index = position_in(index, len(self._bounds) - 1, "documents")
        return self[int(self._bounds[index]) : int(self._bounds[index + 1])]

    def subset(self, spec: str) -> "Corpus":
        """Keeps tokens [int(n * a), int(n * b)) of each range in "a-b,c-d"."""
        return self._part(subset_ranges(spec, len(self), "tokens"))

    def split(self, *weights: float) -> tuple["Corpus", ...]:
        """Cuts the corpus into shares of its tokens, at the nearest end of a document."""
        points = split_points(weights, len(self))
        if self.has_documents and len(self._bounds) > 2:
            inner = self._bounds[1:-1]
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

    @once
    def fingerprint(self) -> str:
        """A hash of the length and of sampled content. Paths, formats and shards play no part."""
        return caching.digest([len(self), self._content_digest, self._document_digest])

    def _part(self, ranges: Ranges) -> "Corpus":
        part = (self if self._whole is None else self._whole, within(self._ranges, ranges))
        return Corpus.__new__(Corpus)._view(self._store, self._marks, part)

    def _need_documents(self, purpose: str) -> None:
        if not self.has_documents:
            raise ValueError(
                f"{purpose} needs documents, but {self!r} has none. Pass eos_id= or bos_id= to "
                "Corpus."
            )

    def _read_spans(self, column: str, starts: Any, counts: Any) -> NDArray[np.int32]:
        return read(self._streams[column], starts, counts)

    @once
    def _streams(self) -> dict[str, Stream]:
        return {name: Stream(column, self._ranges) for name, column in self._store.columns.items()}

    def _cache_key(self, kind: str, **settings: Any) -> dict[str, Any] | None:
        """Describes something derived from this corpus. One in memory is never cached."""
        source = self._store.identity
        marks = None if self._stored else self._marks
        return source and dict(kind=kind, corpus=source, ranges=self._ranges, ids=marks, **settings)

    @once
    def _bounds(self) -> Ints:
        """Document bounds. A corpus without documents is one, but for its seams."""
        scans = self._whole is None and self.has_documents and not self._stored

        def ends() -> Iterable[Ints]:
            if self._whole is not None:
                return documents.ends_within(self._whole._bounds, self._ranges)
            return documents.ends_of(self._store, self._marks) if self.has_documents else ()

        return caching.cached(
            self._cache_key("documents"),
            lambda: documents.closed(ends(), len(self)),
            self._store.cache,
            optional=not scans,
        )["bounds"]

    def _sampled(self) -> tuple[Ints, int]:
        if len(self) <= _SAMPLES * _SAMPLE_LENGTH:
            return np.zeros(1, np.int64), len(self)
        return sample_starts(len(self), _SAMPLES, _SAMPLE_LENGTH), _SAMPLE_LENGTH

    @once
    def _content_digest(self) -> str:
        total = hashlib.sha256()
        for name, stream in sorted(self._streams.items()):
            total.update(name.encode() + read(stream, *self._sampled()).astype("<i4").tobytes())
        return total.hexdigest()[:16]

    @once
    def _document_digest(self) -> str:
        """Hashes the document ends inside the sampled spans, without ever scanning for them."""
        starts, length = self._sampled()
        if not self._marked:
            known, tokens = self._bounds, None
        else:
            known = np.cumsum([stop - start for start, stop in self._ranges])
            tokens = read(self._streams["tokens"], starts, length).reshape(len(starts), length)
        total = hashlib.sha256()
        for i, start in enumerate(starts):
            ends = known[slice(*np.searchsorted(known, [start + 1, start + length]))]
            if tokens is not None:
                ends = np.append(ends, start + documents.marked(tokens[i], *self._marks))
            total.update(np.unique(ends).astype("<i8").tobytes())
        return total.hexdigest()[:16]

    def _describe(self, with_documents: bool) -> dict[str, Any]:
        described = {"tokens": len(self), "content": self._content_digest}
        return described | {"documents": self._document_digest} if with_documents else described


def position_in(index: Any, count: int, unit: str) -> int:
    index = operator.index(index)
    if not -count <= index < count:
        raise IndexError(f"Index {index} is out of range for {count} {unit}.")
    return index % count
