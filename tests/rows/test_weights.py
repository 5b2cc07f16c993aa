"""Ramps, stages that name leaves, weights by tokens, and weights by rule."""

import collections
import decimal
import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.rows import leaves as counting
from tests.helpers import documents, everything, ids, numbered

LEAVES = ("web/en", "web/eu/de", "web/eu/fr", "code")
OWN = {"web/en": 0.75, "web/eu/de": 0.125, "web/eu/fr": 0.125, "code": 1}
NODES = ("web", "web/eu", *LEAVES)
APART = 10**6


def nested(stages=None, size=5000, **options):
    """Leaf k's draw n holds k * APART + n. `web/eu` is finite and under a map."""
    en, de, fr, code = (numbered(size, k * APART) for k in range(4))
    eu = jd.Mixture({"de": de, "fr": fr}).map(lambda rows: rows)
    web = jd.Mixture({"en": en, "eu": eu}, {"en": 3, "eu": 1})
    weights = {"web": 4, "code": 1}
    return jd.Mixture({"web": web, "code": code}, weights, stages_by_row=stages, **options)


def leaf_shares(weights):
    shares = np.zeros(len(LEAVES))
    for path, weight in weights.items():
        under = np.array([OWN[leaf] * f"{leaf}/".startswith(f"{path}/") for leaf in LEAVES])
        shares += weight / sum(weights.values()) * under / under.sum()
    return shares


def integral(stages, rows):
    """Each leaf's exact rows before each row, by a plain loop."""
    before = target = leaf_shares({"web": 4, "code": 1})
    start, length, rates = 0, 0, []
    for row in range(rows):
        if row in stages:
            stage, before, start = stages[row], target, row
            is_ramp = isinstance(stage, jd.Ramp)
            target, length = (
                leaf_shares(stage.weights if is_ramp else stage),
                is_ramp and stage.rows,
            )
        done = min((row + 0.5 - start) / length, 1) if length else 1
        rates.append(before + (target - before) * done)
    return np.cumsum(rates, 0)


weights = st.dictionaries(st.sampled_from(NODES), st.integers(1, 99), min_size=1).filter(
    lambda w: not any(b.startswith(f"{a}/") for a in w for b in w)
)
stage = weights | st.builds(jd.Ramp, weights, st.integers(1, 700))


@given(st.tuples(stage, stage, weights), st.integers(1, 300), st.sampled_from(["even", "random"]))
def test_each_leaf_goes_on_from_its_own_place(stages, first, order):
    rows = first, first + 700, first + 1000  # the last may cut the second's ramp short
    mix = nested(dict(zip(rows, stages, strict=True)), order=order, leaf=True)
    batch = mix.take(range(2200))
    leaf, draw = np.divmod(batch["tokens"][:, 0], APART)
    assert mix.leaves == LEAVES and (batch["leaf"] == leaf).all()
    for k in range(4):
        assert draw[leaf == k].tolist() == list(range((leaf == k).sum()))
    for row in (first + 1, first + 333, 1234, 2200):
        assert (
            list(mix.drawn(row, leaves=True).values()) == np.bincount(leaf[:row], None, 4).tolist()
        )
    assert ids(mix, range(first)) == ids(nested(order=order), range(first))
    scattered = np.random.default_rng(first).integers(0, 2200, 9)
    assert ids(mix, scattered) == batch["tokens"][scattered, 0].tolist()


@given(stage, st.integers(0, 300))
def test_counts_stay_near_the_integral(stage, row):
    stages = {row or 1 - isinstance(stage, jd.Ramp): stage}
    leaf = nested(stages, leaf=True).take(range(1200))["leaf"]
    counts = np.cumsum(leaf[:, None] == np.arange(4), 0)
    assert abs(counts - integral(stages, 1200)).max() < 6


def test_a_ramp_is_the_merge_that_the_docs_describe():
    half = decimal.Decimal("0.5")
    for rows in (1, 2, 3, 10, 77, 1000):
        old, new = rows - rows // 2, rows // 2
        times = [(1 - (1 - (k + half) / old).sqrt(), 0) for k in range(old)]
        times += [(((m + half) / new).sqrt(), 1) for m in range(new)]
        mix = jd.Mixture([numbered(9)] * 2, [1, 0], stages_by_row={5: jd.Ramp([0, 1], rows)})
        expected = [0] * 5 + [source for _, source in sorted(times)] + [1] * 5
        assert mix.take(range(rows + 10))["source"].tolist() == expected


