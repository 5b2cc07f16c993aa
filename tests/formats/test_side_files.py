"""The files beside flat arrays of tokens, and headers that must not be read as ids."""

import gzip
import json
import pickle
import struct

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.corpus.id_files import read_ids
from jaxlm_data.formats import registry
from tests.formats.test_columns_beside_tokens import remedy
from tests.helpers import all_documents, megatron
from tests.servers import serve

CHATS = [[1, 10, 2, 1, 11, 2], [1, 12, 2, 1, 13, 14]]  # 2 ends each turn
IDS = np.int32([5, 6, 7, 8])


def olmo(folder, text='0,6,a,"b,\nc",1\r\n6,12,d,e,2\r\n', part=0):
    np.uint32(CHATS).tofile(folder / f"token_ids_{part}.npy")
    (folder / f"token_ids_{part}.csv.gz").write_bytes(gzip.compress(text.encode()))
    return folder


def test_olmos_list_gives_the_documents(tmp_path):
    corpus = jd.Corpus(olmo(tmp_path), dtype="uint32", eos_id=2)
    for each in (corpus, pickle.loads(pickle.dumps(corpus))):
        assert all_documents(each) == CHATS
    assert all_documents(jd.Corpus(sorted(tmp_path.iterdir()), dtype="uint32")) == CHATS
    assert jd.info(tmp_path, dtype="uint32")["documents"] == 2
    plain = jd.Corpus(tmp_path, dtype="uint32", eos_id=2, ignore=corpus.honoured)
    assert plain.num_documents == 4 and plain.honoured == ()
    np.uint32([3, 2, 4]).tofile(tmp_path / "token_ids_1.npy")
    with pytest.raises(jd.DataError, match="token_ids_1.npy does not. Give the eos_id"):
        jd.Corpus(tmp_path, dtype="uint32")
    assert all_documents(jd.Corpus(tmp_path, dtype="uint32", eos_id=2)) == [*CHATS, [3, 2], [4]]


@pytest.mark.parametrize("text", ["0,6\n7,12\n", "id,text\n", "0\n", f"0,{2**70}\n"])
def test_a_list_that_does_not_fit_is_refused(tmp_path, text):
    with pytest.raises(jd.DataError, match="token_ids_0.csv.gz must list") as error:
        jd.Corpus(olmo(tmp_path, text), dtype="uint32")
    assert len(jd.Corpus(tmp_path, dtype="uint32", ignore=remedy(error))) == 12


def test_olmos_list_shows_a_wrong_dtype(tmp_path):
    for dtype in ("uint16", "uint64"):
        with pytest.raises(jd.DataError, match="Check dtype"):
            jd.Corpus(olmo(tmp_path), dtype=dtype)


def test_documents_are_compared_with_a_plain_cut_beyond_the_sample(tmp_path):
    ids = np.tile(np.uint16([5, 6, 7, 2]), (50_000, 1))
    listed = gzip.compress("".join(f"{i},{i + 4}\n" for i in range(0, ids.size, 4)).encode(), 1)
    (tmp_path / "a.csv.gz").write_bytes(listed)
    for differs in (False, True):
        ids[777, 0] = 2 if differs else 5
        ids.tofile(path := tmp_path / "a.npy")
        plain = jd.Corpus(path, dtype="u2", eos_id=2, ignore="*.csv.gz")
        assert not plain.differs_from_marked_documents()
        for options in ({}, {"bos_id": 2, "ignore": "*.csv.gz"}):
            corpus = jd.Corpus(path, dtype="u2", eos_id=2, **options)
            assert corpus.describe() == plain.describe()
            assert corpus.differs_from_marked_documents() == differs


def test_a_mask_without_its_tokens_is_refused(tmp_path):
    np.save(tmp_path / "token_ids_0.npy", IDS)
    np.save(tmp_path / "attention_mask_1.npy", IDS % 2)
    for paths in (tmp_path / "attention_mask_1.npy", tmp_path / "*mask*", tmp_path):
        with pytest.raises(jd.DataError, match="attention_mask_1.npy") as error:
            jd.Corpus(paths)
    assert jd.Corpus(tmp_path, ignore=remedy(error))[:].tolist() == [5, 6, 7, 8]
    (tmp_path / "attention_mask_1.npy").rename(tmp_path / "attention_mask_0.npy")
    assert jd.Corpus(tmp_path)[:].tolist() == [5, 7]


