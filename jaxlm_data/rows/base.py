"""`Rows`: the one interface that everything composes through."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.compiled import Ints, jit_brief
from jaxlm_data.lazy import Lean, once
from jaxlm_data.order.ranges import parts_between, split_points, subset_ranges
from jaxlm_data.rows.plan import Batch, Plan, Shapes
from jaxlm_data.storage.corpus import as_int32, position_in

ENDLESS = sys.maxsize


class Rows(Lean):
    """A sequence of rows, each a dict of int32 arrays and a pure function of (index, epoch).

    To add a kind, subclass this with `__len__` and `take`. The built-in kinds define `_plan` in
    place of `take`, so that a whole mixture is read in one gather.
    """

    _seamless = False  # whether a later epoch is just what longer rows would have given

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def take(self, indices: ArrayLike, epochs: ArrayLike = 0) -> Batch:
        """Reads many rows at once. `epochs` is one number, or one for each index."""
        rows, passes = _whole_numbers("indices", indices), _whole_numbers("epochs", epochs)
        if rows.ndim != 1 or passes.shape not in ((), rows.shape):
            raise ValueError("take needs a flat list of indices, and one epoch or one for each.")
        if not len(rows):
            return {name: np.empty((0, *shape), np.int32) for name, shape in self.shapes.items()}
        if (bad := _first_outside(rows, len(self))) >= 0:
            raise IndexError(f"Index {rows[bad]} is out of range for {len(self)} rows.")
        if passes.min() < 0:
            raise ValueError(f"Epochs must not be negative, but one is {passes.min()}.")
        return self._read(rows, np.full(len(rows), passes))

    def __getitem__(self, index: int) -> Batch:
        row = self.take([position_in(index, len(self), "rows")])
        return {name: values.reshape(values.shape[1:]) for name, values in row.items()}

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={len(self)})"

    @once
    def shapes(self) -> Shapes:
        """The shape of each column of one row."""
        first = self.take(np.zeros(1, np.int64), np.zeros(1, np.int64))
        return {name: np.shape(values)[1:] for name, values in first.items()}

    def shuffle(self, seed: int, *, block: int | None = None, window: int = 16) -> "Rows":
        """Permutes the rows, anew each epoch and without a table.

        With `block`, permutes runs of that many neighbours, and then the rows within each
        `window` of runs. That suits storage where one request costs far more than one row.
        """
        from jaxlm_data.rows.shuffle import BlockShuffle, Shuffle

        return Shuffle(self, seed) if block is None else BlockShuffle(self, seed, block, window)

    def repeat(self, epochs: int | None = None) -> "Rows":
        """Goes through the rows `epochs` times, or without end."""
        from jaxlm_data.rows.views import Repeat

        return Repeat(self, epochs)

    def sample(self, seed: int) -> "Rows":
        """Draws rows with replacement, without end."""
        from jaxlm_data.rows.shuffle import Sample

        return Sample(self, seed)

    def subset(self, spec: str) -> "Rows":
        """Keeps rows [int(n * a), int(n * b)) of each range in "a-b,c-d", as of epoch 0."""
        from jaxlm_data.rows.views import Subset

        return Subset(self, subset_ranges(spec, self._finite("subset"), "rows"))

    def split(self, *weights: float) -> tuple["Rows", ...]:
        """Cuts the rows, as of epoch 0, into parts that share nothing and lose nothing."""
        from jaxlm_data.rows.views import Subset

        parts = parts_between(split_points(weights, self._finite("split")), f"{len(self)} rows")
        return tuple(Subset(self, part) for part in parts)

    def map(self, fn: Callable[..., Mapping[str, Any]], *, seed: int | None = None) -> "Rows":
        """Applies `fn` to a dict of many rows. It must treat each row on its own.

        With `seed`, `fn` also gets one uint64 key for each row, which is new in each epoch.
        """
        from jaxlm_data.rows.views import Map

        return Map(self, fn, seed)

    # What follows is for the kinds themselves. `n` counts draws: rows 0, 1, … of epoch 0, running
    # on into later epochs.

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        """Adds rows to `plan`. The arguments are valid, contiguous and not empty."""
        if type(self).take is Rows.take:
            raise NotImplementedError(f"{type(self).__name__} must define take.")
        if plan.dry:
            plan.note(self, epochs)
        else:
            values = self.take(indices, epochs)
            plan.add_values(self, slots, owned(repr(self), values, len(indices)))

    def _read(self, indices: Ints, epochs: Ints, share: float = 1.0) -> Batch:
        plan = Plan(len(indices), share=share)
        self._plan(plan, indices, epochs, np.arange(len(indices)))
        return plan.run()

    def _dry_plan(self, indices: Ints, epochs: Ints) -> Plan:
        plan = Plan(len(indices), dry=True)
        self._plan(plan, indices, epochs, np.arange(len(indices)))
        return plan

    def _places(self, stream: int, start: int, stop: int) -> list[tuple[str, int, int]]:
        """Returns where a range of one of this kind's streams lies: (file, start, stop)."""
        return []

    def _parents(self, n: int) -> dict[str | None, tuple["Rows", int]]:
        """Returns the rows that the first `n` draws come from, each with its number of draws."""
        return {}

    def _describe(self, n: int) -> dict[str, Any]:
        """Returns, as JSON, all that decides the first `n` draws, and nothing else."""
        described = self._settings(n)
        if n > len(self) and not self._seamless:
            described["rows"] = len(self)
        for name, (parent, draws) in self._parents(n).items():
            if name is None:
                described["of"] = parent._describe(draws)
            elif draws:
                described["sources"][name]["of"] = parent._describe(draws)
        return described

    def _settings(self, n: int) -> dict[str, Any]:
        return {"kind": type(self).__name__, "rows": len(self)}

    def _check(self, n: int) -> None:
        """Raises if `n` draws would break a limit."""
        for parent, draws in self._parents(n).values():
            parent._check(draws)

    def _lineage(self) -> Iterator["Rows"]:
        """Yields these rows, and all that they are made from."""
        yield self
        for parent, _ in self._parents(0).values():
            yield from parent._lineage()

    def _holders(self) -> list[Any]:
        """Returns what holds the files that this kind itself reads: corpora, or `Samples`."""
        return []

    def _scattered(self) -> None:
        """Is told that the rows will be read in no order, and may warn of the cost."""
        for parent, _ in self._parents(0).values():
            parent._scattered()

    def _finite(self, purpose: str) -> int:
        if len(self) == ENDLESS:
            raise ValueError(
                f"{purpose} needs rows that end, but these are endless. Do it before repeat(), "
                "sample() or mixing, or give the mixture a size."
            )
        return len(self)


