"""Files of ready-made rows, for `Samples`: where each column of a row lies, and what it means.

Tools store rows in many ways: an array for each column, one array of the shape (rows, columns,
length), or all columns end to end in a record. `StoredRows` brings each to a `Field`.

Arrays beside the tokens, such as `attention_mask` or `labels`, may change the mask or call for more
columns. A stored row keeps its shape, so its padding stays in place, unscored. The columns must be
known before any row is read, so `RowColumns` scans all the rows once, into the cache.
"""

import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Batch, Int32s, Ints, count_up, in_chunks
from jaxlm_data.checks import how_to_ignore, integer
from jaxlm_data.corpus import gather, labels
from jaxlm_data.corpus.gather import Stream
from jaxlm_data.corpus.store import FileStore
from jaxlm_data.errors import DataError
from jaxlm_data.formats import meanings
from jaxlm_data.formats.base import OpenOptions
from jaxlm_data.formats.hdf5 import cerebras
from jaxlm_data.formats.meanings import Lists
from jaxlm_data.io.finding import Paths, StorageOptions
from jaxlm_data.lazy import bare_copy
from jaxlm_data.lazy_table import Table

ColumnNames = Sequence[str | None] | Mapping[str, str | int | tuple[str, int]]

_STRETCH = 1 << 20  # tokens


class Field(NamedTuple):
    """Row i's values begin at i * stride + offset in a flattened array."""

    array: str
    stride: int
    offset: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class StoredRows:
    """Opens the files. The arguments are those of `Samples`.

    Attributes:
        keeps_names: No `columns` were given, so each column has the name that it was written under.
        has_full_mask: The rows are bare tokens, all of which are scored.
        lacks_segment_ids: The rows are packed in Cerebras's way, from which these follow.
        meanings: Of the arrays that are no column of a row, but describe the array `described`.
    """

    def __init__(
        self,
        paths: Paths,
        columns: ColumnNames | None,
        ignore: Sequence[str],
        cache: str | None,
        storage: StorageOptions,
    ) -> None:
        named = None if columns is None else _places_of(columns)
        datasets = sorted({dataset for dataset, _ in (named or {}).values()})
        options = OpenOptions(
            rows=True, datasets=() if datasets == ["data"] else datasets, cache=cache, ignore=ignore
        )
        self.store = store = FileStore(paths, options, True, storage)
        self.length = sum(next(iter(shard.arrays.values())).shape[0] for shard in store.shards)
        folders = dict.fromkeys(
            posixpath.dirname(each.path) for each in store.shards if not each.ours
        )
        self._params = {
            folder: cerebras.Params(store.systems(folder), folder, ignore) for folder in folders
        }
        self._first, written = store.shards[0], store.shards[0].notes.get("rows")
        self.meanings: dict[str, str] = self._first.notes.get("beside", {})
        self.described: str = self._first.notes.get("described", "")
        self.keeps_names = named is None
        self.has_full_mask = not (named or written) and len(self._first.arrays["data"].shape) == 2
        if self._first.format == "array_record":
            if columns is not None:
                raise ValueError("ArrayRecord rows name their own columns. Leave columns= out.")
            self.fields = _fields_of_record(written or {})
        else:
            places = named or written or self._usual_places()
            self.fields = {
                name: self._field(array, row, columns) for name, (array, row) in places.items()
            }
        if named is None:
            self.fields = {name: each for name, each in self.fields.items() if name not in ignore}
        if not self.fields:
            raise ValueError(f"ignore={list(ignore)} leaves {self._first.path} with no columns.")
        is_packed = self.fields.keys() >= set(cerebras.PACKED)
        self.lacks_segment_ids = is_packed and "segment_ids" not in self.fields and not written
        if self.lacks_segment_ids:
            shapes = {
                name: self.fields[name].shape for name in cerebras.PACKED if name != "targets"
            }
            if len(set(shapes.values())) > 1 or len(shapes["tokens"]) != 1:
                raise DataError(
                    f"Segments follow from packed columns of one length, but in {self._first.path} "
                    f"they have the shapes {shapes}. Check columns=."
                )

    def _usual_places(self) -> dict[str, cerebras.ColumnPlace]:
        array = self._first.arrays["data"]
        if self.has_full_mask:
            return {"tokens": ("data", None)}
        if len(array.shape) != 3 or array.shape[1] not in (3, 5):
            remedy = "Read it with Corpus" if len(array.shape) == 1 else "Name its columns="
            raise DataError(
                f"{array.path} has rank {len(array.shape)} and shape {array.shape}, but "
                f"ready-made rows are [n, L], [n, 3, L] or [n, 5, L]. {remedy}."
            )
        for params in self._params.values():
            params.check_layout(array.shape[1])
        return {name: ("data", i) for i, name in enumerate(cerebras.PACKED[: array.shape[1]])}

    def _field(self, dataset: str, row: int | None, columns: ColumnNames | None) -> Field:
        if dataset not in self._first.arrays:
            raise ValueError(
                f"{self._first.path} names its own columns, {list(self._first.arrays)}. Leave "
                "columns= out, or give a dict from each new name to a key in the file."
            )
        array = self._first.arrays[dataset]
        shape = tuple(array.shape[1:])
        listed = len(columns) if isinstance(columns, Sequence) else None
        if row is None or (listed == 1 and len(shape) == 1):
            return Field(dataset, math.prod(shape), 0, shape)
        if len(shape) < 2 or row >= shape[0] or listed not in (None, shape[0]):
            raise DataError(
                f"columns={columns!r} does not fit {array.path}, whose {dataset!r} has shape "
                f"{array.shape}. Give a name, or None, for each row of its second axis."
            )
        return Field(dataset, math.prod(shape), row * math.prod(shape[1:]), shape[1:])

    def whole(self, array: str) -> Field:
        return self._field(array, None, None)

    def read(self, field: Field, rows: Ints) -> Int32s:
        """Returns a field's values, flat for each row."""
        column, starts = self.store.columns[field.array], rows * field.stride + field.offset
        values = gather.read(Stream(column), starts, starts + field.size)
        return values.reshape(len(rows), field.size)

    def paths_of(self, rows: Ints) -> str:
        """Names the files of some consecutive rows."""
        ends = np.cumsum([next(iter(each.arrays.values())).shape[0] for each in self.store.shards])
        first, last = (self.store.shards[i].path for i in ends.searchsorted(rows[[0, -1]], "right"))
        return first if first == last else f"One of {first} to {last}"

    def is_mask_inverted(self) -> bool:
        """Returns what the files, or the `data_params.json` beside them, say."""
        paths = {}
        for shard in self.store.shards:
            if shard.ours:
                paths[bool(shard.notes.get("inverted_mask"))] = shard.path
            else:
                paths[self._params[posixpath.dirname(shard.path)].inverted_mask] = shard.path
        if len(paths) > 1:
            raise DataError(
                f"{paths[True]} has an inverted mask and {paths[False]} has not. Open them "
                "separately, and mix them."
            )
        return True in paths and "mask" in self.fields


