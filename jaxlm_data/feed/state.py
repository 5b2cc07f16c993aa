"""The loader's state: a step, and a description of all that decided the steps before it.

A batch depends only on its step, so the step alone would be enough to resume. The rest is there to
refuse a resume that would repeat or lose rows. `Schedule.describe(step)` gives the batch sizes, the
skips, and the settings and data of the rows, but only as far as the first `step` steps depend on
them. A resume describes the same steps of the new run, and `compare` looks for any difference. So
the future may be changed freely, and the past not at all. `advice.py` says what to do instead.

A state also lists each `reweight`, since no program or config has those.

All of that grows and changes shape as a run goes on, but Orbax restores into a template, for which
a fresh run's state must do. So a state is a flat dict with fixed keys, and each of its `_PARTS` is
JSON in a string. `parse` unpacks them, and the rest of this module takes that form.

States are always written in the current version, and `upgrade` brings an older one to it.
Version 2 added `reweights`. Version 3 made strings of the parts, and added the reweights' rows and
the keys `leaves`, `sides` and `IN_FULL`.
"""

import bisect
import contextlib
import copy
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, ResumeError
from jaxlm_data.feed import advice
from jaxlm_data.feed.changes import ABSENT, ENDS, Change, Difference, data_changes
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.span_rows import IN_FULL, corpora_of
from jaxlm_data.rows.tree import describe, ends
from jaxlm_data.rows.windows import RandomWindows, Windows

MARK, VERSION = "jaxlm_data.state", 3
_PARTS = ("batches", "rows", "reweights", "budget")
_UNRECORDED = "not recorded"  # what an upgraded state has for a value that its release left out
_NO_SETTINGS = ("of", "beside", "sources", "leaves", IN_FULL)
_NAMES = {
    "pieces": "length (as pieces a row, by step)",
    "seen": "after",
    "epochs": "epochs (how each ends)",
    "consumed": "consumed (the rows before that step)",
}
# These change with the data or with most other settings, so they are compared last.
_EFFECTS = {"dropped": 1, "sequences": 1, "rows": 2}

State = Mapping[str, Any]  # JSON


class Reweight(NamedTuple):
    """Weights that were set while the run trained.

    It keeps its row as well as its step. A skip that is later added at that step then leaves out
    the very rows that the run saw there.
    """

    step: int
    row: int
    weights: dict[str, float]  # by path; none is zero


@dataclasses.dataclass(frozen=True)
class History:
    """The reweights of a run, in the order of their steps.

    Attributes:
        sources: All that they name, in the order in which they first did.
        entries: The JSON of each, made once, since a state may be taken at every step. It has the
            step, the row, the sources that no earlier one names, and the weights of all so far.
    """

    reweights: tuple[Reweight, ...] = ()
    digest: str = ""
    sources: tuple[str, ...] = ()
    entries: tuple[str, ...] = ()

    def followed_by(self, later: Sequence[Reweight]) -> "History":
        """The first of `later` replaces any from its row on."""
        if self.reweights and self.reweights[-1].row >= later[0].row:
            earlier = [each for each in self.reweights if each.row < later[0].row]
            return History().followed_by([*earlier, *later])
        chained, sources, entries = self.digest, dict.fromkeys(self.sources), []
        for step, row, weights in later:
            new = [name for name in sorted(weights) if name not in sources]
            sources |= dict.fromkeys(new)
            entry = [step, row, new, [weights.get(name, 0) for name in sources]]
            entries.append(json.dumps(entry, separators=(",", ":")))
            chained = digest([chained, entries[-1]])
        return History((*self.reweights, *later), chained, (*sources,), (*self.entries, *entries))

    def before(self, step: int) -> list[Reweight]:
        return [each for each in self.reweights if each.step < step]

    def as_text(self, step: int) -> str:
        """Returns the JSON of those before a step."""
        count = bisect.bisect_left(self.reweights, step, key=lambda each: each.step)
        return f"[{','.join(self.entries[:count])}]"


