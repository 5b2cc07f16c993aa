"""The loader's state: a step, and a description of all that decided the steps before it."""

import json
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from jaxlm_data.errors import ResumeError
from jaxlm_data.feed import advice
from jaxlm_data.feed.reweights import Reweight, as_json
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.lineage import branches
from jaxlm_data.rows.sources import paths_drawn
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.windows import RandomWindows, Windows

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
        remedy = advice.for_batches(found.setting, step)
    elif is_of_blend and run.timetable and (pins := run.timetable.pins(state)):
        remedy = pins
    else:
        remedy = advice.for_rows(found.setting, found.path, state, run.steps)
    if state["version"] < 3 and found.setting not in ("size", "skip"):
        remedy = f"{advice.for_earlier_release(run.rows, found.path, found.setting)}{remedy}"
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
