"""From a batch to what a model takes: attention masks, and MaxText's and DPO trainers' columns.

These may run on the host or inside a training step. So each takes its functions from the arrays
that it is given, NumPy's or JAX's, and no shape depends on a value.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxlm_data.checks import integer, mapping, token_id

AnyArray: TypeAlias = Any  # of NumPy or of JAX


def bidirectional_mask(segment_ids: AnyArray) -> AnyArray:
    """Returns an attention mask in which each token sees all of its own segment (document), for
    `jax.nn.dot_product_attention`. It works on NumPy and JAX arrays, and under `jit`.

    Padding sees padding, so that no row of the softmax is empty.

    >>> jd.bidirectional_mask(np.array([[1, 1, 2]])).astype(int)
    array([[[[1, 1, 0],
             [1, 1, 0],
             [0, 0, 1]]]])

    Args:
        segment_ids: That column of a batch, of shape [..., length].

    Returns:
        Booleans of shape [..., 1, length, length], by query and then key. The 1 is for the heads.

    Raises:
        TypeError: `segment_ids` is not an array.
    """
    _require_array("segment_ids", segment_ids)
    queries, keys = _queries_and_keys(segment_ids)
    return queries == keys


def _require_array(name: str, value: object) -> None:
    if not getattr(value, "ndim", 0):
        raise TypeError(
            f"{name} must be a NumPy or JAX array of shape [..., length], but is "
            f"{value!r:.60}. Pass one column of a batch, or np.array({name})."
        )


def _queries_and_keys(values: AnyArray) -> tuple[AnyArray, AnyArray]:
    return values[..., None, :, None], whole_sequences(values)[..., None, None, :]


def whole_sequences(values: AnyArray) -> AnyArray:
    """Undoes an explicit sharding of the last axis, which a mask's keys or a gather can't have."""
    if isinstance(values, np.ndarray):
        return values
    import jax

    sharding = jax.typeof(values).sharding
    if len(sharding.spec) < values.ndim or sharding.spec[-1] is None:
        return values
    mesh = sharding.mesh if isinstance(values, jax.core.Tracer) else values.sharding.mesh
    spec = jax.sharding.PartitionSpec(*sharding.spec[:-1], None)
    return jax.sharding.reshard(values, jax.sharding.NamedSharding(mesh, spec))


def causal_mask(
    segment_ids: AnyArray, positions: AnyArray = None, *, prefix: AnyArray = None
) -> AnyArray:
    """Returns an attention mask in which each token sees itself and the earlier tokens of its own
    segment (document), for `jax.nn.dot_product_attention`. It works on NumPy and JAX arrays, and
    under `jit`.

    Padding sees padding, so that no row of the softmax is empty.

    >>> jd.causal_mask(np.array([[1, 1, 2]])).astype(int)
    array([[[[1, 0, 0],
             [1, 1, 0],
             [0, 0, 1]]]])
    >>> jd.causal_mask(np.array([1, 1, 1]), prefix=np.array([1, 1, 0]))[0].astype(int).tolist()
    [[1, 1, 0], [1, 1, 0], [1, 1, 1]]

    Args:
        segment_ids: That column of a batch, of shape [..., length].
        positions: That column, if the sequence has been reordered, as for context parallelism. It
            then decides which tokens are earlier.
        prefix: For a prefix LM, an array of the same shape that is nonzero at the tokens that see
            each other both ways, within their segment.

    Returns:
        Booleans of shape [..., 1, length, length], by query and then key. The 1 is for the heads.

    Raises:
        TypeError: An argument is not an array.
    """
    _require_array("segment_ids", segment_ids)
    if positions is None:  # in the array's own library, or a triangle would be compiled in whole
        library = np if isinstance(segment_ids, np.ndarray) else segment_ids.__array_namespace__()
        positions = library.arange(segment_ids.shape[-1])
    _require_array("positions", positions)
    queries, keys = _queries_and_keys(positions)
    sees = queries >= keys
    if prefix is not None:
        _require_array("prefix", prefix)
        queries, keys = _queries_and_keys(prefix != 0)
        sees = sees | (queries & keys)
    return bidirectional_mask(segment_ids) & sees


def to_maxtext(batch: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
    """Converts a batch to the six columns that MaxText's train step takes. It works on NumPy and
    JAX arrays, and under `jit`.

    `targets_segmentation` is 0 wherever `mask` is, so that MaxText's loss counts the same tokens.

    >>> row = jd.Packed(jd.Corpus.from_documents([[1, 2, 3], [4, 5]]), 4)[0]
    >>> for name, values in jd.to_maxtext(row).items():
    ...     print(name, values)
    inputs [1 2 4 0]
    targets [2 3 5 0]
    inputs_position [0 1 0 0]
    targets_position [0 1 0 0]
    inputs_segmentation [1 1 2 0]
    targets_segmentation [1 1 2 0]

    Args:
        batch: A batch or a row with `tokens`, `targets`, `mask`, `segment_ids` and `positions`.

    Raises:
        TypeError: `batch` is not a dict.
        ValueError: It lacks one of those columns.
    """
    mapping("batch", batch, "a Loader yields")
    if missing := {"tokens", "targets", "mask", "segment_ids", "positions"} - batch.keys():
        raise ValueError(
            f"MaxText needs the columns {sorted(missing)}. Use Packed, or Windows with "
            "segments=True."
        )
    return {
        "inputs": batch["tokens"],
        "targets": batch["targets"],
        "inputs_position": batch["positions"],
        "targets_position": batch["positions"],
        "inputs_segmentation": batch["segment_ids"],
        "targets_segmentation": batch["segment_ids"] * batch["mask"],
    }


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
    loss. Where `keep="tail"` has cut it at different places, it is the longer of the two. Each mask
    is 1 on real tokens. A row without any loss, such as one that pads a last batch, has masks of 0.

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
    # Tails of one prompt that were cut at different places begin differently, and end alike.
    is_cut = (prompt < xp.minimum(chosen.first_scored, rejected.first_scored)) & (
        (chosen.size == chosen.ids.shape[-1]) | (rejected.size == rejected.ids.shape[-1])
    )
    starts = [xp.where(is_cut, text.first_scored, prompt) for text in texts]
    is_real = (chosen.first_scored < chosen.size) | (rejected.first_scored < rejected.size)

    def part(name: str, text: _Text, places: AnyArray) -> dict[str, AnyArray]:
        mask = (places >= 0) & (places < text.size) & is_real
        ids = xp.where(mask, _gather(text.ids, places), pad_id)
        return {f"{name}_ids": ids, f"{name}_mask": mask.astype("int32")}

    before = xp.arange(-integer("prompt_length", prompt_length, 1), 0)
    after = xp.arange(integer("answer_length", answer_length, 1))
    one, other = (part("prompt", t, at + before) for t, at in zip(texts, starts, strict=True))
    return (
        {name: xp.where(starts[0] >= starts[1], one[name], other[name]) for name in one}
        | part("chosen", chosen, starts[0] + after)
        | part("rejected", rejected, starts[1] + after)
    )


def _text(batch: Mapping[str, AnyArray], side: str) -> _Text:
    ids, is_used = batch[f"{side}_tokens"], batch[f"{side}_segment_ids"] != 0
    xp, is_scored, shift = ids.__array_namespace__(), batch[f"{side}_mask"] != 0, 0
    start = is_used.argmax(-1, keepdims=True)  # past any padding on the left
    places = start + xp.arange(ids.shape[-1])
    if (targets := batch.get(f"{side}_targets")) is None:
        ids = _gather(ids, places)
    else:
        ids, shift = xp.concatenate([_gather(ids, start), _gather(targets, places)], -1), 1
    size = is_used.sum(-1, keepdims=True) + shift
    first_scored = is_scored.argmax(-1, keepdims=True) - start + shift
    return _Text(ids, size, xp.where(is_scored.any(-1, keepdims=True), first_scored, size))


def _gather(values: AnyArray, places: AnyArray) -> AnyArray:
    inside = places.clip(0, values.shape[-1] - 1)
    return values.__array_namespace__().take_along_axis(values, inside, axis=-1)
