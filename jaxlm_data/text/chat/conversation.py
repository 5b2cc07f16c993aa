"""A record's conversation, in the one form that chat templates take.

OpenAI, ShareGPT, LlamaFactory and ms-swift each have their own names for roles, calls, parts and
the flag that keeps a turn out of the loss. A template passes over what it does not know without a
word, so here each is translated, and any other key is refused.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Collection, Container
from typing import Any, NamedTuple

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.text.fields import Fields, check_context, field
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured

# ----
# Tools and their calls: from the ways in which data sets write them, to what a template takes.
#
# Most templates want a call as {"type": "function", "function": {"name", "arguments"}}, with the
# arguments as an object. Given OpenAI's string of JSON, they quote it again, and the model learns
# that. A few want the string, or no wrapper. No template says which, so each is tried on one call.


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

_FLAGS = {  # each with the value that leaves a turn unscored
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_scale", "loss_mask"], 0),
    **dict.fromkeys(["train", "training", "trainable", "step_loss_mask"], 0),
    "masked": 1,
}
OPTIONAL = ("documents", "chat_template_kwargs", *_FLAGS)  # read beside the turns, as context is
_USED = frozenset([*OPTIONAL, "tools", "functions", "system"])
_KEYS = frozenset(["role", "content", "name", "id", "tool_call_id", *BEYOND_TEXT, *_FLAGS])
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("reasoning", "thinking")
_EMPTY: tuple[object, ...] = (None, "", [], {})


class Dialect(NamedTuple):
    """What a template, or the user's own strings, take besides the usual roles and keys."""

    roles: Container[str] = ()
    keys: Container[str] = ()
    # A chat with a `role` among these is in the user's own terms, so no role of it is renamed.
    own_terms: Collection[str] = ()


class Conversation(NamedTuple):
    messages: list[Message]
    weighted: list[bool]  # False for a turn that is a prompt's, or is flagged as not to be learned
    variables: dict[str, Any]  # for the template: tools, documents and the record's own


def read(fields: Fields, record: Record, dialect: Dialect) -> Conversation:
    """Joins the turns in the record's fields. Of two, the first is a prompt, and is not scored."""
    if not isinstance(record, dict):
        raise BadRecord(f"a chat must be an object, but this is {record!r:.40}.")
    messages, weighted = [], []
    for name in fields.names:
        is_renamed = name == "messages" and record.get(name) is None and "conversations" in record
        turns = parsed(name, field(record, "conversations" if is_renamed else name), list)
        if not all(isinstance(turn, dict) for turn in turns):
            raise BadRecord(f"each turn in {name!r} must be an object with a role and content.")
        own, flags = _messages(turns, dialect, fields.ignored)
        messages += own
        weighted += flags if name == fields.names[-1] else [False] * len(own)

    record = fields.beside_prompt(record)
    given = {
        n for n in _USED.intersection(record) if record[n] not in _EMPTY and n not in fields.ignored
    }
    for name in sorted(given.intersection(_FLAGS).difference(fields.settled)):
        if isinstance(record[name], list):
            raise Unhonoured(
                f"the list {name!r} would have no effect. If it has a flag for each turn, put each "
                f"in its turn. To pass it over, {how_to_ignore(name)}."
            )
    used: list[str] = []
    variables: dict[str, Any] = {}
    if "chat_template_kwargs" in given:
        variables |= parsed("chat_template_kwargs", record["chat_template_kwargs"], dict)
        _refuse_unread_text(variables, dialect.keys, fields.ignored, ("tools", "documents"))
    if "documents" in given:
        variables["documents"] = parsed("documents", record["documents"], list)
    for name in ("tools", "functions"):
        if name in given and not used and (tools := read_tools(name, record[name])):
            variables["tools"] = tools
            used.append(name)
    lacks_system = messages and messages[0]["role"] not in ("system", "developer")
    if lacks_system and "system" in given and isinstance(record["system"], str):
        messages.insert(0, {"role": "system", "content": record["system"]})
        weighted.insert(0, True)
        used.append("system")
    if messages:
        prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        check_context(fields, record, prompt, used, is_chat=True)
    return Conversation(messages, weighted, variables)


