"""`Mixture`: a weighted blend of sources."""

import bisect
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxlm_data import cache as caching
from jaxlm_data.compiled import Ints, jit_brief
from jaxlm_data.errors import integer, one_of
from jaxlm_data.lazy import once
from jaxlm_data.order import blend
from jaxlm_data.order.greedy import Greedy
from jaxlm_data.order.ranges import exact_weight
from jaxlm_data.rows.base import ENDLESS, Rows, as_rows, call_text
from jaxlm_data.rows.plan import Plan, Shapes, without_source

Weights = Mapping[str, float] | Sequence[float]


class Mixture(Rows):
    """Draws from each source in turn, by weight. Draw k is its row k, on into later epochs.

    Args:
        sources: Rows, or anything with `len` and indexing, as a dict by name or a list.
        weights: In the same form. Without, the mixture is every row of every source once.
        stages_by_row: {row: weights} from that row on. A name left out has weight zero.
        order: "even", "random" (even, shuffled locally), "greedy" (Megatron's) or "concat".
        size: A count; None for endless; or "epoch", the fewest rows that show all of every
            source that weighs over 5%.
        max_epochs: Refuses to draw more than this many epochs from any source.
        seed: For the "random" order.
        cache: Where the "greedy" order keeps its snapshots.
    """

    def __init__(
        self,
        sources: Mapping[str, Any] | Sequence[Any],
        weights: Weights | None = None,
        *,
        stages_by_row: Mapping[int, Weights] | None = None,
        order: str = "even",
        size: int | str | None = None,
        max_epochs: float | None = None,
        seed: int = 0,
        cache: caching.Folder = None,
    ) -> None:
        self._order = one_of("order", order, "even", "random", "greedy", "concat")
        self._seed, self._cache = integer("seed", seed), caching.absolute(cache)
        if max_epochs is not None and not 0 < max_epochs < math.inf:
            raise ValueError(f"max_epochs must be a positive number, but is {max_epochs!r}.")
        self._max_epochs = max_epochs
        self._take_sources(sources)
        self._take_weights(weights, stages_by_row or {})
        if self._staged and (order in ("greedy", "concat") or size == "epoch"):
            raise ValueError(
                f"Stages need order 'even' or 'random' and a size that is a count or None, but "
                f"order is {order!r} and size is {size!r}."
            )
        self._size = self._size_of(size)
        self._blend = self._make_blend(self._size)
        shares = self._stages[0]
        periodic = order == "even" and all((s * self._size).denominator == 1 for s in shares)
        self._seamless = len(self._stages) == 1 and (periodic or max(shares) == 1)
        if self._size != ENDLESS:
            self._check(self._size)

    def _take_sources(self, sources: Any) -> None:
        self._by_name = isinstance(sources, Mapping)
        if not isinstance(sources, Mapping | Sequence) or isinstance(sources, str):
            raise TypeError(f"sources must be a dict or a list, not {type(sources).__name__}.")
        if not sources:
            raise ValueError("A mixture needs at least one source, but sources is empty.")
        named = (
            sources if isinstance(sources, Mapping) else {str(i): s for i, s in enumerate(sources)}
        )
        if not all(isinstance(name, str) for name in named):
            raise TypeError(f"Sources must be named by strings, but the names are {list(named)}.")
        self.names: tuple[str, ...] = tuple(named)
        self._sources = [as_rows(f"Source {name!r}", source) for name, source in named.items()]
        self._lengths = np.array([len(source) for source in self._sources], np.int64)
        for name, source in zip(self.names, self._sources, strict=True):
            if not len(source):
                raise ValueError(f"Source {name!r} is empty. Leave it out, or shorten its rows.")
            if without_source(source.shapes) != without_source(self._sources[0].shapes):
                raise ValueError(
                    f"Sources must agree in columns and shapes, but {name!r} has {source.shapes} "
                    f"and {self.names[0]!r} has {self._sources[0].shapes}. Use one length, and "
                    "segments=True to mix Windows with Packed."
                )

    def _take_weights(self, weights: Weights | None, stages: Mapping[int, Weights]) -> None:
        given = {integer("each row of stages_by_row", row): w for row, w in stages.items()}
        if weights is not None and 0 in given:
            raise ValueError("Row 0 has both weights and a stage in stages_by_row. Keep one.")
        if weights is None and given and 0 not in given:
            raise ValueError("Stages need weights for row 0: pass weights, or a stage at row 0.")
        self._exhaustive = weights is None and not given
        if self._exhaustive:
            if (self._lengths == ENDLESS).any():
                name = self.names[self._lengths.argmax()]
                raise ValueError(f"Source {name!r} is endless, so the mixture needs weights.")
            given[0] = self._shaped(self._lengths.tolist())
        elif weights is not None:
            given[0] = weights
        self._staged = len(given) > 1
        self._stages: dict[int, list[Fraction]] = {}
        before = None
        for row in sorted(given):
            listed = self._listed(given[row], partial=row in stages)
            exact = [exact_weight(repr(n), w) for n, w in zip(self.names, listed, strict=True)]
            if not (total := sum(exact)):
                raise ValueError(f"The weights from row {row} are all zero. Make one positive.")
            if (shares := [weight / total for weight in exact]) != before:
                self._stages[row] = before = shares
            if not row:
                self._floats = [float(weight) for weight in listed]

    def _listed(self, weights: Any, partial: bool) -> list[Any]:
        if isinstance(weights, Mapping) != self._by_name or not hasattr(weights, "__len__"):
            raise ValueError(
                f"sources and weights must both be dicts or both be lists, but the sources "
                f"{list(self.names)} have weights {weights!r}."
            )
        if not self._by_name:
            if len(weights) != len(self.names):
                raise ValueError(f"There are {len(self.names)} sources but {len(weights)} weights.")
            return list(weights)
        if unknown := sorted(weights.keys() - set(self.names), key=str):
            raise ValueError(f"The weights name {unknown}, but the sources are {list(self.names)}.")
        if not partial and (missing := [name for name in self.names if name not in weights]):
            raise ValueError(f"Sources {missing} have no weight. Give 0 to one that is not drawn.")
        return [weights.get(name, 0) for name in self.names]

    def _shaped(self, values: list[int]) -> Any:
        return dict(zip(self.names, values, strict=True)) if self._by_name else values

    def _size_of(self, size: int | str | None) -> int:
        if self._exhaustive and size is None:
            return int(self._lengths.sum())
        if size is None:
            if self._order in ("greedy", "concat"):
                raise ValueError(f"order={self._order!r} needs a size: a count, or 'epoch'.")
            return ENDLESS
        if not isinstance(size, str):
            return integer("size", size, 1, ENDLESS - 1)
        one_of("size, unless it is a count or None,", size, "epoch")
        shares = self._stages[0]
        needed = [i for i, share in enumerate(shares) if share > Fraction(1, 20)]
        needed = needed or [i for i, share in enumerate(shares) if share]
        for i in needed:
            if self._lengths[i] == ENDLESS:
                raise ValueError(f"size='epoch' cannot show all of endless {self.names[i]!r}.")
        if self._exhaustive:
            return int(self._lengths.sum())
        enough = max((int(self._lengths[i]) + 64) // shares[i] for i in needed) + blend.RANDOM_BLOCK
        order = self._even(shares) if self._order == "concat" else self._make_blend(enough)

        def shows_all(rows: int) -> bool:
            return bool((order.counts(rows) >= self._lengths)[needed].all())

        return bisect.bisect_left(range(enough), True, key=shows_all)

    def _even(self, shares: list[Fraction]) -> blend.Even:
        return blend.Even(shares, self.names if self._by_name else range(len(self.names)))

    def _is_exact(self, size: int) -> bool:
        """Whether this is every row of every source once."""
        return self._exhaustive and size == int(self._lengths.sum())

    def _make_blend(self, size: int) -> blend.Blend:
        exact = self._is_exact(size)
        if self._order == "greedy":
            return Greedy(
                self._floats, size, self._lengths.tolist() if exact else None, self._cache
            )
        evens = {row: self._even(shares) for row, shares in self._stages.items()}
        if self._order == "concat":
            return blend.Concat(evens[0].counts(size))
        blends: dict[int, blend.Blend] = dict(evens)
        if self._order == "random":
            end = size if exact else ENDLESS
            blends = {row: blend.Random(even, self._seed, end) for row, even in evens.items()}
        return blend.Staged(blends) if len(blends) > 1 else blends[0]

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        sources = dict(zip(self.names, self._sources, strict=True))
        stages = {row: list(map(str, shares)) for row, shares in self._stages.items()}
        size = None if self._size == ENDLESS else self._size
        return call_text(
            "Mixture", sources, stages=stages, order=self._order, size=size, seed=self._seed
        )

    @once
    def shapes(self) -> Shapes:
        return {**self._sources[0].shapes, "source": ()}

    def drawn(self, row: int) -> Any:
        """Counts each source's draws before `row`: a dict or a list, as the sources were."""
        return self._shaped(self._counts(integer("row", row)))

    def _counts(self, n: int) -> list[int]:
        epochs, rest = divmod(n, self._size)
        counts = self._blend.counts(rest)
        return (counts + epochs * self._per_epoch if epochs else counts).tolist()

    @once
    def _per_epoch(self) -> Ints:
        return self._blend.counts(self._size)

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        source, draws = self._blend.locate(indices)
        if self._size != ENDLESS:
            draws = draws + epochs * self._per_epoch[source]
        runs, rows, passes, places = _grouped(source, draws, slots, self._lengths)
        if plan.dry:
            plan.path.append(self.names[source[0]])
        start, sources = 0, self._sources
        for i, stop in runs.tolist():
            sources[i]._plan(plan, rows[start:stop], passes[start:stop], places[start:stop])
            start = stop
        plan.sources = slots, source  # last, so the outermost mixture's stand

    def _parents(self, n: int) -> dict[str | None, tuple[Rows, int]]:
        return dict(zip(self.names, zip(self._sources, self._counts(n), strict=True), strict=True))

    def _settings(self, n: int) -> dict[str, Any]:
        stages = {
            str(row): {name: str(s) for name, s in zip(self.names, shares, strict=True) if s}
            for row, shares in self._stages.items()
            if row < n
        }
        drawn = enumerate(zip(self.names, self._counts(n), strict=True))
        sources = {name: {"index": i, "drawn": count} for i, (name, count) in drawn if count}
        settings: dict[str, Any] = {"kind": "Mixture", "order": self._order, "weights": stages}
        if self._order == "random":
            settings["seed"] = self._seed
            last_block = self._size - self._size % blend.RANDOM_BLOCK
            if self._is_exact(self._size) and n > last_block:
                settings["rows"] = self._size
        elif isinstance(self._blend, Greedy):  # rounding decides picks, and position breaks ties
            names = [self.names[i] for i in self._blend.live]
            settings["spent sources drop out"] = self._is_exact(self._size)
            settings["float weights"] = caching.digest([names, self._blend.weights.tolist()])
        return settings | {"sources": sources}

    def _check(self, n: int) -> None:
        super()._check(n)
        for name, (source, draws) in self._parents(n).items() if self._max_epochs else ():
            if draws > Fraction(str(self._max_epochs)) * len(source):
                if n == ENDLESS:
                    raise ValueError(
                        f"An endless run would pass max_epochs={self._max_epochs} of source "
                        f"{name!r}. Give Batches steps=."
                    )
                raise ValueError(
                    f"{n} rows draw {draws / len(source):.4g} epochs from source {name!r}, over "
                    f"max_epochs={self._max_epochs}. Lower its weight, or shorten the run."
                )


@jit_brief
def _grouped(
    source: Ints, draws: Ints, slots: Ints, lengths: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """Sorts draws by source. Returns (source, stop) for each run, and rows, epochs and slots."""
    places, runs = np.zeros(len(lengths), np.int64), np.empty((len(source), 2), np.int64)
    for i in source:
        places[i] += 1
    at = used = 0
    for i in range(len(lengths)):
        count, places[i] = places[i], at
        if count:
            at += count
            runs[used, 0], runs[used, 1] = i, at
            used += 1
    rows, epochs, moved = np.empty_like(draws), np.empty_like(draws), np.empty_like(draws)
    for j in range(len(source)):
        at = places[source[j]]
        places[source[j]] += 1
        epochs[at], rows[at] = divmod(draws[j], lengths[source[j]])
        moved[at] = slots[j]
    return runs[:used], rows, epochs, moved
