import pickle
import sys
import warnings

import cloudpickle
import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, h5, ids, numbered, python, shards


def keyed(rows, keys):
    return {"tokens": (keys >> np.uint64(40))[:, None], "mask": rows["mask"]}


def test_epochs_pass_down():
    rows = numbered(7).shuffle(0)
    epochs = [ids(rows, epochs=e) for e in range(4)]
    assert len({tuple(order) for order in epochs}) == 4
    assert ids(rows.repeat(2), epochs=1) == epochs[2] + epochs[3]
    assert ids(rows.repeat(), range(14, 21)) == epochs[2]
    assert ids(rows, [0, 0], [1, 3]) == [epochs[1][0], epochs[3][0]]
    one = numbered(1).map(keyed, seed=0)
    assert ids(one.sample(5), range(3)) == [ids(one, epochs=e)[0] for e in range(3)]
    assert len(set(ids(one.repeat(9)))) == 9


@given(st.integers(10, 200), st.integers(0, 50))
def test_the_parts_of_a_split_never_share_a_row(n, epoch):
    train, valid = numbered(n).shuffle(0).split(9, 1)
    assert sorted(ids(train.shuffle(1), epochs=epoch) + ids(valid, epochs=3)) == list(range(n))


def test_subset_and_sample():
    assert ids(numbered(10).subset("0.0-0.2,0.5-0.7")) == [0, 1, 5, 6]
    counts = np.bincount(ids(numbered(4).sample(0), range(4000)))
    assert counts.min() > 900 and len(set(counts)) > 1


@pytest.mark.parametrize(
    "call", ["shuffle(0)", "subset('0-1')", "split(1, 1)", "sample(0)", "repeat()"]
)
def test_infinite_rows_are_refused(call):
    with pytest.raises(ValueError, match="infinite"):
        eval(f"rows.{call}", {"rows": numbered(3).repeat()})


def test_indices_are_checked():
    rows = numbered(3)
    assert rows[-1]["tokens"].tolist() == [2] and rows.take([])["mask"].shape == (0, 1)
    for bad in ([3], [-1]):
        with pytest.raises(IndexError):
            rows.take(bad)
    with pytest.raises(TypeError):
        rows.take([0.5])


def test_what_a_map_gives_is_checked_and_unshared():
    batch = numbered(3).map(lambda r: {"a": r["tokens"], "b": r["tokens"]}).take([0, 1])
    assert not np.shares_memory(batch["a"], batch["b"])
    for fn, cause in [
        (lambda r: {"tokens": r["tokens"] / 2}, "integers"),
        (lambda r: {"a": r["tokens"][:1]}, "one row for each"),
        (lambda r: None, "dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            numbered(3).map(fn).take([0, 1])


def test_one_class_adds_a_kind():
    class Squares(jd.Rows):
        def __len__(self):
            return 4

        def take(self, indices, epochs=0):
            column = (np.asarray(indices) ** 2 + 100 * np.asarray(epochs))[:, None]
            return {"tokens": column, "mask": np.ones_like(column)}

    mix = jd.Mixture([Squares().repeat(2), numbered(1, 7)], order="concat")
    assert jd.Batches(mix, 9)[0]["tokens"].ravel().tolist() == [0, 1, 4, 9, 100, 101, 104, 109, 7]


def test_large_chunks_warn_once_under_a_full_shuffle(tmp_path):
    corpus = jd.Corpus(
        h5(tmp_path / "a.h5", np.arange(10**5), chunks=(50_000,), compression="gzip")
    )
    with warnings.catch_warnings(record=True, action="always") as seen:
        jd.Windows(corpus, 100).shuffle(0, block=500)
        assert not seen
        jd.Windows(corpus, 100).shuffle(0)
        jd.Windows(corpus, 100).shuffle(1)
    assert len(seen) == 1 and "block=" in str(seen[0].message)


@pytest.fixture
def every_kind(tmp_path):
    corpus = jd.Corpus(shards(tmp_path / "c", np.arange(50_000) % 23), eos_id=0)
    plain = jd.Windows(corpus, 8, targets=False)
    kinds = [
        jd.Windows(corpus, 8).shuffle(0, block=8).subset("0-0.5").repeat(2),
        jd.RandomWindows(corpus, 8, seed=0),
        jd.Packed(corpus, 8).sample(0),
        jd.Pairs(corpus, corpus, 4, 8),
        jd.Masked(plain, mask_id=30, vocab_size=31, seed=0),
        jd.Samples(h5(tmp_path / "s.h5", np.arange(960).reshape(-1, 3, 8))),
    ]
    return kinds, jd.Mixture([k.map(just_tokens) for k in kinds], [1] * 6, order="greedy", size=24)


def just_tokens(rows):
    return {"tokens": rows["tokens"]}


def test_every_kind_is_a_small_grain_source_with_one_repr(every_kind, tmp_path):
    kinds = [*every_kind[0], every_kind[1]]
    for rows in kinds:
        assert_same(grain.MapDataset.source(rows)[5], rows[5])
        assert len(pickle.dumps(rows)) < 7000
        assert all(
            v.dtype == np.int32 and v.flags.writeable and v.flags.c_contiguous
            for v in rows[5].values()
        )
    (tmp_path / "p").write_bytes(pickle.dumps(kinds[:-1]))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    assert python("-c", script, tmp_path / "p").strip() == repr(kinds[:-1])


def test_grains_worker_processes(every_kind, tmp_path):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    (tmp_path / "p").write_bytes(cloudpickle.dumps(every_kind[1]))
    (tmp_path / "workers.py").write_text("""if __name__ == "__main__":
        import pickle, sys, grain
        from absl import flags
        flags.FLAGS.mark_as_parsed()
        rows = pickle.load(open(sys.argv[1], "rb"))
        sampler = grain.samplers.IndexSampler(len(rows), grain.sharding.NoSharding(), num_epochs=1)
        workers = grain.MultiprocessingOptions(num_workers=2)
        for loader in (
            grain.DataLoader(data_source=rows, sampler=sampler, worker_count=2),
            grain.MapDataset.source(rows).to_iter_dataset().mp_prefetch(workers),
        ):
            print([row["tokens"].tolist() for row in loader])
    """)
    expected = str(every_kind[1].take(range(24))["tokens"].tolist())
    assert python(tmp_path / "workers.py", tmp_path / "p").splitlines() == [expected] * 2


def test_a_window_needs_a_block():
    with pytest.raises(ValueError, match="window counts blocks"):
        numbered(40).shuffle(0, window=2)
    order = ids(numbered(40).shuffle(0, block=4, window=2))
    assert len({row // 4 for row in order[:8]}) == 2
