"""Finds the past of each source of a phase, among the sources of the earlier ones.

A name alone will not do, since sources are renamed, split and joined, and those of a list are named
by their places. Nor will the shards alone, since two sources may read one corpus, each with an
epoch of its own. So each source first gets at most one earlier source as its *own* past, by the
surest sign that is left. It then takes over from *others* whatever they have read of its new data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxlm_data.corpus.known_shards import Extent, common, meets, without
from jaxlm_data.feed.progress import SourceProgress, holders, tokens_within
from jaxlm_data.feed.state import rows_difference
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.tree import describe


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
    earlier: Sequence[SourceProgress], sources: Mapping[Path, tuple[Rows, SourceProgress]]
) -> tuple[dict[Path, Match], list[SourceProgress]]:
    """Takes each source with the progress that it would have without a past.

    Returns:
        Each one's past, and what is still to be remembered of the earlier sources that end here.
    """
    own = _pair_up(earlier, sources)
    heirs = {id(each): sources[path][1] for path, each in own.items()}
    ended = [each for each in earlier if id(each) not in heirs]

    def others_of(new: SourceProgress, old: SourceProgress | None) -> Iterator[Other]:
        gained = without(new.present, old.present if old else ())
        for each, shards in holders(earlier, gained, old.shards if old else ()):
            heir = heirs.get(id(each))
            yield Other(each, shards, heir is None or not meets(heir.present, shards))
        # Its view has changed, and may now show what another view of the same shards did.
        for each in ended if old and old.data != new.data else ():
            if old and each.data != old.data and meets(each.present, new.present):
                yield Other(each, without(common(each.present, new.present), gained), True)

    matches = {}
    for path, (rows, new) in sources.items():
        old = own.get(path)
        is_same = old is not None and _is_same(rows, new, old)
        matches[path] = Match(old, is_same, [] if is_same else list(others_of(new, old)))
    taken = [other for match in matches.values() for other in match.others]
    return matches, [kept for each in ended if (kept := _left_over(each, taken))]


def _pair_up(
    earlier: Sequence[SourceProgress], sources: Mapping[Path, tuple[Rows, SourceProgress]]
) -> dict[Path, SourceProgress]:
    def is_namesake(rows: Rows, new: SourceProgress, old: SourceProgress) -> bool:
        return new.name == old.name and meets(new.present, old.shards)

    def is_same_namesake(rows: Rows, new: SourceProgress, old: SourceProgress) -> bool:
        return new.name == old.name and _is_same(rows, new, old)

    def is_namesake_without_epoch(rows: Rows, new: SourceProgress, old: SourceProgress) -> bool:
        return new.name == old.name and bool(new.no_epoch or old.no_epoch)

    def shares_shards(rows: Rows, new: SourceProgress, old: SourceProgress) -> bool:
        return not (new.no_epoch or old.no_epoch) and meets(new.present, old.shards)

    Sign = Callable[[Rows, SourceProgress, SourceProgress], bool]
    signs: list[tuple[Sign, bool]] = [  # each with whether it looks among the retired sources
        (is_namesake, False),
        (is_same_namesake, False),
        (is_namesake, True),
        (_is_same, False),
        (_is_same, True),
        (is_namesake_without_epoch, False),
        (shares_shards, False),
        (shares_shards, True),
    ]
    own: dict[Path, SourceProgress] = {}
    free = {id(each): each for each in earlier}
    for sign, are_retired in signs:
        for path in [path for path in sources if path not in own]:
            alike = (each for each in free.values() if each.is_retired == are_retired)
            if found := next((each for each in alike if sign(*sources[path], each)), None):
                own[path] = free.pop(id(found))
    return own


def _is_same(rows: Rows, new: SourceProgress, old: SourceProgress) -> bool:
    """A description has only a sample of some data, so the shards must agree as well."""
    if without(old.present, new.present) or (old.is_retired and without(new.present, old.present)):
        return False
    if not old.no_epoch and old.epoch_rows != new.epoch_rows:
        return False
    now = new.rows if old.described == new.described else describe(rows, old.described)
    is_alike = (old.rows["kind"] == "Mixture") == (now["kind"] == "Mixture")
    return is_alike and rows_difference(old.rows, now, ()) is None


def _left_over(ended: SourceProgress, taken: Sequence[Other]) -> SourceProgress | None:
    """Forgets the shards that a present source has taken over, since that one goes on with them."""
    gone = [shards for other in taken if other.progress is ended for shards in other.shards]
    if not gone:
        return ended
    if not (kept := without(ended.shards, gone)):
        return None
    used = tuple(tokens_within(ended, ended.used, kept))
    return ended._replace(shards=kept, present=without(ended.present, gone), used=used)
