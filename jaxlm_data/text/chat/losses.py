"""What a template leaves out of a conversation, so that the user can be told."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxlm_data.text.chat.conversation import REASONING, Message, text_parts

_ENOUGH = 48  # characters by which a text is known


def unrendered(
    messages: Sequence[Message], variables: Mapping[str, Any], turns: Sequence[str], text: str
) -> Iterator[str]:
    """Yields a count's name for each thing that is missing. `turns` has each message's output."""
    if not all(shows(text, _name(tool)) for tool in variables.get("tools") or ()):
        yield "unrendered_tools"
    for document in variables.get("documents") or ():
        if isinstance(document, dict) and not shows(text, document.get("text")):
            yield "unrendered_documents"
    for message, turn in zip(messages, turns, strict=True):
        turn = turn or text  # a system turn may be folded into another
        contents: Sequence[object] = text_parts(message) or (message.get("content"),)
        for content in contents:
            if isinstance(content, str):
                reasoning, _, content = content.rpartition("</think>")
                if not shows(turn, reasoning.replace("<think>", "")):
                    yield "unrendered_reasoning"
                if not shows(turn, content):
                    yield "unrendered_content"
            elif not shows(turn, max(_words(content), key=len, default="")):  # a tool's data
                yield "unrendered_content"
        if not all(shows(turn, message.get(name)) for name in REASONING):
            yield "unrendered_reasoning"
        for call in [*(message.get("tool_calls") or ()), message.get("function_call")]:
            if not shows(turn, _name(call)):
                yield "unrendered_tool_calls"


def has_nulls(messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
    """Whether an argument or a parameter is null, as when a table fills in another row's keys."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    named = [_function(call).get("arguments") for call in calls]
    for tool in variables.get("tools") or ():
        if isinstance(parameters := _function(tool).get("parameters"), dict):
            named.append(parameters.get("properties"))
    return any(isinstance(values, dict) and None in values.values() for values in named)


def _function(tool: object) -> dict[str, Any]:
    if not isinstance(tool, dict):
        return {}
    return _function(tool["function"]) if tool.get("function") else tool


def _name(tool: object) -> object:
    return _function(tool).get("name")


def _words(data: object) -> list[str]:
    """Returns the words and digits in some JSON's values, which any way of writing it keeps."""
    if isinstance(data, dict | list):
        items = data.values() if isinstance(data, dict) else data
        return [word for item in items for word in _words(item)]
    return [] if data is None or isinstance(data, bool) else re.findall(r"\w+", str(data))


def shows(turn: str, value: object) -> bool:
    """Templates trim a text, or write it as JSON."""
    if not isinstance(value, str):
        return True
    end = value.strip()[-_ENOUGH:]
    return end in turn or any(json.dumps(end, ensure_ascii=a)[1:-1] in turn for a in (False, True))
