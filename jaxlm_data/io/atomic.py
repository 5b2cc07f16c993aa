"""Writing to a folder that other hosts also write to, when any process may die at any moment.

`atomic` makes a file whole or absent, and `Turn` lets one process at a time change several.
"""

import contextlib
import json
import os
import secrets
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxlm_data.owners import has_ended, owned_name

_LONGEST_TURN = 60  # seconds. A file that stands for longer was left by a dead process.


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden name to write, which becomes `path` once it is safely on disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def sync(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n")


class Turn:
    """A lock for a few file operations, on file systems whose locks are absent or local to a host.

    A process makes a file in `folder`, which serves no other purpose, and then lists it. Of two
    that do so at once, at least one sees the other, and steps back. This needs only that a listing
    shows the files that were made before it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> "Turn":
        self._folder.mkdir(parents=True, exist_ok=True)
        first_seen: dict[str, float] = {}
        pause = 0.002
        while True:
            self._mine = self._announce()
            others = [n for n in os.listdir(self._folder) if n != self._mine.name and n[0] != "."]
            if not others:
                return self
            self._mine.unlink(missing_ok=True)
            for name in others:
                age = time.monotonic() - first_seen.setdefault(name, time.monotonic())
                if age > _LONGEST_TURN or has_ended(name):
                    (self._folder / name).unlink(missing_ok=True)
            time.sleep(pause * secrets.randbelow(1000) / 1000)
            pause = min(2 * pause, 2)

    def __exit__(self, *error: object) -> None:
        self._mine.unlink(missing_ok=True)

    def _announce(self) -> Path:
        path = self._folder / owned_name()
        path.touch()
        self._since = time.monotonic()
        return path

    def renew(self) -> None:
        """Call it between the steps of a turn. Raises `TimeoutError` if the turn has been lost."""
        if time.monotonic() - self._since < _LONGEST_TURN / 4:
            return
        old, self._mine = self._mine, self._announce()
        try:
            old.unlink()
        except FileNotFoundError:
            raise TimeoutError(f"this process stalled for over {_LONGEST_TURN} seconds") from None
