"""`Batches(buckets=…)`: cuts the padding off each batch, to one of a few lengths.

All hosts must cut a step alike, though each reads only its own rows. So the length comes from the
spans of the whole global batch, which any host can work out without reading. The sides of a row
share one bucket, so that a training step is compiled once for each, and not for each pair of them.

A transform might have moved tokens to where the spans have padding. So whatever is cut off is
looked at first, and it is an error unless that is all alike, as padding is.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.checks import integer
from jaxlm_data.rows.base import Rows, columns_of
from jaxlm_data.rows.columns import Shapes, sides_in
from jaxlm_data.rows.grouping import padded_layouts, real_lengths

_MAP_LATER = "Apply a function that does so after the buckets, with Loader(batches).map(fn)."


class LengthBuckets:
    """The lengths that the batches of some rows may have.

    Attributes:
        lengths: In rising order. The last is that of the rows' longest side.
        shapes: The shapes of a row at each of those.
        slots: The slots in such a row, on all its sides.
    """

    def __init__(self, rows: Rows, lengths: Sequence[int]) -> None:
        if isinstance(lengths, str) or not isinstance(lengths, Iterable):
            raise TypeError(f"buckets must be a list of lengths, but is {lengths!r:.60}.")
        self._is_padded_left = _find_sequences(rows)
        full = max(rows.shapes[name][0] for name in self._is_padded_left)
        if not (given := {integer("each length in buckets", n, 1, full) for n in lengths}):
            raise ValueError("buckets must hold at least one length. Give some, or leave it out.")
        self.lengths = sorted({*given, full})
        self.shapes: dict[int, Shapes] = {
            length: rows.shapes
            | {name: (min(length, *rows.shapes[name]),) for name in self._is_padded_left}
            for length in self.lengths
        }
        sides = sides_in(columns_of(rows))
        self.slots = {
            length: sum(shapes[f"{side}tokens"][0] for side in sides)
            for length, shapes in self.shapes.items()
        }
        marks = {side + name for side in sides for name in ("mask", "segment_ids")}
        weights = {name for name in self._is_padded_left if name.endswith(("weight", "weights"))}
        self._zero_in_padding = marks | weights

    def choose(self, rows: Rows, indices: Ints) -> list[int]:
        """Takes the indices of each batch's rows, and returns each batch's length."""
        needed = real_lengths(rows, indices.ravel(), np.zeros(indices.size, np.int64))
        longest = needed.reshape(indices.shape).max(1)
        return np.take(self.lengths, np.searchsorted(self.lengths, longest)).tolist()

    def cut(self, batch: Batch, length: int) -> Batch:
        for name, is_left in self._is_padded_left.items():
            values = batch[name]
            if values.shape[1] <= length:
                continue
            edge = values.shape[1] - length if is_left else length
            head, tail = values[:, :edge], values[:, edge:]
            kept, lost = (tail, head) if is_left else (head, tail)
            if (lost != (0 if name in self._zero_in_padding else lost[:, :1])).any():
                raise ValueError(
                    f"buckets would cut {name!r} to {length} slots, but a transform has moved or "
                    f"added values beyond those. {_MAP_LATER}"
                )
            batch[name] = np.ascontiguousarray(kept)
        return batch


def _find_sequences(rows: Rows) -> dict[str, bool]:
    """Returns each column that has a value for each slot, and whether it is padded on the left."""
    forms: dict[str, set[tuple[int, bool]]] = {}
    for name, layout in padded_layouts(rows, "buckets"):
        forms.setdefault(name, set()).add((layout.length, layout.pads_left))
    columns = columns_of(rows)
    sides = {f"{side}tokens": columns[f"{side}tokens"].shape[0] for side in sides_in(columns)}
    if sides != {name: min(form)[0] for name, form in forms.items()}:
        raise ValueError(
            f"buckets must cut the sequences that the rows were made with, {list(forms)}, but a "
            f"transform has renamed or resized them. {_MAP_LATER} Or leave buckets out."
        )
    sequences, every = {}, set.union(*forms.values())
    for name, column in columns.items():
        own = forms.get(f"{column.side}tokens", every)
        matching = {is_left for length, is_left in own if length in column.shape}
        if len(column.shape) > 1 and matching:
            raise ValueError(
                f"buckets must know which axes of {name!r} count slots, but a transform has given "
                f"it the shape {column.shape}. {_MAP_LATER}"
            )
        if len(matching) > 1:
            raise ValueError(
                f"buckets must know which end of {name!r} is padding, but these rows have it at "
                "both. Give them all the same pad."
            )
        if matching:
            sequences[name] = matching.pop()
    return sequences
