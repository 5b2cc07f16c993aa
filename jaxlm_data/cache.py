"""The one cache: named arrays, built once from a description and memory-mapped afterwards.

An entry is a folder `<kind>-<hash of the description>`. It holds a file for each table, which
lazy_table.py describes, and `entry.json`, which has the description and each table's file and hash.

Hosts share the folder, perhaps without locks, and on NFS a host crashes if a file that it has
mapped is replaced or removed. So a table's file, once it has its name, is left alone for good, even
if it is damaged or outdated. Another takes another name. Only `entry.json` is ever replaced, and
nobody maps that. Any number of processes may thus build an entry at once, and die at any point.
"""

import contextlib
import fcntl
import functools
import hashlib
import itertools
import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.arrays import Array
from jaxlm_data.errors import DataError
from jaxlm_data.lazy_table import Content, Damaged, Table, TableFile, TableWriter
from jaxlm_data.log import LONG, progress, watched
from jaxlm_data.owners import has_ended, owned_name

VERSION = 2  # part of each entry's name, so that releases with other rules never share one
_SMALL, _QUICK = 1 << 20, 0.2  # bytes and seconds under which an optional entry is not stored
_ABANDONED = 86_400  # seconds after which another host's unfinished file is removed

Arrays = dict[str, Table]
Pieces = Iterable[tuple[str, Array]]
Folder = str | os.PathLike[str] | None


def digest(value: object) -> str:
    """Returns a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def json_piece(value: object, default: Callable[[Any], object] | None = None) -> Array:
    """Returns JSON as an array, since an entry holds only arrays. `default` is `json.dumps`'s."""
    return np.frombuffer(json.dumps(value, default=default).encode(), np.uint8)


def json_in(piece: Table) -> Any:
    return json.loads(piece[:].tobytes())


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
    current: Callable[[Arrays], bool] | None = None,
) -> Arrays:
    """Returns the read-only, rank-1 arrays that `build` gives, from the cache if they are there.

    A large one comes as a `LazyTable`, which keeps `build` to mend itself. So `build` should not
    refer to the object that keeps the result, but to a `bare_copy`: a circle would hold files open.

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
        if current is not None:  # a build could not mend what is outdated as well as damaged
            try:
                if (stored := _load(entry, description, _give_up)) is None or not current(stored):
                    return None
            except Damaged:
                return None
        return _load(entry, description, functools.partial(_mend, entry, description, build))

    if (arrays := load()) is not None:
        return arrays
    pieces, head, spent = None, [], 0.0
    if optional:
        with watched(lambda: f"Building {entry}", LONG) as trial:
            size, pieces = 0, iter(build())
            for name, piece in pieces:
                head.append((name, piece))
                size, spent = size + piece.nbytes, time.monotonic() - trial.began
                if size > _SMALL or spent > _QUICK:
                    break
            else:
                return _join(head)
    try:
        with _lock(entry):
            if (arrays := load()) is None:
                with progress(f"Building {entry}") as work:
                    work.began -= spent
                    _store(entry, description, itertools.chain(head, pieces or build()))
                arrays = load()
    except OSError as error:
        warnings.warn(
            f"Cannot write to the cache {root} ({error.strerror}), so results stay in memory and "
            "are rebuilt at each start. Pass cache= or set JAXLM_DATA_CACHE to a writable folder.",
            stacklevel=2,
        )
    if arrays is None:
        with progress(f"Building {entry.name} in memory"):
            return _join(build())
    return arrays


def find_like(
    description: dict[str, Any], apart_from: Collection[str], folder: Folder = None
) -> dict[str, Any] | None:
    """Returns the description of the newest entry that differs from one only in some keys."""

    def rest(full: dict[str, Any]) -> str:
        return digest({k: v for k, v in full.items() if k not in apart_from})

    root = default_folder() if folder is None else Path(folder)
    wanted, found = rest({**description, "cache_version": VERSION}), {}
    for record in root.glob(f"{description['kind']}-*/entry.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(record.read_bytes())["description"]
            if rest(stored) == wanted and _load(record.parent, stored, _give_up) is not None:
                found[record.stat().st_mtime_ns] = stored
    return found[max(found)] if found else None


@contextlib.contextmanager
def _lock(entry: Path) -> Iterator[None]:
    """Saves others the same work, where the file system has locks. Nothing depends on it."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with open(entry.with_suffix(".lock"), "a") as file:
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with progress(f"Waiting for another process's lock on {entry}"):
                    fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _join(pieces: Pieces) -> Arrays:
    parts: dict[str, list[Array]] = {}
    for name, piece in pieces:
        parts.setdefault(name, []).append(piece.ravel())
    arrays = {name: np.concatenate(p) if len(p) > 1 else p[0] for name, p in parts.items()}
    for array in arrays.values():
        array.flags.writeable = False
    return dict(arrays)


