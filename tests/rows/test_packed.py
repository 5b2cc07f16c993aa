import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.rows import packed
from tests.helpers import assert_same, documents, everything, h5


def segments(rows):
    for row in rows:
        for number in range(1, row["segment_ids"].max() + 1):
            yield {
                name: values[row["segment_ids"] == number].tolist() for name, values in row.items()
            }


def test_cerebrass_older_convention():
    corpus = jd.Corpus.from_documents([[11, 12, 13, 2], [21, 22, 2]])
    assert {
        k: v.tolist() for k, v in jd.Packed(corpus, 7, attention_span=True, pad_id=2)[0].items()
    } == {
        "tokens": [11, 12, 13, 21, 22, 2, 2],
        "targets": [12, 13, 2, 22, 2, 2, 2],
        "mask": [1, 1, 1, 1, 1, 0, 0],
        "segment_ids": [1, 1, 1, 2, 2, 0, 0],
        "positions": [0, 1, 2, 0, 1, 0, 0],
        "attention_span": [2, 1, 0, 1, 0, 0, 0],
    }


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=30),
    st.integers(1, 16),
    st.sampled_from(["fold", "drop", "truncate"]),
    st.integers(2, 5),
    st.sampled_from([None, 1, 2]),
    st.booleans(),
    st.booleans(),
)
def test_against_a_plain_loop(lengths, length, long, least, most, shift, with_loss):
    docs = documents(lengths)
    corpus = jd.Corpus.from_documents(
        docs, loss_mask=[d % 7 < 2 for d in docs] if with_loss else None
    )
    rows = jd.Packed(corpus, length, long=long, targets=shift, min_length=least, max_segments=most)
    expected = []
    for doc in (d.tolist() for d in docs if len(d) >= least):
        inputs = doc[: len(doc) - shift]
        pieces = [inputs[i : i + length] for i in range(0, len(inputs), length)]
        expected += pieces if long == "fold" else pieces[: long == "truncate" or len(pieces) == 1]
    scored = [p for p in expected if not with_loss or any((i + shift) % 7 < 2 for i in p)]
    found = list(segments(rows))
    assert sorted(segment["tokens"] for segment in found) == scored
    for segment in found:
        targets = [i + shift for i in segment["tokens"]]
        assert segment.get("targets", targets) == targets
        assert segment["mask"] == [not with_loss or i % 7 < 2 for i in targets]
        assert segment["positions"] == list(range(len(targets)))
        assert segment["segment_ids"][0] <= (most or length)
    stats = rows.stats
    assert stats.real_slots == sum(map(len, scored)) == len(rows) * length - stats.padding_slots
    assert stats.dropped_no_loss_pieces == len(expected) - len(scored)
    kept = stats.documents - stats.dropped_short_documents - stats.dropped_long_documents
    lost = stats.dropped_short_tokens + stats.dropped_long_tokens + stats.truncated_tokens
    assert stats.real_slots + stats.dropped_no_loss_slots + shift * kept + lost == len(corpus)


def test_short_prob_cuts_that_share():
    rows = jd.Packed(jd.Corpus.from_documents(documents([20] * 1000)), 64, short_prob=0.3, seed=1)
    sizes = np.array([len(segment["tokens"]) for segment in segments(rows)])
    assert len(sizes) == 1000 and set(sizes) == set(range(1, 20))
    assert 250 < (sizes < 19).sum() == rows.stats.shortened_documents < 350


def test_rows_do_not_run_from_long_to_short():
    corpus = jd.Corpus.from_documents(documents(np.random.default_rng(0).integers(2, 90, 3000)))
    longest = everything(jd.Packed(corpus, 64))["positions"].max(1)
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.1


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="eos_id"):
        jd.Packed(jd.Corpus(h5(tmp_path / "a.h5", [1, 2, 3])), 4)
    tuning = jd.Corpus.from_documents([range(6)], loss_mask=[[1] * 6])
    assert len(jd.Packed(tuning, 5)) == 1
    with pytest.raises(ValueError, match="Choose long="):
        jd.Packed(tuning, 4)


def test_the_plan_is_cached(tmp_path, monkeypatch):
    path = h5(tmp_path / "a.h5", np.arange(999) % 13)
    first = everything(jd.Packed(jd.Corpus(path, eos_id=0), 32))
    monkeypatch.setattr(packed, "pack", None)
    assert_same(everything(jd.Packed(jd.Corpus(path, eos_id=0), 32)), first)


def test_dropped_documents_are_easy_to_see():
    corpus = jd.Corpus.from_documents([[1, 2, 3], range(9)])
    assert str(jd.Packed(corpus, 4, long="drop").stats) == (
        "documents=2, rows=1, real_slots=2, padding_slots=2, dropped_long_documents=1, "
        "dropped_long_tokens=9"
    )
    with pytest.raises(ValueError, match="is empty.*long='drop'.*longer ones"):
        jd.Batches(jd.Packed(corpus, 1, long="drop"), size=1)
