"""Exporting chosen columns, and reading JSON Lines rows back."""

import json
import pickle
from pathlib import Path

import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.helpers import assert_same, documents, everything, folder_bytes
from tests.servers import serve

ROWS = jd.Packed(jd.Corpus.from_documents(documents([3, 9, 4, 7, 5] * 6)), 8)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jsonl(name, *records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def test_our_rows_come_back(monkeypatch):
    monkeypatch.setattr("jaxlm_data.formats.json_rows._READ", 37)
    jd.write(ROWS, "lines", "jsonl", tokenizer="bytes", shard_size=0.002)
    before, back = folder_bytes("lines"), jd.Samples("lines")
    for rows in (back, pickle.loads(pickle.dumps(back)), jd.Samples("lines/*")):
        assert_same(everything(rows), everything(ROWS))
    facts = jd.info("lines")
    assert (facts["format"], facts["rows"]) == ("jsonl", len(ROWS)) and facts["files"] > 1
    assert jd.verify("lines") == [] and folder_bytes("lines") == before
    assert main(["convert", "lines", "stored", "--to", "hdf5", "--shard-size", "1e-3"]) == 0
    assert jd.Samples("stored").fingerprint == back.fingerprint
    with pytest.raises(jd.DataError, match="Read it with Samples"):
        jd.Corpus("lines")
    own = ROWS.map(lambda row: {"n": row["tokens"][:, 0], "x": row["tokens"].reshape(-1, 2, 4)})
    jd.write(own, "own", "jsonl")
    assert_same(everything(jd.Samples("own")), everything(own))


def test_meads_rows():
    jsonl("mead/train-0.json", {"x": [4, 5, 11], "y": [0, 10, 0], "x_str": ["a", "b", "c"]})
    jsonl("mead/train-1.json", {"y": [0, 0, 12], "x": [4, 9, 5]})
    jsonl("mead/train-2.json")
    jsonl("mead/labels.json", {"O": 4})
    Path("mead/md.yml").write_text("num_samples: 2\n")
    x, y = [[4, 5, 11], [4, 9, 5]], [[0, 10, 0], [0, 0, 12]]
    expected = {"tokens": x, "targets": y, "mask": [[0, 1, 0], [0, 0, 1]]}
    assert_same(everything(jd.Samples("mead")), expected)
    assert_same(everything(jd.Samples("mead", columns={"x": "x", "y": "y"})), {"x": x, "y": y})
    assert jd.info("mead")["rows"] == 2 and jd.verify("mead") == []
    Path("run.yaml").write_text("batch_size: 2\nsources: {a: {path: mead, rows: samples}}")
    assert sorted(jd.load_config("run.yaml").train[0]["targets"].tolist()) == sorted(y)
    assert jd.Samples(jsonl("causal.json", {"x": [7, 8]}))[0]["mask"].tolist() == [1, 1]
    assert jd.Samples(jsonl("causal.json", {"x": [9, 8]}))[0]["tokens"].tolist() == [9, 8]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"x": [1]}', "same columns and shapes"),
        ('{"x": [1, 2.5]}', "'x' must be an array of int32"),
        ('{"x": [1, 4294967296]}', "'x' must be an array of int32"),
        ('{"x": [1, [2]]}', "'x' must be an array of int32"),
        ('{"x": [1, 2], "id": "a"}', "'id' must be .*columns="),
        ('{"x_str": ["a", "b"]}', "has no ids"),
        ('{"x": [1, 2', "not valid JSON"),
        ("[1, 2]", "one JSON object"),
    ],
)
def test_a_bad_row_is_named(line, cause):
    Path("a.jsonl").write_text(f'{{"x": [1, 2]}}\n\n{line}')
    with pytest.raises(jd.DataError, match=f"a.jsonl:3.*{cause}"):
        jd.Samples("a.jsonl")


@pytest.mark.parametrize("format", ["jsonl", "hdf5", "array_record"])
@pytest.mark.parametrize("fields", [["mask", "tokens"], ["targets"]])
def test_fields_pick_columns(format, fields):
    rows = ROWS.map(lambda row: row | {"weight": row["mask"] / 2})
    assert list(jd.write(rows, "out", format, fields=fields)["columns"]) == fields
    assert_same(everything(jd.Samples("out")), {name: everything(ROWS)[name] for name in fields})
    with pytest.raises(jd.DataError, match="overwrite=True"):
        jd.write(rows, "out", format, fields="positions")


def test_fields_of_text():
    jd.write(jd.Windows(jd.Corpus.from_documents([list(b"abc")]), 2), "rows")
    for format in ("jsonl", "tsv"):
        command = f"convert rows {format} --to {format} --tokenizer bytes"
        assert main([*command.split(), "--fields", "targets_str,tokens"]) == 0
    lines = [next(Path(format).glob("shard*")).read_text() for format in ("jsonl", "tsv")]
    assert lines[0] == '{"targets_str":["b","c"],"tokens":[97,98]}\n'
    assert lines[1] == "targets_str\ttokens\nb c\t97 98\n"
    for fields in ("tokens_str", "x", [], "mask,mask"):
        with pytest.raises(ValueError, match="fields must be distinct names among.*'tokens'"):
            jd.write(ROWS, "out", "jsonl", fields=fields)


def test_graphcores_parts_by_name():
    Path("vocab.json").write_text('["a", "b"]')
    Path("wiki.train.raw").write_text("bab")
    Path("notes.txt").write_text("not a part")
    parts, _ = jd.load_graphcore(".", train="wiki.train.raw")
    assert {name: corpus[:].tolist() for name, corpus in parts.items()} == {"train": [1, 0, 1]}
    with pytest.raises(jd.DataError, match="missing.txt"):
        jd.load_graphcore(".", valid="missing.txt")


def test_rows_on_a_web_server(tmp_path):
    jd.write(ROWS, "lines", "jsonl")
    with serve(tmp_path) as server:
        assert_same(everything(jd.Samples(f"{server.url}/lines")), everything(ROWS))
