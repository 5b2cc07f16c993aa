"""Files that are damaged, rewritten, or not what they are taken for."""

import json
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data import cache
from jaxlm_data.formats import manifest
from jaxlm_data.io.files import File
from tests.helpers import all_documents, array_record, documents, everything, example, h5

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def move_a_token(listed):
    listed["shards"][0]["tokens"] += 1
    listed["shards"][1]["tokens"] -= 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["shards"].pop(1),
        lambda m: m["shards"].clear(),
        lambda m: m["shards"][0]["files"].clear(),
        lambda m: m["shards"][0]["files"][0].update(bytes="1"),
        lambda m: m["shards"][0]["files"][0].update(name="../a.h5"),
        lambda m: m["shards"][0].update(m["shards"][1]),
        lambda m: m.pop("files"),
        lambda m: m.pop("tokens"),
        lambda m: m.update(documents=9),
        lambda m: m.update(tokenizer={}),
        lambda m: m.update(assets=[3]),
        move_a_token,
    ],
)
def test_a_damaged_manifest_and_its_remedy(tmp_path, edit):
    corpus = jd.Corpus.from_documents(documents([50] * 3))
    listed = jd.write(corpus, tmp_path, "hdf5", shard_size=5e-5)
    edit(listed)
    (tmp_path / "manifest.json").write_text(json.dumps(listed))
    with pytest.raises(jd.DataError, match="manifest.json is damaged"):
        jd.Corpus(tmp_path)
    assert "manifest.json is damaged" in jd.verify(tmp_path)[0]
    (tmp_path / "manifest.json").unlink()
    jd.write(corpus, tmp_path, "hdf5", shard_size=5e-5)
    assert len(jd.Corpus(tmp_path)) == 150


def test_verify_reads_a_manifest_equally_often_for_any_number_of_shards(tmp_path, monkeypatch):
    reads, read = [], manifest.read
    for count in (2, 9):
        corpus = jd.Corpus.from_documents([range(50)] * count)
        jd.write(corpus, tmp_path / str(count), "hdf5", shard_size=5e-5)
    monkeypatch.setattr(manifest, "read", lambda *given: reads.append(given[1]) or read(*given))
    assert jd.verify(tmp_path / "2") == jd.verify(tmp_path / "9") == []
    assert reads.count(f"{tmp_path}/2") == reads.count(f"{tmp_path}/9")


@pytest.mark.parametrize("options", ["group_size:1,uncompressed", "group_size:4"])
@pytest.mark.parametrize("place", [0, 5])
@pytest.mark.parametrize("at", [1, 3, 5, 11, 13, 15])  # each length in the record
def test_a_malformed_example(tmp_path, options, place, at):
    for values, read in [
        ([1, 2, 3], jd.Corpus),
        (b"\1\0", lambda path: jd.Corpus(path, dtype="u2")),
        (b"abc", lambda path: jd.prepare(path, tmp_path / "out", "bytes")),
    ]:
        records = [example(text=values)] * 7
        good = records[place]
        records[place] = good[:at] + bytes([good[at] + 1]) + good[at + 1 :]
        with pytest.raises(jd.DataError, match="a.array_record.*record .*not a valid tf.train"):
            read(array_record(tmp_path / "a.array_record", records, options))


@pytest.mark.parametrize("options", ["group_size:1,zstd:1", "group_size:4"])
@pytest.mark.parametrize("dtype", ["<u2", ">i4", "<i8"])
def test_tokens_in_a_bytes_feature(tmp_path, options, dtype):
    docs = [[1, 300, 50_000], [], [7], list(range(2000))]
    records = [example(ids=np.array(doc, dtype).tobytes(), url=b"a page") for doc in docs]
    path = array_record(tmp_path / "a.array_record", records, options)
    with pytest.raises(jd.DataError, match="'ids' as bytes.*Give dtype"):
        jd.Corpus(path)
    assert all_documents(jd.Corpus(path, dtype=dtype)) == docs
    with pytest.raises(jd.DataError, match="raw text"):
        jd.Corpus(path, dtype=dtype, key="url")


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "ids")])
def test_a_dangling_link_named_data(tmp_path, link):
    with h5py.File(h5(tmp_path / "a.h5", [3, 4], "lengths"), "r+") as file:
        file["data"] = link
    for kind in (jd.Corpus, jd.Samples):
        with pytest.raises(jd.DataError, match="a.h5: 'data' is a link to .*gone"):
            kind(tmp_path)


