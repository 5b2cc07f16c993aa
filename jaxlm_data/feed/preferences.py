"""From pairs of answers to the columns that DPO trainers take. It also works under `jit`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from jaxlm_data.checks import integer, mapping, token_id
from jaxlm_data.feed.model import AnyArray, whole_sequences

_SIDES = ("chosen", "rejected")


class _Text(NamedTuple):
    """One side's documents, unshifted, from slot 0 on. The counts keep a last axis of size 1."""

    ids: AnyArray
    size: AnyArray
    first_scored: AnyArray


def to_dpo(
    batch: Mapping[str, AnyArray], prompt_length: int, answer_length: int, *, pad_id: int = 0
) -> dict[str, AnyArray]:
    """Converts a batch of `Zip(chosen=…, rejected=…)` to the six DPO columns of MaxText and Tunix.
    It works on NumPy and JAX arrays, and under `jit`.

    The columns are `prompt_ids`, `chosen_ids` and `rejected_ids`, and `prompt_mask`, `chosen_mask`
    and `rejected_mask`. The prompt is what both sides begin with, up to the first token that has a
    loss. Each mask is 1 on real tokens. A row without any loss, such as one that pads a last batch,
    has masks of 0.

    >>> good = jd.Corpus.from_documents([[1, 2, 3, 4]], loss_mask=[[0, 0, 1, 1]])
    >>> bad = jd.Corpus.from_documents([[1, 2, 5]], loss_mask=[[0, 0, 1]])
    >>> pairs = jd.Zip(chosen=jd.Examples(good, 4), rejected=jd.Examples(bad, 4))
    >>> columns = jd.to_dpo(pairs[0], prompt_length=3, answer_length=2)
    >>> [columns[f"{name}_ids"].tolist() for name in ("prompt", "chosen", "rejected")]
    [[0, 1, 2], [3, 4], [5, 0]]

    Args:
        batch: A batch or a row of a `Zip` whose sides are `Examples`.
        prompt_length: The length of the prompt's columns. A prompt is truncated and padded on the
            left.
        answer_length: The length of the answers' columns. An answer is truncated and padded on the
            right.
        pad_id: The token id of the padding.

    Raises:
        TypeError: `batch` is not a dict, or a number is not an integer.
        ValueError: The batch lacks the columns of `Examples` on either side, or a length is below
            1.
    """
    mapping("batch", batch, "a Loader yields")
    needed = {f"{side}_{name}" for side in _SIDES for name in ("tokens", "mask", "segment_ids")}
    if missing := needed - batch.keys():
        raise ValueError(
            f"to_dpo needs the columns {sorted(missing)}. Use Zip(chosen=Examples(…), "
            "rejected=Examples(…))."
        )
    xp, pad_id = batch["chosen_tokens"].__array_namespace__(), token_id("pad_id", pad_id)
    used = (needed | {f"{side}_targets" for side in _SIDES}) & batch.keys()
    batch = {name: whole_sequences(batch[name]) for name in used}
    texts = chosen, rejected = [_text(batch, side) for side in _SIDES]
    width = min(text.ids.shape[-1] for text in texts)
    agree = xp.cumprod(chosen.ids[..., :width] == rejected.ids[..., :width], axis=-1)
    shared = agree.sum(-1, keepdims=True)
    prompt = xp.minimum(shared, xp.minimum(chosen.first_scored, rejected.first_scored))
    is_real = (chosen.first_scored < chosen.size) | (rejected.first_scored < rejected.size)

    def part(name: str, text: _Text, places: AnyArray) -> dict[str, AnyArray]:
        mask = (places >= 0) & (places < text.size) & is_real
        ids = xp.where(mask, _gathered(text.ids, places), pad_id)
        return {f"{name}_ids": ids, f"{name}_mask": mask.astype("int32")}

    before = prompt + xp.arange(-integer("prompt_length", prompt_length, 1), 0)
    after = prompt + xp.arange(integer("answer_length", answer_length, 1))
    return (
        part("prompt", chosen, before)
        | part("chosen", chosen, after)
        | part("rejected", rejected, after)
    )


def _text(batch: Mapping[str, AnyArray], side: str) -> _Text:
    ids, is_used = batch[f"{side}_tokens"], batch[f"{side}_segment_ids"] != 0
    xp, is_scored, shift = ids.__array_namespace__(), batch[f"{side}_mask"] != 0, 0
    start = is_used.argmax(-1, keepdims=True)  # past any padding on the left
    places = start + xp.arange(ids.shape[-1])
    if (targets := batch.get(f"{side}_targets")) is None:
        ids = _gathered(ids, places)
    else:
        ids, shift = xp.concatenate([_gathered(ids, start), _gathered(targets, places)], -1), 1
    size = is_used.sum(-1, keepdims=True) + shift
    first_scored = is_scored.argmax(-1, keepdims=True) - start + shift
    return _Text(ids, size, xp.where(is_scored.any(-1, keepdims=True), first_scored, size))


def _gathered(values: AnyArray, places: AnyArray) -> AnyArray:
    inside = places.clip(0, values.shape[-1] - 1)
    return values.__array_namespace__().take_along_axis(values, inside, axis=-1)