def test_a_mask_beside_a_bin_file_is_not_more_tokens(tmp_path):
    IDS.tofile(tmp_path / "train_tokens.bin")
    np.int32([0, 0, 1, 1]).tofile(mask := tmp_path / "train_mask.bin")
    for paths in (tmp_path, tmp_path / "train_tokens.bin"):
        with pytest.raises(jd.DataError, match="train_mask.bin"):
            jd.Corpus(paths, dtype="i4")
    mask.rename(tmp_path / "train_loss_mask.bin")
    corpus = jd.Corpus(tmp_path, dtype="i4")
    assert corpus[:].tolist() == [5, 6, 7, 8]
    assert corpus.read("loss_mask", slice(None)).tolist() == [0, 0, 1, 1]


def test_ids_of_half_the_width_are_refused(tmp_path):
    (ids := np.arange(70_000, 70_100, dtype="u4")).tofile(tmp_path / "a.bin")
    with pytest.raises(jd.DataError, match="Give dtype='uint32'"):
        jd.Corpus(tmp_path, dtype="uint16")
    assert jd.Corpus(tmp_path, dtype="uint32")[:].tolist() == ids.tolist()
    np.save(tmp_path / "b.npy", ids.view("u2"))
    assert jd.Corpus(tmp_path / "b.npy")[:].tolist() == ids.view("u2").tolist()


def test_a_cached_layout_notices_a_new_column(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm_data.cache._SMALL", 0)
    np.save(path := tmp_path / "input_ids.npy", IDS)
    assert jd.Corpus(path).columns == ("tokens",)
    np.save(tmp_path / "labels.npy", [-100, 6, 7, 8])
    assert jd.Corpus(path).read("loss_mask", slice(None)).tolist() == [0, 1, 1, 1]
    assert jd.Corpus(path, ignore="labels.npy").columns == ("tokens",)


def test_datatroves_mask_is_read_without_its_index(tmp_path):
    IDS.tofile(tmp_path / "a.ds")
    np.uint8([0, 0, 1, 1]).tofile(tmp_path / "a.ds.loss")
    assert jd.Corpus(tmp_path, dtype="i4").read("loss_mask", slice(None)).tolist() == [0, 0, 1, 1]
    assert jd.Corpus(tmp_path, dtype="i4", ignore="loss_mask").columns == ("tokens",)


def test_a_store_that_hides_its_list(tmp_path):
    IDS.tofile(tmp_path / "bare.bin")
    IDS.tofile(tmp_path / "token_ids.npy")
    np.save(tmp_path / "input_ids.npy", IDS)
    IDS.tofile(tmp_path / "part.npy")
    np.save(tmp_path / "plain.npy", IDS)
    megatron(tmp_path / "prefix", [[IDS]])
    header = struct.pack("<3i", 20240801, 7, 4).ljust(1024, b"\0")
    (tmp_path / "llmc.bin").write_bytes(header + IDS.tobytes())
    with serve(tmp_path) as server:
        signed = f"{server.url}/{{}}?token=1".format  # which opens no other file
        for name in ("bare.bin", "token_ids.npy", "input_ids.npy", "part.npy"):
            with pytest.raises(jd.DataError, match="may exist") as error:
                jd.Corpus(signed(name), dtype="i4")
            assert jd.Corpus(signed(name), dtype="i4", ignore=remedy(error))[:].tolist() == [
                5,
                6,
                7,
                8,
            ]
        for names in (["plain.npy"], ["llmc.bin"], ["prefix.bin", "prefix.idx"]):
            assert jd.Corpus(list(map(signed, names)))[:].tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize("query", ["download=true", "raw=1"])
def test_a_query_that_only_asks_for_the_file_is_no_signature(tmp_path, query):
    IDS.tofile(tmp_path / "bare.bin")
    np.save(tmp_path / "input_ids.npy", IDS)
    np.save(tmp_path / "attention_mask.npy", IDS % 2)
    megatron(tmp_path / "prefix", [[IDS[:1]], [IDS[1:]]])
    with serve(tmp_path) as server:
        url = f"{server.url}/{{}}?{query}".format
        assert jd.Corpus(url("bare.bin"), dtype="i4")[:].tolist() == [5, 6, 7, 8]
        assert jd.Corpus(url("input_ids.npy"))[:].tolist() == [5, 7]
        corpus = pickle.loads(pickle.dumps(jd.Corpus(url("prefix.bin"))))
        assert all_documents(corpus) == [[5], [6, 7, 8]]


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<4I", 2, 16, 24, 32),  # LitData
        b"LITPKDS" + struct.pack("<QBQ", 1, 4, 4),
        struct.pack("<3i", 20250101, 1, 4).ljust(1024, b"\0"),
        struct.pack("<4i", 278895051, 2, 4, 4).ljust(1024, b"\0"),
        pickle.dumps(IDS, 2),
    ],
    ids=lambda header: header[:4].hex(),
)
def test_a_header_is_never_read_as_ids(tmp_path, header):
    (tmp_path / "a.bin").write_bytes(header + IDS.tobytes())
    for dtype in (None, "uint8", "uint16", "int32"):
        with pytest.raises(jd.DataError, match="a.bin") as error:
            jd.Corpus(tmp_path, dtype=dtype)
        assert "Give dtype" not in str(error.value)