def owned(origin: str, values: Any, count: int) -> Batch:
    """Checks rows that a user's code gave, and copies them, so that they share no memory."""
    if not isinstance(values, Mapping) or not values:
        raise TypeError(f"{origin} must give a dict of arrays, but gave {type(values).__name__}.")
    batch = {}
    for name, column in values.items():
        batch[name] = np.array(as_int32(f"Column {name!r} of {origin}", column), order="C")
        if batch[name].shape[:1] != (count,):
            raise ValueError(
                f"{origin} must give one row for each of the {count} that it is asked for, but "
                f"{name!r} has shape {batch[name].shape}."
            )
    return batch


def as_rows(name: str, value: Any) -> Rows:
    """Wraps any object with `len` and indexing."""
    if isinstance(value, Rows):
        return value
    from jaxlm_data.rows.views import Foreign

    return Foreign(name, value)


def call_text(kind: str, *arguments: Any, **settings: Any) -> str:
    parts = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in settings.items())]
    return f"{kind}({', '.join(parts)})"


def _whole_numbers(name: str, values: ArrayLike) -> Ints:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, but their type is {array.dtype}.")
    return array.astype(np.int64)


@jit_brief
def _first_outside(indices: Ints, n: int) -> int:
    for i in range(len(indices)):
        if not 0 <= indices[i] < n:
            return i
    return -1
