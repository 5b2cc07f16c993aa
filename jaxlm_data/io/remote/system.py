"""`Remote`: the `System` of an object store or a web server.

It turns blocking calls from many threads into concurrent requests on fsspec's event loop. Each is
retried (retrying.py) and checked against the version that was opened (client.py). A store may
refuse to say whether an object exists, and that must never pass for "it does not".
"""

import asyncio
import contextlib
import functools
import itertools
import os
import sys
import threading
import urllib.request
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, Forbidden, Unreachable, optional
from jaxlm_data.io.files import Entry, File, Stamp
from jaxlm_data.io.remote.client import Client, ListedObject, Page, Reply
from jaxlm_data.io.remote.ranges import refuse_encoded
from jaxlm_data.io.remote.retrying import Limits, Retrier
from jaxlm_data.io.remote.stores import S3, Gcs, Hub
from jaxlm_data.io.remote.web import Web, WebPage, is_within
from jaxlm_data.io.threads import HEADS, cancellable
from jaxlm_data.urls import Credentials, without_login

T = TypeVar("T")

_CLIENT_TYPES = {"http": Web, "https": Web, "gs": Gcs, "gcs": Gcs, "s3": S3, "s3a": S3, "hf": Hub}
_HEAD = 1 << 14  # bytes of a file that `HEADS` keeps


