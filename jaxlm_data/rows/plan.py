"""A plan: what a batch's rows are made of. Every source adds to it, and one gather fills it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints, jit_inline
from jaxlm_data.errors import DataError
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.gather import gather

Batch = dict[str, NDArray[np.int32]]
Shapes = dict[str, tuple[int, ...]]

# Columns that compiled planners know by number.
STANDARD = ("tokens", "targets", "mask", "segment_ids", "positions", "attention_span")
TOKENS, TARGETS, MASK, SEGMENT_IDS, POSITIONS, ATTENTION_SPAN = range(6)


@jit_inline
def put(ops: Ints, n: int, column: int, offset: int, count: int, what: int, value: int) -> int:
    """Writes op number `n`, unless it is empty. Returns how many there are now."""
    if count <= 0:
        return n
    ops[n, t.OP_COLUMN], ops[n, t.OP_OFFSET], ops[n, t.OP_COUNT] = column, offset, count
    ops[n, t.OP_WHAT], ops[n, t.OP_VALUE] = what, value
    return n + 1


def stack_ops(*kinds: tuple[Any, Any, Any, Any, Any]) -> Ints:
    """`put` for NumPy: each kind is (column, offsets, count, what, value), with an offset a row."""
    ops = np.empty((len(kinds[0][1]), len(kinds), t.OP_WIDTH), np.int64)
    for i, kind in enumerate(kinds):
        for field, values in enumerate(kind):
            ops[:, i, field] = values
    return ops.reshape(-1, t.OP_WIDTH)


def without_source(shapes: Shapes) -> Shapes:
    return {name: shape for name, shape in shapes.items() if name != "source"}


class Plan:
    """Collects ops and finished values for `size` rows, each known by its *slot* in the batch.

    A dry plan is never run. It shows where rows come from, so kinds that only transform rows
    pass it on to their parent.
    """

    def __init__(self, size: int, *, share: float = 1.0, dry: bool = False) -> None:
        self.size, self.dry = size, dry
        self.share = share  # how much of each global batch this process reads
        self.numbers = {name: i for i, name in enumerate(STANDARD)}
        self.shapes: Shapes = {}
        self.ops: list[Ints] = []
        self.values: list[tuple[Any, Ints, Mapping[str, NDArray[Any]]]] = []
        self.sources: tuple[Ints, Ints] | None = None  # slots, and their `source` values
        self.after: list[Callable[[Batch], None]] = []
        # For tracing one row: the mixtures' names for it, its epoch, and the rows that hold it.
        self.path: list[str] = []
        self.epoch = 0
        self.leaf: Any = None
        self.ready_made: list[Ints] = []  # slots whose padding only their values show

    def number(self, column: str) -> int:
        return self.numbers.setdefault(column, len(self.numbers))

    def add_ops(self, rows: Any, epochs: Ints, ops: Ints) -> None:
        """Adds ops that fill every column of `rows` in some slots, each place once."""
        self.ops.append(ops)
        if len(rows.shapes) > len(self.shapes):  # they differ only in a stored `source`
            self.shapes = rows.shapes
        if self.dry:
            self.note(rows, epochs)

    def add_values(self, rows: Any, slots: Ints, values: Mapping[str, NDArray[Any]]) -> None:
        """Adds rows that have been read already. The plan owns the arrays from now on."""
        self.values.append((rows, slots, values))

    def note(self, rows: Any, epochs: Ints) -> None:
        self.leaf, self.epoch = rows, max(self.epoch, int(epochs[0]))

    def all_ops(self) -> Ints:
        if len(self.ops) == 1:
            return self.ops[0]
        return np.concatenate([np.empty((0, t.OP_WIDTH), np.int64), *self.ops])

    def run(self) -> Batch:
        if not self.ops and self.sources is None and len(self.values) == 1:
            _, slots, values = self.values[0]
            if (np.diff(slots) == 1).all():
                return dict(values)
        shapes = self.shapes or {name: v.shape[1:] for name, v in self.values[0][2].items()}
        out = {name: np.empty((self.size, *shape), np.int32) for name, shape in shapes.items()}
        if self.ops:
            gather(self.all_ops(), [out.get(name) for name in self.numbers])
        for finish in self.after:
            finish(out)
        for rows, slots, values in self.values:
            given = {name: value.shape[1:] for name, value in values.items()}
            if without_source(given) != without_source(shapes):
                raise DataError(f"All rows must have columns {shapes}, but {rows!r} gave {given}.")
            for name in values.keys() & out.keys():
                out[name][slots] = values[name]
        if self.sources is not None:
            out["source"] = np.empty(self.size, np.int32)
            out["source"][self.sources[0]] = self.sources[1]
        return out

    def filled(self, width: int) -> Ints:
        """Returns how many tokens each slot has before its padding, or -1 where unknown."""
        ops, counts = self.all_ops(), np.full(self.size, -1)
        ops = ops[(ops[:, t.OP_COLUMN] == TOKENS) & (ops[:, t.OP_COUNT] > 0)]
        if self.shapes.get("tokens") == (width,):
            slots, at = np.divmod(ops[:, t.OP_OFFSET], width)
            np.maximum.at(counts, slots, (at + ops[:, t.OP_COUNT]) * (ops[:, t.OP_WHAT] != t.PAD))
        for slots in self.ready_made:
            counts[slots] = -1
        return counts
