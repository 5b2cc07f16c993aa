"""One epoch of a source, as tokens: which of them some draws score, and rows over the others.

Nothing here reads a token. Draws are followed down to their kind's rows, whose spans say what they
score. A whole epoch's spans say, in the same way, what the source means to score at all, so its
subsets and all that its kind drops or truncates need no rules of their own. The rest of an epoch is
the difference. The source is then made again over a view of just that, with nothing left to drop.

It takes a source whose epoch holds each row once, and whose rows are spans of one corpus.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jaxlm_data.arrays import NO_INTS, Array, Ints, in_chunks, spread_evenly
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.layout import Spans
from jaxlm_data.digests import digest
from jaxlm_data.order.ranges import Intervals, join_ranges, merge_ranges, subtract_ranges
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import ENDLESS, Options, Rows, has_own_take
from jaxlm_data.rows.examples import _files_of
from jaxlm_data.rows.grouping import GroupShuffle
from jaxlm_data.rows.holes import Documents
from jaxlm_data.rows.index_rows import BlockShuffle, IndexRows, Sample, Shuffle, Subset
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.origins import origins
from jaxlm_data.rows.span_rows import SpanRows, corpora_of, spans_by_layout
from jaxlm_data.rows.transform import Transform
from jaxlm_data.rows.tree import ends, lineage
from jaxlm_data.rows.windows import Windows

R = TypeVar("R", bound=Rows)

_FOLLOWED = 1 << 18  # draws at a time
_SLOTS = 1 << 28  # in the rows whose spans are taken at a time
_SAMPLED = 1 << 12  # rows


class NoEpoch(Exception):
    """A source has no epoch of tokens. The message says why, as a clause about "it"."""


class Epoch:
    """The rows of a source that go once over its data, without the `repeat`s above them.

    Attributes:
        kinds: By path, its rows of a corpus. There are several in a mixture that is shuffled.

    Raises:
        NoEpoch: The source has none.
    """

    def __init__(self, source: Rows) -> None:
        self.source = self.rows = inner = source
        while not has_own_take(inner) and (parent := inner._wrapped_rows()) is not None:
            if isinstance(inner, IndexRows):
                self.rows = parent
            inner = parent
        for rows in lineage(self.rows):
            if reason := _why_not_once(rows):
                raise NoEpoch(reason)
        found = ((node.path, node.rows) for node in ends(self.rows))
        self.kinds = {path: kind for path, kind in found if isinstance(kind, SpanRows)}
        views = {(_files_of(c), c.view.identity) for c in corpora_of(self.rows)}
        if len(views) < len(self.kinds):
            raise NoEpoch("it is a shuffled mixture that has the same data twice")

    def __len__(self) -> int:
        return len(self.rows)

    def targets(
        self, epoch: int, draws: Sequence[range], excluded: Mapping[Path, Documents]
    ) -> Iterator[tuple[Path, bool, Intervals]]:
        """Yields what some draws of an epoch would score, in parts that are each merged.

        Yields:
            A kind's path, whether an exclusion blanks the tokens, and their ranges in its corpus.
        """
        for path, (indices, own_epoch) in self._kinds_rows(epoch, draws).items():
            kind = self.kinds[path]
            corpus, shift = kind.corpora[0], kind.layouts[0].lead
            if type(kind).spans is not Windows.spans:
                corpus.view.require_ends()  # which a missing shard may hide
            # The token after an excluded one is the target of a blank slot.
            holes = excluded[path].intervals(corpus) if path in excluded else (NO_INTS, NO_INTS)
            holes = merge_ranges(holes[0], holes[1] + shift)
            for ranges in _targets_of(kind, indices, own_epoch):
                kept = subtract_ranges(ranges, holes) if len(holes[0]) else ranges
                yield path, False, kept
                if kept is not ranges:
                    yield path, True, subtract_ranges(ranges, kept)

    def all_targets(self, epoch: int, path: Path) -> Intervals:
        """Returns all that an epoch scores of one kind's corpus."""
        kind = self.kinds[path]
        if all(map(_keeps_every_row, lineage(self.rows))):
            return join_ranges(_targets_of(kind, np.ones(len(kind), bool), epoch))
        chosen = self._kinds_rows(epoch, [range(len(self))])
        return join_ranges(_targets_of(kind, *chosen[path]) if path in chosen else ())

    def _kinds_rows(self, epoch: int, draws: Sequence[range]) -> dict[Path, tuple[Array, int]]:
        """Returns each kind's rows among some draws, and its epoch.

        They come as sorted indices if they are few, and else as a flag for each row.
        """
        are_few = 16 * sum(map(len, draws)) < len(self)
        flags = {} if are_few else {p: np.zeros(len(k), bool) for p, k in self.kinds.items()}
        found: dict[Path, list[Ints]] = {}
        epochs: dict[Path, int] = {}
        for indices in (c for run in draws for c in in_chunks(run.start, run.stop, _FOLLOWED)):
            for origin in origins(self.rows, indices, np.full(len(indices), epoch)):
                path = origin.path
                if (origin.epochs != epochs.setdefault(path, int(origin.epochs[0]))).any():
                    raise NoEpoch("its order mixes the rows of several epochs")
                if are_few:
                    found.setdefault(path, []).append(origin.indices)
                else:
                    flags[path][origin.indices] = True
        rows = flags | {path: np.unique(np.concatenate(some)) for path, some in found.items()}
        distinct = sum(len(each) if are_few else np.count_nonzero(each) for each in rows.values())
        if distinct < sum(map(len, draws)):
            raise NoEpoch("its order repeats rows within an epoch")
        return {path: (rows[path], own_epoch) for path, own_epoch in epochs.items()}

    def sample_digest(self, epoch: int) -> str:
        """Hashes some rows' spans, by which a cache notices an edit to a user's class."""
        indices = spread_evenly(len(self), 64)
        sampled = origins(self.rows, indices, np.full(len(indices), epoch))
        spans = (_spans(self.kinds[each.path], each.indices, each.epochs) for each in sampled)
        return digest([[each.start.tolist(), each.stop.tolist()] for each in spans])

    def made_over(self, views: Mapping[Path, Corpus]) -> Rows | None:
        """Returns the source's rows of one epoch over other corpora, or None if there are none."""
        return _remake(self.source, (), views)


