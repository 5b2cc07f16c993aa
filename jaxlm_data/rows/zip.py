"""`Zip`: rows side by side."""

from __future__ import annotations

import functools
import warnings

import numpy as np

from jaxlm_data.arrays import Batch, Ints, Keys
from jaxlm_data.rows.base import ENDLESS, Rows, Settings
from jaxlm_data.rows.columns import Columns
from jaxlm_data.rows.examples import Examples
from jaxlm_data.rows.foreign import as_rows
from jaxlm_data.rows.lineage import lineage
from jaxlm_data.rows.origins import origins
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.transform import Transform

_PROBES = 64  # the first rows, in which the sides' documents are compared


class Zip(Transform):
    """Rows that join several sources side by side, such as the chosen and rejected answers for DPO.
    Each column takes its side's keyword as a prefix, as in `chosen_tokens`.

    Where the sides are `Examples`, a document that one side drops is dropped from all. Shuffle and
    split the `Zip`, not its sides.

    >>> good, bad = jd.Corpus.from_documents([[1, 2, 3]]), jd.Corpus.from_documents([[1, 4]])
    >>> row = jd.Zip(chosen=jd.Examples(good, 2), rejected=jd.Examples(bad, 2))[0]
    >>> row["chosen_targets"].tolist(), row["rejected_targets"].tolist()
    ([2, 3], [4, 0])

    Args:
        **rows: The sides, by name. All have the same number of rows.

    Attributes:
        sides: The rows of each side, by name.

    Raises:
        TypeError: A side is not rows.
        ValueError: There is no side, or the sides have different numbers of rows, or have dropped
            different documents.
    """

    gives_new_arrays = True

    def __init__(self, /, **rows: Rows) -> None:
        if not rows:
            raise ValueError("Zip needs its sides as keywords, as in Zip(chosen=…, rejected=…).")
        sides = _together({name: as_rows(f"Side {name!r}", side) for name, side in rows.items()})
        counts = {name: "infinite" if len(s) == ENDLESS else len(s) for name, s in sides.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"Zip needs as many rows on each side, but they have {counts}. Make them from the "
                "same records, with a row for each."
            )
        super().__init__(sides)
        _warn_if_unmatched(sides, np.arange(min(len(self), _PROBES)))

    def __repr__(self) -> str:
        return f"Zip({', '.join(f'{name}={side!r}' for name, side in self.sides.items())})"

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        return rows

    def columns_from(self, parent: Columns) -> Columns:
        return parent

    def filler(self) -> dict[str, int]:
        return super().filler() | {"prompt_mask": 0}  # which `map(to_dpo)` would add

    def settings(self) -> Settings:
        return {"kind": "Zip", "sides": list(self.sides)}


def _together(sides: dict[str, Rows]) -> dict[str, Rows]:
    """Sides that drop different documents could pair the wrong ones, and still count the same."""
    plain = {name: side for name, side in sides.items() if isinstance(side, Examples)}
    if len(plain) == len(sides):
        counts = {name: side.stats.documents for name, side in plain.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"Zip needs as many documents on each side, but they have {counts}. Prepare them "
                "from the same records, and split the Zip, not its corpora."
            )
        dropped = functools.reduce(np.union1d, (side.dropped for side in plain.values()))
        return {name: side.also_dropping(dropped) for name, side in plain.items()}
    if len({_drops(side) for side in sides.values()}) > 1:
        raise ValueError(
            "The sides of this Zip drop different documents, so their rows would not match. Zip "
            "the Examples themselves, and then shuffle, split or map the result."
        )
    return sides


def _drops(side: Rows) -> frozenset[bytes]:
    found = (rows.dropped for rows in lineage(side) if isinstance(rows, Examples))
    return frozenset(dropped.tobytes() for dropped in found if len(dropped))


def _warn_if_unmatched(sides: dict[str, Rows], indices: Ints) -> None:
    """To pair different documents of one corpus is no mistake, but of two it usually is."""
    stores = {id(corpus.store) for side in sides.values() for corpus in corpora_of(side)}
    if len(stores) < 2 or not len(indices):
        return
    numbers = {name: _document_numbers(side, indices) for name, side in sides.items()}
    for row in indices:
        held = {name: int(each[row]) for name, each in numbers.items() if each[row] >= 0}
        if len(set(held.values())) > 1:
            warnings.warn(
                f"Row {row} of this Zip joins different documents: {held}. If they should match, "
                "shuffle and split the Zip, not its sides or their corpora.",
                stacklevel=3,
            )
            return


def _document_numbers(side: Rows, indices: Ints) -> Ints:
    """Returns each row's `index` without reading it, or -1 if it is not from `Examples`."""
    numbers = np.full(len(indices), -1)
    for origin in origins(side, indices, np.zeros_like(indices)):
        if isinstance(origin.rows, Examples):
            numbers[origin.places] = origin.rows.row_values(origin.indices, origin.epochs)["index"]
    return numbers
