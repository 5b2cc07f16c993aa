"""Blends: which source fills each position of a mixture, and with which of its draws."""

import bisect
import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints, high_product, jit_brief, jit_inline
from jaxlm_data.order.hashing import BLEND, below, combine, key_of

RANDOM_BLOCK = 4096


class Blend(Protocol):
    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns the source at each position, and how often it was drawn before."""

    def counts(self, position: int) -> Ints:
        """Returns each source's draws before `position`."""


class Even:
    """Sources are the leaves of a Huffman tree, and each node deals its rows to its two sides.

    The lighter child is the left one; of two equal children, the one that holds the lowest label.
    With share p, the left child has had floor(p * i + 1/2) of the node's first i rows. p is
    rounded up to 128 binary places, which changes no count up to position 10^15 while p's
    denominator is below 10^23.
    """

    def __init__(self, weights: Sequence[Fraction], labels: Sequence[Any]) -> None:
        self.sources = len(weights)
        heap = [(weight, labels[i], i) for i, weight in enumerate(weights) if weight]
        heapq.heapify(heap)
        children: list[tuple[int, int]] = []
        shares = []
        while len(heap) > 1:
            left, right = heapq.heappop(heap), heapq.heappop(heap)
            total = left[0] + right[0]
            heapq.heappush(heap, (total, min(left[1], right[1]), self.sources + len(children)))
            children.append((left[2], right[2]))
            shares.append(divmod(-(-left[0] * 2**128 // total), 2**64))
        self.tree = (
            np.array(children, np.int64).reshape(-1, 2),
            np.array(shares, np.uint64).reshape(-1, 2),
            heap[0][2],
            self.sources,
        )

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        return _locate_even(*self.tree, positions)

    def counts(self, position: int) -> Ints:
        return _count_even(*self.tree, position)


@jit_inline
def _sent_left(shares: NDArray[np.uint64], node: int, i: int) -> Any:
    count, high = np.uint64(i), shares[node, 0]
    fraction = count * high
    carried = fraction + high_product(count, shares[node, 1])
    whole = high_product(count, high) + np.uint64(carried < fraction)
    return np.int64(whole + (carried >> np.uint64(63)))


@jit_inline
def _descend(children: Ints, shares: Any, node: int, sources: int, i: int) -> tuple[int, int]:
    while node >= sources:
        before = _sent_left(shares, node - sources, i)
        right = 1 + before - _sent_left(shares, node - sources, i + 1)
        node, i = children[node - sources, right], i - before if right else before
    return node, i


@jit_brief
def _locate_even(
    children: Ints, shares: Any, root: int, sources: int, positions: Ints
) -> tuple[Ints, Ints]:
    source, draw = np.empty_like(positions), np.empty_like(positions)
    for i in range(len(positions)):
        source[i], draw[i] = _descend(children, shares, root, sources, positions[i])
    return source, draw


@jit_brief
def _count_even(children: Ints, shares: Any, root: int, sources: int, position: int) -> Ints:
    counts = np.zeros(sources + len(children), np.int64)
    counts[root] = position
    for node in range(len(children) - 1, -1, -1):
        left = _sent_left(shares, node, counts[sources + node])
        counts[children[node, 0]] = left
        counts[children[node, 1]] = counts[sources + node] - left
    return counts[:sources]


class Random:
    """An even blend's source slots, shuffled within fixed blocks. None moves past `end`."""

    def __init__(self, even: Even, seed: int, end: int) -> None:
        self.even, self.seed, self.end = even, seed, end

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        order = np.argsort(positions // RANDOM_BLOCK, kind="stable")
        return _locate_random(*self.even.tree, self.seed, self.end, positions, order)

    def counts(self, position: int) -> Ints:
        start = position - position % RANDOM_BLOCK
        drawn, _ = self.locate(np.arange(start, position))
        return self.even.counts(start) + np.bincount(drawn, minlength=self.even.sources)


@jit_brief
def _locate_random(
    children: Ints,
    shares: Any,
    root: int,
    sources: int,
    seed: int,
    end: int,
    positions: Ints,
    order: Ints,
) -> tuple[Ints, Ints]:
    source, draw = np.empty_like(positions), np.empty_like(positions)
    slots, draws = np.empty(RANDOM_BLOCK, np.int64), np.empty(RANDOM_BLOCK, np.int64)
    start = -RANDOM_BLOCK
    for i in order:
        if positions[i] - RANDOM_BLOCK >= start:
            start = positions[i] - positions[i] % RANDOM_BLOCK
            key, size = key_of(seed, BLEND, 0, start), min(RANDOM_BLOCK, end - start)
            for j in range(size):  # Fisher-Yates, inside out
                other = below(combine(key, j), j + 1)
                slots[j] = slots[other]
                slots[other] = _descend(children, shares, root, sources, start + j)[0]
            counts = _count_even(children, shares, root, sources, start)
            for j in range(size):
                draws[j] = counts[slots[j]]
                counts[slots[j]] += 1
        source[i], draw[i] = slots[positions[i] - start], draws[positions[i] - start]
    return source, draw


class Concat:
    """One run for each source, of the given lengths."""

    def __init__(self, runs: Ints) -> None:
        self.runs, self.starts = runs, np.cumsum(runs) - runs

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        source = np.searchsorted(self.starts, positions, "right") - 1
        return source, positions - self.starts[source]

    def counts(self, position: int) -> Ints:
        return np.clip(position - self.starts, 0, self.runs)


class Staged:
    """One blend after another. A stage from row a adds its own blend's C(i) - C(a)."""

    def __init__(self, stages: dict[int, Blend]) -> None:
        self.starts, self.blends = list(stages), list(stages.values())
        self.offsets = [self.blends[0].counts(0)]
        for i, start in enumerate(self.starts[1:]):
            before = self.offsets[i] + self.blends[i].counts(start)
            self.offsets.append(before - self.blends[i + 1].counts(start))

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        stages = np.searchsorted(self.starts, positions, "right") - 1
        source, draw = np.empty_like(positions), np.empty_like(positions)
        for stage in np.unique(stages):
            here = stages == stage
            chosen, count = self.blends[stage].locate(positions[here])
            source[here], draw[here] = chosen, count + self.offsets[stage][chosen]
        return source, draw

    def counts(self, position: int) -> Ints:
        stage = bisect.bisect_right(self.starts, position) - 1
        return self.offsets[stage] + self.blends[stage].counts(position)
