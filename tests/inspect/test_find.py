import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.cli import main
from jaxlm_data.corpus import search
from jaxlm_data.corpus.corpus import corpus_of_tokens
from tests.helpers import hub_tokenizer

IDS = st.lists(st.sampled_from([0, 1, 2, 2**20]), min_size=1, max_size=11)


@given(st.lists(IDS, min_size=1, max_size=9), st.lists(IDS, min_size=1, max_size=9))
def test_a_search_equals_a_plain_loop(docs, patterns):
    corpus, patterns = jd.Corpus.from_documents(docs), [*patterns, docs[-1], docs[0][:3]]
    tokens = corpus[:].tolist()
    wanted = [[i for i in range(len(tokens)) if tokens[i : i + len(p)] == p] for p in patterns]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_STRETCH", 7)
        found = search.occurrences(
            corpus.streams["tokens"], len(corpus), list(map(np.int32, patterns))
        )
        assert [each.tolist() for each in found] == wanted
        assert corpus.find(patterns[0]).tolist() == wanted[0]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"]
)
def test_a_phrase_is_found_as_it_may_stand_in_a_text(name):
    texts = [
        "So long ago, in a Galaxy",
        'He said "long ago, in a Galaxy".',
        "x\nlong ago, in a Galaxy-wide war",
    ]
    texts += [
        "long ago, in a Galaxy",
        "Not far ago, in a Galaxy",
        "(Galaxy)",
        "long ago, in a cave",
    ]
    tokenizer = hub_tokenizer(name)
    train = jd.Batches(jd.Examples(jd.tokenize(texts, tokenizer, bos="none"), 32), 2)
    found = jd.find(train, ["long ago, in a Galaxy", "Galaxy"], tokenizer=tokenizer)
    wanted = [(i, [0, 1] if i < 4 else [1], [divmod(i, 2)]) for i in range(6)]
    assert [(each["document"], each["phrases"], each["seen"]) for each in found] == wanted


SIDES = {
    "fewer documents": lambda: jd.tokenize(["abcdefghijkl", "mn"], "bytes"),
    "as many, elsewhere": lambda: jd.tokenize(["a", "b", "c", "defghijkl"], "bytes"),
    "no documents": lambda: corpus_of_tokens(np.int32(list(b"abcdefghijklmnop"))),
}


@pytest.mark.parametrize("other", SIDES)
def test_a_phrase_is_located_in_the_side_that_holds_it(other):
    corpora = {"a": jd.tokenize(["one", "two", "six", "key"], "bytes"), "b": SIDES[other]()}
    sides = {name: jd.Windows(corpus, 4, targets=False) for name, corpus in corpora.items()}
    rows = jd.Zip(**sides).shuffle(0).repeat()
    train = jd.Batches(rows, 2, steps=6, skip=[range(1, 2)])

    def showing(column, letters):
        batches = enumerate(batch[column] for batch in train)
        pairs = ((step, i, row) for step, rows in batches for i, row in enumerate(rows))
        return [(step, i) for step, i, row in pairs if set(row) & set(letters)]

    (key,) = jd.find(train, "key", tokenizer="bytes")
    seen = showing("a_tokens", b"ky")
    assert (key["document"], key["seen"]) == (3, seen) and seen
    assert set(seen) <= set(train.locate(document=3))
    clean = jd.Batches(rows, 2, steps=6, skip=[range(1, 2)], exclude={0: [3]})
    assert not any(set(batch["a_tokens"].ravel()) & set(b"ky") for batch in clean)
    if other != "as many, elsewhere":  # so it has no document 3, and loses nothing
        assert all((clean[i]["b_tokens"] == train[i]["b_tokens"]).all() for i in range(6))
    if other == "no documents":
        (found,) = jd.find(train, "fgh", tokenizer="bytes")
        assert (found["tokens"], found["seen"]) == ((5, 8), showing("b_tokens", b"fgh"))


def test_find_gives_the_rows_that_locate_does():
    corpus = jd.tokenize([f"page {i} " * (1 + i % 3) for i in range(9)], "bytes")
    windows = jd.Windows(corpus.shuffle(1), 8, segments=True).shuffle(0)
    sources = {"a": windows, "b": jd.Packed(corpus, 8)}
    train = jd.Batches(
        jd.Mixture(sources, {"a": 1, "b": 1}),
        {0: 2, 3: 4},
        steps=30,
        skip=[range(4, 6)],
        length={0: 4, 9: 8},
        microbatches=2,
        exclude={7: {"a": [2]}},
    )
    for part in (train, train.shard(1, 2)):
        found = jd.find(part, "page", before_step=20, tokenizer="bytes")
        assert len(found) == 18
        for each in found:
            located = part.locate(each["source"], document=each["document"], steps=range(20))
            assert each["seen"] == located


def test_each_side_is_read_by_its_own_tokenizer(tmp_path):
    jd.prepare([{"text": "dog"}], tmp_path / "en", "characters", eos="none")
    jd.prepare([{"text": "hund"}], tmp_path / "de", "characters", eos="none")
    en, de = jd.Corpus(tmp_path / "en"), jd.Corpus(tmp_path / "de")
    examples = {"en": jd.Examples(en, 4, targets=False), "de": jd.Examples(de, 4, targets=False)}
    for rows in (jd.Pairs(en, de, 4, 5, target_prefix=[0]), jd.Zip(**examples)):
        train = jd.Batches(rows, 1)
        (found,) = jd.find(train, ["dog", "hund"])
        assert (found["phrases"], found["seen"]) == ([0, 1], [(0, 0)])
        shown = jd.show(train, 0)
        assert "dog" in shown and "hun" in shown


