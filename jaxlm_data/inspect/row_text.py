"""One row's tokens as text, with marks for what is not scored."""

import itertools
import re
from collections.abc import Iterator, Mapping

import numpy as np

from jaxlm_data.arrays import Array, Batch, Ints
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.feed.tracing import Served
from jaxlm_data.rows.origins import Origin
from jaxlm_data.rows.span_rows import SpanRows, sides_of
from jaxlm_data.terminal import harmless, inert
from jaxlm_data.text.base import BaseTokenizer

_EXCLUDED = -1  # in place of a segment's number


def sides_in(row: Batch) -> list[str]:
    """Returns the prefix of each column of tokens, such as "encoder_". A plain one comes last."""
    names = [name for name in row if re.fullmatch("(.+_)?tokens", name) and row[name].ndim == 1]
    return sorted((name.removesuffix("tokens") for name in names), key=lambda side: not side)


def row_lines(
    row: Batch, unblanked: Batch, served: Served, tokenizers: Mapping[str, BaseTokenizer | None]
) -> Iterator[str]:
    sides = sides_in(row)
    is_zip = len(served.origins) == len(sides)
    for number, side in enumerate(sides):
        tokens = unblanked[f"{side}tokens"]
        segments = unblanked.get(f"{side}segment_ids")
        mask = row.get(f"{side}mask", np.ones_like(tokens))
        if segments is None:
            origin = served.origins[number if is_zip else 0]
            segments = _segments(tokens, unblanked.get(f"{side}mask", mask), origin, served.slots)
        segments = np.where(_blanked(row, unblanked, side), _EXCLUDED, segments)
        if side or "encoder_tokens" in row:
            yield f"  {inert(side.removesuffix('_')) or 'decoder'}:"
        for line in "".join(_marked(tokens, mask, segments, tokenizers[side])).split("\n"):
            yield f"  | {line}"


def _blanked(row: Batch, unblanked: Batch, side: str) -> Array:
    """A token that equals the padding's id shows only by its other columns."""
    tokens = row[f"{side}tokens"]
    differs = tokens != unblanked[f"{side}tokens"]
    is_padding = np.isin(tokens, tokens[differs][:1])
    for name in (f"{side}mask", f"{side}segment_ids"):
        if name in row:
            differs |= is_padding & (row[name] != unblanked[name])
    return differs


def _segments(tokens: Array, mask: Array, origin: Origin, slots: range) -> Ints:
    """Works out the documents and the padding of a row that has no `segment_ids`."""
    kind, first = origin.rows, 0
    begins = np.zeros(len(tokens), np.int64)
    filled = int(np.flatnonzero(mask).max(initial=-1)) + 1
    if isinstance(kind, SpanRows) and not kind.stores_padding:
        layout, spans = sides_of(kind, origin.indices, origin.epochs)[-1]
        corpus, used = layout.corpus, layout.used(spans)
        first, filled = used.start - slots.start, used.stop - slots.start
        if corpus.has_stored_ends:
            places = np.fromiter(_document_starts(layout, spans), np.int64) - slots.start
            begins[places[(places >= 0) & (places < len(begins))]] = 1
        else:
            begins[corpus.markers.ends_in(tokens)] = 1
    places = np.arange(len(tokens))
    return (1 + np.cumsum(begins)) * ((first <= places) & (places < filled))


def _document_starts(layout: Layout, spans: Spans) -> Iterator[int]:
    """Yields the slots at which a row goes on to another document, within a span or between two."""
    bounds, before = layout.corpus.bounds, None
    for slot, start, stop in layout.shown(spans, range(layout.length)):
        first, last = bounds.searchsorted([start + 1, stop - layout.shift]).tolist()
        if before is not None and (first != before or start == bounds[first - 1]):
            yield slot
        yield from (bounds[first:last] - start + slot).tolist()
        before = last


def _marked(
    tokens: Array, mask: Array, segments: Array, tokenizer: BaseTokenizer | None
) -> Iterator[str]:
    scored = mask != 0
    # A document's last token has no loss, as its target is the next document's. It is no context.
    lasts = np.flatnonzero(np.diff(segments[segments != 0]))
    lasts = lasts[lasts > 0]
    scored[lasts] |= scored[lasts - 1]
    keys = zip(segments.tolist(), (scored & (segments > 0)).tolist(), strict=True)
    at, before = 0, 0
    for (segment, counts), run in itertools.groupby(keys):
        ids = tokens[at : at + len(list(run))].tolist()
        if not segment:
            yield f"⟦padding: {len(ids)}⟧"
        elif segment == _EXCLUDED:
            yield f"⟦excluded: {len(ids)}⟧"
        else:
            if before not in (0, _EXCLUDED, segment):
                yield "\n⟦next document⟧\n"
            text = harmless(tokenizer.decode(ids)) if tokenizer else f" {' '.join(map(str, ids))} "
            yield text if counts else f"⟦context⟧{text}⟦/context⟧"
        at, before = at + len(ids), segment
