"""Prompts for generation, plain text through a template, and the extents of `train_on`."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.helpers import all_documents, hub_tokenizer, with_transformers
from tests.text.chat.test_templates import CHATML, SIMPLE, SMOL, shown
from tests.text.templates import CALL, RECORDS, TEMPLATES, TOOLS, chat, marked, said, stock
from tests.text.tokenizers.test_against_their_libraries import like_llama, save

ROLES = {role: (f"<{role}>", ";") for role in ("system", "user", "assistant")}
each_way = pytest.mark.parametrize(
    "way", [{"template": SIMPLE}, {"template": None, "roles": ROLES}], ids=["template", "roles"]
)
GO_ON = {"continue_final_message": True}

REFERENCE = """
import json, sys, transformers
names, templates, records = map(json.loads, sys.argv[1:])

def ids(tokenizer, template, messages, tools=None, chat_template_kwargs={}):
    is_open = "continue_final_message" in chat_template_kwargs
    return tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=template, add_generation_prompt=not is_open,
        return_dict=False, **chat_template_kwargs,
    )

print(json.dumps([
    [[ids(tokenizer, t, **r) for r in records] for t in templates if t or tokenizer.chat_template]
    for tokenizer in map(transformers.AutoTokenizer.from_pretrained, names)
]))
"""


def texts(records, **options):
    corpus = jd.tokenize(records, "bytes", task="prompt", **options)
    return [bytes(ids).decode() for ids in all_documents(corpus)]


def test_ids_are_those_of_transformers():
    records = [record | {"messages": record["messages"][:-1]} for record in RECORDS]
    records += [
        {"messages": chat("Hi"), "chat_template_kwargs": {"enable_thinking": False}},
        *({"messages": chat("Hi", start), "chat_template_kwargs": GO_ON} for start in ("Oh", "A ")),
    ]
    names = [SMOL, "openai-community/gpt2", "FacebookAI/xlm-roberta-base"]
    tokenizers, templates = list(map(hub_tokenizer, names)), [*map(stock, TEMPLATES), None]
    given = map(json.dumps, [names, templates, records])
    reference = json.loads(with_transformers(REFERENCE, *given))
    assert list(map(len, reference)) == [len(templates), *[len(TEMPLATES)] * 2]
    for tokenizer, by_template in zip(tokenizers, reference, strict=True):
        for template, wanted in zip(templates, by_template, strict=False):
            ignore = None if template == CHATML else ["tools", "tool_calls", "reasoning"]
            ours = jd.tokenize(records, tokenizer, task="prompt", template=template, ignore=ignore)
            assert all_documents(ours) == wanted, template


def test_a_jobs_variables_reach_the_header():
    off = {"enable_thinking": False}
    (text,) = texts(["q"], template=CHATML, template_variables=off)
    assert text.endswith("q<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


@each_way
@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "q", "system": "s", "label": False}, {}),
        ({"prompt": [said("system", "s"), *chat("q")], "reward_model": {"truth": "4"}}, {}),
        ({"prompt": json.dumps(chat("q")), "system": "s"}, {}),
        ({"messages": chat("q"), "system": "s", "prompt": None}, {}),
        ({"conversations": [{"from": "human", "value": "q"}], "system": "s"}, {}),
        ({"question": "q", "answer": "4", "system": "s"}, {"field": "question"}),
        ({"a": {"b": "q"}, "system": "s"}, {"prompt": "{a.b}"}),
    ],
)
def test_the_forms_of_data_sets(record, options, way):
    assert texts([record], **options, **way) == ["<system>s;<user>q;<assistant>"]


@each_way
def test_a_field_in_the_format_is_not_also_a_turn(way):
    record = {"system": "s", "q": "q"}
    assert texts([record], prompt="{system} {q}", **way) == ["<user>s q;<assistant>"]


def test_plain_text_stays_as_it_is_and_must_hold_its_context():
    assert texts(["def f():\n  ", "", {"prompt": "a"}]) == ["def f():\n  ", "", "a"]
    record = {"prompt": "q", "system": "s"}
    with pytest.raises(jd.DataError, match=r"'system' would not reach.*'\{system\} \{prompt\}'"):
        texts([record])
    assert texts([record], prompt="{system} {prompt}") == ["s q"]


def test_there_is_one_bos_and_no_eos_and_the_mask_is_the_attention_mask(tmp_path):
    adding = {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]}
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    spec = like_llama() | {"post_processor": adding}
    tokenizer = jd.load_tokenizer(save(tmp_path, tokenizer_json=spec, tokenizer_config_json=config))
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    bare = {"user": ("", ""), "assistant": (" ", "</s>")}
    for way in ({}, {"template": template}, {"roles": bare}):
        corpus = jd.tokenize(["ab"], tokenizer, task="prompt", **way)
        row = jd.Examples(corpus, 5, targets=False, pad="left", pad_id=2)[0]
        assert row["tokens"].tolist() == [2, 2, 1, 14, 5]
        assert row["mask"].tolist() == [0, 0, 1, 1, 1]


@each_way
def test_an_answer_never_ends_a_prompt_unasked(way):
    records = [{"messages": chat("q", "a", "r", "gold")}, {"messages": chat("q")}]
    with pytest.raises(jd.DataError, match=r"1: .*ends in an answer.*\['last_answer'\].*continue_"):
        texts(records, **way)
    with pytest.raises(jd.DataError, match="ends in an answer"):
        texts([{"conversations": [{"from": "gpt", "value": "gold"}]}], **way)
    asked, second = "<user>q;<assistant>a;<user>r;<assistant>", "<user>q;<assistant>"
    assert texts(records, ignore="last_answer", **way) == [asked, second]
    options = {"ignore": "last_answer", "keep": "messages.-1.content"} | way
    corpus = jd.tokenize(records[:1], "bytes", task="prompt", **options)
    assert list(corpus.metadata("messages.-1.content")) == ["gold"]
    with pytest.raises(jd.DataError, match='2: .*ends in no answer.*keep="messages" '):
        texts(records, **options)
    whole = jd.tokenize(records, "bytes", task="prompt", **options | {"keep": "messages"})
    assert list(whole.metadata("messages")) == [record["messages"] for record in records]
    going_on = [records[0] | {"chat_template_kwargs": GO_ON}]
    assert texts(going_on, **way) == [asked + "gold"]
    with pytest.raises(jd.DataError, match="ends in an answer"):
        texts(going_on, ignore="continue_final_message", **way)
    assert texts(going_on, ignore=["continue_final_message", "last_answer"], **way) == [asked]
    if way["template"]:
        assert texts(records, template_variables=GO_ON, **way) == [asked + "gold", second]


def test_an_ignored_variable_of_a_record_does_not_reach_the_template():
    records = [{"prompt": "q", "chat_template_kwargs": {"hint": "gold"}}]
    template = "{{ hint }}" + SIMPLE
    assert texts(records, template=template) == ["gold<user>q;<assistant>"]
    assert texts(records, template=template, ignore="hint") == ["<user>q;<assistant>"]


@each_way
def test_context_beside_a_question_in_text_goes_into_the_format(way):
    record, options = {"question": "Who?", "context": "Bob."}, {"field": "question"} | way
    for task, field in [("prompt", ""), ("completion", ",a"), ("preference", ",a,b")]:
        given = options | {"task": task, "field": f"question{field}"}
        records = [record | {"a": "A", "b": "B"}]
        with pytest.raises(jd.DataError, match=r"prompt=.*'\{context\} \{question\}'"):
            jd.tokenize(records, "bytes", **given)
        made = jd.tokenize(records, "bytes", prompt="{context} {question}", **given)
        ids = (made[0] if task == "preference" else made)[:26]
        assert bytes(ids.tolist()) == b"<user>Bob. Who?;<assistant"
    with pytest.raises(jd.DataError, match="put it in the turns"):
        texts([record | {"question": chat("Who?")}], **options)


@pytest.mark.parametrize("task", ["prompt", "completion", "preference"])
def test_documents_beside_plain_text_are_refused(task):
    record = {"prompt": "Who?", "completion": "a", "chosen": "a", "rejected": "b"}
    records = [record | {"documents": [{"text": "Bob did."}]}]
    with pytest.raises(jd.DataError, match=r"'documents' would not reach.*\['documents'\]"):
        jd.tokenize(records, "bytes", task=task)
    made = jd.tokenize(records, "bytes", task=task, ignore="documents")
    assert (made[0] if task == "preference" else made)[:4].tolist() == list(b"Who?")


def test_a_field_that_the_format_would_leave_unread_is_refused():
    records = [{"q": "Who?", "hint": "Bob."}]
    with pytest.raises(ValueError, match="'hint' would not be read.*leave field= out"):
        texts(records, prompt="{q}", field="hint")
    assert texts(records, prompt="{q}") == ["Who?"]
    assert texts(records, prompt="{hint} {q}", field="hint") == ["Bob. Who?"]


def test_a_first_record_that_is_null_does_not_choose_the_field():
    records = [{"messages": None}, {"messages": chat("q")}]
    assert texts(records, template=SIMPLE, skip_bad=True) == ["", "<user>q;<assistant>"]


@each_way
def test_an_extent_that_would_score_nothing_says_why(way):
    options = {"task": "completion", "eos": "none", "train_on": "last"} | way
    with pytest.raises(jd.DataError, match="is a prompt's.*Put the answer in the completion"):
        shown({"prompt": chat("q", "a"), "completion": chat("z")}, **options)
    moved = {"prompt": chat("q"), "completion": [said("assistant", "a")]}
    assert shown(moved, **options) == "<user>q;<assistant>[a;]"
    flagged = moved | {"completion": [said("assistant", "a", weight=0)]}
    with pytest.raises(jd.DataError, match="is flagged.*remove its flag"):
        shown(flagged, **options)
    with pytest.raises(jd.DataError, match=r"No chat has a turn of \['assistant'\]"):
        shown(moved | {"completion": chat("z")}, **options)


def test_what_cannot_be_a_prompt_is_refused():
    caller = {"messages": [*chat("q"), said("assistant", "", tool_calls=[CALL])]}
    with pytest.raises(jd.DataError, match="ends in a tool call"):
        texts([caller], template=CHATML, template_variables=GO_ON)
    both = {"prompt": "p", "messages": chat("q")}
    with pytest.raises(jd.DataError, match="both 'prompt' and 'messages'.*field="):
        texts([both], template=SIMPLE)
    assert texts([both], template=SIMPLE, field="messages") == ["<user>q;<assistant>"]
    with pytest.raises(jd.DataError, match="must be JSON"):
        texts([{"prompt": repr(chat("q"))}], template=SIMPLE)
    with pytest.raises(jd.DataError, match="leaves out the tools"):
        texts([{"prompt": "q", "tools": TOOLS}], template=SIMPLE)
    with pytest.raises(jd.DataError, match="leaves out the text of turn 1"):
        template = SIMPLE.replace("in messages", "in messages if m.role != 'system'")
        texts([{"prompt": "q", "system": "be brief"}], template=template)
    for name, value in [("eos", 256), ("train_on", "all")]:
        with pytest.raises(ValueError, match=f"Leave {name}= out"):
            texts(["q"], **{name: value})
    with pytest.raises(ValueError, match="assistant's start"):
        texts(["q"], roles={"user": ("", "")})


@each_way
@pytest.mark.parametrize(
    ("task", "name", "value", "remedy"),
    [
        ("chat", "add_generation_prompt", True, "add_generation_prompt"),
        ("chat", "continue_final_message", True, "continue_final_message"),
        ("chat", "messages", chat("other"), "chat_template_kwargs"),
        ("prompt", "add_generation_prompt", False, "add_generation_prompt"),
        ("prompt", "continue_final_message", True, "continue_final_message"),
    ],
)
def test_a_variable_that_would_be_overruled_is_refused(task, name, value, remedy, way):
    def ids(variables, **options):
        messages = chat("q", "a") if task == "chat" else chat("q")
        record = {"messages": messages, "chat_template_kwargs": variables}
        return all_documents(jd.tokenize([record], "bytes", task=task, **way, **options))

    with pytest.raises(jd.DataError, match=rf"has '{name}'.*ignore=\['{remedy}'\]"):
        ids({name: value})
    assert ids({name: value}, ignore=[remedy]) == ids({})
    assert ids({"add_generation_prompt": task == "prompt"}) == ids({})


def test_tools_that_are_given_twice_must_agree():
    record = {"prompt": "q", "tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}}
    assert texts([record], template=CHATML)[0].count("weather") == 1
    with pytest.raises(jd.DataError, match="has 'tools', but the record's own field"):
        texts([record | {"tools": [{"name": "clock"}]}], template=CHATML)


def test_the_command_reads_prompts_from_each_kind_of_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"prompt": [chat("q"), chat("r")], "ability": ["a", "b"]}), "a.parquet")
    (tmp_path / "a.txt").write_text("q\nr\n")
    (tmp_path / "a.tsv").write_text("id\tprompt\n1\tq\n2\tr\n")
    (tmp_path / "lines").write_text('{"prompt": "q"}\n{"prompt": "r"}\n')
    flags = ["--tokenizer", "bytes", "--task", "prompt", "--template", SIMPLE]
    for name in ("a.parquet", "a.txt", "a.tsv", "lines"):
        assert main(["prepare", name, "--out", f"out-{name}", *flags]) == 0
        wanted = [list(f"<user>{text};<assistant>".encode()) for text in "qr"]
        assert all_documents(jd.Corpus(f"out-{name}")) == wanted
    capsys.readouterr()
    assert main(["prepare", "a.txt", "--preview", "1", *flags]) == 0
    assert capsys.readouterr().out.endswith("19 tokens, 0 scored\n  | <user>q;<assistant>\n")


@each_way
def test_a_completion_in_plain_text_goes_through_the_template(way):
    options = {"task": "completion", "eos": "none"} | way
    wanted = "<system>s;<user>q;<assistant>[a;]"
    assert shown({"prompt": "q", "completion": "a", "system": "s"}, **options) == wanted
    assert (
        shown({"prompt": [said("system", "s"), *chat("q")], "completion": "a"}, **options) == wanted
    )
    alpaca = {"instruction": "q", "output": "a", "system": "s"}
    assert shown(alpaca, prompt="{instruction}", field="output", **options) == wanted
    whole = shown({"prompt": "q", "completion": "a"}, train_on="all", **options)
    assert whole == "[<user>q;<assistant>a;]"
    people = json.dumps([{"name": "Ann", "role": "cook"}])
    assert shown({"prompt": "q", "completion": people}, **options).endswith(f"[{people};]")


@each_way
def test_all_and_last(way):
    def scored(messages, train_on):
        return shown(messages, train_on=train_on, eos="none", **way)

    messages = chat("q", "a", "r", "b", "s")
    assert scored(messages, "all") == "[<user>q;<assistant>a;<user>r;<assistant>b;<user>s;]"
    assert scored(messages, "last") == "<user>q;<assistant>a;<user>r;<assistant>[b;]<user>s;"
    messages[1]["weight"] = 0
    assert scored(messages[:4], ["all"]) == "[<user>q;]<assistant>a;[<user>r;<assistant>b;]"
    with pytest.raises(jd.DataError, match="nothing would be scored"):
        scored(chat("q"), "last")
    with pytest.raises(ValueError, match="just 'all' or 'last'"):
        scored(messages, ["user", "last"])


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("form", [stock, marked])
def test_all_and_last_change_only_the_mask(name, form):
    messages, variables = chat("q", "a", "r", "b"), {"eos_token": "."}
    options = {"template_variables": variables} if "eos_token" in stock(name) else {}
    usual = shown(messages, form(name), **options)
    whole = shown(messages, form(name), train_on="all", **options)
    assert whole[0] + whole[-1] == "[]"
    assert whole.translate({91: "", 93: ""}) == usual.translate({91: "", 93: ""})
    flagged = [*messages[:1], messages[1] | {"weight": 0}, *messages[2:]]
    last = shown(messages, form(name), train_on="last", **options)
    assert last == shown(flagged, form(name), **options) != usual


def test_a_whole_chat_still_gets_the_end_that_its_template_lacks():
    template = SIMPLE.replace(";", "")
    assert shown(chat("q", "a"), template, train_on="all") == "[<user>q<assistant>a<EOS>]"


def test_the_command_takes_all_and_last(tmp_path, capsys):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat("q", "a", "r", "b")}))
    flags = ["--tokenizer", "bytes", "--task", "chat", "--template", SIMPLE, "--preview", "1"]
    for extent, count in [("all", 42), ("last", 2)]:
        assert main(["prepare", str(path), *flags, "--train-on", extent]) == 0
        assert f"42 tokens, {count} scored" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["prompt", "text"])
def test_a_corpus_knows_whether_it_holds_prompts(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records, options = [{"q": "Hi"}], {"task": task, "field": "q"}
    in_memory = jd.tokenize(records, "bytes", ignore="tokenizer", **options)
    jd.prepare(records, "prepared", "bytes", **options)
    jd.prepare(records, "text", "bytes", field="q")
    jd.write(in_memory, "written", "hdf5")
    assert main(["convert", "prepared", "converted", "--to", "array_record"]) == 0
    folders = ["prepared", "written", "converted", "prepared/*.h5", ["prepared", "written"]]
    for corpus in [in_memory, *(jd.Corpus(each, ignore="tokenizer") for each in folders)]:
        for each in (corpus, pickle.loads(pickle.dumps(corpus))):
            assert each.store.holds_prompts is (task == "prompt")
    np.save("other.npy", np.arange(3, dtype=np.uint16))
    for other in ("text", "other.npy"):
        joined = jd.Corpus(["prepared", other], ignore=["tokenizer", "document_ends"])
        assert not joined.store.holds_prompts
