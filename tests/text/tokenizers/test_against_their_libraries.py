"""Each kind of tokenizer, against its own library and against transformers."""

import io
import json
import pickle
import shutil
import sys
import warnings

import huggingface_hub
import pytest
import sentencepiece
import tiktoken
import tokenizers

import jaxlm_data as jd
from jaxlm_data.digests import digest
from jaxlm_data.text.tokenizers.base import LITERAL
from tests.helpers import all_documents, amend_manifest, with_transformers

TEXTS = ["The quick Fox, é 12.", "a  dog\njumps", ""]
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "fox", "##es", "e", ",", "[", "]"]


def save(folder, **files):
    """Writes `a_json=value` as a.json."""
    folder.mkdir(exist_ok=True)
    for name, value in files.items():
        text = value if isinstance(value, str) else json.dumps(value)
        (folder / ".".join(name.rsplit("_", 1))).write_text(text)
    return folder


def like_llama():
    letters = ["<unk>", "<s>", "</s>", "▁", *"abs<>/|end", "▁a"]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": letters[i], "special": True, **FLAGS} for i in range(3)
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "vocab": {piece: i for i, piece in enumerate(letters)},
            "merges": [["▁", "a"]],
        },
    }


@pytest.fixture(scope="module")
def model():
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The quick Fox jumps, a lazy dog <s> </s> 12 times."] * 20),
        model_writer=written,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return written.getvalue()


def restored(tokenizer, folder):
    """Prepares TEXTS with a pickled copy. Returns the ids, and the tokenizer that is kept."""
    path = folder / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    jd.prepare(
        path,
        folder / "out",
        pickle.loads(pickle.dumps(tokenizer)),
        eos="none",
        bos="none",
        ignore=["<unk>", "[UNK]"],
    )
    corpus = jd.Corpus(folder / "out")
    return corpus[:].tolist(), jd.load_tokenizer(corpus)


COMPARE = """if True:
    import json, pathlib, pickle, sys, tempfile, transformers, jaxlm_data as jd
    from jaxlm_data.text.tokenizers.base import LITERAL

    def facts(theirs, texts):
        ids = [theirs.encode(text, add_special_tokens=False) for text in texts]
        first = theirs.encode("a")[0]
        adds = first != theirs.encode("a", add_special_tokens=False)[0]
        templates = theirs.chat_template or {}
        templates = {"default": templates} if isinstance(templates, str) else templates
        pad = theirs.pad_token_id
        bos = first if adds else theirs.bos_token_id
        return [ids, len(theirs), theirs.special_tokens_map, templates, adds, bos, pad]

    def check(ours, theirs, texts):
        ours = pickle.loads(pickle.dumps(ours))
        for mark in ("", LITERAL):
            ids = [each.tolist() for each in ours.encode_templates([mark + t for t in texts])]
            got = [ids, ours.vocab_size, ours.named_tokens, ours.chat_templates]
            got += [ours.adds_bos, ours.bos_id, ours.pad_id]
            assert got == facts(theirs, texts), (ours.name, got, facts(theirs, texts))

    wanted = []
    for name, texts in json.loads(sys.argv[1]).items():
        theirs = transformers.AutoTokenizer.from_pretrained(name)
        wanted.append(facts(theirs, texts))
        check(jd.load_tokenizer(name), theirs, texts)
        theirs.add_tokens(["bb"])
        theirs.add_special_tokens({"eos_token": "<new>"})
        theirs.chat_template = "in memory"
        ours = jd.load_tokenizer(theirs)
        check(ours, theirs, [*texts, "abb<new>"])
        assert ours.eos_id == len(theirs) - 1 and ours.eos_id not in ours.encode("<new>")
        if len(theirs) < 999:  # transformers loads the copy in a folder as the same tokenizer
            jd.prepare([{"text": "a"}], out := f"{name}-out", theirs)
            check(jd.load_tokenizer(out), theirs, texts)
            check(ours, transformers.AutoTokenizer.from_pretrained(out), texts)

    with tempfile.TemporaryDirectory() as folder:  # the remedy for a class that we cannot match
        lines = "[UNK] [CLS] [SEP] 日本 日 本".replace(" ", chr(10))
        pathlib.Path(folder, "vocab.txt").write_bytes(lines.encode())
        theirs = transformers.BertJapaneseTokenizer(f"{folder}/vocab.txt")
        assert jd.load_tokenizer(theirs).encode("日本").tolist() == [3]

    theirs = transformers.ByT5Tokenizer()
    theirs.add_tokens(["bb"])
    ours = jd.load_tokenizer(theirs)
    check(ours, theirs, ["a</s>bb"])
    assert ours.encode("</s>").tolist() == [3 + byte for byte in b"</s>"] and ours.eos_id == 1
    print(json.dumps(wanted))"""


