"""Refuses a chat of which the template leaves something out.

A template may trim a text, write it as JSON or take a marker out of it. So a text that cannot be
found counts as lost only if the output stays the same when that text is changed.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from jaxlm_data.ignoring import how_to_ignore
from jaxlm_data.text.chat.answers import Renderer, shows
from jaxlm_data.text.chat.calls import Message
from jaxlm_data.text.chat.conversation import REASONING, text_parts
from jaxlm_data.text.chat.sandbox import Rendering, TemplateFailure
from jaxlm_data.text.context import leaves
from jaxlm_data.text.inputs import Unhonoured

_OTHER_PART = {"type": "text", "text": "1729"}


def check_variables(
    renderer: Renderer, variables: Mapping[str, Any], text: str, settled: Container[str]
) -> None:
    """A template that never reads them is fine if the turns spell them out, as Hermes's do."""
    for name in ("tools", "documents"):
        if not variables.get(name) or name in settled:
            continue
        items = list(map(_function, variables[name]))
        if name in renderer.template.names:
            marks = [item.get("name" if name == "tools" else "text") for item in items]
        else:  # a name alone may be that of a call
            marks = [max(map(str, leaves(item)), key=len, default="") for item in items]
        if not all(shows(text, mark) for mark in marks):
            raise _left_out(f"the {name}", name)


def check_turns(
    renderer: Renderer,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    whole: Rendering,
    ignored: Container[str],
) -> int:
    """Returns how many turns lack their reasoning, as earlier turns do at inference too."""

    def is_lost(number: int) -> bool:
        content: object = messages[number]["content"]
        if isinstance(content, str) or text_parts(messages[number]):
            content = f"1729{content}1729" if isinstance(content, str) else [_OTHER_PART]
        else:
            content = _OTHER_PART if isinstance(content, dict) else [1729]
        changed = list(messages)
        changed[number] = messages[number] | {"content": content}
        try:
            return renderer.render(changed, variables).text == whole.text
        except TemplateFailure:
            return False

    without_reasoning = 0
    for number, message in enumerate(messages):
        turn = whole.turn(number) or whole.text  # a system turn may be folded into another
        role, content, inline = message["role"], message.get("content"), ""
        if isinstance(content, str):
            inline, _, content = content.rpartition("</think>")
            is_shown = shows(turn, content)
        elif (parts := text_parts(message)) is not None:
            is_shown = all(shows(turn, part) for part in parts)
        else:  # a tool's data
            is_shown = shows(turn, max(map(str, leaves(content)), key=len, default=""))
        if not is_shown and role not in ignored and is_lost(number):
            raise _left_out(f"the text of turn {number + 1}, whose role is {role!r}", role)
        if "tool_calls" in message or "function_call" in message:
            _check_calls(renderer, message, turn)
        for text, is_inline in [(inline, True), (message.get("reasoning_content"), False)]:
            if text and not shows(turn, str(text).replace("<think>", "")):
                without_reasoning += 1
                is_settled = role != "assistant" or any(name in ignored for name in REASONING)
                if not is_settled and not renderer.writes_reasoning(is_inline):
                    raise _left_out("the reasoning of every turn", "reasoning")
    return without_reasoning


def _check_calls(renderer: Renderer, message: Message, turn: str) -> None:
    calls = message.get("tool_calls") or [message["function_call"]]
    most = renderer.most_calls if "tool_calls" in message else None
    is_named = all(shows(turn, _function(call).get("name")) for call in calls)
    if not is_named or (most is not None and len(calls) > most):
        which = "a tool call or its arguments"
        if most == 1 < len(calls):
            which = "all but one of a turn's tool calls"
        raise Unhonoured(
            f"the chat template leaves out {which}, so the model would not learn to make it. Give "
            "a --template that writes every call."
        )


def _left_out(what: str, name: str) -> Unhonoured:
    return Unhonoured(
        f"the chat template leaves out {what}. Give a --template that writes that. To do without, "
        f"{how_to_ignore(name)}."
    )


def _function(tool: object) -> dict[str, Any]:
    if not isinstance(tool, dict):
        return {"text": tool}
    return _function(tool["function"]) if tool.get("function") else tool
