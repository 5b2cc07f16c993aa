"""File systems, and files as they were when opened."""

import contextlib
import glob
import os
import resource
import stat
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Protocol

from jaxlm_data import core
from jaxlm_data.errors import DataError
from jaxlm_data.lazy import cached_property

_MOST_HELD = 4096  # descriptors, and a quarter of `ulimit -n`. Cached files can do without one.

Stamp = tuple[int, int | str | None]  # size; and modification time or ETag


class System(Protocol):
    """Where files live: `Local`, or `remote.Remote`."""

    local: bool

    def stamp(self, path: str) -> Stamp | None:
        """Returns None if `path` is not a file."""

    def list(self, folder: str) -> Sequence[str] | None:
        """Returns the files in a folder, or None if it is not a folder."""

    def glob(self, pattern: str) -> Sequence[str]: ...

    def read_many(self, requests: Sequence[tuple["File", int, int]]) -> Sequence[bytes]:
        """Returns the bytes of each (file, offset, size), in full."""


class Local:
    local = True

    def stamp(self, path: str) -> Stamp | None:
        with readable(path):
            try:
                facts = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
        return (facts.st_size, facts.st_mtime_ns) if stat.S_ISREG(facts.st_mode) else None

    def list(self, folder: str) -> Sequence[str] | None:
        if not os.path.isdir(folder):
            return None
        with readable(folder), os.scandir(folder) as entries:
            return [entry.path for entry in entries if not entry.is_dir()]

    def glob(self, pattern: str) -> Sequence[str]:
        return glob.glob(pattern, recursive=True)

    def read_many(self, requests: Sequence[tuple["File", int, int]]) -> Sequence[bytes]:
        results = []
        for file, offset, size in requests:
            with readable(file.path), open(file.path, "rb", buffering=0) as handle:
                results.append(os.pread(handle.fileno(), size, offset))
            if len(results[-1]) != size:
                raise truncated(file.path)
        return results


LOCAL = Local()


@contextlib.contextmanager
def readable(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise DataError(f"{path} could not be read: {reason}. Check the file and retry.") from error


def truncated(path: str) -> DataError:
    return DataError(f"{path} is truncated: it ends before its data does. Copy or write it again.")


class File:
    """A file with the size and version that it must keep while we read it."""

    def __init__(self, system: System, path: str, stamp: Stamp) -> None:
        self.system, self.path = system, path
        self.sample: int | None = None  # `take_sample` as it was; the store sets it
        self.size, self.version = stamp

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise truncated(self.path)
        data = self.system.read_many([(self, offset, size)])[0] if size else b""
        if self.sample is not None:  # it belongs to an open corpus
            self.refresh()
        return data

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))

    def take_sample(self) -> int:
        """Checksums a few bytes, to tell later whether a file was only touched or rewritten."""
        spots = [(self, self.size * i // 3, min(256, self.size // 3)) for i in range(3)]
        return zlib.crc32(b"".join(self.system.read_many(spots)))

    def changed(self, now: Stamp | None) -> DataError:
        what = "was replaced"
        if now is None:
            what = "has gone"
        elif now[0] < self.size:
            what = f"was truncated from {self.size} to {now[0]} bytes"
        return DataError(
            f"{self.path} {what} after it was opened. Restore it, or start again on the new data."
        )

    def refresh(self) -> None:
        """Raises unless this is still the same file. One that was only touched is accepted."""
        if not self.system.local:
            return  # each request is checked
        now = self.system.stamp(self.path)
        if now is None or now[0] != self.size:
            raise self.changed(now)
        if now[1] != self.version:
            if self.take_sample() != self.sample:
                raise self.changed(now)
            warnings.warn(
                f"{self.path} was touched or written to after it was opened. Its size and a small "
                "sample are unchanged, so it is read on. If it was edited, start again.",
                stacklevel=2,
            )
        self.version = now[1]
        core.renew_file(self.handle, int(self.version or 0))

    @cached_property
    def handle(self) -> "core.File":
        """This local file, for the core."""
        most_held = min(_MOST_HELD, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        return core.open_file(os.fsencode(self.path), self.size, int(self.version or 0), most_held)


def file_at(system: System, path: str) -> File | None:
    stamp = system.stamp(path)
    return None if stamp is None else File(system, path, stamp)


def existing(system: System, path: str, remedy: str) -> File:
    file = file_at(system, path)
    if file is None:
        raise DataError(f"{path} is missing. {remedy}")
    return file
