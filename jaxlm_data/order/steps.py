"""Which rows each step holds, under a ramp of batch sizes and a list of skips."""

import bisect
import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import integer


def by_step(name: str, value: int | Mapping[int, int]) -> dict[int, int]:
    """Reads a count or {step: count} as a sorted dict in which each entry is a change."""
    given = value if isinstance(value, Mapping) else {0: value}
    entries = sorted(
        (integer(f"each step of {name}", step), integer(name, count, 1))
        for step, count in given.items()
    )
    if not entries or entries[0][0]:
        raise ValueError(f"{name} must say what holds from step 0, but is {value!r}.")
    return dict(next(run) for _, run in itertools.groupby(entries, lambda entry: entry[1]))


def at_step(schedule: dict[int, int], step: int) -> int:
    return schedule[0 if len(schedule) == 1 else max(start for start in schedule if start <= step)]


class Steps:
    """Steps deliver rows one after another; a *place* counts those, and a *row* counts all."""

    def __init__(self, size: int | Mapping[int, int], skip: Iterable[range] = ()) -> None:
        self.sizes = by_step("size", size)
        self._starts, self._places = list(self.sizes), [0]
        for start, stop in itertools.pairwise(self._starts):
            self._places.append(self._places[-1] + (stop - start) * self.sizes[start])
        self.gaps: dict[int, int] = {}  # place -> rows left out just before it
        for steps in [skip] if isinstance(skip, range) else skip:
            if not isinstance(steps, range):
                raise TypeError(f"skip must be a list of range(start, stop), but holds {steps!r}.")
            if steps.step != 1 or not 0 <= steps.start <= steps.stop:
                raise ValueError(f"A skip needs 0 <= start <= stop and step 1, but is {steps}.")
            if steps:
                self._cut(self.place(steps.start), self.place(steps.stop))

    def _cut(self, start: int, stop: int) -> None:
        gaps = {start: stop - start}
        for place, rows in self.gaps.items():
            moved = place if place < start else max(start, place - (stop - start))
            gaps[moved] = gaps.get(moved, 0) + rows
        self.gaps = dict(sorted(gaps.items()))

    def size(self, step: int) -> int:
        return self.sizes[self._starts[bisect.bisect_right(self._starts, step) - 1]]

    def place(self, step: int) -> int:
        i = bisect.bisect_right(self._starts, step) - 1
        return self._places[i] + (step - self._starts[i]) * self.sizes[self._starts[i]]

    def step_of(self, place: int) -> int:
        i = bisect.bisect_right(self._places, place) - 1
        return self._starts[i] + (place - self._places[i]) // self.sizes[self._starts[i]]

    def row(self, place: int) -> int:
        return place + sum(rows for at, rows in self.gaps.items() if at <= place)

    def rows(self, places: Ints) -> Ints:
        if not self.gaps:
            return places
        left_out = np.cumsum([0, *self.gaps.values()])
        return places + left_out[np.searchsorted(list(self.gaps), places, "right")]

    def delivered(self, rows: int) -> int:
        """Counts how many of the first `rows` rows no skip leaves out."""
        for place, count in self.gaps.items():
            if rows > place:
                rows = max(place, rows - count)
        return rows
