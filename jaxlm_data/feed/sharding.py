"""From a JAX sharding to the rows that this process reads, and from those to global arrays.

A process's rows are whichever its devices hold. They need not be contiguous, and two processes may
share some, so slicing the batch by process index would be silently wrong on many meshes.

Each host works out the global batch for itself, and no error would show if two disagreed. So
`compare_hosts` has them exchange a hash of what they are about to read.
"""

import functools
import hashlib
import json
import math
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxlm_data.arrays import Array, Ints
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.feed import state as states
from jaxlm_data.feed.changes import Difference
from jaxlm_data.feed.schedule import Schedule

HostPlan = dict[str, Any]  # JSON. The key "error" says why a host cannot go on.


def compare_hosts(
    devices: Iterable[Any],
    mine: HostPlan,
    agree: Callable[[HostPlan, HostPlan], bool] = operator.eq,
) -> dict[int, HostPlan]:
    """Returns the plans of two hosts that disagree, or of one with an error; or else none.

    Every process that owns one of the devices must call it.
    """
    ordered = tuple(sorted(devices, key=lambda device: (device.process_index, device.id)))
    hosts = tuple(dict.fromkeys(device.process_index for device in ordered))
    text = json.dumps(mine, sort_keys=True).encode()
    summary = len(text).to_bytes(8) + hashlib.sha256(text).digest()
    summaries = _exchange(ordered, summary, len(summary), hosts)
    distinct = sorted({summaries[host]: host for host in reversed(hosts)}.values())
    if len(distinct) == 1 and "error" not in mine:
        return {}
    longest = max(int.from_bytes(theirs[:8]) for theirs in summaries.values())
    plans: dict[int, HostPlan] = {}
    for host in distinct:
        plan = json.loads(_exchange(ordered, text, longest, (host,))[host])
        if "error" in plan:
            return {host: plan}
        for other, theirs in plans.items():
            if not agree(theirs, plan):
                return {other: theirs, host: plan}
        plans[host] = plan
    return {}


def spans_hosts(devices: Iterable[Any]) -> bool:
    return len({device.process_index for device in devices}) > 1


def _exchange(
    devices: tuple[Any, ...], data: bytes, size: int, senders: tuple[int, ...]
) -> dict[int, bytes]:
    """Returns the bytes of each of `senders` to every process."""
    sharded, gather = _gatherer(devices, senders)
    mine = np.frombuffer(data.ljust(size), np.uint8)[None]
    with jax.set_mesh(sharded.mesh), jax.transfer_guard("allow"):
        every = jax.make_array_from_callback((len(devices), size), sharded, lambda index: mine)
        gathered = np.asarray(gather(every).addressable_data(0))
    return {host: row.tobytes() for host, row in zip(senders, gathered, strict=True)}


@functools.lru_cache(8)
def _gatherer(
    devices: tuple[Any, ...], senders: tuple[int, ...]
) -> tuple[Any, Callable[[jax.Array], jax.Array]]:
    """Returns a sharding and a function that gathers from it. Only the first call compiles."""
    mesh = Mesh(np.array(devices), ("all",))
    firsts = {device.process_index: i for i, device in reversed(list(enumerate(devices)))}
    rows = np.array([firsts[host] for host in senders])
    gather = jax.jit(lambda x: x[rows], out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("all")), gather