def _refuse_unread_text(variables: dict[str, Any], *known: Container[str]) -> None:
    """A switch that a template lacks is harmless, but a text may be a prompt, as SmolTalk's are."""
    for name, value in variables.items():
        if value and not isinstance(value, int | float) and not any(name in each for each in known):
            raise Unhonoured(
                f"its 'chat_template_kwargs' has {name!r}, which would not reach the model. Give "
                f"a --template that writes that. To do without, {how_to_ignore(name)}."
            )


def _messages(
    turns: list[Message], dialect: Dialect, ignored: Collection[str]
) -> tuple[list[Message], list[bool]]:
    """Returns the messages, and whether each may be scored."""
    keeps_roles = bool(dialect.own_terms) and any(
        str(turn.get("role")) in dialect.own_terms for turn in turns
    )
    messages: list[Message] = []
    weighted: list[bool] = []
    for turn in turns:
        if len(turn) == 2:  # nearly all turns are just a usual role and a text
            role, text = turn.get("role"), turn.get("content")
            if role is None and (role := turn.get("from")) and str(role) not in dialect.roles:
                role, text = SPEAKERS.get(str(role), role), turn.get("value")
            if isinstance(text, str) and isinstance(role, str) and role in ROLES:
                messages.append({"role": role, "content": text})
                weighted.append(True)
                continue
        message = _with_role(turn, ignored)
        role = message["role"]
        if role in ignored and role not in ROLES and role not in USUAL_ROLES:
            continue
        if not _KEYS.issuperset(message):
            _refuse_unknown_keys(message, _KEYS, dialect.keys)
        is_own = role in dialect.roles or (keeps_roles and turn.get("role") is not None)
        if not is_own:
            message["role"] = USUAL_ROLES.get(role, role)
        is_call = role in CALLERS and not is_own
        is_text = isinstance(message.get("content"), str) and message.keys().isdisjoint(BEYOND_TEXT)
        if is_call or not is_text:
            _gather(message, is_call, dialect, ignored)
        flag = _flag(message)
        if is_call and messages and messages[-1]["role"] == "assistant" and not message["content"]:
            _join_calls(messages[-1], weighted[-1], message, flag)
        else:
            messages.append(message)
            weighted.append(flag is not False)
    return messages, weighted


def _with_role(turn: Message, ignored: Container[str]) -> Message:
    """As in transformers, a null is no value."""
    message = {k: value for k, value in turn.items() if value is not None and k not in ignored}
    if "role" not in message and "from" in message:
        message["role"] = str(message.pop("from"))
        if "value" in message:
            message["content"] = message.pop("value")
    if not isinstance(message.get("role"), str):
        raise BadRecord(
            f"a turn needs 'role' and 'content', or 'from' and 'value', but one is {turn!r:.60}."
        )
    return message


def _refuse_unknown_keys(given: Message, *known: Container[str]) -> None:
    unknown = [
        str(key)
        for key, value in given.items()
        if not any(key in each for each in known) and value not in _EMPTY
    ]
    if unknown:
        raise Unhonoured(
            f"a turn has {', '.join(map(repr, unknown))}, which would have no effect. If that is a "
            f"flag for the loss, rename it 'weight'. To pass it over, {how_to_ignore(*unknown)}."
        )


