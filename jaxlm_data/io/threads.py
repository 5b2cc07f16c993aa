"""Threads that read from stores, arranged so that they wait out an outage together, not in turn."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

from jaxlm_data.errors import DataError, Unreachable
from jaxlm_data.io.files import File

T = TypeVar("T")

# ----
# Ends the remote requests that are under way, so that a stalled store cannot hold the exit.


_under_way: dict[asyncio.Future[Any], Thread] = {}  # with the thread that waits for each


async def cancellable(work: Callable[[], Awaitable[T]], caller: Thread) -> T:
    task = asyncio.ensure_future(work())
    _under_way[task] = caller
    try:
        return await task
    except asyncio.CancelledError:
        raise DataError("A request was cancelled, because the process is ending.") from None
    finally:
        del _under_way[task]


def cancel_requests(callers: Container[Thread] | None = None) -> None:
    """Cancels those of some threads, or else of all."""
    for task, caller in _under_way.copy().items():
        if callers is None or caller in callers:
            task.get_loop().call_soon_threadsafe(task.cancel)


_THREADS = 32


class ReadingLock:
    """A lock that is held while files are read. It lasts as long as the process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outages: dict[str, Unreachable] = {}  # the latest of each bucket or server
        os.register_at_fork(  # a child has no thread that would finish a read
            before=self._lock.acquire,
            after_in_parent=self._lock.release,
            after_in_child=self._lock.release,
        )

    @contextlib.contextmanager
    def held_for(self, path: str) -> Iterator[None]:
        """Raises `Unreachable` if the path's store was given up while this thread waited."""
        store = "/".join(path.split("/")[:3])
        before = self._outages.get(store)
        with self._lock:
            if self._outages.get(store) is not before:
                raise Unreachable(*self._outages[store].args)
            try:
                yield
            except Unreachable as error:
                self._outages[store] = Unreachable(*error.args)  # without its frames
                raise


@contextlib.contextmanager
def for_each(files: Sequence[File], work: Callable[[File], T]) -> Iterator[Iterator[T]]:
    """Gives the results of `work` in order. Remote files are worked on several at a time.

    Leaving early, on an error or an interrupt, cancels the requests of the rest.
    """
    if all(file.system.local for file in files):
        yield map(work, files)
        return
    threads: set[threading.Thread] = set()
    outage: Future[T] = Future()

    def run(file: File) -> T:
        threads.add(threading.current_thread())
        try:
            return work(file)
        except Unreachable as error:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # not the first
                outage.set_exception(error)
            raise

    def result(future: Future[T]) -> T:
        concurrent.futures.wait([future, outage], return_when="FIRST_COMPLETED")
        return (future if future.done() else outage).result()

    pool = concurrent.futures.ThreadPoolExecutor(_THREADS)
    try:
        # The context says how errors spell their options.
        yield map(result, [pool.submit(contextvars.copy_context().run, run, f) for f in files])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        while any(thread.is_alive() for thread in threads.copy()):
            cancel_requests(threads)
            time.sleep(0.001)
