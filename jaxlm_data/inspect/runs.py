"""What `plan` and `show` look at: a config, or a `Batches` that is made to look like one."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from jaxlm_data.config import Config, load_config
from jaxlm_data.config.run import Leaf, Pipeline
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.lineage import lineage, parents_of
from jaxlm_data.rows.map import Map
from jaxlm_data.rows.masked import Masked
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.subset import Subset

if TYPE_CHECKING:
    from jaxlm_data.feed.batches import Batches

Run: TypeAlias = "Config | Batches | str | os.PathLike[str]"

UNMIXED = "rows"  # the name of the one source of a run without a mixture


def as_config(run: Run) -> Config:
    if isinstance(run, str | os.PathLike):
        return load_config(run)
    if isinstance(run, Config):
        return run
    schedule = getattr(run, "schedule", None)  # so that grain is not imported for a config
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"Give a Batches, a config or its path, not a {type(run).__name__}. For rows, give "
            "jd.Batches(rows, size)."
        )
    leaves = {"/".join(path) or UNMIXED: leaf for path, leaf in _leaves(schedule.rows, ())}
    return Config("", Pipeline(schedule, {}, leaves), {})


def _leaves(rows: Rows, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Leaf]]:
    if any(isinstance(part, Mixture) for part in lineage(rows)):
        for name, parent, _ in parents_of(rows, 0):
            yield from _leaves(parent, path if name is None else (*path, name))
        return
    kept = rows
    while isinstance(kept, IndexRows | Map | Masked) and not isinstance(kept, Subset):
        kept = kept.parent
    kind: Rows = kept
    while isinstance(kind, IndexRows | Map | Masked):
        kind = kind.parent
    yield path, Leaf(kind, kept, None)
