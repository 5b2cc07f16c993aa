"""Tables of *runs*: the stretches of a column that a view joins, in the view's order.

A row is a run's start in the view and its start in the column, as `Range` in core/core.h. A last
row holds the view's size. No run is empty, unless the whole table is.
"""

import numpy as np

from jaxlm_data.arrays import NO_INTS, Ints, count_up
from jaxlm_data.order.ranges import Ranges


def table_of(ranges: Ranges) -> Ints:
    rows, at = [], 0
    for start, stop in ranges:
        rows.append((at, start))
        at += stop - start
    return np.array([*rows, (at, 0)], np.int64)


def table_between(starts: Ints, stops: Ints) -> Ints:
    """As `table_of`, for arrays. Empty runs are left out."""
    sizes = (stops - starts)[starts < stops]
    if not len(sizes):
        return np.zeros((2, 2), np.int64)
    return np.c_[np.append(0, sizes.cumsum()), np.append(starts[starts < stops], 0)]


def composed(outer: Ints, inner: Ints) -> Ints:
    """Returns the runs in a column of a view of a view of it."""
    firsts = outer[:-1, 1]
    if len(outer) == 2 and not firsts[0] and outer[-1, 0] == inner[-1, 0]:
        return inner
    places = np.ascontiguousarray(inner[:, 0])
    _, starts, stops = overlaps(firsts, firsts + np.diff(outer[:, 0]), places[:-1], places[1:])
    which = places.searchsorted(starts, "right") - 1
    shifts = inner[which, 1] - places[which]
    return table_between(starts + shifts, stops + shifts)


def runs_between(table: Ints, start: int, stop: int) -> tuple[Ints, Ints]:
    """Returns the starts and stops in the column of a range of the view."""
    start, stop = max(start, 0), min(stop, int(table[-1, 0]))
    if start >= stop:
        return NO_INTS, NO_INTS
    first, last = table[:, 0].searchsorted([start, stop - 1], "right")
    rows = table[first - 1 : last + 1]
    starts, stops = rows[:-1, 1].copy(), rows[:-1, 1] + np.diff(rows[:, 0])
    starts[0] += start - rows[0, 0]
    stops[-1] -= rows[-1, 0] - stop
    return starts, stops


def overlaps(firsts: Ints, lasts: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
    """Cuts sorted, disjoint ranges by each [first, last).

    Returns:
        For each piece, the number of its [first, last), and its own start and stop.
    """
    lows = stops.searchsorted(firsts, "right")
    counts = np.where(firsts < lasts, starts.searchsorted(lasts) - lows, 0)
    which, owners = count_up(lows, counts), np.arange(len(counts)).repeat(counts)
    return (
        owners,
        np.maximum(starts[which], firsts[owners]),
        np.minimum(stops[which], lasts[owners]),
    )


def merged(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Sorts ranges, and joins those that touch or overlap."""
    if not len(starts):
        return starts, stops
    starts, stops = np.sort(starts), np.sort(stops)
    is_gap = starts[1:] > stops[:-1]
    return starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]
