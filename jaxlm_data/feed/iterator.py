"""`StepIterator`: delivers each step once, whatever threads, errors and interrupts come between."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any, Self

import grain

from jaxlm_data.feed.read_ahead import ReadAhead

_AGAIN = object()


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
        self._ahead, self._done = ReadAhead(read, threads), False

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

    def _reader(self) -> ReadAhead:
        ahead = self._ahead
        if ahead.read is not self._read:
            ahead.stop()
        if not self._done and (ahead.is_stopped or ahead.process != os.getpid()):
            fresh = ReadAhead(self._read, self._threads)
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
