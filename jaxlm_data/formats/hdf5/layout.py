"""Where the datasets of our HDF5 files lie, so that they can be read and checked without libhdf5.

One flipped bit in a header can crash or hang libhdf5, and it checks no values. So a shard's
*layout* is taken once, when it has just been written, and goes into the manifest:

    {"mark": our attribute, "datasets": {name: {"dtype", "shape", and "offset" or "chunk"}}}

What would be too large for a manifest lies in the file, as more datasets:

- `jaxlm_data.checksums` has the CRC-32C of each KiB of the file's first `bytes` bytes, which hold
  all the other datasets. Each begins from `seed`, which comes from the file's content and is in the
  layout too. So a sound shard in the wrong place fails as a damaged one does.
- `jaxlm_data.record_checksums` is the same for the ArrayRecord file beside an index.
- `jaxlm_data.chunks.NAME` says where the gzip chunks of the dataset NAME begin and end, as int64
  steps from each of those places to the next, compressed with zlib.
"""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import Array, Ints, block_sums
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import OpenOptions, StoredArray
from jaxlm_data.io.checksums import BLOCK, Mismatch, mismatch_error, read_checked
from jaxlm_data.io.files import Checksums, File

MARK = "jaxlm_data"  # the file attribute, a JSON object, that says what our files hold
CHECKSUMS, RECORD_CHECKSUMS = f"{MARK}.checksums", f"{MARK}.record_checksums"
_CHUNKS = f"{MARK}.chunks."
_STRETCH = 1 << 18  # bytes that are summed at a time, few enough for the CPU's cache

Layout = dict[str, Any]


def dataset_names(handle: h5py.File) -> list[str]:
    names: list[str] = []
    handle.visititems(lambda n, item: names.append(n) if isinstance(item, h5py.Dataset) else None)
    return names


def describe(handle: h5py.File, mark: dict[str, Any]) -> Layout:
    """Returns the layout of a file of ours that has checksums."""
    datasets = {}
    for name in dataset_names(handle):
        dataset = handle[name]
        facts = {"dtype": dataset.dtype.str, "shape": list(dataset.shape)}
        if dataset.chunks:
            facts["chunk"] = dataset.chunks[0]
        else:
            facts["offset"] = dataset.id.get_offset() or 0  # an empty one has none
        if name in (CHECKSUMS, RECORD_CHECKSUMS):
            facts |= {key: int(dataset.attrs[key]) for key in ("bytes", "seed")}
        datasets[name] = facts
    return {"mark": mark, "datasets": datasets}


def add_chunk_tables(handle: h5py.File) -> None:
    """Notes where the chunks of a file that is being written lie. They must all be written."""
    handle.flush()
    for name in dataset_names(handle):
        if (dataset := handle[name]).chunks:
            chunks: list[Any] = []
            dataset.id.chunk_iter(chunks.append)
            chunks.sort(key=lambda chunk: chunk.chunk_offset)
            edges = np.array([(c.byte_offset, c.byte_offset + c.size) for c in chunks], "<i8")
            table = zlib.compress(np.diff(edges.ravel(), prepend=0).data)
            handle.create_dataset(_CHUNKS + name, data=bytearray(table), track_times=False)


