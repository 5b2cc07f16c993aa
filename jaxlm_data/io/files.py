"""Files that must not change while we read them, on a local disk or in a remote store.

A run reads its files for weeks, and one that is replaced meanwhile would silently give other tokens
for the same step. So a `File` holds the *stamp* (size and version) that it had when it was opened,
and each read is checked against that. A writer can set a local file's time back, so its change time
is watched too. But `chmod` and `ln` also move that, and a checksum of a sample of the bytes tells
them from a write. None of this is needed for a file of ours that has `Checksums`.

A `System` is where files live. `Local` is here, and the remote ones are in remote/.
"""

import contextlib
import errno
import hashlib
import io
import itertools
import os
import resource
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import numpy as np

from jaxlm_data import core
from jaxlm_data.errors import DataError
from jaxlm_data.lazy import cached_property
from jaxlm_data.urls import public_name

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


_CHUNK = 1 << 22  # bytes, enough to hide the latency of a request
_MOST_HELD = 4096  # descriptors, and a quarter of `ulimit -n`. Cached files can do without one.
PAGE, _MOST_PAGES = 1 << 16, 256  # bytes in each page of a `PagedStream`; and pages kept

_SPOTS, _SPOT = 8, 1 << 10  # the places that a sample takes, and the bytes at each
_SAMPLED_WHOLE = 2 * _SPOTS * _SPOT  # bytes up to which a sample covers all of a file
_GOLDEN = 0.6180339887  # spreads the spots so that they do not all meet one part of a row
_MORE_BYTES = (1 << 16, 1 << 18, 1 << 20, 1 << 22)  # read in turn, if the spots are mostly padding
_ENOUGH = 1 << 14  # bytes that are not padding

# Seconds before each new try after ESTALE, which an NFS server gives while it fails over.
STALE_PAUSES = (0, 0.1, 0.5, 1, 2, 4, 8, 15, 30)

T = TypeVar("T")
Stamp = tuple[int, int | str | None]  # size; and modification time or ETag


class Entry(NamedTuple):
    """A line of a folder's listing."""

    path: str
    is_folder: bool
    is_link: bool = False


class Checksums(NamedTuple):
    """Says where the checksums of a file's blocks are. checksums.py reads with them."""

    home: "File | None"  # the file that holds them, if that is another
    offset: int  # in that file
    size: int  # how many of the checked file's bytes they cover, from its start
    seed: int


class System(Protocol):
    """Where files live: `Local`, or `remote.Remote`."""

    local: bool
    has_local_bytes: bool  # whether a read comes from a local file or a local copy

    def stamp(self, path: str, may_be_folder: bool = False) -> Stamp | None:
        """Returns None if `path` is known not to be a file, and raises `Forbidden` if a store will
        not say. Unless it may be a folder, a web page raises too."""

    def look_ahead(self, paths: Iterable[str], folders: Iterable[str] = ()) -> None:
        """Asks a store at once what `stamp` will be asked of some paths in turn, and `list_many` of
        some folders. Those calls then give its answers, or raise its refusals."""

    def list_many(self, folders: Sequence[str]) -> Sequence[Sequence[Entry] | None]:
        """Returns all that is in each folder, or None for what is not a folder."""

    def read_many(self, requests: Sequence[tuple["File", int, int]]) -> Sequence[bytes]:
        """Returns the bytes of each (file, offset, size), in full."""

    def checksums(self, path: str) -> Mapping[str, str]:
        """Returns the whole file's "crc32c" or "sha256" in hexadecimal, if the store gave one with
        a stamp or a listing. It makes no request."""


class Local:
    local = has_local_bytes = True

    def stamp(self, path: str, may_be_folder: bool = False) -> Stamp | None:
        file = self.file_at(path)
        return (file.size, file.version) if file else None

    def file_at(self, path: str) -> "File | None":
        try:
            facts = _retry_if_stale(os.stat, path)
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):
                raise DataError(
                    f"{path} is a link to {os.readlink(path)}, which is missing. Restore that, or "
                    "remove the link."
                ) from None
            return None
        except OSError as error:
            raise _unreadable(path, error) from error
        if not stat.S_ISREG(facts.st_mode):
            return None
        file = File(self, path, (facts.st_size, facts.st_mtime_ns))
        file.status = facts
        return file

    def look_ahead(self, paths: Iterable[str], folders: Iterable[str] = ()) -> None:
        pass

    def list_many(self, folders: Sequence[str]) -> Sequence[Sequence[Entry] | None]:
        return [self._list(folder) for folder in folders]

    def _list(self, folder: str) -> Sequence[Entry] | None:
        try:
            return _retry_if_stale(_entries_of, folder)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise DataError(
                f"{folder} could not be listed: {error}. Check its permissions and its disk, or "
                "give paths that avoid it."
            ) from error

    def read_many(self, requests: Sequence[tuple["File", int, int]]) -> Sequence[bytes]:
        results = []
        for file, run in itertools.groupby(requests, lambda request: request[0]):
            try:
                results += _retry_if_stale(_read_ranges, file.path, [each[1:] for each in run])
            except OSError as error:
                raise _unreadable(file.path, error) from error
        return results

    def checksums(self, path: str) -> Mapping[str, str]:
        return {}