def test_automodels_files_are_read(tmp_path):
    header = struct.pack("<4i", 278895051, 1, 4, 4).ljust(1024, b"\0")
    (tmp_path / "a.bin").write_bytes(header + IDS.tobytes())
    np.int32([0]).tofile(tmp_path / "a.bos.idx")
    assert all_documents(jd.Corpus(tmp_path, bos_id=5)) == [[5, 6, 7, 8]]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_levanter_cache_is_not_sent_to_be_tokenized(tmp_path, indent):
    ledger = {"total_num_rows": 1, "is_finished": True}
    (tmp_path / "shard_ledger.json").write_text(json.dumps(ledger, indent=indent))
    for path in (tmp_path, tmp_path / "shard_ledger.json"):
        with pytest.raises(jd.DataError, match="Levanter") as error:
            jd.Corpus(path)
        assert "Tokenize it" not in str(error.value)


def test_what_a_format_does_not_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_formats", registry.formats())

    @jd.register_format
    class Weighted(jd.Format):
        name, pattern = "weighted", r".*[.]w"

        def inspect(self, file, options):
            tokens = {"tokens": jd.StoredArray(file.path, "<i4", (4,))}
            return jd.Shard(file.path, tokens, cautions={"weights": "It has weights."})

    IDS.tofile(tmp_path / "a.w")
    with pytest.raises(jd.DataError, match="It has weights") as error:
        jd.Corpus(tmp_path)
    assert jd.Corpus(tmp_path, ignore=remedy(error))[:].tolist() == [5, 6, 7, 8]


def test_an_empty_file_of_document_numbers_must_say_so(tmp_path):
    (path := tmp_path / "none.txt").touch()
    with pytest.raises(jd.DataError, match="none.txt is empty.*write #"):
        read_ids(str(path))
    path.write_text("#")
    assert read_ids(str(path)).tolist() == []


def test_a_megatron_prefix_keeps_its_secret(tmp_path):
    megatron(tmp_path / "books", [[range(50)]] * 2)
    with serve(tmp_path) as server:
        prefix = f"{server.url}/books.bin?token=hunter2"
        train, _, _ = jd.from_megatron(f"1 {prefix}", 4, samples=(3, 0, 0), split="1,0,0")
        assert len(train[0]["tokens"]) == 4 and list(train.drawn(3)) == ["books"]
        with pytest.raises(ValueError, match="no sample") as error:
            jd.from_megatron(prefix, 4, samples=(3, 3, 0), split="999,1,0")
    assert "hunter2" not in f"{train!r} {jd.Batches(train, 1).state(1)} {error.value}"


@pytest.mark.parametrize(
    ("read", "other"),
    [
        ("part_0", "doc_offsets_0"),
        ("x", "labels"),
        ("wiki", "wiki_val"),
        ("wikiTrain", "wikiTest"),
        ("trainset", "testset"),
        ("part_0", "eval"),
    ],
)
def test_an_array_of_something_else_is_not_more_tokens(tmp_path, read, other):
    np.save(tmp_path / read, IDS)
    np.save(tmp_path / other, [0, 4])
    with pytest.raises(jd.DataError, match=f"{other}.npy") as error:
        jd.Corpus(tmp_path)
    assert jd.Corpus(tmp_path, ignore=remedy(error))[:].tolist() == [5, 6, 7, 8]
    listed = [tmp_path / f"{name}.npy" for name in (read, other)]
    assert jd.Corpus(listed, sort=False)[:].tolist() == [5, 6, 7, 8, 0, 4]


@pytest.mark.parametrize("url", ["http://me:hunter2@127.0.0.1/a", "http://127.0.0.1/a?s=hunter2"])
def test_a_url_in_the_wrong_place_keeps_its_secret(tmp_path, url):
    for call in (lambda: jd.write(url, tmp_path), lambda: jd.Corpus.from_documents([url])):
        with pytest.raises(TypeError, match="http://127.0.0.1/a'"):
            call()
