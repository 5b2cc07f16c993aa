"""What an error of `prepare` says to do gives the right tokens."""

import concurrent.futures
import errno
import gzip
import json
import os
import shutil
import tempfile
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.formats.test_tables import DOCUMENTS, STORED
from tests.helpers import all_documents, example
from tests.table_writers import frame
from tests.text.chat.test_templates import SIMPLE
from tests.text.templates import CALL, chat, said

HI = [{"text": "hi"}]
QA = [{"prompt": "q", "completion": "a"}]
CHAT = {"inputs": [{"messages": chat("q", "a")}], "task": "chat", "template": SIMPLE}
TURNS = "<user>q;<assistant>a;"
ROLES = {"user": ("<user>", ";"), "assistant": ("<assistant>", ";")}
BY_ROLES = CHAT | {"template": None, "roles": ROLES}
TAGGED = {"inputs": [{"words": ["Ann"], "spans": [[0, 1, "PER"]]}], "task": "tags"}
LINE = b'{"text": "hi"}\n'
IDS = {"task": "tokens", "inputs": [{"input_ids": [104], "labels": [104]}, {"input_ids": [105]}]}
FRAME, SPLITS = pd.DataFrame(HI), datasets.DatasetDict(train=datasets.Dataset.from_list(HI))


def own_ids(record):
    return {"tokens": list(record["text"].encode()), "loss_mask": [1, 1]}


def chats(*turns, **more):
    return {"inputs": [{"messages": list(turns), **more}]}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    """A file that is None is removed."""
    for name, data in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).unlink() if data is None else Path(name).write_bytes(data)


def prepared(**options):
    """Returns the text that is stored, which of two corpora is the last."""
    options = {"inputs": HI, "out": "out", "tokenizer": "bytes", "eos": "none"} | options
    jd.prepare(**options)
    folder = max(Path(options["out"]).glob("**/manifest.json")).parent
    return jd.load_tokenizer(folder).decode(jd.Corpus(folder)[:].tolist())


