"""`Mixture`: a weighted blend of sources."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Ints, run_starts
from jaxlm_data.cache import Folder
from jaxlm_data.checks import integer, mapping, one_of
from jaxlm_data.lazy import cached_property
from jaxlm_data.order import blend
from jaxlm_data.order.blend import Greedy
from jaxlm_data.order.stages import Change, Stage, effective, stages_of, steer
from jaxlm_data.order.weights import Ramp, Shares, Weights, of_sources
from jaxlm_data.reprs import brief_sources, is_in_full, keywords
from jaxlm_data.rows.base import ENDLESS, Contract, Parent, Rows, Settings
from jaxlm_data.rows.epochs import Limits, MaxEpochs
from jaxlm_data.rows.lineage import check_limits
from jaxlm_data.rows.sources import (
    Sources,
    check_tokenizers,
    checked_labels,
    leaves_of,
    named_sources,
    paths_drawn,
    rewrapped,
    token_columns,
)
from jaxlm_data.rows.weights import Weighing

if TYPE_CHECKING:
    from jaxlm_data.rows.counting import LeafColumn


# ----
# How a mixture orders its sources' rows: its blend, its size, and what a state keeps of those.


_MAJOR_SHARE = Fraction(1, 20)  # size="epoch" shows all of each source that weighs more


class Ordering:
    """Makes the blends of one mixture.

    Args:
        order: As for `Mixture`, as are `seed` and `folder`, its cache.
        names: The sources' names.
        are_named: Whether the sources were a dict, which breaks ties by name and not by position.
        lengths: The sources' lengths.
        is_weighted: Whether the mixture was given weights.
    """

    def __init__(
        self,
        order: str,
        seed: int,
        folder: cache.Folder,
        *,
        names: Sequence[str],
        are_named: bool,
        lengths: Ints,
        is_weighted: bool,
    ) -> None:
        self.order = one_of("order", order, "even", "random", "greedy", "concat")
        self.seed, self._folder = integer("seed", seed), cache.absolute(folder)
        self.takes_stages = order in ("even", "random")
        self._names, self._lengths, self._is_weighted = names, lengths, is_weighted
        self._tie_breakers = names if are_named else range(len(names))

    def size_of(self, size: int | str | None, shares: list[Fraction], floats: list[float]) -> int:
        """Returns the rows that a mixture's `size` stands for. See `first_blend` for the rest."""
        if size is None:
            if not self._is_weighted:
                return int(self._lengths.sum())
            if not self.takes_stages:
                raise ValueError(f"order={self.order!r} needs a size: a count, or 'epoch'.")
            return ENDLESS
        if not isinstance(size, str):
            return integer("size", size, 1, ENDLESS - 1)
        one_of("size, unless it is a count or None,", size, "epoch")
        return self._epoch_size(shares, floats)

    def _epoch_size(self, shares: list[Fraction], floats: list[float]) -> int:
        needed = [i for i, share in enumerate(shares) if share > _MAJOR_SHARE]
        needed = needed or [i for i, share in enumerate(shares) if share]
        for i in needed:
            if self._lengths[i] == ENDLESS:
                raise ValueError(
                    f"size='epoch' cannot cover source {self._names[i]!r}, which is infinite. "
                    "Give size as a count, or the source without repeat() or sample()."
                )
        if not self._is_weighted:
            return int(self._lengths.sum())
        enough = max((int(self._lengths[i]) + 64) // shares[i] for i in needed) + blend.RANDOM_BLOCK
        if self.order == "concat":
            trial: blend.Blend = blend.Even(shares, self._tie_breakers)
        else:
            trial = self.first_blend(enough, shares, floats)

        def shows_all(rows: int) -> bool:
            return bool((trial.counts(rows) >= self._lengths)[needed].all())

        return bisect.bisect_left(range(enough), True, key=shows_all)

    def _is_exact(self, size: int) -> bool:
        """Whether a mixture of this size is every row of every source once."""
        return not self._is_weighted and size == int(self._lengths.sum())

    def first_blend(self, size: int, shares: list[Fraction], floats: list[float]) -> blend.Blend:
        """Returns the blend of the first weights. The greedy order takes them as `floats`."""
        exact = self._is_exact(size)
        if self.order == "greedy":
            return Greedy(floats, size, self._lengths.tolist() if exact else None, self._folder)
        even = blend.Even(shares, self._tie_breakers)
        if self.order == "concat":
            return blend.Concat(even.counts(size))
        if self.order == "random":
            return blend.Random(even, self.seed, size if exact else ENDLESS)
        return even

    def stage_blend(self, shares: list[Fraction]) -> blend.Blend:
        even = blend.Even(shares, self._tie_breakers)
        return blend.Random(even, self.seed, ENDLESS) if self.order == "random" else even

    def settings_before(self, draws: int, size: int, first_blend: blend.Blend) -> Settings:
        """Returns what decides the first `draws` draws, beyond the order's name and the shares."""
        settings: Settings = {}
        if self.order == "random":
            settings["seed"] = self.seed
            last_block = size - size % blend.RANDOM_BLOCK
            if self._is_exact(size) and draws > last_block:
                settings["rows"] = size
        elif isinstance(first_blend, Greedy):
            # Rounding and position decide the picks.
            names = [self._names[i] for i in first_blend.live.tolist()]
            settings["spent sources drop out"] = self._is_exact(size)
            settings["float weights"] = cache.digest([names, first_blend.weights.tolist()])
        return settings

    def repeats_seamlessly(self, size: int, shares: list[Fraction]) -> bool:
        """Whether a later epoch without stages is just what a longer mixture would have given."""
        has_whole_counts = all((share * size).denominator == 1 for share in shares)
        return max(shares) == 1 or (self.order == "even" and has_whole_counts)


PerSource: TypeAlias = Any  # dict[str, int] or list[int]; callers know which


class Draws(NamedTuple):
    """Rows of a mixture as rows of its sources, sorted by source."""

    order: Ints  # where each stood among the rows that were asked for
    sources: Ints
    indices: Ints
    epochs: Ints
    runs: list[tuple[str, Rows, slice]]  # each source that has any, with its name and its part


class Mixture(Contract):
    """A weighted blend of several sources of rows. Each source is read in its own order, and goes
    on into its next epoch when it runs out.

    It adds the column `source`, each row's index in `names`. Shuffle the sources before mixing.

    >>> a, b = (jd.Windows(jd.Corpus.from_documents([range(n)]), 4) for n in (9, 99))
    >>> mix = jd.Mixture({"a": a, "b": b}, {"a": 1, "b": 3})
    >>> mix.take(range(4))["source"].tolist(), mix.drawn(100)
    ([1, 0, 1, 1], {'a': 25, 'b': 75})

    Args:
        sources: A dict by name, or a list. Each source is `Rows`, such as another mixture, or
            anything with `len` and indexing that gives dicts of arrays.
        weights: Relative weights, as a dict or a list like `sources`. Without them, the mixture
            holds every row of every source once.
        stages_by_row: A curriculum, as {row: weights or `Ramp`}: new weights from that row of the
            mixture on. A name left out has weight zero. A path such as "web/de" names the source
            "de" of the nested mixture "web".
        order: How the sources are interleaved. "even" spreads each one evenly, "random" also
            shuffles that pattern within blocks of 4,096 rows, "greedy" is Megatron's order, and
            "concat" puts them one after another. The last two need a finite size.
        size: The number of rows. None is infinite, if there are weights. "epoch" is the fewest rows
            that cover all of every source whose share is over 5%.
        max_epochs: The most epochs that a run may draw from any source, nested ones included; or
            {path: epochs} for some of them. `Batches` refuses a longer run.
        seed: For the "random" order.
        cache: The cache folder for the "greedy" order; by default the user's cache.
        weights_by: Whether weights are shares of "rows", or of "tokens" that are not padding.
        leaf: Adds the column `leaf`, each row's index in `leaves`.

    Attributes:
        names: The sources' names, which are "0", "1", … for a list.
        labels: The columns that it adds to its sources' rows.
        planned: The first shares and the stages, as they were given.

    Raises:
        TypeError: A source is not rows, or a weight is not a number.
        ValueError: A source is empty or has different columns, the weights do not fit the sources,
            the options conflict, or `size` rows would exceed `max_epochs`.
        DataError: The sources were made by tokenizers that give an id different meanings.
    """

    def __init__(
        self,
        sources: Sources,
        weights: Weights | None = None,
        *,
        stages_by_row: Mapping[int, Weights | Ramp] | None = None,
        order: str = "even",
        size: int | str | None = None,
        max_epochs: MaxEpochs = None,
        seed: int = 0,
        cache: Folder = None,
        weights_by: str = "rows",
        leaf: bool = False,
    ) -> None:
        self._by_name, self._sources = isinstance(sources, Mapping), named_sources(sources)
        self.names: tuple[str, ...] = tuple(self._sources)
        self._lengths = np.array([len(source) for source in self._sources.values()], np.int64)
        self.is_weighted = weights is not None or bool(stages_by_row)
        self._ordering = Ordering(
            order,
            seed,
            cache,
            names=self.names,
            are_named=self._by_name,
            lengths=self._lengths,
            is_weighted=self.is_weighted,
        )
        self.labels = checked_labels(self._sources, leaf)
        check_tokenizers(token_columns({f"source {n!r}": s for n, s in self._sources.items()}))
        self.weighing = Weighing(self._sources, self._by_name, weights_by)
        find_limited = functools.partial(self.weighing.find, role="max_epochs names")
        self._limits = Limits(max_epochs, find_limited)
        stages = mapping("stages_by_row", stages_by_row or {}, "{row: weights}")
        self.planned = self._plan(weights, stages)
        self.changes = effective(self.planned)
        self.first_shares = of_sources(self.planned[0].shares, self.names)
        names_paths = any(path[1:] for change in self.planned for path in change.shares)
        self.is_staged = len(self.planned) > 1 or names_paths
        if self.is_staged and (not self._ordering.takes_stages or size == "epoch"):
            raise ValueError(
                f"Stages need order 'even' or 'random' and a size that is a count or None, but "
                f"order is {order!r} and size is {size!r}."
            )
        if names_paths and size is not None:
            raise ValueError(
                "A mixture whose weights name a path cannot have a size. Leave it out."
            )
        floats = self._as_floats(weights, stages) if order == "greedy" else []
        self._size = self._ordering.size_of(size, self.first_shares, floats)
        self._first_blend = self._ordering.first_blend(self._size, self.first_shares, floats)
        self._blend = self._own_blend = self._first_blend
        self._steered: set[str] = set()  # the nested mixtures that follow this one's stages
        if len(self.changes) > 1 or names_paths:
            self._steer(stages_of(self.changes))
        if self._size != ENDLESS:
            self._blend = self._own_blend = blend.Repeated(self._blend, self._size)
            check_limits(self, self._size)

    def _plan(self, weights: Weights | None, stages: Mapping[int, Weights | Ramp]) -> list[Change]:
        if self.is_weighted:
            return self.weighing.changes(weights, stages)
        if (self._lengths == ENDLESS).any():
            name = self.names[self._lengths.argmax()]
            raise ValueError(f"Source {name!r} is infinite, so the mixture needs weights.")
        by_rows = Weighing(self._sources, self._by_name, "rows")
        return by_rows.changes(self.per_source(self._lengths.tolist()), {})

    def _as_floats(self, weights: Weights | None, stages: Mapping[int, Any]) -> list[float]:
        """Megatron's rule depends on the last bits of the weights as they were given."""
        if not self.is_weighted:
            return list(map(float, self._lengths))
        if self.weighing.by_tokens:
            return list(map(float, self.first_shares))
        named = self.weighing.named(stages[0] if weights is None else weights)
        return [float(named.get(name, 0)) for name in self.names]

    def per_source(self, values: list[int]) -> PerSource:
        """Returns a value for each source: as a dict or a list, as the sources were given."""
        return dict(zip(self.names, values, strict=True)) if self._by_name else values

    def _blend_of(self, shares: Shares | None) -> blend.Blend:
        if shares is None:
            return self._own_blend
        return self._ordering.stage_blend(of_sources(shares, self.names))

    def _steer(self, stages: Sequence[Stage]) -> None:
        """Follows these stages from the first one's draw on, and has nested mixtures do so too."""
        paths = (path for stage in stages for path in stage.paths())
        self._steered = self._steered | {path[0] for path in paths if path[1:]}
        numbers = {name: self.names.index(name) for name in self._steered}
        self._blend, inner = steer(self._blend, stages, self._blend_of, numbers)
        self._sources = self._sources | {
            name: rewrapped(self._sources[name], functools.partial(_steered, stages=its))
            for name, its in inner.items()
        }

    def steered(self, stages: Sequence[Stage]) -> Mixture:
        changed = copy.copy(self)
        changed._steer(stages)
        return changed

    def reweighted(self, live: Sequence[Change]) -> Mixture:
        """Returns a copy with more stages, in order. Later planned ones still take effect."""
        later = {each.row: each for each in self.planned if live[0].row < each.row < self._size}
        merged = later | {change.row: change for change in live}
        return self.steered(stages_of(effective(merged[row] for row in sorted(merged))))

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        spelled: Callable[[Fraction], object] = str if is_in_full() else _decimal
        stages: dict[int | str, object] = {}
        for change in self.changes:
            if any(path[1:] for path in change.shares):
                stages[change.rows] = {"/".join(p): spelled(s) for p, s in change.shares.items()}
            else:
                stages[change.rows] = list(map(spelled, of_sources(change.shares, self.names)))
        size = None if self._size == ENDLESS else self._size
        order, seed = self._ordering.order, self._ordering.seed
        settings = {"stages": stages, "order": order, "size": size, "seed": seed}
        if "leaf" in self.labels:
            settings["leaf"] = True
        return f"Mixture({', '.join([brief_sources(self._sources), *keywords(Mixture, settings)])})"

    @cached_property
    def leaves(self) -> tuple[str, ...]:
        """The paths of the leaves, which are the sources at any depth that hold no mixture.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(9)]), 4)
        >>> jd.Mixture({"web": jd.Mixture({"en": rows, "de": rows}), "code": rows}).leaves
        ('web/en', 'web/de', 'code')
        """
        return tuple(leaves_of(self))

    def drawn(self, row: int, leaves: bool = False) -> PerSource:
        """Counts how many of the mixture's first `row` rows come from each source, without reading
        them. The result is a dict or a list, like the sources.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(9)]), 4)
        >>> web = jd.Mixture({"en": rows, "de": rows}, {"en": 2, "de": 1})
        >>> mix = jd.Mixture({"web": web, "code": rows}, {"web": 3, "code": 1})
        >>> mix.drawn(100), mix.drawn(100, leaves=True)
        ({'web': 75, 'code': 25}, {'web/en': 50, 'web/de': 25, 'code': 25})

        Args:
            row: How many rows to count. It may reach into later epochs.
            leaves: Counts nested sources one by one, in a dict by the paths in `leaves`.

        Raises:
            TypeError: `row` is not an integer.
            ValueError: `row` is negative.
        """
        from jaxlm_data.rows.counting import leaf_draws

        row = integer("row", row)
        return leaf_draws(self, row) if leaves else self.per_source(self._counts(row))

    def _counts(self, n: int) -> list[int]:
        return self._blend.counts(n).tolist()

    def draws_at(self, indices: Ints, epochs: Ints) -> Draws:
        """Returns which row of which source each of the given rows is."""
        positions = indices if self._size == ENDLESS else indices + epochs * self._size
        sources, draws = self._blend.locate(positions)
        order = blend.by_source(sources, len(self.names))
        sources = sources[order]
        passes, rows = np.divmod(draws[order], self._lengths[sources])
        edges = run_starts(sources)
        names = [self.names[number] for number in sources[edges[:-1]].tolist()]
        parts = itertools.starmap(slice, itertools.pairwise(edges.tolist()))
        runs = [(name, self._sources[name], part) for name, part in zip(names, parts, strict=True)]
        return Draws(order, sources, rows, passes, runs)

    @cached_property
    def leaf_column(self) -> LeafColumn:
        from jaxlm_data.rows.counting import LeafColumn

        return LeafColumn(self)

    def draws_from(self, name: str, draws: Ints) -> Ints:
        """Returns which of the mixture's draws are the given draws of one source."""
        number = self.names.index(name)
        return np.array([self._blend.position_of(number, d) for d in draws.tolist()], np.int64)

    def parents(self, draws: int) -> list[Parent]:
        return list(map(Parent, self.names, self._sources.values(), self._counts(draws)))

    def settings(self) -> Settings:
        return self.settings_before(len(self))

    def settings_before(self, draws: int) -> Settings:
        stages = {
            str(change.rows): {"/".join(path): str(s) for path, s in change.shares.items()}
            for change in self.changes
            if change.row < draws
        }
        drawn = enumerate(zip(self.names, self._counts(draws), strict=True))
        sources = {name: {"index": i, "drawn": count} for i, (name, count) in drawn if count}
        ordering = self._ordering
        settings: Settings = {"kind": "Mixture", "order": ordering.order, "weights": stages}
        settings |= ordering.settings_before(draws, self._size, self._first_blend)
        if ordering.takes_stages and self._first_tie_by_form < draws:
            settings["ties"] = "by name" if self._by_name else "by position"
        settings["sources"] = sources
        if "leaf" in self.labels:
            numbers = {leaf: number for number, leaf in enumerate(self.leaves)}
            paths = map("/".join, paths_drawn(self, draws))
            settings["leaves"] = {path: numbers[path] for path in paths if path in numbers}
        if draws > self._size and not self._repeats_seamlessly():
            settings["rows"] = self._size
        return settings

    @cached_property
    def _first_tie_by_form(self) -> int:
        """The first stage that would differ if a list of sources became a dict, or the reverse."""
        for change in self.changes:
            if blend.ties_depend_on_form(of_sources(change.shares, self.names), self.names):
                return change.row
        return ENDLESS

    def _repeats_seamlessly(self) -> bool:
        """Whether a later epoch is just what a longer mixture would have given."""
        has_stages = len(self.changes) > 1
        return not has_stages and self._ordering.repeats_seamlessly(self._size, self.first_shares)

    def check_draws(self, draws: int) -> None:
        self._limits.check(self, draws)


def _steered(rows: Rows, stages: Sequence[Stage]) -> Rows:
    assert isinstance(rows, Mixture)
    return rows.steered(stages)


def _decimal(share: Fraction) -> float | str:
    rounded = f"{float(share):.4g}"
    return float(rounded) if Fraction(rounded) == share else f"{rounded}…"
