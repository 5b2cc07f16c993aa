"""A skip leaves out just the rows that its steps held, whatever stages begin around it."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd

RUN = """\
length: 1
batch_size: {0: 4, 9: 2}
steps: 60
sources:
  old: {path: old.npy, targets: false, weight: 1}
  new: {path: new.npy, targets: false, weight: 0}
"""
HALF = {"old": 1, "new": 1}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    np.save(folder / "old.npy", np.arange(1000))
    np.save(folder / "new.npy", np.arange(1000, 2000))

    def run(**keys):
        lines = (f"{key}: {json.dumps(value)}\n" for key, value in keys.items())
        (folder / "run.yaml").write_text(RUN + "".join(lines))
        return jd.load_config(folder / "run.yaml").train

    return run


def ids(batches, start=0, stop=60):
    return [i for step in range(start, stop) for i in batches[step]["tokens"].ravel().tolist()]


def reweighted(batches, step, weights):
    with iter(jd.Loader(batches, start=step, prefetch=0)) as iterator:
        iterator.reweight(weights)
        return iterator.batches


SKIPS = st.lists(st.tuples(st.integers(1, 20), st.integers(1, 5)), min_size=1, max_size=3)


@given(st.sets(st.integers(1, 25), min_size=1, max_size=3), SKIPS, st.booleans())
def test_no_skipped_row_comes_back_and_no_other_is_lost(load, starts, skips, is_ramp):
    weights = [{"new": 1}, {"old": 1, "new": 2}, {"old": 3, "new": 1}]
    stages = dict(zip(sorted(starts), weights, strict=False))
    if is_ramp:
        stages[max(starts)] = {"weights": stages[max(starts)], "ramp": 6}
    run, skip, left_out = load(stages=stages), [], set()
    for start, count in skips:
        left_out |= set(ids(run, start, start + count))
        skip.append([start, start + count])
        before, run = run, load(stages=stages, skip=skip)
        trained = ids(run)
        assert left_out.isdisjoint(trained) and len(set(trained)) == len(trained)
        for source in range(2):  # each is read in its own order, with only those rows missing
            order = run.rows._parents_at(0)[source].rows.take(range(400))["tokens"].ravel().tolist()
            own = [i for i in trained if i // 1000 == source]
            assert own == [i for i in order if i not in left_out][: len(own)]
        if all(start >= earlier for earlier, _ in skip):
            assert run.check(before.state(start)) == start


def test_a_stage_after_a_skip_keeps_its_step(load):
    run = load(stages={15: {"new": 1}}, skip=[[10, 15]])
    assert max(ids(run, 14, 15)) < 1000 <= min(ids(run, 15, 16))
    assert set(ids(load(), 10, 15)).isdisjoint(ids(load(stages={15: HALF}, skip=[[10, 15]])))


def test_a_skip_that_is_added_at_a_reweight(load):
    first = reweighted(load(), 30, HALF)
    state = json.loads(json.dumps(first.state(30)))
    second = load(skip=[[30, 35]]).replay(state)
    assert ids(second, 30, 55) == ids(first, 35, 60)
    # Another reweight at that step comes after the skip, and a state keeps both.
    third = reweighted(second, 30, {"new": 1})
    assert set(ids(first, 30, 35)).isdisjoint(ids(third)) and min(ids(third, 30)) >= 1000
    for step in (30, 40):
        assert ids(load(skip=[[30, 35]]).replay(third.state(step))) == ids(third)
    assert ids(load().replay(third.state(30))) == ids(reweighted(load(), 30, {"new": 1}))


def test_a_stage_that_is_newer_than_the_skip_over_it(load):
    skipping = load(skip=[[30, 35]])
    state = skipping.state(32)
    with pytest.raises(jd.ResumeError, match="move the stage `32:`") as error:
        load(skip=[[30, 35]], stages={32: {"new": 1}, 50: HALF}).check(state)
    row = re.search(r"`stages_by_row: {(\d+): …}`", str(error.value))[1]
    run = load(skip=[[30, 35]], stages={50: HALF}, stages_by_row={row: {"new": 1}})
    assert run.check(state) == 32 and ids(run, 0, 32) == ids(skipping, 0, 32)
    assert min(ids(run, 32, 50)) >= 1000 > min(ids(run, 50, 51))


def test_the_advice_gives_a_moved_ramp_in_rows(load):
    ramp = {"weights": HALF, "ramp": 6}
    first = load(skip=[[30, 35]], stages_by_row={92: ramp | {"ramp": 12}})
    with pytest.raises(jd.ResumeError, match="`stages_by_row: {92: …}` with `ramp: 12`"):
        load(skip=[[30, 35]], stages={32: ramp}).check(first.state(40))


def test_a_skip_over_a_reweight_that_came_after_the_checkpoint(load):
    first = reweighted(load(), 32, HALF)
    second = load(skip=[[30, 35]], stages_by_row={first.position(32): HALF})
    assert second.check(first.state(20)) == 20
    assert ids(second, 30, 55) == ids(first, 35, 60)


def test_advice_within_a_skip_gives_the_row(load):
    state = load(skip=[[30, 35]]).state(32)
    with pytest.raises(jd.ResumeError, match=r"in a config, stages_by_row: {92: weights} on top"):
        load(skip=[[30, 35]], stages={1: HALF}).check(state)
    assert load(skip=[[30, 35]], stages_by_row={92: HALF}).check(state) == 32
