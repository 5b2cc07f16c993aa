"""Which tokens of which files some rows can read. A view may have millions of ranges."""

import os
from collections.abc import Iterator

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.corpus import runs
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.order.ranges import Ranges, within
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.examples import Examples
from jaxlm_data.rows.pairs import Pairs
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.subset import Subset
from jaxlm_data.rows.zip import Zip

ByFile = dict[str, tuple[Ints, Ints]]  # the starts and stops of sorted, disjoint ranges


def token_count(rows: Rows) -> int:
    return sum(stop - start for _, start, stop in _reach(rows, ((0, len(rows)),)))


def by_file(rows: Rows) -> ByFile:
    found: dict[str, list[Ints]] = {}
    for home, start, stop in _reach(rows, ((0, len(rows)),)):
        for path, ranges in _in_files(home, start, stop):
            found.setdefault(path if "://" in path else os.path.realpath(path), []).append(ranges)
    return {path: runs.merged(*np.concatenate(some, 1)) for path, some in found.items()}


def shared(these: ByFile, those: ByFile) -> int:
    """Counts the tokens that lie in both."""
    total = 0
    for path in these.keys() & those.keys():
        _, starts, stops = runs.overlaps(*these[path], *those[path])
        total += int((stops - starts).sum())
    return total


def _reach(rows: Rows, ranges: Ranges) -> Iterator[tuple[Corpus | str, int, int]]:
    """Yields the ranges of tokens, in a corpus or a file, that some ranges of rows can read."""
    if isinstance(rows, Subset):
        yield from _reach(rows.parent, within(rows.ranges, ranges))
    elif isinstance(rows, Zip):
        for side in rows.sides.values():
            yield from _reach(side, ranges)
    elif isinstance(rows, Samples):
        for path, start, stop in (place for part in ranges for place in rows.row_places(*part)):
            yield path, start * rows.row_tokens, stop * rows.row_tokens
    else:
        documents = np.array(ranges)
        if isinstance(rows, Examples):
            documents = rows.documents(documents)
        for corpus in corpora_of(rows):
            by_document = isinstance(rows, Pairs | Examples)
            spans = corpus.bounds[documents].tolist() if by_document else [(0, len(corpus))]
            for start, stop in spans:
                yield corpus, start, stop


def _in_files(home: Corpus | str, start: int, stop: int) -> Iterator[tuple[str, Ints]]:
    """Yields each file with a row of starts and a row of stops."""
    if isinstance(home, str):
        yield home, np.array([[start], [stop]])
        return
    stream = home.streams["tokens"]
    starts, stops = runs.merged(*runs.runs_between(stream.table, start, stop))
    edges = np.array(stream.column.starts)
    owners, starts, stops = runs.overlaps(edges[:-1], edges[1:], starts, stops)
    cuts = owners.searchsorted(np.arange(len(edges)))
    for i, part in enumerate(stream.column.parts):
        if cuts[i] < cuts[i + 1]:
            mine = slice(cuts[i], cuts[i + 1])
            yield part.array.path, np.stack([starts[mine], stops[mine]]) - edges[i]
