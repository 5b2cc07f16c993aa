"""Has the hosts of a pod compare what they are about to read.

Each host works out the global batch for itself, and no error would show if two disagreed. So they
exchange a hash of it, with a collective. One may come minutes late, as after building a table,
which is longer than a first collective waits. So before that, they meet in the store of JAX's
coordination service, which has no such limit, and which ends them all if a process has died.
"""

import functools
import hashlib
import json
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state  # nothing public leads there; Orbax does the same
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.feed import state as states
from jaxlm_data.feed.changes import Difference
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.log import LONG, watched

HostPlan = dict[str, Any]  # JSON. The key "error" says why a host cannot go on.

_TURN = 3000  # milliseconds


def check_hosts_agree(
    devices: Iterable[Any], schedule: Schedule, start: object, reweights: object
) -> None:
    """Compares what all processes are about to read. They all raise, or none does."""
    if not _has_others(devices):
        return
    mine: dict[str, Any] = {"steps": len(schedule), "microbatches": schedule.microbatches}
    mine["buckets"] = schedule.buckets and schedule.buckets.lengths
    mine["reweights"] = digest([reweights, schedule.history.digest])
    try:
        mine |= {"start": start, **schedule.describe(schedule.stop)}
    except DataError as error:
        mine["error"] = str(error)
    if plans := compare_hosts(devices, mine, _would_read_alike):
        raise DataError(_disagreement(plans))


def compare_hosts(
    devices: Iterable[Any],
    mine: HostPlan,
    agree: Callable[[HostPlan, HostPlan], bool] = operator.eq,
) -> dict[int, HostPlan]:
    """Returns the plans of two hosts that disagree, or of one with an error; or else none.

    Every process that owns one of the devices must call it. Any other has nothing to compare.
    """
    if not _has_others(devices):
        return {}
    ordered = tuple(sorted(devices, key=lambda device: (device.process_index, device.id)))
    hosts = tuple(dict.fromkeys(device.process_index for device in ordered))
    _wait_for_all(hosts)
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


def _has_others(devices: Iterable[Any]) -> bool:
    """Whether this process owns some of the devices, but not all."""
    hosts = {device.process_index for device in devices}
    return len(hosts) > 1 and jax.process_index() in hosts


def _wait_for_all(hosts: tuple[int, ...]) -> None:
    """Each host signs in, and the first tells them when all have. The service's own barrier would
    need its numbers for the hosts, which on TPUs need not be JAX's."""
    client, me = global_state.client, jax.process_index()
    if client is None:  # TPUs can do without the service, and their collectives wait
        return
    room = f"jaxlm_data/{digest(hosts)}"
    # The service counts the meetings, since a process may outlive it, or be started again.
    number = 1 + max((int(n) for _, n in client.key_value_dir_get(f"{room}/all")), default=0)

    def late() -> list[int]:
        here = {int(host) for _, host in client.key_value_dir_get(f"{room}/{number}")}
        return [host for host in hosts if host not in here]

    client.key_value_set(f"{room}/{number}/{me}", str(me), allow_overwrite=True)
    with watched(
        lambda: f"Waiting for the hosts {late()!s:.200} to reach this Loader or reweight", LONG
    ):
        if me == hosts[0]:
            while missing := late():
                _wait_for_key(client, f"{room}/{number}/{missing[-1]}")
            client.key_value_set(f"{room}/all/{number}", str(number))
            client.key_value_delete(f"{room}/all/{number - 1}")
            client.key_value_delete(f"{room}/{number - 1}")
        _wait_for_key(client, f"{room}/all/{number}")


def _wait_for_key(client: Any, key: str) -> None:
    """Waits a little at a time, since Python cannot raise a Ctrl-C within the call."""
    while True:
        try:
            client.blocking_key_value_get(key, _TURN)
            return
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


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


def _difference(first: HostPlan, second: HostPlan) -> Difference | None:
    found = states.difference(first, second) if first["rows"] and second["rows"] else None
    for key in ("steps", "microbatches", "buckets", "start", "reweights"):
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
