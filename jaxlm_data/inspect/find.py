"""`find`: the documents that hold a phrase, and the steps that show them."""

import collections
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm_data.checks import as_int32, integer
from jaxlm_data.config.run import Pipeline
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.documents import documents_meeting
from jaxlm_data.corpus.search import occurrences
from jaxlm_data.errors import python_terms
from jaxlm_data.inspect.phrases import Pattern, patterns_of
from jaxlm_data.inspect.runs import Run, as_config, tokenizer_of
from jaxlm_data.inspect.sightings import Hit, sightings
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import ENDLESS
from jaxlm_data.rows.lineage import branches
from jaxlm_data.rows.sources import UNMIXED
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.terminal import progress
from jaxlm_data.text.base import BaseTokenizer
from jaxlm_data.text.tokenizers import TokenizerLike, load_tokenizer

Phrase = str | Sequence[int]


@python_terms()
def find(
    config: Run,
    phrases: str | Sequence[Phrase],
    *,
    before_step: int | None = None,
    tokenizer: TokenizerLike | None = None,
    state: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Returns each document of a run that holds one of some phrases, with the rows that show it.

    >>> corpus = jd.tokenize(["a cat", "a dog", "two cats"], "bytes")
    >>> jd.find(jd.Batches(jd.Examples(corpus, 8), 2), "two", tokenizer="bytes")
    [{'source': None, 'document': 2, 'tokens': None, 'phrases': [0], 'seen': [(1, 0)]}]

    Args:
        config: A `Batches`, a config, or its path.
        phrases: A text, or a list of texts and of lists of ids. They all share one pass.
        before_step: Lists only the steps before this one.
        tokenizer: For the texts, in place of the one that a config or a manifest names.
        state: A loader's state, whose reweights are replayed.

    Returns:
        For each document: its `source`, its number, the numbers of the `phrases` in it, and the
        (step, row) pairs that it is `seen` in. Without documents, it is a range of `tokens`.

    Raises:
        ValueError: A source's tokenizer is unknown, or the run is endless and has no `before_step`.
    """
    pipeline = as_config(config).train_pipeline.replayed(state)
    schedule, wanted = pipeline.schedule, _checked(phrases)
    if before_step is None and len(schedule) == ENDLESS:
        raise ValueError("This run is infinite. Give --before-step STEP.")
    stop = schedule.stop
    if before_step is not None:
        stop = min(stop, integer("before_step", before_step))
    given = None if tokenizer is None else load_tokenizer(tokenizer)
    search = functools.cache(functools.partial(_hits, wanted))  # for sources that share a corpus
    numbers: dict[tuple[Path, Hit], set[int]] = collections.defaultdict(set)  # of the phrases
    holders: dict[tuple[Path, Hit], set[Corpus]] = collections.defaultdict(set)
    for (path, corpus), own in _searches(pipeline, wanted, given).items():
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
                    "seen": sightings(schedule, path, hit, wholes, stop),
                }
            )
            bar.update()
    return results


def _checked(phrases: str | Sequence[Phrase]) -> list[Phrase]:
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
    pipeline: Pipeline, phrases: list[Phrase], given: BaseTokenizer | None
) -> dict[tuple[Path, Corpus], BaseTokenizer | None]:
    """Returns each corpus of each source, with its tokenizer if any phrase needs one."""
    has_text = any(isinstance(phrase, str) for phrase in phrases)
    searches: dict[tuple[Path, Corpus], BaseTokenizer | None] = {}
    for path, kind in branches(pipeline.schedule.rows):
        source = "/".join(path)
        if not isinstance(kind, SpanRows) or kind.stores_padding:
            warnings.warn(
                f"Source {source or UNMIXED!r} has no corpus, and is not searched.",
                stacklevel=4,  # the caller of `find`, beyond its decorator
            )
            continue
        leaf = pipeline.leaves[pipeline.leaf_of(source)]
        for corpus in kind.corpora:
            own = (given or tokenizer_of(leaf, corpus)) if has_text else None
            if has_text and own is None:
                raise ValueError(
                    f"The tokenizer of source {source or UNMIXED!r} is not known. Give "
                    "--tokenizer, or search for ids."
                )
            searches[path, corpus] = own
    return searches


def _hits(
    phrases: list[Phrase], corpus: Corpus, tokenizer: BaseTokenizer | None
) -> list[tuple[Hit, int]]:
    patterns: list[Pattern] = []
    for number, phrase in enumerate(phrases):
        if not isinstance(phrase, str):
            patterns.append(Pattern(number, as_int32("The ids", phrase)))
        elif tokenizer:
            patterns += patterns_of(number, phrase, tokenizer)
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


def _hits_at(corpus: Corpus, start: int, stop: int) -> Iterator[Hit]:
    if not corpus.has_documents:
        yield from (Hit(None, tokens) for tokens in corpus.in_whole(start, stop))
        return
    places = documents_meeting(corpus.bounds, start, stop)
    yield from (Hit(document, None) for document in corpus.ids_of(places).tolist())
