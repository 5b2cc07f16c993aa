"""`Mixture`: a weighted blend of sources."""

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlm_data import cache as caching
from jaxlm_data.arrays import Ints, run_starts
from jaxlm_data.checks import integer, one_of
from jaxlm_data.lazy import cached_property
from jaxlm_data.order import blend
from jaxlm_data.order.greedy import Greedy
from jaxlm_data.order.stages import Change, Stage, effective, stages_of, steer
from jaxlm_data.order.weights import Ramp, Shares, Weights, of_sources
from jaxlm_data.reprs import brief_sources, is_in_full, keywords
from jaxlm_data.rows.base import ENDLESS, Contract, Parent, Rows, Settings
from jaxlm_data.rows.epochs import Limits, MaxEpochs
from jaxlm_data.rows.lineage import check_limits
from jaxlm_data.rows.sources import checked_labels, leaves_of, named_sources, rewrapped
from jaxlm_data.rows.weighing import Weighing

if TYPE_CHECKING:
    from jaxlm_data.rows.counting import LeafColumn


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
        stages_by_row: {row: weights or a `Ramp`} from that row on. A name left out has weight
            zero. A path such as "web/de" weighs a source within a nested mixture.
        order: "even", "random" (even, shuffled locally), "greedy" (Megatron's) or "concat".
        size: A count; None for endless; or "epoch", the fewest rows that show all of every
            source that weighs over 5%.
        max_epochs: Refuses to draw more than this many epochs from any source, at any depth; or
            {path: epochs}, for some of them.
        seed: For the "random" order.
        cache: Where the "greedy" order keeps its snapshots.
        weights_by: Whether weights are shares of "rows", or of real "tokens" without padding.
        leaf: Adds the column `leaf`, which counts in `leaves` as `source` does in `names`.

    Attributes:
        names: The sources' names, which are "0", "1", … for a list.
        labels: The columns that it adds to its sources' rows.
        planned: The first shares and the stages, as they were given.

    Raises:
        ValueError: The sources differ in their columns, the weights do not fit the sources, or
            `size` rows would pass `max_epochs`.
    """

    def __init__(
        self,
        sources: Mapping[str, object] | Sequence[object],
        weights: Weights | None = None,
        *,
        stages_by_row: Mapping[int, Weights | Ramp] | None = None,
        order: str = "even",
        size: int | str | None = None,
        max_epochs: MaxEpochs = None,
        seed: int = 0,
        cache: caching.Folder = None,
        weights_by: str = "rows",
        leaf: bool = False,
    ) -> None:
        self._order = one_of("order", order, "even", "random", "greedy", "concat")
        self._seed, self._cache = integer("seed", seed), caching.absolute(cache)
        self._by_name, self._sources = isinstance(sources, Mapping), named_sources(sources)
        self.names: tuple[str, ...] = tuple(self._sources)
        self.labels = checked_labels(self._sources, leaf)
        self.weighing = Weighing(self._sources, self._by_name, weights_by)
        self._limits = Limits(
            max_epochs, functools.partial(self.weighing.find, role="max_epochs names")
        )
        self._lengths = np.array([len(source) for source in self._sources.values()], np.int64)
        self.is_weighted = weights is not None or bool(stages_by_row)
        self.planned = self._plan(weights, stages_by_row or {})
        self.changes = effective(self.planned)
        self.first_shares = of_sources(self.planned[0].shares, self.names)
        names_paths = any(path[1:] for change in self.planned for path in change.shares)
        self.is_staged = len(self.planned) > 1 or names_paths
        if self.is_staged and (order in ("greedy", "concat") or size == "epoch"):
            raise ValueError(
                f"Stages need order 'even' or 'random' and a size that is a count or None, but "
                f"order is {order!r} and size is {size!r}."
            )
        if names_paths and size is not None:
            raise ValueError(
                "A mixture whose weights name a path cannot have a size. Leave it out."
            )
        self._floats = self._as_floats(weights, stages_by_row or {}) if order == "greedy" else []
        self._size = self._size_of(size)
        self._first_blend = self._make_blend(self._size)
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
            raise ValueError(f"Source {name!r} is endless, so the mixture needs weights.")
        by_rows = Weighing(self._sources, self._by_name, "rows")
        return by_rows.changes(self._shaped(self._lengths.tolist()), {})

    def _as_floats(self, weights: Weights | None, stages: Mapping[int, Any]) -> list[float]:
        """Megatron's rule depends on the last bits of the weights as they were given."""
        if not self.is_weighted:
            return list(map(float, self._lengths))
        if self.weighing.by_tokens:
            return list(map(float, self.first_shares))
        named = self.weighing.named(stages[0] if weights is None else weights)
        return [float(named.get(name, 0)) for name in self.names]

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
        shares = self.first_shares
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
        even = self._even(self.first_shares)
        if self._order == "concat":
            return blend.Concat(even.counts(size))
        if self._order == "random":
            return blend.Random(even, self._seed, size if exact else ENDLESS)
        return even

    def _blend_of(self, shares: Shares | None) -> blend.Blend:
        if shares is None:
            return self._own_blend
        even = self._even(of_sources(shares, self.names))
        return blend.Random(even, self._seed, ENDLESS) if self._order == "random" else even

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

    def steered(self, stages: Sequence[Stage]) -> "Mixture":
        changed = copy.copy(self)
        changed._steer(stages)
        return changed

    def reweighted(self, live: Sequence[Change]) -> "Mixture":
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
        settings = {"stages": stages, "order": self._order, "size": size, "seed": self._seed}
        if "leaf" in self.labels:
            settings["leaf"] = True
        return f"Mixture({', '.join([brief_sources(self._sources), *keywords(Mixture, settings)])})"

    @cached_property
    def leaves(self) -> tuple[str, ...]:
        """The paths, such as "web/de", of the sources at any depth that are no mixtures."""
        return tuple(leaves_of(self))

    def drawn(self, row: int, leaves: bool = False) -> Any:
        """Counts each source's draws before `row`: a dict or a list, as the sources were.

        With `leaves`, it is a dict by the path of each leaf.
        """
        from jaxlm_data.rows.counting import leaf_draws

        row = integer("row", row)
        return leaf_draws(self, row) if leaves else self._shaped(self._counts(row))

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
    def leaf_column(self) -> "LeafColumn":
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
        settings: Settings = {"kind": "Mixture", "order": self._order, "weights": stages}
        if self._order == "random":
            settings["seed"] = self._seed
            last_block = self._size - self._size % blend.RANDOM_BLOCK
            if self._is_exact(self._size) and draws > last_block:
                settings["rows"] = self._size
        elif isinstance(greedy := self._first_blend, Greedy):
            names = [self.names[i] for i in greedy.live]  # rounding and position decide picks
            settings["spent sources drop out"] = self._is_exact(self._size)
            settings["float weights"] = caching.digest([names, greedy.weights.tolist()])
        if self._order in ("even", "random") and self._first_tie_by_form < draws:
            settings["ties"] = "by name" if self._by_name else "by position"
        settings["sources"] = sources
        if draws > self._size and not self._repeats_seamlessly():
            settings["rows"] = self._size
        return settings

    @cached_property
    def _first_tie_by_form(self) -> int:
        """The first stage that would differ if a list of sources became a dict, or the reverse."""
        stages = ((c.row, of_sources(c.shares, self.names)) for c in self.changes)
        return next((r for r, s in stages if blend.ties_depend_on_form(s, self.names)), ENDLESS)

    def _repeats_seamlessly(self) -> bool:
        """Whether a later epoch is just what a longer mixture would have given."""
        shares = self.first_shares
        whole_counts = all((share * self._size).denominator == 1 for share in shares)
        return len(self.changes) == 1 and (
            max(shares) == 1 or (self._order == "even" and whole_counts)
        )

    def check_draws(self, draws: int) -> None:
        self._limits.check(self, draws)


def _steered(rows: Rows, stages: Sequence[Stage]) -> Rows:
    assert isinstance(rows, Mixture)
    return rows.steered(stages)


def _decimal(share: Fraction) -> float | str:
    rounded = f"{float(share):.4g}"
    return float(rounded) if Fraction(rounded) == share else f"{rounded}…"
