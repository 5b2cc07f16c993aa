"""Files as they were when opened, and the bounded set that is held open."""

import contextlib
import glob
import os
import resource
import stat
import threading
import uuid
import warnings
import weakref
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxlm_data.errors import DataError
from jaxlm_data.lazy import once
from jaxlm_data.mapping import map_file
from jaxlm_data.storage import tables as t

_MOST_HELD = 64  # and a quarter of `ulimit -n`. Other files are opened for each batch.
_MOST_MAPPED = 1 << 35  # bytes. Page tables cost 0.2% of this.

Stamp = tuple[int, Any]  # size; and modification time or ETag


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


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden name to write, which becomes `path` once it is safely on disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield temporary
        with open(temporary, "rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def abandon(stack: contextlib.ExitStack) -> None:
    """Unwinds as after an error, so that an unfinished `atomic` file is removed, not renamed."""
    with contextlib.suppress(OSError):
        stack.__exit__(InterruptedError, InterruptedError(), None)


class File(t.Keeper):
    """A file with the size and version that it must keep while we read it."""

    _held = _mapped = 0
    _budget = threading.RLock()

    def __init__(self, system: System, path: str, stamp: Stamp) -> None:
        self.system, self.path = system, path
        self.sample: int | None = None  # `take_sample` as it was; the store sets it
        self.size, self.version = stamp

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise truncated(self.path)
        return self.system.read_many([(self, offset, size)])[0] if size else b""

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
        """Raises unless this is still the same file, and reopens it if it is held."""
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
        if "record" in vars(self):
            self.record[t.FILE_MODIFIED] = self.version
            held = int(self.record[t.FILE_DESCRIPTOR])
            if held >= 0:
                with readable(self.path), open(self.path, "rb") as fresh:
                    if not os.path.sameopenfile(held, fresh.fileno()):
                        self.record[t.FILE_MAP] = 0
                        os.dup2(fresh.fileno(), held, inheritable=False)

    @once
    def record(self) -> Any:
        """This file for the compiled path. It is held open from now on, if there is room."""
        record = np.zeros(t.FILE_WIDTH, np.int64)
        record[t.FILE_DESCRIPTOR], record[t.FILE_SIZE] = -1, self.size
        if self.system.local:
            record[t.FILE_PATH] = self.keep(np.frombuffer(os.fsencode(self.path) + b"\0", np.uint8))
            record[t.FILE_MODIFIED] = self.version
            with File._budget, contextlib.suppress(OSError):  # a read will report what is wrong
                self._hold(record)
        return record

    def _hold(self, record: Any) -> None:
        if File._held >= min(_MOST_HELD, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4):
            return
        descriptor = record[t.FILE_DESCRIPTOR] = os.open(self.path, os.O_RDONLY)
        mapped = self.size if File._mapped + self.size <= _MOST_MAPPED else 0
        File._held, File._mapped = File._held + 1, File._mapped + mapped
        weakref.finalize(self, File._release, descriptor, mapped).atexit = False
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        if mapped:
            record[t.FILE_MAP] = self.keep(map_file(descriptor, mapped, scattered=True))

    @staticmethod
    def _release(descriptor: int, mapped: int) -> None:
        os.close(descriptor)
        with File._budget:
            File._held, File._mapped = File._held - 1, File._mapped - mapped
