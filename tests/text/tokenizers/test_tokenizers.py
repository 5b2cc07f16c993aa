import collections
import importlib.metadata
import json
import os
import sys
from pathlib import Path

import pytest

import jaxlm_data as jd
from jaxlm_data.text.tokenizers.base import LITERAL
from tests.helpers import python


def test_a_graphcore_folder_gives_a_corpus_for_each_split(tmp_path):
    jd.Characters.from_text("a\nb𝄞").save(tmp_path / "vocab.json")
    (tmp_path / "train.txt").write_bytes("\ufeffb𝄞\r\na".encode())
    parts, characters = jd.load_graphcore(tmp_path)
    assert parts["train"][:].tolist() == [2, 3, 0, 1] and characters.decode([2, 3]) == "b𝄞"
    (tmp_path / "valid.txt").write_text("a\nax")
    with pytest.raises(jd.DataError, match="valid.txt.*'x'.*line 2, column 2"):
        jd.load_graphcore(tmp_path)


def test_graphcores_own_files_load(shared):
    parts, characters = jd.load_graphcore(shared / "graphcore")
    assert parts.keys() == {"train", "valid", "test"}
    for name, corpus in parts.items():
        assert (
            characters.decode(corpus[:]).encode() == (shared / f"graphcore/{name}.txt").read_bytes()
        )


def test_subword_ids_are_meads(tmp_path):
    (tmp_path / "codes").write_text("t h 9\nth e</w> 5\n")
    (tmp_path / "vocab").write_text("the 9\nt@@ 5\nh@@ 4\ne@@ 3\nn 1\n")
    tokenizer = jd.load_tokenizer(tmp_path / "codes", vocab=tmp_path / "vocab")
    assert tokenizer.encode("the  then x").tolist() == [6, 7, 8, 9, 10, 3]
    assert tokenizer.decode([4, 6, 7, 8, 9, 10, 2]) == "[CLS] the then <EOS>"
    assert set(tokenizer.encode("<EOS> [MASK]")) == {3}
    texts = ["[CLS] the <EOS>", f"[C{LITERAL}LS]"]
    assert [ids.tolist() for ids in tokenizer.encode_templates(texts)] == [[4, 6, 2], [3] * 5]
    assert (tokenizer.bos_id, tokenizer.unknown_id, tokenizer.adds_bos) == (1, 3, False)


def test_subwords_split_as_subword_nmts_reference_does(shared, tmp_path):
    mead = jd.load_tokenizer(shared / "mead/codes.30k", vocab=shared / "mead/vocab.30k")
    assert mead.pieces(mead.encode("the")) == ["the"] and len(mead.encode("other")) == 5
    expected = (shared / "subword_nmt/corpus.bpe.ref.en").read_text().split()
    (tmp_path / "vocab").write_text(
        "".join(f"{p} {n}\n" for p, n in collections.Counter(expected).items())
    )
    tokenizer = jd.load_tokenizer(shared / "subword_nmt/bpe.ref", vocab=tmp_path / "vocab")
    jd.prepare(shared / "subword_nmt/corpus.en", tmp_path / "out", tokenizer, eos="none")
    assert tokenizer.pieces(jd.Corpus(tmp_path / "out")[:]) == expected


@pytest.mark.parametrize("version", ["0", "1"])
@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
def test_hugging_face_adds_and_cuts_nothing(tmp_path, version, kind):
    if version == "1" and importlib.metadata.version("tokenizers").startswith("0."):
        pytest.skip("tokenizers 1 is not installed")
    old = Path(sys.prefix, "old-tokenizers")
    if version == "0" and not old.is_dir():
        pytest.skip("tokenizers 0.2x is installed by `make test`")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocab = {token: i for i, token in enumerate(["</s>", "a", "<", "/", "s", ">", "aa"])}
    definition = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 3,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "added_tokens": [{"id": 0, "content": "</s>", "special": True, **flags}],
        "model": {"type": "BPE", "vocab": vocab, "merges": [["a", "a"]]},
    }
    if kind == "Unigram":
        scores = [[piece, -1.0] for piece in [*vocab, "<unk>"]]
        definition["model"] = {"type": kind, "vocab": scores, "unk_id": 7}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    (tmp_path / "a.jsonl").write_text(
        '{"messages": [{"role": "assistant", "content": "aa/a</s>"}]}'
    )
    script = """if True:
        import jaxlm_data as jd, tokenizers
        roles = {"assistant": ("</s>", "")}
        jd.prepare("a.jsonl", "out", "tokenizer.json", task="chat", roles=roles,
                   special_tokens="text")
        print(tokenizers.__version__[0], jd.Corpus("out")[:].tolist())"""
    environment = os.environ | ({"PYTHONPATH": str(old)} if version == "0" else {})
    assert (
        python("-c", script, cwd=tmp_path, env=environment)
        == f"{version} [0, 6, 3, 1, 2, 3, 4, 5, 0]\n"
    )


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r"\[tokenizers\]"):
        jd.load_tokenizer("some/name")


def test_characters_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Give the vocab.json in the corpus's folder"):
        jd.load_tokenizer("characters")
    jd.prepare([{"text": "ba"}], "letters", "characters", eos="none")
    assert jd.load_tokenizer("letters/vocab.json").encode("ba").tolist() == [1, 0]


def test_an_eos_that_cannot_be_encoded_is_no_token():
    assert jd.Characters("ab").token_id("z") is None
    with pytest.raises(ValueError, match="has no token '</s>'. Give eos=TOKEN"):
        jd.tokenize(["ab"], jd.Characters("ab"), eos="</s>")


def test_an_empty_vocabulary_of_subwords_is_refused(tmp_path):
    (tmp_path / "codes").write_text("t h 9\n")
    (tmp_path / "vocab").write_text("\n")
    with pytest.raises(jd.DataError, match="vocabulary for .*codes is empty"):
        jd.load_tokenizer(tmp_path / "codes", vocab=tmp_path / "vocab")
