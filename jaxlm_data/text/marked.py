"""Encodes a text once, as a whole, and finds the tokens that overlap some spans of it.

Not every tokenizer gives offsets, so a place is found by encoding the text up to it. That starts
at the last special token before it, which is known in both the text and the ids, and is near.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data.text.base import BaseTokenizer, Ids, RawIds
from jaxlm_data.text.encoding import Counts, Encoding

Span = tuple[int, int]


class Marked(NamedTuple):
    text: str  # as for `encode_templates`
    scored: Sequence[Span]  # in characters
    remarks: Sequence[str] = ()  # counts of the manifest that it adds to
    lacks_end: bool = False  # whether nothing in the text ends its last answer


class _Edge(NamedTuple):
    """A place in a text, as a token that is known and the text from there to the place."""

    token: int
    lead: str


def encode_marked(
    documents: Sequence[Marked], encoding: Encoding, counts: Counts
) -> tuple[list[RawIds], list[Ids]]:
    """Returns each document's tokens and loss mask."""
    tokenizer = encoding.tokenizer
    encoded = encoding.trusted([document.text for document in documents], counts)
    specials = [i for i in tokenizer.special_tokens.values() if i != tokenizer.unknown_id]
    is_special = np.zeros(max(specials, default=0) + 2, bool)
    is_special[specials] = True
    edges = [
        _edges(document, ids, is_special, tokenizer)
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
            first, _ = _covered(ids[start.token :], lead_ids[start.lead], tokenizer)
            last, is_exact = _covered(ids[stop.token :], lead_ids[stop.lead], tokenizer)
            mask[start.token + first : stop.token + last + (0 if is_exact else 1)] = 1
        masks.append(mask)
        counts.update(document.remarks)
    return encoded, masks


def _edges(
    document: Marked, ids: RawIds, is_special: np.ndarray, tokenizer: BaseTokenizer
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


def _covered(ids: RawIds, lead: list[int], tokenizer: BaseTokenizer) -> tuple[int, bool]:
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
