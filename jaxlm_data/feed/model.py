"""From a batch to what a model takes. These work on NumPy and JAX arrays, and under `jit`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxlm_data.checks import mapping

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
    queries, keys = _crossed(positions)
    sees = queries >= keys
    if prefix is not None:
        _require_array("prefix", prefix)
        queries, keys = _crossed(prefix != 0)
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
