"""Ends the remote requests that are under way, so that a stalled store cannot hold the exit."""

import asyncio
from collections.abc import Awaitable, Callable, Container
from threading import Thread
from typing import Any, TypeVar

from jaxlm_data.errors import DataError

T = TypeVar("T")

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
