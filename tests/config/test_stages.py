"""A config's stages: beside skips, UniMax and a resume, and when they are never reached."""

import pickle
import re

import pytest

import jaxlm_data as jd
from tests.config.samples import NESTED_RUN
from tests.helpers import assert_same


def sources(train, steps):
    return {train.trace(step, row).source for step in steps for row in range(4)}


def test_advice_on_a_nested_mixture_takes_effect_at_once(load):
    state = load(NESTED_RUN).train.state(20)
    with pytest.raises(jd.ResumeError, match='"de": 0.5.*{"fr": 1.0}} now') as error:
        load(NESTED_RUN.replace("a.h5, weight: 1", "a.h5, weight: 0")).train.check(state)
    keys = re.search(r"in a config, (stages_by_row: .*?) under sources.web\)", str(error.value))[1]
    assert keys == "stages_by_row: {20: weights}"
    train = load(NESTED_RUN + "    " + keys.replace("weights", "{fr: 1}")).train
    assert train.check(state) == 20
    assert sources(train, range(20, 50)) == {"code", "web/fr"}


@pytest.mark.parametrize("keys", ["shuffle: true\n    size: 99", "size: 7"])
def test_a_mixture_that_cannot_take_a_stage_is_not_told_to(load, keys):
    text = f"{NESTED_RUN}    {keys}\n"
    state = load(text).train.state(20)
    with pytest.raises(jd.ResumeError, match=r"consumed\. Restore it\. Or .*`after: seen-20`"):
        load(text.replace("a.h5, weight: 1", "a.h5, weight: 2")).train.check(state)


def test_a_second_skip_and_the_stages_after_it(load):
    first = load(NESTED_RUN + "stages: {30: {web: 1}}\nskip: [[5, 8]]").train
    second = load(NESTED_RUN + "stages: {30: {web: 1}}\nskip: [[5, 8], [10, 12]]").train
    assert second.check(first.state(9)) == 9
    assert_same(second[10], first[12])
    assert "code" in sources(second, [29]) - sources(second, [30])
    by_row = jd.Batches(first.rows, 4, skip=[range(5, 8), range(10, 12)])
    assert "code" in sources(by_row, [27]) - sources(by_row, [28])


@pytest.mark.parametrize(
    ("keys", "stage"),
    [
        ("stages: {49: {web: 1}}", None),
        ("stages: {50: {web: 1}}", "step 50 (row 200)"),
        ("stages: {30: {web: 1}}\nsize: 100\nrepeat: 2", "step 30 (row 120)"),
        ("stages_by_row: {20: {web: 1}, 24: {code: 1}}\nskip: [[4, 7]]", "step 4 (row 20)"),
        ("    stages_by_row: {49: {fr: 1}}", None),
        ("    stages_by_row: {50: {fr: 1}}", "row 50 of source 'web'"),
    ],
)
def test_plan_warns_of_a_stage_that_is_never_reached(load, keys, stage):
    warnings = [
        w.split(":")[0] for w in jd.plan(load(NESTED_RUN + keys))["warnings"] if "stage" in w
    ]
    assert warnings == ([f"The stage at {stage} is never reached"] if stage else [])


def test_an_empty_skip_is_refused(load):
    with pytest.raises(ValueError, match=r":9: skip: .*from 5 to 5 is empty.*stop at 6"):
        load(NESTED_RUN + "skip: [[5, 5]]")
    assert load(NESTED_RUN + "skip: [[5, 6]]").train.position(5) == 24


def test_unimax_is_held_to_its_limit_through_later_stages(load_source):
    web = "weight: 1, weights: {unimax: 2%s}, "
    web += "sources: {en: {path: a.npy}, de: {path: b.npy, subset: 0-0.2}}"
    web += "}\n  code: {path: b.npy, weight: 3"
    top = "length: 4\nsteps: 560\nstages: {100: {web: 1}}"
    with pytest.raises(ValueError, match="cannot hold 'web/de' to 2 epochs.*rows: 7760 ") as error:
        load_source(web % "", top)
    assert "keeps its weights with rows: 2240" in str(error.value)
    assert jd.plan(load_source(web % ", rows: 7760", top))["sources"]["web/de"]["epochs"] <= 2
    unstaged = load_source(web % "", "length: 4\nsteps: 560").train
    assert load_source(web % ", rows: 2240", top).train.check(unstaged.state(100)) == 100


def test_the_batches_keep_nothing_of_the_file(load_source):
    top = "length: 4\nsteps: 9\nstages: {50%: {web: 1}}"
    train = load_source("path: a.npy, weight: 1", top, "path: b.npy").train
    assert b"b.npy" not in (pickled := pickle.dumps(train)) and len(pickled) < 10_000
    assert pickle.loads(pickled).state(8) == train.state(8)
