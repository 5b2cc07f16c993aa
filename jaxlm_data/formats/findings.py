"""What the columns beside a file's tokens come to, found in one pass and kept as ranges.

No token is copied. The padding and the unscored tokens are ranges of the stored arrays, which are
few beside the tokens, and the corpus reads around the first and makes its mask from the second.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Ints, run_starts
from jaxlm_data.errors import DataError
from jaxlm_data.formats import meanings
from jaxlm_data.formats.base import LIBRARY, Shard, StoredArray
from jaxlm_data.formats.meanings import Lists, Run

_MOST_DIVIDED, _STRETCH = 1 << 26, 1 << 22  # tokens of a flat array
_DIVIDING = (meanings.SEGMENTS, meanings.POSITIONS, meanings.LENGTHS)
_ARRAYS = ("padding", "unscored", "document_ends", "remasked", "cuts")


class Findings:
    """Takes a file's records run by run, and gives the pieces of a cache entry for `apply`.

    Args:
        where: The file, for messages.
        known: The meaning of each column.
        mask: The column that can be read in place as the loss mask, if no other adds to it.
    """

    def __init__(self, where: str, known: Mapping[str, str], mask: str | None) -> None:
        self._where, self._mask = where, mask
        self._known = {} if list(known) == [mask] else known  # the core checks a mask as it reads
        self._stored = self._kept = 0
        self._telling: set[str] = set()
        self._is_divided = self._has_own_mask = False

    def add(self, tokens: Lists, run: Run) -> cache.Pieces:
        if not self._known:
            return
        try:
            reading = meanings.interpret(tokens, run, self._known)
        except meanings.BadColumn as error:
            raise DataError(f"{self._where}: {error}") from error
        kept, scored = reading.kept, reading.scored
        self._telling.update(reading.telling)
        if kept is not None:
            yield "padding", self._stored + _edges(~kept)
        if scored is not None:
            yield "unscored", self._stored + _edges(~scored)
            differs = scored != (run[self._mask].values() if self._mask else True)
            changes = _edges(differs if kept is None else differs[kept])[::2]
            self._has_own_mask |= bool(len(changes))
            yield "remasked", self._kept + changes if self._mask else NO_INTS
        if reading.cuts is not None:
            self._is_divided = True
            yield "cuts", self._kept + reading.cuts
        yield "document_ends", self._kept + reading.ends
        self._stored += tokens.size
        self._kept += int(reading.record_ends[-1]) if len(reading.record_ends) else 0

    def close(self) -> cache.Pieces:
        yield from ((name, NO_INTS) for name in _ARRAYS)
        facts = {
            "padding": self._stored - self._kept,
            "is_divided": self._is_divided,
            "has_own_mask": self._has_own_mask,
            "may_mask": bool({meanings.SCORED, meanings.LABELS} & set(self._known.values())),
            "telling": sorted(self._telling - {self._mask}),
        }
        yield "findings", cache.json_piece(facts)


def _edges(flags: Array) -> Ints:
    """Returns the start and the stop of each run of true values, in turn."""
    edges = run_starts(flags)[int(not flags[:1].any()) :]
    return edges[: len(edges) // 2 * 2]


def apply(shard: Shard, found: cache.Arrays) -> None:
    """Gives a shard what `Findings` has found in its file."""
    facts, tokens = cache.json_in(found["findings"]), shard.arrays["tokens"]
    if facts["padding"]:
        shard.derived["padding"], shard.padding = found["padding"], facts["padding"]
    if facts["is_divided"] or (facts["padding"] and shard.documents is not None):
        shard.derived["document_ends"] = found["document_ends"]
        shard.documents = len(found["document_ends"])
    if facts["has_own_mask"] or (facts["may_mask"] and "loss_mask" not in shard.arrays):
        # The other files may need a mask, even if this one scores every token.
        shard.derived["unscored"] = found["unscored"] if facts["has_own_mask"] else NO_INTS
        shard.arrays["loss_mask"] = StoredArray(tokens.path, "u1", tokens.shape, encoding=LIBRARY)
    shard.derived |= {name: found[name] for name in ("remasked", "cuts") if len(found[name])}
    shard.honoured = facts["telling"]


class Source(Protocol):
    """An array in a file, such as an HDF5 dataset."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, rows: slice) -> Array: ...


def meanings_beside_flat(
    where: str, tokens: Source, columns: Mapping[str, Source], words: Mapping[str, str]
) -> dict[str, str]:
    sample = {name: _as_record(source) for name, source in columns.items()}
    return meanings.understand(where, _as_record(tokens), sample, words)


def meanings_beside_rows(
    where: str, tokens: Source, columns: Mapping[str, Source], words: Mapping[str, str]
) -> dict[str, str]:
    """A row may hold several sequences, as Cerebras's do, whose length is then the last axis."""
    if len(tokens.shape) < 2 or not tokens.shape[0]:
        return {}
    length = tokens.shape[-1]
    first = Lists(np.array([length]), tokens.dtype.str, lambda: tokens[:1].ravel()[:length])
    sample = {name: _first_row(each) for name, each in columns.items() if len(each.shape) > 1}
    known = meanings.understand(where, first, sample, words)
    for name in known:
        if columns[name].dtype.kind == "f":
            fault = meanings.BadColumn(name, "holds floats", "Store it as integers")
            raise DataError(f"{where}: {fault}")
    return known


def _as_record(source: Source, rows: slice = slice(None)) -> Lists:
    """Takes a stretch of an array as one record, which is read only if its values are needed."""
    dtype = source.dtype.str if len(source.shape) == 1 else ""
    return Lists(np.array([len(range(source.shape[0])[rows])]), dtype, lambda: source[rows])


def _first_row(source: Source) -> Lists:
    """Takes the first of some stored rows as a record. A row of shape (1, n) counts as flat."""
    sizes = [size for size in source.shape[1:] if size != 1] or [1]
    dtype = source.dtype.str if len(sizes) == 1 else ""
    return Lists(np.array(sizes[:1]), dtype, lambda: source[:1].ravel())


def apply_to_flat(
    shard: Shard,
    tokens: Source,
    columns: Mapping[str, Source],
    known: Mapping[str, str],
    mask: str | None = None,
) -> None:
    """Honours arrays that lie beside a flat array of tokens, which has no records."""
    size, dividing = tokens.shape[0], [name for name in known if known[name] in _DIVIDING]
    step = size if size <= _MOST_DIVIDED else _STRETCH

    def refuse_large(names: Iterable[str]) -> None:
        if step < size:
            raise DataError(
                f"{shard.path} has {size} tokens, but {list(names)} can divide at most "
                f"{_MOST_DIVIDED} in one file into documents. Store them in several files."
            )

    def scan() -> cache.Pieces:
        findings = Findings(shard.path, known, mask)
        for start in range(0, size, step):
            rows = slice(start, start + step if start + step < size else None)
            run = {name: _as_record(columns[name], rows) for name in known}
            yield from findings.add(_as_record(tokens, rows), run)
        yield from findings.close()

    if not known or not size:
        return
    if dividing:
        refuse_large(dividing)
    apply(shard, found := cache.cached(None, scan))
    if shard.documents is not None:
        refuse_large(known)
    elif dividing:  # a file of one document, which others may follow
        shard.derived["document_ends"], shard.documents = found["document_ends"], 1
        shard.honoured = sorted({*shard.honoured, *dividing})
