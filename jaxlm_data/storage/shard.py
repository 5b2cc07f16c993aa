"""What a format reports about a file, and what it is given to find that out.

A format is a module in this folder, which `discover.format_of` names, with:

    inspect(file, probe) -> Shard            from metadata alone, where the format allows
    document_ends(shard, files) -> arrays    if its shards can have `documents`
    read(array, spans) -> arrays             if its arrays can have the LIBRARY codec
    Writer                                   if we write it
"""

import dataclasses
import importlib
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints
from jaxlm_data.errors import DataError
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.files import File, truncated

VERSION = 1  # of the shards that we write


def module_of(format: str) -> ModuleType:
    return importlib.import_module(f"jaxlm_data.storage.{format}")


@dataclasses.dataclass
class Array:
    """An integer array in a file, read as if flattened."""

    path: str
    dtype: str
    shape: Sequence[int]
    codec: int = t.RAW
    reader: str = ""  # the format whose `read` serves the LIBRARY codec
    name: str = ""  # the dataset or feature
    unit: int = 0  # elements that have to be decoded together
    needs: Sequence[str] = ()  # other files that its values come from
    hints: dict[str, Any] = dataclasses.field(default_factory=dict)  # for `read`
    # (first element, offset, size) of each block. The store takes these over, and binds `files`.
    blocks: Any = dataclasses.field(default=None, repr=False)
    files: Any = dataclasses.field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, offset: int) -> "Array":
        """Says that the array is one block, from `offset` on."""
        self.blocks = np.array([[0, offset, self.size * np.dtype(self.dtype).itemsize]], np.int64)
        return self

    def check_blocks(self, file_size: int) -> None:
        """Compiled code trusts the blocks, so they must cover the array and lie in the file."""
        if self.codec == t.LIBRARY or not self.size:
            return
        first, offset, size = self.blocks.T
        counts = np.diff(first, append=self.size)
        fits = counts * np.dtype(self.dtype).itemsize <= size if self.codec == t.RAW else size > 0
        if self.codec in (t.GZIP, t.SHUFFLED_GZIP):
            fits &= counts <= self.unit
        if first[0] or not (fits & (counts >= 0) & (offset >= 0)).all():
            raise DataError(f"{self.path} or its index is damaged: they disagree. Restore both.")
        if (size > file_size - offset).any():
            raise truncated(self.path)

    def read(self, spans: list[tuple[int, int]]) -> list[NDArray[Any]]:
        """Reads through the format's library, which would give zeros for a file that has gone."""
        try:
            return module_of(self.reader).read(self, spans)
        finally:
            for path in (self.path, *self.needs):
                self.files[path].refresh()


@dataclasses.dataclass
class Shard:
    """One file's arrays. A corpus has "tokens", and perhaps "labels" or "loss_mask"."""

    path: str
    format: str
    arrays: dict[str, Array]
    documents: int | None = None  # how many document ends it stores
    ours: bool = False
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # the format's own notes


@dataclasses.dataclass
class Probe:
    """The user's options, and a record of the files that a format has looked for."""

    key: str | None = None
    dtype: str | None = None
    rows: bool = False  # ready-made rows, not a corpus
    datasets: Sequence[str] = ()  # for rows: the arrays to read, if not the usual ones
    cache: str | None = None
    seen: dict[str, File | None] = dataclasses.field(default_factory=dict)

    def beside(self, file: File, path: str) -> File | None:
        """Opens a file that `file` depends on. Caches notice if it changes, comes or goes."""
        if path not in self.seen:
            stamp = file.system.stamp(path)
            self.seen[path] = None if stamp is None else File(file.system, path, stamp)
        return self.seen[path]


def integer_dtype(path: str, dtype: np.dtype[Any], what: str = "its tokens") -> str:
    if dtype.kind not in "iu":
        raise DataError(
            f"{path}: {what} must be integers, but the type is {dtype}. Store ids as integers."
        )
    return dtype.str


def check_version(path: str, version: Any, known: int = VERSION) -> None:
    if not isinstance(version, int) or version > known:
        raise DataError(
            f"{path} has format version {version!r}, but this jaxlm_data reads up to {known}. "
            "Upgrade jaxlm_data."
        )


def numbers_in(file: File, offset: int, count: int, dtype: str) -> Iterator[Ints]:
    """Yields a stored array of integers, a million at a time."""
    width = np.dtype(dtype).itemsize
    for start in range(0, count, 1 << 20):
        data = file.read(offset + start * width, min(1 << 20, count - start) * width)
        yield np.frombuffer(data, dtype).astype(np.int64)
