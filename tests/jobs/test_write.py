import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle
import dask
import distributed
import grain
import h5py
import loky
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import (
    all_documents,
    amend_manifest,
    assert_same,
    counting,
    documents,
    everything,
    flip,
    folder_bytes,
    h5,
    numbered,
    parsed,
    python,
    shards,
)

FORMATS = ["array_record", "hdf5"]


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=20)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(sum), st.booleans(), st.booleans()
)
def test_a_corpus_comes_back_the_same(tmp_path, monkeypatch, format, lengths, compress, extras):
    monkeypatch.setattr("jaxlm_data.jobs.write._STRETCH", 13)
    docs, folder = documents(lengths, 0 if extras else 250), tempfile.mkdtemp(dir=tmp_path)
    columns = (
        {"labels": [(d - 5) * 999 for d in docs], "loss_mask": [d % 2 for d in docs]}
        if extras
        else {}
    )
    corpus = jd.Corpus.from_documents(docs, **columns)
    jd.write(corpus, folder, format, shard_size=60e-6, record_tokens=7, compress=compress)
    back = jd.Corpus(folder)
    assert all_documents(back) == all_documents(corpus) and back.fingerprint == corpus.fingerprint
    assert jd.info(folder)["documents"] == len(docs)
    assert_same(*(everything(jd.Windows(c, 8, segments=True)) for c in (back, corpus)))


@pytest.mark.parametrize("compress", [False, True])
def test_grain_and_protobuf_read_our_records(tmp_path, compress):
    jd.write(jd.Corpus.from_documents(documents([3, 0, 5000])), tmp_path / "a", compress=compress)
    jd.write(jd.Corpus(h5(tmp_path / "x.h5", np.arange(1, 5004))), tmp_path / "b", shard_size=0.006)
    for name, lengths in [("a", [3, 2048, 2048, 904]), ("b", [2048, 2048, 907])]:
        source = grain.sources.ArrayRecordDataSource(
            sorted(map(str, tmp_path.glob(f"{name}/*.array_record*")))
        )
        records = [parsed(source[i]) for i in range(len(source))]
        assert list(map(len, records)) == lengths
        assert np.concatenate(records).tolist() == list(range(1, 5004))
    assert jd.Corpus(tmp_path / "b").num_documents is None


def test_records_carry_the_mask_and_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm_data.jobs.write._STRETCH", 5)
    docs = documents([3, 0, 17, 4])
    columns = {"loss_mask": [d % 2 for d in docs], "labels": [-d for d in docs]}
    jd.write(jd.Corpus.from_documents(docs, **columns), tmp_path, record_tokens=7)
    source = grain.sources.ArrayRecordDataSource(list(map(str, tmp_path.glob("*.array_record"))))
    for name, expected in {"text": docs, **columns}.items():
        records = [parsed(source[i], name) for i in range(len(source))]
        assert list(map(len, records)) == [3, 7, 7, 3, 4]
        assert np.concatenate(records).tolist() == np.concatenate(expected).tolist()


@pytest.mark.parametrize("format", ["hdf5", "array_record"])
def test_the_places_of_records_that_were_left_out_are_kept(tmp_path, format):
    expected = [[], [1, 2], [], [], [3], [4, 5], []]
    jd.write(jd.Corpus.from_documents(expected), tmp_path / "plain", format)
    assert not jd.Corpus(tmp_path / "plain").store.has_placeholders
    amend_manifest(tmp_path / "plain", placeholders=True)
    written = jd.write(jd.Corpus(tmp_path / "plain"), tmp_path / "copy", format, shard_size=3e-6)
    copy = jd.Corpus(tmp_path / "copy")
    assert len(written["shards"]) > 1
    assert copy.store.has_placeholders and all_documents(copy) == expected


@pytest.mark.parametrize(("top", "dtype"), [(255, "u1"), (256, "u2"), (65536, "u4")])
def test_hdf5_is_what_cerebras_reads(tmp_path, top, dtype):
    tokens = [*[1] * 400, top]
    jd.write(jd.Corpus.from_documents([tokens]), tmp_path, "hdf5", shard_size=30e-6)
    datasets = [h5py.File(path)["data"] for path in sorted(tmp_path.glob("*.h5"))]
    assert len(datasets) > 10 and np.concatenate(datasets).tolist() == tokens
    assert all(dataset.dtype == dtype and dataset.chunks is None for dataset in datasets)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("compress", [False, True])
def test_rows_come_back_the_same(tmp_path, format, compress):
    corpus = jd.Corpus.from_documents(documents([5, 1, 9, 3, 20]))
    kinds = [
        jd.Windows(corpus, 4),
        jd.Windows(corpus, 4, targets=False),
        jd.Mixture([jd.Packed(corpus, 8), jd.Windows(corpus, 8, segments=True)]),
        jd.Packed(corpus, 8, attention_span=True),
        jd.Pairs(corpus, corpus, 3, 5),
        numbered(5).map(lambda rows: {"cube": np.tile(rows["tokens"][..., None], (2, 3))}),
    ]
    for i, rows in enumerate(kinds):
        jd.write(rows, tmp_path / str(i), format, shard_size=300e-6, compress=compress)
        assert_same(everything(jd.Samples(tmp_path / str(i))), everything(rows))
        with pytest.raises(jd.DataError, match="Samples"):
            jd.Corpus(tmp_path / str(i))


