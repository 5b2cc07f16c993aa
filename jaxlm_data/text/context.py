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
from jaxlm_data.text.inputs import Record, Unhonoured


def _spellings(names: str) -> frozenset[str]:
    """A spreadsheet's columns often have capitals."""
    cases = str.lower, str.capitalize, str.title, str.upper
    return frozenset(case(name) for name in names.split() for case in cases)


_CONTEXT = _spellings(
    "system system_prompt history instruction input context question "
    "tools functions image images videos audios"
)
_KTO_LABELS = _spellings("label kto_tag")
FIELDS = _CONTEXT | _KTO_LABELS
_STRUCTURE = ("role", "from", "type")  # keys whose values are not themselves for the model


def check_context(
    fields: Fields, record: Record, prompt: object, used: Container[str] = (), is_chat: bool = False
) -> None:
    """Raises for a field that is neither `used` nor within the prompt, which is text or turns."""
    if not isinstance(record, dict):
        return
    beside = fields.beside_prompt(record) if fields.holders else record
    for name, value in beside.items():
        if name not in FIELDS or name in fields.settled or name in used:
            continue
        if name in _KTO_LABELS:
            _check_label(name, value, has_answer=is_chat or len(fields.names) > 1)
        elif not is_within(value, prompt):
            remedy = "To use it, put it in the turns. " if is_chat else ""
            if not is_chat and fields.pattern and isinstance(record.get(name), str):
                example = f"{{{name}}} {fields.pattern}"
                remedy = f"To use it, give --prompt with all the parts, as in {example!r}. "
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
            f"in --keep. If it is only a class, {how_to_ignore(name)}."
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
