"""Ends the remote requests that are under way, so that a stalled store cannot hold the exit."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from jaxlm_data.errors import DataError

T = TypeVar("T")

_under_way: set[asyncio.Future[Any]] = set()


async def cancellable(work: Callable[[], Awaitable[T]]) -> T:
    task = asyncio.ensure_future(work())
    _under_way.add(task)
    try:
        return await task
    except asyncio.CancelledError:
        raise DataError("A request was cancelled, because the process is ending.") from None
    finally:
        _under_way.discard(task)


def cancel_requests() -> None:
    for task in _under_way.copy():
        task.get_loop().call_soon_threadsafe(task.cancel)
