"""The roles of turns, and whether a field's value is turns or text.

Tables often keep messages as a string of JSON. Taken for text, such a string would teach a model
JSON, or show it the answer in its prompt. So it becomes turns or is refused, unless the user says
that it is text.
"""

import re
from collections.abc import Collection, Container
from typing import Any

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import spell
from jaxlm_data.io.text import try_json
from jaxlm_data.text.fields import Fields, Prompt, values_in
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured

Message = dict[str, Any]  # JSON


ROLES = frozenset(["system", "user", "assistant", "tool"])
SPEAKERS = {
    **dict.fromkeys(["human", "Human", "User"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "Assistant"], "assistant"),
    "System": "system",
}
CALLERS = ("function_call", "tool_call")  # roles whose content is the JSON of a call
USUAL_ROLES = {
    **SPEAKERS,
    **dict.fromkeys(CALLERS, "assistant"),
    **dict.fromkeys(["observation", "function", "tool_response", "ipython"], "tool"),
    "developer": "system",
}
REASONING = ("reasoning_content", "thinking", "reasoning")
BEYOND_TEXT = ("tool_calls", "function_call", *REASONING)  # what else a turn may say

_JSON_IN_TEXT = "json_in_text"  # what `ignore=` calls a string's being messages or a record
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_USUAL_TURN = re.compile(r"""['"](role|from)['"]: ?['"](system|user|assistant|human|gpt)['"]""")


def role_of(turn: object) -> str:
    """Returns the role of a turn as the record has it, or "" if it is no turn."""
    role = str(turn.get("role") or turn.get("from") or "") if isinstance(turn, dict) else ""
    return SPEAKERS.get(role, role)


def is_answer(role: str) -> bool:
    return USUAL_ROLES.get(role, role) == "assistant"


def scored_roles(train_on: Collection[str]) -> set[str]:
    return {*train_on, *(USUAL_ROLES.get(role, role) for role in train_on if role not in CALLERS)}


def as_turns(value: object, role: str, ignored: Container[str]) -> list[Any]:
    """Returns a prompt's or an answer's turns, as the record has them. A text is one of `role`."""
    value = _unpack(value, ignored)
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list | dict):
        raise BadRecord(
            f"a prompt or an answer must be text or messages, but one is {value!r:.40}."
        )
    return [value] if isinstance(value, dict) else value


def is_messages(value: object, ignored: Container[str]) -> bool:
    """Whether a field's value is meant as messages, and not as text."""
    try:
        return isinstance(_unpack(value, ignored), list | dict)
    except BadRecord:
        return True


def _unpack(value: object, ignored: Container[str]) -> object:
    if not isinstance(value, str) or not _LIST_OF_OBJECTS.match(value) or _JSON_IN_TEXT in ignored:
        return value
    turns = try_json(value)
    if turns is None and _USUAL_TURN.search(value):  # cut short, or as pandas writes a list
        raise BadRecord(
            f"messages in a string must be JSON, but these are {value!r:.60}.{_how_to_keep_text()}"
        )
    has_roles = turns and all(map(role_of, turns))  # as a list of people may have too
    says = has_roles and any(turn.keys() & {"content", "value", *BEYOND_TEXT} for turn in turns)
    return turns if says else value


def refuse_messages(
    fields: Fields, record: Record, prompt: Prompt | None, is_chat: bool = False
) -> None:
    """Raises for messages in a field that is taken as text. In a chat, only `prompt`'s are."""
    in_prompt = prompt.names if prompt else []
    own = [] if is_chat else fields.names[1:] if prompt else fields.names
    for name, value in values_in(record, [*in_prompt, *own]).items():
        if isinstance(value, list) and any(map(role_of, value)):
            as_text = ""
        elif isinstance(value, str) and is_messages(value, fields.ignored):
            as_text = _how_to_keep_text()
        else:
            continue
        if name in in_prompt:
            raise Unhonoured(
                f"the field {name!r} holds messages, but {spell('prompt')} takes text. To use them "
                f"as turns, leave that option out, and name them in {spell('field')}.{as_text}"
            )
        raise Unhonoured(
            f"the field {name!r} holds messages, but the records are read as text. To make a chat "
            f"of each, give {spell('template', 'default')} or another template.{as_text}"
        )


def line_as_record(fields: Fields, record: Record) -> Record:
    """Puts a prompt that is a bare string in its field, unless it is a whole record in JSON."""
    if not isinstance(record, str):
        return record
    text = record.lstrip()
    may_be_object = text.startswith("{") and _JSON_IN_TEXT not in fields.ignored
    if may_be_object and (try_json(text.partition("\n")[0]) or try_json(text)):
        raise Unhonoured(
            "it is an object in JSON, so all its fields would be in the prompt. For a file of "
            f"JSON Lines, give {spell('format', 'jsonl')}, and in Python pass dicts."
            f"{_how_to_keep_text()}"
        )
    return {fields.names[0]: record}


def _how_to_keep_text() -> str:
    return f" If it is meant as text, {how_to_ignore(_JSON_IN_TEXT)}."