def reserve_checksums(handle: h5py.File, name: str, path: Path, size: int) -> Checksums:
    """Makes room for the checksums of a file's first `size` bytes, for `write_checksums`."""
    seed = 0
    for data in _stretches(path, size):
        seed = core.crc32c(data, seed)
    zeros = np.zeros(-(-size // BLOCK), "<u4")
    # It gets its name last, since that may free space among the bytes that it is to cover.
    handle[name] = dataset = handle.create_dataset(None, data=zeros, track_times=False)
    dataset.attrs.update({"bytes": size, "seed": seed})
    offset = dataset.id.get_offset()
    if name == CHECKSUMS and offset < size:
        raise RuntimeError(f"HDF5 put the checksums at {offset}, among the {size} bytes to cover.")
    return Checksums(None, offset, size, seed)


def write_checksums(target: IO[bytes], checksums: Checksums, path: Path) -> None:
    """Fills in what was reserved. HDF5 must have closed `target`, whose headers may be covered."""
    target.seek(checksums.offset)
    for data in _stretches(path, checksums.size):
        target.write(block_sums(data, checksums.seed))


def _stretches(path: Path, size: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        for start in range(0, size, _STRETCH):
            yield file.read(min(_STRETCH, size - start))


def no_such_dataset(file: File, name: str | None, names: list[str]) -> DataError:
    there = ", ".join(map(repr, names[:20])) or "none"
    if len(names) > 20:
        there += ", …"
    return DataError(
        f"{file.path} has no dataset {name or 'data'!r}. Its datasets are: {there}. "
        "Name one with key= (Corpus) or columns= (Samples)."
    )


def _extent(array: StoredArray) -> tuple[int, int]:
    """Returns the offset and the size of the bytes among which an array's lie."""
    if array.blocks is None:
        return array.offset, array.size * np.dtype(array.dtype).itemsize
    first = int(array.blocks[:, 1].min())
    return first, int(array.blocks[:, 1:].sum(1).max()) - first


class ByLayout:
    """The datasets of a file, as its layout gives them. `ByLibrary` in format.py is its like."""

    def __init__(self, file: File, layout: Layout) -> None:
        self.file, self.mark, self._datasets = file, layout["mark"], layout["datasets"]

    def checksums(self, name: str, home: File | None = None) -> Checksums:
        facts = self._datasets[name]
        return Checksums(home, facts["offset"], facts["bytes"], facts["seed"])

    def array(self, name: str | None, options: OpenOptions) -> StoredArray:
        if name is None and "data" in self._datasets:
            return self._array("data")
        names = [each for each in self._datasets if not each.startswith(f"{MARK}.")]
        wanted = names[0] if name is None and len(names) == 1 else (name or "data").strip("/")
        if wanted not in self._datasets:
            raise no_such_dataset(self.file, name, names)
        return self._array(wanted)

    def _array(self, name: str) -> StoredArray:
        facts = self._datasets[name]
        offset = facts.get("offset", 0)
        array = StoredArray(self.file.path, facts["dtype"], facts["shape"], offset, name=name)
        if "chunk" in facts:
            steps = zlib.decompress(self._values(_CHUNKS + name)[0].data)
            starts, stops = np.frombuffer(steps, "<i8").cumsum().reshape(-1, 2).T
            array.unit = facts["chunk"] * math.prod(array.shape[1:])
            array.blocks = np.c_[np.arange(len(starts)) * array.unit, starts, stops - starts]
            array.encoding = f"gzip:{array.unit * np.dtype(array.dtype).itemsize}"
        return array

    def length(self, name: str) -> int:
        return self._datasets[name]["shape"][0]

    def read(self, *names: str) -> list[Ints]:
        """Reads and checks whole datasets, such as the document ends."""
        return [values.astype(np.int64, copy=False) for values in self._values(*names)]

    def _values(self, *names: str) -> list[Array]:
        arrays = [self._array(name) for name in names]
        requests = [(self.file, *_extent(array)) for array in arrays]
        try:
            replies = read_checked(self.file.system, requests)
        except Mismatch as mismatch:
            what = f"the values of its {names[mismatch.number]!r}"
            raise mismatch_error(self.file, what) from None
        values = []
        for array, (_, first, _), data in zip(arrays, requests, replies, strict=True):
            if array.blocks is not None:
                chunks = (data[at - first :][:size] for _, at, size in array.blocks.tolist())
                data = memoryview(b"".join(map(zlib.decompress, chunks)))
            values.append(np.frombuffer(data, array.dtype, array.size))
        return values

    def note_on(self, name: str) -> Layout:
        """Returns as much of the layout as reading one dataset later needs."""
        needed = {name: self._datasets[name]}
        if "chunk" in needed[name]:
            needed[_CHUNKS + name] = self._datasets[_CHUNKS + name]
        return {"mark": {}, "datasets": needed}
