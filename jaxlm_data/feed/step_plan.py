"""`StepPlan`: some steps whose rows are worked out together, and then read a few steps at a time.

A pod's host has about eight rows in a step. Following so few through a pipeline is nearly all
overhead, and with a thousand sources the same goes for any batch. But where rows lie takes little
memory, so it can be worked out for thousands of steps at once, long before they are read.
"""

from collections.abc import Iterator

import numpy as np

from jaxlm_data.arrays import Batch, Int32s, Ints
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.io.traffic import Read
from jaxlm_data.rows.examples import value_columns
from jaxlm_data.rows.reading import ReadPlan


def read_step(
    schedule: Schedule, step: int, numbers: Ints | None = None, excluding: bool = True
) -> Batch:
    """Reads the given rows of a step's global batch; by default, this shard's."""
    steps = range(step, step + 1)
    numbers = schedule.row_numbers(step) if numbers is None else numbers
    with Read(steps).under_way():
        return next(StepPlan(schedule, steps, numbers, excluding).read(steps))


class StepPlan:
    """The rows `numbers` of each of `steps`, which must end by `schedule.next_change`.

    Attributes:
        real_rows: How many of each batch's rows are not filler.
        bucket_of: With buckets, the length of each step's batch.
    """

    def __init__(
        self, schedule: Schedule, steps: range, numbers: Ints, excluding: bool = True
    ) -> None:
        self._schedule, self._first, self._numbers = schedule, steps.start, numbers
        size, self._pieces = schedule.steps.size(steps.start), schedule.pieces.at(steps.start)
        in_order, self._is_filler = schedule.order_in_batch(steps.start, numbers.ravel())
        self.real_rows = numbers.size - int(np.count_nonzero(self._is_filler))
        wholes = in_order
        if self._pieces > 1:
            wholes, self._piece = np.divmod(in_order, self._pieces)
            wholes, self._whole = np.unique(wholes, return_inverse=True)
        first, edges = schedule.steps.place(steps.start), np.arange(len(steps) + 1)
        real = schedule.real_rows(steps.start)
        places = first + (wholes if real == size else np.minimum(wholes, real - 1))
        if len(steps) > 1:
            places = (real * edges[:-1, None] + places).ravel()
        self.bucket_of: dict[int, int] = {}
        if schedule.buckets:
            self.bucket_of = dict(zip(steps, schedule.bucket_lengths(steps), strict=True))
        indices = schedule.steps.rows(places)
        excluded = schedule.exclusions.at(steps.start) if excluding else None
        self._has_exclusions = excluded is not None
        self._plan = ReadPlan(
            schedule.rows,
            indices,
            np.zeros_like(indices),
            edges * len(wholes),
            len(wholes) / size,
            excluded,
        )

    def read(self, steps: range) -> Iterator[Batch]:
        """Yields each step's batch. An error comes in place of the batch that it belongs to."""
        numbers, buckets = self._numbers, self._schedule.buckets
        batches = self._plan.read(steps.start - self._first, steps.stop - self._first)
        for step, batch in zip(steps, batches, strict=True):
            if self._pieces > 1:
                batch = _cut_pieces(batch, self._pieces, self._whole, self._piece)
                if self._has_exclusions and "segment_ids" in batch:
                    self._renumber(batch["segment_ids"], step)
            if buckets:
                batch = buckets.cut(batch, self.bucket_of[step])
            if self._has_exclusions and self._schedule.given_filler:
                self._fill_excluded_values(batch)
            if self.real_rows < numbers.size:
                for name, value in self._schedule.filler.items():
                    batch[name][self._is_filler] = value
            if numbers.ndim > 1:
                batch = {name: v.reshape(*numbers.shape, *v.shape[1:]) for name, v in batch.items()}
            yield batch

    def _fill_excluded_values(self, batch: Batch) -> None:
        """An excluded example is a filler row too, so it gets the label that those do."""
        for name, index in value_columns(self._schedule.rows).items():
            if name in self._schedule.given_filler and index in batch:
                batch[name][batch[index] < 0] = self._schedule.given_filler[name]

    def _renumber(self, segment_ids: Int32s, step: int) -> None:
        """Gives a piece whose first slot is blanked the segment ids that it has without that."""
        begin_blank = np.flatnonzero((segment_ids[:, 0] == 0) & segment_ids.any(1))
        if len(begin_blank):
            numbers = self._numbers.ravel()[begin_blank]
            plain = read_step(self._schedule, step, numbers, excluding=False)["segment_ids"]
            segment_ids[begin_blank] = plain * (segment_ids[begin_blank] != 0)


def _cut_pieces(batch: Batch, pieces: int, row: Ints, piece: Ints) -> Batch:
    """Returns the given piece of each given row, with its segments counted from its own start."""
    out = {}
    for name, values in batch.items():
        if values.ndim > 1:
            out[name] = values.reshape(len(values), pieces, -1)[row, piece]
        else:
            out[name] = values[row]
    if "positions" in out:  # only the first segment can have begun earlier
        positions = out["positions"]
        np.minimum(positions, np.arange(positions.shape[1], dtype=np.int32), out=positions)
    if "attention_span" in out:
        spans = out["attention_span"]
        np.minimum(spans, np.arange(spans.shape[1], dtype=np.int32)[::-1], out=spans)
    if "segment_ids" in out:
        ids = out["segment_ids"]
        ids -= np.maximum(ids[:, :1] - 1, 0) * (ids != 0)
    return out
