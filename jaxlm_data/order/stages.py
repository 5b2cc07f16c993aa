"""Blends that change: at once in a stage, or little by little in a ramp.

When the weights change, each source must go on from the very draw that it has reached. So a stage
does not start a new count. From its row `a` on, a source has had its draws before `a`, and as many
more as the stage's own blend gives it from `a` to there. A stage may also weigh the sources within
a nested mixture, which counts its own rows. `follow_stages` works out the stages for that one.
"""

import bisect
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.arrays import Ints, run_starts
from jaxlm_data.order.blend import RANDOM_BLOCK, Blend, number_draws
from jaxlm_data.order.steps import Piecewise
from jaxlm_data.order.weights import Path, Shares, shares_within


class Stage(NamedTuple):
    """New shares from a row on.

    Attributes:
        shares: None is for a nested mixture, whose own weights then hold again.
        ramp: How many rows it takes to reach them.
        before: The shares that the ramp begins with. `link_stages` fills this in, and `old_rows`.
        old_rows: How many of the ramp's rows follow those.
    """

    row: int
    shares: Shares | None
    ramp: int = 0
    before: Shares | None = None
    old_rows: int = 0

    @property
    def end(self) -> int:
        return self.row + self.ramp

    @property
    def label(self) -> int | str:
        """Its key in states and reprs: its row, or for a ramp a range such as "100-300"."""
        return f"{self.row}-{self.end}" if self.ramp else self.row

    def paths(self) -> list[Path]:
        return [*(self.shares or ()), *(self.before or ())]


