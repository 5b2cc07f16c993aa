"""The core's reads of local files, and the arrays that it is handed."""

import os
import platform
import sys

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data import arrays, core
from tests.helpers import h5, python, shards

REFUSING = """if True:
    import ctypes, struct, sys, numpy as np, jaxlm_data as jd
    rows = jd.Windows(jd.Corpus(sys.argv[1]), 10, targets=False).shuffle(0)
    # A seccomp filter that answers one system call with an error.
    number, error = map(int, sys.argv[2:])
    load, compare = (0x20, 0, 0, 0), (0x15, 0, 1, number)
    steps = [load, compare, (6, 0, 0, 0x50000 | error), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, program = ctypes.CDLL(None), struct.pack("HP", 4, ctypes.addressof(code))
    assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, program, 0, 0) == 0
    for _ in range(3):
        assert (np.sort(rows.take(range(3000))["tokens"].ravel()) == np.arange(30_000)).all()"""


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="has Linux's x86-64 numbers"
)
@pytest.mark.parametrize(
    ("number", "error"),
    [(311, 1), (311, 38), (98, 38), (221, 1)],
    ids=["process_vm_writev refused", "process_vm_writev missing", "getrusage", "fadvise"],
)
def test_a_refused_system_call_falls_back(tmp_path, number, error):
    python("-c", REFUSING, shards(tmp_path, np.arange(30_000)), number, error)


@pytest.mark.parametrize("held", [0, 64])
@pytest.mark.parametrize("change", ["shrink", "rewrite"])
def test_a_mapped_file_that_changes_is_named(tmp_path, monkeypatch, held, change):
    monkeypatch.setattr("jaxlm_data.io.files._MOST_HELD", held)
    rows = jd.Windows(jd.Corpus(shards(tmp_path, np.arange(90_000), 9)), 10).shuffle(0)
    for _ in range(2):
        rows.take(range(900))
    if change == "shrink":
        os.truncate(tmp_path / "0004.h5", 4096)
    else:
        h5(tmp_path / "0004.h5", np.zeros(10_000, int))
    with pytest.raises(jd.DataError, match="0004.h5 was (truncated|replaced)"):
        rows.take(range(900))


def test_the_cause_of_a_failed_read_is_reported(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(9))
    script = """if True:
        import resource, sys, jaxlm_data as jd
        corpus = jd.Corpus(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            corpus[:]
        except jd.DataError as error:
            print(error)"""
    assert "a.npy could not be read (Too many open files)" in python("-c", script, tmp_path)


def test_arrays_of_the_wrong_type_are_refused():
    out = np.empty(2, np.int64)
    for indices in (np.zeros(2), np.zeros(2, "i4"), np.zeros(2, ">i8"), np.zeros(4, int)[::2]):
        with pytest.raises((TypeError, ValueError)):
            core.permute(indices, np.zeros(2, int), 5, 0, 1, out)


def test_memory_is_reused_only_once_nothing_refers_to_it():
    first = arrays.empty((256, 256), np.int32)
    first[:], address, view = 7, first.ctypes.data, memoryview(first[3:].T)
    del first
    others = [arrays.empty((256, 256), np.int32) for _ in range(70)]
    for other in others:
        other[:] = 0
    assert (np.asarray(view) == 7).all()
    del view
    assert arrays.empty((256, 256), np.int32).ctypes.data == address


def test_threads_that_first_use_an_object_at_once_do_not_corrupt_it():
    script = """if True:
        import gc, threading, time
        from jaxlm_data.lazy import cached_property
        class Thing:
            def __init__(self): self.name = [1]
            @cached_property
            def value(self): return [2]
        gc.callbacks.append(lambda *_: time.sleep(0))  # as JAX's does, it lets another thread run
        gc.set_threshold(5)
        for _ in range(30):
            things = [Thing() for _ in range(300)]
            threads = [threading.Thread(target=lambda: [t.value for t in things]) for _ in range(3)]
            [t.start() for t in threads]; [t.join() for t in threads]
            assert all(vars(t) == {"name": [1], "value": [2]} for t in things)"""
    python("-c", script)
