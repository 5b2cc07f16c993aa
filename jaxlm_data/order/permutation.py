"""Seeded permutations of 0 … n - 1 that need no table. `core/permute.c` has the loops."""

import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import Ints
from jaxlm_data.order.hashing import BLOCKS


def permute(indices: Ints, epochs: Ints, n: int, seed: int, purpose: int) -> Ints:
    """Maps each index through its epoch's permutation."""
    permuted = np.empty(len(indices), np.int64)
    core.permute(indices, epochs, n, seed, purpose, permuted)
    return permuted


def permute_blocks(indices: Ints, epochs: Ints, n: int, seed: int, block: int, window: int) -> Ints:
    """Permutes blocks of `block` neighbours, then the rows in each `window` of those blocks."""
    permuted = np.empty(len(indices), np.int64)
    core.permute_blocks(indices, epochs, n, seed, BLOCKS, block, window, permuted)
    return permuted
