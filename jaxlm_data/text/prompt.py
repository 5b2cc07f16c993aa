"""A prompt that is built from several fields of a record.

The special tokens that the user writes in its pattern are tokens, while a name in a field's value
stays text. A task may lowercase or cut the prompt before it is encoded, so each of the user's
tokens waits in it as one stand-in: a code point that Unicode sets aside for such use.
"""

import re
import string

from jaxlm_data.text.base import LITERAL, BaseTokenizer
from jaxlm_data.text.context import leaves
from jaxlm_data.text.fields import Fields, checked_text, field
from jaxlm_data.text.inputs import BadRecord

_STAND_INS = "".join(map(chr, range(0xFDD0, 0xFDF0)))
_PLAIN = str | int | float
_RESERVED = re.compile(f"[{_STAND_INS}{LITERAL}]")


class Prompt:
    """A text with fields in braces, such as "{instruction}: {meta.input}".

    Attributes:
        stand_ins: The name of each special token in the pattern, by its stand-in.
    """

    def __init__(self, pattern: str, tokenizer: BaseTokenizer | None = None) -> None:
        rule = "--prompt must name fields in braces, as in {instruction}, and double other braces"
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
            raise ValueError(f"--prompt may have at most {len(_STAND_INS)} kinds of special token.")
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
                parts.append(str(value) if is_plain else checked_text(value, name))
        return fields.clean("".join(parts), "prompt")


def _refuse_reserved(record: object) -> None:
    for leaf in leaves(record):
        if isinstance(leaf, str) and not leaf.isascii() and (found := _RESERVED.search(leaf)):
            raise BadRecord(f"it has U+{ord(found[0]):X}, which is not a character. Remove that.")
