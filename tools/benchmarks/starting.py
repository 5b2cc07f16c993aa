"""Cases about what a host does before its first batch, and how that grows with the run."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

import jaxlm_data as jd

from .harness import HOST_ROWS, LENGTH, ROWS, Figure, blend, peak_megabytes, seconds

FIRST_BATCH = """
import sys, jaxlm_data as jd
rows = jd.Windows(jd.Corpus(sys.argv[1]), 2048).shuffle(0)
with iter(jd.Loader(jd.Batches(rows, 256))) as batches:
    next(batches)
"""
FIRST_BATCH_WITH_GRAIN = """
import sys, grain, h5py
data = h5py.File(sys.argv[1])["data"]
rows = grain.MapDataset.range((len(data) - 1) // 2048).shuffle(0)
rows.map(lambda i: data[i * 2048 : i * 2048 + 2049]).batch(256)[0]
"""


def start_up(bench):
    values = bench.tokens(1 << 24)
    (path,) = bench.hdf5(values, 1)

    def run(script):
        empty = bench.new_folder()
        settings = {"JAXLM_DATA_CACHE": str(empty), "PYTHONPATH": str(Path(jd.__file__).parents[1])}
        command = [sys.executable, "-c", script, path]
        return seconds(subprocess.run, command, cwd=empty, env=os.environ | settings, check=True)

    ours, peer = bench.medians(
        lambda: run(FIRST_BATCH), lambda: run(FIRST_BATCH_WITH_GRAIN), rounds=3
    )
    yield Figure("From starting Python to the first batch", ours, "s", "grain with h5py", peer)

    files = bench.hdf5(values, bench.scaled(40))
    took = bench.median_seconds(lambda: jd.Batches(blend(files), ROWS)[10**12])
    yield Figure("Opening 40 sources, and reading step 10^12", took, "s")


def opening(bench):
    corpus = jd.Corpus(bench.hdf5(bench.tokens(1 << 24), 1))
    folder = bench.own_folder(corpus, bench.scaled(2000))
    paths = sorted(folder.glob("*.h5"))

    def open_ours():
        return jd.Corpus(folder, cache=bench.new_folder())

    def read_first_batch():  # which pays for whatever opening has put off
        return jd.Windows(open_ours(), LENGTH).shuffle(0).take(range(ROWS - 1))

    def open_each():
        for path in paths:
            h5py.File(path).close()

    assert len(open_ours()) == len(corpus)
    opened, read, peer = bench.medians(
        *(functools.partial(seconds, f) for f in (open_ours, read_first_batch, open_each)), rounds=3
    )
    yield Figure("2,000 of our shards, with an empty cache", opened, "s", "h5py opening each", peer)
    yield Figure("The same, and a first batch", read, "s", "h5py opening each", peer)


def growth(bench):
    """Each figure stands beside the same at a tenth of the size, so a ratio of 10 is linear."""

    def beside_a_tenth(name, unit, measure, size):
        tenth = bench.scaled(size // 10)
        return Figure(name, measure(10 * tenth), unit, "a tenth of them", measure(tenth))

    @functools.cache
    def file_of(documents):
        np.save(path := bench.new_folder() / "a.npy", np.tile(np.array([1, 1, 0], "u2"), documents))
        return path

    def warm_memory(make_rows, documents):
        def start():
            rows = make_rows(jd.Corpus(file_of(documents), eos_id=0))
            return jd.Batches(rows.shuffle(0), HOST_ROWS)[0]

        start()  # which fills the cache
        return peak_megabytes(start)

    for name, make_rows in {
        "`Examples`": lambda corpus: jd.Examples(corpus, 8),
        "a `drop` of three": lambda corpus: jd.Windows(corpus.drop([1, 5, 9]), 8),
    }.items():
        name = f"Peak memory of {name}, once cached, for 10 million documents"
        yield beside_a_tenth(name, "MB", functools.partial(warm_memory, make_rows), 10**7)

    rows = jd.Windows(jd.Corpus.from_documents(np.arange(200_000).reshape(-1, 2)), 8)

    def exclude_from_sources(count):
        names = [f"s{i}" for i in range(count)]
        sources = {name: rows.shuffle(seed) for seed, name in enumerate(names)}
        mix, exclude = jd.Mixture(sources, dict.fromkeys(names, 1)), {5: {n: [1] for n in names}}
        return bench.median_seconds(lambda: jd.Batches(mix, HOST_ROWS, exclude=exclude)[5])

    def exclude_at_steps(count):
        exclude = {step: [2 * step + 1] for step in range(count)} | {0: np.arange(0, 100_000, 2)}
        return peak_megabytes(lambda: jd.Batches(rows, HOST_ROWS, exclude=exclude)[count])

    name = "`exclude` of a document from each of 500 sources"
    yield beside_a_tenth(name, "s", exclude_from_sources, 500)
    name = "Peak memory of an `exclude` of 50,000 documents, and one more at each of 100 steps"
    yield beside_a_tenth(name, "MB", exclude_at_steps, 100)
