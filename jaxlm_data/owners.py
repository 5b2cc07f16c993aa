"""File names that say which process made them, so that what a dead one left can be removed.

A folder may be shared by many hosts and containers, where a process number alone means nothing.
"""

import contextlib
import functools
import hashlib
import os
import socket
import uuid
from pathlib import Path


@functools.cache
def _machine() -> str:
    """Tells this set of process numbers from all others. Containers may share a host's name."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            os.readlink("/proc/self/ns/pid"),
        ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def owned_name() -> str:
    """Returns a new name, without dots, that no other process will ever use."""
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def has_ended(name: str) -> bool:
    """Whether the process whose `owned_name` begins `name` is known to have ended."""
    machine, _, rest = name.partition("-")
    if machine != _machine():
        return False
    try:
        os.kill(int(rest.partition("-")[0]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # another user's
        pass
    return False