def test_a_ramp_of_many_sources_and_a_trillion_rows():
    rng, rows = np.random.default_rng(0), 10**12
    p, q = rng.dirichlet(np.full(200, 0.3), 2)
    mix = jd.Mixture([numbered(9)] * 200, p, stages_by_row={rows: jd.Ramp(q, rows)})
    for t in rng.integers(0, rows, 30).tolist():
        exact = p * (rows + t) + (q - p) * t * t / 2 / rows
        before, after = np.array(mix.drawn(rows + t)), np.array(mix.drawn(rows + t + 50))
        assert abs(before - exact).max() < 10
        picks = mix.take(range(rows + t, rows + t + 50))["source"]
        assert (np.bincount(picks, minlength=200) == after - before).all()
    short = jd.Mixture([numbered(9)] * 200, p, stages_by_row={rows: jd.Ramp(q, 10)})
    sizes = [len(json.dumps(jd.Batches(m, 1).state(3 * rows))) for m in (short, mix)]
    assert abs(sizes[0] - sizes[1]) < 200


def test_ramps_are_traced_located_and_resumed():
    stages = {20: jd.Ramp({"web/eu/de": 3, "code": 1}, 100)}
    train = jd.Batches(nested(stages), 4, steps=50)
    for step, row in itertools.product(range(0, 50, 3), range(4)):
        leaf, draw = divmod(int(train[step]["tokens"][row, 0]), APART)
        assert train.trace(step, row).source == LEAVES[leaf]
        assert train.locate(LEAVES[leaf], tokens=draw) == [(step, row)]
    assert train.check(jd.Batches(nested(), 4).state(5)) == 5
    state = train.state(10)
    assert jd.Batches(nested(stages | {40: {"code": 1}}), 4).check(state) == 10
    for other in (jd.Ramp(stages[20].weights, 101), jd.Ramp({"web/eu/fr": 3, "code": 1}, 100)):
        with pytest.raises(jd.ResumeError, match="weights"):
            jd.Batches(nested({20: other}), 4).check(state)


def test_a_steered_mixture_pickles_and_leaves_its_sources_as_they_were():
    web = jd.Mixture({"a": numbered(50), "b": numbered(50, 100)})
    before = ids(web)
    mix = jd.Mixture({"web": web}, {"web": 1}, stages_by_row={4: jd.Ramp({"web/b": 1}, 9)})
    assert ids(pickle.loads(pickle.dumps(mix)), range(30)) == ids(mix, range(30))
    assert ids(web) == before


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ({5: {"web": 1, "web/en": 1}}, "both 'web' and 'web/en'"),
        ({5: {"web/ne": 1}}, "'web/ne'.*nearest is 'web/e"),
        ({5: jd.Ramp({"code": 1}, 9), 13: jd.Ramp({"web": 1}, 9)}, "within the one over rows 5-14"),
        ({5: jd.Ramp({"code": 0}, 9)}, "all zero"),
    ],
)
def test_bad_stages(stages, cause):
    with pytest.raises(ValueError, match=cause):
        nested(stages)


def test_paths_reach_only_a_mixture_that_is_read_in_order():
    pair = {"a": numbered(5), "b": numbered(5)}
    staged = jd.Mixture(pair, {"a": 1, "b": 1}, stages_by_row={3: {"a": 1}})
    for web, cause in [(jd.Mixture(pair).shuffle(0), "shuffled"), (staged, "stages of its own")]:
        with pytest.raises(ValueError, match=cause):
            jd.Mixture({"web": web}, {"web": 1}, stages_by_row={2: {"web/a": 1}})


