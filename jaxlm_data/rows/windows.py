"""Windows over a corpus: consecutive, or at random starts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm_data.compiled import Ints, count_up_to, jit_brief, jit_inline
from jaxlm_data.errors import integer, one_of, token_ids
from jaxlm_data.lazy import once
from jaxlm_data.order import hashing
from jaxlm_data.rows.base import ENDLESS, call_text
from jaxlm_data.rows.plan import MASK, POSITIONS, SEGMENT_IDS, TARGETS, TOKENS, Plan, Shapes, put
from jaxlm_data.rows.spans import Spans, Streams, put_loss, put_padding, put_text
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.corpus import Corpus

# A frame is the numbers that shape a window: these, then the prefix's and the suffix's ids.
_WIDTH, _POSITIONS, _STRIDE, _OVERLAP, _PAD, _PREFIX, _SUFFIX, _STREAMS = range(8)
_IDS = _STREAMS + 4
_NO_BOUNDS = np.frombuffer(b"", np.int64)


class _Framed(Spans):
    def __init__(
        self,
        corpus: Corpus,
        length: int,
        overlap: int,
        targets: bool,
        segments: bool,
        prefix: Sequence[int],
        suffix: Sequence[int],
        pad_id: int,
    ) -> None:
        super().__init__(corpus, length, targets, pad_id)
        self._overlap, self._segments = integer("overlap", overlap), bool(segments)
        self._prefix, self._suffix = token_ids("prefix", prefix), token_ids("suffix", suffix)
        self._stride = self._width - len(self._prefix) - len(self._suffix) - self._overlap
        self._positions = max(0, len(corpus) - self._shift)
        if self._stride < 1:
            raise ValueError(
                f"length {length} must be more than overlap {overlap} plus the "
                f"{len(self._prefix + self._suffix)} ids of prefix and suffix. Lower the overlap."
            )

    @once
    def shapes(self) -> Shapes:
        return self._columns(*("segment_ids", "positions") * self._segments)

    @once
    def _frame(self) -> tuple[Ints, Ints]:
        sizes = [self._width, self._positions, self._stride, self._overlap, self._pad]
        ids = [*self._prefix, *self._suffix]
        frame = np.array([*sizes, len(self._prefix), len(self._suffix), *self._streams, *ids])
        return frame, self._corpus._bounds if self._segments else _NO_BOUNDS

    def _options(self) -> dict[str, Any]:
        return {
            "length": self._width,
            "overlap": self._overlap,
            "targets": self._targets,
            "segments": self._segments,
            "prefix": list(self._prefix),
            "suffix": list(self._suffix),
            "pad_id": self._pad,
        }


class Windows(_Framed):
    """Consecutive windows, whose masks cover each position of the corpus exactly once.

    Args:
        corpus: The tokens.
        length: Slots in a row, with prefix and suffix.
        overlap: Tokens of context from the window before, with `mask` 0.
        targets: Whether to give a `targets` column: the next tokens, or the corpus's labels.
        remainder: "pad" or "drop" a last row that is not full.
        segments: Adds `segment_ids` and `positions`, and masks targets in the next document.
        prefix: Ids to put before each window, with `mask` 0.
        suffix: Ids to put after it, likewise.
        pad_id: What fills the unused slots.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        *,
        overlap: int = 0,
        targets: bool = True,
        remainder: str = "pad",
        segments: bool = False,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        pad_id: int = 0,
    ) -> None:
        super().__init__(corpus, length, overlap, targets, segments, prefix, suffix, pad_id)
        self._remainder = one_of("remainder", remainder, "pad", "drop")

    def __len__(self) -> int:
        return (self._positions + (self._stride - 1) * (self._remainder == "pad")) // self._stride

    def __repr__(self) -> str:
        return call_text("Windows", self._corpus, **self._options(), remainder=self._remainder)

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        frame, bounds = self._frame
        plan.add_ops(self, epochs, _window_ops(frame, bounds, indices, self._stride, slots))

    def _settings(self, n: int) -> dict[str, Any]:
        # `remainder` only decides the number of rows, which is described where it matters.
        data = self._corpus._describe(self._segments)
        return {"kind": "Windows", **self._options(), "data": data}


