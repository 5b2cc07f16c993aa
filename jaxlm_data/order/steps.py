"""Which rows each step holds, under changing batch sizes, a list of skips and the ends of epochs.

Steps deliver rows one after another. A *place* counts the delivered rows, and a *row* counts all of
them, so the two differ by what has been skipped. The hard part is that each skip is written in the
step numbers that the skips before it left, and may lie before, after or around them.

Where each epoch ends on a batch, the rows that fill no whole one are either a step that delivers
fewer rows than its size, or a gap like that of a skip. So places never count filler.
"""

import bisect
import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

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


def counts_by_step(name: str, value: int | Mapping[int, int], first: int = 0) -> Piecewise[int]:
    """Checks a count, or {step: count}, and returns what holds from step `first` on.

    An entry that changes nothing is left out.
    """
    given = value if isinstance(value, Mapping) else {0: value}
    entries = sorted(
        (integer(f"each step of {name}", step), integer(name, count, 1))
        for step, count in given.items()
    )
    if not entries or entries[0][0] > first:
        raise ValueError(f"{name} must say what holds from step {first}, but is {value!r}.")
    entries = list({max(step, first): count for step, count in entries}.items())
    runs = itertools.groupby(entries, lambda entry: entry[1])
    return Piecewise(dict(next(run) for _, run in runs))


class Past(NamedTuple):
    """The steps of a run's earlier phases. Each list holds pairs or triples, as JSON has them.

    Attributes:
        step: The first one after them.
        sizes: The rows that each step delivered, after the step from which that held.
        gaps: As `Steps.gaps`, with any just before `step`.
        skips: The start and the stop of each skip that those phases were given.
        phases: Each one's first step, the tokens before that, and the tokens in one of its rows.
        tokens: All that they have delivered.
    """

    step: int = 0
    sizes: Sequence[Sequence[int]] = ()
    gaps: Sequence[Sequence[int]] = ()
    skips: Sequence[Sequence[int]] = ()
    phases: Sequence[Sequence[int]] = ()
    tokens: int = 0


NO_PAST = Past()


class EpochEnds(NamedTuple):
    """The row after each epoch, and whether to "pad" or "drop" a last batch that is not full."""

    rows: range
    remainder: str


class _Counts(Piecewise[int]):
    """The rows in each step."""

    def __init__(self, by_start: Mapping[int, int]) -> None:
        super().__init__(by_start)
        lengths = zip(itertools.pairwise(self.starts), self.values, strict=False)
        self._places = [0, *itertools.accumulate((b - a) * rows for (a, b), rows in lengths)]

    def place(self, step: int) -> int:
        i = self.index_at(step)
        return self._places[i] + (step - self.starts[i]) * self.values[i]

    def step_of(self, place: int) -> int:
        i = bisect.bisect_right(self._places, place) - 1
        return self.starts[i] + (place - self._places[i]) // self.values[i]


