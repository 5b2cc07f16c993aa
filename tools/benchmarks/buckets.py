"""Cases that read from mocks of stores on 127.0.0.1."""

import contextlib
import functools
import itertools
import os
import time

import fsspec
import h5py
import numpy as np

import jaxlm_data as jd
from tests.helpers import assert_same
from tests.servers import Gcs, serve

from .harness import HOST_ROWS, LENGTH, ROWS, Figure, shuffled_windows
from .peers import check_reader, window_reader
from .server import serve_apart

# Without these, the clouds' clients may ask a metadata service who they are.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
)


def login(protocol, server):
    """Returns the `storage_options` that keep a store's client at our server."""
    keys = {"gs": {"token": "anon"}, "s3": {"key": "dummy", "secret": "dummy"}}
    return keys[protocol] | {"endpoint_url": server.url} if protocol in keys else None


def remote(bench):
    files = bench.hdf5(bench.tokens(1 << 27))
    bucket = files[0].parent
    with serve(bucket, delay=0.03 * bench.scale) as server:
        urls = [f"{server.url}/{path.name}" for path in files]
        with contextlib.ExitStack() as stack:  # h5py must let go of them while the server runs
            opened = [stack.enter_context(fsspec.open(url, cache_type="none")) for url in urls]
            count, read = window_reader([stack.enter_context(h5py.File(f))["data"] for f in opened])
            check_reader(read, urls)
            order = np.random.default_rng(0).permutation(count).tolist()
            ours, peer = bench.medians(
                bench.loading(shuffled_windows(urls)),
                lambda: bench.rate((read(i) for i in itertools.cycle(order)), LENGTH),
                rounds=2,
            )
    yield Figure("HTTP, at 30 ms for each request", ours, "M/s", "h5py over fsspec", peer)

    with serve(bench.folder, delay=0.05 * bench.scale, kind=Gcs) as server:
        rows = shuffled_windows(f"gs://{bucket.name}", storage_options=login("gs", server))
        assert_same(rows.take(range(4)), shuffled_windows(files).take(range(4)))
        ours, peer = bench.medians(
            bench.loading(jd.Batches(rows, HOST_ROWS), period=2),
            bench.loading(jd.Batches(rows, 1), prefetch=0),
            rounds=2,
        )
    yield Figure("A mock of GCS at 50 ms, 8 rows a step", ours, "M/s", "one row at a time", peer)


def request_cost(bench):
    """The servers have processes of their own, so all the CPU time here is the client's."""
    (path,) = bench.hdf5(bench.tokens(1 << 26), 1)
    steps = itertools.count()

    def measure(batches, server):
        before, began = server.count_requests(), time.process_time()
        for step in itertools.islice(steps, bench.scaled(2, 1)):
            batches[step]
        return 1000 * (time.process_time() - began) / (server.count_requests() - before)

    with contextlib.ExitStack() as stack:
        measures = []
        for protocol in ("http", "s3", "gs"):
            server = stack.enter_context(serve_apart(protocol, bench.folder))
            root = f"{server.url}/" if protocol == "http" else f"{protocol}://"
            url = f"{root}{path.relative_to(bench.folder)}"
            rows = shuffled_windows(url, storage_options=login(protocol, server))
            assert_same(rows.take(range(4)), shuffled_windows(path).take(range(4)))
            measures.append(functools.partial(measure, jd.Batches(rows, ROWS), server))
        http, s3, gcs = bench.medians(*measures)
    yield Figure("CPU time for a read of 4 KB from S3", s3, "ms", "HTTP", http)
    yield Figure("The same, from GCS", gcs, "ms", "HTTP", http)


def remote_opening(bench):
    """A round trip is the time of one request, so the client's own work counts as some too."""
    corpus, delay = jd.Corpus(bench.hdf5(bench.tokens(1 << 22), 1)), 0.1 * bench.scale
    few, many = bench.scaled(115), bench.scaled(1150)
    with serve_apart("gs", bench.folder, delay) as server:

        def measure(folder):
            options = {"storage_options": login("gs", server), "cache": bench.new_folder()}
            before, began = server.count_requests(), time.perf_counter()
            assert len(jd.Corpus(f"gs://{folder.name}", **options)) == len(corpus)
            return (time.perf_counter() - began) / delay, server.count_requests() - before

        measure(bench.own_folder(corpus, 2))  # which imports gcsfs
        for name, folder in {
            "115 of our shards from GCS at 100 ms": bench.own_folder(corpus, few),
            "1,150 of them": bench.own_folder(corpus, many),
            "115 files that h5py wrote": bench.hdf5(corpus[:].astype("u2"), few)[0].parent,
        }.items():
            trips, requests = measure(folder)
            yield Figure(f"Opening {name}", trips, "trips", "a request at a time", requests)
