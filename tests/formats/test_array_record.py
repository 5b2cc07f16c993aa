"""ArrayRecord files, ours and other people's, and the wire form of their Examples."""

import os

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.formats.records import array_record as records
from jaxlm_data.formats.records import example as wire
from tests.helpers import all_documents, array_record, example, flip, parsed

edges = st.sampled_from([2**n + d for n in (7, 14, 21, 28) for d in (-1, 0)])


@given(st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(0, 60_000) | edges, max_size=200))
def test_the_wire_form_is_protobufs(values):
    (ours,) = wire.encode(["text"], np.array(values, np.int32), np.array([len(values)]))
    assert parsed(ours) == values
    record = example(a=[9], text=values, texts=b"x")
    assert wire.decode(record, np.array([len(record)]), "text", 200)[0].tolist() == values


@pytest.mark.parametrize(
    "options",
    ["group_size:1,uncompressed", "group_size:1,zstd:3", "group_size:1,brotli", "group_size:7", ""],
)
def test_anyones_array_record(tmp_path, options, monkeypatch):
    rng = np.random.default_rng(0)
    docs = [rng.integers(0, 60_000, n).tolist() for n in [*range(300), 70_000, 0, 5]]
    for i, some in enumerate([docs[:100], docs[100:]]):
        name = f"a.array_record-0000{i}-of-00002"
        array_record(tmp_path / name, [example(ids=doc, url=b"x") for doc in some], options)
    if "uncompressed" in options or "zstd" in options:
        monkeypatch.setattr(records.ArrayRecord, "read", None)
    assert all_documents(jd.Corpus(tmp_path)) == docs
    monkeypatch.setattr(records, "chunk_bounds", None)  # the scan is cached
    assert jd.Corpus(tmp_path)[:].tolist() == [i for doc in docs for i in doc]
    (tmp_path / "a.array_record-00000-of-00002").unlink()
    for where in (tmp_path, tmp_path / "a.*"):
        with pytest.raises(jd.DataError, match="00000-of-00002.*missing"):
            jd.Corpus(where)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([example(text=b"Hello", id=[1])], "raw text.*prepare"),
        ([b"Hello, world"], "raw text.*prepare"),
        ([example(a=[1], b=[2])], "key="),
        ([example(text=[1]), example(other=[1])], "record 2"),
        ([example(text=[2**31])], "int32"),
    ],
)
def test_records_that_are_not_tokens(tmp_path, content, cause):
    with pytest.raises(jd.DataError, match=f"a.array_record.*{cause}"):
        jd.Corpus(array_record(tmp_path / "a.array_record", content))


def test_our_array_record_is_read_where_its_chunks_are_not_understood(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "chunk_bounds", lambda path, count: np.empty(0, np.int64))
    docs = [[1, 2, 3], [4], [5, 6]]
    jd.write(corpus := jd.Corpus.from_documents(docs), tmp_path / "corpus")
    jd.write(jd.Windows(corpus, 2), tmp_path / "rows", "array_record")
    assert all_documents(jd.Corpus(tmp_path / "corpus")) == docs
    assert jd.Samples(tmp_path / "rows")[1]["targets"].tolist() == [4, 5]


@pytest.mark.parametrize("size", [0, 100, 65536])
def test_a_truncated_array_record(tmp_path, size):
    os.truncate(array_record(tmp_path / "a.array_record", [example(text=[1])]), size)
    with pytest.raises(jd.DataError, match="a.array_record is truncated"):
        jd.Corpus(tmp_path)


@pytest.mark.parametrize("compress", [False, True])
def test_every_flipped_byte_of_a_record_is_noticed(tmp_path, compress):
    jd.write(jd.Corpus.from_documents([range(40)]), tmp_path, compress=compress)
    shard = next(tmp_path.glob("*.array_record"))
    for at in range(64, 160):
        flip(shard, at)
        with pytest.raises(jd.DataError, match="damaged"):
            jd.Corpus(tmp_path)[:]
        flip(shard, at)


@pytest.mark.parametrize("name", ["chunk_bounds", "record_ends"])
@pytest.mark.parametrize(("at", "value"), [(3, 0), (3, 2**40), (-1, 45), (0, -9)])
def test_a_damaged_index_of_ours(tmp_path, name, at, value):
    jd.write(jd.Corpus.from_documents([range(10)] * 5), tmp_path)
    with h5py.File(next(tmp_path.glob("*.index")), "r+") as index:
        index[name][at] = value
    with pytest.raises(jd.DataError, match="shard-00000.*(damaged|truncated)"):
        jd.Corpus(tmp_path)
