"""How far a run has got: with each source, with each mixture, and with its steps.

This is the content of a `Seen`, and holds nothing of the pipeline or the files. Tokens are ranges
of positions among the run's known shards (`corpus/known_shards.py`). They stay packed until a table
is built from them, since a later phase that finds its tables in the cache needs only their hash.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.known_shards import Extent, KnownShards, merged, without
from jaxlm_data.order.packed_ranges import pack_ranges, unpack_ranges
from jaxlm_data.order.ranges import (
    Intervals,
    intersect_ranges,
    join_ranges,
    ranges_above,
    ranges_below,
)
from jaxlm_data.order.steps import Past

_MOST_RANGES = 1 << 22  # that wait to be packed together


class Fate(NamedTuple):
    """What became of some ranges of tokens.

    Attributes:
        is_scored: Or else their rows were skipped, or an exclusion blanked them.
        has_firsts: False says that a token which begins a document was no target. Splitting the
            ranges there would take a table of all documents, and make a file many times as large.
    """

    is_scored: bool
    has_firsts: bool = True


class Tokens(NamedTuple):
    """Some ranges of the known shards. Those of several may overlap."""

    fate: Fate
    packed: bytes


class SourceProgress(NamedTuple):
    """Where one source stands.

    An epoch stays the current one until a row of the next is drawn. So shards that arrive just as
    it ends can still join it.

    Attributes:
        rows: The description of its first `described` draws, as a state has it.
        no_epoch: Why it has no epoch of tokens, or "". The attributes from `epoch` on need one.
        position: Its draws so far, as `Continued` counts them.
        begun: How many of those count towards the end of finite rows.
        is_spent: It has given all its rows for the present epoch of a mixture without weights.
        is_retired: The latest phase did not have it.
        excluded: Its documents that `exclude` has named.
        shards: All that it has had of the known shards.
        present: Those that it has now, as `places_of` gives them.
        data: A hash of those, and of its views and subsets of them.
        used: The tokens of the current `epoch` that it has given.
        rest_rows: How many rows its unread rest has, if the current epoch ends in one.
        before_rest: How many of `used` were known when that rest was made.
    """

    name: str
    rows: dict[str, Any]
    described: int
    no_epoch: str = ""
    position: int = 0
    begun: int = 0
    is_spent: bool = False
    is_retired: bool = False
    excluded: tuple[Tokens, ...] = ()
    shards: Extent = ()
    present: Extent = ()
    data: str = ""
    epoch: int = 0
    epoch_rows: int = 0
    used: tuple[Tokens, ...] = ()
    rest_rows: int = 0
    before_rest: int = 0

    @property
    def is_finished(self) -> bool:
        """Whether the current epoch has no row left."""
        return not self.no_epoch and self.position == (self.epoch + 1) * self.epoch_rows

    @property
    def finished_epochs(self) -> int | None:
        return None if self.no_epoch else self.epoch + self.is_finished


class MixtureProgress(NamedTuple):
    """Where a mixture stands. The attributes are those of `SourceProgress`, and its own size."""

    names: Sequence[str]
    size: int
    position: int = 0
    begun: int = 0
    is_spent: bool = False


class Progress(NamedTuple):
    """All that a run has done.

    Attributes:
        mixtures: By their paths. The outermost has "".
        tokens_seen: As `Batches.tokens_seen` gives them.
        exclusions: A hash of each entry of `exclude` that has taken effect.
        lists: A hash of each other list of documents' numbers, to tell if a later phase reuses it.
    """

    past: Past
    shards: KnownShards
    sources: list[SourceProgress]
    mixtures: dict[str, MixtureProgress]
    tokens_seen: dict[str, int]
    exclusions: list[str]
    lists: list[str]


def digest_of(tokens: Iterable[Tokens]) -> str:
    total = hashlib.sha256()
    for fate, packed in tokens:
        total.update(f"{[*fate]} {len(packed)}".encode())
        total.update(packed)
    return total.hexdigest()[:32]


def pack(parts: Iterable[tuple[Fate, Intervals]]) -> Iterator[Tokens]:
    """Takes ranges of the known shards in any order, and holds only a few million at a time."""
    waiting: dict[Fate, list[Intervals]] = {}
    for fate, ranges in parts:
        if len(ranges[0]):
            waiting.setdefault(fate, []).append(ranges)
            if sum(len(starts) for starts, _ in waiting[fate]) >= _MOST_RANGES:
                yield Tokens(fate, pack_ranges(*join_ranges(waiting.pop(fate))))
    for fate, some in waiting.items():
        yield Tokens(fate, pack_ranges(*join_ranges(some)))


def to_known(corpus: Corpus, table: Ints, ranges: Intervals) -> Intervals:
    """Returns where ranges of a view lie among the known shards, to which `table` leads."""
    return ranges_below(table, *ranges_below(corpus.view.table, *ranges))


def in_whole(tokens: Iterable[Tokens], table: Ints) -> Intervals:
    """Returns where some tokens lie in the corpus that `table` leads from."""
    return join_ranges(ranges_above(table, *unpack_ranges(each.packed)) for each in tokens)


def used_up(corpus: Corpus, tokens: Sequence[Tokens], table: Ints) -> Intervals:
    """Returns the ranges of a view that the current epoch is not to score again.

    Where a document's first token was no target, it is used up with the second.
    """
    starts, stops = in_whole((each for each in tokens if not each.fate.has_firsts), table)
    if len(starts) and corpus.has_documents:
        bounds, before = corpus.whole.bounds, (starts - 1).clip(0)
        starts = starts - (bounds[bounds.searchsorted(before)] == starts - 1)
    others = in_whole((each for each in tokens if each.fate.has_firsts), table)
    return ranges_above(corpus.view.table, *join_ranges([(starts, stops), others]))


def tokens_within(source: SourceProgress, tokens: Sequence[Tokens], shards: Extent) -> list[Tokens]:
    """Keeps those of a source's tokens that lie in some of its shards."""
    if not without(source.shards, shards):
        return list(tokens)
    wanted = merged(shards)
    parts = (
        (fate, intersect_ranges(*unpack_ranges(packed), *wanted)[1:]) for fate, packed in tokens
    )
    return list(pack(parts))
