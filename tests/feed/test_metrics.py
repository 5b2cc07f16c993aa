"""`metrics()`, and the report of a read that stalls."""

import concurrent.futures
import contextlib
import json
import os
import threading

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.io import traffic
from tests.helpers import counting, h5, shards, wait_until
from tests.servers import serve


@pytest.fixture
def stalls(said, monkeypatch):
    monkeypatch.setattr(traffic, "STALL", 0.05)
    return lambda: [line for line in said("WARNING") if line.startswith("Reading step")]


@pytest.mark.parametrize("prefetch", [None, 0])
def test_the_counts_of_a_local_run(tmp_path, prefetch):
    corpus = jd.Corpus(h5(tmp_path / "a.h5", np.arange(8 * 501, dtype="u2")))
    train = jd.Batches(
        jd.Windows(corpus, 8, targets=False), 4, length={0: 4, 50: 8}, microbatches=2
    )
    loader = jd.Loader(train, prefetch=prefetch)
    with iter(loader) as batches:
        assert set(batches.metrics().values()) == {0}
        next(batches)
        assert (batches.metrics()["rows"], batches.metrics()["tokens"]) == (8, 32)
        wait_until(lambda: prefetch == 0 or batches.metrics()["ready"] >= 4)
        list(batches)
        metrics = batches.metrics()
    assert json.loads(json.dumps(metrics)) == metrics
    assert metrics.pop("waited") == batches.waited > 0
    assert metrics.pop("bytes") == 2 * len(corpus)
    assert metrics == {"rows": 701, "tokens": len(corpus), "ready": 0, "requests": 0, "retries": 0}
    assert iter(loader).metrics()["bytes"] == 0


def test_the_tokens_are_this_hosts_of_those_seen():
    pairs = jd.Pairs(*[jd.Corpus.from_documents([[1, 2]] * 9)] * 2, 3, 5)
    with iter(jd.Loader(jd.Batches(jd.Mixture([pairs, pairs], [1, 1]), 4).shard(0, 2))) as batches:
        next(batches)
        next(batches)
        assert 2 * batches.metrics()["tokens"] == sum(batches.batches.tokens_seen(2).values()) == 64


def test_requests_and_retries_are_those_that_the_server_saw(tmp_path):
    h5(tmp_path / "a.h5", np.arange(400_000, dtype="i4"))
    with serve(tmp_path) as server:
        rows = jd.Windows(jd.Corpus(f"{server.url}/a.h5"), 100).shuffle(0)
        train = jd.Batches(jd.Mixture([rows], [1]), 2, steps=20)
        train.state(1)
        server.requests, server.sent, server.faults = [], [], ["busy"] * 3
        with iter(jd.Loader(train)) as batches:
            list(batches)
            batches.reweight([1])
            metrics = batches.metrics()
        assert (metrics["requests"], metrics["retries"]) == (len(server.requests), 3)
        assert metrics["bytes"] == sum(server.sent) >= 40 * 101 * 4


@pytest.mark.parametrize("prefetch", [None, 0])
def test_a_stall_shows_while_it_lasts(stalls, prefetch):
    go = threading.Event()
    rows = jd.Windows(counting(97), 4).map(lambda r: (r["tokens"][0, 0] or go.wait(60)) and r)
    with (
        iter(jd.Loader(jd.Batches(rows, 2), prefetch=prefetch)) as batches,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        batch = pool.submit(next, batches)
        wait_until(lambda: batches.metrics()["waited"] > 0.2 and stalls())
        during = batches.metrics()
        go.set()
        batch.result()
        assert during["ready"] == during["rows"] == 0
        assert during["waited"] <= batches.waited == batches.metrics()["waited"]
    assert "in your own code" in stalls()[0]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("read", [lambda train: train[0], lambda train: next(iter(train))])
def test_a_stalled_local_read_is_reported_with_its_file(tmp_path, stalls, read, compression):
    corpus = jd.Corpus(shards(tmp_path, np.arange(9000), compression=compression))
    train, stuck = jd.Batches(jd.Windows(corpus, 100), 90), tmp_path / "0001.h5"
    stuck.unlink()
    os.mkfifo(stuck)  # opening it blocks, as on a mount that hangs
    with concurrent.futures.ThreadPoolExecutor() as pool:
        failure = pool.submit(read, train)
        try:
            wait_until(lambda: any(f"step 0 is waiting for {stuck}: " in s for s in stalls()))
        finally:
            with open(stuck, "r+b", 0), contextlib.suppress(jd.DataError):
                failure.result()


def test_a_stalled_request_is_reported_without_its_signature(tmp_path, stalls):
    h5(tmp_path / "a.h5", np.arange(400_000))
    with serve(tmp_path) as server:
        train = jd.Batches(jd.Windows(jd.Corpus(f"{server.url}/a.h5?sig=secret"), 100), 2)
        server.delay = 0.5
        train[1000]
    assert any(
        line.startswith(f"Reading step 1000 is waiting for {server.url}/a.h5: ")
        for line in stalls()
    )
    assert not any("secret" in line for line in stalls())
