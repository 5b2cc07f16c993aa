"""Finds sequences of token ids in a stream, in one pass on several threads.

A check for contamination looks for thousands of phrases in billions of tokens, so the time must not
grow with the number of patterns. Many patterns are therefore matched together, by hashing.
"""

import collections
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxlm_data.arrays import Int32s, Ints
from jaxlm_data.corpus.gather import Stream, scan

_STRETCH = 1 << 19  # tokens, which stay in the CPU's cache from reading to comparing
_FEW = 4  # patterns that are looked for one by one
_DEPTH, _TABLE = 8, 1 << 20  # tokens that are hashed; places in a table of hashes

Matches = Iterator[tuple[int, Ints]]  # a pattern's number, and where it begins


def occurrences(stream: Stream, size: int, patterns: Sequence[Int32s]) -> list[Ints]:
    """Returns the sorted positions at which each pattern begins. They may overlap."""
    match = _PrefixHashes(patterns).matches if len(patterns) > _FEW else _match_singly(patterns)
    overlap = max(map(len, patterns)) - 1

    def find_in(start: int, tokens: Int32s) -> list[tuple[int, Ints]]:
        return [(number, start + places[places < _STRETCH]) for number, places in match(tokens)]

    found: list[list[Ints]] = [[np.empty(0, np.int64)] for _ in patterns]
    for matches in scan("Searching", stream, range(0, size, _STRETCH), overlap, find_in):
        for number, places in matches:
            found[number].append(places)
    return [np.concatenate(parts) for parts in found]


def _match_singly(patterns: Sequence[Int32s]) -> Callable[[Int32s], Matches]:
    def matches(tokens: Int32s) -> Matches:
        for number, pattern in enumerate(patterns):
            rarest = int(pattern.argmax())  # in most vocabularies, a later id is rarer
            count = max(0, len(tokens) - len(pattern) + 1)
            places = np.flatnonzero(tokens[rarest : rarest + count] == pattern[rarest])
            if len(places := _keep_matches(tokens, places, pattern)):
                yield number, places

    return matches


def _keep_matches(tokens: Int32s, places: Ints, pattern: Int32s) -> Ints:
    """Returns those of some candidate places at which the whole pattern lies."""
    places = places[places <= len(tokens) - len(pattern)]
    for offset, token in enumerate(pattern):
        if not len(places):
            break
        places = places[tokens[places + offset] == token]
    return places


class _PrefixHashes:
    """Matches many patterns at once.

    Table d marks the hashes of the patterns' first d + 1 tokens. Every place in the text is a
    candidate at first, each table in turn rules out most of the rest, and the few that remain are
    compared in full.
    """

    def __init__(self, patterns: Sequence[Int32s]) -> None:
        self._patterns, self._depth = patterns, min(_DEPTH, max(map(len, patterns)))
        self._tables = np.zeros((self._depth, _TABLE), bool)
        # The patterns whose hashed start ends at each depth, by that hash.
        self._ending = [collections.defaultdict[int, list[int]](list) for _ in self._tables]
        for number, pattern in enumerate(patterns):
            key = np.zeros(1, np.int64)
            for depth in range(min(len(pattern), self._depth)):
                key = _extend_hashes(key, pattern[depth : depth + 1])
                self._tables[depth, key & (_TABLE - 1)] = True
            self._ending[depth][int(key[0])].append(number)
        self._keys = [np.array(sorted(ending), np.int64) for ending in self._ending]

    def matches(self, tokens: Int32s) -> Matches:
        places = np.flatnonzero(self._tables[0].take(tokens & (_TABLE - 1)))
        keys = np.zeros(len(places), np.int64)
        for depth, table in enumerate(self._tables):
            keys = _extend_hashes(keys, tokens.take(places + depth, mode="clip"))
            remain = np.flatnonzero(table.take(keys & (_TABLE - 1)))
            places, keys = places[remain], keys[remain]
            if len(known := self._keys[depth]):
                is_known = known.take(known.searchsorted(keys), mode="clip") == keys
                yield from self._confirm(tokens, depth, places[is_known], keys[is_known])

    def _confirm(self, tokens: Int32s, depth: int, places: Ints, keys: Ints) -> Matches:
        for key in np.unique(keys).tolist():
            candidates = places[keys == key]
            for number in self._ending[depth][key]:
                if len(found := _keep_matches(tokens, candidates, self._patterns[number])):
                    yield number, found


def _extend_hashes(keys: Ints, tokens: Int32s) -> Ints:
    return keys * 0x2545F4914F6CDD1D + tokens
