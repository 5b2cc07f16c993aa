"""A phase of a run: where its sources begin, from the `Progress` before it.

Here a *source* is whatever a mixture that is read in order draws from, unless that is another such
mixture. `matching.py` finds each one's past, and `Phase` starts it in one of three ways:

- It is unchanged, and *goes on* from its position.
- It has changed, and first reads the *unread rest* of its epoch (`rows/epochs.py`).
- Nothing of it has been read, and it starts *anew*.

The mixtures keep their blends, whose rows count from the start of the whole run, and only hand out
other draws. So a phase in which nothing has changed gives the very batches of a resume.

Finite rows need more care, since they must end where their sources do. Each part of the pipeline
knows how many rows are `left` of its present epoch, and a mixture without weights holds just those.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxlm_data.arrays import NO_INTS, Ints, count_up
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.known_shards import KnownShards, places_of, union, without
from jaxlm_data.corpus.unread import Pieces, Unread
from jaxlm_data.digests import digest
from jaxlm_data.errors import ResumeError
from jaxlm_data.feed import progress as progresses
from jaxlm_data.feed.matching import Match, Newcomer, Other, match_sources
from jaxlm_data.feed.progress import MixtureProgress, Progress, SourceProgress, Tokens
from jaxlm_data.feed.state import rows_difference
from jaxlm_data.order.ranges import Intervals, join_ranges, subtract_ranges
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import ENDLESS, Rows, has_own_take
from jaxlm_data.rows.continued import Continued, Rest
from jaxlm_data.rows.epochs import Epoch, NoEpoch, count_missed
from jaxlm_data.rows.index_rows import Subset
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import SpanRows, corpora_of
from jaxlm_data.rows.tree import UNMIXED, describe, ends, lineage, rewrap

Start = Literal["goes on", "unread rest", "anew"]


class Source(NamedTuple):
    """A source as a phase begins it.

    Attributes:
        tables: By path, the run table from each of its corpora to the known shards.
        earlier: Its own past, if it has one.
    """

    rows: Rows
    progress: SourceProgress
    epoch: Epoch | None
    tables: dict[Path, Ints]
    start: Start = "anew"
    rest: Rest | None = None
    earlier: SourceProgress | None = None

    def shown(self) -> Intervals:
        """Returns where all the tokens of its views lie among the known shards."""
        return join_ranges(
            progresses.to_known(corpus, self.tables[path], (np.array([0]), np.array([len(corpus)])))
            for path, corpus in _corpora_of(self.rows).items()
        )

    @property
    def has_new_shards(self) -> bool:
        return bool(self.earlier and without(self.progress.present, self.earlier.shards))


class _Begun(NamedTuple):
    """A source or a mixture, as the rows above it are to draw it."""

    rows: Rows
    first_draw: int
    left: int  # of its present epoch
    is_unchanged: bool


class Phase:
    """Continues some rows after `before`, from the run's row `first_row` on.

    Attributes:
        rows: The rows of the whole run, of which those before `first_row` may not be read.
        sources, mixtures: How each begins, by its path.
        shards: All that the run has had, with this phase's.
        retired: The earlier sources that none of them continues.
        tokens_seen: Those of the earlier phases, under the names that their sources have now.

    Raises:
        ResumeError: A source has changed that has no epoch of tokens.
    """

    def __init__(self, rows: Rows, before: Progress | None, first_row: int) -> None:
        self.shards = before.shards.copy() if before else KnownShards()
        self._earlier_mixtures = before.mixtures if before else {}
        self.sources = {
            path: _without_past(each, path, self.shards)
            for path, each, _ in draws_within(rows, 0)
            if mixture_in_order(each) is None
        }
        self._matches, self.retired = match_sources(
            before.sources if before else [],
            {path: Newcomer(s.rows, s.progress, s.shown) for path, s in self.sources.items()},
        )
        self.mixtures: dict[Path, MixtureProgress] = {}
        if mixture_in_order(rows) is None:
            begun = self._begin_source((), in_whole_epochs=False)
        else:
            begun = self._begin_mixture(rows, (), first_row, in_whole_epochs=False)
        self.rows, stop = begun.rows, min(first_row + begun.left, ENDLESS)
        if source := self.sources.get(()):
            self.rows = Continued(rows, stop, first_row, source.progress.position, source.rest)
        elif stop != len(rows):
            self.rows = Continued(begun.rows, stop, first_row, first_row)
        names = {s.earlier.name: s.progress.name for s in self.sources.values() if s.earlier}
        self.tokens_seen: dict[str, int] = {}
        for name, count in before.tokens_seen.items() if before else ():
            name = names.get(name, name)
            self.tokens_seen[name] = self.tokens_seen.get(name, 0) + count

    @property
    def begun(self) -> int:
        """How many of the rows count as read already, towards the end of finite ones."""
        return (self.mixtures.get(()) or self.sources[()].progress).begun

    # Where each part begins. `in_whole_epochs` says that the mixture above has no weights.

    def _begin_mixture(self, rows: Rows, path: Path, start: int, in_whole_epochs: bool) -> _Begun:
        mixture = mixture_in_order(rows)
        assert mixture is not None
        sources, is_whole = {}, mixture.holds_each_row_once
        for source, planned, name, _ in mixture._parents_at(start):
            inner = (*path, str(name))
            if mixture_in_order(source) is None:
                sources[inner[-1]] = self._begin_source(inner, is_whole)
                continue
            # Stages that weigh within it were placed by the rows that the blend gives it.
            earlier = self._earlier_mixtures.get("/".join(inner))
            drawn = planned if name in mixture.followers else earlier.position if earlier else 0
            sources[inner[-1]] = self._begin_mixture(source, inner, drawn, is_whole)
        lefts, size = [source.left for source in sources.values()], len(mixture)
        earlier = self._earlier_mixtures.get("/".join(path))
        if earlier is not None and list(earlier.names) != list(sources):
            earlier = None
        is_spent = in_whole_epochs and (earlier.is_spent if earlier else not any(lefts))
        is_unchanged = all(source.is_unchanged for source in sources.values())
        if earlier and is_unchanged and earlier.size == size:
            begun = earlier.begun
        elif (needed := mixture.rows_to_cover(lefts, start)) is None:
            begun = start if path else min(start, len(rows))
        elif is_spent:
            begun = len(rows) - needed
        else:
            begun = size - needed if needed or is_unchanged else 0
        self.mixtures[path] = MixtureProgress(mixture.names, size, start, begun, is_spent)
        first_draws = [source.first_draw for source in sources.values()]
        continued = mixture.continued(
            {name: source.rows for name, source in sources.items()}, start, first_draws, lefts
        )
        left = rows_left(len(rows), begun, in_whole_epochs and not is_spent)
        return _Begun(rewrap(rows, lambda _: continued), start, left, is_unchanged)

    def _begin_source(self, path: Path, in_whole_epochs: bool) -> _Begun:
        source = self.sources[path]
        try:
            source = _find_start(source, self._matches[path], path, in_whole_epochs)
        except NoEpoch as reason:
            raise _refusal(source.progress.name, f"has changed, and {reason}") from None
        self.sources[path] = source
        rows, progress = source.rows, source.progress
        first_draw = max(progress.position, 0)  # a rest may have more rows than an epoch
        if source.rest:
            rows = Continued(rows, len(rows), first_draw, progress.position, source.rest)
        left = rows_left(len(rows), progress.begun, in_whole_epochs and not progress.is_spent)
        return _Begun(rows, first_draw, left, source.start == "goes on")

    def carried_exclusions(self) -> Iterator[tuple[Path, Ints]]:
        """Yields the documents that earlier phases excluded, by the numbers that they have now."""
        for path, source in self.sources.items():
            for inner, whole in whole_corpora(source.rows) if source.progress.excluded else ():
                table = self.shards.add(whole)
                starts, stops = progresses.in_whole(source.progress.excluded, table)
                if len(starts):
                    whole.require_documents("Keeping an earlier exclusion", with_ends=False)
                    firsts = whole.bounds.searchsorted(starts, "right") - 1
                    counts = whole.bounds.searchsorted(stops) - firsts
                    yield (*path, *inner), count_up(firsts, counts)


def _without_past(rows: Rows, path: Path, shards: KnownShards) -> Source:
    try:
        epoch, no_epoch = Epoch(rows), ""
    except NoEpoch as reason:
        epoch, no_epoch = None, str(reason)
    corpora, size = _corpora_of(rows), 0 if epoch is None else len(epoch)
    tables = {inner: shards.add(corpus) for inner, corpus in corpora.items()}
    present = [each for p, corpus in corpora.items() for each in places_of(corpus, tables[p])]
    views = [corpus.view.identity for corpus in corpora.values()]
    views += [part.ranges for part in lineage(rows) if isinstance(part, Subset)]
    progress = SourceProgress(
        "/".join(path) or UNMIXED,
        rows=describe(rows, max(size, 1)),
        described=max(size, 1),
        no_epoch=no_epoch,
        shards=union(present),
        present=present,
        data=digest([present, views]),
        epoch_rows=size,
    )
    return Source(rows, progress, epoch, tables)


def _find_start(source: Source, match: Match, path: Path, in_whole_epochs: bool) -> Source:
    new, own = source.progress, match.own
    excluded = [
        each
        for other, shards, _ in match.others
        for each in progresses.tokens_within(other, other.excluded, shards)
    ]
    if own is not None:
        own = own._replace(is_spent=own.is_spent and in_whole_epochs)
        new, excluded = (
            new._replace(shards=union(new.shards, own.shards)),
            [*own.excluded, *excluded],
        )
    source = source._replace(progress=new._replace(excluded=tuple(excluded)), earlier=own)
    if own is not None and match.is_same and (going_on := _go_on(source, own)):
        return going_on
    if own is not None and own.position and (cause := own.no_epoch or new.no_epoch):
        found = rows_difference(own.rows, describe(source.rows, own.described), path)
        change = f" ({found.phrase('before', 'now')})" if found else ""
        raise _refusal(new.name, f"has changed{change}, and {cause}")
    return (
        source
        if source.epoch is None
        else _begin_changed(source, own, match.others, in_whole_epochs)
    )


def _go_on(source: Source, own: SourceProgress) -> Source | None:
    """A source that was reading an unread rest gets that again, unless it no longer comes out."""
    new, rest = source.progress, None
    if own.rest_rows and not own.is_finished:
        rest = _make_rest(source, own.epoch, own.used[: own.before_rest])
        if rest is None or len(rest.rows) != own.rest_rows:
            return None
    progress = own._replace(
        name=new.name, is_retired=False, shards=new.shards, present=new.present, data=new.data
    )
    return source._replace(progress=progress, start="goes on", rest=rest)


def _begin_changed(
    source: Source, own: SourceProgress | None, others: Sequence[Other], in_whole_epochs: bool
) -> Source:
    used: list[Tokens]
    before = [own] if own else [other.progress for other in others if other.has_let_go]
    is_spent = in_whole_epochs and bool(before) and all(each.is_spent for each in before)
    if own is None:
        epochs = (each.epoch + (each.is_finished and not is_spent) for each in before)
        epoch, used = min(epochs, default=0), []
    elif own.is_finished and not is_spent and not without(source.progress.present, own.present):
        epoch, used = own.epoch + 1, []
    else:
        epoch, used = own.epoch, list(own.used)
    for other, shards, _ in others:
        if not other.is_finished or epoch <= other.epoch:
            used += progresses.tokens_within(other, other.used, shards)
    size = source.progress.epoch_rows
    progress = source.progress._replace(epoch=epoch, position=epoch * size, used=tuple(used))
    if not used:
        return source._replace(progress=progress, start="unread rest" if epoch else "anew")
    rest = _make_rest(source, epoch, progress.used)
    count = len(rest.rows) if rest else 0
    # The rest is the first epoch of finite rows, or if they have given all, their last.
    end = len(source.rows) if is_spent and len(source.rows) != ENDLESS else size
    progress = progress._replace(
        position=(epoch + 1) * size - count,
        begun=end - count,
        is_spent=is_spent or not count,
        rest_rows=count,
        before_rest=len(used),
    )
    return source._replace(progress=progress, start="unread rest", rest=rest)


def mixture_in_order(rows: Rows) -> Mixture | None:
    """Returns the mixture whose draws these rows pass straight on, if there is one."""
    while not has_own_take(rows) and (inner := rows._wrapped_rows()) is not None:
        rows = inner
    return rows if isinstance(rows, Mixture) and not has_own_take(rows) else None


def draws_within(rows: Rows, draws: int, path: Path = ()) -> Iterator[tuple[Path, Rows, int]]:
    """Yields the rows, and each mixture and source within them, with its part of some draws."""
    yield path, rows, draws
    if (mixture := mixture_in_order(rows)) is not None:
        for source, count, name, _ in mixture._parents_at(draws):
            yield from draws_within(source, count, (*path, str(name)))


def whole_corpora(source: Rows) -> list[tuple[Path, Corpus]]:
    """Returns each corpus of a source as it was opened, with its path in the source."""
    found = ((node.path, each.whole) for node in ends(source) for each in corpora_of(node.rows))
    return list(dict.fromkeys(found))


def _corpora_of(source: Rows) -> dict[Path, Corpus]:
    """Returns the corpus of each kind in a source. Of a row's several, it is the first."""
    kinds = ((node.path, node.rows) for node in reversed(list(ends(source))))
    return {
        path: kind.corpora[0]
        for path, kind in kinds
        if isinstance(kind, SpanRows) and not kind.stores_padding
    }


