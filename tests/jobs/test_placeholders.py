"""A document's number is its record's number, whatever is left out."""

import json
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.helpers import all_documents

TEXTS = {"good": "ab", "empty": "", "bad": 7}


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(list(TEXTS)), max_size=9), st.sampled_from(["hdf5", "array_record"])
)
def test_each_record_has_its_document_and_its_metadata(kinds, to):
    kinds.insert(len(kinds) // 2, "good")
    records = [{"text": TEXTS[kind], "n": n} for n, kind in enumerate(kinds)]
    options = {"skip_bad": True, "keep": "n"}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "in.jsonl")).write_text("\n\n".join(map(json.dumps, records)))
        out = f"{folder}/out"
        manifest = jd.prepare(path, out, "bytes", to=to, shard_size=5e-5, **options)
        counts = [manifest[key] for key in ("documents", "skipped_empty", "skipped_bad")]
        assert counts == [len(kinds), kinds.count("empty"), kinds.count("bad")]
        assert jd.verify(out) == []
        for corpus in (jd.Corpus(out), jd.tokenize(records, "bytes", **options)):
            assert all_documents(corpus) == [[97, 98, 256] * (kind == "good") for kind in kinds]
            numbers = corpus.metadata("n")
            assert numbers.dtype == int and numbers.tolist() == list(range(len(kinds)))


def test_both_sides_and_a_functions_filter_keep_their_numbers():
    pairs = [{"input": "a", "target": ""}, {"input": "b", "target": "c"}]
    sides = jd.tokenize(pairs, "bytes", task="pairs", skip_bad=True, eos="none")
    assert list(map(all_documents, sides)) == [[[], [98]], [[], [99]]]
    taste = [{"prompt": "p", "chosen": "c", "rejected": answer} for answer in (None, "r")]
    sides = jd.tokenize(taste, "bytes", task="preference", skip_bad=True, eos="none")
    assert list(map(all_documents, sides)) == [[[], [*b"pc"]], [[], [*b"pr"]]]
    odd = jd.tokenize(
        [{"n": n} for n in range(4)],
        "bytes",
        function=lambda record: ([record["n"]], [1]) if record["n"] % 2 else None,
    )
    assert all_documents(odd) == [[], [1], [], [3]]


@pytest.mark.parametrize("columns", [["text"], ["text", "note"]])
def test_a_tables_rows_are_numbered_as_pandas_numbers_them(tmp_path, capsys, columns):
    path, out = tmp_path / "in.csv", str(tmp_path / "out")
    table = pd.DataFrame({name: ["a", "", "b"] for name in columns})
    path.write_text(table.to_csv(index=False).replace("\nb", "\n\n \nb"))
    assert main(["prepare", str(path), "--out", out, "--tokenizer", "bytes", "--eos", "none"]) == 0
    assert "3 documents (empty ones stand for 1 skipped empty records)" in capsys.readouterr().out
    assert all_documents(jd.Corpus(out)) == [[97], [], [98]]


def test_placeholders_alone_are_no_corpus(tmp_path):
    with pytest.raises(jd.DataError, match="gave no tokens"):
        jd.tokenize(["", " "], "bytes")
    with pytest.raises(jd.DataError, match="gave no tokens"):
        jd.prepare([{"text": ""}], tmp_path, "bytes")
