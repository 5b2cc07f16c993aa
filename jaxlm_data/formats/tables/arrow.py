"""Arrow IPC files and streams, and the folders of Hugging Face's `save_to_disk`, through pyarrow.

In each batch of rows, a column of lists has all its values in one run, which `Corpus` reads in
place. pyarrow does not say where a run lies in the file, but it does not copy either: a column's
buffers point into the bytes that it was handed. So their addresses give the offsets. And since it
parses only a batch's header, it can be handed blank pages for the body, which is never fetched.

pyarrow takes some files that have lost a batch for whole ones. `ArrowFile` refuses those, for
`Corpus` and `prepare` alike.
"""

import atexit
import contextlib
import functools
import io
import itertools
import mmap
import posixpath
import struct
import time
from collections.abc import Iterator, Sequence, Set
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxlm_data.arrays import Array, Ints, count_up
from jaxlm_data.errors import DataError, Forbidden, Unreachable, optional
from jaxlm_data.formats import foreign
from jaxlm_data.formats.meanings import Lists, ListsByColumn
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import base
from jaxlm_data.io.files import File, System, file_at
from jaxlm_data.io.text import parse_json, picking_apart

if TYPE_CHECKING:
    from pyarrow import Array as ArrowArray
    from pyarrow import Buffer, DataType, RecordBatch, Schema

INFO, STATE, SPLITS = "dataset_info.json", "state.json", "dataset_dict.json"  # of `save_to_disk`

_FILE_MAGIC, _MESSAGE_MARK = b"ARROW1", b"\xff" * 4
_AHEAD = 4096  # bytes that hold most messages, less their bodies
_ALIGNMENT = 64  # the most that a writer pads to


@register_format
class Arrow(base.TableFormat):
    name, title = "arrow", foreign.ARROW.name
    pattern = rf".*\.{foreign.SUFFIXES[name]}"

    def table(self, file: File, dtype: str | None) -> base.Table:
        return _ArrowTable(file)

    def select(self, paths: Sequence[str]) -> set[str]:
        files = super().select(paths)
        return {path for path in files if not is_cache(path)} or files

    def side_files(self, paths: Set[str]) -> Iterator[str]:
        files = set(filter(self.matches, paths))
        if files:
            yield from (path for path in paths if posixpath.basename(path) in (INFO, STATE, SPLITS))
        caches = set(filter(is_cache, files))
        with_data = set(map(posixpath.dirname, files - caches))
        yield from (path for path in caches if posixpath.dirname(path) in with_data)

    def listed(self, system: System, folder: str, paths: Sequence[str]) -> list[str] | None:
        if f"{folder}/{SPLITS}" in paths:
            (listing,) = system.list_many([folder])
            splits = [posixpath.basename(entry.path) for entry in listing or () if entry.is_folder]
            split = "train" if "train" in splits else min(splits, default="train")
            raise DataError(
                f"{folder} holds a DatasetDict. Name the folder of one split, such as "
                f"{folder}/{split}."
            )
        is_saved = self.select(paths) or f"{folder}/{INFO}" in paths
        return saved_files(system, folder) if is_saved else None


def is_cache(path: str) -> bool:
    """Whether a file is a result of `map`, which `datasets` keeps beside the data."""
    return path.endswith(".arrow") and posixpath.basename(path).startswith("cache-")


def saved_files(system: System, folder: str) -> list[str] | None:
    """Returns the data files that a folder's `state.json` lists, in order, if it has one."""
    file = file_at(system, f"{folder}/{STATE}")
    if file is None:
        return None
    foreign.refuse_stand_in(file.path, text := file.head(file.size))
    remedy = "It must list the data files. Restore it, or save the data set again."
    state = parse_json(text, file.path, remedy, dict)
    with picking_apart(file.path, remedy):
        names = [posixpath.basename(each["filename"]) for each in state["_data_files"]]
    if state.get("_indices_data_files"):
        raise DataError(
            f"{folder} keeps its order apart from its rows, as datasets 1.x did. Load it with "
            "that version, call flatten_indices(), and save it again."
        )
    return [f"{folder}/{name}" for name in names]


