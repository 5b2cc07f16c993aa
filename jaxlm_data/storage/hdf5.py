"""HDF5. h5py finds where the bytes lie, and reads them itself only in the unusual layouts."""

import bisect
import contextlib
import functools
import itertools
import json
import math
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints
from jaxlm_data.errors import DataError, NotACorpus, install_hint
from jaxlm_data.storage import cerebras, native, virtual
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.files import File, atomic, truncated
from jaxlm_data.storage.shard import VERSION, Array, Probe, Shard, check_version, integer_dtype

SUFFIX = ".h5"
MARK = "jaxlm_data"  # the file attribute, a JSON object, that says what our files hold
ENDS = "document_ends"
_ONE_READER = threading.Lock()  # h5py runs one call at a time in any case
_CODECS: dict[tuple[int, ...], int] = {(): t.RAW}
if native.HAS_DEFLATE:
    _CODECS |= {(1,): t.GZIP, (2, 1): t.SHUFFLED_GZIP}


@contextlib.contextmanager
def opened(file: File) -> Iterator[h5py.File]:
    """Opens a file with h5py, and turns whatever goes wrong into a `DataError`."""
    try:
        if file.system.local:
            try:
                handle = h5py.File(file.path, "r")
            except OSError:  # some network file systems have no locks
                handle = h5py.File(file.path, "r", locking=False)
        else:
            from jaxlm_data.storage.remote import Reader

            handle = h5py.File(Reader(file), "r")
        with handle:
            if handle.mode != "r":  # our reads would miss what it has not flushed
                raise DataError(f"{file.path} is open for writing in this process. Close it first.")
            yield handle
    except (OSError, KeyError, RuntimeError) as error:
        if "truncated file" in str(error):
            raise truncated(file.path) from error
        if "signature not found" in str(error):
            raise DataError(
                f"{file.path} is not an HDF5 file. Restore it; or, for bare tokens, give dtype."
            ) from error
        raise DataError(
            f"{file.path} is damaged or cannot be read ({error}). Restore the file."
        ) from error


def mark_of(file: File, handle: h5py.File) -> dict[str, Any]:
    """Returns what we noted in a file of ours, or nothing."""
    if not h5py.h5a.exists(handle.id, MARK.encode()):
        return {}
    try:
        mark = dict(json.loads(handle.attrs[MARK]))
    except (ValueError, TypeError) as error:
        raise DataError(f"{file.path} has a damaged attribute {MARK!r}. Restore it.") from error
    check_version(file.path, mark.get("version"))
    return mark


def inspect(file: File, probe: Probe) -> Shard:
    with opened(file) as handle:
        mark = mark_of(file, handle)
        shard = Shard(file.path, "hdf5", {}, ours=bool(mark))
        if probe.rows:
            stored = [place[0] for place in mark.get("rows", {}).values()]
            names = {name: name for name in probe.datasets or stored} or {"data": None}
            shard.facts = {"rows": mark.get("rows"), "inverted_mask": mark.get("inverted_mask")}
        elif "rows" in mark and probe.key is None:
            raise NotACorpus(
                f"{file.path} holds rows, not a corpus of rank 1. Read it with Samples."
            )
        else:
            names = {"tokens": probe.key}
            if probe.key in (None, "data"):
                names |= {name: name for name in mark.get("columns", ())}
                shard.documents = len(handle[ENDS]) if mark.get("documents") else None
        for column, name in names.items():
            shard.arrays[column] = array = array_of(file, handle, name, probe)
            if not probe.rows and len(array.shape) != 1:
                raise NotACorpus(
                    f"{file.path}: a corpus must have rank 1, but {array.name!r} has shape "
                    f"{tuple(array.shape)}. Read ready-made rows with Samples."
                )
        return shard


def _dataset(file: File, handle: h5py.File, name: str | None) -> tuple[str, h5py.Dataset]:
    found = handle.get(name or "data")
    if isinstance(found, h5py.Dataset):
        return name or "data", found
    names: list[str] = []
    handle.visititems(lambda n, item: names.append(n) if isinstance(item, h5py.Dataset) else None)
    if name is None and len(names) == 1:
        return names[0], handle[names[0]]
    there = ", ".join(map(repr, names[:20])) + (", …" if len(names) > 20 else "") or "none"
    raise DataError(
        f"{file.path} has no dataset {name or 'data'!r}. Its datasets are: {there}. "
        "Name one with key= (Corpus) or columns= (Samples)."
    )


