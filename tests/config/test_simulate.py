"""A short run with `simulate`, against the long run that it stands for."""

import collections
import re

import numpy as np
import pytest

import jaxlm_data as jd

SIZES = {"a": 40_000, "b": 9000, "c": 2500}  # in rows of 4, whose first token tells their number
PLAIN = {name: {"path": f"{name}.npy"} for name in SIZES}
WEIGHED = {name: keys | {"weight": 1} for name, keys in PLAIN.items()}
SHORT = {"tokens": "24K", "simulate": "480K"}  # a twentieth


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in SIZES.items():
        np.save(f"{name}.npy", np.arange(4 * rows + 1))


def load(sources, **keys):
    return jd.load_config({"length": 4, "batch_size": 10, "sources": sources} | keys)


def epochs(config):
    return {name: source["epochs"] for name, source in jd.plan(config)["sources"].items()}


def row_numbers(config):
    return (config.rows.take(range(len(config.rows)))["tokens"][:, 0] // 4).tolist()


def nested(**keys):
    web = {"weight": 2, "sources": {name: PLAIN[name] for name in "bc"}}
    return {"a": WEIGHED["a"], "web": web | keys}


@pytest.mark.parametrize(
    ("sources", "keys"),
    [
        (PLAIN, {}),
        (WEIGHED, {"stages": {"50%": {"a": 1, "c": 2}}, "batch_size": {0: 5, "25%": 20}}),
        (PLAIN, {"weights": {"temperature": 2}, "weights_by": "tokens"}),
        (PLAIN, {"weights": {"unimax": 4}}),
        (PLAIN, {"weights": {"unimax": 4, "rows": 60_000}}),
        (nested(weights={"unimax": 8}), {}),
        (nested(), {}),
        ({"z": {"sides": {"x": PLAIN["c"], "y": PLAIN["c"]}}}, {}),
        ({"c": PLAIN["c"] | {"subset": "0-0.4", "block": 8}}, {}),
        ({"c": WEIGHED["c"] | {"sample": True}}, {}),
    ],
    ids=range(10),
)
def test_each_source_has_the_epochs_of_the_long_run(sources, keys):
    long = epochs(load(sources, **keys, tokens="480K"))
    assert max(long.values()) > 2
    assert epochs(load(sources, **keys, **SHORT)) == pytest.approx(long, rel=0.01)


def test_a_run_in_steps_is_cut_by_its_tokens():
    by_steps = load(WEIGHED, steps=600, simulate="480K").train
    assert by_steps.state(600) == load(WEIGHED, **SHORT).train.state(600)


def test_max_epochs_refuses_what_it_would_in_the_long_run():
    for length in ({"tokens": "480K"}, SHORT):
        load(WEIGHED, **length, max_epochs=16)
        with pytest.raises(ValueError, match="source 'c', over max_epochs=15"):
            load(WEIGHED, **length, max_epochs=15)


@pytest.mark.parametrize("order", [{}, {"block": 16}, {"shuffle": False}])
def test_the_same_random_rows_come_in_each_epoch(order):
    config, other = (load({"a": PLAIN["a"] | order}, **SHORT, seed=seed) for seed in (0, 1))
    numbers = row_numbers(config)
    counts = collections.Counter(numbers)
    assert len(counts) == 2000 and set(counts.values()) == {3}
    assert np.histogram(list(counts), 8, (0, 40_000))[0] == pytest.approx([250] * 8, rel=0.25)
    assert len(counts.keys() & set(row_numbers(other))) < 500
    assert (numbers[:2000] == sorted(counts)) == ("shuffle" in order)
    assert (numbers[:2000] == numbers[2000:4000]) == ("shuffle" in order)
    runs = 1 + np.count_nonzero(np.diff(sorted(counts)) > 1)
    assert runs <= 64 if order else runs > 1500

    seen = [divmod(i, 10) for i, number in enumerate(numbers) if number == numbers[0]]
    assert config.train.locate("a", tokens=4 * numbers[0] + 2) == seen
    assert config.train.trace(*seen[2]).spans[0][1] == 4 * numbers[0]
    left_out = min(set(range(40_000)) - counts.keys())
    assert config.train.locate("a", tokens=4 * left_out + 2) == []


def test_masks_are_new_in_each_epoch():
    masked = {"shuffle": False, "targets": False, "masked": {"mask_id": 0, "vocab_size": 9}}
    rows = load({"a": PLAIN["a"] | masked}, **SHORT).rows
    assert (rows.take(range(99))["mask"] != rows.take(range(2000, 2099))["mask"]).any()


def test_evaluation_sets_are_whole_and_apart_from_the_whole_sources():
    sources = {"a": PLAIN["a"] | {"subset": "0-0.9"}}
    config = load(sources, **SHORT, evals={"held": PLAIN["a"] | {"subset": "0.9-1"}})
    assert len(config.evals["held"].rows) == 4000
    with pytest.raises(ValueError, match="50% of the tokens of this set"):
        load(sources, **SHORT, evals={"held": PLAIN["a"] | {"subset": "0.8-1"}})


def test_a_run_that_simulates_itself_is_whole():
    whole = row_numbers(load(PLAIN, tokens="8K"))
    assert row_numbers(load(PLAIN, tokens="8K", simulate="8K")) == whole


@pytest.mark.parametrize("rule", ["temperature", "unimax"])
def test_a_new_budget_says_what_keeps_the_rows(rule):
    state, keys = load(PLAIN, **SHORT, weights={rule: 4}).train.state(300), {rule: 4}
    with pytest.raises(jd.ResumeError, match="5.000% of each source") as error:
        load(PLAIN, tokens="30K", simulate="480K", weights=keys).train.check(state)
    advice = {key: int(n) for key, n in re.findall(r"`(\w+): (\d+)`", str(error.value))}
    longer = load(PLAIN, tokens="30K", simulate=advice.pop("simulate"), weights=keys | advice)
    assert longer.train.check(state) == 300


@pytest.mark.parametrize(
    ("sources", "keys", "message"),
    [
        (PLAIN, {"tokens": None}, "simulate: simulate needs the run's length"),
        (PLAIN, {"simulate": "20K"}, "simulate: it must be at least the run's own 24,000"),
        (PLAIN, {"simulate": "much"}, "simulate: it must be a positive whole number"),
        ({"a": WEIGHED["a"] | {"rows": "random_windows"}}, {}, "sources.a: .*never end"),
        ({"a": {"megatron": {"data_path": "a", "samples": [9]}}}, {}, "a.megatron: .*cannot cut"),
        (WEIGHED, {"cerebras": {}}, "cerebras: simulate cannot cut"),
        (nested(size=99), {}, "sources.web.size: .*size: epoch"),
    ],
    ids=range(7),
)
def test_errors(sources, keys, message):
    with pytest.raises(ValueError, match=message):
        load(sources, **SHORT | keys)


def test_a_share_that_leaves_no_row():
    with pytest.raises(ValueError, match="sources.c: .*none of its 2,500 rows.* 2 times as long"):
        load(PLAIN, tokens=100, simulate="480K")
    assert jd.plan(load(PLAIN, tokens=200, simulate="480K"))["sources"]["c"]["rows"] == 2
