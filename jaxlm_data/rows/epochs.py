"""How many epochs a mixture draws from each of its sources, however deeply they are nested."""

from collections.abc import Iterator
from fractions import Fraction

from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.lineage import parents_of
from jaxlm_data.rows.windows import RandomWindows


def epochs_drawn(rows: Rows, draws: int, path: str = "") -> Iterator[tuple[str, Fraction]]:
    """Yields each source below these rows by its path, with its epochs in so many draws.

    An endless source counts the epochs of what it repeats. `repeat(n)` is one epoch of a longer
    source, as its author asked.
    """
    for name, parent, count in parents_of(rows, draws):
        if name is not None:
            inner = f"{path}/{name}" if path else name
            yield from epochs_drawn(parent, count, inner)
            yield inner, _epochs(parent, count)
        else:
            repeats = max(1, len(rows) // max(len(parent), 1)) if len(rows) != ENDLESS else 1
            for inner, epochs in epochs_drawn(parent, min(count, draws), path):
                yield inner, epochs / repeats


def _epochs(rows: Rows, draws: int) -> Fraction:
    if isinstance(rows, RandomWindows):
        return draws / Fraction(rows.rows_an_epoch())
    if len(rows) != ENDLESS:
        return Fraction(draws, len(rows))
    for name, parent, count in parents_of(rows, draws):
        if name is None:
            return _epochs(parent, min(count, draws))  # `sample` counts a begun epoch as whole
    return Fraction(0)
