"""One process of a MaxText run, alone or under `examples/launch.py`. It runs our command.

With DIE_AT_CHECKPOINT=k, it kills itself when our state is written and MaxText's checkpoint is not.
"""

import json
import os
import runpy
import signal

import jax
from jax.experimental import multihost_utils

from examples import launch

launch.join()

from maxtext.common import checkpointing, metric_logger  # noqa: E402

save = checkpointing.save_checkpoint


def save_or_die(manager, step, *arguments, **options):
    if str(step) == os.environ.get("DIE_AT_CHECKPOINT"):
        checkpointing.wait_until_finished(manager)
        multihost_utils.sync_global_devices("the first host has written the state")
        os.kill(os.getpid(), signal.SIGKILL)
    return save(manager, step, *arguments, **options)


def append_metrics(logger, metrics, step):
    """MaxText's own writer empties the file at the start of each evaluation."""
    values = {name: float(value) for name, value in metrics["scalar"].items()}
    if jax.process_index() == 0:
        with open(logger.config.metrics_file, "a") as file:
            print(json.dumps(values | {"step": step}), file=file)


checkpointing.save_checkpoint = save_or_die
metric_logger.MetricLogger.write_metrics_locally = append_metrics
runpy.run_module("jaxlm_data.trainers.maxtext", run_name="__main__")
