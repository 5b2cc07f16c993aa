"""Seeded ready-made rows in every HDF5 layout that `Samples` reads.

A catalog entry has `paths` and `options` for `Samples`, and the `columns` and `length` of its rows.
"""

import itertools
import json
import random

import h5py
import numpy as np

from comparison.corpora import DTYPES, HDF5_LAYOUTS, hdf5_options, numbers, shards
from tests import helpers

LENGTHS = (8, 24, 64)
PLAIN = ["tokens", "mask", "targets"]
PACKED = [*PLAIN, "attention_span", "positions"]
# What `data` stacks, the columns= that reads it, and the columns that come out.
LAYOUTS = {
    "flat": (None, None, ["tokens", "mask"]),
    "plain": (PLAIN, None, PLAIN),
    "packed": (PACKED, None, [*PACKED, "segment_ids"]),
    "listed": (
        ["tokens", "positions", "mask", "targets"],
        ["tokens", None, "mask", "targets"],
        PLAIN,
    ),
    "mapped": (
        ["mask", "tokens"],
        {"tokens": 1, "mask": 0, "targets": ["labels", 0], "next": "next_labels"},
        [*PLAIN, "next"],
    ),
}


def row(rng, length):
    """One row of a few segments and then padding, as Cerebras packs it."""
    used = rng.choice([length, rng.randint(3, length)])
    cuts = [0, *sorted(rng.sample(range(1, used), rng.randint(0, 2))), used]
    values = {name: np.zeros(length, int) for name in PACKED}
    for start, stop in itertools.pairwise(cuts):
        values["positions"][start:stop] = np.arange(stop - start)
        values["attention_span"][start:stop] = np.arange(stop - start)[::-1]
    values["tokens"][:used] = rng.choices(range(2, 120), k=used)
    values["targets"][:used] = rng.choices(range(2, 120), k=used)
    values["mask"][rng.randint(0, 2) : used] = 1
    return values


def write_file(rng, path, rows, layout, storage, dtype):
    stacked = LAYOUTS[layout][0]
    if stacked is None:
        data = np.array([values["tokens"] for values in rows], dtype)
    else:
        data = np.array([[values[name] for name in stacked] for values in rows], dtype)
    options = hdf5_options(rng, storage, data.shape)
    if "chunks" in options and rng.random() < 0.3:  # chunks that split a row
        options["chunks"] = (*options["chunks"][:-1], 5)
    helpers.h5(path, data, **options)
    if layout == "mapped":
        with h5py.File(path, "a") as file:
            file["labels"] = np.array([[values["targets"]] for values in rows], dtype)
            file["next_labels"] = numbers(rng).randint(0, 2, len(rows))


def write_folder(rng, folder, layout, length, inversion):
    _, columns, given = LAYOUTS[layout]
    rows = [row(rng, length) for _ in range(rng.choice([20, 150]))]
    if inversion:
        rows = [values | {"mask": 1 - values["mask"]} for values in rows]
    storage, dtype = rng.choice(list(HDF5_LAYOUTS)), rng.choice(DTYPES)
    for i, part in enumerate(shards(rng, rows)):
        write_file(rng, folder / f"{i}.h5", part, layout, storage, dtype)
    options = {"columns": columns} if columns else {}
    if inversion == "argument":
        options["inverted_mask"] = True
    if inversion == "file":
        params = {"processing": {"inverted_mask": True}}
        (folder / "data_params.json").write_text(json.dumps(params))
    return {
        "paths": str(folder),
        "options": options,
        "columns": given,
        "length": length,
        "remote": True,
    }


def write_all(root, seed):
    entries = []
    for layout, length, inversion in itertools.product(LAYOUTS, LENGTHS, ["", "argument", "file"]):
        if layout == "flat" and inversion:
            continue  # it stores no mask
        folder = root / f"{layout}-{len(entries)}"
        rng = random.Random(f"{seed} {folder.name}")
        entries.append(write_folder(rng, folder, layout, length, inversion))
    return entries
