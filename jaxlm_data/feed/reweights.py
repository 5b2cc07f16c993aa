"""Weights that were changed while the run trained, and how a state holds them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm_data.cache import digest
from jaxlm_data.errors import ResumeError
from jaxlm_data.order.stages import Change
from jaxlm_data.order.weights import Weights, exact_weight
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.sources import holds_mixture, rewrapped, unwrapped


class Reweight(NamedTuple):
    step: int
    weights: dict[str, float]  # by path; none is zero


@dataclasses.dataclass(frozen=True)
class History:
    """The reweights of a run, in the order of their steps."""

    reweights: tuple[Reweight, ...] = ()
    digest: str = ""

    def followed_by(self, later: Sequence[Reweight]) -> "History":
        """The first of `later` replaces any from its step on."""
        if self.reweights and self.reweights[-1].step >= later[0].step:
            return History().followed_by([*self.before(later[0].step), *later])
        chained = self.digest
        for step, weights in later:
            chained = digest([chained, step, sorted(weights.items())])
        return History((*self.reweights, *later), chained)

    def before(self, step: int) -> list[Reweight]:
        return [each for each in self.reweights if each.step < step]


def mixture_in(rows: Rows) -> Mixture:
    mixture = unwrapped(rows)
    if isinstance(mixture, Mixture):
        return mixture
    if not holds_mixture(rows):
        raise ValueError("reweight needs a Mixture, but these rows have only one source.")
    raise ValueError(
        "reweight needs a Mixture that is read in order, but this one is shuffled, cut, zipped or "
        "in another tool's order. Shuffle its sources instead, or make it a source of another."
    )


def checked(rows: Rows, step: int, weights: Weights) -> Reweight:
    """Gives weights as JSON holds them, so that a replay works from the very same numbers."""
    weighing = mixture_in(rows).weighing
    weighing.of_rows(weights)  # even a name with weight zero must be known
    named = weighing.named(weights).items()
    floats = {name: float(exact_weight(repr(name), weight)) for name, weight in named}
    return Reweight(step, {name: weight for name, weight in floats.items() if weight})


def reweighted(rows: Rows, by_row: Mapping[int, Weights]) -> Rows:
    mixture = mixture_in(rows)
    changes = [Change(row, mixture.weighing.shares(each, row)) for row, each in by_row.items()]
    return rewrapped(rows, lambda _: mixture.reweighted(changes))


def as_json(reweights: Sequence[Reweight]) -> dict[str, Any]:
    """Names each source once, which halves the size."""
    sources = list(dict.fromkeys(name for each in reweights for name in each.weights))
    return {
        "sources": sources,
        "steps": [each.step for each in reweights],
        "weights": [[each.weights.get(name, 0) for name in sources] for each in reweights],
    }


def from_json(state: Mapping[str, Any]) -> list[Reweight]:
    if "reweights" not in state:
        return []
    try:
        sources, steps, table = (state["reweights"][k] for k in ("sources", "steps", "weights"))
        reweights = [
            Reweight(step, {name: w for name, w in zip(sources, row, strict=True) if w != 0})
            for step, row in zip(steps, table, strict=True)
        ]
        in_order = all(type(step) is int for step in steps) and steps == sorted(set(steps))
        if in_order and steps[0] >= 0 and steps[-1] <= state["step"]:
            return reweights
    except (LookupError, TypeError, ValueError):
        pass
    raise ResumeError("The state's reweights are malformed. Use an earlier state.")