def test_a_file_that_another_process_writes(tmp_path):
    path = h5(tmp_path / "a.h5", [0, 0])
    script = "import h5py, sys; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    command = [sys.executable, "-c", f"{script}; f['data'][:] = 5; f.close()", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(jd.DataError, match="a.h5 is open for writing in another process"):
            jd.Corpus(path)
        writer.communicate(b"\n")
    assert jd.Corpus(path)[:].tolist() == [5, 5]


@pytest.mark.parametrize("pad", [0, 50256])
@pytest.mark.parametrize("count", range(30, 36))
def test_a_rewritten_file_that_is_mostly_padding(tmp_path, pad, count):
    def save(seed):
        rows = np.full((count, 3, 4096), pad, "i4")
        rows[:, :, :300] = np.arange(300)  # a prompt that every row has
        rows[:, 0, 300:305] = np.random.default_rng(seed).integers(1, 50_000, (count, 5))
        os.utime(h5(tmp_path / "a.h5", rows), (seed, seed))

    save(1)
    rows = jd.Samples(tmp_path, columns=["tokens", None, None])
    save(2)
    with pytest.raises(jd.DataError, match="a.h5 was replaced"):
        rows[0]


@pytest.mark.parametrize("has_change_time", [True, False])
def test_the_cache_notices_new_content_of_the_same_size_and_time(
    tmp_path, monkeypatch, has_change_time
):
    monkeypatch.setattr(cache, "_QUICK", 0)
    if not has_change_time:
        monkeypatch.setattr(File, "change_time", None)
    names = []
    for docs in ([[1, 0], [2, 3, 0]], [[1, 2, 0], [3, 0]]):
        np.save(tmp_path / "a.npy", np.concatenate(docs))
        array_record(tmp_path / "a.array_record", [example(text=doc) for doc in docs])
        for path in (tmp_path / "a.npy", tmp_path / "a.array_record"):
            os.utime(path, (1, 1))
            corpus = jd.Corpus(path, eos_id=0)
            assert all_documents(corpus) == docs
            assert sorted(everything(jd.Packed(corpus, 3, targets=False))["tokens"].tolist()) == [
                [*doc, 0][:3] for doc in docs
            ]
        names.append(corpus.cache_key("corpus"))
    assert names[0] == names[1]


@pytest.mark.parametrize("vocabulary", [4, 50_257, 262_144])
def test_verify_flags_ids_read_at_half_their_width(tmp_path, vocabulary):
    ids = np.random.default_rng(0).integers(0, vocabulary, 500)
    for right, wrong in (("uint32", "uint16"), ("uint64", "uint32")):
        ids.astype(right).tofile(tmp_path / "a.bin")
        assert f"Give dtype='{right}'" in jd.verify(tmp_path, dtype=wrong)[0]
        assert jd.verify(tmp_path, dtype=right) == []
    ids.astype("u2").tofile(tmp_path / "a.bin")
    assert jd.verify(tmp_path, dtype="u2") == []


def test_a_negative_label_is_never_scored(tmp_path):
    labelled = jd.Corpus.from_documents([[1, 2, 3, 4]], labels=[[-100, 7, -1, 0]])
    jd.write(labelled, tmp_path / "corpus", "hdf5")
    stored = jd.Samples(h5(tmp_path / "a.h5", [[[1, 2, 3, 4], [1] * 4, [-100, 7, -1, 0]]]))
    windows = jd.Windows(jd.Corpus(tmp_path / "corpus"), 4)
    for rows in (windows, jd.Packed(labelled, 4), stored):
        assert rows[0]["mask"].tolist() == [0, 1, 0, 1]
        assert rows[0]["targets"].tolist() == [-100, 7, -1, 0]
    plain = jd.Windows(jd.Corpus.from_documents([range(5)]), 4)
    mixed = jd.Mixture([windows, plain, stored], [1, 1, 1]).take(range(3))
    assert sorted(mixed["mask"].sum(1)) == [2, 2, 4]