def compare(texts_by_name):
    """Checks tokenizers 0.2x and transformers' objects there, and then tokenizers 1.x here."""
    wanted = json.loads(with_transformers(COMPARE, json.dumps(texts_by_name)))
    for (name, texts), want in zip(texts_by_name.items(), wanted, strict=True):
        ours = jd.load_tokenizer(name)
        for mark in ("", LITERAL):
            ids = [each.tolist() for each in ours.encode_templates([mark + t for t in texts])]
            got = [ids, ours.vocab_size, ours.named_tokens, ours.chat_templates]
            assert [*got, ours.adds_bos, ours.bos_id, ours.pad_id] == want, name


def test_folders_give_what_transformers_gives(tmp_path, model):
    end = {"content": "<|end|>", "special": True, **FLAGS}
    plain = {"tokenizer_class": "PreTrainedTokenizerFast"}
    llama = {"tokenizer_class": "LlamaTokenizer"}
    listed = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    folders = {
        "listed": {
            "tokenizer_config_json": plain
            | {"added_tokens_decoder": {"2": end | {"content": "</s>", "lstrip": True}, "20": end}}
            | {"pad_token": "<pad>", "image_token": "<image>", "chat_template": listed},
            "special_tokens_map_json": {"eos_token": "ignored"},
        },
        "older": {
            "tokenizer_config_json": plain | {"eos_token": "</s>", "chat_template": "replaced"},
            "special_tokens_map_json": {"eos_token": end, "additional_special_tokens": ["<pad>"]},
            "added_tokens_json": {"<|end|>": 16, "ba": 15},
            "chat_template_jinja": "C\n",
        },
        "first": {"tokenizer_config_json": llama | {"legacy": False}},
        "never": {"tokenizer_config_json": llama | {"add_prefix_space": False}},
    }
    texts = {}
    for name, files in folders.items():
        folder = save(tmp_path / name, tokenizer_json=like_llama(), **files)
        texts[str(folder)] = ["a b", " a", "<s>a ba </s> a<|end|>b"]
    texts[str(tmp_path / "listed")].append("<pad><image>")
    save(tmp_path / "older/additional_chat_templates", rag_jinja="D")
    for lower in (True, False):
        config = {"tokenizer_class": "BertTokenizer", "do_lower_case": lower}
        vocab = "\n".join([*PIECES, "a", "The"]) + "\n"
        folder = save(tmp_path / f"bert{lower}", vocab_txt=vocab, tokenizer_config_json=config)
        texts[str(folder)] = [*TEXTS, "The foxes,[SEP]É"]
    for legacy in (True, False):
        config = llama | {"legacy": legacy, "add_bos_token": True, "eos_token": "<|end|>"}
        config |= {"added_tokens_decoder": {"320": end}}
        folder = save(tmp_path / f"model{legacy}", tokenizer_config_json=config)
        (folder / "tokenizer.model").write_bytes(model)
        texts[str(folder)] = [*TEXTS, "<s>The dog</s> a<|end|>\nquick"]
    compare(texts)


def fetched(name, file):
    try:
        return huggingface_hub.hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"the hub gave no {file} for {name}: {type(error).__name__}")


