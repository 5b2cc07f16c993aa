import os

import pytest

from tests.helpers import ROOT, python

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "examples", ROOT]))}


@pytest.mark.parametrize("count", [1, 2, 4])
def test_real_processes(count):
    output = python(
        ROOT / "examples/launch.py", count, ROOT / "tests/feed/hosts.py", env=ENVIRONMENT
    )
    assert output.count("passed") == count


LATE = """if True:
    import logging, os, sys, time, jax, launch, numpy as np, jaxlm_data as jd
    launch.join()
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
    batches = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(99)]), 4), 6)
    logging.basicConfig(filename=f"{sys.argv[1]}/{jax.process_index()}.log", force=True)
    if jax.process_index() == 1:
        time.sleep(40)  # the first collective gives up after 30
    total = jax.jit(lambda batch: batch["tokens"].sum())(next(iter(jd.Loader(batches, sharding))))
    os.write(1, b"sum %d\\n" % int(total))"""


def test_a_late_host_is_waited_for_and_named(tmp_path):
    output = python(ROOT / "examples/launch.py", 3, "-c", LATE, tmp_path, env=ENVIRONMENT)
    assert output.count(f"sum {sum(range(24))}") == 3
    for host in (0, 2):
        assert "Waiting for the hosts [1] to reach" in (tmp_path / f"{host}.log").read_text()
