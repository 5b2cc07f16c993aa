"""Turns a config's weights, limits and stages into the arguments of its mixtures.

A mixture counts rows. A config may count steps, tokens or shares of the run, and UniMax weights
depend on the run's length. So a run that is resumed with another budget can differ in its past,
though no stage was edited. The `Timetable` remembers what depended on what, so that the refusal of
such a resume can say which keys to pin, and to which values.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from jaxlm_data.checks import suggestion
from jaxlm_data.config import schema
from jaxlm_data.config.budget import Budget, Timing, parse_amount, timings_of
from jaxlm_data.config.extends import paths_down_to
from jaxlm_data.config.yaml import Place, Refusal, at
from jaxlm_data.feed.changes import Difference
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.seen import Seen
from jaxlm_data.order.steps import NO_PAST, Steps
from jaxlm_data.order.weights import Ramp, Weights
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.measures import required_slots
from jaxlm_data.rows.tree import sources_in
from jaxlm_data.rows.weights import sizes_of, temperature_weights, unimax_weights

_BLEND_NOISE = 64  # rows by which the random order may pass a share
_KEYS = {  # of a config, by the setting of a state that they decide
    ("Batches", "size"): "batch_size",
    ("Batches", "length"): "piece_length",
    ("Mixture", "weights"): "stages",
    ("Mixture", "drawn"): "stages",
}


class Planner:
    """Works out the batch sizes, and each mixture's weights and stages."""

    def __init__(self, run: schema.Run, after: Seen | None) -> None:
        self._make_budget = functools.partial(
            Budget,
            run,
            past=after.progress.past if after else NO_PAST,
            earlier=json.loads(after.state["budget"]) if after else {},
        )
        self._run, self._before_skips = run, dict[str, tuple[int, int]]()
        self._pieces, sizes = timings_of(run, "piece_length"), timings_of(run, "batch_size")
        in_rows = not any(isinstance(size, schema.Tokens) for size in sizes.values())
        in_steps = all(timing.units == {"steps"} for timing in (*sizes, *self._pieces))
        # Some rows do not tell their length, so it is asked for only once something needs it.
        self._in_steps = self._make_budget(1) if in_rows and in_steps and not run.simulate else None
        self._in_tokens: Budget | None = None
        self._staged = _paths_in(*(run.stages or {}).values(), *(run.stages_by_row or {}).values())
        self._unimax: dict[str, _UniMax] = {}  # the nested ones that plan for the whole run

    def batch_sizes(self, rows: Rows) -> dict[int, int]:
        return self._budget(rows, in_steps=True).clock.sizes

    def piece_lengths(self, rows: Rows) -> dict[int, int] | None:
        return self._budget(rows, in_steps=True).by_step(self._pieces) or None

    def kept_share(self, rows: Rows) -> Fraction:
        return self._budget(rows).kept

    def check_epochs(self, schedule: Schedule) -> None:
        """Refuses what is placed by a `Budget`, which does not know where epochs end."""
        if schedule.epochs and self._run.stages:
            raise Refusal(
                ("stages",),
                "each of the epochs would begin the mixture anew, with its first weights. Give "
                "steps or tokens in place of epochs and size, or to have the stages in each epoch, "
                "give them as stages_by_row.",
            )
        if schedule.steps.first_ragged is not None and schedule.remainder == "pad":
            for timing in (*timings_of(self._run, "batch_size"), *self._pieces):
                if timing.start.value and timing.units != {"steps"}:
                    raise Refusal(
                        (timing.key, timing.start.text),
                        "this would count the filler that ends each epoch as tokens. Give it as a "
                        "step, or give remainder: drop.",
                    )

    def timetable(self, rows: Rows) -> "Timetable":
        return Timetable(self._budget(rows, in_steps=True), self._before_skips)

    def weigh(
        self,
        blend: schema.Blend,
        place: Place,
        path: str | None,
        sources: Mapping[str, Rows],
        weights_by: str,
        share: float | None,
    ) -> Weights | None:
        """Returns a mixture's weights before any stage.

        Args:
            path: The mixture's name in the run, or None in an evaluation set.
            share: Its share of the run's rows. None says that only its size is wanted so far.
        """
        staged = _paths_in(*(blend.stages_by_row or {}).values()) & sources.keys()
        if path is not None:
            staged |= {n for n in sources if (f"{path}/{n}" if path else n) in self._staged}
        stated, rule, place = stated_weights(blend), blend.weights, (*place, "weights")
        if rule is None:  # a source that only stages weigh has weight zero before them
            return {name: 0.0 for name in sources if name in staged} | stated if stated else None
        with at(*place):
            if stated:
                raise ValueError("Give weights here, or a weight in each source, not both.")
            if (rule.temperature is None) == (rule.unimax is None) or (
                rule.rows and not rule.unimax
            ):
                raise ValueError(
                    "it must be {temperature: T}, or {unimax: EPOCHS} and perhaps rows."
                )
            if rule.unimax is None or share is None:
                return temperature_weights(sources, rule.temperature or 1, weights_by=weights_by)
            is_cut = path is not None and self._run.simulate
            kept = self.kept_share(_any_of(sources)) if is_cut else Fraction(1)
            if rule.rows:  # which counts those of a run over the whole sources
                run_rows = math.ceil(rule.rows * kept)
            elif path is None:
                raise ValueError("In an evaluation set, unimax needs rows: N beside it.")
            else:
                run_rows = self._budget(_any_of(sources)).rows_for_unimax(".".join(place))
                if share and path and not staged:  # a stage that names its sources sets it aside
                    inner = {f"{path}/{name}": each for name, each in sources.items()}
                    self._unimax[path] = _UniMax(
                        path, place, rule.unimax, run_rows, share, inner, kept
                    )
            rows = max(math.ceil(round(run_rows * share, 3)), 1)
            return unimax_weights(sources, rows, rule.unimax, weights_by=weights_by)

    def check_unimax_limits(self, schedule: Schedule) -> None:
        """Counts the rows once for each level of nesting, since a count stops at its `leaves`."""
        levels: dict[int, list[_UniMax]] = {}
        for unimax in self._unimax.values():
            levels.setdefault(len(unimax.place), []).append(unimax)
        for level in levels.values():
            paths = {path for unimax in level for path in unimax.sources}
            drawn = schedule.leaf_rows(0, schedule.stop, exact=False, leaves=paths)
            for unimax in level:
                with at(*unimax.place):
                    unimax.check_limit(drawn)

    def place_stages(
        self, blend: schema.Blend, place: Place, sources: Mapping[str, Rows]
    ) -> dict[int, Weights | Ramp]:
        """Returns a mixture's `stages_by_row`, with the run's `stages` among them."""
        given: list[tuple[int | str, schema.StageKeys]] = [*(blend.stages_by_row or {}).items()]
        given += (blend.get("stages") or {}).items()
        paths = _paths_of(sources) if given else {}
        stages: dict[int, Weights | Ramp] = {}
        rounded: set[int] = set()  # the rows of ramps that need not end where a step does
        for start, stage in given:
            here = (*place, "stages_by_row" if isinstance(start, int) else "stages", str(start))
            for name in stage.weights:
                if name not in paths:
                    raise Refusal((*here, name), _explain_missing_source(name, list(paths)))
            with at(*here, "ramp"):
                ramp = None if stage.ramp is None else parse_amount(stage.ramp)
                if ramp and isinstance(start, int) and not str(stage.ramp).isdecimal():
                    raise ValueError("in stages_by_row, it must be a whole number of rows.")
            with at(*here):
                if isinstance(start, int):
                    row, rows = start, int(ramp.value) if ramp else 0
                else:
                    row, rows = self._place(Timing(parse_amount(start), ramp), _any_of(sources))
                if row in stages:
                    raise ValueError("duplicate key: another stage begins at the same step.")
                stages[row] = Ramp(stage.weights, rows) if rows else stage.weights
                if ramp and ramp.unit != "steps":
                    rounded.add(row)
        if not rounded:
            return stages
        return _join_ramps(stages, rounded, self._budget(_any_of(sources)).steps)

    def _place(self, timing: Timing, source: Rows) -> tuple[int, int]:
        """Returns a stage's row, and the rows of its ramp."""
        budget = self._budget(source, in_steps=timing.units == {"steps"})
        step, rows = budget.place(timing)
        row = budget.steps.stage_row(step)
        if row != budget.steps.row(budget.steps.place(step)):
            self._before_skips[timing.start.text] = step, rows
        return row, rows

    def _budget(self, rows: Rows, in_steps: bool = False) -> Budget:
        """`in_steps` says that the caller itself has no need of tokens."""
        if self._in_tokens is None:
            if in_steps and self._in_steps:
                return self._in_steps
            self._in_tokens = self._make_budget(required_slots(rows))
        return self._in_tokens