def test_models_on_the_hub_give_what_transformers_gives(tmp_path):
    marked = {
        "openai-community/gpt2": "a<|endoftext|> b",
        "HuggingFaceTB/SmolLM2-135M-Instruct": "<|im_start|>user\nHi<|im_end|>\n",
        "google-t5/t5-small": "a <extra_id_0>b</s> c",
        "google-bert/bert-base-uncased": "[CLS]A [MASK]b",
    }
    for name in marked:
        fetched(name, "tokenizer.json")
    spaced = save(tmp_path / "spaced", config_json={"model_type": "roberta"})
    save(spaced, tokenizer_config_json={"add_prefix_space": True})
    shutil.copy(fetched("FacebookAI/roberta-base", "tokenizer.json"), spaced)
    marked[str(spaced)] = "<s>a <mask>b"
    compare({name: [*TEXTS, text] for name, text in marked.items()})


def test_a_marked_name_stays_text_and_gains_no_space(tmp_path):
    unigram = like_llama()
    pieces = [[piece, -1.0] for piece in unigram["model"]["vocab"]]
    unigram["model"] = {"type": "Unigram", "vocab": pieces, "unk_id": 0}
    for definition in (like_llama(), unigram):
        ours = jd.load_tokenizer(save(tmp_path, tokenizer_json=definition))
        marked, plain = ours.encode_templates([f"<s>b<{LITERAL}/s>b</s>", "<s>b"])
        assert ours.pieces(marked) == ["<s>", *"▁b</s>b", "</s>"]
        assert ours.pieces(plain) == ["<s>", "▁", "b"]
        assert ours.special_tokens == {"<unk>": 0, "<s>": 1, "</s>": 2}
        assert ours.prepends_space and ours.unknown_id == 0
    for ours in (jd.load_tokenizer("bytes"), jd.Characters("ab")):
        assert ours.decode(ours.encode_templates([f"a{LITERAL}b"])[0]) == "ab"


def test_kept_files_change_only_with_the_ids(tmp_path):
    text = json.dumps(like_llama(), indent=1)
    config = {"eos_token": "</s>", "chat_template": "A"}
    folder = save(tmp_path / "t", tokenizer_json=text, tokenizer_config_json=config)
    ours = jd.load_tokenizer(folder)
    assert ours.files() == {"tokenizer.json": text.encode()}
    assert ours.record()["digest"] == digest(["huggingface", {"tokenizer.json": text}])
    end = {"content": "<|end|>", "special": True}
    save(folder, tokenizer_config_json={"added_tokens_decoder": {"15": end}})
    _, kept = restored(jd.load_tokenizer(folder), tmp_path)
    assert kept.pieces([15]) == ["<|end|>"] and kept.vocab_size == 16


@pytest.mark.parametrize("config", ["{", "[]", '{"added_tokens_decoder": {"x": {}}}'])
def test_a_damaged_config_is_named(tmp_path, config):
    save(tmp_path, tokenizer_json=like_llama(), tokenizer_config_json=config)
    with pytest.raises(jd.DataError, match="tokenizer_config.json"):
        jd.load_tokenizer(tmp_path)
    save(tmp_path, tokenizer_config_json={"eos_token": "</s>"})
    assert list(jd.tokenize(["a b"], tmp_path)) == [14, 3, 5, 2]


def test_an_object_of_tokenizers_is_taken_unless_it_is_compiled():
    theirs = tokenizers.Tokenizer.from_str(json.dumps(like_llama()))
    assert jd.load_tokenizer(theirs).encode("a b").tolist() == [14, 3, 5]
    if not tokenizers.__version__.startswith("0."):
        with pytest.raises(ValueError, match="compile"):
            jd.load_tokenizer(theirs.compile())


