"""Finds the past of each source of a phase, among the sources of the earlier ones.

A name alone will not do, since sources are renamed, split and joined, and those of a list are named
by their places. Nor will the shards alone, since two sources may read one corpus, each with an
epoch of its own. So each source first gets at most one earlier source as its *own* past, by the
surest sign that is left. It then takes over from *others* whatever they have read of the data that
is new to it: of shards that it did not have, and of tokens that their views have given up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxlm_data.corpus.known_shards import Extent, common, meets, union, without
from jaxlm_data.feed.progress import SourceProgress, pack, tokens_within
from jaxlm_data.feed.state import rows_difference
from jaxlm_data.order.packed_ranges import unpack_ranges
from jaxlm_data.order.ranges import Intervals, subtract_ranges
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.tree import describe


class Newcomer(NamedTuple):
    """A source of the new phase, with the progress that it would have without a past."""

    rows: Rows
    progress: SourceProgress
    shown: Callable[[], Intervals]  # finds its views' tokens among the known shards


class Other(NamedTuple):
    """An earlier source, with the known shards for which a present one takes over from it.

    Attributes:
        has_let_go: It does not go on reading those itself.
    """

    progress: SourceProgress
    shards: Extent
    has_let_go: bool


class Match(NamedTuple):
    own: SourceProgress | None
    is_same: bool  # whether the source has the data and the rows of `own`
    others: list[Other]


def match_sources(
    earlier: Sequence[SourceProgress], sources: Mapping[Path, Newcomer]
) -> tuple[dict[Path, Match], list[SourceProgress]]:
    """Returns each source's past, and what is to be remembered of the earlier ones that end."""
    own = _pair_up(earlier, sources)
    heirs = {id(each): sources[path] for path, each in own.items()}
    given_up: dict[int, SourceProgress] = {}

    def others_of(new: SourceProgress, old: SourceProgress | None) -> Iterator[Other]:
        gained = without(new.present, old.present if old else ())
        kept = () if old is None or old.data == new.data else without(new.present, gained)
        for each in earlier:
            if old is not None and each.data == old.data:
                continue  # its own past, or a twin, which has had an epoch of its own
            heir = heirs.get(id(each))
            if shards := common(gained, each.shards):
                yield Other(each, shards, heir is None or not meets(heir.progress.present, shards))
            if shards := common(kept, each.shards):  # of which its view may now show more
                if heir is not None and id(each) not in given_up:
                    given_up[id(each)] = _outside(each, heir.shown())
                yield Other(given_up.get(id(each), each), shards, heir is None)

    matches = {}
    for path, source in sources.items():
        old = own.get(path)
        is_same = old is not None and _is_same(source, old)
        matches[path] = Match(old, is_same, [] if is_same else [*others_of(source.progress, old)])

    # What has passed to another source is forgotten here, since that one goes on with it.
    passed_on: dict[int, Extent] = {}
    for each, shards, has_let_go in (other for m in matches.values() for other in m.others):
        if has_let_go:
            passed_on[id(each)] = union(passed_on.get(id(each), ()), shards)
    for path, old in own.items():
        remembered = without(old.shards, passed_on.get(id(old), ()))
        matches[path] = matches[path]._replace(own=old._replace(shards=remembered))
    ended = (_left_over(e, passed_on.get(id(e), ())) for e in earlier if id(e) not in heirs)
    return matches, [each for each in ended if each is not None]


def _pair_up(
    earlier: Sequence[SourceProgress], sources: Mapping[Path, Newcomer]
) -> dict[Path, SourceProgress]:
    def has_name(source: Newcomer, old: SourceProgress) -> bool:
        return source.progress.name == old.name

    def has_epochs(source: Newcomer, old: SourceProgress) -> bool:
        return not (source.progress.no_epoch or old.no_epoch)

    def lacks_epochs(source: Newcomer, old: SourceProgress) -> bool:
        return not has_epochs(source, old)

    def has_view(source: Newcomer, old: SourceProgress) -> bool:
        return source.progress.data == old.data and bool(old.present)

    def has_shards(source: Newcomer, old: SourceProgress) -> bool:
        return meets(source.progress.present, old.shards)

    signs: list[list[Callable[[Newcomer, SourceProgress], bool]]] = [  # the surest first
        [has_name, has_view],
        [has_name, _is_same],
        [_is_same],
        [has_view, has_epochs],
        [has_name, has_shards],
        [has_name, lacks_epochs, lambda _, old: not old.is_retired],  # which will be refused
        [has_shards, has_epochs],
    ]
    own: dict[Path, SourceProgress] = {}
    free = {id(each): each for each in sorted(earlier, key=lambda each: each.is_retired)}
    for tests in signs:
        for path in [path for path in sources if path not in own]:
            alike = (e for e in free.values() if all(test(sources[path], e) for test in tests))
            if (found := next(alike, None)) is not None:
                own[path] = free.pop(id(found))
    return own


def _is_same(source: Newcomer, old: SourceProgress) -> bool:
    """A description has only a sample of some data, so the shards must agree as well."""
    rows, new, _ = source
    if not old.no_epoch and old.epoch_rows != new.epoch_rows:
        return False
    if old.present and not meets(old.present, new.present):  # the quick answer, for most pairs
        return False
    if without(old.present, new.present) or (old.is_retired and without(new.present, old.present)):
        return False
    now = new.rows if old.described == new.described else describe(rows, old.described)
    is_alike = (old.rows["kind"] == "Mixture") == (now["kind"] == "Mixture")
    return is_alike and rows_difference(old.rows, now, ()) is None


def _outside(source: SourceProgress, ranges: Intervals) -> SourceProgress:
    """Keeps only those of a source's tokens that lie outside some ranges of the known shards."""
    used, excluded = (
        tuple(pack((fate, subtract_ranges(unpack_ranges(packed), ranges)) for fate, packed in some))
        for some in (source.used, source.excluded)
    )
    return source._replace(used=used, excluded=excluded)


def _left_over(ended: SourceProgress, passed_on: Extent) -> SourceProgress | None:
    if not passed_on:
        return ended
    if not (kept := without(ended.shards, passed_on)):
        return None
    used = tuple(tokens_within(ended, ended.used, kept))
    return ended._replace(
        shards=kept, present=without(ended.present, passed_on), used=used, data=""
    )