def _why_not_once(rows: Rows) -> str:
    name = type(rows).__name__
    if rows._is_plain or has_own_take(rows):
        return f"{name} does not say which tokens its rows hold"
    if isinstance(rows, SpanRows) and rows.stores_padding:
        return "its rows are ready-made"
    if isinstance(rows, Sample) or (isinstance(rows, SpanRows) and len(rows) == ENDLESS):
        return "it draws with replacement"
    if (isinstance(rows, SpanRows) and len(rows.layouts) > 1) or (
        isinstance(rows, Transform) and len(rows.sides) > 1
    ):
        return f"each row of {name} joins several sequences"
    if isinstance(rows, SpanRows):
        joins_documents = rows.layouts[0].joined and rows.crosses_documents
        return f"{name} has an order of its own" if joins_documents else ""
    if isinstance(rows, Mixture):
        return "" if rows.holds_each_row_once else "it is a weighted mixture, shuffled or cut"
    if len(rows) > len(rows._parents_at(0)[0].rows):
        return "it is shuffled or cut after a repeat, so its epochs are mixed"
    return ""


def _keeps_every_row(rows: Rows) -> bool:
    return not isinstance(rows, IndexRows) or type(rows) in (Shuffle, BlockShuffle, GroupShuffle)


def _spans(kind: SpanRows, indices: Ints, epochs: Ints) -> Spans:
    return spans_by_layout(kind, indices, epochs)[0][1]


