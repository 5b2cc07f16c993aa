"""TFRecord, Arrow, Parquet and MDS files: what they hold is what a corpus gives."""

import functools
import json
import os
import pickle
import shutil
import sys
import zlib

import datasets
import numpy as np
import pyarrow as pa
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.formats.tables import base, streams
from tests import table_writers as writers
from tests.helpers import (
    ROOT,
    advised_blocks,
    all_documents,
    assert_same,
    example,
    h5,
    megatron,
    parsed,
)
from tests.servers import serve
from tests.table_writers import WRITERS, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STORED = ROOT / "tests/stored/other_writers"
LENGTHS = [5, 1, 300, 17, 2, 64, 9, 33]
DOCUMENTS = [((np.arange(n) * 7919 + 1009 * i) % 60_000).tolist() for i, n in enumerate(LENGTHS)]
IDS = np.concatenate(DOCUMENTS)
MASKS = [[value % 2 for value in ids] for ids in DOCUMENTS]
REAL = ["ids.tfrecord", "ids.tfrecord.gz", "ids.tfrecord.zlib", "mds", "mds_zstd", "mds_merged"]
COMPRESSED = ["a.tfrecord.gz", "a.parquet", "a.mds.zstd"]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A folder with the same documents and masks from each real writer."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("real") / "files")
    columns = {"text": list("abcdefgh"), "input_ids": DOCUMENTS, "completion_mask": MASKS}
    table = datasets.Dataset.from_dict(columns | {"attention_mask": [[1] * n for n in LENGTHS]})
    table.save_to_disk(folder / "saved", num_shards=3)
    table.to_parquet(folder / "saved.parquet", batch_size=3)
    datasets.DatasetDict(train=table, test=table).save_to_disk(folder / "splits")
    return folder


@pytest.mark.parametrize("name", [*REAL, "saved", "saved.parquet"])
def test_files_of_the_real_writers(real, name, tmp_path):
    before = sorted(real.rglob("*"))
    corpus = jd.Corpus(real / name)
    copies = [corpus, pickle.loads(pickle.dumps(corpus))]
    jd.write(corpus, tmp_path / "out", "hdf5")
    with serve(real) as server:
        for each in (*copies, jd.Corpus(tmp_path / "out"), jd.Corpus(f"{server.url}/{name}")):
            assert all_documents(each) == DOCUMENTS
            assert each.read("loss_mask", slice(None)).tolist() == (IDS % 2).tolist()
    facts = jd.info(real / name)
    assert (facts["tokens"], facts["documents"]) == (len(IDS), len(DOCUMENTS))
    assert jd.verify(real / name, vocab_size=60_000) == []
    assert "outside 0 to 99" in jd.verify(real / name, vocab_size=100)[0]
    memory = jd.Corpus.from_documents(DOCUMENTS, loss_mask=MASKS)
    for kind in (jd.Windows, functools.partial(jd.Packed, long="fold")):
        rows = (kind(each, 16) for each in (corpus, memory))
        assert_same(*(each.take(np.arange(len(each))[::-1]) for each in rows))
    batches = jd.Batches(jd.Examples(corpus, 300), 2)
    assert list(batches.trace(1, 1).documents) == [3]
    assert sorted(real.rglob("*")) == before


@pytest.mark.parametrize("name", ["saved", "mds", "mds_zstd"])
def test_globs_and_what_a_shell_makes_of_them(real, name):
    for paths in (real / name / "*", real / name / "*0*", sorted((real / name).iterdir())):
        assert all_documents(jd.Corpus(paths)) == DOCUMENTS


def test_prepare_reads_a_zlib_tfrecord_file_too(tmp_path):
    documents = np.random.default_rng(0).integers(0, 9, (40, 9000)).tolist()
    data = zlib.compress(write(tmp_path, "a.tfrecord", input_ids=documents).read_bytes())
    (path := tmp_path / "b.tfrecord").write_bytes(data)
    jd.prepare(path, tmp_path / "out", task="tokens")
    assert all_documents(jd.Corpus(tmp_path / "out")) == documents
    path.write_bytes(data[:-2])
    with pytest.raises(jd.DataError, match="truncated"):
        jd.prepare(path, tmp_path / "cut", task="tokens")


