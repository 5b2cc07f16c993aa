"""Web servers, and the range request that other stores share.

fsspec's own request would hide the status and the headers, and may download a whole object.
"""

import re
import urllib.request
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxlm_data.errors import DataError
from jaxlm_data.io.files import Stamp
from jaxlm_data.io.stores.base import Listed, Reply, Store
from jaxlm_data.io.urls import unsigned, without_query

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_EMPTY_INDEX = re.compile(rb"(?i)index of|directory listing|href=.\.\./|\A(\s|<[^>]*>)*\Z")
# On Google's servers, only the first stays the same when an object's metadata is updated.
_VERSIONS = ("x-goog-generation", "ETag", "Last-Modified")


class WebPage(OSError):
    """A server sent a page: a folder's index, or an error with the status of a success."""


class Web(Store):
    pins = True

    def with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, "client_kwargs": session_options(options.get("client_kwargs"))}

    async def get(self, url: str, headers: Mapping[str, str]) -> Any:
        """Begins a request. A signature covers the URL as it is spelled, so that is kept."""
        from yarl import URL

        options = {
            **self.system.kwargs,
            "headers": {**self.system.kwargs.get("headers", {}), **headers},
        }
        session = await self.system.set_session()
        is_signed = without_query(url) != url and url.isascii() and " " not in url
        return session.get(
            URL(url, encoded=True) if is_signed else self.system.encode_url(url), **options
        )

    async def stamp(self, url: str) -> Stamp | None:
        return None if "*" in unsigned(url) else (await self.read(url, (0, None), 0, 1)).stamp

    async def list(self, folder: str) -> list[Listed] | None:
        """An index page gives only names, and one without links must look like an index."""
        links = await self.call("ls", f"{folder}/", detail=True)
        listed = [Listed(link["name"], link["type"] != "file") for link in links]
        if not any(is_within(each.url, folder) for each in listed):
            async with await self.get(f"{folder}/", {}) as response:
                await check_status(response)
                if not _EMPTY_INDEX.search(await response.content.read(1 << 16)):
                    raise WebPage("the server sent a page that is no listing")
        return listed

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        async with await self.get(url, range_headers(offset, size)) as response:
            return await reply_of(response, url, offset)


def session_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """aiohttp ignores the environment's proxies unless it is told, which slows each request."""
    return {"trust_env": bool(urllib.request.getproxies()), **(given or {})}


def is_within(url: str, folder: str) -> bool:
    return url.rstrip("/") != folder and not url.rstrip("/").endswith(("/.", "/.."))


def range_headers(offset: int, size: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}


class Status(OSError):
    """A reply with the status of an error. Unlike aiohttp's, it does not show the signed URL."""

    def __init__(self, response: "ClientResponse", reason: str) -> None:
        super().__init__(f"HTTP {response.status}, {reason}")
        self.status, self.headers = response.status, response.headers


async def check_status(response: "ClientResponse") -> None:
    if response.status in (404, 410):
        raise FileNotFoundError
    if not response.ok:
        reason = response.reason or "with no reason"
        if response.content_type == "application/json":  # Google's says which permission is lacking
            reason = " ".join((await response.content.read(400)).decode(errors="replace").split())
        raise Status(response, reason)


async def reply_of(response: "ClientResponse", url: str, offset: int) -> Reply:
    version = next(filter(None, map(response.headers.get, _VERSIONS)), None)
    given, _, total = response.headers.get("Content-Range", "").partition("/")
    if response.status != 416:
        await check_status(response)
        if response.content_type == "text/html" or response.url.path.endswith("/"):
            raise WebPage("the server sent a web page, where it must send the file or 404")
    if response.status == 416 or response.content_length == 0:
        return Reply((int(total or 0), version))
    if response.status != 206 or not given.startswith(f"bytes {offset}-"):
        raise ignores_ranges(url)
    return Reply((int(total), version), await response.read())


def ignores_ranges(url: str) -> DataError:
    return DataError(
        f"The server of {unsigned(url)} ignores range requests, so a part of the file cannot be "
        "read. Use a server that honours them, or copy the files to a disk."
    )
