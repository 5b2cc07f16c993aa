"""What a config file gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.lazy import cached_property
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.span_rows import corpora_of

if TYPE_CHECKING:
    from jaxlm_data.feed.batches import Batches


@dataclasses.dataclass
class Leaf:
    """A source that reads files."""

    rows: Rows  # as its kind made them
    kept: Rows  # after `subset` and `split`
    tokenizer: str | None  # as the file names it


@dataclasses.dataclass
class Pipeline:
    schedule: Schedule
    leaves: dict[str, Leaf]  # by "web/de"

    def leaf_of(self, source: str) -> str:
        """Returns the leaf that a traced source lies in. A user's kind may hold more mixtures."""
        within = (name for name in self.leaves if f"{source}/".startswith(f"{name}/"))
        return max(within, key=len, default=next(iter(self.leaves)))

    def batches(self) -> Batches:
        from jaxlm_data.feed.batches import Batches

        return Batches.of(self.schedule)

    def replayed(self, state: Mapping[str, Any] | None) -> Pipeline:
        return self if state is None else Pipeline(self.schedule.replay(state), self.leaves)


class Config:
    r"""A training run as `load_config` reads it from a YAML file: its training batches, and its
    evaluation sets.

    Get one from `load_config`, and do not construct it yourself. `plan`, `show` and `find` take it.
    JAX and grain are imported only when `train` or `evals` is first used.

    >>> _ = jd.prepare([{"text": "Hello, world"}], "web", "bytes")
    >>> with open("run.yaml", "w") as file:
    ...     print("length: 4\nbatch_size: 2\nsteps: 100", file=file)
    ...     print("sources: {web: {path: web, subset: 0-0.6}}", file=file)
    ...     print("evals: {held_out: {path: web, subset: 0.6-1}}", file=file)
    >>> config = jd.load_config("run.yaml")
    >>> config.train[0]["tokens"].shape, len(config.evals["held_out"])
    ((2, 4), 1)
    >>> config.vocab_size, len(config.rows)
    (257, 200)

    Args:
        path: The YAML file, which is also the attribute `path`.
        train: The training run, as `load_config` builds it.
        evals: Each evaluation set by name, likewise.
        tokenizers: Those that the file names, by evaluation set (or None) and source.
    """

    def __init__(
        self,
        path: str,
        train: Pipeline,
        evals: dict[str, Pipeline],
        tokenizers: Mapping[tuple[str | None, str], str | None] | None = None,
    ) -> None:
        self.path, self.train_pipeline, self.eval_pipelines = path, train, evals
        self.schedule = train.schedule
        self.eval_schedules = {name: pipeline.schedule for name, pipeline in evals.items()}
        self._tokenizers = tokenizers or {}

    def tokenizer_named(self, source: str, evaluation: str | None = None) -> str | None:
        """Returns the tokenizer that the file names for a source, or for the one that holds it."""
        while source and (evaluation, source) not in self._tokenizers:
            source = source.rpartition("/")[0]
        return self._tokenizers.get((evaluation, source))

    @cached_property
    def train(self) -> Batches:
        """The training batches, indexed by step. Pass them to a `Loader`."""
        return self.train_pipeline.batches()

    @cached_property
    def evals(self) -> dict[str, Batches]:
        """The batches of each evaluation set, by its name in the file."""
        return {name: pipeline.batches() for name, pipeline in self.eval_pipelines.items()}

    @property
    def vocab_size(self) -> int | None:
        """The largest vocabulary size among the tokenizers that made the training sources. It is
        None if no source records one, as for files that `prepare` did not write.
        """
        corpora = corpora_of(self.train_pipeline.schedule.rows)
        records = (record for corpus in corpora for record in corpus.tokenizers)
        return max(filter(None, (record["vocab_size"] for record in records)), default=None)

    @property
    def rows(self) -> Rows:
        """All the rows of the training run, in the order that its batches hold them. Pass them to
        `write` to store the run.

        Raises:
            ValueError: The run is infinite, or it excludes documents.
        """
        return self.train_pipeline.schedule.delivered()
