"""From a batch to what a model takes. These work on NumPy and JAX arrays, and under `jit`."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def bidirectional_mask(segment_ids: Any) -> Any:
    """Returns [..., 1, length, length] booleans for `jax.nn.dot_product_attention`.

    A token sees its own segment. Padding sees padding, so that no row of the softmax is empty.
    """
    return segment_ids[..., None, :, None] == segment_ids[..., None, None, :]


def causal_mask(segment_ids: Any) -> Any:
    """As `bidirectional_mask`, but a token sees only itself and those before it."""
    places = np.arange(segment_ids.shape[-1])
    if not isinstance(segment_ids, np.ndarray):  # a NumPy triangle would be compiled in whole
        places = segment_ids.__array_namespace__().asarray(places)
    return bidirectional_mask(segment_ids) & (places[:, None] >= places[None, :])


def to_maxtext(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the six columns of MaxText's train step, whose loss counts where `mask` is 1."""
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
