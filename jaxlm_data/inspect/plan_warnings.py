"""What looks wrong with a run, though it can go ahead."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxlm_data.config.run import Config, Pipeline
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.lineage import parents_of
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.text.tokenizers import TokenizerLike, load_tokenizer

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
