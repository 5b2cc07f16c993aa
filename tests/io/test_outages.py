"""Threads wait out an outage together, and none goes on after an opening has failed."""

import concurrent.futures
import multiprocessing
import threading
import time

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.errors import Unreachable
from jaxlm_data.io.threads import ReadingLock
from tests.helpers import h5
from tests.servers import Handler, serve
from tests.table_writers import parquet

TOKENS = np.random.default_rng(0).integers(0, 5000, (16, 20_000))

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be read at")


@pytest.mark.parametrize("name", ["a.parquet", "a.h5"])
def test_readers_that_take_turns_give_up_together(tmp_path, name):
    parquet(tmp_path / "a.parquet", rows=1, input_ids=list(TOKENS))
    h5(tmp_path / "a.h5", TOKENS.ravel(), chunks=(1000,), compression="lzf")
    with serve(tmp_path) as server, concurrent.futures.ThreadPoolExecutor(16) as pool:
        corpus = jd.Corpus(f"{server.url}/{name}", storage_options={"retry_seconds": 1})
        server.broken[f"/{name}"], began = "busy", time.monotonic()
        spans = [slice(start, start + 9) for start in range(0, TOKENS.size, 20_000)]
        for read in [pool.submit(corpus.read, "tokens", span) for span in spans]:
            assert "could not be read in" in str(read.exception())
        assert time.monotonic() - began < 8  # and not a second for each
        server.broken.clear()
        assert (corpus[:] == TOKENS.ravel()).all()


def test_an_outage_reaches_only_the_waiters_for_that_store():
    lock, waiting = ReadingLock(delays_fork=False), threading.Semaphore(0)

    class Announcing:
        inner = threading.Lock()

        def __enter__(self):
            waiting.release()
            self.inner.acquire()

        def __exit__(self, *error):
            self.inner.release()

    def read(path):
        with lock.held_for(path):
            return "read"

    lock._lock = Announcing()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        with pytest.raises(Unreachable), lock.held_for("s3://down/a"):
            same, other = pool.submit(read, "s3://down/b"), pool.submit(read, "s3://up/b")
            assert all(waiting.acquire(timeout=60) for _ in range(3))
            raise Unreachable("given up")
        assert isinstance(same.exception(), Unreachable) and other.result() == "read"
    assert read("s3://down/b") == "read"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_inherit_a_held_lock():
    lock = ReadingLock(delays_fork=False)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: lock.held_for().__enter__(), daemon=True
    )
    with lock.held_for():
        child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("bad", [0, 3])
def test_a_failed_opening_does_not_wait_for_the_other_files(tmp_path, bad):
    """File 1 stalls. The first file is damaged, or a later one cannot be read in time."""
    released = threading.Event()

    class Stalling(Handler):
        def answer(self, name, query, fault):
            if name == "/1.npy" and self.headers["Range"] != "bytes=0-0":
                released.wait(30)
            if name == "/3.npy" and bad == 3 and self.headers["Range"] != "bytes=0-0":
                return self.reply(503, Retry_After=999)
            return super().answer(name, query, fault)

    for number in range(5):
        np.save(tmp_path / f"{number}.npy", [0.5 if number == bad == 0 else 1])
    with serve(tmp_path, kind=Stalling) as server:
        began = time.monotonic()
        with pytest.raises(jd.DataError, match=f"{bad}.npy"):
            jd.Corpus(server.url)
        assert time.monotonic() - began < 15
        released.set()
