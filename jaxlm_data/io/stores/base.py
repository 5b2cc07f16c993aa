"""`Store`: any file system of fsspec's. Its subclasses know how to pin a read to one version."""

import asyncio
import datetime
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from jaxlm_data.errors import DataError, install_hint, optional
from jaxlm_data.io.files import Stamp

T = TypeVar("T")

IN_FLIGHT = 64  # requests at a time, for each store
_VERSIONS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime", "created")


class Listed(NamedTuple):
    url: str
    is_folder: bool
    stamp: Stamp | None = None


class Reply(NamedTuple):
    """Some bytes, with the stamp of the object that they came from, or None if it has gone."""

    stamp: Stamp | None
    data: bytes = b""


class Store:
    """A missing object raises `FileNotFoundError`, and one that is refused `PermissionError`.

    Attributes:
        pins: Whether a reply says which version it is from. Otherwise it repeats the stamp that was
            asked for, and the caller must ask again after reading.
    """

    pins = False

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        fsspec = optional("fsspec", "remote", f"Reading {protocol}:// URLs")
        uncached = {"use_listings_cache": False, "skip_instance_cache": True}
        try:
            self.system = fsspec.filesystem(protocol, **uncached | self.with_defaults(options))
        except (ImportError, ValueError) as error:
            hint = install_hint("remote")
            raise DataError(f"Cannot open {protocol}:// URLs: {error}. {hint}") from error
        self.protocol = protocol
        reads_ahead = type(self.system).cat_file is fsspec.AbstractFileSystem.cat_file
        self._reading = {"cache_type": "none"} if reads_ahead and not self.system.async_impl else {}

    def with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)

    def forget(self) -> None:
        """Drops what the file system has cached, so that a new opening sees the store as it is."""

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.system.async_impl:
            return await getattr(self.system, f"_{method}")(*args, **kwargs)
        return await in_thread(lambda: getattr(self.system, method)(*args, **kwargs))

    async def stamp(self, url: str) -> Stamp | None:
        """Returns None for a folder."""
        facts = await self.call("info", url)
        return self.stamp_of(facts) if facts["type"] == "file" else None

    async def list(self, folder: str) -> list[Listed] | None:
        """Returns None if there is no such folder."""
        listed = []
        for facts in await self.call("ls", folder, detail=True):
            name = facts["name"]
            url = name if "://" in name else f"{self.protocol}://{name.lstrip('/')}"
            is_file = facts["type"] == "file" and not url.endswith("/")
            if url == folder and is_file:
                return None
            listed.append(Listed(url, not is_file, self.stamp_of(facts) if is_file else None))
        return listed or None

    async def read(self, url: str, stamp: Stamp, offset: int, size: int) -> Reply:
        try:
            data = await self.call(
                "cat_file", url, start=offset, end=offset + size, **self._reading
            )
        except Exception:
            if (now := await self.stamp(url)) != stamp:  # a smaller object has taken its place
                return Reply(now)
            raise
        return Reply(stamp if len(data) == size else await self.stamp(url), data)

    def stamp_of(self, facts: Mapping[str, Any]) -> Stamp:
        key = next((key for key in _VERSIONS if facts.get(key)), None)
        version = key and facts[key]
        if key == "created" and isinstance(version, datetime.datetime):  # a listing has a number
            version = version.timestamp()
        return facts["size"], key and str(version)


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
