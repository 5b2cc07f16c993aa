"""`Client`: one request to a store, for an object's stamp, a page of a listing, or some bytes.

An object may be replaced during a run, so each reply must say which version it came from. fsspec
hides that, hides the status that decides whether to retry, and fetches all the pages of a listing
in one call. So for the stores that we know, a subclass in stores.py or web.py makes the request
itself, with fsspec's credentials. `Client` itself serves any other file system.
"""

import asyncio
import datetime
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from jaxlm_data.errors import DataError, install_hint, optional
from jaxlm_data.io.files import Stamp
from jaxlm_data.io.remote import faults

T = TypeVar("T")

IN_FLIGHT = 64  # requests at a time, for each store
_VERSIONS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime", "created")


class ListedObject(NamedTuple):
    url: str
    is_folder: bool
    stamp: Stamp | None = None
    checksums: Mapping[str, str] = {}  # as `System.checksums` gives them
    encoding: str = ""  # its Content-Encoding


class Page(NamedTuple):
    """A part of a listing, with the token that asks for the next part, if there is one."""

    objects: list[ListedObject]
    next: str | None = None


class Reply(NamedTuple):
    """Some bytes, with the stamp of the object that they came from, or None if it has gone."""

    stamp: Stamp | None
    data: bytes = b""


class Client:
    """Makes single requests, without retries, to any file system of fsspec's.

    A missing object raises `FileNotFoundError`, and `judge` says what any other error means.

    Attributes:
        replies_with_version: Whether a reply says which version it is from. Otherwise it repeats
            the stamp that was asked for, and the caller must ask again after reading.
        has_aliases: Whether a reply may call a version by another name than a listing does.
        login_may_return: Whether a login that has lapsed is worth a short wait.
    """

    replies_with_version = has_aliases = login_may_return = False

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        fsspec = optional("fsspec", "remote", f"Reading {protocol}:// URLs")
        self.protocol, self._options = protocol, options
        try:
            self.system = self.connect()
        except (ImportError, ValueError) as error:
            hint = install_hint("remote")
            raise DataError(f"Cannot open {protocol}:// URLs: {error}. {hint}") from error
        reads_ahead = type(self.system).cat_file is fsspec.AbstractFileSystem.cat_file
        self._reading = {"cache_type": "none"} if reads_ahead and not self.system.async_impl else {}

    def connect(self) -> Any:
        """Returns a new file system. It cannot be made inside the event loop."""
        import fsspec

        uncached = {"use_listings_cache": False, "skip_instance_cache": True}
        return fsspec.filesystem(self.protocol, **uncached | self.with_defaults(self._options))

    def with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)

    def judge(self, error: Exception) -> faults.Fault:
        return faults.judge(error)

    async def renew_login(self, has_lapsed: bool) -> bool:
        """Looks for a newer login after a refusal, and returns whether there is one to try."""
        return False

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.system.async_impl:
            return await getattr(self.system, f"_{method}")(*args, **kwargs)
        return await in_thread(lambda: getattr(self.system, method)(*args, **kwargs))

    async def look_up(self, url: str) -> ListedObject:
        """Gives a file no stamp if only its folder's listing has that."""
        return self.object_of(url, await self.call("info", url))

    async def stamp(self, url: str) -> Stamp | None:
        """Returns None for a folder."""
        return (await self.look_up(url)).stamp

    async def list_page(self, folder: str, token: str | None) -> Page:
        """A folder that has no entries, not even one for itself, is taken not to exist."""
        listed = []
        for facts in await self.call("ls", folder, detail=True):
            name = facts["name"]
            url = name if "://" in name else f"{self.protocol}://{name.lstrip('/')}"
            listed.append(self.object_of(url, facts))
            if url == folder and not listed[-1].is_folder:
                return Page([])
        return Page(listed)

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        """The reply may hold only the first of the bytes."""
        try:
            data = await self.call(
                "cat_file", url, start=offset, end=offset + size, **self._reading
            )
        except Exception:
            if (now := await self.stamp(url)) != stamp:  # a smaller object has taken its place
                return Reply(now)
            raise
        if len(data) > size:
            raise ValueError(f"{len(data)} bytes came for a range of {size}")
        return Reply(stamp if len(data) == size else await self.stamp(url), data)

    async def write(self, url: str, data: bytes) -> None:
        if not self.system.async_impl:  # it may have real folders, as SFTP does
            await self.call("makedirs", url.rpartition("/")[0], exist_ok=True)
        await self.call("pipe_file", url, data)

    def object_of(self, url: str, facts: Mapping[str, Any]) -> ListedObject:
        if facts["type"] != "file" or url.endswith("/"):
            return ListedObject(url, True)
        key = next((key for key in _VERSIONS if facts.get(key)), None)
        version = key and facts[key]
        if key == "created" and isinstance(version, datetime.datetime):  # a listing has a number
            version = version.timestamp()
        return ListedObject(url, False, (facts["size"], key and str(version)))


async def in_thread(work: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, whose few threads would limit requests, and hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="jaxlm_data request", daemon=True).start()
    return await asyncio.wrap_future(future)
