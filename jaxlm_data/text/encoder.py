"""Encodes texts for a task: a tokenizer, together with one job's choices about special tokens.

A chat is encoded once and whole, because encoding it in pieces would give other ids than the model
sees at inference. Its loss mask must then be found from spans of characters, though not every
tokenizer gives offsets. So a place in the text is found among the ids by encoding the text up to
it. That starts at the last special token before the place, which is near, and known in both.
"""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data.lazy import cached_property
from jaxlm_data.text.inputs.base import BadRecord
from jaxlm_data.text.tokenizers.base import LITERAL, BaseTokenizer, Ids, RawIds

Counts = collections.Counter[str]  # for the manifest
TokenOrId = str | int


@dataclasses.dataclass(frozen=True)
class Encoder:
    tokenizer: BaseTokenizer
    parses_names: bool = False  # whether a special token's name in the data is that token
    bos: int | None = None
    eos: int | None = None
    stand_ins: Mapping[str, str] = dataclasses.field(default_factory=dict)  # see `Prompt`

    @property
    def may_give_specials(self) -> bool:
        """Whether a text may bring its own special tokens, such as a BOS."""
        return self.parses_names or bool(self.stand_ins)

    def encode_data(self, texts: Sequence[str], counts: Counts) -> list[RawIds]:
        """Encodes the user's texts, and counts their bytes and the names that stay text."""
        if self.stand_ins:
            return self.encode_escaped(list(map(self.escape, texts)), counts)
        counts["text_bytes"] += utf8_size(texts)
        if self.parses_names:
            return self.tokenizer.encode_templates(texts)
        find_names = self.tokenizer.special_names.findall
        for initial in self._initials:  # far faster to look for than the names
            found = (find_names(text, text.index(initial)) for text in texts if initial in text)
            names = itertools.chain.from_iterable(found)
            counts["special_names"] += sum(name[0] == initial for name in names)
        return self.tokenizer.encode_many(texts)

    def encode_escaped(self, texts: Sequence[str], counts: Counts) -> list[RawIds]:
        """Encodes texts in which all that came from the data has been through `escape`."""
        escapes = sum(text.count(LITERAL) for text in texts)
        size = utf8_size(texts) - escapes * utf8_size([LITERAL])
        counts.update(text_bytes=size, special_names=escapes)
        return self.tokenizer.encode_templates(texts)

    def escape(self, text: str) -> str:
        """Marks the special tokens' names in the data, so that they stay text in a template."""
        if LITERAL in text:
            raise BadRecord(f"it has U+{ord(LITERAL):X}, which is not a character. Remove that.")
        if not self.parses_names and any(map(text.__contains__, self._initials)):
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
        """The characters with which the special tokens' names begin."""
        return {name[0] for name in self.tokenizer.special_tokens}


def utf8_size(texts: Sequence[str]) -> int:
    wide = list(itertools.filterfalse(str.isascii, texts))
    return sum(map(len, texts)) + sum(len(text.encode()) - len(text) for text in wide)


Span = tuple[int, int]


class ScoredText(NamedTuple):
    text: str  # as for `encode_templates`
    scored: Sequence[Span]  # in characters
    counted: Sequence[str] = ()  # the manifest's counts to which it adds one
    lacks_end: bool = False  # whether nothing in the text ends its last answer


class _Edge(NamedTuple):
    """Where a span starts or stops."""

    token: int  # the index of the last special token before it, or 0
    lead: str  # the text from the start of that token to the edge


def encode_scored(
    documents: Sequence[ScoredText], encoder: Encoder, counts: Counts
) -> tuple[list[RawIds], list[Ids]]:
    """Returns each document's tokens and loss mask."""
    tokenizer = encoder.tokenizer
    encoded = encoder.encode_escaped([document.text for document in documents], counts)
    specials = [i for i in tokenizer.special_tokens.values() if i != tokenizer.unknown_id]
    is_special = np.zeros(max(specials, default=0) + 2, bool)
    is_special[specials] = True
    edges = [
        _find_edges(document, ids, is_special, tokenizer)
        for document, ids in zip(documents, encoded, strict=True)
    ]
    leads = list({edge.lead for spans in edges for span in spans for edge in span if edge.lead})
    lead_ids: dict[str, list[int]] = {"": []}
    for lead, ids in zip(leads, tokenizer.encode_templates(leads), strict=True):
        lead_ids[lead] = ids.tolist()
    masks = []
    for document, ids, spans in zip(documents, encoded, edges, strict=True):
        mask = np.zeros(len(ids), np.int32)
        for start, stop in spans:
            first, _ = _count_covered(ids[start.token :], lead_ids[start.lead], tokenizer)
            last, is_exact = _count_covered(ids[stop.token :], lead_ids[stop.lead], tokenizer)
            # A token that straddles either edge is scored.
            mask[start.token + first : stop.token + last + (0 if is_exact else 1)] = 1
        masks.append(mask)
        counts.update(document.counted)
    return encoded, masks


def _find_edges(
    document: ScoredText, ids: RawIds, is_special: np.ndarray, tokenizer: BaseTokenizer
) -> list[tuple[_Edge, _Edge]]:
    text, names = document.text, tokenizer.special_tokens
    found = tokenizer.special_names.finditer(text)
    places = [name.start() for name in found if names[name[0]] != tokenizer.unknown_id]
    tokens = is_special.take(ids, mode="clip").nonzero()[0].tolist()
    if len(places) != len(tokens):  # a name was not taken as its token, or the reverse
        places = tokens = []
    places, tokens = [0, *places, len(text)], [0, *tokens, len(ids)]

    def edge(place: int) -> _Edge:
        known = bisect.bisect_right(places, place) - 1
        return _Edge(tokens[known], text[places[known] : place])

    return [(edge(start), edge(stop)) for start, stop in document.scored if start < stop]


def _count_covered(ids: RawIds, lead: list[int], tokenizer: BaseTokenizer) -> tuple[int, bool]:
    """Counts the first ids that lie wholly within the lead, and says whether they fill it."""
    same = ids[: len(lead)].tolist()
    if same == lead:
        return len(lead), True
    count = next((i for i, token in enumerate(same) if token != lead[i]), len(same))
    # What follows can change how the lead's end is cut, so from here on the texts are compared.
    before = max(count - 1, 0)
    wanted, got = tokenizer.decode(lead[before:]), tokenizer.decode(lead[before:count])
    for stop in range(count + 1, len(ids) + 1):
        longer = tokenizer.decode(ids[before:stop].tolist())
        is_within = wanted.startswith(longer.rstrip("\ufffd"))  # it may end within a character
        if got == wanted or not is_within:
            break
        if wanted.startswith(longer):
            count, got = stop, longer
    return count, got == wanted
