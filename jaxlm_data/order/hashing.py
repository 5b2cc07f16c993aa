"""All randomness: an integer hash of (seed, purpose, epoch, index).

Checkpoints depend on these values. Never change a constant, and never renumber a purpose.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints, high_product, jit_brief, jit_inline

SHUFFLE, SAMPLE, WINDOW, BLEND, MAP, BLOCKS, SHORTEN, PACK, MASK, FINGERPRINT = range(1, 11)


@jit_inline
def combine(key: Any, value: Any) -> Any:
    """Returns output number `value` of the SplitMix64 stream that starts at `key`."""
    x = np.uint64(key) + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@jit_inline
def key_of(seed: int, purpose: int, epoch: int, index: int) -> Any:
    return combine(combine(combine(combine(0, seed), purpose), epoch), index)


@jit_inline
def below(key: Any, bound: int) -> Any:
    """Scales a key to 0 … bound - 1."""
    return np.int64(high_product(key, np.uint64(bound)))


@jit_inline
def chance(key: Any) -> Any:
    """Scales a key to [0, 1)."""
    return np.float64(key >> np.uint64(11)) / 2.0**53


@jit_brief
def keys(seed: int, purpose: int, epochs: Ints, indices: Ints) -> NDArray[np.uint64]:
    out = np.empty(len(indices), np.uint64)
    for i in range(len(indices)):
        out[i] = key_of(seed, purpose, epochs[i], indices[i])
    return out


@jit_brief
def uniform(seed: int, purpose: int, epochs: Ints, indices: Ints, bound: int) -> Ints:
    """Returns one number in 0 … bound - 1 for each (epoch, index)."""
    out = np.empty(len(indices), np.int64)
    for i in range(len(indices)):
        out[i] = below(key_of(seed, purpose, epochs[i], indices[i]), bound)
    return out
