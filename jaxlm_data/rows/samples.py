"""`Samples`: rows that are stored ready-made."""

import functools
import hashlib
import math
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm_data import cache as caching
from jaxlm_data.compiled import Ints, jit
from jaxlm_data.errors import DataError, integer
from jaxlm_data.lazy import once
from jaxlm_data.order.packing import Int32s
from jaxlm_data.rows.base import Rows, call_text
from jaxlm_data.rows.plan import Batch, Plan, Shapes, stack_ops
from jaxlm_data.rows.spans import warn_of_chunks
from jaxlm_data.storage import cerebras
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.corpus import sample_starts
from jaxlm_data.storage.discover import Paths
from jaxlm_data.storage.gather import read
from jaxlm_data.storage.shard import Probe
from jaxlm_data.storage.store import Store
from jaxlm_data.storage.streams import Stream

Columns = Sequence[str | None] | Mapping[str, Any]
_SAMPLED = 32  # rows that a fingerprint reads; part of the state format


class Samples(Rows):
    """Rows stored by Cerebras's tools, by `write`, or in any HDF5 datasets with a row an entry.

    Args:
        paths: As for `Corpus`.
        columns: For layouts other than [n, L], [n, 3, L] and [n, 5, L]. A list names the rows
            of `data`'s second axis, with None to skip one. A dict maps each name to such a row's
            number, to another dataset, or to (dataset, row).
        inverted_mask: Whether 1 means ignore. By default, what `data_params.json` says.
        cache: As for `Corpus`.
        storage_options: As for `Corpus`.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Columns | None = None,
        inverted_mask: bool | None = None,
        cache: caching.Folder = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        places = None if columns is None else _places_of(columns)
        datasets = sorted({dataset for dataset, _ in (places or {}).values()})
        probe = Probe(rows=True, datasets=() if datasets == ["data"] else datasets)
        probe.cache = caching.absolute(cache)
        self._store = store = Store(paths, probe, True, storage_options)
        first = store.shards[0]
        self._length = sum(next(iter(shard.arrays.values())).shape[0] for shard in store.shards)
        folders = {posixpath.dirname(shard.path): shard for shard in store.shards}
        notes = [cerebras.Params(store.systems(folder), folder) for folder in folders]
        self._layout: dict[str, tuple[str, int, tuple[int, ...]]] = {}  # array, offset, shape
        self._full_mask = False
        stored = first.facts.get("rows")
        if first.format == "array_record":
            self._lay_out_record(stored or {}, columns)
        else:
            self._lay_out(places or stored or self._usual(notes), columns)
        packed = {*cerebras.PACKED} <= self._layout.keys()
        self._derived = packed and "segment_ids" not in self._layout and not stored
        self._inverted = bool(inverted_mask)
        if inverted_mask is None:
            self._inverted = self._is_inverted(dict(zip(folders, notes, strict=True)))
        elif inverted_mask and "mask" not in self._layout:
            raise ValueError(f"inverted_mask needs a stored mask, but {first.path} gives none.")

    def _usual(self, notes: list[cerebras.Params]) -> dict[str, cerebras.Place]:
        array = self._store.shards[0].arrays["data"]
        if len(array.shape) == 2:
            self._full_mask = True
            return {"tokens": ("data", None)}
        if len(array.shape) != 3 or array.shape[1] not in (3, 5):
            remedy = "Read it with Corpus" if len(array.shape) == 1 else "Name its columns="
            raise DataError(
                f"{array.path} has rank {len(array.shape)} and shape {tuple(array.shape)}, but "
                f"ready-made rows are [n, L], [n, 3, L] or [n, 5, L]. {remedy}."
            )
        for params in notes:
            params.check_layout(array.shape[1])
        return {name: ("data", i) for i, name in enumerate(cerebras.PACKED[: array.shape[1]])}

    def _lay_out(self, places: Mapping[str, Any], columns: Columns | None) -> None:
        arrays = self._store.shards[0].arrays
        listed = len(columns) if isinstance(columns, Sequence) else None
        for name, (dataset, row) in places.items():
            shape = tuple(arrays[dataset].shape[1:])
            if row is None or (listed == 1 and len(shape) == 1):
                self._layout[name] = dataset, 0, shape
            elif len(shape) < 2 or row >= shape[0] or listed not in (None, shape[0]):
                raise DataError(
                    f"columns={columns!r} does not fit {arrays[dataset].path}, whose {dataset!r} "
                    f"has shape {tuple(arrays[dataset].shape)}. Give a name, or None, for each "
                    "row of its second axis."
                )
            else:
                self._layout[name] = dataset, row * math.prod(shape[1:]), shape[1:]

    def _lay_out_record(self, stored: Mapping[str, Any], columns: Columns | None) -> None:
        if columns is not None:
            raise ValueError("ArrayRecord rows name their own columns. Leave columns= out.")
        offset = 0
        for name, shape in stored.items():
            self._layout[name] = "data", offset, tuple(shape)
            offset += math.prod(shape)

    def _is_inverted(self, notes: Mapping[str, cerebras.Params]) -> bool:
        said = {
            bool(s.facts.get("inverted_mask"))
            if s.ours
            else notes[posixpath.dirname(s.path)].inverted_mask: s.path
            for s in self._store.shards
        }
        if len(said) > 1:
            raise DataError(
                f"{said[True]} has an inverted mask and {said[False]} has not. Open them "
                "separately, and mix them."
            )
        if True not in said or "mask" not in self._layout:
            return False
        if self._derived and len(self):
            name, offset, shape = self._layout["mask"]
            width, rows = self._width(name), np.arange(min(len(self), _SAMPLED))
            if read(self._streams[name], rows * width + offset, math.prod(shape)).all():
                raise DataError(
                    f"{said[True]} is said to have an inverted mask, but it is all ones, as when "
                    "Cerebras's VSL writer inverts twice. Preprocess again without inverted_mask, "
                    "or pass inverted_mask=False to score every slot, padding too."
                )
        return True

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        shards = self._store.shards
        settings = {"files": len(shards), "rows": len(self), "columns": list(self._layout)}
        return call_text("Samples", shards[0].path, **settings, inverted_mask=self._inverted)

    @once
    def shapes(self) -> Shapes:
        shapes = {name: shape for name, (_, _, shape) in self._layout.items()}
        for name in ["mask"] * self._full_mask + ["segment_ids"] * self._derived:
            shapes[name] = shapes["tokens"]
        return shapes

    @once
    def fingerprint(self) -> str:
        """A hash of the length and of sampled rows. Paths, formats and shards play no part."""
        n = len(self)
        rows = self.take(np.arange(n) if n <= _SAMPLED else sample_starts(n, _SAMPLED, 1))
        total = hashlib.sha256(str(n).encode())
        for name in sorted(rows):
            total.update(name.encode() + rows[name].astype("<i4").tobytes())
        return total.hexdigest()[:32]

    @once
    def _streams(self) -> dict[str, Stream]:
        return {name: Stream(column) for name, column in self._store.columns.items()}

    def _width(self, array: str) -> int:
        return math.prod(self._store.shards[0].arrays[array].shape[1:])

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        kinds: list[Any] = []
        for name, (array, offset, shape) in self._layout.items():
            size, starts = math.prod(shape), indices * self._width(array) + offset
            kinds.append(
                (plan.number(name), slots * size, size, self._streams[array].address, starts)
            )
        if self._full_mask:
            kinds.append((plan.number("mask"), *kinds[0][1:3], t.FILL, 1))
        plan.add_ops(self, epochs, stack_ops(*kinds))
        plan.ready_made.append(slots)
        if self._inverted or self._derived:
            plan.after.append(functools.partial(self._finish, slots))

    def _finish(self, slots: Ints, out: Batch) -> None:
        if self._inverted:
            out["mask"][slots] = out["mask"][slots] == 0
        if self._derived:
            _segments(
                out["attention_span"], out["positions"], out["mask"], out["segment_ids"], slots
            )

    def _places(self, stream: int, start: int, stop: int) -> list[tuple[str, int, int]]:
        array = self._layout.get("tokens", next(iter(self._layout.values())))[0]
        if stream != self._streams[array].address:
            return []
        path, at, _ = self._streams[array].places(start, stop)[0]
        return [(path, at // self._width(array), at // self._width(array) + 1)]

    def _holders(self) -> list[Any]:
        return [self]

    def _scattered(self) -> None:
        array = next(iter(self._layout.values()))[0]
        warn_of_chunks(self._store.columns[array], self._width(array))

    def _settings(self, n: int) -> dict[str, Any]:
        shapes = {name: list(shape) for name, shape in sorted(self.shapes.items())}
        data = {"rows": len(self), "content": self.fingerprint}
        return {"kind": "Samples", "columns": shapes, "data": data}


def _places_of(columns: Columns) -> dict[str, cerebras.Place]:
    places: dict[str, cerebras.Place] = {}
    if isinstance(columns, Mapping):
        for name, place in columns.items():
            if isinstance(place, str):
                places[name] = place, None
            else:
                dataset, row = place if isinstance(place, Sequence) else ("data", place)
                places[name] = dataset, integer(f"The row of column {name!r}", row)
    elif not isinstance(columns, str):
        places = {name: ("data", i) for i, name in enumerate(columns) if name is not None}
    if not places or len(places) != sum(name is not None for name in columns):
        raise ValueError(f"columns must be a list or dict of distinct names, not {columns!r}.")
    return places


@jit
def _segments(spans: Int32s, positions: Int32s, mask: Int32s, out: Int32s, slots: Ints) -> None:
    """Numbers the segments. Padding is the trailing slots with no span, position or loss."""
    for row in slots:
        end, segment = out.shape[1], 0
        while end and not spans[row, end - 1] | positions[row, end - 1] | mask[row, end - 1]:
            end -= 1
        for i in range(out.shape[1]):
            segment += i == 0 or spans[row, i - 1] == 0
            out[row, i] = segment if i < end else 0