def test_a_real_tfrecord_file(shared):
    (path,) = (shared / "tfrecord").iterdir()
    data, expected = path.read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        expected.append(list(parsed(data[12 : 12 + size], "ids")))
        data = data[16 + size :]
    assert all_documents(jd.Corpus(path.parent)) == expected and len(expected) == 1024


def test_our_stand_in_writers_give_the_real_bytes():
    data = (STORED / "ids.tfrecord").read_bytes()
    assert data.startswith(writers.frame(data[12 : 12 + int.from_bytes(data[:8], "little")]))
    data = b"".join(path.read_bytes() for path in (STORED / "mds").glob("*.mds"))
    assert all(writers.mds_cell(ids) in data for ids in DOCUMENTS)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 2**31 - 1), max_size=200), max_size=12), st.data())
def test_any_documents_and_any_range(tmp_path_factory, name, documents, data):
    documents = [*documents, [7]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "RUN", data.draw(st.sampled_from([50, 1000, 1 << 20])))
        corpus = jd.Corpus(write(tmp_path_factory.mktemp("any"), name, input_ids=documents))
        for _ in range(3):
            start, stop = sorted(data.draw(st.integers(0, len(corpus))) for _ in range(2))
            assert corpus[start:stop].tolist() == np.concatenate(documents)[start:stop].tolist()
        assert all_documents(corpus) == documents


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
@pytest.mark.parametrize(
    "type", [pa.list_(pa.uint16()), pa.large_list(pa.int64()), pa.list_(pa.int8(), 2)], ids=str
)
def test_each_kind_of_list_after_other_columns(tmp_path, name, type):
    documents = [[i, i + 1] for i in range(7)]
    others = {
        "nested": [{"a": [1.5], "b": "x"}] * 7,
        "none": [None] * 7,
        "coded": pa.array(list("abababa")).dictionary_encode(),
        "view": pa.array(["longer than twelve bytes"] * 7, pa.string_view()),
        "map": pa.array([[("a", 1)]] * 7, pa.map_(pa.string(), pa.int8())),
    }
    if name == "a.parquet":  # which has no views, and older pyarrow will not convert them
        del others["view"]
    path = write(tmp_path, name, **others, input_ids=pa.array(documents, type), last=[True] * 7)
    assert all_documents(jd.Corpus(path)) == documents


def test_arrow_files_with_a_footer_or_compression(tmp_path):
    path = writers.arrow(tmp_path / "a.arrow", new=pa.ipc.new_file, input_ids=DOCUMENTS)
    assert all_documents(jd.Corpus(path)) == DOCUMENTS
    writers.arrow(path, options=pa.ipc.IpcWriteOptions(compression="zstd"), input_ids=DOCUMENTS)
    with pytest.raises(jd.DataError, match="compressed buffers.*prepare --task tokens"):
        jd.Corpus(path)
    jd.prepare(path, tmp_path / "out", task="tokens")
    assert all_documents(jd.Corpus(tmp_path / "out")) == DOCUMENTS


def test_the_forms_of_an_mds_column():
    folder, documents = STORED / "mds_forms", DOCUMENTS[:2]
    others = ["any", "floats"]
    assert all_documents(jd.Corpus(folder, dtype="int64", ignore=others)) == documents
    assert all_documents(jd.Corpus(folder, key="any")) == documents
    assert all_documents(jd.Corpus(folder, key="fixed")) == [documents[0][:4], documents[1] * 4]
    for options, message in [({}, "Give the dtype"), ({"key": "floats"}, "ndarray:float64")]:
        with pytest.raises(jd.DataError, match=message):
            jd.Corpus(folder, **options)
    with pytest.raises(jd.DataError, match="raw text.*prepare"):
        jd.Corpus(STORED / "mds_text")
    with pytest.raises(jd.DataError, match="pkl.*arrays of integers"):
        jd.Corpus(STORED / "mds_text", key="more")


