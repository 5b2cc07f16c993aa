"""A phase of a run: where its sources begin, from the `Progress` before it.

Here a *source* is whatever a mixture that is read in order draws from, unless that is another such
mixture. `Phase` finds each one's past, by its name and its shards, and starts it in one of 3 ways:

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
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Ints, count_up
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.corpus.known_shards import KnownShards
from jaxlm_data.corpus.unread import Pieces, Unread
from jaxlm_data.errors import ResumeError
from jaxlm_data.feed import progress as progresses
from jaxlm_data.feed.progress import MixtureProgress, Progress, SourceProgress, Tokens
from jaxlm_data.feed.state import rows_difference
from jaxlm_data.order.ranges import subtract_ranges
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import ENDLESS, Rows, has_own_take
from jaxlm_data.rows.continued import Continued, Rest
from jaxlm_data.rows.epochs import Epoch, NoEpoch, count_missed
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import SpanRows, corpora_of
from jaxlm_data.rows.tree import UNMIXED, describe, ends, rewrap

Start = Literal["goes on", "unread rest", "anew"]


class Source(NamedTuple):
    """A source as a phase begins it.

    Attributes:
        tables: By path, the run table from each of its corpora to the known shards.
        earlier: The name that it had, if it has a past of its own.
    """

    rows: Rows
    progress: SourceProgress
    start: Start
    epoch: Epoch | None
    tables: dict[Path, Ints]
    rest: Rest | None = None
    earlier: str | None = None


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
        self._earlier = before.sources if before else []
        self._earlier_mixtures = before.mixtures if before else {}
        self._names = {
            _name(p) for p, each, _ in draws_within(rows, 0) if mixture_in_order(each) is None
        }
        self.retired = list(self._earlier)  # less each that is found to go on here
        self.sources: dict[Path, Source] = {}
        self.mixtures: dict[Path, MixtureProgress] = {}
        if mixture_in_order(rows) is None:
            begun = self._begin_source(rows, (), in_whole_epochs=False)
        else:
            begun = self._begin_mixture(rows, (), first_row, in_whole_epochs=False)
        self.rows, stop = begun.rows, min(first_row + begun.left, ENDLESS)
        if source := self.sources.get(()):
            self.rows = Continued(rows, stop, first_row, source.progress.position, source.rest)
        elif stop != len(rows):
            self.rows = Continued(begun.rows, stop, first_row, first_row)
        self.tokens_seen = dict(before.tokens_seen) if before else {}
        for path, source in self.sources.items():
            if source.earlier not in self._names and source.earlier in self.tokens_seen:
                self.tokens_seen[_name(path)] = self.tokens_seen.pop(source.earlier)

    # Where each part begins. `in_whole_epochs` says that the mixture above has no weights.

    def _begin_mixture(self, rows: Rows, path: Path, start: int, in_whole_epochs: bool) -> _Begun:
        mixture = mixture_in_order(rows)
        assert mixture is not None
        sources, is_whole = {}, mixture.holds_each_row_once
        for source, planned, name, _ in mixture._parents_at(start):
            inner = (*path, str(name))
            if mixture_in_order(source) is None:
                sources[inner[-1]] = self._begin_source(source, inner, is_whole)
                continue
            # Stages that weigh within it were placed by the rows that the blend gives it.
            earlier = self._earlier_mixtures.get("/".join(inner))
            drawn = planned if name in mixture.followers else earlier.position if earlier else 0
            sources[inner[-1]] = self._begin_mixture(source, inner, drawn, is_whole)
        earlier, size = self._earlier_mixtures.get("/".join(path)), len(mixture)
        is_spent = earlier is not None and earlier.is_spent and in_whole_epochs
        is_unchanged = earlier is not None and list(earlier.names) == list(sources)
        is_unchanged &= all(source.is_unchanged for source in sources.values())
        lefts = [source.left for source in sources.values()]
        if earlier and is_unchanged and earlier.size == size:
            begun = earlier.begun
        elif (needed := mixture.rows_to_cover(lefts, start)) is None:
            begun = start if path else min(start, len(rows))
        elif is_spent:
            begun = len(rows) - needed
        else:
            begun = size - needed if needed else 0
        self.mixtures[path] = MixtureProgress(mixture.names, size, start, begun, is_spent)
        first_draws = [source.first_draw for source in sources.values()]
        continued = mixture.continued(
            {name: source.rows for name, source in sources.items()}, start, first_draws, lefts
        )
        left = rows_left(len(rows), begun, in_whole_epochs and not is_spent)
        return _Begun(rewrap(rows, lambda _: continued), start, left, is_unchanged)

    def _begin_source(self, rows: Rows, path: Path, in_whole_epochs: bool) -> _Begun:
        try:
            source = self._find_start(rows, path, in_whole_epochs)
        except NoEpoch as reason:
            raise _refusal(_name(path), f"has changed, and {reason}") from None
        self.sources[path], progress = source, source.progress
        first_draw = max(progress.position, 0)  # a rest may have more rows than an epoch
        if source.rest:
            rows = Continued(rows, len(rows), first_draw, progress.position, source.rest)
        left = rows_left(len(rows), progress.begun, in_whole_epochs and not progress.is_spent)
        return _Begun(rows, first_draw, left, source.start == "goes on")

    def _find_start(self, rows: Rows, path: Path, in_whole_epochs: bool) -> Source:
        name = _name(path)
        try:
            epoch = Epoch(rows)
        except NoEpoch as reason:
            epoch, new = None, SourceProgress(name, describe(rows, 1), 1, no_epoch=str(reason))
        numbers = {inner: self.shards.add(corpus) for inner, corpus in _corpora_of(rows).items()}
        tables = {inner: self.shards.table_of(some) for inner, some in numbers.items()}
        shards = set().union(*numbers.values())
        if epoch is not None:
            new = SourceProgress(
                name, describe(rows, len(epoch)), len(epoch), epoch_rows=len(epoch)
            )
        own = self._own_past(rows, new, shards)
        new = new._replace(
            shards=sorted(shards.union(own.shards if own else ())), present=sorted(shards)
        )
        source = Source(rows, new, "anew", epoch, tables, earlier=own and own.name)
        if own is not None:
            self.retired = [each for each in self.retired if each is not own]
            own = own._replace(is_spent=own.is_spent and in_whole_epochs)
            if _is_same(rows, own, new):
                same = own._replace(
                    name=name, is_retired=False, shards=new.shards, present=new.present
                )
                same_source = source._replace(progress=same, start="goes on")
                if not own.rest_rows or own.is_finished:
                    return same_source
                rest = _make_rest(source, own.epoch, own.used[: own.before_rest])
                if rest is not None and len(rest.rows) == own.rest_rows:
                    return same_source._replace(rest=rest)
            if own.position and (cause := own.no_epoch or new.no_epoch):
                found = rows_difference(own.rows, describe(rows, own.described), path)
                change = f" ({found.phrase('before', 'now')})" if found else ""
                raise _refusal(name, f"has changed{change}, and {cause}")
        if epoch is None:
            return source._replace(progress=new._replace(excluded=own.excluded if own else ()))
        return self._begin_changed(source, own, shards.difference(own.present if own else ()))

    def _own_past(self, rows: Rows, new: SourceProgress, shards: set[int]) -> SourceProgress | None:
        """Returns the earlier source of this name and data, or else one that has been renamed."""
        earlier = sorted(self.retired, key=lambda each: each.is_retired)
        for each in earlier:
            has_no_epoch = (each.no_epoch or new.no_epoch) and not each.is_retired
            if each.name == new.name and (has_no_epoch or not shards.isdisjoint(each.shards)):
                return each
        gone = [each for each in earlier if each.name not in self._names - {new.name}]
        alike = (e for e in gone if not (e.no_epoch or new.no_epoch or shards.isdisjoint(e.shards)))
        return next(itertools.chain((e for e in gone if _is_same(rows, e, new)), alike), None)

    def _begin_changed(self, source: Source, own: SourceProgress | None, new: set[int]) -> Source:
        """What other sources have read counts for the shards that are `new` to this one."""
        others = progresses.holders(self._earlier, new, own.shards if own else ())
        used, excluded = (list(own.used), list(own.excluded)) if own else ([], [])
        epoch, is_spent = (own.epoch, own.is_spent) if own else (0, False)
        if own is None:  # it takes over from the sources that have gone
            gone = [each for each, _ in others if each.name not in self._names]
            epoch = min((each.epoch + each.is_finished for each in gone), default=0)
        elif own.is_finished and not new and not is_spent:
            epoch, used = epoch + 1, []
        for other, shards in others:
            within = self.shards.ranges_of(shards)
            excluded += progresses.tokens_within(other.excluded, within)
            if not other.is_finished or epoch <= other.epoch:
                used += progresses.tokens_within(other.used, within)
        size = source.progress.epoch_rows
        progress = source.progress._replace(
            epoch=epoch, position=epoch * size, used=tuple(used), excluded=tuple(excluded)
        )
        if not used:
            return source._replace(progress=progress, start="unread rest" if epoch else "anew")
        rest = _make_rest(source, epoch, progress.used)
        count = len(rest.rows) if rest else 0
        progress = progress._replace(
            position=(epoch + 1) * size - count,
            begun=(len(source.rows) if is_spent and len(source.rows) != ENDLESS else size) - count,
            is_spent=is_spent or not count,
            rest_rows=count,
            before_rest=len(used),
        )
        return source._replace(progress=progress, start="unread rest", rest=rest)

    def carried_exclusions(self) -> Iterator[tuple[Path, Ints]]:
        """Yields the documents that earlier phases excluded, by the numbers that they have now."""
        for path, source in self.sources.items():
            for inner, whole in whole_corpora(source.rows) if source.progress.excluded else ():
                table = self.shards.table_of(self.shards.add(whole))
                starts, stops = progresses.in_whole(source.progress.excluded, table)
                if len(starts):
                    whole.require_documents("Keeping an earlier exclusion", with_ends=False)
                    firsts = whole.bounds.searchsorted(starts, "right") - 1
                    counts = whole.bounds.searchsorted(stops) - firsts
                    yield (*path, *inner), count_up(firsts, counts)


def _name(path: Path) -> str:
    return "/".join(path) or UNMIXED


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


def _is_same(rows: Rows, earlier: SourceProgress, new: SourceProgress) -> bool:
    if not earlier.no_epoch and earlier.epoch_rows != new.epoch_rows:
        return False
    now = new.rows if earlier.described == new.described else describe(rows, earlier.described)
    is_alike = (earlier.rows["kind"] == "Mixture") == (now["kind"] == "Mixture")
    return is_alike and rows_difference(earlier.rows, now, ()) is None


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
        name = cache.digest([*key, path, table.tolist()])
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
    digest = cache.digest([view.selection_digest for view in views.values()])
    return Rest(again, epoch, (epoch + 1) * len(rows), digest, unread, total)


def _find_pieces(
    rows: Epoch, epoch: int, path: Path, used: Sequence[Tokens], table: Ints
) -> Pieces:
    """Each run of unread targets gets the token before it, as any span has."""
    kind, targets = rows.kinds[path], rows.all_targets(epoch, path)
    starts, stops = subtract_ranges(targets, progresses.used_up(kind.corpora[0], used, table))
    unread, total = (int((b - a).sum()) for a, b in ((starts, stops), targets))
    shift = kind.layouts[0].shift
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
