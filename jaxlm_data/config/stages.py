"""The weights and limits of a config's mixtures."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from jaxlm_data.checks import suggestion, token_count
from jaxlm_data.config import schema
from jaxlm_data.config.yaml import Document, Place, scalar
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Ramp, Weights
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.slots import required_slots
from jaxlm_data.rows.sources import sources_in
from jaxlm_data.rows.weights import sizes_of, temperature_weights, unimax_weights

_BLEND_NOISE = 64  # rows by which the random order may pass a share


def sources_within(blend: schema.Blend, path: str = "") -> Iterator[tuple[str, schema.Source]]:
    """Yields each source at any depth with its path, before those within it."""
    for name, source in (blend.sources or {}).items():
        yield f"{path}{name}", source
        yield from sources_within(source, f"{path}{name}/")


def has_unimax(blend: schema.Blend) -> bool:
    blends = [blend, *(source for _, source in sources_within(blend))]
    return any(each.weights and each.weights.unimax for each in blends)


def stated_weights(blend: schema.Blend, staged: set[str]) -> dict[str, float] | None:
    """A source that only stages weigh, by a `staged` path, has weight zero before them."""
    given = blend.sources or {}
    stated = {name: source.weight for name, source in given.items() if source.weight is not None}
    if not stated:
        return None
    weighed = staged | {path.partition("/")[0] for path in staged}
    return {name: 0.0 for name in given if name in weighed} | stated


def weights_by_rule(
    rule: schema.Rule,
    sources: Mapping[str, Rows],
    weights_by: str,
    share: float | None,
    run_rows: Callable[[], int],
) -> dict[str, float]:
    """The mixture has `share` of the run's rows. None says that only its size is wanted so far."""
    if (rule.temperature is None) == (rule.unimax is None) or (rule.rows and not rule.unimax):
        raise ValueError("it must be {temperature: T}, or {unimax: EPOCHS} and perhaps rows.")
    if rule.unimax is None or share is None:
        weights = temperature_weights(sources, rule.temperature or 1, weights_by=weights_by)
    else:
        rows = math.ceil(round((rule.rows or run_rows()) * share, 3))
        weights = unimax_weights(sources, max(rows, 1), rule.unimax, weights_by=weights_by)
    assert isinstance(weights, dict)
    return weights


class UniMax(NamedTuple):
    """A nested mixture's rule, which planned for `share` of the run's `rows`."""

    place: Place
    limit: float
    rows: int
    share: float
    sources: Mapping[str, Rows]

    def check_limit(self, name: str, schedule: Schedule) -> None:
        """Its share may turn out larger, through a later stage or the padding of other sources."""
        paths = {f"{name}/{source}": n for source, n in sizes_of(self.sources, "rows").items()}
        drawn = schedule.leaf_rows(0, schedule.stop, exact=False, leaves=paths)
        for path, size in paths.items():
            if drawn.get(path, 0) > 1.01 * self.limit * size + _BLEND_NOISE:
                needed = math.ceil(sum(drawn[each] for each in paths) / self.share)
                raise ValueError(
                    f"UniMax cannot hold {path!r} to {self.limit:g} epochs. The run draws "
                    f"{drawn[path] / size:.3g}, since {name!r} gets more of its rows than it has "
                    f"at step 0. Add rows: {needed} here to plan for that. A run that has begun "
                    f"keeps its weights with rows: {self.rows}."
                )


def share_of(name: str, weights: Weights | Ramp | None) -> float:
    if not isinstance(weights, Mapping) or not weights.get(name):
        raise ValueError(
            f"unimax within {name!r} needs it to have a weight above zero from step 0. Give it "
            "one, or weigh its sources by temperature or by number."
        )
    return weights[name] / math.fsum(weights.values())


def limits(blend: schema.Blend) -> dict[str, float] | None:
    """A leaf's own `max_epochs` replaces that of each mixture that it lies in."""
    own = blend.max_epochs
    if own is not None and not isinstance(own, dict):
        own = dict.fromkeys(blend.sources or {}, own)
    leaves = {
        path: source.max_epochs
        for path, source in sources_within(blend)
        if source.sources is None and isinstance(source.max_epochs, int | float)
    }
    return {**(own or {}), **leaves} or None


# ----
# From a config's stages, in steps, tokens or shares of the run, to a mixture's, in rows.


# ----
# A run's length in tokens, and the stages that are placed by steps, tokens or shares of it.