def test_from_a_phrase_to_its_exclusion(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    jd.prepare(
        [{"text": text} for text in ["one fish", "the key is 42", "two fish"]], "web", "bytes"
    )
    np.save("plain.npy", np.frombuffer(b"no documents, but the key is here", np.uint8))
    run = "length: 12\nbatch_size: 2\nsteps: 3\nsources:\n"
    run += "  web: {path: web, shuffle: false, weight: 1}\n"
    Path("run.yaml").write_text(run)

    def said(*command):
        assert main(command) == 0
        return capsys.readouterr().out

    lines = [
        "source web, document 1",
        "  step 0, row 0",
        "  step 0, row 1",
        "  step 1, row 1",
        "  step 2, row 0",
    ]
    assert said("find", "run.yaml", "key is", "--save", "found.json").splitlines() == lines
    assert (
        said("find", "run.yaml", "--ids", "52", "50", "--before-step", "1").splitlines()
        == lines[:3]
    )
    assert said("find", "run.yaml", "nothing") == "No document has it.\n"
    Path("phrases.txt").write_bytes("\ufefffish\r\n\r\ntwo \r\n".encode())
    found = json.loads(said("find", "run.yaml", "--phrases", "phrases.txt", "--json"))
    assert [(each["document"], each["phrases"]) for each in found] == [
        (0, ["fish"]),
        (2, ["fish", "two"]),
    ]

    for path, remedy in (("run.yaml", "another name"), ("no/found.json", "Make it first")):
        assert main(["find", "run.yaml", "key is", "--save", path]) == 1
        assert remedy in capsys.readouterr().err and Path("run.yaml").read_text() == run
    said("find", "run.yaml", "the key", "--save", "found.json")

    np.save("mask.npy", [False, True, False])
    Path("run.yaml").write_text(run + "exclude: {1: {web: mask.npy}}")
    assert main(["plan", "run.yaml"]) == 1 and "np.flatnonzero(mask)" in capsys.readouterr().err

    Path("ids.txt").write_text("1\n")
    for documents in ("found.json", "{web: ids.txt}", "{web: [1]}", "[1]"):
        Path("run.yaml").write_text(f"{run}exclude: {{1: {documents}}}")
        assert said("find", "run.yaml", "key is").splitlines() == lines[:3]
    assert said("show", "run.yaml", "--step", "1", "--row", "1").splitlines()[2:] == [
        "  document: 0",
        "  excluded: 1",
        "  | one fish<EOS>⟦excluded: 3⟧",
    ]
    assert said("show", "run.yaml", "--step", "0:2", "--row", "1", "--summary").splitlines() == [
        "step 0, row 1: source web, epoch 0, documents 1 2, 12 scored, 92% distinct "
        "| key is 42<EOS>tw",
        "step 1, row 1: source web, epoch 1, document 0, excluded 1, 8 scored, 100% distinct "
        "| ne fish<EOS>",
    ]
    rows = json.loads(said("show", "run.yaml", "--step", "2", "--json"))
    assert [row["columns"]["mask"] for row in rows] == jd.load_config("run.yaml").train[2][
        "mask"
    ].tolist()

    Path("run.yaml").write_text(run + "  plain: {path: plain.npy, weight: 1, shuffle: false}")
    assert main(["find", "run.yaml", "key"]) == 1 and "Give --tokenizer" in capsys.readouterr().err
    assert "source plain, tokens [22, 25)\n  step 1, row" in said(
        "find", "run.yaml", "key", "--tokenizer", "bytes"
    )

    saving = ["find", "run.yaml", "--ids", *map(str, b"here"), "--save", "new/found.json"]
    assert main(saving[:2]) == 1 and "Give a phrase, --ids" in capsys.readouterr().err
    assert main(saving) == 1 and "Make it first" in capsys.readouterr().err
    Path("new").mkdir()
    assert main(saving) == 1 and "Give it an eos_id" in capsys.readouterr().err
    Path("run.yaml").write_text(run + "  plain: {path: plain.npy, weight: 1, eos_id: 44}")  # ","
    said(*saving)
    assert json.loads(Path("new/found.json").read_text())["sources"] == {"plain": [1]}


def test_a_source_that_cannot_be_searched_must_be_named(tmp_path):
    rows = jd.Examples(jd.tokenize(["a cat", "a dog"], "bytes"), 8)
    jd.write(rows, tmp_path / "rows", "hdf5")
    train = jd.Batches(jd.Mixture({"text": rows, "ready": jd.Samples(tmp_path / "rows")}), 2)
    with pytest.raises(ValueError, match=r"'ready' has no corpus.*ignore=\['ready'\]"):
        jd.find(train, "dog", tokenizer="bytes")
    (found,) = jd.find(train, "dog", tokenizer="bytes", ignore=["ready"])
    assert (found["source"], found["document"]) == ("text", 1)
