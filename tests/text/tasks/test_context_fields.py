"""The fields beside a prompt reach the document, or are refused."""

import json
import re

import datasets
import pandas as pd
import pytest

import jaxlm_data as jd
from tests.helpers import all_documents, array_record, example
from tests.text.chat.test_templates import SIMPLE, shown
from tests.text.templates import chat, said

COMPLETION = {"prompt": "Well?", "completion": "Yes"}
TASKS = [
    (COMPLETION, {"task": "completion"}),
    ({"prompt": "Well?", "chosen": "Yes", "rejected": "No"}, {"task": "preference"}),
    ({"chosen": "Well? Yes", "rejected": "Well? No"}, {"task": "preference"}),
    ({"a": "Well?", "b": "Yes"}, {"task": "pairs", "field": "a,b"}),
    ({"a": "Well?"}, {"prompt": "Q: {a}"}),
    ({"a": "Well?"}, {"prompt": "Q: {a}", "task": "fim", "fim_tokens": [1, 2, 3]}),
    ({"messages": chat("Well?", "Yes")}, {"task": "chat", "template": SIMPLE}),
    (
        {"messages": chat("Well?", "Yes")},
        {"task": "chat", "roles": dict.fromkeys(["user", "assistant"], ("", ""))},
    ),
]


def ids(records, **options):
    made = jd.tokenize(records, "bytes", **options)
    return [list(corpus) for corpus in (made if isinstance(made, tuple) else [made])]


@pytest.mark.parametrize(("record", "options"), TASKS)
def test_context_is_refused_unless_it_is_accounted_for(record, options):
    plain = ids([record], **options)
    beside = {
        "history": [["Hi", "Ho"]],
        "question": "Why?",
        "input": "e",
        "Context": "Rain",
        "tools": '[{"name": "f"}]',
    }
    for name, value in beside.items():
        with pytest.raises(jd.DataError, match=re.escape(f"give ignore=['{name}']")):
            ids([record | {name: value}], **options)
        assert ids([record | {name: value}], ignore=name, **options) == plain
    assert ids([record | {"question": "Why?"}], keep="question", **options) == plain
    harmless = {"system": "", "history": [], "input": None, "tools": "[]", "context": float("nan")}
    harmless |= {"question": "Well?", "label": True, "id": 7, "source": "web", "score": 0}
    assert ids([record | harmless], **options) == plain


def test_plain_text_may_have_any_other_fields():
    assert ids([{"text": "a", "question": "Why?", "label": 0}]) == [[97, 256]]
    assert ids([{"text": "a", "label": 0}], prompt="b{text}") == [[98, 97, 256]]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"task": "completion", "field": "q,a"}, b"S QA"),
        ({"task": "completion", "field": "a", "prompt": "<{q}>"}, b"S <Q>A"),
        ({"task": "preference", "field": "q,a,b"}, b"S QA"),
        ({"task": "pairs", "field": "q,a"}, b"S Q"),
    ],
)
def test_the_prompt_that_the_error_spells_adds_the_context(options, wanted):
    records = [{"system": "S", "q": "Q", "a": "A", "b": "B"}]
    with pytest.raises(jd.DataError, match="give prompt= with all the parts") as caught:
        ids(records, **options)
    prompt = re.search("as in '(.*?)'", str(caught.value))[1]
    assert ids(records, **options | {"prompt": prompt})[0] == [*wanted, 256]


def test_the_neighbours_of_a_nested_prompt_count_too():
    records = [{"row": {"system": "S", "q": "Q", "a": "A"}}]
    options = {"task": "completion", "field": "row.q,row.a", "eos": "none"}
    with pytest.raises(jd.DataError, match=re.escape("give ignore=['system']")):
        ids(records, **options)
    assert ids(records, ignore="system", **options) == [[*b"QA"]]
    assert ids(records, prompt="{row.system}{row.q}", **options) == [[*b"SQA"]]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (
            {
                "input": {"messages": chat("q"), "tools": [{"name": "f"}]},
                "preferred_output": [said("assistant", "a")],
                "non_preferred_output": [said("assistant", "b")],
            },
            "input.messages,preferred_output,non_preferred_output",
        ),
        (
            {"messages": chat("q", "a"), "rejected_response": "b", "tools": [{"name": "f"}]},
            "messages,rejected_response",
        ),
        (
            {"prompt": "q", "chosen": "a", "rejected": chat("q", "b"), "tools": [{"name": "f"}]},
            None,
        ),
    ],
    ids=["openai", "swift", "one side repeats the prompt"],
)
def test_both_answers_of_a_preference_get_the_question_and_the_tools(record, field):
    template = "{{ tools[0].function.name if tools }}" + SIMPLE
    sides = ids([record], task="preference", field=field, template=template)
    assert list(map(bytes, sides)) == [b"f<user>q;<assistant>a;", b"f<user>q;<assistant>b;"]


