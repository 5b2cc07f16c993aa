"""Where rows come from, without reading them: for traces, and for finding their padding."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlm_data.arrays import Array, Int32s, Ints
from jaxlm_data.rows.base import Rows, has_own_take
from jaxlm_data.rows.index_rows import IndexRows, parent_rows
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import SpanRows, sides_of
from jaxlm_data.rows.transform import Transform


class Origin(NamedTuple):
    """Some of the rows that were asked for, as rows of a kind that has no parent."""

    rows: Rows
    indices: Ints
    epochs: Ints
    places: Ints  # among those asked for
    path: tuple[str, ...]  # their source's name in each mixture on the way
    passes: Ints  # epochs that a kind on the way has set back, as `subset` does


def origins(rows: Rows, indices: Ints, epochs: Ints) -> Iterator[Origin]:
    return _follow(
        Origin(rows, indices, epochs, np.arange(len(indices)), (), np.zeros_like(epochs))
    )


def _follow(origin: Origin) -> Iterator[Origin]:
    rows, indices, epochs, places, path, passes = origin
    if isinstance(rows, Transform):
        for side in rows.sides.values():
            yield from _follow(origin._replace(rows=side))
    elif isinstance(rows, IndexRows):
        new_indices, new_epochs = parent_rows(rows, indices.copy(), epochs.copy())
        passes = np.maximum(passes, np.where(new_epochs < epochs, epochs, 0))
        yield from _follow(Origin(rows.parent, new_indices, new_epochs, places, path, passes))
    elif isinstance(rows, Mixture):
        draws = rows.draws_at(indices, epochs)
        for name, source, mine in draws.runs:
            order, inner = draws.order[mine], (draws.indices[mine], draws.epochs[mine])
            yield from _follow(Origin(source, *inner, places[order], (*path, name), passes[order]))
    else:
        yield origin


def filled_slots(rows: Rows, indices: Ints, epochs: Ints, width: int) -> Ints:
    """Returns how many of each row's `tokens` precede its padding, or -1 if no spans say."""
    filled = np.full(len(indices), -1)
    for origin in origins(rows, indices, epochs):
        kind = origin.rows
        if isinstance(kind, SpanRows) and not kind.stores_padding and not has_own_take(kind):
            for layout, spans in sides_of(kind, origin.indices, origin.epochs):
                if layout.names[0] == "tokens" and layout.length == width and not layout.pads_left:
                    filled[origin.places] = layout.filled(spans, len(origin.places))
    return filled


def used_slots(rows: Rows, indices: Ints, epochs: Ints, mask: Array) -> Int32s:
    """Returns 1 before each row's padding. Where spans cannot say, that follows its last loss."""
    width, used = mask.shape[1], np.ones(mask.shape, np.int32)
    filled = filled_slots(rows, indices, epochs, width)
    short = np.flatnonzero(filled < width)
    is_scored = mask[short] != 0
    scored = np.where(is_scored.any(1), width - is_scored[:, ::-1].argmax(1), 0)
    filled = np.where(filled[short] < 0, scored, filled[short])
    if (scored > filled).any():
        raise ValueError(
            f"A map has moved these rows' padding, so {type(rows).__name__} cannot tell where it "
            "is. Give the rows segment_ids (segments=True), and move those too."
        )
    used[short] = np.arange(width) < filled[:, None]
    return used
