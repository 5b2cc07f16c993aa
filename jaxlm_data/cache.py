"""The one cache: named arrays, built once from a description and memory-mapped afterwards.

An entry is a folder `<kind>-<hash of the description>` that holds `entry.json` (the description,
and each array's type, size and checksum) and one raw file an array. Each file appears by a rename,
and the checksums tell whether they belong together, so any number of processes may build an entry
at once. Anything in the cache can be deleted at any time.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import time
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import Array
from jaxlm_data.owners import has_ended, owned_name

VERSION = 1
_SMALL, _QUICK = 1 << 20, 0.2  # bytes and seconds under which an optional entry is not stored
_ABANDONED = 86_400  # seconds after which another host's unfinished file is removed
_TRUSTED = 1 << 28  # a larger file is checksummed only if it was modified after it was written

Arrays = dict[str, Array]
Pieces = Iterable[tuple[str, Array]]
Folder = str | os.PathLike[str] | None


def digest(value: object) -> str:
    """Returns a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def json_piece(value: object, default: Callable[[Any], object] | None = None) -> Array:
    """Returns JSON as an array, since an entry holds only arrays. `default` is `json.dumps`'s."""
    return np.frombuffer(json.dumps(value, default=default).encode(), np.uint8)


def json_in(piece: Array) -> Any:
    return json.loads(piece.tobytes())


def default_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JAXLM_DATA_CACHE") or Path(base, "jaxlm_data"))


def absolute(folder: Folder) -> str | None:
    """Fixes a user's `cache=`, so that other processes and a change of directory agree on it."""
    if folder is not None and "://" in os.fspath(folder):
        raise ValueError("cache must be a folder of this machine, not a URL. Give a local one.")
    return None if folder is None else os.path.abspath(os.path.expanduser(folder))


def cached(
    description: dict[str, Any] | None,
    build: Callable[[], Pieces],
    folder: Folder = None,
    *,
    optional: bool = False,
    current: Callable[[Arrays], bool] = lambda arrays: True,
) -> Arrays:
    """Returns the read-only, rank-1 arrays that `build` gives, from the cache if they are there.

    Args:
        description: All that decides the result, with a "kind". None keeps it out of the cache.
        build: Yields (name, piece). Pieces of one name are joined on disk, not in memory.
        folder: The cache; by default the user's.
        optional: Stores the result only if it is large or slow to build.
        current: Says whether a stored result still holds, for inputs that only building reveals.
    """
    if description is None:
        return _join(build())
    description = json.loads(json.dumps({**description, "cache_version": VERSION}))
    root = default_folder() if folder is None else Path(folder)
    entry = root / f"{description['kind']}-{digest(description)}"

    def load() -> Arrays | None:
        arrays = _load(entry, description)
        return arrays if arrays is not None and current(arrays) else None

    if (arrays := load()) is not None:
        return arrays
    pieces, head = None, []
    if optional:
        began, size, pieces = time.monotonic(), 0, iter(build())
        for name, piece in pieces:
            head.append((name, piece))
            size += piece.nbytes
            if size > _SMALL or time.monotonic() - began > _QUICK:
                break
        else:
            return _join(head)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _lock(entry.with_suffix(".lock")):
            if (arrays := load()) is None:
                _store(entry, description, itertools.chain(head, pieces or build()))
                arrays = load()
    except OSError as error:
        warnings.warn(
            f"Cannot write to the cache {root} ({error.strerror}), so results stay in memory and "
            "are rebuilt at each start. Pass cache= or set JAXLM_DATA_CACHE to a writable folder.",
            stacklevel=2,
        )
    return _join(build()) if arrays is None else arrays


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Saves others the same work, where the file system has locks. Nothing depends on it."""
    with open(path, "a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _join(pieces: Pieces) -> Arrays:
    parts: dict[str, list[Array]] = {}
    for name, piece in pieces:
        parts.setdefault(name, []).append(piece.ravel())
    arrays = {name: np.concatenate(p) if len(p) > 1 else p[0] for name, p in parts.items()}
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def _store(entry: Path, description: dict[str, Any], pieces: Pieces) -> None:
    entry.mkdir(exist_ok=True)
    for draft in entry.glob("*.tmp"):
        with contextlib.suppress(FileNotFoundError):
            if has_ended(draft.name) or time.time() - draft.stat().st_mtime > _ABANDONED:
                draft.unlink()
    owner = owned_name()
    try:
        arrays: dict[str, dict[str, Any]] = {}
        with contextlib.ExitStack() as stack:
            files = {}
            for name, piece in pieces:
                if name not in files:
                    files[name] = stack.enter_context(open(entry / f"{owner}.{name}.bin.tmp", "wb"))
                    arrays[name] = {"dtype": piece.dtype.str, "bytes": 0, "crc32": 0}
                facts = arrays[name]
                data = np.ascontiguousarray(piece, facts["dtype"]).ravel().data
                facts["bytes"] += files[name].write(data)
                facts["crc32"] = zlib.crc32(data, facts["crc32"])
            for name, file in files.items():
                file.flush()
                if arrays[name]["bytes"] > _TRUSTED:
                    os.fsync(file.fileno())
        for name, facts in arrays.items():
            facts["modified"] = (entry / f"{owner}.{name}.bin.tmp").stat().st_mtime_ns
        record = {"description": description, "arrays": arrays, "digest": digest(arrays)}
        (entry / f"{owner}.entry.json.tmp").write_text(json.dumps(record, indent=1))
        for name in [*(f"{name}.bin" for name in arrays), "entry.json"]:
            (entry / f"{owner}.{name}.tmp").replace(entry / name)
    finally:
        for draft in entry.glob(f"{owner}.*"):
            draft.unlink(missing_ok=True)


def _load(entry: Path, description: dict[str, Any]) -> Arrays | None:
    """Returns an entry's arrays, or None if it is absent or damaged in any way."""
    try:
        record = json.loads((entry / "entry.json").read_bytes())
        if record["description"] != description or record["digest"] != digest(record["arrays"]):
            return None
        arrays = {}
        for name, facts in record["arrays"].items():
            with open(entry / f"{name}.bin", "rb") as file:
                stat = os.fstat(file.fileno())
                if stat.st_size != facts["bytes"]:
                    return None
                data = core.Mapping(file.fileno(), stat.st_size) if stat.st_size else b""
            trusted = stat.st_size > _TRUSTED and stat.st_mtime_ns == facts["modified"]
            if not trusted and zlib.crc32(data) != facts["crc32"]:
                return None
            arrays[name] = np.frombuffer(data, facts["dtype"])
        return arrays
    except (OSError, ValueError, KeyError, TypeError):
        return None