class _Gaps:
    """The rows that are left out just before each of some places."""

    def __init__(self, counts: dict[int, int]) -> None:
        self.counts, self.places = counts, list(counts)
        self.left_out = [0, *itertools.accumulate(counts.values())]  # before each gap, and in all
        self._firsts = [place + n for place, n in zip(self.places, self.left_out, strict=False)]

    def row(self, place: int) -> int:
        return place + self.left_out[bisect.bisect_right(self.places, place)]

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

    In a later phase, the sizes and the skips before its first step are those of its `past`.

    Attributes:
        sizes: The rows in a batch, from each of some steps on.
        counts: Those of them that are delivered, which are fewer where an epoch ends.
        gaps: How many rows are left out just before each of some places.
        skips: As they were given.
        first_row: The first row that no earlier phase has delivered or skipped.
        first_ragged: The step after the first epoch that fills no whole batches, if there is one.
    """

    def __init__(
        self,
        size: int | Mapping[int, int],
        skip: Iterable[range] = (),
        past: Past = NO_PAST,
        epochs: EpochEnds | None = None,
    ) -> None:
        self.past, self.epochs, own = past, epochs, counts_by_step("size", size, past.step)
        sizes = counts_by_step("size", {step: n for step, n in past.sizes} | own.by_start)
        self.sizes = self.counts = _Counts(sizes.by_start)
        self.skips = [skip] if isinstance(skip, range) else list(skip)
        self.first_ragged: int | None = None
        self._cuts: list[tuple[int, int]] = []
        self._dropped = _Gaps({})  # at the ends of epochs, among the rows that no skip leaves out
        for steps in self.skips:
            if epochs:  # the skips before it have moved their ends
                self._end_epochs(epochs, self._merge_skips())
            self._cuts.append(self._cut(steps))
        for earlier, later in itertools.pairwise(self.skips) if epochs else ():
            # A later phase could not tell what `earlier` held, unless that lies in its past.
            if later.start < earlier.start >= past.step:
                raise ValueError(
                    f"With epochs, skips must be in the order of their steps, but {later} follows "
                    f"{earlier}. Put it first, and number the other by the steps that it leaves."
                )
        self.gaps = self._skipped = self._merge_skips()
        if past.step and self._skipped != _merge_cuts(self._cuts):
            self._cuts = list(self._skipped.items())
        if epochs:
            self._end_epochs(epochs, self._skipped)
            self.gaps = _merge_cuts([*self._skipped.items(), *self._dropped.counts.items()])
        self._gaps = _Gaps(self.gaps)
        self.first_row = self.place(past.step) + sum(rows for _, rows in past.gaps)

    def with_epochs(self, epochs: EpochEnds) -> "Steps":
        return Steps(self.sizes.by_start, self.skips, self.past, epochs)

    def _end_epochs(self, epochs: EpochEnds, skipped: dict[int, int]) -> None:
        """Works out `counts` and what is dropped, by filling each epoch's batches in turn."""
        sizes, step, unskipped = self.sizes, self.past.step, _Gaps(skipped).delivered
        counts, dropped = dict(sizes.by_start), collections.Counter[int]()
        place = done = sizes.place(step)
        self.first_ragged = None
        for end in map(unskipped, epochs.rows):
            if end <= done:
                continue
            filled, place, done = sizes.place(step) + end - done, place + end - done, end
            step = sizes.step_of(filled)
            if not (rest := filled - sizes.place(step)):
                continue
            if epochs.remainder == "pad":
                counts |= {step: rest, step + 1: sizes.at(step + 1)}
                step += 1
            else:
                place -= rest
                dropped[place] += rest
            self.first_ragged = step if self.first_ragged is None else self.first_ragged
        self.counts, self._dropped = _Counts(counts), _Gaps(dropped)

    def _merge_skips(self) -> dict[int, int]:
        """A later phase may repeat the skips of the earlier ones or not. They hold either way."""
        merged = _merge_cuts(self._cuts)
        if not self.past.step:
            return merged
        first, place = self.past.step, self.place(self.past.step)
        known, repeated = collections.Counter(map(tuple, self.past.skips)), []
        for steps, cut in zip(self.skips, self._cuts, strict=False):
            known[steps.start, steps.stop] -= 1
            if known[steps.start, steps.stop] >= 0:
                repeated.append(cut)
            elif steps.start < first:
                raise ValueError(
                    f"The skip from {steps.start} to {steps.stop} begins before this phase does, "
                    f"at step {first}, and the earlier phase did not have it. Begin it at {first} "
                    "or later."
                )
        gaps = {at: rows for at, rows in self.past.gaps}
        if added := merged.get(place, 0) - _merge_cuts(repeated).get(place, 0):
            gaps[place] = gaps.get(place, 0) + added
        return gaps | {at: rows for at, rows in merged.items() if at > place}

    def skipped_before(self, place: int) -> dict[int, int]:
        """Returns the gaps before a place as they would be if no epoch's end were dropped."""
        return {at: n for at, n in self._skipped.items() if self._dropped.delivered(at) < place}

    def as_past(self, step: int, slots: int, rows: int) -> Past:
        """Returns the past of a phase that begins at `step`.

        Args:
            slots: The tokens in a row of this phase.
            rows: How many of those it has delivered by then.
        """
        past = self.past
        skips = collections.Counter((steps.start, steps.stop) for steps in self.skips)
        skips |= collections.Counter((start, stop) for start, stop in past.skips)
        return Past(
            step,
            sizes=list(self.counts.before(step).items()),
            gaps=[gap for gap in self.gaps.items() if step and gap[0] <= self.place(step)],
            skips=list(skips.elements()),
            phases=[*past.phases, (past.step, past.tokens, slots)],
            tokens=past.tokens + rows * slots,
        )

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
        start = self._dropped.row(self.place(steps.start))
        return start, self._dropped.row(self.place(steps.stop) - 1) + 1 - start

    def size(self, step: int) -> int:
        return self.sizes.at(step)

    def place(self, step: int) -> int:
        return self.counts.place(step)

    def step_of(self, place: int) -> int:
        return self.counts.step_of(place)

    def holding(self, rows: int) -> int:
        """Returns the fewest steps that deliver so many rows."""
        return self.step_of(rows - 1) + 1 if rows else 0

    def row(self, place: int) -> int:
        return self._gaps.row(place)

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
