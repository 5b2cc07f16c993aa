"""`Mixture`: a weighted blend of sources.

A mixture's row i is some source's n-th draw, and `order/blend.py` says which. This file gets from
what a user writes to such a blend, and that takes care in three places:

- Weights may count rows or tokens, and may name the sources of nested mixtures, as in "web/de".
  They become exact shares of rows. A nested mixture that is named is replaced by a copy that
  follows the outer one's stages.
- Weights may change, by plan or in the middle of a run. A mixture is never changed in place, since
  other threads are reading it. `with_stages` returns a copy, which agrees with it up to that row.
- A resume may change whatever has not been used yet. So `_settings_before` gives only what has
  decided the draws so far: not the later stages, nor a source that has not been drawn.
"""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from jaxlm_data import cache as caching
from jaxlm_data.arrays import Ints, run_starts
from jaxlm_data.cache import Folder
from jaxlm_data.checks import integer, mapping, one_of, positive, suggestion
from jaxlm_data.digests import digest
from jaxlm_data.lazy import cached_property
from jaxlm_data.order import blend
from jaxlm_data.order.stages import Stage, Staged, follow_stages, link_stages
from jaxlm_data.order.weights import (
    Path,
    Ramp,
    Shares,
    Weights,
    by_name,
    by_path,
    exact_weight,
    normalize,
    source_shares,
)
from jaxlm_data.reprs import abridge, call_text
from jaxlm_data.rows.base import (
    ENDLESS,
    Deal,
    Parent,
    Rows,
    Settings,
    as_rows,
    columns_of,
    require_rows,
)
from jaxlm_data.rows.columns import PER_ROW, Columns, without_labels
from jaxlm_data.rows.continued import SourceParts
from jaxlm_data.rows.leaves import count_draws, leaf_numbers
from jaxlm_data.rows.span_rows import check_tokenizers, token_columns
from jaxlm_data.rows.tree import (
    Node,
    check_limits,
    epoch_sizes,
    holds_mixture,
    is_mixture,
    is_staged,
    leaves_of,
    lineage,
    rewrap,
    sources_in,
    unwrap,
    walk,
)
from jaxlm_data.rows.weights import Sources, known_real_share

MaxEpochs = float | Mapping[str, float] | None
PerSource: TypeAlias = Any  # dict[str, int] or list[int], as the sources were given

_MAJOR_SHARE = Fraction(1, 20)  # size="epoch" shows all of each source that weighs more
_LONGEST_SOURCES = 400  # characters in a repr


