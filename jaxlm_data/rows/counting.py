"""Which leaf each row comes from, and how many rows come from each."""

from collections.abc import Container, Mapping

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.lineage import parents_of
from jaxlm_data.rows.mixture import Draws, Mixture
from jaxlm_data.rows.sources import UNMIXED, holds_mixture, leaves_of
from jaxlm_data.rows.tracing import origins

_AT_ONCE = 1 << 16


class LeafColumn:
    """Numbers a mixture's rows by their place in its `leaves`."""

    def __init__(self, mixture: Mixture) -> None:
        numbers = {leaf: number for number, leaf in enumerate(mixture.leaves)}
        self._own = np.array([numbers.get(name, -1) for name in mixture.names])
        self._nested = {
            name: {leaf: numbers[f"{name}/{leaf}"] for leaf in leaves_of(source)}
            for name, source, _ in mixture.parents(0)
            if holds_mixture(source)
        }

    def at(self, draws: Draws) -> Ints:
        numbers = self._own[draws.sources]
        if not self._nested:
            return numbers
        for name, source, mine in draws.runs:
            if name in self._nested:
                rows = draws.indices[mine], draws.epochs[mine]
                numbers[mine] = _leaf_numbers(source, *rows, self._nested[name])
        return numbers


def _leaf_numbers(rows: Rows, indices: Ints, epochs: Ints, numbers: Mapping[str, int]) -> Ints:
    """Returns the number of each row's leaf. For a `Zip`, that is the first side's that has one."""
    found = np.full(len(indices), -1)
    for origin in reversed(list(origins(rows, indices, epochs))):
        if (path := "/".join(origin.path)) in numbers:
            found[origin.places] = numbers[path]
    return found


def leaf_draws(
    rows: Rows, draws: int, *, exact: bool = True, leaves: Container[str] = (), path: str = ""
) -> dict[str, int]:
    """Counts each leaf's rows among the first `draws`.

    Args:
        exact: Where a mixture is itself shuffled or cut, follows each row. Without, it counts as
            if that mixture were read in order.
        leaves: Paths to count as one, whatever they hold.
    """
    if path in leaves or not holds_mixture(rows):
        return {path or UNMIXED: draws}
    parents = parents_of(rows, draws)
    if isinstance(rows, IndexRows):
        if known := rows.source_draws(draws):
            parents = known
        elif exact and not rows.keeps_order:
            return _followed(rows, draws, path)
    counts: dict[str, int] = {}
    for name, parent, count in parents:
        if name is not None:
            inner = leaf_draws(parent, count, exact=exact, leaves=leaves, path=_at(path, name))
            counts |= {leaf: counts.get(leaf, 0) + n for leaf, n in inner.items()}  # "a/b" or a's b
        elif holds_mixture(parent):
            counts |= leaf_draws(parent, draws, exact=exact, leaves=leaves, path=path)
    return counts


def _followed(rows: IndexRows, draws: int, path: str) -> dict[str, int]:
    """Counts on from the last call, if that is nearer than the last whole epoch."""
    numbers = {leaf: number for number, leaf in enumerate(leaves_of(rows))}
    first = draws - draws % len(rows) if rows.is_permutation else 0
    last = rows.leaves_counted
    if last and first <= last[0] <= draws:
        first, counts = last
    else:
        earlier = leaf_draws(rows.parent, first)
        counts = np.array([earlier[leaf] for leaf in numbers])
    for start in range(first, draws, _AT_ONCE):
        epochs, indices = np.divmod(np.arange(start, min(start + _AT_ONCE, draws)), len(rows))
        found = _leaf_numbers(rows, indices, epochs, numbers)
        counts = counts + np.bincount(found, minlength=len(numbers))
    rows.leaves_counted = draws, counts
    return {_at(path, leaf): int(count) for leaf, count in zip(numbers, counts, strict=True)}


def _at(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name
