"""`Replayed`: a mixture whose every epoch is its first, as other tools' blends are.

Megatron and Cerebras build one index of their blend, and go through it again for each epoch. Our
`Mixture` would go on through each source instead. So this order sets every epoch back to 0, and
still counts each source's rows, for `tokens_seen` and `plan`.
"""

from __future__ import annotations

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import integer
from jaxlm_data.rows.base import Parent, Settings
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.mixture import Mixture, PerSource
from jaxlm_data.rows.tree import Node


class Replayed(IndexRows):
    """A mixture that repeats its first epoch exactly, as Megatron's and Cerebras's blends do.

    A `Mixture` itself would go on through each source in a later epoch.

    Attributes:
        names: The sources' names. The column `source` is an index into them.
    """

    def __init__(self, mixture: Mixture) -> None:
        super().__init__(mixture)
        self.mixture, self.names = mixture, mixture.names

    def __repr__(self) -> str:
        return f"Replayed({self.mixture!r})"

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, int]:
        return indices, 0

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, None]:
        return indices[epochs == 0], None

    def parent_draws(self, draws: int) -> int:
        return min(draws, len(self))

    def _counts(self, row: int) -> list[int]:
        """Counts each source's draws before a row of the first epoch, or before its end."""
        return [source.draws for source in Node(self.mixture, row).below()]

    def _source_draws(self, draws: int) -> list[Parent]:
        """Returns each source with its part of so many draws, which run on into later epochs."""
        epochs, rest = divmod(draws, len(self))
        whole = Node(self.mixture, len(self)).below()
        return [
            Parent(source.rows, epochs * source.draws + count, source.name)
            for source, count in zip(whole, self._counts(rest), strict=True)
        ]

    def drawn(self, row: int) -> PerSource:
        """Counts how many of the first `row` rows come from each source, without reading them. The
        result is a dict or a list, like the sources.

        >>> a, b = (jd.Windows(jd.Corpus.from_documents([range(n)]), 4) for n in (9, 13))
        >>> jd.from_cerebras({"a": a, "b": b}, {"a": 1, "b": 1}).drawn(4)
        {'a': 3, 'b': 1}

        Args:
            row: How many rows to count. It may reach into later epochs.

        Raises:
            TypeError: `row` is not an integer.
            ValueError: `row` is negative.
        """
        counts = [source.draws for source in self._source_draws(integer("row", row))]
        return self.mixture.per_source(counts)

    def settings(self) -> Settings:
        return {"kind": "Replayed"}
