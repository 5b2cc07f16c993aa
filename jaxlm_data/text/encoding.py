"""A tokenizer, with the choices of special tokens that one job makes."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from jaxlm_data.checks import INT32_MAX, integer
from jaxlm_data.lazy import cached_property
from jaxlm_data.text.base import LITERAL, BaseTokenizer, RawIds
from jaxlm_data.text.inputs import BadRecord

Counts = collections.Counter[str]  # for the manifest
TokenOrId = str | int


@dataclasses.dataclass(frozen=True)
class Encoding:
    tokenizer: BaseTokenizer
    parses: bool = False  # whether a special token's name in the data is that token
    bos: int | None = None
    eos: int | None = None
    stand_ins: Mapping[str, str] = dataclasses.field(default_factory=dict)  # see `Prompt`

    @property
    def gives_specials(self) -> bool:
        """Whether a text may bring its own special tokens, such as a BOS."""
        return self.parses or bool(self.stand_ins)

    def data(self, texts: Sequence[str], counts: Counts) -> list[RawIds]:
        """Encodes the user's texts."""
        if self.stand_ins:
            return self.trusted(list(map(self.guarded, texts)), counts)
        counts["text_bytes"] += utf8_size(texts)
        if self.parses:
            return self.tokenizer.encode_templates(texts)
        find_names = self.tokenizer.special_names.findall
        for initial in self._initials:  # far faster to look for than the names
            found = (find_names(text, text.index(initial)) for text in texts if initial in text)
            names = itertools.chain.from_iterable(found)
            counts["special_names"] += sum(name[0] == initial for name in names)
        return self.tokenizer.encode_many(texts)

    def trusted(self, texts: Sequence[str], counts: Counts) -> list[RawIds]:
        """Encodes texts in which all that is the user's has been `guarded`."""
        guards = sum(text.count(LITERAL) for text in texts)
        size = utf8_size(texts) - guards * utf8_size([LITERAL])
        counts.update(text_bytes=size, special_names=guards)
        return self.tokenizer.encode_templates(texts)

    def guarded(self, text: str) -> str:
        """Returns the user's text in the form in which it can stand within a template's."""
        if LITERAL in text:
            raise BadRecord(f"it has U+{ord(LITERAL):X}, which is not a character. Remove that.")
        if not self.parses and any(map(text.__contains__, self._initials)):
            text = self.tokenizer.special_names.sub(
                lambda name: name[0][0] + LITERAL + name[0][1:], text
            )
        if self.stand_ins:
            for stand_in, token in self.stand_ins.items():
                text = text.replace(stand_in, token)
        return text

    def find_special_name(self, text: str) -> str | None:
        starts = [text.index(initial) for initial in self._initials if initial in text]
        found = self.tokenizer.special_names.search(text, min(starts)) if starts else None
        return found[0] if found else None

    @cached_property
    def _initials(self) -> set[str]:
        return {name[0] for name in self.tokenizer.special_tokens}


def utf8_size(texts: Sequence[str]) -> int:
    wide = list(itertools.filterfalse(str.isascii, texts))
    return sum(map(len, texts)) + sum(len(text.encode()) - len(text) for text in wide)


def marker_id(tokenizer: BaseTokenizer, option: str, given: TokenOrId) -> int | None:
    """Reads the value of `bos` or `eos`: a token, an id or "none"."""
    if given == "none":
        return None
    if not isinstance(given, str) or given.isdecimal():
        return integer(option, int(given), 0, INT32_MAX)
    found = tokenizer.token_id(given)
    if found is None:
        raise no_marker(tokenizer, option, f"has no token {given!r}")
    return found


def no_marker(tokenizer: BaseTokenizer, option: str, fault: str) -> ValueError:
    forms = [f"--{option} TOKEN", f"--{option} ID"]
    forms += [f"--{option} none"] if option in ("bos", "eos") else []
    choices = f"{', '.join(forms[:-1])} or {forms[-1]}"
    return ValueError(f"The tokenizer {tokenizer.name} {fault}. Give {choices}.")
