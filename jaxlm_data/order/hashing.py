"""All randomness: an integer hash of (seed, purpose, epoch, index), and shuffles made from it.

A generator's n-th number needs all those before it, and a shuffled table needs memory for every
row. A hash gives any row's random numbers directly, and the permutations here are computed for one
index at a time, in either direction. `core/permute.c` has the loops.

Checkpoints depend on these values. Never change the hash, and never renumber a purpose.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxlm_data import core
from jaxlm_data.arrays import Floats, Ints, Keys
from jaxlm_data.checks import as_int64, integer

SHUFFLE, SAMPLE, WINDOW, BLEND, MAP, BLOCKS, SHORTEN, PACK, MASK, FINGERPRINT = range(1, 11)
SPANS, FIM = 11, 12
DOCUMENTS, PADDING = 13, 14
TIES, POOLS, GROUPS, SHORT_GROUP = range(15, 19)
CONTENT = 32


def row_keys(seed: int, purpose: int, epochs: Ints, indices: Ints) -> Keys:
    keys = np.empty(indices.shape, np.uint64)
    core.row_keys(seed, purpose, epochs, indices, keys)
    return keys


def combine(keys: Keys, counters: Ints | int) -> Keys:
    """Returns output number `counter` of the SplitMix64 stream that starts at each key."""
    combined = np.empty_like(keys)
    core.combine_keys(keys, np.asarray(counters), combined)
    return combined


def below(keys: Keys, bounds: Ints | int) -> Ints:
    """Scales each key to 0 … bound - 1."""
    numbers = np.empty(keys.shape, np.int64)
    core.scale_keys(keys, np.asarray(bounds), numbers)
    return numbers


def chance(keys: Keys) -> Floats:
    """Scales each key to [0, 1)."""
    return (keys >> np.uint64(11)) / 2.0**53


def random_keys(seed: int, indices: ArrayLike, epochs: ArrayLike = 0) -> Keys:
    """Returns a uint64 random key for each row, which depends only on the seed, the row's index and
    the epoch.

    These are the keys that a `Transform` with this seed gets. `random_integers` and `random_floats`
    turn them into random numbers. They are not JAX PRNG keys.

    >>> keys = jd.random_keys(seed=0, indices=[0, 1])
    >>> keys.dtype, jd.random_integers(keys, 6).tolist()
    (dtype('uint64'), [5, 2])

    Args:
        seed: A non-negative integer.
        indices: The rows' indices.
        epochs: One epoch number, or one for each index.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: `seed` is negative, or `indices` and `epochs` do not broadcast.
    """
    rows, passes = _broadcast(as_int64("indices", indices), as_int64("epochs", epochs))
    return row_keys(integer("seed", seed), MAP, passes, rows)


def random_integers(keys: ArrayLike, bound: ArrayLike, draw: ArrayLike = 0) -> Ints:
    """Returns a uniform random integer from 0 to `bound` - 1 for each key. The results are the same
    in every release and on every machine.

    >>> keys = jd.random_keys(0, [0, 1])
    >>> jd.random_integers(keys[:, None], 6, draw=np.arange(4))  # four numbers for each key
    array([[5, 1, 2, 5],
           [2, 0, 4, 3]])

    Args:
        keys: From `random_keys`, or those that `Transform.apply` gets.
        bound: The exclusive upper bound.
        draw: Which of each key's independent random numbers to return. All three arguments
            broadcast together.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: A bound is below 1, or the arguments do not broadcast.
    """
    starts, bounds, draws = _broadcast(
        as_int64("keys", keys), as_int64("bound", bound), as_int64("draw", draw)
    )
    if (bounds < 1).any():
        raise ValueError(f"bound must be at least 1, but one is {bounds.min()}.")
    return below(combine(starts.view(np.uint64), draws), bounds)


def random_floats(keys: ArrayLike, draw: ArrayLike = 0) -> Floats:
    """Returns a uniform random float in [0, 1) for each key. The results are the same in every
    release and on every machine.

    >>> jd.random_floats(jd.random_keys(0, [0, 1])).round(2)
    array([0.87, 0.34])

    Args:
        keys: From `random_keys`, or those that `Transform.apply` gets.
        draw: Which of each key's independent random numbers to return. It broadcasts with `keys`.
            The same key and draw in `random_integers` give the same number, scaled.

    Raises:
        TypeError: An argument does not hold integers.
        ValueError: The arguments do not broadcast.
    """
    starts, draws = _broadcast(as_int64("keys", keys), as_int64("draw", draw))
    return chance(combine(starts.view(np.uint64), draws))


def _broadcast(*arrays: Ints) -> list[Ints]:
    return [array.copy() for array in np.broadcast_arrays(*arrays)]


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
