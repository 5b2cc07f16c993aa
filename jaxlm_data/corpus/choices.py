"""The choices of documents behind `select`, `drop`, `shuffle` and a split by content.

A choice among a billion documents may take no more of a host's memory than the list or the mask
that the user gave. So its indices come from arithmetic, or from a table in the cache.

Choices of the same indices have the same name however they were given, which is a hash of all those
indices. That is slow to work out, so it is in the cache too, under a hash of what was given.
"""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Ints, in_chunks
from jaxlm_data.corpus.views import FEW, Choice, View, joint_key
from jaxlm_data.lazy import PicklesWithoutCache, bare_copy, cached_property
from jaxlm_data.order import hashing

_AT_ONCE = 1 << 16  # documents, whose bits fill whole bytes
_MOST_SEARCHED = 1 << 15  # dropped documents: a search among more is slower than a table


def _index_type(total: int) -> str:
    return "<u4" if total <= 2**32 else "<i8"


class _Listed:
    """Some of a parent's `total` documents, in any order. Their name is a hash of their indices."""

    name: str
    count: int
    total: int

    def __repr__(self) -> str:
        return f"select(<{self.count} of {self.total} documents, {self.name[:12]}>)"


class ExplicitChoice(_Listed):
    """Indices that the user gave, which stay in memory."""

    def __init__(self, indices: Array, total: int) -> None:
        self._indices = indices.astype(_index_type(total), "C")  # always a copy
        self.count, self.total = len(indices), total
        self.name = hashlib.sha256(self._indices.data).hexdigest()[:32]

    def in_parent(self, indices: Ints) -> Ints:
        return self._indices[indices].astype(np.int64)

    def _rises(self) -> bool:
        return bool((self._indices[1:] > self._indices[:-1]).all())

    def changes_nothing(self) -> bool:
        return self.count == self.total and self._rises()

    def __reduce__(self) -> tuple[object, ...]:
        """Indices that only rise are pickled as a bit for each document, unless they are few."""
        if self.count < self.total // 1024 or not self._rises():
            return ExplicitChoice, (self._indices, self.total)
        return _from_bits, (_as_bits(self._indices, self.total), self.total)


def _as_bits(indices: Array, total: int) -> bytes:
    mask = np.zeros(total, bool)
    mask[indices] = True
    return _compress(np.packbits(mask))


def _compress(bits: Array) -> bytes:
    return zlib.compress(bits.data, 1)


def _from_bits(bits: bytes, total: int) -> ExplicitChoice:
    return ExplicitChoice(np.concatenate([some for _, some in _marked(bits, total)]), total)


class CachedChoice(_Listed, PicklesWithoutCache):
    """Indices that are found once for each cache.

    Args:
        key: Describes all that decides them, or is None to keep them in memory.
        find: Yields them in pieces called "indices", and any other tables to keep with them.
    """

    def __init__(
        self, parent: View, key: dict[str, Any] | None, find: Callable[[], cache.Pieces]
    ) -> None:
        self.total, self._folder = parent.count, parent.opened.store.cache
        self._key, self._find = key, find
        self.count, self.name, self._rises = cache.json_in(self.tables["facts"])

    def in_parent(self, indices: Ints) -> Ints:
        return self.tables["indices"][indices].astype(np.int64)

    def changes_nothing(self) -> bool:
        return self.count == self.total and self._rises

    @cached_property
    def tables(self) -> cache.Arrays:
        return cache.cached(self._key, bare_copy(self)._build, self._folder)

    def _build(self) -> cache.Pieces:
        digest, count, last, rises = hashlib.sha256(), 0, -1, True
        for name, piece in self._find():
            if name == "indices":
                rises = rises and bool((np.diff(piece, prepend=last) > 0).all())
                count, last = count + len(piece), int(piece[-1]) if len(piece) else last
                piece = piece.astype(_index_type(self.total), "C")
                digest.update(piece.data)
            yield name, piece
        yield "facts", cache.json_piece([count, digest.hexdigest()[:32], rises])


class ChoiceFromFiles(CachedChoice):
    """Its `find` reads files that a worker may not have, so a pickle holds what it found."""

    def __getstate__(self) -> dict[str, Any]:
        found = {name: table[:] for name, table in self.tables.items() if name != "facts"}
        bits = _as_bits(found.pop("indices"), self.total) if self._rises else None
        find = functools.partial(_found_before, found, bits, self.total)
        return super().__getstate__() | {"_find": find}


def _found_before(tables: dict[str, Array], bits: bytes | None, total: int) -> cache.Pieces:
    yield from tables.items()
    if bits is not None:
        yield from _marked(bits, total)


class _AllButFew(CachedChoice):
    """Needs no table but for its name, so it takes no room in the cache either."""

    def __init__(self, parent: View, key: dict[str, Any] | None, dropped: Ints) -> None:
        self._kept_before = dropped - np.arange(len(dropped))
        super().__init__(parent, key, functools.partial(_all_but, dropped, parent.count))

    def in_parent(self, indices: Ints) -> Ints:
        return indices + self._kept_before.searchsorted(indices, "right")

    def _build(self) -> cache.Pieces:
        return ((name, piece) for name, piece in super()._build() if name != "indices")


def _all_but(dropped: Ints, total: int) -> cache.Pieces:
    for indices in in_chunks(0, total, _AT_ONCE):
        low, high = dropped.searchsorted([indices[0], indices[-1] + 1])
        yield "indices", np.delete(indices, dropped[low:high] - indices[0])


