"""Cold disks, object stores, many shards, many hosts, long runs, and a training step."""

import collections
import itertools
import os
import re
import resource
import time
from pathlib import Path

import fsspec
import h5py
import jax
import numpy as np

import jaxlm_data as jd
from benchmarks.common import case, hdf5, line, medians, ours, ratio, seconds, tokens
from benchmarks.reading import BATCH, TOKENS, shuffled
from tests.servers import Gcs, serve


def proc(name, field):
    return int(re.search(rf"^{field}:\s*(\d+)", Path("/proc/self", name).read_text(), re.M)[1])


@case
def cold(scratch):
    files = sorted(hdf5(scratch / "data", np.tile(tokens(TOKENS, "i4"), 4)).iterdir())
    descriptors, steps, fetched = [os.open(path, os.O_RDONLY) for path in files], 12, []

    def from_disk(read):
        for descriptor in descriptors:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        before, took = proc("io", "read_bytes"), seconds(read)
        fetched.append((proc("io", "read_bytes") - before) / (steps * 256 * 2049 * 4))
        return steps * BATCH / took

    def by_us():
        batches = jd.Batches(shuffled(files), 256, steps=steps)
        return from_disk(lambda: collections.deque(jd.Loader(batches), 0))

    def serially():
        for row in (
            np.random.default_rng().integers(0, TOKENS * 4 // 2048 - 16, steps * 256).tolist()
        ):
            os.pread(descriptors[row % 16], 2049 * 4, 2048 + row // 16 * 8192)

    mine, peer = medians(by_us, lambda: from_disk(serially))
    ratio("Cold page cache", mine, "serial pread", peer)
    worst = max(fetched[::2])
    line("Its bytes from disk", "", "the bytes needed", f"{worst:.1f} times")


@case
def shards(scratch):
    values, limits = tokens(TOKENS), resource.getrlimit(resource.RLIMIT_NOFILE)
    few, many = hdf5(scratch / "few", values), hdf5(scratch / "many", values, 5000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    base = ours(shuffled(few))
    base()
    first, again = (seconds(lambda: jd.Corpus(many)) for _ in range(2))
    line("Opening 5,000 shards; again", f"{first:.1f} s; {again:.2f} s")
    mine, peer = medians(ours(shuffled(many)), base)
    ratio("Reading them with 128 descriptors", mine, "16 files", peer)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@case
def remote(scratch):
    with serve(hdf5(scratch / "data", tokens(TOKENS)), delay=0.03) as server:
        urls = [f"{server.url}/{path.name}" for path in sorted(server.root.iterdir())]
        datasets = [h5py.File(fsspec.open(url, cache_type="none").open())["data"] for url in urls]

        def by_h5py():
            for start in np.random.default_rng().integers(0, TOKENS // 16 - 2049, 32).tolist():
                datasets[start % 16][start : start + 2049]

        mine, peer = medians(ours(shuffled(urls)), lambda: 32 * 2048 / seconds(by_h5py), rounds=2)
        ratio("HTTP at 30 ms a request", mine, "h5py over fsspec", peer)


@case
def pod(scratch):
    files = sorted(hdf5(scratch / "data", tokens(1 << 25), 100).iterdir())
    mix = jd.Mixture([shuffled(file) for file in files], list(range(1, 101)))
    share, alone = jd.Batches(mix, 8192).shard(517, 1024), jd.Batches(mix, 8)

    def each(batches, first):
        return lambda: seconds(lambda: [batches[first + i] for i in range(500)]) / 500 * 1e6

    mine, peer = medians(each(share, 10**6), each(alone, 0))
    line(
        "One of 1,024 hosts: 8 rows, 100 sources, step 10^6",
        f"{mine:.0f} µs",
        f"8 rows alone: {peer:.0f} µs",
        f"{mine / peer:.2f} times",
    )

    def far():
        mix = jd.Mixture([shuffled(file) for file in files[:40]], list(range(1, 41)))
        next(iter(jd.Loader(jd.Batches(mix, 256), start=10**12)))

    took = seconds(far)
    line("Opening 40 sources, and step 10^12", f"{took:.2f} s")


@case
def long_run(scratch):
    for name, repeats in [("100,000 steps", 1), ("Ten times the corpus", 10)]:
        folder = hdf5(scratch / str(repeats), np.tile(tokens(1 << 24), repeats))
        usage = []
        with iter(jd.Loader(jd.Batches(shuffled(folder).repeat(), 8))) as batches:
            for steps in (2000, 98_000):
                collections.deque(itertools.islice(batches, steps), 0)
                usage.append(
                    [
                        proc("status", "RssAnon") / 1024,
                        proc("status", "Threads"),
                        len(os.listdir("/proc/self/fd")),
                    ]
                )
        early, late = ("{:.0f} MB, {} threads, {} descriptors".format(*u) for u in usage)
        line(name, late, f"at step 2,000: {early}")


@case
def step(scratch):
    """A step of 10 ms. On a CPU it competes with the loader for cores, so a sleep is shown too."""
    rows = shuffled(hdf5(scratch / "data", tokens(1 << 25))).repeat()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    weights = jax.numpy.eye(2048 if jax.default_backend() != "cpu" else 256)

    @jax.jit
    def compute(batch, loops):
        start = weights + batch["tokens"].sum()
        return jax.lax.fori_loop(0, loops, lambda _, x: x @ weights, start).sum()

    for size in (32, 256):
        loader = jd.Loader(jd.Batches(rows, size), jax.NamedSharding(mesh, jax.P("data")))
        held = next(iter(loader))
        (probe,) = medians(lambda held=held: seconds(lambda: compute(held, 50).block_until_ready()))
        loops, device = round(0.5 / probe), jax.default_backend().upper()
        jitted = lambda batch, loops=loops: compute(batch, loops).block_until_ready()  # noqa: E731
        compare_steps(f"A step jitted on the {device}, {size} x 2048", jitted, loader, held)
        compare_steps(
            f"A step that sleeps, {size} x 2048", lambda _: time.sleep(0.01), loader, held
        )


def compare_steps(name, run, loader, held):
    def timed(batches):
        return seconds(lambda: [run(next(batches)) for _ in range(30)]) / 30 * 1e3

    with iter(loader) as fed:
        next(fed)
        fed.waited, first = 0.0, fed.step
        mine, peer = medians(lambda: timed(fed), lambda: timed(itertools.repeat(held)), rounds=11)
        result = f"{mine:.2f} ms, {fed.waited / (fed.step - first) * 1e3:.2f} in `next`"
    slower = mine / peer - 1
    line(name, result, f"a held batch: {peer:.2f} ms", f"{slower:+.1%}")


@case
def bucket(scratch):
    for name, value in [("GCSFS_NO_TELEMETRY", "1"), ("NO_GCE_CHECK", "true")]:
        os.environ[name] = value  # or gcsfs may ask a metadata service who it is
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
    hdf5(scratch / "data", tokens(TOKENS))
    with serve(scratch, delay=0.05, kind=Gcs) as server:
        options = {"token": "anon", "endpoint_url": server.url}
        rows = jd.Windows(jd.Corpus("gs://data", storage_options=options), 2048).shuffle(0)
        server.requests.clear(), server.sent.clear()
        singly = ours(rows, 1, prefetch=0)
        mine, peer = medians(ours(rows, 8, period=2), singly, rounds=3)
        ratio("GCS at 50 ms a request, 8 x 2048 a step", mine, "one request at a time", peer)
        time.sleep(0.5)  # for the requests under way
        share = len(server.sent) / len(server.requests)
        line("Its requests that carry data", f"{share:.0%}")
