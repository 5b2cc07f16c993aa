"""The loader's state: a step, and a description of all that decided the steps before it."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from jaxlm_data.cache import digest
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.errors import ResumeError
from jaxlm_data.order.stages import Change
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Path, Weights, exact_weight
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.lineage import branches
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.sources import holds_mixture, paths_drawn, rewrapped, unwrapped
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.windows import RandomWindows, Windows

# ----
# Weights that were changed while the run trained, and how a state holds them.


class Reweight(NamedTuple):
    """It keeps its row, so that a skip which is added at its step leaves out the rows it drew."""

    step: int
    row: int
    weights: dict[str, float]  # by path; none is zero


@dataclasses.dataclass(frozen=True)
class History:
    """The reweights of a run, in the order of their steps."""

    reweights: tuple[Reweight, ...] = ()
    digest: str = ""

    def followed_by(self, later: Sequence[Reweight]) -> "History":
        """The first of `later` replaces any from its row on."""
        if self.reweights and self.reweights[-1].row >= later[0].row:
            earlier = [each for each in self.reweights if each.row < later[0].row]
            return History().followed_by([*earlier, *later])
        chained = self.digest
        for step, row, weights in later:
            chained = digest([chained, step, row, sorted(weights.items())])
        return History((*self.reweights, *later), chained)

    def before(self, step: int) -> list[Reweight]:
        return [each for each in self.reweights if each.step < step]


def mixture_in(rows: Rows) -> Mixture:
    mixture = unwrapped(rows)
    if isinstance(mixture, Mixture):
        return mixture
    if not holds_mixture(rows):
        raise ValueError("reweight needs a Mixture, but these rows have only one source.")
    raise ValueError(
        "reweight needs a Mixture that is read in order, but this one is shuffled, cut, zipped or "
        "in another tool's order. Shuffle its sources instead, or make it a source of another."
    )


def checked(rows: Rows, step: int, row: int, weights: Weights) -> Reweight:
    """Gives weights as JSON holds them, so that a replay works from the very same numbers."""
    weighing = mixture_in(rows).weighing
    weighing.of_rows(weights)  # even a name with weight zero must be known
    named = weighing.named(weights).items()
    floats = {name: float(exact_weight(repr(name), weight)) for name, weight in named}
    return Reweight(step, row, {name: weight for name, weight in floats.items() if weight})


def reweighted(rows: Rows, reweights: Sequence[Reweight]) -> Rows:
    mixture = mixture_in(rows)
    changes = [Change(row, mixture.weighing.shares(weights, row)) for _, row, weights in reweights]
    return rewrapped(rows, lambda _: mixture.reweighted(changes))


def as_json(reweights: Sequence[Reweight]) -> dict[str, Any]:
    """Names each source once, which halves the size."""
    sources = list(dict.fromkeys(name for each in reweights for name in each.weights))
    return {
        "sources": sources,
        "steps": [each.step for each in reweights],
        "rows": [each.row for each in reweights],
        "weights": [[each.weights.get(name, 0) for name in sources] for each in reweights],
    }


def from_json(state: Mapping[str, Any], steps: Steps) -> list[Reweight]:
    """`steps` are the resuming run's, whose skips may differ from the state's step on."""
    if "reweights" not in state:
        return []
    try:
        saved = state["reweights"]
        numbers = saved["steps"]
        rows = (
            saved["rows"] if state["version"] > 2 else [_row_of(n, state, steps) for n in numbers]
        )
        in_order = numbers == sorted(numbers) and rows == sorted(set(rows))
        are_counts = all(type(n) is int and n >= 0 for n in (*numbers, *rows))
        if in_order and are_counts and numbers[-1] <= state["step"]:
            by_row = {}
            for step, row, values in zip(numbers, rows, saved["weights"], strict=True):
                named = zip(saved["sources"], values, strict=True)
                row = min(row, steps.row(steps.place(step)))  # less a skip that was taken back
                by_row[row] = Reweight(step, row, {name: w for name, w in named if w != 0})
            return list(by_row.values())
    except (LookupError, TypeError, ValueError):
        pass
    raise ResumeError("The state's reweights are malformed. Use an earlier state.")


def _row_of(step: int, state: Mapping[str, Any], steps: Steps) -> int:
    """Version 2 kept no rows. A skip at the state's own step is taken to be new."""
    place = steps.place(step)
    if step < state["step"]:
        return steps.row(place)
    return steps.row(place - 1) + 1 if place else 0


MARK, VERSION = "jaxlm_data.state", 3
_ABSENT = "not there"
_NEWER_KEYS = ("ties", "sides")  # which the states of earlier releases may lack

State = Mapping[str, Any]  # JSON


