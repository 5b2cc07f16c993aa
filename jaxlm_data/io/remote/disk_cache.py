"""URLs such as `simplecache::gs://…`, whose bytes are kept on a local disk once they are fetched.

fsspec's own caches would serve the old copy of a replaced object under its new stamp, and let one
thread read a copy that another is still writing.

Each block of an object is a file: its bytes, and then a checksum for each `core.CHECKED_BLOCK` of
them, so that a read checks little more than it uses. The checksums are seeded by the file's name,
so another block's content does not pass. A block that is damaged is fetched again.
"""

import atexit
import functools
import itertools
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxlm_data import core
from jaxlm_data.arrays import block_sums
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.io.atomic import atomic
from jaxlm_data.io.files import Entry, File, Stamp, System
from jaxlm_data.urls import Credentials

CACHES = ("simplecache", "filecache", "blockcache", "cached")
_BLOCK = 1 << 22  # bytes in each file of the cache
_AT_ONCE = 8  # blocks
_SUM = 4  # bytes in a checksum


class _Block(NamedTuple):
    """The copy at `path` of the `size` bytes of a file from `start` on."""

    file: File
    start: int
    size: int
    path: str

    @property
    def _seed(self) -> int:
        return core.crc32c(os.path.basename(self.path).encode(), 0)

    def write(self, data: bytes) -> None:
        with atomic(Path(self.path)) as temporary:
            temporary.write_bytes(data + block_sums(data, self._seed))

    def read(self, first: int, stop: int) -> bytes | None:
        """Returns some of the block's bytes, or None if they are missing or damaged."""
        unit = core.CHECKED_BLOCK
        low, high = first // unit, -(-stop // unit)
        size, sums_size = min(high * unit, self.size) - low * unit, _SUM * (high - low)
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, size, low * unit)
                sums = os.pread(descriptor, sums_size, self.size + _SUM * low)
            finally:
                os.close(descriptor)
        except OSError:  # if the disk is at fault, writing the block again will say so
            return None
        if (len(data), len(sums)) != (size, sums_size):
            return None
        is_sound = core.find_damage(data, self._seed, sums) < 0
        return data[first - low * unit : stop - low * unit] if is_sound else None


_Piece = tuple[_Block, int, int]  # with the first byte that is wanted of it, and the stop


class DiskCached:
    """A `System` that caches another, `inner`, for URLs that begin with `name` and two colons."""

    local, has_local_bytes = False, True

    def __init__(
        self, name: str, inner: System, options: Mapping[str, Any], credentials: Credentials
    ) -> None:
        self._prefix, self._inner, self._credentials = f"{name}::", inner, credentials
        storage = options.get("cache_storage", "TMP")
        storage = storage if isinstance(storage, str | os.PathLike) else storage[-1]
        self._folder = (
            _temporary_folder() if storage == "TMP" else Path(storage).expanduser().absolute()
        )

    def stamp(self, path: str, may_be_folder: bool = False) -> Stamp | None:
        return self._inner.stamp(path.removeprefix(self._prefix), may_be_folder)

    def look_ahead(self, paths: Iterable[str], folders: Iterable[str] = ()) -> None:
        inner = ([path.removeprefix(self._prefix) for path in some] for some in (paths, folders))
        self._inner.look_ahead(*inner)

    def list_many(self, folders: Sequence[str]) -> Sequence[Sequence[Entry] | None]:
        listings = self._inner.list_many([each.removeprefix(self._prefix) for each in folders])
        return [
            listing and [entry._replace(path=self._prefix + entry.path) for entry in listing]
            for listing in listings
        ]

    def checksums(self, path: str) -> Mapping[str, str]:
        return self._inner.checksums(path.removeprefix(self._prefix))

    def read_many(self, requests: Sequence[tuple[File, int, int]]) -> Sequence[bytes]:
        if any(file.version is None for file, _, _ in requests):
            warnings.warn(
                f"{self._prefix} keeps nothing from a server that gives no ETag or time, since an "
                "old copy could not be told from a new one. Download the files instead.",
                stacklevel=1,
            )
            return self._inner.read_many(
                [(self._in_inner(f), at, size) for f, at, size in requests]
            )
        stems = {file: self._stem(file) for file in {file for file, _, _ in requests}}
        cuts = [_cut(stems[file], file, offset, size) for file, offset, size in requests]
        found = self._read_pieces({piece for pieces in cuts for piece in pieces})
        return [b"".join(found[piece] for piece in pieces) for pieces in cuts]

    def _read_pieces(self, pieces: set[_Piece]) -> dict[_Piece, bytes]:
        found: dict[_Piece, bytes] = {}

        def read_kept(wanted: Iterable[_Piece]) -> dict[_Block, list[_Piece]]:
            """Returns the pieces that are still lacking."""
            lacking: dict[_Block, list[_Piece]] = {}
            for piece in wanted:
                block, first, stop = piece
                if block in lacking or (data := block.read(first, stop)) is None:
                    lacking.setdefault(block, []).append(piece)
                else:
                    found[piece] = data
            return lacking

        missing = list(read_kept(pieces).values())
        for at in range(0, len(missing), _AT_ONCE):
            # Other threads may have fetched these meanwhile.
            lacking = read_kept(itertools.chain(*missing[at : at + _AT_ONCE]))
            for block, data in zip(lacking, self._fetch(list(lacking)), strict=True):
                found.update({piece: data[piece[1] : piece[2]] for piece in lacking[block]})
        return found

    def _in_inner(self, file: File) -> File:
        return File(self._inner, file.path.removeprefix(self._prefix), (file.size, file.version))

    def _stem(self, file: File) -> str:
        """Returns how the paths of a file's blocks begin."""
        # A URL's query may be what picks the file.
        url = self._credentials.signed.get(file.path.removeprefix(self._prefix))
        return f"{self._folder}/{digest([url or file.path, file.size, file.version])}"

    def _fetch(self, blocks: list[_Block]) -> Sequence[bytes]:
        fetched = self._inner.read_many([(self._in_inner(b.file), b.start, b.size) for b in blocks])
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for block, data in zip(blocks, fetched, strict=True):
                block.write(data)
        except OSError as error:
            raise DataError(
                f"The cache in {self._folder} failed ({error}). Free some space, or give another "
                f"cache_storage, or leave out {self._prefix}."
            ) from error
        return fetched


def _cut(stem: str, file: File, offset: int, size: int) -> list[_Piece]:
    """Cuts a range where blocks end. A block without the suffix is an older one, with no sums."""
    pieces = []
    for start in range(offset - offset % _BLOCK, offset + size, _BLOCK):
        path = f"{stem}-{start // _BLOCK}.checked"
        block = _Block(file, start, min(_BLOCK, file.size - start), path)
        pieces.append((block, max(offset - start, 0), min(offset + size - start, block.size)))
    return pieces


@functools.cache
def _temporary_folder() -> Path:
    folder, process = tempfile.mkdtemp(prefix="jaxlm_data-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # and not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
