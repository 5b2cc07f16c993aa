"""`Batches(length=…)`: serves each row as several shorter ones."""

import numpy as np

from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.lineage import lineage
from jaxlm_data.rows.zip import Zip


def pieces_by_step(rows: Rows, lengths: dict[int, int]) -> dict[int, int]:
    """Returns into how many pieces a row is cut, from each step on."""
    if not lengths:
        return {0: 1}
    shapes = rows.shapes
    widths = {shape for shape in shapes.values() if shape}
    has_sides = "encoder_tokens" in shapes or any(isinstance(r, Zip) for r in lineage(rows))
    if len(widths) != 1 or len(whole := widths.pop()) != 1 or has_sides:
        raise ValueError(f"length= cuts rows with one sequence in them, but these have {shapes}.")
    for length in lengths.values():
        if whole[0] % length:
            raise ValueError(f"Each length must divide the rows' {whole[0]}, but one is {length}.")
    return {step: whole[0] // length for step, length in lengths.items()}


def cut(batch: Batch, pieces: int, row: Ints, piece: Ints) -> Batch:
    """Returns the given piece of each given row, with its segments counted from its own start."""
    out = {}
    for name, values in batch.items():
        if values.ndim > 1:
            out[name] = values.reshape(len(values), pieces, -1)[row, piece]
        else:
            out[name] = values[row]
    if "positions" in out:  # only the first segment can have begun earlier
        positions = out["positions"]
        np.minimum(positions, np.arange(positions.shape[1], dtype=np.int32), out=positions)
    if "attention_span" in out:
        spans = out["attention_span"]
        np.minimum(spans, np.arange(spans.shape[1], dtype=np.int32)[::-1], out=spans)
    if "segment_ids" in out:
        ids = out["segment_ids"]
        ids -= np.maximum(ids[:, :1] - 1, 0) * (ids != 0)
    return out