_SHARE = re.compile(r"(\d{1,3}(?:\.\d{1,12})?) ?%", re.ASCII)


class Amount(NamedTuple):
    """A part of a run, with the `text` that gave it."""

    unit: Literal["steps", "tokens", "share"]
    value: Fraction
    text: str


def amount(given: object) -> Amount:
    """Reads 2000 as steps, "300B" or "4096 tokens" as tokens, and "90%" as a share of the run."""
    text = str(given).strip()
    number = scalar(re.sub(" ?steps?$", "", text))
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


class Timing(NamedTuple):
    start: Amount
    ramp: Amount | None


@dataclasses.dataclass
class Budget:
    """Notes what is made to depend on the run's length, so that a resume can say what to pin.

    Attributes:
        slots: In a row.
        tokens: The run's, unless it is infinite.
    """

    steps: Steps
    slots: int
    tokens: int | None
    shared: list[Timing] = dataclasses.field(default_factory=list)
    unimax: list[str] = dataclasses.field(default_factory=list)

    def placed(self, timing: Timing) -> tuple[int, int]:
        """Returns a stage's step, and the rows of its ramp. A skip changes neither."""
        if any(each and each.unit == "share" for each in timing):
            self._require_end("A share of the run")
            self.shared.append(timing)
        return self._placed(timing, self.tokens or 0)

    def rows_for(self, place: str) -> int:
        """Returns the run's rows, for the UniMax weights at a place in the file."""
        self._require_end("unimax")
        if place not in self.unimax:
            self.unimax.append(place)
        return self._rows()

    def _require_end(self, user: str) -> None:
        if not self.tokens:
            raise ValueError(f"{user} needs the run's length. Give tokens or steps at the top.")

    def _rows(self) -> int:
        return self.steps.place(self.steps.holding(-(-(self.tokens or 0) // self.slots)))

    def _placed(self, timing: Timing, tokens: int) -> tuple[int, int]:
        def rows_in(part: Amount) -> int:
            count = part.value * tokens if part.unit == "share" else part.value
            return math.ceil(count / self.slots)

        start, ramp = timing
        step = int(start.value) if start.unit == "steps" else self.steps.holding(rows_in(start))
        if ramp is None:
            return step, 0
        if ramp.unit != "steps":
            return step, rows_in(ramp)
        return step, self.steps.place(step + int(ramp.value)) - self.steps.place(step)

    def describe(self) -> dict[str, int]:
        return {"tokens": self.tokens or 0, "rows": self._rows()}

    def pins(self, saved: Mapping[str, int], step: int) -> str:
        pins = []
        for timing in self.shared:
            then, now = (self._placed(timing, n) for n in (saved["tokens"], self.tokens or 0))
            if min(then[0], now[0]) >= step:
                continue
            if then[0] != now[0]:
                pins.append(f"write the stage `{timing.start.text}:` as `{then[0]}:`")
            if then[1] != now[1]:
                pins.append(
                    f"give the stage at step {then[0]} `ramp: {then[1] * self.slots} tokens`"
                )
        if saved["rows"] != self._rows():
            pins += [f"add `rows: {saved['rows']}` to {place}" for place in self.unimax]
        if not pins:
            return ""
        return (
            f"The run's length has changed from {saved['rows']:,} rows to {self._rows():,}, and "
            f"with it what is given as a share of it. To pin the past, {', and '.join(pins)}."
        )


@dataclasses.dataclass
class Timetable:
    """How a config's stages were placed, so that a refused resume can say what to pin.

    The run's batches keep it, so it holds nothing else of the file.

    Attributes:
        budget: None while nothing depends on the size of a row.
        before_skips: The step and the ramp's rows of each stage that a skip has kept at its row.
    """

    steps: Steps
    budget: Budget | None = None
    before_skips: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        """A state keeps the run's length, if any stage or weight depends on it."""
        budget = self.budget
        return {"budget": budget.describe()} if budget and (budget.shared or budget.unimax) else {}

    def pins(self, state: Mapping[str, Any]) -> str:
        saved = state.get("budget")
        if self.budget and saved and (pins := self.budget.pins(saved, state["step"])):
            return pins
        steps, consumed = self.steps, state["batches"]["consumed"]
        moves = [
            f"`{start}:` to `stages_by_row: {{{steps.row(steps.place(step))}: …}}`"
            + (f" with `ramp: {ramp}`" if ramp else "")
            for start, (step, ramp) in self.before_skips.items()
            if steps.stage_row(step) < consumed
        ]
        if not moves:
            return ""
        return (
            "A stage that begins before a skip ends is taken to be the older, so that the skip "
            "leaves out the rows that its steps held. If it is the newer, or the run began on a "
            f"release that took it so, move the stage {', and '.join(moves)}."
        )


class Stages:
    """Places the stages, and notes how in its `timetable`."""

    def __init__(self, document: Document, run: schema.Run, steps: Steps) -> None:
        self._at, self._run, self._steps = document.at, run, steps
        self.timetable = Timetable(steps)

    def budget(self, sources: Mapping[str, Rows]) -> Budget:
        """All sources have rows of one size, so any of them will do."""
        if self.timetable.budget is None:
            slots, run = required_slots(next(iter(sources.values()))), self._run
            tokens = run.tokens if run.steps is None else self._steps.place(run.steps) * slots
            self.timetable.budget = Budget(self._steps, slots, tokens)
        return self.timetable.budget

    def by_row(
        self, blend: schema.Blend, place: Place, sources: Mapping[str, Rows]
    ) -> dict[int, Weights | Ramp]:
        by_step = blend.stages if isinstance(blend, schema.Run) else None
        given: list[tuple[int | str, schema.StageKeys]] = [*(blend.stages_by_row or {}).items()]
        stages: dict[int, Weights | Ramp] = {}
        rounded: set[int] = set()  # the rows of ramps that need not end where a step does
        for start, stage in [*given, *(by_step or {}).items()]:
            key = "stages_by_row" if isinstance(start, int) else "stages"
            for name in stage.weights:
                with self._at(*place, key, str(start), name):
                    _check_name(name, sources)
            with self._at(*place, key, str(start), "ramp"):
                ramp = None if stage.ramp is None else amount(stage.ramp)
                if ramp and isinstance(start, int) and not str(stage.ramp).isdecimal():
                    raise ValueError("in stages_by_row, it must be a whole number of rows.")
            with self._at(*place, key, str(start)):
                if isinstance(start, int):
                    row, rows = start, int(ramp.value) if ramp else 0
                else:
                    row, rows = self._placed(Timing(amount(start), ramp), sources)
                if row in stages:
                    raise ValueError("duplicate key: another stage begins at the same step.")
                stages[row] = Ramp(stage.weights, rows) if rows else stage.weights
                if ramp and ramp.unit != "steps":
                    rounded.add(row)
        return self._end_to_end(stages, rounded) if rounded else stages

    def _end_to_end(
        self, stages: dict[int, Weights | Ramp], rounded: set[int]
    ) -> dict[int, Weights | Ramp]:
        """Has a ramp wait for the last one, if that ends within its first step.

        Starts are rounded up to steps, so 30% plus 20% may lie a little past 50%. The later ramp
        gives way, since the earlier one may have begun before a resume added it.
        """
        moved: dict[int, Weights | Ramp] = {}
        end = 0
        for row, stage in sorted(stages.items()):
            if not isinstance(stage, Ramp):
                moved[row], end = stage, 0
                continue
            size = self._steps.size(self._steps.step_of(self._steps.delivered(row)))
            waits = 0 < end - row <= min(size, stage.rows - 1) and end not in stages
            start = end if waits else row
            moved[start] = Ramp(stage.weights, row + stage.rows - start)
            end = row + stage.rows if row in rounded else 0
        return moved

    def _placed(self, timing: Timing, sources: Mapping[str, Rows]) -> tuple[int, int]:
        """Returns a stage's row, and the rows of its ramp."""
        in_steps = all(each is None or each.unit == "steps" for each in timing)
        budget = Budget(self._steps, 1, None) if in_steps else self.budget(sources)
        step, rows = budget.placed(timing)
        row = self._steps.stage_row(step)
        if row != self._steps.row(self._steps.place(step)):
            self.timetable.before_skips[timing.start.text] = step, rows
        return row, rows


def _check_name(name: str, sources: Mapping[str, Rows]) -> None:
    if name in sources:
        return
    inner = (path for own, rows in sources.items() for path, _ in sources_in(rows, (own,)))
    paths = [*sources, *map("/".join, inner)]
    if name == "ramp":
        raise ValueError("no such source. For a ramp, write {weights: {…}, ramp: …}.")
    if name not in paths:
        hint = suggestion(name, paths) or f" The sources are {paths!s:.400}."
        raise ValueError(f"no such source.{hint}")