def array_of(
    file: File, handle: h5py.File, name: str | None, probe: Probe, depth: int = 0
) -> Array:
    """Checks a dataset, and says where its bytes are."""
    name, dataset = _dataset(file, handle, name)
    dtype = dataset.dtype if dataset.size else np.dtype("u1")  # np.array([]) is of floats
    plain = dtype.kind in "iu" and dataset.id.get_type() == h5py.h5t.py_create(np.dtype(dtype.str))
    code = integer_dtype(file.path, np.dtype("u1") if probe.rows and dtype.kind == "b" else dtype)
    if not dataset.shape:
        raise DataError(f"{file.path}: {name!r} has rank 0, so it holds no tokens. Check the key.")
    array = Array(file.path, code, dataset.shape, t.LIBRARY, "hdf5", name).at(0)
    if not array.size:
        return array
    settings, home = dataset.id.get_create_plist(), file
    if dataset.id.fileno != handle.id.fileno:  # an external link
        home, plain = virtual.source_of(file, dataset.file.filename, probe), False
        array.needs = [home.path]
    if settings.get_layout() == h5py.h5d.VIRTUAL:
        look = functools.partial(_virtual_source, file, probe, depth)
        virtual.check(home, dataset, array, probe, look)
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
        array.at(dataset.id.get_offset()).codec = t.RAW
    return array


def _unwritten(file: File, name: str) -> DataError:
    return DataError(
        f"{file.path}: parts of {name!r} were never written, and unwritten chunks would read as "
        "zeros. Write the file again."
    )


