"""Files of ready-made rows: where each column of a row lies in their arrays."""

import math
import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import Int32s, Ints
from jaxlm_data.checks import integer
from jaxlm_data.corpus import gather
from jaxlm_data.corpus.column import Stream
from jaxlm_data.corpus.store import Store
from jaxlm_data.errors import DataError
from jaxlm_data.formats import cerebras
from jaxlm_data.formats.base import OpenOptions
from jaxlm_data.io.finding import Paths, StorageOptions

ColumnNames = Sequence[str | None] | Mapping[str, str | int | tuple[str, int]]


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
        self.store = store = Store(paths, options, True, storage)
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

    def _usual_places(self) -> dict[str, cerebras.Place]:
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
        values = gather.read(Stream(column, ((0, column.size),)), starts, starts + field.size)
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


def _places_of(columns: ColumnNames) -> dict[str, cerebras.Place]:
    places: dict[str, cerebras.Place] = {}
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