@pytest.mark.parametrize(
    ("bad", "words", "remedy", "wanted"),
    [
        ({"tokenizer": None}, "Give a tokenizer=", {"tokenizer": "bytes"}, "hi"),
        ({"tokenizer": "./bytes"}, "Check the path", {"tokenizer": "bytes"}, "hi"),
        ({"eos": "<end>"}, "Give eos=TOKEN, eos=ID", {"eos": 256}, "hi<EOS>"),
        ({"tokenizer": "characters", "eos": None}, "Give eos=TOKEN", {"eos": "!"}, "hi!"),
        ({"out": None}, "must be a folder", {"out": "out"}, "hi"),
        ({"out": "memory://out"}, "Only local folders", {"out": "out"}, "hi"),
        ({"shard": "1/1"}, "I from 0 to N - 1", {"shard": "0/1"}, "hi"),
        ({"workers": 2, "scheduler": "x"}, "Give only one of", {"scheduler": None}, "hi"),
        ({"encoding": "ansi1"}, "Try utf-8", {"encoding": "utf-8"}, "hi"),
        ({"format": "jsonl"}, "is for files.*Leave it out", {"format": None}, "hi"),
        ({"keep": 3}, "takes names of fields", {"keep": ["text"]}, "hi"),
        ({"keep": "text,text"}, "Name each once", {"keep": "text"}, "hi"),
        ({"keep": "txet"}, "Check the names", {"keep": "text"}, "hi"),
        ({"field": "body"}, r"Choose field= from \['text'\]", {"field": "text"}, "hi"),
        ({"field": "text,text"}, "needs field= like text", {"field": "text"}, "hi"),
        ({"prompt": "{{text}"}, "double other braces", {"prompt": "{{{text}"}, "{hi"),
        ({"train_on": ["user"]}, "Leave it out", {"train_on": ["assistant"]}, "hi"),
        ({"function": "own_ids"}, "module:name", {"function": f"{__name__}:own_ids"}, "hi"),
        ({"function": "own:own_ids"}, "Check it", {"function": f"{__name__}:own_ids"}, "hi"),
        ({"function": own_ids, "prompt": "{text}"}, "only one of", {"prompt": None}, "hi"),
        ({"function": own_ids, "bos": 1}, "without bos=", {"bos": "auto"}, "hi"),
        (
            {"task": "fim", "fim_rate": 0},
            "needs fim_tokens= with three",
            {"fim_tokens": [1, 2, 3]},
            "hi",
        ),
        ({"inputs": {"text": "hi"}}, r"pass \[record\]", {"inputs": HI}, "hi"),
        ({"inputs": pa.Table.from_pylist(HI)}, "to_pylist", {"inputs": HI}, "hi"),
        ({"inputs": FRAME}, r"to_dict\('records", {"inputs": FRAME.to_dict("records")}, "hi"),
        ({"inputs": SPLITS}, r"inputs\['train'\]", {"inputs": SPLITS["train"]}, "hi"),
        (
            {"inputs": [{"text": "", "body": "hi"}]},
            "Check it, field=.*with overwrite=True",
            {"field": "body", "overwrite": True},
            "hi",
        ),
        (
            {"inputs": [{"text": "hi", "a": b"1"}], "keep": "a"},
            "Convert it first",
            {"inputs": [{"text": "hi", "a": "1"}]},
            "hi",
        ),
        (IDS, r"every token, give ignore=\['labels'\]", {"ignore": ["labels"]}, "hi"),
        (
            {"function": lambda record: own_ids(record) | {"n": 1}},
            r"no bearing on training, give ignore=\['n'\]",
            {"ignore": ["n"]},
            "hi",
        ),
        (CHAT | {"inputs": [chat("q", "a")]}, "Put a chat in a dict", CHAT, TURNS),
        (CHAT | chats(*chat("q\U0010fffe", "a")), "Remove that", CHAT, TURNS),
        (CHAT | {"task": "text"}, "goes with task=.chat", {"task": "chat"}, TURNS),
        (CHAT | {"task": "text", "template": None}, "For chats, give task=.chat", CHAT, TURNS),
        (CHAT | {"template": None}, "each role's strings with roles=", {"roles": ROLES}, TURNS),
        (CHAT | {"template": "simple"}, "a local file or Jinja text", CHAT, TURNS),
        (CHAT | {"roles": ROLES}, "only one of roles= and template=", {"roles": None}, TURNS),
        (CHAT | {"train_on": []}, "must list some roles", {"train_on": "user"}, TURNS),
        (
            CHAT | {"template_variables": {"messages": []}},
            "Leave it out",
            {"template_variables": None},
            TURNS,
        ),
        (
            CHAT | {"template": "{{ mood }}" + SIMPLE, "template_variables": {"mode": "!"}},
            "does not read the variable 'mode'. Correct its name",
            {"template_variables": {"mood": "!"}},
            f"!{TURNS}",
        ),
        (
            CHAT | {"template": "{{ mood + '' }}" + SIMPLE},
            "any variable that it lacks with template_variables=",
            {"template_variables": {"mood": "!"}},
            f"!{TURNS}",
        ),
        (
            CHAT | chats(*chat("q", "a"), chat_template_kwargs={"mood": "!"}),
            "Give a template= that writes that",
            {"template": "{{ mood }}" + SIMPLE},
            f"!{TURNS}",
        ),
        (CHAT | chats(said("user", "q"), said("bot", "a")), "Rename the one that", CHAT, TURNS),
        (CHAT | chats(said("asker", "q"), said("assistant", "a")), "Rename it to", CHAT, TURNS),
        (CHAT | chats("q", "a"), "an object with a role and content", CHAT, TURNS),
        (CHAT | chats({"speaker": "user"}), "needs 'role' and 'content'", CHAT, TURNS),
        (
            CHAT | chats(said("user", "q"), said("assistant", "a", weight="1")),
            "Make it 0 or 1",
            chats(said("user", "q"), said("assistant", "a", weight=1)),
            TURNS,
        ),
        (
            CHAT | chats(said("user", "q"), said("assistant", "a", thinking="x", reasoning="y")),
            "Keep one",
            chats(said("user", "q"), said("assistant", "a", thinking="x"))
            | {
                "template": "{{ messages[-1].reasoning }}"
                + SIMPLE.replace(";", "{{ m.thinking }};")
            },
            "x<user>q;<assistant>ax;",
        ),
        (
            CHAT | chats(*chat("q", "a"), system_prompt="s"),
            "put it in the turns",
            chats(said("system", "s"), *chat("q", "a")),
            f"<system>s;{TURNS}",
        ),
        (BY_ROLES | {"roles": {"user": "<user>"}}, "a start and an end", BY_ROLES, TURNS),
        (BY_ROLES | {"train_on": ["bot"]}, "the roles are", {"train_on": ["user"]}, TURNS),
        (
            BY_ROLES | chats(said("system", "s"), *chat("q", "a")),
            "Give them with roles=",
            {"roles": ROLES | {"system": ("", ";")}},
            f"s;{TURNS}",
        ),
        (
            BY_ROLES | chats(said("user", "q"), said("assistant", "a", tool_calls=[CALL])),
            "Use a template= in its place",
            {
                "roles": None,
                "template": SIMPLE.replace(
                    ";", "{{ m.tool_calls[0].function | tojson if m.tool_calls }};"
                ),
            },
            f"<user>q;<assistant>a{json.dumps(CALL['function'], ensure_ascii=False)};",
        ),
        (
            {"inputs": QA, "task": "completion", "train_on": "all"},
            "chooses among turns",
            {"template": SIMPLE},
            TURNS,
        ),
        (
            {"inputs": [{"ask": "q", "chosen": "a", "rejected": "b"}], "task": "preference"},
            "as in 'question,chosen,rejected'",
            {"field": "ask,chosen,rejected"},
            "qb",
        ),
        (TAGGED | {"labels": ["LOC"]}, "Add it", {"labels": ["LOC", "PER"]}, "Ann "),
        (
            TAGGED | {"inputs": [{"words": ["Ann"], "spans": [[0, 1, "PER"], [0, 1, "LOC"]]}]},
            "overlap. Keep one",
            TAGGED,
            "Ann ",
        ),
        (
            TAGGED | {"inputs": [{"words": "Ann", "spans": []}]},
            "must be a list of words",
            TAGGED,
            "Ann ",
        ),
        (
            TAGGED | {"inputs": [{"words": ["Ann"], "spans": [[0, "PER"]]}]},
            r"must be \[start, end, label\]",
            TAGGED,
            "Ann ",
        ),
    ],
)
def test_the_remedy_for_an_option_or_a_record_works(bad, words, remedy, wanted):
    with pytest.raises((ValueError, TypeError), match=words):
        prepared(**bad)
    assert prepared(**bad | remedy) == wanted


