import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm_data.order import hashing
from jaxlm_data.order.hashing import permute, permute_blocks


def order(n, seed, epoch=0):
    return permute(np.arange(n), np.full(n, epoch), n, seed, hashing.SHUFFLE)


def test_the_hash_is_splitmix64():
    outputs = hashing.combine(np.zeros(2, np.uint64), np.arange(2))
    assert outputs.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@given(st.integers(1, 3000) | st.just(70_001), st.integers(0, 2**63 - 1), st.integers(0, 9))
def test_is_a_permutation(n, seed, epoch):
    assert (np.sort(order(n, seed, epoch)) == np.arange(n)).all()


@pytest.mark.parametrize(("n", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_order_is_equally_likely(n, orders):
    tries = 200 * orders
    drawn = permute(np.tile(np.arange(n), tries), np.repeat(np.arange(tries), n), n, 0, 1)
    counts = np.array([*collections.Counter(map(bytes, drawn.reshape(-1, n))).values()])
    assert len(counts) == orders
    assert ((counts - 200) ** 2 / 200).sum() < orders + 5 * np.sqrt(2 * orders)


def test_seeds_epochs_and_neighbours_are_unrelated():
    n = 100_000
    orders = [order(n, seed, epoch) for seed in range(3) for epoch in range(3)]
    correlations = np.corrcoef([*orders, np.arange(n), np.roll(orders[0], 1)])
    assert np.abs(correlations - np.eye(11)).max() < 0.015


@given(st.integers(1, 500), st.integers(1, 40), st.integers(1, 6), st.integers(0, 99))
def test_blocks_are_a_permutation_that_keeps_each_block_in_one_window(n, block, window, seed):
    rows = permute_blocks(np.arange(n), np.zeros(n, int), n, seed, block, window)
    assert sorted(rows) == list(range(n))
    for number in np.unique(rows // block):
        assert np.ptp(np.flatnonzero(rows // block == number)) < block * window
