"""Does some work for each shard on other processes: local ones, a Dask cluster's, or an executor's.

The work holds all that the job needs, such as a tokenizer or a corpus in memory, and may be far
larger than a task should be. So it is pickled once, and sent apart from the tasks wherever the pool
has a way. That way must also serve a worker that starts later, or in place of one that has died.

A local worker imports this module while the next waits to be started, so it imports little.
"""

import collections
import concurrent.futures
import contextlib
import functools
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import cloudpickle

from jaxlm_data.errors import CALLER, Caller, called_from, optional, spell

_MOST_SUBMITTED = 1024
_given_at_start = b""  # the pickled work, in a local worker
_loading = threading.Lock()  # so that a worker's threads fetch and unpickle it once


class Pool(NamedTuple):
    """An executor, with what stands for the work in each of its tasks.

    Attributes:
        work: Its pickle; the name that Dask's scheduler holds that by; or None if workers have it.
    """

    executor: Executor
    work: bytes | str | None

    def run(self, shards: Sequence[tuple[str, int]], take: Callable[[str, Any], object]) -> None:
        """Calls `take` here with each shard's name and result, as they come."""
        left = collections.deque(shards)
        waiting: dict[Future[Any], str] = {}
        try:
            while left or waiting:
                while left and len(waiting) < _MOST_SUBMITTED:
                    name, number = left.popleft()
                    task = self.executor.submit(_run_task, self.work, CALLER.get(), name, number)
                    waiting[task] = name
                for task in concurrent.futures.wait(waiting, return_when="FIRST_COMPLETED").done:
                    take(waiting.pop(task), task.result())
        finally:
            for task in waiting:
                task.cancel()


@contextlib.contextmanager
def on_processes(work: Callable[[str, int], object], count: int) -> Iterator[Pool]:
    import loky  # its processes need no `if __name__ == "__main__"` in the user's script

    threads = max(1, loky.cpu_count() // count)  # for a tokenizer in each
    shared = {"RAYON_NUM_THREADS": os.environ.get("RAYON_NUM_THREADS", str(threads))}
    given = os.getpid(), cloudpickle.dumps(work)
    executor = loky.ProcessPoolExecutor(count, initializer=_start, initargs=given, env=shared)
    try:
        yield Pool(executor, None)
    except concurrent.futures.BrokenExecutor as error:
        raise OSError("a worker was killed, perhaps because it ran out of memory") from error
    finally:
        executor.shutdown(kill_workers=True)


@contextlib.contextmanager
def on_dask(work: Callable[[str, int], object], scheduler: str) -> Iterator[Pool]:
    dask = optional("distributed", "dask", spell("scheduler"))
    with (
        dask.Client(scheduler, set_as_default=False) as client,
        on_executor(work, client.get_executor(pure=False)) as pool,
    ):
        yield pool


@contextlib.contextmanager
def on_executor(work: Callable[[str, int], object], executor: Executor) -> Iterator[Pool]:
    pickled = cloudpickle.dumps(work)
    is_dasks = type(executor).__module__.startswith("distributed.")
    if not is_dasks or (client := getattr(executor, "_client", None)) is None:
        yield Pool(executor, pickled)
        return
    name = f"jaxlm_data_{uuid.uuid4().hex}"
    client.register_plugin(_holder(name, client.id, pickled), name)
    try:
        yield Pool(executor, name)
    except concurrent.futures.CancelledError as error:
        raise OSError("Dask cancelled a shard, perhaps because its scheduler has gone") from error
    finally:
        with contextlib.suppress(OSError, KeyError):  # the connection, or the holder, has gone
            if client.status == "running":  # or else it would wait for a connection
                client.run_on_scheduler(
                    lambda dask_scheduler: dask_scheduler.plugins[name].drop(dask_scheduler)
                )


def _holder(name: str, driver: str, pickled: bytes) -> object:
    """Returns a plugin by which Dask's scheduler gives the work to any worker that asks.

    Scattered data would be lost with its worker, and the result of a task would draw the other
    tasks to the one worker that has it. The class is local, so that a scheduler need not import us.
    """
    import distributed

    class Holder(distributed.SchedulerPlugin):
        def start(self, scheduler: Any) -> None:
            scheduler.handlers[name] = lambda: distributed.protocol.to_serialize(pickled)

        def drop(self, scheduler: Any) -> None:
            del scheduler.handlers[name]
            scheduler.remove_plugin(name)

        def remove_client(self, scheduler: Any, client: str) -> None:
            if client == driver:  # which was killed
                self.drop(scheduler)

    return Holder()


def _run_task(work: bytes | str | None, caller: Caller, name: str, number: int) -> Any:
    with called_from(caller):
        with _loading:
            loaded = _load(work)
        return loaded(name, number)


@functools.lru_cache(maxsize=1)
def _load(work: bytes | str | None) -> Any:
    """A worker keeps the latest work, since loading a tokenizer is slow."""
    if isinstance(work, str):
        import distributed

        worker = distributed.get_worker()
        work = distributed.utils.sync(worker.loop, getattr(worker.scheduler, work))
    return cloudpickle.loads(_given_at_start if work is None else work)


def _start(parent: int, pickled: bytes) -> None:
    """Sets a local worker up. It ends if its parent is killed, or it would go on writing."""
    global _given_at_start
    _given_at_start = pickled

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
