"""`shuffle(group=…)` and `Batches(buckets=…)`."""

import warnings

import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, documents, numbered

BUCKETS = [128, 192, 256, 384, 512, 768, 1280, 2048]


def examples(lengths, length, **options):
    """Document i fills lengths[i] slots."""
    return jd.Examples(jd.Corpus.from_documents(documents(np.add(lengths, 1))), length, **options)


def log_normal(count, seed=0, median=300):
    return (
        np.random.default_rng(seed).lognormal(np.log(median), 0.8, count).clip(1, 2048).astype(int)
    )


def order(rows, epoch=0):
    return rows.take(range(len(rows)), epoch)["index"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=60),
    group=st.integers(1, 9),
    seed=st.integers(0, 3),
)
def test_each_epoch_has_each_row_once_in_groups_and_runs_backwards(lengths, group, seed):
    rows, count = examples(lengths, 12).shuffle(seed, group=group), len(lengths)
    orders = [order(rows, epoch).tolist() for epoch in range(3)]
    for each in orders:
        assert sorted(each) == list(range(count))
        for at in range(0, count, group):  # which lies within two pools, of two groups each
            held = np.take(lengths, each[at : at + group])
            assert sum(held.min() < n < held.max() for n in lengths) < 4 * group
    train = jd.Batches(rows.repeat(3), count)
    for document in range(0, count, 5):
        expected = [(epoch, each.index(document)) for epoch, each in enumerate(orders)]
        assert train.locate(document=document) == expected


@pytest.mark.parametrize("kind", ["right", "left", "zip"])
def test_log_normal_lengths_leave_under_30_percent_padding(kind):
    lengths, side, buckets = log_normal(2003), "", BUCKETS
    rows = examples(lengths, 2048, pad="left" if kind == "left" else "right")
    if kind == "zip":  # a prompt that both share, and two answers of unrelated lengths
        prompt, side = log_normal(2003, median=200), "a_"
        buckets = [224, 320, 416, 544, 704, 960, 1344, 2048]
        a, b = ((prompt + log_normal(2003, seed, 100)).clip(1, 2048) for seed in (1, 2))
        rows, lengths = jd.Zip(a=examples(a, 2048), b=examples(b, 2048)), np.append(a, b)
    train = jd.Batches(rows.shuffle(0, group=16), 16, epochs=2, buckets=buckets)
    with iter(jd.Loader(train)) as iterator:
        batches, delivered = list(iterator), iterator.metrics()["tokens"]
    masks = [values for batch in batches for name, values in batch.items() if "mask" in name]
    assert sum(mask.sum() for mask in masks) == 2 * lengths.sum()
    assert 2 * lengths.sum() > 0.7 * sum(mask.size for mask in masks)
    assert delivered == sum(mask[mask.any(1)].size for mask in masks)
    widths = np.array([batch[f"{side}tokens"].shape[1] for batch in batches[:124]])
    assert len(set(widths)) >= 7
    for quarter in widths.reshape(4, -1):
        assert quarter.min() <= 256 and quarter.max() >= 768