@pytest.mark.parametrize("form", ["file", "folder", "processor"])
def test_sentencepiece_gives_its_librarys_ids(tmp_path, model, form):
    (tmp_path / "my.model").write_bytes(model)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model)
    adding = sentencepiece.SentencePieceProcessor(model_proto=model, add_bos=True, add_eos=True)
    forms = {"file": tmp_path / "my.model", "folder": tmp_path, "processor": adding}
    ours = jd.load_tokenizer(forms[form])
    ids, kept = restored(ours, tmp_path)
    assert ids == [i for text in TEXTS for i in theirs.encode(text)]
    assert kept.decode([1, *theirs.encode(TEXTS[0]), 2, 999]) == f"<s>{TEXTS[0]}</s><999>"
    assert kept.pieces(theirs.encode("a dog")) == theirs.encode("a dog", out_type=str)
    assert (ours.vocab_size, ours.unknown_id, ours.bos_id, ours.eos_id) == (320, 0, 1, 2)
    assert ours.prepends_space and ours.adds_bos == (form == "processor")
    assert ours.encode_template(f"<s>a<{LITERAL}/s>a").tolist() == [1, *theirs.encode("a</s>a")]


def test_sentencepiece_keeps_added_tokens_and_refuses_a_damaged_model(tmp_path, model, monkeypatch):
    folder = save(tmp_path / "t", added_tokens_json={"zz": 320})
    (folder / "tokenizer.model").write_bytes(model)
    _, kept = restored(jd.load_tokenizer(folder), tmp_path)
    assert kept.pieces(kept.encode("azz")) == ["▁a", "zz"]
    for damaged in (b"", b"IQ== 0\n", model[:100]):
        (folder / "tokenizer.model").write_bytes(damaged)
        with pytest.raises(jd.DataError, match="not a SentencePiece model"):
            jd.load_tokenizer(folder)
    (path := folder / "tokenizer.model").write_bytes(model)
    with pytest.raises(ValueError, match="Make it with model_file="):
        jd.load_tokenizer(sentencepiece.SentencePieceProcessor())
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(path))
    for mended in (folder, theirs):
        assert jd.load_tokenizer(mended).encode("a dog").tolist() == theirs.encode("a dog")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ImportError, match=r"\[sentencepiece\]"):
        jd.load_tokenizer(folder)


def test_tiktoken_gives_its_librarys_ids(tmp_path):
    ranks = {bytes([i]): i for i in range(256)} | {b"Th": 256, b"The": 257, b" d": 258}
    special = {"<|endoftext|>": 300}
    theirs = tiktoken.Encoding(
        "mine", pat_str=r" ?\w+|\s|\S", mergeable_ranks=ranks, special_tokens=special
    )
    ours = jd.load_tokenizer(theirs)
    ids, kept = restored(ours, tmp_path)
    assert ids == [i for text in TEXTS for i in theirs.encode(text)]
    assert kept.decode([*ids, 300]) == "".join(TEXTS) + "<|endoftext|>"
    assert (ours.eos_id, ours.vocab_size, kept.pieces([257, 258])) == (300, 301, ["The", " d"])
    text = "The<|endoftext|> dog"
    assert ours.encode(text).tolist() == theirs.encode_ordinary(text)
    assert ours.encode_template(text).tolist() == theirs.encode(text, allowed_special="all")


