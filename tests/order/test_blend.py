import hashlib
import json
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm_data.order.blend import Even, Greedy, Random

weight_lists = st.lists(st.floats(1e-5, 10) | st.just(0.0), min_size=1, max_size=12).filter(any)


def even(weights):
    return Even([Fraction(str(w)) for w in weights], range(len(weights)))


def by_the_rule(weights, i):
    nodes = [(Fraction(str(w)), n, n) for n, w in enumerate(weights) if w]
    while len(nodes) > 1:
        a, b, *nodes = sorted(nodes, key=lambda node: node[:2])
        nodes.append((a[0] + b[0], min(a[1], b[1]), (a, b)))
    total, _, inside = nodes[0]
    while isinstance(inside, tuple):
        before, after = (math.floor(inside[0][0] / total * j + Fraction(1, 2)) for j in (i, i + 1))
        (total, _, inside), i = (inside[0], before) if after > before else (inside[1], i - before)
    return inside, i


@given(weight_lists, st.sampled_from([0, 10**6, 10**12, 10**15]))
def test_even_follows_the_rule_in_exact_arithmetic(weights, start):
    located = zip(*even(weights).locate(np.arange(start, start + 40)), strict=True)
    assert list(located) == [by_the_rule(weights, start + i) for i in range(40)]


@pytest.mark.parametrize("weights", [[0.999, 0.001], [1, 1e-5], [0, 1, 2], [1] * 25, [7, 2, 1]])
def test_every_prefix_of_even_is_within_two_rows(weights):
    source, _ = even(weights).locate(np.arange(200_000))
    for i, weight in enumerate(weights):
        ideal = np.arange(1, 200_001) * weight / sum(weights)
        assert np.abs(np.cumsum(source == i) - ideal).max() < 2


@given(weight_lists, st.integers(0, 9000))
def test_draws_count_up_and_agree_with_counts(weights, row):
    for blend in (even(weights), Random(even(weights), 3, 2**62)):
        source, draw = blend.locate(np.arange(9000))
        for i in range(len(weights)):
            assert draw[source == i].tolist() == list(range((source == i).sum()))
        assert (blend.counts(row) == np.bincount(source[:row], minlength=len(weights))).all()
        assert (blend.counts(8192) == even(weights).counts(8192)).all()


@given(weight_lists)
def test_greedy_is_megatrons_loop(tmp_path, weights):
    live = [i for i, weight in enumerate(weights) if weight]
    shares = np.array(weights)[live] / np.sum(np.array(weights)[live])
    counts, expected = np.zeros(len(live)), []
    for i in range(2300):
        best = int(np.argmax(shares * max(i, 1) - counts))
        expected.append((live[best], counts[best]))
        counts[best] += 1
    greedy = Greedy(weights, 2300, None, tmp_path)
    assert list(zip(*greedy.locate(np.arange(2299, -1, -1)), strict=True)) == expected[::-1]
    assert greedy.counts(2300)[live].tolist() == counts.tolist()


def test_greedy_matches_megatrons_cpp(shared):
    for case in json.loads((shared / "megatron/blend_orders.json").read_text()):
        source, _ = Greedy(case["weights"], 100_000, None, None).locate(np.arange(100_000))
        checksum = hashlib.sha256(source.astype("<i2").tobytes()).hexdigest()
        assert checksum == case["sha256_of_100000_as_int16"]


def test_random_is_unrelated_to_even_and_to_other_seeds():
    blends = [even([2, 1, 1]), *(Random(even([2, 1, 1]), seed, 2**62) for seed in (0, 1))]
    picks = [blend.locate(np.arange(40_000))[0] for blend in blends]
    for a, b in [(0, 1), (0, 2), (1, 2)]:
        assert (picks[a] == picks[b]).mean() == pytest.approx(0.375, abs=0.01)
