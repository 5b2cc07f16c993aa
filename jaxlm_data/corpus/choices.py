"""Which documents a view takes from its parent, and in what order."""

import hashlib
import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxlm_data.arrays import Array, Ints
from jaxlm_data.order.hashing import DOCUMENTS
from jaxlm_data.order.permutation import permute


class Listed:
    """Some of `total` places, in any order. Those that only rise are pickled as bits."""

    def __init__(self, places: Array, total: int) -> None:
        self._places = places.astype("<u4" if total <= 2**32 else "<i8", "C")  # always a copy
        self.count, self._total = len(places), total
        self.name = hashlib.sha256(self._places.data).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"select(<{self.count} of {self._total} documents, {self.name[:12]}>)"

    def places(self, indices: Ints) -> Ints:
        return self._places[indices].astype(np.int64)

    def _rises(self) -> bool:
        return bool((self._places[1:] > self._places[:-1]).all())

    def changes_nothing(self) -> bool:
        return self.count == self._total and self._rises()

    def __reduce__(self) -> tuple[object, ...]:
        if self.count < self._total // 1024 or not self._rises():
            return Listed, (self._places, self._total)
        mask = np.zeros(self._total, bool)
        mask[self._places] = True
        return _from_bits, (zlib.compress(np.packbits(mask).data), self._total)


def _from_bits(bits: bytes, total: int) -> Listed:
    mask = np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8)).view(bool)
    return Listed(np.flatnonzero(mask), total)


class Shuffled:
    """All places, in a seeded order that needs no table. That order is a stored format."""

    def __init__(self, count: int, seed: int) -> None:
        self.count, self._seed, self.name = count, seed, f"shuffle {seed}"

    def __repr__(self) -> str:
        return f"shuffle({self._seed})"

    def places(self, indices: Ints) -> Ints:
        return permute(indices, np.zeros_like(indices), self.count, self._seed, DOCUMENTS)

    def changes_nothing(self) -> bool:
        return self.count < 2


Choice = Listed | Shuffled


def selected(which: ArrayLike, total: int) -> Listed:
    given = _checked("select", which, total)
    places = np.flatnonzero(given) if given.dtype == bool else given
    if not len(places):
        raise ValueError(f"select keeps none of the {total} documents. Give it at least one.")
    return Listed(places, total)


def without(which: ArrayLike, total: int) -> Listed:
    is_kept: NDArray[np.bool_] = np.ones(total, bool)
    is_kept[_checked("drop", which, total)] = False
    if not is_kept.any():
        raise ValueError(f"drop leaves none of the {total} documents. Keep at least one.")
    return Listed(np.flatnonzero(is_kept), total)


def _checked(method: str, which: ArrayLike, total: int) -> Array:
    """Returns a mask over all the documents, or places among them."""
    if np.ma.is_masked(which):
        raise ValueError(f"{method} got an array with masked entries. Call its filled() first.")
    given = np.asarray(which)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(
            f"{method} takes a flat list or array of document numbers, or a boolean mask, but got "
            f"{which!r:.60}. For one document, pass [number]; for a set, sorted(numbers)."
        )
    if given.dtype == bool:
        if len(given) != total:
            raise ValueError(
                f"A mask for {method} needs a value for each of the {total} documents, but has "
                f"{len(given)}. Make it from this view's document_lengths or metadata."
            )
        return given
    if not given.size:
        return given.astype(np.int64)
    for place in (int(given.min()), int(given.max())):
        if not 0 <= place < total:
            raise ValueError(
                f"{method} takes indices from 0 to {total - 1}, but got {place}. For numbers in "
                "the corpus as it was opened, pass np.isin(corpus.document_ids, numbers)."
            )
    return given
