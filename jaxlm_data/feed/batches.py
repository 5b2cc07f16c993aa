"""`Batches`: the global batch of every step, as a grain dataset."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import grain

from jaxlm_data.arrays import Batch
from jaxlm_data.checks import position_in
from jaxlm_data.feed.derived import OfBatches
from jaxlm_data.feed.exclusions import Exclude
from jaxlm_data.feed.lookups import StepLookups
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.state import State
from jaxlm_data.reprs import is_in_full, keywords, shortened
from jaxlm_data.rows.base import ENDLESS, Rows


class Batches(StepLookups, OfBatches):
    """Element s is the whole batch of step s. Every step number counts delivered steps.

    >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
    >>> train[1]["tokens"].tolist()
    [[8, 9, 10, 11], [12, 13, 14, 15]]

    Args:
        rows: What to batch, in order.
        size: Rows in a batch, or {step: rows} for a ramp.
        steps: How many steps there are; by default, as many as the rows fill.
        remainder: "pad" a last batch that is not full with rows of `mask` 0, or "drop" it.
        skip: Ranges of steps whose rows are left out. Later rows move up, and each range is
            numbered as the run stood after those before it.
        microbatches: Gives arrays of [microbatches, size / microbatches, length].
        length: {step: n} serves each row as pieces of n tokens from that step on.
        filler: {column: value} says what else a row that fills the last batch clears, such as a
            column of weights that a `map` has made. Built-in kinds need none.
        exclude: {step: {source: documents}} makes their slots padding from that step on, and moves
            nothing else. Without a mixture, the value is just the documents.
        tokens: In place of `steps`: the fewest steps whose rows hold this many slots, padding
            included. It may be written as 2e12 or "2T".
    """

    def __init__(
        self,
        rows: Rows,
        size: int | Mapping[int, int],
        *,
        steps: int | None = None,
        remainder: str = "pad",
        skip: Iterable[range] = (),
        microbatches: int | None = None,
        length: int | Mapping[int, int] | None = None,
        filler: Mapping[str, float] | None = None,
        exclude: Exclude | None = None,
        tokens: float | str | None = None,
    ) -> None:
        super().__init__()
        self.schedule = Schedule(
            rows,
            size,
            steps=steps,
            remainder=remainder,
            skip=skip,
            microbatches=microbatches,
            length=length,
            filler=filler,
            exclude=exclude,
            tokens=tokens,
        )
        self.rows = self.schedule.rows

    def __len__(self) -> int:
        return len(self.schedule)

    def __getitem__(self, step: int | slice) -> Any:
        if isinstance(step, slice):
            return self.slice(step)
        return self.schedule.read(position_in(step, self.schedule.stop, "steps"))

    def shard(self, host: int, hosts: int) -> Self:
        """Returns one host's contiguous rows of each batch, or of each microbatch."""
        return self.following(self.schedule.shard(host, hosts))

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        batches = cls.__new__(cls)
        OfBatches.__init__(batches)
        return batches.following(schedule)

    def following(self, schedule: Schedule) -> Self:
        changed = copy.copy(self)
        changed.schedule, changed.rows = schedule, schedule.rows
        return changed

    def replay(self, state: State) -> Self:
        """Returns these batches as a run had them, with each `reweight` that its state records.

        Raises:
            ResumeError: The state's past is not this run's.
        """
        return self.following(self.schedule.replay(state))

    @property
    def reweights(self) -> dict[int, dict[str, float]]:
        """The weights of each `reweight` that these batches follow, by step, without the zeros."""
        return {step: dict(weights) for step, weights in self.schedule.history.reweights}

    def delivered(self) -> Rows:
        """Returns the whole rows that the steps deliver, in order."""
        return self.schedule.delivered()

    def state(self, step: int) -> dict[str, Any]:
        """Returns the JSON state that resumes at `step`."""
        return self.schedule.state(step)

    def check(self, state: State) -> int:
        """Returns a state's step, or raises `ResumeError` if its past is not this run's."""
        return self.schedule.check(state)

    @shortened
    def __repr__(self) -> str:
        schedule, steps = self.schedule, None if len(self) == ENDLESS else len(self)
        shard = f".shard({schedule.host}, {schedule.hosts})" if schedule.hosts > 1 else ""
        sizes, gaps = schedule.steps.sizes, schedule.steps.gaps
        settings: dict[str, object] = {
            "size": sizes if len(sizes) > 1 or is_in_full() else sizes[0],
            "steps": steps,
            "gaps": gaps,
            "microbatches": schedule.microbatches,
            "length": schedule.lengths or None,
        }
        if not gaps and not is_in_full():
            del settings["gaps"]
        if exclude := schedule.exclusions.describe(ENDLESS):
            settings["exclude"] = exclude
        if schedule.history.reweights:
            settings["reweights"] = schedule.history.digest[:16]
        if schedule.given_filler:
            settings["filler"] = schedule.given_filler
        return f"Batches({self.rows!r}, {', '.join(keywords(Batches, settings))}){shard}"

    def __str__(self) -> str:
        return "Batches"

    def __iter__(self) -> Iterator[Batch]:
        from jaxlm_data.feed.loader import Loader

        return iter(Loader(self))

    @property
    def _element_spec(self) -> dict[str, Any]:  # what grain's `get_element_spec` reads
        spec = grain.experimental.ShapeDtypeStruct
        return {name: spec(*column) for name, column in self.schedule.columns().items()}

    def repeat(
        self, num_epochs: int | None = None, *, reseed_each_epoch: bool = False
    ) -> grain.MapDataset:
        """Gives the same batches again. For a new order each epoch, repeat the rows."""
        return super().repeat(num_epochs, reseed_each_epoch=False)
