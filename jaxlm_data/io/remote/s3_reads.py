"""Reads ranges from S3 without botocore's work for each request, which is four times the request's.

botocore has very many settings: endpoints, styles of address, regions, payers, keys for encryption.
None of them is interpreted here. botocore makes a bucket's first request, and that is the
*template* of the later ones, which differ only in the key, the range, the time and the signature.
They go through botocore's own connections, with its proxies and certificates.

A request becomes a template only if signing it here gives botocore's own signature, so any other
way of signing stays with botocore. And whatever comes back that is not plainly a range is handed to
botocore as the reply to its own request, for it to redirect, check or raise as it always does.
"""

import contextlib
import contextvars
import copy
import dataclasses
import hashlib
import hmac
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from jaxlm_data.io.remote.ranges import range_headers, read_range

Facts = dict[str, Any]

_AUTHORIZATION = re.compile(
    r"(AWS4-HMAC-SHA256 Credential=[^,]*/)\d{8}(/[^/]*/[^/]*/aws4_request), "
    r"SignedHeaders=([^,]*), Signature=\w*"
)


class _Template:
    """A request that botocore has made, and the keys with which it was signed, if any.

    Raises:
        ValueError: Requests for other objects cannot be made from it.
    """

    def __init__(self, request: Any, key: str, keys: Any) -> None:
        self._request, self.keys = request, keys
        address = urlsplit(request.url)
        if address.query or not address.path.endswith(f"/{quote(key)}"):
            raise ValueError("its URL is not a prefix and the key")
        self._origin = f"{address.scheme}://{address.netloc}"
        self._host = re.sub(r":(80|443)$", "", address.netloc)
        self._folder = address.path.removesuffix(quote(key))
        self._headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if not name.lower().startswith("amz-sdk-")  # which count the tries of that one request
        }
        self._is_signed = "authorization" in self._headers
        if self._is_signed:
            given = _AUTHORIZATION.fullmatch(self._headers["authorization"])
            if not (given and keys and "x-amz-date" in self._headers):
                raise ValueError("it is signed in another way")
            self._credential, self._scope, self._names = given.groups()
            if self._authorization(address.path, self._headers) != given[0]:
                raise ValueError("it is signed with other keys")

    def request(self, key: str, offset: int, size: int) -> Any:
        path, request = self._folder + quote(key), copy.copy(self._request)
        headers = self._headers | {"range": range_headers(offset, size)["Range"]}
        if self._is_signed:
            headers["x-amz-date"] = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            headers["authorization"] = self._authorization(path, headers)
        request.url, request.headers = self._origin + path, headers
        return request

    def _authorization(self, path: str, headers: Mapping[str, str]) -> str:
        """Signs a GET that has no query, by AWS's Signature Version 4."""
        known = {"host": self._host, **headers}
        lines = "".join(f"{name}:{known.get(name)}\n" for name in self._names.split(";"))
        canonical = f"GET\n{path}\n\n{lines}\n{self._names}\n{known.get('x-amz-content-sha256')}"
        now, digest = headers["x-amz-date"], hashlib.sha256(canonical.encode()).hexdigest()
        scope, signature = now[:8] + self._scope, f"AWS4{self.keys.secret_key}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"):
            signature = hmac.digest(signature, part.encode(), "sha256")
        return (
            f"{self._credential}{scope}, SignedHeaders={self._names}, Signature={signature.hex()}"
        )


@dataclasses.dataclass
class _Exchange:
    """One call of botocore's, which may make several requests.

    Attributes:
        outcome: The reply or the error that its first request is to get, without being sent.
        request: Its last request.
    """

    outcome: Any = None
    request: Any = None


_exchange = contextvars.ContextVar[_Exchange]("exchange")
_templates = weakref.WeakKeyDictionary[Any, dict[str, _Template]]()  # by client, and by bucket


def _before_send(request: Any, **_: object) -> Any:
    """botocore takes whatever this returns or raises for the outcome of sending the request."""
    exchange = _exchange.get(_Exchange())
    outcome, exchange.outcome, exchange.request = exchange.outcome, None, request
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


async def read(
    client: Any,
    bucket: str,
    key: str,
    url: str,
    offset: int,
    size: int,
    by_botocore: Callable[[], Awaitable[tuple[Facts, bytes]]],
) -> tuple[Facts, bytes]:
    """Returns what `by_botocore` would: the object's "ETag" and "Size", and some bytes."""
    try:
        login, connections = client._request_signer._credentials, client._endpoint.http_session
    except AttributeError:  # botocore has no public names for these, so a release may move them
        return await by_botocore()
    if client not in _templates:
        _templates[client] = {}
        client.meta.events.register("before-send.s3.GetObject", _before_send)
    keys = login and await login.get_frozen_credentials()  # which renews a role's in good time
    exchange, template = _Exchange(), _templates[client].get(bucket)
    if template and template.keys == keys:
        try:
            reply = await connections.send(template.request(key, offset, size))
        except Exception as error:
            exchange.outcome = error
        else:
            if _is_plain(reply.raw):
                try:
                    headers, body = reply.raw.headers, reply.raw.content
                    total, data = await read_range(url, offset, size, 206, headers, body)
                    return {"ETag": headers["etag"], "Size": total}, data
                finally:
                    reply.raw.close()
            exchange.outcome = reply
    token = _exchange.set(exchange)
    try:
        result = await by_botocore()
    finally:
        _exchange.reset(token)
        if hasattr(exchange.outcome, "raw"):  # a reply that botocore has not taken
            exchange.outcome.raw.close()
    _templates[client].pop(bucket, None)
    if exchange.request:  # unless a renewal of the login has given the call to a new client
        with contextlib.suppress(ValueError):
            _templates[client][bucket] = _Template(exchange.request, key, keys)
    return result


def _is_plain(reply: Any) -> bool:
    """Whether it is a range with a version, and has no checksum for botocore to verify."""
    has_checksum = any(name.lower().startswith("x-amz-checksum-") for name in reply.headers)
    return reply.status == 206 and "etag" in reply.headers and not has_checksum
