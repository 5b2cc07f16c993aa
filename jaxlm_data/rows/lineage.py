"""What rows are made from: for the resume check, and for limits such as `max_epochs`."""

import inspect
import json
from collections.abc import Iterator

import numpy as np

from jaxlm_data.order.weights import Path
from jaxlm_data.rows.base import Contract, Foreign, Parent, Rows, Settings


def parents_of(rows: Rows, draws: int) -> list[Parent]:
    return rows.parents(draws) if isinstance(rows, Contract) else []


def lineage(rows: Rows) -> Iterator[Rows]:
    """Yields these rows, and all that they are made from."""
    yield rows
    for parent in parents_of(rows, 0):
        yield from lineage(parent.rows)


def branches(rows: Rows, path: Path = ()) -> Iterator[tuple[Path, Rows]]:
    """Yields the rows that are made from no others, each with its source's path."""
    parents = parents_of(rows, 0)
    if not parents:
        yield path, rows
    for name, parent, _ in parents:
        yield from branches(parent, path if name is None else (*path, name))


def check_limits(rows: Rows, draws: int) -> None:
    """Raises if so many draws would break a limit of these rows, or of any below them."""
    for parent in parents_of(rows, draws):
        check_limits(parent.rows, parent.draws)
    if isinstance(rows, Contract):
        rows.check_draws(draws)


def describe(rows: Rows, draws: int) -> Settings:
    """Returns, as JSON, all that decides the first `draws` draws, and nothing else."""
    return json.loads(json.dumps(_describe(rows, draws), default=_as_json))


def _as_json(value: object) -> object:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"settings() must give only what JSON can hold, but one is {value!r:.80}.")
    return value.tolist()


def _is_ours(method: object) -> bool:
    return not inspect.ismethod(method) or method.__module__.startswith(f"{__package__}.")


def _describe(rows: Rows, draws: int) -> Settings:
    if not isinstance(rows, Contract):
        kind = "foreign" if isinstance(rows, Foreign) else type(rows).__name__
        return {"kind": kind, "rows": len(rows)}
    settings, parents = rows.settings_before(draws), rows.parents(draws)
    if settings is None:
        return _describe(parents[0].rows, parents[0].draws)
    described = {"kind": type(rows).__name__, **settings}
    rule = getattr(rows, "spans", None) or getattr(rows, "apply", None)
    if described["kind"] != type(rows).__name__ and not _is_ours(rule):
        described["subclass"] = type(rows).__name__  # it has changed a built-in kind's rule
    if "of" in settings or ("sources" in settings) != any(p.name is not None for p in parents):
        raise ValueError(f"The settings of {type(rows).__name__} may not use 'of' or 'sources'.")
    for name, parent, count in parents:
        if name is None and "of" in described:
            described.setdefault("beside", []).append(_describe(parent, count))
        elif name is None:
            described["of"] = _describe(parent, count)
        elif count:
            described["sources"][name]["of"] = _describe(parent, count)
    return described
