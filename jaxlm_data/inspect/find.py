"""`find`: the documents that hold a phrase, and the steps that show them.

The corpora hold ids, and the same phrase has different ids after a space, after a bracket, or where
its first or last token merges with a neighbour. So each phrase becomes a few patterns of ids. A
long one is searched for by its middle, and each match is then decoded to confirm it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data.arrays import NO_INTS, Int32s
from jaxlm_data.checks import Ignore, as_int32, how_to_ignore, ignored_names, integer
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.documents import documents_meeting
from jaxlm_data.corpus.search import occurrences
from jaxlm_data.errors import spell
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.feed.state import State
from jaxlm_data.feed.trace import rows_showing
from jaxlm_data.inspect.runs import InspectedRun, RunLike, as_run
from jaxlm_data.log import progress
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import ENDLESS
from jaxlm_data.rows.holes import Documents, Intervals
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.rows.tree import UNMIXED, ends
from jaxlm_data.text.tokenizers.base import BaseTokenizer, Unencodable
from jaxlm_data.text.tokenizers.load import TokenizerLike, load_tokenizer

_LEAST_CORE = 3  # tokens that must be left when a phrase's edges are taken off
_AROUND = 4  # tokens on each side of a match that are decoded to confirm it

Phrase = str | Sequence[int]


def find(
    config: RunLike,
    phrases: str | Sequence[Phrase],
    *,
    before_step: int | None = None,
    tokenizer: TokenizerLike | None = None,
    state: State | None = None,
    ignore: Ignore = None,
) -> list[dict[str, Any]]:
    """Searches a run's training data for phrases, and returns each document that holds one, with
    the steps and rows in which the model sees it. Use it to check for benchmark contamination.

    The match is exact, in case and spacing too. Evaluation sets are not searched.

    >>> corpus = jd.tokenize(["a cat", "a dog", "two cats"], "bytes")
    >>> train = jd.Batches(jd.Examples(corpus, length=8), size=2)
    >>> jd.find(train, "two", tokenizer="bytes")
    [{'source': None, 'document': 2, 'tokens': None, 'phrases': [0], 'seen': [(1, 0)]}]

    Args:
        config: The run: a `Batches`, a `Config`, or a config's path or mapping. For one that
            names Python code, pass `load_config(path, allow_code=True)`.
        phrases: One text, or a list in which each phrase is a text or a list of token ids. All of
            them are found in one pass over the data.
        before_step: Lists only the steps before this one. An infinite run needs it.
        tokenizer: Encodes the texts. It may be anything that `load_tokenizer` takes. By default it
            is the config's, or else the one that made the corpus.
        state: A saved loader state, needed only if the run changed its weights with `reweight`.
        ignore: Sources not to search. One that has no corpus, such as ready-made rows, cannot be
            searched, and must be named here.

    Returns:
        A dict for each document. `source` is its source's path, such as "web/de", or None without a
        mixture. `document` is its number, `phrases` has the indexes of the phrases in it, and
        `seen` has its (step, row) pairs. If the corpus has no document boundaries, `document` is
        None and `tokens` is the match's (start, stop).

    Raises:
        ValueError: A phrase is empty, a source has no corpus or its tokenizer is unknown, or the
            run is infinite and there is no `before_step`.
        TypeError: `config` is not a run.
        DataError: A file is missing or damaged.
        ResumeError: `state` is not from this run.
    """
    run = as_run(config).replay(state)
    schedule, wanted = run.schedule, _list_phrases(phrases)
    if before_step is None and len(schedule) == ENDLESS:
        raise ValueError(f"This run is infinite. Give {spell('before_step', 'STEP')}.")
    stop = schedule.stop
    if before_step is not None:
        stop = min(stop, integer("before_step", before_step))
    given = None if tokenizer is None else load_tokenizer(tokenizer)
    search = functools.cache(functools.partial(_hits, wanted))  # for sources that share a corpus
    numbers: dict[tuple[Path, _Hit], set[int]] = collections.defaultdict(set)  # of the phrases
    holders: dict[tuple[Path, _Hit], set[Corpus]] = collections.defaultdict(set)
    for (path, corpus), own in _searches(run, wanted, given, ignored_names(ignore)).items():
        for hit, number in search(corpus, own):
            numbers[path, hit].add(number)
            holders[path, hit].add(corpus.whole)
    results = []
    with progress("Locating", len(holders), "document") as bar:
        for (path, hit), wholes in holders.items():
            results.append(
                {
                    "source": "/".join(path) or None,
                    "document": hit.document,
                    "tokens": hit.tokens,
                    "phrases": sorted(numbers[path, hit]),
                    "seen": _sightings(schedule, path, hit, wholes, stop),
                }
            )
            bar.update()
    return results


def _list_phrases(phrases: str | Sequence[Phrase]) -> list[Phrase]:
    listed: list[Phrase] = [phrases] if isinstance(phrases, str) else list(phrases)
    for phrase in listed or [""]:
        if isinstance(phrase, str):
            is_sound = bool(phrase.strip())
        else:
            is_sound = np.ndim(phrase) == 1 and len(phrase) > 0
        if not is_sound:
            raise ValueError(
                f"Each phrase must be some text or a list of ids, but one is {phrase!r}."
            )
    return listed


def _searches(
    run: InspectedRun, phrases: list[Phrase], given: BaseTokenizer | None, ignored: Sequence[str]
) -> dict[tuple[Path, Corpus], BaseTokenizer | None]:
    """Returns each corpus of each source, with its tokenizer if any phrase needs one."""
    has_text = any(isinstance(phrase, str) for phrase in phrases)
    searches: dict[tuple[Path, Corpus], BaseTokenizer | None] = {}
    for node in ends(run.schedule.rows):
        kind, path, source = node.rows, node.path, node.name
        if (name := source or UNMIXED) in ignored:
            continue
        if not isinstance(kind, SpanRows) or kind.stores_padding:
            raise ValueError(
                f"Source {name!r} has no corpus, so it cannot be searched, and may hold the "
                f"phrase. To search the other sources, {how_to_ignore(*ignored, name)}."
            )
        for corpus in kind.corpora:
            own = (given or run.tokenizer_of(source, [corpus, *kind.corpora])) if has_text else None
            if has_text and own is None:
                raise ValueError(
                    f"The tokenizer of source {name!r} is not known. Give "
                    f"{spell('tokenizer')}, add the key tokenizer to the config, or search for ids."
                )
            searches[path, corpus] = own
    return searches


def _hits(
    phrases: list[Phrase], corpus: Corpus, tokenizer: BaseTokenizer | None
) -> list[tuple[_Hit, int]]:
    patterns: list[_Pattern] = []
    for number, phrase in enumerate(phrases):
        if not isinstance(phrase, str):
            patterns.append(_Pattern(number, as_int32("The ids", phrase)))
        elif tokenizer:
            patterns += _patterns_of(number, phrase, tokenizer)
    if not patterns:
        return []
    every = occurrences(corpus.streams["tokens"], len(corpus), [each.ids for each in patterns])
    hits = {
        (hit, pattern.phrase)
        for pattern, positions in zip(patterns, every, strict=True)
        for position in positions.tolist()
        if pattern.is_at(corpus, position, tokenizer)
        for hit in _hits_at(corpus, position, position + len(pattern.ids))
    }
    return sorted(hits)


def _hits_at(corpus: Corpus, start: int, stop: int) -> Iterator[_Hit]:
    if not corpus.has_documents:
        yield from (_Hit(None, tokens) for tokens in corpus.in_whole(start, stop))
        return
    places = documents_meeting(corpus.bounds, start, stop)
    yield from (_Hit(document, None) for document in corpus.ids_of(places).tolist())


@dataclasses.dataclass(frozen=True)
class _Pattern:
    phrase: int  # its number
    ids: Int32s
    text: str | None = None  # what must stand there, if the ids are only the middle of it

    def is_at(self, corpus: Corpus, position: int, tokenizer: BaseTokenizer | None) -> bool:
        if self.text is None or tokenizer is None:
            return True
        around = corpus[max(0, position - _AROUND) : position + len(self.ids) + _AROUND]
        return self.text in tokenizer.decode(around.tolist())


def _patterns_of(number: int, phrase: str, tokenizer: BaseTokenizer) -> list[_Pattern]:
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
            patterns[ids[1:-1].tobytes(), text] = _Pattern(number, ids[1:-1], text)
        else:
            patterns[ids.tobytes(), ""] = _Pattern(number, ids)
    return list(patterns.values())


class _Hit(NamedTuple):
    """A document, or in a corpus without documents a range of tokens."""

    document: int | None
    tokens: tuple[int, int] | None


def _sightings(
    schedule: Schedule, path: Path, hit: _Hit, wholes: Collection[Corpus], stop: int
) -> list[tuple[int, int]]:
    """Returns the (step, row) pairs before step `stop` that show the hit in any of `wholes`.

    `Batches.locate` would take a number to mean that document of every corpus of the source. But
    the sides of a `Zip` may have unrelated documents, and a phrase may lie in only one of them.
    """

    @functools.cache
    def sought(corpus: Corpus) -> Intervals:
        if corpus.whole not in wholes:
            return NO_INTS, NO_INTS
        if hit.tokens is None:
            return Documents.of(np.array([hit.document])).intervals(corpus)
        return corpus.from_whole(np.array(hit.tokens[:1]), np.array(hit.tokens[1:]))

    return rows_showing(schedule, path, sought, range(stop))
