"""Works out how far a phase has got at some step, which is the `Progress` that a `Seen` holds.

The phase's rows so far fall into *stretches*, between its skips and its exclusions. The mixtures'
counts turn each into a stretch of every source's positions. Those that lie in a source's current
epoch are followed down to the tokens that they score, and added to what the phase began with.
"""

from __future__ import annotations

import concurrent.futures
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxlm_data.corpus.known_shards import KnownShards
from jaxlm_data.feed import progress as progresses
from jaxlm_data.feed.exclusions import Exclusions
from jaxlm_data.feed.phase import (
    Phase,
    Source,
    draws_within,
    mixture_in_order,
    rows_left,
    whole_corpora,
)
from jaxlm_data.feed.progress import Fate, MixtureProgress, SourceProgress, Tokens
from jaxlm_data.log import progress as progress_bar
from jaxlm_data.order.ranges import Intervals
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.continued import Continued
from jaxlm_data.rows.epochs import Epoch, NoEpoch, scores_first_tokens
from jaxlm_data.rows.holes import Documents
from jaxlm_data.rows.tree import describe

Excluded = dict[Path, Documents]

_THREADS = 2  # each may hold a few hundred MB of ranges


class Stretch(NamedTuple):
    """Consecutive rows of a run that all met the same fate."""

    start: int
    stop: int
    is_skipped: bool
    excluded: Excluded


def record(
    phase: Phase, rows: Rows, steps: Steps, exclusions: Exclusions, stop: int
) -> tuple[KnownShards, list[SourceProgress], dict[str, MixtureProgress]]:
    """Returns the parts of a `Progress` that follow from the rows, after the steps before `stop`.

    Args:
        rows: The phase's, with any reweights.
    """
    stretches = _stretches(steps, exclusions, stop, len(rows))
    by_source = {path: list[Stretch]() for path in phase.sources}
    after = _positions(rows, stretches[0].start)
    for stretch in stretches:
        before, after = after, _positions(rows, stretch.stop)
        for path, own in by_source.items():
            own.append(stretch._replace(start=before[path], stop=after[path]))
    mixtures = {
        path: each._replace(position=after[path], begun=each.begun + after[path] - each.position)
        for path, each in phase.mixtures.items()
    }
    spent = set(_spent_parts(rows, stretches[-1].stop, mixtures))
    shards, excluded = phase.shards.copy(), exclusions.by_source(stop - 1) if stop else {}
    sources = []
    with (
        progress_bar("Following the run", len(by_source), "source") as bar,
        concurrent.futures.ThreadPoolExecutor(_THREADS) as pool,
    ):
        advanced = pool.map(_advance, phase.sources.values(), by_source, by_source.values())
        for (path, source), progress in zip(phase.sources.items(), advanced, strict=True):
            tokens = _excluded_tokens(source, path, excluded, shards)
            sources.append(progress._replace(is_spent=path in spent, excluded=tokens))
            bar.update()
    sources += [each._replace(is_retired=True) for each in phase.retired]
    by_name = {"/".join(p): each._replace(is_spent=p in spent) for p, each in mixtures.items()}
    return shards, sources, by_name


def _stretches(steps: Steps, exclusions: Exclusions, stop: int, length: int) -> list[Stretch]:
    """Covers a phase's rows before step `stop`, and those of a skip that begins there."""
    first, row = steps.past.step, steps.first_row
    stretches = [Stretch(row, row, False, {})]
    changes = [step for step in exclusions.starts if first < step < stop]
    for step, until in itertools.pairwise([first, *changes, stop, stop]) if stop else ():
        excluded = exclusions.by_source(step)
        for run in steps.runs(steps.place(step), steps.place(until)):
            start, end = (min(edge, length) for edge in run)  # a last batch may be padded
            stretches += [Stretch(row, start, True, {})] if row < start else []
            stretches += [Stretch(start, end, False, excluded)] if start < end else []
            row = end
    return stretches


def _positions(rows: Rows, draws: int) -> dict[Path, int]:
    return {
        path: part.position(count) if isinstance(part, Continued) else count
        for path, part, count in draws_within(rows, draws)
    }


def _spent_parts(
    rows: Rows, draws: int, mixtures: Mapping[Path, MixtureProgress]
) -> Iterator[Path]:
    """Yields whatever a mixture without weights draws no more in its present epoch."""
    for path, part, count in draws_within(rows, draws):
        if (mixture := mixture_in_order(part)) is not None and mixture.holds_each_row_once:
            end = count + rows_left(len(mixture), mixtures[path].begun, owes_an_epoch=False)
            counts = zip(mixture.names, mixture._counts(count), mixture._counts(end), strict=True)
            yield from ((*path, name) for name, now, then in counts if now == then)


def _advance(source: Source, path: Path, stretches: Sequence[Stretch]) -> SourceProgress:
    """Takes the stretches by the source's own positions."""
    progress, position = source.progress, stretches[-1].stop
    if position == progress.position:
        return progress
    progress = progress._replace(
        position=position, begun=progress.begun + position - progress.position
    )
    if source.epoch is not None and not progress.no_epoch:
        try:
            return _advance_epoch(source, source.epoch, progress, path, stretches)
        except NoEpoch as reason:
            progress = progress._replace(no_epoch=str(reason), used=(), rest_rows=0)
    return progress._replace(rows=describe(source.rows, position), described=position)


def _advance_epoch(
    source: Source, rows: Epoch, progress: SourceProgress, path: Path, stretches: Sequence[Stretch]
) -> SourceProgress:
    epoch = max((progress.position - 1) // len(rows), progress.epoch)
    first, kinds = epoch * len(rows), rows.kinds
    if epoch != progress.epoch:
        progress = progress._replace(epoch=epoch, used=(), rest_rows=0, before_rest=0)
    elif source.rest is not None:
        rows, first = Epoch(source.rest.rows), source.rest.stop - len(source.rest.rows)

    def fate_of(stretch: Stretch) -> tuple[bool, Excluded]:
        own = {inner: stretch.excluded.get((*path, *inner)) for inner in rows.kinds}
        return stretch.is_skipped, {inner: each for inner, each in own.items() if each is not None}

    def parts() -> Iterator[tuple[Fate, Intervals]]:
        has_firsts = {inner: scores_first_tokens(kind) for inner, kind in kinds.items()}
        current = sorted((s for s in stretches if s.stop > first), key=lambda s: s.is_skipped)
        for (is_skipped, excluded), alike in itertools.groupby(current, fate_of):
            draws = [range(max(each.start - first, 0), each.stop - first) for each in alike]
            for inner, is_blank, ranges in rows.targets(epoch, draws, excluded):
                known = progresses.to_known(
                    rows.kinds[inner].corpora[0], source.tables[inner], ranges
                )
                yield Fate(not (is_skipped or is_blank), has_firsts[inner]), known

    return progress._replace(used=(*progress.used, *progresses.pack(parts())))


def _excluded_tokens(
    source: Source, path: Path, excluded: Excluded, shards: KnownShards
) -> tuple[Tokens, ...]:
    """Keeps those of earlier phases, since their shards may have left for a while."""

    def parts() -> Iterator[tuple[Fate, Intervals]]:
        for inner, whole in whole_corpora(source.rows):
            if (documents := excluded.get((*path, *inner))) is not None:
                table = shards.add(whole)
                yield Fate(False), progresses.to_known(whole, table, documents.intervals(whole))

    return tuple(dict.fromkeys([*source.progress.excluded, *progresses.pack(parts())]))
