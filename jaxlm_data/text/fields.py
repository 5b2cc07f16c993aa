"""Takes text out of a record's fields, and refuses a record whose other fields change its meaning.

A record may have any number of fields that are not for the model, such as an id or a score. But to
train on an answer without its `system` or its `input` would be a silent fault. So the usual names
of such context are looked for. Each must be empty, named by the user, or a copy of text that the
prompt has anyway, as when `messages` were built from `question`.
"""

import contextlib
import dataclasses
import json
import re
import string
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import spell
from jaxlm_data.io.text import is_unicode, try_json
from jaxlm_data.text.inputs import base
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured
from jaxlm_data.text.tokenizers.base import LITERAL, BaseTokenizer

FieldNames = str | Sequence[str]  # a list, or joined by commas
CHAT_FIELDS = ("messages", "conversations")  # the second is read where a record lacks the first


def root_of(path: str, names: Container[str]) -> str | None:
    """Returns the longest of `names` that is a dotted path, or that the path begins with."""
    while path not in names:
        path, dot, _ = path.rpartition(".")
        if not dot:
            return None
    return path


def field(record: object, name: str) -> object:
    """Takes a key, or else follows a path of keys and list indexes such as "choices.0.text"."""
    if not isinstance(record, dict):
        raise BadRecord(f"the field {name!r} is needed, but this is {record!r:.40}, not an object.")
    if name in record:
        return record[name]
    value: object = record
    rest = name
    while True:
        step = rest.partition(".")[0]
        if isinstance(value, dict) and (key := root_of(rest, value)) is not None:
            step, value = key, value[key]
        elif isinstance(value, list | tuple) and _is_index(step, len(value)):
            value = value[int(step)]
        else:
            raise _no_field(name, name.removesuffix(rest), value)
        if step == rest:
            return value
        rest = rest[len(step) + 1 :]


def values_in(record: object, names: Iterable[str]) -> dict[str, object]:
    """Returns those of the fields that the record has."""
    values = {}
    for name in names:
        with contextlib.suppress(BadRecord):
            values[name] = field(record, name)
    return values


def synonyms(name: str) -> Sequence[str]:
    return CHAT_FIELDS if name == CHAT_FIELDS[0] else (name,)


def name_in(record: Mapping[str, object], name: str) -> str:
    """Returns the name under which a record has a field of turns."""
    return next((each for each in synonyms(name) if record.get(each) is not None), name)


def _is_index(step: str, length: int) -> bool:
    return step.removeprefix("-").isdecimal() and -length <= int(step) < length


def _no_field(name: str, followed: str, value: object) -> BadRecord:
    if isinstance(value, dict):
        choices = [f"{followed}{key}" for key in list(value)[:20]]
        is_chat = name == "text" and value.keys() & CHAT_FIELDS
        remedy = f"For chats, give {spell('task', 'chat')}. Or choose" if is_chat else "Choose"
        return BadRecord(f"there is no field {name!r}. {remedy} {spell('field')} from {choices}.")
    found = f"a list of {len(value)}" if isinstance(value, list | tuple) else f"{value!r:.40}"
    return BadRecord(f"there is no field {name!r}, since {followed[:-1]!r} is {found}.")


def check_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise BadRecord(f"the field {name!r} must be text, but is {text!r:.40}.")
    if len(text) > base.LONGEST:
        raise base.too_long()
    if not (text.isascii() or is_unicode(text)):
        raise BadRecord(f"the field {name!r} has half of a surrogate pair, which is not text.")
    return text


@dataclasses.dataclass(frozen=True)
class Fields:
    """The names of a task's fields, and how their text is checked and cleaned.

    Attributes:
        named: The fields that some option names, so that the user knows what becomes of them.
        pattern: The prompt as `prompt=` would give it, or "" if it has no field of its own.
        parents: The paths of the objects within a record that hold the prompt's fields.
    """

    names: list[str]
    lowercase: bool
    ignored: Collection[str] = ()
    named: Collection[str] = ()
    pattern: str = ""
    parents: Sequence[str] = ()

    def lift_neighbours(self, record: dict[str, object]) -> dict[str, object]:
        """Adds a nested prompt's neighbours to the record, such as the tools in OpenAI's input."""
        for path in self.parents:
            with contextlib.suppress(BadRecord):  # a key may have a dot in it
                if isinstance(parent := field(record, path), dict):
                    unnamed = (key for key in parent if f"{path}.{key}" not in self.named)
                    record = record | {key: parent[key] for key in unnamed}
        return record

    def text(self, record: object, name: str) -> str:
        return self.clean(field(record, name), name)

    def clean(self, text: object, name: str) -> str:
        text = check_text(text, name)
        return text.lower() if self.lowercase else text


def _spellings(names: str) -> frozenset[str]:
    """Adds the forms with capitals, which a spreadsheet's columns often have."""
    cases = str.lower, str.capitalize, str.title, str.upper
    return frozenset(case(name) for name in names.split() for case in cases)


_CONTEXT = _spellings(
    "system system_prompt history instruction input context question "
    "tools functions documents image images videos audios"
)
KTO_LABELS = _spellings("label kto_tag")
CONTEXT_FIELDS = _CONTEXT | KTO_LABELS
_STRUCTURE = ("role", "from", "type")  # keys whose values are not themselves for the model


