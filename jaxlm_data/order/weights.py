"""Weights as exact shares, stage by stage."""

import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from jaxlm_data.checks import integer

Weights = Mapping[str, float] | Sequence[float]


def exact_weight(name: str, weight: object) -> Fraction:
    """Reads a weight as the decimal that it prints as, so that 0.1 : 0.2 is exactly 1 : 2."""
    if getattr(weight, "shape", None) == ():  # a NumPy or JAX scalar
        scalar = np.asarray(weight)
        weight = float(scalar) if scalar.dtype.name == "bfloat16" else scalar[()]
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise TypeError(f"The weight of {name} must be a number, but is {weight!r}.")
    if not math.isfinite(weight) or weight < 0:
        raise ValueError(
            f"The weight of {name} must be finite and not negative, but is {weight!s}."
        )
    return Fraction(str(weight))


def _shown(weights: object) -> str:
    """As `repr`, but with NumPy's and JAX's numbers as plain decimals."""
    if isinstance(weights, Mapping):
        return "{" + ", ".join(f"{name!r}: {_shown(w)}" for name, w in weights.items()) + "}"
    if isinstance(weights, list | tuple):
        return f"[{', '.join(map(_shown, weights))}]"
    return str(weights) if hasattr(weights, "dtype") else repr(weights)


class Stages:
    """Checks a mixture's weights, which are dicts if its sources are named `by_name`, else lists.

    Attributes:
        shares: Each source's share from each row on. A stage that changes nothing is left out.
        floats: The weights from row 0, as they were given.
        count: How many stages were given.
    """

    def __init__(
        self,
        names: Sequence[str],
        by_name: bool,
        first: Weights | None,
        later: Mapping[int, Weights],
    ) -> None:
        self._names, self._by_name = names, by_name
        given = {integer("each row of stages_by_row", row): stage for row, stage in later.items()}
        if first is not None:
            if 0 in given:
                raise ValueError("Row 0 has both weights and a stage in stages_by_row. Keep one.")
            given[0] = first
        elif 0 not in given:
            raise ValueError("Stages need weights for row 0: pass weights, or a stage at row 0.")
        self.count = len(given)
        self.shares: dict[int, list[Fraction]] = {}
        before = None
        for row in sorted(given):
            listed = self._listed(given[row], may_omit=row in later)
            exact = [exact_weight(repr(n), weight) for n, weight in zip(names, listed, strict=True)]
            if not (total := sum(exact)):
                raise ValueError(f"The weights from row {row} are all zero. Make one positive.")
            if (shares := [weight / total for weight in exact]) != before:
                self.shares[row] = before = shares
            if not row:
                self.floats = [float(weight) for weight in listed]

    def _listed(self, weights: Weights, may_omit: bool) -> list[float]:
        names = list(self._names)
        if isinstance(weights, Mapping) != self._by_name or not hasattr(weights, "__len__"):
            raise ValueError(
                f"sources and weights must both be dicts or both be lists, but the sources "
                f"{names} have weights {_shown(weights)}."
            )
        if not isinstance(weights, Mapping):
            if len(weights) != len(names):
                raise ValueError(f"There are {len(names)} sources but {len(weights)} weights.")
            return list(weights)
        if unknown := sorted(weights.keys() - set(names), key=str):
            raise ValueError(f"The weights name {unknown}, but the sources are {names}.")
        if not may_omit and (missing := [name for name in names if name not in weights]):
            raise ValueError(f"Sources {missing} have no weight. Give 0 to one that is not drawn.")
        return [weights.get(name, 0) for name in names]
