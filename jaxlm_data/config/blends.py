"""The weights and limits of a config's mixtures."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from jaxlm_data.config import schema
from jaxlm_data.config.yaml import Place
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.order.weights import Ramp, Weights
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.weights import sizes_of, temperature_weights, unimax_weights

_BLEND_NOISE = 64  # rows by which the random order may pass a share


def sources_within(blend: schema.Blend, path: str = "") -> Iterator[tuple[str, schema.Source]]:
    """Yields each source at any depth with its path, before those within it."""
    for name, source in (blend.sources or {}).items():
        yield f"{path}{name}", source
        yield from sources_within(source, f"{path}{name}/")


def has_unimax(blend: schema.Blend) -> bool:
    blends = [blend, *(source for _, source in sources_within(blend))]
    return any(each.weights and each.weights.unimax for each in blends)


def stated_weights(blend: schema.Blend, staged: set[str]) -> dict[str, float] | None:
    """A source that only stages weigh, by a `staged` path, has weight zero before them."""
    given = blend.sources or {}
    stated = {name: source.weight for name, source in given.items() if source.weight is not None}
    if not stated:
        return None
    weighed = staged | {path.partition("/")[0] for path in staged}
    return {name: 0.0 for name in given if name in weighed} | stated


def weights_by_rule(
    rule: schema.Rule,
    sources: Mapping[str, Rows],
    weights_by: str,
    share: float | None,
    run_rows: Callable[[], int],
) -> dict[str, float]:
    """The mixture has `share` of the run's rows. None says that only its size is wanted so far."""
    if (rule.temperature is None) == (rule.unimax is None) or (rule.rows and not rule.unimax):
        raise ValueError("it must be {temperature: T}, or {unimax: EPOCHS} and perhaps rows.")
    if rule.unimax is None or share is None:
        weights = temperature_weights(sources, rule.temperature or 1, weights_by=weights_by)
    else:
        rows = math.ceil(round((rule.rows or run_rows()) * share, 3))
        weights = unimax_weights(sources, max(rows, 1), rule.unimax, weights_by=weights_by)
    assert isinstance(weights, dict)
    return weights


class UniMax(NamedTuple):
    """A nested mixture's rule, which planned for `share` of the run's `rows`."""

    place: Place
    limit: float
    rows: int
    share: float
    sources: Mapping[str, Rows]

    def check_limit(self, name: str, schedule: Schedule) -> None:
        """Its share may turn out larger, through a later stage or the padding of other sources."""
        paths = {f"{name}/{source}": n for source, n in sizes_of(self.sources, "rows").items()}
        drawn = schedule.leaf_rows(0, schedule.stop, exact=False, leaves=paths)
        for path, size in paths.items():
            if drawn.get(path, 0) > 1.01 * self.limit * size + _BLEND_NOISE:
                needed = math.ceil(sum(drawn[each] for each in paths) / self.share)
                raise ValueError(
                    f"UniMax cannot hold {path!r} to {self.limit:g} epochs. The run draws "
                    f"{drawn[path] / size:.3g}, since {name!r} gets more of its rows than it has "
                    f"at step 0. Add rows: {needed} here to plan for that. A run that has begun "
                    f"keeps its weights with rows: {self.rows}."
                )


def share_of(name: str, weights: Weights | Ramp | None) -> float:
    if not isinstance(weights, Mapping) or not weights.get(name):
        raise ValueError(
            f"unimax within {name!r} needs it to have a weight above zero from step 0. Give it "
            "one, or weigh its sources by temperature or by number."
        )
    return weights[name] / math.fsum(weights.values())


def limits(blend: schema.Blend) -> dict[str, float] | None:
    """A leaf's own `max_epochs` replaces that of each mixture that it lies in."""
    own = blend.max_epochs
    if own is not None and not isinstance(own, dict):
        own = dict.fromkeys(blend.sources or {}, own)
    leaves = {
        path: source.max_epochs
        for path, source in sources_within(blend)
        if source.sources is None and isinstance(source.max_epochs, int | float)
    }
    return {**(own or {}), **leaves} or None
