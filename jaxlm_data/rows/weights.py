"""From the weights that a user writes, in rows or tokens and at any depth, to shares of rows."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction

from jaxlm_data.checks import integer, one_of, positive, suggestion
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.blend import Even
from jaxlm_data.order.stages import Change
from jaxlm_data.order.weights import Path, Ramp, Shares, Weights, by_name, by_path, normalized
from jaxlm_data.rows.base import ENDLESS, Rows, as_rows
from jaxlm_data.rows.lineage import parents_of
from jaxlm_data.rows.sources import Sources, is_mixture, sources_in, unwrapped
from jaxlm_data.rows.windows import RandomWindows


class Weighing(PicklesWithoutCache):
    """Checks the weights of one mixture, whose sources were given by name or as a list."""

    def __init__(self, sources: Mapping[str, Rows], are_named: bool, weights_by: str) -> None:
        self._sources, self._are_named = sources, are_named
        self.by_tokens = one_of("weights_by", weights_by, "rows", "tokens") == "tokens"
        self._real_shares: dict[Path, Fraction] = {}
        self._reachable: set[Path] = set()

    @cached_property
    def _all_sources(self) -> dict[Path, Rows]:
        found: dict[Path, Rows] = {}
        for name, source in self._sources.items():
            found |= {(name,): source, **dict(sources_in(source, (name,)))}
        return found

    @cached_property
    def _paths(self) -> dict[str, Path]:
        return {"/".join(path): path for path in self._all_sources}

    def find(self, name: str, role: str = "The weights name") -> Path:
        """Returns the path that a name such as "web/de" stands for."""
        if name in self._sources:
            return (name,)
        if name not in self._paths:
            raise ValueError(
                f"{role} {name!r}, but the sources are {list(self._paths)!s:.400}."
                f"{suggestion(str(name), self._paths)}"
            )
        return self._paths[name]

    def named(self, weights: Weights) -> Mapping[str, float]:
        return by_name(weights, list(self._sources), self._are_named)

    def of_rows(self, weights: Weights, *, complete: bool = False) -> dict[Path, Fraction]:
        """Returns weights of rows, which are not yet shares. `complete` lets none be left out."""
        exact = by_path(self.named(weights), self.find)
        weighed = {path[0] for path in exact}
        if complete and (missing := [name for name in self._sources if name not in weighed]):
            raise ValueError(f"Sources {missing} have no weight. Give 0 to one that is not drawn.")
        for path in exact:
            self._check_reachable(path[:-1])
        if self.by_tokens:
            return {path: self._in_rows(path, weight) for path, weight in exact.items()}
        return exact

    def shares(self, weights: Weights, row: int, *, complete: bool = False) -> Shares:
        if not (shares := normalized(self.of_rows(weights, complete=complete))):
            raise ValueError(f"The weights from row {row} are all zero. Make one positive.")
        return shares

    def changes(self, first: Weights | None, later: Mapping[int, Weights | Ramp]) -> list[Change]:
        """Returns the first weights and the stages, in order."""
        given = {integer("each row of stages_by_row", row): stage for row, stage in later.items()}
        has_stage_at_0 = 0 in given and not isinstance(given[0], Ramp)
        if first is not None and has_stage_at_0:
            raise ValueError("Row 0 has both weights and a stage in stages_by_row. Keep one.")
        if first is None and not has_stage_at_0:
            raise ValueError("Stages need weights for row 0: pass weights, or a stage at row 0.")
        changes = [] if first is None else [Change(0, self.shares(first, 0, complete=True))]
        for row, stage in sorted(given.items()):
            weights, ramp = (stage.weights, stage.rows) if isinstance(stage, Ramp) else (stage, 0)
            if ramp and row < changes[-1].end:
                raise ValueError(
                    f"The ramp at row {row} begins within the one over rows {changes[-1].rows}. "
                    "Shorten that one, or end it first with a stage that has no ramp."
                )
            changes.append(Change(row, self.shares(weights, row), ramp))
        return changes

    def _check_reachable(self, path: Path) -> None:
        """Weights within a source need its draws to be those of a mixture that has one blend."""
        if not path or path in self._reachable:
            return
        self._check_reachable(path[:-1])
        name, nested = "/".join(path), unwrapped(self._all_sources[path])
        if not is_mixture(nested):
            raise ValueError(
                f"The sources within {name!r} cannot be weighed from outside, since its mixture is "
                f"shuffled, cut, zipped or in another tool's order. Weigh {name!r} as a whole, or "
                "shuffle its sources in place of it."
            )
        if getattr(nested, "is_staged", False):
            raise ValueError(
                f"The sources within {name!r} cannot be weighed from outside, since it has stages "
                f"of its own. Move those to the outer mixture, or weigh {name!r} as a whole."
            )
        self._reachable.add(path)

    def _in_rows(self, path: Path, weight: Fraction) -> Fraction:
        """Both roundings keep a state's fractions short, and are part of the order of rows."""
        if not weight:
            return weight
        if path not in self._real_shares:
            real = known_real_share("/".join(path), self._all_sources[path])
            self._real_shares[path] = Fraction(f"{real:.6g}")
        real_share = self._real_shares[path]
        return weight if real_share == 1 else Fraction(f"{float(weight / real_share):.9g}")