@pytest.mark.parametrize(
    ("files", "bad", "words", "mended", "remedy"),
    [
        (
            {"in/a.txt": "hi".encode("utf-16-be")},
            {"encoding": "utf-16"},
            "or utf-16-be",
            {},
            {"encoding": "utf-16-be"},
        ),
        (
            {"in/a.txt": "hi".encode("utf-16-le")},
            {},
            "needs encoding=.utf-16-le",
            {},
            {"encoding": "utf-16-le"},
        ),
        (
            {"in/a.bin": b"hi"},
            {},
            "rename it to end in .txt",
            {"in/a.bin": None, "in/a.txt": b"hi"},
            {},
        ),
        (
            {"in/a.txt": LINE},
            {"field": "body"},
            'give format="jsonl"',
            {},
            {"field": "text", "format": "jsonl"},
        ),
        ({"in/a.txt": LINE}, {"keep": "text"}, 'give format="jsonl"', {}, {"format": "jsonl"}),
        (
            {"in/a.csv": b"hi\n"},
            {},
            'format="text" and documents="line"',
            {},
            {"format": "text", "documents": "line"},
        ),
        ({"in/a.csv": b"body\nhi\n"}, {}, "Choose field= from", {}, {"field": "body"}),
        (
            {"in/a.csv": b"text,text\nhi,ho\n"},
            {},
            "Rename the others",
            {"in/a.csv": b"text,b\nhi,ho\n"},
            {},
        ),
        ({"in/a.jsonl": LINE, "in/b.csv": b"x"}, {}, "give ignore=", {}, {"ignore": "b.csv"}),
        ({"in/a.txt": b"h", "in/b.md": b"i"}, {}, "match it with a glob", {}, {"inputs": "in/*"}),
        (
            {"in/a.jsonl": b"{\n" + LINE},
            {},
            "skip_bad=True with overwrite=True",
            {},
            {"skip_bad": True, "overwrite": True},
        ),
        (
            {"in/a.txt": b"hi", "in/t.json": b'{"version": "1.0", "truncation": null}'},
            {"inputs": "in/*"},
            "leave it out",
            {},
            {"inputs": "in/*.txt"},
        ),
        (
            {"in/a.txt.gz": gzip.compress(b"hi")[:-4]},
            {},
            "Copy it",
            {"in/a.txt.gz": gzip.compress(b"hi")},
            {},
        ),
        (
            {"in/a.txt": b"hi", "vocab.json": b'["h", "i", "\xe9"]'},
            {"tokenizer": "vocab.json"},
            "not valid utf-8. Save it as UTF-8",
            {"vocab.json": '["h", "i", "é"]'.encode()},
            {},
        ),
        (
            {"in/a.txt": b"hi"},
            {"tokenizer": "memory://vocab.json"},
            "Download it",
            {"vocab.json": b'["h", "i"]'},
            {"tokenizer": "vocab.json"},
        ),
        (
            {"in/a.txt": "hi".encode("utf-16")[:-1]},
            {},
            "not valid utf-16.*Copy it again",
            {"in/a.txt": "hi".encode("utf-16")},
            {},
        ),
        ({"in/a.txt": b"hi", "out": b""}, {}, "Use another name", {}, {"out": "other"}),
        ({"in/a.txt": b"hi"}, {"out": "in"}, "holds the input.*Use another", {}, {"out": "out"}),
        ({"in/a.txt": b"hi"}, {"inputs": "memory://in"}, "Download it", {}, {"inputs": "in"}),
        (
            {"in/a.txt": b"hi", "t/vocab.json": b'["h", "i"]'},
            {"tokenizer": "t"},
            "own file",
            {},
            {"tokenizer": "t/vocab.json"},
        ),
        (
            {"in/a.txt": b"hi", "vocab.json": b'["h"]'},
            {"tokenizer": "vocab.json"},
            "Add it",
            {"vocab.json": b'["h", "i"]'},
            {},
        ),
        (
            {"in/a.txt": b"hi", "codes": b"#version: 0.2\nh i</w>\n", "words": b"hi 1\n"},
            {"tokenizer": "codes"},
            "give its vocab=",
            {},
            {"vocab": "words"},
        ),
    ],
)
def test_the_remedy_for_a_file_or_its_reading_works(files, bad, words, mended, remedy):
    write(files)
    with pytest.raises(ValueError, match=words):
        prepared(**{"inputs": "in"} | bad)
    write(mended)
    assert prepared(**{"inputs": "in"} | bad | remedy) == "hi"


