"""From a JAX sharding to the rows that this process reads, and from those to global arrays.

A process's rows are whichever its devices hold. They need not be contiguous, and two processes may
share some, so slicing the batch by process index would be silently wrong on many meshes.
"""

import math
import os
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxlm_data.arrays import NO_INTS, Array, Batch, Ints
from jaxlm_data.feed.schedule import Schedule, Share
from jaxlm_data.rows.base import columns_of


class _Held(NamedTuple):
    """The rows of a global batch that this process's devices hold."""

    leading: tuple[int, ...]  # the batch's axes of rows
    numbers: Ints
    own_slices: list[dict[int | None, slice]]  # for each axis, by where a device's part starts


class Placement:
    """Says which rows of each batch a process reads, and puts them on that process's devices.

    Attributes:
        schedule: The one that was given, with the filler rows that `pad` adds.
    """

    def __init__(self, schedule: Schedule, sharding: Sharding | PartitionSpec, pad: bool) -> None:
        if isinstance(sharding, PartitionSpec):
            sharding = NamedSharding(_current_mesh(), sharding)
        if not (isinstance(sharding, NamedSharding) or _is_on_one_device(sharding)):
            raise TypeError(
                "sharding must be a PartitionSpec, NamedSharding or one device's sharding, such as "
                f"NamedSharding(mesh, P('data')), but is {sharding!r}."
            )
        if schedule.hosts > 1:
            raise ValueError("A sharding picks each host's rows itself. Leave out .shard().")
        self.sharding, self._process = sharding, os.getpid()
        ways = self._check_divides(schedule, pad)
        self.schedule = schedule.with_shards(Share(0, 1, ways if pad else 1))
        self._held: dict[tuple[int, ...], _Held] = {}

    def _check_divides(self, schedule: Schedule, pad: bool) -> int:
        """Returns into how many parts the sharding divides the rows."""
        if not isinstance(self.sharding, NamedSharding):
            return 1
        mesh, spec = self.sharding.mesh, self.sharding.spec
        ways = [math.prod(mesh.shape[name] for name in jax.tree.leaves(axis)) for axis in spec]
        ways += [1, 1]
        cause, micro = f"{spec} on the mesh {dict(mesh.shape)}", schedule.microbatches
        if micro and micro % ways[0]:
            raise ValueError(
                f"The first axis counts {micro} microbatches, which {cause} cannot divide. To "
                "shard the rows of each, use P(None, 'data')."
            )
        rows, *inner = ways[1:] if micro else ways
        if not pad:
            schedule.check_sizes(rows * (micro or 1), cause, "Loader(…, pad=True)")
        for step in schedule.shape_changes() if math.prod(inner) > 1 else ():
            for name, shape in (each for row in schedule.row_shapes(step) for each in row.items()):
                for length, parts in zip(shape, inner, strict=False):
                    if length % parts:
                        raise ValueError(
                            f"The length {length} of {name!r} does not divide into {parts} equal "
                            f"parts, as {cause} needs. Use a multiple of {parts}."
                        )
        return rows

    def _for_rank(self, rank: int) -> Sharding:
        """The sharding of a column with fewer axes, such as one with a value a row."""
        if isinstance(self.sharding, NamedSharding) and len(self.sharding.spec) > rank:
            spec = PartitionSpec(*self.sharding.spec[:rank])
            return NamedSharding(self.sharding.mesh, spec, memory_kind=self.sharding.memory_kind)
        return self.sharding

    def _held_at(self, step: int) -> _Held:
        if (shape := self.schedule.leading_shape(step)) not in self._held:
            numbers = self.schedule.row_numbers(step)
            indices = self._for_rank(numbers.ndim).addressable_devices_indices_map(numbers.shape)
            held, own_slices = [], []
            for axis, size in enumerate(numbers.shape):
                cuts = (index[axis] for index in indices.values() if index)
                parts = {cut.start: range(size)[cut] for cut in cuts}
                held.append(np.unique(np.concatenate([NO_INTS, *parts.values()])))
                firsts = held[-1].searchsorted([part.start for part in parts.values()]).tolist()
                own = zip(parts.items(), firsts, strict=True)
                own_slices.append({start: slice(at, at + len(part)) for (start, part), at in own})
            self._held[shape] = _Held(numbers.shape, numbers[np.ix_(*held)], own_slices)
        return self._held[shape]

    def row_numbers(self, step: int) -> Ints:
        """This process's rows of a step's global batch. Without a device, it has none."""
        return self._held_at(step).numbers

    def refuse_fork(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"This Loader was made with a sharding in process {self._process}, and JAX does "
                "not survive a fork. In the child, use Loader(batches), which gives NumPy arrays."
            )

    def put(self, step: int, batch: Batch) -> dict[str, jax.Array]:
        """Returns global arrays, given this process's rows of a step."""
        leading, _, own_slices = self._held_at(step)

        def to_devices(values: Array) -> jax.Array:
            def part(index: Any) -> Array:
                rows = [own[cut.start] for own, cut in zip(own_slices, index, strict=False)]
                return values[(*rows, *index[len(leading) :])]

            shape = (*leading, *values.shape[len(leading) :])
            return jax.make_array_from_callback(shape, self._for_rank(len(shape)), part)

        with jax.transfer_guard_host_to_device("allow"):  # the caller asked for this transfer
            return {name: to_devices(values) for name, values in batch.items()}

    def without_shards(self, step: int) -> dict[str, jax.Array]:
        """Returns a step's global arrays, as a process that has no device in them sees them."""
        leading, schedule = self._held_at(step).leading, self.schedule
        shapes = schedule.row_shapes(step)[0]
        if schedule.buckets:
            shapes = schedule.buckets.shapes[schedule.bucket_lengths(range(step, step + 1))[0]]
        batch: dict[str, jax.Array] = {}
        for name, column in columns_of(schedule.rows).items():
            shape = (*leading, *shapes[name])
            sharding = self._for_rank(len(shape))
            batch[name] = jax.make_array_from_single_device_arrays(
                shape, sharding, [], dtype=column.dtype
            )
        return batch


def _is_on_one_device(sharding: object) -> bool:
    """JAX 0.12.2 deprecates the class `SingleDeviceSharding`."""
    return isinstance(sharding, Sharding) and len(sharding.device_set) == 1


def _current_mesh() -> Mesh:
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        raise ValueError(
            "A bare PartitionSpec needs a mesh. Make the Loader under jax.set_mesh(mesh), or pass "
            "NamedSharding(mesh, spec)."
        )
    return mesh
