"""The client of a web server, and the reading of HTTP replies that GCS and the Hub share."""

import re
import urllib.request
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxlm_data.errors import DataError
from jaxlm_data.io.files import Stamp
from jaxlm_data.io.remote.client import Client, ListedObject, Page, Reply
from jaxlm_data.io.remote.ranges import range_headers, read_range
from jaxlm_data.urls import public_name, without_query

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_EMPTY_INDEX = re.compile(rb"(?i)index of|directory listing|href=.\.\./|\A(\s|<[^>]*>)*\Z")
# On Google's servers, only the first stays the same when an object's metadata is updated.
_VERSION_HEADERS = ("x-goog-generation", "ETag", "Last-Modified")


class WebPage(OSError):
    """A server sent a page: a folder's index, or an error with the status of a success."""


class Web(Client):
    """A web server. fsspec's own request may download a whole object to give a range of it."""

    replies_with_version = True

    def with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, "client_kwargs": session_options(options.get("client_kwargs"))}

    async def request(self, url: str, headers: Mapping[str, str], method: str = "GET") -> Any:
        """Begins a request. A signature covers the URL as it is spelled, so that is kept."""
        from yarl import URL

        options = {
            **self.system.kwargs,
            "headers": {**self.system.kwargs.get("headers", {}), **headers},
            "auto_decompress": "Range" not in headers,
        }
        session = await self.system.set_session()
        is_signed = without_query(url) != url and url.isascii() and " " not in url
        address = URL(url, encoded=True) if is_signed else self.system.encode_url(url)
        return session.request(method, address, **options)

    async def look_up(self, url: str) -> ListedObject:
        if "*" in public_name(url):
            return ListedObject(url, True)
        async with await self.request(url, range_headers(0, 1)) as response:
            size, _ = await read_reply(response, url, 0, 1)
        if size is None:
            size = 0 if response.status == 416 else await self._ask_size(url, _version(response))
        return ListedObject(url, False, (size, _version(response)))

    async def _ask_size(self, url: str, version: str | None) -> int:
        """A wrong size would cut the file short, so only a reply about that very file counts."""
        for method in ("HEAD", "GET"):  # a signature may allow only GET, whose body is left unread
            async with await self.request(url, {"Accept-Encoding": "identity"}, method) as response:
                is_plain = response.headers.get("Content-Encoding", "identity") == "identity"
                is_same = response.content_type != "text/html" and _version(response) == version
                if response.ok and is_plain and is_same and response.content_length:
                    return int(response.content_length)
                if method == "GET":
                    await check_status(response)
        raise DataError(
            f"The server of {public_name(url)} does not say how large the file is. Use a server "
            "that does, or copy the files to a disk."
        )

    async def list_page(self, folder: str, token: str | None) -> Page:
        """An index page gives only names, and one without links must look like an index."""
        links = await self.call("ls", f"{folder}/", detail=True)
        listed = [ListedObject(link["name"], link["type"] != "file") for link in links]
        if not any(is_within(each.url, folder) for each in listed):
            async with await self.request(f"{folder}/", {}) as response:
                await check_status(response)
                if not _EMPTY_INDEX.search(await response.content.read(1 << 16)):
                    raise WebPage("the server sent a page that is no listing")
        return Page([ListedObject(folder, True), *listed])

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        async with await self.request(url, range_headers(offset, size)) as response:
            total, data = await read_reply(response, url, offset, size)
        if response.status == 416:  # a smaller file has taken its place
            return Reply(await self.stamp(url))
        return Reply((stamp[0] if total is None else total, _version(response)), data)


def _version(response: "ClientResponse") -> str | None:
    return next(filter(None, map(response.headers.get, _VERSION_HEADERS)), None)


def session_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """aiohttp ignores the environment's proxies unless it is told, which slows each request."""
    return {"trust_env": bool(urllib.request.getproxies()), **(given or {})}


def is_within(url: str, folder: str) -> bool:
    """Whether a listed URL is an entry of a folder, and not the folder itself or its parent."""
    return url.rstrip("/") != folder and not url.rstrip("/").endswith(("/.", "/.."))


class _HttpError(OSError):
    """A reply with the status of an error. Unlike aiohttp's, it does not show the signed URL."""

    def __init__(self, response: "ClientResponse", reason: str) -> None:
        super().__init__(f"HTTP {response.status}, {reason}")
        self.status, self.headers = response.status, response.headers


async def check_status(response: "ClientResponse") -> None:
    if response.status in (404, 410):
        raise FileNotFoundError
    if response.status >= 300:
        reason = response.reason or "with no reason"
        # Google's body says which permission is lacking, or what is wrong with the login.
        if response.content_type == "application/json" or response.status == 401:
            text = " ".join((await response.content.read(400)).decode(errors="replace").split())
            reason = text if text and not text.startswith("<") else reason
        raise _HttpError(response, reason)


async def read_reply(
    response: "ClientResponse", url: str, offset: int, size: int
) -> tuple[int | None, bytes]:
    """As `read_range`, for a reply of any status. A range beyond the end gives no bytes."""
    if response.status == 416:
        total = response.headers.get("Content-Range", "").partition("/")[2]
        return int(total) if total.isdecimal() else None, b""
    await check_status(response)
    if response.content_type == "text/html" or response.url.path.endswith("/"):
        raise WebPage("the server sent a web page, where it must send the file or 404")
    return await read_range(url, offset, size, response.status, response.headers, response.content)
