"""`Transform`: the contract for rows whose values are worked out from their parent's."""

from collections.abc import Mapping
from typing import ClassVar

from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch, Keys
from jaxlm_data.checks import integer
from jaxlm_data.order import hashing
from jaxlm_data.rows.base import Contract, Parent, Rows, Settings
from jaxlm_data.rows.columns import Columns
from jaxlm_data.rows.foreign import as_rows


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
        parent: The rows to transform.
        seed: For the keys. Transforms of the same rows that have one seed get the same keys.

    Attributes:
        needs_segment_ids: Set it to have `segment_ids` in `rows` even where the parent has none.
            They are then 1 in the used slots, and 0 in the padding.
        purpose: A number that sets this kind's keys apart from those of other kinds.
    """

    needs_segment_ids = False
    purpose: ClassVar[int] = hashing.MAP

    def __init__(self, parent: Rows, seed: int = 0) -> None:
        self.parent, self.seed = as_rows("parent", parent), integer("seed", seed)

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
        return [Parent(None, self.parent, draws)]