class ArrowFile:
    """An opened Arrow file or stream. Iterate over it once, for its batches of rows.

    Args:
        with_values: Whether the batches' buffers must hold their values. A local file is then
            mapped. Otherwise they may be blank, and serve only for `offset_of`.
    """

    def __init__(self, file: File, with_values: bool) -> None:
        self._file, self._pyarrow = file, _import_pyarrow(file.path)
        self._has_footer = file.head(len(_FILE_MAGIC)) == _FILE_MAGIC
        with reporting_damage(file.path):
            self._source = _Source(file, with_values)
            ipc = self._pyarrow.ipc
            if self._has_footer:
                size, magic = struct.unpack("<I6s", file.read(max(0, file.size - 10), 10))
                if magic != _FILE_MAGIC:
                    raise ValueError("its footer is missing")
                self._footer = file.size - 10 - size
                _pause_at_exit()
            open_reader = ipc.open_file if self._has_footer else ipc.open_stream
            self._reader = open_reader(self._source, options=ipc.IpcReadOptions(use_threads=False))
            self.schema = self._reader.schema
            self.names = self.schema.names

    def __iter__(self) -> Iterator["RecordBatch"]:
        with reporting_damage(self._file.path):
            for batch in self._read_by_footer() if self._has_footer else self._read_stream():
                if len(batch) and not self.names:
                    raise ValueError("it has rows but no columns")
                yield batch

    def _read_stream(self) -> Iterator["RecordBatch"]:
        yield from self._reader
        if self._source.met_end:  # which pyarrow takes as well as the mark
            raise ValueError("its stream has no end mark")
        if self._source.tell() < self._file.size:
            raise ValueError("there is more after the end of its stream")

    def _read_by_footer(self) -> Iterator["RecordBatch"]:
        """Yields the batches that the footer lists, which must be all that the file has."""
        end = 0
        for number in range(self._reader.num_record_batches):
            batch = self._reader.get_batch(number)
            if self._source.tell() <= end:
                raise ValueError("its footer lists its batches out of order")
            end = self._source.tell()
            yield batch
        # Polars writes its first message without a mark, so that none can be read from there.
        end = end or self._file.head(8 + _ALIGNMENT).find(_MESSAGE_MARK)
        if end < 0 or end % 8:
            return
        self._source.seek(end)
        with contextlib.suppress(EOFError):  # at the mark that ends the stream
            while self._source.tell() < self._footer:
                if self._pyarrow.ipc.read_message(self._source).type == "record batch":
                    raise ValueError("its footer leaves out a batch")
        if self._source.tell() + _ALIGNMENT < self._footer:
            raise ValueError("there is more after the end of its stream")

    def offset_of(self, buffer: "Buffer | None") -> int | None:
        """Returns where a buffer of the latest batch lies in the file, or None for a copy."""
        if buffer is None or not buffer.size:
            return 0
        start, data = self._source.latest
        inside = buffer.address - self._pyarrow.py_buffer(data).address
        return start + inside if 0 <= inside <= len(data) - buffer.size else None


@functools.cache
def _pause_at_exit() -> None:
    """pyarrow reads a footer in a thread of its own, which then needs the GIL to let go of it.

    If Python has begun to shut down by then, pyarrow 16 aborts the process.
    """
    atexit.register(time.sleep, 0.02)


