"""Each data set's way of writing calls gives the text that the usual form gives."""

import json
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import all_documents
from tests.text.chat.test_templates import SIMPLE, Marks, shown
from tests.text.templates import chat, said


def template_with(call, calls="m.tool_calls"):
    loop = f"{{% if 'tool_calls' in m %}}{{% for c in {calls} %}}{call}{{% endfor %}}{{% endif %}};"
    return "{{ tools | tojson if tools }}" + SIMPLE.replace(";", loop)


USUAL_CALL = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
USUAL = template_with(USUAL_CALL)
FUNCTION = {"name": "lamp", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "lamp", "arguments": {"level": 3}}
QUOTED = CALL | {"arguments": '{"level":3}'}
WANTED = f'[{json.dumps(TOOL)}]<user>q;<assistant>[lamp{{"level": 3}};]<tool>on;<assistant>[a;]'


def around(caller, result=None, **more):
    result = result or said("tool", "on", tool_call_id="1", name="lamp")
    turns = [said("user", "q"), caller, result, said("assistant", "a", tool_calls=[], refusal=None)]
    return {"messages": turns} | (more or {"tools": [TOOL]})


def calling(*functions, content=None):
    calls = [{"id": "1", "type": "function", "function": each} for each in functions]
    return said("assistant", content, tool_calls=calls)


def part(kind, value):
    return {"type": kind, "value": value}


@pytest.mark.parametrize(
    "record",
    [
        around(calling(CALL)),
        around(calling(QUOTED)),
        around(calling(CALL | {"arguments": json.dumps(QUOTED["arguments"])})),
        around(said("assistant", "", tool_calls=json.dumps([CALL]))),
        around(
            said("assistant", None, function_call=QUOTED),
            said("function", "on", name="lamp"),
            functions=[FUNCTION],
        ),
        around(
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "on"},
            tools=json.dumps([FUNCTION]),
        ),
        around(
            said("assistant", [part("tool_call", json.dumps(CALL))], loss_weight=1.0),
            said("tool", [part("text", "on")], loss_weight=0.0),
        ),
        around(
            said("tool_call", json.dumps(CALL)),
            said("tool_response", "on"),
            tools=[json.dumps(TOOL)],
        ),
    ],
    ids=["usual", "openai", "quoted twice", "bare", "legacy", "sharegpt", "llamafactory", "swift"],
)
def test_each_way_of_writing_a_call_gives_the_same_text(record):
    assert shown(record, USUAL) == WANTED


def test_the_turns_of_one_answer_are_joined():
    call = said("tool_call", json.dumps(CALL))
    text = '<user>q;<assistant>[So:lamp{"level": 3}lamp{"level": 3};]'
    assert shown([*chat("q", "So:"), call, call], USUAL) == text
    unscored = [*chat("q"), call | {"loss": False}, call, *chat("r", "a")]
    assert shown(unscored, USUAL).endswith("3};<user>r;<assistant>[a;]")
    with pytest.raises(jd.DataError, match="Flag all or none"):
        shown([*chat("q", "So:"), call | {"loss": False}], USUAL)
    flagged = [*chat("q"), said("assistant", "So:", loss=False), call | {"loss": False}]
    assert shown([*flagged, *chat("r", "a")], USUAL).endswith("3};<user>r;<assistant>[a;]")


def test_other_names_of_roles_and_parts_are_translated():
    thinking = SIMPLE.replace("{{ m.content", "{{ m.reasoning_content }}|{{ m.content")
    answer = said("model", [part("reasoning", "Hm"), {"type": "output_text", "text": "a"}])
    turns = [said("developer", "d"), said("human", [part("text", "q")]), answer]
    assert shown(turns, thinking) == "<system>|d;<user>|q;<assistant>[Hm|a;]"
    knowing = thinking.replace(";", "{{ '!' if m.role in ['developer', 'model'] }};")
    assert shown(turns, knowing) == "<developer>|d!;<user>|q;<assistant>[Hm|a;]"


VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\é{'),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.parametrize(
    "source",
    [
        USUAL,
        template_with("{{ c.function.name + c.function.arguments }}"),
        template_with("{{ c.function.name }}{{ c.function.arguments }}"),
        template_with("{{ c.name }}{{ c.arguments | tojson }}"),
        template_with(USUAL_CALL, "m.tool_calls if m.content is none").replace(
            "{{ m.content }}", "{{ m.content or '' }}"
        ),
    ],
    ids=["object", "joins strings", "prints", "no wrapper", "wants no content"],
)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(arguments=st.dictionaries(st.sampled_from("xy"), VALUES))
def test_arguments_are_written_as_json_once_whatever_the_template_takes(source, arguments):
    text = json.dumps(arguments, ensure_ascii=False)
    for form in (arguments, text):
        turns = [said("user", "q"), calling({"name": "lamp", "arguments": form})]
        assert shown(turns, source) == f"<user>q;<assistant>[lamp{text};]"


def test_a_name_that_json_escapes_in_the_arguments_stays_text():
    turns = [said("user", "q"), calling({"name": "f", "arguments": '{"x": "\\u003ctool>"}'})]
    assert 258 not in jd.tokenize([{"messages": turns}], Marks(), task="chat", template=USUAL)[:]


@pytest.mark.parametrize(
    ("caller", "source", "cause"),
    [
        (calling(CALL, content="I will call lamp."), SIMPLE, "leaves out a tool call"),
        (calling(CALL), template_with("{{ c.function.name }}"), "or its arguments"),
        (calling(CALL, CALL), template_with(USUAL_CALL, "m.tool_calls[:1]"), "all but one"),
    ],
)
def test_a_template_that_would_drop_a_call_is_refused(caller, source, cause):
    turns = [said("user", "q"), caller]
    with pytest.raises(jd.DataError, match=f"{cause}.*Give a template= that writes every call"):
        shown(turns, source)
    assert shown(turns, USUAL).count('lamp{"level": 3}') == len(caller["tool_calls"])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ({"name": "f", "arguments": "{level: 3"}, "must be JSON"),
        ({"name": "f", "parameters": {"level": 3}}, "needs a 'name' and 'arguments'"),
        ({"arguments": {}}, "needs a 'name'"),
    ],
)
def test_a_call_that_cannot_be_understood_is_refused(function, cause):
    with pytest.raises(jd.DataError, match=cause):
        shown([said("user", "q"), calling(function)], USUAL)


def test_nulls_that_a_table_adds_are_dropped_and_those_of_json_are_kept(tmp_path):
    def record(arguments):
        tool = {"name": "f", "parameters": {"properties": {key: {"a": 1} for key in arguments}}}
        turns = [said("user", "q"), calling({"name": "f", "arguments": arguments})]
        return {"messages": turns, "tools": [tool]}

    def prepared(inputs):
        jd.prepare(inputs, tmp_path / "out", "bytes", task="chat", template=USUAL, overwrite=True)
        return [bytes(ids).decode() for ids in all_documents(jd.Corpus(tmp_path / "out"))]

    records = [record({"x": {"deep": 1}}), record({"y": 2}), record({"x": {"other": 3}})]
    table, wanted = pa.Table.from_pylist(records), prepared(records)
    assert not any(re.search("null|None", text) for text in wanted)
    pq.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    dataset = datasets.Dataset(table)
    for inputs in (
        tmp_path / "a.parquet",
        tmp_path / "a.arrow",
        dataset,
        dataset.to_iterable_dataset(),
    ):
        assert prepared(inputs) == wanted

    real = record({"x": None})
    pq.write_table(pa.table({"messages": [json.dumps(real["messages"])]}), tmp_path / "a.parquet")
    for inputs in ([real], tmp_path / "a.parquet"):
        assert prepared(inputs)[0].endswith('f{"x": null};')
