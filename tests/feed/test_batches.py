import itertools

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, counting, documents, numbered, shards


def test_a_last_batch_repeats_its_last_row_unscored():
    batches = jd.Batches(numbered(5), 4)
    assert_same(batches[1], {"tokens": [[4]] * 4, "mask": [[1], [0], [0], [0]]})
    assert [batches.trace(1, row).padding for row in (0, 1)] == [False, True]
    assert len(jd.Batches(numbered(5), 4, remainder="drop")) == 1
    with pytest.raises(IndexError):
        batches[2]


def test_it_is_a_grain_dataset():
    batches = jd.Batches(numbered(6), 2)
    assert isinstance(batches, grain.MapDataset)
    firsts = batches.repeat(2)[1:].map(lambda batch: batch["tokens"][0, 0])
    assert list(firsts) == [2, 4, 0, 2, 4] and len(list(batches.to_iter_dataset())) == 3


@given(
    st.integers(1, 60),
    st.sampled_from([1, 2, 3, 6]),
    st.sampled_from([None, 2]),
    st.sampled_from([None, 2]),
)
def test_any_host_count_gives_the_same_global_batch(n, hosts, microbatches, length):
    rows = jd.Mixture([jd.Windows(counting(n + 1), 4).shuffle(0), jd.Windows(counting(9), 4)])
    batches = jd.Batches(rows, 12, microbatches=microbatches, length=length)
    flat = jd.Batches(rows, 12, length=length)
    for step in range(len(batches)):
        parts = [batches.shard(host, hosts)[step] for host in range(hosts)]
        for name, whole in batches[step].items():
            assert (
                np.concatenate([p[name] for p in parts], int(bool(microbatches))) == whole
            ).all()
            rows = whole.reshape(flat[step][name].shape)
            is_filler = [batches.trace(step, row).padding for row in range(len(rows))]
            assert (rows[np.argsort(is_filler, kind="stable")] == flat[step][name]).all()


@given(st.integers(1, 24), st.sampled_from([2, 3, 4, 6]), st.sampled_from([None, 2]))
def test_the_real_rows_of_a_last_batch_are_spread_over_its_microbatches(n, count, length):
    rows = jd.Examples(jd.Corpus.from_documents(documents([5] * n)), 4)
    batches = jd.Batches(rows, 12, microbatches=count, length=length)
    step = len(batches) - 1
    real = (batches[step]["index"] >= 0).sum(1)
    assert real.max() - real.min() <= 1 and real.sum() == (n - 12 * step) * (2 if length else 1)
    for mine in (batches, batches.shard(1, 2) if 12 // count % 2 == 0 else batches):
        indices = mine[step]["index"].ravel()
        for document in range(12 * step, n):
            held = np.flatnonzero(indices == document).tolist()
            assert mine.locate(document=document) == [(step, row) for row in held]
            assert all(mine.trace(step, row).documents == [document] for row in held)


@given(
    st.dictionaries(st.integers(1, 12), st.integers(1, 5), max_size=3),
    st.lists(st.tuples(st.integers(0, 12), st.integers(1, 4)), max_size=5),
)
def test_ramps_and_skips_against_a_list(ramp, skips):
    sizes = {0: 3} | ramp
    counts = [sizes[max(s for s in sizes if s <= step)] for step in range(200)]
    starts, left = [0, *itertools.accumulate(counts)], list(range(120))
    for first, count in skips:
        del left[starts[first] : starts[first + count]]
    batches = jd.Batches(numbered(120), sizes, skip=[range(a, a + n) for a, n in skips])
    expected = [left[a:b] for a, b in itertools.pairwise(starts) if a < len(left)]
    assert [b["tokens"][b["mask"] == 1].tolist() for b in batches] == expected
    assert [batches.position(step) for step in range(len(batches))] == [e[0] for e in expected]


def test_growing_the_context_repeats_and_skips_nothing():
    corpus = jd.Corpus.from_documents(documents([6, 4, 9, 3, 7, 9, 5, 4]))
    rows = jd.Mixture([jd.Packed(corpus, 8, attention_span=True)])
    growing, whole = jd.Batches(rows, 2, length={0: 4, 2: 8}), jd.Batches(rows, 2)
    assert [b["tokens"].shape for b in growing] == [(4, 4), (4, 4), (2, 8)]
    for step, batch in enumerate(growing):
        assert (batch["targets"].ravel() == whole[step]["targets"].ravel()).all()
        for i, segments in enumerate(batch["segment_ids"].tolist()):
            runs = [len(list(run)) for s, run in itertools.groupby(segments) if s]
            used = slice(sum(runs))
            assert segments[used] == [s for s, n in enumerate(runs, 1) for _ in range(n)]
            assert batch["positions"][i, used].tolist() == [p for n in runs for p in range(n)]
            assert batch["attention_span"][i, used].tolist() == [
                p for n in runs for p in range(n)[::-1]
            ]
            if not (trace := growing.trace(step, i)).padding:
                traced = {t for _, a, b in trace.spans for t in corpus[a:b]}
                assert traced == {*batch["tokens"][i, used], *batch["targets"][i, used]}


def test_a_trace_names_the_files(tmp_path):
    windows = jd.Windows(jd.Corpus(shards(tmp_path, np.arange(30))).subset("0.2-1"), 8)
    trace = jd.Batches(jd.Mixture({"web": windows.subset("0-1")}, {"web": 1}), 2).trace(3, 0)
    assert (trace.source, trace.epoch) == ("web", 2)
    assert trace.spans == [(str(tmp_path / "0000.h5"), 6, 10), (str(tmp_path / "0001.h5"), 0, 5)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda r: jd.Batches(r, 4, steps=4), "repeat"),
        (lambda r: jd.Batches(r, {5: 4}), "step 0"),
        (lambda r: jd.Batches(r, 40, remainder="drop"), "no batch"),
        (lambda r: jd.Batches(r, 4, microbatches=3), "3 or 6"),
        (lambda r: jd.Batches(r, {0: 4, 1: 6}).shard(0, 4), "step 1.*4 or 8"),
        (lambda r: jd.Batches(r, 4).shard(2, 2), "host"),
        (lambda r: jd.Batches(r, 4, length=2), "divide"),
        (lambda r: jd.Batches(r, 4, skip=[3]), "range"),
        (lambda r: jd.Batches(r, 4, skip=[range(1, 1)]), "empty"),
        (lambda r: jd.Batches(r, 4, skip=[range(3)]), "all 10 rows"),
        (lambda r: jd.Batches([], 4), "empty"),
        (lambda r: jd.Batches([{"x": 1}] * 5, 4), "drop"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make(numbered(10))


def test_repeat_takes_grains_keyword_and_that_of_rows():
    batches = jd.Batches(numbered(4), 2)
    assert len(batches.repeat(num_epochs=3, reseed_each_epoch=True)) == 6
    assert len(batches.repeat(epochs=3)) == 6