class _Source(io.RawIOBase):
    """The file as pyarrow sees it: with its values, or else with its large bodies blank.

    Attributes:
        latest: The offset and the bytes of the latest read.
        met_end: Whether a read was cut short by the end of the file.
    """

    def __init__(self, file: File, with_values: bool) -> None:
        self._file, self._with_values, self._at = file, with_values, 0
        self._mapped = None
        if with_values and file.system.local:  # so that a batch costs nothing until it is used
            self._mapped = _import_pyarrow(file.path).memory_map(file.path).read_buffer()
        self._fetched_at, self._fetched = 0, b""
        self._body = -1  # where the body of the latest message begins
        self.latest: tuple[int, bytes | mmap.mmap] = 0, b""
        self.met_end = False

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes | mmap.mmap:
        start = self._at
        if not 0 <= start <= self._file.size or size < 0:
            raise ValueError("an offset leaves the file")
        self._at = min(start + size, self._file.size)
        self.met_end |= self._at < start + size
        if self._mapped is not None:
            data = self._mapped[start : self._at]
        else:
            read = self._fetch if self._with_values else self._without_body
            data = read(start, self._at - start)
        self.latest = start, data
        return data

    def _without_body(self, start: int, size: int) -> bytes | mmap.mmap:
        """pyarrow reads a message's header and its body apart or together, by its version."""
        head = self._fetch(start, size if 8 <= size <= _AHEAD else 8)
        needed = 0 if start == self._body else size
        length = int.from_bytes(head[4:8], "little", signed=True)
        if head.startswith(_MESSAGE_MARK) and length > 0:
            self._body, needed = start + 8 + length, 8 + length
        if size <= _AHEAD:
            return head[:size]
        if size <= needed:
            return self._fetch(start, size)
        blank = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # takes no memory until it is written
        if needed:
            blank[:needed] = self._fetch(start, needed)
        return blank

    def _fetch(self, start: int, size: int) -> bytes:
        """Reads ahead, so that a message's header takes one request."""
        left = self._file.size - start
        if not 0 <= start - self._fetched_at <= len(self._fetched) - min(size, left):
            self._fetched = self._file.read(start, min(max(size, _AHEAD), left))
            self._fetched_at = start
        inside = start - self._fetched_at
        return self._fetched[inside : inside + size]


class _ListType(NamedTuple):
    """How a column of lists is stored."""

    dtype: str  # of its values, or "" if they are not numbers
    offsets: str  # the type of its offsets, or "" if all its lists have one size
    is_view: bool  # it has sizes beside its offsets, so that its rows may lie anywhere

    @classmethod
    def of(cls, type: "DataType") -> "_ListType":
        from pyarrow import types

        type = getattr(type, "storage_type", type)
        is_large = types.is_large_list(type) or types.is_large_list_view(type)
        offsets = "" if types.is_fixed_size_list(type) else "<i8" if is_large else "<i4"
        is_view = types.is_list_view(type) or types.is_large_list_view(type)
        return cls(dtype_of(type.value_type), offsets, is_view)