def test_word_piece_lowercases_only_where_that_is_sure(tmp_path):
    path = save(tmp_path, vocab_txt="\n".join(PIECES)) / "vocab.txt"
    assert jd.load_tokenizer(path).encode("The Foxes").tolist() == [5, 6, 7]
    for word, config in [("é", {}), ("The", {"tokenizer_class": "BertTokenizer"})]:
        folder = save(
            tmp_path / "t", vocab_txt="\n".join([*PIECES, word]), tokenizer_config_json=config
        )
        with pytest.raises(jd.DataError, match='"do_lower_case": false'):
            jd.load_tokenizer(folder)
        save(folder, tokenizer_config_json=config | {"do_lower_case": False})
        assert jd.load_tokenizer(folder).encode(word).tolist() == [12]
    with warnings.catch_warnings(action="error"):
        assert jd.load_tokenizer(path, lowercase=False).encode("The fox").tolist() == [1, 6]
        path.write_text("\n".join([*PIECES, "The"]))
        ours = jd.load_tokenizer(path)
    assert (ours.bos_id, ours.eos_id, ours.unknown_id) == (2, 3, 1)
    ids, kept = restored(ours, tmp_path)
    assert kept.pieces(ids[:4]) == ["The", "[UNK]", "[UNK]", ","]
    with pytest.raises(ValueError, match="lowercase= is for"):
        jd.load_tokenizer("bytes", lowercase=True)
    assert jd.load_tokenizer("bytes").encode("A").tolist() == [65]
    path.write_text("the 9\n")
    with pytest.raises(jd.DataError, match="vocab="):
        jd.load_tokenizer(path)


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("vocab.txt", {"tokenizer_class": "BertJapaneseTokenizer"}),
        ("sentencepiece.bpe.model", {"tokenizer_class": "XLMRobertaTokenizer"}),
        ("tokenizer.model", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
        ("tokenizer.json", {"tokenizer_class": "RoFormerTokenizerFast"}),
    ],
)
def test_a_class_that_we_cannot_match_is_refused(tmp_path, model, file, config):
    contents = {"vocab.txt": "\n".join(PIECES), "tokenizer.json": json.dumps(like_llama())}
    path = save(tmp_path, tokenizer_config_json=config) / file
    path.write_bytes(contents.get(file, "").encode() or model)
    for name in (tmp_path, path)[: 1 if file == "tokenizer.json" else 2]:
        with pytest.raises(jd.DataError, match="only transformers can give.*AutoTokenizer"):
            jd.load_tokenizer(name)


def facts(tokenizer):
    names = "eos_id bos_id pad_id adds_bos unknown_id vocab_size named_tokens chat_templates"
    names += " special_tokens"
    ids = tokenizer.encode_template("a b</s> a<|end|>b").tolist()
    return [ids, tokenizer.record()["digest"], *(getattr(tokenizer, n) for n in names.split())]


def made(kind, folder, model):
    end = {"content": "<|end|>", "special": True}
    config = {"eos_token": end, "bos_token": "<s>", "tokenizer_class": "LlamaTokenizer"}
    config |= {"chat_template": [{"name": n, "template": n} for n in ("default", "tool_use")]}
    if kind == "json":
        return save(folder, tokenizer_json=like_llama(), tokenizer_config_json=config)
    if kind == "model":
        save(folder, tokenizer_config_json=config | {"add_bos_token": True, "chat_template": "A"})
        (folder / "tokenizer.model").write_bytes(model)
        return folder
    if kind == "word_piece":
        return save(folder, vocab_txt="\n".join(PIECES))
    if kind == "subword":
        save(folder, codes_txt="a b 1", words_txt="a 1\nb 1")
        return jd.load_tokenizer(folder / "codes.txt", vocab=folder / "words.txt")
    if kind == "tiktoken":
        ranks, special = {bytes([i]): i for i in range(256)}, {"</s>": 256}
        return tiktoken.Encoding("t", pat_str=".", mergeable_ranks=ranks, special_tokens=special)
    return jd.Characters("ab </s>|end") if kind == "characters" else kind


@pytest.mark.parametrize(
    "kind", ["json", "model", "word_piece", "subword", "tiktoken", "characters", "bytes"]
)
def test_a_folders_copy_is_the_same_tokenizer(tmp_path, model, kind):
    ours = jd.load_tokenizer(made(kind, tmp_path / "t", model))
    jd.prepare([{"text": "a b"}], tmp_path / "out", ours, eos=0, ignore=["[UNK]"])
    jd.write(jd.Corpus(tmp_path / "out"), tmp_path / "converted")
    files = [tmp_path / "out" / name for name in ours.files()][:1]
    in_memory = pickle.loads(pickle.dumps(jd.tokenize(["a b"], ours, eos=0, ignore=["[UNK]"])))
    for name in (tmp_path / "out", tmp_path / "converted", *files, in_memory):
        assert facts(jd.load_tokenizer(name)) == facts(ours)
    assert ours.pad_id == {"word_piece": 0, "subword": 0}.get(kind)


