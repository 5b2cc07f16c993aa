"""Writes HDF5 shards, and the index that lies beside an ArrayRecord shard."""

import contextlib
import json
import math
import tempfile
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints
from jaxlm_data.formats import cerebras
from jaxlm_data.formats.base import VERSION, WriteOptions
from jaxlm_data.io.atomic import atomic

MARK = "jaxlm_data"  # the file attribute, a JSON object, that says what our files hold
ENDS = "document_ends"


class Datasets:
    """Collects datasets piece by piece on disk, and then writes them as one HDF5 file."""

    def __init__(self, path: Path, compress: bool = False) -> None:
        self.path, self.compress = path, compress
        self.spools: dict[str, tuple[IO[bytes], np.dtype[Any], tuple[int, ...]]] = {}

    def append(self, name: str, values: Array) -> None:
        if name not in self.spools:
            spool = tempfile.TemporaryFile(dir=self.path.parent, prefix=".")  # noqa: SIM115
            self.spools[name] = spool, values.dtype, values.shape[1:]
        self.spools[name][0].write(np.ascontiguousarray(values).reshape(-1).data)

    def finish(self, mark: dict[str, Any], **attributes: int) -> None:
        # Through a Python file, a full disk is an ordinary OSError.
        with atomic(self.path) as name, open(name, "w+b") as file, h5py.File(file, "w") as handle:
            handle.attrs[MARK] = json.dumps({"version": VERSION, **mark})
            handle.attrs.update(attributes)
            for dataset, (spool, dtype, row) in self.spools.items():
                self._copy(handle, dataset, spool, dtype, row)

    def _copy(
        self,
        handle: h5py.File,
        name: str,
        spool: IO[bytes],
        dtype: np.dtype[Any],
        row: tuple[int, ...],
    ) -> None:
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


class Hdf5Writer:
    """Writes one shard in the layouts that Cerebras's reader takes."""

    def __init__(self, path: Path, options: WriteOptions) -> None:
        self.paths, self.options = [path], options
        self.datasets = Datasets(path, options.compress)
        self.mark: dict[str, Any] = {}
        self.count = 0

    def add_tokens(self, columns: Batch, ends: Ints | None) -> None:
        self.datasets.append("data", columns["tokens"].astype(self.options.dtype))
        self.mark = add_index(self.datasets, columns, ends, self.count)
        self.count += len(columns["tokens"])

    def add_rows(self, rows: Batch) -> None:
        inverted = self.options.inverted_mask
        datasets, places = cerebras.stacked(rows, inverted)
        for name, values in datasets.items():
            self.datasets.append(name, values)
        self.mark = {"rows": places, "inverted_mask": inverted}
        self.count += len(next(iter(rows.values())))

    def finish(self) -> None:
        attributes = {"n_examples": self.count} if "rows" in self.mark else {}
        self.datasets.finish(self.mark, **attributes)

    def close(self) -> None:
        self.datasets.close()


def add_index(datasets: Datasets, columns: Batch, ends: Ints | None, before: int) -> dict[str, Any]:
    """Appends what goes beside a corpus's tokens, and returns the mark that lists it."""
    others = [name for name in columns if name != "tokens"]
    for name in others:
        datasets.append(name, columns[name].astype("u1" if name == "loss_mask" else "<i4"))
    if ends is not None:
        datasets.append(ENDS, (ends + before).astype("<i8"))
    return {"columns": others, "documents": ends is not None}
