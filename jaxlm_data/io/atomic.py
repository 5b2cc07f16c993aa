"""Writing files so that they are whole or absent."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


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


def write_json(path: Path, value: object) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n")
