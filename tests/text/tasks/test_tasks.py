"""Special tokens, prompts and ready-made ids."""

import json

import pytest

import jaxlm_data as jd
from tests.helpers import all_documents, hub_tokenizer
from tests.text.templates import CALL, TOOLS, chat, said

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROLES = {"user": ("U:", ";"), "assistant": ("A:", ".")}


@pytest.fixture(scope="module")
def xlm():
    return hub_tokenizer("FacebookAI/xlm-roberta-base")


class Ended:
    """Bytes, and an EOS that has a name."""

    eos_id, special_tokens = 256, {"<EOS>": 256}

    def encode(self, text):
        return list(text.encode())

    decode = str


def both(records, tokenizer="bytes", **options):
    corpus = jd.tokenize(records, tokenizer, **options)
    return corpus[:].tolist(), corpus.read("loss_mask", slice(None)).tolist()


def test_the_bos_is_the_tokenizers_own_unless_one_is_given(xlm):
    hello = [35378, 8999, 2]  # as transformers gives them, after its 0
    assert list(jd.tokenize(["Hello world"], xlm)) == [0, *hello]
    for bos in ("none", None):
        assert list(jd.tokenize(["Hello world"], xlm, bos=bos)) == hello
    for bos in ("auto", "<s>", 0, "0"):
        assert all_documents(jd.tokenize(["Hello world"] * 2, xlm, bos=bos)) == [[0, *hello]] * 2
    assert list(jd.tokenize(["a"], "bytes", bos="auto")) == [97, 256]
    with pytest.raises(ValueError, match="has no token '<bos>'. Give bos=TOKEN"):
        jd.tokenize(["a"], xlm, bos="<bos>")
    tagged = jd.tokenize([{"words": ["a"], "spans": []}], "bytes", task="tags", bos=1)
    assert list(tagged) == [1, 97, 32, 256]
    assert tagged.read("loss_mask", slice(None)).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("start", ["", "<s>"])
def test_no_task_gives_a_document_two_bos(xlm, start):
    text, roles = f"{start}a b", {"user": (start, "?"), "assistant": ("", "")}
    fim = {"task": "fim", "fim_tokens": [5, 6, 7], "fim_rate": 1}
    for record, options in [
        (text, {}),
        *((text, fim | {"seed": seed}) for seed in range(4)),
        ({"input": text, "target": text}, {"task": "pairs"}),
        ({"prompt": text, "completion": "c"}, {"task": "completion"}),
        ({"prompt": text, "chosen": "c", "rejected": "d"}, {"task": "preference"}),
        ({"words": [start or "a", "b"], "spans": []}, {"task": "tags"}),
        ({"messages": chat("q", "a")}, {"task": "chat", "roles": roles}),
    ]:
        made = jd.tokenize([record], xlm, special_tokens="parse", **options)
        for corpus in made if isinstance(made, tuple) else [made]:
            assert corpus[0] == 0 and list(corpus).count(0) == 1, options


def test_whole_documents_get_no_bos(xlm):
    assert list(jd.tokenize([{"input_ids": [5]}], xlm, task="tokens")) == [5]
    for options in ({}, {"bos": "none"}):
        assert list(jd.tokenize(["a"], xlm, function=lambda _: ([5], [1]), **options)) == [5]
    with pytest.raises(ValueError, match="Add the BOS there"):
        jd.tokenize(["a"], xlm, function=lambda _: ([5], [1]), bos=0)
    assert list(jd.tokenize(["a"], xlm, function=lambda _: ([0, 5], [0, 1]))) == [0, 5]


def test_no_later_part_gains_or_loses_a_space(xlm):
    def completion(prompt, answer):
        return both([{"prompt": prompt, "completion": answer}], xlm, task="completion", bos="auto")

    assert completion("Answer:", "Four") == ([0, 130373, 12, 27591, 474, 2], [0, 0, 0, 1, 1, 1])
    spaced = [0, *xlm.encode("Answer: Four"), 2], [0, 0, 0, 1, 1]
    assert completion("Answer: ", "Four") == completion("Answer:", " Four") == spaced
    roles = {"user": ("<s>Q:", "?"), "assistant": ("A:", "</s>")}
    tokens, mask = both([{"messages": chat("why", "so")}], xlm, task="chat", roles=roles)
    assert tokens == [0, *xlm.encode("Q:why?A:so"), 2]
    assert xlm.pieces([token for token, bit in zip(tokens, mask, strict=True) if bit]) == [
        "so",
        "</s>",
    ]


def test_a_chat_has_no_second_eos():
    roles = {role: (f"<|im_start|>{role}\n", "<|im_end|>\n") for role in ("user", "assistant")}
    tokenizer = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens, mask = both([{"messages": chat("Hi", "Hello")}], tokenizer, task="chat", roles=roles)
    assert tokens == [1, 4093, 198, 26843, 2, 198, 1, 520, 9531, 198, 19556, 2, 198]
    assert mask == [0] * 10 + [1] * 3


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": [said("assistant", "", tool_calls=[CALL])]}, "tool_calls"),
        ({"messages": [said("assistant", "a", reasoning="b")]}, "reasoning_content|thinking"),
        ({"messages": chat("q", "a"), "tools": TOOLS}, "tools"),
    ],
)
def test_roles_refuse_what_they_cannot_render(record, name):
    with pytest.raises(jd.DataError, match=f"it has '({name})', which roles= cannot render"):
        both([record], task="chat", roles=ROLES)
    if name != "tool_calls":
        tokens, _ = both([record], task="chat", roles=ROLES, ignore=name.partition("|")[0])
        assert bytes(tokens[:-1]) in (b"A:a.", b"U:q;A:a.")


