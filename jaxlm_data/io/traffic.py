"""What a read of batches asks of storage: counts for `metrics`, and the files that it waits for.

Bytes and requests are counted far below the loader, on its threads and on the event loop of the
remote stores. A context variable tells the code there whose read it is serving.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Iterator

from jaxlm_data.log import watched
from jaxlm_data.urls import public_name

STALL = 60.0  # seconds after which a read is reported
_MOST_NAMED = 3  # files in a report


@dataclasses.dataclass
class Traffic:
    bytes: int = 0
    requests: int = 0  # to remote stores, retries included
    retries: int = 0


class Read:
    """One read of some steps. If it stalls, it is reported with the files that it awaits.

    Attributes:
        awaited_by_core: The core lists there the files of its system call, each ended by a zero.
    """

    def __init__(self, steps: range, traffic: Traffic | None = None) -> None:
        self.steps, self.traffic = steps, traffic or Traffic()
        self.awaited: list[str] = []
        self.awaited_by_core = bytearray(1 << 13)

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with watched(self.describe, STALL):
                yield
        finally:
            _current.reset(token)

    def note_return(self, size: int) -> None:
        """Notes that a call to the core has returned, after reading so many bytes."""
        self.traffic.bytes += size
        self.awaited_by_core[0] = 0

    def describe(self) -> str:
        listed = (b"\0" + self.awaited_by_core).partition(b"\0\0")[0].split(b"\0")[1:]
        paths = list(dict.fromkeys([*map(os.fsdecode, listed), *map(public_name, self.awaited[:])]))
        first, last = self.steps[0], self.steps[-1]
        what = f"Reading step {first}" if first == last else f"Reading steps {first} to {last}"
        if not paths:
            return f"{what} is held up by another read, by the cache's tables or in your own code"
        more = f" or {len(paths) - _MOST_NAMED} more files" if paths[_MOST_NAMED:] else ""
        return f"{what} is waiting for {' or '.join(paths[:_MOST_NAMED])}{more}"


_current = contextvars.ContextVar[Read]("read")


def current_read() -> Read:
    """Outside a read of steps, this is one that nobody looks at."""
    return _current.get(_UNWATCHED)


@contextlib.contextmanager
def awaiting(path: str) -> Iterator[None]:
    awaited = current_read().awaited
    awaited.append(path)
    try:
        yield
    finally:
        awaited.remove(path)


_UNWATCHED = Read(range(0))