@pytest.mark.parametrize("wrap", ["shuffle", "sample", "subset"])
def test_leaves_are_counted_exactly_under_any_order(wrap):
    web = jd.Mixture({"a": numbered(30), "b": numbered(7, APART)})
    web = getattr(web, wrap)("0.3-0.8" if wrap == "subset" else 1)
    mix = jd.Mixture({"web": web, "c": numbered(9, 2 * APART)}, {"web": 2, "c": 1}, leaf=True)
    train = jd.Batches(mix, {0: 4, 9: 6}, steps=30, skip=[range(3, 5)])
    seen = collections.Counter()
    for step in range(30):
        assert train.tokens_seen(step) == {leaf: seen[k] for k, leaf in enumerate(mix.leaves)}
        assert (train[step]["leaf"] == train[step]["tokens"][:, 0] // APART).all()
        seen.update(train[step]["leaf"].tolist())


def test_an_outer_mixture_numbers_the_leaves_anew():
    inner = jd.Mixture({"a": numbered(2), "b": numbered(2)}, leaf=True).map(lambda rows: rows)
    mix = jd.Mixture({"c": numbered(2), "web": inner}, order="concat")
    assert everything(mix)["leaf"].tolist() == [0, 0, 1, 2, 1, 2]


def test_a_budget_is_the_fewest_steps_that_hold_it():
    rows = jd.Windows(jd.Corpus.from_documents([range(81)]), 8)
    for tokens, steps in [
        (1, 1),
        (16, 1),
        (17, 2),
        (32, 2),
        (33, 3),
        (64, 3),
        (65.0, 4),
        ("1K", 33),
    ]:
        train = jd.Batches(rows.repeat(), {0: 2, 2: 4}, tokens=tokens, length={0: 4})
        assert len(train) == steps
    assert jd.Batches(rows, 4, tokens=80).tokens_seen(3) == {"rows": 80}  # without the filler
    assert len(jd.Batches(rows.repeat(), 1000, tokens=2e12)) == 250_000_000
    for options, cause in [({"tokens": 81}, "repeat"), ({"tokens": 8, "steps": 1}, "not both")]:
        with pytest.raises(ValueError, match=cause):
            jd.Batches(rows, 4, **options)
    for tokens in (0, 1.5, "2X", "0.0001K", float("inf")):
        with pytest.raises(ValueError, match="tokens must"):
            jd.Batches(rows, 4, tokens=tokens)


def test_limits_by_path():
    def run(limits):
        return jd.Batches(nested(size=100, max_epochs=limits), 10, steps=100)

    run({"code": 2, "web/en": 6, "web": 1})  # the longer path decides
    for limits, source in [({"code": 1.9}, "code"), ({"web": 5}, "web/en"), (5, "web/en")]:
        with pytest.raises(ValueError, match=f"source '{source}'"):
            run(limits)
    with pytest.raises(ValueError, match="max_epochs names 'cod'"):
        run({"cod": 1})


class Heads(jd.SpanRows):
    def __len__(self):
        return self.corpus.num_documents

    def spans(self, indices, epochs):
        return jd.Spans(*self.corpus.document_bounds(indices))


@pytest.mark.parametrize("kind", ["packed", "subset", "own", "nested"])
def test_weights_by_tokens_are_shares_of_real_tokens(kind):
    lengths = np.sort(np.random.default_rng(0).integers(2, 33, 40_000))
    corpus = jd.Corpus.from_documents(documents(lengths))
    full = jd.Windows(corpus, 32, segments=True).shuffle(0)
    half = {
        "packed": lambda: jd.Packed(corpus, 32, max_segments=1).shuffle(0),
        "subset": lambda: jd.Examples(corpus, 32).subset("0-0.5").shuffle(0),
        "own": lambda: Heads(corpus, 32, segments=True).shuffle(0).map(lambda rows: rows),
        "nested": lambda: jd.Mixture([full, jd.Examples(corpus, 32).shuffle(0)], [1, 9]),
    }[kind]()
    stages = {30_000: {"full": 1, "half/1" if kind == "nested" else "half": 3}}
    sources, equal = {"full": full, "half": half}, {"full": 1, "half": 1}
    mix = jd.Mixture(sources, equal, stages_by_row=stages, weights_by="tokens")
    for start, expected in [(0, 0.5), (30_000, 0.75)]:
        batch = mix.take(range(start, start + 30_000))
        real = np.bincount(batch["source"], (batch["segment_ids"] != 0).sum(1))
        assert real[1] / real.sum() == pytest.approx(expected, abs=0.004)


def test_unknown_padding_is_refused_and_no_padding_changes_nothing():
    foreign = [{"tokens": np.zeros(1, int), "mask": np.ones(1, int)}] * 5
    with pytest.raises(ValueError, match="padding of source 'b' is unknown.*weights_by='rows'"):
        jd.Mixture({"a": numbered(5), "b": foreign}, {"a": 1, "b": 1}, weights_by="tokens")
    pair = [numbered(5), numbered(7, 10)]
    by_rows, by_tokens = (
        jd.Mixture(pair, [1 / 3, 0.2], weights_by=by) for by in ("rows", "tokens")
    )
    assert jd.Batches(by_rows, 9).state(9) == jd.Batches(by_tokens, 9).state(9)


def test_temperature():
    endless = jd.Mixture([numbered(60), numbered(21)], [1, 1])
    sources = [numbered(16).shuffle(0).repeat(), endless, 1]
    assert jd.temperature_weights(sources, 4) == pytest.approx([2 / 6, 3 / 6, 1 / 6])
    assert jd.temperature_weights(sources, 1) == pytest.approx(np.array([16, 81, 1]) / 98)
    short = jd.Examples(jd.Corpus.from_documents([[1, 2]] * 8), 4)
    by_tokens = jd.temperature_weights({"a": short, "b": 6}, 1, weights_by="tokens")
    assert by_tokens == {"a": 0.25, "b": 0.75}
    with pytest.raises(ValueError, match="temperature must be a positive"):
        jd.temperature_weights(sources, 0)


@given(st.lists(st.integers(50, 900), min_size=1, max_size=9), st.floats(0.1, 0.9))
def test_unimax_is_the_papers_and_its_cap_holds(sizes, fullness):
    budget = left = int(3 * sum(sizes) * fullness)
    expected = {}
    for served, i in enumerate(np.argsort(sizes)):
        expected[i] = min(3 * sizes[i], left / (len(sizes) - served))
        left -= expected[i]
    sources = list(map(numbered, sizes))
    shares = jd.unimax_weights(sources, budget, 3)
    assert np.array(shares) * budget == pytest.approx(
        [expected[i] for i in sorted(expected)], abs=17
    )
    jd.Mixture(sources, shares, size=budget, max_epochs=3)


def test_unimax_is_refused_where_it_cannot_hold():
    with pytest.raises(ValueError, match="1,000 rows are 2.5 epochs.*raise the limit to 2.5"):
        jd.unimax_weights([100, 300], 1000, 2)
    assert jd.unimax_weights([100, 300], 1000, 2.5) == [0.25, 0.75]
    assert jd.temperature_weights([100, 300], 1) == [0.25, 0.75]


def test_unimax_by_tokens_counts_epochs_in_rows():
    half_empty = [jd.Examples(jd.Corpus.from_documents([[1, 2, 3]] * n), 4) for n in (100, 300)]
    weights = jd.unimax_weights(half_empty, 800, 2, weights_by="tokens")
    assert jd.Mixture(half_empty, weights, weights_by="tokens").drawn(800) == [200, 600]


def test_two_leaves_with_one_path_are_counted_together():
    sources = {"web": jd.Mixture({"en": numbered(9)}), "web/en": numbered(9)}
    assert jd.Mixture(sources, dict.fromkeys(sources, 1)).drawn(10, leaves=True) == {"web/en": 10}


def test_tokens_seen_at_each_step_counts_on_from_the_last(monkeypatch):
    web = jd.Mixture({"en": numbered(300), "de": numbered(200)}).shuffle(0)
    mix = jd.Mixture({"web": web, "code": numbered(99)}, {"web": 3, "code": 1}, leaf=True)
    train = jd.Batches(mix, 8, steps=100, skip=[range(s, s + 1) for s in range(5, 100, 5)])
    leaves = np.concatenate([train[step]["leaf"] for step in range(100)])
    slots, followed, follow = mix.shapes["tokens"][0], [], counting.leaf_numbers

    def check(steps):
        for step in steps:
            counts = np.bincount(leaves[: step * 8], minlength=3) * slots
            assert list(train.tokens_seen(step).values()) == counts.tolist()

    def spy(rows, indices, *others):
        followed.append(len(indices))
        return follow(rows, indices, *others)

    monkeypatch.setattr(counting, "leaf_numbers", spy)
    check(range(101))
    assert sum(followed) <= train.position(100)
    check([50, 3, 3, 99, 0, 100])


def test_too_many_tokens_are_refused_in_tokens_when_a_remainder_is_dropped():
    rows = jd.Windows(jd.Corpus.from_documents([range(41)]), 4)
    with pytest.raises(ValueError, match="tokens=40 is more than the 32 slots"):
        jd.Batches(rows, 4, tokens=40, remainder="drop")
