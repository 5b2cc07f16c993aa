"""Which leaf of a nested mixture each row comes from, and how many rows come from each.

A mixture that is read in order can count its sources' rows at once. One that has been shuffled or
cut cannot, so each of its rows is followed down. `tokens_seen` may ask at every step, so that count
goes on from where the last one stopped.
"""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from jaxlm_data.arrays import Ints, in_chunks
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.continued import Continued
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.origins import origins
from jaxlm_data.rows.tree import UNMIXED, holds_mixture, leaves_of

_AT_ONCE = 1 << 16  # rows


def leaf_numbers(rows: Rows, indices: Ints, epochs: Ints, numbers: Mapping[str, int]) -> Ints:
    """Returns the number of each row's leaf. For a `Zip`, that is the first side's that has one."""
    found = np.full(len(indices), -1)
    for origin in reversed(list(origins(rows, indices, epochs))):
        if (path := "/".join(origin.path)) in numbers:
            found[origin.places] = numbers[path]
    return found


def count_draws(
    rows: Rows, draws: int, *, exact: bool = True, leaves: Container[str] = (), path: str = ""
) -> dict[str, int]:
    """Counts each leaf's rows among the first `draws`.

    Args:
        exact: Follows each row of a mixture that is shuffled or cut. Without it, such a mixture
            counts as if it were read in order.
        leaves: Paths to count as one leaf, whatever they hold.
    """
    if path in leaves or not holds_mixture(rows):
        return {path or UNMIXED: draws}
    if isinstance(rows, Continued):  # whose counts are good only for their differences
        options: dict[str, Any] = {"exact": exact, "leaves": leaves, "path": path}
        parts = [count_draws(p.rows, p.within(range(draws)).stop, **options) for p in rows.parts()]
        return {leaf: sum(part[leaf] for part in parts) for leaf in parts[0]}
    parents = rows._parents_at(draws)
    if isinstance(rows, IndexRows):
        if known := rows._source_draws(draws):
            parents = known
        elif exact and not rows.keeps_order:
            return _count_by_following(rows, draws, path)
    counts: dict[str, int] = {}
    for parent, count, source, _ in parents:
        if source is not None:
            inner = count_draws(parent, count, exact=exact, leaves=leaves, path=_join(path, source))
            # A source that is named "a/b" has the same path as the source b of the mixture a.
            counts |= {leaf: counts.get(leaf, 0) + n for leaf, n in inner.items()}
        elif holds_mixture(parent):
            counts |= count_draws(parent, draws, exact=exact, leaves=leaves, path=path)
    return counts


def _count_by_following(rows: IndexRows, draws: int, path: str) -> dict[str, int]:
    """Counts on from the last call, or from the last whole epoch if that is nearer."""
    numbers = {leaf: number for number, leaf in enumerate(leaves_of(rows))}
    first = draws - draws % len(rows) if rows.is_permutation else 0
    last = rows._leaves_counted
    if last and first <= last[0] <= draws:
        first, counts = last
    else:
        earlier = count_draws(rows.parent, first)
        counts = np.array([earlier[leaf] for leaf in numbers])
    for some in in_chunks(first, draws, _AT_ONCE):
        epochs, indices = np.divmod(some, len(rows))
        found = leaf_numbers(rows, indices, epochs, numbers)
        counts = counts + np.bincount(found, minlength=len(numbers))
    rows._leaves_counted = draws, counts
    return {_join(path, leaf): int(count) for leaf, count in zip(numbers, counts, strict=True)}


def _join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name