class _ArrowTable(base.Table):
    def __init__(self, file: File) -> None:
        self._file, batches = file, ArrowFile(file, with_values=False)
        self.kinds, self.lists = describe(file.path, batches.schema)
        if not self.kinds:
            list(batches)  # no scan follows, to see that it has no rows either

    def runs(self, names: Sequence[str], stream: int) -> Iterator[ListsByColumn]:
        done = 0
        try:
            for run in self._read_runs(names, with_values=False):
                yield run
                done += 1
        except (Forbidden, Unreachable):
            raise
        except DataError:
            # pyarrow does look into a body that is compressed, or that adds to a dictionary. Only
            # the real bytes tell those from damage.
            yield from itertools.islice(self._read_runs(names, with_values=True), done, None)

    def _read_runs(self, names: Sequence[str], with_values: bool) -> Iterator[ListsByColumn]:
        batches = ArrowFile(self._file, with_values)
        with reporting_damage(self._file.path):
            types = {name: _ListType.of(batches.schema.field(name).type) for name in names}
            for batch in batches:
                yield {name: self._lists(batches, batch, name, types[name]) for name in names}

    def _lists(self, batches: ArrowFile, batch: "RecordBatch", name: str, type: _ListType) -> Lists:
        """Finds where a column's values lie. Its own buffers may be blank, so none is read."""

        def offset_of(buffer: "Buffer | None") -> int:
            if (offset := batches.offset_of(buffer)) is None:
                raise DataError(
                    f"{self._file.path} has compressed buffers, which cannot be read in place. "
                    "Write it without compression, or give it to "
                    "`jaxlm-data prepare --task tokens`."
                )
            return offset

        def integers(buffer: int, length: int) -> Ints:
            data = self._file.read(offset_of(buffers[buffer]), length * int(type.offsets[-1]))
            return np.frombuffer(data, type.offsets).astype(np.int64)

        def values() -> Array:
            data = np.frombuffer(self._file.read(start, size), "u1" if is_bits else dtype)
            return np.unpackbits(data, count=count, bitorder="little") if is_bits else data

        column = storage_of(batch.column(name))
        column.validate()  # only the sizes of its buffers
        buffers, items = column.buffers(), column.values
        rows, count, dtype = len(column), len(items), type.dtype
        if rows != len(batch) or max(rows, count // 8) > self._file.size:
            raise ValueError(f"its column {name!r} has the wrong length")
        is_bits, width = dtype == "|b1", np.dtype(dtype or "V0").itemsize
        start, size = offset_of(buffers[-1]), -(-count // 8) if is_bits else count * width
        if type.is_view:
            firsts, sizes = integers(1, rows), integers(2, rows)
            if ((firsts < 0) | (sizes < 0) | (sizes > count - firsts)).any():
                raise ValueError("a list lies outside its values")
            ends = sizes.cumsum()
            blocks = np.c_[ends - sizes, start + firsts * width, sizes * width]
            lists = Lists(ends, dtype, lambda: values()[count_up(firsts, sizes)], blocks)
        else:
            if not type.offsets:
                bounds = np.arange(rows + 1) * column.type.list_size
            else:
                bounds = integers(1, rows + 1) if rows else np.zeros(1, np.int64)
            if bounds[0] or bounds[-1] != count or (bounds[1:] < bounds[:-1]).any():
                raise ValueError("the offsets of its lists do not cover their values")
            lists = Lists(bounds[1:], dtype, values, np.array([[0, start, size]]))
        if column.null_count or items.null_count:
            return base.with_nulls(self._file.path, name, lists.ends)
        return lists


# What follows serves Parquet too.


def _import_pyarrow(path: str) -> ModuleType:
    return optional("pyarrow", "parquet", f"Reading {path}")


@contextlib.contextmanager
def reporting_damage(path: str) -> Iterator[None]:
    """Turns the many errors that pyarrow raises for a damaged file into a `DataError`."""
    faults = _import_pyarrow(path).ArrowException, OSError, ValueError, KeyError, OverflowError
    try:
        yield
    except DataError:
        raise
    except (*faults, RecursionError) as error:
        raise base.damage_error(path, str(error).strip()) from error


def describe(path: str, schema: "Schema") -> tuple[dict[str, str], list[str]]:
    """Returns a schema's `kinds` and `lists`, as `Table` has them."""
    from pyarrow import types

    kinds, lists = {}, []
    with reporting_damage(path):
        for field in schema:
            whole = getattr(field.type, "storage_type", field.type)
            item = whole.value_type if _is_list(whole) else whole
            item = getattr(item, "storage_type", item)
            plain = item.value_type if types.is_dictionary(item) else item
            if field.name in kinds and (_is_list(whole) or field.name in lists):
                raise DataError(
                    f"{path} has more than one column {field.name!r}. Rename the others."
                )
            if _is_list(whole) and (dtype_of(plain) or _is_list(plain)):
                lists.append(field.name)
            if _is_list(whole) and types.is_integer(item):
                kinds[field.name] = base.IDS
            elif str(plain) in ("string", "large_string", "string_view") or types.is_struct(plain):
                kinds[field.name] = base.TEXT
            else:
                kinds[field.name] = str(whole)
    return kinds, lists


def _is_list(type: "DataType") -> bool:
    from pyarrow import types

    is_view = types.is_list_view(type) or types.is_large_list_view(type)
    is_plain = types.is_list(type) or types.is_large_list(type)
    return is_plain or is_view or types.is_fixed_size_list(type)


def dtype_of(type: "DataType") -> str:
    """Returns NumPy's name for a type of numbers, and "" for any other type."""
    from pyarrow import types

    if types.is_boolean(type):
        return "|b1"
    kinds = {"i": types.is_signed_integer, "u": types.is_unsigned_integer, "f": types.is_floating}
    kind = next((kind for kind, fits in kinds.items() if fits(type)), None)
    return np.dtype(f"<{kind}{type.bit_width // 8}").str if kind else ""


def storage_of(column: "ArrowArray") -> "ArrowArray":
    """Returns the plain column under one of an extension type, such as a tensor of fixed shape."""
    return getattr(column, "storage", column)
