"""The runs of tokens that a phrase may be within a text."""

import dataclasses

import numpy as np

from jaxlm_data.arrays import Int32s
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.text.base import BaseTokenizer, Unencodable

_LEAST_CORE = 3  # tokens that must be left when a phrase's edges are taken off
_AROUND = 4  # tokens on each side of a match that are decoded to confirm it


@dataclasses.dataclass(frozen=True)
class Pattern:
    phrase: int  # its number
    ids: Int32s
    text: str | None = None  # what must stand there, if the ids are only the middle of it

    def is_at(self, corpus: Corpus, position: int, tokenizer: BaseTokenizer | None) -> bool:
        if self.text is None or tokenizer is None:
            return True
        around = corpus[max(0, position - _AROUND) : position + len(self.ids) + _AROUND]
        return self.text in tokenizer.decode(around.tolist())


def patterns_of(number: int, phrase: str, tokenizer: BaseTokenizer) -> list[Pattern]:
    """A phrase may follow a space or not, and the tokens at its edges may merge with neighbours.

    So a long one is known by its middle, and then confirmed as text.
    """
    try:
        forms = [tokenizer.encode(phrase)]
    except Unencodable:  # then no text of this tokenizer's has it
        return []
    text = tokenizer.decode(forms[0].tolist()).strip()
    for before in " (":
        try:
            lead, ids = tokenizer.encode(before), tokenizer.encode(before + phrase)
        except Unencodable:
            continue
        is_apart = len(ids) > len(lead) and np.array_equal(ids[: len(lead)], lead)
        forms.append(ids[len(lead) :] if is_apart else ids)
    patterns = {}
    for ids in filter(len, forms):
        if len(ids) >= _LEAST_CORE + 2:
            patterns[ids[1:-1].tobytes(), text] = Pattern(number, ids[1:-1], text)
        else:
            patterns[ids.tobytes(), ""] = Pattern(number, ids)
    return list(patterns.values())