def _store(entry: Path, description: dict[str, Any], pieces: Pieces) -> None:
    entry.mkdir(exist_ok=True)
    for draft in entry.glob("*.tmp"):
        with contextlib.suppress(FileNotFoundError):
            if has_ended(draft.name) or time.time() - draft.stat().st_mtime > _ABANDONED:
                draft.unlink()
    owner = owned_name()
    try:
        with contextlib.ExitStack() as stack:
            writers: dict[str, TableWriter] = {}
            for name, piece in pieces:
                if name not in writers:
                    file = stack.enter_context(open(entry / f"{owner}.{name}.tmp", "wb"))
                    writers[name] = TableWriter(file, piece.dtype.str)
                writers[name].add(piece)
            contents = {name: writer.finish() for name, writer in writers.items()}
        arrays = {
            name: {"file": _publish(entry, owner, name, content).name, **content._asdict()}
            for name, content in contents.items()
        }
        record = {"description": description, "arrays": arrays, "digest": digest(arrays)}
        (entry / f"{owner}.entry.json.tmp").write_text(json.dumps(record, indent=1))
        (entry / f"{owner}.entry.json.tmp").replace(entry / "entry.json")
    finally:
        for draft in entry.glob(f"{owner}.*"):
            draft.unlink(missing_ok=True)


def _publish(entry: Path, owner: str, name: str, content: Content) -> Path:
    """Returns a lasting file with the content of a draft. It replaces none."""
    draft, usual = entry / f"{owner}.{name}.tmp", entry / f"{name}.bin"
    try:
        os.link(draft, usual)
    except OSError:  # the name is taken, or the file system has no hard links
        return _find_sound(entry, name, content) or draft.rename(entry / f"{name}.{owner}.bin")
    return usual


def _find_sound(entry: Path, name: str, content: Content) -> Path | None:
    for path in sorted(entry.glob(f"{name}.*bin")):
        with contextlib.suppress(OSError, Damaged):
            if TableFile(path, content, _give_up).is_sound():
                return path
    return None


def _load(
    entry: Path, description: dict[str, Any], mend: Callable[[TableFile], None]
) -> Arrays | None:
    """Returns an entry's arrays, or None if it is absent or is already seen to be damaged."""
    try:
        record = json.loads((entry / "entry.json").read_bytes())
        if record["description"] != description or record["digest"] != digest(record["arrays"]):
            return None
        return {
            name: TableFile(entry / facts.pop("file"), Content(**facts), mend).table()
            for name, facts in record["arrays"].items()
        }
    except (OSError, ValueError, KeyError, TypeError, Damaged):
        return None


def _give_up(file: TableFile) -> None:
    raise Damaged


def _mend(
    entry: Path, description: dict[str, Any], build: Callable[[], Pieces], file: TableFile
) -> None:
    """Moves a damaged table to a sound file, which it builds unless another process has."""
    damaged, name = file.path, file.path.name.partition(".")[0]

    def mend_in(folder: Path) -> None:
        with _lock(folder):
            if not (sound := _find_sound(folder, name, file.content)):
                with progress(f"Building {folder} again"):
                    _store(folder, description, build())
                sound = _find_sound(folder, name, file.content)
        if sound is None:
            raise DataError(
                f"{damaged} is damaged, and building it again gave another table. Either the files "
                "behind it have changed, or the disk is failing. Check both, and start again."
            )
        file.move_to(sound)

    try:
        try:
            mend_in(entry)
        except OSError:  # the cache may be read-only, or full
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as spare:
                mend_in(Path(spare, entry.name))
    except OSError as error:
        raise DataError(
            f"{damaged} is damaged, and a new one cannot be written ({error.strerror}). Pass "
            "cache= or set JAXLM_DATA_CACHE to another folder, and start again."
        ) from error
    warnings.warn(
        f"{damaged} was damaged, so the table was built again. Check its disk. You may delete "
        "that file once no run is using this cache.",
        stacklevel=1,
    )
