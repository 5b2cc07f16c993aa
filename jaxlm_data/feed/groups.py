"""How many steps the loader works out at once, in a *plan*, and how many it reads, in a *group*.

Both save overhead, and both delay the first of their steps. What a step costs cannot be known
ahead, with a cold disk or a user's own code. So each begins with one step, and then takes as many
as fit a short time. Slow steps are thus read one by one, on several threads. The batches are
the same either way.
"""

from __future__ import annotations

import functools
import threading
import time

from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.feed.prefetch import Group
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.sharding import Placement
from jaxlm_data.feed.step_plan import StepPlan
from jaxlm_data.io.traffic import Read, Traffic
from jaxlm_data.rows.columns import Column, assign_sides, row_bytes
from jaxlm_data.rows.measures import slots_in
from jaxlm_data.rows.reading import is_worth_splitting

MOST_GROUPED = 64  # steps
_GROUP_BYTES, _GROUP_SECONDS = 1 << 22, 0.02
_PLAN_ROWS, _PLAN_SECONDS = 1 << 15, 0.1


class _SharedPlan:
    """The plan of some steps, which the first thread to need it makes while any other waits."""

    def __init__(self, steps: range, numbers: Ints) -> None:
        self.steps, self.numbers = steps, numbers
        self.plan: StepPlan | None = None  # it stays None if any of the steps has a fault
        self.is_tried, self.lock = False, threading.RLock()
        self.is_measured, self.slots = False, 0  # in a row


class Grouper:
    """Divides a run's steps into groups, from any step on.

    Args:
        most: The most steps in a group.
        traffic: Where to count what they ask of storage.
    """

    def __init__(
        self, schedule: Schedule, placement: Placement | None, most: int, traffic: Traffic
    ) -> None:
        self._schedule, self._placement = schedule, placement
        self._most, self._traffic = most, traffic
        self._shared: _SharedPlan | None = None
        self._timely_plan = self._timely_group = 1  # steps, going by the last of each
        self._row_bytes = 0  # of a whole row
        self._first: int | None = None

    def next_group(self, start: int) -> Group:
        """Returns some steps from `start` on, which are not read until it is told to."""
        # Sizes also grow with the steps so far, so that frequent reweights throw little away.
        self._first = start if self._first is None else self._first
        grown, shared = (start - self._first) // 8, self._shared
        if shared is None or start not in shared.steps:
            numbers = (self._placement or self._schedule).row_numbers(start)
            count = max(min(self._timely_plan, 32 * grown, _PLAN_ROWS // max(numbers.size, 1)), 1)
            stop = min(start + count, self._schedule.next_change(start))
            shared = self._shared = _SharedPlan(range(start, stop), numbers)
        step_bytes = self._row_bytes * shared.numbers.size // self._schedule.pieces.at(start)
        fitting = _GROUP_BYTES // max(step_bytes, 1)
        size = max(min(self._most, self._timely_group, grown, fitting), 1)
        steps = range(start, min(start + size, shared.steps.stop))
        return Group(steps, size, functools.partial(self._read, shared))

    def _read(self, shared: _SharedPlan, group: Group) -> None:
        schedule, placement, buckets = self._schedule, self._placement, self._schedule.buckets
        if placement:
            placement.refuse_fork()
            if not shared.numbers.size:
                group.batches += [placement.without_shards(step) for step in group.steps]
                return
        with Read(group.steps, self._traffic).under_way():
            whole_plan, began = self._plan_of(shared), time.perf_counter()
            for steps in [group.steps] if whole_plan else [range(s, s + 1) for s in group.steps]:
                plan = whole_plan or StepPlan(schedule, steps, shared.numbers)
                for step, batch in zip(steps, plan.read(steps), strict=True):
                    if not shared.is_measured:
                        self._measure(shared, batch)
                    slots = buckets.slots[plan.bucket_of[step]] if buckets else shared.slots
                    group.rows = plan.real_rows
                    group.tokens[len(group.batches)] = plan.real_rows * slots
                    group.batches.append(placement.put(steps.start, batch) if placement else batch)
        self._timely_group = _steps_within(_GROUP_SECONDS, len(group.steps), began)

    def _plan_of(self, shared: _SharedPlan) -> StepPlan | None:
        """Returns None if each step is to be planned alone, so that an error comes at its own."""
        if shared.is_tried:
            return shared.plan
        with shared.lock:
            if not shared.is_tried:
                began = time.perf_counter()
                try:
                    shared.plan = StepPlan(self._schedule, shared.steps, shared.numbers)
                    self._timely_plan = _steps_within(_PLAN_SECONDS, len(shared.steps), began)
                except Exception as error:
                    if not is_worth_splitting(error, len(shared.steps)):
                        raise
                finally:
                    shared.is_tried = True
        return shared.plan

    def _measure(self, shared: _SharedPlan, batch: Batch) -> None:
        """Notes the bytes and the slots in a row. The rows could say both, but only by calling a
        user's function once more."""
        numbers, pieces = shared.numbers, self._schedule.pieces.at(shared.steps.start)
        self._row_bytes = sum(v.nbytes for v in batch.values()) * pieces // numbers.size
        if self._schedule.buckets:  # whose rows are read whole, and then cut
            self._row_bytes = row_bytes(self._schedule.rows.shapes)
        columns = {name: Column(v.shape[numbers.ndim :], v.dtype) for name, v in batch.items()}
        shared.slots, shared.is_measured = slots_in(assign_sides(columns, {})) or 0, True


def _steps_within(seconds: float, steps: int, began: float) -> int:
    """Returns how many steps would take `seconds`, at the rate of those that have just ended."""
    return max(int(steps * seconds / max(time.perf_counter() - began, 1e-9)), 1)
