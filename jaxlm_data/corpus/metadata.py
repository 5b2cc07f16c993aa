"""Per-document metadata: the fields that `prepare` and `tokenize` kept with `keep=`.

A field is stored as JSON beside each shard, and may hold any mix of numbers, strings and nulls.
Parsing that at every start would be slow, so each field is packed once into flat arrays that the
cache can map, and that give every value back exactly.
"""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.corpus.absent import NeedsMissingShard
from jaxlm_data.corpus.store import MemoryStore
from jaxlm_data.corpus.views import Opened
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, adding_remedy
from jaxlm_data.formats import manifest, metadata
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.files import file_at, require_file

_MISSING, _BOOL, _INT, _FLOAT, _TEXT, _LONG = range(6)  # a long integer is kept as its digits
_KINDS = {type(None): _MISSING, bool: _BOOL, int: _INT, float: _FLOAT, str: _TEXT}
_EXACT = 2**53  # a float holds every integer up to this


class _MetadataFile(NamedTuple):
    """What a manifest says of a shard's metadata file."""

    names: list[str]
    checksum: str


class Metadata:
    """The fields of an opened corpus. One that only some folders have is missing in the rest."""

    def __init__(self, opened: Opened) -> None:
        self._opened, self._loaded = opened, dict[str, Values]()
        store = opened.store
        self._memory = store.metadata if isinstance(store, MemoryStore) else {}
        everywhere = {
            f"{folder}/{name}": _MetadataFile(listed["metadata"], entry["sha256"])
            for folder, listed in store.manifests.items()
            if "metadata" in listed
            for name, entry in manifest.entries(listed).items()
        }
        self._files = [everywhere.get(shard.path + metadata.SUFFIX) for shard in store.shards]
        stored = (name for file in self._files if file for name in file.names)
        self.names = tuple(dict.fromkeys([*self._memory, *stored]))

    def identity(self) -> str:
        """A hash of all the metadata, by which a job that copies it is named."""
        return digest([self._memory, self._files])

    def values(self, name: str) -> Values:
        if name not in self.names:
            known = f"It has {list(self.names)}" if self.names else "It has none"
            raise ValueError(
                f"This corpus has no metadata {name!r}. {known}. To store a field of the records, "
                f"prepare them with keep=[{name!r}]."
            )
        if name not in self._loaded:
            key = self._opened.cache_key("metadata", name=name, files=digest(self._files))
            folder, bare = self._opened.store.cache, Metadata(self._opened)
            optional = not self._opened.store.listing  # see `Opened.bounds`
            arrays = cache.cached(key, lambda: _pack(bare._read(name)), folder, optional=optional)
            self._loaded[name] = Values(arrays)
        return self._loaded[name]

    def _read(self, name: str) -> Iterator[list[Value]]:
        if name in self._memory:
            yield self._memory[name]
            return
        store, total = self._opened.store, 0
        for shard, listed in zip(store.shards, self._files, strict=True):
            if shard.documents is None:
                raise DataError(
                    f"{shard.path} stores no documents, so the metadata of the other files cannot "
                    "be lined up with it. Open it as a corpus of its own, or convert it first."
                )
            if listed is None or name not in listed.names or shard.path in store.lost:
                total += (count := store.count_documents(shard))
                yield [None] * count
                continue
            total += shard.documents
            path, count = shard.path + metadata.SUFFIX, 0
            why = f"{posixpath.dirname(path)}/{manifest.NAME} lists it. Restore it."
            if shard.path in store.missing and not file_at(store.systems(path), path):
                raise NeedsMissingShard(shard.path, f"values of {name!r}")
            file = store.files.get(shard.path)
            with adding_remedy(file.last_resort if file else ""):
                file = require_file(store.systems(path), path, why)
                for values in metadata.read(file, name, listed.checksum):
                    count += len(values)
                    yield values
            if count != shard.documents:
                fault = f"it has {count} values of {name!r} for {shard.documents} documents"
                raise metadata.damage_error(path, fault)
        # The last document has no value if it ends in a shard that was not opened.
        yield [None] * (self._opened.count - total)


class Values:
    """One field of every document, in the arrays that `_pack` gives, read by document id."""

    def __init__(self, arrays: cache.Arrays) -> None:
        self._arrays = arrays

    def exact(self, ids: Ints) -> Array:
        """Returns Python objects, each just as it was stored."""
        kinds, numbers = self._arrays["kinds"][ids], self._arrays["numbers"][ids]
        values = np.full(len(ids), None, object)
        values[kinds == _BOOL] = numbers[kinds == _BOOL].astype(bool)
        values[kinds == _INT] = numbers[kinds == _INT]
        values[kinds == _FLOAT] = numbers[kinds == _FLOAT].view(np.float64)
        values[kinds == _TEXT] = np.array(self._texts(ids[kinds == _TEXT]), object)
        values[kinds == _LONG] = np.array(list(map(int, self._texts(ids[kinds == _LONG]))), object)
        return values

    def _texts(self, ids: Ints) -> list[str]:
        text, ends = self._arrays["text"], self._arrays["ends"]
        spans = zip(ends[ids].tolist(), ends[ids + 1].tolist(), strict=True)
        return [str(text[start:stop].data, "utf-8", "surrogatepass") for start, stop in spans]

    def typed(self, ids: Ints) -> Array:
        """Returns the plainest array that changes no value. All views get the same type."""
        kinds, numbers = self._arrays["kinds"][:], self._arrays["numbers"][:]
        present = {kind for kind in range(_LONG + 1) if (kinds == kind).any()}
        if present == {_INT}:
            return numbers[ids]
        if present == {_BOOL}:
            return numbers[ids].astype(bool)
        if not present <= {_MISSING, _INT, _FLOAT}:
            return self.exact(ids)
        integers = numbers[kinds == _INT]
        if ((integers < -_EXACT) | (integers > _EXACT)).any():
            return self.exact(ids)
        kinds, numbers = kinds[ids], numbers[ids]
        floats = np.where(kinds == _INT, numbers, numbers.view(np.float64))
        floats[kinds == _MISSING] = np.nan
        return floats


def _pack(batches: Iterable[list[Value]]) -> cache.Pieces:
    """Yields each value's kind, its number or its float's bits, and where its text ends."""
    at = 0
    yield "ends", np.zeros(1, np.int64)
    for batch in itertools.chain([[]], batches):
        values = np.array(batch, object)
        kinds = np.fromiter(map(_KINDS.__getitem__, map(type, batch)), np.uint8, len(batch))
        integers = np.flatnonzero(kinds == _INT)
        kinds[integers[(values[integers] < -(2**63)) | (values[integers] >= 2**63)]] = _LONG
        numbers, sizes = np.zeros((2, len(batch)), np.int64)
        is_whole, is_text = (kinds == _BOOL) | (kinds == _INT), kinds >= _TEXT
        numbers[is_whole] = values[is_whole]
        numbers.view(np.float64)[kinds == _FLOAT] = values[kinds == _FLOAT]
        texts = [str(value).encode(errors="surrogatepass") for value in values[is_text]]
        sizes[is_text] = list(map(len, texts))
        yield "kinds", kinds
        yield "numbers", numbers
        yield "ends", at + sizes.cumsum()
        yield "text", np.frombuffer(b"".join(texts), np.uint8)
        at += int(sizes.sum())