def _targets_of(kind: SpanRows, rows: Array, epoch: int) -> Iterator[Intervals]:
    """Takes the rows as `Epoch._kinds_rows` gives them."""
    (layout,) = kind.layouts
    context, step = layout.corpus.view.context, max(_SLOTS // max(layout.length, 256), 1)
    for at in range(0, len(rows), step):
        some = rows[at : at + step]
        indices = at + np.flatnonzero(some) if some.dtype == bool else some
        if len(indices):
            spans = kind._spans_used_up(indices, np.full(len(indices), epoch))
            starts = spans.start + layout.lead + (0 if spans.context is None else spans.context)
            stops = spans.stop
            starts, stops = merge_ranges(starts[starts < stops], stops[starts < stops])
            if len(context) and len(starts):
                masked = context[slice(*context.searchsorted([starts[0], stops[-1]]))]
                starts, stops = subtract_ranges((starts, stops), (masked, masked + 1))
            yield starts, stops


def scores_first_tokens(kind: SpanRows) -> bool:
    """Whether a document's first token is a target, as it is where a span runs on into it."""
    (layout,) = kind.layouts
    if not layout.lead or not layout.corpus.has_documents:
        return True
    if layout.cut_at_documents or not kind.crosses_documents:
        return False
    if type(kind).spans is Windows.spans:
        return True
    # A user's kind need not say that it keeps to documents.
    indices = spread_evenly(len(kind), _SAMPLED)
    spans, bounds = _spans(kind, indices, np.zeros_like(indices)), layout.corpus.bounds
    return bool((bounds.searchsorted(spans.start, "right") < bounds.searchsorted(spans.stop)).any())


def _remake(rows: Rows, path: Path, views: Mapping[Path, Corpus]) -> Rows | None:
    if isinstance(rows, SpanRows):
        return _remake_kind(rows, views[path]) if len(views[path]) else None
    if isinstance(rows, Mixture):
        sources = {name: _remake(s, (*path, name), views) for name, s in rows._sources.items()}
        kept = {name: source for name, source in sources.items() if source is not None}
        return rows.holding(kept) if kept else None
    assert isinstance(rows, IndexRows | Transform)
    parent = _remake(rows.parent, path, views)
    if parent is None:
        return None
    if isinstance(rows, Transform):
        return rows._wrap_instead(parent)
    if rows.keeps_order or isinstance(rows, Subset) or len(rows) < len(rows.parent):
        return parent  # the view holds only what it chose
    if isinstance(rows, BlockShuffle):
        return BlockShuffle(parent, rows._seed, rows.block, rows.window)
    if isinstance(rows, GroupShuffle):
        return GroupShuffle(parent, rows._seed, rows.group)
    if isinstance(rows, Shuffle):
        return Shuffle(parent, rows._seed)
    return _remake_order(rows, parent)


def _remake_kind(kind: SpanRows, view: Corpus) -> Rows | None:
    options = kind._options
    if isinstance(options, Options) and type(kind).__init__ is options._kind.__init__:
        again = type(kind)(view, **options.to_dict() | kind._keeping_all)
    else:
        again = _call_again(kind, kind.corpora[0], view)
    return again if len(again) else None


def _remake_order(order: IndexRows, parent: Rows) -> Rows:
    """A user's order may hold a table that was made for the old rows, so it is tried out."""
    again = _call_again(order, order.parent, parent)
    try:
        is_sound = len(again) == len(parent) and Epoch(again)._kinds_rows(0, [range(len(again))])
    except (IndexError, NoEpoch):
        is_sound = False
    if not is_sound:
        name = type(order).__name__
        raise NoEpoch(f"{name}, made again over its unread rows, does not give each of them once")
    return again


def _call_again(rows: R, old: object, new: object) -> R:
    """Makes a user's rows as they were made, but from something else."""
    arguments, options = rows._arguments
    if not any(each is old for each in itertools.chain(arguments, options.values())):
        what = "corpus" if isinstance(old, Corpus) else "parent"
        raise NoEpoch(
            f"{type(rows).__name__} cannot be made again over what is unread, since its {what} "
            "was not one of its arguments"
        )
    return type(rows)(
        *(new if each is old else each for each in arguments),
        **{name: new if each is old else each for name, each in options.items()},
    )


def count_missed(kind: SpanRows, epoch: int, unread: int) -> int:
    """Counts the tokens of an unread view that a kind, made again over it, would not score."""
    starts, stops = join_ranges(_targets_of(kind, np.ones(len(kind), bool), epoch))
    return unread - int((stops - starts).sum())