class Mixture(Rows):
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
        cache: The cache folder or URL for the "greedy" order; by default the user's cache.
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

    _is_plain = False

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
        self._sources, self._are_named = _name_sources(sources), isinstance(sources, Mapping)
        self.names: tuple[str, ...] = tuple(self._sources)
        self._lengths = np.array([len(source) for source in self._sources.values()], np.int64)
        self._order = one_of("order", order, "even", "random", "greedy", "concat")
        self._seed, self._cache = integer("seed", seed), caching.absolute(cache)
        self.labels = _agree_on_labels(self._sources, leaf)
        check_tokenizers(token_columns({f"source {n!r}": s for n, s in self._sources.items()}))

        self._by_tokens = one_of("weights_by", weights_by, "rows", "tokens") == "tokens"
        self._by_path = {  # the sources at any depth, as they were given
            (name, *node.path): node.rows
            for name, source in self._sources.items()
            for node in walk(source)
            if node.is_source or node.above is None
        }
        self._paths = {"/".join(path): path for path in self._by_path}
        self._real_shares: dict[Path, Fraction] = {}  # of those that have been weighed by tokens
        self._limits = self._parse_limits(max_epochs)

        later = mapping("stages_by_row", stages_by_row or {}, "{row: weights}")
        self.is_weighted = weights is not None or bool(later)
        self.planned = self._plan_stages(weights, later)
        self.stages = link_stages(self.planned)
        self._first_shares = source_shares(self.planned[0].shares or {}, self.names)
        names_paths = any(path[1:] for stage in self.planned for path in stage.paths())
        self._is_staged = len(self.planned) > 1 or names_paths
        if self._is_staged and (not self._takes_stages or size == "epoch"):
            raise ValueError(
                f"Stages need order 'even' or 'random' and a size that is a count or None, but "
                f"order is {order!r} and size is {size!r}."
            )
        if names_paths and size is not None:
            raise ValueError(
                "A mixture whose weights name a path cannot have a size. Leave it out."
            )

        self._floats = self._greedy_weights(weights, later) if order == "greedy" else []
        self._size, self._covers_sources = self._resolve_size(size), size == "epoch"
        self._first_blend = self._make_first_blend(self._size)
        # `_own_blend` is what holds again where an outer mixture's stage names no source of ours.
        self._blend = self._own_blend = self._first_blend
        self.followers: set[str] = set()  # the nested mixtures that follow this one's stages
        if len(self.stages) > 1 or names_paths:
            self._follow(self.stages)
        if self._size != ENDLESS:
            self._blend = self._own_blend = blend.Repeated(self._blend, self._size)
            check_limits(self, self._size)

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        stages: dict[int | str, object] = {}
        for stage in self.stages:
            shares = stage.shares or {}
            if any(path[1:] for path in shares):
                stages[stage.label] = {"/".join(p): _spell(share) for p, share in shares.items()}
            else:
                stages[stage.label] = list(map(_spell, source_shares(shares, self.names)))
        sources = repr(self._sources)
        if len(sources) > _LONGEST_SOURCES:
            sources = abridge(sources, f"{len(self.names):,} sources: {list(self.names)!r:.60}")
        return call_text(
            Mixture,
            sources,
            stages=stages,
            order=self._order,
            size=None if self._size == ENDLESS else self._size,
            seed=self._seed,
            leaf="leaf" in self.labels,
        )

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
        row = integer("row", row)
        return count_draws(self, row) if leaves else self.per_source(self._counts(row))

    def per_source(self, values: list[int]) -> PerSource:
        """Returns a value for each source: as a dict or a list, as the sources were given."""
        return dict(zip(self.names, values, strict=True)) if self._are_named else values

    # From weights to shares.

    def _plan_stages(
        self, first: Weights | None, later: Mapping[int, Weights | Ramp]
    ) -> list[Stage]:
        """Returns the first weights and the later ones, in order."""
        if not self.is_weighted:
            if (self._lengths == ENDLESS).any():
                name = self.names[self._lengths.argmax()]
                raise ValueError(f"Source {name!r} is infinite, so the mixture needs weights.")
            lengths: Shares = {(name,): Fraction(len(rows)) for name, rows in self._sources.items()}
            return [Stage(0, normalize(lengths))]
        given = {integer("each row of stages_by_row", row): stage for row, stage in later.items()}
        has_stage_at_0 = 0 in given and not isinstance(given[0], Ramp)
        if first is not None and has_stage_at_0:
            raise ValueError("Row 0 has both weights and a stage in stages_by_row. Keep one.")
        if first is None and not has_stage_at_0:
            raise ValueError("Stages need weights for row 0: pass weights, or a stage at row 0.")
        stages = [] if first is None else [Stage(0, self._shares(first, 0, names_all=True))]
        for row, stage in sorted(given.items()):
            weights, ramp = (stage.weights, stage.rows) if isinstance(stage, Ramp) else (stage, 0)
            if ramp and row < stages[-1].end:
                raise ValueError(
                    f"The ramp at row {row} begins within the one over rows {stages[-1].label}. "
                    "Shorten that one, or end it first with a stage that has no ramp."
                )
            stages.append(Stage(row, self._shares(weights, row), ramp))
        return stages

    def _shares(self, weights: Weights, row: int, *, names_all: bool = False) -> Shares:
        exact = self._exact_weights(weights, names_all)
        if self._by_tokens:
            exact = {path: self._weight_in_rows(path, w) for path, w in exact.items() if w}
        if not (shares := normalize(exact)):
            raise ValueError(f"The weights from row {row} are all zero. Make one positive.")
        return shares

    def _exact_weights(self, weights: Weights, names_all: bool = False) -> dict[Path, Fraction]:
        exact = by_path(by_name(weights, self.names, self._are_named), self._find_path)
        weighed = {path[0] for path in exact}
        if names_all and (missing := [name for name in self.names if name not in weighed]):
            raise ValueError(f"Sources {missing} have no weight. Give 0 to one that is not drawn.")
        for outer in dict.fromkeys(path[:depth] for path in exact for depth in range(1, len(path))):
            _check_weighable("/".join(outer), self._by_path[outer])
        return exact

    def _find_path(self, name: str, role: str = "The weights name") -> Path:
        """Returns the path that a name such as "web/de" stands for."""
        if name in self._sources:
            return (name,)
        if name not in self._paths:
            raise ValueError(
                f"{role} {name!r}, but the sources are {list(self._paths)!s:.400}."
                f"{suggestion(str(name), self._paths)}"
            )
        return self._paths[name]

    def _weight_in_rows(self, path: Path, weight: Fraction) -> Fraction:
        """Both roundings keep a state's fractions short, and are part of the order of rows."""
        if path not in self._real_shares:
            share = known_real_share("/".join(path), self._by_path[path])
            self._real_shares[path] = Fraction(f"{share:.6g}")
        real = self._real_shares[path]
        return weight if real == 1 else Fraction(f"{float(weight / real):.9g}")

    def _greedy_weights(self, first: Weights | None, later: Mapping[int, Any]) -> list[float]:
        """Megatron's rule depends on the last bits of the weights as they were given."""
        if not self.is_weighted:
            return list(map(float, self._lengths))
        if self._by_tokens:
            return list(map(float, self._first_shares))
        named = by_name(later[0] if first is None else first, self.names, self._are_named)
        return [float(named.get(name, 0)) for name in self.names]

    # From shares to blends.

    @property
    def _takes_stages(self) -> bool:
        return self._order in ("even", "random")

    def _resolve_size(self, size: int | str | None) -> int:
        if size is None:
            if not self.is_weighted:
                return int(self._lengths.sum())
            if not self._takes_stages:
                raise ValueError(f"order={self._order!r} needs a size: a count, or 'epoch'.")
            return ENDLESS
        if not isinstance(size, str):
            return integer("size", size, 1, ENDLESS - 1)
        one_of("size, unless it is a count or None,", size, "epoch")
        return self._covering_size()

    def _covering_size(self) -> int:
        """Returns the fewest rows that show all of each major source."""
        shares, needed = self._first_shares, self._major_sources()
        for i in needed:
            if self._lengths[i] == ENDLESS:
                raise ValueError(
                    f"size='epoch' cannot cover source {self.names[i]!r}, which is infinite. "
                    "Give size as a count, or the source without repeat() or sample()."
                )
        if not self.is_weighted:
            return int(self._lengths.sum())
        enough = max((int(self._lengths[i]) + 64) // shares[i] for i in needed) + blend.RANDOM_BLOCK
        trial = self._even(shares) if self._order == "concat" else self._make_first_blend(enough)

        def shows_all(rows: int) -> bool:
            return bool((trial.counts(rows) >= self._lengths)[needed].all())

        return bisect.bisect_left(range(enough), True, key=shows_all)

    def _major_sources(self) -> list[int]:
        shares = list(enumerate(self._first_shares))
        return [i for i, share in shares if share > _MAJOR_SHARE] or [i for i, s in shares if s]

    @property
    def holds_each_row_once(self) -> bool:
        return self._holds_each_row_once(self._size)

    def _holds_each_row_once(self, size: int) -> bool:
        return not self.is_weighted and size == int(self._lengths.sum())

    def _even(self, shares: list[Fraction]) -> blend.Even:
        """A dict of sources breaks ties by name, and a list by position."""
        return blend.Even(shares, self.names if self._are_named else range(len(self.names)))

    def _make_first_blend(self, size: int) -> blend.Blend:
        is_exact = self._holds_each_row_once(size)
        if self._order == "greedy":
            limits = self._lengths.tolist() if is_exact else None
            return blend.Greedy(self._floats, size, limits, self._cache)
        even = self._even(self._first_shares)
        if self._order == "concat":
            return blend.Concat(even.counts(size))
        if self._order == "random":
            return blend.Random(even, self._seed, size if is_exact else ENDLESS)
        return even

    def _make_stage_blend(self, shares: Shares | None) -> blend.Blend:
        if shares is None:
            return self._own_blend
        even = self._even(source_shares(shares, self.names))
        return blend.Random(even, self._seed, ENDLESS) if self._order == "random" else even

    def _follow(self, stages: Sequence[Stage]) -> Mixture:
        """Follows some stages from the first one's row on, and has nested mixtures do so too.

        This changes the mixture, so it is only for one that has just been made or copied.
        """
        paths = (path for stage in stages for path in stage.paths())
        self.followers = self.followers | {path[0] for path in paths if path[1:]}
        numbers = {name: self.names.index(name) for name in self.followers}
        self._blend, inner = follow_stages(self._blend, stages, self._make_stage_blend, numbers)
        self._sources = self._sources | {
            name: rewrap(self._sources[name], functools.partial(_copy_following, stages=its_own))
            for name, its_own in inner.items()
        }
        return self

    def plain_weights(self, weights: Weights) -> dict[str, float]:
        """Checks some weights, and returns those that are not zero as JSON would hold them."""
        self._exact_weights(weights)
        named = by_name(weights, self.names, self._are_named)
        floats = {name: float(exact_weight(repr(name), weight)) for name, weight in named.items()}
        return {name: weight for name, weight in floats.items() if weight}

    def with_stages(self, by_row: Mapping[int, Weights]) -> Mixture:
        """Returns a copy with more stages. The planned ones after the first still take effect."""
        first = min(by_row)
        stages = {stage.row: stage for stage in self.planned if first < stage.row < self._size}
        stages |= {row: Stage(row, self._shares(weights, row)) for row, weights in by_row.items()}
        return _copy_following(self, link_stages(stages[row] for row in sorted(stages)))

    # In a later phase. `lefts` are the rows that each source has left of its present epoch.

    def holding(self, sources: Mapping[str, Rows]) -> Mixture:
        """Returns a copy that holds each row of these once, in place of its sources of the same
        names, and draws none of its others."""
        changed = self._holding([len(sources.get(name, ())) for name in self.names])
        changed._sources = self._sources | dict(sources)
        return changed

    def _holding(self, lengths: Sequence[int]) -> Mixture:
        changed = copy.copy(self)
        changed._lengths, changed._size = np.array(lengths, np.int64), sum(lengths)
        changed._first_shares = [Fraction(length, changed._size) for length in lengths]
        changed._floats = list(map(float, lengths))
        changed._blend = blend.Repeated(changed._make_first_blend(changed._size), changed._size)
        return changed

    def rows_to_cover(self, lefts: Sequence[int], start: int) -> int | None:
        """Counts the rows from `start` to the epoch's end, if its sources decide where that is."""
        if self.holds_each_row_once:
            return sum(lefts)
        if not self._covers_sources:
            return None
        major = self._major_sources()
        before, wanted = self._blend.counts(start)[major], np.array(lefts)[major]

        def shows_all(rows: int) -> bool:
            return bool((self._blend.counts(start + rows)[major] - before >= wanted).all())

        return bisect.bisect_left(range(ENDLESS // 4), True, key=shows_all)

    def continued(
        self, sources: dict[str, Rows], start: int, draws: Sequence[int], lefts: Sequence[int]
    ) -> Mixture:
        """Returns a copy over other sources, which from row `start` on are at those `draws`."""
        changed, own = copy.copy(self), self._blend
        parts = {0: (blend.Moved(own, start, start), np.array(draws, np.int64))}
        end = start + -start % self._size
        if self.holds_each_row_once and (own.counts(end) - own.counts(start)).tolist() != lefts:
            end = start + sum(lefts)
            if end > start:
                parts[0] = blend.Moved(self._holding(lefts)._blend, start, 0), parts[0][1]
            after = blend.Moved(own, end, 0), parts[0][1] + lefts
            parts[end if end > start else 0] = after
        changed._sources, changed._blend = sources, Staged(parts)
        return changed

    # Reading, counting and locating.

    def _counts(self, draws: int) -> list[int]:
        return self._blend.counts(draws).tolist()

    def _parents_at(self, draws: int) -> list[Parent]:
        return list(map(Parent, self._sources.values(), self._counts(draws), self.names))

    def _steady_shares(self) -> list[Fraction] | None:
        return None if self._is_staged else self._first_shares

    def _declare_columns(self) -> Columns:
        return columns_of(self._sources[self.names[0]]) | dict.fromkeys(self.labels, PER_ROW)

    def _deal_rows(self, indices: Ints, epochs: Ints) -> Deal:
        positions = indices if self._size == ENDLESS else indices + epochs * self._size
        sources, draws = self._blend.locate(positions)
        order = blend.by_source(sources, len(self.names))
        sources = sources[order]
        parts, passes, rows = self._parts.deal(sources, draws[order])
        edges = run_starts(parts)
        places = itertools.starmap(slice, itertools.pairwise(edges.tolist()))
        runs = [
            (self.names[part // 2], self._parts.rows[part], own)
            for part, own in zip(parts[edges[:-1]].tolist(), places, strict=True)
        ]
        return Deal(order, sources, rows, passes, runs, self.labels, self._number_leaves)

    @cached_property
    def _parts(self) -> SourceParts:
        return SourceParts(list(self._sources.values()))

    def _number_leaves(self, deal: Deal) -> Ints:
        own, nested = self._leaf_numbers
        numbers = own[deal.sources]
        for name, source, mine in deal.runs if nested else ():
            if name in nested:
                rows = deal.indices[mine], deal.epochs[mine]
                numbers[mine] = leaf_numbers(source, *rows, nested[name])
        return numbers

    @cached_property
    def _leaf_numbers(self) -> tuple[Ints, dict[str, dict[str, int]]]:
        """Each source's number in `leaves`; and for one that holds a mixture, its own leaves'."""
        numbers = {leaf: number for number, leaf in enumerate(self.leaves)}
        nested = {
            name: {leaf: numbers[f"{name}/{leaf}"] for leaf in leaves_of(source)}
            for name, source in self._sources.items()
            if holds_mixture(source)
        }
        return np.array([numbers.get(name, -1) for name in self.names]), nested

    def _draws_of_source(self, name: str, draws: Ints) -> Ints:
        """Returns which of the mixture's draws are the given draws of one source."""
        number = self.names.index(name)
        return np.array([self._blend.position_of(number, d) for d in draws.tolist()], np.int64)

    # `max_epochs`.

    def _parse_limits(self, max_epochs: MaxEpochs) -> dict[Path, float]:
        limits: dict[Path, float] = {}
        if isinstance(max_epochs, Mapping):
            limits = {self._find_path(n, "max_epochs names"): v for n, v in max_epochs.items()}
        elif max_epochs is not None:
            limits = {(): max_epochs}
        for path, limit in limits.items():
            positive(f"max_epochs of {'/'.join(path)!r}" if path else "max_epochs", float(limit))
        return limits

    def _check_draws(self, draws: int) -> None:
        """A source has the limit of the longest path that leads to it.

        A nested mixture's own epochs do not count if a source within it has a limit of its own.
        """
        if not self._limits:
            return
        exempt = {path[:depth] for path in self._limits for depth in range(len(path))}
        sources = (node for node in walk(self, draws, in_order=True) if node.is_source)
        for node in sorted(sources, key=lambda node: -len(node.path)):
            outwards = (node.path[:depth] for depth in range(len(node.path), -1, -1))
            limit = next((self._limits[path] for path in outwards if path in self._limits), None)
            if limit is None or node.path in exempt:
                continue
            if (epochs := _epochs_drawn(node)) <= Fraction(str(limit)):
                continue
            if draws == ENDLESS:
                raise ValueError(
                    f"An infinite run would pass max_epochs={limit!s} of source {node.name!r}. "
                    "Give Batches steps= or tokens=."
                )
            raise ValueError(
                f"{draws} rows draw {float(epochs):.4g} epochs from source {node.name!r}, over "
                f"max_epochs={limit!s}. Lower its weight, or shorten the run."
            )

    # What a state holds.

    def settings(self) -> Settings:
        return self._settings_before(len(self))

    def _settings_before(self, draws: int) -> Settings:
        weights = {
            str(stage.label): {"/".join(p): str(share) for p, share in (stage.shares or {}).items()}
            for stage in self.stages
            if stage.row < draws
        }
        settings: Settings = {"kind": "Mixture", "order": self._order, "weights": weights}
        is_exact = self.holds_each_row_once
        if self._order == "random":
            settings["seed"] = self._seed
            if is_exact and draws > self._size - self._size % blend.RANDOM_BLOCK:
                settings["rows"] = self._size  # which cuts the last block short
        if isinstance(greedy := self._first_blend, blend.Greedy):
            names = [self.names[i] for i in greedy.live.tolist()]
            settings["spent sources drop out"] = is_exact
            # The weights' last bits and the sources' positions decide the picks.
            settings["float weights"] = digest([names, greedy.weights.tolist()])
        if self._takes_stages and self._first_row_with_ties < draws:
            settings["ties"] = "by name" if self._are_named else "by position"
        drawn = enumerate(zip(self.names, self._counts(draws), strict=True))
        settings["sources"] = {name: {"index": i, "drawn": n} for i, (name, n) in drawn if n}
        if "leaf" in self.labels:
            numbers = {leaf: number for number, leaf in enumerate(self.leaves)}
            paths = (node.name for node in sources_in(self, draws) if node.draws)
            settings["leaves"] = {path: numbers[path] for path in paths if path in numbers}
        if draws > self._size and not self._repeats_seamlessly():
            settings["rows"] = self._size
        return settings

    @cached_property
    def _first_row_with_ties(self) -> int:
        """The first stage that would differ if a list of sources became a dict, or the reverse."""
        for stage in self.stages:
            if blend.ties_depend_on_form(source_shares(stage.shares or {}, self.names), self.names):
                return stage.row
        return ENDLESS

    def _repeats_seamlessly(self) -> bool:
        """Whether a later epoch is just what a longer mixture would have given."""
        if len(self.stages) > 1:
            return False
        are_whole = all((share * self._size).denominator == 1 for share in self._first_shares)
        return max(self._first_shares) == 1 or (self._order == "even" and are_whole)


def _copy_following(rows: Rows, stages: Sequence[Stage]) -> Mixture:
    assert isinstance(rows, Mixture)
    return copy.copy(rows)._follow(stages)


def _name_sources(sources: Sources) -> dict[str, Rows]:
    if not isinstance(sources, Mapping | Sequence) or isinstance(sources, str):
        raise TypeError(f"sources must be a dict or a list, not {type(sources).__name__}.")
    if not sources:
        raise ValueError("A mixture needs at least one source, but sources is empty.")
    if not isinstance(sources, Mapping):
        sources = {str(i): source for i, source in enumerate(sources)}
    if not all(isinstance(name, str) for name in sources):
        raise TypeError(f"Sources must be named by strings, but the names are {list(sources)}.")
    named = {name: as_rows(f"Source {name!r}", source) for name, source in sources.items()}
    for name, source in named.items():
        require_rows(source, f"Source {name!r} is empty. A mixture")
    return named


def _agree_on_labels(sources: dict[str, Rows], leaf: bool) -> tuple[str, ...]:
    """Returns the columns that a mixture sets. Its sources must agree in all the others."""
    columns = {name: columns_of(source) for name, source in sources.items()}
    labels = ["source"]
    if any(each.get("index") == PER_ROW for each in columns.values()):
        labels.insert(0, "index")
    with_leaf = (sources[name] for name, each in columns.items() if "leaf" in each)
    parts = (part for source in with_leaf for part in lineage(source))
    if leaf or any(isinstance(part, Mixture) and "leaf" in part.labels for part in parts):
        labels.append("leaf")
    first, expected = next(iter(columns.items()))
    for name, each in columns.items():
        if without_labels(each, labels) != without_labels(expected, labels):
            raise ValueError(
                f"Sources must agree in their columns, but {name!r} has {each} and {first!r} "
                f"has {expected}. Use one length and type, and segments=True to mix Windows with "
                "Packed."
            )
    return tuple(labels)


def _check_weighable(name: str, source: Rows) -> None:
    """To weigh the sources within a source, its draws must be those of a mixture with one blend."""
    nested = unwrap(source)
    if not is_mixture(nested):
        raise ValueError(
            f"The sources within {name!r} cannot be weighed from outside, since its mixture is "
            f"shuffled, cut, zipped or in another tool's order. Weigh {name!r} as a whole, or "
            "shuffle its sources in place of it."
        )
    if is_staged(nested):
        raise ValueError(
            f"The sources within {name!r} cannot be weighed from outside, since it has stages "
            f"of its own. Move those to the outer mixture, or weigh {name!r} as a whole."
        )


def _epochs_drawn(source: Node) -> Fraction:
    """Returns the epochs that count against a source's limit.

    An infinite nested mixture has none of its own. And a `repeat(n)` of a mixture asks for n passes
    over its sources, so those count as one.
    """
    node, size = next(epoch_sizes(source))
    if size is None or node.path != source.path:
        return Fraction(0)
    epochs = node.draws / Fraction(size)
    for inner, outer in itertools.pairwise(source.upwards()):
        if not inner.is_source and len(outer.rows) != ENDLESS:
            epochs /= max(1, len(outer.rows) // max(len(inner.rows), 1))
    return epochs


def _spell(share: Fraction) -> float | str:
    """Returns a short decimal or fraction where one is exact, and else a decimal with a hash."""
    decimal = f"{float(share):.4g}"
    if Fraction(decimal) == share:
        return float(decimal)
    return str(share) if share.denominator < 1000 else abridge(str(share), decimal)