def _any_of(sources: Mapping[str, Rows]) -> Rows:
    """All sources have rows of one size, so any of them can tell it."""
    return next(iter(sources.values()))


def _join_ramps(
    stages: dict[int, Weights | Ramp], rounded: set[int], steps: Steps
) -> dict[int, Weights | Ramp]:
    """Starts a ramp where the one before it ends, if that is within its first step.

    Starts are rounded up to steps, so 30% plus 20% may lie a little past 50%. The later ramp gives
    way, since the earlier one may have begun before a resume added it.
    """
    moved: dict[int, Weights | Ramp] = {}
    end = 0
    for row, stage in sorted(stages.items()):
        if not isinstance(stage, Ramp):
            moved[row], end = stage, 0
            continue
        size = steps.size(steps.step_of(steps.delivered(row)))
        waits = 0 < end - row <= min(size, stage.rows - 1) and end not in stages
        start = end if waits else row
        moved[start] = Ramp(stage.weights, row + stage.rows - start)
        end = row + stage.rows if row in rounded else 0
    return moved


def stated_weights(blend: schema.Blend) -> dict[str, float]:
    return {name: each.weight for name, each in blend.sources.items() if each.weight is not None}


def epoch_limits(blend: schema.Blend) -> dict[str, float] | None:
    """A leaf's own `max_epochs` replaces that of each mixture that it lies in."""
    own = blend.max_epochs
    if own is not None and not isinstance(own, dict):
        own = dict.fromkeys(blend.sources, own)
    leaves = {
        path: source.max_epochs
        for path, source in schema.sources_within(blend)
        if not isinstance(source, schema.Nested) and isinstance(source.max_epochs, int | float)
    }
    return {**(own or {}), **leaves} or None