def test_groups_are_new_in_each_epoch_and_do_not_follow_the_corpus():
    rows = examples([5] * 400 + [9] * 3, 9).shuffle(0, group=8)
    first, second = (order(rows, epoch)[:400].reshape(-1, 8) for epoch in (0, 1))
    assert len({frozenset(each) for each in [*first, *second]}) == 100
    assert np.mean([len(set(each < 200)) == 2 for each in first]) > 0.9  # as of sorted classes
    rows = examples(np.arange(1, 44), 43).shuffle(0, group=8)
    assert len({row for epoch in range(200) for row in order(rows, epoch)[40:]}) == 43


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    pairs=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 8)), min_size=5, max_size=40),
    buckets=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    pads=st.tuples(*[st.sampled_from(["left", "right"])] * 2),
    microbatches=st.sampled_from([None, 2]),
    hosts=st.integers(1, 5),
)
def test_a_batch_is_the_whole_one_less_its_padding(pairs, buckets, pads, microbatches, hosts):
    a, b = np.transpose(pairs)
    rows = jd.Zip(a=examples(a, 12, pad=pads[0]), b=examples(b, 8, pad=pads[1])).shuffle(0, group=4)
    options = {"epochs": 2, "microbatches": microbatches, "skip": [range(1, 2)]}
    whole = jd.Batches(rows, 4, exclude={2: [0]}, **options)
    cut = jd.Batches(rows, 4, exclude={2: [0]}, buckets=buckets, **options)
    for step, batch in enumerate(jd.Batches(rows, 4, **options)):
        needed = max(batch[f"{side}_segment_ids"].sum(-1).max() for side in "ab")
        length = min(n for n in [*buckets, 12] if n >= needed)
        for host in range(hosts):
            expected = whole.shard(host, hosts, pad=True)[step]
            for name, values in expected.items():
                if not name.endswith("index"):
                    is_left = pads[name[0] == "b"] == "left"
                    expected[name] = values[..., -length:] if is_left else values[..., :length]
            assert_same(cut.shard(host, hosts, pad=True)[step], expected)
    state = whole.state(1)
    for step, batch in enumerate(jd.Loader(cut, state=state), 1):
        assert_same(batch, cut[step])


def test_choosing_a_bucket_reads_no_other_hosts_rows():
    asked = []
    rows = examples(log_normal(64), 2048).map(lambda batch: asked.append(batch["index"]) or batch)
    host = jd.Batches(rows.shuffle(0, group=8), 8, buckets=BUCKETS).shard(1, 4)
    asked.clear()
    own = host[3]["index"].tolist()
    assert [each.tolist() for each in asked] == [own] and len(own) == 2


def test_a_resume_checks_the_group_and_a_phase_may_change_it():
    rows = examples(log_normal(50), 2048)
    ran = jd.Batches(rows.shuffle(0, group=8), 8, epochs=2, buckets=BUCKETS)
    for other in (rows.shuffle(0), rows.shuffle(0, group=4)):
        with pytest.raises(jd.ResumeError, match="group of shuffle"):
            jd.Batches(other, 8, epochs=2).check(ran.state(2))
    later = jd.Batches(rows.shuffle(0, group=4), 4, epochs=1, buckets=BUCKETS, after=ran.seen(2))
    numbers = np.concatenate([batch["index"] for batch in [ran[0], ran[1], *later]])
    assert sorted(numbers[numbers >= 0]) == list(range(50))


def test_pairs_and_a_maps_own_columns_are_cut():
    inputs, targets = (jd.Corpus.from_documents(documents(n)) for n in ([3, 9], [2, 2]))
    rows = jd.Pairs(inputs, targets, 16, 6, target_prefix=[1], target_suffix=[2])
    rows = rows.map(lambda batch: batch | {"weights": batch["mask"] / 2})
    train = jd.Batches(rows, 1, buckets=[4, 12])
    shapes = [(batch["encoder_tokens"].shape[1], batch["weights"].shape[1]) for batch in train]
    assert shapes == [(4, 4), (12, 6)]
    assert grain.experimental.get_element_spec(train)["tokens"].shape == (1, None)
    assert "padding: 1⟧" in jd.show(train, 0)