def known_real_share(name: str, source: Rows) -> float:
    from jaxlm_data.rows.slots import real_share

    if real := real_share(source):
        return real
    if real is not None:
        raise ValueError(f"Source {name!r} is all padding, so it has no tokens. Give it weight 0.")
    if getattr(unwrapped(source), "is_staged", False):
        raise ValueError(
            f"The padding of source {name!r} changes with its stages, so it has no one weight by "
            f"tokens. Move those stages to the outer mixture, with paths such as '{name}/…'."
        )
    raise ValueError(
        f"The padding of source {name!r} is unknown, as it is for ready-made rows and for your own "
        "take. Use weights_by='rows', and divide each source's weight by the share of its slots "
        "that is not padding. Or make its rows from a corpus, with Windows or Packed."
    )


# ----
# Weights from the sizes of the sources: by temperature, and by UniMax.


_UNEVENNESS = 2  # rows by which an even blend may pass a source's share


def temperature_weights(
    sources: Sources, temperature: float, *, weights_by: str = "rows"
) -> dict[str, float] | list[float]:
    """Returns mixture weights by temperature sampling: each source's share is proportional to `size
    ** (1 / temperature)`. The result is a dict or a list, like `sources`.

    >>> jd.temperature_weights({"en": 900, "de": 100}, 2)
    {'en': 0.75, 'de': 0.25}

    Args:
        sources: Rows, or their sizes, as a dict or a list. The size of infinite rows is that of
            what they repeat.
        temperature: 1 follows the sizes, and a higher one evens them out.
        weights_by: Whether a size counts "rows", or "tokens" that are not padding. Give the mixture
            the same.

    Raises:
        TypeError: A source is neither rows nor a number, or `temperature` is not a number.
        ValueError: There is no source, a size or `temperature` is not positive, or a source's size
            or (with "tokens") its padding is unknown.
    """
    exponent, sizes = 1 / positive("temperature", temperature), sizes_of(sources, weights_by)
    largest = max(sizes.values())
    return _shares(sources, {name: (size / largest) ** exponent for name, size in sizes.items()})


