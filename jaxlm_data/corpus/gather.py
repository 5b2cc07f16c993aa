"""Fills outputs from streams. The core does all that lies plainly in local files, in one call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import Int32s, Ints
from jaxlm_data.corpus import pieces
from jaxlm_data.corpus.column import Column, Stream


class CoreLayout(NamedTuple):
    """How spans become columns. `Placing` in core/core.h describes the fields."""

    tokens: "core.Stream"
    targets: "core.Stream | None"
    loss: "core.Stream | None"
    bounds: Ints | None
    prefix: Int32s | None
    suffix: Int32s | None
    length: int
    pad: int
    shift: int
    joined: bool
    pads_left: bool = False


# A layout; the output of each of its columns; the rows to fill; and the fields of `Spans`.
Request = tuple[CoreLayout, Ints, Ints, Ints | None, Ints, Ints, Ints | None]


class BadSpans(ValueError):
    """The spans of request `number` leave their corpus, or do not fit their rows."""

    def __init__(self, number: int) -> None:
        super().__init__("A span lies outside its corpus.")
        self.number = number


def gather(outputs: list[Int32s], requests: Sequence[Request]) -> None:
    status, detail, table = core.gather(outputs, tuple(requests))
    tries: dict[str, int] = {}
    while status:
        if status == core.BAD_SPAN:
            raise BadSpans(detail)
        failed = np.frombuffer(table, pieces.PIECE)
        (part,) = pieces.parts_of(failed)
        if status == core.BAD_VALUE:
            raise pieces.bad_value(Column.by_number[int(failed["column"][0])], part)
        pieces.recover(part, status, detail, tries)
        status, detail, table = core.gather(outputs, tuple(requests))
    if table:
        pieces.finish(outputs, np.frombuffer(table, pieces.PIECE))


def read(stream: Stream, starts: Ints, stops: Ints) -> Int32s:
    """Returns spans of a stream, joined."""
    out = np.empty((stops - starts).sum(), np.int32)
    if len(out):
        layout = CoreLayout(stream.handle, None, None, None, None, None, len(out), 0, 0, False)
        only_tokens, one_row = np.array([0, -1, -1, -1, -1, -1]), np.array([0])
        counts = np.array([len(starts)])
        gather([out], [(layout, only_tokens, one_row, counts, starts, stops, None)])
    return out
