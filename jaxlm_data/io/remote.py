"""Object stores and web servers, through fsspec: concurrent range requests, checked and retried."""

import asyncio
import functools
import io
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar

from jaxlm_data import cache
from jaxlm_data.errors import DataError, install_hint, optional
from jaxlm_data.io.cancel import cancellable
from jaxlm_data.io.files import Entry, File, Stamp

_CONCURRENCY = 64  # requests in flight for each store
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # seconds before each retry
_PATIENCE = 60  # seconds for one request
_VERSIONS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime", "created")
_EMPTY_INDEX = re.compile(rb"(?i)index of|directory listing|href=.\.\./|\A(\s|<[^>]*>)*\Z")


class _WebPage(OSError):
    """A server sent a page: a folder's index, or an error with the status of a success."""


class Remote:
    """One opening's view of a store. Views with the same settings share their connections."""

    local = False
    _clients: ClassVar[dict[tuple[int, str], tuple[Any, asyncio.Semaphore]]] = {}

    def __init__(self, protocol: str, options: Mapping[str, Any] | None) -> None:
        self.fsspec = optional("fsspec", "remote", f"Reading {protocol}:// URLs")
        self.protocol, self.web = protocol, protocol in ("http", "https")
        self.options = {**self.fsspec.config.conf.get(protocol, {}), **(options or {})}
        environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self._key = cache.digest([protocol, repr(self.options), environment])
        self._stamps: dict[str, Stamp] = {}  # from listings, which saves a request a file
        self._listed: set[str] = set()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self._key == other._key

    @property
    def _client(self) -> tuple[Any, asyncio.Semaphore]:
        """This process's file system, and its limit on requests. Neither survives a fork."""
        key = os.getpid(), self._key
        if key not in self._clients:
            options = {"use_listings_cache": False, "skip_instance_cache": True, **self.options}
            if self.protocol in ("s3", "s3a"):  # botocore would allow ten connections
                given = options.get("config_kwargs") or {}
                options["config_kwargs"] = {"max_pool_connections": _CONCURRENCY, **given}
            try:
                system = self.fsspec.filesystem(self.protocol, **options)
            except (ImportError, ValueError) as error:
                hint = install_hint("remote")
                raise DataError(f"Cannot open {self.protocol}:// URLs: {error}. {hint}") from error
            self._clients.setdefault(key, (system, asyncio.Semaphore(_CONCURRENCY)))
        return self._clients[key]

    def _run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        from fsspec import asyn

        self._client  # noqa: B018  (it cannot be made inside the event loop)
        return asyn.sync(asyn.get_loop(), cancellable, work)

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        system = self._client[0]
        if system.async_impl:
            return await getattr(system, f"_{method}")(*args, **kwargs)
        return await asyncio.to_thread(getattr(system, method), *args, **kwargs)

    async def _retried(self, url: str, attempt: Callable[[], Awaitable[Any]]) -> Any:
        """Returns the first attempt that works, or None if there is no such object."""
        for tries, pause in enumerate((*_PAUSES, None), 1):
            try:
                async with self._client[1]:
                    return await asyncio.wait_for(attempt(), _PATIENCE)
            except FileNotFoundError:
                return None
            except DataError:
                raise
            except Exception as error:  # each client library has its own kinds
                if pause is None or isinstance(error, PermissionError):
                    raise DataError(
                        f"{url} could not be read in {tries} tries ({type(error).__name__}: "
                        f"{error}). Check the network and your access, then try again."
                    ) from error
                await asyncio.sleep(pause)

    def stamp(self, path: str, may_be_folder: bool = False) -> Stamp | None:
        if path in self._stamps or path.rpartition("/")[0] in self._listed:
            return self._stamps.get(path)
        return self._run(functools.partial(self._stamp, path, may_be_folder))

    async def _stamp(self, path: str, may_be_folder: bool = False) -> Stamp | None:
        async def attempt() -> Stamp | None:
            if not self.web:
                facts = await self._call("info", path)
                return _stamp_of(facts) if facts["type"] == "file" else None
            try:
                return None if "*" in path else (await self._get(path, 0, 1))[0]
            except _WebPage:
                if may_be_folder:
                    return None
                raise

        return await self._retried(path, attempt)

    def list_many(self, folders: Sequence[str]) -> Sequence[Sequence[Entry] | None]:
        async def list_all() -> Sequence[Sequence[Entry] | None]:
            return await _all(self._retried(f, functools.partial(self._list, f)) for f in folders)

        return self._run(list_all)

    async def _list(self, folder: str) -> Sequence[Entry] | None:
        if "*" in folder or folder in self._stamps:
            return None
        listing = await self._call("ls", folder + "/" * self.web, detail=True)
        entries: dict[str, Entry] = {}
        for facts in listing:
            path, is_file = self._url(facts["name"]), facts["type"] == "file"
            if path == folder and is_file and not self.web:
                return None
            if path.rstrip("/") == folder or path.rstrip("/").endswith(("/.", "/..")):
                continue
            if is_file and not self.web:  # an index page gives only names
                self._stamps[path] = _stamp_of(facts)
            entries[path] = Entry(path.rstrip("/"), not is_file or path.endswith("/"))
        if self.web:
            if not entries:
                await self._check_is_index(folder)
        elif listing:
            self._listed.add(folder)
        else:
            return None
        return list(entries.values())

    async def _check_is_index(self, folder: str) -> None:
        """A page without links is an empty folder only if it looks like an index."""
        system = self._client[0]
        session = await system.set_session()
        async with session.get(system.encode_url(f"{folder}/"), **system.kwargs) as response:
            response.raise_for_status()
            if not _EMPTY_INDEX.search(await response.content.read(1 << 16)):
                raise _WebPage("the server sent a page that is no listing")

    def _url(self, name: str) -> str:
        return name if "://" in name else f"{self.protocol}://{name.lstrip('/')}"

    def read_many(self, requests: Sequence[tuple[File, int, int]]) -> Sequence[bytes]:
        async def fetch_all() -> Sequence[bytes]:
            results = await _all(self._range(*request) for request in requests)
            if not self.web:  # asked after reading, so that no new bytes can pass for old ones
                await _all(self._check(file) for file in {file for file, _, _ in requests})
            return results

        return self._run(fetch_all)

    async def _check(self, file: File) -> None:
        if (now := await self._stamp(file.path)) != (file.size, file.version):
            raise file.changed(now)

    async def _range(self, file: File, offset: int, size: int) -> bytes:
        async def attempt() -> bytes:
            if self.web:
                now, data = await self._get(file.path, offset, size)
                if now != (file.size, file.version):
                    raise file.changed(now)
            else:
                data = await self._cat(file, offset, size)
            if len(data) > size:
                raise _ignores_ranges(file.path)
            if len(data) < size:
                raise OSError(f"a short read, {len(data)} of {size} bytes")
            return data

        data = await self._retried(file.path, attempt)
        if data is None:
            raise file.changed(None)
        return data

    async def _cat(self, file: File, offset: int, size: int) -> bytes:
        data = b""
        try:
            data = await self._call("cat_file", file.path, start=offset, end=offset + size)
        finally:
            if len(data) != size:  # a smaller object may have taken its place
                facts = await self._call("info", file.path)
                if _stamp_of(facts) != (file.size, file.version):
                    raise file.changed(_stamp_of(facts))
        return data

    async def _get(self, url: str, offset: int, size: int) -> tuple[Stamp | None, bytes]:
        """One HTTP request. fsspec's own would hide the status, and download whole objects."""
        system = self._client[0]
        options = dict(system.kwargs)
        wanted = f"{offset}-{offset + size - 1}"
        headers = {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **headers}
        session = await system.set_session()
        async with session.get(system.encode_url(url), **options) as response:
            if response.status in (401, 403):
                raise PermissionError(f"HTTP {response.status}")
            if response.status in (404, 410):
                return None, b""
            if response.ok and (
                response.content_type == "text/html" or response.url.path.endswith("/")
            ):
                raise _WebPage("the server sent a web page, where it must send the file or 404")
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            given, _, total = response.headers.get("Content-Range", "").partition("/")
            if response.status == 416 or (response.ok and response.content_length == 0):
                return (int(total or 0), version), b""
            response.raise_for_status()
            if response.status != 206 or not given.startswith(f"bytes {offset}-"):
                raise _ignores_ranges(url)
            return (int(total), version), await response.read()