def test_packed_rows_take_cerebrass_layout(tmp_path):
    rows = jd.Packed(jd.Corpus.from_documents([[11, 12, 13, 2], [21, 22, 2]]), 6)
    jd.write(rows, tmp_path / "a", "hdf5", inverted_mask=True)
    with h5py.File(next(tmp_path.glob("a/*.h5"))) as file:
        assert file.attrs["n_examples"] == 1 and file["data"].dtype == "<i4"
        assert file["data"][0].tolist() == [
            [11, 12, 13, 21, 22, 0],
            [0, 0, 0, 0, 0, 1],
            [12, 13, 2, 22, 2, 0],
            [2, 1, 0, 1, 0, 0],
            [0, 1, 2, 0, 1, 0],
        ]
    stored = jd.Samples(tmp_path / "a")
    assert_same(stored[0], rows[0])
    jd.write(stored, tmp_path / "b")
    assert jd.Batches(jd.Samples(tmp_path / "b"), 1).check(jd.Batches(stored, 1).state(1)) == 1


def test_rows_are_written_as_jsonl_and_tsv(tmp_path):
    letters = jd.Characters("= \t\x1ba")
    rows = jd.Windows(jd.Corpus.from_documents([list(range(5)) * 40]), 5, targets=False)
    jd.write(rows, tmp_path / "j", "jsonl", tokenizer=letters, shard_size=0.001)
    files = sorted(tmp_path.glob("j/*.jsonl"))
    assert len(files) > 2 and all(file.stat().st_size <= 1000 for file in files)
    row = {"tokens": [0, 1, 2, 3, 4], "mask": [1] * 5, "tokens_str": letters.vocab}
    assert [json.loads(line) for file in files for line in file.read_text().splitlines()] == [
        row
    ] * 40
    jd.write(rows, tmp_path / "t", "tsv", tokenizer=letters)
    assert next(tmp_path.glob("t/*.tsv")).read_text().splitlines()[:2] == [
        "tokens\tmask\ttokens_str",
        "0 1 2 3 4\t1 1 1 1 1\t\\u003d \\u0020 \\t \\x1b a",
    ]


@pytest.fixture
def source(tmp_path):
    return jd.Corpus(shards(tmp_path / "in", np.arange(200_000) % 999), eos_id=0)


@pytest.mark.parametrize("format", FORMATS)
def test_a_job_writes_the_same_bytes_however_it_is_run(tmp_path, source, format):
    options = {"format": format, "shard_size": 0.05, "compress": True}
    manifest = jd.write(source, tmp_path / "one", **options)
    jd.write(source, tmp_path / "two", workers=2, **options)
    for part in (2, 0):
        assert (
            jd.write(source, tmp_path / "array", shard=f"{part}/3", overwrite=True, **options)
            is None
        )
        for where in ("array", "array/shard-*"):
            with pytest.raises(jd.DataError, match="unfinished"):
                jd.Corpus(tmp_path / where)
    assert jd.write(source, tmp_path / "array", shard=(1, 3), **options) == manifest
    assert (
        folder_bytes(tmp_path / "one")
        == folder_bytes(tmp_path / "two")
        == folder_bytes(tmp_path / "array")
    )


def test_a_killed_job_is_finished_and_keeps_its_shards(tmp_path, source):
    command = [
        "-m",
        "jaxlm_data",
        "convert",
        tmp_path / "in",
        tmp_path / "out",
        "--shard-size",
        "0.002",
    ]
    with subprocess.Popen([sys.executable, *command]) as process:
        while len(done := list(tmp_path.glob("out/.job/shard-*.json"))) < 3:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "out/manifest.json").exists()
    shards = (tmp_path / "out" / path.stem for path in done)
    # The last may not be in place yet. Its index is moved up after its records.
    finished = (path for path in shards if path.with_suffix(".index").exists())
    kept = {path.name: path.stat().st_mtime_ns for path in finished}
    assert len(kept) >= 2
    python(*command)
    assert kept == {name: (tmp_path / "out" / name).stat().st_mtime_ns for name in kept}
    assert (jd.Corpus(tmp_path / "out")[:] == source[:]).all() and not list(
        tmp_path.glob("out/.job/*.shard-*.array_record")
    )


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_is_an_error_and_a_rerun_finishes(tmp_path, source, format):
    command = ["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--to", format]
    script = """if True:
        import resource, sys, jaxlm_data.cli
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        sys.exit(jaxlm_data.cli.main())"""
    done = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert done.returncode == 1 and "same command again" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr and os.listdir(tmp_path / "out") == [".job"]
    python("-m", "jaxlm_data", *command)
    assert (jd.Corpus(tmp_path / "out")[:] == source[:]).all()


