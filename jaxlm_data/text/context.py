"""The fields beside a prompt or a chat that change what its answer means.

A record may have any number of fields that are not for the model, such as an id or a score, so only
the usual names of context are looked for. Each must be empty, named by the user, or a copy of text
that the prompt has anyway, as when `messages` were built from `question`.
"""

import contextlib
import json
import re
from collections.abc import Container, Iterator

from jaxlm_data.ignoring import how_to_ignore
from jaxlm_data.text.fields import Fields
from jaxlm_data.text.inputs import BadRecord, Record, Unhonoured

_CONTEXT = (
    *("system", "system_prompt", "history", "instruction", "input", "context", "question"),
    *("tools", "functions", "image", "images", "videos", "audios"),
)
_KTO_LABELS = ("label", "kto_tag")
FIELDS = (*_CONTEXT, *_KTO_LABELS)
_ANY = frozenset(FIELDS)
_STRUCTURE = ("role", "from", "type")  # keys whose values are not themselves for the model


def check_context(
    fields: Fields, record: Record, prompt: object, used: Container[str] = (), is_chat: bool = False
) -> None:
    """Raises for a field that is neither `used` nor within the prompt, which is text or turns."""
    if not isinstance(record, dict) or _ANY.isdisjoint(record):
        return
    for name in _CONTEXT:
        is_open = name in record and name not in fields.settled and name not in used
        if is_open and not is_within(record[name], prompt):
            remedy = "To use it, put it in the turns. " if is_chat else ""
            if not is_chat and isinstance(record[name], str):
                example = f"{{{name}}} {{{fields.names[0]}}}"
                remedy = f"To use it, give --prompt with all the parts, as in {example!r}. "
            raise Unhonoured(
                f"the field {name!r} would not reach the model. {remedy}To pass it over, "
                f"{how_to_ignore(name)}."
            )
    for name in _KTO_LABELS:
        is_false = str(record.get(name)).strip("[] ").lower() in ("false", "0", "0.0")
        if is_false and name not in fields.settled:
            raise BadRecord(
                f"its {name!r} is {record[name]!r}, which for KTO marks an answer to avoid, but it "
                "would be taught like the others. To store that with each document, and choose by "
                "it, name it in --keep."
            )


def is_within(value: object, prompt: object) -> bool:
    """Whether the prompt has all that a value says. An empty value says nothing."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    said = [text for leaf in leaves(value) if (text := str(leaf).strip().lower())]
    whole = "\n".join(map(str, leaves(prompt))).lower() if said else ""
    return all(_has(whole, text) or _has(whole, json.dumps(text)[1:-1]) for text in said)


def _has(whole: str, text: str) -> bool:
    if len(text) < 16 and text.isascii():  # so short that it may be a part of any word
        return bool(re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", whole))
    return text in whole


def leaves(value: object) -> Iterator[object]:
    """Yields what some JSON says, without its keys, its nulls and pandas's NaN."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            waiting += [inner for key, inner in item.items() if key not in _STRUCTURE]
        elif isinstance(item, list | tuple):
            waiting += item
        elif item is not None and item == item:
            yield item