def _gather(message: Message, is_call: bool, dialect: Dialect, ignored: Container[str]) -> None:
    """Moves a turn's calls and reasoning, wherever they are written, to their usual keys."""
    calls = []
    if is_call:
        value = message.get("content")
        if isinstance(value, str) and value.lstrip().startswith("<think>"):
            thought, end, value = value.partition("</think>")
            message["content"] = thought + end
        else:
            message["content"] = ""
        calls = read_calls("function_call", value)
    elif _has_parts(message):
        calls = _take_parts(message, ignored)
    takes_legacy = "function_call" in dialect.keys and "tool_calls" not in dialect.keys
    for key in ("tool_calls",) if takes_legacy else ("tool_calls", "function_call"):
        if (given := message.pop(key, None)) not in _EMPTY:
            calls += read_calls(key, given)
    says_more = calls or any(map(message.get, BEYOND_TEXT))
    if "content" not in message and not says_more:
        raise BadRecord(f"a turn has no 'content': {message!r:.60}.")
    message.setdefault("content", "")
    if calls:
        message["tool_calls"] = calls
    if reasons := [message.pop(key) for key in REASONING if key in message]:
        if len({str(reason).strip() for reason in reasons if reason}) > 1:
            raise BadRecord("a turn has two different texts of reasoning. Keep one.")
        if not any(key in ignored for key in REASONING):  # it goes by all of its names
            message |= dict.fromkeys(REASONING, next(filter(None, reasons), reasons[0]))


def _has_parts(message: Message) -> bool:
    """A tool may also answer with data."""
    content = message.get("content")
    if message["role"] in ("tool", "ipython"):
        return isinstance(content, list) and bool(content) and all(map(_is_text_part, content))
    return content is not None and not isinstance(content, str)


def _is_text_part(part: object) -> bool:
    is_typed = isinstance(part, dict) and part.get("type") in _TEXT_PARTS
    return is_typed and isinstance(_value_of(part), str)


def _value_of(part: Any) -> object:
    keys = ("text", "value", part["type"])
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _take_parts(message: Message, ignored: Container[str]) -> list[dict[str, Any]]:
    """Leaves only text parts in the content, and returns the calls that were among them."""
    content = message["content"]
    texts, reasons, calls = [], [], []
    parts: list[Any] = content if isinstance(content, list) else [str(content)]
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if _is_text_part(part):
            texts.append({"type": "text", "text": _value_of(part)})
        elif kind in _REASONING_PARTS and isinstance(_value_of(part), str):
            reasons.append(str(_value_of(part)))
        elif kind == "tool_call":
            calls += read_calls(kind, _value_of(part))
        else:
            raise BadRecord(
                "content must be text, or a list of parts of the type 'text' with the key 'text', "
                f"but has {part!r:.60}."
            )
        _refuse_unknown_keys(part, ("type", "text", "value", str(kind)), ignored)
    message["content"] = texts or ""
    if reasons:
        message["reasoning"] = "".join(reasons)
    return calls


def _flag(message: Message) -> bool | None:
    """Returns whether the turn's flags let it be scored, or None if it has none."""
    flags = []
    for key in filter(_FLAGS.__contains__, message):
        if message[key] not in (0, 1):
            raise Unhonoured(
                f"a turn's {key} must be 0 or 1, but is {message[key]!r:.40}, and a loss mask "
                f"cannot hold that. Make it 0 or 1. To score every answer, even where its {key} is "
                f"0, {how_to_ignore(key)}."
            )
        flags.append(message[key] != _FLAGS[key])
    return all(flags) if flags else None


def _join_calls(answer: Message, is_weighted: bool, caller: Message, flag: bool | None) -> None:
    """ms-swift writes each call of one answer as a turn, and flags only the first of them."""
    if flag is None:
        flag = is_weighted or "tool_calls" not in answer
    if flag != is_weighted:
        raise BadRecord("an answer's text and its calls are scored together. Flag all or none.")
    answer["tool_calls"] = [*answer.get("tool_calls", ()), *caller.get("tool_calls", ())]


def scored_roles(train_on: Collection[str]) -> set[str]:
    return {*train_on, *(USUAL_ROLES.get(role, role) for role in train_on if role not in CALLERS)}


def text_parts(message: Message) -> list[str] | None:
    """Returns the texts of content that is a list of parts, and not a string or a tool's data."""
    content = message.get("content")
    is_parts = isinstance(content, list) and _has_parts(message)
    return [part["text"] for part in message["content"]] if is_parts else None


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