def test_an_answer_that_repeats_the_input_does_not_account_for_it():
    record = {"instruction": "Fix it:", "input": "All is well", "output": "All is well"}
    options = {"task": "completion", "field": "instruction,output", "eos": "none"}
    with pytest.raises(jd.DataError, match="give prompt= with all the parts, as in") as caught:
        ids([record], **options)
    prompt = re.search("as in '(.*?)'", str(caught.value))[1]
    assert ids([record], prompt=prompt, **options) == [[*b"All is well Fix it:All is well"]]


def test_a_system_field_becomes_the_first_turn():
    text = "<system>s;<user>q;<assistant>[a;]"
    assert shown({"messages": chat("q", "a"), "system": "s"}) == text
    assert shown({"messages": [said("system", "s"), *chat("q", "a")], "system": "s"}) == text
    with pytest.raises(jd.DataError, match="'system' would not reach the model"):
        shown({"messages": [said("system", "s"), *chat("q", "a")], "system": "another"})
    record = {"system": "s", "q": "q", "chosen": "a", "rejected": "b"}
    options = {"task": "preference", "template": SIMPLE}
    assert ids([record], prompt="{q}", **options)[0] == [*b"<system>s;<user>q;<assistant>a;"]
    assert ids([record], prompt="{system}{q}", **options)[0] == [*b"<user>sq;<assistant>a;"]


@pytest.mark.parametrize(("name", "value"), [("system", "Be brief."), ("Input", "x"), ("label", 0)])
def test_every_format_shows_the_context(tmp_path, name, value):
    record = COMPLETION | {name: value}
    table = pd.DataFrame([record])
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    table.to_feather(tmp_path / "a.arrow")
    (tmp_path / "a.json").write_text(json.dumps([record]))
    features = {key: v.encode() if isinstance(v, str) else [v] for key, v in record.items()}
    array_record(tmp_path / "a.array_record", [example(**features)])
    for inputs in [*tmp_path.glob("a.*"), [record], datasets.Dataset.from_list([record])]:
        options = {"task": "completion", "overwrite": True}
        with pytest.raises(jd.DataError, match=f"'{name}'"):
            jd.prepare(inputs, tmp_path / "out", "bytes", **options)
        jd.prepare(inputs, tmp_path / "out", "bytes", ignore=name, **options)
        assert list(jd.Corpus(tmp_path / "out")) == [*b"Well?Yes", 256]


@pytest.mark.parametrize("kind", [bool, int])
def test_an_answer_that_kto_marks_as_bad_is_not_taught_unasked(kind):
    records = [{"prompt": "Q", "completion": a, "label": kind(a == "y")} for a in "nny"]
    options = {"task": "completion", "eos": "none"}
    with pytest.raises(jd.DataError, match="record 1: its 'label' is [F0].*name it in keep="):
        ids(records, **options)
    kept = jd.tokenize(records, "bytes", keep="label", **options)
    assert list(kept.select(kept.metadata("label") == 1)) == [*b"Qy"]
    with pytest.raises(jd.DataError, match="would leave out much"):  # it may be a whole class
        ids(records, skip_bad=True, **options)


def test_skip_bad_skips_a_rare_context_but_refuses_a_common_one():
    odd, options = COMPLETION | {"system": "Be brief."}, {"task": "completion", "skip_bad": True}
    corpus = jd.tokenize([COMPLETION, odd, COMPLETION], "bytes", **options)
    assert list(map(len, all_documents(corpus))) == [9, 0, 9]
    with pytest.raises(jd.DataError, match=r"much of the data \(2 of 3.*ignore=\['system'\]"):
        jd.tokenize([COMPLETION, odd, odd], "bytes", **options)
    assert len(jd.tokenize([COMPLETION, odd, odd], "bytes", ignore="system", **options)) == 27


def test_skip_bad_does_not_drop_a_large_minority():
    records = [{"prompt": "p", "completion": "c", "input": "x" * (i % 5 == 0)} for i in range(100)]
    with pytest.raises(jd.DataError, match=r"\(20 of 100.*ignore=\['input'\]"):
        jd.tokenize(records, "bytes", task="completion", skip_bad=True)
    used = jd.tokenize(records, "bytes", task="completion", prompt="{prompt}{input}", skip_bad=True)
    assert used.document_lengths.tolist() == [4, 3, 3, 3, 3] * 20
