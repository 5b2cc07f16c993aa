"""How many epochs a mixture draws from each of its sources, however deeply they are nested."""

from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

from jaxlm_data.checks import positive
from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.lineage import parents_of
from jaxlm_data.rows.windows import RandomWindows

MaxEpochs = float | Mapping[str, float] | None


class Limits:
    """A mixture's `max_epochs`. A source has the limit of the longest path that leads to it.

    A nested mixture's own epochs do not count if a source within it has a limit of its own.
    """

    def __init__(self, max_epochs: MaxEpochs, find: Callable[[str], Path]) -> None:
        self._limits: dict[Path, float] = {}
        if isinstance(max_epochs, Mapping):
            self._limits = {find(name): limit for name, limit in max_epochs.items()}
        elif max_epochs is not None:
            self._limits = {(): max_epochs}
        self._outer = {path[:depth] for path in self._limits for depth in range(len(path))}
        for path, limit in self._limits.items():
            name = f"max_epochs of {'/'.join(path)!r}" if path else "max_epochs"
            positive(name, float(limit))

    def check(self, mixture: Rows, draws: int) -> None:
        if not self._limits:
            return
        for path, epochs in _epochs_drawn(mixture, draws, ()):
            outwards = (path[:depth] for depth in range(len(path), -1, -1))
            limit = next((self._limits[at] for at in outwards if at in self._limits), None)
            if limit is None or path in self._outer or epochs <= Fraction(str(limit)):
                continue
            name = "/".join(path)
            if draws == ENDLESS:
                raise ValueError(
                    f"An infinite run would pass max_epochs={limit!s} of source {name!r}. "
                    "Give Batches steps= or tokens=."
                )
            raise ValueError(
                f"{draws} rows draw {float(epochs):.4g} epochs from source {name!r}, over "
                f"max_epochs={limit!s}. Lower its weight, or shorten the run."
            )


def _epochs_drawn(rows: Rows, draws: int, path: Path) -> Iterator[tuple[Path, Fraction]]:
    """Yields each source below these rows by its path, with its epochs in so many draws.

    An infinite source counts the epochs of what it repeats. `repeat(n)` is one epoch of a longer
    source, as its author asked.
    """
    for name, parent, count in parents_of(rows, draws):
        if name is not None:
            yield from _epochs_drawn(parent, count, (*path, name))
            yield (*path, name), _epochs(parent, count)
        else:
            repeats = max(1, len(rows) // max(len(parent), 1)) if len(rows) != ENDLESS else 1
            for inner, epochs in _epochs_drawn(parent, min(count, draws), path):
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
