"""The `Format` protocol: what a format is given, and what it reports about a file."""

import dataclasses
import itertools
import math
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints
from jaxlm_data.errors import DataError
from jaxlm_data.io.files import File, System, file_at

VERSION = 1  # of the shards that we write
PLAIN, LIBRARY = "plain", "library"
# Before an int64 feature's name, this is the encoding of blocks that the core decodes by itself.
FRAMES = "tfrecord:"

Buffer = bytes | bytearray | memoryview | Array
Files = Mapping[str, File]  # by path


@dataclasses.dataclass
class StoredArray:
    """An integer array in a file, which is read as if flattened.

    >>> jd.StoredArray("a.tok", "<u2", shape=(1000,), offset=8).size
    1000

    Attributes:
        path: The file.
        dtype: The NumPy type of its values, once decoded.
        shape: (tokens,) for a corpus.
        offset: Where the values begin, if they lie in one run.
        blocks: If they do not, a row of (first value, offset, size in bytes) for each block.
        encoding: "plain" for values that are read straight from the file, and "library" for those
            that `Format.read` reads. Any other word is handed to `Format.decode` with the blocks.
        name: The dataset or feature, in a file that has several.
        unit: About how many values have to be decoded together. A shuffle warns if that is many.
        needs: Other files that `Format.read` takes the values from.
        notes: JSON for the format's own use.
    """

    path: str
    dtype: str
    shape: Sequence[int]
    offset: int = 0
    blocks: Ints | None = dataclasses.field(default=None, repr=False)
    encoding: str = PLAIN
    name: str = ""
    unit: int = 0
    needs: Sequence[str] = ()
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.dtype = integer_dtype(self.path, np.dtype(self.dtype))
        self.shape = tuple(map(int, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass
class Shard:
    """What one file of a corpus holds.

    >>> tokens = jd.StoredArray("a.tok", "<u2", shape=(1000,))
    >>> jd.Shard("a.tok", {"tokens": tokens}, documents=12).documents
    12

    Attributes:
        path: The file.
        arrays: "tokens", and perhaps "labels" and "loss_mask".
        documents: How many document ends it stores, if it stores any.
        notes: JSON for the format's own use.
        ours: Whether jaxlm_data wrote it.
        format: The name of its format, which is filled in for it.
        cautions: Warnings by subject. Opening many files gives the first on each subject.
    """

    path: str
    arrays: dict[str, StoredArray]
    documents: int | None = None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    ours: bool = False
    format: str = ""
    cautions: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class OpenOptions:
    """The user's options, and a record of the other files that formats have looked for."""

    key: str | None = None
    dtype: str | None = None
    rows: bool = False  # ready-made rows are wanted, not a corpus
    datasets: Sequence[str] = ()  # for rows: the arrays to read, if not the usual ones
    cache: str | None = None
    seen: dict[str, File | None] = dataclasses.field(default_factory=dict)

    def beside(self, file: File, path: str) -> File | None:
        """Opens a file that `file` depends on. Caches notice if it changes, comes or goes."""
        if path not in self.seen:
            self.seen[path] = file_at(file.system, path)
        return self.seen[path]


@dataclasses.dataclass
class Blocks:
    """Stored blocks that are to be decoded, perhaps from several files. Iterate to get each."""

    data: memoryview  # all of them, end to end
    ends: Ints  # of each in `data`
    offsets: Ints  # of each in its file
    counts: Ints  # of the values that each holds

    def __iter__(self) -> Iterator[memoryview]:
        return (
            self.data[start:stop] for start, stop in itertools.pairwise([0, *self.ends.tolist()])
        )


@dataclasses.dataclass(frozen=True)
class WriteOptions:
    compress: bool
    record_tokens: int
    dtype: str | None = None  # of a corpus's tokens, where the format stores one
    inverted_mask: bool = False


class Writer(Protocol):
    """Writes one shard. The job gives it a draft's path, and moves or removes its `paths`."""

    paths: list[Path]

    def add_tokens(self, columns: Batch, ends: Ints | None) -> None:
        """Appends tokens, with their other columns and the document ends that fall among them."""

    def add_rows(self, rows: Batch) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None:
        """Lets go of its files, finished or not."""


class Format:
    """A kind of file that holds tokens. Subclass it, and decorate that with `register_format`.

    `inspect` says where a file's values lie. Reading, URLs, the cache and noticing changed files
    then need no code.

    >>> class Tok(jd.Format):
    ...     name, pattern = "tok", r".*[.]tok"
    ...
    ...     def inspect(self, file, options):
    ...         tokens = jd.StoredArray(file.path, "<u2", ((file.size - 8) // 2,), offset=8)
    ...         return jd.Shard(file.path, {"tokens": tokens})

    Attributes:
        name: What `info` calls it.
        pattern: A regular expression for the whole names of its files.
        magic: The first bytes that tell a file with another name.
        version: Raise it when `inspect` changes, since its results are cached.
        generic: Whether other files often have such names, so that in a folder they count only
            where no other format has any.
        last_resort: Whether such files often hold other things than tokens, so that they count
            only where no other format, even a generic one, has any.
        holds_rows: Whether `inspect` heeds `options.rows`, for `Samples`.
        suffix: Of the files that `writer` writes, if there is one.
    """

    name = ""
    pattern = ""
    magic = b""
    version = 1
    generic = False
    last_resort = False
    holds_rows = False
    suffix = ""

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        """Checks a file by its metadata, through `file.read(offset, size)`, or raises `DataError`.

        Other files are opened with `options.beside(file, path)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define inspect.")

    def document_ends(self, shard: Shard, files: Files) -> Iterable[Ints]:
        """Yields arrays of where the shard's documents end, if it has `documents`."""
        raise NotImplementedError(f"{type(self).__name__} must define document_ends.")

    def decode(self, encoding: str, dtype: str, blocks: Blocks) -> Sequence[Buffer]:
        """Returns the values as bytes: a buffer for each block, or one for all of them.

        It raises `ValueError` if a block is damaged.
        """
        raise NotImplementedError(f"{type(self).__name__} must define decode.")

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        """Returns the values in each (start, stop) of an array whose encoding is "library"."""
        raise NotImplementedError(f"{type(self).__name__} must define read.")

    def writer(self, path: Path, options: WriteOptions) -> Writer:
        raise NotImplementedError(f"{type(self).__name__} must define writer.")

    def matches(self, path: str) -> bool:
        return bool(re.fullmatch(self.pattern, posixpath.basename(path)))

    def claims(self, file: File, options: OpenOptions) -> bool:
        """Whether a file is of this format. Formats that were registered later are asked first."""
        return self.matches(file.path)

    def select(self, paths: Sequence[str]) -> set[str]:
        """Returns this format's data files, given all the files in a folder or a glob."""
        return set(filter(self.matches, paths))

    def side_files(self, paths: Set[str]) -> Iterable[str]:
        """Returns the files that only go with its data files among `paths`, such as their indexes.

        These are not read as tokens even if they are named, as they are by a shell's `*`.
        """
        return ()

    def listed(self, system: System, folder: str, paths: Sequence[str]) -> list[str] | None:
        """Returns the data files that a folder's own index lists, in order, if it has one.

        Only a format of last resort is asked. `paths` are the folder's files, or a glob's matches.
        """
        return None

    def stands_for(self, name: str, is_file: bool) -> str | None:
        """Returns the data file that another name may mean, such as that of its index."""
        return None


def integer_dtype(path: str, dtype: np.dtype[Any]) -> str:
    if dtype.kind not in "iu":
        raise DataError(
            f"{path}: its tokens must be integers, but the type is {dtype}. Store ids as integers."
        )
    return dtype.str


def check_version(path: str, version: object, known: int = VERSION) -> None:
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
