"""Labels as other tools store them: negative where unscored, and often the tokens over again.

Our labels are targets as they stand. Hugging Face's repeat the tokens, and its models shift them,
so such labels only say which tokens are scored, and become a loss mask.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Int32s, Ints
from jaxlm_data.corpus.gather import StoredColumn, Stream, read, read_range

_SPANS, _SPAN = 16, 1024  # the sample that is tried before a full scan
_STRETCH = 1 << 22  # tokens that a scan reads at a time


def unscore_negative(targets: Array, mask: Array, rows: Ints) -> None:
    """Clears the mask of some rows wherever the target is negative, such as -100."""
    mine = targets if len(rows) == len(targets) else targets[rows]
    if mine.min(initial=0) < 0:
        mask[rows] *= targets[rows] >= 0


def differ_from_tokens(tokens: Int32s, labels: Int32s) -> bool:
    """Whether some label that is scored differs from its token."""
    return bool(((labels >= 0) & (labels != tokens)).any())


def repeat_tokens(stretches: Iterable[tuple[Int32s, Int32s]]) -> bool:
    """Whether all scored labels repeat their tokens, in stretches of (tokens, labels).

    At least one must also differ from the next token: in a run of one id, shifted labels would
    look the same.
    """
    is_shown = False
    for tokens, labels in stretches:
        if differ_from_tokens(tokens, labels):
            return False
        is_shown = is_shown or bool(((labels >= 0) & (tokens != np.roll(tokens, -1))).any())
    return is_shown


def as_loss_mask(
    columns: dict[str, StoredColumn],
    unread: Iterable[tuple[int, int]],
    key: dict[str, Any],
    folder: cache.Folder,
) -> dict[str, StoredColumn]:
    """Returns a store's columns, with a loss mask in place of labels that repeat the tokens.

    Args:
        unread: The ranges of missing shards, which the sample leaves out.
    """
    size = columns["tokens"].size
    if "labels" not in columns or not size:
        return columns
    streams = {name: Stream(column) for name, column in columns.items()}
    starts = np.arange(0, size, max(_SPAN, size // _SPANS))
    stops = np.minimum(starts + _SPAN, size)
    for first, last in unread:
        starts = np.r_[np.minimum(starts, first), np.maximum(starts, last)]
        stops = np.r_[np.minimum(stops, first), np.maximum(stops, last)]
        starts, stops = starts[starts < stops], stops[starts < stops]
    if differ_from_tokens(
        read(streams["tokens"], starts, stops), read(streams["labels"], starts, stops)
    ):
        return columns

    def stretches(name: str) -> Iterator[Int32s]:
        for start in range(0, size, _STRETCH):
            yield read_range(streams[name], start, min(start + _STRETCH, size))

    def build() -> cache.Pieces:
        yield "mask", np.empty(0, np.uint8)
        if repeat_tokens(zip(stretches("tokens"), stretches("labels"), strict=True)):
            masks = stretches("loss_mask")
            for labels in stretches("labels"):
                scored = (labels >= 0) & (next(masks) if "loss_mask" in columns else 1)
                yield "mask", scored.astype(np.uint8)

    mask = cache.cached(key, build, folder, optional="listing" not in key)["mask"]
    if not len(mask):
        return columns
    return {"tokens": columns["tokens"], "loss_mask": StoredColumn.in_memory(mask, "loss_mask")}