def has_unimax(source: schema.Source) -> bool:
    within = [source, *(each for _, each in schema.sources_within(source))]
    return any(isinstance(b, schema.Blend) and b.weights and b.weights.unimax for b in within)


def share_of(name: str, weights: Weights | Ramp | None) -> float:
    """Returns the share of a source that has UniMax weights within it."""
    if not isinstance(weights, Mapping) or not weights.get(name):
        raise ValueError(
            f"unimax within {name!r} needs it to have a weight above zero from step 0. Give it "
            "one, or weigh its sources by temperature or by number."
        )
    return weights[name] / math.fsum(weights.values())


def _paths_in(*stages: schema.StageKeys) -> set[str]:
    """Returns the sources that some stages weigh, with the mixtures that those lie in."""
    return {path for stage in stages for name in stage.weights for path in paths_down_to(name)}


def _paths_of(sources: Mapping[str, Rows]) -> dict[str, None]:
    """Returns the names of the sources and then the paths within them, as an ordered set."""
    inner = ((own, *node.path) for own, rows in sources.items() for node in sources_in(rows))
    return dict.fromkeys([*sources, *map("/".join, inner)])


def _explain_missing_source(name: str, paths: list[str]) -> str:
    if name == "ramp":
        return "no such source. For a ramp, write {weights: {…}, ramp: …}."
    return "no such source." + (suggestion(name, paths) or f" The sources are {paths!s:.400}.")


class _UniMax(NamedTuple):
    """The weights of a nested mixture, which were planned for `share` of the run's `rows`."""

    name: str
    place: Place
    limit: float
    rows: int
    share: float
    sources: Mapping[str, Rows]  # by their paths in the run
    kept: Fraction  # of each of those, by `simulate`

    def check_limit(self, drawn: Mapping[str, int]) -> None:
        """Its share may turn out larger, through a later stage or the padding of other sources."""
        for path, size in sizes_of(self.sources, "rows").items():
            if drawn.get(path, 0) > 1.01 * self.limit * size + _BLEND_NOISE:
                needed = math.ceil(
                    sum(drawn[each] for each in self.sources) / self.share / self.kept
                )
                raise ValueError(
                    f"UniMax cannot hold {path!r} to {self.limit:g} epochs. The run draws "
                    f"{drawn[path] / size:.3g}, since {self.name!r} gets more of its rows than it "
                    f"has at step 0. Add rows: {needed} here to plan for that. A run that has "
                    f"begun keeps its weights with rows: {self.rows // self.kept}."
                )


@dataclasses.dataclass
class Timetable:
    """How a config's sizes and stages were placed, so that a refused resume can say what to pin.

    The run's batches keep it, so it holds nothing else of the file.

    Attributes:
        before_skips: The step and the ramp's rows of each stage that a skip has kept at its row.
    """

    budget: Budget
    before_skips: dict[str, tuple[int, int]]

    def describe(self) -> dict[str, Any]:
        return self.budget.describe()

    def pins(self, state: Mapping[str, Any], found: Difference) -> str:
        """Returns the edits to the file that would let a state resume, or "" if it knows none."""
        key = _KEYS.get((found.kind, found.setting.split()[0]), "")
        if saved := state.get("budget"):
            if found.kind != "Batches" and (cut := self.budget.explain_cut(saved)):
                return f"{cut} {self.budget.explain_change(state, 'stages')}".strip()
            if pins := self.budget.explain_change(state, key):
                return pins
        return self._move_stages(state["batches"]["consumed"]) if key == "stages" else ""

    def _move_stages(self, consumed: int) -> str:
        steps = self.budget.steps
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
