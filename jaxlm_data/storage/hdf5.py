"""HDF5. h5py finds where the bytes lie, and reads them itself only in the unusual layouts."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints
from jaxlm_data.errors import DataError, NotACorpus, install_hint
from jaxlm_data.storage import cerebras, native
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.files import File, atomic, truncated
from jaxlm_data.storage.shard import VERSION, Array, Probe, Shard, check_version, integer_dtype

SUFFIX = ".h5"
MARK = "jaxlm_data"  # the file attribute, a JSON object, that says what our files hold
ENDS = "document_ends"
_DEEPEST = 8  # virtual datasets within virtual datasets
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
    dtype = dataset.dtype
    plain = dtype.kind in "iu" and dataset.id.get_type() == h5py.h5t.py_create(np.dtype(dtype.str))
    code = integer_dtype(file.path, np.dtype("u1") if probe.rows and dtype.kind == "b" else dtype)
    if not dataset.shape:
        raise DataError(f"{file.path}: {name!r} has rank 0, so it holds no tokens. Check the key.")
    array = Array(file.path, code, dataset.shape, t.LIBRARY, "hdf5", name).at(0)
    if not array.size:
        return array
    settings, needs = dataset.id.get_create_plist(), []
    if dataset.id.fileno != handle.id.fileno:  # an external link
        needs, plain = [_source(file, dataset.file.filename, probe).path], False
    if settings.get_layout() == h5py.h5d.VIRTUAL:
        needs += _check_virtual(file, dataset, probe, depth)
    elif settings.get_external_count():
        needs += [_source(file, path, probe).path for path, _, _ in dataset.external]
    elif settings.get_layout() == h5py.h5d.CHUNKED:
        _find_chunks(file, dataset, array, plain)
    elif not dataset.id.get_storage_size():
        raise _unwritten(file, name)
    elif plain and settings.get_layout() == h5py.h5d.CONTIGUOUS:
        array.at(dataset.id.get_offset()).codec = t.RAW
    array.needs = sorted(set(needs))
    if array.codec != t.LIBRARY and (array.blocks[:, 1] + array.blocks[:, 2]).max() > file.size:
        raise truncated(file.path)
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
    blocks = table[table[:, 0] < shape[0], :3] * [math.prod(shape[1:]), 1, 1]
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


def _source(file: File, name: str, probe: Probe) -> File:
    """Finds a file that `file` takes its data from, in the places where HDF5 looks."""
    if not file.system.local:
        raise DataError(
            f"{file.path} keeps its data in other files, so it must be on a local path."
        )
    folder = os.path.dirname(file.path)
    relative = os.path.basename(name) if os.path.isabs(name) else name
    for path in (os.path.join(folder, name), os.path.join(folder, relative), relative):
        if source := probe.beside(file, os.path.abspath(path)):
            return source
    raise DataError(f"{file.path} takes its data from {name}, which is missing. Restore that file.")


def _check_virtual(file: File, dataset: h5py.Dataset, probe: Probe, depth: int) -> list[str]:
    """Returns the files behind a virtual dataset, which must leave nothing to read as zeros."""
    if depth > _DEEPEST:
        raise DataError(f"{file.path} nests virtual datasets over {_DEEPEST} deep. Flatten them.")
    needs, covered = [], 0
    for here, path, name, there in dataset.virtual_sources():
        source = file if path == "." else _source(file, path, probe)
        try:
            with opened(source) as handle:
                array = array_of(source, handle, name, probe, depth + 1)
        except DataError as error:
            if depth:
                raise
            raise DataError(
                f"{file.path} is a virtual dataset with a bad source: {error}"
            ) from error
        count = here.get_select_npoints()
        whole = there.get_select_type() == h5py.h5s.SEL_ALL
        reach = () if whole or not count else there.get_select_bounds()[1]
        if array.size < count or any(i >= n for i, n in zip(reach, array.shape, strict=False)):
            raise DataError(f"{file.path} maps more of {source.path} than there is. Restore that.")
        if not np.can_cast(array.dtype, dataset.dtype):
            raise DataError(
                f"{file.path} would clip the {np.dtype(array.dtype)} ids of {source.path} to "
                f"{dataset.dtype}. Open the source files themselves."
            )
        needs += [source.path, *array.needs]
        covered += count
    if covered < dataset.size:
        raise _unwritten(file, dataset.name)
    return needs


def read(array: Array, spans: list[tuple[int, int]]) -> list[NDArray[Any]]:
    _load_plugins()
    width, results = math.prod(array.shape[1:]), []
    group = 16 if array.needs else len(spans)  # HDF5 keeps every source that it touches open
    for first in range(0, len(spans), group):
        with opened(array.files[array.path]) as handle:
            dataset = handle[array.name]
            for start, stop in spans[first : first + group]:
                rows = dataset[start // width : -(-stop // width)]
                results.append(rows.reshape(-1)[start % width :][: stop - start])
    return results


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
