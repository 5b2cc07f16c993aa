"""Warm reads of other tools' formats, beside HDF5 with the same tokens."""

import gzip
import os

import numpy as np

import jaxlm_data as jd
from benchmarks.common import (
    case,
    hdf5,
    lengths,
    line,
    medians,
    ours,
    ratio,
    seconds,
    speed,
    tokens,
)
from jaxlm_data.formats.records import example
from tests import table_writers as writers

TOKENS, FILES = 1 << 26, 8


def tfrecord(path, documents):
    ends = np.cumsum(list(map(len, documents)))
    records = example.encode(["input_ids"], np.concatenate(documents), ends)
    data = b"".join(map(writers.frame, records))
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)


WRITERS = {
    "arrow": lambda path, documents: writers.arrow(path, 1000, input_ids=documents),
    "mds": lambda path, documents: writers.mds(path, tokens=documents),
    "npy": lambda path, documents: np.save(path, np.concatenate(documents).reshape(-1, 2048)),
    "tfrecord": tfrecord,
    "tfrecord.gz": tfrecord,
    "parquet": lambda path, documents: writers.parquet(path, 1000, input_ids=documents),
    "mds.zstd": lambda path, documents: writers.mds(path, tokens=documents),
}


def written(folder, values, suffix):
    ends = np.cumsum(lengths(len(values) // 100))
    paths = [folder / f"{i}.{suffix}" for i in range(FILES)]
    for path, part in zip(paths, np.split(values, FILES), strict=True):
        WRITERS[suffix](path, np.split(part, ends[ends < len(part)]))
    os.sync()
    return paths


def windows(paths):
    return jd.Windows(jd.Corpus(paths), 2048)


@case
def plain_formats(folder):
    """Arrow and MDS hold int32, as their writers' users store it, and so does the HDF5."""
    values = tokens(TOKENS, "i4")
    peer = windows(hdf5(folder / "hdf5", values, FILES)).shuffle(0)
    narrow = windows(hdf5(folder / "narrow", values.astype("u2"), FILES)).shuffle(0)
    stored = jd.Samples(hdf5(folder / "rows", values.reshape(-1, 2048), FILES)).shuffle(0)
    for suffix in ("arrow", "mds", "npy", "tfrecord"):
        paths = written(folder, values, suffix)
        rows = (jd.Samples(paths) if suffix == "npy" else windows(paths)).shuffle(0)
        peers = {"HDF5 rows": stored} if suffix == "npy" else {"HDF5": peer, "uint16 HDF5": narrow}
        mine, *theirs = medians(*(ours(each, prefetch=0) for each in (rows, *peers.values())))
        for name, rate in zip(peers, theirs, strict=True):
            ratio(f"{suffix}, shuffled, one thread", mine, name, rate)


@case
def compressed_formats(folder):
    values = tokens(TOKENS, "i4")
    for suffix in ("tfrecord.gz", "parquet", "mds.zstd"):
        paths = written(folder, values, suffix)
        scan = seconds(lambda paths=paths: jd.Corpus(paths))
        corpus = jd.Corpus(paths)
        convert = seconds(lambda c=corpus, out=folder / suffix: jd.write(c, out))
        rows = windows(paths).shuffle(0, block=4096)
        rates = {"first opening": TOKENS / scan, "convert": TOKENS / convert}
        rates["block shuffle, once decoded"] = medians(ours(rows, prefetch=0))[0]
        for name, rate in rates.items():
            line(f"{suffix}, {name}", speed(rate))