def test_a_mix_of_encodings_is_saved_as_one():
    write({"in/a.txt": "é".encode(), "in/b.txt": "è".encode("latin-1")})
    with pytest.raises(jd.DataError, match=r"b\.txt:1.*Save the file as UTF-8, or if all"):
        prepared(inputs="in")
    assert prepared(inputs="in/b.txt", out="alone", encoding="latin-1") == "è"
    write({"in/b.txt": "è".encode()})
    assert prepared(inputs="in", overwrite=True) == "éè"


def test_a_damaged_parquet_file_is_copied_again():
    pq.write_table(pa.Table.from_pylist(HI), "a.parquet", write_page_checksum=True)
    whole = Path("a.parquet").read_bytes()
    for damaged in (whole[:-9], whole.replace(b"hi", b"ho", 1)):
        write({"a.parquet": damaged})
        with pytest.raises(jd.DataError, match="Copy or write it again"):
            prepared(inputs="a.parquet")
    write({"a.parquet": whole})
    assert prepared(inputs="a.parquet") == "hi"


@pytest.mark.parametrize("option", ["inputs", "out", "tokenizer", "template", "annotations"])
def test_an_error_about_a_url_shows_no_secret(option):
    write({"in/a.txt": b"hi"})
    task = {"template": CHAT, "annotations": {"inputs": "in", "task": "tags"}}.get(option, {})
    with pytest.raises(ValueError, match="local") as caught:
        prepared(**task | {option: "memory://me:secret@host/a?key=secret"})
    assert "memory://host/a" in str(caught.value) and "secret" not in str(caught.value)


