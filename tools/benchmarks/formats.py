"""Cases about files that must be parsed or decoded."""

import functools
import itertools

import h5py
import numpy as np

import jaxlm_data as jd
from tests import table_writers
from tests.helpers import assert_same

from .harness import LENGTH, ROWS, Figure, document_ends, endless, shuffled_windows
from .peers import check_reader, loading_with_grain, record_reader


def gzip_hdf5(bench):
    tokens = bench.tokens(1 << 24, "i4").reshape(-1, LENGTH)
    stored = np.stack([tokens, np.ones_like(tokens), np.roll(tokens, -1, 1)], 1)
    files = bench.hdf5(stored, 4, chunks=(1, 3, LENGTH), compression="gzip")
    datasets, rows = [h5py.File(path)["data"] for path in files], jd.Samples(files)
    each = len(stored) // 4

    def read(indices):
        batch = np.stack([datasets[i // each][i % each] for i in indices.tolist()])
        return {"tokens": batch[:, 0], "mask": batch[:, 1], "targets": batch[:, 2]}

    order = np.random.default_rng(0).permutation(len(stored)).reshape(-1, ROWS)
    assert_same(rows.take(order[0]), read(order[0]))
    ours, peer = bench.medians(
        bench.loading(endless(rows), threads=2),
        lambda: bench.rate(read(indices) for indices in itertools.cycle(order)),
    )
    yield Figure("Ready-made rows in gzip HDF5", ours, "M/s", "h5py, row by row", peer)


def array_record(bench):
    corpus = bench.documents(1 << 24)
    for name, compress in [("ArrayRecord", False), ("ArrayRecord with zstd", True)]:
        write = functools.partial(jd.write, corpus, compress=compress, shard_size=16)
        took = bench.median_seconds(lambda write=write: write(bench.new_folder()))
        yield Figure(f"Writing {name}", len(corpus) / took / 1e6)
        write(folder := bench.new_folder())
        count, read = record_reader(folder)
        check_reader(read, folder)
        ours, peer = bench.medians(
            bench.loading(shuffled_windows(folder)),
            loading_with_grain(bench, count, read),
            rounds=3,
        )
        yield Figure(f"Reading {name}", ours, "M/s", "grain with protobuf", peer)


def tables(bench):
    """The ids are int32, as these formats' users store them."""
    values = bench.tokens(1 << 24, "i4")
    parts = [np.split(part, document_ends(len(part))[:-1]) for part in np.split(values, 4)]

    def write(suffix, writer, **options):
        folder = bench.new_folder()
        return [
            writer(folder / f"{i}.{suffix}", **options, input_ids=p) for i, p in enumerate(parts)
        ]

    in_hdf5 = bench.loading(shuffled_windows(bench.hdf5(values, 4)), prefetch=0)
    for name, paths in {
        "Arrow": write("arrow", table_writers.arrow, rows=1000),
        "MDS": write("mds", table_writers.mds),
        "TFRecord": write("tfrecord", table_writers.tfrecord),
    }.items():
        assert np.array_equal(jd.Corpus(paths)[:], values)
        ours, peer = bench.medians(bench.loading(shuffled_windows(paths), prefetch=0), in_hdf5)
        yield Figure(f"{name}, on one thread", ours, "M/s", "HDF5", peer)

    for name, paths in {
        "Parquet": write("parquet", table_writers.parquet, rows=1000),
        "zstd MDS": write("mds.zstd", table_writers.mds),
        "gzip TFRecord": write("tfrecord.gz", table_writers.tfrecord),
    }.items():
        took = bench.median_seconds(lambda paths=paths: jd.Corpus(paths, cache=bench.new_folder()))
        yield Figure(f"{name}: the first opening", len(values) / took / 1e6)
        corpus = jd.Corpus(paths)
        assert np.array_equal(corpus[:], values)
        rows = jd.Windows(corpus, LENGTH).shuffle(0, block=32, window=ROWS).repeat()
        (rate,) = bench.medians(bench.loading(rows, prefetch=0), rounds=3)
        yield Figure(f"{name}: a block shuffle, once decoded, on one thread", rate)
