"""Reads HDF5 files.

h5py holds one global lock and is slow for small reads. So it is asked only where a dataset's bytes
lie, and the core reads them. h5py reads them itself only in the unusual layouts: other filters than
gzip, and virtual or linked datasets. For our own files, a manifest says it instead (layout.py).

HDF5 gives zeros, with no error, for a chunk that was never written and for a source file that it
cannot open. Zeros are valid ids, so every chunk and source is checked when the file is opened.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import json
import math
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np

from jaxlm_data import arrays
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.errors import DataError, NotACorpus, install_hint
from jaxlm_data.formats import foreign, meanings
from jaxlm_data.formats.base import (
    LIBRARY,
    PLAIN,
    Blocks,
    Buffer,
    Files,
    Format,
    OpenOptions,
    Shard,
    StoredArray,
    WriteOptions,
    check_version,
    integer_dtype,
)
from jaxlm_data.formats.hdf5 import chunk_trees, layout
from jaxlm_data.formats.hdf5.layout import MARK, ByLayout, Layout
from jaxlm_data.formats.hdf5.writer import ENDS, Hdf5Writer
from jaxlm_data.formats.registry import register_format
from jaxlm_data.io.checksums import MEND
from jaxlm_data.io.files import File, PagedStream, truncation_error
from jaxlm_data.io.text import try_json
from jaxlm_data.io.threads import ReadingLock

_DEEPEST, _MOST_OPEN = 8, 32  # levels of nesting; sources that one read may touch
_COPY = "Copy its values into an ordinary dataset with h5py"

_ONE_READER = ReadingLock()  # h5py runs one call at a time in any case
_USUAL = ("data", "input_ids", "tokens", "token_ids")
_DECODED = {(1,): "gzip", (2, 1): "shuffled gzip"}  # by HDF5's numbers for the filters


@register_format
class Hdf5(Format):
    name, pattern, suffix, holds_rows = "hdf5", r"(?i).*\.(h5|hdf5)", ".h5", True
    version = 4

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        with open_contents(file, options) as contents:
            return (_inspect_rows if options.rows else _inspect_corpus)(contents, options)

    def document_ends(self, shard: Shard, files: Files) -> list[Ints]:
        return [read_dataset(files[shard.path], ENDS, shard.notes[ENDS])]

    def decode(self, encoding: str, dtype: str, blocks: Blocks) -> Sequence[Buffer]:
        """An encoding here is the filters, and the bytes in a whole chunk."""
        filters, _, size = encoding.partition(":")
        chunks = _inflate(blocks, int(size))
        if filters == "shuffled gzip":  # the first bytes of all values come first, and so on
            planes = chunks.reshape(len(chunks), np.dtype(dtype).itemsize, -1)
            chunks = np.stack(list(planes.swapaxes(0, 1)), axis=-1).reshape(chunks.shape)
        sizes = blocks.counts * np.dtype(dtype).itemsize
        if (sizes == int(size)).all():
            return [chunks]
        return [chunk[:used] for chunk, used in zip(chunks, sizes, strict=True)]  # less padding

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        _load_plugins()
        width, cuts = math.prod(array.shape[1:]), array.notes.get("cuts", [])
        runs = []  # (range, first row, last row), cut where a virtual dataset changes source
        for i, (start, stop) in enumerate(ranges):
            first, last = start // width, -(-stop // width)
            inner = cuts[bisect.bisect_right(cuts, first) : bisect.bisect_left(cuts, last)]
            runs += [(i, a, b) for a, b in itertools.pairwise([first, *inner, last])]
        # HDF5 keeps each source that it has touched open until no thread has the file open.
        group = _MOST_OPEN // array.notes["at_once"] if cuts else len(runs)
        parts: list[list[Array]] = [[] for _ in ranges]
        for at in range(0, len(runs), group):
            with _ONE_READER.held_for(array.path):
                with open_hdf5(files[array.path]) as handle:
                    dataset = handle[array.name]
                    for i, first, last in runs[at : at + group]:
                        parts[i].append(dataset[first:last].reshape(-1))
                del dataset, handle  # freeing them takes h5py's lock, which no fork may inherit
        return [
            np.concatenate(rows)[start % width :][: stop - start]
            for rows, (start, stop) in zip(parts, ranges, strict=True)
        ]

    def writer(self, path: Path, options: WriteOptions) -> Hdf5Writer:
        return Hdf5Writer(path, options)


def _inflate(blocks: Blocks, size: int) -> Array:
    """Returns a row of `size` bytes for each block. Raises `ValueError` for damage."""
    chunks = arrays.empty((len(blocks.ends), size), np.uint8)
    try:
        for chunk, block in zip(chunks, blocks, strict=True):
            chunk.data[:] = deflate.zlib_decompress(block, size)
    except deflate.DeflateError as error:
        raise ValueError("a chunk does not inflate") from error
    return chunks


@contextlib.contextmanager
def open_hdf5(file: File, lists_chunks: bool = False) -> Iterator[h5py.File]:
    """Opens a file with h5py, and turns whatever goes wrong into a `DataError`."""
    try:
        if file.system.local:
            try:
                handle = h5py.File(file.path, "r")
            except BlockingIOError:
                raise
            except OSError:  # some network file systems have no locks
                handle = h5py.File(file.path, "r", locking=False)
        else:
            nodes = chunk_trees.fetch_nodes(file) if lists_chunks else {}
            handle = h5py.File(PagedStream(file, nodes), "r")
        with handle:
            if handle.mode != "r":  # our reads would miss what it has not flushed
                raise DataError(f"{file.path} is open for writing in this process. Close it first.")
            yield handle
    except (OSError, KeyError, RuntimeError) as error:
        if "truncated file" in str(error):
            raise truncation_error(file.path) from error
        if isinstance(error, BlockingIOError) or "already open for write" in str(error):
            raise DataError(
                f"{file.path} is open for writing in another process. Wait until that closes it. "
                "If the writer died, write the file again."
            ) from error
        if "signature not found" in str(error):
            foreign.refuse_as_tokens(file)
            if not Hdf5().matches(file.path):  # it came here because no format claimed it
                raise DataError(
                    f"{file.path} is in no known format. For bare tokens, give dtype. For a format "
                    "of your own, import its module first, or list that under imports in a config."
                ) from error
            raise DataError(
                f"{file.path} is not an HDF5 file. Restore it; or, for bare tokens, rename it to "
                "end in .bin and give dtype."
            ) from error
        raise DataError(
            f"{file.path} is damaged or cannot be read ({error}). Restore the file."
        ) from error


def _mark_of(file: File, handle: h5py.File) -> dict[str, Any]:
    if not h5py.h5a.exists(handle.id, MARK.encode()):
        return {}
    text = h5py.AttributeManager(handle)[MARK]  # `handle.attrs` would first open the root group
    mark = try_json(text) if isinstance(text, str | bytes) else None
    if not isinstance(mark, dict):
        raise DataError(f"{file.path} has a damaged attribute {MARK!r}. Restore it.")
    check_version(file.path, mark.get("version"))
    return mark


class ByLibrary:
    """The datasets of a file that has no layout, as h5py gives them.

    Attributes:
        mark: What an earlier release of ours noted in it. It is empty for other tools' files.
    """

    def __init__(self, file: File, handle: h5py.File, mark: dict[str, Any]) -> None:
        self.file, self.handle, self.mark = file, handle, mark

    def array(self, name: str | None, options: OpenOptions) -> StoredArray:
        return _array_of(self.file, self.handle, name, options)

    def length(self, name: str) -> int:
        return len(self._dataset(name))

    def read(self, *names: str) -> list[Ints]:
        return [self._dataset(name)[:].astype(np.int64) for name in names]

    def _dataset(self, name: str) -> h5py.Dataset:
        """As `handle[name]` in half the time, since that makes a new `h5py.File` at each call."""
        return h5py.Dataset(h5py.h5d.open(self.handle.id, name.encode()))

    def note_on(self, name: str) -> None:
        return None


Contents = ByLayout | ByLibrary


@contextlib.contextmanager
def open_contents(file: File, options: OpenOptions) -> Iterator[Contents]:
    """Opens a file, and gives it any checksums that it has.

    A shard of ours that has been parted from its manifest is still checked, but libhdf5 must then
    find its layout.
    """
    known = options.manifest_entries.get(file.path, {}).get("layout")
    if known is None:
        with open_hdf5(file, lists_chunks=True) as handle:
            mark = _mark_of(file, handle)
            if mark.get("version", 1) < 2:
                yield ByLibrary(file, handle, mark)
                return
            known = layout.describe(handle, mark)
        if layout.CHECKSUMS not in known["datasets"]:
            raise DataError(f"{file.path} has lost its dataset {layout.CHECKSUMS!r}. {MEND}")
    contents = ByLayout(file, known)
    file.checksums = contents.checksums(layout.CHECKSUMS)
    yield contents


def layout_of(path: Path) -> Layout | None:
    """Returns the layout of a file that a job has just written, if it is an HDF5 file of ours."""
    if path.suffix not in (".h5", ".index") or not h5py.is_hdf5(path):
        return None
    with open(path, "rb") as stream, h5py.File(stream) as handle:
        mark = handle.attrs.get(MARK)
        return mark and layout.describe(handle, json.loads(mark))


def read_dataset(file: File, name: str, note: Layout | None) -> Ints:
    """Reads a whole dataset of one of our files, after it was opened. `note_on` gave the note."""
    if note:
        return ByLayout(file, note).read(name)[0]
    with open_hdf5(file) as handle:
        (values,) = ByLibrary(file, handle, {}).read(name)
    file.refresh()
    return values


def _inspect_rows(contents: Contents, options: OpenOptions) -> Shard:
    file, mark = contents.file, contents.mark
    names = options.datasets or [dataset for dataset, _ in mark.get("rows", {}).values()]
    arrays = {name: contents.array(name, options) for name in dict.fromkeys(names)}
    arrays = arrays or {"data": contents.array(None, options)}
    notes = {"rows": mark.get("rows"), "inverted_mask": mark.get("inverted_mask")}
    if isinstance(contents, ByLibrary) and not mark:
        handle = contents.handle
        main = next((name for name in arrays if posixpath.basename(name) in _USUAL), min(arrays))
        read = [array.name for array in arrays.values()]
        others, words = _datasets_beside(handle, arrays[main].name, [*read, *options.ignore])
        known = meanings.meanings_beside_rows(file.path, handle[arrays[main].name], others, words)
        arrays |= {name: contents.array(name, options) for name in known}
        notes |= {"described": main, "beside": known}
    return Shard(file.path, arrays, notes=notes, ours=bool(mark))


def _datasets_beside(
    handle: h5py.File, tokens: str, ignore: Sequence[str]
) -> tuple[dict[str, h5py.Dataset], dict[str, str]]:
    """Returns the datasets of numbers that may describe the tokens, and their `related_columns`."""
    folder, own = posixpath.split(tokens)
    group = handle[folder] if folder else handle
    items = {name: group.get(name) for name in group if name != own}
    arrays = [
        name
        for name, item in items.items()
        if isinstance(item, h5py.Dataset) and item.shape and item.dtype.kind in "iufb"
    ]
    usual = next((name for name in _USUAL if name == own or name in arrays), None)
    paths = {name: posixpath.join(folder, name) for name in arrays}
    words = meanings.related_columns(own, arrays, ignore, usual)
    words = {name: word for name, word in words.items() if paths[name] not in ignore}
    return {paths[n]: items[n] for n in words}, {paths[n]: word for n, word in words.items()}


def _inspect_corpus(contents: Contents, options: OpenOptions) -> Shard:
    file, mark = contents.file, contents.mark
    if "rows" in mark and options.key is None:
        raise NotACorpus(f"{file.path} holds rows, not a corpus of rank 1. Read it with Samples.")
    shard = Shard(file.path, {"tokens": contents.array(options.key, options)}, ours=bool(mark))
    if options.key in (None, "data"):
        add_columns_and_documents(shard, contents, options)
    for array in shard.arrays.values():
        if len(array.shape) != 1:
            raise NotACorpus(
                f"{file.path}: a corpus must have rank 1, but {array.name!r} has shape "
                f"{array.shape}. Read ready-made rows with Samples."
            )
    if isinstance(contents, ByLibrary) and not mark:
        handle, name = contents.handle, shard.arrays["tokens"].name
        others, words = _datasets_beside(handle, name, options.ignore)
        if others:
            known = meanings.meanings_beside_flat(file.path, handle[name], others, words)
            meanings.apply_to_flat(shard, handle[name], others, known)
    return shard


def add_columns_and_documents(shard: Shard, contents: Contents, options: OpenOptions) -> None:
    """Adds what a file of ours holds beside a corpus's tokens."""
    for name in contents.mark.get("columns", ()):
        if name not in options.ignore:
            shard.arrays[name] = contents.array(name, options)
    if contents.mark.get("documents"):
        shard.documents, shard.notes[ENDS] = contents.length(ENDS), contents.note_on(ENDS)


