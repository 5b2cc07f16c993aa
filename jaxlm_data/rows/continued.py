"""`Continued`: a source as a later phase of a run draws it.

A source's *position* counts its rows through its epochs, as draws do. Where the source has changed,
its unread rest stands in for the end of one epoch, so that the whole epochs after it have the
positions, and the order, that they would have in any run. `feed/phase.py` decides all that.

To a walk over the pipeline these rows are just their source, further on. Only reading, tracing,
locating and counting need to know of the rest, and they ask `parts`.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.rows.base import ENDLESS, Parent, Rows, Settings, columns_of
from jaxlm_data.rows.columns import Columns


class Rest(NamedTuple):
    """Rows over what an epoch has left unread.

    Attributes:
        rows: They are read at that `epoch`.
        stop: The source's position after the last of them.
        digest: Of the tokens that they hold.
        unread, total: The tokens that they score, and those that a whole epoch does.
    """

    rows: Rows
    epoch: int
    stop: int
    digest: str
    unread: int
    total: int


class Part(NamedTuple):
    """Some draws of `Continued` that are consecutive draws of other rows."""

    rows: Rows
    draws: range
    shift: int  # what to add, to get those of `rows`

    def within(self, draws: range) -> range:
        """Returns the draws of `rows` that lie among some of ours."""
        start = max(draws.start, self.draws.start)
        return range(start + self.shift, max(min(draws.stop, self.draws.stop), start) + self.shift)


class Continued(Rows):
    """Draw `start` is the source's `position`, and so on. The draws before are never asked for."""

    _is_plain = False

    def __init__(
        self, source: Rows, length: int, start: int, position: int, rest: Rest | None = None
    ) -> None:
        self.source, self.rest = source, rest
        self._length, self._start, self._shift = length, start, position - start

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        rest = f", rest={self.rest.digest[:12]}" if self.rest else ""
        return f"Continued({self.source!r}, position={self.position(0)}{rest})"

    def position(self, draws: int) -> int:
        return draws if draws == ENDLESS else min(max(draws, self._start) + self._shift, ENDLESS)

    def parts(self) -> list[Part]:
        if self.rest is None:
            return [Part(self.source, range(self._start, ENDLESS), self._shift)]
        rows, stop = self.rest.rows, self.rest.stop - self._shift
        return [
            Part(rows, range(self._start, stop), (self.rest.epoch + 1) * len(rows) - stop),
            Part(self.source, range(stop, ENDLESS), self._shift),
        ]

    def deal(self, indices: Ints, epochs: Ints) -> Iterator[tuple[Rows, Ints, Ints, Ints]]:
        """Yields the rows that these are, with their indices and epochs, and which those are."""
        draws = indices if self._length == ENDLESS else indices + epochs * self._length
        draws = np.maximum(draws, self._start)
        for rows, own, shift in self.parts():
            if len(which := np.flatnonzero((own.start <= draws) & (draws < own.stop))):
                own_epochs, own_indices = np.divmod(draws[which] + shift, len(rows))
                yield rows, own_indices, own_epochs, which

    def _parents_at(self, draws: int) -> list[Parent]:
        return [Parent(self.source, max(self.position(draws), 1) if draws else 0)]

    def _settings_before(self, draws: int) -> Settings:
        rest = self.rest and self.rest.digest
        return {"kind": "a later phase", "position": self.position(0), "unread rest": rest}

    def _rows_per_epoch(self) -> None:
        return None

    def _declare_columns(self) -> Columns:
        return columns_of(self.source)

    def _wrapped_rows(self) -> Rows | None:
        return None if self._shift or self.rest else self.source

    def _wrap_instead(self, parent: Rows) -> Rows:
        changed = copy.copy(self)
        changed.source = parent
        return changed


class SourceParts:
    """Deals the draws of all a mixture's sources at once, since a call for each would be slow.

    Attributes:
        rows: For each source in turn, its unread rest and then itself.
    """

    def __init__(self, sources: Sequence[Rows]) -> None:
        parts = []
        for source in sources:
            own = source.parts() if isinstance(source, Continued) else [Part(source, range(0), 0)]
            parts += [own[0], own[-1]]
        self.rows = [part.rows for part in parts]
        self._rest_stops = np.array([part.draws.start for part in parts[1::2]])
        self._shifts = np.array([part.shift for part in parts])
        self._lengths = np.array([len(rows) for rows in self.rows])

    def deal(self, sources: Ints, draws: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns which of `rows` each draw is from, and its epoch and its index there."""
        parts = 2 * sources + (draws >= self._rest_stops[sources])
        return parts, *np.divmod(draws + self._shifts[parts], self._lengths[parts])
