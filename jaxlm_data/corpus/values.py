"""A value for each document, of any mix of types, in arrays that the cache can map."""

import itertools
from collections.abc import Iterable

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.formats.metadata import Value

_MISSING, _BOOL, _INT, _FLOAT, _TEXT, _LONG = range(6)  # a long integer is kept as its digits
_KINDS = {type(None): _MISSING, bool: _BOOL, int: _INT, float: _FLOAT, str: _TEXT}
_EXACT = 2**53  # a float holds every integer up to this


def packed(batches: Iterable[list[Value]]) -> cache.Pieces:
    """Yields each value's kind, its number or its float's bits, and where its text ends."""
    at = 0
    yield "ends", np.zeros(1, np.int64)
    for batch in itertools.chain([[]], batches):
        values = np.array(batch, object)
        kinds = np.fromiter(map(_KINDS.__getitem__, map(type, batch)), np.uint8, len(batch))
        integers = np.flatnonzero(kinds == _INT)
        kinds[integers[(values[integers] < -(2**63)) | (values[integers] >= 2**63)]] = _LONG
        numbers, sizes = np.zeros((2, len(batch)), np.int64)
        is_whole, is_text = (kinds == _BOOL) | (kinds == _INT), kinds >= _TEXT
        numbers[is_whole] = values[is_whole]
        numbers.view(np.float64)[kinds == _FLOAT] = values[kinds == _FLOAT]
        texts = [str(value).encode(errors="surrogatepass") for value in values[is_text]]
        sizes[is_text] = list(map(len, texts))
        yield "kinds", kinds
        yield "numbers", numbers
        yield "ends", at + sizes.cumsum()
        yield "text", np.frombuffer(b"".join(texts), np.uint8)
        at += int(sizes.sum())


class Values:
    """The arrays that `packed` gives, read by document number."""

    def __init__(self, arrays: cache.Arrays) -> None:
        self._arrays = arrays

    def exact(self, ids: Ints) -> Array:
        """Returns Python objects, each just as it was stored."""
        kinds, numbers = self._arrays["kinds"][ids], self._arrays["numbers"][ids]
        values = np.full(len(ids), None, object)
        values[kinds == _BOOL] = numbers[kinds == _BOOL].astype(bool)
        values[kinds == _INT] = numbers[kinds == _INT]
        values[kinds == _FLOAT] = numbers[kinds == _FLOAT].view(np.float64)
        values[kinds == _TEXT] = np.array(self._texts(ids[kinds == _TEXT]), object)
        values[kinds == _LONG] = np.array(list(map(int, self._texts(ids[kinds == _LONG]))), object)
        return values

    def _texts(self, ids: Ints) -> list[str]:
        text, ends = self._arrays["text"].data, self._arrays["ends"]
        spans = zip(ends[ids].tolist(), ends[ids + 1].tolist(), strict=True)
        return [str(text[start:stop], "utf-8", "surrogatepass") for start, stop in spans]

    def typed(self, ids: Ints) -> Array:
        """Returns the plainest array that changes no value. All views get the same type."""
        kinds, numbers = self._arrays["kinds"], self._arrays["numbers"]
        present = {kind for kind in range(_LONG + 1) if (kinds == kind).any()}
        if present == {_INT}:
            return numbers[ids]
        if present == {_BOOL}:
            return numbers[ids].astype(bool)
        if not present <= {_MISSING, _INT, _FLOAT}:
            return self.exact(ids)
        integers = numbers[kinds == _INT]
        if ((integers < -_EXACT) | (integers > _EXACT)).any():
            return self.exact(ids)
        kinds, numbers = kinds[ids], numbers[ids]
        floats = np.where(kinds == _INT, numbers, numbers.view(np.float64))
        floats[kinds == _MISSING] = np.nan
        return floats