def test_one_string_is_put_in_a_list():
    with pytest.raises(TypeError, match=r"is 'memory://host/a'. For one text, pass \[text\]"):
        jd.tokenize("memory://me:secret@host/a?key=secret", "bytes")
    assert list(jd.tokenize(["hi"], "bytes")) == [*b"hi", 256]


def test_a_data_set_is_named_by_its_folder():
    datasets.Dataset.from_list(HI).save_to_disk("saved")
    with pytest.raises(jd.DataError, match="metadata or cache, not its data. Give its folder"):
        prepared(inputs="saved/state.json")
    assert prepared(inputs="saved") == "hi"


def test_a_tokenizer_with_dropout_is_set_to_none():
    model = {"type": "BPE", "vocab": {"h": 0, "i": 1, "hi": 2}, "merges": ["h i"]}
    write({"t.json": json.dumps({"version": "1.0", "model": model | {"dropout": 0.5}}).encode()})
    with pytest.raises(jd.DataError, match="dropout.*Set it to null"):
        prepared(tokenizer="t.json")
    write({"t.json": json.dumps({"version": "1.0", "model": model | {"dropout": None}}).encode()})
    assert prepared(tokenizer="t.json") == "hi" and list(jd.Corpus("out")) == [2]


def test_graphcores_parts_are_named_if_they_have_another_suffix():
    write({"set/vocab.json": b'["h", "i"]', "set/wiki.raw": b"ih"})
    with pytest.raises(jd.DataError, match="name each part's file"):
        jd.load_graphcore("set")
    assert list(jd.load_graphcore("set", train="wiki.raw")[0]["train"]) == [1, 0]


def test_a_preview_shows_only_the_ends_of_a_book(capsys):
    jd.prepare([{"text": "a" * 500 + "b" * 3000 + "c" * 499}], None, "bytes", preview=1)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  | ⟦scored⟧" + "a" * 500,
        "  | ⟦3,000 more tokens⟧",
        "  | " + "c" * 499 + "<EOS>⟦/scored⟧",
    ]


def tagged(**options):
    """Returns the text that is stored, and the names of its scored labels."""
    text = prepared(task="tags", overwrite=True, **options)
    names = {
        number: name for name, number in json.loads(Path("out/labels.json").read_text()).items()
    }
    return text, [names[n] for n in jd.Corpus("out").read("labels", slice(None)) if n]


MEAD = {
    "docs/x": b"ID 1\n0 1\n",
    "notes/x": b"ID 1\n0 1 2 0\n",
    "document.vocab": b"hi\nAnn\n",
    "label.vocab": b"PER\n",
}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"document.vocab": None}, "document.vocab is missing. Put it in .* or beside them"),
        ({"label.vocab": None}, "label.vocab is missing. Put it in"),
        ({"notes/x": MEAD["notes/x"] + b"0 0 2 0\n"}, "x:3: this span overlaps.*Keep one"),
        ({"notes/x": MEAD["notes/x"] + b"ID 2\n"}, "Remove that annotation"),
    ],
)
def test_meads_files_are_mended(fault, words):
    write(MEAD), write(fault)
    with pytest.raises(jd.DataError, match=words):
        tagged(inputs="docs", annotations="notes")
    write(MEAD)
    assert tagged(inputs="docs", annotations="notes") == ("hi Ann ", ["O", "S-PER"])


def test_annotations_are_downloaded_and_columns_are_cut():
    write(MEAD | {"a.conll": b"1\thi\tO\tO\n2\tAnn\tO\tB-PER\n"})
    with pytest.raises(jd.DataError, match="Download it"):
        tagged(inputs="docs", annotations="memory://notes")
    with pytest.raises(jd.DataError, match="cut -f2,4"):
        tagged(inputs="a.conll")
    write({"a.conll": b"hi\tO\nAnn\tB-PER\n"})
    assert tagged(inputs="a.conll") == ("hi Ann ", ["O", "S-PER"])


def test_a_word_without_pieces_is_replaced_so_that_the_spans_stay():
    write({"vocab.txt": b"[UNK]\n[CLS]\n[SEP]\n-\nann\nsaid"})

    def options(first):
        record = {"words": [first, "ann", "said"], "spans": [[1, 2, "PER"]]}
        return {"inputs": [record], "tokenizer": "vocab.txt", "bos": "none"}

    with pytest.raises(jd.DataError, match="no pieces.*Replace it"):
        tagged(**options("\u200b"))
    assert tagged(**options("-")) == ("- ann said", ["O", "S-PER", "O"])


