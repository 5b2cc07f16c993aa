"""From a config's stages, in steps, tokens or shares of the run, to a mixture's, in rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxlm_data.checks import suggestion
from jaxlm_data.config import schema
from jaxlm_data.config.budget import Budget, Timing, amount
from jaxlm_data.config.document import Document, Place
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Ramp, Weights
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.slots import required_slots
from jaxlm_data.rows.sources import sources_in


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
