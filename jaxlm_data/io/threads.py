"""Threads that read from stores, arranged so that an outage costs one wait and not many.

A request to a store that is down is retried for minutes. Threads that queue for a lock, or for a
place in a pool, would each begin that wait anew, and a process could not exit until they were done.
So the first thread that gives up ends the wait of the others, and requests can be cancelled.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

from jaxlm_data.errors import DataError, Unreachable
from jaxlm_data.io.files import File
from jaxlm_data.urls import origin

S = TypeVar("S")
T = TypeVar("T")

_THREADS = 64  # remote files that are opened at a time, each with a request in flight
_under_way: dict[asyncio.Future[Any], Thread] = {}  # requests, with the thread that awaits each
# While `for_each` works on a remote file, the first bytes of each file that it has read from.
HEADS = contextvars.ContextVar[dict[str, bytes] | None]("heads", default=None)
# Within `on_threads`: the threads whose requests it cancels, and the turns for work nested in it.
_outer = contextvars.ContextVar[tuple[set[Thread], threading.Semaphore]]("outer")


class ReadingLock:
    """A lock that is held while files are read, and whose waiters share the holder's outage.

    Args:
        delays_fork: Makes a fork wait for the holder, so that the child finds what the lock guards
            whole. Such a lock is never freed, so it suits only a global.
    """

    def __init__(self, delays_fork: bool = True) -> None:
        self._lock = threading.Lock()
        self._outages: dict[str, Unreachable] = {}  # the latest of each bucket or server
        _locks.add(self)
        if delays_fork:
            os.register_at_fork(
                before=lambda: self._lock.acquire(), after_in_parent=lambda: self._lock.release()
            )

    @contextlib.contextmanager
    def held_for(self, path: str = "") -> Iterator[None]:
        """Takes the lock, and raises `Unreachable` if the path's store was given up meanwhile.

        Without a path, all stores count as one.
        """
        store = origin(path)
        before = self._outages.get(store)
        with self._lock:
            if self._outages.get(store) is not before:
                raise Unreachable(*self._outages[store].args)
            try:
                yield
            except Unreachable as error:
                self._outages[store] = Unreachable(*error.args)  # without its frames
                raise


_locks = weakref.WeakSet[ReadingLock]()


def _renew_locks() -> None:
    """A forked child has none of the threads that held them."""
    for lock in _locks:
        lock._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)


@contextlib.contextmanager
def for_each(files: Sequence[File], work: Callable[[File], T]) -> Iterator[Iterator[T]]:
    """Gives the results of `work` in order. Remote files are worked on several at a time.

    A format looks at a header in several small reads, which would each take a round trip. So within
    `work`, the head of a remote file is fetched once, and whole.
    """

    def keeping_heads(file: File) -> T:
        token = HEADS.set({})
        try:
            return work(file)
        finally:
            HEADS.reset(token)

    is_local = all(file.system.local for file in files)
    if is_local or len(files) == 1:
        yield map(work if is_local else keeping_heads, files)
    else:
        with on_threads(files, keeping_heads, _THREADS) as results:
            yield results


@contextlib.contextmanager
def on_threads(items: Iterable[S], work: Callable[[S], T], count: int) -> Iterator[Iterator[T]]:
    """Gives the results of `work` in order, which runs on `count` threads.

    Leaving early, on an error or an interrupt, cancels the requests of the rest. If `work` calls
    this in turn, those calls work on `_THREADS` items between them, which bounds their memory.
    """
    threads: set[Thread] = set()
    turns = threading.Semaphore(_THREADS)
    outer_threads, outer_turns = _outer.get((threads, threading.Semaphore(count)))
    outage: Future[T] = Future()

    def run(item: S) -> T:
        threads.add(threading.current_thread())
        outer_threads.add(threading.current_thread())
        _outer.set((threads, turns))
        try:
            with outer_turns:
                return work(item)
        except Unreachable as error:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # not the first
                outage.set_exception(error)
            raise

    def result(future: Future[T]) -> T:
        concurrent.futures.wait([future, outage], return_when="FIRST_COMPLETED")
        return (future if future.done() else outage).result()

    pool = concurrent.futures.ThreadPoolExecutor(count)
    try:
        # The context says how errors spell their options.
        yield map(result, [pool.submit(contextvars.copy_context().run, run, i) for i in items])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        while any(thread.is_alive() for thread in threads.copy()):
            cancel_requests(threads)
            time.sleep(0.001)


async def cancellable(work: Callable[[], Awaitable[T]], caller: Thread) -> T:
    """Runs some requests for the thread `caller`, in a way that `cancel_requests` can end."""
    task = asyncio.ensure_future(work())
    _under_way[task] = caller
    try:
        return await task
    except asyncio.CancelledError:
        raise DataError("A request was cancelled, because the process is ending.") from None
    finally:
        del _under_way[task]


def cancel_requests(callers: Container[Thread] | None = None) -> None:
    """Cancels the requests of some threads, or else of all."""
    for task, caller in _under_way.copy().items():
        if callers is None or caller in callers:
            task.get_loop().call_soon_threadsafe(task.cancel)