def test_tfrecord_with_ids_as_bytes_and_an_empty_shard(tmp_path):
    cells = [np.uint16(ids).tobytes() for ids in DOCUMENTS]
    writers.tfrecord(tmp_path / "a.tfrecord-00000-of-00002", ids=cells, loss_mask=MASKS)
    (tmp_path / "a.tfrecord-00001-of-00002").touch()
    corpus = jd.Corpus(tmp_path, dtype="uint16")
    assert all_documents(corpus) == DOCUMENTS
    assert corpus.read("loss_mask", slice(None)).tolist() == (IDS % 2).tolist()
    with pytest.raises(jd.DataError, match="Give dtype"):
        jd.Corpus(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_choosing_a_column(tmp_path, name):
    path = write(tmp_path, name, a=[[1, 2]], b=[[3]])
    with pytest.raises(jd.DataError, match=r"Name one of \[.*'a'.*\] with key="):
        jd.Corpus(path)
    assert jd.Corpus(path, key="b")[:].tolist() == [3]
    assert jd.Corpus(write(tmp_path, name, only=[[4]]))[:].tolist() == [4]
    pair = {"chosen_input_ids": [[5, 6]], "chosen_loss_mask": [[0, 1]], "rejected_loss_mask": [[0]]}
    corpus = jd.Corpus(write(tmp_path, name, **pair), key="chosen_input_ids")
    assert corpus.read("loss_mask", slice(None)).tolist() == [0, 1]


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
@pytest.mark.parametrize("unfit", [[[[5, 6]]], [[5.0, 6.0]], [5]])
@pytest.mark.parametrize("other", ["attention_mask", "labels", "ids"])
def test_no_column_stands_in_for_unfit_ids(tmp_path, name, unfit, other):
    path = write(tmp_path, name, input_ids=unfit, **{other: [[1, 1]]})
    with pytest.raises(jd.DataError, match="ids 'input_ids'.*flat arrays"):
        jd.Corpus(path)
    assert jd.Corpus(path, key=other, ignore="input_ids")[:].tolist() == [1, 1]
    with pytest.raises(jd.DataError, match="ids 'tokens'.*flat arrays"):
        jd.Corpus(write(tmp_path, name, tokens=unfit, spans=[[1, 1]]))
    with pytest.raises(jd.DataError, match="raw text"):
        jd.Corpus(write(tmp_path, name, text=["a b"], tokens=[2]))


@pytest.mark.parametrize("name", WRITERS)
def test_a_lone_mask_is_not_the_tokens(tmp_path, name):
    with pytest.raises(jd.DataError, match="with key="):
        jd.Corpus(write(tmp_path, name, attention_mask=[[1, 1]]))
    assert jd.Corpus(write(tmp_path, name, targets=[[5, 6]]))[:].tolist() == [5, 6]


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz", "a.arrow", "a.parquet"])
def test_text_is_sent_to_prepare(tmp_path, name):
    text = b"Hello" if "tfrecord" in name else "Hello"
    path = write(tmp_path, name, text=[text], tags=[[1, 2]])
    with pytest.raises(jd.DataError, match="raw text.*jaxlm-data prepare"):
        jd.Corpus(tmp_path)
    assert jd.prepare(path, tmp_path / "out", "bytes")["documents"] == 1


@pytest.mark.parametrize("name", WRITERS)
def test_a_mask_must_fit_its_tokens(tmp_path, name):
    with pytest.raises(jd.DataError, match=f"{name}: 'loss_mask' must have a value for each"):
        jd.Corpus(write(tmp_path, name, input_ids=[[1, 2], [3]], loss_mask=[[1], [1, 1]]))


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
@pytest.mark.parametrize("bad", [None, [1, None]])
def test_nulls_are_refused(tmp_path, name, bad):
    with pytest.raises(jd.DataError, match=f"{name} has nulls"):
        jd.Corpus(write(tmp_path, name, input_ids=[*DOCUMENTS, bad]))
    jd.prepare(tmp_path / name, tmp_path / "out", task="tokens", skip_bad=True)
    assert all_documents(jd.Corpus(tmp_path / "out")) == [*DOCUMENTS, []]


def test_a_saved_folder_goes_by_its_state(real, tmp_path):
    folder = shutil.copytree(real / "saved", tmp_path / "saved")
    writers.arrow(folder / "cache-0123.arrow", input_ids=[[9]])
    state = json.loads((folder / "state.json").read_text())
    state["_data_files"].reverse()
    (folder / "state.json").write_text(json.dumps(state))
    expected = list(datasets.load_from_disk(folder)["input_ids"])
    assert expected != DOCUMENTS
    for paths in (folder, folder / "*.arrow"):
        assert all_documents(pickle.loads(pickle.dumps(jd.Corpus(paths)))) == expected
    writers.arrow(folder / "more.arrow", input_ids=[[9]])
    assert all_documents(jd.Corpus(folder, ignore=["more.arrow"])) == expected
    with pytest.raises(jd.DataError, match="DatasetDict.*splits/train"):
        jd.Corpus(real / "splits")
    assert all_documents(jd.Corpus(real / "splits/train")) == DOCUMENTS


@pytest.mark.parametrize(("name", "index"), [("saved", "state.json"), ("mds", "index.json")])
def test_a_missing_shard_or_a_bad_index(real, tmp_path, name, index):
    folder = shutil.copytree(real / name, tmp_path / name)
    shard = next(folder.glob("*.00001.mds" if name == "mds" else "data-00001*"))
    shard.unlink()
    for paths in (folder, folder / f"*{shard.suffix}"):
        with pytest.raises(jd.DataError, match=f"{shard.name}.*missing.*Restore"):
            jd.Corpus(paths)
    assert shard.name in jd.verify(folder)[0]
    for text in ("{", "[]", '{"version": 2, "shards": ["a"], "_data_files": ["a"]}'):
        (folder / index).write_text(text)
        with pytest.raises(jd.DataError, match=f"{index} .*must list.*Restore"):
            jd.Corpus(folder)


def test_an_mds_shard_is_held_to_its_index(tmp_path):
    folder = shutil.copytree(STORED / "mds", tmp_path / "mds")
    data = (folder / "shard.00000.mds").read_bytes()
    (folder / "shard.00000.mds").write_bytes(data[:-6] + b"\x7f" + data[-5:])
    with pytest.raises(jd.DataError, match="00000.mds .*sha1"):
        jd.Corpus(folder)
    (folder / "index.json").unlink()
    with pytest.raises(jd.DataError, match="no index.json"):
        jd.Corpus(folder)


@pytest.mark.parametrize("name", WRITERS)
def test_a_stray_file_changes_no_folder_of_another_format(tmp_path, name):
    for folder in ("h5", "npy", "rows", "prefix"):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder, name, input_ids=[[9]])
    h5(tmp_path / "h5/a.h5", [1, 2])
    np.save(tmp_path / "npy/a.npy", [1, 2])
    megatron(tmp_path / "prefix", [[[1, 2]]])
    (tmp_path / "rows/a.jsonl").write_text('{"tokens": [1, 2]}')
    for paths in ("h5", "h5/*", "npy", "npy/*", "prefix"):
        assert jd.Corpus(tmp_path / paths, ignore=[name])[:].tolist() == [1, 2]
    assert jd.Samples(tmp_path / "rows", ignore=[name])[0]["tokens"].tolist() == [1, 2]