class Remote:
    """A store as one opening of files sees it. Those with equal settings share their connections.

    Args:
        credentials: The logins and queries of the URLs. More may be added later.
    """

    local = has_local_bytes = False
    _connections: ClassVar[dict[tuple[int, str], tuple[Client, Retrier]]] = {}

    def __init__(self, protocol: str, options: Mapping[str, Any], credentials: Credentials) -> None:
        fsspec = optional("fsspec", "remote", f"Reading {protocol}:// URLs")
        options = {**fsspec.config.conf.get(protocol, {}), **options}
        self._protocol, self._limits, self._credentials = protocol, Limits.of(options), credentials
        self._options = {key: value for key, value in options.items() if key not in Limits._fields}
        environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        proxies = urllib.request.getproxies()
        self._key = digest([protocol, repr(self._options), environment, proxies])
        self._stamps: dict[str, Stamp] = {}  # from listings, which saves a request a file
        self._seen: dict[str, ListedObject] = {}  # what the store last said of each object
        self._aliases: set[tuple[str, Stamp, Stamp]] = set()  # a file's stamp, and a reply's
        self._listed: dict[str, list[Entry]] = {}  # the listings that are known to be complete
        self._unlistable: set[str] = set()
        # What `look_ahead` was told of each path as a file, and as a folder.
        self._told_stamps: dict[str, Stamp | DataError | None] = {}
        self._told_listings: dict[str, Sequence[Entry] | DataError | None] = {}
        self._connection  # noqa: B018  (so that bad options fail here)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self._settings() == other._settings()

    def _settings(self) -> tuple[object, ...]:
        return self._key, self._limits, self._credentials

    @property
    def _connection(self) -> tuple[Client, Retrier]:
        """The client and the retrier of this process. Neither survives a fork."""
        key = os.getpid(), self._key
        if key not in self._connections:
            client = _CLIENT_TYPES.get(self._protocol, Client)(self._protocol, self._options)
            self._connections.setdefault(key, (client, Retrier(client)))
        return self._connections[key]

    @property
    def _client(self) -> Client:
        return self._connection[0]

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        from fsspec import asyn

        self._connection  # noqa: B018  (it cannot be made inside the event loop)
        return asyn.sync(asyn.get_loop(), cancellable, work, threading.current_thread())

    async def _retry(self, url: str, attempt: Callable[[], Awaitable[T]]) -> T | None:
        """Returns None if there is no such object."""
        try:
            return await self._connection[1].run(url, attempt, self._limits)
        except FileNotFoundError:
            return None

    def stamp(self, path: str, may_be_folder: bool = False) -> Stamp | None:
        stamp = self._find(path, may_be_folder)
        if stamp and not may_be_folder:  # before its compressed size is taken for a truncation
            self._refuse_encoded(path)
        return stamp

    def _refuse_encoded(self, path: str) -> None:
        if seen := self._seen.get(path):
            refuse_encoded(path, seen.encoding)

    def _find(self, path: str, may_be_folder: bool) -> Stamp | None:
        """A store that hides its list also refuses what is not there, so a refusal says nothing
        about whether a file exists. Only a listing can then show that it does not."""
        folder = path.rpartition("/")[0]
        if self._is_known(path):
            return self._stamps.get(path)
        if not may_be_folder and self._credentials.lacks_signature(path):
            raise Forbidden(
                f"{path} may exist, but the query of the URL beside it opens only that file. If it "
                "exists, add its own signed URL to the list of paths."
            )
        try:
            if path in self._told_stamps:
                return _unless_error(self._told_stamps[path])
            return self._run(functools.partial(self._stamp, path))
        except Forbidden:
            if (
                path in self._credentials.signed
                or not self._is_listed(folder)
                or path in self._stamps
            ):
                raise
            return None
        except DataError as error:
            if may_be_folder and isinstance(error.__cause__, WebPage):
                return None
            raise

    def _is_known(self, path: str) -> bool:
        """Whether a listing has shown that a file exists, or that it or its folder does not."""
        folder = path.rpartition("/")[0]
        if path in self._stamps or folder in self._listed:
            return True
        above = self._listed.get(folder.rpartition("/")[0])
        return above is not None and Entry(folder, True) not in above

    def look_ahead(self, paths: Iterable[str], folders: Iterable[str] = ()) -> None:
        if isinstance(self._client, Hub):  # where the first look at a file lists its whole folder
            return

        async def ask(path: str, how: Callable[[str], Awaitable[T]], told: dict[str, Any]) -> None:
            try:
                told[path] = await how(path)
            except Unreachable:
                raise
            except DataError as error:
                told[path] = error

        new = (path for path in dict.fromkeys(paths) if path not in self._told_stamps)
        new = (p for p in new if not (self._is_known(p) or self._credentials.lacks_signature(p)))
        questions: list[Any] = [(path, self._stamp, self._told_stamps) for path in new]
        questions += [(folder, self._list_once, self._told_listings) for folder in folders]
        if len(questions) > 1:
            self._run(lambda: _run_together(itertools.starmap(ask, questions)))

    def _is_listed(self, folder: str) -> bool:
        """Tries once to get a folder's complete listing."""
        if "://" in folder and folder not in self._unlistable and not isinstance(self._client, Web):
            with contextlib.suppress(Forbidden):
                self.list_many([folder])
        if folder not in self._listed:
            self._unlistable.add(folder)
        return folder in self._listed

    async def _stamp(self, path: str) -> Stamp | None:
        """Asks the store, whatever it has said before."""

        async def attempt() -> ListedObject:
            try:
                return await self._client.look_up(self._credentials.url_of(path))
            except WebPage as error:
                raise _not_a_file(path, error) from error

        found = await self._retry(path, attempt)
        if found is None or found.is_folder:
            return None
        if found.stamp is None:  # only a listing has it
            listing = await self._list(path.rpartition("/")[0]) or ()
            return self._stamps[path] if Entry(path, False) in listing else None
        self._seen[path] = found
        return found.stamp

    def checksums(self, path: str) -> Mapping[str, str]:
        return self._seen[path].checksums if path in self._seen else {}

    def list_many(self, folders: Sequence[str]) -> Sequence[Sequence[Entry] | None]:
        return self._run(lambda: _run_together(map(self._list_once, folders)))

    async def _list_once(self, folder: str) -> Sequence[Entry] | None:
        if folder in self._told_listings:
            return _unless_error(self._told_listings[folder])
        return self._listed[folder] if folder in self._listed else await self._list(folder)

    async def _list(self, folder: str) -> Sequence[Entry] | None:
        if "*" in folder or folder in self._stamps or folder in self._credentials.signed:
            return None
        if not (listing := await self._read_pages(folder)):
            return None
        entries: dict[str, Entry] = {}
        for found in listing:
            url = without_login(found.url)
            if is_within(url, folder):
                entries[url] = Entry(url.rstrip("/"), found.is_folder)
                if found.stamp:
                    self._stamps[url], self._seen[url] = found.stamp, found
        if not isinstance(self._client, Web):  # an index page need not be complete
            self._listed[folder] = list(entries.values())
        return list(entries.values())

    async def _read_pages(self, folder: str) -> list[ListedObject]:
        """Each page is a request of its own, with its own time limit and retries."""

        async def attempt(token: str | None) -> Page:
            try:
                return await self._client.list_page(self._credentials.url_of(folder), token)
            except WebPage as error:
                raise _not_a_file(folder, error) from error

        listing: list[ListedObject] = []
        tokens: list[str | None] = [None]
        while page := await self._retry(folder, functools.partial(attempt, tokens[-1])):
            listing += page.objects
            if not page.next:
                return listing
            if page.next in tokens:  # it would never end
                break
            tokens.append(page.next)
        if len(tokens) > 1:
            raise DataError(
                f"The listing of {folder} breaks off after {len(listing)} entries. Try again, or "
                "name the files."
            )
        return []

    def read_many(self, requests: Sequence[tuple[File, int, int]]) -> Sequence[bytes]:
        if (heads := HEADS.get()) is None:
            return self._fetch(requests)
        beyond = [(f, at, size) for f, at, size in requests if at + size > min(_HEAD, f.size)]
        new = {f.path: f for f, _, _ in set(requests) - set(beyond) if f.path not in heads}
        replies = self._fetch([*beyond, *((f, 0, min(_HEAD, f.size)) for f in new.values())])
        heads.update(zip(new, replies[len(beyond) :], strict=True))
        fetched = dict(zip(beyond, replies, strict=False))
        return [
            fetched.get((f, at, size)) or heads.get(f.path, b"")[at : at + size]
            for f, at, size in requests
        ]

    def _fetch(self, requests: Sequence[tuple[File, int, int]]) -> Sequence[bytes]:
        async def fetch_all() -> Sequence[bytes]:
            results = await _run_together(self._read_range(*request) for request in requests)
            if not self._client.replies_with_version:
                # Asked after reading, so that no new bytes can pass for old ones.
                await _run_together(map(self._check_unchanged, {file for file, _, _ in requests}))
            return results

        return self._run(fetch_all) if requests else []

    def write_many(self, objects: Mapping[str, bytes]) -> None:
        """Writes small objects by their URLs, each in place of any that is there."""

        async def write(url: str) -> None:
            async def attempt() -> bool:
                await self._client.write(url, objects[url])
                return True

            if not await self._retry(url, attempt):
                raise DataError("there is no such bucket")

        if isinstance(self._client, Web):
            raise Forbidden("a web server is only read")
        self._run(lambda: _run_together(map(write, objects)))

    async def _check_unchanged(self, file: File) -> None:
        if (now := await self._stamp(file.path)) != (file.size, file.version):
            raise file.changed(now)

    async def _read_range(self, file: File, offset: int, size: int) -> bytes:
        self._refuse_encoded(file.path)
        parts, stop = [], offset + size
        while offset < stop:  # a server may send only the start of a range
            parts.append(await self._read_some(file, offset, stop - offset))
            offset += len(parts[-1])
        return b"".join(parts)

    async def _read_some(self, file: File, offset: int, size: int) -> bytes:
        url, stamp = self._credentials.url_of(file.path), (file.size, file.version)

        async def attempt() -> Reply:
            reply = await self._client.read(url, stamp, offset, size)
            if reply.stamp == stamp and not reply.data:
                raise OSError(f"a short read, 0 of {size} bytes")
            return reply

        now, data = await self._retry(file.path, attempt) or Reply(None)
        if now == stamp:
            return data
        if not (now and self._client.has_aliases):
            raise file.changed(now)
        alias = file.path, stamp, now
        if alias not in self._aliases or not data:
            await self._check_unchanged(file)
            if now[0] != file.size or not data:
                raise file.changed(now)
            if now[1]:
                self._aliases.add(alias)
        return data


def _forget_loop() -> None:
    """A forked child has no thread to run fsspec's loop. Newer versions see to that themselves."""
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.loop[0] = asyn.iothread[0] = None


os.register_at_fork(after_in_child=_forget_loop)


def _unless_error(outcome: T | DataError) -> T:
    if isinstance(outcome, DataError):
        raise outcome
    return outcome


def _not_a_file(url: str, error: WebPage) -> DataError:
    return DataError(f"{url} could not be read: {error}. Check the URL and your access.")


async def _run_together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Runs jobs at once. The first to fail stops the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
