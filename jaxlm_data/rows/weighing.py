"""From the weights that a user writes, in rows or tokens and at any depth, to shares of rows."""

from collections.abc import Mapping
from fractions import Fraction

from jaxlm_data.checks import integer, one_of, suggestion
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.order.stages import Change
from jaxlm_data.order.weights import Path, Ramp, Shares, Weights, by_name, by_path, normalized
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.sources import is_mixture, sources_in, unwrapped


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