def test_an_mds_folder_that_is_partly_unpacked_gives_each_shard_once(tmp_path):
    folder = shutil.copytree(STORED / "mds_zstd", tmp_path / "mds")
    packed = folder / "shard.00000.mds.zstd"
    data = zstandard.ZstdDecompressor().decompressobj().decompress(packed.read_bytes())
    packed.with_suffix("").write_bytes(data)
    for _ in ("with both forms", "with the plain one alone"):
        for paths in (folder, folder / "*.mds", folder / "*.zstd", sorted(folder.iterdir())):
            assert all_documents(jd.Corpus(paths)) == DOCUMENTS
        packed.unlink(missing_ok=True)


def test_side_files_that_a_shell_names_are_not_tokens(real, tmp_path):
    folder = shutil.copytree(real / "saved", tmp_path / "saved")
    cached = writers.arrow(folder / "cache-0123.arrow", input_ids=[[9]], loss_mask=[[1]])
    assert all_documents(jd.Corpus(sorted(folder.iterdir()))) == DOCUMENTS
    assert jd.Corpus([cached, real / "saved"]).num_documents == len(DOCUMENTS) + 1
    np.uint16([5, 6, 7]).tofile(tmp_path / "a.ds")
    np.int64([1, 3]).tofile(tmp_path / "a.ds.index")
    assert all_documents(jd.Corpus(sorted(tmp_path.glob("a.*")), dtype="u2")) == [[5], [6, 7]]


