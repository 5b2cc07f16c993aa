"""What to write in place of a change that a resume refuses."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxlm_data.order.weights import Path


class _Stage(NamedTuple):
    """Where a stage takes effect with the next step."""

    path: Path
    row: int  # in that mixture's own rows


def for_batches(setting: str, step: int) -> str:
    return {
        "size": f"Keep the past sizes, and change it from here on: size={{0: …, {step}: new}}.",
        "length": f"Keep the past lengths, and add one: length={{0: …, {step}: new}}.",
        "exclude": f"Keep the past exclusions, and add one from here on: {{…, {step}: new}}.",
        "skip": (
            f"Keep the past skips, and add new ones after them from here on: range({step}, …). "
            "Each is numbered by the steps of the run that had the skips before it. A skip brings "
            "later stages_by_row forward by its length, while a config's stages keep their steps."
        ),
    }.get(setting.split()[0], "Keep the rows as they were up to this step.")


def for_rows(setting: str, path: Path, state: Mapping[str, Any], position: int) -> str:
    """`position` is the first row of the state's step."""
    if setting == "index":
        return "Keep the sources in their old order, and add new ones at the end."
    if setting == "ties":
        return "Keep the sources as they were: a list breaks ties by position, and a dict by name."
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
    how = _spelled(stage, state["step"], position)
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


def _spelled(stage: _Stage, step: int, position: int) -> str:
    place = ".".join(f"sources.{name}" for name in stage.path)
    keys = f"stages_by_row: {{{stage.row}: weights}} " + (f"under {place}" if place else "on top")
    if stage == ((), position):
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
