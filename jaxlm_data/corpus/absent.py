"""Shards of our folders that are not read, and are known only by their entries in the manifest.

A *lost* shard is one that the user has given up. It has no tokens, and its documents stay as empty
placeholders, so that the others keep their numbers. A *missing* one keeps its tokens' positions
too, so that the run which read it can be traced, but nothing may depend on what they were.

A manifest counts a shard's documents, but does not say where they end. It does list the few that
lie in two or more shards, so the first and the last end in an absent shard are known, and with them
every document of the other shards.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data.arrays import Array, Ints
from jaxlm_data.errors import DataError
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import LIBRARY, Files, Format, OpenOptions, Shard, StoredArray
from jaxlm_data.io.files import File, System
from jaxlm_data.io.finding import make_absolute
from jaxlm_data.lazy_table import Table
from jaxlm_data.order.ranges import Ranges
from jaxlm_data.urls import public_name

_REMEDY = "Give the cache that the run used, as cache or JAXLM_DATA_CACHE, or restore the shard."


class NeedsMissingShard(DataError):
    """What was asked for cannot be had without a missing shard."""

    def __init__(self, path: str, what: str) -> None:
        super().__init__(path, what)

    def __str__(self) -> str:
        path, what = self.args
        cause = f"The rows depended on that shard's {what}, and they are in no cache"
        if what == "tokens":
            cause = "Its tokens cannot be read, and no cache has what a run made of them"
        return f"{path} is missing or damaged. {cause}. {_REMEDY}"


class AbsentFile(File):
    """Keeps an absent shard's place among the files that were found."""

    def __init__(self, system: System, path: str) -> None:
        super().__init__(system, path, (0, None))
        self.status = None


class Unreadable(Format):
    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        raise NeedsMissingShard(array.path, "tokens")


class Gap(NamedTuple):
    """An absent shard in its store.

    Attributes:
        start: Its first position, in the store as it is now.
        tokens: How many it had.
        known_ends: The document ends in and around it that the manifest shows, counted from
            `start` as they were before any loss. They are sorted.
    """

    path: str
    is_lost: bool
    start: int
    tokens: int
    known_ends: list[int]

    @property
    def unknown(self) -> tuple[int, int]:
        """The first and the last known end in it, between which documents may end anywhere."""
        inside = [end for end in self.known_ends if 0 <= end <= self.tokens] or [0]
        return inside[0], inside[-1]

    def stand_in_ends(self, documents: int) -> Ints:
        """Returns ends that leave the other shards' documents right. One gets all the rest."""
        ends = np.zeros(documents, np.int64)
        if not self.is_lost:
            first, last = self.unknown
            ends[:], ends[:1] = last, first or last
        return ends


def gap_of(path: str, is_lost: bool, start: int, listed: manifest.Manifest) -> Gap:
    shards = manifest.shards_by_name(listed)
    number = list(shards).index(posixpath.basename(path))
    before = sum(shard["tokens"] for shard in listed["shards"][:number])
    tokens = listed["shards"][number]["tokens"]
    crossing = [(a - before, b - before) for a, b in listed.get(manifest.CROSSING, ())]
    ends = {edge for edge in (0, tokens) if not any(a < edge < b for a, b in crossing)}
    ends.update(edge for a, b in crossing if a < tokens and b > 0 for edge in (a, b))
    return Gap(path, is_lost, start, tokens, sorted(ends))


def stand_in(
    path: str, listed: manifest.Manifest, like: Shard | None, options: OpenOptions
) -> Shard:
    """Describes an absent shard, with the columns of one that is there, if any is."""
    entry = manifest.shards_by_name(listed)[posixpath.basename(path)]
    if like is None and "content" not in entry:
        raise DataError(
            f"{path} is missing or damaged, as is every other shard, and a manifest of version 1 "
            "does not say which columns they had. Restore one of them."
        )
    names = like.arrays if like else [n for n in entry["content"] if n not in options.ignore]
    size = 0 if path in options.lost else entry["tokens"]
    arrays = {name: StoredArray(path, "u1", (size,), encoding=LIBRARY) for name in names}
    return Shard(path, arrays, entry.get("documents"), ours=True, format=listed["files"])


