import datetime
import functools
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.cli import main
from jaxlm_data.corpus.corpus import corpus_in_memory
from tests.helpers import all_documents, array_record, example, flip, folder_bytes, traced

RECORDS = [
    {"text": "word " * (i % 7), "id": f"é\n{i}", "meta": {"score": i / 8}, "n": i}
    for i in range(300)
]
KEPT = [record for record in RECORDS if record["text"]]


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_info_command_lists_the_metadata(tmp_path, capsys):
    jd.prepare(KEPT[:3], tmp_path / "a", "bytes", keep=["id", "n"])
    assert main(["info", str(tmp_path / "a")]) == 0
    assert "\nmetadata:  id, n\n" in capsys.readouterr().out


def exact(corpus, name):
    values = corpus.whole.stored_metadata.values(name).exact(corpus.document_ids)
    return list(map(repr, values))


@pytest.mark.parametrize("to", ["hdf5", "array_record"])
def test_values_stay_with_their_documents(tmp_path, to):
    source, keep = lines(tmp_path / "a.jsonl", RECORDS), "id,meta.score,n"
    for workers in "12":
        options = ["--keep", keep, "--to", to, "--shard-size", "0.005", "--workers", workers]
        out = str(tmp_path / workers)
        assert main(["prepare", str(source), "--out", out, "--tokenizer", "bytes", *options]) == 0
    assert folder_bytes(tmp_path / "1") == folder_bytes(tmp_path / "2")
    corpus = jd.Corpus(tmp_path / "1")
    assert len(corpus.files) > 2
    assert jd.Corpus(f"{tmp_path}/1/shard-*").metadata_names == ("id", "meta.score", "n")
    assert corpus.metadata("id").tolist() == [record["id"] for record in RECORDS]
    assert corpus.metadata("meta.score").tolist() == [r["meta"]["score"] for r in RECORDS]
    assert jd.verify(tmp_path / "1") == []
    assert jd.info(tmp_path / "1")["metadata"] == keep.split(",")

    view = pickle.loads(pickle.dumps(corpus.select([5, 5, *range(200)]).shuffle(1).subset("0.1-1")))
    assert view.metadata("n").tolist() == [RECORDS[i]["n"] for i in view.document_ids]
    jd.write(view, tmp_path / "view", to, shard_size=1e-3, workers=2)
    jd.write(view, tmp_path / "serial", to, shard_size=1e-3)
    assert folder_bytes(tmp_path / "view") == folder_bytes(tmp_path / "serial")
    assert main(["convert", str(tmp_path / "view"), str(tmp_path / "again")]) == 0
    again = jd.Corpus(tmp_path / "again")
    assert all_documents(again) == all_documents(view)
    assert all(exact(again, name) == exact(view, name) for name in keep.split(","))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, -(2**63), 2**63 - 1], np.int64),
        ([True, False], bool),
        ([1, 0.5, None, float("inf"), -0.0], np.float64),
        ([None, None], np.float64),
        ([2**53 + 1, None], object),
        ([2**53 + 1, 0.5], object),
        ([2**64, 1], object),
        (["007", 7, 7.0, True, None, "", "a\0", "\ud800"], object),
    ],
)
def test_kept_values_come_back_exactly(tmp_path, values, dtype):
    records = [{"text": "long enough to span shards", "v": value} for value in values]
    jd.prepare(records, tmp_path / "a", "bytes", keep=["v"])
    memory = jd.tokenize(records, "bytes", keep=["v"])
    jd.write(memory, tmp_path / "b", "hdf5", shard_size=2e-5)
    for corpus in (jd.Corpus(tmp_path / "a"), jd.Corpus(tmp_path / "b"), memory):
        assert exact(corpus, "v") == list(map(repr, values))
        assert corpus.metadata("v").dtype == corpus.select([0]).metadata("v").dtype == dtype
        np.testing.assert_array_equal(corpus.metadata("v"), np.array(values, dtype))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)