class Timetable(Protocol):
    """How a config placed its stages and weights, which may depend on its length and its skips."""

    def describe(self) -> dict[str, Any]:
        """Returns the part "budget" of a state."""

    def pins(self, state: State, found: Difference) -> str:
        """Says what to write to keep the steps before a state, if they have moved."""


class ResumingRun(Protocol):
    """What this module needs of the `Schedule` that is to resume."""

    rows: Rows
    steps: Steps
    stop: int
    timetable: Timetable | None
    as_written: Rows | None


def make_state(step: int, **parts: str) -> dict[str, Any]:
    return {"format": MARK, "version": VERSION, "step": step, **parts}


def parse(state: Any, run: ResumingRun) -> State:
    """Returns a state of any version with its parts unpacked, as the current version has them."""
    remedy = "Pass the dict from get_state(), or use Loader(start=step), which checks nothing."
    if not isinstance(state, Mapping) or state.get("format") != MARK:
        raise ResumeError(f"This is not a state of jaxlm_data: {state!r:.200}. {remedy}")
    version, step = state.get("version"), state.get("step")
    if type(version) is int and version > VERSION:
        raise ResumeError(
            f"The state has version {version}, but this jaxlm_data reads up to {VERSION}. "
            "Upgrade jaxlm_data."
        )
    parsed = dict(state)
    if version == VERSION:
        with _refusing_malformed():
            parsed |= {part: json.loads(state[part]) for part in _PARTS}
    numbers = type(version) is int and version > 0 and type(step) is int and step >= 0
    parts = [parsed.get("batches"), parsed.get("rows")]
    if not numbers or not all(isinstance(p, Mapping) and bool(p) == bool(step) for p in parts):
        raise ResumeError(f"The state is malformed: {state!r:.200}. {remedy}")
    return parsed if version == VERSION else upgrade(parsed, run)


@contextlib.contextmanager
def _refusing_malformed() -> Iterator[None]:
    """A state is a user's JSON, so anything at all may lie within it."""
    try:
        yield
    except (ResumeError, DataError):
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ResumeError(f"The state is malformed ({error!r}). Use an earlier one.") from error


def upgrade(state: State, run: ResumingRun) -> State:
    """Takes a state of version 1 or 2. The result has the key "upgraded"."""
    with _refusing_malformed():
        new: dict[str, Any] = {**copy.deepcopy(dict(state)), "version": VERSION, "upgraded": True}
        old, new["reweights"] = new.get("reweights"), []
        if old is not None:
            for step, values in zip(old["steps"], old["weights"], strict=True):
                sources = [] if new["reweights"] else old["sources"]
                row = _row_of_reweight(step, new["step"], run.steps)
                new["reweights"].append([step, row, sources, values])
        for described in _nodes_in(new["rows"]):
            described.setdefault("ties" if "sources" in described else "sides", _UNRECORDED)
        if run.as_written is not None and new["step"]:
            draws = new["batches"]["consumed"]
            found = rows_difference(new["rows"], describe(run.as_written, draws), ())
            if found is not None:
                raise ResumeError(_refusal(found, new, run))
            new["rows"] = describe(run.rows, draws)
    return new


def _row_of_reweight(step: int, step_of_state: int, steps: Steps) -> int:
    """A skip at the state's own step is taken to be new, so the reweight lies before it."""
    place = steps.place(step)
    if step < step_of_state:
        return steps.row(place)
    return steps.row(place - 1) + 1 if place else 0


def _nodes_in(described: Any) -> Iterator[Any]:
    if described:
        sources = [source["of"] for source in described.get("sources", {}).values()]
        for parent in (described.get("of"), *described.get("beside", ()), *sources):
            yield from _nodes_in(parent)
        yield described