LOCAL = Local()


def _entries_of(folder: str) -> list[Entry]:
    with os.scandir(folder) as entries:
        return [Entry(entry.path, entry.is_dir(), entry.is_symlink()) for entry in entries]


def _read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    descriptor = os.open(path, os.O_RDONLY)  # in half the time of `open`
    try:
        results = [os.pread(descriptor, size, offset) for offset, size in ranges]
    finally:
        os.close(descriptor)
    if sum(map(len, results)) != sum(size for _, size in ranges):
        raise truncation_error(path)
    return results


def _retry_if_stale(call: Callable[..., T], *arguments: object) -> T:
    for pause in STALE_PAUSES:
        try:
            return call(*arguments)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return call(*arguments)


@contextlib.contextmanager
def naming_read_errors(path: str) -> Iterator[None]:
    """Turns an `OSError` in reading a local file into a `DataError` that names it."""
    try:
        yield
    except OSError as error:
        if "://" in path:
            raise DataError(
                f"{public_name(path)} is a URL, but this file must be local. Download it."
            ) from None
        raise _unreadable(path, error) from error


def _unreadable(path: str, error: OSError) -> DataError:
    reason = error.strerror or error
    return DataError(f"{path} could not be read: {reason}. Check the file and retry.")


def truncation_error(path: str) -> DataError:
    return DataError(f"{path} is truncated: it ends before its data does. Copy or write it again.")


