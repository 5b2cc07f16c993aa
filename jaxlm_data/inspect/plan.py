"""`plan`: what a run will read, and what looks wrong with it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm_data.compat.megatron_samples import MegatronSamples
from jaxlm_data.config import overlap
from jaxlm_data.config.run import Config, Leaf, Pipeline
from jaxlm_data.errors import ResumeError, optional
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.inspect.runs import LoaderState, RunLike, as_config
from jaxlm_data.io.atomic import atomic
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.lineage import lineage, parents_of
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.slots import real_share, scored_share, slots_in_a_row
from jaxlm_data.rows.sources import UNMIXED, sources_in
from jaxlm_data.rows.span_rows import SpanRows, corpora_of
from jaxlm_data.rows.windows import RandomWindows
from jaxlm_data.terminal import inert
from jaxlm_data.text.tokenizers.load import TokenizerLike, load_tokenizer

_FAR = 10**12  # rows that stand in for an infinite stage, to work out its shares


def plan(
    config: RunLike,
    *,
    hosts: int | None = None,
    resume: LoaderState | None = None,
    tokenizer: TokenizerLike | None = None,
) -> dict[str, Any]:
    """Returns a report on what a run will read: the tokens, share and epochs of each source, with
    warnings about likely mistakes. Call it before training starts.

    >>> corpus = jd.Corpus.from_documents([range(41)])
    >>> train = jd.Batches(jd.Windows(corpus, length=4).repeat(), size=2, steps=25)
    >>> report = jd.plan(train)
    >>> report["tokens"], report["sources"]["rows"]["epochs"]
    (200, 5.0)
    >>> report["warnings"]
    ["Source 'rows' is repeated 5.0 times."]

    Args:
        config: The run: a `Batches`, a `Config`, or the path of a YAML config. For a file that
            names Python code, pass `load_config(path, allow_code=True)`.
        hosts: Checks that every batch divides evenly among this many hosts.
        resume: A saved loader state. Checks that the run can resume from it, and follows any
            `reweight` calls that it records.
        tokenizer: The model's tokenizer. Warns of each source that another one made.

    Returns:
        A dict that JSON can hold. A count is None if it is unknown, or if the run is infinite.

        - `steps`, `rows`, `tokens`: the size of the run, padding included.
        - `real_tokens`, `scored_tokens`: those that are not padding, and those that count in the
          loss. Both come from each source's average row, and take no account of `exclude`.
        - `sources`: by path, such as "web/de". Without a mixture, the one source is "rows".
        - `stages`: the same counts for each range of steps that has its own weights.
        - `exclusions`: the `step`, the `source` and the number of `documents` of each exclusion.
        - `evals`: the size of each evaluation set.
        - `warnings`, `errors`: messages. A failed check of `hosts` or `resume` is an error.
        - `resume`, `reweights`: the outcome of that check, and the state's `reweight` count.

    Raises:
        TypeError: `config` is not a run.
        ValueError: The config file is invalid.
        DataError: A file is missing or damaged.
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
        "exclusions": _exclusions(schedule),
        "reweights": len(schedule.history.reweights),
        "evals": {name: _evaluation(pipeline) for name, pipeline in config.eval_pipelines.items()},
        "errors": [] if hosts is None else list(_indivisible(config, hosts)),
    }
    report["warnings"] = list(warnings_for(config, report, tokenizer))
    if resumed:
        report["resume"] = resumed
        if not resumed["ok"]:
            report["errors"].append(resumed["reason"])
    return report


def ramps_of(schedule: Schedule) -> dict[int, int]:
    """Returns the step at which each planned stage begins, with the step at which its ramp ends."""
    mixture = next((rows for rows in lineage(schedule.rows) if isinstance(rows, Mixture)), None)
    steps, ramps = schedule.steps, {0: 0}
    if mixture is None:
        return ramps
    for change in mixture.changes:
        if change.row < len(mixture):
            start = steps.step_of(steps.delivered(change.row))
            ramps[start] = steps.holding(steps.delivered(change.end)) if change.ramp else start
    nexts = [*list(ramps)[1:], schedule.stop]
    return {start: min(end, n) for (start, end), n in zip(ramps.items(), nexts, strict=True)}