async def _all(jobs: Any) -> list[Any]:
    """Runs jobs at once. The first to fail stops the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _stamp_of(facts: Mapping[str, Any]) -> Stamp:
    return facts["size"], next((str(facts[key]) for key in _VERSIONS if facts.get(key)), None)


def _ignores_ranges(url: str) -> DataError:
    return DataError(
        f"The server of {url} ignores range requests, so a part of the file cannot be read. "
        "Use a server that honours them, or copy the files to a disk."
    )


class Reader(io.RawIOBase):
    """A remote file for h5py, which asks for metadata in many small reads."""

    _PAGE = 1 << 16

    def __init__(self, file: File) -> None:
        self.file, self.at = file, 0
        self._pages = {0: file.head(self._PAGE)}  # fetched before h5py takes its global lock

    def seek(self, offset: int, whence: int = 0) -> int:
        self.at = offset + (0, self.at, self.file.size)[whence]
        return self.at

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self.file.size - self.at))
        number, inside = divmod(self.at, self._PAGE)
        if inside + size > self._PAGE or not size:
            data = self.file.read(self.at, size) if size else b""
        else:
            if number not in self._pages:
                if len(self._pages) > 256:
                    self._pages.clear()
                start = number * self._PAGE
                self._pages[number] = self.file.read(start, min(self._PAGE, self.file.size - start))
            data = self._pages[number][inside : inside + size]
        memoryview(buffer).cast("B")[:size] = data
        self.at += size
        return size