def lost_names(lost: Any) -> tuple[str, ...]:
    given = [lost] if isinstance(lost, str | os.PathLike) else lost
    names = list(given) if isinstance(given, Iterable) else [given]
    if lost is not None and not all(isinstance(name, str | os.PathLike) for name in names):
        raise TypeError(f"lost must be names of shards, but is {lost!r:.60}.")
    return () if lost is None else tuple(os.fspath(name) for name in names)


def find_lost(name: str, shards: Sequence[str], faulty: Collection[str]) -> str:
    """Returns the path that a name in `lost` means, among the shards that manifests list."""
    tail = re.sub(r"^(\.\.?/)+", "", name)
    meant = [path for path in shards if f"/{path}".endswith(f"/{tail}")]
    if "/" in name and (exact := make_absolute(name)[0]) in shards:
        return exact
    if len(meant) > 1 and len(gone := [path for path in meant if path in faulty]) == 1:
        return gone[0]
    if len(meant) == 1:
        return meant[0]
    shown = public_name(name)
    if meant:
        raise DataError(
            f"lost names {shown}, which may mean {meant[0]} or {meant[1]}. Write its folder before "
            f"it, as in {'/'.join(meant[0].split('/')[-2:])}, or give its whole path."
        )
    if not shards:
        raise DataError(
            f"lost names {shown}, but is only for folders that jaxlm_data wrote, whose manifests "
            "say what a lost shard held. To leave out another tool's file, name it in ignore, "
            "which numbers the later documents anew."
        )
    raise DataError(
        f"lost names {shown}, which is no shard of this corpus. Give the name of a shard's data "
        f"file, such as {posixpath.basename(next(iter(faulty), shards[0]))}."
    )


class Loss:
    """Maps between a store's positions and its *former* ones, in which lost tokens count too.

    Fractions of a corpus are taken of the former positions. Otherwise every cut would move with a
    loss, and held-out tokens would become training data.
    """

    def __init__(self, gaps: Mapping[str, Gap]) -> None:
        self._gaps = [gap for gap in gaps.values() if gap.is_lost]
        self._starts = np.array([gap.start for gap in self._gaps], np.int64)
        self._sizes = np.array([gap.tokens for gap in self._gaps], np.int64)
        self._lost_before = np.append(0, self._sizes.cumsum())
        self._former_starts = self._starts + self._lost_before[:-1]
        self.tokens = int(self._lost_before[-1])

    def cut_documents(self, bounds: Table) -> Ints:
        """Returns the documents that have lost only some of their tokens."""
        gaps = list(zip(self._gaps, self._former_starts.tolist(), strict=True))
        heads = [(at + gap.known_ends[0], at) for gap, at in gaps]
        tails = [(at + gap.tokens, at + gap.known_ends[-1]) for gap, at in gaps]
        starts, stops = self.now(np.array(heads + tails, np.int64).reshape(-1, 2)).T
        return bounds.searchsorted(starts[starts < stops], "right") - 1

    def now(self, former: Ints) -> Ints:
        return former - np.clip(former[..., None] - self._former_starts, 0, self._sizes).sum(-1)

    def meets(self, former: Ints) -> bool:
        """Whether any of some former positions lies in a lost shard, or at its edge."""
        inside = former[:, None] - self._former_starts
        return bool(((inside >= 0) & (inside <= self._sizes)).any())

    def surviving(self, former: Ranges) -> Ranges:
        """Returns what is left of some former ranges. If that is nothing, it is one empty range."""
        ranges = [(start, stop) for start, stop in self.now(np.array(former or [(0, 0)])).tolist()]
        return tuple(each for each in ranges if each[0] < each[1]) or (ranges[0],)

    def ends_near(self, bounds: Table, former: Ints) -> Ints:
        """Returns some former bounds: 0, and the known ones on each side of some former positions.

        An unknown one lies in a lost shard, so that a cut there parts the same tokens as one at the
        known end beside it.
        """
        places = self.now(former)
        below, above = bounds.searchsorted(places), bounds.searchsorted(places, "right")
        near = bounds[np.clip(np.r_[below - 1, below, above], 0, len(bounds) - 1)]
        near = near[~np.isin(near, self._starts)]  # those may be placeholders' ends
        near = near + self._lost_before[self._starts.searchsorted(near)]
        gaps = zip(self._gaps, self._former_starts.tolist(), strict=True)
        known = [at + end for gap, at in gaps for end in gap.known_ends]
        return np.unique(np.concatenate([[0, *known], near]))
