"""`Batches`: the global batch of every step, as a grain dataset."""

from collections.abc import Iterable, Mapping
from typing import Any

import grain

from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.storage.corpus import position_in


class Batches(Schedule, grain.MapDataset):
    """Element s is the whole batch of step s. Every step number counts delivered steps.

    Args:
        rows: What to batch, in order.
        size: Rows in a batch, or {step: rows} for a ramp.
        steps: How many steps there are; by default, as many as the rows fill.
        remainder: "pad" a last batch that is not full with rows of `mask` 0, or "drop" it.
        skip: Ranges of steps whose rows are left out. Later rows move up.
        microbatches: Gives arrays of [microbatches, size / microbatches, length].
        length: {step: n} serves each row as pieces of n tokens from that step on.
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
    ) -> None:
        grain.MapDataset.__init__(self)
        Schedule.__init__(
            self,
            rows,
            size,
            steps=steps,
            remainder=remainder,
            skip=skip,
            microbatches=microbatches,
            length=length,
        )

    def __getitem__(self, step: Any) -> Any:
        if isinstance(step, slice):
            return self.slice(step)
        return self._read(position_in(step, self._last, "steps"))

    def __repr__(self) -> str:
        steps = None if len(self) == ENDLESS else len(self)
        shard = f".shard({self._host}, {self._hosts})" * (self._hosts > 1)
        return (
            f"Batches({self.rows!r}, size={self._steps.sizes}, steps={steps}, "
            f"gaps={self._steps.gaps}, microbatches={self._micro}, length={self._lengths or None})"
            f"{shard}"
        )

    def __str__(self) -> str:
        return "Batches"

    def __iter__(self) -> Any:
        from jaxlm_data.feed.loader import Loader

        return iter(Loader(self))

    def to_iter_dataset(self, read_options: Any = None, **options: Any) -> Any:
        """As grain's, but its default would hold 500 batches."""
        read_options = read_options or grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)
        return super().to_iter_dataset(read_options, **options)

    def repeat(self, num_epochs: int | None = None, **options: Any) -> Any:
        """Gives the same batches again. For a new order each epoch, repeat the rows."""
        return super().repeat(num_epochs, reseed_each_epoch=False)