class Placement:
    """Reads a process's share of each batch, and puts it on that process's devices."""

    def __init__(self, schedule: Schedule, sharding: Sharding | PartitionSpec) -> None:
        if isinstance(sharding, PartitionSpec):
            sharding = NamedSharding(_current_mesh(), sharding)
        if not (isinstance(sharding, NamedSharding) or _is_on_one_device(sharding)):
            raise TypeError(
                "sharding must be a PartitionSpec, NamedSharding or one device's sharding, such as "
                f"NamedSharding(mesh, P('data')), but is {sharding!r}."
            )
        if schedule.hosts > 1:
            raise ValueError("A sharding picks each host's rows itself. Leave out .shard().")
        self.schedule, self.sharding, self._process = schedule, sharding, os.getpid()
        self._check_divides()
        self._rows: dict[tuple[int, ...], tuple[list[Ints], Ints]] = {}

    def _check_divides(self) -> None:
        if not isinstance(self.sharding, NamedSharding):
            return
        schedule, mesh, spec = self.schedule, self.sharding.mesh, self.sharding.spec
        ways = [math.prod(mesh.shape[name] for name in jax.tree.leaves(axis)) for axis in spec]
        ways += [1, 1]
        cause, micro = f"{spec} on the mesh {dict(mesh.shape)}", schedule.microbatches
        if micro and micro % ways[0]:
            raise ValueError(
                f"The first axis counts {micro} microbatches, which {cause} cannot divide. To "
                "shard the rows of each, use P(None, 'data')."
            )
        rows, *inner = ways[1:] if micro else ways
        schedule.check_sizes(rows * (micro or 1), cause)
        if math.prod(inner) == 1:
            return
        for step in schedule.shape_changes():
            for name, shape in schedule.rows.shapes.items():
                for size, parts in zip(shape, inner, strict=False):
                    if (length := size // schedule.pieces.at(step)) % parts:
                        raise ValueError(
                            f"The length {length} of {name!r} does not divide into {parts} equal "
                            f"parts, as {cause} needs. Use a multiple of {parts}."
                        )

    def _for_rank(self, rank: int) -> Sharding:
        """The sharding of a column with fewer axes, such as one with a value a row."""
        if isinstance(self.sharding, NamedSharding) and len(self.sharding.spec) > rank:
            spec = PartitionSpec(*self.sharding.spec[:rank])
            return NamedSharding(self.sharding.mesh, spec, memory_kind=self.sharding.memory_kind)
        return self.sharding

    def _local_rows(self, leading: tuple[int, ...]) -> tuple[list[Ints], Ints]:
        """The places on each leading axis that this process holds, and those rows' numbers."""
        if leading not in self._rows:
            held = self._for_rank(len(leading)).addressable_devices_indices_map(leading).values()
            axes = [
                np.unique(np.concatenate([np.arange(size)[index[axis]] for index in held if index]))
                for axis, size in enumerate(leading)
            ]
            numbers = np.arange(math.prod(leading)).reshape(leading)
            self._rows[leading] = axes, numbers[np.ix_(*axes)]
        return self._rows[leading]

    def row_numbers(self, step: int) -> Ints:
        """This process's rows of a step's global batch."""
        return self._local_rows(self.schedule.leading_shape(step))[1]

    def read(self, schedule: Schedule, step: int) -> dict[str, jax.Array]:
        """`schedule` differs from this one's in its weights at most."""
        if os.getpid() != self._process:
            raise RuntimeError(
                f"This Loader was made with a sharding in process {self._process}, and JAX does "
                "not survive a fork. In the child, use Loader(batches), which gives NumPy arrays."
            )
        leading = schedule.leading_shape(step)
        axes, numbers = self._local_rows(leading)

        def to_devices(values: Array) -> jax.Array:
            def part(index: Any) -> Array:
                local = []
                for held, size, wanted in zip(axes, leading, index, strict=False):
                    start, stop, _ = wanted.indices(size)
                    first = int(held.searchsorted(start))
                    local.append(slice(first, first + stop - start))
                return values[(*local, *index[len(leading) :])]

            shape = (*leading, *values.shape[len(leading) :])
            return jax.make_array_from_callback(shape, self._for_rank(len(shape)), part)

        batch = schedule.read(step, numbers)
        with jax.transfer_guard_host_to_device("allow"):  # the caller asked for this transfer
            return {name: to_devices(values) for name, values in batch.items()}

    def check_hosts_agree(self, start: object, reweights: object) -> None:
        """Compares what all processes are about to read. They all raise, or none does."""
        if not spans_hosts(self.sharding.device_set):
            return
        schedule = self.schedule
        mine: dict[str, Any] = {"steps": len(schedule), "microbatches": schedule.microbatches}
        mine["reweights"] = digest([reweights, schedule.history.digest])
        try:
            mine |= {"start": start, **schedule.describe(schedule.stop)}
        except DataError as error:
            mine["error"] = str(error)
        if plans := compare_hosts(self.sharding.device_set, mine, _would_read_alike):
            raise DataError(_disagreement(plans))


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


def _difference(first: HostPlan, second: HostPlan) -> Difference | None:
    found = states.difference(first, second) if first["rows"] and second["rows"] else None
    for key in ("steps", "microbatches", "start", "reweights"):
        if found is None and first[key] != second[key]:
            found = Difference((), "Loader", key, first[key], second[key])
    return found


def _would_read_alike(first: HostPlan, second: HostPlan) -> bool:
    """Hosts may hold their copies of a corpus in other shards or formats."""
    return _difference(first, second) is None


def _disagreement(plans: dict[int, HostPlan]) -> str:
    for host, plan in plans.items():
        if "error" in plan:
            return f"Host {host} cannot read its data: {plan['error']}"
    (a, first), (b, second) = plans.items()
    found = _difference(first, second)
    assert found is not None
    cause = found.phrase(f"on host {a}", f"on host {b}")
    return (
        f"The hosts would not read the same batches: {cause}. Check that hosts {a} and {b} have "
        "all the files, fully copied, and the same settings."
    )