def _fields_of_record(shapes: Mapping[str, Sequence[int]]) -> dict[str, Field]:
    fields, stride, offset = {}, sum(map(math.prod, shapes.values())), 0
    for name, shape in shapes.items():
        fields[name] = Field("data", stride, offset, tuple(shape))
        offset += math.prod(shape)
    return fields


def _places_of(columns: ColumnNames) -> dict[str, cerebras.ColumnPlace]:
    places: dict[str, cerebras.ColumnPlace] = {}
    if isinstance(columns, Mapping):
        for name, place in columns.items():
            if isinstance(place, str):
                places[name] = place, None
            else:
                dataset, row = ("data", place) if not isinstance(place, tuple | list) else place
                places[name] = dataset, integer(f"The row of column {name!r}", row)
    elif not isinstance(columns, str):
        places = {name: ("data", i) for i, name in enumerate(columns) if name is not None}
    if not places or len(places) != sum(name is not None for name in columns):
        raise ValueError(f"columns must be a list or dict of distinct names, not {columns!r}.")
    return places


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
        self.values: cache.Arrays = {}
        self.changed: Table = NO_INTS
        self.shifts = False
        self.honoured: tuple[str, ...] = ()
        if not stored.length or not (stored.meanings or self._targets_may_be_tokens()):
            return
        store = stored.store
        key: dict[str, object]
        key = {"kind": "row-columns", "rows": store.identity, "content": store.content}
        key |= {"fields": stored.fields, "beside": stored.meanings, "inverted": inverted}
        found = cache.cached(key, bare_copy(self)._scan, store.cache, optional=True)
        facts = cache.json_in(found["facts"])
        self.values = {name: found[name] for name in facts["columns"]}
        self.shifts, self.changed = facts["shifts"], found["changed"]
        self.honoured = tuple(facts["honoured"])

    def _is_like_tokens(self, name: str) -> bool:
        tokens, field = self._stored.fields.get("tokens"), self._stored.fields.get(name)
        return bool(tokens and field and len(tokens.shape) == 1 and field.shape == tokens.shape)

    def _targets_may_be_tokens(self) -> bool:
        """Whether, in three rows, the stored targets are unshifted copies of the tokens."""
        if not (self._is_like_tokens("targets") and self._stored.fields["tokens"].size):
            return False
        rows = np.unique([0, self._stored.length // 2, self._stored.length - 1])
        return not labels.differ_from_tokens(
            self._read("tokens", rows), self._read("targets", rows)
        )

    def _read(self, name: str, rows: Ints) -> Int32s:
        return self._stored.read(self._stored.fields[name], rows)

    def _stretches(self) -> Iterator[Ints]:
        count, step = self._stored.length, max(1, _STRETCH // self._stored.fields["tokens"].size)
        return in_chunks(0, count, step)

    def _reading(self, rows: Ints) -> meanings.Interpretation:
        def lists(field: Field) -> Lists:
            ends = np.arange(1, len(rows) + 1) * field.size
            return Lists.of(self._stored.read(field, rows).ravel(), ends)

        stored = self._stored
        run = {name: lists(stored.whole(name)) for name in stored.meanings}
        try:
            return meanings.interpret(lists(stored.fields["tokens"]), run, stored.meanings)
        except meanings.BadColumn as error:
            raise DataError(f"{stored.paths_of(rows)}: {error}") from error

    def _refuse_ambiguous_arrays(self, repeats: bool) -> None:
        """Raises for an array beside the tokens that cannot be lined up with the rows' columns.

        Where the rows have targets of their own, a mask could be for the tokens or for those.
        """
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
        repeats = self._targets_may_be_tokens() and labels.repeat_tokens(
            (self._read("tokens", rows), self._read("targets", rows)) for rows in self._stretches()
        )
        self._refuse_ambiguous_arrays(repeats)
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

    def _needs_segments(self, reading: meanings.Interpretation) -> bool:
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
