"""Places what a config gives in steps, in tokens or as a share of the run.

The step at which a count of tokens is reached depends on the batch sizes before it, and those may
begin at counts of tokens themselves. So the sizes are placed first, in order, on a `Clock`, and all
else is then read off that. With `steps`, the run's tokens depend on the sizes too, so sizes that
begin at shares of those are solved for.
"""

import bisect
import collections
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from jaxlm_data.checks import token_count
from jaxlm_data.config import schema
from jaxlm_data.config.yaml import Refusal, at, parse_scalar
from jaxlm_data.order.steps import Past, Piecewise, Steps

_SHARE = re.compile(r"(\d{1,3}(?:\.\d{1,12})?) ?%", re.ASCII)


class Amount(NamedTuple):
    """A part of a run, with the `text` that gave it."""

    unit: Literal["steps", "tokens", "share"]
    value: Fraction
    text: str

    def tokens_of(self, run_tokens: int) -> int:
        return math.ceil(self.value * run_tokens if self.unit == "share" else self.value)


class Timing(NamedTuple):
    """When a stage begins, or an entry of `batch_size` or `piece_length`, which is its `key`."""

    start: Amount
    ramp: Amount | None = None
    key: str = "stages"

    @property
    def units(self) -> set[str]:
        return {each.unit for each in (self.start, self.ramp) if each}


def parse_amount(given: object) -> Amount:
    """Reads 2000 as steps, "300B" or "4096 tokens" as tokens, and "90%" as a share of the run."""
    text = str(given).strip()
    number = parse_scalar(re.sub(" ?steps?$", "", text))
    if isinstance(number, int | float) and not isinstance(number, bool):
        if 0 <= number < 2**63 and number == int(number):
            return Amount("steps", Fraction(int(number)), text)
    elif found := _SHARE.fullmatch(text):
        if Fraction(found[1]) <= 100:
            return Amount("share", Fraction(found[1]) / 100, text)
    elif text[:1].isdecimal():
        return Amount("tokens", Fraction(token_count("it", text, 0)), text)
    raise ValueError(
        f"it must be a whole number of steps, tokens such as 300B, or a share of the run up to "
        f"100%, but is {text!r:.60}."
    )


def timings_of(run: schema.Run, key: str) -> dict[Timing, int]:
    """Returns the entries of `batch_size` or of `piece_length`."""
    timings = {}
    for start, value in (run.get(key) or {}).items():
        with at(key, start):
            timings[Timing(parse_amount(start), key=key)] = value
    if run.get(key) is not None and all(each.start.value for each in timings):
        raise Refusal((key,), "it must say what holds from step 0. Add the key 0.")
    return timings


