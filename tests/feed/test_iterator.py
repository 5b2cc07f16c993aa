"""The iterator under threads, interrupts, forks and the exit, and beside grain."""

import concurrent.futures
import itertools
import pickle
import signal
import subprocess
import sys
import threading
import time

import grain
import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import ROOT, counting, h5, numbered, python
from tests.servers import serve


def first(batch):
    return int(batch["tokens"][0, 0])


def test_a_script_may_end_with_open_iterators():
    code = """import jax, jaxlm_data as jd
train = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(99)]), 4).repeat(), 4)
device = jax.numpy.zeros(1).sharding
datasets = train, train.map(dict), jd.Loader(train, device), jd.Loader(train).map(dict)
jd.kept = left = [iter(dataset) for dataset in datasets]
unused = iter(train)
for each in left:
    next(each)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    noise = "WARNING:absl:Grain multiprocess worker profiling"  # on import, with an older JAX
    assert done.returncode == 0 and all(line.startswith(noise) for line in done.stderr.splitlines())


@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_threads_that_share_it_get_each_step_once(prefetch):
    rows = numbered(600).map(lambda rows: time.sleep(0) or rows)
    batches = iter(jd.Loader(jd.Batches(rows, 1), prefetch=prefetch))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda _: list(map(first, batches)), range(4))
    assert sorted(itertools.chain(*parts)) == list(range(600))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_interrupt_at_any_call_loses_no_batch(prefetch, monkeypatch):
    ignored = []  # by Python, since they came in a finalizer
    monkeypatch.setattr(sys, "unraisablehook", lambda _: ignored.append(1))

    def interrupt(frame, event, _):
        is_ours = frame.f_code.co_filename != __file__
        if is_ours and event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    batches, seen = iter(jd.Loader(jd.Batches(numbered(999), 1), prefetch=prefetch)), []
    seen.append(next(batches))
    for moment in range(300):
        events = itertools.count()
        ignored.clear()
        try:
            sys.setprofile(interrupt)
            seen.append(next(batches))
            sys.setprofile(None)
            assert next(events) <= moment or ignored, "the interrupt was swallowed"
        except KeyboardInterrupt:
            assert batches.step == len(seen)
            assert batches.waited == batches.waited  # it grows while a wait is going on
        finally:
            sys.setprofile(None)
    assert list(map(first, [*seen, *batches])) == list(range(999))


def test_grain_puts_no_function_around_next():
    assert not hasattr(type(iter(jd.Batches(numbered(9), 1))).__next__, "__wrapped__")


@pytest.mark.parametrize("compression", [None, "lzf"])
def test_one_interrupt_ends_a_run_on_a_stalled_store(tmp_path, compression):
    h5(tmp_path / "a.h5", np.arange(900_000), compression=compression)
    code = """import signal, sys, jaxlm_data as jd
signal.signal(signal.SIGINT, signal.default_int_handler)
train = jd.Batches(jd.Windows(jd.Corpus(sys.argv[1]), 100).shuffle(0).repeat(), 2)
train[0], print(flush=True), input()
with iter(jd.Loader(train, start=1)) as batches:
    list(batches)"""
    with serve(tmp_path) as server:
        command = [sys.executable, "-c", code, f"{server.url}/a.h5"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as child:
            try:
                child.stdout.readline()
                server.delay, server.requests = 600, []
                print(file=child.stdin, flush=True)
                while not server.requests and child.poll() is None:
                    time.sleep(0.05)
                child.send_signal(signal.SIGINT)
                assert child.communicate(timeout=40)[1].endswith("KeyboardInterrupt\n")
            finally:
                child.kill()


def test_closing_does_not_wait_for_a_read_that_never_ends(monkeypatch):
    monkeypatch.setattr("jaxlm_data.feed.prefetch._PATIENCE", 0.01)
    begun, released = threading.Event(), threading.Event()
    rows = numbered(8).map(lambda rows: begun.set() or (released.wait() and rows))
    with iter(jd.Loader(jd.Batches(rows, 1))) as batches:
        batches.start_prefetch()
        begun.wait()
    released.set()
    for thread in threading.enumerate():
        if thread.name == "jaxlm_data":
            thread.join(1)


def test_a_forked_child_goes_on_or_is_told_why_not(tmp_path):
    h5(tmp_path / "a.h5", np.arange(200_000), chunks=(64,), compression="lzf")
    code = """import os, signal, sys, time, jax, pytest, jaxlm_data as jd
