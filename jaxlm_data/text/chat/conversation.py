"""A record's conversation, in the one form that chat templates take.

OpenAI, ShareGPT, LlamaFactory and ms-swift each have their own names for roles, calls, parts and
the flag that keeps a turn out of the loss. A template passes over what it does not know without a
word, so here each is translated, and any other key is refused.
"""

from collections.abc import Callable, Collection, Container, Sequence
from typing import Any, NamedTuple

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import spell
from jaxlm_data.io.text import try_json
from jaxlm_data.text.chat import ending
from jaxlm_data.text.chat.turns import (
    BEYOND_TEXT,
    CALLERS,
    REASONING,
    ROLES,
    SPEAKERS,
    USUAL_ROLES,
    Message,
    as_turns,
    is_answer,
    is_messages,
    line_as_record,
    refuse_messages,
)
from jaxlm_data.text.fields import Fields, Prompt, check_context, field, name_in
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured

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
    # Unusual roles that the user trains on. In a chat that has one, no role is renamed.
    own_roles: Collection[str] = ()


class Purpose(NamedTuple):
    """What a job reads its chats for."""

    task: str
    train_on: Sequence[str]  # roles, or none if `extent` chooses the turns
    extent: str | None  # "all" or "last"
    prompt: Prompt | None  # which builds the first field's text
    continues: bool  # whether the model is to go on with an answer that ends a prompt

    @property
    def is_prompt(self) -> bool:
        return self.task == "prompt"


class Conversation(NamedTuple):
    messages: list[Message]
    may_score: list[bool]  # False for a turn that is a prompt's, or is flagged as not to be learned
    variables: dict[str, Any]  # for the template: tools, documents and the record's own
    is_open: bool  # whether the last turn is to be left without its end


def read(fields: Fields, record: Record, dialect: Dialect, purpose: Purpose) -> Conversation:
    """Joins the turns in the record's fields, with what the record gives beside them."""
    if purpose.is_prompt and not purpose.prompt:
        record = line_as_record(fields, record)
    if not isinstance(record, dict):
        raise BadRecord(f"a chat must be an object, but this is {record!r:.40}.")
    messages, may_score = _join_turns(fields, record, dialect, purpose)
    if purpose.is_prompt:
        ending.drop_answers(fields, record, messages, may_score)
    has_turns = _begins_with_turns(fields, record, purpose)

    record = fields.lift_neighbours(record)
    given = _fields_beside(fields, record, purpose.prompt)
    used: list[str] = []
    variables: dict[str, Any] = {}
    if "documents" in given:
        variables["documents"] = _parse_nested("documents", record["documents"], list)
        used.append("documents")
    for name in ("tools", "functions"):
        if (
            name in given
            and "tools" not in variables
            and (tools := _read_tools(name, record[name]))
        ):
            variables["tools"] = tools
            used.append(name)
    lacks_system = messages and messages[0]["role"] not in ("system", "developer")
    if lacks_system and "system" in given and isinstance(record["system"], str):
        messages.insert(0, {"role": "system", "content": record["system"]})
        may_score.insert(0, True)
        used.append("system")
    if messages:
        prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        check_context(fields, record, prompt, used, is_chat=True, has_turns=has_turns)
    if purpose.extent == "last":
        answers = [number for number, turn in enumerate(messages) if is_answer(turn["role"])]
        may_score = [flag and number in answers[-1:] for number, flag in enumerate(may_score)]

    asked: dict[str, Any] = {}
    if "chat_template_kwargs" in given:
        asked = _parse_nested("chat_template_kwargs", record["chat_template_kwargs"], dict)
        asked = {name: value for name, value in asked.items() if name not in fields.ignored}
    continues = purpose.continues or asked.get("continue_final_message")
    is_open = purpose.is_prompt and ending.is_open(messages, continues)
    if asked:
        settled = {
            "add_generation_prompt": purpose.is_prompt and not is_open,
            "continue_final_message": is_open,
            "messages": messages,
        }
        _refuse_overruled(asked, settled | variables)
        asked = {name: value for name, value in asked.items() if name not in settled}
        _refuse_unread_text(asked, dialect.keys, ("tools", "documents"))
    return Conversation(messages, may_score, asked | variables, is_open)


