"""From a batch to what a model takes. These work on NumPy and JAX arrays, and under `jit`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxlm_data.checks import mapping

AnyArray: TypeAlias = Any  # of NumPy or of JAX


def bidirectional_mask(segment_ids: AnyArray) -> AnyArray:
    """Returns [..., 1, length, length] booleans for `jax.nn.dot_product_attention`.

    A token sees its own segment. Padding sees padding, so that no row of the softmax is empty.
    """
    _require_array("segment_ids", segment_ids)
    queries, keys = _crossed(segment_ids)
    return queries == keys


def _require_array(name: str, value: object) -> None:
    if not getattr(value, "ndim", 0):
        raise TypeError(
            f"{name} must be a NumPy or JAX array of shape [..., length], but is "
            f"{value!r:.60}. Pass one column of a batch, or np.array({name})."
        )


def _crossed(values: AnyArray) -> tuple[AnyArray, AnyArray]:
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
    """As `bidirectional_mask`, but a token sees only itself and those before it.

    >>> jd.causal_mask(np.array([1, 1, 1]), prefix=np.array([1, 1, 0]))[0].astype(int).tolist()
    [[1, 1, 0], [1, 1, 0], [1, 1, 1]]

    Args:
        segment_ids: [..., length].
        positions: Says which tokens come before, where the slots have been reordered.
        prefix: Is not 0 at the slots that see each other both ways, within their segment.
    """
    _require_array("segment_ids", segment_ids)
    if positions is None:  # in the array's own library, or a triangle would be compiled in whole
        library = np if isinstance(segment_ids, np.ndarray) else segment_ids.__array_namespace__()
        positions = library.arange(segment_ids.shape[-1])
    _require_array("positions", positions)
    queries, keys = _crossed(positions)
    sees = queries >= keys
    if prefix is not None:
        _require_array("prefix", prefix)
        queries, keys = _crossed(prefix != 0)
        sees = sees | (queries & keys)
    return bidirectional_mask(segment_ids) & sees


def to_maxtext(batch: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
    """Returns the six columns of MaxText's train step, whose loss counts where `mask` is 1."""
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
