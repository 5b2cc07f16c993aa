"""A record's conversation, in the one form that chat templates take."""

import json
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from jaxlm_data.text.fields import Fields, field
from jaxlm_data.text.inputs import BadRecord, Record

Message = dict[str, Any]  # JSON

OPTIONAL = ("tools", "documents", "chat_template_kwargs", "system", "functions")  # beside the turns
REASONING = ("reasoning_content", "thinking", "reasoning")
BEYOND_TEXT = ("tool_calls", "function_call", *REASONING)  # what else a turn may say
SHAREGPT_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard"], "assistant"),
}


class Conversation(NamedTuple):
    messages: list[Message]
    weighted: list[bool]  # False for a turn with `weight: 0`
    variables: dict[str, Any]  # for the template: tools, documents and the record's own
    unused: list[str]  # fields beside the turns that are meant for the model, but do not reach it


def read(fields: Fields, record: Record, own_roles: Container[str] = ()) -> Conversation:
    """Joins the turns in the record's fields. With two, the first is a prompt, and is not scored.

    ShareGPT's speakers get the usual names, unless they are among `own_roles`.
    """
    if not isinstance(record, dict):
        raise BadRecord(f"a chat must be an object, but this is {record!r:.40}.")
    turns, weighted = [], []
    for name in fields.names:
        is_renamed = name == "messages" and record.get(name) is None and "conversations" in record
        given = _parsed(name, field(record, "conversations" if is_renamed else name), list)
        if not all(isinstance(turn, dict) for turn in given):
            raise BadRecord(f"each turn in {name!r} must be an object with a role and content.")
        turns += given
        weighted += [_is_weighted(turn) and name == fields.names[-1] for turn in given]
    messages = [_message(turn, own_roles) for turn in turns]
    is_sharegpt = turns and "role" not in turns[0]
    if is_sharegpt and record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": record["system"]})
        weighted.insert(0, True)
    variables: dict[str, Any] = {}
    if record.get("chat_template_kwargs"):
        variables |= _parsed("chat_template_kwargs", record["chat_template_kwargs"], dict)
    for name in ("tools", "documents"):
        if record.get(name) not in (None, ""):
            variables[name] = _parsed(name, record[name], list)
    unused = []
    if record.get("system") and not any(message["role"] == "system" for message in messages):
        unused.append("system")
    if record.get("functions") and "tools" not in variables:
        unused.append("functions")
    return Conversation(messages, weighted, variables, unused)


def _parsed(name: str, value: object, kind: type) -> Any:
    """Tables often keep a nested value as a string of JSON."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise BadRecord(f"{name!r} must be a {kind.__name__}, but is {value!r:.40}.")
    return parsed


def _is_weighted(turn: Message) -> bool:
    weight = turn.get("weight")
    if weight not in (None, 0, 1):
        raise BadRecord(f"a turn's weight must be 0 or 1, but is {weight!r:.40}.")
    return weight != 0


def _message(turn: Message, own_roles: Container[str]) -> Message:
    """As in transformers, a null is no value, and reasoning goes by all of its names."""
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message and "from" in message:
        _rename_sharegpt(message, own_roles)
    if not isinstance(message.get("role"), str):
        raise BadRecord(
            f"a turn needs 'role' and 'content', or 'from' and 'value', but one is {turn!r:.60}."
        )
    if message.get("tool_calls"):
        message["tool_calls"] = _parsed("tool_calls", message["tool_calls"], list)
    for key in REASONING:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    if "content" not in message and not any(map(message.get, BEYOND_TEXT)):
        raise BadRecord(f"a turn has no 'content': {turn!r:.60}.")
    return message


def _rename_sharegpt(message: Message, own_roles: Container[str]) -> None:
    role = message["role"] = str(message.pop("from"))
    if "value" in message:
        message["content"] = message.pop("value")
    if role in own_roles:
        return
    message["role"] = SHAREGPT_ROLES.get(role, role)
    if role == "function_call":
        value = message.get("content")
        is_list = isinstance(value, list) or str(value).lstrip().startswith("[")
        calls = _parsed(role, value, list) if is_list else [_parsed(role, value, dict)]
        tool_calls = [{"type": "function", "function": call} for call in calls]
        message.update(role="assistant", content="", tool_calls=tool_calls)


def text_parts(message: Message) -> list[str] | None:
    """Returns the texts of content that is a list of parts. A tool may also answer with data."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return None
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return [part["text"] for part in content]
    if message["role"] in ("tool", "ipython"):
        return None
    raise BadRecord(
        f"content must be text, or a list of parts of the type 'text', but is {content!r:.60}."
    )


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


def content_as_text(message: Message) -> object:
    parts = text_parts(message)
    return message.get("content") if parts is None else "".join(parts)


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns some JSON with each string in it changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(str(key)): with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_strings(item, change) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise BadRecord(f"a chat may hold only what JSON can, but it has a {type(value).__name__}.")