def _find_dataset(file: File, handle: h5py.File, name: str | None) -> tuple[str, h5py.Dataset]:
    found = handle.get(name or "data")
    if isinstance(found, h5py.Dataset):
        return name or "data", found
    if found is None and (link := handle.get(name or "data", getlink=True)) is not None:
        target = ":".join(
            getattr(link, part) for part in ("filename", "path") if hasattr(link, part)
        )
        raise DataError(
            f"{file.path}: {name or 'data'!r} is a link to {target}, which is missing or cannot be "
            "opened. Restore that."
        )
    names = layout.dataset_names(handle)
    if name is None and len(names) == 1:
        return names[0], handle[names[0]]
    raise layout.no_such_dataset(file, name, names)


def _array_of(
    file: File, handle: h5py.File, name: str | None, options: OpenOptions, depth: int = 0
) -> StoredArray:
    """Checks a dataset, and says where its bytes are."""
    name, dataset = _find_dataset(file, handle, name)
    dtype = dataset.dtype if dataset.size else np.dtype("u1")  # np.array([]) is of floats
    plain = dtype.kind in "iu" and dataset.id.get_type() == h5py.h5t.py_create(np.dtype(dtype.str))
    code = integer_dtype(file.path, np.dtype("u1") if options.rows and dtype.kind == "b" else dtype)
    if not dataset.shape:
        raise DataError(f"{file.path}: {name!r} has rank 0, so it holds no tokens. Check the key.")
    array = StoredArray(file.path, code, dataset.shape, encoding=LIBRARY, name=name)
    if not array.size:
        return array
    settings, home = dataset.id.get_create_plist(), file
    if dataset.id.fileno != handle.id.fileno:  # an external link
        home, plain = _find_source(file, dataset.file.filename, options), False
        array.needs = [home.path]
    if settings.get_layout() == h5py.h5d.VIRTUAL:
        inspect_source = functools.partial(_inspect_source, file, options, depth)
        _check_virtual(home, dataset, array, options, inspect_source)
    elif settings.get_external_count():  # HDF5 would look in the working directory
        raise DataError(
            f"{file.path} keeps {name!r} in raw files, such as {dataset.external[0][0]}. Open "
            f"those with dtype={dtype.str!r}."
        )
    elif settings.get_layout() == h5py.h5d.CHUNKED:
        _find_chunks(file, dataset, array, plain)
    elif not dataset.id.get_storage_size():
        raise _unwritten(file, name)
    elif plain and settings.get_layout() == h5py.h5d.CONTIGUOUS:
        array.offset, array.encoding = dataset.id.get_offset(), PLAIN
    return array


