"""Which rows each step holds. This is `Batches` without grain or JAX.

Four numberings meet here. A step's global batch has *numbers* from 0, of which a host reads some.
With `length=`, each of those is a *piece* of a longer row. Whole rows are delivered at *places*,
which count on through the run. And a place is an *index* of the rows, once the skips are added.
A `StepPlan` goes from the first to the last, and nothing in between depends on the number of hosts.
"""

import bisect
import copy
import itertools
import json
import math
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxlm_data.arrays import Array, Ints
from jaxlm_data.checks import integer, one_of, position_in, token_count, token_id
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, ResumeError
from jaxlm_data.feed import advice
from jaxlm_data.feed import state as states
from jaxlm_data.feed.exclusions import Exclude, Exclusions, Listed
from jaxlm_data.feed.length_buckets import LengthBuckets
from jaxlm_data.feed.phase import Phase
from jaxlm_data.feed.progress import Progress
from jaxlm_data.feed.recording import record
from jaxlm_data.feed.seen import Seen
from jaxlm_data.feed.state import History, Reweight, State
from jaxlm_data.io.finding import PathLike
from jaxlm_data.log import progress
from jaxlm_data.order.steps import NO_PAST, EpochEnds, Piecewise, Steps, counts_by_step
from jaxlm_data.order.weights import Weights
from jaxlm_data.rows.base import ENDLESS, Rows, as_rows, columns_of, filler_of, require_rows
from jaxlm_data.rows.columns import Columns, Shapes, has_own_columns, is_encoder, sides_in
from jaxlm_data.rows.examples import value_columns
from jaxlm_data.rows.grouping import warn_of_split_groups
from jaxlm_data.rows.index_rows import Repeat, Subset
from jaxlm_data.rows.leaves import count_draws
from jaxlm_data.rows.measures import required_slots, slots_in_a_row
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.tree import (
    check_limits,
    describe_as_text,
    holds_mixture,
    lineage,
    rewrap,
    unwrap,
)
from jaxlm_data.rows.zip import Zip

_FILLER = -1  # the number of a row that only lets a batch divide
_MOST_EPOCHS = 100_000  # `Steps` lists the end of each


class Share(NamedTuple):
    """One of `hosts` equal parts of some rows, once filler has made those a `multiple`."""

    host: int
    hosts: int
    multiple: int = 1


