"""Blends: which source fills each position of a mixture, and with which of its draws.

The usual blend keeps a running count for each source, or a table with an entry for every row. The
first cannot open at step one million, and the second takes gigabytes. Each blend here can answer
for any position directly, and can be run backwards.
"""

import heapq
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Protocol

import numpy as np

from jaxlm_data import cache, core
from jaxlm_data.arrays import Ints, count_up, run_starts
from jaxlm_data.lazy import PicklesWithoutCache, bare_copy, cached_property
from jaxlm_data.lazy_table import Table, part_of
from jaxlm_data.log import progress
from jaxlm_data.order import hashing

RANDOM_BLOCK = 4096
_NEVER = 2**62


class Blend(Protocol):
    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns the source at each position, and how often it was drawn before."""

    def counts(self, position: int) -> Ints:
        """Returns each source's draws before `position`."""

    def position_of(self, source: int, draw: int) -> int:
        """The inverse of `locate`. The blend must reach that draw of that source."""


class Even:
    """Sources are the leaves of a Huffman tree, and each node deals its rows to its two sides.

    The lighter child is the left one; of two equal children, the one that holds the lowest label.
    With share p, the left child has had floor(p * i + 1/2) of the node's first i rows. p is
    rounded up to 128 binary places, which changes no count up to position 10^15 while p's
    denominator is below 10^23.
    """

    def __init__(self, weights: Sequence[Fraction], labels: Sequence[str] | Sequence[int]) -> None:
        self.sources = len(weights)
        heap = [(weight, labels[i], i) for i, weight in enumerate(weights) if weight]
        heapq.heapify(heap)
        nodes: list[tuple[int, ...]] = []  # the fields of `Node` in core/core.h
        while len(heap) > 1:
            light, light_label, left = heapq.heappop(heap)
            heavy, heavy_label, right = heapq.heappop(heap)
            label = min(light_label, heavy_label)
            heapq.heappush(heap, (light + heavy, label, self.sources + len(nodes)))
            share = math.ceil(light / (light + heavy) * 2**128)
            nodes.append((left, right, *divmod(share, 2**64)))
        self._nodes, self._root = np.array(nodes, np.uint64), heap[0][2]

    def has_tree_of(self, other: "Even") -> bool:
        return np.array_equal(self._nodes, other._nodes)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        source, draw = np.empty_like(positions), np.empty_like(positions)
        core.even_locate(self._nodes, self.sources, self._root, positions, source, draw)
        return source, draw

    def counts(self, position: int) -> Ints:
        counts = np.zeros(self.sources + len(self._nodes), np.int64)
        core.even_counts(self._nodes, self.sources, self._root, position, counts)
        return counts[: self.sources]

    def position_of(self, source: int, draw: int) -> int:
        """Goes up the tree. At each node, it is the first row that brings its side that far."""
        node, one = source, 1 << 128
        while node != self._root:
            (number,), (side,) = np.nonzero(self._nodes[:, :2] == node)
            high, low = self._nodes[number, 2:].tolist()
            share, reached = high << 64 | low, draw * one + one // 2
            is_heavy = side == 1
            draw = reached // (one - share) if is_heavy else -(-reached // share) - 1
            node = self.sources + int(number)
        return draw


def ties_depend_on_form(weights: Sequence[Fraction], names: Sequence[str]) -> bool:
    """Whether a list and a dict of these names blend differently, as 2 < 10 but "10" < "2"."""
    live = {name: weight for name, weight in zip(names, weights, strict=True) if weight}
    if not all(name.isdecimal() for name in live) or sorted(live) == sorted(live, key=int):
        return False
    shares = list(live.values())
    return not Even(shares, list(live)).has_tree_of(Even(shares, list(map(int, live))))


class Random:
    """An even blend's source slots, shuffled within fixed blocks. None moves past `end`."""

    def __init__(self, even: Even, seed: int, end: int) -> None:
        self.even, self.seed, self.end = even, seed, end

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        source, draw = np.empty_like(positions), np.empty_like(positions)
        order = positions.argsort()
        blocks, places = np.divmod(positions[order], RANDOM_BLOCK)
        for first, stop in itertools.pairwise(run_starts(blocks).tolist()):
            sources, draws = self._block(int(blocks[first]) * RANDOM_BLOCK)
            here, inside = order[first:stop], places[first:stop]
            source[here], draw[here] = sources[inside], draws[inside]
        return source, draw

    def _block(self, start: int) -> tuple[Ints, Ints]:
        """Returns the source and the draw at each position of the block that begins at `start`."""
        places = np.arange(min(RANDOM_BLOCK, self.end - start))
        sources, _ = self.even.locate(start + places)
        key = hashing.row_keys(self.seed, hashing.BLEND, np.array([0]), np.array([start]))
        others = hashing.below(hashing.combine(key.repeat(len(places)), places), places + 1)
        core.swap_places(sources, places, others)
        return sources, number_draws(sources, self.even.counts(start))

    def counts(self, position: int) -> Ints:
        start = position - position % RANDOM_BLOCK
        drawn, _ = self.locate(np.arange(start, position))
        return self.even.counts(start) + np.bincount(drawn, minlength=self.even.sources)

    def position_of(self, source: int, draw: int) -> int:
        start = self.even.position_of(source, draw) // RANDOM_BLOCK * RANDOM_BLOCK
        sources, draws = self._block(start)
        return start + int(np.flatnonzero((sources == source) & (draws == draw))[0])


