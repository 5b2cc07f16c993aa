"""`Mixture`: a weighted blend of sources."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data import cache as caching
from jaxlm_data.arrays import Ints, run_starts
from jaxlm_data.checks import integer, one_of
from jaxlm_data.lazy import cached_property
from jaxlm_data.order import blend
from jaxlm_data.order.greedy import Greedy
from jaxlm_data.order.weights import Stages, Weights
from jaxlm_data.reprs import brief_sources, is_in_full, keywords
from jaxlm_data.rows.base import ENDLESS, Contract, Parent, Rows, Settings, require_rows
from jaxlm_data.rows.columns import Column, without_labels
from jaxlm_data.rows.epochs import epochs_drawn
from jaxlm_data.rows.foreign import as_rows
from jaxlm_data.rows.lineage import check_limits


class Draws(NamedTuple):
    """Rows of a mixture as rows of its sources, sorted by source."""

    order: Ints  # where each stood among the rows that were asked for
    sources: Ints
    indices: Ints
    epochs: Ints
    runs: list[tuple[str, Rows, slice]]  # each source that has any, with its name and its part


class Mixture(Contract):
    """Draws from each source in turn, by weight. Draw k is its row k, on into later epochs.

    >>> a, b = (jd.Windows(jd.Corpus.from_documents([range(n)]), 4) for n in (9, 99))
    >>> mix = jd.Mixture({"a": a, "b": b}, {"a": 1, "b": 3})
    >>> mix.take(range(4))["source"].tolist(), mix.drawn(100)
    ([1, 0, 1, 1], {'a': 25, 'b': 75})

    Args:
        sources: Rows, or anything with `len` and indexing, as a dict by name or a list.
        weights: In the same form. Without, the mixture is every row of every source once.
        stages_by_row: {row: weights} from that row on. A name left out has weight zero.
        order: "even", "random" (even, shuffled locally), "greedy" (Megatron's) or "concat".
        size: A count; None for endless; or "epoch", the fewest rows that show all of every
            source that weighs over 5%.
        max_epochs: Refuses to draw more than this many epochs from any source, at any depth.
        seed: For the "random" order.
        cache: Where the "greedy" order keeps its snapshots.
    """

    def __init__(
        self,
        sources: Mapping[str, object] | Sequence[object],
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
        self._by_name, self._sources = isinstance(sources, Mapping), _checked_sources(sources)
        self.has_index = any(map(_has_index, self._sources.values()))
        self.names: tuple[str, ...] = tuple(self._sources)
        self._lengths = np.array([len(source) for source in self._sources.values()], np.int64)
        self.is_weighted = weights is not None or bool(stages_by_row)
        if not self.is_weighted:
            if (self._lengths == ENDLESS).any():
                name = self.names[self._lengths.argmax()]
                raise ValueError(f"Source {name!r} is endless, so the mixture needs weights.")
            weights = self._shaped(self._lengths.tolist())
        stages = Stages(self.names, self._by_name, weights, stages_by_row or {})
        self._stages, self._floats, self.is_staged = stages.shares, stages.floats, stages.count > 1
        if self.is_staged and (order in ("greedy", "concat") or size == "epoch"):
            raise ValueError(
                f"Stages need order 'even' or 'random' and a size that is a count or None, but "
                f"order is {order!r} and size is {size!r}."
            )
        self._size = self._size_of(size)
        self._blend = self._make_blend(self._size)
        if self._size != ENDLESS:
            check_limits(self, self._size)

    def _shaped(self, values: list[int]) -> Any:
        return dict(zip(self.names, values, strict=True)) if self._by_name else values

    def _size_of(self, size: int | str | None) -> int:
        if not self.is_weighted and size is None:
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
        if not self.is_weighted:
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
        return not self.is_weighted and size == int(self._lengths.sum())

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
        spelled: Callable[[Fraction], object] = str if is_in_full() else _decimal
        stages = {row: list(map(spelled, shares)) for row, shares in self._stages.items()}
        size = None if self._size == ENDLESS else self._size
        settings = {"stages": stages, "order": self._order, "size": size, "seed": self._seed}
        return f"Mixture({', '.join([brief_sources(self._sources), *keywords(Mixture, settings)])})"

    @property
    def stage_starts(self) -> list[int]:
        """The rows at which the weights change, and row 0."""
        return list(self._stages)

    def drawn(self, row: int) -> Any:
        """Counts each source's draws before `row`: a dict or a list, as the sources were."""
        return self._shaped(self._counts(integer("row", row)))

    def _counts(self, n: int) -> list[int]:
        epochs, rest = divmod(n, self._size)
        counts = self._blend.counts(rest)
        return (counts + epochs * self._per_epoch if epochs else counts).tolist()

    @cached_property
    def _per_epoch(self) -> Ints:
        return self._blend.counts(self._size)

    def draws_at(self, indices: Ints, epochs: Ints) -> Draws:
        """Returns which row of which source each of the given rows is."""
        sources, draws = self._blend.locate(indices)
        if self._size != ENDLESS:
            draws = draws + epochs * self._per_epoch[sources]
        order = blend.by_source(sources, len(self.names))
        sources = sources[order]
        passes, rows = np.divmod(draws[order], self._lengths[sources])
        edges = run_starts(sources)
        names = [self.names[number] for number in sources[edges[:-1]].tolist()]
        parts = itertools.starmap(slice, itertools.pairwise(edges.tolist()))
        runs = [(name, self._sources[name], part) for name, part in zip(names, parts, strict=True)]
        return Draws(order, sources, rows, passes, runs)

    def draws_from(self, name: str, draws: Ints) -> Ints:
        """Returns which of the mixture's draws are the given draws of one source."""
        number, found = self.names.index(name), []
        for draw in draws.tolist():
            epoch, draw = (
                (0, draw) if self._size == ENDLESS else divmod(draw, int(self._per_epoch[number]))
            )
            found.append(epoch * self._size + self._blend.position_of(number, draw))
        return np.array(found, np.int64)

    def parents(self, draws: int) -> list[Parent]:
        return list(map(Parent, self.names, self._sources.values(), self._counts(draws)))

    def settings(self) -> Settings:
        return self.settings_before(len(self))

    def settings_before(self, draws: int) -> Settings:
        stages = {
            str(row): {name: str(s) for name, s in zip(self.names, shares, strict=True) if s}
            for row, shares in self._stages.items()
            if row < draws
        }
        drawn = enumerate(zip(self.names, self._counts(draws), strict=True))
        sources = {name: {"index": i, "drawn": count} for i, (name, count) in drawn if count}
        settings: Settings = {"kind": "Mixture", "order": self._order, "weights": stages}
        if self._order == "random":
            settings["seed"] = self._seed
            last_block = self._size - self._size % blend.RANDOM_BLOCK
            if self._is_exact(self._size) and draws > last_block:
                settings["rows"] = self._size
        elif isinstance(self._blend, Greedy):  # rounding decides picks, and position breaks ties
            names = [self.names[i] for i in self._blend.live]
            settings["spent sources drop out"] = self._is_exact(self._size)
            settings["float weights"] = caching.digest([names, self._blend.weights.tolist()])
        if self._order in ("even", "random") and self._first_tie_by_form < draws:
            settings["ties"] = "by name" if self._by_name else "by position"
        settings["sources"] = sources
        if draws > self._size and not self._repeats_seamlessly():
            settings["rows"] = self._size
        return settings

    @cached_property
    def _first_tie_by_form(self) -> int:
        """The first stage that would differ if a list of sources became a dict, or the reverse."""
        stages = self._stages.items()
        return next((r for r, s in stages if blend.ties_depend_on_form(s, self.names)), ENDLESS)

    def _repeats_seamlessly(self) -> bool:
        """Whether a later epoch is just what a longer mixture would have given."""
        shares = self._stages[0]
        whole_counts = all((share * self._size).denominator == 1 for share in shares)
        return len(self._stages) == 1 and (
            max(shares) == 1 or (self._order == "even" and whole_counts)
        )

    def check_draws(self, draws: int) -> None:
        if self._max_epochs is None:
            return
        limit = Fraction(str(self._max_epochs))
        for name, epochs in epochs_drawn(self, draws):
            if epochs <= limit:
                continue
            if draws == ENDLESS:
                raise ValueError(
                    f"An endless run would pass max_epochs={self._max_epochs!s} of source "
                    f"{name!r}. Give Batches steps=."
                )
            raise ValueError(
                f"{draws} rows draw {float(epochs):.4g} epochs from source {name!r}, over "
                f"max_epochs={self._max_epochs!s}. Lower its weight, or shorten the run."
            )


def _has_index(rows: Rows) -> bool:
    from jaxlm_data.rows.reading import columns_of

    return columns_of(rows).get("index") == Column(())


def _decimal(share: Fraction) -> float | str:
    rounded = f"{float(share):.4g}"
    return float(rounded) if Fraction(rounded) == share else f"{rounded}…"


def _checked_sources(sources: Mapping[str, object] | Sequence[object]) -> dict[str, Rows]:
    from jaxlm_data.rows.reading import columns_of

    if not isinstance(sources, Mapping | Sequence) or isinstance(sources, str):
        raise TypeError(f"sources must be a dict or a list, not {type(sources).__name__}.")
    if not sources:
        raise ValueError("A mixture needs at least one source, but sources is empty.")
    if not isinstance(sources, Mapping):
        sources = {str(i): source for i, source in enumerate(sources)}
    if not all(isinstance(name, str) for name in sources):
        raise TypeError(f"Sources must be named by strings, but the names are {list(sources)}.")
    named = {name: as_rows(f"Source {name!r}", source) for name, source in sources.items()}
    first = next(iter(named))
    for name, source in named.items():
        require_rows(source, f"Source {name!r} is empty. A mixture")
        columns, expected = columns_of(source), columns_of(named[first])
        if without_labels(columns) != without_labels(expected):
            raise ValueError(
                f"Sources must agree in their columns, but {name!r} has {columns} and {first!r} "
                f"has {expected}. Use one length and type, and segments=True to mix Windows with "
                "Packed."
            )
    return named
