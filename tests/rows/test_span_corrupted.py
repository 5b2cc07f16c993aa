import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import counting

SENTINEL, EOS, PAD = 32_099, 31_000, -1


def corrupted(tokens, length, **options):
    given = {"sentinel_id": SENTINEL, "eos_id": EOS, "seed": 0, "pad_id": PAD} | options
    return jd.SpanCorrupted(counting(tokens), length, **given)


def t5_lengths(inputs, density, mean):
    """T5's rule, as a plain loop."""

    def lengths(tokens):
        noise = round(tokens * density)
        spans = round(noise / mean)
        return tokens - noise + spans + 1, noise + spans + 1

    tokens = inputs - 1
    while lengths(tokens + 1)[0] <= inputs:
        tokens += 1
    less = int(density == 0.5 and lengths(tokens)[1] > lengths(tokens)[0])
    return tokens - less, lengths(tokens)[1] - less


def test_the_lengths_are_t5s():
    assert [t5_lengths(n, 0.15, 3) for n in (512, 1024)] == [(568, 114), (1137, 229)]
    for length, density, mean in itertools.product((512, 1024, 2048), (0.15, 0.5), (3, 8, 64)):
        rows = corrupted(9, length, density=density, mean_span=mean, sentinels=600)
        assert (rows.raw_length, rows.target_length) == t5_lengths(length, density, mean)


def merged(row, prefix):
    inputs = row["encoder_tokens"][row["encoder_segment_ids"] == 1].tolist()
    targets = row["targets"][row["mask"] == 1].tolist()
    assert inputs[: len(prefix)] == prefix and inputs.pop() == targets.pop() == EOS
    assert row["encoder_tokens"][row["encoder_mask"] == 1].tolist() == inputs[len(prefix) :]
    spans = {}
    for token in targets:
        if token > EOS:
            span = spans[token] = []
        else:
            span.append(token)
    assert (
        [i for i in inputs if i > EOS] == list(spans) == [SENTINEL - k for k in range(len(spans))]
    )
    return [token for i in inputs[len(prefix) :] for token in spans.get(i, [i])]


@given(
    st.integers(1, 150),
    st.integers(5, 40),
    st.sampled_from([0.01, 0.15, 0.5, 0.9]),
    st.sampled_from([1, 3, 64]),
    st.sampled_from([[], [7, 8]]),
)
def test_merging_the_sides_gives_back_every_token(tokens, length, density, mean, prefix):
    rows = corrupted(tokens, length, density=density, mean_span=mean, prefix=prefix)
    batch = rows.take(range(len(rows)))
    assert [token for row in rows for token in merged(row, prefix)] == list(range(tokens))
    for number, row in enumerate(rows):
        assert all((batch[name][number] == row[name]).all() for name in row)
        count, unused = row["mask"].sum(), rows.target_length - row["mask"].sum()
        assert row["tokens"].tolist() == [PAD, *row["targets"][: count - 1], *[PAD] * unused]
        assert row["positions"].tolist() == [*range(count), *[0] * unused]
        assert (row["segment_ids"] == row["mask"]).all() and (row["targets"][count:] == PAD).all()
        assert unused <= (density == 0.5) or number == len(rows) - 1


def test_all_cuts_are_equally_likely_and_new_each_epoch():
    rows = corrupted(
        9, 9, density=0.45, mean_span=1.5
    )  # 4 noisy and 5 clean tokens, in 3 runs each
    assert (rows.raw_length, len(rows)) == (9, 1)
    targets = rows.take(np.zeros(18_000, int), np.arange(18_000))["targets"]
    counts = collections.Counter(map(tuple, targets.tolist()))
    assert len(counts) == 3 * 6 and all(880 < count < 1120 for count in counts.values())
    assert set(targets[:, -2]) == {8}  # a row ends in noise


def test_settings_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="need 128 sentinels, but there are 100"):
        corrupted(9, 512, density=0.5)
    with pytest.raises(ValueError, match="need 28 sentinels, but there are 10"):
        corrupted(9, 512, sentinel_id=9)
    with pytest.raises(ValueError, match="target_length.*114"):
        corrupted(9, 512, target_length=113)
    with pytest.raises(ValueError, match="density must lie between"):
        corrupted(9, 512, density=1)


def test_it_mixes_with_pairs_and_ignores_a_loss_mask():
    corpus = jd.Corpus.from_documents([range(20)], loss_mask=[[0] * 20])
    rows = jd.SpanCorrupted(corpus, 16, sentinel_id=SENTINEL, eos_id=EOS, seed=0, target_length=8)
    mix = jd.Mixture([rows, jd.Pairs(corpus, corpus, 16, 8)], order="concat")
    assert merged(mix[0], []) + merged(mix[1], []) == list(range(20))