def _unwritten(file: File, name: str) -> DataError:
    return DataError(
        f"{file.path}: parts of {name!r} were never written, and unwritten chunks would read as "
        "zeros. Write the file again."
    )


def _find_chunks(file: File, dataset: h5py.Dataset, array: StoredArray, plain: bool) -> None:
    settings, shape, chunk = dataset.id.get_create_plist(), dataset.shape, dataset.chunks
    filters = tuple(settings.get_filter(i)[0] for i in range(settings.get_nfilters()))
    _check_filters(file, filters)
    array.unit = math.prod(chunk) if filters else 0
    found: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(
        lambda c: found.append((c.chunk_offset[0], c.byte_offset, c.size, c.filter_mask))
    )
    if len(found) < math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=True)):
        raise _unwritten(file, array.name)
    table = np.array(found, np.int64)
    table = table[np.argsort(table[:, 0])]
    if not plain or chunk[1:] != shape[1:] or filters not in ((), *_DECODED) or table[:, 3].any():
        return
    if not np.array_equal(table[:, 0], np.arange(0, shape[0], chunk[0])):
        return  # HDF5 misreports the places where only a later axis is unlimited
    blocks = table[:, :3] * [math.prod(shape[1:]), 1, 1]
    if dataset.file.userblock_size and h5py.version.hdf5_version_tuple < (2,):
        return  # older versions of HDF5 differ on whether offsets count the user block
    if not filters:  # chunks that adjoin in the file are one block
        firsts = np.flatnonzero(np.r_[True, blocks[1:, 1] != blocks[:-1, 1] + blocks[:-1, 2]])
        blocks = np.c_[blocks[firsts, :2], np.add.reduceat(blocks[:, 2], firsts)]
    array.blocks, array.encoding = blocks, PLAIN
    if filters:
        array.encoding = f"{_DECODED[filters]}:{array.unit * dataset.dtype.itemsize}"


