"""The columns that stored rows get from the arrays beside their tokens, and from labels.

A stored row keeps its shape, so its padding stays in place, unscored. Whether rows need `targets`
or `segment_ids` must be known before any is read, so all are scanned once, into the cache.
"""

from collections.abc import Iterator

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Batch, Int32s, Ints, count_up
from jaxlm_data.corpus import labels
from jaxlm_data.corpus.stored_rows import Field, StoredRows
from jaxlm_data.errors import DataError
from jaxlm_data.formats import meanings
from jaxlm_data.formats.meanings import Lists
from jaxlm_data.ignoring import how_to_ignore

_STRETCH = 1 << 20  # tokens


class RowColumns:
    """Works out the rows' mask, and any other column that the stored ones call for.

    Attributes:
        values: The columns that are added or replaced, each flat. It is empty if none is.
        shifts: Whether `targets` are to be the next tokens. The mask is shifted already.
        honoured: The arrays beside the tokens that change the rows.
        changed: The rows in which a column that they had already is changed.
    """

    def __init__(self, stored: StoredRows, inverted: bool) -> None:
        self._stored, self._inverted = stored, inverted
        self.values: Batch = {}
        self.shifts, self.changed = False, NO_INTS
        self.honoured: tuple[str, ...] = ()
        if not stored.length or not (stored.meanings or self._may_repeat()):
            return
        store = stored.store
        key: dict[str, object]
        key = {"kind": "row-columns", "rows": store.identity, "content": store.content}
        key |= {"fields": stored.fields, "beside": stored.meanings, "inverted": inverted}
        found = cache.cached(key, self._scan, store.cache, optional=True)
        facts = cache.json_in(found["facts"])
        self.values = {name: found[name] for name in facts["columns"]}
        self.shifts, self.changed = facts["shifts"], found["changed"]
        self.honoured = tuple(facts["honoured"])

    def _is_like_tokens(self, name: str) -> bool:
        tokens, field = self._stored.fields.get("tokens"), self._stored.fields.get(name)
        return bool(tokens and field and len(tokens.shape) == 1 and field.shape == tokens.shape)

    def _may_repeat(self) -> bool:
        if not (self._is_like_tokens("targets") and self._stored.fields["tokens"].size):
            return False
        rows = np.unique([0, self._stored.length // 2, self._stored.length - 1])
        return not labels.contradict(self._read("tokens", rows), self._read("targets", rows))

    def _read(self, name: str, rows: Ints) -> Int32s:
        return self._stored.read(self._stored.fields[name], rows)

    def _stretches(self) -> Iterator[Ints]:
        count, step = self._stored.length, max(1, _STRETCH // self._stored.fields["tokens"].size)
        return (np.arange(at, min(at + step, count)) for at in range(0, count, step))

    def _reading(self, rows: Ints) -> meanings.Reading:
        def lists(field: Field) -> Lists:
            ends = np.arange(1, len(rows) + 1) * field.size
            return Lists.of(self._stored.read(field, rows).ravel(), ends)

        stored = self._stored
        run = {name: lists(stored.whole(name)) for name in stored.meanings}
        try:
            return meanings.interpret(lists(stored.fields["tokens"]), run, stored.meanings)
        except meanings.BadColumn as error:
            raise DataError(f"{stored.paths_of(rows)}: {error}") from error

    def _refuse_unplaced(self, repeats: bool) -> None:
        """Beside other targets, a mask may belong to a token or to its target."""
        stored, scoring = self._stored, (meanings.SCORED, meanings.LABELS)
        names = list(stored.meanings)
        if self._is_like_tokens("tokens") and stored.fields["tokens"].array == stored.described:
            has_targets = "targets" in stored.fields and not repeats
            has_odd_mask = "mask" in stored.fields and not self._is_like_tokens("mask")
            names = [
                n for n in names if has_odd_mask or (has_targets and stored.meanings[n] in scoring)
            ]
        if names:
            raise DataError(
                f"{stored.store.shards[0].path} has {names}, and it is not known how that goes "
                "with the columns that are read. Name it in columns=, as 'mask' if it says which "
                "targets are scored; or, if it has no bearing on training, "
                f"{how_to_ignore(*names)}."
            )

    def _scan(self) -> cache.Pieces:
        stored = self._stored
        repeats = self._may_repeat() and labels.repeat(
            (self._read("tokens", rows), self._read("targets", rows)) for rows in self._stretches()
        )
        self._refuse_unplaced(repeats)
        telling = {name for name, each in stored.meanings.items() if each == meanings.LABELS}
        shifts, has_segments = repeats or bool(telling), False
        for reading in map(self._reading, self._stretches()):
            telling.update(reading.telling)
            has_segments = has_segments or self._needs_segments(reading)
        added = [n for n in ("segment_ids", "positions") if has_segments and n not in stored.fields]
        is_changed = shifts or bool(added)
        yield "changed", NO_INTS
        for rows in self._stretches() if shifts or telling else ():
            columns, differs = self._columns(rows, repeats, shifts)
            yield from ((name, columns[name]) for name in ("mask", *added))
            yield "changed", rows[differs]
            is_changed = is_changed or bool(differs.any())
        facts = {"columns": ["mask", *added], "shifts": shifts, "honoured": sorted(telling)}
        if not is_changed:
            facts |= {"columns": [], "honoured": []}
        yield "facts", cache.json_piece(facts)

    def _needs_segments(self, reading: meanings.Reading) -> bool:
        """Causal attention hides only padding that comes after all of a row's tokens."""
        if reading.cuts is not None or reading.kept is None:
            return reading.cuts is not None
        kept = reading.kept.reshape(len(reading.record_ends), -1)
        return bool((kept[:, 1:] > kept[:, :-1]).any())

    def _columns(self, rows: Ints, repeats: bool, shifts: bool) -> tuple[Batch, Array]:
        """Returns the columns of some rows, and whether each row's mask has changed."""
        reading, shape = self._reading(rows), (len(rows), self._stored.fields["tokens"].size)
        kept = np.ones(shape, bool) if reading.kept is None else reading.kept.reshape(shape)
        segments, positions = _segments(kept, reading.ends)
        before = np.ones(shape, bool)
        if "mask" in self._stored.fields:
            before = (self._read("mask", rows) != 0) != self._inverted
        mask = before & kept
        if reading.scored is not None:
            mask &= reading.scored.reshape(shape)
        if repeats:
            mask &= self._read("targets", rows) >= 0
        if shifts:
            goes_on = kept[:, :-1] & (segments[:, 1:] == segments[:, :-1])
            if self._is_like_tokens("segment_ids"):
                goes_on &= np.diff(self._read("segment_ids", rows)) == 0
            elif self._is_like_tokens("positions"):
                goes_on &= self._read("positions", rows)[:, 1:] != 0
            mask = np.pad(mask[:, 1:] & goes_on, [(0, 0), (0, 1)])
        columns = {"mask": mask.astype(np.uint8), "segment_ids": segments, "positions": positions}
        return columns, (mask != before).any(1)


def _segments(kept: Array, ends: Ints) -> tuple[Int32s, Int32s]:
    """Returns `segment_ids` and `positions` for documents that end among the kept tokens."""
    lengths = np.diff(np.unique(np.append(0, ends)))
    segments, positions = np.zeros((2, *kept.shape), np.int32)
    positions[kept] = count_up(0, lengths)
    segments[:] = (kept & (positions == 0)).cumsum(1) * kept
    return segments, positions
