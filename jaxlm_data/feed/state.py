"""The loader's state: a step, and a description of all that decided the steps before it."""

import json
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from jaxlm_data.errors import ResumeError
from jaxlm_data.feed import advice
from jaxlm_data.feed.reweights import Reweight, as_json
from jaxlm_data.order.weights import Path

MARK, VERSION = "jaxlm_data.state", 2
_ABSENT = "not there"

State = Mapping[str, Any]  # JSON


class Budget(Protocol):
    """The length of a run whose stages or weights depend on it."""

    def describe(self) -> dict[str, int]:
        """Returns what a state keeps of it."""

    def pins(self, saved: Mapping[str, int], step: int) -> str:
        """Says what to write to keep the first `step` steps of a run that had the saved length."""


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
    step: int, description: dict[str, Any], reweights: Sequence[Reweight], budget: Budget | None
) -> dict[str, Any]:
    """Version 2 adds `reweights`. A state without any has version 1, which every release reads."""
    state = {"format": MARK, "version": 1, "step": step, **description}
    if reweights:
        state |= {"version": 2, "reweights": as_json(reweights)}
    if budget is not None:
        state["budget"] = budget.describe()
    return state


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


def compare(
    state: State,
    now: Mapping[str, Any],
    steps: int,
    position: Callable[[int], int],
    budget: Budget | None,
) -> None:
    """Raises `ResumeError` unless `now` describes the same past as `state`."""
    step = state["step"]
    try:
        found = difference(state, now) if now["rows"] else None
        refusal = found and _refusal(found, state, position(step), budget)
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


def _refusal(found: Difference, state: State, position: int, budget: Budget | None) -> str:
    step = state["step"]
    is_of_blend = found.kind == "Mixture" and found.setting in ("weights", "drawn")
    if found.kind == "Batches":
        remedy = advice.for_batches(found.setting, step)
    elif (
        is_of_blend
        and budget
        and "budget" in state
        and (pins := budget.pins(state["budget"], step))
    ):
        remedy = pins
    else:
        remedy = advice.for_rows(found.setting, found.path, state, position)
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
        if (kind, key) == ("Mixture", "ties") and key not in old:  # the first release kept none
            continue
        if key not in ("of", "beside", "sources") and old.get(key) != new.get(key):
            found = Difference(path, kind, key, old.get(key, _ABSENT), new.get(key, _ABSENT))
            if key == "rows":
                return found._replace(setting="the number of rows (size, remainder or data)")
            return _sources_difference(sources, shared, path, data_only=True) or found
    return _sources_difference(sources, list({**sources[0], **sources[1]}), path, data_only=False)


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