class Clock:
    """Converts between steps and tokens. No other code of a config does.

    Attributes:
        slots: The tokens in a row.
        slots_since: The step from which rows have had that many.
        sizes: The rows in a batch, from each of some steps on. Those of `past` are not among them.
    """

    def __init__(self, slots: int, past: Past) -> None:
        self.slots, self.past = slots, past
        self.slots_since = past.step
        for first, _, its_slots in reversed(past.phases):
            if its_slots != slots:
                break
            self.slots_since = first
        self.sizes: dict[int, int] = {}
        # For each size: its first step, the tokens before that, and the tokens in each step.
        self._starts: list[int] = []
        self._before: list[int] = []
        self._rates: list[int] = []
        sizes = Piecewise({step: size for step, size in past.sizes})
        phases = Piecewise({step: (tokens, slots) for step, tokens, slots in past.phases})
        for step in sorted({*sizes.starts, *phases.starts}):
            before, its_slots = phases.at(step)
            before = before if step in phases.by_start else self.tokens_before(step)
            self._add(step, before, max(sizes.at(step) * its_slots, 1))

    def _add(self, step: int, before: int, rate: int) -> None:
        self._starts.append(step)
        self._before.append(before)
        self._rates.append(rate)

    def resize(self, step: int, size: int) -> None:
        """Adds a size, which may be a `schema.Tokens`. None may begin later than it so far."""
        step, rate = max(step, self.past.step), _tokens_a_step(size, self.slots)
        is_first = step == self.past.step
        self._add(step, self.past.tokens if is_first else self.tokens_before(step), rate)
        self.sizes[step] = self.rows_in(rate)

    def tokens_before(self, step: int) -> int:
        i = bisect.bisect_right(self._starts, step) - 1
        return self._before[i] + (step - self._starts[i]) * self._rates[i]

    def step_at(self, tokens: int) -> int:
        """Returns the fewest steps that hold so many tokens."""
        i = bisect.bisect_left(self._before, tokens) - 1
        return self._starts[i] - (self._before[i] - tokens) // self._rates[i] if tokens else 0

    def rows_in(self, tokens: int) -> int:
        return -(-tokens // self.slots)

    def step_of(self, start: Amount, run_tokens: int) -> int:
        if start.unit == "steps":
            return int(start.value)
        return self.step_at(start.tokens_of(run_tokens))


class Budget:
    """The run's length and its batch sizes, and all that has been made to depend on that length.

    Attributes:
        tokens: The run's, or 0 if it is infinite.
        rows: Those in the whole steps that hold the run's tokens, if all had the present length.
        kept: The share of each training source that `simulate` keeps.
    """

    def __init__(self, run: schema.Run, slots: int, past: Past, earlier: Mapping[str, int]) -> None:
        """`earlier` is what `describe` gave in the phase before this one."""
        self._past, self._slots, self._sizes = past, slots, timings_of(run, "batch_size")
        self._earlier_tokens = earlier.get("tokens")
        self._by_share: list[Timing] = []
        self._unimax: dict[str, None] = {}  # the places of UniMax weights, as an ordered set
        self.tokens = (
            (run.tokens or 0) if run.steps is None else self._tokens_in(run.steps, earlier)
        )
        self.clock = self._clock_for(self.tokens)
        first = max(step for step in self.by_step(self._sizes) if step <= past.step)
        for timing, size in self._sizes.items():
            if self.clock.step_of(timing.start, self.tokens) >= first:
                with at(timing.key, timing.start.text):
                    _check_whole_rows(size, slots)
        with at("skip"):
            self.steps = Steps(self.clock.sizes, [range(*steps) for steps in run.skip or ()], past)
        last = run.steps or self.clock.step_at(self.tokens)
        self.rows = self.clock.rows_in(self.clock.tokens_before(last))
        self._simulate = run.simulate
        if run.simulate:
            with at("simulate"):
                self._require_end("simulate")
                if run.simulate < self.tokens:
                    raise ValueError(
                        f"it must be at least the run's own {self.tokens:,} tokens, since no "
                        "source can be made larger. Raise it, or shorten the run."
                    )
        self.kept = _kept_share(self.describe())

    def by_step(self, entries: Mapping[Timing, int]) -> dict[int, int]:
        """Returns the entries of `batch_size` or of `piece_length` by their steps."""
        placed: dict[int, int] = {}
        for timing, value in entries.items():
            with at(timing.key, timing.start.text):
                self._note_shares(timing)
                step = self.clock.step_of(timing.start, self.tokens)
                if step in placed:
                    raise ValueError(f"duplicate key: step {step} is given twice. Keep one.")
                placed[step] = value
        return placed

    def place(self, stage: Timing) -> tuple[int, int]:
        """Returns a stage's step, and the rows of its ramp. A skip changes neither."""
        self._note_shares(stage)
        return _place(stage, self.clock, self.steps, self.tokens)

    def rows_for_unimax(self, place: str) -> int:
        self._require_end("unimax")
        self._unimax[place] = None
        return self.rows

    def describe(self) -> dict[str, int]:
        """A state keeps the run's length, if anything depends on it."""
        length = {"tokens": self.tokens, "rows": self.rows}
        if self._simulate:
            return length | {"simulate": self._simulate}
        return length if self._by_share or self._unimax else {}

    def explain_cut(self, saved: Mapping[str, int]) -> str:
        """Says what keeps the share of each source that `simulate` kept in the `saved` budget."""
        if "simulate" not in saved or not self.tokens or (kept := _kept_share(saved)) == self.kept:
            return ""
        return (
            f"The run read {float(kept):.3%} of each source, which is its tokens over simulate. To "
            f"keep those rows, write `simulate: {math.ceil(self.tokens / kept)}`."
        )

    def explain_change(self, state: Mapping[str, Any], key: str) -> str:
        """Says what to pin so that the steps before a state stay as they were under its budget.

        It says nothing unless the budget has moved something under `key`, where the runs differ.
        """
        saved, step = state["budget"], state["step"]
        clock = self._clock_for(saved["tokens"])  # which the past has again, once it is pinned
        steps, pins = Steps(clock.sizes, past=self._past), []
        if {str(s): n for s, n in steps.sizes.before(step).items()} != state["batches"]["size"]:
            return ""  # the sizes themselves were edited
        for timing in self._by_share:
            old_step, old_ramp = _place(timing, clock, steps, saved["tokens"])
            new_step, new_ramp = _place(timing, clock, steps, self.tokens)
            if min(old_step, new_step) >= step:
                continue
            if old_step != new_step:
                what = "stage" if timing.key == "stages" else timing.key
                pins.append(
                    (timing.key, f"write the {what} `{timing.start.text}:` as `{old_step}:`")
                )
            if old_ramp != new_ramp:
                ramp = f"`ramp: {old_ramp * self._slots} tokens`"
                pins.append((timing.key, f"give the stage at step {old_step} {ramp}"))
        if saved["rows"] != self.rows:
            rows = saved["rows"] // _kept_share(saved)
            pins += [("stages", f"add `rows: {rows}` to {place}") for place in self._unimax]
        if key not in dict(pins):
            return ""
        return (
            f"The run's length has changed from {saved['rows']:,} rows to {self.rows:,}, and with "
            "it what is given as a share of it. To pin the past, "
            f"{', and '.join(pin for _, pin in pins)}."
        )

    def _note_shares(self, timing: Timing) -> None:
        if "share" in timing.units:
            self._require_end("A share of the run")
            self._by_share.append(timing)
            self._refuse_undoing(timing)

    def _refuse_undoing(self, timing: Timing) -> None:
        """A later phase with another length of the run would take back what a share has begun."""
        if self._earlier_tokens is None:
            return
        steps, first = Steps(self.clock.sizes, past=self._past), self._past.step
        old, new = (
            _place(timing, self.clock, steps, n) for n in (self._earlier_tokens, self.tokens)
        )
        are_over = all(steps.place(step) + rows <= steps.place(first) for step, rows in (old, new))
        if old[0] < first and old != new and not are_over:
            length = steps.holding(steps.place(old[0]) + old[1]) - old[0]
            ramp = f" with `ramp: {length}`" if old[1] else ""
            raise ValueError(
                f"this share of the run was step {old[0]}, before this phase, but the run's tokens "
                f"have changed and would move it to step {new[0]}. To keep what has begun, set it "
                f"to null, and give it as `{old[0]}:`{ramp}. To move it, give that step instead."
            )

    def _require_end(self, user: str) -> None:
        if not self.tokens:
            raise ValueError(f"{user} needs the run's length. Give tokens or steps at the top.")

    def _clock_for(self, tokens: int) -> Clock:
        """Places the sizes as in a run of so many tokens.

        Starts in steps have an order, and so have the others. How the two interleave shows only as
        the sizes before them are placed.
        """
        in_order = sorted(self._sizes, key=lambda timing: timing.start.tokens_of(tokens))
        queues = [
            collections.deque(each for each in in_order if (each.start.unit == "steps") == in_steps)
            for in_steps in (True, False)
        ]
        clock = Clock(self._slots, self._past)
        clock.resize(0, self._sizes[in_order[0]])
        while queues := [queue for queue in queues if queue]:
            timing = min(queues, key=lambda queue: clock.step_of(queue[0].start, tokens)).popleft()
            clock.resize(clock.step_of(timing.start, tokens), self._sizes[timing])
        return clock

    def _tokens_in(self, steps: int, earlier: Mapping[str, int]) -> int:
        """Returns the largest budget that so many steps hold, with the sizes that it gives them."""

        def held(budget: int) -> int:
            return self._clock_for(budget).tokens_before(steps)

        shares = [each.start.text for each in self._sizes if "share" in each.units]
        if not shares:
            return held(0)
        largest = max(_tokens_a_step(size, self._slots) for size in self._sizes.values())
        rounding = len(shares) * largest  # the most that rounding the sizes to steps explains
        # Once some sizes are past, a larger budget may fit, which would move the other shares.
        if kept := earlier.get("tokens"):
            is_as_long = -(-held(kept) // self._slots) == earlier["rows"]
            if is_as_long and 0 <= held(kept) - kept <= rounding:
                return kept
        fits, too_many = 0, self._past.tokens + steps * largest + 1
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            fits, too_many = (middle, too_many) if held(middle) >= middle else (fits, middle)
        if held(fits) - fits > rounding:
            raise Refusal(
                ("batch_size", shares[0]),
                "no step is at this share of the run, since the run's tokens change with the order "
                "of the sizes. Give tokens in place of steps, or all the starts in one unit.",
            )
        return fits


def _kept_share(budget: Mapping[str, int]) -> Fraction:
    return Fraction(budget["tokens"], budget["simulate"]) if "simulate" in budget else Fraction(1)


def _tokens_a_step(size: int, slots: int) -> int:
    return size if isinstance(size, schema.Tokens) else size * slots


def _check_whole_rows(size: int, slots: int) -> None:
    if isinstance(size, schema.Tokens) and size % slots:
        near = [rows for rows in (size // slots, size // slots + 1) if rows]
        choices = " or ".join(f"`{rows * slots} tokens` ({rows} rows)" for rows in near)
        raise ValueError(f"{size:,} tokens are no whole number of rows of {slots}. Give {choices}.")


def _place(timing: Timing, clock: Clock, steps: Steps, run_tokens: int) -> tuple[int, int]:
    step, ramp = clock.step_of(timing.start, run_tokens), timing.ramp
    if ramp is None:
        return step, 0
    if ramp.unit == "steps":
        end = step + int(ramp.value)
    elif step < clock.slots_since:
        end = clock.step_at(clock.tokens_before(step) + ramp.tokens_of(run_tokens))
    else:
        return step, clock.rows_in(ramp.tokens_of(run_tokens))
    return step, steps.place(end) - steps.place(step)
