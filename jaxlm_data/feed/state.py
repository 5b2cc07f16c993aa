"""The loader's state: a step, and a description of all that decided the steps before it."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxlm_data.errors import ResumeError

MARK, VERSION = "jaxlm_data.state", 1
_ABSENT = "not there"


class Difference(NamedTuple):
    source: str  # "web/de", or "" outside any mixture
    kind: str
    setting: str
    before: Any
    now: Any

    def phrase(self, before: str, now: str) -> str:
        owner = f"source {self.source!r} ({self.kind})" if self.source else self.kind
        old, new = (f"{json.dumps(v) if v != _ABSENT else v:.400}" for v in (self.before, self.now))
        return f"{self.setting} of {owner} is {old} {before}, but {new} {now}"


def stamped(step: int, description: dict[str, Any]) -> dict[str, Any]:
    return {"format": MARK, "version": VERSION, "step": step, **description}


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
    state: Mapping[str, Any], now: Mapping[str, Any], steps: int, position: Callable[[int], int]
) -> None:
    """Raises `ResumeError` unless `now` describes the same past as `state`."""
    step = state["step"]
    try:
        found = difference(state, now) if now["rows"] else None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise ResumeError(f"The state is malformed ({error!r}). Use an earlier one.") from error
    if step > steps and (found is None or found.kind == "Batches" or found.setting == "drawn"):
        raise ResumeError(f"The state is at step {step}, but this run has only {steps} steps.")
    if found:
        raise ResumeError(
            f"Cannot resume at step {step}: {found.phrase('in the state', 'now')}, which changes "
            f"rows that were already consumed. {_remedy(found, step, position(step))} "
            f"Loader(start={step}) goes on without this check."
        )


def _remedy(found: Difference, step: int, row: int) -> str:
    stage = f"stages_by_row={{{row}: weights}} (in a config, a stage at step {step})"
    if found.setting.startswith("data"):
        return (
            "The data is not what the run read. If new shards have arrived, pin the old list of "
            f"files, and add the new ones as a new source with {stage}; mix.drawn({row}) helps "
            "to weigh them. See 'When new shards arrive' in docs/resuming.md."
        )
    if found.kind == "Batches":
        return {
            "size": f"Keep the past sizes, and change it from here on: size={{0: …, {step}: new}}.",
            "length": f"Keep the past lengths, and add one: length={{0: …, {step}: new}}.",
            "skip": f"Keep the past skips, and add new ones from here on: range({step}, …).",
        }.get(found.setting.split()[0], "Keep the rows as they were up to this step.")
    if found.setting == "index":
        return "Keep the sources in their old order, and add new ones at the end."
    if found.setting == "weights":
        return f"Keep the past weights, and change them from here on with {stage}."
    return f"Restore it. To change it from here on, add the new rows as a source with {stage}."


def difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> Difference | None:
    """Returns the first difference between two descriptions, causes before their effects."""
    old, new = before["batches"], now["batches"]
    for key in ("size", "pieces", "skip"):
        if old.get(key) != new.get(key):
            name = "length (as pieces a row, by step)" if key == "pieces" else key
            return Difference("", "Batches", name, old.get(key), new.get(key))
    found = _rows_difference(before["rows"], now["rows"], ())
    if found is None and old != new:
        key = min(key for key in {*old, *new} if old.get(key) != new.get(key))
        return Difference("", "Batches", key, old.get(key), new.get(key))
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
    where, kind = "/".join(path), new["kind"]
    if old["kind"] != kind:
        return Difference(where, "the rows", "the kind", old["kind"], kind)
    if "of" in new and (found := _rows_difference(old["of"], new["of"], path)):
        return found
    sources = old.get("sources", {}), new.get("sources", {})
    shared = [name for name in sources[0] if name in sources[1]]
    for key in dict.fromkeys([*(k for k in new if k != "rows"), *old, *new]):
        if key not in ("of", "sources") and old.get(key) != new.get(key):
            found = Difference(where, kind, key, old.get(key, _ABSENT), new.get(key, _ABSENT))
            if key == "rows":
                return found._replace(setting="the number of rows (size, remainder or data)")
            return _sources_difference(sources, shared, path, data_only=True) or found
    return _sources_difference(sources, list({**sources[0], **sources[1]}), path, data_only=False)


def _sources_difference(
    sources: tuple[Any, Any], names: list[str], path: tuple[str, ...], data_only: bool
) -> Difference | None:
    """With `data_only`, looks for changed data, which moves the weights of an unweighted blend."""
    for name in names:
        old, new, found = sources[0].get(name, {}), sources[1].get(name, {}), None
        for key in () if data_only else ("index", "drawn"):
            if old.get(key) != new.get(key) and not found:
                values = old.get(key, _ABSENT), new.get(key, _ABSENT)
                found = Difference("/".join((*path, name)), "Mixture", key, *values)
        found = found or _rows_difference(old["of"], new["of"], (*path, name))
        if found and (found.setting == "data" or not data_only):
            return found
    return None
