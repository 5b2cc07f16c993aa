"""Seeded token files in every format and layout that others write.

A catalog entry has `paths` and `options` for `Corpus`, and `remote`: whether URLs can read them.
"""

import itertools
import random
import struct

import h5py
import numpy as np

from tests import helpers

EOS, BOS = 0, 1
DTYPES = [
    "|u1",
    "|i1",
    *(order + kind + width for order in "<>" for kind in "ui" for width in "248"),
]
MEGATRON_CODES = {"|u1": 1, "|i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8}
HDF5_LAYOUTS = {
    "contiguous": {},
    "userblock": {"userblock_size": 512},
    "chunked": {"chunks": True},
    "gzip": {"chunks": True, "compression": "gzip"},
    "shuffle": {"chunks": True, "compression": "gzip", "shuffle": True},
    "lzf": {"chunks": True, "compression": "lzf"},
    "checksum": {"chunks": True, "fletcher32": True},
}
RECORD_LAYOUTS = [
    "group_size:1,uncompressed",
    "group_size:1,zstd",
    "group_size:1,brotli",
    "group_size:7,uncompressed",
    "group_size:16,zstd",
]


def numbers(rng):
    return np.random.RandomState(rng.getrandbits(32))


def documents(rng, dtype, empty=False):
    """Few counts of documents occur, so that `Pairs` finds partners."""
    count, longest = rng.choice([(40, 12), (40, 300), (200, 30), (200, 90), (1500, 160)])
    top = min(np.iinfo(dtype).max, rng.choice([120, 50_000, 200_000, 2**31 - 1]))
    draw = numbers(rng)
    lengths = draw.randint(1, longest, count)
    lengths[rng.randrange(count)] *= 9
    if empty:
        lengths[draw.rand(count) < 0.1] = 0
    return [draw.randint(2, top + 1, length).astype(dtype) for length in lengths]


def marked_stream(rng, dtype):
    """Returns tokens for a format that stores no documents, and the entry that finds them."""
    marks = rng.choice([{"eos_id": EOS}] * 4 + [{"bos_id": BOS}] * 2 + [{}])
    if rng.random() < 0.1:
        marks = {"eos_id": EOS, "bos_id": BOS}
    before = np.array([BOS] if "bos_id" in marks else [], dtype)
    after = np.array([EOS] if "eos_id" in marks else [], dtype)
    bodies = documents(rng, dtype, empty=rng.random() < 0.3)
    tokens = np.concatenate([part for body in bodies for part in (before, body, after)])
    if len(bodies[-1]) and rng.random() < 0.3:
        tokens = tokens[:-1]  # the last document has no end mark
    return tokens.astype(dtype), {"options": dict(marks)}


def shards(rng, items):
    """Cuts at random places, so that rows and documents run across files."""
    count = rng.choices([1, 2, 3, 11], [8, 4, 2, 1])[0]  # few, since opening takes most time
    cuts = [0, *sorted(rng.sample(range(1, len(items)), count - 1)), len(items)]
    return [items[start:stop] for start, stop in itertools.pairwise(cuts)]


def hdf5_options(rng, layout, shape):
    options = dict(HDF5_LAYOUTS[layout])
    if "chunks" in options:
        options["chunks"] = (min(shape[0], rng.choice([7, 64, 1000, 8192])), *shape[1:])
    return options


def hdf5(rng, folder, layout, dtype):
    tokens, entry = marked_stream(rng, dtype)
    name = rng.choice(["data", "data", "ids"])
    for i, part in enumerate(shards(rng, tokens)):
        helpers.h5(folder / f"part_{i}.h5", part, name, **hdf5_options(rng, layout, part.shape))
    if name != "data" and rng.random() < 0.5:
        entry["options"]["key"] = name
    return entry


def virtual(rng, folder, layout, dtype):
    tokens, entry = marked_stream(rng, dtype)
    whole, at = h5py.VirtualLayout(tokens.shape, dtype), 0
    for i, part in enumerate(shards(rng, tokens)):
        path = folder / "parts" / f"{i}.h5"
        helpers.h5(path, part, **hdf5_options(rng, layout, part.shape))
        whole[at : at + len(part)] = h5py.VirtualSource(str(path), "data", part.shape)
        at += len(part)
    with h5py.File(folder / "whole.h5", "w") as file:
        file.create_virtual_dataset("data", whole)
    return entry | {"remote": False}


def array_record(rng, folder, layout, feature):
    bodies = documents(rng, "<i8", empty=rng.random() < 0.3)
    parts = shards(rng, bodies)
    others = {"note": b"other"} if feature != "only" else {}
    for i, part in enumerate(parts):
        records = [helpers.example(**{feature: body}, **others) for body in part]
        helpers.array_record(folder / f"c.array_record-{i:05}-of-{len(parts):05}", records, layout)
    options = {"key": feature} if feature == "ids" else {}
    return {"options": options, "remote": False}


def megatron(rng, folder, dtype, fairseq):
    bodies = documents(rng, dtype, empty=rng.random() < 0.5)
    for i, part in enumerate(shards(rng, bodies)):
        sentences = [np.array_split(body, 1 if fairseq else rng.randint(1, 3)) for body in part]
        modes = not fairseq and rng.random() < 0.2
        helpers.megatron(folder / f"c{i}", sentences, dtype, MEGATRON_CODES[dtype], modes, fairseq)
    return {}


def npy(rng, folder, dtype):
    tokens, entry = marked_stream(rng, dtype)
    for i, part in enumerate(shards(rng, tokens)):
        np.save(folder / f"{i}.npy", part)
    return entry


def llm_c(rng, folder, dtype):
    tokens, entry = marked_stream(rng, dtype)
    magic, version = (20240520, 1) if dtype == "<u2" else (20240801, 7)
    for i, part in enumerate(shards(rng, tokens)):
        header = struct.pack("<iii", magic, version, len(part)).ljust(1024, b"\0")
        (folder / f"{i}.bin").write_bytes(header + part.tobytes())
    return entry


def datatrove(rng, folder, dtype, loss):
    bodies = documents(rng, dtype)
    for i, part in enumerate(shards(rng, bodies)):
        tokens = np.concatenate(part)
        tokens.tofile(folder / f"{i}.ds")
        np.cumsum([len(body) for body in part]).astype("<u8").tofile(folder / f"{i}.ds.index")
        if loss:
            (numbers(rng).rand(len(tokens)) < 0.6).tofile(folder / f"{i}.ds.loss")
    return {}


def headerless(rng, folder, dtype):
    tokens, entry = marked_stream(rng, dtype)
    suffix = rng.choice(["bin", "npy"])
    for i, part in enumerate(shards(rng, tokens)):
        part.tofile(folder / f"{i}.{suffix}")
    entry["options"]["dtype"] = dtype
    return entry


WRITERS = {
    hdf5: list(itertools.product(HDF5_LAYOUTS, DTYPES)),
    virtual: list(itertools.product(["contiguous", "gzip"], ["<u2", ">i4"])),
    array_record: list(itertools.product(RECORD_LAYOUTS, ["text", "ids", "only"])),
    megatron: list(itertools.product(MEGATRON_CODES, [False, True])),
    npy: [(dtype,) for dtype in DTYPES],
    llm_c: [("<u2",), ("<u4",)] * 2,
    datatrove: list(itertools.product(["<u2", "<u4"], [False, True])) * 2,
    headerless: [(dtype,) for dtype in DTYPES],
}


def spelled(rng, folder, entry):
    """Names the files as a folder, a glob or a list in an order of its own."""
    files = sorted(str(path) for path in folder.iterdir() if path.suffix in (".h5", ".npy"))
    if not files or rng.random() < 0.6:
        return str(folder)
    if rng.random() < 0.5:
        return str(folder / f"*.{files[0].rpartition('.')[2]}")
    rng.shuffle(files)
    entry["options"]["sort"] = False
    return files


def write_all(root, seed):
    """Returns a list of entries for each format, so that each is drawn as often as the others."""
    catalog = {}
    for write, cases in WRITERS.items():
        entries = catalog[write.__name__] = []
        for i, case in enumerate(cases):
            folder = root / f"{write.__name__}-{i}"
            folder.mkdir(parents=True)
            rng = random.Random(f"{seed} {folder.name}")
            entry = {"options": {}, "remote": True} | write(rng, folder, *case)
            entry["paths"] = spelled(rng, folder, entry)
            entries.append(entry)
    return catalog
