"""`from_cerebras`: the mixture of Cerebras's HDF5 reader, with its length and order.

A run that is taken over must go on with the very rows that it would have had, so this follows that
reader's rounding, its quirks and its calls to NumPy's generator.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from jaxlm_data import cache as caching
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.cache import Folder
from jaxlm_data.checks import integer
from jaxlm_data.compat.replayed import Replayed
from jaxlm_data.digests import digest
from jaxlm_data.lazy import bare_copy, cached_property
from jaxlm_data.lazy_table import part_of
from jaxlm_data.order.blend import by_source
from jaxlm_data.order.weights import Weights, by_name
from jaxlm_data.rows.base import ENDLESS, Settings
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.tree import Node
from jaxlm_data.rows.weights import Sources


def from_cerebras(
    sources: Sources,
    weights: Weights,
    *,
    interleave: bool = False,
    seed: int = 0,
    cache: Folder = None,
    leaf: bool = False,
) -> Replayed:
    """Returns the mixture that Cerebras's HDF5 reader would give, with its exact length and order.

    Every epoch is the same. Like a `Mixture`, the result has the column `source`, `.names` and
    `.drawn(row)`. Cerebras's shuffling sampler is not part of it.

    >>> a, b = (jd.Windows(jd.Corpus.from_documents([range(n)]), 4) for n in (9, 13))
    >>> jd.from_cerebras([a, b], [1, 1]).take(range(6))["source"].tolist()
    [0, 0, 0, 1, 1, 1]
    >>> jd.from_cerebras([a, b], [1, 1], interleave=True).take(range(6))["source"].tolist()
    [1, 0, 1, 1, 0, 0]

    Args:
        sources: Finite rows, as a dict by name or a list, in the order of Cerebras's `mixture`.
        weights: Relative weights, as a dict or a list like `sources`.
        interleave: Interleaves the sources at random. Each source's rows keep their order.
        seed: Cerebras's `shuffle_seed`, for `interleave`.
        cache: The cache folder or URL for the interleaved order; by default the user's cache.
        leaf: Adds the column `leaf`, as for `Mixture`.

    Raises:
        TypeError: A source is not rows, or the weights are None or not numbers.
        ValueError: A source is empty, infinite or has different columns; the weights do not fit the
            sources; or no source has a share over 5%.
    """
    seed = integer("seed", seed)
    if weights is None:
        raise TypeError("from_cerebras needs a weight for each source, but weights is None.")
    trial = Mixture(sources, weights)  # which checks the sources and the weights
    are_named = isinstance(sources, Mapping)
    rows = [source.rows for source in Node(trial).below()]
    lengths = list(map(len, rows))
    if ENDLESS in lengths:
        raise ValueError(
            f"Source {trial.names[lengths.index(ENDLESS)]!r} is infinite, but Cerebras's mixture "
            "is sized by its sources' lengths. Give it without repeat() or sample()."
        )
    named = by_name(weights, trial.names, are_named)
    slots = _rows_per_source(lengths, [float(named[name]) for name in trial.names])
    sources = dict(zip(trial.names, rows, strict=True)) if are_named else rows
    weights = trial.per_source(slots)
    mixture = Mixture(sources, weights, order="concat", size=sum(slots), leaf=leaf)
    return Interleaved(mixture, seed, cache) if interleave else Replayed(mixture)


def _rows_per_source(lengths: list[int], weights: list[float]) -> list[int]:
    """Returns each source's rows in an epoch, with Cerebras's rounding at each step."""
    total = 0.0
    for weight in weights:  # `sum` rounds differently from Python 3.12 on
        total += weight
    shares = [weight / total for weight in weights]
    # Cerebras drops zeros from the weights but not from the lengths, so the later ones slip.
    pairs = zip(lengths, filter(None, shares), strict=False)
    needs = [length / share for length, share in pairs if share > 0.05]
    if not needs:
        raise ValueError(
            f"Cerebras's mixture needs a source that weighs over 5%, but the largest weighs "
            f"{max(shares):.2%}. Use Mixture(sources, weights, size='epoch')."
        )
    size = max(needs)
    return [int(size * share) for share in shares]


class Interleaved(Replayed):
    """Deals out the places of a mixture whose sources lie end to end, and keeps each in order."""

    def __init__(self, mixture: Mixture, seed: int, cache: Folder) -> None:
        super().__init__(mixture)
        self._seed, self._cache = seed, caching.absolute(cache)
        self._runs = [source.draws for source in Node(mixture, len(mixture)).below()]
        self._tables  # noqa: B018  (build now, not in a reader thread)

    def __repr__(self) -> str:
        return f"Interleaved({self.mixture!r}, seed={self._seed})"

    @cached_property
    def _tables(self) -> caching.Arrays:
        key = {"kind": "cerebras", "runs": self._runs, "seed": self._seed, "numpy": np.__version__}
        return caching.cached(key, bare_copy(self)._build, self._cache, optional=True)

    def _build(self) -> Iterator[tuple[str, Array]]:
        """Yields the row at which each of the mixture's `slots` stands, and the reverse."""
        count = len(self._runs)
        sources = np.arange(count, dtype=np.min_scalar_type(count)).repeat(self._runs)
        np.random.default_rng(self._seed).shuffle(sources)  # its swaps do not depend on the values
        rows = by_source(sources, count).astype(np.min_scalar_type(len(self)))
        yield "rows", rows
        slots = np.empty_like(rows)
        slots[rows] = np.arange(len(rows), dtype=rows.dtype)
        yield "slots", slots

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, int]:
        return self._tables["slots"][indices].astype(np.int64), 0

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, None]:
        return self._tables["rows"][indices[epochs == 0]].astype(np.int64), None

    def parent_draws(self, draws: int) -> int:
        return len(self) if draws else 0

    def _counts(self, row: int) -> list[int]:
        rows = self._tables["rows"]
        edges = itertools.pairwise(itertools.accumulate(self._runs, initial=0))
        runs = (part_of(rows, np.s_[start:stop]) for start, stop in edges)
        return [int(run.searchsorted(rows.dtype.type(row))) for run in runs]

    def settings(self) -> Settings:
        # NumPy does not promise that `default_rng` stays the same, so a state records its result.
        first = digest(self._tables["slots"][:1024].tolist())
        return {"kind": "Interleaved", "seed": self._seed, "NumPy's shuffle": first}