def _check_filters(file: File, filters: Sequence[int]) -> None:
    if not all(map(h5py.h5z.filter_avail, filters)):
        _load_plugins()
    for number in filters:
        if not h5py.h5z.filter_avail(number):
            raise DataError(
                f"{file.path} needs HDF5 filter {number}, which is missing. hdf5plugin has the "
                f"common ones. {install_hint('filters')}"
            )


def _load_plugins() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401


def _inspect_source(
    file: File, options: OpenOptions, depth: int, source: File, name: str
) -> StoredArray:
    if depth >= _DEEPEST:
        raise DataError(f"{file.path} nests virtual datasets over {depth} deep. {_COPY}.")
    try:
        with open_hdf5(source) as handle:
            return _array_of(source, handle, name, options, depth + 1)
    except DataError as error:
        if depth:
            raise
        raise DataError(f"{file.path} is a virtual dataset with a bad source: {error}") from error


def _find_source(file: File, name: str, options: OpenOptions) -> File:
    """Finds a file where HDF5 looks for it, but never by the working directory."""
    if not file.system.local:
        raise DataError(f"{file.path} keeps its data in other files, so it needs a local path.")
    folder, real = (os.path.dirname(path) for path in (file.path, os.path.realpath(file.path)))
    relative = os.path.basename(name) if os.path.isabs(name) else name
    for home, path in ((folder, name), (folder, relative), (real, relative)):
        if source := options.beside(file, os.path.normpath(os.path.join(home, path))):
            return source
    raise DataError(f"{file.path} takes its data from {name}, which is missing. Restore that file.")


