"""Gives each token a position that does not depend on the corpus that it is opened in.

Between the phases of a run, shards are added, lost, moved and reordered, so a position in one
corpus means nothing in the next. Each shard is therefore known by its content, and all that a run
has ever had are laid end to end, in the order in which it met them. New ones are only appended, so
a position among the *known shards* holds for good. A corpus that has been rewritten in other shards
is known as a whole, and those shards become further names for the positions that it had.
"""

from __future__ import annotations

import collections
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.content import join
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.gather import read
from jaxlm_data.digests import digest
from jaxlm_data.order.ranges import (
    Intervals,
    as_ranges,
    merge_ranges,
    ranges_below,
    runs_between,
    subtract_ranges,
    table_between,
)

_SAMPLES, _SAMPLE_LENGTH = 4, 256  # of each shard; `Seen` files hold their hash
_AT_ONCE = 1024  # shards

Extent = Sequence[Sequence[int]]  # the start and the stop of some ranges of the known shards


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
    """The shards of a run. The arguments are as JSON holds them.

    Args:
        shards: Each one's name, and then its ranges of the known positions, in its own order.
        corpora: By a hash of a corpus's tokens, the numbers of the shards that it last had.
    """

    def __init__(
        self,
        shards: Iterable[tuple[Sequence[Any], Extent]] = (),
        corpora: Mapping[str, list[int]] | None = None,
    ) -> None:
        self.shards: list[tuple[ShardName, Extent]] = []
        self.corpora, self._size = dict(corpora or {}), 0
        self._by_hash: dict[str, list[int]] = collections.defaultdict(list)
        for name, ranges in shards:
            self._append(ShardName(*name), ranges)

    def copy(self) -> KnownShards:
        return KnownShards(self.shards, self.corpora)

    def _append(self, name: ShardName, ranges: Extent) -> int:
        for key in filter(None, name[1:]):
            self._by_hash[key].append(len(self.shards))
        self.shards.append((name, ranges))
        self._size = max(self._size, *(stop for _, stop in ranges))
        return len(self.shards) - 1

    def add(self, corpus: Corpus) -> Ints:
        """Notes a corpus's new shards, and returns the run table from it to the known ones."""
        whole, numbers = corpus.whole, list[int]()
        names, taken = _names_of(whole), set[int]()  # two equal shards of one corpus stay two
        content = "" if whole.store.missing else digest([len(whole), whole._content_digest])
        rewritten, at = self._table_if_rewritten(content, names), 0
        for name in names:
            alike = (n for key in name[1:] for n in self._by_hash.get(key, ()) if n not in taken)
            number = next((n for n in alike if name.is_same(self.shards[n][0])), None)
            if number is None and rewritten is not None:
                number = self._append(name, as_ranges(*runs_between(rewritten, at, at + name.size)))
            elif number is None:
                number = self._append(name, [(self._size, self._size + name.size)])
            numbers.append(number)
            taken.add(number)
            at += name.size
        if content:
            self.corpora[content] = numbers
        return self._table_of(numbers)

    def _table_if_rewritten(self, content: str, names: list[ShardName]) -> Ints | None:
        """The corpus's hash is of a sample, so it does not outweigh what the shards themselves say.

        With the old sizes, a shard that is not known has been replaced.
        """
        old = [self.shards[number][0] for number in self.corpora.get(content, ())]
        if not old or [name.size for name in old] == [name.size for name in names]:
            return None
        if all(name.crc for name in (*old, *names)):
            before, now = (join((int(n.crc, 16), n.size) for n in some) for some in (old, names))
            if before != now:
                return None
        return self._table_of(self.corpora[content])

    def _table_of(self, numbers: Sequence[int]) -> Ints:
        starts, stops = _as_intervals([each for n in numbers for each in self.shards[n][1]])
        is_gap = starts[1:] != stops[:-1]
        return table_between(
            np.r_[starts[:1], starts[1:][is_gap]], np.r_[stops[:-1][is_gap], stops[-1:]]
        )


def places_of(corpus: Corpus, table: Ints) -> list[list[int]]:
    """Returns the ranges of the known shards that a corpus has, each with its start in that.

    Lost shards still count for the start, as they do for the numbers of the documents.
    """
    lost = [gap for gap in corpus.store.gaps.values() if gap.is_lost]
    edges = np.union1d(table[:, 0], [gap.start for gap in lost]).astype(np.int64)
    starts = edges[:-1] + sum(gap.tokens * (edges[:-1] >= gap.start) for gap in lost)
    return np.c_[*ranges_below(table, edges[:-1], edges[1:]), starts].tolist()


def _as_intervals(extent: Extent) -> Intervals:
    starts, stops = np.array([each[:2] for each in extent], np.int64).reshape(-1, 2).T
    return starts, stops


def merged(extent: Extent) -> Intervals:
    return merge_ranges(*_as_intervals(extent))


def meets(first: Extent, second: Extent) -> bool:
    """It is asked of each pair of sources, whose ranges are few."""
    return any(a < d and c < b for a, b, *_ in first for c, d, *_ in second)


def union(*extents: Extent) -> Extent:
    return as_ranges(*merged([each for extent in extents for each in extent]))


def common(first: Extent, second: Extent) -> Extent:
    return without(first, without(first, second)) if meets(first, second) else ()


def without(first: Extent, second: Extent) -> Extent:
    return as_ranges(*subtract_ranges(merged(first), merged(second))) if first else ()


def _names_of(whole: Corpus) -> list[ShardName]:
    """Leaves out the shards that have no tokens."""
    store = whole.store
    bounds = list(itertools.pairwise(store.columns["tokens"].starts))
    is_there = [shard.path not in store.missing for shard in store.shards]
    present = list(itertools.compress(bounds, is_there))
    key = whole.cache_key("shard-samples", missing=list(store.missing))
    samples = iter(
        cache.cached_json(key, lambda: _samples(whole, present), store.cache, optional=True)
    )
    names = []
    for shard, (start, stop), there in zip(store.shards, bounds, is_there, strict=True):
        entry = store.listed.get(shard.path, {})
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
        # The same tokens with other labels are other data. With another loss mask they are not.
        streams = [whole.streams[name] for name in ("tokens", "labels") if name in whole.streams]
        tokens = np.stack([read(each, at.ravel(), (at + lengths).ravel()) for each in streams], 1)
        for some in np.split(tokens.astype("<i4"), (_SAMPLES * lengths).cumsum()[:-1]):
            digests.append(hashlib.sha256(some.tobytes()).hexdigest()[:16])
    return digests
