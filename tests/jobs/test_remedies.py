"""What an error of `prepare` says to do gives the right tokens."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlm_data as jd
from tests.text.templates import CALL, chat, said
from tests.text.test_chat import SIMPLE

HI = [{"text": "hi"}]
QA = [{"prompt": "q", "completion": "a"}]
CHAT = {"inputs": [{"messages": chat("q", "a")}], "task": "chat", "template": SIMPLE}
TURNS = "<user>q;<assistant>a;"
ROLES = {"user": ("<user>", ";"), "assistant": ("<assistant>", ";")}
BY_ROLES = CHAT | {"template": None, "roles": ROLES}
TAGGED = {"inputs": [{"words": ["Ann"], "spans": [[0, 1, "PER"]]}], "task": "tags"}
LINE = b'{"text": "hi"}\n'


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
        ({"keep": 3}, "takes a list of fields", {"keep": ["text"]}, "hi"),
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
        (CHAT | {"task": "text"}, "goes with task=.chat", {"task": "chat"}, TURNS),
        (CHAT | {"task": "text", "template": None}, "For chats, give task=.chat", CHAT, TURNS),
        (CHAT | {"template": None}, "each role's strings with roles=", {"roles": ROLES}, TURNS),
        (CHAT | {"template": "simple"}, "a local file or Jinja text", CHAT, TURNS),
        (CHAT | {"roles": ROLES}, "only one of roles and template", {"roles": None}, TURNS),
        (CHAT | {"train_on": "user"}, "must list some roles", {"train_on": ["user"]}, TURNS),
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
            {"inputs": QA, "task": "completion", "template": SIMPLE},
            "lists of messages",
            {"inputs": [{"prompt": chat("q"), "completion": [said("assistant", "a")]}]},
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
def test_an_option_or_a_record_is_mended(bad, words, remedy, wanted):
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
def test_a_file_or_how_it_is_read_is_mended(files, bad, words, mended, remedy):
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
        with pytest.raises(jd.DataError, match="Copy it again"):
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
