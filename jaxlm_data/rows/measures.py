"""How much some rows hold: their slots, their padding, their loss, and the tokens that they reach.

Token budgets, weights by tokens and `plan` need these figures before training starts, for corpora
far too large to read. So each comes from what a kind already knows, or else from the spans of a
fixed sample of rows. Tokens are read only to estimate the loss under a stored mask or a transform.
"""

from collections.abc import Iterator

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.order import hashing
from jaxlm_data.order.ranges import Ranges, compose_ranges, intersect_ranges
from jaxlm_data.rows.base import Rows, columns_of, has_own_take
from jaxlm_data.rows.columns import Columns, is_encoder, sides_in
from jaxlm_data.rows.holes import Documents
from jaxlm_data.rows.index_rows import IndexRows, Subset
from jaxlm_data.rows.origins import origins, unpadded_spans
from jaxlm_data.rows.span_rows import LeftOut, Reach, SpanRows
from jaxlm_data.rows.transform import Transform
from jaxlm_data.rows.tree import is_mixture, lineage

# `real_share` decides the order of a blend by tokens, so its sample must never change.
_SAMPLED_ROWS = 1 << 14
_READ_SLOTS, _LEAST_READ_ROWS = 1 << 20, 16
_ENOUGH_HITS = 100  # rows of a sample that an exclusion must touch, for its share to be telling


def slots_in_a_row(rows: Rows) -> int | None:
    """Counts every side of `Pairs` or a `Zip`. None says that the columns do not tell."""
    return slots_in(columns_of(rows))


def slots_in(columns: Columns) -> int | None:
    if sides := sides_in(columns):
        return sum(columns[f"{side}tokens"].shape[0] for side in sides)
    widths = {column.shape[0] for column in columns.values() if len(column.shape) == 1}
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
    if (inner := rows._wrapped_rows()) is not None:
        return real_share(inner)
    if isinstance(rows, IndexRows) and rows.is_permutation:
        return real_share(rows.parent)
    if is_mixture(rows):
        return _real_share_of_mixture(rows)
    known = rows._padding_share() if isinstance(rows, SpanRows) and len(rows.layouts) == 1 else None
    if known is not None:
        return 1 - known
    if (sampled := _sample_spans(rows)) is None:
        return None
    real = sum(int(layout.filled(spans, count).sum()) for layout, spans, count in sampled)
    return real / sum(layout.length * count for layout, _, count in sampled)


def _real_share_of_mixture(mixture: Rows) -> float | None:
    if (shares := mixture._steady_shares()) is None:
        return None
    total = 0.0
    for source, share in zip(mixture._parents_at(0), shares, strict=True):
        real = real_share(source.rows) if share else 0.0
        if real is None:
            return None
        total += float(share) * real
    return total


def padding_share(rows: Rows) -> float | None:
    """Returns the share of padding in rows that are spans of a corpus, and None for any others."""
    if not isinstance(rows, SpanRows) or not len(rows):
        return None
    if (known := rows._padding_share()) is not None:
        return known
    return None if (real := real_share(rows)) is None else 1 - real


