"""What a template leaves out of a conversation, so that the user can be told."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxlm_data.text.chat.conversation import Message, text_parts

_ENOUGH = 48  # characters by which a text is known


def unrendered(
    messages: Sequence[Message], variables: Mapping[str, Any], turns: Sequence[str], text: str
) -> Iterator[str]:
    """Yields a count's name for each thing that is missing. `turns` has each message's output."""
    if not all(_shows(text, _name(tool)) for tool in variables.get("tools") or ()):
        yield "unrendered_tools"
    for document in variables.get("documents") or ():
        if isinstance(document, dict) and not _shows(text, document.get("text")):
            yield "unrendered_documents"
    for message, turn in zip(messages, turns, strict=True):
        turn = turn or text  # a system turn may be folded into another
        contents: Sequence[object] = text_parts(message) or (message.get("content"),)
        for content in contents:
            if isinstance(content, str):
                reasoning, _, content = content.rpartition("</think>")
                if not _shows(turn, reasoning.replace("<think>", "")):
                    yield "unrendered_reasoning"
                if not _shows(turn, content):
                    yield "unrendered_content"
        if not _shows(turn, message.get("reasoning_content")):
            yield "unrendered_reasoning"
        for call in [*(message.get("tool_calls") or ()), message.get("function_call")]:
            if not _shows(turn, _name(call)):
                yield "unrendered_tool_calls"


def _name(tool: object) -> object:
    if not isinstance(tool, dict):
        return None
    return _name(tool["function"]) if tool.get("function") else tool.get("name")


def _shows(turn: str, value: object) -> bool:
    """Templates trim a text, or write it as JSON."""
    if not isinstance(value, str):
        return True
    end = value.strip()[-_ENOUGH:]
    return end in turn or any(json.dumps(end, ensure_ascii=a)[1:-1] in turn for a in (False, True))
