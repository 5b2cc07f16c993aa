"""`pad=True` for shards. `hosts.py` and `test_killed_run.py` have it for real processes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, counting

CORPUS = jd.Corpus.from_documents([np.arange(n, n + n % 7 + 2) for n in range(1, 40)])


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.data())
def test_the_shards_are_the_batch_and_then_filler(data):
    kind = data.draw(st.sampled_from([jd.Packed, jd.Windows, jd.Examples]))
    micro = data.draw(st.sampled_from([None, 2]))
    size = (micro or 1) * data.draw(st.integers(1, 5))
    length = data.draw(st.sampled_from([None, 4]))
    train = jd.Batches(kind(CORPUS, 8).shuffle(0), size, microbatches=micro, length=length)
    hosts = data.draw(st.integers(1, 5))
    parts = [train.shard(host, hosts, pad=True) for host in range(hosts)]
    axis = 1 if micro else 0
    for step in (0, len(train) - 1):
        whole, count = train[step], train[step]["mask"].shape[axis]
        joined = {name: np.concatenate([p[step][name] for p in parts], axis) for name in whole}
        assert joined["mask"].shape[axis] == count + -count % hosts
        assert_same({name: v.take(range(count), axis) for name, v in joined.items()}, whole)
        added = {name: np.delete(v, range(count), axis) for name, v in joined.items()}
        assert not added["mask"].any() and (added.get("index", np.array(-1)) == -1).all()
        assert all(part.state(step + 1) == train.state(step + 1) for part in parts)
    found = [(part, at) for part in parts for at in part.locate(document=5)]
    assert len(found) == len(train.locate(document=5))
    assert all(5 in part.trace(*at).documents for part, at in found)


def test_a_filler_row_is_traced_as_one():
    last = jd.Batches(jd.Windows(counting(99), 4), 5).shard(1, 2, pad=True)
    assert [last.trace(0, row).padding for row in range(3)] == [False, False, True]
    assert repr(last).endswith(".shard(1, 2, pad=True)")


def test_hosts_may_divide_their_shards_in_different_ways():
    train = jd.Batches(jd.Windows(counting(99), 1), 7)
    halves = [train.shard(host, 2, pad=True) for host in range(2)]
    parts = [half.shard(i, n)[0] for half, n in zip(halves, (3, 2), strict=True) for i in range(n)]
    assert [int(t) for part in parts for t in part["tokens"][part["mask"] == 1]] == list(range(7))


def test_the_refusals_remedies_work():
    rows = jd.Windows(counting(97), 4)
    with pytest.raises(ValueError, match="such as 4 or 8. Or .* pad=True"):
        jd.Batches(rows, 6).shard(0, 4)
    weighted = rows.map(lambda r: {"tokens": r["tokens"], "weights": r["mask"] / 2})
    with pytest.raises(ValueError, match=r"pad=True needs a mask .* filler=\{'weights': 0\}"):
        jd.Batches(weighted, 6).shard(0, 4, pad=True)
    assert (
        not jd.Batches(weighted, 6, filler={"weights": 0}).shard(3, 4, pad=True)[0]["weights"].any()
    )
    assert jd.Batches(weighted, 8).shard(3, 4, pad=True)[0]["weights"].all()


def test_weights_beside_a_mask_must_be_named():
    rows = jd.Windows(counting(97), 4).map(lambda r: r | {"scale": r["mask"] / 2})
    with pytest.raises(ValueError, match=r"filler=\{'scale': 0\}"):
        jd.Batches(rows, 6).shard(0, 4, pad=True)
    assert not jd.Batches(rows, 6, filler={"scale": 0}).shard(3, 4, pad=True)[0]["scale"].any()


@pytest.mark.parametrize(
    "rows",
    [
        jd.Pairs(CORPUS, CORPUS, 8, 8),
        jd.Zip(**{side: jd.Examples(CORPUS, 8) for side in ("chosen", "rejected")}),
        jd.Masked(jd.Windows(CORPUS, 8, targets=False), mask_id=99, vocab_size=100, seed=0),
    ],
    ids=["Pairs", "Zip", "Masked"],
)
def test_built_in_rows_need_no_filler(rows):
    filler = jd.Batches(rows, 1).shard(1, 2, pad=True)[0]
    losses = [name for name in filler if name.endswith("mask") and "encoder" not in name]
    assert losses and not any(filler[name].any() for name in losses)
