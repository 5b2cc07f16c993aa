"""Rides out a store's outage: how long to wait after each fault, and when to give up.

A run should survive a few minutes without its store, and the renewal of its login. But a refusal
should fail at once, and a revoked login within seconds.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import random
import time
import warnings
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxlm_data.errors import DataError, Forbidden, Unreachable
from jaxlm_data.io.remote.client import IN_FLIGHT, Client
from jaxlm_data.io.remote.faults import Fault, describe, retry_after, safe_cause
from jaxlm_data.io.traffic import awaiting, current_read

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds, which double in between
_QUIET = 1.0  # seconds of failure that are not worth a warning
_LOGIN_SECONDS = 10.0  # for a lapsed login to work again, or to be renewed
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

    def __init__(self, client: Client) -> None:
        self._client, self._slots = client, asyncio.Semaphore(IN_FLIGHT)
        self._failing, self._has_warned = 0, False
        self._renewing = asyncio.Lock()
        self._searches = self._renewals = 0  # for a newer login; and those that found one

    async def run(self, url: str, attempt: Callable[[], Awaitable[T]], limits: Limits) -> T:
        """Returns the first attempt that works. Time counts from when the first begins."""
        attempt = functools.partial(self._with_newest_login, _counted(attempt))
        async with self._slots:
            began = time.monotonic()
            first = min(limits.request_seconds, limits.retry_seconds or math.inf)
            try:
                with awaiting(url):
                    return await asyncio.wait_for(attempt(), first)
            except Exception as error:  # each client library has its own kinds
                fault = self._require_curable(url, error)
        self._failing += 1
        try:
            with awaiting(url):
                return await self._retry(url, attempt, limits, began, fault)
        finally:
            self._failing -= 1
            if not self._failing:  # the outage is over
                self._has_warned = False

    async def _with_newest_login(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeats an attempt that is refused, if there is a newer login than the one it used."""
        renewals = self._renewals
        try:
            return await attempt()
        except Exception as error:
            kind = self._client.judge(error)
            if kind not in (Fault.LAPSED, Fault.REFUSED):
                raise
            searches = self._searches
            async with self._renewing:  # requests that fail together share a search
                if (searches, renewals) == (self._searches, self._renewals):
                    self._searches += 1
                    with contextlib.suppress(Exception):  # the store's refusal is what we report
                        self._renewals += await self._client.renew_login(kind is Fault.LAPSED)
            if renewals == self._renewals:
                raise
        return await attempt()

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
        login_deadline = math.inf
        while True:
            now, asked = time.monotonic(), retry_after(fault)
            has_lapsed = self._client.judge(fault) is Fault.LAPSED
            if not has_lapsed:
                login_deadline = math.inf
            elif login_deadline == math.inf:
                patience = _LOGIN_SECONDS if self._client.login_may_return else 0
                login_deadline, longest = now + patience, _FIRST_PAUSE
            left = min(deadline, login_deadline) - now
            if asked + _FIRST_PAUSE / 10 >= left:
                end = _lapsed(url, fault) if has_lapsed else _given_up(url, fault, now - began)
                raise end from safe_cause(fault)
            pause = asked + min(longest, (left - asked) / 2) * _jitter.uniform(0.5, 1)
            if time.monotonic() + pause - began > _QUIET and not self._has_warned:
                self._has_warned = True
                most = min(limits.retry_seconds, _LOGIN_SECONDS if has_lapsed else math.inf)
                warnings.warn(
                    f"{url} cannot be read at {time.strftime('%X')} ({describe(fault)}). Trying "
                    f"again for up to {most:g} seconds.",
                    stacklevel=1,
                )
            await asyncio.sleep(pause)
            longest = min(2 * longest, _LONGEST_PAUSE)
            try:
                return await asyncio.wait_for(in_turn(), deadline - time.monotonic())
            except Exception as error:
                if time.monotonic() < deadline or not isinstance(error, TimeoutError):
                    fault = self._require_curable(url, error)

    def _require_curable(self, url: str, error: Exception) -> Exception:
        """Returns an error that a retry may cure, and raises for any other."""
        if isinstance(error, FileNotFoundError | DataError):
            raise error
        kind = self._client.judge(error)
        if kind is Fault.REFUSED:
            raise Forbidden(
                f"Access to {url} is refused ({describe(error)}). Check your credentials, and that "
                "a signed URL has not expired. Without permission to list, a store also refuses "
                "folders and what does not exist: check the name, or name the files."
            ) from safe_cause(error)
        if kind is Fault.PERMANENT:
            raise DataError(
                f"{url} could not be read ({describe(error)}). Check the URL and storage_options."
            ) from safe_cause(error)
        return error


def _counted(attempt: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    traffic, tries = current_read().traffic, itertools.count()

    def count_and_attempt() -> Awaitable[T]:
        is_retry = next(tries) > 0
        traffic.requests += 1
        traffic.retries += is_retry
        return attempt()

    return count_and_attempt


def _lapsed(url: str, fault: Exception) -> Unreachable:
    """It is not `Forbidden`, after which an opening would try other names, and wait for each."""
    return Unreachable(
        f"Access to {url} is refused, since the login is missing, expired or revoked "
        f"({describe(fault)}). Log in again or renew your credentials, then try again. A key or "
        "token in storage_options must be replaced there."
    )


def _given_up(url: str, fault: Exception, seconds: float) -> Unreachable:
    asked = retry_after(fault)
    wait = f", and the store asks for {asked:.0f} more" if asked else ""
    return Unreachable(
        f"{url} could not be read in {seconds:.0f} seconds ({describe(fault)}){wait}. Check the "
        "network, then try again. To wait longer, raise retry_seconds in storage_options."
    )
