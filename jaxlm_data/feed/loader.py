"""`Loader`: batches read ahead on threads, on the devices, with a state that resumes them."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import grain
import jax
from jax.sharding import PartitionSpec, Sharding

from jaxlm_data.checks import integer
from jaxlm_data.feed import reweights
from jaxlm_data.feed.batches import Batches
from jaxlm_data.feed.hosts import View, disagreeing, spans_hosts
from jaxlm_data.feed.iterator import StepIterator
from jaxlm_data.feed.placement import Placement
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.state import State
from jaxlm_data.io.stores.base import IN_FLIGHT
from jaxlm_data.order.steps import at_step
from jaxlm_data.order.weights import Weights
from jaxlm_data.rows.span_rows import corpora_of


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
            By default it is 4, or for URLs twice the threads.
        threads: How many of those are read at once. By default it is the cores, up to 4, or for
            URLs as many as keep 64 requests in flight.
    """

    def __init__(
        self,
        batches: Batches,
        sharding: Sharding | PartitionSpec | None = None,
        *,
        start: int = 0,
        state: State | None = None,
        prefetch: int | None = None,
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
        self.batches = batches
        placement = None if sharding is None else Placement(batches.schedule, sharding)
        if placement:
            saved = state if isinstance(state, Mapping) else {"step": start}
            placement.check_hosts_agree(saved.get("step"), saved.get("reweights"))
        self._start = integer("start", start, 0, batches.schedule.stop)
        if state is not None:
            batches, self._start = batches.replay(state), state["step"]
        self._read = _Reader(batches, placement)
        last_step = max(batches.schedule.stop - 1, 0)
        usual = _usual_depth(batches.schedule, placement, min(self._start, last_step))
        self._threads = usual.threads if threads is None else integer("threads", threads, 1)
        self._prefetch = usual.prefetch if prefetch is None else integer("prefetch", prefetch)

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self)

    def __str__(self) -> str:
        return "Loader"

    @property
    def _element_spec(self) -> Any:  # what grain's `get_element_spec` reads
        return grain.experimental.get_element_spec(self.batches)


class _Depth(NamedTuple):
    threads: int
    prefetch: int


def _usual_depth(schedule: Schedule, placement: Placement | None, step: int) -> _Depth:
    """A pod's host reads few rows a step, each with a request that spends its time waiting."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4
    threads = min(cores, 4)
    stores = {corpus.store for corpus in corpora_of(schedule.rows)}
    if all(file.system.local for store in stores for file in store.files.values()):
        return _Depth(threads, 4)
    numbers = placement.row_numbers(step) if placement else schedule.row_numbers(step)
    rows = max(numbers.size // at_step(schedule.pieces, step), 1)
    threads = max(threads, math.ceil(IN_FLIGHT / rows))
    return _Depth(threads, max(4, 2 * threads))


@dataclasses.dataclass(frozen=True)
class _Reader:
    batches: Batches
    placement: Placement | None

    def __call__(self, step: int) -> Any:
        schedule = self.batches.schedule
        return self.placement.read(schedule, step) if self.placement else schedule.read(step)


class LoaderIterator(StepIterator):
    _read: _Reader

    def __init__(self, loader: Loader) -> None:
        self._given, stop = loader.batches, loader.batches.schedule.stop
        super().__init__(loader._read, loader._start, stop, loader._prefetch, loader._threads)

    @property
    def batches(self) -> Batches:
        """The batches with every `reweight` so far: for `trace`, `locate` and `tokens_seen`."""
        return self._read.batches

    def get_state(self) -> dict[str, Any]:
        """Returns a small JSON dict, the same on every host, that resumes at `step`."""
        return self.batches.state(self.step)

    def set_state(self, state: State) -> None:
        """Moves to a state's step and weights, or raises `ResumeError` and stays where it is."""
        batches, read = self._given.replay(state), self._read
        if batches.schedule.history.digest != read.batches.schedule.history.digest:
            read = _Reader(batches, read.placement)
        self.move_to(state["step"], read)

    def reweight(self, weights: Weights) -> None:
        """Changes the mixture's weights from the next step to be consumed, as a stage there would.

        Each source goes on from its own place, and the state keeps the history. On several hosts,
        all must call it at the same step.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> mix = jd.Mixture({"a": rows, "b": rows}, {"a": 1, "b": 0})
        >>> with iter(jd.Loader(jd.Batches(mix, 2))) as batches:
        ...     first = next(batches)
        ...     batches.reweight({"b": 1})
        ...     first["source"].tolist(), next(batches)["source"].tolist()
        ([0, 0], [1, 1])

        Raises:
            ValueError: The weights do not fit the sources, would pass `max_epochs` if they held to
                the end, or differ between hosts. Every host then raises, and nothing changes.
        """
        step, read = self.step, self._read
        schedule = read.batches.schedule
        try:
            reweight = reweights.checked(schedule.rows, step, weights)
            changed = schedule.reweighted([reweight])
        except Exception as error:
            self._compare_hosts({"error": str(error)})
            raise
        view = {"step": step, "weights": reweight.weights, "history": schedule.history.digest}
        if views := self._compare_hosts(view):
            raise ValueError(_disagreement(views))
        self.switch(step, _Reader(read.batches.following(changed), read.placement))

    def _compare_hosts(self, view: View) -> dict[int, View]:
        batches, placement = self.batches, self._read.placement
        devices: Collection[Any] = placement.sharding.device_set if placement else ()
        if batches.schedule.hosts > 1:
            if jax.distributed.is_initialized() and batches.schedule.hosts == jax.process_count():
                devices = jax.devices()
            else:
                warnings.warn(
                    "reweight cannot compare these shards' weights, since they are not one for "
                    "each JAX process. Give every shard the same, or give the Loader a sharding.",
                    stacklevel=3,
                )
        return disagreeing(devices, view) if spans_hosts(devices) else {}


def _disagreement(views: dict[int, View]) -> str:
    for host, view in views.items():
        if "error" in view:
            return f"No host has changed its weights, since host {host} could not: {view['error']}"
    (a, first), (b, second) = views.items()
    key = next(key for key in ("step", "weights", "history") if first[key] != second[key])
    return (
        f"No host has changed its weights, since they disagree: {key} is {first[key]!s:.400} on "
        f"host {a}, but {second[key]!s:.400} on host {b}. Call reweight at the same steps on all, "
        "with weights from a replicated array or from multihost_utils.broadcast_one_to_all."
    )
