"""What every case needs: synthetic data, ways to measure, and a line of the table.

Timings on a shared machine drift. So the sides of a comparison take turns, and each figure is a
median. A *measure* is a function without arguments that takes one turn, and returns its figure.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxlm_data as jd
from tests.helpers import shards, traced

ROWS, LENGTH, EOS = 256, 2048, 50256
BATCH = ROWS * LENGTH
HOST_ROWS = 8  # what a host of a pod reads in a step


class Figure(NamedTuple):
    """A line of the table. A rate, in "M/s", is in millions of tokens a second."""

    name: str
    value: float
    unit: str = "M/s"
    peer: str = ""
    peer_value: float = 0.0

    def format(self, case_name):
        beside = ratio = ""
        if self.peer:
            beside = f"{self.peer}: {digits(self.peer_value)} {self.unit}"
            ratio = digits(self.value / self.peer_value, 2)
        return (
            f"| {case_name} | {self.name} | {digits(self.value)} {self.unit} | {beside} | {ratio} |"
        )


def digits(value, count=3):
    return np.format_float_positional(value, count, fractional=False, trim="-")


def seconds(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def peak_megabytes(function):
    """Counts what Python and NumPy allocate, and so no mapped file."""
    return traced(function).peak / 1e6


def in_new_process(folder, *arguments):
    """Returns Python's seconds, and its peak memory in MB.

    A process inherits its parent's peak, so a small one stands between this one and that.
    """
    between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", between, sys.executable, *arguments]
    path = os.pathsep.join([str(Path(jd.__file__).parent.parent), *sys.path])
    began = time.perf_counter()
    output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": path})
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, int(output.split()[-1]) * unit / 1e6


class Bench:
    """A case's scratch folder, and its ways to measure. `scale` shrinks data and effort alike."""

    def __init__(self, folder, scale):
        self.folder, self.scale = folder, scale

    def scaled(self, count, least=2):
        return max(least, round(count * self.scale))

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def tokens(self, count, dtype="u2", least_batches=1):
        """Ids with a word-like spread: small ones are common. None is EOS."""
        count = self.scaled(count // BATCH, least_batches) * BATCH
        values = EOS ** np.random.default_rng(0).random(count, np.float32) - 1
        return values.clip(0, EOS - 1).astype(dtype)

    def hdf5(self, values, count=16, **options):
        return sorted(shards(self.new_folder(), values, count, **options).iterdir())

    def own_folder(self, corpus, count):
        """Writes a uint16 corpus as `count` HDF5 shards of our own."""
        folder = self.new_folder()
        jd.write(corpus, folder, "hdf5", shard_size=len(corpus) * 2e-6 / (count - 0.5))
        assert len(list(folder.glob("*.h5"))) == count
        return folder

    def documents(self, count):
        """A corpus of `count` tokens, in documents of about 1,000."""
        values = self.tokens(count)
        values[document_ends(len(values)) - 1] = EOS
        return jd.Corpus(self.hdf5(values), eos_id=EOS)

    def sparse_corpus(self, lengths):
        """A datatrove file whose tokens take no disk, for work that never reads them."""
        path = self.new_folder() / "sparse.ds"
        np.cumsum(lengths).astype("<u8").tofile(f"{path}.index")
        with open(path, "wb") as file:
            file.truncate(2 * int(lengths.sum()))
        return jd.Corpus(path, dtype="uint16")

    def rate(self, batches, size=BATCH, period=0.4):
        """Reads batches of `size` tokens for `period` seconds, and returns their rate."""
        with contextlib.closing(iter(batches)) as batches:
            next(batches)
            count, began = 0, time.perf_counter()
            while time.perf_counter() - began < period * self.scale or count < self.scaled(8):
                next(batches)
                count += 1
            return count * size / (time.perf_counter() - began) / 1e6

    def loading(self, batches, period=0.4, **options):
        """Returns a measure of `Loader`'s rate. Each call goes on to steps that it has not read."""
        if isinstance(batches, jd.Rows):
            batches = jd.Batches(batches, ROWS)
        first, starts = batches[0], itertools.count(0, 10**6)
        size = first.get("encoder_tokens", first["tokens"]).size
        return lambda: self.rate(jd.Loader(batches, start=next(starts), **options), size, period)

    def medians(self, *measures, rounds=5):
        """The measures take turns, so that a noisy neighbour slows all alike."""
        os.sync()  # or writing the data back would run during the measurement
        warm_up = 1 if self.scale >= 1 else 0
        turns = range(warm_up + self.scaled(rounds, 1))
        results = [[measure() for measure in measures] for _ in turns][warm_up:]
        return [statistics.median(column) for column in zip(*results, strict=True)]

    def median_seconds(self, function, rounds=3):
        return self.medians(lambda: seconds(function), rounds=rounds)[0]


def document_lengths(count, median=600):
    return np.random.default_rng(0).lognormal(np.log(median), 1, count).astype(np.int64) + 2


def document_ends(tokens, median=600):
    ends = np.cumsum(document_lengths(tokens // median, median))
    return np.append(ends[ends < tokens], tokens)


def endless(rows):
    return rows.shuffle(0).repeat()


def shuffled_windows(paths, length=LENGTH, **options):
    return endless(jd.Windows(jd.Corpus(paths, **options), length))


def blend(paths):
    sources = [jd.Windows(jd.Corpus(path), LENGTH).shuffle(0) for path in paths]
    return jd.Mixture(sources, list(range(50, 50 + len(sources))))