def test_roles_take_sharegpt_parts_and_weights():
    turns = [{"from": "human", "value": [{"type": "text", "text": "q"}]}]
    turns += [{"from": "gpt", "value": "a", "weight": 0}, {"from": "gpt", "value": "b"}]
    wanted = [*b"U:q;A:a.A:b.", 256], [0] * 10 + [1] * 3
    assert both([{"conversations": turns}], task="chat", roles=ROLES) == wanted
    own = dict(zip(["human", "gpt"], ROLES.values(), strict=True))
    assert both([{"messages": turns}], task="chat", roles=own, train_on=["gpt"]) == wanted


def test_special_names_stay_text_or_are_parsed():
    tokenizer = hub_tokenizer("openai-community/gpt2")
    kept = jd.tokenize(["One<|endoftext|>Two"], tokenizer, special_tokens="text")
    assert len(kept) == 10 and list(kept).count(50256) == 1
    parsed = jd.tokenize(["One<|endoftext|>Two"], tokenizer, special_tokens="parse")
    assert list(parsed) == [3198, 50256, 7571, 50256]
    ended = jd.tokenize(["One<|endoftext|>", "Two"], tokenizer, special_tokens="parse")
    assert list(ended) == list(parsed)


@pytest.mark.parametrize("shard", [None, (0, 2), (1, 2)])
def test_names_in_most_records_are_refused_before_any_shard(tmp_path, shard):
    def prepare(plain, named, **options):
        (tmp_path / "a.txt").write_text("one two\n" * plain + "a<EOS>b\n" * named)
        options |= {"documents": "line", "shard_size": 0.02}
        return jd.prepare(tmp_path / "a.txt", tmp_path / "o", Ended(), **options)

    with pytest.raises(jd.DataError, match="Most records.*'<EOS>'.*special_tokens=.parse"):
        prepare(2000, 3000, shard=shard)
    assert not (tmp_path / "o").exists()
    assert prepare(3000, 2000)["special_names"] == 2000
    assert prepare(1, 2, special_tokens="parse", overwrite=True)["tokens"] == 8 + 2 * 4


def test_many_unknown_tokens_are_refused_until_they_are_accepted():
    tokenizer = hub_tokenizer("google-bert/bert-base-uncased")
    with pytest.raises(jd.DataError, match=r"67% of the tokens.*ignore=\['\[UNK\]'\]"):
        jd.tokenize(["hello 🙂 🙂"], tokenizer)
    wanted = [101, 7592, 100, 100, 102]
    assert list(jd.tokenize(["hello 🙂 🙂"], tokenizer, ignore=["[UNK]"])) == wanted
    assert list(jd.tokenize(["hello [UNK] [UNK]"], tokenizer, special_tokens="parse")) == wanted


@pytest.mark.parametrize("spaces", [" ", "   "])
def test_a_prompts_last_spaces_go_with_its_answer(spaces):
    tokenizer, prompt = hub_tokenizer("openai-community/gpt2"), f"Answer:{spaces}"
    whole = tokenizer.encode(f"{prompt}Paris").tolist()
    wanted = whole, [0, 0] + [1] * (len(whole) - 2)
    record = {"prompt": prompt, "completion": "Paris", "chosen": "Paris", "rejected": "Rome"}
    assert both([record], tokenizer, task="completion", eos="none") == wanted
    chosen, _ = jd.tokenize([record], tokenizer, task="preference", eos="none")
    assert (list(chosen), chosen.read("loss_mask", slice(None)).tolist()) == wanted
    turns = {"messages": [said("assistant", "Paris")]}
    roles = {"assistant": (prompt, "")}
    assert both([turns], tokenizer, task="chat", roles=roles, eos="none") == wanted


def test_special_tokens_in_a_prompt_are_tokens_and_those_in_its_fields_are_not(xlm):
    record = {"q": "A<E", "r": "OS><EOS>", "a": "<EOS>", "b": "b"}
    options = {"prompt": "<EOS>{q}{r}<EOS>", "special_tokens": "text", "eos": "none"}
    prompt = [256, *b"A<EOS><EOS>", 256]
    assert list(jd.tokenize([record], Ended(), **options)) == prompt
    assert both([record], Ended(), task="completion", field="a", **options)[0] == [
        *prompt,
        *b"<EOS>",
    ]
    _, rejected = jd.tokenize([record], Ended(), task="preference", field="a,b", **options)
    assert list(rejected) == [*prompt, *b"b"]
    inputs, _ = jd.tokenize([record], Ended(), task="pairs", field="a", lowercase=True, **options)
    assert list(inputs) == [256, *b"a<eos><eos>", 256]
    parsed = jd.tokenize([record], Ended(), **options | {"special_tokens": "parse"})
    assert list(parsed) == [256, 65, 256, 256, 256]
    with pytest.raises(jd.DataError, match="U.FDD0, which is not a character"):
        jd.tokenize([record | {"q": "\ufdd0"}], Ended(), **options)
    for task in (
        {},
        {"task": "completion", "field": "b"},
        {"task": "fim", "fim_tokens": [5, 6, 7]},
    ):
        ids = list(jd.tokenize([record], xlm, prompt="<s>{b}<mask>", **task))
        assert (ids.count(0), ids.count(250001), ids.count(2)) == (1, 1, 1)


