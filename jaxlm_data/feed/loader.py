"""`Loader`: batches read ahead on threads, on the devices, with a state that resumes them.

`prefetch.py` has the threads, `groups.py` what each reads, and `sharding.py` the devices. What is
left here is to keep the hosts of a pod in step. They compare their runs before the first batch, and
their weights at each `reweight`, so that either all go on or all raise. One that raised alone would
hang the others.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import grain
import jax
from jax.sharding import PartitionSpec, Sharding

from jaxlm_data.checks import integer
from jaxlm_data.feed.batches import Batches
from jaxlm_data.feed.groups import MOST_GROUPED, Grouper
from jaxlm_data.feed.hosts import HostPlan, check_hosts_agree, compare_hosts
from jaxlm_data.feed.prefetch import Depth, StepIterator
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.sharding import Placement
from jaxlm_data.feed.state import State
from jaxlm_data.io.remote.client import IN_FLIGHT
from jaxlm_data.io.traffic import Traffic
from jaxlm_data.order.weights import Weights
from jaxlm_data.rows.base import ENDLESS
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.tree import lineage

_GROUPS_AHEAD = 4


class Loader(grain.IterDataset):
    """A `grain.IterDataset` that prefetches batches on threads, and optionally puts them on the
    devices as sharded `jax.Array`s. Its iterator saves and restores the position for checkpoints.

    On several hosts, all must make their loaders in the same order, since a loader with a sharding
    checks that they have the same data. `len(loader)` counts the batches that it gives from its
    first step on, and raises `TypeError` for an infinite run.

    >>> import jax
    >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
    >>> mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    >>> for batch in jd.Loader(train, jax.NamedSharding(mesh, jax.P("data"))):
    ...     print(isinstance(batch["tokens"], jax.Array), batch["tokens"].tolist())
    True [[0, 1, 2, 3], [4, 5, 6, 7]]
    True [[8, 9, 10, 11], [12, 13, 14, 15]]

    Args:
        batches: The `Batches` to read; not a dataset derived from them with `map` or a slice.
        sharding: How a batch is sharded over the devices. Each process reads only its devices'
            rows, and gets global `jax.Array`s. A bare `PartitionSpec` uses the mesh of
            `jax.set_mesh`. Without a sharding, batches are NumPy arrays.
        start: The first step; by default 0, or that of a later phase. Unlike `state`, it does not
            check that the data is unchanged.
        state: A dict from an iterator's `get_state` to resume from, which is checked against
            `batches`.
        prefetch: The most batches to read ahead. With 0, they are read as they are asked for. By
            default it is 4, or as many small ones as fill 16 MB; and for URLs, twice the threads.
        threads: How many threads read. By default it is the cores, up to 4, or for URLs as many as
            keep 64 requests in flight.
        pad: Ends a batch that the devices do not divide with filler rows, whose `mask` is 0. The
            real rows and the state are unchanged, so a run can go on after losing some devices.

    Raises:
        TypeError: `batches` is not `Batches`, or `sharding` is of an unsupported type.
        ValueError: The batch does not divide as `sharding` needs, a `PartitionSpec` has no mesh,
            `start` is out of range, both `start` and `state` are given, or rows that are to be
            padded have no mask.
        ResumeError: `state` is malformed, or `batches` differ from its run's before its step.
        DataError: The hosts would not read the same batches.
    """

    def __init__(
        self,
        batches: Batches,
        sharding: Sharding | PartitionSpec | None = None,
        *,
        start: int | None = None,
        state: State | None = None,
        prefetch: int | None = None,
        threads: int | None = None,
        pad: bool = False,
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
                "jd.Loader(jd.Batches(rows, size)), with rows such as jd.Windows(corpus, length), "
                "or for a config, jd.Loader(config.train)."
            )
        if start and state is not None:
            raise ValueError("Pass start or state, not both: a state names its own step.")
        if threads is not None:
            threads = integer("threads", threads, 1)
        if prefetch is not None:
            prefetch = integer("prefetch", prefetch)
        placement = None if sharding is None else Placement(batches.schedule, sharding, pad)
        if placement:
            batches = batches.with_schedule(placement.schedule)
        self.batches, first = batches, batches.schedule.start
        start = first if start is None else start
        if placement:
            saved = state if isinstance(state, Mapping) else {"step": start}
            at, reweights = saved.get("step"), saved.get("reweights", "[]")
            check_hosts_agree(placement.sharding.device_set, batches.schedule, at, reweights)
        if state is None:
            self._start = integer("start", start, first, batches.schedule.stop)
        else:
            batches, self._start = batches.replay(state), state["step"]
        step = min(self._start, max(batches.schedule.stop - 1, first))
        depth, grouped = _usual_depth(batches.schedule, placement, step)
        if prefetch is not None:
            grouped = min(grouped, max(prefetch // _GROUPS_AHEAD, 1))
        self._depth = Depth(threads or depth.threads, depth.groups, prefetch)
        self._reader = _Reader(batches, placement, grouped)
        self._maps: tuple[Any, ...] = ()

    def __iter__(self) -> LoaderIterator:
        return _MappedIterator(self) if self._maps else LoaderIterator(self)

    def __len__(self) -> int:
        if len(self.batches) == ENDLESS:  # `list` and tqdm take this error for an unknown length
            raise TypeError("An infinite Loader has no length. Give Batches steps or tokens.")
        return len(self.batches) - self._start

    def __bool__(self) -> bool:
        return True  # whatever its length

    def map(self, transform: Callable[[Any], Any] | grain.transforms.Map) -> Loader:
        """Returns a loader that gives what a function makes of each batch. It keeps this one's
        length, and its iterator has `step`, `metrics` and all the rest.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
        >>> loader = jd.Loader(train).map(lambda batch: int(batch["tokens"].max()))
        >>> with iter(loader) as iterator:
        ...     next(iterator), iterator.step, len(loader)
        (7, 1, 2)

        Args:
            transform: The function, or a `grain.transforms.Map`. `next` calls it on the caller's
                thread, once the batch is on the devices. If it raises, the step is tried again.

        Raises:
            TypeError: `transform` is neither.
        """
        if not callable(transform) and not isinstance(transform, grain.transforms.Map):
            raise TypeError(f"map needs a function, but got {transform!r:.80}.")
        mapped = copy.copy(self)
        mapped._maps = (*self._maps, transform)
        return mapped

    def __str__(self) -> str:
        return "Loader"

    @property
    def _element_spec(self) -> Any:  # what grain's `get_element_spec` reads
        dataset = functools.reduce(grain.MapDataset.map, self._maps, self.batches)
        return grain.experimental.get_element_spec(dataset)


def _usual_depth(schedule: Schedule, placement: Placement | None, step: int) -> tuple[Depth, int]:
    """Also returns the most steps in a group.

    Remote files get many threads instead of groups, since a pod's host has only a few requests in
    each step. Nor do block shuffles get groups: threads far apart would evict each other's blocks.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4
    threads = min(cores, 4)
    stores = {corpus.store for corpus in corpora_of(schedule.rows)}
    if all(file.system.local for store in stores for file in store.files.values()):
        orders = (rows for rows in lineage(schedule.rows) if isinstance(rows, IndexRows))
        return Depth(threads, _GROUPS_AHEAD), 1 if any(o.block for o in orders) else MOST_GROUPED
    numbers = (placement or schedule).row_numbers(step)
    rows = max(numbers.size // schedule.pieces.at(step), 1)
    threads = max(threads, math.ceil(IN_FLIGHT / rows))
    return Depth(threads, max(_GROUPS_AHEAD, 2 * threads)), 1


@dataclasses.dataclass(frozen=True)
class _Reader:
    batches: Batches
    placement: Placement | None
    most_grouped: int
    traffic: Traffic = dataclasses.field(default_factory=Traffic)

    def __call__(self) -> Grouper:
        return Grouper(self.batches.schedule, self.placement, self.most_grouped, self.traffic)


class LoaderIterator(StepIterator):
    """The iterator of a `Loader`, from `iter(loader)`. It yields each step's batch, and can save,
    restore and reweight the run.

    After an error or an interrupt, `next` tries the same step again. A `with` block closes it.

    >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
    >>> with iter(jd.Loader(train)) as iterator:
    ...     next(iterator)["tokens"].shape, iterator.step
    ((2, 4), 1)

    Attributes:
        step: The step whose batch `next` returns next.
        waited: The seconds that `next` has spent waiting for batches, in total. It grows during a
            stall, for another thread to see.

    Raises:
        DataError: In `next`, a file cannot be read, or has changed.
        ValueError: In `next`, the iterator is closed.
    """

    _reader: _Reader

    def __init__(self, loader: Loader) -> None:
        self._given, stop = loader.batches, loader.batches.schedule.stop
        reader = dataclasses.replace(loader._reader, traffic=Traffic())
        super().__init__(reader, loader._start, stop, loader._depth)

    @property
    def batches(self) -> Batches:
        """The `Batches` being read, with every `reweight` so far. Call `trace`, `locate` and
        `tokens_seen` on these.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
        >>> with iter(jd.Loader(train, start=1)) as iterator:
        ...     iterator.batches.tokens_seen(iterator.step)
        {'rows': 8}
        """
        return self._reader.batches

    def metrics(self) -> dict[str, int | float]:
        """Returns what this iterator has done on this host, as a flat dict of numbers for a logger.
        Any thread may call it, also while `next` is stalled.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
        >>> with iter(jd.Loader(train)) as iterator:
        ...     batch = next(iterator)
        ...     iterator.metrics()["rows"], iterator.metrics()["tokens"]
        (2, 8)

        Returns:
            A dict with these keys. All but `ready` are totals.

            - `rows`, `tokens`: What `next` has delivered, less filler rows. Tokens count padding.
            - `bytes`: What has been read from files and stores, for batches read ahead too.
            - `waited`: The seconds that `next` has spent waiting, with any wait that is going on.
            - `ready`: The batches that have been read ahead, and need no wait.
            - `requests`, `retries`: The requests to remote stores, and those of them that repeated
              one that had failed.
        """
        traffic = self._reader.traffic
        return {
            "rows": self._rows,
            "tokens": self._tokens,
            "bytes": traffic.bytes,
            "waited": self.waited,
            "ready": self._count_ready(),
            "requests": traffic.requests,
            "retries": traffic.retries,
        }

    def get_state(self) -> dict[str, Any]:
        """Returns the checkpoint state: a small JSON dict, the same on every host, that resumes at
        the next step. Prefetched batches do not affect it.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
        >>> with iter(jd.Loader(train)) as iterator:
        ...     batch = next(iterator)
        ...     iterator.get_state()["step"]
        1

        Raises:
            DataError: A file cannot be read for its fingerprint, which is computed once.
        """
        return self.batches.state(self.step)

    def set_state(self, state: State) -> None:
        """Restores a checkpoint state: moves to its step, with the weights of any `reweight` that
        it records.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
        >>> with iter(jd.Loader(train)) as iterator:
        ...     iterator.set_state(train.state(1))
        ...     next(iterator)["tokens"].tolist()
        [[8, 9, 10, 11], [12, 13, 14, 15]]

        Args:
            state: A dict from `get_state`, or from `Batches.state`.

        Raises:
            ResumeError: The state is malformed, or the batches differ from its run's before its
                step. The iterator then stays where it was.
        """
        batches, reader = self._given.replay(state), self._reader
        if batches.schedule.history.digest != reader.batches.schedule.history.digest:
            reader = dataclasses.replace(reader, batches=batches)
        self.move_to(state["step"], reader)

    def reweight(self, weights: Weights) -> None:
        """Changes the mixture's weights during training, from the next step on. The state records
        each change, so a resumed run repeats it exactly.

        Each source goes on from its own position, as after a stage in `stages_by_row`. Later
        planned stages still take effect. On several hosts, all must call it at the same step.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
        >>> mix = jd.Mixture({"a": rows, "b": rows}, {"a": 1, "b": 0})
        >>> with iter(jd.Loader(jd.Batches(mix, 2))) as iterator:
        ...     first = next(iterator)
        ...     iterator.reweight({"b": 1})
        ...     first["source"].tolist(), next(iterator)["source"].tolist()
        ([0, 0], [1, 1])

        Args:
            weights: A dict or a list, like the mixture's. A name left out has weight zero, and a
                path such as "web/de" names a source of a nested mixture.

        Raises:
            TypeError: A weight is not a number.
            ValueError: The rows are not a mixture that is read in order; or the weights do not fit
                the sources, would exceed `max_epochs` if they held to the end, or differ between
                hosts; or the batches are shards that cannot be compared. Every host then raises,
                and nothing changes.
        """
        step, reader = self.step, self._reader
        schedule = reader.batches.schedule
        try:
            reweight = schedule.reweight_at(step, weights)
            changed = schedule.with_reweights([reweight])
        except Exception as error:
            self._compare_hosts({"error": str(error)})
            raise
        plan = {"step": step, "weights": reweight.weights, "history": schedule.history.digest}
        if plans := self._compare_hosts(plan):
            raise ValueError(_disagreement(plans))
        self.switch(
            step, dataclasses.replace(reader, batches=reader.batches.with_schedule(changed))
        )

    def _compare_hosts(self, plan: HostPlan) -> dict[int, HostPlan]:
        batches, placement = self.batches, self._reader.placement
        devices: Collection[Any] = placement.sharding.device_set if placement else ()
        if batches.schedule.hosts > 1:
            if not jax.distributed.is_initialized() or jax.process_count() % batches.schedule.hosts:
                raise ValueError(
                    "reweight cannot compare these shards' weights, since JAX's processes do not "
                    "read one each, and shards that differed would lose rows. Give the Loader a "
                    "sharding in place of shard(). Or reweight one iterator of the whole batches "
                    "at this step, and give its state to each shard's set_state."
                )
            devices = jax.devices()
        return compare_hosts(devices, plan)


class _MappedIterator(LoaderIterator):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self._maps = [
            each.map if isinstance(each, grain.transforms.Map) else each for each in loader._maps
        ]

    def __next__(self) -> Any:
        step, counts = self.step, (self._rows, self._tokens)
        batch = super().__next__()
        try:
            for function in self._maps:
                batch = function(batch)
        except BaseException as error:
            if self.step == step + 1:  # unless another thread has gone on
                self.move_to(step)
                self._rows, self._tokens = counts
            if isinstance(error, StopIteration):  # which would end the run without a word
                raise RuntimeError(f"Mapping step {step} raised StopIteration.") from error
            raise
        return batch


def _disagreement(plans: dict[int, HostPlan]) -> str:
    for host, plan in plans.items():
        if "error" in plan:
            return f"No host has changed its weights, since host {host} could not: {plan['error']}"
    (a, first), (b, second) = plans.items()
    key = next(key for key in ("step", "weights", "history") if first[key] != second[key])
    cause = f"{key} is {first[key]!s:.400} on host {a}, but {second[key]!s:.400} on host {b}"
    if key == "history":
        cause = f"the history of earlier reweights is not the same on hosts {a} and {b}"
    return (
        f"No host has changed its weights, since they disagree: {cause}. Call reweight at the same "
        "steps on all, with weights from a replicated array or from "
        "multihost_utils.broadcast_one_to_all."
    )
