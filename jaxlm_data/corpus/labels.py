"""Labels as other tools store them: negative where unscored, and often the tokens over again."""

import warnings
from collections.abc import Mapping

import numpy as np

from jaxlm_data.arrays import Array, Int32s, Ints
from jaxlm_data.corpus.column import Column, Stream
from jaxlm_data.corpus.gather import read

_SPANS, _SPAN = 16, 1024


def unscore_negative(targets: Array, mask: Array, rows: Ints) -> None:
    """Clears the mask of some rows wherever the target is negative, such as -100."""
    mine = targets if len(rows) == len(targets) else targets[rows]
    if mine.min(initial=0) < 0:
        mask[rows] *= targets[rows] >= 0


def check(where: str, columns: Mapping[str, Column]) -> None:
    """Warns if a corpus has labels that repeat its tokens."""
    if "labels" in columns and (size := columns["labels"].size):
        starts = np.arange(0, size, max(_SPAN, size // _SPANS))
        streams = (Stream(columns[name], ((0, size),)) for name in ("tokens", "labels"))
        tokens, labels = (read(s, starts, np.minimum(starts + _SPAN, size)) for s in streams)
        warn_if_repeated(where, tokens, labels)


def warn_if_repeated(where: str, tokens: Int32s, labels: Int32s) -> None:
    """Takes a sample of both. A run of one id proves nothing, since it is its own next token."""
    kept = labels >= 0
    if np.array_equal(tokens[kept], labels[kept]) and len(np.unique(labels[kept])) > 1:
        warnings.warn(
            f"The labels of {where} repeat its tokens, as Hugging Face's do. Labels are not "
            "shifted here, so a model would learn to copy its input. For next-token targets, make "
            "a corpus without labels, and with loss_mask = (labels != -100).",
            stacklevel=4,
        )