def test_text_that_looks_binary_is_read_by_its_encoding():
    text = "\x01".join(["дом", "сад", "лес"] * 9)
    write({"a.txt": text.encode("koi8-r")})
    with pytest.raises(jd.DataError, match="binary.*name its encoding"):
        prepared(inputs="a.txt")
    assert prepared(inputs="a.txt", encoding="koi8-r") == text


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '{"text": "%s"}\n'), ("a.csv", "%s\n"), ("a.txt", "%s\n")]
)
def test_a_long_document_is_cut_up(monkeypatch, name, form):
    monkeypatch.setattr("jaxlm_data.text.inputs.base.LONGEST", 40)
    head, options = "text\n" * (name == "a.csv"), {"inputs": name, "overwrite": True}
    options |= {"documents": "line"} if name == "a.txt" else {}
    Path(name).write_text(head + form % ("hi" * 30))
    with pytest.raises(jd.DataError, match="at most 40 characters. Cut it up"):
        prepared(**options)
    Path(name).write_text(head + form % ("hi" * 10) * 3)
    assert prepared(**options) == "hi" * 30


def test_a_tfrecord_is_cut_up_copied_again_or_named(monkeypatch):
    monkeypatch.setattr("jaxlm_data.formats.records.framing.LARGEST", 50)
    halves = frame(example(text=b"hi" * 15)) * 2
    for data, words in [
        (frame(example(text=b"hi" * 30)), "more than 50 bytes. Cut it up"),
        (halves[:-1], "truncated"),
        (LINE, "not a TFRecord file.*name its format"),
    ]:
        write({"a.tfrecord": data})
        with pytest.raises(jd.DataError, match=words):
            prepared(inputs="a.tfrecord", overwrite=True)
    assert prepared(inputs="a.tfrecord", format="jsonl", overwrite=True) == "hi"
    write({"a.tfrecord": halves})
    assert prepared(inputs="a.tfrecord", overwrite=True) == "hi" * 30


def test_a_saved_data_sets_file_is_restored():
    SPLITS["train"].save_to_disk("saved")
    (path,) = Path("saved").glob("*.arrow")
    whole = path.read_bytes()
    for data, words in [(whole[:-9], "Copy or write it again"), (None, "Restore it")]:
        write({path: data})
        with pytest.raises(jd.DataError, match=words):
            prepared(inputs="saved")
    write({path: whole})
    assert prepared(inputs="saved") == "hi"


def test_what_is_not_for_prepare_goes_to_the_call_that_is_named():
    corpus = jd.Corpus.from_documents([[104, 105]])
    for inputs, words in [([[104, 105]], "from_documents"), (corpus, r"jd.write\(corpus, folder")]:
        with pytest.raises(TypeError, match=words):
            prepared(inputs=inputs)
    jd.write(corpus, "out")
    with pytest.raises(jd.DataError, match=r"call jd.tokenize\(texts"):
        prepared(inputs=["hi"])
    assert list(jd.Corpus("out")) == list(jd.tokenize(["hi"], "bytes", eos="none")) == [104, 105]


def test_the_remedies_of_tokenize_work():
    write({"codes": b"#version: 0.2\nh i</w>\n", "words": b"hi 1\n"})
    with pytest.raises(TypeError, match="vocab= goes to jd.load_tokenizer"):
        jd.tokenize(["hi"], "codes", vocab="words")
    tokenizer, records = jd.load_tokenizer("codes", vocab="words"), [{"text": "", "body": "hi"}]
    with pytest.raises(jd.DataError, match="Check them, and field="):
        jd.tokenize(records, tokenizer, eos="none")
    assert tokenizer.decode(list(jd.tokenize(records, tokenizer, eos="none", field="body"))) == "hi"


def test_the_command_needs_somewhere_to_write(capsys):
    write({"a.txt": b"hi"})
    command = ["prepare", "a.txt", "--tokenizer", "bytes"]
    assert main(command) == 1 and "Give --out DIR" in capsys.readouterr().err
    assert main([*command, "--out", "out"]) == 0 and list(jd.Corpus("out")) == [*b"hi", 256]


