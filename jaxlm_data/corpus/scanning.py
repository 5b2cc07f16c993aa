"""Reads a long range of a stream on several threads, a stretch at a time."""

import concurrent.futures
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from jaxlm_data.arrays import Int32s
from jaxlm_data.corpus.column import Stream
from jaxlm_data.corpus.gather import read
from jaxlm_data.terminal import progress

T = TypeVar("T")

_QUEUED = 32  # stretches a thread, which bounds the results that wait to be taken


def scanned(
    label: str, stream: Stream, starts: range, overlap: int, look: Callable[[int, Int32s], T]
) -> Iterator[T]:
    """Yields `look(start, tokens)` for each stretch, in order, under a progress bar.

    The step of `starts` is the size of a stretch. `tokens` run on for `overlap` more, but not past
    the stop of `starts`.
    """
    threads, total = min(16, os.cpu_count() or 1), starts.stop - starts.start

    def look_from(start: int) -> T:
        stop = min(start + starts.step + overlap, starts.stop)
        return look(start, read(stream, np.array([start]), np.array([stop])))

    with (
        progress(label, total, "token") as bar,
        concurrent.futures.ThreadPoolExecutor(threads) as pool,
    ):
        for i in range(0, len(starts), _QUEUED * threads):
            for result in pool.map(look_from, starts[i : i + _QUEUED * threads]):
                bar.update(min(starts.step, total - bar.n))
                yield result
