"""Arithmetic on half-open ranges: the parts of a corpus, or of some rows, that a view keeps.

`subset` and `split` choose a few ranges, which are kept as `Ranges`, a tuple that can be hashed and
written into a state. A shuffled corpus has a range for each of perhaps a billion documents, so all
the arithmetic is done on arrays, in two forms:

- `starts` and `stops`, two arrays of equal length.
- A *run table*, for ranges that are joined end to end into a view. Each row holds where one run
  starts in the view, and where it starts in the sequence below. A last row holds the view's size.
  This is `Range` in core/core.h. No run is empty, unless the whole table is.
"""

import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from jaxlm_data.arrays import NO_INTS, Ints, count_up
from jaxlm_data.lazy_table import Table, part_of
from jaxlm_data.order.weights import exact_weight

Ranges = tuple[tuple[int, int], ...]
Intervals = tuple[Ints, Ints]  # starts and stops

_AT_ONCE = 1 << 20  # runs
_NUMBER = r"\s*((?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*"


def subset_ranges(spec: str, n: int, unit: str) -> Ranges:
    """Returns [int(n * a), int(n * b)) for each range of a string like "0.0-0.2,0.5-0.7"."""
    if not isinstance(spec, str):
        raise TypeError(f"A subset is a string such as '0.0-0.2,0.5-0.7', not {spec!r}.")
    shares = []
    for part in spec.split(","):
        found = re.fullmatch(f"{_NUMBER}-{_NUMBER}", part)
        if not found or not float(found[1]) < float(found[2]) <= 1:
            raise ValueError(
                f"Each range of a subset is 'a-b' with 0 <= a < b <= 1, but {spec!r} has {part!r}."
            )
        shares.append((float(found[1]), float(found[2])))
    if any(a[1] > b[0] for a, b in itertools.pairwise(sorted(shares))):
        raise ValueError(f"The ranges of subset {spec!r} overlap. Merge them, or use repeat().")
    ranges = tuple((int(n * a), int(n * b)) for a, b in shares if int(n * a) < int(n * b))
    if not ranges:
        raise ValueError(f"Subset {spec!r} of {n} {unit} is empty. Widen it.")
    return ranges