def unimax_weights(
    sources: Sources, rows: int, max_epochs: float, *, weights_by: str = "rows"
) -> dict[str, float] | list[float]:
    """Returns UniMax's mixture weights: the most even shares that repeat no source more than
    `max_epochs` times in a run. The result is a dict or a list, like `sources`.

    >>> jd.unimax_weights({"en": 9000, "de": 800, "sw": 50}, 1000, max_epochs=4)
    {'en': 0.4, 'de': 0.4, 'sw': 0.2}

    Args:
        sources: Rows, or their sizes in rows, as a dict or a list. The size of infinite rows is
            that of what they repeat.
        rows: How many rows the run draws from these sources.
        max_epochs: The most epochs of any source.
        weights_by: Whether to even out "rows", or "tokens" that are not padding. Give the mixture
            the same.

    Raises:
        TypeError: A source is neither rows nor a number, or a number has the wrong type.
        ValueError: The sources together are too small for so many rows; there is no source; a
            number is not positive; or a source's size or (with "tokens") its padding is unknown.
    """
    budget, max_epochs = integer("rows", rows, 1), positive("max_epochs", max_epochs)
    caps = {name: max_epochs * size for name, size in sizes_of(sources, weights_by).items()}
    needed = budget / math.fsum(sizes_of(sources, "rows").values())
    if needed > max_epochs:
        raise ValueError(
            f"UniMax cannot hold {list(caps)!s:.200} to {max_epochs:g} epochs: {budget:,} rows are "
            f"{needed:.4g} epochs of them all. Shorten the run, or raise the limit to "
            f"{math.ceil(needed * 100) / 100:g}. The weights of temperature 1 repeat all alike."
        )
    if sum(caps.values()) < budget:  # by tokens, where the rest of the rows is padding
        return _shares(sources, caps)
    given = _spread(budget, caps)
    labels = list(caps) if isinstance(sources, Mapping) else range(len(caps))
    drawn = Even([Fraction(rows) for rows in given.values()], labels).counts(budget)
    if (drawn > list(caps.values())).any():  # by rounding, which would break a `max_epochs`
        lower = {name: max(math.floor(cap) - _UNEVENNESS, cap / 2) for name, cap in caps.items()}
        given = _spread(budget, lower) if sum(lower.values()) >= budget else given
    return _shares(sources, given)


def _spread(budget: float, caps: dict[str, float]) -> dict[str, float]:
    """From the smallest up, each source gets its cap, or an equal part of what is left."""
    given = dict(caps)
    by_size = sorted(caps, key=caps.__getitem__)
    for served, name in enumerate(by_size):
        part = budget / (len(caps) - served)
        if part <= caps[name]:
            return given | dict.fromkeys(by_size[served:], part)
        budget -= caps[name]
    return given


def _shares(sources: Sources, weights: dict[str, float]) -> dict[str, float] | list[float]:
    """Rounds, since the last bits of a power differ between machines, and hosts must agree."""
    total = math.fsum(weights.values())
    shares = {name: float(f"{weight / total:.12g}") for name, weight in weights.items()}
    return shares if isinstance(sources, Mapping) else list(shares.values())


def sizes_of(sources: Sources, weights_by: str) -> dict[str, float]:
    """Returns sizes in rows. By tokens, those are rows without any padding."""
    by_tokens = one_of("weights_by", weights_by, "rows", "tokens") == "tokens"
    if not isinstance(sources, Mapping | Sequence) or isinstance(sources, str) or not sources:
        raise ValueError(f"sources must be a dict or a list of some, but is {sources!r:.60}.")
    named = sources if isinstance(sources, Mapping) else {str(i): s for i, s in enumerate(sources)}
    sizes = {}
    for name, source in named.items():
        if not isinstance(source, numbers.Real):
            source = _size(name, as_rows(f"Source {name!r}", source), by_tokens)
        sizes[name] = positive(f"The size of source {name!r}", source)
    return sizes


def _size(name: str, rows: Rows, by_tokens: bool) -> float:
    count: float = len(rows)
    if isinstance(rows, RandomWindows):
        count = rows.rows_an_epoch()
    elif count == ENDLESS:
        parents = parents_of(rows, 0)
        if not parents:
            raise ValueError(
                f"Source {name!r} is infinite, so it has no size. Give a number for it."
            )
        if is_mixture(rows):
            return sum(_size(f"{name}/{inner}", each, by_tokens) for inner, each, _ in parents)
        return _size(name, parents[0].rows, by_tokens)
    return count * known_real_share(name, rows) if by_tokens and count else count
