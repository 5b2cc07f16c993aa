"""`Loader`: batches read ahead on threads, on the devices, with a state that resumes them."""

import collections
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import grain
from jax.sharding import PartitionSpec, Sharding

from jaxlm_data.checks import integer
from jaxlm_data.feed.batches import Batches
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
        if not isinstance(batches, Batches):
            raise TypeError(f"Loader needs Batches(rows, size), not {type(batches).__name__}.")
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


class LoaderIterator(grain.DatasetIterator):
    """After an error, the next call tries the same step again.

    Attributes:
        step: The next step to be consumed.
        waited: Seconds that the consumer has spent waiting for batches.
    """

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.step, self.waited = loader._start, 0.0
        self._loader, self._done = loader, False
        self._ahead: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self._pool: concurrent.futures.ThreadPoolExecutor | None = None

    def __next__(self) -> Any:
        if self._done:
            raise ValueError("This iterator is closed. Make a new one with iter(loader).")
        if self.step >= self._loader.batches.schedule.stop:
            self._stop_threads()
            raise StopIteration
        began = time.perf_counter()
        try:
            self.start_prefetch()
            batch = self._ahead.popleft().result() if self._ahead else self._loader._read(self.step)
        except BaseException as error:
            self._stop_threads()  # what was read ahead may have failed for a reason that passes
            if isinstance(error, StopIteration):  # from a user's function; it must not end the run
                raise RuntimeError(f"Reading step {self.step} raised StopIteration.") from error
            raise
        self.step += 1
        self.start_prefetch()
        self.waited += time.perf_counter() - began
        return batch

    def start_prefetch(self) -> None:
        """Starts reading ahead. The first `next` does so too."""
        loader = self._loader
        stop = (
            self.step
            if self._done
            else min(self.step + loader._prefetch, loader.batches.schedule.stop)
        )
        for step in range(self.step + len(self._ahead), stop):
            if self._pool is None:
                self._pool = concurrent.futures.ThreadPoolExecutor(loader._threads, "jaxlm_data")
            self._ahead.append(self._pool.submit(loader._read, step))

    def get_state(self) -> dict[str, Any]:
        """Returns a small JSON dict, the same on every host, that resumes at `step`."""
        return self._loader.batches.state(self.step)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Moves to a state's step, or raises `ResumeError` and stays where it is."""
        step = self._loader.batches.check(state)
        if step != self.step:
            self._stop_threads()
            self.step = step

    def close(self) -> None:
        """Stops the threads, and waits for the reads that have begun."""
        self._done = True
        self._stop_threads()

    def __enter__(self) -> "LoaderIterator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stop_threads(self) -> None:
        pool, self._pool = self._pool, None
        self._ahead.clear()
        if pool is not None:  # the garbage collector may call this on one of the pool's threads
            mine = threading.current_thread().name.startswith("jaxlm_data")
            pool.shutdown(wait=not mine, cancel_futures=True)
