"""`Loader`: batches read ahead on threads, on the devices, with a state that resumes them."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import grain
from jax.sharding import PartitionSpec, Sharding

from jaxlm_data.checks import integer
from jaxlm_data.feed.batches import Batches
from jaxlm_data.feed.iterator import StepIterator
from jaxlm_data.feed.placement import Placement


class Loader(grain.IterDataset):
    """Yields each step's batch.

    On several hosts, all must make their loaders in the same order: they compare their data here.

    >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
    >>> [batch["tokens"][:, 0].tolist() for batch in jd.Loader(train)]
    [[0, 4], [8, 12]]

    Args:
        batches: What to read.
        sharding: How the batch lies on the devices. Each process reads only its devices' rows,
            and gets global `jax.Array`s. A bare `PartitionSpec` takes the mesh of `jax.set_mesh`.
            Without a sharding, batches are NumPy arrays.
        start: The first step, unchecked.
        state: A state to resume from, checked against `batches`.
        prefetch: How many batches to read ahead. With 0, they are read as they are asked for.
        threads: How many of those are read at once; by default the cores, up to 4.
    """

    def __init__(
        self,
        batches: Batches,
        sharding: Sharding | PartitionSpec | None = None,
        *,
        start: int = 0,
        state: Mapping[str, Any] | None = None,
        prefetch: int = 4,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(batches, grain.MapDataset) and not isinstance(batches, Batches):
            raise TypeError(
                f"Loader needs Batches(rows, size) itself, not a {type(batches).__name__}. For "
                "batches.map(fn), write Loader(batches).map(fn), or Batches(rows.map(fn), size) to "
                "run fn before the devices. For batches[a:b], write "
                "Loader(Batches(rows, size, steps=b), start=a). Shuffle, repeat and mix the rows."
            )
        if not isinstance(batches, Batches):
            raise TypeError(
                f"Loader needs Batches(rows, size), not {type(batches).__name__}. Write "
                "jd.Loader(jd.Batches(rows, size)), with rows such as jd.Windows(corpus, length)."
            )
        if start and state is not None:
            raise ValueError("Pass start or state, not both: a state names its own step.")
        self.batches, self._prefetch = batches, integer("prefetch", prefetch)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4
        self._threads = min(cores, 4) if threads is None else integer("threads", threads, 1)
        self._read: Callable[[int], Any] = batches.schedule.read
        if sharding is not None:
            placement = Placement(batches.schedule, sharding)
            placement.check_hosts_agree(state.get("step") if isinstance(state, Mapping) else start)
            self._read = placement.read
        self._start = integer("start", start, 0, batches.schedule.stop)
        if state is not None:
            self._start = batches.check(state)

    def __iter__(self) -> "LoaderIterator":
        return LoaderIterator(self)

    def __str__(self) -> str:
        return "Loader"

    @property
    def _element_spec(self) -> Any:  # what grain's `get_element_spec` reads
        return grain.experimental.get_element_spec(self.batches)


class LoaderIterator(StepIterator):
    def __init__(self, loader: Loader) -> None:
        self._batches, stop = loader.batches, loader.batches.schedule.stop
        super().__init__(loader._read, loader._start, stop, loader._prefetch, loader._threads)

    def get_state(self) -> dict[str, Any]:
        """Returns a small JSON dict, the same on every host, that resumes at `step`."""
        return self._batches.state(self.step)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Moves to a state's step, or raises `ResumeError` and stays where it is."""
        self.move_to(self._batches.check(state))
