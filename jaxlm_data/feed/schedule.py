"""Which rows each step holds, and reading them. This is `Batches` without grain or JAX."""

import copy
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxlm_data.arrays import Batch, Int32s, Ints
from jaxlm_data.checks import integer, one_of, position_in, token_count, token_id
from jaxlm_data.errors import DataError, ResumeError
from jaxlm_data.feed import state as states
from jaxlm_data.feed.exclusions import Exclude, Exclusions
from jaxlm_data.feed.state import History, Reweight, from_json, reweighted
from jaxlm_data.feed.trace import Served, Trace
from jaxlm_data.order.steps import Steps, at_step, by_step
from jaxlm_data.rows.base import ENDLESS, Rows, as_rows, filler_of, require_rows
from jaxlm_data.rows.counting import leaf_draws
from jaxlm_data.rows.index_rows import Subset
from jaxlm_data.rows.lineage import check_limits, describe, lineage
from jaxlm_data.rows.reading import columns_of, read
from jaxlm_data.rows.slots import required_slots
from jaxlm_data.rows.tracing import origins
from jaxlm_data.rows.zip import Zip

# ----
# The rows that fill a last batch.


def cleared(rows: Rows, given: dict[str, float]) -> dict[str, float]:
    """Returns the value of each column that a filler row clears."""
    columns = columns_of(rows)
    for name, value in given.items():
        if name not in columns:
            raise ValueError(f"filler names {name!r}, but the columns are {list(columns)}.")
        if columns[name].dtype == np.int32:
            token_id(f"filler[{name!r}]", value)
    own = {name: value for name, value in filler_of(rows).items() if name in columns}
    if not given and 0 not in own.values():
        raise ValueError(
            "A padded last batch needs a mask column. Name yours, as in filler={'weights': 0}, "
            "or pass remainder='drop'."
        )
    return own | given


# ----
# `Batches(length=…)`: serves each row as several shorter ones.


