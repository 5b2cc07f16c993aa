"""Which tokens a source can read, and so whether an evaluation set is held out of training.

A view may have millions of ranges, and every host loads the config. So two sources are compared
only if they read the same tokens, and document by document only if their parts of those overlap.
"""

import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.config.run import Leaf
from jaxlm_data.corpus import runs
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.views import Cut, Selection
from jaxlm_data.order.ranges import Ranges, within
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.examples import Examples
from jaxlm_data.rows.pairs import Pairs
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.subset import Subset
from jaxlm_data.rows.zip import Zip

Arrays = list[tuple[Hashable, int, int]]  # a corpus's stored arrays, and where they lie in it
Extent = dict[Hashable, tuple[Ints, Ints]]  # sorted, disjoint ranges in each of some arrays


class _Reach(NamedTuple):
    corpus: Corpus
    start: int
    stop: int
    tokens: int  # fewer than those values, where ready-made rows store other columns among them


def token_count(rows: Rows) -> int:
    return sum(each.tokens for each in _reach(rows, ((0, len(rows)),)))


def refuse_shared_tokens(trained: Mapping[str, Leaf], held_out: Mapping[str, Leaf]) -> None:
    files = functools.cache(_files_of)
    for (name, source), leaf in itertools.product(trained.items(), held_out.values()):
        if share := _shared(source.kept, leaf.kept, files):
            raise ValueError(
                f"{100 * share:.3g}% of the tokens of this set are also in the training source "
                f"{name!r}, so its loss would look too good. Give them different parts, as with "
                "split: {weights: [99, 1], part: 0} there and part: 1 here. If it is meant so, add "
                "overlaps_training: true here."
            )


def _shared(trained: Rows, held_out: Rows, files: Callable[[Corpus], Arrays]) -> float:
    """Returns the share of the held-out tokens that training can read, or a copy of them."""
    these, those = ({c.whole for c in corpora_of(rows)} for rows in (trained, held_out))
    arrays = {whole: files(whole) for whole in these | those}
    for one, other in itertools.product(these - those, those):
        if len(one) == len(other) and one.describe(False) == other.describe(False):
            arrays[one] = arrays[other]
    names = [{key for whole in some for key, _, _ in arrays[whole]} for some in (these, those)]
    if names[0].isdisjoint(names[1]):
        return 0
    for before_choices in (True, False):
        mine, theirs = (_extent(rows, arrays, before_choices) for rows in (trained, held_out))
        both = (runs.overlaps(*mine[key], *theirs[key])[1:] for key in mine.keys() & theirs.keys())
        if not (shared := sum(map(_size, both))):
            return 0
    return shared / sum(map(_size, theirs.values()))


def _size(ranges: tuple[Ints, ...]) -> int:
    return int((ranges[1] - ranges[0]).sum())


def _files_of(whole: Corpus) -> Arrays:
    column = whole.streams["tokens"].column
    keys: list[Hashable] = [
        (a.path if "://" in a.path else os.path.realpath(a.path), a.name, a.offset)
        for a in (part.array for part in column.parts)
    ]
    if whole.store.identity is None:
        keys = [whole.store]
    return list(zip(keys, column.starts, column.starts[1:], strict=False))


def _extent(rows: Rows, arrays: Mapping[Corpus, Arrays], before_choices: bool) -> Extent:
    """`before_choices` takes all the documents that a view has chosen from, which is quick."""
    found: dict[Hashable, list[Ints]] = {}
    for corpus, start, stop, _ in _reach(rows, ((0, len(rows)),)):
        view = corpus.view
        while before_choices and view.recipe is not None and isinstance(view, Cut | Selection):
            view = view.parent
            start, stop = 0, view.size
        keys, firsts, lasts = zip(*arrays[corpus.whole], strict=True)
        ranges = runs.merged(*runs.runs_between(view.table, start, stop))
        owners, starts, stops = runs.overlaps(np.array(firsts), np.array(lasts), *ranges)
        cuts = owners.searchsorted(np.arange(len(keys) + 1))
        for i in np.flatnonzero(np.diff(cuts)).tolist():
            mine = slice(cuts[i], cuts[i + 1])
            found.setdefault(keys[i], []).append(np.stack([starts[mine], stops[mine]]) - firsts[i])
    return {key: runs.merged(*np.concatenate(some, 1)) for key, some in found.items()}


def _reach(rows: Rows, ranges: Ranges) -> Iterator[_Reach]:
    """Yields the ranges of corpora that some ranges of rows can read."""
    if isinstance(rows, Subset):
        yield from _reach(rows.parent, within(rows.ranges, ranges))
    elif isinstance(rows, Zip):
        for side in rows.sides.values():
            yield from _reach(side, ranges)
    elif isinstance(rows, Samples):
        stride = len(rows.corpora[0]) // max(len(rows), 1)
        for start, stop in ranges:
            tokens = (stop - start) * rows.row_tokens
            yield _Reach(rows.corpora[0], start * stride, stop * stride, tokens)
    else:
        for corpus in corpora_of(rows):
            spans = [(0, len(corpus))]
            if isinstance(rows, Pairs | Examples):
                spans = corpus.bounds[rows.kept.of_rows(np.array(ranges))].tolist()
            yield from (_Reach(corpus, start, stop, stop - start) for start, stop in spans)