def by_source(sources: Ints, count: int) -> Ints:
    """Returns the stable order that sorts positions by source. A narrow type gets a radix sort."""
    return sources.astype(np.min_scalar_type(count)).argsort(kind="stable")


def number_draws(sources: Ints, before: Ints) -> Ints:
    """Returns the draw at each of a run of positions, given each source's draws before the run."""
    draws, counts = np.empty_like(sources), np.bincount(sources, minlength=len(before))
    draws[by_source(sources, len(before))] = count_up(before, counts)
    return draws


class Concat:
    """One run for each source, of the given lengths."""

    def __init__(self, runs: Ints) -> None:
        self.runs, self.starts = runs, np.cumsum(runs) - runs

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        source = np.searchsorted(self.starts, positions, "right") - 1
        return source, positions - self.starts[source]

    def counts(self, position: int) -> Ints:
        return np.clip(position - self.starts, 0, self.runs)

    def position_of(self, source: int, draw: int) -> int:
        return int(self.starts[source]) + draw


class Repeated:
    """A blend's first `size` positions again and again, while each source goes on."""

    def __init__(self, blend: Blend, size: int) -> None:
        self.blend, self.size = blend, size

    @cached_property
    def _per_epoch(self) -> Ints:
        return self.blend.counts(self.size)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        epochs = positions // self.size
        sources, draws = self.blend.locate(positions - epochs * self.size)
        return sources, draws + epochs * self._per_epoch[sources]

    def counts(self, position: int) -> Ints:
        epochs, rest = divmod(position, self.size)
        counts = self.blend.counts(rest)
        return counts + epochs * self._per_epoch if epochs else counts

    def position_of(self, source: int, draw: int) -> int:
        epoch, draw = divmod(draw, int(self._per_epoch[source]))
        return epoch * self.size + self.blend.position_of(source, draw)


class Moved:
    """A blend from its position `own` on, which here is `start`. It counts the draws since then."""

    def __init__(self, blend: Blend, start: int, own: int) -> None:
        self._blend, self._start, self._shift = blend, start, own - start
        self._before = blend.counts(own)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        sources, draws = self._blend.locate(np.maximum(positions, self._start) + self._shift)
        return sources, draws - self._before[sources]

    def counts(self, position: int) -> Ints:
        own = min(max(position, self._start) + self._shift, sys.maxsize)
        return self._blend.counts(own) - self._before

    def position_of(self, source: int, draw: int) -> int:
        return self._blend.position_of(source, draw + int(self._before[source])) - self._shift


class Greedy(PicklesWithoutCache):
    """Megatron's blend: each position goes to the source that is furthest behind its share.

    The rule's whole state is its counts. So a snapshot of them every few thousand rows stands in
    for a table, and a position is found by running the rule on from the snapshot before it. A
    source that reaches its limit drops out.
    """

    def __init__(
        self,
        weights: Sequence[float],
        size: int,
        limits: Sequence[int] | None,
        folder: cache.Folder,
    ) -> None:
        given = np.array(weights, np.float64)
        self.sources, self.size, self.folder = len(given), size, folder
        self.live = np.flatnonzero(given)
        self.weights = given[self.live] / np.sum(given[self.live])
        self.limits = np.array(limits or [_NEVER] * len(given), np.int64)[self.live]
        self.every = max(2048, 8 * len(self.live))  # at most a byte a row
        self._snapshots  # noqa: B018  (build now, not in a reader thread)

    @cached_property
    def _snapshots(self) -> Table:
        description = {
            "kind": "greedy",
            "weights": self.weights.tolist(),
            "limits": self.limits.tolist(),
            "size": self.size,
            "every": self.every,
        }
        counts = cache.cached(description, bare_copy(self)._build, self.folder)["counts"]
        return counts.reshape(-1, len(self.live))

    def _build(self) -> Iterator[tuple[str, Ints]]:
        counts, total = np.zeros(len(self.live), np.int64), self.size // self.every
        yield "counts", counts
        with progress("Blending", total * self.every, "row") as bar:
            for first in range(0, total, 256):
                snapshots = np.empty((min(256, total - first), len(counts)), np.int64)
                start = first * self.every
                core.greedy_advance(self.weights, self.limits, self.every, counts, start, snapshots)
                counts = snapshots[-1]
                bar.update(len(snapshots) * self.every)
                yield "counts", snapshots

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        rising, order = np.unique(positions, return_inverse=True)
        source, draw = np.empty_like(rising), np.empty_like(rising)
        core.greedy_locate(
            self.weights, self.limits, self.every, self._snapshots, rising, source, draw
        )
        return self.live[source[order]], draw[order]

    def counts(self, position: int) -> Ints:
        number, rest = divmod(position, self.every)
        before, after = self._snapshots[number], np.empty(len(self.live), np.int64)
        core.greedy_advance(self.weights, self.limits, rest, before, position - rest, after)
        counts = np.zeros(self.sources, np.int64)
        counts[self.live] = after
        return counts

    def position_of(self, source: int, draw: int) -> int:
        counts = part_of(self._snapshots, np.s_[:, int(self.live.searchsorted(source))])
        start = (int(counts.searchsorted(draw, "right")) - 1) * self.every
        sources, draws = self.locate(np.arange(start, min(start + self.every, self.size)))
        return start + int(np.flatnonzero((sources == source) & (draws == draw))[0])