def check_context(
    fields: Fields,
    record: Record,
    prompt: object,
    used: Container[str] = (),
    is_chat: bool = False,
    has_turns: bool = False,
) -> None:
    """Raises for a field that is neither `used` nor within the prompt, which is text or turns.

    Args:
        has_turns: The record gave the prompt as turns, which `prompt=` cannot add to.
    """
    if not isinstance(record, dict):
        return
    beside = fields.lift_neighbours(record) if fields.parents else record
    for name, value in beside.items():
        if name not in CONTEXT_FIELDS or name in fields.named or name in used:
            continue
        if name in KTO_LABELS:
            _check_label(name, value, has_answer=is_chat or len(fields.names) > 1)
        elif not is_within(value, prompt):
            remedy = "To use it, put it in the turns. " if is_chat else ""
            if not has_turns and fields.pattern and isinstance(record.get(name), str):
                example = f"{{{name}}} {fields.pattern}"
                remedy = (
                    f"To use it, give {spell('prompt')} with all the parts, as in {example!r}. "
                )
            raise Unhonoured(
                f"the field {name!r} would not reach the model. {remedy}To pass it over, "
                f"{how_to_ignore(name)}."
            )


def _check_label(name: str, value: object, has_answer: bool) -> None:
    """Beside a text with no answer, a 0 can only be the number of a class."""
    text = str(value).strip("[] ").lower()
    if text == "false" or (has_answer and text in ("0", "0.0")):
        raise Unhonoured(
            f"its {name!r} is {value!r}, which for KTO marks an answer to avoid, but it would be "
            "taught like the others. To store that with each document, and choose by it, name it "
            f"in {spell('keep')}. If it is only a class, {how_to_ignore(name)}."
        )


def is_within(value: object, prompt: object) -> bool:
    """Whether every text and number in a value is in the prompt, which may be text or turns."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = try_json(value, value)
    said = [text for leaf in leaves(value) if (text := str(leaf).strip().lower())]
    whole = "\n".join(map(str, leaves(prompt))).lower() if said else ""
    return all(_contains(whole, text) or _contains(whole, json.dumps(text)[1:-1]) for text in said)


def _contains(whole: str, text: str) -> bool:
    if len(text) < 16 and text.isascii():  # so short that it may be a part of any word
        return bool(re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", whole))
    return text in whole


def leaves(value: object) -> Iterator[object]:
    """Yields the texts and numbers in some JSON, but not its keys, nulls or pandas's NaN."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            waiting += [inner for key, inner in item.items() if key not in _STRUCTURE]
        elif isinstance(item, list | tuple):
            waiting += item
        elif item is not None and item == item:
            yield item


_STAND_INS = "".join(map(chr, range(0xFDD0, 0xFDF0)))
_PLAIN = str | int | float
_RESERVED = re.compile(f"[{_STAND_INS}{LITERAL}]")


class Prompt:
    """A text with fields in braces, such as "{instruction}: {meta.input}".

    A special token that the user writes in the pattern is that token, while its name in a field's
    value stays text. A task may lowercase or cut the prompt before it is encoded, so until then
    each such token is one stand-in character, which Unicode sets aside for such use.

    Attributes:
        stand_ins: The name of each special token in the pattern, by its stand-in.
    """

    def __init__(self, pattern: str, tokenizer: BaseTokenizer | None = None) -> None:
        rule = (
            f"{spell('prompt')} must name fields in braces, as in {{instruction}}, and double "
            "other braces"
        )
        try:
            parsed = list(string.Formatter().parse(pattern))
        except ValueError as error:
            raise ValueError(f"{rule}, but it is {pattern!r} ({error}).") from error
        self._pieces = [(text, name) for text, name, _, _ in parsed]
        self.names = [name for _, name in self._pieces if name is not None]
        has_format = any(spec or conversion for _, _, spec, conversion in parsed)
        if has_format or not self.names or not all(self.names):
            raise ValueError(f"{rule}, but it is {pattern!r}.")
        self.stand_ins: dict[str, str] = {}
        if tokenizer is not None:
            self._replace_tokens(tokenizer.special_names)

    def _replace_tokens(self, names: re.Pattern[str]) -> None:
        found = dict.fromkeys(name for text, _ in self._pieces for name in names.findall(text))
        if len(found) > len(_STAND_INS):
            raise ValueError(
                f"{spell('prompt')} may have at most {len(_STAND_INS)} kinds of special token."
            )
        by_name = dict(zip(found, _STAND_INS, strict=False))
        self.stand_ins = {stand_in: name for name, stand_in in by_name.items()}
        self._pieces = [
            (names.sub(lambda token: by_name[token[0]], text), name) for text, name in self._pieces
        ]

    def text(self, fields: Fields, record: object) -> str:
        if self.stand_ins:
            _refuse_reserved(record)
        parts = []
        for text, name in self._pieces:
            parts.append(text)
            if name:
                value = field(record, name)
                is_plain = isinstance(value, _PLAIN)
                parts.append(str(value) if is_plain else check_text(value, name))
        return fields.clean("".join(parts), "prompt")


def _refuse_reserved(record: object) -> None:
    for leaf in leaves(record):
        if isinstance(leaf, str) and not leaf.isascii() and (found := _RESERVED.search(leaf)):
            raise BadRecord(f"it has U+{ord(found[0]):X}, which is not a character. Remove that.")
