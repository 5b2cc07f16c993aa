"""The metadata of an opened corpus: which names it has, and their values."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from jaxlm_data import cache
from jaxlm_data.corpus.store import MemoryStore
from jaxlm_data.corpus.values import Values, packed
from jaxlm_data.corpus.views import Opened
from jaxlm_data.errors import DataError
from jaxlm_data.formats import manifest, metadata
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.files import existing


class _Listed(NamedTuple):
    """What a manifest says of a shard's metadata file."""

    names: list[str]
    checksum: str


class Metadata:
    """Where only some of the folders have a name, it is missing for the others' documents."""

    def __init__(self, opened: Opened) -> None:
        self._opened, self._loaded = opened, dict[str, Values]()
        store = opened.store
        self._memory = store.metadata if isinstance(store, MemoryStore) else {}
        everywhere = {
            f"{folder}/{name}": _Listed(listed["metadata"], checksum)
            for folder, listed in store.manifests.items()
            if "metadata" in listed
            for name, (_, checksum) in manifest.files(listed).items()
        }
        self._files = [everywhere.get(shard.path + metadata.SUFFIX) for shard in store.shards]
        stored = (name for file in self._files if file for name in file.names)
        self.names = tuple(dict.fromkeys([*self._memory, *stored]))

    def identity(self) -> str:
        return cache.digest([self._memory, self._files])

    def values(self, name: str) -> Values:
        if name not in self.names:
            known = f"It has {list(self.names)}" if self.names else "It has none"
            raise ValueError(
                f"This corpus has no metadata {name!r}. {known}. To store a field of the records, "
                f"prepare them with keep=[{name!r}]."
            )
        if name not in self._loaded:
            key = self._opened.cache_key("metadata", name=name, files=cache.digest(self._files))
            folder = self._opened.store.cache
            arrays = cache.cached(key, lambda: packed(self._read(name)), folder, optional=True)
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
            if listed is None or name not in listed.names:
                total += (count := store.count_documents(shard))
                yield [None] * count
                continue
            total += shard.documents
            path, count = shard.path + metadata.SUFFIX, 0
            why = f"{posixpath.dirname(path)}/{manifest.NAME} lists it. Restore it."
            file = existing(store.systems(path), path, why)
            for values in metadata.read(file, name, listed.checksum):
                count += len(values)
                yield values
            if count != shard.documents:
                fault = f"it has {count} values of {name!r} for {shard.documents} documents"
                raise metadata.damaged(path, fault)
        yield [None] * (self._opened.count - total)  # one that ends in a shard which is left out
