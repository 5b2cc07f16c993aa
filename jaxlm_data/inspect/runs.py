"""What `plan`, `show` and `find` look at: a run, whether a config or Python has made it.

They learn all that they can from the pipeline itself, so both get the same answers. A config adds
its evaluation sets, and the tokenizers that it names to show text with.
"""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxlm_data.config import Config, load_config
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.state import State
from jaxlm_data.text.tokenizers import load
from jaxlm_data.text.tokenizers.base import BaseTokenizer

if TYPE_CHECKING:
    from jaxlm_data.feed.batches import Batches

RunLike: TypeAlias = "Config | Batches | str | os.PathLike[str] | Mapping[str, Any]"


@dataclasses.dataclass(frozen=True)
class InspectedRun:
    """A schedule, with what only a config knows of it."""

    schedule: Schedule
    evals: dict[str, InspectedRun] = dataclasses.field(default_factory=dict)
    is_config: bool = False

    def replay(self, state: State | None) -> InspectedRun:
        if state is None:
            return self
        return dataclasses.replace(self, schedule=self.schedule.replay(state))

    def tokenizer_named(self, source: str) -> str | None:
        """Returns the tokenizer that a config names for a source, or for the one that holds it."""
        while source and source not in self.schedule.tokenizers:
            source = source.rpartition("/")[0]
        return self.schedule.tokenizers.get(source)

    def tokenizer_of(self, source: str, corpora: Iterable[Corpus]) -> BaseTokenizer | None:
        """Returns the tokenizer that the config names, or else the first that these keep."""
        if self.is_config and (name := self.tokenizer_named(source)):
            return load.load_remote(name) if "://" in name else load.load_tokenizer(name)
        corpus = next((each for each in corpora if each.tokenizer), None)
        if corpus is None:
            return None
        try:
            return load.tokenizer_of(corpus)
        except ImportError as error:
            warnings.warn(f"The source's tokenizer is not used. {error}", stacklevel=2)
            return None


def as_run(given: RunLike) -> InspectedRun:
    if isinstance(given, str | os.PathLike | Mapping):
        given = load_config(given)
    if isinstance(given, Config):
        evals = {
            name: InspectedRun(schedule, {}, True)
            for name, schedule in given.eval_schedules.items()
        }
        return InspectedRun(given.schedule, evals, True)
    schedule = getattr(given, "schedule", None)  # no isinstance, which would import grain
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"Give a Batches, a config or its path, not a {type(given).__name__}. For rows, give "
            "jd.Batches(rows, size)."
        )
    return InspectedRun(schedule)