class Timetable(Protocol):
    """How a config placed its stages and weights, which may depend on its length and its skips."""

    def describe(self) -> dict[str, Any]:
        """Returns the keys that a state gets for it."""

    def pins(self, state: State) -> str:
        """Says what to write to keep the steps before a state, if they have moved."""


class Run(Protocol):
    """What a refusal needs to know of the run that is to resume, for its advice."""

    rows: Rows
    steps: Steps
    stop: int
    timetable: Timetable | None


class Difference(NamedTuple):
    path: Path  # empty outside any mixture
    kind: str
    setting: str
    before: Any
    now: Any

    def phrase(self, before: str, now: str) -> str:
        owner = f"source {'/'.join(self.path)!r} ({self.kind})" if self.path else self.kind
        values = [self.before, self.now]
        if (self.kind, self.setting) == ("Mixture", "weights"):
            rounded = [_decimals(value, 6) for value in values]
            values = rounded if rounded[0] != rounded[1] else [_decimals(v, 17) for v in values]
        old, new = (f"{json.dumps(v) if v != _ABSENT else v:.400}" for v in values)
        return f"{self.setting} of {owner} is {old} {before}, but {new} {now}"


def _decimals(shares: Any, digits: int) -> Any:
    """A state holds each share as an exact fraction, such as "7/10"."""
    if isinstance(shares, Mapping):
        return {key: _decimals(value, digits) for key, value in shares.items()}
    return shares if shares == _ABSENT else float(f"{float(Fraction(shares)):.{digits}g}")


def stamped(
    step: int,
    description: dict[str, Any],
    reweights: Sequence[Reweight],
    timetable: Timetable | None,
) -> dict[str, Any]:
    """Version 2 added `reweights`, and version 3 their rows, and the keys `leaves` and `sides`."""
    state = {"format": MARK, "version": VERSION, "step": step, **description}
    if reweights:
        state["reweights"] = as_json(reweights)
    return state | timetable.describe() if timetable else state


def step_of(state: Any) -> int:
    """Checks a state's form, and returns its step."""
    remedy = "Pass the dict from get_state(), or use Loader(start=step), which checks nothing."
    if not isinstance(state, Mapping) or state.get("format") != MARK:
        raise ResumeError(f"This is not a state of jaxlm_data: {state!r:.200}. {remedy}")
    version, step = state.get("version"), state.get("step")
    if type(version) is int and version > VERSION:
        raise ResumeError(
            f"The state has version {version}, but this jaxlm_data reads up to {VERSION}. "
            "Upgrade jaxlm_data."
        )
    numbers = type(version) is int and version > 0 and type(step) is int and step >= 0
    parts = [state.get("batches"), state.get("rows")]
    if not numbers or not all(isinstance(p, Mapping) and bool(p) == bool(step) for p in parts):
        raise ResumeError(f"The state is malformed: {state!r:.200}. {remedy}")
    return state["step"]


def compare(state: State, now: Mapping[str, Any], run: Run) -> None:
    """Raises `ResumeError` unless `now` describes the same past as `state`."""
    step, steps = state["step"], run.stop
    is_older, draws = state["version"] < 3, now["batches"].get("consumed", 0)
    unsampled = _unsampled_difference(run.rows, draws) if is_older and draws else None
    try:
        found = (difference(state, now) or unsampled) if now["rows"] else None
        refusal = found and _refusal(found, state, run)
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        ArithmeticError,
    ) as error:
        raise ResumeError(f"The state is malformed ({error!r}). Use an earlier one.") from error
    if step > steps and (found is None or found.kind == "Batches" or found.setting == "drawn"):
        raise ResumeError(f"The state is at step {step}, but this run has only {steps} steps.")
    if refusal:
        raise ResumeError(refusal)


def _unsampled_difference(rows: Rows, draws: int) -> Difference | None:
    """Earlier releases cut some corpora into other documents, perhaps outside a state's sample."""
    drawn = {(), *paths_drawn(rows, draws)}
    for path, kind in branches(rows):
        is_plain = isinstance(kind, Windows | RandomWindows) and "segment_ids" not in kind.shapes
        corpora = corpora_of(kind) if path in drawn and not is_plain else []
        if any(corpus.differs_from_marked_documents() for corpus in corpora):
            return Difference(path, type(kind).__name__, "data", "cut at ids", "cut elsewhere")
    return None


def _refusal(found: Difference, state: State, run: Run) -> str:
    step = state["step"]
    is_of_blend = found.kind == "Mixture" and found.setting in ("weights", "drawn")
    if found.kind == "Batches":
        remedy = for_batches(found.setting, step)
    elif is_of_blend and run.timetable and (pins := run.timetable.pins(state)):
        remedy = pins
    else:
        remedy = for_rows(found.setting, found.path, state, run.steps)
    if state["version"] < 3 and found.setting not in ("size", "skip"):
        remedy = f"{for_earlier_release(run.rows, found.path, found.setting)}{remedy}"
    unchecked = f"Loader(start={step}) goes on without this check"
    if "reweights" in state:
        unchecked += ", but forgets the reweights, so each source would repeat or miss rows"
    return (
        f"Cannot resume at step {step}: {found.phrase('in the state', 'now')}, which changes rows "
        f"that were already consumed. {remedy} {unchecked}."
    )


def difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> Difference | None:
    """Returns the first difference between two descriptions, causes before their effects."""
    old, new = before["batches"], now["batches"]
    for key in ("size", "pieces", "skip", "exclude"):
        if old.get(key) != new.get(key):
            name = "length (as pieces a row, by step)" if key == "pieces" else key
            return Difference((), "Batches", name, old.get(key), new.get(key))
    found = _rows_difference(before["rows"], now["rows"], ())
    if found is None and old != new:
        key = min(key for key in {*old, *new} if old.get(key) != new.get(key))
        return Difference((), "Batches", key, old.get(key), new.get(key))
    return found


def _alone(described: Any) -> tuple[tuple[str, ...], Any]:
    """A mixture that has only ever drawn its first source gave just that source's rows."""
    if described["kind"] == "Mixture" and len(described["sources"]) == 1:
        ((name, source),) = described["sources"].items()
        if source["index"] == 0:
            return (name,), source["of"]
    return (), described


def _rows_difference(old: Any, new: Any, path: tuple[str, ...]) -> Difference | None:
    if (old["kind"] == "Mixture") != (new["kind"] == "Mixture"):
        (old_name, old), (new_name, new) = _alone(old), _alone(new)
        path += new_name or old_name
    kind = new["kind"]
    if old["kind"] != kind:
        return Difference(path, "the rows", "the kind", old["kind"], kind)
    if "of" in new and (found := _rows_difference(old["of"], new["of"], path)):
        return found
    for old_side, new_side in zip(old.get("beside", ()), new.get("beside", ()), strict=False):
        if found := _rows_difference(old_side, new_side, path):
            return found
    sources = old.get("sources", {}), new.get("sources", {})
    shared = [name for name in sources[0] if name in sources[1]]
    for key in dict.fromkeys([*(k for k in new if k != "rows"), *old, *new]):
        if key in _NEWER_KEYS and key not in old:
            continue
        if key not in ("of", "beside", "sources", "leaves") and old.get(key) != new.get(key):
            found = Difference(path, kind, key, old.get(key, _ABSENT), new.get(key, _ABSENT))
            if key == "rows":
                return found._replace(setting="the number of rows (size, remainder or data)")
            return _sources_difference(sources, shared, path, data_only=True) or found
    found = _sources_difference(sources, list({**sources[0], **sources[1]}), path, data_only=False)
    return found or _leaf_difference(old.get("leaves", {}), new.get("leaves", {}), path)


def _leaf_difference(old: Any, new: Any, path: tuple[str, ...]) -> Difference | None:
    """The column `leaf` may come or go at a resume, but no number in it may change its meaning."""
    for leaf in old:
        if new.get(leaf, old[leaf]) != old[leaf]:
            return Difference((*path, leaf), "Mixture", "leaf", old[leaf], new[leaf])
    return None


def _sources_difference(
    sources: tuple[Any, Any], names: list[str], path: tuple[str, ...], data_only: bool
) -> Difference | None:
    """With `data_only`, looks for changed data, which moves the weights of an unweighted blend."""
    for name in names:
        old, new = sources[0].get(name, {}), sources[1].get(name, {})
        changed = [key for key in ("index", "drawn") if old.get(key) != new.get(key)]
        if changed and not data_only:
            values = old.get(changed[0], _ABSENT), new.get(changed[0], _ABSENT)
            return Difference((*path, name), "Mixture", changed[0], *values)
        found = _rows_difference(old["of"], new["of"], (*path, name))
        if found and (found.setting == "data" or not data_only):
            return found
    return None


# ----
# What to write in place of a change that a resume refuses.


class _Stage(NamedTuple):
    """Where a stage takes effect with the next step."""

    path: Path
    row: int  # in that mixture's own rows


def for_batches(setting: str, step: int) -> str:
    return {
        "size": (
            f"Keep the past sizes, and change it from here on: size={{0: …, {step}: new}}. In a "
            "config, that key is batch_size."
        ),
        "length": (
            f"Keep the past lengths, and add one: length={{0: …, {step}: new}}. In a config, that "
            "key is piece_length."
        ),
        "exclude": f"Keep the past exclusions, and add one from here on: {{…, {step}: new}}.",
        "skip": (
            f"Keep the past skips, and add new ones after them from here on: range({step}, …). "
            "Each is numbered by the steps of the run that had the skips before it. A skip brings "
            "later stages_by_row forward by its length, while a config's later stages keep their "
            "steps."
        ),
    }.get(setting.split()[0], "Keep the rows as they were up to this step.")


