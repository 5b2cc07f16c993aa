import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxlm_data.rows.packed import pack


@given(
    st.sampled_from([7, 64, 130, 4096, 9000]), st.sampled_from([1, 2, 3, 10**6]), st.integers(0, 99)
)
def test_fills_bins_as_a_plain_best_fit_does(capacity, most, seed):
    sizes = np.random.default_rng(seed).integers(0, capacity + 1, 80).astype(np.int32)
    expected = []  # the bin that was used last comes first
    for size in sorted(sizes[sizes > 0], reverse=True):
        fitting = [b for b in expected if sum(b) + size <= capacity and len(b) < most]
        chosen = max(fitting, key=sum, default=[])
        expected = [[*chosen, size], *(b for b in expected if b is not chosen)]
    items, starts = pack(sizes, capacity, most)
    assert sorted(items) == np.flatnonzero(sizes).tolist()
    assert sorted(sizes[b].tolist() for b in np.split(items, starts[1:-1])) == sorted(expected)