def test_the_manifest_counts_the_texts_bytes(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffé日\r\n\r\nab\r\n".encode("utf-16-le"))
    assert (
        jd.prepare(tmp_path / "a.txt", tmp_path / "o", "characters", eos="none")["text_bytes"] == 10
    )
    assert jd.write(jd.Corpus(tmp_path / "o"), tmp_path / "whole")["text_bytes"] == 10
    assert "text_bytes" not in jd.write(
        jd.Corpus(tmp_path / "o").subset("0-0.5"), tmp_path / "half"
    )


def test_a_prompt_is_built_from_fields():
    record = {"instruction": "Add", "meta": {"n": 2}, "output": "{4}"}
    options = {"prompt": "{instruction} {{{meta.n}}}:", "eos": "none"}
    assert bytes(list(jd.tokenize([record], "bytes", **options))) == b"Add {2}:"
    wanted = [*b"Add {2}:{4}"], [0] * 8 + [1] * 3
    assert both([record], task="completion", field="output", **options) == wanted
    inputs, targets = jd.tokenize([record], "bytes", task="pairs", field="output", **options)
    assert [*inputs, *targets] == wanted[0]
    with pytest.raises(jd.DataError, match="record 1: there is no field 'input'"):
        jd.tokenize([record], "bytes", prompt="{input}")
    for prompt in ("{}", "{a", "none", "{a!r}"):
        with pytest.raises(ValueError, match="prompt= must name fields"):
            jd.tokenize([record], "bytes", prompt=prompt)


def test_ready_made_ids_keep_their_labels_and_lose_their_padding(tmp_path):
    record = {
        "input_ids": [5, 6, 7, 0],
        "labels": [-100, 6, 7, -100],
        "attention_mask": [1, 1, 1, 0],
    }
    assert both([record], None, task="tokens") == ([5, 6, 7], [0, 1, 1])
    assert both([record], None, field="input_ids", bos=1, eos=2) == (
        [1, 5, 6, 7, 2],
        [0, 0, 1, 1, 1],
    )
    assert both([{"input_ids": [5, 6], "completion_mask": [0, 1]}], task="tokens") == (
        [5, 6],
        [0, 1],
    )
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [70_000, 1]}))
    assert "text_bytes" not in jd.prepare(tmp_path / "a.jsonl", tmp_path / "o", task="tokens")
    corpus = jd.Corpus(tmp_path / "o")
    assert (
        list(corpus) == [70_000, 1] and "loss_mask" not in corpus.columns and not corpus.tokenizer
    )


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"input_ids": [5, 6], "labels": [6, -100]}, "shifted"),
        ({"input_ids": [5, 6]}, "all records or none"),
        ({"input_ids": [5, 999], "labels": [5, 999]}, "outside the vocabulary"),
        ({"input_ids": [5.5], "labels": [5]}, "flat list of integers"),
        ({"input_ids": [5.0], "labels": [5]}, "flat list of integers"),
        ({"input_ids": [[5]], "labels": [5]}, "flat list of integers"),
        ({"input_ids": [None], "labels": [5]}, "flat list of integers"),
        ({"input_ids": ["5"], "labels": [5]}, "flat list of integers"),
        ({"input_ids": [2**32 + 5], "labels": [5]}, "flat list of integers"),
        ({"input_ids": 5, "labels": [5]}, "flat list of integers"),
        ({"input_ids": [5], "loss_mask": [2]}, "a 0 or 1 for each"),
    ],
)
def test_bad_ids_are_refused_or_skipped(second, cause):
    records = [{"input_ids": [5], "labels": [5]}, second]
    with pytest.raises(jd.DataError, match=f"record 2: .*{cause}"):
        both(records, task="tokens")
    assert all_documents(jd.tokenize(records, "bytes", task="tokens", skip_bad=True)) == [[5], []]


def test_errors_name_pythons_arguments_and_leave_file_names_alone(tmp_path):
    (tmp_path / "--field").write_text('{"body": "a"}')
    with pytest.raises(jd.DataError) as caught:
        jd.prepare(tmp_path / "--field", tmp_path / "o", "bytes", format="jsonl")
    assert "/--field:1: there is no field 'text'. Choose field= from ['body']" in str(caught.value)
    assert "skip_bad=True with overwrite=True" in str(caught.value)
    with pytest.raises(TypeError, match="For files, call jd.prepare"):
        jd.tokenize("book.txt", "bytes")
