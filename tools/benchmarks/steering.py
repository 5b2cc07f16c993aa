"""Ramps, and weights that change while a run trains."""

import json
import statistics

import numpy as np

import jaxlm_data as jd
from benchmarks.common import case, hdf5, line, medians, ours, ratio, seconds, tokens


@case
def steering(scratch):
    rows = jd.Windows(jd.Corpus(hdf5(scratch / "data", tokens(1 << 25))), 2048)
    rng = np.random.default_rng(0)

    def blend(count, ramp):
        first, last = rng.dirichlet(np.ones(count), 2)
        stages = {0: jd.Ramp(last, 10**12)} if ramp else None
        return jd.Mixture([rows.shuffle(i) for i in range(count)], first, stages_by_row=stages)

    blend(2, True)
    took = seconds(lambda: jd.Batches(blend(200, True), 256, tokens="2T"))
    line("Building 200 sources with a ramp", f"{took:.2f} s")
    within, without = medians(ours(blend(20, True)), ours(blend(20, False)))
    ratio("20 sources, within a ramp", within, "without one", without)

    train, times = jd.Batches(blend(20, False), 256), []
    with iter(jd.Loader(train)) as batches:
        for weights in rng.dirichlet(np.ones(20), 1000):
            next(batches)
            times.append(1000 * seconds(lambda weights=weights: batches.reweight(weights)))
        state = batches.get_state()
    median, worst = statistics.median(times[-100:]), max(times[-100:])
    size, replay = len(json.dumps(state)) / 1e6, seconds(lambda: train.replay(state))
    result = f"{median:.1f} ms, at worst {worst:.0f}"
    line("The last 100 of 1,000 reweights of 20 sources", result)
    line("Their state; replaying it", f"{size:.2f} MB; {replay:.1f} s")
