"""Which rows each step holds, and reading them. This is `Batches` without grain or JAX."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from jaxlm_data.compiled import Ints
from jaxlm_data.errors import integer, one_of
from jaxlm_data.feed import state as states
from jaxlm_data.order.steps import Steps, at_step, by_step
from jaxlm_data.rows.base import ENDLESS, Rows, as_rows
from jaxlm_data.rows.plan import TARGETS, TOKENS, Batch, Plan
from jaxlm_data.rows.views import Subset
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.corpus import position_in


@dataclasses.dataclass(frozen=True)
class Trace:
    """Where a row comes from."""

    source: str | None  # "web/de" for nested mixtures; None without a mixture
    epoch: int
    spans: list[tuple[str, int, int]]  # (file, start, stop) in tokens, or in ready-made rows
    padding: bool = False  # the row only fills the last batch, with mask 0


class Schedule:
    def __init__(
        self,
        rows: Rows,
        size: int | Mapping[int, int],
        *,
        steps: int | None = None,
        remainder: str = "pad",
        skip: Iterable[range] = (),
        microbatches: int | None = None,
        length: int | Mapping[int, int] | None = None,
    ) -> None:
        self.rows = as_rows("rows", rows)
        self._steps = Steps(size, skip)
        self._remainder = one_of("remainder", remainder, "pad", "drop")
        self._micro = None if microbatches is None else integer("microbatches", microbatches, 1)
        self._lengths = {} if length is None else by_step("length", length)
        self._pieces = self._pieces_by_step()
        self._host, self._hosts = 0, 1
        endless = len(self.rows) == ENDLESS
        self._available = self._steps.delivered(len(self.rows))
        most = self._steps.step_of(self._available)
        most += not endless and remainder == "pad" and self._steps.place(most) < self._available
        if not most:
            raise ValueError(
                f"There is no batch: {self._available} rows are left for a size of "
                f"{self._steps.size(0)}. Use more data, a smaller size, or remainder='pad'."
            )
        if steps is not None and integer("steps", steps) > most:
            raise ValueError(
                f"steps={steps} is more than the {most} that {len(self.rows)} rows fill. "
                "Use rows.repeat(), or fewer steps."
            )
        self._count = int(steps) if steps is not None else ENDLESS if endless else most
        self._last = most if steps is None else self._count  # an endless run ends at row 2^63
        if self._steps.place(self._last) > self._available and "mask" not in self.rows.shapes:
            raise ValueError("A padded last batch needs a mask column. Pass remainder='drop'.")
        self._check_sizes(self._micro or 1, f"microbatches={self._micro}")
        self.rows._check(ENDLESS if self._count == ENDLESS else self._consumed(self._count))

    def _pieces_by_step(self) -> dict[int, int]:
        """Into how many pieces a row is cut."""
        if not self._lengths:
            return {0: 1}
        widths = {shape for shape in self.rows.shapes.values() if shape}
        if (
            len(widths) != 1
            or len(whole := widths.pop()) != 1
            or "encoder_tokens" in self.rows.shapes
        ):
            raise ValueError(
                f"length= cuts rows with one sequence in them, but these have {self.rows.shapes}."
            )
        for length in self._lengths.values():
            if whole[0] % length:
                raise ValueError(
                    f"Each length must divide the rows' {whole[0]}, but one is {length}."
                )
        return {step: whole[0] // length for step, length in self._lengths.items()}

    def _changes(self) -> list[int]:
        """The steps of this run at which the batch's shape may change."""
        return sorted(s for s in {*self._steps.sizes, *self._pieces} if s < self._count or not s)

    def _check_sizes(self, parts: int, cause: str) -> None:
        """Refuses a batch, at any step, whose rows do not divide into `parts`."""
        for step in self._changes():
            size, pieces = self._steps.size(step), at_step(self._pieces, step)
            if size * pieces % parts:
                unit = parts // int(np.gcd(parts, pieces))
                near = [n for n in (size - size % unit, size - size % unit + unit) if n]
                raise ValueError(
                    f"The batch size {size}{f' from step {step}' * bool(step)} does not divide "
                    f"into {parts} equal parts, as {cause} needs. Use a multiple of {unit}, such "
                    f"as {' or '.join(map(str, near))}."
                )

    def __len__(self) -> int:
        return self._count

    def position(self, step: int) -> int:
        """Returns the number, in `rows`, of a step's first row."""
        return self._steps.row(self._steps.place(integer("step", step)))

    def shard(self, host: int, hosts: int) -> Self:
        """Returns one host's contiguous rows of each batch, or of each microbatch."""
        hosts = integer("hosts", hosts, 1)
        part = copy.copy(self)
        part._host = self._host * hosts + integer("host", host, 0, hosts - 1)
        part._hosts = self._hosts * hosts
        part._check_sizes(part._hosts * (self._micro or 1), f"sharding over {part._hosts} hosts")
        return part

    def delivered(self) -> Rows:
        """Returns the whole rows that the steps deliver, in order."""
        if self._count == ENDLESS:
            raise ValueError("An endless run has no last row. Give it steps.")
        steps, end = self._steps, min(self._steps.place(self._count), self._available)
        edges = [0, *(place for place in steps.gaps if 0 < place < end), end]
        ranges = [(steps.row(a), steps.row(a) + b - a) for a, b in itertools.pairwise(edges)]
        return Subset(self.rows, tuple(ranges))

    def state(self, step: int) -> dict[str, Any]:
        """Returns the JSON state that resumes at `step`."""
        return states.stamped(integer("step", step, 0, self._last), self._describe(int(step)))

    def check(self, state: Any) -> int:
        """Returns a state's step, or raises `ResumeError` if its past is not this run's."""
        step = states.step_of(state)
        states.compare(state, self._describe(min(step, self._last)), self._last, self.position)
        return step

    def trace(self, step: int, row: int) -> Trace:
        """Returns where a row comes from. `row` counts through all microbatches."""
        plan, (low, high), padding = self._plan_of(step, row)
        ops = [op for op in plan.all_ops().tolist() if op[t.OP_WHAT] > t.DOWN]
        text = (TOKENS, TARGETS, plan.number("encoder_tokens"))
        runs: dict[tuple[int, int], int] = {}  # (stream, start) -> stop
        for column, at, count, stream, start in [op for op in ops if op[0] in text] or ops:
            first, stop = start + max(low - at, 0), start + min(high - at, count)
            if first < stop:  # targets only add one to the run of their tokens
                first -= column == TARGETS and (stream, first - 1) in runs
                runs[stream, first] = max(stop, runs.get((stream, first), 0))
        places = (plan.leaf._places(*run, stop) for run, stop in runs.items())
        spans = list(dict.fromkeys(itertools.chain.from_iterable(places)))
        return Trace("/".join(plan.path) or None, plan.epoch, spans, padding)

    def _plan_of(self, step: int, row: int) -> tuple[Plan, tuple[int, int], bool]:
        """Returns a row's dry plan, the slots of it that are served, and whether it is filler."""
        step = position_in(step, self._last, "steps")
        numbers = self._numbers(step).ravel()
        whole, piece = divmod(
            int(numbers[position_in(row, len(numbers), "rows")]), at_step(self._pieces, step)
        )
        place = self._steps.place(step) + whole
        index = self._steps.row(min(place, self._available - 1))
        plan = self.rows._dry_plan(np.array([index]), np.zeros(1, np.int64))
        length = at_step(self._lengths, step) if self._lengths else ENDLESS
        return plan, (piece * length, (piece + 1) * length), place >= self._available

    def _shape(self, step: int) -> tuple[int, ...]:
        """The leading axes of a step's global batch."""
        count = self._steps.size(step) * at_step(self._pieces, step)
        return (self._micro, count // self._micro) if self._micro else (count,)

    def _numbers(self, step: int) -> Ints:
        """This shard's rows of the global batch, in the shape of its leading axes."""
        *micro, count = self._shape(step)
        each = count // self._hosts
        numbers = np.arange(self._host * each, (self._host + 1) * each)
        return numbers + count * np.arange(micro[0])[:, None] if micro else numbers

    def _read(self, step: int, numbers: Ints | None = None) -> Batch:
        """Reads the given rows of a step's global batch; by default, this shard's."""
        numbers = self._numbers(step) if numbers is None else numbers
        pieces, first, size = (
            at_step(self._pieces, step),
            self._steps.place(step),
            self._steps.size(step),
        )
        wholes = numbers.ravel()
        if pieces > 1:
            wholes, which = np.unique(wholes // pieces, return_inverse=True)
        places = first + wholes
        short = first + size > self._available
        indices = self._steps.rows(np.minimum(places, self._available - 1) if short else places)
        batch = self.rows._read(indices, np.zeros(len(indices), np.int64), len(indices) / size)
        if short:
            batch["mask"][places >= self._available] = 0
        if pieces > 1:
            batch = _cut(batch, pieces, which, numbers.ravel() % pieces)
        if numbers.ndim > 1:
            return {name: v.reshape(*numbers.shape, *v.shape[1:]) for name, v in batch.items()}
        return batch

    def _consumed(self, step: int) -> int:
        """How many of `rows` lie before `step`, with those skipped on the way."""
        places = min(self._steps.place(step), self._available)
        return self._steps.row(places - 1) + 1 if places else 0

    def _describe(self, step: int) -> dict[str, Any]:
        """All that decides the batches before `step`. Microbatches and hosts only reshape them."""
        if not step:
            return {"batches": {}, "rows": {}}
        end, consumed = min(self._steps.place(step), self._available), self._consumed(step)
        batches = {
            "size": {str(s): size for s, size in self._steps.sizes.items() if s < step},
            "pieces": {str(s): count for s, count in self._pieces.items() if s < step},
            "skip": [[place, rows] for place, rows in self._steps.gaps.items() if place < end],
            "consumed": consumed,
        }
        return {"batches": batches, "rows": self.rows._describe(consumed)}


def _cut(batch: Batch, pieces: int, row: Ints, piece: Ints) -> Batch:
    """Returns the given piece of each given row, with its segments counted from its own start."""
    out = {
        name: values[row]
        if values.ndim == 1
        else values.reshape(len(values), pieces, -1)[row, piece]
        for name, values in batch.items()
    }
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
