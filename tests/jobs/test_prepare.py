import gzip
import json
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import jaxlm_data as jd
from tests.helpers import all_documents, array_record, example, folder_bytes

TEXTS = ["héllo", " a\u2028b\x0c c", "<EOS> Ünd"]
LINES = "\n".join(TEXTS) + "\n"
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
decode = jd.load_tokenizer("bytes").decode


@pytest.fixture
def prepared(tmp_path):
    def run(name, content, tokenizer="bytes", **options):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        options.setdefault("documents", "line")
        run.out = tempfile.mkdtemp(dir=tmp_path)
        run.manifest = jd.prepare(tmp_path / name, run.out, tokenizer, **options)
        return jd.Corpus(f"{run.out}/inputs" if options.get("task") == "pairs" else run.out)

    return run


def texts(corpus):
    return [bytes(doc[:-1]).decode() for doc in all_documents(corpus) if doc[-1:] == [256]]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", LINES), ("a.jsonl", JSONL), ("a.json", JSONL)]
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\n \n\n").encode(),
        lambda text: text[:-1].encode(),
        lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
        lambda text: zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode()),
    ],
)
def test_each_way_of_saving_a_file_gives_the_same_texts(prepared, name, text, save):
    assert texts(prepared(name, save(text))) == TEXTS


def test_a_text_file_is_one_document_with_its_newlines(tmp_path, monkeypatch):
    (raw := tmp_path / "raw").mkdir()
    books = ["One\ttwo\n\nThree\tfour\n", "a\tb\n" * 9]
    for name, book in zip("ab", books, strict=True):
        (raw / f"{name}.txt").write_text(book)
    jd.prepare(raw, tmp_path / "files", "bytes")
    assert texts(jd.Corpus(tmp_path / "files")) == books
    assert jd.prepare(raw, tmp_path / "pairs", "bytes", task="pairs")["documents"] == 11
    (tmp_path / "codes").write_text("#version: 0.2\na b\n")
    (tmp_path / "vocab").write_text("".join(f"{word} 1\n" for word in ["a", "b"]))
    codes = {"tokenizer": tmp_path / "codes", "vocab": tmp_path / "vocab"}
    assert jd.prepare(raw / "b.txt", tmp_path / "bpe", **codes)["documents"] == 9

    for module in ("inputs.base", "inputs.sources"):
        monkeypatch.setattr(f"jaxlm_data.text.{module}.LONGEST", 30)
    with pytest.raises(jd.DataError, match="b.txt is read as one document.*documents=.*line"):
        jd.prepare(raw, tmp_path / "lines", "bytes", skip_bad=True)
    assert not (tmp_path / "lines").exists()
    jd.prepare(raw, tmp_path / "lines", "bytes", documents="line")
    assert texts(jd.Corpus(tmp_path / "lines")) == list(filter(None, "".join(books).split("\n")))


def test_tables_paragraphs_lowercase_and_encodings_are_read(prepared, tmp_path):
    pq.write_table(pa.table({"body": TEXTS}), tmp_path / "a.parquet", row_group_size=1)
    array_record(
        tmp_path / "a.array_record", [example(body=text.encode(), n=[1]) for text in TEXTS]
    )
    for name in ("a.parquet", "a.array_record"):
        assert (
            texts(prepared(name, None, field="body", shard_size=1e-5, to="array_record")) == TEXTS
        )
        with pytest.raises(jd.DataError, match=f"{name}.*'text'.*body"):
            prepared(name, None)
    assert texts(prepared("a.txt", "A\r\nb\n \n\nc\n", documents="paragraph")) == ["A\nb", "c"]
    assert texts(prepared("a.txt", None, documents="file", lowercase=True)) == ["a\nb\n \n\nc\n"]
    assert texts(prepared("a.txt", b"caf\xe9", encoding="latin-1")) == ["café"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "not valid JSON"),
        (b"[1]", "a list"),
        (b"[" * 100_000, "JSON"),
        (b'{"body": "a"}', "no field 'text'"),
        (b'{"text": null}', "must be text"),
        (b'{"text": "caf\xe9"}', "encoding="),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "' + b"a" * 300_000 + b'"}', "at most"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named_or_counted(prepared, monkeypatch, line, cause):
    monkeypatch.setattr("jaxlm_data.text.inputs.base.LONGEST", 200_000)
    good = b'{"text": "fine"}\n'
    with pytest.raises(jd.DataError, match=f"a.jsonl:21: .*{cause}"):
        prepared("a.jsonl", good * 20 + line + b"\n" + good, shard_size=1e-4)
    assert texts(prepared("a.jsonl", None, skip_bad=True)) == ["fine"] * 21
    assert prepared.manifest["skipped_bad"] == 1


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(LINES.encode(), mtime=0)[:-9],
        zstandard.compress(LINES.encode())[:-3],
        "plain".encode("utf-16-le"),
    ],
)
def test_nothing_is_truncated_or_garbled_silently(prepared, content):
    with pytest.raises(jd.DataError, match="a.txt is (truncated|full of NUL)"):
        prepared("a.txt", content, skip_bad=True)