def _check_virtual(
    file: File,
    dataset: h5py.Dataset,
    array: StoredArray,
    options: OpenOptions,
    inspect_source: Callable[[File, str], StoredArray],
) -> None:
    """Checks that its sources fill a virtual dataset, and notes them in `array`."""
    needs, selections = set(array.needs), []
    opened: collections.Counter[int] = collections.Counter()  # row -> sources that begin, less end
    for here, path, name, there in dataset.virtual_sources():
        source = file if path == "." else _find_source(file, path.replace("%%", "%"), options)
        inner = inspect_source(source, name)
        try:
            count = here.get_select_npoints()
        except RuntimeError:
            remedy = "Make it again with mappings of a fixed size"
            raise _unsupported_error(file, "has a mapping without an end", remedy) from None
        if not count:
            continue
        reach = () if _is_all(there) else there.get_select_bounds()[1]
        if inner.size < count or any(i >= n for i, n in zip(reach, inner.shape, strict=False)):
            raise DataError(f"{file.path} maps more of {source.path} than there is. Restore that.")
        if not np.can_cast(inner.dtype, dataset.dtype):
            fault = f"would clip {np.dtype(inner.dtype)} ids to {dataset.dtype}"
            raise _unsupported_error(file, fault, "Make it again with a type that holds them")
        needs |= {source.path, *inner.needs}
        selections.append(here)
        first, last = (corner[0] for corner in here.get_select_bounds())
        opened[first] += 1 + len(inner.needs)
        opened[last + 1] -= 1 + len(inner.needs)
    at_once = max(itertools.accumulate(opened[row] for row in sorted(opened)), default=1)
    if at_once > _MOST_OPEN:
        raise _unsupported_error(file, f"interleaves or nests over {_MOST_OPEN} files", _COPY)
    if _count_covered(selections, may_overlap=at_once > 1) < dataset.size:
        raise DataError(
            f"{file.path}: parts of {array.name!r} have no source and were never written, so they "
            "would read as zeros. Write the file again."
        )
    array.needs, array.notes = sorted(needs), {"cuts": sorted(opened), "at_once": at_once}


def _is_all(selection: h5py.h5s.SpaceID) -> bool:
    return selection.get_select_type() == h5py.h5s.SEL_ALL


def _count_covered(selections: list[h5py.h5s.SpaceID], may_overlap: bool) -> int:
    if not may_overlap or any(map(_is_all, selections)):
        return sum(selection.get_select_npoints() for selection in selections)
    union = selections[0].copy()
    for selection in selections[1:]:  # `combine_select` would need h5py 3.16
        for start, stride, count, block in _slabs(selection):
            union.select_hyperslab(start, count, stride, block, h5py.h5s.SELECT_OR)
    return union.get_select_npoints()


def _slabs(selection: h5py.h5s.SpaceID) -> list[tuple[tuple[int, ...], ...]]:
    """Returns the start, stride, count and block of each regular part of a selection."""
    if selection.is_regular_hyperslab():
        return [selection.get_regular_hyperslab()]
    ones = (1,) * len(selection.shape)
    corners = selection.get_select_hyper_blocklist()
    return [(tuple(first), ones, ones, tuple(last - first + 1)) for first, last in corners]


def _unsupported_error(file: File, what: str, remedy: str) -> DataError:
    return DataError(f"The virtual dataset in {file.path} {what}. {remedy}.")
