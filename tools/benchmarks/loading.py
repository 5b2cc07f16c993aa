"""Cases that read shuffled windows from local files, beside other loaders and beside the limit."""

import contextlib
import functools
import itertools
import math
import os
import resource
import sys

import h5py
import jax

import jaxlm_data as jd

from . import peers
from .harness import HOST_ROWS, LENGTH, ROWS, Figure, blend, seconds, shuffled_windows

TOKENS = 100_000_000


def loaders(bench):
    """Each loader has the same tokens in its own best format, and the best of a few settings."""
    values = bench.tokens(TOKENS, least_batches=4)
    (path,) = bench.hdf5(values, 1)
    array, rows, check = peers.memory_map(path), shuffled_windows(path), peers.batch_checker(path)
    chunks = peers.write_for_litdata(bench.new_folder(), path)
    records = peers.write_for_grain(bench.new_folder(), values)
    cores = min(os.cpu_count(), 8)
    litdata = functools.partial(peers.litdata_batches, chunks)
    grain = functools.partial(peers.grain_on_records, records)
    workers = {"num_workers": cores, "prefetch_factor": peers.WORKER_BUFFER}
    # With `shm_coalesce`, litdata 0.2.78 prints a traceback for each batch.
    processes = {"backend": "process", "persistent_workers": True, "shm_coalesce": False}
    settings = {
        "NumPy, a batch at once": (functools.partial(peers.numpy_at_once, array), [{}]),
        "NumPy, row by row": (functools.partial(peers.numpy_row_by_row, array), [{}]),
        "litdata": (litdata, [{}, workers | {"backend": "thread"}, workers | processes]),
        "grain with workers": (grain, [{"workers": cores}, {"workers": max(cores - 1, 1)}]),
        "grain without workers": (grain, [{}, {"threads": cores}]),
    }
    peers.keep_freed_memory()
    for size in (HOST_ROWS, ROWS):
        with contextlib.ExitStack() as stack:
            measures = []
            for make, choices in settings.values():
                makers = [functools.partial(make, size, **each) for each in choices]
                measures.append(peers.fastest(bench, stack, makers, size, check))
            ours, *others = bench.medians(
                bench.loading(jd.Batches(rows, size)), *measures, rounds=3
            )
        for name, rate in zip(settings, others, strict=True):
            yield Figure(f"{size} rows a step", ours, "M/s", name, rate)


def pod(bench):
    """A host's share of a batch is so small that the cost of each step outweighs the copying."""
    values = bench.tokens(TOKENS)
    (path,), files = bench.hdf5(values, 1), bench.hdf5(values, bench.scaled(100))
    array, mixed = peers.memory_map(path), jd.Batches(blend(files), 8192).shard(517, 1024)
    size = HOST_ROWS * LENGTH
    ours, by_hand, loaded, directly = bench.medians(
        bench.loading(jd.Batches(shuffled_windows(path), HOST_ROWS)),
        lambda: bench.rate(peers.numpy_row_by_row(array, HOST_ROWS), size),
        bench.loading(mixed),
        lambda: bench.rate((mixed[step] for step in itertools.count(10**6)), size),
    )
    yield Figure("8 rows a step", ours, "M/s", "NumPy, row by row", by_hand)
    name = "One of 1,024 hosts: 8 rows from 100 sources"
    yield Figure(name, loaded, "M/s", "`batches[step]`", directly)


def devices(bench):
    """Each batch is waited for, since a transfer goes on after the call that starts it."""
    (path,) = bench.hdf5(bench.tokens(TOKENS, least_batches=2), 1)
    array, rows = peers.memory_map(path), shuffled_windows(path)
    mesh = jax.sharding.Mesh(jax.devices()[: math.gcd(jax.device_count(), HOST_ROWS)], "data")
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))

    def from_loader(size):
        with iter(jd.Loader(jd.Batches(rows, size), sharding)) as batches:
            return bench.rate((jax.block_until_ready(batch) for batch in batches), size * LENGTH)

    def by_hand(size):
        sent = (jax.device_put(batch, sharding) for batch in peers.numpy_row_by_row(array, size))
        return bench.rate((jax.block_until_ready(batch) for batch in sent), size * LENGTH)

    peers.keep_freed_memory()
    for size in (HOST_ROWS, ROWS):
        ours, peer = bench.medians(*(functools.partial(f, size) for f in (from_loader, by_hand)))
        name = f"With a sharding, {size} rows a step"
        yield Figure(name, ours, "M/s", "NumPy, row by row, and `device_put`", peer)


