"""Tools and their calls: from the ways in which data sets write them, to what a template takes.

Most templates want a call as {"type": "function", "function": {"name", "arguments"}}, with the
arguments as an object. Given OpenAI's string of JSON, they quote it again, and the model learns
that. A few want the string, or no wrapper. No template says which, so each is tried on one call.
"""

import contextlib
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxlm_data.text.inputs import BadRecord

Message = dict[str, Any]  # JSON

_NAMES, _ARGUMENTS = ("first1729", "second1729"), {"key1729": "value1729"}


def parsed(name: str, value: object, *kinds: type) -> Any:
    """Tables often keep a nested value as a string of JSON."""
    try:
        result = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        result = None
    if not isinstance(result, kinds):
        raise BadRecord(f"{name!r} must be a {kinds[0].__name__}, but is {value!r:.40}.")
    return result


def read_tools(name: str, given: object) -> list[Any]:
    """A bare function, as LlamaFactory and OpenAI's `functions` have it, gets its wrapper."""
    tools = [parsed(name, tool, dict) for tool in parsed(name, given, list)]
    return [_wrapped(tool, "type") if _is_bare(tool) else tool for tool in tools]


def _is_bare(tool: dict[str, Any]) -> bool:
    is_coheres = "parameter_definitions" in tool
    is_function = tool.get("type") in (None, "function") and "name" in tool
    return is_function and not tool.get("function") and not is_coheres


def _wrapped(bare: dict[str, Any], *outer: str) -> dict[str, Any]:
    function = {key: value for key, value in bare.items() if key not in outer}
    return {key: bare[key] for key in outer if bare.get(key)} | {
        "type": "function",
        "function": function,
    }


def read_calls(name: str, given: object) -> list[dict[str, Any]]:
    """Takes one call or a list. The arguments stay an object or a string, for `CallForm`."""
    found = parsed(name, given, list, dict)
    return [_call(parsed(name, c, dict)) for c in (found if isinstance(found, list) else [found])]


def _call(given: dict[str, Any]) -> dict[str, Any]:
    call = {key: value for key, value in given.items() if value is not None}
    if "function" not in call:
        call = _wrapped(call, "id", "type")
    function = parsed("function", call["function"], dict)
    has_arguments = function.get("arguments") not in (None, "")
    has_others = any(value for key, value in function.items() if key != "name")
    if not isinstance(function.get("name"), str) or (has_others and not has_arguments):
        raise BadRecord(f"a tool call needs a 'name' and 'arguments', but one is {given!r:.60}.")
    function = function if has_arguments else function | {"arguments": {}}
    return call | {"type": call.get("type", "function"), "function": function}


class CallForm(NamedTuple):
    """How a template takes a turn with calls."""

    no_content: str | None = ""
    is_bare: bool = False
    takes_text: bool = False  # for the arguments

    def adapted(self, message: Message) -> Message:
        calls = []
        for call in message["tool_calls"]:
            arguments = self._arguments(call["function"]["arguments"])
            function = call["function"] | {"arguments": arguments}
            outer = {key: value for key, value in call.items() if key != "function"}
            calls.append(outer | function if self.is_bare else call | {"function": function})
        return message | {"content": message.get("content") or self.no_content, "tool_calls": calls}

    def _arguments(self, given: object) -> object:
        value, text = given, given if isinstance(given, str) else None
        with contextlib.suppress(ValueError, RecursionError):
            while isinstance(value, str):  # public files have some that were quoted twice
                text, value = value, json.loads(value)
        if self.takes_text:
            return json.dumps(value, ensure_ascii=False, default=str) if text is None else text
        if isinstance(value, str):
            raise BadRecord(f"a call's arguments must be JSON, but are {given!r:.60}.")
        return value


def find_call_form(render: Callable[[Message], str]) -> tuple[CallForm, int | None]:
    """Takes a function that renders an answer, or gives "" if the template fails on it.

    Also returns how many calls of one turn the template writes whole, or None if no limit shows.
    """
    forms = itertools.starmap(CallForm, itertools.product(("", None), (False, True), (False, True)))
    texts = {form: render(form.adapted(trial_calls(1))) for form in forms}

    def merit(form: CallForm) -> tuple[bool, bool, bool]:
        text = texts[form]
        is_garbled = repr(_ARGUMENTS) in text or '\\"key1729' in text  # Python's, or quoted twice
        return _NAMES[0] in text, "value1729" in text, not is_garbled

    form = max(texts, key=merit)  # the first of the best, so the usual form wins a tie
    if _NAMES[0] not in texts[form] or "value1729" not in texts[form]:
        return CallForm(), 0 if texts[CallForm()] else None
    both = render(form.adapted(trial_calls(2)))
    return form, 1 if both and not all(name in both for name in _NAMES) else None


def trial_calls(count: int) -> Message:
    """Returns an answer with one or two calls. Mistral's templates want ids of nine characters."""
    functions = [{"name": name, "arguments": _ARGUMENTS} for name in _NAMES[:count]]
    calls = [
        {"id": f"call1729{number}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
    return {"role": "assistant", "tool_calls": calls}
