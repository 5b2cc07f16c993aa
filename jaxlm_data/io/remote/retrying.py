"""Rides out a store's outage: which faults to retry, how long to wait, and when to give up.

A run should survive a few minutes without its store, but fail at once on a wrong password. Each
client library reports faults in its own way, so they are judged by the HTTP status behind them.
"""

import asyncio
import email.utils
import math
import os
import random
import ssl
import time
import traceback
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxlm_data.errors import DataError, Forbidden, Unreachable
from jaxlm_data.io.remote.stores import IN_FLIGHT
from jaxlm_data.io.urls import redact

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds, which double in between
_QUIET = 1.0  # seconds of failure that are not worth a warning
_TRANSIENT_STATUSES = (408, 425, 429, 499)  # and those from 500 on
_PERMANENT = (ImportError, NotImplementedError, TypeError, ValueError, ssl.SSLCertVerificationError)
_jitter = random.SystemRandom()  # hosts that seed `random` alike must not retry in step


class Limits(NamedTuple):
    """Each is a key of `storage_options`, and a variable such as JAXLM_DATA_RETRY_SECONDS."""

    retry_seconds: float = 330.0  # for a request with all its tries; 0 makes one try
    request_seconds: float = 60.0  # for one try

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Limits":
        given = {}
        for name, usual in cls()._asdict().items():
            variable = f"JAXLM_DATA_{name.upper()}"
            value = options.get(name, os.environ.get(variable) or usual)
            try:
                given[name] = float(value)
            except (TypeError, ValueError):
                given[name] = math.nan
            if not (given[name] > 0 or (given[name] == 0 and name == "retry_seconds")):
                raise ValueError(
                    f"{name}, or {variable}, must be a time in seconds, not {value!r}."
                )
        return cls(**given)


class Retrier:
    """Limits the requests in flight to one store, and warns once for each of its outages."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._failing, self._has_warned = 0, False

    async def run(self, url: str, attempt: Callable[[], Awaitable[T]], limits: Limits) -> T:
        """Returns the first attempt that works. Time counts from when the first begins."""
        async with self._slots:
            began = time.monotonic()
            first = min(limits.request_seconds, limits.retry_seconds or math.inf)
            try:
                return await asyncio.wait_for(attempt(), first)
            except Exception as error:  # each client library has its own kinds
                fault = _require_transient(url, error)
        self._failing += 1
        try:
            return await self._retry(url, attempt, limits, began, fault)
        finally:
            self._failing -= 1
            if not self._failing:  # the outage is over
                self._has_warned = False

    async def _retry(
        self,
        url: str,
        attempt: Callable[[], Awaitable[T]],
        limits: Limits,
        began: float,
        fault: Exception,
    ) -> T:
        async def in_turn() -> T:
            async with self._slots:
                return await asyncio.wait_for(attempt(), limits.request_seconds)

        deadline, longest = began + limits.retry_seconds, _FIRST_PAUSE
        while True:
            left, asked = deadline - time.monotonic(), _retry_after(fault)
            if asked + _FIRST_PAUSE / 10 >= left:
                raise _given_up(url, fault, time.monotonic() - began, asked) from _safe_cause(fault)
            pause = asked + min(longest, (left - asked) / 2) * _jitter.uniform(0.5, 1)
            if time.monotonic() + pause - began > _QUIET and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{url} cannot be read at {time.strftime('%X')} ({_describe(fault)}). Trying "
                    f"again for up to {limits.retry_seconds:g} seconds.",
                    stacklevel=1,
                )
            await asyncio.sleep(pause)
            longest = min(2 * longest, _LONGEST_PAUSE)
            try:
                return await asyncio.wait_for(in_turn(), deadline - time.monotonic())
            except Exception as error:
                if time.monotonic() < deadline or not isinstance(error, TimeoutError):
                    fault = _require_transient(url, error)


def _require_transient(url: str, error: Exception) -> Exception:
    """Returns an error that a retry may cure, and raises for any other."""
    if isinstance(error, FileNotFoundError | DataError):
        raise error
    status, _ = _reply_in(error)
    has_no_login = any("Credential" in type(each).__name__ for each in _causes(error))
    if status in (401, 403, 407) or isinstance(error, PermissionError) or has_no_login:
        raise Forbidden(
            f"Access to {url} is refused ({_describe(error)}). Check your credentials, and that a "
            "signed URL has not expired. Without permission to list, a store also refuses folders "
            "and what does not exist: check the name, or name the files."
        ) from _safe_cause(error)
    is_rejected = status is not None and 300 <= status < 500 and status not in _TRANSIENT_STATUSES
    is_loop = type(error).__name__ == "TooManyRedirects"
    if is_rejected or is_loop or (status is None and isinstance(error, _PERMANENT)):
        raise DataError(
            f"{url} could not be read ({_describe(error)}). Check the URL and storage_options."
        ) from _safe_cause(error)
    return error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reply_in(error: Exception) -> tuple[int | None, Mapping[str, str]]:
    """Returns the HTTP status and headers behind an error of aiohttp, botocore, httpx or Azure."""
    for cause in _causes(error):
        response = getattr(cause, "response", cause)
        if isinstance(response, dict):
            facts = response.get("ResponseMetadata", {})
            return facts.get("HTTPStatusCode"), facts.get("HTTPHeaders", {})
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if isinstance(status, int):
            return status, getattr(response, "headers", None) or {}
    return None, {}


def _retry_after(error: Exception) -> float:
    """Returns the seconds that the store has asked us to wait."""
    asked = _reply_in(error)[1].get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    date = email.utils.parsedate_tz(asked)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else 0


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError) and not str(error):
        return "no answer in time"
    kind = "" if getattr(error, "status", None) else f"{type(error).__name__}: "
    return redact(f"{kind}{error}")


def _safe_cause(error: Exception) -> Exception | None:
    """Returns an error as the cause for a traceback, unless that would print a secret."""
    text = "".join(traceback.format_exception(error))
    return error if redact(text) == text else None


def _given_up(url: str, fault: Exception, seconds: float, asked: float) -> Unreachable:
    wait = f", and the store asks for {asked:.0f} more" if asked else ""
    return Unreachable(
        f"{url} could not be read in {seconds:.0f} seconds ({_describe(fault)}){wait}. Check the "
        "network, then try again. To wait longer, raise retry_seconds in storage_options."
    )
