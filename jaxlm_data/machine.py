"""How much memory this process may use, which bounds what it keeps of decoded data."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def memory_size(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the limit of a container or a job if it is less."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Each group above the process's own may set a limit, and a container sees only some."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:  # only Linux has it
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no limit is written as "max"
                yield int((root / "sys/fs/cgroup" / controllers / each / name).read_text())
