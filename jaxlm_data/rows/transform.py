"""`Transform`: the contract for rows whose values are worked out from their parent's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import ClassVar, TypeVar

from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch, Keys
from jaxlm_data.checks import integer
from jaxlm_data.order import hashing
from jaxlm_data.rows.base import Parent, Rows, Settings
from jaxlm_data.rows.columns import Columns
from jaxlm_data.rows.contract import Contract, filler_of
from jaxlm_data.rows.foreign import as_rows

T = TypeVar("T")


class Transform(Contract):
    """New values from the same rows of the parent, and one random key a row. Define `apply`.

    >>> class Dropout(jd.Transform):
    ...     def apply(self, rows, keys):
    ...         draws = jd.random_floats(keys[:, None], np.arange(rows["mask"].shape[1]))
    ...         return rows | {"mask": rows["mask"] * (draws > 0.5)}
    >>> windows = jd.Windows(jd.Corpus.from_documents([range(9)]), 8)
    >>> Dropout(windows, seed=0)[0]["mask"].tolist()
    [1, 0, 0, 1, 0, 1, 0, 0]

    Args:
        parent: The rows to transform. With a dict of rows of one length, `apply` gets the columns
            of all, each with its side's name as a prefix.
        seed: For the keys. Transforms of the same rows that have one seed get the same keys.

    Attributes:
        needs_segment_ids: Set it to have `segment_ids` in `rows` even where the parent has none.
            They are then 1 in the used slots, and 0 in the padding.
        gives_new_arrays: Set it if `apply` keeps none of its arrays and gives none twice, which
            saves a copy.
        keeps_slots: Set it if each token stays in its slot. Excluded documents are then blanked
            after `apply`, so that they change no other slot, and otherwise before it.
        purpose: A number that sets this kind's keys apart from those of other kinds.
    """

    needs_segment_ids = gives_new_arrays = keeps_slots = False
    purpose: ClassVar[int] = hashing.MAP

    def __init__(self, parent: Rows | Mapping[str, Rows], seed: int = 0) -> None:
        given = parent if isinstance(parent, Mapping) else {"": parent}
        if not given:
            raise ValueError(f"{type(self).__name__} needs rows, but its dict of sides is empty.")
        self.sides = {name: as_rows(name or "parent", rows) for name, rows in given.items()}
        self.parent, self.seed = next(iter(self.sides.values())), integer("seed", seed)
        if any(len(rows) != len(self.parent) for rows in self.sides.values()):
            raise ValueError(f"The sides of {type(self).__name__} must have as many rows each.")

    def __len__(self) -> int:
        return len(self.parent)

    def apply(self, rows: Batch, keys: Keys) -> Mapping[str, ArrayLike]:
        """Returns the new columns of many rows. It must treat each row on its own.

        `rows` may be changed in place. `keys` has a uint64 for each row, which is new each epoch.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply.")

    def columns_from(self, parent: Columns) -> Columns | None:
        """May say which columns `apply` gives. Otherwise the first row is read to find out."""
        return None

    def settings(self) -> Settings:
        return {"kind": type(self).__name__, "seed": self.seed}

    def parents(self, draws: int) -> list[Parent]:
        return [Parent(None, rows, draws) for rows in self.sides.values()]

    def filler(self) -> dict[str, int]:
        return {"mask": 0} | side_by_side(self, filler_of)


def side_by_side(rows: Transform, columns: Callable[[Rows], Mapping[str, T]]) -> dict[str, T]:
    """Joins something about each column of each side."""
    joined: dict[str, T] = {}
    for side, parent in rows.sides.items():
        for column, value in columns(parent).items():
            name = f"{side}_{column}" if side else column
            if name in joined:
                raise ValueError(f"Two sides of {rows!r} both give {name!r}. Rename one of them.")
            joined[name] = value
    return joined
