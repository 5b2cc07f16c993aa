"""The `Format` base class: what a format is given, and what it reports about a file.

A format does not read tokens. It looks at a file once, and says where they lie, as a `Shard` of
`StoredArray`s. That answer is cached, and the core then reads the bytes itself, from a disk or a
URL. So all that a format reports must be JSON, and every other file that it consults must be opened
through `OpenOptions`, for the cache to notice when one changes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints
from jaxlm_data.checks import how_to_ignore, is_ignored_file
from jaxlm_data.errors import DataError, Forbidden
from jaxlm_data.io.files import File, System, file_at
from jaxlm_data.lazy_table import Table

VERSION = 2  # of the shards that we write
PLAIN, LIBRARY = "plain", "library"
# Before an int64 feature's name, this is the encoding of blocks that the core decodes by itself.
FRAMES = "tfrecord:"
UNCOUNTED = -1  # as a shard's `documents`: it stores them, but counting would take a long read

Buffer = bytes | bytearray | memoryview | Array
Files = Mapping[str, File]  # by path

# Each of many files is matched, and this is far quicker than the cache of `re`.
_compiled = functools.cache(re.compile)


@dataclasses.dataclass
class StoredArray:
    """Says where an array of integers is in a file, so that it can be read in place.

    `Format.inspect` returns these in a `Shard`. Creating one reads nothing. Here are 1,000 uint16
    tokens after a header of 8 bytes:

    >>> jd.StoredArray("a.tok", "<u2", shape=(1000,), offset=8).size
    1000

    And here are the same tokens in two compressed blocks, of 700 and 450 bytes:

    >>> blocks = np.array([[0, 8, 700], [600, 708, 450]])
    >>> array = jd.StoredArray("a.tok", "<u2", (1000,), blocks=blocks, encoding="zlib", unit=600)

    Attributes:
        path: The file's path or URL.
        dtype: The NumPy type of the values, after any decoding.
        shape: (number of tokens,) for a corpus. For `Samples`, the first axis counts the rows.
        offset: The byte at which the values begin, if they are contiguous.
        blocks: If they are not, an array with one row for each block of the file: the index of its
            first value, the byte at which it begins, and its size in bytes.
        encoding: "plain" for values that are read straight from the file, and "library" for those
            that `Format.read` reads. Any other word is passed to `Format.decode` with the blocks.
        name: The dataset or column, in a file that has several.
        unit: About how many values have to be decoded together. A shuffle warns if that is many.
        needs: The paths of any other files that `Format.read` takes the values from.
        notes: Anything that the format needs later. It is cached, so it must be valid JSON.

    Raises:
        DataError: `dtype` is not an integer type.
        TypeError: `dtype` is not a NumPy type at all.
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
        """The number of values.

        >>> jd.StoredArray("rows.tok", "<i4", shape=(10, 64)).size
        640
        """
        return math.prod(self.shape)


@dataclasses.dataclass
class Shard:
    """Describes one file of a corpus. `Format.inspect` returns it.

    This file has 1,000 tokens in 12 documents:

    >>> tokens = jd.StoredArray("a.tok", "<u2", shape=(1000,))
    >>> jd.Shard("a.tok", {"tokens": tokens}, documents=12).documents
    12

    Attributes:
        path: The file's path or URL.
        arrays: Its columns by name: "tokens", and optionally "labels" and "loss_mask", all of the
            same length.
        documents: The number of its documents, or None if it does not store where they end. If it
            does, the format must define `document_ends`.
        notes: Anything that the format needs later. It is cached, so it must be valid JSON.
        ours: Whether jaxlm_data wrote the file. Leave it False.
        format: The name of the format. It is set for you.
        cautions: By the name of something in the file that is not read, a message that says so.
            The file is refused with that message, unless `ignore=` has the name.
    """

    path: str
    arrays: dict[str, StoredArray]
    documents: int | None = None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    ours: bool = False
    format: str = ""
    cautions: dict[str, str] = dataclasses.field(default_factory=dict)
    # `meanings.apply_findings` sets these from the columns beside the tokens: how many stored
    # tokens are padding, the arrays of `Findings`, and the columns that changed anything.
    padding: int = dataclasses.field(default=0, init=False, repr=False)
    derived: dict[str, Table] = dataclasses.field(default_factory=dict, init=False, repr=False)
    honoured: list[str] = dataclasses.field(default_factory=list, init=False, repr=False)


@dataclasses.dataclass
class OpenOptions:
    """The user's options, what manifests say of each path, and the other files that formats have
    looked for."""

    key: str | None = None
    dtype: str | None = None
    rows: bool = False  # ready-made rows are wanted, not a corpus
    datasets: Sequence[str] = ()  # for rows: the arrays to read, if not the usual ones
    cache: str | None = None
    ignore: Sequence[str] = ()  # columns and files to pass over
    lost: Sequence[str] = ()  # shards of ours to do without
    allow_missing: bool = False
    manifest_entries: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    seen: dict[str, File | None] = dataclasses.field(default_factory=dict)
    listings: dict[str, frozenset[str] | None] = dataclasses.field(default_factory=dict)

    def beside(self, file: File, path: str) -> File | None:
        """Opens a file that `file` depends on. Caches notice if it changes, comes or goes."""
        if path not in self.seen:
            if is_ignored_file(path, self.ignore):
                return None
            self.seen[path] = side_file(file.system, path, f"*.{path.rpartition('.')[2]}")
        return self.seen[path]

    def hint_beside(self, file: File, path: str) -> File | None:
        """As `beside`, for a file that changes no token. If access is denied, it counts as none."""
        with contextlib.suppress(Forbidden):
            return self.beside(file, path)
        return None

    def arrays_beside(self, file: File) -> frozenset[str] | None:
        """Returns the `.npy` and `.bin` files in a file's folder, if that can be listed."""
        folder = posixpath.dirname(file.path)
        if folder not in self.listings:
            self.listings[folder] = flat_files(file.system, folder)
        return self.listings[folder]