def _marked(compressed: bytes, total: int) -> cache.Pieces:
    bits = np.frombuffer(zlib.decompress(compressed), np.uint8)
    for first in range(0, total, _AT_ONCE):
        mask = np.unpackbits(bits[first // 8 :], count=min(_AT_ONCE, total - first))
        yield "indices", first + np.flatnonzero(mask.view(bool))


class ShuffledChoice:
    """All of a parent's documents, in a seeded order that needs no table and may never change."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self._seed, self.name = count, seed, f"shuffle {seed}"

    def __repr__(self) -> str:
        return f"shuffle({self._seed})"

    def in_parent(self, indices: Ints) -> Ints:
        epochs = np.zeros_like(indices)
        return hashing.permute(indices, epochs, self.count, self._seed, hashing.DOCUMENTS)

    def changes_nothing(self) -> bool:
        return self.count < 2


class ContentChoice(PicklesWithoutCache):
    """The documents of a parent whose hashes lie in a range. Their indices are in the cache.

    A document that `subset` has cut goes by the hash of all of it. One that has lost a part with a
    shard no longer has its hash, and is in no range, since it may have been held out.
    """

    def __init__(self, parent: View, hashes: range, label: str) -> None:
        self._parent, self.hashes, self._label = parent, hashes, label
        self.name = f"content {hashes.start} {hashes.stop}"

    def __repr__(self) -> str:
        return self._label

    @property
    def count(self) -> int:
        return len(self._built["indices"])

    @property
    def has_tokens(self) -> bool:
        return bool(self._built["tokens"][0])

    def in_parent(self, indices: Ints) -> Ints:
        return self._built["indices"][indices].astype(np.int64)

    def changes_nothing(self) -> bool:
        return False

    @cached_property
    def _built(self) -> cache.Arrays:
        parent, build = self._parent, bare_copy(self)._build
        key = parent.cache_key("part", choice=self.name)
        return cache.cached(key, build, parent.opened.store.cache, optional=parent.count <= FEW)

    def _build(self) -> cache.Pieces:
        parent, opened, tokens = self._parent, self._parent.opened, 0
        dtype = _index_type(parent.count)
        left_out = opened.loss.cut_documents(opened.bounds)
        yield "indices", np.zeros(0, dtype)
        for indices in in_chunks(0, parent.count, _AT_ONCE):
            ids, starts, stops = parent.extents(indices)
            hashes = opened.hashes[ids].astype(np.int64)
            is_kept = (self.hashes.start <= hashes) & (hashes < self.hashes.stop)
            is_kept &= ~np.isin(ids, left_out)
            tokens += int((stops - starts)[is_kept].sum())
            yield "indices", indices[is_kept].astype(dtype)
        yield "tokens", np.array([tokens])


def choose(parent: View, which: ArrayLike) -> Choice:
    given = _as_indices_or_mask("select", which, parent.count)
    if not (given.any() if given.dtype == bool else len(given)):
        raise ValueError(
            f"select keeps none of the {parent.count} documents. Give it at least one."
        )
    if given.dtype == bool:
        return _by_bits(parent, np.packbits(given))
    return ExplicitChoice(given, parent.count)


def choose_all_but(parent: View, which: ArrayLike) -> Choice:
    given = _as_indices_or_mask("drop", which, parent.count)
    if given.dtype == bool and np.count_nonzero(given) > _MOST_SEARCHED:
        choice = _by_bits(parent, ~np.packbits(given))
    else:
        dropped = np.flatnonzero(given) if given.dtype == bool else np.sort(given).astype(np.int64)
        dropped = dropped[np.diff(dropped, prepend=-1) > 0]
        key = _key_of(parent, "dropped", dropped)
        if len(dropped) <= _MOST_SEARCHED:
            choice = _AllButFew(parent, key, dropped)
        else:
            choice = CachedChoice(parent, key, functools.partial(_all_but, dropped, parent.count))
    if not choice.count:
        raise ValueError(f"drop leaves none of the {parent.count} documents. Keep at least one.")
    return choice


def _by_bits(parent: View, bits: Array) -> CachedChoice:
    find = functools.partial(_marked, _compress(bits), parent.count)
    return CachedChoice(parent, _key_of(parent, "bits", bits), find)


def _key_of(parent: View, form: str, given: Array) -> dict[str, Any] | None:
    digest = hashlib.sha256(given.data).hexdigest()
    return joint_key([parent], parent.count, "choice", **{form: digest})


def _as_indices_or_mask(method: str, which: ArrayLike, total: int) -> Array:
    """Returns a mask over all the documents, or indices among them."""
    if np.ma.is_masked(which):
        raise ValueError(f"{method} got an array with masked entries. Call its filled() first.")
    given = np.asarray(which)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(
            f"{method} takes a flat list or array of document numbers, or a boolean mask, but got "
            f"{which!r:.60}. For one document, pass [number]; for a set, sorted(numbers)."
        )
    if given.dtype == bool:
        if len(given) != total:
            raise ValueError(
                f"A mask for {method} needs a value for each of the {total} documents, but has "
                f"{len(given)}. Make it from this view's document_lengths or metadata."
            )
        return given
    if not given.size:
        return given.astype(np.int64)
    for index in (int(given.min()), int(given.max())):
        if not 0 <= index < total:
            raise ValueError(
                f"{method} takes indices from 0 to {total - 1}, but got {index}. For numbers in "
                "the corpus as it was opened, pass np.isin(corpus.document_ids, numbers)."
            )
    return given
