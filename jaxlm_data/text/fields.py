"""Taking fields out of a record, with an error for whatever is not as a task needs it."""

import contextlib
import dataclasses
from collections.abc import Collection, Container, Sequence

from jaxlm_data.text import inputs
from jaxlm_data.text.inputs import BadRecord

FieldNames = str | Sequence[str]  # a list, or joined by commas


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


def _is_index(step: str, length: int) -> bool:
    return step.removeprefix("-").isdecimal() and -length <= int(step) < length


def _no_field(name: str, followed: str, value: object) -> BadRecord:
    if isinstance(value, dict):
        choices = [f"{followed}{key}" for key in list(value)[:20]]
        is_chat = name == "text" and {"messages", "conversations"} & value.keys()
        remedy = "For chats, give --task chat. Or choose" if is_chat else "Choose"
        return BadRecord(f"there is no field {name!r}. {remedy} --field from {choices}.")
    found = f"a list of {len(value)}" if isinstance(value, list | tuple) else f"{value!r:.40}"
    return BadRecord(f"there is no field {name!r}, since {followed[:-1]!r} is {found}.")


def checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise BadRecord(f"the field {name!r} must be text, but is {text!r:.40}.")
    if len(text) > inputs.LONGEST:
        raise inputs.too_long()
    if not (text.isascii() or inputs.is_unicode(text)):
        raise BadRecord(f"the field {name!r} has half of a surrogate pair, which is not text.")
    return text


@dataclasses.dataclass(frozen=True)
class Fields:
    """The names of a task's fields, and how their text is checked and cleaned.

    Attributes:
        settled: The fields that some option names, so that the user knows what becomes of them.
        pattern: The prompt as --prompt would spell it, or "" if it has no field of its own.
        holders: The paths of the objects within a record that hold the prompt's fields.
    """

    names: list[str]
    lowercase: bool
    ignored: Collection[str] = ()
    settled: Collection[str] = ()
    pattern: str = ""
    holders: Sequence[str] = ()

    def beside_prompt(self, record: dict[str, object]) -> dict[str, object]:
        """Adds a nested prompt's neighbours to the record, such as the tools in OpenAI's input."""
        for path in self.holders:
            with contextlib.suppress(BadRecord):  # a key may have a dot in it
                if isinstance(holder := field(record, path), dict):
                    unnamed = (key for key in holder if f"{path}.{key}" not in self.settled)
                    record = record | {key: holder[key] for key in unnamed}
        return record

    def text(self, record: object, name: str) -> str:
        return self.clean(field(record, name), name)

    def clean(self, text: object, name: str) -> str:
        text = checked_text(text, name)
        return text.lower() if self.lowercase else text
