"""Weights as exact shares, of a mixture's own sources or of those within them.

Hosts must agree on every row, and a state must know its weights again, so no float decides a blend.
Each weight is read as the decimal that it prints as, and is a fraction from then on.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from jaxlm_data.checks import integer

Weights = Mapping[str, float] | Sequence[float]
Path = tuple[str, ...]  # a source's name in each mixture on the way to it
Shares = dict[Path, Fraction]  # positive, with a sum of 1; no path lies within another

_LONGEST_RAMP = 1 << 44


@dataclasses.dataclass(frozen=True)
class Ramp:
    """A gradual change of a mixture's weights, for `Mixture(stages_by_row=…)`. The shares move
    linearly to `weights` over `rows` rows, and then stay there.

    >>> a = b = jd.Windows(jd.Corpus.from_documents([range(9)]), 4)
    >>> mix = jd.Mixture([a, b], [1, 0], stages_by_row={100: jd.Ramp([0, 1], rows=200)})
    >>> mix.drawn(100), mix.drawn(200), mix.drawn(300), mix.drawn(400)
    ([100, 0], [175, 25], [200, 100], [200, 200])

    Args:
        weights: The weights at the end of the ramp, in the form of the mixture's. The mixture
            checks them.
        rows: How many of the mixture's rows the change takes.

    Raises:
        TypeError: `rows` is not an integer.
        ValueError: `rows` is not between 1 and 2^44.
    """

    weights: Weights
    rows: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", integer("A ramp's rows", self.rows, 1, _LONGEST_RAMP))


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


def _plain_repr(weights: object) -> str:
    """As `repr`, but with NumPy's and JAX's numbers as plain decimals."""
    if isinstance(weights, Mapping):
        return "{" + ", ".join(f"{name!r}: {_plain_repr(w)}" for name, w in weights.items()) + "}"
    if isinstance(weights, list | tuple):
        return f"[{', '.join(map(_plain_repr, weights))}]"
    return str(weights) if hasattr(weights, "dtype") else repr(weights)


def by_name(weights: Weights, names: Sequence[str], are_named: bool) -> Mapping[str, float]:
    """Returns weights as a dict. Sources that were given as a list are named "0", "1", …"""
    if isinstance(weights, Mapping):
        if are_named or all(isinstance(key, str) and key[:1].isdecimal() for key in weights):
            return weights
    elif not are_named and hasattr(weights, "__len__"):
        if len(weights) != len(names):
            raise ValueError(f"There are {len(names)} sources but {len(weights)} weights.")
        return dict(zip(names, weights, strict=True))
    raise ValueError(
        f"sources and weights must both be dicts or both be lists, but the sources "
        f"{list(names)} have weights {_plain_repr(weights)}."
    )


def by_path(weights: Mapping[str, float], find: Callable[[str], Path]) -> dict[Path, Fraction]:
    """Returns each weight, exactly, by the path that `find` gives for its name."""
    exact = {find(name): exact_weight(repr(name), weight) for name, weight in weights.items()}
    for path in exact:
        for outer in (path[:depth] for depth in range(1, len(path))):
            if outer in exact:
                raise ValueError(
                    f"The weights name both {'/'.join(outer)!r} and {'/'.join(path)!r}, which is "
                    "part of it. Weigh either the whole or each of its parts."
                )
    return exact


def normalize(weights: Mapping[Path, Fraction]) -> Shares:
    total = sum(weights.values())
    return {path: weight / total for path, weight in weights.items() if weight}


def source_shares(shares: Shares, names: Sequence[str]) -> list[Fraction]:
    """Returns the share of each of a mixture's own sources, with all that lies within it."""
    sums = dict.fromkeys(names, Fraction(0))
    for path, share in shares.items():
        sums[path[0]] = sums[path[0]] + share if len(path) > 1 else share
    return list(sums.values())


def shares_within(shares: Shares | None, name: str) -> Shares | None:
    """Returns the shares within a nested mixture, or None if they leave it its own weights."""
    inner = {path[1:]: s for path, s in (shares or {}).items() if path[0] == name and path[1:]}
    return normalize(inner) or None