def side_file(system: System, path: str, *ignored_as: str) -> File | None:
    """Opens a side file, or returns None. Denied access raises, since the file may well exist."""
    try:
        return file_at(system, path)
    except Forbidden as refusal:
        raise forbidden_side_file(refusal, *ignored_as) from refusal


def forbidden_side_file(refusal: BaseException, *ignored_as: str) -> Forbidden:
    return Forbidden(
        f"{refusal} It would change how the tokens are read. If there is no such file, "
        f"{how_to_ignore(*ignored_as)}."
    )


def flat_files(system: System, folder: str) -> frozenset[str] | None:
    try:
        (listing,) = system.list_many([folder])
    except DataError:  # the files that matter most are then looked for by name
        return None
    paths = (entry.path for entry in listing or ())
    return frozenset(path for path in paths if path.endswith((".npy", ".bin"))) or None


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
    """The base class for adding a file format. Decorate the subclass with `register_format`.

    Most formats need only `name`, `pattern` and `inspect`, which says where a file's tokens are.
    The library then reads them in place, from disks and URLs, and notices files that change. It
    calls the methods itself. This format is a header of 8 bytes, and then uint16 tokens:

    >>> @jd.register_format
    ... class Tok(jd.Format):
    ...     name, pattern = "tok", r".*[.]tok"
    ...
    ...     def inspect(self, file, options):
    ...         tokens = jd.StoredArray(file.path, "<u2", ((file.size - 8) // 2,), offset=8)
    ...         return jd.Shard(file.path, {"tokens": tokens})
    >>> np.uint16([0, 0, 0, 0, 5, 6, 7]).tofile("a.tok")
    >>> jd.Corpus("a.tok")[:].tolist()
    [5, 6, 7]

    Attributes:
        name: The format's name, which `jaxlm-data info` shows.
        pattern: A regular expression that matches a whole file name, without its folder.
        magic: The bytes that its files begin with, to recognize one that has another name.
        version: Increase it when `inspect` changes, since its results are cached.
        generic: True if unrelated files often have such names, as with ".bin". In a folder, they
            are then read only if no other format has files there.
        last_resort: True if such files often hold other things than tokens, as Parquet files do.
            They are then read only if no other format, even a generic one, has files there.
        holds_rows: True if `inspect` describes ready-made rows for `Samples` when `options.rows`
            is set.
        has_one_array: True if a file holds nothing but its tokens, so that `key` has no choice.
        has_records: True if each record of a file is taken for a document.
        suffix: The suffix of the files that `writer` writes, if it is defined.

    Raises:
        NotImplementedError: From a method that a file needs, if the subclass does not define it.
    """

    name = ""
    pattern = ""
    magic = b""
    version = 1
    generic = False
    last_resort = False
    holds_rows = False
    has_one_array = False
    has_records = False
    suffix = ""

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        """Checks a file's header, and says where its tokens are. Every format must define it.

        Args:
            file: It has `path`, `size` and `read(offset, size)`, which works for URLs too.
            options: It has the user's `key` and `dtype`. `options.beside(file, path)` opens another
                file, such as an index, or returns None if that is missing or ignored.

        Raises:
            DataError: The file is damaged, or is not of this format.
        """
        raise NotImplementedError(f"{type(self).__name__} must define inspect.")

    def document_ends(self, shard: Shard, files: Files) -> Iterable[Ints]:
        """Yields where each document ends, in one or more arrays. Needed with `Shard.documents`.

        An end counts the tokens from the start of the shard. `files` has the opened files by path.

        Raises:
            DataError: The stored ends are damaged.
        """
        raise NotImplementedError(f"{type(self).__name__} must define document_ends.")

    def decode(self, encoding: str, dtype: str, blocks: Blocks) -> Sequence[Buffer]:
        """Decodes the blocks of a `StoredArray` with the format's own `encoding`.

        Iterating over `blocks` gives the stored bytes of each. Return the bytes of their values,
        which are of type `dtype`: one buffer for each block, or one for all of them.

        Raises:
            ValueError: A block is damaged. The user gets a `DataError` that names the file.
        """
        raise NotImplementedError(f"{type(self).__name__} must define decode.")

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        """Returns the values in each (start, stop) of an array whose encoding is "library".

        Raises:
            DataError: The file is damaged.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read.")

    def writer(self, path: Path, options: WriteOptions) -> Writer:
        """Opens one shard for writing. Only a format that `write` can produce needs it."""
        raise NotImplementedError(f"{type(self).__name__} must define writer.")

    def matches(self, path: str) -> bool:
        """Whether the name of a file fits `pattern`.

        >>> class Tok(jd.Format):
        ...     pattern = r".*[.]tok"
        >>> Tok().matches("data/a.tok"), Tok().matches("data/a.tok.md5")
        (True, False)
        """
        return bool(_compiled(self.pattern).fullmatch(path.rpartition("/")[2]))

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
