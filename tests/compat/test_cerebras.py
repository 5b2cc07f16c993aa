import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import h5, ids, numbered

SOURCES = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 40)), min_size=1, max_size=5)


def mixed(pairs, **options):
    sources = [numbered(length, 100 * i) for i, (length, _) in enumerate(pairs)]
    return jd.from_cerebras(sources, [weight for _, weight in pairs], **options)


@given(SOURCES.filter(lambda pairs: any(w for _, w in pairs)), st.booleans(), st.integers(0, 9))
def test_the_order_matches_a_plain_loop(pairs, interleave, seed):
    total = sum(weight for _, weight in pairs)
    live = [(i, weight / total) for i, (_, weight) in enumerate(pairs) if weight]
    size = max(pairs[k][0] / share for k, (_, share) in enumerate(live) if share > 0.05)
    owners = [i for i, share in live for _ in range(int(size * share))]
    places = np.arange(len(owners))
    if interleave:
        np.random.default_rng(seed).shuffle(places)
    rows = mixed(pairs, interleave=interleave, seed=seed)
    drawn, expected = [0] * len(pairs), []
    for row, place in enumerate(places):
        if row == len(places) // 3:
            assert rows.drawn(row) == drawn
        i = owners[place]
        expected.append(100 * i + drawn[i] % pairs[i][0])
        drawn[i] += 1
    assert ids(rows) == ids(rows, epochs=2) == expected
    assert rows.drawn(2 * len(rows)) == [2 * count for count in drawn]


@pytest.mark.parametrize("interleave", [False, True])
def test_from_parent_equals_a_scan_of_to_parent(interleave):
    rows = mixed([(7, 3), (20, 2), (3, 1)], interleave=interleave)
    every = np.arange(len(rows))
    slots, epoch = rows.to_parent(every, every * 0 + 5)
    assert epoch == 0
    wanted = np.array([0, 9, 33, 41])
    indices, epochs = rows.from_parent(wanted, np.array([0, 0, 1, 0]))
    assert (sorted(indices), epochs) == (every[np.isin(slots, [0, 9, 41])].tolist(), None)


def test_it_traces_plans_pickles_and_resumes():
    def batches(**options):
        sources = {"a": numbered(9), "b": numbered(5, 100)}
        rows = jd.from_cerebras(sources, {"a": 1, "b": 20_000}, interleave=True, **options)
        assert ids(pickle.loads(pickle.dumps(rows))) == ids(rows)
        return jd.Batches(rows.repeat(), 4, steps=5)

    assert batches().trace(0, 0).source == "b"
    assert jd.plan(batches())["sources"]["b"]["drawn"] == 20
    assert batches().check(batches().state(3)) == 3
    with pytest.raises(jd.ResumeError, match="seed"):
        batches(seed=1).check(batches().state(3))


def test_a_large_order_stays_out_of_a_pickle():
    sources = [numbered(5).repeat(100_000), numbered(5, 100)]
    rows = jd.from_cerebras(sources, [1, 1], interleave=True)
    pickled = pickle.dumps(rows)
    assert len(pickled) < 5000
    assert ids(pickle.loads(pickled), range(99)) == ids(rows, range(99))


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ([numbered(3)] * 20, [1] * 20, "weighs over 5%"),
        ([numbered(3).repeat()], [1], "'0' is infinite"),
        ([numbered(3)], [1, 2], "1 sources but 2 weights"),
        ([numbered(3)], None, "needs a weight"),
    ],
)
def test_bad_arguments_are_named(sources, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.from_cerebras(sources, weights)


def test_the_config_form(tmp_path):
    paths = {"a": h5(tmp_path / "a.h5", range(50)), "b": h5(tmp_path / "b.h5", range(100, 190))}
    text = """
length: 4
batch_size: 4
steps: 3
cerebras: {interleave: true, seed: 5}
sources: {a: {path: a.h5, weight: 0.7}, b: {path: b.h5, weight: 0.3}}
evals: {b: {path: b.h5, overlaps_training: true}}
"""
    (path := tmp_path / "run.yaml").write_text(text)
    sources = {name: jd.Windows(jd.Corpus(file), 4) for name, file in paths.items()}
    rows = jd.from_cerebras(sources, {"a": 0.7, "b": 0.3}, interleave=True, seed=5)
    config = jd.load_config(path)
    assert ids(config.rows, range(12)) == ids(rows, range(12))
    assert {n: s["drawn"] for n, s in jd.plan(config)["sources"].items()} == rows.drawn(12)
    assert config.evals["b"][0]["source"].tolist() == [1] * 4
    path.write_text(f"{text}order: random")
    with pytest.raises(ValueError, match="order does not apply beside cerebras"):
        jd.load_config(path)
