"""Weights that were changed while the run trained, and how a state holds them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm_data.cache import digest
from jaxlm_data.errors import ResumeError
from jaxlm_data.order.stages import Change
from jaxlm_data.order.steps import Steps
from jaxlm_data.order.weights import Weights, exact_weight
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.sources import holds_mixture, rewrapped, unwrapped


class Reweight(NamedTuple):
    """It keeps its row, so that a skip which is added at its step leaves out the rows it drew."""

    step: int
    row: int
    weights: dict[str, float]  # by path; none is zero


@dataclasses.dataclass(frozen=True)
class History:
    """The reweights of a run, in the order of their steps."""

    reweights: tuple[Reweight, ...] = ()
    digest: str = ""

    def followed_by(self, later: Sequence[Reweight]) -> "History":
        """The first of `later` replaces any from its row on."""
        if self.reweights and self.reweights[-1].row >= later[0].row:
            earlier = [each for each in self.reweights if each.row < later[0].row]
            return History().followed_by([*earlier, *later])
        chained = self.digest
        for step, row, weights in later:
            chained = digest([chained, step, row, sorted(weights.items())])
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


def checked(rows: Rows, step: int, row: int, weights: Weights) -> Reweight:
    """Gives weights as JSON holds them, so that a replay works from the very same numbers."""
    weighing = mixture_in(rows).weighing
    weighing.of_rows(weights)  # even a name with weight zero must be known
    named = weighing.named(weights).items()
    floats = {name: float(exact_weight(repr(name), weight)) for name, weight in named}
    return Reweight(step, row, {name: weight for name, weight in floats.items() if weight})


def reweighted(rows: Rows, reweights: Sequence[Reweight]) -> Rows:
    mixture = mixture_in(rows)
    changes = [Change(row, mixture.weighing.shares(weights, row)) for _, row, weights in reweights]
    return rewrapped(rows, lambda _: mixture.reweighted(changes))


def as_json(reweights: Sequence[Reweight]) -> dict[str, Any]:
    """Names each source once, which halves the size."""
    sources = list(dict.fromkeys(name for each in reweights for name in each.weights))
    return {
        "sources": sources,
        "steps": [each.step for each in reweights],
        "rows": [each.row for each in reweights],
        "weights": [[each.weights.get(name, 0) for name in sources] for each in reweights],
    }


def from_json(state: Mapping[str, Any], steps: Steps) -> list[Reweight]:
    """`steps` are the resuming run's, whose skips may differ from the state's step on."""
    if "reweights" not in state:
        return []
    try:
        saved = state["reweights"]
        numbers = saved["steps"]
        rows = (
            saved["rows"] if state["version"] > 2 else [_row_of(n, state, steps) for n in numbers]
        )
        in_order = numbers == sorted(numbers) and rows == sorted(set(rows))
        are_counts = all(type(n) is int and n >= 0 for n in (*numbers, *rows))
        if in_order and are_counts and numbers[-1] <= state["step"]:
            by_row = {}
            for step, row, values in zip(numbers, rows, saved["weights"], strict=True):
                named = zip(saved["sources"], values, strict=True)
                row = min(row, steps.row(steps.place(step)))  # less a skip that was taken back
                by_row[row] = Reweight(step, row, {name: w for name, w in named if w != 0})
            return list(by_row.values())
    except (LookupError, TypeError, ValueError):
        pass
    raise ResumeError("The state's reweights are malformed. Use an earlier state.")


def _row_of(step: int, state: Mapping[str, Any], steps: Steps) -> int:
    """Version 2 kept no rows. A skip at the state's own step is taken to be new."""
    place = steps.place(step)
    if step < state["step"]:
        return steps.row(place)
    return steps.row(place - 1) + 1 if place else 0