def test_a_shell_may_name_both_of_megatrons_files(tmp_path):
    megatron(tmp_path / "a", [[[1, 2]]])
    megatron(tmp_path / "b", [[[3]]])
    assert all_documents(jd.Corpus(sorted(tmp_path.iterdir()))) == [[1, 2], [3]]
    with pytest.raises(jd.DataError, match="named twice"):
        jd.Corpus([tmp_path / "a.bin"] * 2)


@pytest.mark.parametrize("name", COMPRESSED)
def test_streams_are_decoded_a_few_times_only(tmp_path, name, monkeypatch):
    ids = np.arange(1 << 19, dtype=np.int32)
    options = {"rows": 128} if "parquet" in name else {}
    corpus = jd.Corpus(write(tmp_path, name, input_ids=list(ids.reshape(512, -1)), **options))
    counts, of = [], streams.StreamedFile

    def counting(path, name, starts, chunks):
        def counted(stream):
            for columns in chunks(stream):
                counts.append(len(columns["input_ids"]))
                yield columns

        return of(path, name, starts, counted)

    monkeypatch.setattr(streams, "StreamedFile", counting)
    monkeypatch.setattr(streams, "MOST_PASSING", 1 << 18)
    monkeypatch.setattr(streams, "_kept", type(streams._kept)())
    monkeypatch.setattr(base, "RUN", 1 << 16)
    for start in range(0, len(ids), 5000):
        assert np.array_equal(corpus[start : start + 5000], ids[start : start + 5000])
    assert sum(counts) == len(ids) and not streams._kept.size
    rows = jd.Windows(corpus, 128, targets=False)
    with pytest.warns(UserWarning, match=r"convert.*block=\d+") as caught:
        rows.shuffle(0)
    rows = rows.shuffle(0, **advised_blocks(caught))
    firsts = [rows.take(range(i, i + 64))["tokens"][:, 0] for i in range(0, len(rows), 64)]
    assert np.array_equal(np.sort(np.concatenate(firsts)), ids[::128])
    assert sum(counts) <= 3 * len(ids)


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
def test_without_pyarrow_the_extra_is_named(tmp_path, monkeypatch, name):
    path = write(tmp_path, name, input_ids=DOCUMENTS)
    for module in ("pyarrow", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    for read in (jd.Corpus, functools.partial(jd.prepare, out=tmp_path / "out", task="tokens")):
        with pytest.raises(ImportError, match=f"{name} needs pyarrow.*'parquet' extra"):
            read(path)
    assert all_documents(jd.Corpus(STORED / "mds")) == DOCUMENTS


def test_a_tfrecord_is_checked_again_when_it_is_read(tmp_path):
    path = tmp_path / "a.tfrecord"
    data = bytearray(writers.frame(example(ids=IDS)) * 200)
    path.write_bytes(data)
    corpus, stamp = jd.Corpus(path), path.stat()
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    with pytest.raises(jd.DataError, match="a.tfrecord is damaged.*checksum"):
        corpus[:]
