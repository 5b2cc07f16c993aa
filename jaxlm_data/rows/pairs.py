"""`Pairs`: an encoder's input and a decoder's target, from two corpora."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm_data import cache
from jaxlm_data.compiled import Ints
from jaxlm_data.errors import integer, one_of, token_id, token_ids
from jaxlm_data.lazy import once
from jaxlm_data.rows.base import Rows, call_text
from jaxlm_data.rows.plan import Plan, Shapes, stack_ops
from jaxlm_data.rows.spans import LONGEST, checked_corpus, places_in, warn_of_chunks
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.corpus import Corpus

Run = tuple[Any, Any, Any]  # count, what and value, as in an op


class Pairs(Rows):
    """Row i holds document i of `inputs` for the encoder and of `targets` for the decoder.

    The decoder's text is its prefix, document and suffix. `tokens` is that text but for its last
    id, `targets` is that text but for its first, and `mask` is 1 where the target is in the
    document or the suffix. Truncation shortens only the documents.

    Args:
        inputs: The encoder's documents.
        targets: The decoder's, just as many. A long one keeps its head.
        input_length: Slots on the encoder side, with prefix and suffix.
        target_length: Slots on the decoder side.
        keep: Whether a long input keeps its "head" or its "tail".
        input_prefix: Ids before the input.
        input_suffix: Ids after it.
        target_prefix: Ids before the target. Give a start id, or its first token is not predicted.
        target_suffix: Ids after it.
        pad_id: What fills the unused slots.
    """

    def __init__(
        self,
        inputs: Corpus,
        targets: Corpus,
        input_length: int,
        target_length: int,
        *,
        keep: str = "head",
        input_prefix: Sequence[int] = (),
        input_suffix: Sequence[int] = (),
        target_prefix: Sequence[int] = (),
        target_suffix: Sequence[int] = (),
        pad_id: int = 0,
    ) -> None:
        self._corpora = checked_corpus("inputs", inputs), checked_corpus("targets", targets)
        self._options: dict[str, Any] = {
            "input_length": integer("input_length", input_length, 1, LONGEST),
            "target_length": integer("target_length", target_length, 1, LONGEST),
            "keep": one_of("keep", keep, "head", "tail"),
            "input_prefix": list(token_ids("input_prefix", input_prefix)),
            "input_suffix": list(token_ids("input_suffix", input_suffix)),
            "target_prefix": list(token_ids("target_prefix", target_prefix)),
            "target_suffix": list(token_ids("target_suffix", target_suffix)),
            "pad_id": token_id("pad_id", pad_id),
        }
        for side, corpus in zip(("input", "target"), self._corpora, strict=True):
            corpus._need_documents("Pairs")
            if self._room(side) < 1:
                raise ValueError(f"{side}_length leaves no room beside its prefix and suffix.")
        if inputs.num_documents != targets.num_documents:
            raise ValueError(
                f"Pairs needs as many inputs as targets, but there are {inputs.num_documents} and "
                f"{targets.num_documents} documents. Prepare both from the same records."
            )
        self._length = len(inputs._bounds) - 1

    def _room(self, side: str) -> int:
        length, prefix, suffix = (
            self._options[f"{side}_{n}"] for n in ("length", "prefix", "suffix")
        )
        return length + (side == "target") - len(prefix) - len(suffix)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return call_text("Pairs", *self._corpora, **self._options)

    @once
    def shapes(self) -> Shapes:
        decoder = ("tokens", "targets", "mask", "segment_ids", "positions")
        encoder = ("encoder_tokens", "encoder_mask", "encoder_segment_ids")
        shapes = dict.fromkeys(decoder, (self._options["target_length"],))
        return shapes | dict.fromkeys(encoder, (self._options["input_length"],))

    def _text(self, side: str, corpus: Corpus, indices: Ints) -> tuple[list[Run], Run, list[Run]]:
        starts, stops = corpus._bounds[indices], corpus._bounds[indices + 1]
        count = np.minimum(stops - starts, self._room(side))
        if side == "input" and self._options["keep"] == "tail":
            starts = stops - count
        prefix, suffix = (self._options[f"{side}_{end}"] for end in ("prefix", "suffix"))
        body = count, corpus._streams["tokens"].address, starts
        return [(1, t.FILL, i) for i in prefix], body, [(1, t.FILL, i) for i in suffix]

    def _plan(self, plan: Plan, indices: Ints, epochs: Ints, slots: Ints) -> None:
        kinds: list[Any] = []

        def lay(column: str, runs: list[Run], used: Ints, skip: int = 0) -> None:
            """Fills a column with `used` slots of the joined runs, from `skip` on, and pads it."""
            (width,), number, at = self.shapes[column], plan.number(column), -skip
            for count, what, value in runs:
                low, high = np.clip(at, 0, used), np.clip(at + count, 0, used)
                start = value + (low - at) * (what > t.FILL)
                kinds.append((number, slots * width + low, high - low, what, start))
                at = at + count
            pad = self._options["pad_id"] if column.endswith(("tokens", "targets")) else 0
            kinds.append((number, slots * width + used, width - used, t.PAD, pad))

        prefix, body, suffix = self._text("input", self._corpora[0], indices)
        used = len(prefix) + body[0] + len(suffix)
        lay("encoder_tokens", [*prefix, body, *suffix], used)
        marks = [(len(prefix), t.FILL, 0), (body[0], t.FILL, 1), (len(suffix), t.FILL, 0)]
        lay("encoder_mask", marks, used)
        lay("encoder_segment_ids", [(used, t.FILL, 1)], used)

        prefix, body, suffix = self._text("target", self._corpora[1], indices)
        used = np.maximum(len(prefix) + body[0] + len(suffix) - 1, 0)
        lay("tokens", [*prefix, body, *suffix], used)
        lay("targets", [*prefix, body, *suffix], used, skip=1)
        loss = self._corpora[1]._streams.get("loss_mask")
        scored = (body[0], loss.address, body[2]) if loss else (body[0], t.FILL, 1)
        lay("mask", [(len(prefix), t.FILL, 0), scored, (len(suffix), t.FILL, 1)], used, skip=1)
        lay("segment_ids", [(used, t.FILL, 1)], used)
        lay("positions", [(used, t.UP, 0)], used)
        plan.add_ops(self, epochs, stack_ops(*kinds))

    def _places(self, stream: int, start: int, stop: int) -> list[tuple[str, int, int]]:
        first, second = (places_in(corpus, stream, start, stop) for corpus in self._corpora)
        return first or second

    def _holders(self) -> list[Any]:
        return list(self._corpora)

    def _scattered(self) -> None:
        warn_of_chunks(self._corpora[0]._store.columns["tokens"], self._options["input_length"])

    def _settings(self, n: int) -> dict[str, Any]:
        some = np.arange(65) * len(self) // 64  # empty documents leave no other mark
        inputs, targets = (
            corpus._describe(True) | {"alignment": cache.digest(corpus._bounds[some].tolist())}
            for corpus in self._corpora
        )
        data = {"inputs": inputs, "targets": targets}
        return {"kind": "Pairs", **self._options, "rows": len(self), "data": data}
