"""What to write in place of a change that a resume refuses.

Nearly any change can be made from the state's step on, by a stage, a later size or a new phase.
The advice has to give the exact row and the mixture to put it in, for Python and for a config,
since a remedy that is a little off would repeat or lose rows. `tests/feed` follows each one.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.feed.changes import ENDS, SELECTION, Difference
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.tree import ends


class _Opening(NamedTuple):
    """A mixture that can take a stage, and the row at which one would begin with the next step."""

    path: Path
    row: int  # in that mixture's own rows


def for_batches(found: Difference, step: int) -> str:
    setting = found.setting.split()[0]
    if setting == "consumed" and found.before < found.now:
        return (
            "The run's last batch was padded, and more rows would now fill it. Keep the rows as "
            "they were, with any repeat, and give epochs to go over all of them again."
        )
    return {
        "epochs": (
            "A run that gives epochs ends each on a batch, and repeat does not. Keep that and the "
            "remainder as they were. Only the number of epochs may change."
        ),
        "after": (
            "Give this phase the Seen that it began with, as after. The state of an earlier phase "
            "resumes a later one only at the step of that Seen, so if the earlier phase has run "
            "on, make the Seen again from this state."
        ),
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
    }.get(setting, "Keep the rows as they were up to this step.")


def for_rows(found: Difference, state: Mapping[str, Any], steps: Steps) -> str:
    setting, path = found.setting, found.path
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
    step, changes = state["step"], {change.what for change in found.changes}
    if changes:
        return _how_to_restore(changes, step)
    stage = _stage_for(path, state, steps)
    if stage is None or setting != "weights":
        return "Restore it."
    how = _spell_stage(stage, step, steps.stage_row(step))
    return f"Keep the past weights, and change them from here on with {how}"


def for_new_phase(step: int, is_config: bool) -> str:
    """Any change to rows of one side may be made as a later phase."""
    how = _how_to_begin_phase(step, is_config)
    return f"Or to make the change from here on, and lose or repeat no token, {how}."


def for_new_source(step: int, is_config: bool) -> str:
    """Rows with several sides have no unread rest."""
    return (
        "Or to start these rows anew, which may repeat some, mix them in under a new name, and "
        f"{_how_to_begin_phase(step, is_config)}."
    )


def has_sides(rows: Rows, path: Path) -> bool:
    """Whether the source at a path is a `Zip`, `Pairs` or the like."""
    kinds = (node for node in ends(rows) if node.path == path)
    return any(node.prefix or len(corpora_of(node.rows)) > 1 for node in kinds)


def _how_to_begin_phase(step: int, is_config: bool) -> str:
    how = "give these Batches after=earlier.seen(state), where earlier are the batches that ran"
    if is_config:
        how = (
            "run `jaxlm-data seen OLD.yaml --state STATE.json --out "
            f"seen-{step}` on the config as it ran, and add `after: seen-{step}` to this one"
        )
    return how


def _stage_for(path: Path, state: Mapping[str, Any], steps: Steps) -> _Opening | None:
    """Returns where the mixture at a path can take a stage, if it can."""
    stage = next((each for each in _openings(state["rows"], path, ()) if each.path == path), None)
    at_next_step = _Opening((), steps.row(steps.place(state["step"])))  # past any skip there
    if stage is not None and "after" in state["batches"]:  # whose sources' draws count no rows
        return None if path else at_next_step
    return at_next_step if stage == ((), state["batches"].get("consumed")) else stage


def _how_to_restore(changes: set[str], step: int) -> str:
    if changes & {"more tokens", "more rows"} and SELECTION not in changes:
        return "Restore the data that the run read: if shards have arrived, list the old ones."
    if SELECTION in changes:
        return (
            "Keep the selection as it was: the same select, drop or shuffle, of the same corpus. "
            f"To leave out documents from here on, give Batches exclude={{{step}: documents}}."
        )
    if ENDS in changes:
        return "Restore the files that the run read, and open them with the same eos_id and bos_id."
    return "Restore the files that the run read, and take the same subset or split of them."


def for_earlier_release(rows: Rows, path: Path, setting: str) -> str:
    """Says how to read a source as the releases did whose states have version 1 or 2."""
    kinds = [node.rows for node in ends(rows) if node.path[: len(path)] == path]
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


def _spell_stage(stage: _Opening, step: int, row_of_step: int) -> str:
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


def _openings(described: Mapping[str, Any], rest: Path, path: Path) -> Iterator[_Opening]:
    """Yields the mixtures on the way down `rest` that can take a stage, outermost first."""
    if described["kind"] in ("shuffle", "sample"):
        return
    if "of" in described:
        yield from _openings(described["of"], rest, path)
    elif described["kind"] == "Mixture":
        sources = described["sources"]
        if described["order"] in ("even", "random") and "rows" not in described:
            yield _Opening(path, sum(source["drawn"] for source in sources.values()))
        if rest and rest[0] in sources:
            yield from _openings(sources[rest[0]]["of"], rest[1:], (*path, rest[0]))