def rows_left(length: int, begun: int, owes_an_epoch: bool) -> int:
    """Counts the rows to the end of finite rows. At that end, it may be all of their next epoch."""
    if length == ENDLESS:
        return ENDLESS
    if begun <= 0:
        return length - begun
    return -begun % length or (length if owes_an_epoch else 0)


def _refusal(name: str, cause: str) -> ResumeError:
    return ResumeError(
        f"Source {name!r} {cause}. So it has no unread rest to go on with. Keep it as it was; or "
        "to start it anew, which may repeat what it has given, mix it in under a new name."
    )


def _make_rest(source: Source, epoch: int, used: tuple[Tokens, ...]) -> Rest | None:
    """Returns rows over what an epoch of a source scores but for `used`, if there is any."""
    rows, views = source.epoch, dict[Path, Unread]()
    assert rows is not None
    key = [source.progress.rows, rows.sample_digest(epoch), epoch, progresses.digest_of(used)]
    for path, kind in rows.kinds.items():
        table = source.tables[path]
        name = digest([*key, path, table.tolist()])
        find = functools.partial(_find_pieces, rows, epoch, path, used, table)
        views[path] = Unread(kind.corpora[0].view, name, find)
    again = rows.made_over(
        {p: rows.kinds[p].corpora[0]._through(view) for p, view in views.items()}
    )
    made = Epoch(again).kinds if again is not None else {}
    for path, kind in rows.kinds.items():
        _check_keeps_all(kind, made.get(path), views[path], epoch)
    if again is None:
        return None
    unread, total = map(sum, zip(*(view.counts for view in views.values()), strict=True))
    selected = digest([view.selection_digest for view in views.values()])
    return Rest(again, epoch, (epoch + 1) * len(rows), selected, unread, total)


def _find_pieces(
    rows: Epoch, epoch: int, path: Path, used: Sequence[Tokens], table: Ints
) -> Pieces:
    """Each run of unread targets gets the token before it, as any span has."""
    kind, targets = rows.kinds[path], rows.all_targets(epoch, path)
    starts, stops = subtract_ranges(targets, progresses.used_up(kind.corpora[0], used, table))
    unread, total = (int((b - a).sum()) for a, b in ((starts, stops), targets))
    shift = kind.layouts[0].lead
    starts = starts - shift
    # A span that keeps to one document has a piece's first token only as an input.
    return Pieces(
        starts, stops, starts if shift and kind.crosses_documents else NO_INTS, unread, total
    )


def _check_keeps_all(kind: SpanRows, again: SpanRows | None, view: Unread, epoch: int) -> None:
    """A user's kind may drop a last row that is not full, as in any epoch, but no more."""
    if type(kind).__module__.startswith("jaxlm_data.") or not view.size:
        return
    unread, _ = view.counts
    missed = unread if again is None else count_missed(again, epoch, unread)
    if missed > kind.layouts[0].length:
        raise NoEpoch(
            f"{type(kind).__name__}, made again over its {unread:,} unread tokens, leaves out "
            f"{missed:,} of them"
        )
