"""The copy of a cache that lies in a bucket, from which each host fills the one on its own disk.

An entry is the object `<entry>.json`. It has the description, the small tables, and the hash of
each part of the large ones. A part is the object `<entry>/<its hash>`. The parts are written first,
so an entry that can be found is whole. Each is small enough for one request, which can be retried,
and hosts that race write the same bytes to the same names.

The bucket only saves time. If it is down, read-only or damaged, there is a warning, and the host
builds what it needs.
"""

import base64
import contextlib
import hashlib
import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm_data.arrays import Array
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, Forbidden, Unreachable
from jaxlm_data.io.files import file_at
from jaxlm_data.io.finding import StorageOptions, Systems
from jaxlm_data.io.remote.faults import describe
from jaxlm_data.io.remote.system import Remote
from jaxlm_data.lazy import cached_property
from jaxlm_data.lazy_table import Damaged, Table
from jaxlm_data.log import progress

_INLINE, _PART = 1 << 16, 1 << 23  # bytes of a table that lies in the record, and of a part
_AT_ONCE = 8  # parts in flight, and so in memory
_PATIENCE = 20  # seconds for a look at the bucket, since the local disk may have all that we need
_TRIES = 3  # of a read, which fails if a host that races writes the object again
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

Description = dict[str, Any]


