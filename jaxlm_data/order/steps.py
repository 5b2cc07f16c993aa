"""Which rows each step holds, under changing batch sizes and a list of skips.

Steps deliver rows one after another. A *place* counts the delivered rows, and a *row* counts all of
them, so the two differ by what has been skipped. The hard part is that each skip is written in the
step numbers that the skips before it left, and may lie before, after or around them.
"""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import integer
from jaxlm_data.lazy import cached_property

T = TypeVar("T")


class Piecewise(Generic[T]):
    """A value that changes at some steps or rows: each holds from its start until the next."""

    def __init__(self, by_start: Mapping[int, T]) -> None:
        self.by_start = dict(sorted(by_start.items()))
        self.starts, self.values = list(self.by_start), list(self.by_start.values())

    def index_at(self, position: int) -> int:
        return bisect.bisect_right(self.starts, position) - 1

    def at(self, position: int) -> T:
        return self.values[self.index_at(position)]

    def before(self, position: int) -> dict[int, T]:
        """Returns the values that begin before a position, by their starts."""
        count = bisect.bisect_left(self.starts, position)
        return dict(zip(self.starts[:count], self.values, strict=False))


def counts_by_step(name: str, value: int | Mapping[int, int]) -> Piecewise[int]:
    """Checks a count, or {step: count}. An entry that changes nothing is left out."""
    given = value if isinstance(value, Mapping) else {0: value}
    entries = sorted(
        (integer(f"each step of {name}", step), integer(name, count, 1))
        for step, count in given.items()
    )
    if not entries or entries[0][0]:
        raise ValueError(f"{name} must say what holds from step 0, but is {value!r}.")
    runs = itertools.groupby(entries, lambda entry: entry[1])
    return Piecewise(dict(next(run) for _, run in runs))


class _Gaps:
    """The rows that are left out just before each of some places."""

    def __init__(self, counts: dict[int, int]) -> None:
        self.counts, self.places = counts, list(counts)
        self.left_out = [0, *itertools.accumulate(counts.values())]  # before each gap, and in all
        self._firsts = [place + n for place, n in zip(self.places, self.left_out, strict=False)]

    def delivered(self, rows: int) -> int:
        begun = bisect.bisect_right(self._firsts, rows)
        return max(self.places[begun - 1], rows - self.left_out[begun]) if begun else rows


def _merge_cuts(cuts: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Turns (place, rows) cuts, each numbered after those before it, into sorted gaps."""
    if all(a[0] < b[0] for a, b in itertools.pairwise(cuts)):  # none moves an earlier one
        return dict(cuts)
    half = len(cuts) // 2
    later = _Gaps(_merge_cuts(cuts[half:]))
    counts = dict(later.counts)
    for place, rows in _merge_cuts(cuts[:half]).items():
        moved = later.delivered(place)
        counts[moved] = counts.get(moved, 0) + rows
    return dict(sorted(counts.items()))


class Steps:
    """Converts between steps, places and rows.

    Attributes:
        gaps: How many rows are left out just before each place that follows a skip.
    """

    def __init__(self, size: int | Mapping[int, int], skip: Iterable[range] = ()) -> None:
        self.sizes = counts_by_step("size", size)
        self._places = [0]  # at which each size begins
        for start, stop in itertools.pairwise(self.sizes.starts):
            self._places.append(self._places[-1] + (stop - start) * self.sizes.at(start))
        skips = [skip] if isinstance(skip, range) else skip
        self._cuts = [self._cut(steps) for steps in skips]
        self.gaps = _merge_cuts(self._cuts)
        self._gaps = _Gaps(self.gaps)

    def _cut(self, steps: range) -> tuple[int, int]:
        if not isinstance(steps, range):
            raise TypeError(f"skip must be a list of range(start, stop), but holds {steps!r}.")
        if steps.step != 1 or not 0 <= steps.start <= steps.stop:
            raise ValueError(f"A skip needs 0 <= start < stop and step 1, but is {steps}.")
        if not steps:
            raise ValueError(
                f"The skip from {steps.start} to {steps.stop} is empty, since its stop is not "
                f"skipped. To skip step {steps.start} alone, stop at {steps.start + 1}."
            )
        start = self.place(steps.start)
        return start, self.place(steps.stop) - start

    def size(self, step: int) -> int:
        return self.sizes.at(step)

    def place(self, step: int) -> int:
        i = self.sizes.index_at(step)
        return self._places[i] + (step - self.sizes.starts[i]) * self.sizes.values[i]

    def step_of(self, place: int) -> int:
        i = bisect.bisect_right(self._places, place) - 1
        return self.sizes.starts[i] + (place - self._places[i]) // self.sizes.values[i]

    def holding(self, rows: int) -> int:
        """Returns the fewest steps that deliver so many rows."""
        return self.step_of(rows - 1) + 1 if rows else 0

    def row(self, place: int) -> int:
        return place + self._gaps.left_out[bisect.bisect_right(self._gaps.places, place)]

    def stage_row(self, step: int) -> int:
        """Returns the row at which new weights that were planned for a step begin.

        A skip must leave out the rows that its steps held, and those depend on every stage that
        began before its end. So a stage keeps its step only through the skips that end before it.
        From the first that does not, it keeps its row.
        """
        place = self.place(step)
        return place + self._left_out_by[bisect.bisect_right(self._furthest, place)]

    @cached_property
    def _furthest(self) -> list[int]:
        """For each skip, the furthest place at which it or one before it ends."""
        return list(itertools.accumulate((start + rows for start, rows in self._cuts), max))

    @cached_property
    def _left_out_by(self) -> list[int]:
        """The rows that the first so many skips leave out."""
        return [0, *itertools.accumulate(rows for _, rows in self._cuts)]

    def rows(self, places: Ints) -> Ints:
        if not self.gaps:
            return places
        starts, left_out = self._gap_arrays
        return places + left_out[starts.searchsorted(places, "right")]

    @cached_property
    def _gap_arrays(self) -> tuple[Ints, Ints]:
        most = 2**63 - 1  # no run gets further
        starts = np.array([min(place, most) for place in self._gaps.places])
        return starts, np.array([min(rows, most) for rows in self._gaps.left_out])

    def runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns the rows at a range of places, as ranges between the skips."""
        gaps = self._gaps.places
        inside = gaps[bisect.bisect_right(gaps, start) : bisect.bisect_left(gaps, stop)]
        edges = itertools.pairwise([start, *inside, stop])
        return [(self.row(a), self.row(a) + b - a) for a, b in edges]

    def delivered(self, rows: int) -> int:
        """Counts how many of the first `rows` rows no skip leaves out."""
        return self._gaps.delivered(rows)
