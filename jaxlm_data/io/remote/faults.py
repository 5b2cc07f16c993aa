"""What a failed request means, and how to say so without showing a secret.

Each client library reports faults in its own way, so they are judged by the HTTP status behind
them. A store that gives a status its own meaning overrides `Client.judge`.
"""

import email.utils
import enum
import re
import ssl
import time
import traceback
from collections.abc import Iterator, Mapping

from jaxlm_data.urls import redact

_PASSING_STATUSES = (408, 425, 429, 499)  # and those from 500 on, except for these:
_UNSUPPORTED_STATUSES = (501, 505)
_PERMANENT = (ImportError, NotImplementedError, TypeError, ValueError, ssl.SSLCertVerificationError)
# By name, since their libraries are optional.
_PERMANENT_NAMES = ("TooManyRedirects", "ParamValidationError")
_NO_LOGIN = re.compile(r"Credential|Token|RefreshError")


class Fault(enum.Enum):
    PASSING = enum.auto()  # a later try may work
    LAPSED = enum.auto()  # the login itself is missing, expired or revoked
    REFUSED = enum.auto()  # this request is not permitted, or the store will not say what exists
    PERMANENT = enum.auto()


def judge(error: Exception) -> Fault:
    status, _ = reply_in(error)
    if any(_NO_LOGIN.search(type(each).__name__) for each in causes(error)):
        return Fault.LAPSED
    if status in (401, 403, 407) or isinstance(error, PermissionError):
        return Fault.REFUSED
    if type(error).__name__ in _PERMANENT_NAMES:
        return Fault.PERMANENT
    if status is None:
        return Fault.PERMANENT if isinstance(error, _PERMANENT) else Fault.PASSING
    is_rejected = 300 <= status < 500 and status not in _PASSING_STATUSES
    return Fault.PERMANENT if is_rejected or status in _UNSUPPORTED_STATUSES else Fault.PASSING


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def reply_in(error: Exception) -> tuple[int | None, Mapping[str, str]]:
    """Returns the HTTP status and headers behind an error of aiohttp, botocore, httpx or Azure."""
    for cause in causes(error):
        response = getattr(cause, "response", cause)
        if isinstance(response, dict):
            facts = response.get("ResponseMetadata", {})
            return facts.get("HTTPStatusCode"), facts.get("HTTPHeaders", {})
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if isinstance(status, int):
            return status, getattr(response, "headers", None) or {}
    return None, {}


def retry_after(error: Exception) -> float:
    """Returns the seconds that the store has asked us to wait."""
    asked = reply_in(error)[1].get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    date = email.utils.parsedate_tz(asked)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else 0


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError) and not str(error):
        return "no answer in time"
    kind = "" if getattr(error, "status", None) else f"{type(error).__name__}: "
    return redact(" ".join(f"{kind}{error}".split()))


def safe_cause(error: Exception) -> Exception | None:
    """Returns an error as the cause for a traceback, unless that would print a secret."""
    text = "".join(traceback.format_exception(error))
    return error if redact(text) == text else None