def scored_share(rows: Rows) -> float | None:
    """Estimates the share of slots that have a loss. It reads a sample where spans cannot tell."""
    real, sampled = real_share(rows), None
    if all(isinstance(part, IndexRows | SpanRows) for part in lineage(rows)):
        sampled = _sample_spans(rows)
    if real and sampled and len(sampled) == 1 and not sampled[0][0].has_stored_mask:
        layout, spans, count = sampled[0]
        return real * layout.scored(spans, count) / max(int(layout.filled(spans, count).sum()), 1)
    sides = [side for side in sides_in(columns_of(rows)) if not is_encoder(side)]
    masks = [f"{side}mask" for side in sides if f"{side}mask" in rows.shapes]
    if not masks:  # a map has given them other names, such as `loss_mask`
        named = (name for name in rows.shapes if name.rpartition("_")[2] == "mask")
        masks = [name for name in named if name not in ("encoder_mask", "attention_mask")]
    if not masks or not (slots := slots_in_a_row(rows)):
        return None
    some = _sample_rows(rows, max(_READ_SLOTS // slots, _LEAST_READ_ROWS))
    batch = rows.take(some)
    return sum(np.count_nonzero(batch[name]) for name in masks) / (len(some) * slots)


def excluded_share(rows: Rows, documents: Documents) -> float:
    """Estimates the share of a source's real slots that excluding some documents would blank.

    A sample of spans allows for all that the rows drop or cut. But it would miss a few documents in
    a large corpus, so those count by their share of the tokens that the rows can reach.
    """
    blanked = real = hits = 0
    for layout, spans, count in _sample_spans(rows) or ():
        inputs = spans.start, spans.start + layout.slots_of(spans)
        met, starts, stops = intersect_ranges(*inputs, *documents.intervals(layout.corpus))
        blanked, hits = blanked + int((stops - starts).sum()), hits + len(met)
        real += int(layout.filled(spans, count).sum())
        real += count if layout.joined else 0  # whose spans hold the last target too
    if real and (len(rows) <= _SAMPLED_ROWS or hits >= _ENOUGH_HITS):
        return blanked / real
    blanked = real = 0
    for corpus, start, stop, _ in reach(rows):
        _, starts, stops = intersect_ranges(
            np.array([start]), np.array([stop]), *documents.intervals(corpus)
        )
        blanked, real = blanked + int((stops - starts).sum()), real + stop - start
    return blanked / max(real, 1)


def _sample_rows(rows: Rows, count: int) -> Ints:
    if len(rows) <= count:
        return np.arange(len(rows))
    keys = hashing.row_keys(0, hashing.PADDING, np.zeros(count, np.int64), np.arange(count))
    return hashing.below(keys, len(rows))


def _sample_spans(rows: Rows) -> list[tuple[Layout, Spans, int]] | None:
    """Returns each layout's spans in a sample, and its count of rows; or None if some have none."""
    some, sampled = _sample_rows(rows, _SAMPLED_ROWS), []
    for origin in origins(rows, some, np.zeros_like(some)):
        if not (by_layout := unpadded_spans(origin)):
            return None
        sampled += [(*each, len(origin.indices)) for each in by_layout]
    return sampled


def distinct_rows(rows: Rows) -> Rows:
    """Returns a source's rows before they are shuffled, repeated or transformed, but with any cut.

    One pass over these is one pass over the source's data.
    """
    while not isinstance(rows, Subset) and (parent := _sole_parent(rows)) is not None:
        rows = parent
    return rows


def kind_of(rows: Rows) -> Rows:
    """Returns the rows that a source's kind made, such as its `Windows` or its `Zip`."""
    while (parent := _sole_parent(rows)) is not None:
        rows = parent
    return rows


def _sole_parent(rows: Rows) -> Rows | None:
    """A transform with a corpus of its own, such as `SpanCorrupted`, is a kind and no wrapper."""
    if isinstance(rows, IndexRows):
        return rows.parent
    if isinstance(rows, Transform) and not hasattr(rows, "corpus"):
        return rows.parent if list(rows.sides) == [""] else None
    return None


def rows_per_pass(rows: Rows) -> float | None:
    """Returns how many of a source's draws go once over its data, or None if that is unknown."""
    if parents := rows._parents_at(0):
        size = rows_per_pass(parents[0].rows)
        return min(size, len(rows)) if size and isinstance(rows, Subset) else size
    size = rows._rows_per_epoch()
    return size and size / (rows._passes_per_epoch if isinstance(rows, SpanRows) else 1)


def tokens_left_out(rows: Rows) -> LeftOut:
    """Counts what a source's kinds drop or truncate. A subset has its share of those."""
    counts = np.zeros(len(LeftOut._fields))
    kept = rows_per_pass(rows) or 0
    for kind in lineage(rows):
        if isinstance(kind, SpanRows):
            share = min(kept / (rows_per_pass(kind) or 1), 1)
            counts += np.multiply(share, kind._tokens_left_out())
    return LeftOut(*map(round, counts.tolist()))


def reach(rows: Rows, ranges: Ranges | None = None) -> Iterator[Reach]:
    """Yields the ranges of corpora that some ranges of rows can read; by default, all the rows."""
    ranges = ((0, len(rows)),) if ranges is None else ranges
    if isinstance(rows, SpanRows):
        yield from rows._tokens_reached(ranges)
    elif isinstance(rows, Subset):
        yield from reach(rows.parent, compose_ranges(rows.ranges, ranges))
    elif isinstance(rows, Transform):
        for side in rows.sides.values():
            yield from reach(side, ranges)
    else:  # these rows may be any of their parents'
        count, parents = sum(stop - start for start, stop in ranges), rows._parents_at(0)
        share = min(count / max(sum(len(parent.rows) for parent in parents), 1), 1)
        for parent in parents:
            for each in reach(parent.rows):
                yield each._replace(tokens=round(share * each.tokens))
