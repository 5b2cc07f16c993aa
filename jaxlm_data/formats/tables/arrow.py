"""Arrow IPC files and streams, such as those of Hugging Face's `save_to_disk`.

In each batch of rows, a column of lists has all its values in one run, which is read in place.
A list view's rows may lie anywhere in that run. pyarrow does not tell where it lies in the file,
so the messages are parsed here.
"""

import contextlib
import posixpath
import struct
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import Array, Ints, count_up
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.formats.meanings import Lists, Run
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import base
from jaxlm_data.formats.tables.base import TableFormat
from jaxlm_data.io.files import File, System, file_at
from jaxlm_data.io.text import parse_json, picking_apart

# ----
# Reads the tables of a FlatBuffers message. Damage raises `struct.error` or `ValueError`.


class Node:
    """A table, whose fields are known by their places in its schema."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = self._follow(pointer)
        self._slots = self._at - self._number("<i", self._at)

    def _number(self, code: str, at: int) -> int:
        if at < 0:
            raise ValueError("an offset leaves its message")
        return struct.unpack_from(code, self._data, at)[0]

    def _follow(self, pointer: int) -> int:
        return pointer + self._number("<I", pointer)

    def _place(self, field: int) -> int | None:
        slot = 4 + 2 * field
        if slot >= self._number("<H", self._slots):
            return None
        offset = self._number("<H", self._slots + slot)
        return self._at + offset if offset else None

    def _vector(self, field: int, width: int) -> range:
        """Returns the place of each item."""
        if (place := self._place(field)) is None:
            return range(0)
        start = self._follow(place) + 4
        stop = start + width * self._number("<I", start - 4)
        if stop > len(self._data):
            raise ValueError("a list leaves its message")
        return range(start, stop, width)

    def has(self, field: int) -> bool:
        return self._place(field) is not None

    def number(self, field: int, code: str) -> int:
        """An absent number is 0."""
        place = self._place(field)
        return 0 if place is None else self._number(code, place)

    def node(self, field: int) -> "Node":
        if (place := self._place(field)) is None:
            raise ValueError("a message lacks a part")
        return Node(self._data, place)

    def nodes(self, field: int) -> list["Node"]:
        return [Node(self._data, place) for place in self._vector(field, 4)]

    def text(self, field: int) -> str:
        places = self._vector(field, 1)
        return self._data[places.start : places.stop].decode()

    def structs(self, field: int, code: str) -> list[tuple[int, ...]]:
        places = self._vector(field, struct.calcsize(code))
        return list(struct.iter_unpack(code, self._data[places.start : places.stop]))


_FILE_MAGIC, _MESSAGE_MARK = b"ARROW1", b"\xff" * 4
_AHEAD = 4096  # bytes that hold most messages, less their bodies
_MOST_FIELDS = 1 << 14  # in one column
# The numbers below are those of Arrow's Message.fbs and Schema.fbs.
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_INT, _LIST, _STRUCT, _UNION, _FIXED_LIST, _LARGE_LIST = 2, 12, 13, 14, 16, 21
_FLOAT, _BOOL = 3, 6
_UTF8, _LARGE_UTF8, _BINARY_VIEW, _UTF8_VIEW = 5, 20, 23, 24
_STRINGS, _VIEWS = (_UTF8, _LARGE_UTF8, _UTF8_VIEW), (_BINARY_VIEW, _UTF8_VIEW)
_NULL, _RUNS, _BINARY, _LARGE_BINARY, _LIST_VIEW, _LARGE_LIST_VIEW = 1, 22, 4, 19, 25, 26
_LIST_VIEWS = (_LIST_VIEW, _LARGE_LIST_VIEW)
_LISTS = (_LIST, _LARGE_LIST, _FIXED_LIST, *_LIST_VIEWS)
_BUFFERS = {_NULL: 0, _RUNS: 0, _STRUCT: 1, _FIXED_LIST: 1}  # of a field; other types have 2
_BUFFERS |= dict.fromkeys((_BINARY, _LARGE_BINARY, _UTF8, _LARGE_UTF8), 3)
_BUFFERS |= dict.fromkeys(_LIST_VIEWS, 3)


@register_format
class Arrow(TableFormat):
    name, pattern, title = "arrow", r".*\.arrows?", foreign.ARROW.name

    def table(self, file: File, dtype: str | None) -> "_Batches":
        return _Batches(file)

    def select(self, paths: Sequence[str]) -> set[str]:
        """`datasets` keeps the results of `map` beside the data that it was called on."""
        files = super().select(paths)
        return {path for path in files if not is_cache(path)} or files

    def side_files(self, paths: Set[str]) -> Iterator[str]:
        files = set(filter(self.matches, paths))
        if files:
            yield from filter(is_metadata, paths)
        caches = set(filter(is_cache, files))
        with_data = set(map(posixpath.dirname, files - caches))
        yield from (path for path in caches if posixpath.dirname(path) in with_data)

    def listed(self, system: System, folder: str, paths: Sequence[str]) -> list[str] | None:
        if f"{folder}/{SPLITS}" in paths:
            raise DataError(
                f"{folder} holds a DatasetDict. Name the folder of one split, such as "
                f"{folder}/{_a_split(system, folder)}."
            )
        if not self.select(paths) and f"{folder}/{INFO}" not in paths:
            return None
        state = file_at(system, f"{folder}/{STATE}")
        return files_in(folder, state.head(state.size)) if state else None


def _a_split(system: System, folder: str) -> str:
    (listing,) = system.list_many([folder])
    names = sorted(posixpath.basename(entry.path) for entry in listing or () if entry.is_folder)
    return names[0] if names and "train" not in names else "train"


class _Column(NamedTuple):
    """How a column lies in each batch."""

    kind: str
    nodes: int  # one for each field, nested ones included
    buffers: int
    views: int  # fields that have more buffers, whose number each batch gives
    is_list: bool = False  # of numbers, or of more lists
    dtype: str = ""  # of its values, if they are numbers
    offsets: str = ""  # their type, if its lists have any
    width: int = 0  # of each list, if they have none
    has_sizes: bool = False  # beside the offsets, as a list view has


def _column(field: Node) -> _Column:
    nodes = buffers = views = 0
    waiting = [field]
    while waiting:
        each, nodes = waiting.pop(), nodes + 1
        if nodes + len(waiting) > _MOST_FIELDS:
            raise ValueError("its schema has no end")
        code = _INT if each.has(4) else each.number(2, "<B")  # a dictionary's indices are integers
        if code == _UNION:
            buffers += 1 + each.node(3).number(0, "<h")  # a dense one has offsets too
        else:
            buffers += _BUFFERS.get(code, 2)
        views += code in _VIEWS
        waiting += [] if each.has(4) else each.nodes(5)
    code = field.number(2, "<B")
    is_list = code in _LISTS and not field.has(4)
    (item,) = field.nodes(5) if is_list else [field]
    if item.number(2, "<B") in (*_STRINGS, _STRUCT):
        return _Column(base.TEXT, nodes, buffers, views)
    column = _Column("no lists of integers", nodes, buffers, views)
    if not is_list or item.number(2, "<B") not in (_INT, _FLOAT, _BOOL, *_LISTS):
        return column
    column = column._replace(is_list=True, dtype="" if item.has(4) else _dtype(item))
    if column.dtype[1:2] in ("i", "u"):
        column = column._replace(kind=base.IDS)
    if code == _FIXED_LIST:
        return column._replace(width=field.node(3).number(0, "<i"))
    offsets = "<i4" if code in (_LIST, _LIST_VIEW) else "<i8"
    return column._replace(offsets=offsets, has_sizes=code in _LIST_VIEWS)


def _dtype(item: Node) -> str:
    code = item.number(2, "<B")
    if code == _FLOAT:
        return ("<f2", "<f4", "<f8")[item.node(3).number(0, "<H")]
    if code != _INT:
        return "|b1" if code == _BOOL else ""
    bits, is_signed = item.node(3).number(0, "<i"), item.node(3).number(1, "<B")
    if bits not in (8, 16, 32, 64):
        raise ValueError(f"it has integers of {bits} bits")
    return np.dtype(f"<{'i' if is_signed else 'u'}{bits // 8}").str


class _Message(NamedTuple):
    kind: int
    header: Node
    start: int  # of its body
    stop: int


class _Batches:
    streams, in_place, has_schema = 1, True, True

    def __init__(self, file: File) -> None:
        self.file, self.has_footer = file, file.head(len(_FILE_MAGIC)) == _FILE_MAGIC
        with self._parsing():
            schema = self._message(8 if self.has_footer else 0)
            if schema is None or schema.kind != _SCHEMA or schema.header.number(0, "<h"):
                raise ValueError("it does not begin with a little-endian schema")
            self.columns = [(field.text(0), _column(field)) for field in schema.header.nodes(1)]
            if not self.columns and self._message(schema.stop):
                raise ValueError("it has rows but no columns")
        self.first, self.kinds = schema.stop, {name: each.kind for name, each in self.columns}
        self.lists = [name for name, each in self.columns if each.is_list]

    def sample(self, name: str) -> Lists | None:
        return base.first_run(self, name)

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except (ValueError, IndexError, struct.error) as error:
            raise base.damaged(self.file.path, error) from error

    def _message(self, at: int) -> _Message | None:
        """Returns None at the mark that ends the stream."""
        data = self.file.read(at, max(8, min(_AHEAD, self.file.size - at)))
        mark, size = struct.unpack_from("<4sI", data)
        if mark != _MESSAGE_MARK:
            raise ValueError(f"there is no Arrow message at byte {at}")
        if not size:
            return None
        message = Node(
            data[8 : 8 + size] if 8 + size <= len(data) else self.file.read(at + 8, size)
        )
        start = at + 8 + size
        stop = start + message.number(3, "<Q")
        return _Message(message.number(1, "<B"), message.node(2), start, stop)

    def runs(self, names: Sequence[str], stream: int) -> Iterator[Run]:
        at, file = self.first, self.file
        with self._parsing():
            while message := self._message(at):
                if message.kind not in (_BATCH, _DICTIONARY) or message.stop > file.size:
                    raise ValueError(f"there is no whole batch at byte {at}")
                if message.kind == _BATCH:
                    yield self._run(message, names)
                at = message.stop
        if self.has_footer:
            footer, magic = struct.unpack("<I6s", file.read(file.size - 10, 10))
            if magic != _FILE_MAGIC:
                raise base.damaged(file.path, "its footer is missing")
            at += footer + 10
        if at + 8 != file.size:
            raise base.damaged(file.path, "it does not end where its last batch does")

    def _run(self, message: _Message, names: Sequence[str]) -> Run:
        batch = message.header
        if batch.has(3):
            raise DataError(
                f"{self.file.path} has compressed buffers, which cannot be read in place. Write it "
                "without compression, or give it to `jaxlm-data prepare --task tokens`."
            )
        nodes, buffers = batch.structs(1, "<QQ"), batch.structs(2, "<QQ")
        more = [count for (count,) in batch.structs(4, "<Q")]
        run, node, buffer, view = {}, 0, 0, 0
        for name, column in self.columns:
            if name in names:
                (rows, null_rows), (count, null_values) = nodes[node : node + 2]
                if rows != batch.number(0, "<Q") or max(rows, count // 8) > self.file.size:
                    raise ValueError(f"its column {name!r} has the wrong length")
                mine = buffers[buffer : buffer + column.buffers]
                run[name] = self._lists(message, column, rows, count, mine)
                if null_rows or null_values:
                    run[name] = base.with_nulls(self.file.path, name, run[name].ends)
            node += column.nodes
            buffer += column.buffers + sum(more[view : view + column.views])
            view += column.views
        if (node, buffer) != (len(nodes), len(buffers)):
            raise ValueError("a batch does not fit its schema")
        return run

    def _lists(
        self,
        message: _Message,
        column: _Column,
        rows: int,
        count: int,
        buffers: list[tuple[int, ...]],
    ) -> Lists:
        def start_of(buffer: tuple[int, ...], needed: int) -> int:
            offset, size = buffer
            if offset % 8 or size < needed or message.start + offset + size > message.stop:
                raise ValueError("a buffer does not fit its batch")
            return message.start + offset

        def integers(buffer: tuple[int, ...], length: int) -> Ints:
            size = length * np.dtype(column.offsets).itemsize
            stored = self.file.read(start_of(buffer, size), size)
            return np.frombuffer(stored, column.offsets).astype(np.int64)

        is_bits, width = column.dtype == "|b1", np.dtype(column.dtype or "V0").itemsize
        size = -(-count // 8) if is_bits else count * width
        start = start_of(buffers[-1], size)

        def values() -> Array:
            stored = np.frombuffer(self.file.read(start, size), "u1" if is_bits else column.dtype)
            return np.unpackbits(stored, count=count, bitorder="little") if is_bits else stored

        if column.has_sizes:
            firsts, sizes = integers(buffers[1], rows), integers(buffers[2], rows)
            if ((firsts < 0) | (sizes < 0) | (sizes > count - firsts)).any():
                raise ValueError("a list lies outside its values")
            ends = sizes.cumsum()
            blocks = np.c_[ends - sizes, start + firsts * width, sizes * width]
            return Lists(ends, column.dtype, lambda: values()[count_up(firsts, sizes)], blocks)
        bounds = np.arange(rows + 1) * column.width
        if column.offsets and rows:
            bounds = integers(buffers[1], rows + 1)
        if bounds[0] or bounds[-1] != count or (bounds[1:] < bounds[:-1]).any():
            raise ValueError("the offsets of its lists do not cover their values")
        return Lists(bounds[1:], column.dtype, values, np.array([[0, start, size]]))


# ----
# The files that Hugging Face's `save_to_disk` writes beside its data.


INFO, STATE, SPLITS = "dataset_info.json", "state.json", "dataset_dict.json"


def is_metadata(path: str) -> bool:
    return posixpath.basename(path) in (INFO, STATE, SPLITS)


def is_cache(path: str) -> bool:
    return posixpath.basename(path).startswith("cache-")


def files_in(folder: str, state_text: str | bytes) -> list[str]:
    """Returns the data files that a folder's `state.json` lists, in order."""
    path, remedy = f"{folder}/{STATE}", "It must list the data files. Restore it."
    state = parse_json(state_text, path, remedy, dict)
    with picking_apart(path, remedy):
        names = [posixpath.basename(file["filename"]) for file in state["_data_files"]]
    if state.get("_indices_data_files"):
        raise DataError(
            f"{folder} keeps its order apart from its rows, as datasets 1.x did. Load it with "
            "that version, call flatten_indices(), and save it again."
        )
    return [f"{folder}/{name}" for name in names]
