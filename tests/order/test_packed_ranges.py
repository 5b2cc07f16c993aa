import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxlm_data.order.packed_ranges import pack_ranges, unpack_ranges
from jaxlm_data.order.ranges import merge_ranges

distances = st.integers(1, 9) | st.integers(1, 2**50) | st.integers(1, 9).map(lambda n: n * 4095)


@given(st.lists(st.tuples(distances, distances), min_size=1, max_size=40))
def test_any_ranges_come_back(pairs):
    starts, stops = np.cumsum(pairs).reshape(-1, 2).T - 1
    assert np.array_equal(unpack_ranges(pack_ranges(starts, stops)), [starts, stops])


def test_half_of_the_windows_take_little_over_a_bit_each():
    starts = 1 + 3001 * np.flatnonzero(np.random.default_rng(0).random(100_000) < 0.5)
    assert len(pack_ranges(*merge_ranges(starts, starts + 3001))) < 1.2 * 100_000 / 8
