"""Has the processes of a run compare what they are about to do, so that all raise or none does."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

View = dict[str, Any]  # JSON. The key "error" says why a host cannot go on.


def disagreeing(devices: Iterable[Any], mine: View) -> dict[int, View]:
    """Returns the views of two hosts that differ, or of one with an error; or else none.

    Every process that owns one of the devices must call it.
    """
    ordered = tuple(sorted(devices, key=lambda device: (device.process_index, device.id)))
    hosts = tuple(dict.fromkeys(device.process_index for device in ordered))
    text = json.dumps(mine, sort_keys=True).encode()
    summary = len(text).to_bytes(8) + hashlib.sha256(text).digest()
    summaries = _exchange(ordered, summary, len(summary), hosts)
    odd = [host for host in hosts if summaries[host] != summaries[hosts[0]]]
    if not odd and "error" not in mine:
        return {}
    longest = max(int.from_bytes(theirs[:8]) for theirs in summaries.values())
    texts = _exchange(ordered, text, longest, (hosts[0], *odd[:1]))
    return {host: json.loads(theirs) for host, theirs in texts.items()}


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
    """Is kept, so that only the first `reweight` compiles."""
    mesh = Mesh(np.array(devices), ("all",))
    firsts = {device.process_index: i for i, device in reversed(list(enumerate(devices)))}
    rows = np.array([firsts[host] for host in senders])
    gather = jax.jit(lambda x: x[rows], out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("all")), gather
