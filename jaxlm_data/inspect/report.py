"""`plan`: what a run will read, and what looks wrong with it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxlm_data.checks import integer
from jaxlm_data.compat.megatron_samples import MegatronSamples
from jaxlm_data.config import Config
from jaxlm_data.config.run import Leaf, Pipeline
from jaxlm_data.errors import ResumeError
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.inspect import extent
from jaxlm_data.inspect.runs import Run, as_config
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.lineage import lineage, parents_of
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.slots import real_share, scored_share, slots_in_a_row
from jaxlm_data.rows.sources import sources_in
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
    """Returns a JSON report on a run. It reads a few rows only where their masks are stored.

    >>> rows = jd.Windows(jd.Corpus.from_documents([range(41)]), 4).repeat()
    >>> jd.plan(jd.Batches(rows, 2, steps=10))["sources"]["rows"]["epochs"]
    2.0

    Args:
        config: A `Batches`, a config, or its path.
        hosts: Checks that every batch divides among this many.
        resume: A loader's state. Checks that the run can continue from it, and counts the
            steps by its reweights.
        tokenizer: The model's. Warns of each source whose manifest names another.
    """
    config = as_config(config)
    train, resumed = config.train_pipeline, None
    if resume is not None:
        try:
            train, resumed = train.replayed(resume), {"ok": True, "step": resume["step"]}
        except ResumeError as error:
            resumed = {"ok": False, "reason": str(error)}
    schedule, fills = train.schedule, _fills(train)
    steps = None if len(schedule) == ENDLESS else len(schedule)
    whole, ramps = _stage(train, fills, 0, steps), ramps_of(schedule)
    edges = sorted({*ramps, *ramps.values()})
    starts = [step for step in edges if not step or steps is None or step < steps]
    report = {
        "steps": steps,
        **{key: whole[key] for key in ("rows", "tokens", "real_tokens", "scored_tokens")},
        "sources": {n: _facts(leaf) | whole["sources"][n] for n, leaf in train.leaves.items()},
        "stages": [
            _stage(train, fills, start, stop) | {"ramp": ramps.get(start, start) > start}
            for start, stop in zip(starts, [*starts[1:], steps], strict=True)
        ],
        "reweights": len(schedule.history.reweights),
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
    if resumed:
        report["resume"] = resumed
        if not resumed["ok"]:
            report["errors"].append(resumed["reason"])
    return report


def ramps_of(schedule: Schedule) -> dict[int, int]:
    """Returns the step at which each planned stage begins, with the step at which its ramp ends."""
    mixture = next((rows for rows in lineage(schedule.rows) if isinstance(rows, Mixture)), None)
    steps, ramps = schedule.steps, {0: 0}
    for change in mixture.changes if mixture else ():
        if mixture and change.row < len(mixture):
            start = steps.step_of(steps.delivered(change.row))
            ramps[start] = steps.holding(steps.delivered(change.end)) if change.ramp else start
    nexts = [*list(ramps)[1:], schedule.stop]
    return {start: min(end, n) for (start, end), n in zip(ramps.items(), nexts, strict=True)}


def _mixtures(rows: Rows, n: int, path: str = "") -> Iterator[tuple[str, Mixture, int]]:
    """Yields each mixture with its path, and with its draws in the first `n` rows."""
    if isinstance(rows, Mixture):
        yield path, rows, n
    for name, parent, count in parents_of(rows, n):
        yield from _mixtures(parent, count, "/".join(filter(None, (path, name))))


def _unreached_stages(schedule: Schedule) -> Iterator[str]:
    steps = schedule.steps
    for path, mixture, drawn in _mixtures(schedule.rows, schedule.draws):
        starts, end = [change.row for change in mixture.changes], min(drawn, len(mixture))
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


class _Fill(NamedTuple):
    """Tokens in a row of one source, on average."""

    real: float | None
    scored: float | None


def _fills(train: Pipeline) -> dict[str, _Fill]:
    sources = {"/".join(path): rows for path, rows in sources_in(train.schedule.rows)}
    fills, slots = {}, slots_in_a_row(train.schedule.rows)
    for name in train.leaves:
        rows = sources.get(name, train.schedule.rows)
        shares = (real_share(rows), scored_share(rows)) if slots else (None, None)
        fills[name] = _Fill(*(None if s is None else s * (slots or 0) for s in shares))
    return fills


def _stage(
    train: Pipeline, fills: dict[str, _Fill], start: int, stop: int | None
) -> dict[str, Any]:
    schedule, is_endless = train.schedule, stop is None
    if stop is None:
        stop = start + _FAR // schedule.steps.size(start)
    counts = schedule.leaf_rows(start, stop, exact=False, leaves=train.leaves)
    total, slots = sum(counts.values()), slots_in_a_row(schedule.rows)
    real = {name: _times(count, fills[name].real) for name, count in counts.items()}
    all_real = _sum(real.values())
    sources: dict[str, dict[str, Any]] = {}
    for name, count in counts.items():
        amounts = {
            "drawn": count,
            "epochs": count / _rows_an_epoch(train.leaves[name]),
            "real_tokens": real[name],
            "scored_tokens": _times(count, fills[name].scored),
        }
        sources[name] = {
            "share": count / max(total, 1),
            "token_share": (real[name] or 0) / all_real if all_real else None,
            **(dict.fromkeys(amounts) if is_endless else amounts),
        }
    totals = {"stop": stop, "rows": total, "tokens": _times(total, slots)}
    for key in ("real_tokens", "scored_tokens"):
        totals[key] = _sum(source[key] for source in sources.values())
    return {"start": start, **(dict.fromkeys(totals) if is_endless else totals), "sources": sources}


def _times(rows: int, tokens: float | None) -> int | None:
    if not rows:
        return 0
    return None if tokens is None else round(rows * tokens)


def _sum(counts: Iterable[int | None]) -> int | None:
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def _rows_an_epoch(leaf: Leaf) -> float:
    rows = leaf.kept
    return rows.rows_an_epoch() if isinstance(rows, RandomWindows | MegatronSamples) else len(rows)


def _facts(leaf: Leaf) -> dict[str, Any]:
    return {
        "kind": type(leaf.rows).__name__,
        "rows": None if len(leaf.kept) == ENDLESS else len(leaf.kept),
        "tokens": extent.token_count(leaf.kept),
        "padding": leaf.rows.padding_share() if isinstance(leaf.rows, SpanRows) else None,
        "bytes_per_token": _bytes_per_token(leaf.rows),
    }


def _bytes_per_token(rows: Rows) -> float | None:
    """Of the whole folders that the rows are a part of, by what `prepare` has counted."""
    wholes = [corpus.whole for corpus in corpora_of(rows)]
    size = _sum(whole.text_bytes for whole in wholes)
    return size / sum(map(len, wholes)) if size else None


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
