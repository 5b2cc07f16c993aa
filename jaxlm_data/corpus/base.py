"""A corpus as a stream: reading it, what its manifests say, and what it is known by."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.checks import position_in
from jaxlm_data.corpus import fingerprint
from jaxlm_data.corpus.column import Stream, runs_between
from jaxlm_data.corpus.documents import NO_MARKERS
from jaxlm_data.corpus.gather import read
from jaxlm_data.corpus.views import View
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.ranges import Ranges


class BaseCorpus(PicklesWithoutCache):
    """Some columns of a store, through a view. `Corpus` opens the store, and makes the views.

    Attributes:
        arrays: The store's column behind each of the corpus's.
    """

    def __init__(self, view: View, arrays: dict[str, str]) -> None:
        self.view, self.arrays = view, arrays
        self.store, self.markers = view.opened.store, view.opened.markers
        self.stores_documents = view.opened.stores_documents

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
        return read(self.streams[column], np.array([low]), np.array([high + 1]))[:: wanted.step]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the per-token columns: "tokens", and perhaps "labels" and "loss_mask".

        >>> jd.Corpus.from_documents([[1, 2]], loss_mask=[[0, 1]]).columns
        ('tokens', 'loss_mask')
        """
        return tuple(self.arrays)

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
        """A dict that describes the tokenizer, if the corpus's manifest records one, as `prepare`
        does; otherwise None. Its "folder" is where that manifest lies. Of several folders'
        tokenizers, it is the one with the most tokens.

        >>> manifest = jd.prepare([{"text": "Hi"}, {"text": "you"}], "data", "bytes")
        >>> jd.Corpus("data").tokenizer["kind"]
        'bytes'
        """
        return max(self.tokenizers, key=lambda each: each["vocab_size"] or 0, default=None)

    @property
    def tokenizers(self) -> list[dict[str, Any]]:
        listed = () if "tokenizer" in self.store.ignore else self.store.manifests.items()
        return [{**m["tokenizer"], "folder": folder} for folder, m in listed if "tokenizer" in m]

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
    def bounds(self) -> Ints:
        """Document i is [bounds[i], bounds[i + 1]). Without documents, each range counts as one."""
        return self.view.bounds

    @property
    def has_stored_ends(self) -> bool:
        """Whether some documents end where the tokens on both sides do not show it."""
        stored = any(shard.documents is not None for shard in self.store.shards)
        stored = stored or self.markers.is_one_id
        return (stored and self.has_documents) or self.view.recipe is not None

    @cached_property
    def streams(self) -> dict[str, Stream]:
        columns, table = self.store.columns, self.view.table
        return {name: Stream(columns[array], table) for name, array in self.arrays.items()}

    @property
    def ranges(self) -> Ranges:
        """Where all its tokens lie in `whole`. After `shuffle`, that is a range a document."""
        return self.view.ranges if self.view.recipe is None else self.in_whole(0, len(self))

    def in_whole(self, start: int, stop: int) -> Ranges:
        """Returns where a range of these tokens lies in `whole`."""
        starts, stops = runs_between(self.view.table, start, stop)
        return tuple(zip(starts.tolist(), stops.tolist(), strict=True))

    def from_whole(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Returns the ranges of these tokens that show some ranges of `whole`, and nothing else.

        The ranges given and those returned are sorted, and neither empty nor overlapping.
        """
        if self.view is self.view.opened:
            return starts, stops
        return self.view.from_opened(starts, stops)

    def cache_key(self, kind: str, **settings: object) -> dict[str, Any] | None:
        """Describes something derived from this corpus. One in memory is never cached.

        The kind "corpus" names stored jobs, which must outlive a chmod, so it has no change times.
        """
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
        return cache.digest(list(self.describe().values()))

    def describe(self, with_documents: bool = True) -> dict[str, Any]:
        """Returns what a saved state knows this corpus by."""
        described = {"tokens": len(self), "content": self._content_digest}
        if with_documents:
            described["documents"] = self._document_digest
        if self.view.selection_digest is not None:
            described["selection"] = self.view.selection_digest
        if self._has_unsampled_changes(with_documents):
            described["honoured"] = list(self.honoured)
        return described

    @property
    def honoured(self) -> tuple[str, ...]:
        """What to give as `ignore=` to read the stored tokens without the columns and side files
        that change them. It is empty if none does."""
        return self.store.honoured

    def _has_unsampled_changes(self, with_documents: bool) -> bool:
        """Columns that change only a few records would else pass for none in a saved state.

        Removed padding always shows, in the number of tokens, and so does a mask that is new.
        """
        if not self.honoured or any(shard.padding for shard in self.store.shards):
            return False
        changes = self.store.changes(with_documents)
        places, _ = self.from_whole(changes, changes + 1)
        return bool(len(places)) and fingerprint.would_miss(places, len(self))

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
