"""Megatron's blend: each position goes to the source that is furthest behind its share.

The rule's whole state is its counts. So a snapshot of them every few thousand rows stands in for
a table, and a position is found by running the rule on from the snapshot before it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxlm_data import cache
from jaxlm_data.compiled import Ints, jit, jit_inline
from jaxlm_data.lazy import Lean, once
from jaxlm_data.terminal import progress

Floats = NDArray[np.float64]
_NEVER = 2**62


class Greedy(Lean):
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

    @once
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
                out = np.empty((min(256, total - first), len(counts)), np.int64)
                _snapshot(self.weights, self.limits, counts, first * self.every, self.every, out)
                counts = out[-1]
                bar.update(len(out) * self.every)
                yield "counts", out

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        order = np.argsort(positions)
        source, draw = _replay(
            self.weights, self.limits, self._snapshots, self.every, positions, order
        )
        return self.live[source], draw

    def counts(self, position: int) -> Ints:
        number = position // self.every
        start, out = number * self.every, np.empty((1, len(self.live)), np.int64)
        before = self._snapshots[number].copy()
        _snapshot(self.weights, self.limits, before, start, position - start, out)
        counts = np.zeros(self.sources, np.int64)
        counts[self.live] = out[0]
        return counts


@jit_inline
def _restore(counts: Ints, limits: Ints, drawn: Floats) -> None:
    for d in range(len(counts)):
        drawn[d] = counts[d] if counts[d] < limits[d] else np.inf


@jit_inline
def _pick(weights: Floats, limits: Ints, drawn: Floats, position: int) -> tuple[int, int]:
    """Takes one step. No fastmath: a fused multiply-add would give other picks."""
    scale, best, most = float(max(position, 1)), 0, -np.inf
    for d in range(len(weights)):
        behind = weights[d] * scale - drawn[d]
        if behind > most:
            best, most = d, behind
    draw = int(drawn[best])
    drawn[best] = drawn[best] + 1 if draw + 1 < limits[best] else np.inf
    return best, draw


@jit
def _snapshot(
    weights: Floats, limits: Ints, counts: Ints, start: int, every: int, out: Ints
) -> None:
    drawn = np.empty(len(weights))
    _restore(counts, limits, drawn)
    for row in range(len(out)):
        for position in range(start + row * every, start + (row + 1) * every):
            _pick(weights, limits, drawn, position)
        for d in range(len(weights)):
            out[row, d] = limits[d] if drawn[d] == np.inf else int(drawn[d])


@jit
def _replay(
    weights: Floats, limits: Ints, snapshots: Ints, every: int, positions: Ints, order: Ints
) -> tuple[Ints, Ints]:
    source, draw = np.empty_like(positions), np.empty_like(positions)
    drawn = np.empty(len(weights))
    at, picked = -1, (0, 0)
    for i in order:
        number = positions[i] // every
        if at < number * every:
            at = number * every
            _restore(snapshots[number], limits, drawn)
        while at <= positions[i]:
            picked = _pick(weights, limits, drawn, at)
            at += 1
        source[i], draw[i] = picked
    return source, draw
