"""What each process runs in `test_killed_run.py`: CONFIG LOGS [the step at which it is killed].

It logs what its own devices have scored, and every five steps the first host saves state.json.
"""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import launch
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxlm_data as jd

launch.join()
config, logs, *last = sys.argv[1:]
saved = Path("state.json")
state = json.loads(saved.read_text()) if saved.exists() else None
sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
score = jax.jit(lambda batch: batch["targets"] * batch["mask"], out_shardings=sharding)

with (
    iter(jd.Loader(jd.load_config(config).train, sharding, state=state, pad=True)) as batches,
    open(f"{logs}-{jax.process_index()}.jsonl", "w") as log,
):
    for step, batch in enumerate(batches, batches.step):
        for shard in score(batch).addressable_shards:
            print(json.dumps([step, shard.device.id, shard.data.tolist()]), file=log, flush=True)
        if (step + 1) % 5 == 0 and jax.process_index() == 0:
            saved.write_text(json.dumps(batches.get_state()))
        if [str(step)] == last:
            multihost_utils.sync_global_devices("all have logged this step")
            os.kill(os.getpid(), signal.SIGKILL)
