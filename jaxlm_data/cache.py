"""The one cache: named arrays, built once from a description and memory-mapped afterwards.

An entry is a folder `<kind>-<hash of the description>`. It holds a file for each table, which
lazy_table.py describes, and `entry.json`, which has the description and each table's file and hash.

Hosts share the folder, perhaps without locks, and on NFS a host crashes if a file that it has
mapped is replaced or removed. So a table's file, once it has its name, is left alone for good, even
if it is damaged or outdated. Another takes another name. Only `entry.json` is ever replaced, and
nobody maps that. Any number of processes may thus build an entry at once, and die at any point.

A cache that is a URL has such a folder on each host, and bucket_cache.py copies entries both ways.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import json
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlm_data.arrays import Array
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.io.finding import StorageOptions, Systems
from jaxlm_data.lazy_table import Content, Damaged, Table, TableFile, TableWriter
from jaxlm_data.log import LONG, progress, watched
from jaxlm_data.owners import has_ended, owned_name
from jaxlm_data.urls import origin, public_name, without_cache

if TYPE_CHECKING:
    from jaxlm_data.bucket_cache import Bucket

VERSION = 2  # part of each entry's name, so that releases with other rules never share one
_SMALL, _QUICK = 1 << 20, 0.2  # bytes and seconds under which an optional entry is not stored
_ABANDONED = 86_400  # seconds after which another host's unfinished file is removed
_REMEMBERED = 300  # seconds for which a bucket's listing, or its outage, is taken to last

Arrays = dict[str, Table]
Pieces = Iterable[tuple[str, Array]]
Folder = str | os.PathLike[str] | None

# A cache is passed around by its URL alone, which unlike a login may be stored and shown.
_options: dict[str, StorageOptions] = {}
_buckets: dict[tuple[Path, str], Bucket] = {}


def json_piece(value: object, default: Callable[[Any], object] | None = None) -> Array:
    """Returns JSON as an array, since an entry holds only arrays. `default` is `json.dumps`'s."""
    return np.frombuffer(json.dumps(value, default=default).encode(), np.uint8)


def json_in(piece: Table) -> Any:
    return json.loads(piece[:].tobytes())


def cached_json(
    description: dict[str, Any] | None, find: Callable[[], object], folder: Folder, optional: bool
) -> Any:
    """As `cached`, for one value that JSON can hold."""

    def build() -> Pieces:
        yield "json", json_piece(find())

    return json_in(cached(description, build, folder, optional=optional)["json"])


def absolute(folder: Folder) -> str | None:
    """Fixes a user's `cache=`, so that other processes and a change of directory agree on it.

    None stays, and stands for the default folder of whichever host uses it.
    """
    name = os.environ.get("JAXLM_DATA_CACHE", "") if folder is None else os.fspath(folder)
    name = name.removeprefix("file://")
    if re.match(r"\w\w+:/[^/]", name):
        raise ValueError(
            f"The cache {name.partition(':')[0]}:/… lacks a slash, as a URL does that was made a "
            "Path. Give a string with both."
        )
    if "://" not in name:
        return None if folder is None else os.path.abspath(os.path.expanduser(name))
    if public_name(name) != name or not re.fullmatch(r"[\w+.-]+://[^*?]+", name):
        raise ValueError(
            f"The cache {public_name(name)} must be the plain URL of a folder, such as "
            "gs://bucket/cache, with no login, query or chain. Give a login in storage_options."
        )
    return name.rstrip("/")


def is_named(folder: Folder) -> bool:
    """Whether the user has chosen the cache, as one must who shares it with other hosts."""
    return folder is not None or bool(os.environ.get("JAXLM_DATA_CACHE"))


def local_folder(folder: Folder) -> Path:
    """Returns where this host keeps a cache's tables."""
    name = absolute(folder)
    if name is not None and "://" not in name:
        return Path(name)
    home = os.environ.get("JAXLM_DATA_CACHE", "").removeprefix("file://")
    if not home or "://" in home:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        home = os.path.join(base, "jaxlm_data")
    return Path(home) if name is None else Path(home, f"bucket-{digest(name)[:12]}")


def share_options(folder: str | None, systems: Systems, paths: Iterable[str]) -> None:
    """Has a corpus's storage options serve the cache too, where they can be meant for it."""
    if not folder or "://" not in folder:
        return
    protocol, homes = folder.partition("://")[0], {origin(p) for p in paths if "://" in p}
    caches = [home.partition("::")[0] for home in homes if "::" in home]
    options, homes = systems.store_options(*caches, protocol), set(map(without_cache, homes))
    if origin(folder) in homes or (options and not homes):
        _options[folder] = options
    elif options and all(home.startswith(f"{protocol}://") for home in homes):
        # A login opens other buckets too. But a web server's is not for another server to see.
        is_anonymous = options.get("anon") or options.get("token") == "anon"
        if not is_anonymous and protocol not in ("http", "https"):
            _options.setdefault(folder, options)


