"""`plan`: what a run will read, and what looks wrong with it."""

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any

from jaxlm_data.checks import integer
from jaxlm_data.compat.megatron_samples import MegatronSamples
from jaxlm_data.compat.replayed import Replayed
from jaxlm_data.config import Config
from jaxlm_data.config.run import Leaf, Pipeline
from jaxlm_data.errors import ResumeError
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.inspect import extent
from jaxlm_data.inspect.runs import UNMIXED, Run, as_config
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.lineage import lineage, parents_of
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import SpanRows, corpora_of
from jaxlm_data.rows.windows import RandomWindows
from jaxlm_data.text.tokenizers import TokenizerLike, load_tokenizer

_MANY_EPOCHS = 4
_FAR = 10**12  # rows that stand in for an endless stage, to work out its shares


def plan(
    config: Run,
    *,
    hosts: int | None = None,
    resume: Mapping[str, Any] | None = None,
    tokenizer: TokenizerLike | None = None,
) -> dict[str, Any]:
    """Returns a JSON report on a run, without reading its rows.

    >>> rows = jd.Windows(jd.Corpus.from_documents([range(41)]), 4).repeat()
    >>> jd.plan(jd.Batches(rows, 2, steps=10))["sources"]["rows"]["epochs"]
    2.0

    Args:
        config: A `Batches`, a config, or its path.
        hosts: Checks that every batch divides among this many.
        resume: A loader's state. Checks that the run can continue from it.
        tokenizer: The model's. Warns of each source whose manifest names another.
    """
    config = as_config(config)
    train, schedule = config.train_pipeline, config.train_pipeline.schedule
    steps = None if len(schedule) == ENDLESS else len(schedule)
    whole = _stage(train, 0, steps)
    starts = [step for step in _stage_starts(schedule) if not step or steps is None or step < steps]
    report = {
        "steps": steps,
        "rows": whole["rows"],
        "sources": {n: _facts(leaf) | whole["sources"][n] for n, leaf in train.leaves.items()},
        "stages": [_stage(train, a, b) for a, b in zip(starts, [*starts[1:], steps], strict=True)],
        "evals": {name: _evaluation(pipeline) for name, pipeline in config.eval_pipelines.items()},
        "errors": [],
    }
    report["warnings"] = list(_warnings(config, report))
    if tokenizer is not None:
        report["warnings"] += _made_by_others(train, tokenizer)
    for name, pipeline in {"": train, **config.eval_pipelines}.items() if hosts is not None else ():
        try:
            pipeline.schedule.shard(0, integer("hosts", hosts, 1))
        except ValueError as error:
            report["errors"].append(f"evals.{name}: {error}" if name else str(error))
    if resume is not None:
        try:
            report["resume"] = {"ok": True, "step": schedule.check(resume)}
        except ResumeError as error:
            report["resume"] = {"ok": False, "reason": str(error)}
            report["errors"].append(str(error))
    return report


def draws(rows: Rows, n: int, leaves: Container[str], name: str = "") -> dict[str, int]:
    """Counts the draws from each of the config's sources, by its path, in the first `n` rows."""
    if name in leaves:
        return {name: n}
    if not name and not any(isinstance(part, Mixture) for part in lineage(rows)):
        return {UNMIXED: n}
    counts: dict[str, int] = {}
    parents = rows.sources(n) if isinstance(rows, Replayed) else parents_of(rows, n)
    for inner, parent, count in parents:
        if inner is None:
            counts |= draws(parent, n, leaves, name)
        else:
            counts |= draws(parent, count, leaves, f"{name}/{inner}" if name else inner)
    return counts


def _stage_starts(schedule: Schedule) -> list[int]:
    mixture = next((rows for rows in lineage(schedule.rows) if isinstance(rows, Mixture)), None)
    if mixture is None:
        return [0]
    rows = [row for row in mixture.stage_starts if row < len(mixture)]
    return sorted({schedule.steps.step_of(schedule.steps.delivered(row)) for row in rows})


def _mixtures(rows: Rows, n: int, path: str = "") -> Iterator[tuple[str, Mixture, int]]:
    """Yields each mixture with its path, and with its draws in the first `n` rows."""
    if isinstance(rows, Mixture):
        yield path, rows, n
    for name, parent, count in parents_of(rows, n):
        yield from _mixtures(parent, count, "/".join(filter(None, (path, name))))


def _unreached_stages(schedule: Schedule) -> Iterator[str]:
    steps = schedule.steps
    for path, mixture, drawn in _mixtures(schedule.rows, schedule.draws):
        starts, end = mixture.stage_starts, min(drawn, len(mixture))
        for row, stop in zip(starts[1:], [*starts[2:], ENDLESS], strict=False):
            if path:
                stage = f"The stage at row {row:,} of source {path!r}"
            else:
                stage = f"The stage at step {steps.step_of(steps.delivered(row)):,} (row {row:,})"
            if row >= end:
                yield f"{stage} is never reached: the run uses {end:,} rows of its mixture."
            elif (
                not path and drawn <= len(mixture) and steps.delivered(row) == steps.delivered(stop)
            ):
                yield f"{stage} is never reached: all its rows are skipped."


