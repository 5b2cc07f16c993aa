"""What each process runs in `test_reweight.py`: its weights follow the batches that it has seen."""

import json
import sys
import time
from pathlib import Path

import jax
import launch
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlm_data as jd

launch.join()
log, checkpoint = map(Path, sys.argv[1:3])
hosts, me, mesh = jax.process_count(), jax.process_index(), Mesh(np.array(jax.devices()), ("data",))
en, de, code = (jd.Windows(jd.Corpus.from_documents([range(k, 900)]), 4) for k in range(3))
web = jd.Mixture({"en": en.shuffle(0), "de": de.shuffle(1)})
mix = jd.Mixture({"web": web, "code": code}, {"web": 1, "code": 1}, leaf=True)
train = jd.Batches(mix, 16, steps=40)
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else None
gather = jax.jit(lambda batch: batch, out_shardings=NamedSharding(mesh, P()))
batches = iter(jd.Loader(train, NamedSharding(mesh, P("data")), state=state))

for iterator in (batches, iter(jd.Loader(train.shard(me, hosts)))) if hosts > 1 else ():
    before, is_odd = iterator.get_state(), me == hosts - 1
    with pytest.raises(ValueError, match=f"disagree: weights.*host {hosts - 1}"):
        iterator.reweight({"web": 1, "code": 1 + 1e-15 * is_odd})
    with pytest.raises(ValueError, match="nan"):
        iterator.reweight({"web": float("nan") if is_odd else 1})
    assert iterator.get_state() == before

for batch in batches:
    batch = jax.device_get(gather(batch))
    batches.reweight(dict(zip(mix.leaves, batch["tokens"][:3, 0] / 7 + 1, strict=True)))
    if me == 0 and batches.step % 10 == 0:
        checkpoint.write_text(json.dumps(batches.get_state()))
    if me == 0:
        with log.open("a") as file:
            print(
                json.dumps({name: batch[name].tolist() for name in ("tokens", "leaf")}), file=file
            )
    if batches.step == 25 and "stall" in sys.argv:
        time.sleep(300)
