"""Refuses the keys that a later phase has from an earlier one, but that now mean something else.

With `extends`, nobody looks at those keys again. A skip names steps, which now hold other rows. A
list names documents by their numbers, which new shards may have moved. And a new `weight` may lie
behind a stage that has already replaced it.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from jaxlm_data.config import schema
from jaxlm_data.config.extends import Chain
from jaxlm_data.config.yaml import Place, Refusal
from jaxlm_data.corpus.known_shards import meets
from jaxlm_data.feed.exclusions import Listed
from jaxlm_data.feed.phase import Phase, Source, whole_corpora
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.tree import unwrap


def check_phase(run: schema.Run, schedule: Schedule, chain: Chain) -> None:
    if schedule.after is None or (phase := schedule.phase) is None:
        return
    _check_weights(run, schedule, phase, chain)
    _check_skips(schedule.steps, phase)
    excluded: dict[Path, list[Listed]] = {}
    for _, within, listed in schedule.exclusions.lists:
        for path in _prefixes([within]):
            excluded.setdefault(path, []).append(listed)
    for path, source in phase.sources.items():
        name = source.progress.name
        if (
            run.simulate
            and source.earlier
            and source.earlier.position
            and source.start != "goes on"
        ):
            raise Refusal(
                ("simulate",),
                f"it would keep another share of source {name!r} than the earlier phase did, since "
                "its rows or the run's length have changed. Keep those, or in place of simulate "
                "give each source a subset, which holds at any length.",
            )
        lists = [*excluded.get(path, ()), *schedule.lists.get(name, ())]
        reused = [each.last for each in lists if each.digest in schedule.after.progress.lists]
        is_replaced = not source.earlier and any(each.name == name for each in phase.retired)
        if reused and max(reused) >= 0 and (is_replaced or _has_moved(source, max(reused))):
            raise Refusal(
                (*_place_of(path), "path"),
                "its shards have moved or gone, so a list of documents that the earlier phase had, "
                "in documents or exclude, would now mean others. Name the old files first and add "
                "sort: false, or replace the list.",
            )


def _check_weights(run: schema.Run, schedule: Schedule, phase: Phase, chain: Chain) -> None:
    mixture = unwrap(schedule.given_rows)
    stages = mixture.planned[1:] if isinstance(mixture, Mixture) else []
    if not (begun := [stage for stage in stages if stage.row <= schedule.steps.first_row]):
        return
    key = "stages" if run.stages else "stages_by_row"
    overruled = _prefixes(path[:-1] for path in begun[-1].paths())  # the mixtures that it weighs in
    known = _prefixes(path for stage in stages for path in stage.paths())
    known |= _prefixes(path for path, source in phase.sources.items() if source.earlier)
    for path, source in _sources_of(run):
        place = (*_place_of(path), "weight")
        is_new = path not in known or chain.predates(key, *place)
        if source.weight and is_new and path[:-1] in overruled:
            raise Refusal(
                place,
                "this key has no effect, since a stage has replaced the first weights before this "
                f"phase begins. Give the weights as a stage at step {schedule.start}, or set {key} "
                "to null.",
            )


def _prefixes(paths: Iterable[Path]) -> set[Path]:
    return {path[:depth] for path in paths for depth in range(len(path) + 1)}


def _sources_of(blend: schema.Blend, path: Path = ()) -> Iterator[tuple[Path, schema.Source]]:
    for name, source in blend.sources.items():
        yield (*path, name), source
        if isinstance(source, schema.Nested):
            yield from _sources_of(source, (*path, name))


def _place_of(path: Path) -> Place:
    return tuple(key for name in path for key in ("sources", name))


def _check_skips(steps: Steps, phase: Phase) -> None:
    has_ended = any(not each.is_retired for each in phase.retired)
    if not has_ended and all(source.start == "goes on" for source in phase.sources.values()):
        return
    earlier, first = {(start, stop) for start, stop in steps.past.skips}, steps.past.step
    for skip in steps.skips:
        if skip.start > first and (skip.start, skip.stop) in earlier:
            raise Refusal(
                ("skip",),
                f"the skip from {skip.start} to {skip.stop} was the earlier phase's, but those "
                f"steps now hold other rows. To leave out the old ones, begin it at {first} in the "
                "earlier config, and run seen again. Or drop it here, and exclude their documents.",
            )


def _has_moved(source: Source, last: int) -> bool:
    """Whether any document up to number `last` may be another than in the earlier phase."""
    pairs = itertools.product(
        source.progress.present, source.earlier.present if source.earlier else ()
    )
    moved = []
    for (start, stop, place), (old_start, old_stop, old_place) in pairs:
        if (
            meets([(start, stop)], [(old_start, old_stop)])
            and place - start != old_place - old_start
        ):
            moved.append(max(start, old_start) + min(place - start, old_place - old_start))
    if not moved:
        return False
    (_, whole), *_ = whole_corpora(source.rows)
    first_moved = whole.view.opened.loss.now(np.array(min(moved)))
    return bool(whole.bounds[min(last + 1, whole.view.count)] > first_moved)
