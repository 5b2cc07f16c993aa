"""Rows that are borrowed from another library."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Batch
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.errors import DataError
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.columns import Shapes, checked


def as_rows(name: str, value: object) -> Rows:
    """Wraps any object with `len` and indexing."""
    return value if isinstance(value, Rows) else Foreign(name, value)


class Foreign(Rows):
    """Any object with `len` and indexing that gives dicts of arrays."""

    def __init__(self, name: str, source: Any) -> None:
        indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if isinstance(source, str | os.PathLike):
            raise TypeError(
                f"{name} must be Rows, but is the {type(source).__name__} {source!r:.80}. Open "
                "files with jd.Windows(jd.Corpus(path), length), or with jd.Samples(path) if they "
                "hold rows."
            )
        if not indexable or isinstance(source, Corpus | Mapping):
            raise TypeError(
                f"{name} must be Rows, or have len and indexing that gives dicts of arrays, but "
                f"is a {type(source).__name__}. Make rows of a corpus with Windows or Packed, as "
                "in jd.Windows(corpus, length)."
            )
        self._name, self._source, self._length = name, source, len(source)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"{type(self._source).__name__}(rows={len(self)})"

    def take(self, indices: ArrayLike, epochs: ArrayLike = 0) -> Batch:
        numbers = np.asarray(indices).tolist()
        rows = [self._source[number] for number in numbers]
        layouts = [_shapes_of(row) for row in rows]
        for number, row, layout in zip(numbers, rows, layouts, strict=True):
            if not layout:
                raise TypeError(
                    f"{self._name} must give dicts of arrays, but gave {row!r:.80}. Make a corpus "
                    "of ids with jd.Corpus.from_documents, or of text with jd.tokenize."
                )
            if texts := [name for name, value in row.items() if isinstance(value, str)]:
                raise TypeError(
                    f"In {self._name}, column {texts[0]!r} must hold integers, but is text. Leave "
                    "it out, or make a corpus of it with jd.tokenize or jd.prepare."
                )
            if layout != layouts[0]:
                raise DataError(
                    f"All rows of {self._name} must have the same columns and shapes, but row "
                    f"{number} has {layout} and row {numbers[0]} has {layouts[0]}."
                )
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return checked(self._name, columns, len(rows))


def _shapes_of(row: object) -> Shapes:
    """Returns the shape of each column; or none, for what is not a dict."""
    return {name: np.shape(row[name]) for name in row} if isinstance(row, Mapping) else {}