def reweights_in(state: State, steps: Steps) -> list[Reweight]:
    """`steps` are the resuming run's, whose skips may differ from the state's step on."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        numbers, rows = ([entry[i] for entry in state["reweights"]] for i in (0, 1))
        in_order = numbers == sorted(numbers) and rows == sorted(set(rows))
        are_counts = all(type(n) is int and n >= 0 for n in (*numbers, *rows))
        if in_order and are_counts and max(numbers, default=0) <= state["step"]:
            by_row, sources = {}, []
            for step, row, new_sources, values in state["reweights"]:
                sources += new_sources
                named = zip(sources, values, strict=True)
                row = min(row, steps.row(steps.place(step)))  # less a skip that was taken back
                by_row[row] = Reweight(step, row, {name: w for name, w in named if w != 0})
            return list(by_row.values())
    raise ResumeError("The state's reweights are malformed. Use an earlier state.")


def is_of_earlier_phase(state: State, start: int) -> bool:
    """Takes the first step of a later phase."""
    return state["step"] <= start and state["batches"].get("after") != start


def check_leads_to(state: State, last: State) -> None:
    """Raises unless an earlier phase's state is `last`, the one that its `Seen` was made at."""
    step, remedy = state["step"], "Make the Seen again from this state, or restore the checkpoint"
    if step != last["step"]:
        raise ResumeError(
            f"The state is at step {step}, but this phase goes on after step {last['step']}. "
            f"{remedy} of step {last['step']}."
        )
    with _refusing_malformed():
        found = difference(state, last)
        cause = found and found.phrase("in the state", "in the Seen")
    if cause:
        raise ResumeError(
            f"Cannot go on at step {step}: {cause}, so they are of different runs. {remedy} that "
            "it was made from."
        )


def compare(state: State, now: Mapping[str, Any], run: ResumingRun) -> None:
    """Raises `ResumeError` unless `now` describes the same past as `state`."""
    step, steps, draws = state["step"], run.stop, now["batches"].get("consumed", 0)
    recut = _find_recut_documents(run.rows, draws) if "upgraded" in state and draws else None
    with _refusing_malformed():
        # Where a batch was padded in only one run, the rows of later ones are not to blame.
        if draws != (saved := state["batches"].get("consumed", 0)) and 0 < saved <= len(run.rows):
            now = {**now, "rows": now["rows"] and describe(run.rows, saved)}
        found = (difference(state, now) or recut) if now["rows"] else None
        refusal = found and _refusal(found, state, run)
    if step > steps and (found is None or found.kind == "Batches" or found.setting == "drawn"):
        raise ResumeError(
            f"The state is at step {step}, but this run has only {steps} steps. Make it longer. "
            f"{advice.for_new_phase(step, is_config=run.timetable is not None)}"
        )
    if refusal:
        raise ResumeError(refusal)


def _find_recut_documents(rows: Rows, draws: int) -> Difference | None:
    """Finds a corpus whose documents now end elsewhere than where an earlier release cut them.

    A state knows a corpus only by a sample, in which that need not show.
    """
    for node in ends(rows, draws):
        kind = node.rows
        is_plain = isinstance(kind, Windows | RandomWindows) and "segment_ids" not in kind.shapes
        corpora = corpora_of(kind) if node.draws and not is_plain else []
        if any(corpus.differs_from_marked_documents() for corpus in corpora):
            change = Change(ENDS, (["cut at ids"], ["cut elsewhere"]))
            return Difference(node.path, type(kind).__name__, "data", changes=(change,))
    return None


def _refusal(found: Difference, state: State, run: ResumingRun) -> str:
    step = state["step"]
    if run.timetable and (pins := run.timetable.pins(state, found)):
        remedy = pins
    elif found.kind == "Batches":
        remedy = advice.for_batches(found, step)
    else:
        remedy = advice.for_rows(found, state, run.steps)
    if found.kind != "Batches" and advice.has_sides(run.rows, found.path):
        remedy += f" {advice.for_new_source(step, is_config=run.timetable is not None)}"
    elif found.kind != "Batches" or found.setting.split()[0] not in ("after", "skip"):
        remedy += f" {advice.for_new_phase(step, is_config=run.timetable is not None)}"
    if "upgraded" in state and found.setting not in ("size", "skip"):
        remedy = f"{advice.for_earlier_release(run.rows, found.path, found.setting)}{remedy}"
    unchecked = f"Loader(start={step}) goes on without this check"
    if found.kind == "Batches" and found.setting.split()[0] in ("consumed", "epochs"):
        unchecked += ", but would repeat or miss rows"
    elif state["reweights"]:
        unchecked += ", but forgets the reweights, so each source would repeat or miss rows"
    return (
        f"Cannot resume at step {step}: {found.phrase('in the state', 'now')}, which changes rows "
        f"that were already consumed. {remedy} {unchecked}."
    )


def difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> Difference | None:
    """Returns the first difference between two descriptions, causes before their effects."""
    old, new = before["batches"], now["batches"]
    if old.get("after") != new.get("after"):
        steps = old.get("after", 0), new.get("after", 0)
        return Difference((), "Batches", "after (the step at which the phase begins)", *steps)
    for key in ("seen", "size", "pieces", "skip", "exclude"):
        if old.get(key) != new.get(key):
            return Difference((), "Batches", _NAMES.get(key, key), old.get(key), new.get(key))
    found = rows_difference(before["rows"], now["rows"], ())
    if found is None and old != new:
        key = next(key for key in ("epochs", *sorted({*old, *new})) if old.get(key) != new.get(key))
        values = old.get(key, ABSENT), new.get(key, ABSENT)
        return Difference((), "Batches", _NAMES.get(key, key), *values)
    return found


def _sole_source(described: Any) -> tuple[Path, Any]:
    """A mixture that has only ever drawn its first source gave just that source's rows.

    So a resume may put a run's one source into a mixture, to add another.
    """
    if described["kind"] == "Mixture" and len(described["sources"]) == 1:
        ((name, source),) = described["sources"].items()
        if source["index"] == 0:
            return (name,), source["of"]
    return (), described


def rows_difference(old: Any, new: Any, path: Path) -> Difference | None:
    if (old["kind"] == "Mixture") != (new["kind"] == "Mixture"):
        (old_name, old), (new_name, new) = _sole_source(old), _sole_source(new)
        path += new_name or old_name
    kind = new["kind"]
    if old["kind"] != kind:
        return Difference(path, "the rows", "the kind", old["kind"], kind)
    if "of" in new and (found := rows_difference(old["of"], new["of"], path)):
        return found
    for old_side, new_side in zip(old.get("beside", ()), new.get("beside", ()), strict=False):
        if found := rows_difference(old_side, new_side, path):
            return found
    sources = old.get("sources", {}), new.get("sources", {})
    shared = [name for name in sources[0] if name in sources[1]]
    for key in sorted(dict.fromkeys([*new, *old]), key=lambda key: _EFFECTS.get(key, 0)):
        found = None
        if key == "data" and IN_FULL in new:
            if changes := data_changes(old, new):
                found = Difference(path, kind, key, changes=changes)
        elif key not in _NO_SETTINGS and old.get(key) not in (new.get(key), _UNRECORDED):
            found = Difference(path, kind, key, old.get(key, ABSENT), new.get(key, ABSENT))
        if found and key == "rows":
            return found._replace(setting="the number of rows (size, remainder or data)")
        if found:
            return _sources_difference(sources, shared, path, data_only=True) or found
    found = _sources_difference(sources, list({**sources[0], **sources[1]}), path, data_only=False)
    return found or _leaf_difference(old.get("leaves", {}), new.get("leaves", {}), path)


def _leaf_difference(old: Any, new: Any, path: Path) -> Difference | None:
    """The column `leaf` may come or go at a resume, but no number in it may change its meaning."""
    for leaf in old:
        if new.get(leaf, old[leaf]) != old[leaf]:
            return Difference((*path, leaf), "Mixture", "leaf", old[leaf], new[leaf])
    return None


def _sources_difference(
    sources: tuple[Any, Any], names: list[str], path: Path, data_only: bool
) -> Difference | None:
    """With `data_only`, looks for changed data, which moves the weights of an unweighted blend."""
    for name in names:
        old, new = sources[0].get(name, {}), sources[1].get(name, {})
        changed = [key for key in ("index", "drawn") if old.get(key) != new.get(key)]
        if changed and not data_only:
            values = old.get(changed[0], ABSENT), new.get(changed[0], ABSENT)
            return Difference((*path, name), "Mixture", changed[0], *values)
        found = rows_difference(old["of"], new["of"], (*path, name))
        if found and (found.setting == "data" or not data_only):
            return found
    return None
