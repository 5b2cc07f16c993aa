"""Reads steps ahead on threads, and delivers each exactly once.

That must hold whatever comes between: an error, a Ctrl-C, a fork, a second consumer or the exit.
Since any step can be read again, the only state is the number of the next one. Whatever was read
ahead may be thrown away at any time, and is, at the first sign of trouble.

Handing a batch from one thread to another costs more than reading a small one. So a thread reads a
*group* of steps, whose size the caller's `Groups` decide.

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
from typing import Any, NamedTuple, Protocol, Self

import grain

from jaxlm_data.io.threads import cancel_requests
from jaxlm_data.log import end_idle_watchdog

_PATIENCE = 2.0  # seconds that stopping waits for the reads that have begun
_NAME = "jaxlm_data"

_running: weakref.WeakSet[_ReadAhead] = weakref.WeakSet()


class Group:
    """Some steps that are read together.

    Args:
        usual_size: The steps in a group that nothing cuts short.
        read: Appends each step's batch to `batches`, and may set `rows` and `tokens`.

    Attributes:
        error: What reading the step after the last of `batches` raised.
        rows: In each of the batches.
        tokens: For each of them.
    """

    def __init__(self, steps: range, usual_size: int, read: Callable[[Group], None]) -> None:
        self.steps, self.usual_size, self._read = steps, usual_size, read
        self.batches: list[Any] = []
        self.error: BaseException | None = None
        self.rows, self.tokens = 0, [0] * len(steps)
        self.is_finished = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def read(self) -> None:
        try:
            self._read(self)
        except BaseException as error:
            self.error = error
            # A user's StopIteration must not end the run. A generator may have wrapped it.
            cause = error.__cause__ if type(error) is RuntimeError else error
            if isinstance(cause, StopIteration):
                step = self.steps.start + len(self.batches)
                self.error = RuntimeError(f"Reading step {step} raised StopIteration.")
                self.error.__cause__ = cause

    def finish(self) -> None:
        self.is_finished = True
        self._unfinished.release()

    def wait(self) -> None:
        """The flag decides, since an interrupt may leave the lock held: on 3.14, even in `with`."""
        while not self.is_finished:
            if self._unfinished.acquire(timeout=0.1):
                self._unfinished.release()


class Groups(Protocol):
    def next_group(self, start: int) -> Group: ...


class Depth(NamedTuple):
    """How far to read ahead: so many steps, or else so many groups."""

    threads: int
    groups: int
    steps: int | None = None


class _ReadAhead:
    """The reads of one process. Once it is stopped, each ends with neither a batch nor an error."""

    def __init__(self, reader: Callable[[], Groups], stop: int, depth: Depth) -> None:
        self.process, self.is_stopped = os.getpid(), False
        self.reader, self.groups, self._stop, self._depth = reader, reader(), stop, depth
        self.begun: list[Group] = []
        self.in_use: Group | None = None  # it has been read, and the groups after it begun
        self._first = 0
        self._queue: queue.SimpleQueue[Group | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock, self._deadline = threading.RLock(), 0.0

    def begin(self, step: int, beyond: int = 0) -> Group | None:
        """Has steps read from `step` on, and forgets earlier ones. Returns its group, or None if
        the caller is late. The depth counts from `step + beyond`."""
        with self._lock:
            if self.is_stopped or step < self._first:
                return None
            self._first, depth = step, self._depth
            begun = [group for group in self.begun if step < group.steps.stop]
            while (start := begun[-1].steps.stop if begun else step) < self._stop:
                group = self.groups.next_group(start)
                most = depth.steps or depth.groups * group.usual_size
                if begun and group.steps.stop > step + beyond + most:
                    break
                begun.append(group)
                self._queue.put(group)
            self.begun = begun
            while len(self._threads) < min(depth.threads, len(begun)):
                if not self._threads:
                    _stop_at_exit(self)
                thread = threading.Thread(target=self._work, name=_NAME, daemon=True)
                thread.start()
                self._threads.append(thread)
            return begun[0] if begun else None

    def _work(self) -> None:
        while group := self._queue.get():
            if not self.is_stopped:
                group.read()
            group.finish()
            del group
        self._queue.put(None)  # for the next thread

    def stop(self) -> None:
        if self.process != os.getpid():  # a fork copied this, without its threads
            return
        with self._lock:
            self._deadline = self._deadline or time.monotonic() + _PATIENCE
            self.is_stopped, self.begun, self.in_use = True, [], None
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


class StepIterator(grain.DatasetIterator):
    """After an error or an interrupt, the next call tries the same step again.

    Args:
        reader: Makes the `Groups`, anew each time that reading begins.

    Attributes:
        step: The next step to be consumed.
        stop: The step after the last.
    """

    _is_finalizing = staticmethod(sys.is_finalizing)  # by then, this module's names may be gone

    def __init__(self, reader: Callable[[], Groups], start: int, stop: int, depth: Depth) -> None:
        super().__init__()
        self.step, self.stop, self._reader, self._depth = start, stop, reader, depth
        self._ahead, self._done = _ReadAhead(reader, stop, depth), False
        self._rows = self._tokens = 0  # delivered
        self._waited = 0.0
        self._waiting: dict[int, float] = {}  # since when, by thread

    def __next__(self) -> Any:
        while True:
            step, reader = self.step, self._reader
            if self._done:
                raise ValueError("This iterator is closed. Make a new one with iter(loader).")
            if step >= self.stop:
                self._stop_threads()
                raise StopIteration
            ahead = self._read_ahead()
            group = ahead.in_use
            if group is None or step not in group.steps:
                group = self._wait_for(step, ahead)
            if group is None or ahead.is_stopped:  # the iterator has moved meanwhile
                continue
            at = step - group.steps.start
            if group.error is not None and at >= len(group.batches):
                self._stop_threads()  # what was read ahead may have failed for a reason that passes
                raise group.error
            # Python raises an interrupt, or switches threads, only at a call or at a loop's end.
            # There is neither from here to the return, so one caller gets the step, and keeps it.
            if (
                self.step == step
                and self._reader is reader is ahead.reader
                and not ahead.is_stopped
            ):
                self.step = step + 1
                self._rows += group.rows
                self._tokens += group.tokens[at]
                batch, group.batches[at] = group.batches[at], None
                if batch is not None:  # grain's `filter` leaves None
                    return batch

    # Otherwise grain wraps the method in a function, where an interrupt would lose the batch.
    __next__.is_traceback_filtered = True  # type: ignore[attr-defined]

    def _wait_for(self, step: int, ahead: _ReadAhead) -> Group | None:
        thread, began = threading.get_ident(), time.perf_counter()
        try:
            self._waiting[thread] = began
            if self._depth.steps == 0:
                own = ahead.groups.next_group(step)
                own.read()
                if own.error is not None:  # it may be a Ctrl-C that came just after the batch
                    own.batches.clear()
                return own
            if step == self.step and (group := ahead.begin(step)):
                group.wait()
                if group.error is None:
                    ahead.begin(step, beyond=1)
                ahead.in_use = None if ahead.is_stopped else group
                return group
            return None
        finally:
            try:
                seconds = time.perf_counter() - began
                self._waited += seconds  # with no call until the `del`, where `waited` could look
            finally:
                del self._waiting[thread]

    @property
    def waited(self) -> float:
        now = time.perf_counter()
        waited, waiting = self._waited, {**self._waiting}
        return waited + sum(max(now - began, 0.0) for began in waiting.values())

    def _count_ready(self) -> int:
        """Counts the batches that can be taken, one after another, without waiting."""
        stop = step = self.step
        for group in self._ahead.begun:
            if not group.is_finished or group.steps.start > stop:
                break
            stop = max(stop, group.steps.start + len(group.batches))
        return stop - step

    def _read_ahead(self) -> _ReadAhead:
        ahead = self._ahead
        if ahead.reader is not self._reader:
            ahead.stop()
        if not self._done and (ahead.is_stopped or ahead.process != os.getpid()):
            fresh = _ReadAhead(self._reader, self.stop, self._depth)
            if self._ahead is ahead:  # unless another thread was quicker
                self._ahead = fresh
        return self._ahead

    def start_prefetch(self) -> None:
        """Starts reading ahead. The first `next` does so too."""
        if not self._done and self._depth.steps != 0:
            self._read_ahead().begin(self.step)

    def move_to(self, step: int, reader: Callable[[], Groups] | None = None) -> None:
        reader = reader or self._reader
        if step != self.step or reader is not self._reader:
            # Batches that were delivered are gone from their groups, so none may be used again.
            self.step, self._reader, self._ahead.is_stopped = step, reader, True
            self._stop_threads()

    def switch(self, step: int, reader: Callable[[], Groups]) -> None:
        """Has `reader` give the batches from `step` on. It does not wait for the reads it drops."""
        if step != self.step:
            raise RuntimeError(f"Another thread took step {step} while its weights were changed.")
        self._reader = reader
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
            end_idle_watchdog()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stop_threads(self) -> None:
        ahead = self._ahead
        ahead.stop()
        ahead.join()
