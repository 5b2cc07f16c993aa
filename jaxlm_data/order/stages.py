"""Blends that change: at once in a stage, or little by little in a ramp."""

import bisect
import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.arrays import Ints, run_starts
from jaxlm_data.order.blend import RANDOM_BLOCK, Blend, numbered
from jaxlm_data.order.weights import Path, Shares, within


class Change(NamedTuple):
    """New shares from a row on, as they were asked for."""

    row: int
    shares: Shares
    ramp: int = 0  # the rows that it takes to reach them

    @property
    def end(self) -> int:
        return self.row + self.ramp

    @property
    def rows(self) -> int | str:
        """Its row; or for a ramp, a range such as "100-300"."""
        return f"{self.row}-{self.end}" if self.ramp else self.row


class Fade(NamedTuple):
    """The rows of a ramp: how many follow the shares `before` it, and how many the new ones."""

    before: Shares | None
    old: int
    new: int


class Stage(NamedTuple):
    """What a mixture does from a row on. Shares of None stand for its own first weights."""

    row: int
    shares: Shares | None
    fade: Fade | None = None

    def paths(self) -> list[Path]:
        before = self.fade.before if self.fade else None
        return [*(self.shares or ()), *(before or ())]


def effective(changes: Iterable[Change]) -> list[Change]:
    """Leaves out the changes that change nothing."""
    kept: list[Change] = []
    for change in changes:
        if not kept or change.shares != kept[-1].shares or change.row < kept[-1].end:
            kept.append(change)
    return kept


def stages_of(changes: Sequence[Change]) -> list[Stage]:
    """The first change must be no ramp."""
    stages = [Stage(changes[0].row, changes[0].shares)]
    for last, (row, shares, ramp) in itertools.pairwise(changes):
        fade = Fade(last.shares, ramp - ramp // 2, ramp // 2) if ramp else None
        stages.append(Stage(row, shares, fade))
    return stages


def steer(
    blend: Blend,
    stages: Sequence[Stage],
    blend_of: Callable[[Shares | None], Blend],
    nested: Mapping[str, int],
) -> tuple[Blend, dict[str, list[Stage]]]:
    """Has a blend follow some stages from the first one's row on.

    Returns the new blend, and the stages in its own rows that each nested mixture must then follow.
    `nested` gives those mixtures' numbers among the sources.
    """
    blends = []
    for row, shares, fade in stages:
        new = blend_of(shares)
        blends.append((row, Faded(blend_of(fade.before), new, row, fade) if fade else new))
    staged = (blend if isinstance(blend, Staged) else Staged(blend)).followed_by(blends)
    if not nested:
        return staged, {}
    inner: dict[str, list[Stage]] = {name: [] for name in nested}
    for (row, shares, fade), (_, part) in zip(stages, blends, strict=True):
        starts = staged.counts(row).tolist()
        for name, number in nested.items():
            stage = Stage(starts[number], within(shares, name))
            if fade and isinstance(part, Faded) and within(fade.before, name) != stage.shares:
                old, new_rows = (int(counts[number]) for counts in part.parts)
                stage = stage._replace(fade=Fade(within(fade.before, name), old, new_rows))
            inner[name].append(stage)
    return staged, inner


class Staged:
    """One blend after another. A stage from row a adds its own blend's C(i) - C(a)."""

    def __init__(self, first: Blend) -> None:
        self.starts, self.blends, self.offsets = [0], [first], [first.counts(0)]

    def followed_by(self, stages: Sequence[tuple[int, Blend]]) -> "Staged":
        """Returns a copy in which these stages replace all from the first one's row on."""
        changed = copy.copy(self)
        kept = bisect.bisect_right(self.starts, stages[0][0])
        changed.starts, changed.blends = self.starts[:kept], self.blends[:kept]
        changed.offsets = self.offsets[:kept]
        for start, blend in stages:
            changed.offsets.append(changed.counts(start) - blend.counts(start))
            changed.starts.append(start)
            changed.blends.append(blend)
        return changed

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

    def position_of(self, source: int, draw: int) -> int:
        stage = bisect.bisect_right(self.starts, draw, key=lambda at: self.counts(at)[source]) - 1
        return self.blends[stage].position_of(source, draw - int(self.offsets[stage][source]))


class Faded:
    """A ramp from `start` on, as a merge of some rows of an old blend and some of a new one.

    Over a time from 0 to 1, the old blend's rate falls linearly to nothing, and the new one's rises
    from nothing. So old row k of n comes at 1 - sqrt(1 - (k + 1/2) / n), and new row m of n at
    sqrt((m + 1/2) / n). Each step of that comparison is rounded as IEEE 754 lays down, so all
    machines agree. The old blend goes on from `start`, and the new one leads up to the ramp's end.
    """

    def __init__(self, old: Blend, new: Blend, start: int, fade: Fade) -> None:
        self._old, self._new, self._old_rows, self._new_rows = old, new, fade.old, fade.new
        self._start, self._turn, self._end = start, start + fade.old, start + fade.old + fade.new
        self._old_in_all = old.counts(self._turn)
        by_old = self._old_in_all - old.counts(start)
        self.parts = by_old, new.counts(self._end) - new.counts(self._turn)  # each source's draws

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
        return sources, numbered(sources, self.counts(start))

    def position_of(self, source: int, draw: int) -> int:
        if draw >= self.counts(self._end)[source]:
            return self._new.position_of(source, draw - int(self._old_in_all[source]))
        ramp = range(self._start, self._end)
        return ramp[bisect.bisect_right(ramp, draw, key=lambda at: self.counts(at)[source]) - 1]