class Schedule:
    """`Batches` documents the arguments, and the methods that it has too.

    Attributes:
        available: How many of the rows no skip leaves out.
        start: The first step, which is 0 but in a later phase. `after` and `phase` say the rest.
        given_rows: The rows of all `epochs`, without what `phase` or a reweight does to them.
        stop: The step after the last. An infinite run ends at row 2^63.
        draws: How many of the rows the run goes through, those that it skips included.
        pieces: Into how many pieces a row is cut, from each step on.
        shards: The part of each batch that is read here, then the part of that, and so on.
        filler: The value of each column that a filler row clears.
        history: The reweights that `rows` follow, beyond the stages of the rows as they were given.
        timetable: How a config placed its stages, if one made this run.
        lists: By source, each list of documents that such a config chooses by.
        tokenizers: Those that such a config names, by source.
        as_written: For an evaluation set, its rows without the columns that a config has added to
            match training. States before version 3 describe those.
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
        after: Seen | PathLike | None = None,
        epochs: int | None = None,
        buckets: Sequence[int] | None = None,
    ) -> None:
        rows = require_rows(as_rows("rows", rows), "Batches")
        self.epochs = None if epochs is None else integer("epochs", epochs, 1, _MOST_EPOCHS)
        self.remainder = one_of("remainder", remainder, "pad", "drop")
        if self.epochs and len(rows) == ENDLESS:
            raise ValueError(
                "epochs must count passes over finite rows, but these are infinite. Leave out "
                "repeat() or sample(), or give the mixture a size, such as 'epoch'."
            )
        self.rows = self.given_rows = Repeat(rows, self.epochs) if self.epochs else rows
        self._epoch_rows, self.after = rows, _as_seen(after)
        self.steps = Steps(size, skip, self.after.progress.past if self.after else NO_PAST)
        self.start, self.phase = self.steps.past.step, None
        if self.after is not None:
            self.phase = Phase(self.rows, self.after.progress, self.steps.first_row)
            self.rows = self.phase.rows
        if self.epochs:
            self.steps = self.steps.with_epochs(self._epoch_ends(self.epochs))
        self._planned_rows, self.history = self.rows, History()
        self._last_seen: tuple[Rows, int, dict[str, int]] | None = None
        self.timetable: states.Timetable | None = None
        self.tokenizers: Mapping[str, str | None] = {}
        self.lists: Mapping[str, Sequence[Listed]] = {}
        self.as_written: Rows | None = None
        self.microbatches = (
            None if microbatches is None else integer("microbatches", microbatches, 1)
        )
        self.lengths = None if length is None else counts_by_step("length", length, self.start)
        self.pieces = _pieces_by_step(self.given_rows, self.lengths, self.start)
        if buckets is not None and length is not None:
            raise ValueError("buckets must not come with a length that cuts rows. Give only one.")
        self.buckets = None if buckets is None else LengthBuckets(self.given_rows, buckets)
        self.exclusions = self._make_exclusions(exclude)
        self.shards: tuple[Share, ...] = ()
        is_infinite = len(self.rows) == ENDLESS
        self.available = self.steps.delivered(len(self.rows))
        most = self._most_steps(pads=remainder == "pad" and not is_infinite)
        if tokens is not None:
            if steps is not None:
                raise ValueError("Give steps or tokens, not both.")
            steps = self._steps_for(token_count("tokens", tokens), most)
        if steps is not None and integer("steps", steps) < self.start:
            raise ValueError(
                f"steps={steps} counts from the start of the whole run, and this phase begins at "
                f"step {self.start}. Add that to it."
            )
        if steps is not None and steps > most:
            raise ValueError(
                f"steps={steps} is more than the {most} that {len(self.rows)} rows fill. "
                f"Use {self._for_more_rows}, or fewer steps."
            )
        self.stop = most if steps is None else int(steps)
        self._count = ENDLESS if is_infinite and steps is None else self.stop
        self.given_filler = dict(filler or {})
        with_filler = self.steps.sizes.place(self.stop) - self.steps.sizes.place(self.start)
        is_padded = self.count_rows(self.start, self.stop) < with_filler
        self.filler: dict[str, float] = {}
        if is_padded or filler:
            self.filler = self._filler_values("A padded last batch", "pass remainder='drop'")
        if is_padded and self.epochs:
            _refuse_unfilled_weights("An epoch's last batch", columns_of(self.rows), self.filler)
        self.check_sizes(self.microbatches or 1, f"microbatches={self.microbatches}")
        self.draws = ENDLESS if self._count == ENDLESS else self.consumed(self._count)
        check_limits(self.rows, self.draws)
        if self.buckets:
            epoch = len(rows) if self.epochs else None
            warn_of_split_groups(self.rows, self.draws, self._batch_sizes(), epoch)

    def _epoch_ends(self, epochs: int) -> EpochEnds:
        """They count back from the end of the rows, since a phase may begin within an epoch."""
        size, end = len(self._epoch_rows), len(self.rows)
        if self.phase and (done := self.phase.begun // size) >= epochs:
            raise ValueError(
                f"epochs must be more than the {done} that the earlier phases have finished, since "
                f"the rows are unchanged and it counts those too. For one more, give {done + 1}."
            )
        return EpochEnds(range(end - (epochs - 1) * size, end + 1, size), self.remainder)

    def _batch_sizes(self) -> set[int]:
        return {self.steps.size(step) for step in self.shape_changes()}

    def _make_exclusions(self, exclude: Exclude | None) -> Exclusions:
        if self.after is None or self.phase is None:
            return Exclusions(self.rows, exclude)
        carried = [(0, "/".join(path), found) for path, found in self.phase.carried_exclusions()]
        return Exclusions(self.rows, exclude, set(self.after.progress.exclusions), carried)

    def _most_steps(self, pads: bool) -> int:
        """Returns how many steps the rows fill, which must be at least one."""
        most = self.steps.step_of(self.available)
        if pads and self.steps.place(most) < self.available:
            most += 1
        if most == self.start and self.steps.first_ragged is not None:  # all its rows are dropped
            raise ValueError(
                f"There is no batch: no epoch has {self.steps.size(most)} rows left. Use more data "
                "or epochs, a smaller size, or remainder='pad'."
            )
        if self.start and self.available <= self.steps.place(self.start):
            raise ValueError(
                f"The rows end with the earlier phase, at step {self.start}. Add data, repeat the "
                "rows, or raise the mixture's size, which counts from the start of the whole run."
            )
        if not self.available:
            raise ValueError(f"skip leaves out all {len(self.rows)} rows. Skip fewer steps.")
        if most == self.start:
            left = self.available - self.steps.place(most)
            raise ValueError(
                f"There is no batch: {left} rows are left for a size of "
                f"{self.steps.size(most)}. Use more data, a smaller size, or remainder='pad'."
            )
        return most

    @property
    def _for_more_rows(self) -> str:
        return "more epochs" if self.epochs else "rows.repeat()"

    def steps_per_epoch(self) -> int:
        rows, sizes = self._epoch_rows, self._batch_sizes()
        repeats = any(isinstance(part, Repeat) for part in lineage(rows))
        if len(rows) == ENDLESS or (repeats and not self.epochs):
            raise ValueError(
                "These epochs do not end on batches, so they have no number of steps. Give Batches "
                "epochs= in place of repeat(), and a mixture a size."
            )
        if len(sizes) > 1:
            raise ValueError("The batch size changes, so the epochs differ. Use len(batches).")
        whole, rest = divmod(len(rows), sizes.pop())
        return whole + (rest > 0 and self.remainder == "pad")

    def _steps_for(self, tokens: int, most: int) -> int:
        slots = required_slots(self.rows)
        before, first = self.steps.past.tokens, self.steps.place(self.start)
        held = before + (min(self.available, self.steps.place(most)) - first) * slots
        if tokens > held:
            raise ValueError(
                f"tokens={tokens:,} is more than the {held:,} slots in the rows' batches. "
                f"Use {self._for_more_rows}, or fewer tokens."
            )
        if tokens < before:
            raise ValueError(
                f"tokens={tokens:,} counts from the start of the whole run, whose earlier phases "
                f"have had {before:,}. Add those to it."
            )
        return self.steps.holding(first + -(-(tokens - before) // slots))

    def shape_changes(self) -> list[int]:
        """The steps of this run at which the batch's shape may change, but for `buckets`."""
        starts = {*self.steps.sizes.starts, *self.pieces.starts}
        return [self.start, *sorted(step for step in starts if self.start < step < self._count)]

    def step_at(self, index: int) -> int:
        """Checks a step that is to be read. A negative one counts from the end."""
        step = position_in(index, self.stop, "steps")
        if step < self.start:
            raise IndexError(
                f"Step {step} belongs to an earlier phase, since these batches begin at step "
                f"{self.start}. Ask that phase's batches."
            )
        return step

    def row_shapes(self, step: int) -> list[Shapes]:
        """Returns each set of shapes that a row may have in a step's batch."""
        if self.buckets:
            return list(self.buckets.shapes.values())
        pieces, shapes = self.pieces.at(step), self.rows.shapes
        return [{name: tuple(n // pieces for n in shape) for name, shape in shapes.items()}]

    def bucket_lengths(self, steps: range) -> list[int]:
        """Returns the bucket of each of some steps, which must end by `next_change`.

        It goes by the whole global batch, so that every host finds the same.
        """
        assert self.buckets is not None
        first, count = self.steps.place(steps.start), self.real_rows(steps.start)
        indices = self.steps.rows(first + np.arange(len(steps) * count))
        return self.buckets.choose(self.rows, indices.reshape(len(steps), count))

    def columns(self) -> dict[str, tuple[tuple[int | None, ...], np.dtype[Any]]]:
        """Each column's shape in this shard's batches, and its type. An axis of None varies."""
        steps, columns = self.shape_changes(), {}
        forms = [(self.row_numbers(s).shape, row) for s in steps for row in self.row_shapes(s)]
        for name, column in columns_of(self.rows).items():
            shapes = [(*leading, *row[name]) for leading, row in forms]
            axes = zip(*shapes, strict=True)
            shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in axes)
            columns[name] = shape, column.dtype
        return columns

    def check_sizes(self, parts: int, cause: str, pads_with: str = "") -> None:
        """Refuses a batch, at any step, whose rows do not divide into `parts`.

        Args:
            pads_with: The call that would add filler rows instead, if any.
        """
        for step in self.shape_changes():
            size, pieces = self.steps.size(step), self.pieces.at(step)
            if size * pieces % parts:
                unit = parts // int(np.gcd(parts, pieces))
                near = [n for n in (size - size % unit, size - size % unit + unit) if n]
                when = f" from step {step}" if step else ""
                padding = f" Or to keep the batches and add filler rows, use {pads_with}."
                raise ValueError(
                    f"The batch size {size}{when} does not divide "
                    f"into {parts} equal parts, as {cause} needs. Use a multiple of {unit}, such "
                    f"as {' or '.join(map(str, near))}.{padding if pads_with else ''}"
                )

    def __len__(self) -> int:
        return self._count

    def position(self, step: int) -> int:
        return self.steps.row(self.steps.place(integer("step", step)))

    @property
    def hosts(self) -> int:
        return math.prod(shard.hosts for shard in self.shards)

    def shard(self, host: int, hosts: int, pad: bool = False) -> Self:
        """A part of a padded shard is padded too."""
        hosts = integer("hosts", hosts, 1)
        host = integer("host", host, 0, hosts - 1)
        if pad or any(shard.multiple > 1 for shard in self.shards):
            return self.with_shards(*self.shards, Share(host, hosts, hosts))
        for outer in self.shards:
            host, hosts = outer.host * hosts + host, outer.hosts * hosts
        parts = hosts * (self.microbatches or 1)
        self.check_sizes(parts, f"sharding over {hosts} hosts", "pad=True in Loader or in shard")
        return self.with_shards(Share(host, hosts))

    def with_shards(self, *shards: Share) -> Self:
        part = copy.copy(self)
        part.shards = shards
        # All the shards refuse alike, and not only those that have the filler.
        if any(map(part._is_padded, self.shape_changes())):
            part.filler = self._filler_values("pad=True", "use a batch size that divides")
            _refuse_unfilled_weights("pad=True", columns_of(self.rows), part.filler)
        return part

    def _is_padded(self, step: int) -> bool:
        return self.row_numbers(step).size * self.hosts > math.prod(self.leading_shape(step))

    def _filler_values(self, subject: str, remedy: str) -> dict[str, float]:
        columns, given = columns_of(self.rows), self.given_filler
        for name, value in given.items():
            if name not in columns:
                raise ValueError(f"filler names {name!r}, but the columns are {list(columns)}.")
            if columns[name].dtype == np.int32:
                token_id(f"filler[{name!r}]", value)
        own = {name: value for name, value in filler_of(self.rows).items() if name in columns}
        labels = value_columns(self.rows)  # whose 0 is a value like any other, and no mask
        if not given and not any(v == 0 and name not in labels for name, v in own.items()):
            raise ValueError(
                f"{subject} needs a mask column. Name yours, as in filler={{'weights': 0}}, or "
                f"{remedy}."
            )
        return own | given

    def delivered(self) -> Rows:
        if self._count == ENDLESS:
            raise ValueError("An infinite run has no last row. Give it steps.")
        if self.exclusions.describe(self.stop):
            raise ValueError(
                "Rows have no steps to exclude from. Drop the documents from the corpus."
            )
        return Subset(self.rows, tuple(self._row_ranges(self.start, self._count)))

    def _row_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns the rows that some steps deliver, as runs between the skips."""
        return self.steps.runs(*(min(self.steps.place(s), self.available) for s in (start, stop)))

    def count_rows(self, start: int, stop: int) -> int:
        """Counts the rows in some steps, less any filler."""
        return sum(last - first for first, last in self._row_ranges(start, stop))

    def leaf_rows(
        self, start: int, stop: int, *, exact: bool = True, leaves: Container[str] = ()
    ) -> dict[str, int]:
        """Counts each leaf's rows in some steps. The options are those of `count_draws`."""
        counts: dict[str, int] = {}
        for run in self._row_ranges(start, stop):
            before, after = (count_draws(self.rows, n, exact=exact, leaves=leaves) for n in run)
            counts = {leaf: counts.get(leaf, 0) + after[leaf] - before[leaf] for leaf in after}
        return counts

    def tokens_seen(self, step: int) -> dict[str, int]:
        """Counts on from the last call, so that one at each step does not go over every skip."""
        step, slots = integer("step", step, self.start, self.stop), required_slots(self.rows)
        if (last := self._last_seen) is None or last[0] is not self.rows or last[1] > step:
            last = self.rows, self.start, self.phase.tokens_seen if self.phase else {}
        _, start, before = last
        since = self.leaf_rows(start, step)
        seen = {leaf: before.get(leaf, 0) + count * slots for leaf, count in since.items()}
        seen |= {leaf: count for leaf, count in before.items() if leaf not in seen}
        self._last_seen = self.rows, step, seen
        return dict(seen)

    def seen(self, step: int | State) -> Seen:
        if isinstance(step, Mapping):
            seen = self.replay(step).seen(step["step"])
            is_own = step["version"] == states.VERSION and seen is not self.after
            # Without a shard, the state that it would give says less than the run's own.
            return Seen(seen.progress, dict(step)) if is_own else seen
        step = integer("step", step, self.start, self.stop)
        if self.after is not None and step == self.start:
            return self.after
        phase = self.phase or Phase(self.given_rows, None, 0)
        shards, sources, mixtures = record(phase, self.rows, self.steps, self.exclusions, step)
        slots = slots_in_a_row(self.rows) or 0
        tokens = self.tokens_seen(step) if slots else {}
        entries = [name for name, first in self.exclusions.entries.items() if first < step]
        entries += self.after.progress.exclusions if self.after else []
        lists = [each for first, _, each in self.exclusions.lists if first >= step]
        lists += itertools.chain(*self.lists.values())
        past = self.steps.as_past(step, slots, self.count_rows(self.start, step))
        progress = Progress(
            past,
            shards,
            sources,
            mixtures,
            tokens,
            sorted({*entries}),
            sorted({each.digest for each in lists}),
        )
        return Seen(progress, self.state(step))

    def reweight_at(self, step: int, weights: Weights) -> Reweight:
        """The weights become those that a state will hold, so that a replay has the same ones."""
        plain = _mixture_to_reweight(self.rows).plain_weights(weights)
        return Reweight(step, self.position(step), plain)

    def with_reweights(self, later: Sequence[Reweight]) -> Self:
        """Returns a copy in which these replace any reweights from the first one's row on."""
        changed = copy.copy(self)
        if later:
            by_row = {each.row: each.weights for each in later}
            mixture = _mixture_to_reweight(self.rows).with_stages(by_row)
            changed.rows = rewrap(self.rows, lambda _: mixture)
            changed.history = self.history.followed_by(later)
            check_limits(changed.rows, self.draws)
        return changed

    def state(self, step: int) -> dict[str, Any]:
        # Step 0 is the usual template for Orbax, and any state will do for that.
        step = integer("step", integer("step", step) or self.start, self.start, self.stop)
        return states.make_state(
            step,
            batches=json.dumps(self._describe_batches(step)),
            rows=self._describe_rows(step),
            reweights=self.history.as_text(step + 1),
            budget=json.dumps(self.timetable.describe() if self.timetable else {}),
        )

    def replay(self, state: State) -> Self:
        """The state's reweights replace this run's up to its step, and the later ones stay."""
        state = states.parse(state, self)
        with progress(f"Resuming at step {state['step']:,}"):
            return self._replay(state)

    def _replay(self, state: State) -> Self:
        if self.after is not None and states.is_of_earlier_phase(state, self.start):
            states.check_leads_to(state, states.parse(self.after.state, self))
            return self
        step, saved = state["step"], states.reweights_in(state, self.steps)
        replaced = self.history.before(max(step, saved[-1].step + 1) if saved else step)
        replayed = self
        if saved != replaced:
            as_planned = copy.copy(self)
            as_planned.rows, as_planned.history = self._planned_rows, History()
            later = self.history.reweights[len(replaced) :]
            try:
                replayed = as_planned.with_reweights([*saved, *later])
            except DataError:
                raise
            except (TypeError, ValueError) as error:
                phase = advice.for_new_phase(step, is_config=self.timetable is not None)
                raise ResumeError(
                    f"Cannot replay the state's reweights: {error} {phase}"
                ) from error
        states.compare(state, replayed.describe(min(step, self.stop)), replayed)
        return replayed

    def real_rows(self, step: int) -> int:
        """Counts the whole rows in a step's global batch, less any filler."""
        return min(self.steps.counts.at(step), self.available - self.steps.place(step))

    def leading_shape(self, step: int) -> tuple[int, ...]:
        """The leading axes of a step's global batch, without what `pad` adds."""
        count = self.steps.size(step) * self.pieces.at(step)
        return (self.microbatches, count // self.microbatches) if self.microbatches else (count,)

    def row_numbers(self, step: int) -> Ints:
        """This shard's rows of the global batch, in the shape of its leading axes."""
        *micro, count = self.leading_shape(step)
        first, size, real = 0, count, count
        for host, hosts, multiple in self.shards:
            size = (size + -size % multiple) // hosts
            first, real = first + host * size, min(max(real - host * size, 0), size)
        numbers = np.arange(first, first + size)
        if micro:
            numbers = numbers + count * np.arange(micro[0])[:, None]
        if real < size:
            numbers[..., real:] = _FILLER
        return numbers

    def order_in_batch(self, step: int, numbers: Ints) -> tuple[Ints, Array]:
        """Returns which of a step's rows, counted in the order of the run, have some numbers, and
        whether each is filler. What `pad` adds repeats the last.

        The order differs only in a last batch with microbatches. Each microbatch then gets an equal
        share of the real rows and ends in filler, since one of filler alone would have no loss.
        """
        real = self.real_rows(step) * self.pieces.at(step)
        count, in_order = math.prod(self.leading_shape(step)), numbers
        if self.microbatches and real < count:
            microbatch, row = np.divmod(numbers, count // self.microbatches)
            each, extra = divmod(real, self.microbatches)
            before = microbatch * each + np.minimum(microbatch, extra)
            own = each + (microbatch < extra)
            in_order = np.where(row < own, before + row, real + numbers - before - own)
        is_added = numbers == _FILLER
        if is_added.any():
            in_order = np.where(is_added, count - 1, in_order)
        return in_order, (is_added | (in_order >= real) if real < count else is_added)

    def next_change(self, step: int) -> int:
        """Returns the first later step that is not read as this one is, or else `stop`."""
        last = self.steps.step_of(self.available)  # which is padded, if the run has it
        lists = self.steps.counts.starts, self.pieces.starts, self.exclusions.starts, [last]
        later = (starts[i] for starts in lists if (i := bisect.bisect(starts, step)) < len(starts))
        return min([*later, self.stop])

    def consumed(self, step: int) -> int:
        """How many of `rows` lie before `step`, with those skipped on the way."""
        places = min(self.steps.place(step), self.available)
        return self.steps.row(places - 1) + 1 if places else 0

    def describe(self, step: int) -> dict[str, Any]:
        """All that decides the batches before `step`. Microbatches and hosts only reshape them."""
        return {
            "batches": self._describe_batches(step),
            "rows": json.loads(self._describe_rows(step)),
        }

    def _describe_rows(self, step: int) -> str:
        if step > self.start:
            return describe_as_text(self.rows, self.consumed(step))
        return '{"kind": "none yet"}' if step else "{}"

    def _describe_batches(self, step: int) -> dict[str, Any]:
        if not step:
            return {}
        end, consumed = min(self.steps.place(step), self.available), self.consumed(step)
        batches: dict[str, Any] = {
            "size": {str(s): size for s, size in self.steps.sizes.before(step).items()},
            "pieces": {str(s): count for s, count in self.pieces.before(step).items()},
            "skip": [[place, rows] for place, rows in self.steps.skipped_before(end).items()],
            "consumed": consumed,
        }
        # Until a step follows such an end, the run is the same as one that stops there.
        if self.steps.first_ragged is not None and self.steps.first_ragged < step:
            batches["epochs"] = f"{self.remainder} after each {len(self._epoch_rows)} rows"
        if step > self.start and (exclude := self.exclusions.describe(step)):
            batches["exclude"] = exclude
        if self.after is not None:
            batches["after"] = self.start
        if self.after is not None and step == self.start:  # later, the rows say where they began
            batches["seen"] = digest(self.after.state["rows"])
        return batches


def _as_seen(after: Seen | PathLike | None) -> Seen | None:
    """A phase after no step at all is a first one."""
    if isinstance(after, str | os.PathLike):
        after = Seen.load(after)
    elif after is not None and not isinstance(after, Seen):
        raise TypeError(
            f"after must be a Seen or its path, not a {type(after).__name__}. For a state, give "
            "the earlier phase's batches.seen(state)."
        )
    return after if after is not None and after.step else None


def _refuse_unfilled_weights(subject: str, columns: Columns, filler: Container[str]) -> None:
    """A row that is repeated as filler must not count in a loss that goes by other columns."""
    for name, column in columns.items():
        may_weigh = column.dtype == np.float32 or name.endswith(("mask", "weight", "weights"))
        if may_weigh and name not in filler and not is_encoder(name.removesuffix("mask")):
            raise ValueError(
                f"{subject} adds filler rows, in which {name!r} would keep a real row's values. If "
                f"it weighs the loss, give Batches filler={{{name!r}: 0}}. Otherwise give it any "
                "value there."
            )


def _pieces_by_step(rows: Rows, lengths: Piecewise[int] | None, first: int) -> Piecewise[int]:
    if lengths is None:
        return Piecewise({first: 1})
    widths = {shape for shape in rows.shapes.values() if shape}
    has_sides = any(isinstance(part, Zip) for part in lineage(rows)) or any(
        is_encoder(side) or has_own_columns(side, rows.shapes)
        for side in sides_in(columns_of(rows))
        if side
    )
    if len(widths) != 1 or len(whole := widths.pop()) != 1 or has_sides:
        raise ValueError(
            f"length= cuts rows with one sequence in them, but these have {rows.shapes}. Make "
            "shorter rows instead."
        )
    for length in lengths.values:
        if whole[0] % length:
            raise ValueError(f"Each length must divide the rows' {whole[0]}, but one is {length}.")
    return Piecewise({step: whole[0] // length for step, length in lengths.by_start.items()})


def _mixture_to_reweight(rows: Rows) -> Mixture:
    mixture = unwrap(rows)
    if isinstance(mixture, Mixture):
        return mixture
    if not holds_mixture(rows):
        raise ValueError("reweight needs a Mixture, but these rows have only one source.")
    raise ValueError(
        "reweight needs a Mixture that is read in order, but this one is shuffled, cut, zipped or "
        "in another tool's order. Shuffle its sources instead, or make it a source of another."
    )