def _bucket_of(folder: Folder) -> Bucket | None:
    if (url := absolute(folder)) is None or "://" not in url:
        return None
    from jaxlm_data.bucket_cache import Bucket  # whose clients are slow to import

    key = local_folder(url), repr(_options.get(url, {}))
    if key not in _buckets or time.monotonic() - _buckets[key].began > _REMEMBERED:
        _buckets[key] = Bucket(url, _options.get(url))
    return _buckets[key]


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
    root, bucket = local_folder(folder), _bucket_of(folder)
    entry = root / f"{description['kind']}-{digest(description)}"

    def load() -> Arrays | None:
        if current is not None:  # a build could not mend what is outdated as well as damaged
            try:
                if (stored := _load(entry, description, _give_up)) is None or not current(stored):
                    return None
            except Damaged:
                return None
        mend = functools.partial(_mend, entry, description, build, bucket)
        return _load(entry, description, mend)

    if (arrays := load()) is not None:
        if bucket:
            bucket.upload(entry.name, description, arrays, replace=False)
        return arrays
    pieces, head, spent = None, [], 0.0
    if optional and not (bucket and bucket.lists(entry.name)):
        with watched(lambda: f"Building {entry}", LONG) as trial:
            size, pieces = 0, iter(build())
            for name, piece in pieces:
                head.append((name, piece))
                size, spent = size + piece.nbytes, time.monotonic() - trial.began
                if size > _SMALL or spent > _QUICK:
                    break
            else:
                return _join(head)
    is_built = was_in_bucket = False
    try:
        with _lock(entry):
            if (arrays := load()) is None and bucket and bucket.has(entry.name):
                was_in_bucket = True
                arrays = load() if _fetch(entry, description, bucket) else None
            if arrays is None:
                with progress(f"Building {entry}") as work:
                    work.began -= spent
                    _store(entry, description, itertools.chain(head, pieces or build()))
                arrays, is_built = load(), True
    except OSError as error:
        warnings.warn(
            f"Cannot write to the cache {root} ({error.strerror}), so results stay in memory and "
            f"are {'fetched' if bucket else 'rebuilt'} at each start. {_remedy(bucket)}",
            stacklevel=2,
        )
    if arrays is None and bucket and bucket.has(entry.name):
        with contextlib.suppress(Damaged):
            fetched = _join(bucket.fetch(entry.name, description))
            arrays = fetched if current is None or current(fetched) else None
    if arrays is None:
        with progress(f"Building {entry.name} in memory"):
            arrays, is_built = _join(build()), True
    if bucket and is_built:  # outside the lock, which mending a table would take again
        bucket.upload(entry.name, description, arrays, replace=was_in_bucket)
    return arrays


def _remedy(bucket: Bucket | None) -> str:
    variable = "JAXLM_DATA_CACHE"
    if not bucket:
        return f"Pass cache= or set {variable} to a writable folder."
    is_taken = "://" in os.environ.get(variable, "")
    return f"Set {'XDG_CACHE_HOME' if is_taken else variable} to a writable folder."


def _fetch(entry: Path, description: dict[str, Any], bucket: Bucket) -> bool:
    try:
        _store(entry, description, bucket.fetch(entry.name, description))
    except Damaged:
        return False
    return True


def find_like(
    description: dict[str, Any], apart_from: Collection[str], folder: Folder = None
) -> dict[str, Any] | None:
    """Returns the description of the newest entry that differs from one only in some keys."""

    def rest(full: dict[str, Any]) -> str:
        return digest({k: v for k, v in full.items() if k not in apart_from})

    wanted, found = rest({**description, "cache_version": VERSION}), {}
    for record in local_folder(folder).glob(f"{description['kind']}-*/entry.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(record.read_bytes())["description"]
            if rest(stored) == wanted and _load(record.parent, stored, _give_up) is not None:
                found[record.stat().st_mtime_ns] = stored
    if found:
        return found[max(found)]
    bucket = _bucket_of(folder)
    uploaded = bucket.descriptions(description["kind"]) if bucket else []
    return next((each for each in uploaded if rest(each) == wanted), None)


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
    entry: Path,
    description: dict[str, Any],
    build: Callable[[], Pieces],
    bucket: Bucket | None,
    file: TableFile,
) -> None:
    """Moves a damaged table to a sound file, which it makes unless another process has."""
    damaged, name = file.path, file.path.name.partition(".")[0]

    def mend_in(folder: Path) -> None:
        with _lock(folder):
            sound = _find_sound(folder, name, file.content)
            if not sound and bucket and bucket.has(entry.name):
                _fetch(folder, description, bucket)
                sound = _find_sound(folder, name, file.content)
            if not sound:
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
            f"{damaged} is damaged, and a new one cannot be written ({error.strerror}). "
            f"{_remedy(bucket)} Then start again."
        ) from error
    warnings.warn(
        f"{damaged} was damaged, so the table was built again. Check its disk. You may delete "
        "that file once no run is using this cache.",
        stacklevel=1,
    )
