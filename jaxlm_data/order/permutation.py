"""Seeded permutations of 0 … n - 1 that need no table."""

import math
from typing import Any

import numpy as np

from jaxlm_data.compiled import Ints, jit_brief, jit_inline
from jaxlm_data.order.hashing import BLOCKS, below, combine, key_of


@jit_inline
def _permuted(index: int, n: int, key: Any) -> int:
    """A Feistel network on a near-square grid, repeated until it lands inside 0 … n - 1.

    The halves are added, not xored, so that odd permutations occur too. Small grids need many
    rounds to be fair.
    """
    width = int(math.sqrt(n)) + 1
    height = (n - 1) // width + 1
    y, x = index // width, index % width
    while True:
        for step in range(12 if n < 1 << 16 else 3):
            x += below(combine(key, y * 32 + 2 * step), width)
            x -= width if x >= width else 0
            y += below(combine(key, x * 32 + 2 * step + 1), height)
            y -= height if y >= height else 0
        if y * width + x < n:
            return y * width + x


@jit_brief
def permute(indices: Ints, epochs: Ints, n: int, seed: int, purpose: int) -> Ints:
    """Maps each index through its epoch's permutation."""
    out = np.empty(len(indices), np.int64)
    epoch, key = -1, np.uint64(0)
    for i in range(len(indices)):
        if epochs[i] != epoch:
            epoch = epochs[i]
            key = key_of(seed, purpose, epoch, n)
        out[i] = _permuted(indices[i], n, key)
    return out


@jit_brief
def permute_blocks(indices: Ints, epochs: Ints, n: int, seed: int, block: int, window: int) -> Ints:
    """Permutes blocks of `block` neighbours, then the rows in each `window` of those blocks.

    The short last block, which may be empty, takes a seeded slot among the whole ones.
    """
    out = np.empty(len(indices), np.int64)
    whole, tail = n // block, n % block
    for i in range(len(indices)):
        key = key_of(seed, BLOCKS, epochs[i], n)
        tail_slot = below(combine(key, 0), whole + 1)
        tail_window = tail_slot // window
        span, short = window * block, block - tail
        past_tail = indices[i] >= (tail_window + 1) * span - short
        number = (indices[i] + (short if past_tail else 0)) // span
        start = number * span - (short if number > tail_window else 0)
        stop = min(n, (number + 1) * span - (short if number >= tail_window else 0))
        place = start + _permuted(indices[i] - start, stop - start, combine(key, 2 + number))
        if 0 <= place - tail_slot * block < tail:
            out[i] = whole * block + place - tail_slot * block
        else:
            place -= tail if place >= tail_slot * block else 0
            out[i] = _permuted(place // block, whole, combine(key, 1)) * block + place % block
    return out
