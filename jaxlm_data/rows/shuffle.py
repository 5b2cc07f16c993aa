"""Rows in a seeded order: shuffled in full, shuffled in blocks, or drawn with replacement."""

from __future__ import annotations

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import integer
from jaxlm_data.order import hashing
from jaxlm_data.order.hashing import permute, permute_blocks
from jaxlm_data.rows.base import ENDLESS, Rows, Settings, finite_length, require_rows
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.lineage import lineage
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import warn_of_chunks


class _Reordered(IndexRows):
    def __init__(self, parent: Rows, seed: int, kind: str) -> None:
        super().__init__(parent)
        self._count, self._kind = finite_length(parent, kind), kind
        self._seed = integer("seed", seed)
        if any(isinstance(rows, Mixture) and rows.is_staged for rows in lineage(parent)):
            raise ValueError(
                f"{kind} would scatter a mixture's stages over the whole run. Shuffle each "
                "source before mixing."
            )

    def __repr__(self) -> str:
        return f"{self.parent!r}.{self._kind}({self._seed})"

    def parent_draws(self, draws: int) -> int:
        rest_of_epoch = -draws % max(self._count, 1)  # any of its rows may have been drawn
        return min(draws + rest_of_epoch, ENDLESS)

    def parent_draws_passed(self, draws: int) -> int:
        return draws - draws % self._count

    def settings(self) -> Settings:
        return {"kind": self._kind, "seed": self._seed, "rows": self._count}


class Shuffle(_Reordered):
    is_permutation = True

    def __init__(self, parent: Rows, seed: int) -> None:
        super().__init__(parent, seed, "shuffle")
        warn_of_chunks(parent)

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        return permute(indices, epochs, self._count, self._seed, hashing.SHUFFLE), epochs

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        rows = permute(indices, epochs, self._count, self._seed, hashing.SHUFFLE, backwards=True)
        return rows, epochs


class BlockShuffle(_Reordered):
    block: int
    is_permutation = True

    def __init__(self, parent: Rows, seed: int, block: int, window: int) -> None:
        super().__init__(parent, seed, "shuffle")
        self.block = integer("block", block, 1, 1 << 40)
        self.window = integer("window", window, 1, 1 << 20)

    def __repr__(self) -> str:
        return f"{self.parent!r}.shuffle({self._seed}, block={self.block}, window={self.window})"

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        rows = permute_blocks(indices, epochs, self._count, self._seed, self.block, self.window)
        return rows, epochs

    def from_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        order = self._count, self._seed, self.block, self.window
        return permute_blocks(indices, epochs, *order, backwards=True), epochs

    def settings(self) -> Settings:
        return super().settings() | {"block": self.block, "window": self.window}


class Sample(_Reordered):
    def __init__(self, parent: Rows, seed: int) -> None:
        super().__init__(parent, seed, "sample")
        require_rows(parent, "sample")
        warn_of_chunks(parent)

    def __len__(self) -> int:
        return ENDLESS

    def to_parent(self, indices: Ints, epochs: Ints) -> tuple[Ints, Ints]:
        keys = hashing.row_keys(self._seed, hashing.SAMPLE, epochs, indices)
        return hashing.below(keys, self._count), epochs + indices // self._count
