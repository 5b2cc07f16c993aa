"""How many slots a row has, and which share of them is real (not padding) or scored."""

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.order import hashing
from jaxlm_data.rows.base import Rows, has_own_take
from jaxlm_data.rows.index_rows import IndexRows
from jaxlm_data.rows.lineage import lineage
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.sources import passes_draws_on
from jaxlm_data.rows.span_rows import SpanRows, sides_of
from jaxlm_data.rows.tracing import origins
from jaxlm_data.rows.transform import Transform

# `real_share` decides the order of a blend by tokens, so its sample must never change.
_SAMPLED_ROWS = 1 << 14
_READ_SLOTS, _LEAST_READ_ROWS = 1 << 20, 16


def slots_in_a_row(rows: Rows) -> int | None:
    """Counts every side of `Pairs` or a `Zip`. None says that the columns do not tell."""
    shapes = {name: shape for name, shape in rows.shapes.items() if len(shape) == 1}
    sides = [shape[0] for name, shape in shapes.items() if name.rpartition("_")[2] == "tokens"]
    if sides:
        return sum(sides)
    widths = {shape[0] for shape in shapes.values()}
    return widths.pop() if len(widths) == 1 else None


def required_slots(rows: Rows) -> int:
    if not (slots := slots_in_a_row(rows)):
        raise ValueError(
            f"To count tokens, the rows need a column 'tokens' or one length, but they have "
            f"{rows.shapes}. Rename a column with map, or count steps."
        )
    return slots


def real_share(rows: Rows) -> float | None:
    """Returns the share of slots that is not padding, without reading. None says it is unknown."""
    if has_own_take(rows):
        return None
    is_permutation = isinstance(rows, IndexRows) and rows.is_permutation
    if isinstance(rows, Transform | IndexRows) and (passes_draws_on(rows) or is_permutation):
        return real_share(rows.parent)
    if isinstance(rows, Mixture):
        return _of_mixture(rows)
    if isinstance(rows, SpanRows) and _knows_its_padding(rows):
        padding = rows.padding_share()
        return None if padding is None else 1 - padding
    if (sides := _sampled_spans(rows)) is None:
        return None
    real = sum(int(layout.filled(spans, count).sum()) for layout, spans, count in sides)
    return real / sum(layout.length * count for layout, _, count in sides)


def _knows_its_padding(rows: SpanRows) -> bool:
    return len(rows.layouts) == 1 and type(rows).padding_share is not SpanRows.padding_share


def _of_mixture(mixture: Mixture) -> float | None:
    if mixture.is_staged:
        return None
    total = 0.0
    for source, share in zip(mixture.parents(0), mixture.first_shares, strict=True):
        real = real_share(source.rows) if share else 0.0
        if real is None:
            return None
        total += float(share) * real
    return total


def scored_share(rows: Rows) -> float | None:
    """Estimates the share of slots with a loss. It reads a sample where spans cannot tell."""
    real, sides = real_share(rows), None
    if all(isinstance(part, IndexRows | SpanRows) for part in lineage(rows)):
        sides = _sampled_spans(rows)
    if real and sides and len(sides) == 1 and not sides[0][0].has_stored_mask:
        layout, spans, count = sides[0]
        return real * layout.scored(spans, count) / max(int(layout.filled(spans, count).sum()), 1)
    masks = [name for name in rows.shapes if name.rpartition("_")[2] == "mask"]
    masks = [name for name in masks if name not in ("encoder_mask", "attention_mask")]
    if not masks or not (slots := slots_in_a_row(rows)):
        return None
    some = _sample(rows, max(_READ_SLOTS // slots, _LEAST_READ_ROWS))
    batch = rows.take(some)
    return sum(np.count_nonzero(batch[name]) for name in masks) / (len(some) * slots)


def _sample(rows: Rows, count: int) -> Ints:
    if len(rows) <= count:
        return np.arange(len(rows))
    keys = hashing.row_keys(0, hashing.PADDING, np.zeros(count, np.int64), np.arange(count))
    return hashing.below(keys, len(rows))


def _sampled_spans(rows: Rows) -> list[tuple[Layout, Spans, int]] | None:
    """Returns each side's spans in a sample, with its number of rows, unless some have no spans."""
    some, sides = _sample(rows, _SAMPLED_ROWS), []
    for kind, indices, epochs, *_ in origins(rows, some, np.zeros_like(some)):
        if not isinstance(kind, SpanRows) or kind.stores_padding or has_own_take(kind):
            return None
        sides += [
            (layout, spans, len(indices)) for layout, spans in sides_of(kind, indices, epochs)
        ]
    return sides