def pieces_by_step(rows: Rows, lengths: dict[int, int]) -> dict[int, int]:
    """Returns into how many pieces a row is cut, from each step on."""
    if not lengths:
        return {0: 1}
    shapes = rows.shapes
    widths = {shape for shape in shapes.values() if shape}
    has_sides = "encoder_tokens" in shapes or any(isinstance(r, Zip) for r in lineage(rows))
    if len(widths) != 1 or len(whole := widths.pop()) != 1 or has_sides:
        raise ValueError(f"length= cuts rows with one sequence in them, but these have {shapes}.")
    for length in lengths.values():
        if whole[0] % length:
            raise ValueError(f"Each length must divide the rows' {whole[0]}, but one is {length}.")
    return {step: whole[0] // length for step, length in lengths.items()}


def cut(batch: Batch, pieces: int, row: Ints, piece: Ints) -> Batch:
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


class Schedule:
    """The arguments, and the methods of the same names, are those of `Batches`.

    Attributes:
        available: How many of the rows no skip leaves out.
        stop: The step after the last. An infinite run ends at row 2^63.
        draws: How many of the rows the run goes through, those that it skips included.
        pieces: Into how many pieces a row is cut, from each step on.
        history: The reweights that `rows` follow, beyond the stages of the rows as they were given.
        timetable: How a config placed its stages, if one made this run.
    """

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
        filler: Mapping[str, float] | None = None,
        exclude: Exclude | None = None,
        tokens: float | str | None = None,
    ) -> None:
        self.rows = self._given_rows = require_rows(as_rows("rows", rows), "Batches")
        self.history = History()
        self._last_seen: tuple[Rows, int, dict[str, int]] = self.rows, 0, {}
        self.timetable: states.Timetable | None = None
        self.steps = Steps(size, skip)
        one_of("remainder", remainder, "pad", "drop")
        self.microbatches = (
            None if microbatches is None else integer("microbatches", microbatches, 1)
        )
        self.lengths = {} if length is None else by_step("length", length)
        self.pieces = pieces_by_step(self.rows, self.lengths)
        self.exclusions = Exclusions(self.rows, exclude)
        self.host, self.hosts = 0, 1
        is_infinite = len(self.rows) == ENDLESS
        self.available = self.steps.delivered(len(self.rows))
        most = self._most_steps(pads=remainder == "pad" and not is_infinite)
        if tokens is not None:
            if steps is not None:
                raise ValueError("Give steps or tokens, not both.")
            steps = self._steps_for(token_count("tokens", tokens), most)
        if steps is not None and integer("steps", steps) > most:
            raise ValueError(
                f"steps={steps} is more than the {most} that {len(self.rows)} rows fill. "
                "Use rows.repeat(), or fewer steps."
            )
        self.stop = most if steps is None else int(steps)
        self._count = ENDLESS if is_infinite and steps is None else self.stop
        self.given_filler = dict(filler or {})
        is_padded = self.steps.place(self.stop) > self.available
        self._filler = cleared(self.rows, self.given_filler) if is_padded or filler else {}
        self.check_sizes(self.microbatches or 1, f"microbatches={self.microbatches}")
        self.draws = ENDLESS if self._count == ENDLESS else self.consumed(self._count)
        check_limits(self.rows, self.draws)

    def _most_steps(self, pads: bool) -> int:
        """Returns how many steps the rows fill, which must be at least one."""
        most = self.steps.step_of(self.available)
        if pads and self.steps.place(most) < self.available:
            most += 1
        if not self.available:
            raise ValueError(f"skip leaves out all {len(self.rows)} rows. Skip fewer steps.")
        if not most:
            raise ValueError(
                f"There is no batch: {self.available} rows are left for a size of "
                f"{self.steps.size(0)}. Use more data, a smaller size, or remainder='pad'."
            )
        return most

    def _steps_for(self, tokens: int, most: int) -> int:
        slots = required_slots(self.rows)
        if tokens > (held := min(self.available, self.steps.place(most)) * slots):
            raise ValueError(
                f"tokens={tokens:,} is more than the {held:,} slots in the rows' batches. "
                "Use rows.repeat(), or fewer tokens."
            )
        return self.steps.holding(-(-tokens // slots))

    def shape_changes(self) -> list[int]:
        """The steps of this run at which the batch's shape may change."""
        return sorted(s for s in {*self.steps.sizes, *self.pieces} if s < self._count or not s)

    def columns(self) -> dict[str, tuple[tuple[int | None, ...], np.dtype[Any]]]:
        """Each column's shape in this shard's batches, and its type. None is an axis that ramps."""
        steps, columns = self.shape_changes(), {}
        for name, (inner, dtype) in columns_of(self.rows).items():
            shapes = [
                (*self.row_numbers(step).shape, *(n // at_step(self.pieces, step) for n in inner))
                for step in steps
            ]
            axes = zip(*shapes, strict=True)
            columns[name] = tuple(axis[0] if len(set(axis)) == 1 else None for axis in axes), dtype
        return columns

    def check_sizes(self, parts: int, cause: str) -> None:
        """Refuses a batch, at any step, whose rows do not divide into `parts`."""
        for step in self.shape_changes():
            size, pieces = self.steps.size(step), at_step(self.pieces, step)
            if size * pieces % parts:
                unit = parts // int(np.gcd(parts, pieces))
                near = [n for n in (size - size % unit, size - size % unit + unit) if n]
                when = f" from step {step}" if step else ""
                raise ValueError(
                    f"The batch size {size}{when} does not divide "
                    f"into {parts} equal parts, as {cause} needs. Use a multiple of {unit}, such "
                    f"as {' or '.join(map(str, near))}."
                )

    def __len__(self) -> int:
        return self._count

    def position(self, step: int) -> int:
        return self.steps.row(self.steps.place(integer("step", step)))

    def shard(self, host: int, hosts: int) -> Self:
        hosts = integer("hosts", hosts, 1)
        part = copy.copy(self)
        part.host = self.host * hosts + integer("host", host, 0, hosts - 1)
        part.hosts = self.hosts * hosts
        part.check_sizes(part.hosts * (self.microbatches or 1), f"sharding over {part.hosts} hosts")
        return part

    def delivered(self) -> Rows:
        if self._count == ENDLESS:
            raise ValueError("An infinite run has no last row. Give it steps.")
        if self.exclusions.describe(self.stop):
            raise ValueError(
                "Rows have no steps to exclude from. Drop the documents from the corpus."
            )
        return Subset(self.rows, tuple(self._row_ranges(0, self._count)))

    def _row_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns the rows that some steps deliver, as runs between the skips."""
        return self.steps.runs(*(min(self.steps.place(s), self.available) for s in (start, stop)))

    def leaf_rows(
        self, start: int, stop: int, *, exact: bool = True, leaves: Container[str] = ()
    ) -> dict[str, int]:
        """Counts each leaf's rows in some steps. The options are those of `leaf_draws`."""
        counts: dict[str, int] = {}
        for run in self._row_ranges(start, stop):
            before, after = (leaf_draws(self.rows, n, exact=exact, leaves=leaves) for n in run)
            counts = {leaf: counts.get(leaf, 0) + after[leaf] - before[leaf] for leaf in after}
        return counts

    def tokens_seen(self, step: int) -> dict[str, int]:
        """Counts on from the last call, so that one at each step does not go over every skip."""
        step, slots = integer("step", step, 0, self.stop), required_slots(self.rows)
        rows, start, before = self._last_seen
        if rows is not self.rows or start > step:
            start, before = 0, {}
        since = self.leaf_rows(start, step)
        seen = {leaf: before.get(leaf, 0) + count * slots for leaf, count in since.items()}
        self._last_seen = self.rows, step, seen
        return dict(seen)

    def reweighted(self, later: Sequence[Reweight]) -> Self:
        """Returns a copy in which these replace any reweights from the first one's row on."""
        changed = copy.copy(self)
        if later:
            changed.rows = reweighted(self.rows, later)
            changed.history = self.history.followed_by(later)
            check_limits(changed.rows, self.draws)
        return changed

    def state(self, step: int) -> dict[str, Any]:
        step = integer("step", step, 0, self.stop)
        made = self.history.before(step + 1)
        return states.stamped(step, self.describe(step), made, self.timetable)

    def replay(self, state: Mapping[str, Any]) -> Self:
        step, past = states.step_of(state), from_json(state, self.steps)
        ours, replayed = self.history.reweights, self
        own_past = self.history.before(max(step, past[-1].step + 1) if past else step)
        if past != own_past:
            replayed = copy.copy(self)
            replayed.rows, replayed.history = self._given_rows, History()
            try:
                replayed = replayed.reweighted([*past, *ours[len(own_past) :]])
            except DataError:
                raise
            except (TypeError, ValueError) as error:
                raise ResumeError(f"Cannot replay the state's reweights: {error}") from error
        now = replayed.describe(min(step, self.stop))
        states.compare(state, now, self)
        return replayed

    def check(self, state: Mapping[str, Any]) -> int:
        self.replay(state)
        return states.step_of(state)

    def trace(self, step: int, row: int) -> Trace:
        return self.served(step, row).trace()

    def served(self, step: int, row: int) -> Served:
        step = position_in(step, self.stop, "steps")
        numbers = self.row_numbers(step).ravel()
        number = numbers[position_in(row, len(numbers), "rows")]
        whole, piece = divmod(int(self.held_at(step, number)), at_step(self.pieces, step))
        place = self.steps.place(step) + whole
        index = self.steps.row(min(place, self.available - 1))
        sides = list(origins(self.rows, np.array([index]), np.array([0])))
        length = at_step(self.lengths, step) if self.lengths else ENDLESS
        slots = range(piece * length, (piece + 1) * length)
        return Served(sides, slots, place >= self.available, self.exclusions.at(step))

    def leading_shape(self, step: int) -> tuple[int, ...]:
        """The leading axes of a step's global batch."""
        count = self.steps.size(step) * at_step(self.pieces, step)
        return (self.microbatches, count // self.microbatches) if self.microbatches else (count,)

    def row_numbers(self, step: int) -> Ints:
        """This shard's rows of the global batch, in the shape of its leading axes."""
        *micro, count = self.leading_shape(step)
        each = count // self.hosts
        numbers = np.arange(self.host * each, (self.host + 1) * each)
        return numbers + count * np.arange(micro[0])[:, None] if micro else numbers

    def held_at(self, step: int, numbers: Ints) -> Ints:
        """Returns which of a step's rows, counted in their order, stand at some places in it.

        They differ only in a padded batch with microbatches. Each microbatch then gets an equal
        share of the real rows and ends in filler, since one of filler alone would have no loss.
        """
        real = (self.available - self.steps.place(step)) * at_step(self.pieces, step)
        if not self.microbatches or real >= math.prod(self.leading_shape(step)):
            return numbers
        microbatch, row = np.divmod(numbers, self.leading_shape(step)[1])
        each, extra = divmod(real, self.microbatches)
        before, own = microbatch * each + np.minimum(microbatch, extra), each + (microbatch < extra)
        return np.where(row < own, before + row, real + numbers - before - own)

    def read(self, step: int, numbers: Ints | None = None, excluding: bool = True) -> Batch:
        """Reads the given rows of a step's global batch; by default, this shard's."""
        numbers = self.row_numbers(step) if numbers is None else numbers
        pieces = at_step(self.pieces, step)
        first, size = self.steps.place(step), self.steps.size(step)
        wholes = held = self.held_at(step, numbers.ravel())
        if pieces > 1:
            wholes, which = np.unique(wholes // pieces, return_inverse=True)
        places = first + wholes
        short = first + size > self.available
        indices = self.steps.rows(np.minimum(places, self.available - 1) if short else places)
        excluded = self.exclusions.at(step) if excluding else None
        batch = read(self.rows, indices, np.zeros_like(indices), len(indices) / size, excluded)
        if short:
            for name, value in self._filler.items():
                batch[name][places >= self.available] = value
        if pieces > 1:
            batch = cut(batch, pieces, which, held % pieces)
            if excluded is not None and "segment_ids" in batch:
                self._renumber(batch["segment_ids"], step, numbers.ravel())
        if numbers.ndim > 1:
            return {name: v.reshape(*numbers.shape, *v.shape[1:]) for name, v in batch.items()}
        return batch

    def _renumber(self, segment_ids: Int32s, step: int, numbers: Ints) -> None:
        """A piece counts its segments from its first slot, even if that has been blanked."""
        begin_blank = np.flatnonzero((segment_ids[:, 0] == 0) & segment_ids.any(1))
        if len(begin_blank):
            plain = self.read(step, numbers[begin_blank], excluding=False)["segment_ids"]
            segment_ids[begin_blank] = plain * (segment_ids[begin_blank] != 0)

    def consumed(self, step: int) -> int:
        """How many of `rows` lie before `step`, with those skipped on the way."""
        places = min(self.steps.place(step), self.available)
        return self.steps.row(places - 1) + 1 if places else 0

    def describe(self, step: int) -> dict[str, Any]:
        """All that decides the batches before `step`. Microbatches and hosts only reshape them."""
        if not step:
            return {"batches": {}, "rows": {}}
        end, consumed = min(self.steps.place(step), self.available), self.consumed(step)
        batches: dict[str, Any] = {
            "size": {str(s): size for s, size in self.steps.sizes.items() if s < step},
            "pieces": {str(s): count for s, count in self.pieces.items() if s < step},
            "skip": [[place, rows] for place, rows in self.steps.gaps.items() if place < end],
            "consumed": consumed,
        }
        if exclude := self.exclusions.describe(step):
            batches["exclude"] = exclude
        return {"batches": batches, "rows": describe(self.rows, consumed)}
