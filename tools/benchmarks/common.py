import os
import statistics
import time

import h5py
import numpy as np

import jaxlm_data as jd

CASES, RESULTS = {}, {}


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def tokens(n, dtype="u2", seed=0):
    """Ids with a word-like spread: small ones are common. 50256 is left for EOS."""
    return (
        (50256 ** np.random.default_rng(seed).random(n, np.float32) - 1)
        .clip(0, 50255)
        .astype(dtype)
    )


def lengths(n, median=600):
    return np.random.default_rng(0).lognormal(np.log(median), 1, n).astype(np.int64) + 2


def with_documents(n):
    values, ends = tokens(n), np.cumsum(lengths(n // 100))
    values[ends[ends < n]] = 50256
    return values


def hdf5(folder, values, count=16, **options):
    folder.mkdir()
    for i, part in enumerate(np.array_split(values, count)):
        with h5py.File(folder / f"{i:05}.h5", "w") as file:
            file.create_dataset("data", data=part, **options)
    os.sync()  # or writing back would run during the measurement
    return folder


def seconds(fn):
    began = time.perf_counter()
    fn()
    return time.perf_counter() - began


def rate(steps, size, period=0.4):
    """Tokens a second from an iterator whose steps each hold `size`. It is closed afterwards."""
    steps = iter(steps)
    next(steps)
    count, began = 0, time.perf_counter()
    while time.perf_counter() - began < period or count < 8:
        next(steps)
        count += 1
    elapsed = time.perf_counter() - began
    getattr(steps, "close", lambda: None)()
    return count * size / elapsed


def ours(rows, size=256, period=0.4, **options):
    """Returns a measurement of `Loader`. Each call goes on to steps that it has not read."""
    batches, runs = jd.Batches(rows if len(rows) > 2**60 else rows.repeat(), size), iter(range(99))
    each = size * rows.shapes["tokens"][0]
    return lambda: rate(jd.Loader(batches, start=next(runs) * 10**6, **options), each, period)


def medians(*measures, rounds=5):
    """Takes turns, so that a noisy neighbour slows all alike. A first round only warms up."""
    results = [[measure() for measure in measures] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def line(name, mine, peer="", result=""):
    print(f"| {name} | {mine} | {peer} | {result} |", flush=True)


def speed(value):
    return f"{value / 1e6:,.0f} M/s" if value >= 1e7 else f"{value / 1e6:.2g} M/s"


def ratio(name, mine, peer, theirs):
    share = mine / theirs
    result = f"{share:.0%}" if share < 1.2 else f"{share:.1f} times"
    line(name, speed(mine), f"{peer}: {speed(theirs)}", result)