def _join_turns(
    fields: Fields, record: dict[str, object], dialect: Dialect, purpose: Purpose
) -> tuple[list[Message], list[bool]]:
    """Of two fields, the first is a prompt, and is not scored."""
    messages: list[Message] = []
    may_score: list[bool] = []
    for name, role in zip(fields.names, ("user", "assistant"), strict=False):
        if purpose.prompt and role == "user":
            refuse_messages(fields, record, purpose.prompt, is_chat=True)
            turns = [{"role": role, "content": purpose.prompt.text(fields, record)}]
        else:
            value = field(record, name_in(record, name))
            if purpose.task == "chat":
                turns = _parse_nested(name, value, list)
            elif isinstance(value, str) and not value.strip() and not messages:
                turns = []
            else:
                turns = as_turns(value, role, fields.ignored)
        if not all(isinstance(turn, dict) for turn in turns):
            raise BadRecord(f"each turn in {name!r} must be an object with a role and content.")
        own, flags = _read_turns(turns, dialect, fields.ignored)
        messages += own
        is_scored = name == fields.names[-1] or purpose.extent == "all"
        may_score += flags if is_scored else [False] * len(own)
    return messages, may_score


def _begins_with_turns(fields: Fields, record: dict[str, object], purpose: Purpose) -> bool:
    """Whether the first field is messages, and not a text that became the user's turn."""
    if purpose.task == "chat" or purpose.prompt:
        return not purpose.prompt
    return is_messages(field(record, name_in(record, fields.names[0])), fields.ignored)


def _fields_beside(fields: Fields, record: dict[str, object], prompt: Prompt | None) -> set[str]:
    """Returns the names of the record's other fields that are to reach the template."""
    given = {
        n for n in _USED.intersection(record) if record[n] not in _EMPTY and n not in fields.ignored
    }
    if prompt:  # what it has used must not also become a turn
        given.difference_update(prompt.names)
    for name in sorted(given.intersection(_FLAGS).difference(fields.named)):
        if isinstance(record[name], list):
            raise Unhonoured(
                f"the list {name!r} would have no effect. If it has a flag for each turn, put each "
                f"in its turn. To pass it over, {how_to_ignore(name)}."
            )
    return given


def _refuse_overruled(asked: dict[str, Any], settled: dict[str, Any]) -> None:
    """Refuses a record's variable if the task, or another of its fields, gives another value."""
    for name, value in asked.items():
        if name not in settled or value in _EMPTY:
            continue
        if (_read_tools(name, value) if name == "tools" else value) != settled[name]:
            is_switch = isinstance(settled[name], bool)
            cause = "the record's own field has other content."
            if is_switch:
                cause = (
                    f"it is {settled[name]} for this chat. Only {spell('task', 'prompt')} leaves a "
                    "chat open: within its last turn if that is an answer, or else after a header."
                )
            raise Unhonoured(
                f"its 'chat_template_kwargs' has {name!r}, but {cause} To pass it over, "
                f"{how_to_ignore(name if is_switch else 'chat_template_kwargs')}."
            )


def _refuse_unread_text(variables: dict[str, Any], *known: Container[str]) -> None:
    """A switch that a template lacks is harmless, but a text may be a prompt, as SmolTalk's are."""
    for name, value in variables.items():
        if value and not isinstance(value, int | float) and not any(name in each for each in known):
            raise Unhonoured(
                f"its 'chat_template_kwargs' has {name!r}, which would not reach the model. Give "
                f"a {spell('template')} that writes that. To do without, {how_to_ignore(name)}."
            )


def _read_turns(
    turns: list[Message], dialect: Dialect, ignored: Collection[str]
) -> tuple[list[Message], list[bool]]:
    """Returns the messages, and whether each may be scored."""
    keeps_roles = bool(dialect.own_roles) and any(
        str(turn.get("role")) in dialect.own_roles for turn in turns
    )
    messages: list[Message] = []
    may_score: list[bool] = []
    for turn in turns:
        if len(turn) == 2:  # nearly all turns are just a usual role and a text
            role, text = turn.get("role"), turn.get("content")
            if role is None and (role := turn.get("from")) and str(role) not in dialect.roles:
                role, text = SPEAKERS.get(str(role), role), turn.get("value")
            if isinstance(text, str) and isinstance(role, str) and role in ROLES:
                messages.append({"role": role, "content": text})
                may_score.append(True)
                continue
        message = _clean_turn(turn, ignored)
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
            _gather_calls_and_reasoning(message, is_call, dialect, ignored)
        flag = _read_flags(message)
        if is_call and messages and messages[-1]["role"] == "assistant" and not message["content"]:
            _join_calls(messages[-1], may_score[-1], message, flag)
        else:
            messages.append(message)
            may_score.append(flag is not False)
    return messages, may_score