def _missing_columns(config: Config) -> Iterator[str]:
    trained = config.train_pipeline.schedule.rows.shapes
    for name, pipeline in config.eval_pipelines.items():
        if missing := sorted(trained.keys() - pipeline.schedule.rows.shapes.keys()):
            yield f"Evaluation set {name!r} lacks the training set's columns {missing}."


def _made_by_others(train: Pipeline, tokenizer: TokenizerLike) -> Iterator[str]:
    wanted = load_tokenizer(tokenizer).record()
    for name, leaf in train.leaves.items():
        records = (record for corpus in corpora_of(leaf.rows) for record in corpus.tokenizers)
        if other := next((r for r in records if r["digest"] != wanted["digest"]), None):
            yield f"Source {name!r} has the tokenizer {other['name']}, not {wanted['name']}."


def delivered(train: Pipeline, start: int, stop: int) -> dict[str, int]:
    """Counts each source's rows in some steps, less those that are skipped."""
    schedule, steps = train.schedule, train.schedule.steps
    first, last = (min(steps.place(step), schedule.available) for step in (start, stop))
    counts = dict.fromkeys(draws(schedule.rows, 0, train.leaves), 0)
    for a, b in itertools.pairwise([first, *(p for p in steps.gaps if first < p < last), last]):
        before, after = (draws(schedule.rows, steps.row(a) + n, train.leaves) for n in (0, b - a))
        counts = {name: count + after[name] - before[name] for name, count in counts.items()}
    return counts


def _stage(train: Pipeline, start: int, stop: int | None) -> dict[str, Any]:
    far = start + _FAR // train.schedule.steps.size(start)
    counts = delivered(train, start, far if stop is None else stop)
    total, sources = sum(counts.values()), {}
    for name, count in counts.items():
        epochs = count / _rows_an_epoch(train.leaves[name])
        known = {"drawn": count, "epochs": epochs} if stop is not None else {}
        sources[name] = {"share": count / max(total, 1), "drawn": None, "epochs": None} | known
    return {
        "start": start,
        "stop": stop,
        "rows": None if stop is None else total,
        "sources": sources,
    }


def _rows_an_epoch(leaf: Leaf) -> float:
    rows = leaf.kept
    return rows.rows_an_epoch() if isinstance(rows, RandomWindows | MegatronSamples) else len(rows)


def _facts(leaf: Leaf) -> dict[str, Any]:
    return {
        "kind": type(leaf.rows).__name__,
        "rows": None if len(leaf.kept) == ENDLESS else len(leaf.kept),
        "tokens": extent.token_count(leaf.kept),
        "padding": leaf.rows.padding_share() if isinstance(leaf.rows, SpanRows) else None,
    }


def _evaluation(pipeline: Pipeline) -> dict[str, Any]:
    steps, rows = len(pipeline.schedule), len(pipeline.schedule.rows)
    return {
        "steps": None if steps == ENDLESS else steps,
        "rows": None if rows == ENDLESS else rows,
        "sources": {name: _facts(leaf) for name, leaf in pipeline.leaves.items()},
    }


def _warnings(config: Config, report: dict[str, Any]) -> Iterator[str]:
    for name, source in report["sources"].items():
        if not any(stage["sources"][name]["share"] for stage in report["stages"]):
            yield f"Source {name!r} is never drawn."
        elif (source["epochs"] or 0) > _MANY_EPOCHS:
            yield f"Source {name!r} is repeated {source['epochs']:.1f} times."
    yield from _unreached_stages(config.train_pipeline.schedule)
    yield from _missing_columns(config)
    scored = {
        f"{name}/{inner}".rstrip("/"): leaf
        for name, pipeline in config.eval_pipelines.items()
        for inner, leaf in pipeline.leaves.items()
    }
    trained = {
        name: extent.by_file(leaf.kept)
        for name, leaf in config.train_pipeline.leaves.items()
        if scored
    }
    for name, leaf in scored.items():
        held_out = extent.by_file(leaf.kept)
        for source, files in trained.items():
            if shared := extent.shared(files, held_out):
                yield f"Source {source!r} and evaluation set {name!r} share {shared:,} tokens."
    makers: dict[str, str] = {}
    for name, leaf in [*config.train_pipeline.leaves.items(), *scored.items()]:
        for corpus in corpora_of(leaf.rows):
            for record in corpus.tokenizers:
                makers.setdefault(record["digest"], f"{name!r} by {record['name']}")
    if len(makers) > 1:
        yield f"The sources were made by different tokenizers: {', '.join(makers.values())}."