class File:
    """A file with the size and version that it must keep while we read it."""

    def __init__(self, system: System, path: str, stamp: Stamp) -> None:
        self.system, self.path = system, path
        self.sample: int | None = None  # what `take_sample` gave when its corpus was opened
        self.checksums: Checksums | None = None
        self.last_resort = ""  # a remedy that ends each error about damage to it
        self.size, self.version = stamp

    def __fspath__(self) -> str:
        return self.path

    @cached_property
    def status(self) -> os.stat_result | None:
        """What the kernel knows of a local file."""
        try:
            return _retry_if_stale(os.stat, self.path) if self.system.local else None
        except OSError as error:
            raise _unreadable(self.path, error) from error

    @property
    def change_time(self) -> int | None:
        """Moves with every write, and cannot be set back as the modification time can."""
        return self.status.st_ctime_ns if self.status else None

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise truncation_error(self.path)
        data = self.system.read_many([(self, offset, size)])[0] if size else b""
        if self.sample is not None:  # it belongs to an open corpus
            self.refresh()
        return data

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))

    def chunks(self, size: int = _CHUNK) -> Iterator[bytes]:
        """Yields the whole file, `size` bytes at a time."""
        for offset in range(0, self.size, size):
            yield self.read(offset, min(size, self.size - offset))

    def digest(self, algorithm: str = "sha256") -> str:
        """Reads the whole file, and returns its hash in hexadecimal."""
        total = hashlib.new(algorithm, usedforsecurity=False)
        for chunk in self.chunks():
            total.update(chunk)
        return total.hexdigest()

    def take_sample(self) -> int:
        """Checksums a few spots, to tell later whether the file was rewritten.

        If they are mostly padding, it reads on from the start until it has seen real content.
        """

        def read(starts: list[int], size: int) -> bytes:
            return b"".join(self.system.read_many([(self, start, size) for start in starts]))

        if self.size <= _SAMPLED_WHOLE:
            return zlib.crc32(read([0], self.size)) if self.size else 0
        spots = read([int(i * _GOLDEN % 1 * (self.size - _SPOT)) for i in range(_SPOTS)], _SPOT)
        total = zlib.crc32(spots)
        if _count_varied(spots) > len(spots) * 3 // 4:
            return total
        at = varied = 0
        for size in _MORE_BYTES:
            data = read([at], min(size, self.size - at))
            total, at = zlib.crc32(data, total), at + len(data)
            varied += _count_varied(data)
            if at == self.size or varied >= _ENOUGH:
                break
        return total

    def watch(self, sample: int) -> None:
        """From now on, each read notices a change. `sample` is what `take_sample` gives now."""
        self.sample, _ = sample, self.status

    def content_key(self) -> list[object]:
        """Returns what the cache knows this file by, as it is now."""
        return [self.path, self.size, self.version, self.change_time, self.take_sample()]

    def changed(self, now: Stamp | None) -> DataError:
        """Returns the error for a file whose stamp is now another, or None if it has gone."""
        what = "was replaced"
        if now is None:
            what = "has gone"
        elif now[0] < self.size:
            what = f"was truncated from {self.size} to {now[0]} bytes"
        return DataError(
            f"{self.path} {what} after it was opened. Restore it, or start again on the new data."
            f"{self.last_resort}"
        )

    def refresh(self) -> None:
        """Raises if the file has changed since it was opened.

        If its sample is the same, a new change time is accepted, and so is a new modification time
        if the sample covers the whole file.
        """
        if not self.system.local:
            return  # each request is checked
        stamp = self.system.stamp(self.path)
        if stamp is None or stamp[0] != self.size:
            raise self.changed(stamp)
        now = File(self.system, self.path, stamp)
        is_touched = now.version != self.version
        if not self.checksums and (is_touched or now.change_time != self.change_time):
            if self.take_sample() != self.sample:
                raise self.changed(stamp)
            if is_touched and self.size > _SAMPLED_WHOLE:
                raise DataError(
                    f"{self.path} was touched or written to after it was opened, and may have been "
                    "edited. Open it again: a run can resume from its state if it was only touched."
                )
        self.version, self.status = now.version, now.status
        core.renew_file(self.handle, *self._times())

    def _times(self) -> tuple[int, int]:
        return int(self.version or 0), self.status.st_ctime_ns if self.status else 0

    @cached_property
    def handle(self) -> "core.File":
        """This local file, for the core."""
        most_held = min(_MOST_HELD, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        sums = self.checksums
        fields = (sums.home.handle if sums.home else None, *sums[1:]) if sums else None
        return core.open_file(os.fsencode(self.path), self.size, *self._times(), most_held, fields)


def _count_varied(data: bytes) -> int:
    """Counts the bytes outside runs of one value, of whatever width."""
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    return 8 * int(np.count_nonzero(words[1:] != words[:-1]))


def file_at(system: System, path: str, may_be_folder: bool = False) -> File | None:
    """Returns the file as it is now, or None if there is none."""
    if isinstance(system, Local):  # where one call gives its status too
        return system.file_at(path)
    stamp = system.stamp(path, may_be_folder)
    return None if stamp is None else File(system, path, stamp)


def require_file(system: System, path: str, remedy: str) -> File:
    """As `file_at`, but raises if there is no such file."""
    file = file_at(system, path)
    if file is None:
        raise DataError(f"{path} is missing. {remedy}")
    return file


class FileStream(io.RawIOBase):
    """A file object over a `File`, for libraries that want one. It fetches just what is asked."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer).cast("B")
        size = min(len(target), self._file.size - self._at)
        if size <= 0:
            return 0
        target[:size] = self._fetch(self._at, size)
        self._at += size
        return size

    def _fetch(self, offset: int, size: int) -> bytes:
        return self._file.read(offset, size)


class PagedStream(FileStream):
    """Fetches and keeps whole pages, for h5py, which asks for metadata in many small reads.

    Args:
        fetched: Some of the file's bytes, by the offsets at which they are likely to be read. Any
            at 0 are the whole first page.
    """

    def __init__(self, file: File, fetched: Mapping[int, bytes]) -> None:
        super().__init__(file)
        self._fetched = fetched
        self._pages = {0: fetched.get(0) or file.head(PAGE)}  # before h5py takes its global lock

    def _fetch(self, offset: int, size: int) -> bytes:
        if len(known := self._fetched.get(offset, b"")) >= size:
            return known[:size]
        number, inside = divmod(offset, PAGE)
        if inside + size > PAGE:
            return self._file.read(offset, size)
        if number not in self._pages:
            if len(self._pages) > _MOST_PAGES:
                self._pages.clear()
            start = number * PAGE
            self._pages[number] = self._file.read(start, min(PAGE, self._file.size - start))
        return self._pages[number][inside : inside + size]