def one_thread(bench):
    values = bench.tokens(TOKENS, least_batches=2)
    (path,) = bench.hdf5(values, 1)
    array = peers.memory_map(path)
    few, many = bench.hdf5(values), bench.hdf5(values, bench.scaled(1000))
    copy, *rates = bench.medians(
        lambda: bench.rate(peers.plain_copy(array)),
        bench.loading(shuffled_windows(few), prefetch=0),
        bench.loading(shuffled_windows(many), prefetch=0),
        bench.loading(jd.Batches(shuffled_windows(few, 128), 4096), prefetch=0),
    )
    names = "From 16 files", "From 1,000 files", "From 16 files, in 4,096 rows of 128"
    for name, rate in zip(names, rates, strict=True):
        yield Figure(name, rate, "M/s", "a plain copy", copy)


def mixtures(bench):
    values = bench.tokens(TOKENS)
    few, many = (bench.hdf5(values, bench.scaled(count)) for count in (32, 1000))
    kinds = shuffled_windows(few), blend(few), blend(many)
    for size in (ROWS, HOST_ROWS):
        one, of_few, of_many = bench.medians(
            *(bench.loading(jd.Batches(rows, size), period=0.6) for rows in kinds), rounds=4
        )
        yield Figure(f"32 sources, {size} rows a step", of_few, "M/s", "one source", one)
        yield Figure(f"1,000 sources, {size} rows a step", of_many, "M/s", "one source", one)


def windows(bench):
    """grain reads the same files as we do."""
    files = bench.hdf5(bench.tokens(TOKENS, "i4"))
    peers.keep_freed_memory()
    datasets, maps = [h5py.File(path)["data"] for path in files], list(map(peers.memory_map, files))
    readers = peers.window_reader(datasets), peers.window_reader(maps)
    for _, read in readers:
        peers.check_reader(read, files)
    ours, by_h5py, by_maps = bench.medians(
        bench.loading(shuffled_windows(files)),
        *(peers.loading_with_grain(bench, *reader) for reader in readers),
    )
    yield Figure("int32 HDF5", ours, "M/s", "grain with h5py", by_h5py)
    yield Figure("The same", ours, "M/s", "grain over memory maps", by_maps)


def checksums(bench):
    """Our own folder beside the same tokens in files that h5py wrote, which have none."""
    corpus = jd.Corpus(bench.hdf5(bench.tokens(1 << 27)))
    checked, plain = bench.own_folder(corpus, 16), corpus.files
    os.sync()
    for path in (*plain, *checked.glob("*.h5")) if sys.platform == "linux" else ():
        # The size of a writer's calls decides that of the cached pages, and so a tenth of the rate.
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while file.read(1 << 20):
                pass
    for name, size, length, options in (
        ("Our own uint16 HDF5", ROWS, LENGTH, {}),
        ("The same, 8 rows a step", HOST_ROWS, LENGTH, {}),
        ("The same, 256 rows a step on one thread", ROWS, LENGTH, {"prefetch": 0}),
        ("The same, in 4,096 rows of 128", 4096, 128, {"prefetch": 0}),
    ):
        sides = (jd.Batches(shuffled_windows(paths, length), size) for paths in (checked, plain))
        ours, unchecked = bench.medians(*(bench.loading(s, **options) for s in sides), rounds=7)
        yield Figure(name, ours, "M/s", "unchecked", unchecked)


def many_files(bench):
    values = bench.tokens(1 << 27)
    few, many = bench.hdf5(values), bench.hdf5(values, bench.scaled(5000))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 128, limits[1]))
    try:
        from_few = bench.loading(shuffled_windows(few))
        first, again = (seconds(jd.Corpus, many[0].parent) for _ in range(2))
        ours, peer = bench.medians(bench.loading(shuffled_windows(many)), from_few)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    yield Figure("Opening 5,000 files", first, "s")
    yield Figure("The same, once cached", again, "s")
    yield Figure("Reading them, with 128 descriptors", ours, "M/s", "16 files", peer)
