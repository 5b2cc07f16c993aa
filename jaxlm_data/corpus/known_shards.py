"""Gives each token a position that does not depend on the corpus that it is opened in.

Between the phases of a run, shards are added, lost, moved and reordered, so a position in one
corpus means nothing in the next. Each shard is therefore known by its content, and all that a run
has ever had are laid end to end, in the order in which it met them. New ones are only appended, so
a position among the *known shards* holds for good.
"""

from __future__ import annotations

import collections
import hashlib
import itertools
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.gather import read
from jaxlm_data.order.ranges import table_between

_SAMPLES, _SAMPLE_LENGTH = 4, 256  # of each shard; `Seen` files hold their hash
_AT_ONCE = 1024  # shards


class ShardName(NamedTuple):
    """What a shard is known by. A hash is "" where it cannot be had."""

    size: int  # in tokens
    sample: str  # of a few of its tokens, in whatever format. A missing shard has none.
    crc: str  # of all its tokens, from our manifest
    sha256: str  # of its file, likewise

    def is_same(self, other: ShardName) -> bool:
        """The file's hash is the last resort, since the same tokens may lie in another file."""
        pairs = list(zip(self[1:], other[1:], strict=True))
        agree = [a == b for a, b in pairs[:2] if a and b] or [a == b for a, b in pairs[2:] if a]
        return self.size == other.size and bool(agree) and all(agree)


class KnownShards:
    """The shards of a run.

    Attributes:
        corpora: By a hash of a corpus's tokens, its shards. It is by this that a corpus is known
            once it has been rewritten in other shards.
    """

    def __init__(
        self, names: Iterable[ShardName] = (), corpora: Mapping[str, list[int]] | None = None
    ) -> None:
        self.names: list[ShardName] = []
        self.corpora, self._starts = dict(corpora or {}), [0]
        self._by_hash: dict[str, list[int]] = collections.defaultdict(list)
        for name in names:
            self._append(name)

    def copy(self) -> KnownShards:
        return KnownShards(self.names, self.corpora)

    def _append(self, name: ShardName) -> int:
        for key in filter(None, name[1:]):
            self._by_hash[key].append(len(self.names))
        self.names.append(name)
        self._starts.append(self._starts[-1] + name.size)
        return len(self.names) - 1

    def add(self, corpus: Corpus) -> list[int]:
        """Returns the numbers of a corpus's shards, in its order, and notes those that are new."""
        names, found = _names_of(corpus.whole), list[int | None]()
        taken: set[int] = set()  # so that two equal shards of one corpus stay two
        for name in names:
            alike = (n for key in name[1:] for n in self._by_hash.get(key, ()) if n not in taken)
            found.append(number := next((n for n in alike if name.is_same(self.names[n])), None))
            taken.add(-1 if number is None else number)
        content = (
            ""
            if corpus.store.missing
            else cache.digest([len(corpus.whole), corpus.whole._content_digest])
        )
        if None in found and content in self.corpora:
            return self.corpora[content]
        numbers = [
            self._append(name) if n is None else n for name, n in zip(names, found, strict=True)
        ]
        if content:
            self.corpora[content] = numbers
        return numbers

    def ranges_of(self, numbers: Sequence[int]) -> tuple[Ints, Ints]:
        bounds, chosen = np.array(self._starts), np.array(numbers, np.int64)
        return bounds[chosen], bounds[chosen + 1]

    def table_of(self, numbers: Sequence[int]) -> Ints:
        """Returns the run table from a corpus that has these shards to the known ones."""
        starts, stops = self.ranges_of(numbers)
        is_gap = starts[1:] != stops[:-1]
        return table_between(
            np.r_[starts[:1], starts[1:][is_gap]], np.r_[stops[:-1][is_gap], stops[-1:]]
        )


def _names_of(whole: Corpus) -> list[ShardName]:
    """Leaves out the shards that have no tokens."""
    store = whole.store
    entries = {
        posixpath.join(folder, entry["files"][0]["name"]): entry
        for folder, listed in store.manifests.items()
        for entry in listed["shards"]
    }
    bounds = list(itertools.pairwise(store.columns["tokens"].starts))
    is_there = [shard.path not in store.missing for shard in store.shards]

    def build() -> cache.Pieces:
        present = [(a, b) for (a, b), there in zip(bounds, is_there, strict=True) if there]
        yield "json", cache.json_piece(_samples(whole, present))

    key = whole.cache_key("shard-samples", missing=list(store.missing))
    samples = iter(cache.json_in(cache.cached(key, build, store.cache, optional=True)["json"]))
    names = []
    for shard, (start, stop), there in zip(store.shards, bounds, is_there, strict=True):
        entry = entries.get(shard.path, {})
        if entry.get("tokens") != stop - start:  # it is not read as it was written
            entry = {}
        crc = entry.get("content", {}).get("tokens", "")
        sha256 = entry["files"][0]["sha256"][:16] if entry else ""
        names.append(ShardName(stop - start, next(samples) if there else "", crc, sha256))
    return [name for name in names if name.size]


def _samples(whole: Corpus, bounds: list[tuple[int, int]]) -> list[str]:
    """Hashes the first and the last tokens of each shard, and some between."""
    digests = []
    for first in range(0, len(bounds), _AT_ONCE):
        starts, stops = np.array(bounds[first : first + _AT_ONCE]).T[..., None]
        lengths = np.minimum(stops - starts, _SAMPLE_LENGTH)
        at = starts + (stops - starts - lengths) * np.arange(_SAMPLES) // (_SAMPLES - 1)
        tokens = read(whole.streams["tokens"], at.ravel(), (at + lengths).ravel())
        for some in np.split(tokens.astype("<i4"), (_SAMPLES * lengths).cumsum()[:-1]):
            digests.append(hashlib.sha256(some.data).hexdigest()[:16])
    return digests
