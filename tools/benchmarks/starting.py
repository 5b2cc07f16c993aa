"""The time from starting Python to the first batch, with nothing cached but bytecode."""

import os
import subprocess
import sys
import tempfile

from benchmarks.common import case, hdf5, line, medians, seconds, tokens

OURS = """
import sys, jaxlm_data as jd
rows = jd.Windows(jd.Corpus(sys.argv[1]), 2048).shuffle(0)
with iter(jd.Loader(jd.Batches(rows, 256))) as batches:
    next(batches)
"""
GRAIN = """
import sys, grain, h5py
data = h5py.File(sys.argv[1])["data"]
rows = grain.MapDataset.range((len(data) - 1) // 2048).shuffle(0)
rows.map(lambda i: data[i * 2048 : i * 2048 + 2049]).batch(256)[0]
"""


@case
def first_batch(scratch):
    path = hdf5(scratch / "data", tokens(1 << 24), 1) / "00000.h5"

    def started(script):
        empty = tempfile.mkdtemp(dir=scratch)
        caches = {"JAXLM_DATA_CACHE": empty}
        command = [sys.executable, "-c", script, path]
        return seconds(
            lambda: subprocess.run(command, cwd=empty, env=os.environ | caches, check=True)
        )

    mine, peer = medians(lambda: started(OURS), lambda: started(GRAIN), rounds=3)
    result = f"{mine / peer:.2f} times the time"
    line("The first batch", f"{mine:.1f} s", f"grain with h5py: {peer:.1f} s", result)