def test_a_configs_reading_options_go_in_the_file(capsys):
    run = b"length: 2\nbatch_size: 1\nsources: {a: {path: a.bin, targets: false%s}}"
    write({"a.bin": b"hi", "run.yaml": run % b""})
    command = ["convert", "run.yaml", "out", "--to", "hdf5"]
    assert main([*command, "--dtype", "uint8"]) == 1
    assert "dtype belongs in the file" in capsys.readouterr().err
    write({"run.yaml": run % b", dtype: uint8"})
    assert main(command) == 0 and jd.Samples("out")[0]["tokens"].tolist() == [*b"hi"]


def test_mds_shards_of_ids_are_opened_as_a_corpus():
    with pytest.raises(jd.DataError, match="MDS shards.*open the folder with Corpus"):
        prepared(inputs=STORED / "mds")
    assert all_documents(jd.Corpus(STORED / "mds")) == DOCUMENTS


def test_a_folder_that_another_job_holds_is_left_to_it():
    write({"a.tsv": b"q\ta\n"})
    assert prepared() == "hi"
    with pytest.raises(jd.DataError, match="Use a new folder, or delete this one"):
        prepared(inputs="a.tsv", task="pairs")
    assert prepared(inputs="a.tsv", task="pairs", out="new") == "a"


class Worker(concurrent.futures.Executor):
    """Acts as on a host that lacks one folder, or that has its own copy of it."""

    def __init__(self, unshared, has_copy=False):
        self.unshared, self.has_copy = Path(unshared), has_copy

    def submit(self, task, *arguments):
        self.unshared.rename("hidden")
        if self.has_copy:
            shutil.copytree("hidden", self.unshared)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            future = pool.submit(task, *arguments)
        shutil.rmtree(self.unshared, ignore_errors=True)
        Path("hidden").rename(self.unshared)
        return future


@pytest.mark.parametrize("has_copy", [False, True])
def test_workers_that_do_not_share_the_folder_are_refused(has_copy):
    Path("other").mkdir()
    with pytest.raises(OSError, match="do not share this folder. Fix that and run the same"):
        prepared(executor=Worker("out", has_copy))
    assert prepared(executor=Worker("other")) == "hi"


def test_tmpdir_is_set_to_a_folder_that_is_shared_and_has_room(monkeypatch):
    def in_temporary(name, **options):
        Path(name).mkdir()
        monkeypatch.setenv("TMPDIR", os.path.abspath(name))
        monkeypatch.setattr(tempfile, "tempdir", None)  # as in a new process
        return prepared(inputs=iter(HI), **options)

    def write_unless_small(descriptor, data, write=os.write):
        if tempfile.tempdir and Path(tempfile.tempdir).name == "small":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write_unless_small)
    with pytest.raises(OSError, match="No space.*Set TMPDIR to a folder with room"):
        in_temporary("small")
    with pytest.raises(jd.DataError, match="set TMPDIR to a folder that they share"):
        in_temporary("local", executor=Worker("local"))
    assert in_temporary("shared", executor=Worker("local")) == "hi"


def test_records_whose_temporary_file_was_cut_are_given_again(monkeypatch, tmp_path):
    class Cutting(concurrent.futures.ThreadPoolExecutor):
        def submit(self, *task):
            os.truncate(*tmp_path.glob("*.jaxlm-data-records"), 1)
            return super().submit(*task)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Cutting() as cutting, pytest.raises(jd.DataError, match="was cut. Run again"):
        prepared(inputs=iter(HI), executor=cutting)
    assert prepared(inputs=iter(HI)) == "hi"


def test_a_job_whose_worker_was_killed_is_run_again():
    parent, marker = os.getpid(), os.path.abspath("short of memory")

    def ids(record):
        if os.getpid() != parent and os.path.exists(marker):
            os.kill(os.getpid(), 9)
        return {"tokens": list(record["text"].encode()), "loss_mask": [1, 1]}

    write({"a.jsonl": LINE * 2, marker: b""})
    options = {"inputs": "a.jsonl", "function": ids, "workers": 2, "shard_size": 1e-5}
    with pytest.raises(OSError, match="a worker was killed.*Fix that and run the same command"):
        prepared(**options)
    write({marker: None})
    assert prepared(**options) == "hihi"