@settings(max_examples=25)
@given(st.lists(JSON, min_size=1, max_size=6))
def test_lists_and_objects_come_back_exactly(tmp_path_factory, values):
    folder, values = tmp_path_factory.mktemp("nested"), [*values, [5]]
    records = [{"text": "ab", "v": value} for value in values]
    jd.prepare(records, folder / "python", "bytes", keep="v", workers=1)
    jd.prepare(lines(folder / "a.jsonl", records), folder / "json", "bytes", keep="v", workers=1)
    jd.write(jd.Corpus(folder / "json"), folder / "copy", "hdf5", workers=1)
    stored = [jd.Corpus(folder / name) for name in ("python", "json", "copy")]
    for corpus in [*stored, jd.tokenize(records, "bytes", keep="v")]:
        found = corpus.shuffle(0).metadata_of(range(len(values)))["v"]
        assert repr(found.tolist()) == repr(values)


@pytest.mark.parametrize("task", ["text", "completion", "prompt"])
def test_lists_and_objects_of_tables_keep_their_nulls(tmp_path, task):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    tests = [[{"input": [1, 2], "output": None}], [], [{"input": [], "output": "x"}]]
    texts = {name: list("abc") for name in ("text", "prompt", "completion")}
    parquet.write_table(arrow.table(texts | {"tests": tests}), tmp_path / "a.parquet")
    jd.prepare(tmp_path / "a.parquet", tmp_path / "a", "bytes", task=task, keep="tests")
    assert jd.Corpus(tmp_path / "a").metadata("tests").tolist() == tests


def test_lists_that_each_have_one_number_count_as_numbers():
    records = [{"text": "a", "one": [n], "some": [n] * n} for n in (1, 2)]
    corpus = jd.tokenize(records, "bytes", keep=["one", "some"])
    assert corpus.metadata("one").tolist() == [1, 2]
    assert jd.Examples(corpus, 2, columns=["one"]).take([0, 1])["one"].tolist() == [1, 2]
    assert corpus.metadata_of([0, 1])["one"].tolist() == [[1], [2]]
    assert corpus.metadata("some").tolist() == [[1], [2, 2]]


def test_a_batchs_index_finds_its_fields_through_any_view():
    corpus = jd.tokenize(RECORDS[:30], "bytes", keep=["id", "meta", "n"])
    view = corpus.drop([1]).shuffle(3).split(3, 1)[0]
    index = [batch["index"] for batch in jd.Batches(jd.Examples(view, 32), 8, microbatches=2)][-1]
    assert index.ndim == 2 and (index == -1).any()
    found = view.metadata_of(jnp.asarray(index))
    for name, filler in {"id": None, "meta": None, "n": 0}.items():
        wanted = [[RECORDS[i][name] if i >= 0 else filler for i in some] for some in index]
        assert found[name].tolist() == wanted
    assert view.metadata_of(1)["meta"].item() == RECORDS[1]["meta"]
    assert view.metadata_of([])["n"].shape == (0,)
    for number in (-2, 30):
        with pytest.raises(IndexError, match="30 documents"):
            view.metadata_of([number])
    with pytest.raises(ValueError, match="no metadata"):
        jd.Corpus.from_documents([[1]]).metadata_of([0])


def test_looking_up_a_batch_builds_no_whole_array():
    count = 100_000
    corpus = corpus_in_memory(
        {"tokens": np.ones(count, np.int32)}, np.arange(1, count + 1), {"v": [0.5] * count}
    )
    corpus.metadata_of([0])
    assert traced(lambda: corpus.metadata_of([1, count - 1])).peak < count / 4


def test_a_condition_refuses_a_list(tmp_path):
    jd.prepare([{"text": "a", "v": [1, 2]}], tmp_path / "a", "bytes", keep="v")
    source = {"path": str(tmp_path / "a"), "documents": {"where": "v > 1"}}
    with pytest.raises(ValueError, match=r"cannot judge the value \[1, 2\]. Choose"):
        jd.load_config({"length": 2, "batch_size": 1, "sources": {"a": source}})


CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"input": "a", "target": "b"}, {"task": "pairs"}),
        ({"prompt": "a", "completion": "b"}, {"task": "completion"}),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {"task": "preference"}),
        ({"messages": CHAT}, {"task": "chat", "roles": {m["role"]: ["<", ">"] for m in CHAT}}),
        ({"text": "abc"}, {"task": "fim", "fim_tokens": list("<>|")}),
        ({"words": ["a"], "spans": [[0, 1, "X"]]}, {"task": "tags"}),
        ({"input_ids": [1, 2]}, {"task": "tokens"}),
        ({}, {"function": lambda r, *_: {"tokens": [r.pop("n")], "loss_mask": [1]}}),
    ],
)
def test_every_task_keeps_fields(tmp_path, record, options):
    records = [record | {"n": n} for n in (3, 4)]
    jd.prepare(records, tmp_path / "out", "bytes", keep=["n"], **options)
    made = jd.tokenize(records, "bytes", keep=["n"], **options)
    stored = [jd.Corpus(path.parent) for path in (tmp_path / "out").rglob("manifest.json")]
    for corpus in [*stored, *(made if isinstance(made, tuple) else [made])]:
        assert corpus.metadata("n").tolist() == [3, 4]


def test_fields_are_kept_from_every_kind_of_input(tmp_path):
    def kept(path, name):
        jd.prepare(path, tmp_path / "out", "bytes", keep=name, overwrite=True)
        return jd.Corpus(tmp_path / "out").metadata(name).tolist()

    (tmp_path / "a.csv").write_text("text,id\na,007\n")
    assert kept(tmp_path / "a.csv", "id") == ["007"]
    array_record(tmp_path / "a.array_record", [example(text=b"a", n=[5])])
    assert kept(tmp_path / "a.array_record", "n") == [5]
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = arrow.table({"text": ["a"], "m": [{"day": datetime.date(2020, 1, 2)}]})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert kept(tmp_path / "a.parquet", "m.day") == ["2020-01-02"]


def test_a_field_that_cannot_be_kept_is_refused(tmp_path):
    with pytest.raises(jd.DataError, match="No record has the field 'scor'"):
        jd.prepare(KEPT, tmp_path / "typo", "bytes", keep="scor")
    manifest = jd.prepare([{"text": "a"}, *KEPT], tmp_path / "typo", "bytes", keep="meta.score")
    assert manifest["missing:meta.score"] == 1
    deepest = functools.reduce(lambda value, _: [value], range(32), 1)
    faults = {"over 32 deep": [deepest], "the key 1,": {"a": {1: 2}}, "b'x'|bytes": [b"x"]}
    for fault, value in faults.items():
        records = [{"text": "a", "v": value}]
        with pytest.raises(jd.DataError, match=fault):
            jd.tokenize(records, "bytes", keep="v")
        with pytest.raises(jd.DataError, match=fault):
            jd.prepare(records, tmp_path / "bad", "bytes", keep="v", overwrite=True)
    kept = jd.tokenize([{"text": "a", "v": deepest}], "bytes", keep="v")
    assert kept.metadata_of([0])["v"].tolist() == [deepest]
    with pytest.raises(ValueError, match="twice"):
        jd.tokenize(KEPT, "bytes", keep="n,n")
    (tmp_path / "a.txt").write_text("a\n")
    with pytest.raises(ValueError, match="plain text"):
        jd.prepare(tmp_path / "a.txt", tmp_path / "out", "bytes", keep="id")
    with pytest.raises(jd.DataError, match="already holds"):
        jd.prepare(KEPT, tmp_path / "typo", "bytes")


def test_a_folder_without_metadata_joins_one_that_has_it(tmp_path):
    jd.prepare(KEPT[:2], tmp_path / "a", "bytes", keep="id")
    assert "metadata" not in jd.prepare(KEPT[:1], tmp_path / "b", "bytes")
    assert not list((tmp_path / "b").glob("*.metadata"))
    both = jd.Corpus([tmp_path / "a", tmp_path / "b"])
    assert both.metadata("id").tolist() == ["é\n1", "é\n2", None]


def test_a_damaged_file_is_named_and_can_be_mended(tmp_path):
    jd.prepare(KEPT, tmp_path / "a", "bytes", keep="n")
    (path,) = (tmp_path / "a").glob("*.metadata")
    flip(path, 40)
    with pytest.raises(jd.DataError, match=f"{path.name} is damaged"):
        jd.Corpus(tmp_path / "a").metadata("n")
    assert path.name in jd.verify(tmp_path / "a")[0]
    path.unlink()
    jd.prepare(KEPT, tmp_path / "a", "bytes", keep="n")
    assert len(jd.Corpus(tmp_path / "a").metadata("n")) == len(KEPT)