def test_compression_is_told_from_the_content(prepared):
    assert texts(prepared("a.txt.gz", "BZh is text")) == ["BZh is text"]
    long = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=long).compressobj()
    assert texts(prepared("a.txt.gz", stream.compress(LINES.encode()) + stream.flush())) == TEXTS


def test_undecodable_text_is_an_error(prepared):
    with pytest.raises(jd.DataError, match="a.txt:2: .*encoding="):
        prepared("a.txt", b"a\ncaf\xe9\nb\n", documents="file")
    with pytest.raises(jd.DataError, match="a.txt:2: .*encoding="):
        prepared("a.txt", "a\n\ud800\nb".encode("utf-16", "surrogatepass"))
    assert texts(prepared("a.txt", None, skip_bad=True)) == ["a", "b"]
    with pytest.raises(jd.DataError, match="a.txt is not valid utf-16"):
        prepared("a.txt", LINES.encode("utf-16")[:-1])


def test_fields_that_are_not_read_may_hold_anything(prepared):
    line = (
        ' {"text": "a", "title": "\\ud800", "score": NaN, "deep": ' + "[" * 300 + "]" * 300 + "}\t"
    )
    assert texts(prepared("a.jsonl", line)) == ["a"]


@pytest.mark.parametrize("documents", ["line", "paragraph"])
def test_one_file_is_spread_over_workers(prepared, documents):
    text = "".join(f"line {n}\r\n" + "\r\n" * (n % 3 == 0) for n in range(500))
    whole = prepared("a.txt", text, documents=documents)
    cut = prepared("a.txt", None, documents=documents, shard_size=0.001)
    assert len(cut.files) > 4 and all_documents(cut) == all_documents(whole)
    alone = folder_bytes(prepared.out)
    prepared("a.txt", None, documents=documents, shard_size=0.001, workers=2)
    assert folder_bytes(prepared.out) == alone


def test_pairs_come_from_tabs_or_fields_and_skip_together(prepared):
    lines = "Hi <EOU> Well? <EOU> \tYes\nbad line\nOne\tTwo\t\n"
    inputs = prepared(
        "a.tsv", lines, task="pairs", last_turn="<EOU>", lowercase=True, skip_bad=True
    )
    assert (texts(inputs), texts(jd.Corpus(f"{prepared.out}/targets"))) == (
        ["well?", "one"],
        ["yes", "two"],
    )
    assert texts(prepared("a.jsonl", [{"de": "ja", "en": "yes"}], task="pairs", field="de,en")) == [
        "ja"
    ]


def scored(corpus):
    row = jd.Packed(corpus, 64)[0]
    return decode(corpus[:]), decode(row["targets"][row["mask"] == 1])


def test_completions_and_role_chats_score_their_answers(prepared):
    corpus = prepared("a.jsonl", [{"prompt": "2+2=", "completion": "4"}], task="completion")
    assert scored(corpus) == ("2+2=4<EOS>", "4<EOS>")
    roles = {"user": ("U:", ";"), "assistant": ("A:", ".")}
    turns = [{"role": r, "content": c} for r, c in zip([*roles] * 2, "abcd", strict=True)]
    corpus = prepared("a.jsonl", [{"messages": turns}], task="chat", roles=roles)
    assert scored(corpus) == ("U:a;A:b.U:c;A:d.<EOS>", "b.d.<EOS>")
    with pytest.raises(jd.DataError, match="a.jsonl:1: the role 'user'"):
        prepared("a.jsonl", None, task="chat", roles={"assistant": ("", "")})

    def template(record, tokenizer):
        return {"tokens": tokenizer.encode(record["q"]), "loss_mask": [0, 0, 1]}

    assert scored(prepared("a.jsonl", [{"q": "abc"}], function=template)) == ("abc", "c")


def tags(prepared, corpus):
    with open(f"{prepared.out}/labels.json") as file:
        names = list(json.load(file))
    row = jd.Windows(corpus, 64)[0]
    return decode(row["tokens"][row["mask"] == 1]), [
        names[i] for i in row["targets"][row["mask"] == 1]
    ]