def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if work() else 1)
    assert os.waitpid(child, 0)[1] == 0
with serve(pathlib.Path(sys.argv[1])) as server:
    local, remote = (jd.Windows(jd.Corpus(f"{at}/a.h5"), 64) for at in (sys.argv[1], server.url))
    slow = local.map(lambda rows: time.sleep(0.02) or rows)
    for rows in (local.shuffle(0), slow.shuffle(0, block=8, window=2), remote):
        train = jd.Batches(rows, 64)
        expected = [train[step]["tokens"].tolist() for step in range(6)]
        for dataset in (train, train.map(dict)):
            with iter(dataset) as batches:
                next(batches)
                in_child(lambda: all(next(batches)["tokens"].tolist() == e for e in expected[1:]))
                assert next(batches)["tokens"].tolist() == expected[1]
train = jd.Batches(local, 4)
batches = iter(jd.Loader(train, jax.numpy.zeros(1).sharding))
next(batches)
def without_sharding():
    pytest.raises(RuntimeError, next, batches).match("fork.*use Loader.batches")
    return next(iter(jd.Loader(train)))["tokens"].ravel().tolist() == list(range(256))
in_child(without_sharding)"""
    python("-c", f"import pathlib; from tests.servers import serve\n{code}", tmp_path, cwd=ROOT)


DERIVED = {
    "map": lambda train: train.map(dict),
    "slices": lambda train: train[1:][2:].map(dict)[::2],
    "seeded": lambda train: train.seed(1).shuffle().random_map(lambda batch, rng: batch),
    "filter": lambda train: train.repeat(2).filter(lambda batch: first(batch) != 1),
}


@pytest.mark.parametrize("name", DERIVED)
@pytest.mark.parametrize("opened", [iter, lambda dataset: iter(dataset.to_iter_dataset())])
def test_derived_datasets_are_grains_but_read_only_a_few_ahead(name, opened):
    seen = []
    train = jd.Batches(numbered(200).map(lambda rows: seen.append(1) or rows), 1)
    plain = grain.MapDataset.source([{"tokens": np.array([[i]])} for i in range(200)])
    ours, theirs = opened(DERIVED[name](train)), iter(DERIVED[name](plain))
    assert first(next(ours)) == first(next(theirs))
    time.sleep(0.1)
    assert len(seen) <= 6 and ours.get_state() == theirs.get_state()
    next(theirs)
    ours.set_state(theirs.get_state())
    assert list(map(first, ours)) == list(map(first, theirs))


def test_a_derived_dataset_pickles():
    dataset = jd.Batches(numbered(5), 1)[2:].map(first)
    copied = pickle.loads(pickle.dumps(dataset))
    assert list(copied) == [2, 3, 4] and type(copied) is type(dataset)


def test_loader_says_what_to_write_for_a_derived_dataset():
    rows = numbered(9)
    derived = jd.Batches(rows, 1)[2:5].map(first)
    with pytest.raises(TypeError, match=r"Loader\(batches\).map\(fn\).*steps=b\), start=a"):
        jd.Loader(derived)
    assert list(jd.Loader(jd.Batches(rows, 1, steps=5), start=2).map(first)) == list(derived)


@pytest.mark.parametrize(
    ("size", "options", "shape"),
    [
        (4, {}, (2, 8)),
        (4, {"microbatches": 2}, (2, 1, 8)),
        ({0: 4, 1: 8}, {}, (None, 8)),
        ({0: 4, 5: 8}, {"steps": 5, "length": 4}, (4, 4)),
        ({0: 2, 1: 4}, {"length": {0: 4, 1: 8}}, (2, None)),
    ],
)
def test_the_element_spec(size, options, shape):
    rows = jd.Mixture([jd.Windows(counting(999), 8)]).map(lambda r: r | {"mask": r["mask"] / 2})
    train = jd.Batches(rows, size, **options).shard(0, 2)
    for dataset in (train, train[1:], jd.Loader(train)):
        spec = grain.experimental.get_element_spec(dataset)
        assert {name: (s.shape, s.dtype) for name, s in spec.items()} == {
            "tokens": (shape, np.int32),
            "targets": (shape, np.int32),
            "mask": (shape, np.float32),
            "source": (shape[:-1], np.int32),
        }
