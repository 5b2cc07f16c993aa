"""Runs a script as several JAX processes on this machine, each with two CPU devices.

python examples/launch.py 4 examples/train.py --checkpoints checkpoints
"""

import os
import signal
import socket
import subprocess
import sys
import time


def join() -> None:
    """Joins the other processes, if this is one that `launch` started. Call it before using JAX."""
    if "LAUNCH_PLACE" not in os.environ:
        return
    import jax

    port, count, number = map(int, os.environ["LAUNCH_PLACE"].split())
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=count,
        process_id=number,
        cluster_detection_method="deactivate",  # do not ask a cloud's metadata service
        coordinator_bind_address=f"127.0.0.1:{port}",
    )


def launch(count: int, command: list[str]) -> int:
    """Returns 0 when all have finished. If one fails, stops the others."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    places = [{"LAUNCH_PLACE": f"{port} {count} {i}", "JAX_PLATFORMS": "cpu"} for i in range(count)]
    processes = [subprocess.Popen([sys.executable, *command], env=os.environ | p) for p in places]
    try:
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                return int(any(codes))
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that `kill` stops them all
    sys.exit(launch(int(sys.argv[1]), sys.argv[2:]))
