"""How a mixture orders its sources' rows: its blend, its size, and what a state keeps of those."""

import bisect
from collections.abc import Sequence
from fractions import Fraction

from jaxlm_data import cache
from jaxlm_data.arrays import Ints
from jaxlm_data.checks import integer, one_of
from jaxlm_data.order import blend
from jaxlm_data.order.greedy import Greedy
from jaxlm_data.rows.base import ENDLESS, Settings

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