def link_stages(stages: Iterable[Stage]) -> list[Stage]:
    """Leaves out the stages that change nothing, and has each ramp begin at the shares before it.

    The stages must be in order, and the first must be no ramp.
    """
    linked: list[Stage] = []
    for stage in stages:
        if linked and stage.shares == linked[-1].shares and stage.row >= linked[-1].end:
            continue
        if stage.ramp:
            stage = stage._replace(before=linked[-1].shares, old_rows=stage.ramp - stage.ramp // 2)
        linked.append(stage)
    return linked


def follow_stages(
    blend: Blend,
    stages: Sequence[Stage],
    blend_of: Callable[[Shares | None], Blend],
    nested: Mapping[str, int],
) -> tuple[Blend, dict[str, list[Stage]]]:
    """Has a blend follow some stages, from the first one's row on.

    Args:
        nested: The nested mixtures that are to follow them too, with their numbers as sources.

    Returns:
        The new blend; and for each of `nested`, its stages in its own rows.
    """
    blends = []
    for stage in stages:
        new = blend_of(stage.shares)
        blends.append(Ramped(blend_of(stage.before), new, stage) if stage.ramp else new)
    staged = blend if isinstance(blend, Staged) else Staged({0: (blend, blend.counts(0))})
    staged = staged.followed_by([stage.row for stage in stages], blends)
    if not nested:
        return staged, {}
    inner: dict[str, list[Stage]] = {name: [] for name in nested}
    for stage, part in zip(stages, blends, strict=True):
        starts = staged.counts(stage.row).tolist()
        for name, number in nested.items():
            shares, before = shares_within(stage.shares, name), shares_within(stage.before, name)
            old = new_rows = 0
            if isinstance(part, Ramped) and before != shares:
                old, new_rows = int(part.old_draws[number]), int(part.new_draws[number])
            inner[name].append(Stage(starts[number], shares, old + new_rows, before, old))
    return staged, inner


class Staged:
    """One blend after another, each with the offset that makes its counts go on from the last."""

    def __init__(self, by_row: Mapping[int, tuple[Blend, Ints]]) -> None:
        self._parts = Piecewise(by_row)

    def followed_by(self, rows: Sequence[int], blends: Sequence[Blend]) -> "Staged":
        """Returns a copy in which these blends replace all from the first one's row on."""
        parts, (last, offset) = self._parts.before(rows[0]), self._parts.at(rows[0])
        for row, blend in zip(rows, blends, strict=True):
            offset = offset + last.counts(row) - blend.counts(row)
            parts[row], last = (blend, offset), blend
        return Staged(parts)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        numbers = np.searchsorted(self._parts.starts, positions, "right") - 1
        source, draw = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(numbers):
            here, (blend, offset) = numbers == number, self._parts.values[number]
            chosen, count = blend.locate(positions[here])
            source[here], draw[here] = chosen, count + offset[chosen]
        return source, draw

    def counts(self, position: int) -> Ints:
        blend, offset = self._parts.at(position)
        # In a later phase, a source may be so far on that an infinite run's count would overflow.
        return offset + np.minimum(blend.counts(position), sys.maxsize - offset.clip(0))

    def position_of(self, source: int, draw: int) -> int:
        starts = self._parts.starts
        number = bisect.bisect_right(starts, draw, key=lambda at: self.counts(at)[source]) - 1
        blend, offset = self._parts.values[number]
        return blend.position_of(source, draw - int(offset[source]))


class Ramped:
    """A ramp, as a merge of some rows of an old blend and some of a new one.

    Over a time from 0 to 1, the old blend's rate falls linearly to nothing, and the new one's rises
    from nothing. So old row k of n comes at 1 - sqrt(1 - (k + 1/2) / n), and new row m of n at
    sqrt((m + 1/2) / n). Each step of that comparison is rounded as IEEE 754 lays down, so all
    machines agree.

    The old blend goes on from the ramp's start, and the new one leads up to its end.
    """

    def __init__(self, old: Blend, new: Blend, stage: Stage) -> None:
        self._old, self._old_rows = old, stage.old_rows
        self._new, self._new_rows = new, stage.ramp - stage.old_rows
        # The old blend gives its rows from `_start` to `_turn`, and the new one the rest.
        self._start, self._turn, self._end = stage.row, stage.row + stage.old_rows, stage.end
        self._old_in_all = old.counts(self._turn)
        self.old_draws = self._old_in_all - old.counts(self._start)  # of each source, in the ramp
        self.new_draws = new.counts(self._end) - new.counts(self._turn)

    def _new_among(self, rows: Ints) -> Ints:
        """Counts the new blend's rows among the ramp's first `rows`."""
        old, new = float(self._old_rows), float(self._new_rows)
        least, most = np.maximum(rows - self._old_rows, 0), np.minimum(rows, self._new_rows)
        if not old or not new:
            return least

        def comes_in_time(m: Ints) -> NDArray[np.bool_]:
            """Whether new row m comes before the old row that would otherwise be the last."""
            old_left = old - (rows - 1 - m) - 0.5
            return np.sqrt(np.abs(m + 0.5) / new) + np.sqrt(np.abs(old_left) / old) < 1

        time = rows / (old + np.sqrt(np.maximum(old * old + (new - old) * rows, 0)))
        count = np.clip(np.rint(new * time * time).astype(np.int64), least, most)  # a close guess
        while (too_few := (count < most) & comes_in_time(count)).any():
            count += too_few
        while (too_many := (count > least) & ~comes_in_time(count - 1)).any():
            count -= too_many
        return count

    def counts(self, position: int) -> Ints:
        if position >= self._end:
            return self._old_in_all + self._new.counts(position)
        new = int(self._new_among(np.array([position - self._start]))[0])
        return self._old.counts(position - new) + self._new.counts(self._turn + new)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        source, draw = np.empty_like(positions), np.empty_like(positions)
        after = positions >= self._end
        source[after], draw[after] = self._new.locate(positions[after])
        draw[after] += self._old_in_all[source[after]]
        inside = np.flatnonzero(~after)
        if not len(inside):
            return source, draw
        inside = inside[positions[inside].argsort()]
        edges = run_starts(positions[inside] // RANDOM_BLOCK)
        for first, stop in itertools.pairwise(edges.tolist()):
            here = inside[first:stop]
            start = int(positions[here[0]])
            sources, draws = self._run(start, int(positions[here[-1]]) + 1)
            places = positions[here] - start
            source[here], draw[here] = sources[places], draws[places]
        return source, draw

    def _run(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Returns the source and the draw at each position of a range within the ramp."""
        new = self._new_among(np.arange(start, stop + 1) - self._start)
        is_new, before = np.diff(new) > 0, new[:-1]
        sources = np.empty(stop - start, np.int64)
        sources[is_new], _ = self._new.locate(self._turn + before[is_new])
        sources[~is_new], _ = self._old.locate((np.arange(start, stop) - before)[~is_new])
        return sources, number_draws(sources, self.counts(start))

    def position_of(self, source: int, draw: int) -> int:
        if draw >= self.counts(self._end)[source]:
            return self._new.position_of(source, draw - int(self._old_in_all[source]))
        ramp = range(self._start, self._end)
        return ramp[bisect.bisect_right(ramp, draw, key=lambda at: self.counts(at)[source]) - 1]