def _find_chunks(file: File, dataset: h5py.Dataset, array: Array, plain: bool) -> None:
    settings, shape, chunk = dataset.id.get_create_plist(), dataset.shape, dataset.chunks
    filters = tuple(settings.get_filter(i)[0] for i in range(settings.get_nfilters()))
    _check_filters(file, filters)
    array.unit = math.prod(chunk) if filters else 0
    found: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda c: found.append((c[0][0], c[2], c[3], c[1])))
    if len(found) < math.prod(-(-size // step) for size, step in zip(shape, chunk, strict=True)):
        raise _unwritten(file, array.name)
    table = np.array(found, np.int64)
    table = table[np.argsort(table[:, 0])]
    if not plain or chunk[1:] != shape[1:] or filters not in _CODECS or table[:, 3].any():
        return
    if not np.array_equal(table[:, 0], np.arange(0, shape[0], chunk[0])):
        return  # HDF5 misreports the places where only a later axis is unlimited
    blocks = table[:, :3] * [math.prod(shape[1:]), 1, 1]
    if dataset.file.userblock_size and h5py.version.hdf5_version_tuple < (2,):
        return  # older versions of HDF5 differ on whether offsets count the user block
    if not filters:  # chunks that adjoin in the file are one block
        firsts = np.flatnonzero(np.r_[True, blocks[1:, 1] != blocks[:-1, 1] + blocks[:-1, 2]])
        blocks = np.c_[blocks[firsts, :2], np.add.reduceat(blocks[:, 2], firsts)]
    array.codec, array.blocks = _CODECS[filters], blocks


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


def _virtual_source(file: File, probe: Probe, depth: int, source: File, name: str) -> Array:
    if depth >= virtual.DEEPEST:
        raise DataError(f"{file.path} nests virtual datasets over {depth} deep. Flatten them.")
    try:
        with opened(source) as handle:
            return array_of(source, handle, name, probe, depth + 1)
    except DataError as error:
        if depth:
            raise
        raise DataError(f"{file.path} is a virtual dataset with a bad source: {error}") from error


def read(array: Array, spans: list[tuple[int, int]]) -> list[NDArray[Any]]:
    _load_plugins()
    width, cuts = math.prod(array.shape[1:]), array.hints.get("cuts", [])
    runs = []  # (span, first row, last row), cut where a virtual dataset changes source
    for i, (start, stop) in enumerate(spans):
        first, last = start // width, -(-stop // width)
        inner = cuts[bisect.bisect_right(cuts, first) : bisect.bisect_left(cuts, last)]
        runs += [(i, a, b) for a, b in itertools.pairwise([first, *inner, last])]
    # HDF5 keeps each source that it has touched open until no thread has the file open.
    group = virtual.MOST_OPEN // array.hints["at_once"] if cuts else len(runs)
    parts: list[list[NDArray[Any]]] = [[] for _ in spans]
    for at in range(0, len(runs), group):
        with _ONE_READER, opened(array.files[array.path]) as handle:
            dataset = handle[array.name]
            for i, first, last in runs[at : at + group]:
                parts[i].append(dataset[first:last].reshape(-1))
    return [np.concatenate(p)[a % width :][: b - a] for p, (a, b) in zip(parts, spans, strict=True)]


def document_ends(shard: Shard, files: Mapping[str, File]) -> Iterator[Ints]:
    with opened(files[shard.facts.get("index", shard.path)]) as handle:
        ends = handle[ENDS][:].astype(np.int64)
    yield ends


class Datasets:
    """Collects datasets piece by piece on disk, and then writes them as one HDF5 file."""

    def __init__(self, path: Path, compress: bool = False) -> None:
        self.path, self.compress = path, compress
        self.spools: dict[str, tuple[Any, np.dtype[Any], tuple[int, ...]]] = {}

    def append(self, name: str, values: NDArray[Any]) -> None:
        if name not in self.spools:
            spool = tempfile.TemporaryFile(dir=self.path.parent, prefix=".")  # noqa: SIM115
            self.spools[name] = spool, values.dtype, values.shape[1:]
        self.spools[name][0].write(np.ascontiguousarray(values).reshape(-1).data)

    def finish(self, mark: dict[str, Any], **attributes: Any) -> None:
        # Through a Python file, a full disk is an ordinary OSError.
        with atomic(self.path) as name, open(name, "w+b") as file, h5py.File(file, "w") as handle:
            handle.attrs[MARK] = json.dumps({"version": VERSION, **mark})
            handle.attrs.update(attributes)
            for dataset, (spool, dtype, row) in self.spools.items():
                self._copy(handle, dataset, spool, dtype, row)

    def _copy(self, handle: h5py.File, name: str, spool: Any, dtype: Any, row: Any) -> None:
        row_bytes = dtype.itemsize * math.prod(row)
        count, options = spool.tell() // row_bytes, {}
        if self.compress and count:
            chunk = 1 if row else min(count, 4096)
            options = {"chunks": (chunk, *row), "compression": "gzip"}
        dataset = handle.create_dataset(name, (count, *row), dtype, track_times=False, **options)
        spool.seek(0)
        step = max(1, (1 << 22) // row_bytes)
        for start in range(0, count, step):
            data = np.frombuffer(spool.read(step * row_bytes), dtype)
            dataset[start : start + step] = data.reshape(-1, *row)

    def close(self) -> None:
        for spool, _, _ in self.spools.values():
            with contextlib.suppress(OSError):
                spool.close()


class Writer:
    """Writes one shard in the layouts that Cerebras's reader takes."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.paths, self.settings = [path], settings
        self.datasets = Datasets(path, settings["compress"])
        self.mark: dict[str, Any] = {}
        self.count = 0

    def add_tokens(self, columns: Mapping[str, NDArray[np.int32]], ends: Ints | None) -> None:
        """Appends tokens, with their other columns and the ends that fall among them."""
        self.datasets.append("data", columns["tokens"].astype(self.settings["dtype"]))
        self.mark = add_index(self.datasets, columns, ends, self.count)
        self.count += len(columns["tokens"])

    def add_rows(self, rows: Mapping[str, NDArray[np.int32]]) -> None:
        inverted = self.settings["inverted_mask"]
        datasets, places = cerebras.stacked(rows, inverted)
        for name, values in datasets.items():
            self.datasets.append(name, values)
        self.mark = {"rows": places, "inverted_mask": inverted}
        self.count += len(next(iter(rows.values())))

    def finish(self) -> None:
        self.datasets.finish(self.mark, **{"n_examples": self.count} if "rows" in self.mark else {})

    def close(self) -> None:
        self.datasets.close()


def add_index(
    datasets: Datasets, columns: Mapping[str, NDArray[np.int32]], ends: Ints | None, before: int
) -> dict[str, Any]:
    """Appends what goes beside a corpus's tokens, and returns the mark that lists it."""
    others = [name for name in columns if name != "tokens"]
    for name in others:
        datasets.append(name, columns[name].astype("u1" if name == "loss_mask" else "<i4"))
    if ends is not None:
        datasets.append(ENDS, (ends + before).astype("<i8"))
    return {"columns": others, "documents": ends is not None}
