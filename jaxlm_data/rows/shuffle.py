"""Rows in a seeded order: shuffled in full, shuffled in blocks, or drawn with replacement."""

import math
import threading
from typing import Any

import numpy as np

from jaxlm_data.compiled import Ints
from jaxlm_data.errors import DataError, integer
from jaxlm_data.lazy import once
from jaxlm_data.order import hashing
from jaxlm_data.order.permutation import permute, permute_blocks
from jaxlm_data.rows.base import ENDLESS, Rows
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.plan import Batch, Plan
from jaxlm_data.rows.views import View

_MOST_KEPT = 1 << 30  # bytes of rows that one block shuffle may hold


class Reordered(View):
    kind = "shuffle"

    def __init__(self, parent: Rows, seed: int) -> None:
        super().__init__(parent)
        self._count, self._seed = parent._finite(self.kind), integer("seed", seed)
        if any(isinstance(rows, Mixture) and rows._staged for rows in parent._lineage()):
            raise ValueError(
                f"{self.kind} would scatter a mixture's stages over the whole run. Shuffle each "
                "source before mixing."
            )

    def __repr__(self) -> str:
        return f"{self._parent!r}.{self.kind}({self._seed})"

    def _parents(self, n: int) -> dict[str | None, tuple[Rows, int]]:
        reach = n + -n % max(self._count, 1)  # any row of a begun epoch
        return {None: (self._parent, min(reach, ENDLESS))}

    def _settings(self, n: int) -> dict[str, Any]:
        return {"kind": self.kind, "seed": self._seed, "rows": self._count}


class Shuffle(Reordered):
    def __init__(self, parent: Rows, seed: int) -> None:
        super().__init__(parent, seed)
        parent._scattered()

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        rows = permute(indices, epochs, self._count, self._seed, hashing.SHUFFLE)
        self._parent._plan(plan, rows, epochs, slots)


class Sample(Reordered):
    kind = "sample"

    def __init__(self, parent: Rows, seed: int) -> None:
        super().__init__(parent, seed)
        if not self._count:
            raise ValueError(f"sample needs at least one row, but {parent!r} is empty.")
        self._length = ENDLESS
        parent._scattered()

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        rows = hashing.uniform(self._seed, hashing.SAMPLE, epochs, indices, self._count)
        self._parent._plan(plan, rows, epochs + indices // self._count, slots)


class BlockShuffle(Reordered):
    """Reads each block whole when its first row is wanted, and keeps it for the others."""

    def __init__(self, parent: Rows, seed: int, block: int, window: int) -> None:
        super().__init__(parent, seed)
        self._block = integer("block", block, 1, 1 << 40)
        self._window = integer("window", window, 1, 1 << 20)

    def __repr__(self) -> str:
        settings = f"{self._seed}, block={self._block}, window={self._window}"
        return f"{self._parent!r}.shuffle({settings})"

    def _settings(self, n: int) -> dict[str, Any]:
        return super()._settings(n) | {"block": self._block, "window": self._window}

    @once
    def _kept(self) -> tuple[threading.Lock, dict[tuple[int, int], Batch]]:
        return threading.Lock(), {}

    @once
    def _fits(self) -> bool:
        row_bytes = 4 * sum(map(math.prod, self.shapes.values()))
        return min(2 * self._window * self._block, self._count) * row_bytes <= _MOST_KEPT

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        rows = permute_blocks(indices, epochs, self._count, self._seed, self._block, self._window)
        # A host that gets only a row or two of each block gains nothing from the rest of it.
        if not plan.dry and self._block * plan.share >= 4 and self._fits:
            numbers, inside = np.divmod(rows, self._block)
            keys, which = np.unique(np.c_[epochs, numbers], axis=0, return_inverse=True)
            if blocks := self._blocks([tuple(key) for key in keys.tolist()], len(rows)):
                for i, block in enumerate(blocks):
                    here = which.ravel() == i
                    values = {name: column[inside[here]] for name, column in block.items()}
                    plan.add_values(self, slots[here], values)
                return
        self._parent._plan(plan, rows, epochs, slots)

    def _blocks(self, keys: list[tuple[int, int]], wanted: int) -> list[Batch] | None:
        """Returns the blocks for (epoch, number) keys, or None to have the rows read singly."""
        room = 2 * self._window + wanted // self._block
        if len(keys) > room:  # no run of consecutive rows
            return None
        lock, kept = self._kept
        with lock:
            if missing := [key for key in keys if key not in kept]:
                starts = [number * self._block for _, number in missing]
                runs = [np.arange(at, min(at + self._block, self._count)) for at in starts]
                sizes = [len(run) for run in runs]
                epochs = np.repeat([epoch for epoch, _ in missing], sizes)
                try:
                    read = self._parent._read(np.concatenate(runs), epochs)
                except DataError:  # it may lie in a later step's row
                    return None
                for key, stop, size in zip(missing, np.cumsum(sizes), sizes, strict=True):
                    kept[key] = {name: column[stop - size : stop] for name, column in read.items()}
            blocks = [kept[key] for key in keys]
            for key in [key for key in kept if key not in keys][: max(0, len(kept) - room)]:
                del kept[key]
            return blocks
