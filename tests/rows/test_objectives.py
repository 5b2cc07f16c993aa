import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, counting, documents, everything, h5


def test_masking_rates():
    corpus = jd.Corpus.from_documents([np.arange(200_000) % 995 + 5])
    windows = jd.Windows(corpus, 50, targets=False)
    masked = jd.Masked(windows, mask_id=3, vocab_size=1000, seed=0, special_ids=[0, 1, 2, 4])
    rows = everything(masked)
    picked = rows["mask"] == 1
    now, before = rows["tokens"][picked], rows["targets"][picked]
    assert (rows["targets"] == everything(windows)["tokens"]).all()
    assert (rows["tokens"] == rows["targets"])[~picked].all()
    assert picked.mean() == pytest.approx(0.15, abs=0.002)
    assert np.abs(picked.mean(0) - 0.15).max() < 0.025
    assert [(now == 3).mean(), (now == before).mean()] == pytest.approx([0.8, 0.1], abs=0.01)
    swapped = now[(now != 3) & (now != before)]
    assert swapped.min() == 5 and swapped.max() == 999
    assert_same(masked[7], {name: values[7] for name, values in rows.items()})
    assert (masked.take([7], 1)["mask"] != rows["mask"][7]).any()


@given(st.integers(1, 60), st.integers(0, 3), st.integers(0, 99))
def test_only_eligible_tokens_are_picked_and_at_least_one(n, overlap, seed):
    options = {"overlap": overlap, "targets": False, "prefix": [1], "suffix": [2], "pad_id": 99}
    windows = jd.Windows(counting(n, 10), 7, **options)
    mixed = jd.Mixture([windows.map(dict)])
    rows = everything(
        jd.Masked(mixed, mask_id=3, vocab_size=99, seed=seed, special_ids=range(10, 16))
    )
    plain = everything(windows)
    eligible = (plain["mask"] == 1) & (plain["tokens"] >= 16)
    assert not rows["mask"][~eligible].any() and (rows["mask"].any(1) == eligible.any(1)).all()
    assert (rows["segment_ids"] == (plain["tokens"] != 99)).all()


def test_masking_ready_made_rows_and_refusing_shifted_ones(tmp_path):
    stored = jd.Samples(h5(tmp_path / "a.h5", [[[5, 6, 0], [1, 1, 0]]]), columns=["tokens", "mask"])
    assert jd.Masked(stored, mask_id=1, vocab_size=9, seed=0)[0]["segment_ids"].tolist() == [
        1,
        1,
        0,
    ]
    with pytest.raises(ValueError, match="targets=False"):
        jd.Masked(jd.Windows(counting(9), 4), mask_id=1, vocab_size=9, seed=0)


@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from(["head", "tail"]), st.integers(0, 2))
def test_pairs_against_a_plain_loop(a, b, keep, starts):
    inputs, targets = documents([2, a], 100), documents([2, b], 200)
    marks = {
        "input_prefix": [1],
        "input_suffix": [2],
        "target_prefix": [3] * starts,
        "target_suffix": [4],
    }
    corpora = map(jd.Corpus.from_documents, (inputs, targets))
    row = jd.Pairs(*corpora, 6, 5, keep=keep, pad_id=9, **marks)[1]
    body = list(inputs[1][:4] if keep == "head" else inputs[1][-4:])
    text = [3] * starts + list(targets[1][: 5 - starts]) + [4]
    expected = {
        "encoder_tokens": [1, *body, 2],
        "encoder_mask": [0] + [1] * len(body),
        "encoder_segment_ids": [1] * (len(body) + 2),
        "tokens": text[:-1],
        "targets": text[1:],
        "mask": [int(i != 3) for i in text[1:]],
        "segment_ids": [1] * (len(text) - 1),
        "positions": list(range(len(text) - 1)),
    }
    pads = {k: [9 * k.endswith(("tokens", "targets"))] * 6 for k in expected}
    assert_same(row, {k: (v + pads[k])[: 6 if "encoder" in k else 5] for k, v in expected.items()})


def test_denoising_changes_the_encoders_tokens_alone():
    corpus = jd.Corpus.from_documents(documents([8] * 20, 10))
    pairs = jd.Pairs(corpus, corpus, 12, 12, input_prefix=[1])
    noisy = everything(jd.Masked(pairs, mask_id=2, vocab_size=200, seed=0, column="encoder_tokens"))
    clean = everything(pairs)
    changed = noisy.pop("encoder_tokens") != clean.pop("encoder_tokens")
    assert changed.any() and not changed[clean["encoder_mask"] == 0].any()
    assert_same(noisy, clean)
    with pytest.raises(ValueError, match="20 and 1 documents"):
        jd.Pairs(corpus, counting(5), 4, 4)


def test_padding_that_a_map_has_moved_is_not_guessed():
    rows = jd.Windows(counting(2), 8, targets=False).map(lambda r: {k: r[k][:, ::-1] for k in r})
    with pytest.raises(ValueError, match="segment_ids"):
        jd.Masked(rows, mask_id=1, vocab_size=9, seed=0)[0]