def dask_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def test_the_loss_of_dasks_scheduler_is_explained(tmp_path):
    class Closing(distributed.SchedulerPlugin):
        def update_graph(self, scheduler, **_):
            scheduler.loop.add_callback(scheduler.close)

    cluster = dask_cluster(workers=0)
    cluster.scheduler.add_plugin(Closing())
    with pytest.raises(OSError, match="its scheduler has gone.*again"):
        jd.write(numbered(100), tmp_path / "out", scheduler=cluster.scheduler_address)
    with dask.config.set({"distributed.comm.timeouts.connect": 0.1}):  # it looks for the scheduler
        cluster.close()
    jd.write(numbered(100), tmp_path / "out")
    assert_same(everything(jd.Samples(tmp_path / "out")), everything(numbered(100)))


def test_a_dask_cluster_gets_the_job_once_and_may_lose_all_its_workers(tmp_path):
    marker, large, sizes = tmp_path / "killed", os.urandom(1 << 20), []

    def kill_once(rows):
        if rows["tokens"][0, 0] == 50 and large and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), 9)
        return rows

    class Weighing(distributed.SchedulerPlugin):
        def update_graph(self, scheduler, *, tasks, **_):
            sizes.extend(len(cloudpickle.dumps(scheduler.tasks[key].run_spec)) for key in tasks)

    with dask_cluster(workers=1) as cluster:
        cluster.scheduler.add_plugin(Weighing())
        jd.write(
            numbered(100).map(kill_once),
            tmp_path / "out",
            shard_size=50e-6,
            scheduler=cluster.scheduler_address,
        )
        with cluster.get_client() as client:
            jd.write(numbered(100).map(kill_once), tmp_path / "own", executor=client.get_executor())
            assert not [name for name in cluster.scheduler.handlers if "jaxlm" in name]
    assert marker.exists() and len(sizes) > 5 and sum(sizes) < len(large)
    assert_same(everything(jd.Samples(tmp_path / "out")), everything(numbered(100)))


def test_the_tasks_of_local_workers_do_not_carry_the_job(tmp_path, monkeypatch):
    sizes, submit = [], loky.ProcessPoolExecutor.submit

    def weigh(executor, *task):
        sizes.append(len(cloudpickle.dumps(task)))
        return submit(executor, *task)

    monkeypatch.setattr(loky.ProcessPoolExecutor, "submit", weigh)
    corpus = jd.Corpus.from_documents(np.arange(100_000).reshape(100, -1))
    jd.write(corpus, tmp_path / "out", "hdf5", shard_size=0.1, workers=2)
    assert len(sizes) > 2 and max(sizes) < 1000
    assert np.array_equal(jd.Corpus(tmp_path / "out")[:], corpus[:])


def test_nothing_of_the_users_is_overwritten(tmp_path, source):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(jd.DataError, match="overwrite=True"):
        jd.write(source, out)
    assert os.listdir(out) == ["notes.txt"]
    jd.write(source, out, shard_size=0.1, overwrite=True)
    with pytest.raises(jd.DataError, match="another input"):
        jd.write(counting(9), out)
    jd.write(counting(9), out, "hdf5", overwrite=True)
    assert len(folder_bytes(out)) == 3 and (out / "notes.txt").read_text() == "mine"
    (tmp_path / "link.h5").symlink_to(next(out.glob("*.h5")))
    with pytest.raises(jd.DataError, match="holds the input"):
        jd.write(jd.Corpus(tmp_path / "link.h5"), out, overwrite=True)
    with pytest.raises(jd.DataError, match="holds the input"):
        jd.write(source, tmp_path / "in", overwrite=True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_folder_is_refused_and_verify_lists_every_file(tmp_path, source, format):
    out = tmp_path / "out"
    names = [s["files"][0]["name"] for s in jd.write(source, out, format, shard_size=0.1)["shards"]]
    assert jd.verify(out, vocab_size=999) == []
    assert "holds id 998" in jd.verify(out, vocab_size=998)[0]
    copy = Path(
        shutil.copytree(out, tmp_path / "copy", ignore=lambda *_: [".job", "manifest.json"])
    )
    with pytest.raises(jd.DataError, match="unfinished"):
        jd.Corpus(copy)
    (copy / "manifest.json").write_text(
        (out / "manifest.json").read_text().replace('"version": 2', '"version": 3')
    )
    with pytest.raises(jd.DataError, match="Upgrade"):
        jd.Corpus(copy)
    (out / names[0]).unlink()
    flip(out / names[2], 9000)
    with pytest.raises(jd.DataError, match=f"{names[0]} is missing"):
        jd.Corpus(out)
    assert [problem.split()[0] for problem in jd.verify(out)] == [
        str(out / names[i]) for i in (0, 2)
    ]
    (out / names[2]).unlink()
    jd.write(source, out, format, shard_size=0.1)
    assert jd.verify(out) == []