def test_a_pad_id_is_the_configs_or_else_the_definitions_own(tmp_path, model):
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 2, "pad_type_id": 0, "pad_token": "</s>"}
    save(tmp_path / "a", tokenizer_json=like_llama() | {"padding": padding})
    assert jd.load_tokenizer(tmp_path / "a").pad_id == 2
    save(tmp_path / "a", tokenizer_config_json={"pad_token": "<s>"})
    assert jd.load_tokenizer(tmp_path / "a").pad_id == 1
    (save(tmp_path / "b", tokenizer_config_json={"pad_token": "</s>"}) / "x.model").write_bytes(
        model
    )
    assert jd.load_tokenizer(tmp_path / "b").pad_id == 2
    assert jd.load_tokenizer(Plain()).pad_id is None
    assert jd.load_tokenizer(type("Padded", (Plain,), {"pad_id": 7})()).pad_id == 7


@pytest.mark.parametrize("kind", ["json", "model"])
@pytest.mark.parametrize("eos", [None, "none"])
def test_a_folder_without_a_config_has_its_manifests_eos_or_none(tmp_path, model, kind, eos):
    ours = jd.load_tokenizer(made(kind, tmp_path / "t", model))
    listed = jd.prepare([{"text": "a b"}], tmp_path / "out", ours, eos=eos)
    listed["tokenizer"]["files"].remove("tokenizer_config.json")
    amend_manifest(tmp_path / "out", tokenizer=listed["tokenizer"])
    (tmp_path / "out/tokenizer_config.json").unlink()
    kept = jd.load_tokenizer(tmp_path / "out")
    assert kept.eos_id == (None if eos else ours.token_id("<|end|>"))
    assert kept.named_tokens.get("eos_token") == (None if eos else "<|end|>")


def test_a_folder_keeps_no_code(tmp_path):
    jd.prepare([{"text": "a"}], tmp_path, Plain(), eos="none")
    with pytest.raises(jd.DataError, match="Plain, which is code.*Pass that object"):
        jd.load_tokenizer(tmp_path)
    assert jd.load_tokenizer(Plain()).decode(list(jd.Corpus(tmp_path))) == "a"


def test_a_repeated_piece_takes_no_other_id(tmp_path):
    save(tmp_path, vocab_txt="\n".join([*PIECES, "the"]))
    ours = jd.load_tokenizer(tmp_path, lowercase=True)
    assert ours.encode_template(f"[CLS]the {LITERAL}fox[PAD]").tolist() == [2, 12, 6, 0]


class Plain:
    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()


def test_an_objects_optional_attributes_are_read():
    class Rich(Plain):
        chat_template, eos_token = "A", "<end>"

        def vocab_size(self):
            return 300

        def eos_id(self):
            return 2

        def bos_id(self):
            return -1

        def special_tokens(self):
            return {"<go>": 299, "pad": 0}

        def encode(self, text, add_special_tokens=True):
            return [1] * add_special_tokens + super().encode(text)

    with warnings.catch_warnings(action="error"):
        ours = jd.load_tokenizer(Rich())
    assert (ours.vocab_size, ours.eos_id, ours.bos_id, ours.adds_bos) == (300, 2, 1, True)
    assert ours.encode_template("<go>pad<end>").tolist() == [299, *b"pad", 2]
    assert (ours.chat_templates, ours.named_tokens) == ({"default": "A"}, {"eos_token": "<end>"})


@pytest.mark.parametrize(("before", "after"), [([1], []), ([], [2]), ([1], [2]), ([1, 3], [2])])
def test_what_an_object_adds_is_taken_off(before, after):
    class Adding(Plain):
        def encode(self, text):
            return before + super().encode(text) + after

    ours = jd.load_tokenizer(Adding())
    assert ours.encode("\1a\2").tolist() == [1, 97, 2]
    assert ours.adds_bos == bool(before)
    assert (ours.bos_id, ours.eos_id) == (1 if before else None, 2 if after else None)