class Bucket:
    """What this process knows of a cache's URL. One listing answers for all its entries."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self.url, self._options, self.began = url, options, time.monotonic()
        self._is_down = self._is_read_only = False
        self._descriptions: dict[str, list[Description]] = {}  # by kind
        self._lister = self._connect()

    def _connect(self, is_patient: bool = False) -> Remote:
        """Returns a system that remembers nothing of the bucket yet."""
        options = dict(self._options or {})
        if not is_patient and not os.environ.get("JAXLM_DATA_RETRY_SECONDS"):
            options.setdefault("retry_seconds", _PATIENCE)
        system = Systems(options)(self.url)
        assert isinstance(system, Remote)
        return system

    @cached_property
    def _listed(self) -> set[str]:
        """The entries that it was seen to have. Others may have come since."""
        with self._giving_up(), contextlib.suppress(Forbidden):
            (listing,) = self._lister.list_many([self.url])
            names = (entry.path.rpartition("/")[2] for entry in listing or ())
            return {name.removesuffix(".json") for name in names if name.endswith(".json")}
        return set()

    def lists(self, entry: str) -> bool:
        return entry in self._listed

    def has(self, entry: str) -> bool:
        """Asks the store, unless the entry was listed."""
        if not self.lists(entry) and not self._is_down:
            # Without permission to list, a store refuses what it does not have.
            with self._giving_up(), contextlib.suppress(Forbidden):
                if self._connect().stamp(f"{self.url}/{entry}.json"):
                    self._listed.add(entry)
        return self.lists(entry) and not self._is_down

    def fetch(self, entry: str, description: Description) -> Iterator[tuple[str, Array]]:
        """Yields the pieces that an entry was built from. Raises `Damaged` if it cannot."""
        with self._giving_up():
            try:
                record = self._record(entry)
                if record["description"] != description:
                    raise Damaged
                yield from self._pieces(f"{self.url}/{entry}", record["tables"])
                return
            except DataError:
                raise
            except (Damaged, *_MALFORMED):
                warnings.warn(
                    f"{self.url}/{entry} is damaged, so its tables are built again.", stacklevel=1
                )
        raise Damaged

    def _record(self, entry: str) -> dict[str, Any]:
        (text,) = self._read([f"{self.url}/{entry}.json"], self._lister)
        record = json.loads(text)
        if record.pop("digest") != digest(record):
            raise Damaged
        return record

    def _pieces(self, folder: str, tables: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
        system, total = self._connect(is_patient=True), sum(t["bytes"] for t in tables.values())
        if any(table["parts"] for table in tables.values()):
            with contextlib.suppress(Forbidden):
                system.list_many([folder])  # which saves a request for each part
        with progress(f"Fetching {folder}", total, "byte", leave=False) as work:
            for name, table in tables.items():
                if "/" in name:  # it will name a file
                    raise Damaged
                yield name, np.frombuffer(base64.b64decode(table["inline"]), table["dtype"])
                for first in range(0, len(table["parts"]), _AT_ONCE):
                    hashes = table["parts"][first : first + _AT_ONCE]
                    parts = self._read([f"{folder}/{each}" for each in hashes], system)
                    if list(map(_hash, parts)) != hashes:
                        raise Damaged
                    while parts:
                        work.update(len(parts[0]))
                        yield name, np.frombuffer(parts.pop(0), table["dtype"])

    def _read(self, urls: Sequence[str], system: Remote, tries: int = _TRIES) -> list[bytes]:
        """Reads whole objects. What `system` remembers of them may be outdated."""
        try:
            files = [file for url in urls if (file := file_at(system, url))]
            if len(files) < len(urls):
                raise Damaged
            return list(system.read_many([(file, 0, file.size) for file in files]))
        except (Damaged, DataError) as error:
            if tries == 1 or isinstance(error, Unreachable):
                raise
        return self._read(urls, self._connect(is_patient=True), tries - 1)

    def descriptions(self, kind: str) -> list[Description]:
        """Returns those of all the listed entries of a kind."""
        if kind not in self._descriptions:
            found = []
            for entry in sorted(self._listed):
                if entry.rpartition("-")[0] == kind and not self._is_down:
                    with contextlib.suppress(Damaged, *_MALFORMED), self._giving_up():
                        found.append(self._record(entry)["description"])
            self._descriptions[kind] = found
        return self._descriptions[kind]

    def upload(
        self, entry: str, description: Description, tables: Mapping[str, Table], replace: bool
    ) -> None:
        """Writes an entry that the bucket lacks. With `replace`, also one that it has."""
        if self._is_read_only or (self.has(entry) and not replace) or self._is_down:
            return
        folder, total = f"{self.url}/{entry}", sum(table.nbytes for table in tables.values())
        with progress(f"Uploading {folder}", total, "byte", leave=False) as work:
            try:
                facts = {name: self._upload_table(folder, t, work) for name, t in tables.items()}
                record = {"description": description, "tables": facts}
                text = json.dumps(record | {"digest": digest(record)}, indent=1)
                self._write({f"{folder}.json": text.encode()})
            except _NotWritten:
                work.label = None
                return
        self._listed.add(entry)
        self._descriptions.clear()

    def _upload_table(self, folder: str, table: Table, work: progress) -> dict[str, Any]:
        hashes: list[str] = []
        facts = {"dtype": table.dtype.str, "bytes": table.nbytes, "inline": "", "parts": hashes}
        if table.nbytes <= _INLINE:
            return facts | {"inline": base64.b64encode(table[:].tobytes()).decode()}
        starts = range(0, len(table), _PART // table.dtype.itemsize)
        for first in range(0, len(starts), _AT_ONCE):
            parts = [table[at : at + starts.step].tobytes() for at in starts[first:][:_AT_ONCE]]
            hashes += map(_hash, parts)
            self._write({f"{folder}/{h}": p for h, p in zip(hashes[first:], parts, strict=True)})
            work.update(sum(map(len, parts)))
        return facts

    def _write(self, objects: Mapping[str, bytes]) -> None:
        try:
            self._connect(is_patient=True).write_many(objects)
        except DataError as error:
            self._is_read_only, cause = True, error.__cause__
            warnings.warn(
                f"Cannot write to the cache {self.url} "
                f"({describe(cause) if isinstance(cause, Exception) else error}), so each host "
                "builds the tables that it lacks. Run plan with a login that may write there.",
                stacklevel=1,
            )
            raise _NotWritten from error

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        """Ends the block at a fault of the store, which is then left alone."""
        try:
            yield
        except DataError as error:
            if not self._is_down:
                self._is_down = True
                warnings.warn(
                    f"The cache {self.url} is not used for now, so this host builds the tables "
                    f"that it lacks. {error}",
                    stacklevel=1,
                )


class _NotWritten(Exception):
    """The store has not taken an object. A fault of the table itself must not pass for that."""


def _hash(part: bytes) -> str:
    return hashlib.sha256(part).hexdigest()[:32]
