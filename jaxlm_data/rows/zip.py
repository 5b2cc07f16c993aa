"""`Zip`: rows side by side, as for the chosen and rejected answers of DPO.

Joining the columns is the easy part. The danger is a row that joins the answers to two different
prompts, because one side has dropped or reordered a record and the other has not. The counts can
still agree, and the model trains on without any sign. So most of this file checks that the sides
hold the same records, without reading their tokens.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Batch, Ints, Keys, in_chunks
from jaxlm_data.rows.base import ENDLESS, Rows, Settings, as_rows
from jaxlm_data.rows.columns import Columns
from jaxlm_data.rows.examples import Examples, _files_of
from jaxlm_data.rows.origins import origins
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.span_rows import SpanRows, corpora_of, key_of_rows
from jaxlm_data.rows.transform import Transform
from jaxlm_data.rows.tree import lineage

_PROBES, _AT_ONCE, _OF_ENDLESS = 1 << 12, 1 << 16, 1 << 20  # rows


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
        ValueError: There is no side, the sides have different numbers of rows or have dropped
            different documents, or a row would join different records.
    """

    gives_new_arrays = True

    def __init__(self, /, **rows: Rows) -> None:
        if not rows:
            raise ValueError("Zip needs its sides as keywords, as in Zip(chosen=…, rejected=…).")
        sides = _drop_together(
            {name: as_rows(f"Side {name!r}", side) for name, side in rows.items()}
        )
        counts = {name: "infinite" if len(s) == ENDLESS else len(s) for name, s in sides.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"Zip needs as many rows on each side, but they have {counts}. Make them from the "
                "same records, with a row for each."
            )
        super().__init__(sides)
        _check_same_records(sides)

    def __repr__(self) -> str:
        return f"Zip({', '.join(f'{name}={side!r}' for name, side in self.sides.items())})"

    def apply(self, rows: Batch, keys: Keys) -> Batch:
        return rows

    def _columns_from(self, parent: Columns) -> Columns:
        return parent

    def filler(self) -> dict[str, int]:
        return super().filler() | {"prompt_mask": 0}  # which `map(to_dpo)` would add

    def settings(self) -> Settings:
        return {"kind": "Zip"}


def _drop_together(sides: dict[str, Rows]) -> dict[str, Rows]:
    """Sides that drop different documents could pair the wrong ones, and still count the same."""
    plain = {name: side for name, side in sides.items() if isinstance(side, Examples)}
    if len(plain) == len(sides):
        counts = {name: side.corpus.view.count for name, side in plain.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"Zip needs as many documents on each side, but they have {counts}. Prepare them "
                "from the same records, and split the Zip, not its corpora."
            )
        return {name: side._dropping_like(list(plain.values())) for name, side in plain.items()}
    if len({_dropped_documents(side) for side in sides.values()}) > 1:
        raise ValueError(
            "The sides of this Zip drop different documents, so their rows would not match. Zip "
            "the Examples themselves, and then shuffle, split or map the result."
        )
    return sides


def _dropped_documents(side: Rows) -> frozenset[str]:
    found = (rows._kept for rows in lineage(side) if isinstance(rows, Examples))
    return frozenset(kept.facts["dropped"] for kept in found if len(kept.dropped))


class _Records(NamedTuple):
    """Which record one side holds in each of some rows. Each is -1 where it holds none."""

    files: Ints  # tells one corpus's from another's
    total: Ints  # of the records in those files
    number: Ints


def _check_same_records(sides: dict[str, Rows]) -> None:
    """Views may differ in one document, so all their rows are checked, once for each cache.

    Orders that differ do so all over, so a sample will do. They may agree in the first epoch alone,
    since a subset keeps its order while a shuffle does not.
    """
    corpora = [corpus for side in sides.values() for corpus in corpora_of(side)]
    count = len(next(iter(sides.values())))
    if len(set(map(_files_of, corpora))) < 2 or not count:
        return
    if any(corpus is not corpus.whole for corpus in corpora):
        stop = _OF_ENDLESS if count == ENDLESS else count

        def check_all() -> cache.Pieces:
            for some in in_chunks(0, stop, _AT_ONCE):
                _check_rows(sides, some, 0)
            yield "rows", np.array([stop])

        key = key_of_rows(list(sides.values()), stop, "zipped-records")
        cache.cached(key, check_all, corpora[0].store.cache)
    if count == ENDLESS:
        _check_rows(sides, np.arange(_PROBES), 0)
    else:
        sample = np.unique([(count - 1) * i // _PROBES for i in range(_PROBES + 1)])
        for epoch in (0, 1):
            _check_rows(sides, sample, epoch)


def _check_rows(sides: dict[str, Rows], rows: Ints, epoch: int) -> None:
    """Refuses a row that joins different records of two corpora with as many records each.

    If two sides read one corpus, only one must match, since the other may give random negatives.
    """
    held = {name: _records_in(side, rows, epoch) for name, side in sides.items()}
    for (first, a), (second, b) in itertools.combinations(held.items(), 2):
        differ = (a.total == b.total) & (a.files != b.files)
        for c in held.values():
            differ &= (c.files != a.files) | (c.number != b.number)
            differ &= (c.files != b.files) | (c.number != a.number)
        if differ.any():
            at, when = int(differ.argmax()), " in its second epoch" if epoch else ""
            raise ValueError(
                f"Row {rows[at]} of this Zip joins different records{when}: number "
                f"{a.number[at]} of {first!r} and number {b.number[at]} of {second!r}. Make "
                "each side with Examples, from corpora with the same select, drop or shuffle, "
                "and then shuffle and split the Zip itself. To join unrelated rows on purpose, "
                "give the sides as a dict to a Transform whose apply returns its rows."
            )


def _records_in(side: Rows, rows: Ints, epoch: int) -> _Records:
    """Reads no tokens."""
    held = _Records(*np.full((3, len(rows)), -1))
    for kind, indices, epochs, places, *_ in origins(side, rows, np.full_like(rows, epoch)):
        if isinstance(kind, Samples):
            corpus, count, numbers = kind.corpora[0], len(kind), indices
        elif isinstance(kind, SpanRows):
            corpus, documents = kind.corpora[0], kind._first_documents(indices, epochs)
            if not (is_record := documents >= 0).any():
                continue
            places, count = places[is_record], corpus.whole.view.count
            numbers = corpus.ids_of(documents[is_record])
        else:
            continue
        held.files[places], held.total[places] = hash(_files_of(corpus)), count
        held.number[places] = numbers
    return held