def _exclusions(schedule: Schedule) -> list[dict[str, Any]]:
    """Returns how many documents each step of `exclude` adds, for each source."""
    return [
        {"step": int(step), "source": source or UNMIXED, "documents": added["documents"]}
        for step, sources in schedule.exclusions.describe(schedule.stop).items()
        for source, added in sources.items()
    ]


def _indivisible(config: Config, hosts: int) -> Iterator[str]:
    for name, pipeline in {"": config.train_pipeline, **config.eval_pipelines}.items():
        try:
            pipeline.schedule.shard(0, hosts)
        except ValueError as error:
            yield f"evals.{name}: {error}" if name else str(error)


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
    schedule, is_infinite = train.schedule, stop is None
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
            **(dict.fromkeys(amounts) if is_infinite else amounts),
        }
    totals = {"stop": stop, "rows": total, "tokens": _times(total, slots)}
    for key in ("real_tokens", "scored_tokens"):
        totals[key] = _sum(source[key] for source in sources.values())
    if is_infinite:
        totals = dict.fromkeys(totals)
    return {"start": start, **totals, "sources": sources}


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
        "tokens": overlap.token_count(leaf.kept),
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


# ----
# What looks wrong with a run, though it can go ahead.


_MANY_EPOCHS = 4


def warnings_for(
    config: Config, report: Mapping[str, Any], tokenizer: TokenizerLike | None
) -> Iterator[str]:
    train = config.train_pipeline
    yield from _unused_or_overused(report)
    yield from _unreached_stages(train.schedule)
    yield from _unreached_exclusions(train.schedule)
    yield from _missing_columns(config)
    if tokenizer is not None:
        yield from _made_by_others(train, tokenizer)


def _unused_or_overused(report: Mapping[str, Any]) -> Iterator[str]:
    for name, source in report["sources"].items():
        if not any(stage["sources"][name]["share"] for stage in report["stages"]):
            yield f"Source {name!r} is never drawn."
        elif (source["epochs"] or 0) > _MANY_EPOCHS:
            yield f"Source {name!r} is repeated {source['epochs']:.1f} times."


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
            counts_run_rows = not path and drawn <= len(mixture)  # as skips do
            if row >= end:
                yield f"{stage} is never reached: the run uses {end:,} rows of its mixture."
            elif counts_run_rows and steps.delivered(row) == steps.delivered(stop):
                yield f"{stage} is never reached: all its rows are skipped."


def _unreached_exclusions(schedule: Schedule) -> Iterator[str]:
    for step in map(int, schedule.exclusions.describe(ENDLESS)):
        if step >= schedule.stop:
            yield (
                f"The exclusion at step {step:,} is never reached: the run has "
                f"{schedule.stop:,} steps."
            )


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


# ----
# A picture of the blend over the steps.


_NAMED = 12  # sources in the legend
_PARTS = 100


def _between(start: int, stop: int, parts: int) -> set[int]:
    return {start + (stop - start) * i // parts for i in range(parts + 1)}


def plot(train: Pipeline, path: str) -> None:
    figure = optional("matplotlib.figure", "plot", "--plot").Figure((8, 3.6), layout="constrained")
    schedule, ramps = train.schedule, ramps_of(train.schedule)
    last = max(1000, 2 * max(ramps.values())) if len(schedule) == ENDLESS else max(len(schedule), 1)
    ramps = {start: end for start, end in ramps.items() if start < last}
    steps = {*ramps, *_between(0, last, _PARTS)}
    for start, end in ramps.items():
        steps |= _between(start, end, _PARTS // 2)
    edges = sorted(steps)
    counts = [
        schedule.leaf_rows(start, stop, exact=False, leaves=train.leaves)
        for start, stop in itertools.pairwise(edges)
    ]
    shares = [[c[name] / sum(c.values()) for c in [*counts, counts[-1]]] for name in counts[0]]
    axes = figure.subplots()
    areas = axes.stackplot(edges, shares, step="post")
    for start, end in ramps.items():
        if end > start:
            axes.vlines([start, end], 0, 1, colors="black", linestyles="dotted", linewidths=0.8)
            axes.text((start + end) / 2, 1.01, "ramp", ha="center", va="bottom", size="small")
    axes.set(xlabel="step", ylabel="share of rows", xlim=(0, last), ylim=(0, 1))
    labels = [inert(name).replace("$", r"\$") for name in counts[0]]
    figure.legend(areas[:_NAMED], labels[:_NAMED], loc="outside right upper", frameon=False)
    with atomic(Path(path)) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=120)
