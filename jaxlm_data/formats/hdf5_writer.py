"""Writes HDF5 shards, and the index that lies beside an ArrayRecord shard."""

from pathlib import Path
from typing import Any

from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.formats import cerebras
from jaxlm_data.formats.base import WriteOptions
from jaxlm_data.formats.hdf5_datasets import Datasets

ENDS = "document_ends"


class Hdf5Writer:
    """Writes one shard in the layouts that Cerebras's reader takes."""

    def __init__(self, path: Path, options: WriteOptions) -> None:
        self.paths, self.options = [path], options
        self.datasets = Datasets(path, options.compress)
        self.count = 0

    def add_tokens(self, columns: Batch, ends: Ints | None) -> None:
        self.datasets.mark = corpus_mark(columns, ends)
        self.datasets.append("data", columns["tokens"].astype(self.options.dtype))
        add_index(self.datasets, columns, ends, self.count)
        self.count += len(columns["tokens"])

    def add_rows(self, rows: Batch) -> None:
        inverted = self.options.inverted_mask
        datasets, places = cerebras.stacked(rows, inverted)
        self.datasets.mark = {"rows": places, "inverted_mask": inverted}
        self.count += len(next(iter(rows.values())))
        self.datasets.counts["n_examples"] = self.count
        for name, values in datasets.items():
            self.datasets.append(name, values)

    def finish(self) -> None:
        self.datasets.finish()

    def close(self) -> None:
        self.datasets.close()


def corpus_mark(columns: Batch, ends: Ints | None) -> dict[str, Any]:
    """Lists what goes beside a corpus's tokens."""
    return {
        "columns": [name for name in columns if name != "tokens"],
        "documents": ends is not None,
    }


def add_index(datasets: Datasets, columns: Batch, ends: Ints | None, before: int) -> None:
    """Appends what goes beside a corpus's tokens."""
    for name, values in columns.items():
        if name != "tokens":
            datasets.append(name, values.astype("u1" if name == "loss_mask" else "<i4"))
    if ends is not None:
        datasets.append(ENDS, (ends + before).astype("<i8"))
