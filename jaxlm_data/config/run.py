"""What a config file gives."""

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

    def batches(self) -> "Batches":
        from jaxlm_data.feed.batches import Batches

        return Batches.of(self.schedule)

    def replayed(self, state: Mapping[str, Any] | None) -> "Pipeline":
        return self if state is None else Pipeline(self.schedule.replay(state), self.leaves)


class Config:
    """A run. `train` and `evals` load grain and JAX when first used."""

    def __init__(self, path: str, train: Pipeline, evals: dict[str, Pipeline]) -> None:
        self.path, self.train_pipeline, self.eval_pipelines = path, train, evals

    @cached_property
    def train(self) -> "Batches":
        return self.train_pipeline.batches()

    @cached_property
    def evals(self) -> dict[str, "Batches"]:
        return {name: pipeline.batches() for name, pipeline in self.eval_pipelines.items()}

    @property
    def vocab_size(self) -> int | None:
        """The largest vocabulary that the training sources' manifests record, if any does."""
        corpora = corpora_of(self.train_pipeline.schedule.rows)
        records = (record for corpus in corpora for record in corpus.tokenizers)
        return max(filter(None, (record["vocab_size"] for record in records)), default=None)

    @property
    def rows(self) -> Rows:
        """The rows that training delivers, in order."""
        return self.train_pipeline.schedule.delivered()