def split_points(weights: Sequence[float], n: int) -> list[int]:
    """Returns where each part of a split ends."""
    exact = [exact_weight(f"part {i}", weight) for i, weight in enumerate(weights)]
    if not exact or not all(exact):
        given = f"({', '.join(map(str, weights))})"
        raise ValueError(f"split needs a positive weight for each part, but got {given}.")
    if len(exact) == 1:
        example = f"{weights[0]}, {float(1 - exact[0])}" if exact[0] < 1 else "9, 1"
        raise ValueError(
            f"split needs a weight for each of two or more parts, but got only {weights[0]}, and "
            f"that part would be everything. Give them all, as in split({example})."
        )
    return [n * upto // sum(exact) for upto in itertools.accumulate(exact)]


def parts_between(points: Sequence[int], whole: str, may_be_empty: bool = False) -> list[Ranges]:
    """Returns the parts that end at `points`."""
    parts = list(itertools.pairwise([0, *points]))
    for i, (start, stop) in enumerate(parts):
        if start >= stop and not may_be_empty:
            raise ValueError(f"Part {i} of the split of {whole} is empty. Raise its weight.")
    return [(part,) for part in parts]


def table_between(starts: Ints, stops: Ints) -> Ints:
    """Returns the run table that joins some ranges in the order given, without the empty ones."""
    sizes = (stops - starts)[starts < stops]
    if not len(sizes):
        return np.zeros((2, 2), np.int64)
    table = np.zeros((len(sizes) + 1, 2), np.int64)
    table[1:, 0], table[:-1, 1] = sizes.cumsum(), starts[starts < stops]
    return table


def table_of(ranges: Ranges) -> Ints:
    return table_between(*np.array(ranges, np.int64).reshape(-1, 2).T)


def runs_between(table: Table, start: int, stop: int) -> tuple[Ints, Ints]:
    """Returns the starts and stops, in the sequence below a view, of one range of the view."""
    start, stop = max(start, 0), min(stop, int(table[-1, 0]))
    if start >= stop:
        return NO_INTS, NO_INTS
    first, last = part_of(table, np.s_[:, 0]).searchsorted([start, stop - 1], "right")
    rows = table[first - 1 : last + 1]
    starts, stops = rows[:-1, 1].copy(), rows[:-1, 1] + np.diff(rows[:, 0])
    starts[0] += start - rows[0, 0]
    stops[-1] -= rows[-1, 0] - stop
    return starts, stops


def compose_ranges(outer: Ranges, inner: Iterable[tuple[int, int]]) -> Ranges:
    """Maps ranges of the view that joins `outer` to ranges of the sequence below that view."""
    table = table_of(outer)
    return tuple(run for each in inner for run in as_ranges(*runs_between(table, *each)))


def as_ranges(starts: Ints, stops: Ints) -> Ranges:
    return tuple(zip(starts.tolist(), stops.tolist(), strict=True))


def compose_tables(upper: Table, lower: Ints) -> Ints:
    """Returns one run table for a view (`upper`) of another view (`lower`)."""
    firsts = upper[:-1, 1]
    if len(upper) == 2 and not firsts[0] and upper[-1, 0] == lower[-1, 0]:  # it shows everything
        return lower
    edges = np.ascontiguousarray(lower[:, 0])
    _, starts, stops = intersect_ranges(
        firsts, firsts + np.diff(upper[:, 0]), edges[:-1], edges[1:]
    )
    runs = edges.searchsorted(starts, "right") - 1
    shifts = lower[runs, 1] - edges[runs]
    return table_between(starts + shifts, stops + shifts)


def intersect_ranges(
    firsts: Ints, lasts: Ints, starts: Table, stops: Table
) -> tuple[Ints, Ints, Ints]:
    """Intersects each range [firsts[i], lasts[i]) with some sorted, disjoint ranges.

    Returns:
        For each intersection, its i, its start and its stop.
    """
    lows = stops.searchsorted(firsts, "right")
    counts = np.where(firsts < lasts, starts.searchsorted(lasts) - lows, 0)
    which, owners = count_up(lows, counts), np.arange(len(counts)).repeat(counts)
    return (
        owners,
        np.maximum(starts[which], firsts[owners]),
        np.minimum(stops[which], lasts[owners]),
    )


def merge_ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Sorts ranges, and joins those that touch or overlap."""
    if not len(starts):
        return starts, stops
    starts, stops = np.sort(starts), np.sort(stops)
    is_gap = starts[1:] > stops[:-1]
    return starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]


def subtract_ranges(ranges: Intervals, others: Intervals) -> Intervals:
    """Returns what some ranges hold outside some others, which are sorted and disjoint."""
    gaps = np.append(0, others[1]), np.append(others[0], np.iinfo(np.int64).max)
    _, starts, stops = intersect_ranges(*ranges, *gaps)
    return starts[starts < stops], stops[starts < stops]


def join_ranges(parts: Iterable[Intervals]) -> Intervals:
    """Merges the ranges of several parts."""
    starts, stops = zip((NO_INTS, NO_INTS), *parts, strict=True)
    return merge_ranges(np.concatenate(starts), np.concatenate(stops))


def ranges_below(table: Table, starts: Ints, stops: Ints) -> Intervals:
    """Returns where some ranges of a view lie in the sequence below it, in the view's order."""
    if len(table) == 2:
        return starts + table[0, 1], stops + table[0, 1]
    edges = part_of(table, np.s_[:, 0])
    _, starts, stops = intersect_ranges(
        starts, stops, part_of(edges, np.s_[:-1]), part_of(edges, np.s_[1:])
    )
    runs = table[edges.searchsorted(starts, "right") - 1]
    shifts = runs[:, 1] - runs[:, 0]
    return starts + shifts, stops + shifts


def ranges_above(table: Table, starts: Ints, stops: Ints) -> Intervals:
    """Returns the merged ranges of a view that show some sorted ranges of the sequence below."""

    def within(runs: Ints) -> Intervals:
        at, firsts = runs[:-1].T
        which, lows, highs = intersect_ranges(firsts, firsts + np.diff(runs[:, 0]), starts, stops)
        shifts = (at - firsts)[which]
        return merge_ranges(lows + shifts, highs + shifts)

    firsts = range(0, len(table) - 1, _AT_ONCE)
    return join_ranges(within(table[first : first + _AT_ONCE + 1]) for first in firsts)


def count_below(ranges: Intervals, positions: Ints) -> Ints:
    """Counts what some sorted, disjoint ranges hold before each position."""
    starts, stops = (np.append(0, edges) for edges in ranges)
    last = starts.searchsorted(positions, "right") - 1
    return (stops - starts).cumsum()[last] - np.maximum(stops[last] - positions, 0)