def test_what_could_cut_a_token_is_refused_and_works_after_the_buckets():
    left, right = (examples([2, 3], 8, pad=pad) for pad in ("left", "right"))
    pairs = jd.Zip(chosen=right, rejected=right)
    functions = {
        "renamed or resized": lambda batch: jd.to_dpo(batch, 4, 4),
        "which axes": lambda batch: batch | {"sees": jd.causal_mask(batch["chosen_segment_ids"])},
        "moved or added": lambda batch: batch | {"chosen_tokens": batch["chosen_tokens"][:, ::-1]},
    }
    shifted = left.map(lambda batch: batch | {"weights": np.roll(batch["mask"], -1, 1)})
    with pytest.raises(ValueError, match="would cut 'weights'"):
        jd.Batches(shifted, 2, buckets=[3])[0]
    for cause, function in functions.items():
        with pytest.raises(ValueError, match=rf"{cause}.*Loader\(batches\).map"):
            jd.Batches(pairs.map(function), 2, buckets=[4])[0]
        (batch,) = jd.Loader(jd.Batches(pairs, 2, buckets=[4])).map(function)
        assert all(4 in values.shape or values.ndim == 1 for values in batch.values())
    for cause, make in {
        "the same pad": lambda: jd.Batches(jd.Mixture([left, right]), 2, buckets=[4]),
        "each length in buckets": lambda: jd.Batches(left, 2, buckets=[9]),
        "at least one": lambda: jd.Batches(left, 2, buckets=[]),
        "only one": lambda: jd.Batches(left, 2, buckets=[4], length=4),
        "Foreign does not say": lambda: jd.Batches(list(left), 2, buckets=[4]),
        "Shuffle only here": lambda: examples(range(1, 9), 8).shuffle(0).shuffle(0, group=2),
        "Give one": lambda: numbered(9).shuffle(0, block=2, group=2),
    }.items():
        with pytest.raises(ValueError, match=cause):
            make()


def test_batches_that_straddle_groups_are_warned_of():
    rows = examples(log_normal(50), 2048)
    grouped = rows.shuffle(0, group=8)
    for remedy, wrong, size in (
        ("epochs in place of repeat", grouped.repeat(), 8),
        ("Make group the batch size", grouped, 16),
        ("shuffle that mixture", jd.Mixture([grouped, grouped]), 8),
    ):
        with pytest.warns(UserWarning, match=remedy):
            jd.Batches(wrong, size, buckets=BUCKETS)
    with warnings.catch_warnings(action="error"):
        jd.Batches(grouped, 4, epochs=3, buckets=BUCKETS)
        jd.Batches(jd.Mixture([rows, rows]).shuffle(0, group=8), 8, epochs=2, buckets=BUCKETS)


def test_a_config_groups_a_source_or_a_mixture(tmp_path):
    rows = examples(log_normal(50), 2048)
    jd.write(rows.corpus, tmp_path / "data")
    source = {"path": str(tmp_path / "data"), "rows": "examples"}
    keys = {"length": 2048, "batch_size": 8, "epochs": 2, "buckets": BUCKETS}
    mixed = {"sources": {"a": source, "b": source}}, jd.Mixture({"a": rows, "b": rows})
    for given_as, python in ((source, rows), mixed):
        train = jd.load_config(keys | {"sources": {"all": given_as | {"group": 8}}}).train
        expected = jd.Batches(python.shuffle(0, group=8), 8, epochs=2, buckets=BUCKETS)
        for ours, theirs in zip(train, expected, strict=True):
            np.testing.assert_array_equal(ours["tokens"], theirs["tokens"])
    with pytest.raises(ValueError, match="group makes a shuffle"):
        jd.load_config(keys | {"sources": {"a": source | {"group": 8, "shuffle": False}}})


def test_a_changed_zip_is_told_to_start_anew_since_it_has_no_unread_rest():
    pairs = jd.Zip(a=examples(range(1, 9), 8), b=examples(range(1, 9), 8))
    ran, regrouped = jd.Batches(pairs.shuffle(0, group=2), 2), pairs.shuffle(0, group=4)
    with pytest.raises(jd.ResumeError, match="mix them in under a new name, and give.*after="):
        jd.Batches(regrouped, 2, epochs=2).check(state := ran.state(4))
    later = jd.Batches(jd.Mixture({"again": regrouped}), 2, after=ran.seen(state))
    numbers = [number for batch in jd.Loader(later, state=state) for number in batch["a_index"]]
    assert sorted(numbers) == list(range(8))