def _clean_turn(turn: Message, ignored: Container[str]) -> Message:
    """Returns a turn with `role` and `content`, without ignored keys or nulls."""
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


def _gather_calls_and_reasoning(
    message: Message, is_call: bool, dialect: Dialect, ignored: Container[str]
) -> None:
    """Moves a turn's calls and reasoning, wherever they are written, to their usual keys."""
    calls = []
    if is_call:
        value = message.get("content")
        if isinstance(value, str) and value.lstrip().startswith("<think>"):
            thought, end, value = value.partition("</think>")
            message["content"] = thought + end
        else:
            message["content"] = ""
        calls = _read_calls("function_call", value)
    elif _has_parts(message):
        calls = _take_parts(message, ignored)
    takes_legacy = "function_call" in dialect.keys and "tool_calls" not in dialect.keys
    for key in ("tool_calls",) if takes_legacy else ("tool_calls", "function_call"):
        if (given := message.pop(key, None)) not in _EMPTY:
            calls += _read_calls(key, given)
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
    """Whether the content is a list of typed parts. A tool's may be any data instead."""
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
            calls += _read_calls(kind, _value_of(part))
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


def _read_flags(message: Message) -> bool | None:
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


def _join_calls(answer: Message, may_score: bool, caller: Message, flag: bool | None) -> None:
    """ms-swift writes each call of one answer as a turn, and flags only the first of them."""
    if flag is None:
        flag = may_score or "tool_calls" not in answer
    if flag != may_score:
        raise BadRecord("an answer's text and its calls are scored together. Flag all or none.")
    answer["tool_calls"] = [*answer.get("tool_calls", ()), *caller.get("tool_calls", ())]


def _parse_nested(name: str, value: object, *kinds: type) -> Any:
    """Returns a list or a dict, which a table often keeps as a string of JSON."""
    result = try_json(value) if isinstance(value, str) else value
    if not isinstance(result, kinds):
        raise BadRecord(f"{name!r} must be a {kinds[0].__name__}, but is {value!r:.40}.")
    return result


def _read_tools(name: str, given: object) -> list[Any]:
    """A bare function, as LlamaFactory and OpenAI's `functions` have it, gets its wrapper."""
    tools = [_parse_nested(name, tool, dict) for tool in _parse_nested(name, given, list)]
    return [_wrap_function(tool, "type") if _is_bare(tool) else tool for tool in tools]


def _is_bare(tool: dict[str, Any]) -> bool:
    is_coheres = "parameter_definitions" in tool
    is_function = tool.get("type") in (None, "function") and "name" in tool
    return is_function and not tool.get("function") and not is_coheres


def _wrap_function(bare: dict[str, Any], *outer: str) -> dict[str, Any]:
    function = {key: value for key, value in bare.items() if key not in outer}
    return {key: bare[key] for key in outer if bare.get(key)} | {
        "type": "function",
        "function": function,
    }


def _read_calls(name: str, given: object) -> list[dict[str, Any]]:
    """Takes one call or a list. The arguments stay as given, an object or a string."""
    found = _parse_nested(name, given, list, dict)
    return [
        _read_call(_parse_nested(name, c, dict))
        for c in (found if isinstance(found, list) else [found])
    ]


def _read_call(given: dict[str, Any]) -> dict[str, Any]:
    call = {key: value for key, value in given.items() if value is not None}
    if "function" not in call:
        call = _wrap_function(call, "id", "type")
    function = _parse_nested("function", call["function"], dict)
    has_arguments = function.get("arguments") not in (None, "")
    has_others = any(value for key, value in function.items() if key != "name")
    if not isinstance(function.get("name"), str) or (has_others and not has_arguments):
        raise BadRecord(f"a tool call needs a 'name' and 'arguments', but one is {given!r:.60}.")
    function = function if has_arguments else function | {"arguments": {}}
    return call | {"type": call.get("type", "function"), "function": function}


def text_parts(message: Message) -> list[str] | None:
    """Returns the texts of content that is a list of parts, and not a string or a tool's data."""
    content = message.get("content")
    is_parts = isinstance(content, list) and _has_parts(message)
    return [part["text"] for part in message["content"]] if is_parts else None


def content_as_text(message: Message) -> object:
    parts = text_parts(message)
    return message.get("content") if parts is None else "".join(parts)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns some JSON with each string in it changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(str(key)): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise BadRecord(f"a chat may hold only what JSON can, but it has a {type(value).__name__}.")
