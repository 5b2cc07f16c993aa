"""Reads steps ahead on threads, and delivers each exactly once.

That must hold whatever comes between: an error, a Ctrl-C, a fork, a second consumer or the exit.
Since any step can be read again, the only state is the number of the next one. Whatever was read
ahead may be thrown away at any time, and is, at the first sign of trouble.

`concurrent.futures` would wait at exit for a stalled read, and its locks are written in Python,
where an interrupt can leave one held. So these are daemon threads, with only C's locks and queues.
"""

from __future__ import annotations

import atexit
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Self

import grain

from jaxlm_data.io.threads import cancel_requests

_PATIENCE = 2.0  # seconds that stopping waits for the reads that have begun
_NAME = "jaxlm_data"

_running: weakref.WeakSet[_ReadAhead] = weakref.WeakSet()


class _Read:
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


class _ReadAhead:
    """The reads of one process. Once it is stopped, each ends with neither a batch nor an error."""

    def __init__(self, read: Callable[[int], Any], threads: int) -> None:
        self.process, self.is_stopped = os.getpid(), False
        self.read, self._most_threads = read, threads
        self._reads: dict[int, _Read] = {}
        self._first = 0
        self._queue: queue.SimpleQueue[_Read | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock, self._deadline = threading.RLock(), 0.0

    def begin(self, start: int, stop: int) -> _Read | None:
        """Has these steps read, and forgets earlier ones. Returns the first, or None if late."""
        with self._lock:
            if self.is_stopped or start < self._first:
                return None
            self._first = start
            reads = {step: read for step, read in self._reads.items() if step >= start}
            for step in range(start, stop):
                if step not in reads:
                    reads[step] = _Read(step)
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


def _stop_at_exit(ahead: _ReadAhead) -> None:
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


_AGAIN = object()  # in place of a batch: the iterator has moved meanwhile, so begin again


class StepIterator(grain.DatasetIterator):
    """After an error or an interrupt, the next call tries the same step again.

    Attributes:
        step: The next step to be consumed.
        stop: The step after the last.
        waited: Seconds that the consumer has spent waiting for batches.
    """

    _is_finalizing = staticmethod(sys.is_finalizing)  # by then, this module's names may be gone

    def __init__(
        self, read: Callable[[int], Any], start: int, stop: int, prefetch: int, threads: int
    ) -> None:
        super().__init__()
        self.step, self.waited = start, 0.0
        self._read, self.stop, self._prefetch, self._threads = read, stop, prefetch, threads
        self._ahead, self._done = _ReadAhead(read, threads), False

    def __next__(self) -> Any:
        while True:
            step, read, began = self.step, self._read, time.perf_counter()
            if self._done:
                raise ValueError("This iterator is closed. Make a new one with iter(loader).")
            if step >= self.stop:
                self._stop_threads()
                raise StopIteration
            batch = self._batch_of(step)
            waited = time.perf_counter() - began
            # Python raises an interrupt, or switches threads, only at a call or at a loop's end.
            # There is neither from here to the return, so one caller gets the step, and keeps it.
            if batch is not _AGAIN and self.step == step and self._read is read:
                self.step = step + 1
                self.waited += waited
                if batch is not None:  # grain's `filter` leaves None
                    return batch

    # Otherwise grain wraps the method in a function, where an interrupt would lose the batch.
    __next__.is_traceback_filtered = True  # type: ignore[attr-defined]

    def _batch_of(self, step: int) -> Any:
        try:
            return self._wait_for(step) if self._prefetch else self._read(step)
        except StopIteration as error:  # from a user's function; it must not end the run
            raise RuntimeError(f"Reading step {step} raised StopIteration.") from error

    def _wait_for(self, step: int) -> Any:
        ahead = self._reader()
        stop = min(step + self._prefetch, self.stop)
        read = ahead.begin(step, stop) if step == self.step else None
        if read is None:
            return _AGAIN
        read.wait()
        if ahead.is_stopped:
            return _AGAIN
        if read.error is not None:
            self._stop_threads()  # what was read ahead may have failed for a reason that passes
            raise read.error
        ahead.begin(step, min(stop + 1, self.stop))
        return read.batch

    def _reader(self) -> _ReadAhead:
        ahead = self._ahead
        if ahead.read is not self._read:
            ahead.stop()
        if not self._done and (ahead.is_stopped or ahead.process != os.getpid()):
            fresh = _ReadAhead(self._read, self._threads)
            if self._ahead is ahead:  # unless another thread was quicker
                self._ahead = fresh
        return self._ahead

    def start_prefetch(self) -> None:
        """Starts reading ahead. The first `next` does so too."""
        if not self._done:
            self._reader().begin(self.step, min(self.step + self._prefetch, self.stop))

    def move_to(self, step: int, read: Callable[[int], Any] | None = None) -> None:
        read = read or self._read
        if step != self.step or read is not self._read:
            self.step, self._read = step, read
            self._stop_threads()

    def switch(self, step: int, read: Callable[[int], Any]) -> None:
        """Has `read` give the batches from `step` on. It does not wait for the reads it drops."""
        if step != self.step:
            raise RuntimeError(f"Another thread took step {step} while its weights were changed.")
        self._read = read
        if self._ahead.is_alive():
            self.start_prefetch()

    def close(self) -> None:
        """Stops the prefetching threads, and waits up to two seconds for the reads that have begun.
        Leaving a `with` block calls it.

        >>> train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(17)]), 4), size=2)
        >>> iterator = iter(jd.Loader(train))
        >>> iterator.close()
        >>> next(iterator)
        Traceback (most recent call last):
        ValueError: This iterator is closed. Make a new one with iter(loader).
        """
        self._done = True
        if not self._is_finalizing():  # grain's `__del__` calls this
            self._stop_threads()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stop_threads(self) -> None:
        ahead = self._ahead
        ahead.stop()
        ahead.join()