def for_rows(setting: str, path: Path, state: Mapping[str, Any], steps: Steps) -> str:
    if setting == "leaf":
        return (
            "Keep the leaves in their old order. Add a new one at the end of the outermost "
            "mixture, and not within a nested one that others follow."
        )
    if setting == "sides":
        return "Give the sides their old names, in their old order."
    if setting == "index":
        return "Keep the sources in their old order, and add new ones at the end."
    if setting == "ties":
        return "Keep the sources as they were: a list breaks ties by position, and a dict by name."
    step = state["step"]
    position = steps.row(steps.place(step))
    holder = path if setting == "weights" else path[:-1]
    stages = list(_stages(state["rows"], holder, ()))
    if not stages and _has_mixture(state["rows"]):
        return (
            "Restore it. A change from here on needs a stage, which this mixture cannot take: it "
            "is shuffled, its order is 'greedy' or 'concat', or the run has reached its end."
        )
    stage = stages[-1] if stages else _Stage((), position)
    if not stage.path and stage.row == state["batches"].get("consumed"):
        stage = _Stage((), position)  # past any skip that begins here
    how = _spelled(stage, step, steps.stage_row(step))
    if setting.startswith("data"):
        return (
            "The data is not what the run read. If new shards have arrived, pin the old list of "
            f"files, and add the new ones as a new source with {how} That mixture's "
            f"drawn({stage.row}) helps to weigh them. See 'When new shards arrive' in "
            "docs/guides/resume.md."
        )
    if setting == "weights" and stage.path == path:
        return f"Keep the past weights, and change them from here on with {how}"
    return f"Restore it. To change it from here on, add the new rows as a source with {how}"


def for_earlier_release(rows: Rows, path: Path, setting: str) -> str:
    """Says how to read a source as the releases did whose states have version 1 or 2."""
    kinds = [kind for where, kind in branches(rows) if where[: len(path)] == path]
    corpora = [corpus for kind in kinds for corpus in corpora_of(kind)]
    opened: list[Corpus | Samples] = [
        *corpora,
        *(kind for kind in kinds if isinstance(kind, Samples)),
    ]
    earlier = "The state is from an earlier release"
    if names := sorted({name for each in opened for name in each.honoured}):
        return (
            f"{earlier}, which passed over {', '.join(names)}. To get its rows back, open the "
            f"source with ignore={names}. If that is not the cause: "
        )
    if any(corpus.markers.is_one_id for corpus in corpora):
        return (
            f"{earlier}, which passed over a bos_id that equals eos_id. To get its rows back, "
            "leave out bos_id. If that is not the cause: "
        )
    if setting in ("data", "dropped") and any(c.store.has_placeholders for c in corpora):
        return (
            f"{earlier}, and the text has been tokenized again since. To get its rows back, use "
            'the folder that it wrote, or give bos="none", and documents="line" for plain text, '
            "and leave out empty and bad records beforehand. CHANGELOG.md has the rest. If that is "
            "not the cause: "
        )
    return ""


def _spelled(stage: _Stage, step: int, row_of_step: int) -> str:
    """A config's stage at `step` would begin at `row_of_step`, which may lie in a skip."""
    place = ".".join(f"sources.{name}" for name in stage.path)
    keys = f"stages_by_row: {{{stage.row}: weights}} " + (f"under {place}" if place else "on top")
    if stage == ((), row_of_step):
        keys = f"a stage at step {step}"
    owner = f" in the mixture {'/'.join(stage.path)!r}, which counts its own rows" if place else ""
    return (
        f"stages_by_row={{{stage.row}: weights}}{owner} (in a config, {keys}). The mixture must go "
        "on past that row, so give it weights and no size; if it had none, its weights are its "
        "sources' lengths."
    )


def _has_mixture(described: Mapping[str, Any]) -> bool:
    return described["kind"] == "Mixture" or ("of" in described and _has_mixture(described["of"]))


def _stages(described: Mapping[str, Any], rest: Path, path: Path) -> Iterator[_Stage]:
    """Yields the mixtures on the way down `rest` that can take a stage, outermost first."""
    if described["kind"] in ("shuffle", "sample"):
        return
    if "of" in described:
        yield from _stages(described["of"], rest, path)
    elif described["kind"] == "Mixture":
        sources = described["sources"]
        if described["order"] in ("even", "random") and "rows" not in described:
            yield _Stage(path, sum(source["drawn"] for source in sources.values()))
        if rest and rest[0] in sources:
            yield from _stages(sources[rest[0]]["of"], rest[1:], (*path, rest[0]))