class RandomWindows(_Framed):
    """Endless windows, each at a uniformly drawn start. The arguments are those of `Windows`."""

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        *,
        seed: int,
        overlap: int = 0,
        targets: bool = True,
        segments: bool = False,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        pad_id: int = 0,
    ) -> None:
        super().__init__(corpus, length, overlap, targets, segments, prefix, suffix, pad_id)
        self._seed = integer("seed", seed)
        if self._positions < self._stride:
            raise ValueError(
                f"RandomWindows of length {length} need {self._stride + self._shift} tokens, but "
                f"{corpus!r} has fewer. Lower the length, or use Windows, which pads."
            )
        self._scattered()

    def __len__(self) -> int:
        return ENDLESS

    def __repr__(self) -> str:
        return call_text("RandomWindows", self._corpus, **self._options(), seed=self._seed)

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        choices = self._positions - self._stride + 1
        starts = hashing.uniform(self._seed, hashing.WINDOW, epochs, indices, choices)
        frame, bounds = self._frame
        plan.add_ops(self, epochs, _window_ops(frame, bounds, starts, 1, slots))

    def _settings(self, n: int) -> dict[str, Any]:
        data = self._corpus._describe(self._segments)
        return {"kind": "RandomWindows", **self._options(), "seed": self._seed, "data": data}


@jit_inline
def _put_ids(
    ops: Ints, n: int, frame: Ints, streams: Streams, at: int, first: int, count: int
) -> int:
    """Puts a prefix or a suffix."""
    for i in range(count):
        n = put(ops, n, TOKENS, at + i, 1, t.FILL, frame[_IDS + first + i])
    n = put(ops, n, TARGETS, at, count if streams[1] else 0, t.FILL, frame[_PAD])
    return put(ops, n, MASK, at, count, t.FILL, 0)


@jit_inline
def _shown(frame: Ints, start: int) -> tuple[int, int]:
    return max(0, start - frame[_OVERLAP]), min(frame[_POSITIONS], start + frame[_STRIDE])


@jit_brief
def _window_ops(frame: Ints, bounds: Ints, starts: Ints, scale: int, slots: Ints) -> Ints:
    width, prefix, suffix = frame[_WIDTH], frame[_PREFIX], frame[_SUFFIX]
    streams = frame[_STREAMS], frame[_STREAMS + 1], frame[_STREAMS + 2], frame[_STREAMS + 3]
    firsts, room = np.empty(len(starts), np.int64), 0
    for i in range(len(starts)):
        low, high = _shown(frame, starts[i] * scale)
        room += 4 + (prefix + suffix + 4 if prefix + suffix else 0)
        room += 5 if prefix + high - low + suffix < width else 0
        if len(bounds):
            firsts[i] = last = count_up_to(bounds, len(bounds), 1, low)
            while bounds[last] < high:
                last += 1
            room += 4 * (last - firsts[i] + 1)
    ops, n = np.empty((room, t.OP_WIDTH), np.int64), 0
    for i in range(len(starts)):
        row, start = slots[i] * width, starts[i] * scale
        low, high = _shown(frame, start)
        origin = row + prefix - low  # position p lies at origin + p
        end = origin + high + suffix
        n = put_text(ops, n, streams, origin + low, high - low, low)
        n = put(ops, n, MASK, origin + low, start - low, t.FILL, 0)
        if prefix + suffix:
            n = _put_ids(ops, n, frame, streams, row, 0, prefix)
            n = _put_ids(ops, n, frame, streams, origin + high, prefix, suffix)
        last_column = POSITIONS if len(bounds) else MASK
        n = put_padding(ops, n, streams, end, row + width - end, frame[_PAD], last_column)
        if not len(bounds):
            n = put_loss(ops, n, streams, origin + start, high - start, start)
            continue
        at, segment, b = low, 0, firsts[i]
        while at < high:
            while bounds[b] <= at:
                b += 1
            stop, segment = min(high, bounds[b]), segment + 1
            left = row if at == low else origin + at
            right = end if stop == high else origin + stop
            n = put(ops, n, SEGMENT_IDS, left, right - left, t.FILL, segment)
            n = put(ops, n, POSITIONS, left, right - left, t.UP, 0)
            scored = max(at, start)
            crosses = 1 if streams[3] and stop == bounds[b] and stop > scored else 0
            n = put_loss(ops, n, streams, origin + scored, stop - crosses - scored, scored)
            n = put(ops, n, MASK, origin + stop - 1, crosses, t.FILL, 0)
            at = stop
    return ops[:n]