def test_json_conll_and_mead_give_the_same_tags(prepared, tmp_path):
    words, expected = (
        ["Ann", "Bo", "Cy", "in", "Oz"],
        ("ABCiO", ["B-PER", "I-PER", "E-PER", "O", "S-LOC"]),
    )
    record = {"words": words, "spans": [[0, 3, "PER"], {"start": 4, "end": 5, "label": "LOC"}]}
    assert tags(prepared, prepared("a.jsonl", [record], task="tags")) == expected
    for given in (
        "B-PER I-PER I-PER O B-LOC",
        "I-PER I-PER I-PER O I-LOC",
        "B-PER I-PER E-PER O S-LOC",
    ):
        lines = "".join(
            f"{word} NN {tag}\n" for word, tag in zip(words, given.split(), strict=True)
        )
        assert (
            tags(prepared, prepared("a.txt", f"-DOCSTART- O\n\n{lines}", task="tags")) == expected
        )
    files = {"document.vocab": " 1\n".join(words), "label.vocab": "PER\nLOC\n"}
    files |= {
        "docs/x": "ID a 1\n0 1 2\n3 4\nID a 2\n0\n",
        "notes/x": "ID b 1\n0\t0\t3\t0\n1\t1\t2\t1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    corpus = prepared("docs", None, task="tags", annotations=tmp_path / "notes")
    assert tags(prepared, corpus) == expected and corpus.read("labels", slice(5)).tolist() == [
        4,
        0,
        0,
        0,
        5,
    ]
    assert corpus.num_documents == 2 and not len(corpus.document(1))  # it has no annotations
    (tmp_path / "notes/x").write_text(files["notes/x"] + "ID b 3\n")
    with pytest.raises(jd.DataError, match="annotates document '3'.*Remove that annotation"):
        prepared("docs", None, task="tags", annotations=tmp_path / "notes", skip_bad=True)
    (tmp_path / "notes/x").write_text("ID b 1\n1\t1\t3\t1\n")
    with pytest.raises(jd.DataError, match="notes/x:2.*out of range"):
        prepared("docs", None, task="tags", annotations=tmp_path / "notes")
    for spans, cause in [([[4, 6, "X"]], "out of range"), ([[0, 2, "X"], [1, 3, "X"]], "overlap")]:
        with pytest.raises(jd.DataError, match=f"a.jsonl:2: .*{cause}"):
            prepared("a.jsonl", [record, record | {"spans": spans}], task="tags")


def test_characters_need_an_eos_and_refuse_unknown_ones(prepared, tmp_path):
    with pytest.raises(ValueError, match="eos="):
        prepared("a.txt", "ba\nc", "characters")
    assert all_documents(prepared("a.txt", None, "characters", eos="\n")) == [[2, 1, 0], [3, 0]]
    (tmp_path / "vocab.json").write_text('["a", "b"]')
    with pytest.raises(jd.DataError, match="a.txt:2: the character 'c'"):
        prepared("a.txt", None, tmp_path / "vocab.json", eos="none")


def test_a_users_tokenizer_is_imported_by_name(prepared, tmp_path, monkeypatch):
    code = (
        "class Sizes:\n eos_id, decode = 0, str\n def encode(s, t): return [*map(len, t.split())]"
    )
    (tmp_path / "my_tokenizer.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    corpus = prepared("a.txt", "one three", "my_tokenizer:Sizes")
    assert corpus[:].tolist() == [3, 5, 0] and corpus.tokenizer["name"] == "my_tokenizer:Sizes"


def test_edited_code_is_another_job(tmp_path):
    (text := tmp_path / "a.txt").write_text("a")
    jd.prepare(text, tmp_path / "out", "bytes", function=lambda _: ([1], [1]))
    with pytest.raises(jd.DataError, match="overwrite=True"):
        jd.prepare(text, tmp_path / "out", "bytes", function=lambda _: ([2], [1]))
    for token in (3, 4):  # a closure does not show, so it takes --overwrite
        options = {"function": lambda _: ([token], [1]), "shard": "0/1"}  # noqa: B023
        jd.prepare(text, tmp_path / "out", "bytes", overwrite=True, **options)
        assert jd.Corpus(tmp_path / "out")[0] == token


def test_a_wrong_format_or_missing_shard_is_refused_and_output_is_not_input(prepared, tmp_path):
    with pytest.raises(ValueError, match="a.txt is read as plain text"):
        prepared("a.txt", [{"body": "a"}], field="body")
    (raw := tmp_path / "raw").mkdir()
    (raw / "a-1-of-2.txt").write_text("a")
    with pytest.raises(jd.DataError, match="a-0-of-2.txt: missing"):
        prepared("raw", None)
    (raw / "a-0-of-2.txt").write_text("b")
    for _ in range(2):  # the output is not taken for input
        manifest = jd.prepare(raw, raw / "out", "characters", eos=9)
        assert (manifest["documents"], manifest["tokenizer"]["vocab_size"]) == (2, 10)
