"""Seeded permutations of 0 … n - 1 that need no table. `core/permute.c` has the loops."""

import numpy as np
from numpy.typing import NDArray

from jaxlm_data import core
from jaxlm_data.arrays import Ints, Keys
from jaxlm_data.order.hashing import BLOCKS


def permute(
    indices: Ints, epochs: Ints, n: int, seed: int, purpose: int, backwards: bool = False
) -> Ints:
    """Maps each index through its epoch's permutation."""
    permuted = np.empty(len(indices), np.int64)
    core.permute(indices, epochs, n, seed, purpose, backwards, permuted)
    return permuted


def permute_blocks(
    indices: Ints, epochs: Ints, n: int, seed: int, block: int, window: int, backwards: bool = False
) -> Ints:
    """Permutes blocks of `block` neighbours, then the rows in each `window` of those blocks."""
    permuted = np.empty(len(indices), np.int64)
    core.permute_blocks(indices, epochs, n, seed, BLOCKS, block, window, backwards, permuted)
    return permuted


def pick_slots(is_eligible: NDArray[np.bool_], keys: Keys, counts: Ints) -> Ints:
    """Picks so many of each row's eligible slots, all sets alike, as places in the flat rows.

    It takes draws 1, 4, 7, … of each row's key, which leaves the others to the caller.
    """
    places = np.empty(counts.sum(), np.int64)
    core.pick_slots(np.ascontiguousarray(is_eligible), keys, counts, places)
    return places


def cut_at_random(totals: Ints, counts: Ints, keys: Keys) -> Ints:
    """Cuts each total into so many parts, none empty and all ways alike. Returns their sizes."""
    width = max(int(totals.max()), 1)
    rows = np.arange(len(totals)) * width
    inner = pick_slots(np.arange(1, width + 1) < totals[:, None], keys, counts - 1)
    stops = np.sort(np.concatenate([inner + 1, rows + totals]))
    return stops - np.maximum(np.append(0, stops[:-1]), rows.repeat(counts))
