"""Megatron's blend: each position goes to the source that is furthest behind its share.

The rule's whole state is its counts. So a snapshot of them every few thousand rows stands in for
a table, and a position is found by running the rule on from the snapshot before it.
"""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from jaxlm_data import cache, core
from jaxlm_data.arrays import Ints
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.terminal import progress

_NEVER = 2**62


class Greedy(PicklesWithoutCache):
    """Megatron's picks for `size` positions. A source that reaches its limit drops out."""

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
    def _snapshots(self) -> Ints:
        description = {
            "kind": "greedy",
            "weights": self.weights.tolist(),
            "limits": self.limits.tolist(),
            "size": self.size,
            "every": self.every,
        }
        counts = cache.cached(description, self._build, self.folder)["counts"]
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
        counts = self._snapshots[:, self.live.searchsorted(source)]
        start = (bisect.bisect_right(counts, draw) - 1) * self.every
        sources, draws = self.locate(np.arange(start, min(start + self.every, self.size)))
        return start + int(np.flatnonzero((sources == source) & (draws == draw))[0])
