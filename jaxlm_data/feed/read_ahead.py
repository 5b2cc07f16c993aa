"""Reads steps ahead on threads, in a way that survives an interrupt, a fork and the exit.

`concurrent.futures` would wait at exit for a stalled read, and its locks are written in Python,
where an interrupt can leave one held. These are daemon threads, and only C's locks and queues.
"""

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from jaxlm_data.io.cancel import cancel_requests

_PATIENCE = 2.0  # seconds that stopping waits for the reads that have begun
_NAME = "jaxlm_data"

_running: weakref.WeakSet["ReadAhead"] = weakref.WeakSet()


class Read:
    """One step's batch, or the error that reading it raised."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.batch: Any = None
        self.error: BaseException | None = None
        self._is_finished = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def finish(self) -> None:
        self._is_finished = True
        self._unfinished.release()

    def wait(self) -> None:
        """The flag decides, since an interrupt may leave the lock held: on 3.14, even in `with`."""
        while not self._is_finished:
            if self._unfinished.acquire(timeout=0.1):
                self._unfinished.release()


class ReadAhead:
    """The reads of one process. Once it is stopped, each ends with neither a batch nor an error."""

    def __init__(self, read: Callable[[int], Any], threads: int) -> None:
        self.process, self.is_stopped = os.getpid(), False
        self.read, self._most_threads = read, threads
        self._reads: dict[int, Read] = {}
        self._first = 0
        self._queue: queue.SimpleQueue[Read | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock, self._deadline = threading.RLock(), 0.0

    def begin(self, start: int, stop: int) -> Read | None:
        """Has these steps read, and forgets earlier ones. Returns the first, or None if late."""
        with self._lock:
            if self.is_stopped or start < self._first:
                return None
            self._first = start
            reads = {step: read for step, read in self._reads.items() if step >= start}
            for step in range(start, stop):
                if step not in reads:
                    reads[step] = Read(step)
                    self._queue.put(reads[step])
            self._reads = reads
            while len(self._threads) < min(self._most_threads, len(reads)):
                if not self._threads:
                    _stop_at_exit(self)
                thread = threading.Thread(target=self._work, name=_NAME, daemon=True)
                thread.start()
                self._threads.append(thread)
            return reads.get(start)

    def _work(self) -> None:
        while read := self._queue.get():
            try:
                if not self.is_stopped:
                    read.batch = self.read(read.step)
            except BaseException as error:
                read.error = error
            read.finish()
            del read
        self._queue.put(None)  # for the next thread

    def stop(self) -> None:
        if self.process != os.getpid():  # a fork copied this, without its threads
            return
        with self._lock:
            self._deadline = self._deadline or time.monotonic() + _PATIENCE
            self.is_stopped, self._reads = True, {}
            self._queue.put(None)

    def is_alive(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def join(self) -> None:
        """Waits for the threads after `stop`, but not for a store that has stalled."""
        # The garbage collector may call this on one of them.
        if self.process == os.getpid() and threading.current_thread() not in self._threads:
            for thread in self._threads:
                if (left := self._deadline - time.monotonic()) > 0:
                    thread.join(left)


def _stop_at_exit(ahead: ReadAhead) -> None:
    _running.add(ahead)
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)  # anew, so that it runs before those of JAX and h5py


def _stop_all() -> None:
    """A thread that is left inside JAX would abort the exit, and one inside h5py would hang it."""
    running = list(_running)
    for ahead in running:
        ahead.stop()
    deadline = time.monotonic() + _PATIENCE
    while any(ahead.is_alive() for ahead in running) and time.monotonic() < deadline:
        cancel_requests()
        time.sleep(0.005)