@pytest.mark.parametrize("known", [{}, {"12": 5}, {"cat": 5}])
def test_unknown_words_are_not_taken_for_added_tokens(known):
    class Words(Plain):
        eos_id = 0

        def encode(self, text):
            return [known.get(word, 0) for word in text.split(" ")]

    class Digits(Plain):
        def encode(self, text):
            return [int(digit) for digit in text]

    with warnings.catch_warnings(action="error"):
        assert jd.load_tokenizer(Words()).encode("x y").tolist() == [0, 0]
        assert jd.load_tokenizer(Digits()).encode("12").tolist() == [1, 2]


def subwords(folder):
    save(folder, codes_txt="#version: 0.2\na b</w>\n", words_txt="ab 5\na 4\nb 3\na@@ 2\n")
    return jd.load_tokenizer(folder / "codes.txt", vocab=folder / "words.txt")


class Letters:
    def __init__(self):
        self.special_tokens = {"<s>": 300}

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()


@pytest.mark.parametrize("kind", ["json", "model", "word_piece", "tiktoken", "subwords", "own"])
def test_one_text_and_many_give_the_same_ids(tmp_path, model, kind):
    ranks = {bytes([i]): i for i in range(256)}
    (tmp_path / "a.model").write_bytes(model)
    tokenizer = jd.load_tokenizer(
        {
            "json": save(tmp_path / "json", tokenizer_json=like_llama()),
            "model": tmp_path / "a.model",
            "word_piece": save(tmp_path / "bert", vocab_txt="\n".join([*PIECES, "a", "b"])),
            "tiktoken": tiktoken.Encoding(
                "t", pat_str=r"(?s).", mergeable_ranks=ranks, special_tokens={"<s>": 300}
            ),
            "subwords": subwords(tmp_path / "bpe"),
            "own": Letters(),
        }[kind]
    )
    name, token = max(tokenizer.special_tokens.items(), key=lambda item: item[1])
    texts = [f"a{name}b", f"a {name} b", f"{name}{name}a", "a b"]
    as_text = [tokenizer.encode(text).tolist() for text in texts]
    parsed = [tokenizer.encode_template(text).tolist() for text in texts]
    assert [ids.count(token) for ids in parsed] == [1, 1, 2, 0]
    assert not any(token in ids for ids in as_text)
    assert [ids.tolist() for ids in tokenizer.encode_many(texts)] == as_text
    assert [ids.tolist() for ids in tokenizer.encode_templates(texts)] == parsed
    for choice, wanted in [("text", as_text), ("parse", parsed)]:
        options = {"bos": "none", "eos": "none", "ignore": ["<unk>", "[UNK]", "<UNK>"]}
        corpus = jd.tokenize(texts, tokenizer, special_tokens=choice, **options)
        assert all_documents(corpus) == wanted


def test_a_name_that_touches_a_word_is_its_token_with_bpe_codes(tmp_path):
    tokenizer = subwords(tmp_path)
    assert tokenizer.pieces(tokenizer.encode_template("a[MASK]b")) == ["a", "[MASK]", "b"]
    roles = {"user": ("<GO>a ", "[CLS]"), "assistant": ("", " b<EOS>")}
    chat = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "a"}]
    corpus = jd.tokenize([{"messages": chat}], tokenizer, task="chat", roles=roles)
    assert tokenizer.pieces(corpus[:]) == ["<GO>", "a", "ab", "[CLS]", "a", "b", "<EOS>"]


def test_a_kept_tokenizer_that_is_damaged_is_named(tmp_path):
    jd.prepare([{"text": "ab"}], tmp_path / "out", subwords(tmp_path / "bpe"))
    amend_manifest(
        tmp_path / "out", tokenizer=jd.Corpus(tmp_path / "out").tokenizer | {"files": []}
    )
    with pytest.raises(jd.DataError, match="out is damaged.*subwords.json.*Restore"):
        jd.load_tokenizer(jd.Corpus(tmp_path / "out"))
