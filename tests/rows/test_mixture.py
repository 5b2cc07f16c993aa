import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import counting, everything, ids, numbered

ORDERS = ["even", "random", "greedy", "concat"]


def three(*lengths):
    return {
        name: numbered(n, 10_000 * i)
        for i, (name, n) in enumerate(zip("abc", lengths, strict=True))
    }


@pytest.mark.parametrize("order", ORDERS)
@given(st.tuples(*[st.integers(1, 3000)] * 3))
def test_without_weights_it_is_every_row_once_in_each_epoch(order, lengths):
    sources = three(*lengths)
    for epoch in (0, 1):
        mixed = ids(jd.Mixture(sources, order=order), epochs=epoch)
        assert sorted(mixed) == [i for rows in sources.values() for i in ids(rows)]


@pytest.mark.parametrize("order", ORDERS)
def test_draws_run_on_through_epochs(order):
    sources = {name: rows.shuffle(0) for name, rows in three(7, 11, 5).items()}
    mix = jd.Mixture(sources, {"a": 5, "b": 0, "c": 3}, order=order, size=40)
    rows = everything(mix.repeat(3))
    for i, (name, source) in enumerate(sources.items()):
        drawn = rows["tokens"][rows["source"] == i, 0].tolist()
        assert drawn == ids(source.repeat(), range(len(drawn)))
        assert mix.drawn(120)[name] == len(drawn)


@pytest.mark.parametrize("order", ORDERS[:3])
def test_a_short_run_is_a_prefix_of_a_long_one(order):
    short, long = (
        jd.Mixture([*three(9, 9, 9).values()], [3, 2, 1], order=order, size=n) for n in (50, 9000)
    )
    assert ids(short) == ids(long, range(50))


def test_even_ignores_the_order_of_the_dict_and_the_scale_of_weights():
    sources, weights = three(9, 9, 9), {"a": 1, "b": 1, "c": 2}
    other = jd.Mixture(dict(reversed(sources.items())), {"c": 0.2, "b": 0.1, "a": 0.1})
    assert ids(jd.Mixture(sources, weights), range(99)) == ids(other, range(99))


def test_megatrons_own_examples():
    sources = [*three(3, 2, 1).values()]
    greedy = jd.Mixture(sources, [0.5, 0.3, 0.2], order="greedy", size=12)
    assert everything(greedy)["source"].tolist() == [0, 1, 2, 0, 1, 0, 2, 0, 1, 0, 0, 1]
    assert everything(jd.Mixture(sources, order="greedy"))["source"].tolist() == [0, 1, 2, 0, 1, 0]


@pytest.mark.parametrize("order", ORDERS[:3])
def test_an_epoch_is_the_fewest_rows_that_show_the_large_sources(order):
    mix = jd.Mixture(
        three(50, 70, 999), {"a": 0.6, "b": 0.36, "c": 0.04}, order=order, size="epoch"
    )
    wanted = {*range(50), *range(10_000, 10_070)}
    assert wanted <= set(ids(mix)) and not wanted <= set(ids(mix)[:-1])


def test_max_epochs():
    sources, weights = three(10, 10, 5), {"a": 1, "b": 1, "c": 2}
    assert len(jd.Mixture(sources, weights, size=20, max_epochs=2)) == 20
    with pytest.raises(ValueError, match="'c'.*max_epochs"):
        jd.Mixture(sources, weights, size=24, max_epochs=2)
    nested = jd.Mixture([jd.Mixture(sources, weights, max_epochs=2)], [1])
    assert len(jd.Batches(nested, 4, steps=5)) == 5
    for steps in (6, None):
        with pytest.raises(ValueError, match="max_epochs"):
            jd.Batches(nested, 4, steps=steps)


def test_nested_and_foreign_sources():
    foreign = [{"tokens": np.array([-i]), "mask": [True]} for i in (1, 2)]
    inner = jd.Mixture({"de": numbered(1, 7), "fr": numbered(1, 8)})
    mix = jd.Mixture({"list": foreign, "web": inner}, order="concat")
    assert ids(mix) == [-1, -2, 7, 8] and everything(mix)["source"].tolist() == [0, 0, 1, 1]
    assert [jd.Batches(mix, 4).trace(0, i).source for i in (0, 2)] == ["list", "web/de"]
    foreign[1] = {"tokens": [1]}
    with pytest.raises(jd.DataError, match="columns"):
        mix.take([1, 2])


@pytest.mark.parametrize("order", ORDERS[:2])
@given(
    st.dictionaries(
        st.integers(1, 500),
        st.dictionaries(st.sampled_from("abc"), st.integers(1, 9), min_size=1),
        max_size=6,
    )
)
def test_stages_repeat_and_skip_nothing(order, stages):
    sources, first = three(999, 999, 999), {"a": 1, "b": 2, "c": 0}
    mix = jd.Mixture(sources, first, stages_by_row=stages, order=order)
    rows = mix.take(range(600))
    for i in range(3):
        drawn = rows["tokens"][rows["source"] == i, 0] - 10_000 * i
        assert drawn.tolist() == list(range(mix.drawn(600)["abc"[i]]))
    for a, b in itertools.pairwise([0, *sorted(stages), 600]):
        own = jd.Mixture(sources, dict.fromkeys("abc", 0) | stages.get(a, first), order=order)
        assert (rows["source"][a:b] == own.take(range(a, b))["source"]).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weights": {"a": 1, "b": -1}}, "'b'.*negative"),
        ({"weights": {"a": 1, "b": float("nan")}}, "'b'.*nan"),
        ({"weights": {"a": 0, "b": 0}}, "all zero"),
        ({"weights": {"a": 1}}, "'b'.*no weight"),
        ({"weights": {"a": 1, "b": 1, "x": 1}}, "'x'"),
        ({"weights": [1, 1]}, "both be dicts"),
        ({"sources": {"a": numbered(2), "b": []}}, "'b' is empty"),
        ({"sources": {"a": numbered(2), "b": jd.Windows(counting(9), 1)}}, "'b' has"),
        ({"sources": {"a": numbered(2), "b": counting(9)}}, "'b' must be Rows"),
        (
            {"sources": {"a": numbered(2), "b": numbered(2).repeat()}, "weights": None},
            "'b' is infinite",
        ),
        ({"order": "concat"}, "needs a size"),
        ({"order": "greedy", "size": 9, "stages_by_row": {4: {"a": 1}}}, "Stages"),
        ({"size": "epoch", "stages_by_row": {4: {"a": 1}}}, "Stages"),
    ],
)
def test_refusals_name_the_source(change, cause):
    arguments = {"sources": {"a": numbered(2), "b": numbered(2)}, "weights": {"a": 1, "b": 1}}
    with pytest.raises((ValueError, TypeError), match=cause):
        jd.Mixture(**arguments | change)


def test_stages_cannot_be_shuffled():
    with pytest.raises(ValueError, match="stages"):
        jd.Mixture([numbered(3)] * 2, [1, 0], stages_by_row={2: [0, 1]}, size=4).shuffle(0)


def test_rows_that_store_a_source_mix_in_any_place(tmp_path):
    jd.write(jd.Mixture([numbered(1, 5)]), tmp_path)
    sources = [jd.Samples(tmp_path), numbered(1, 6)]
    for order in (1, -1):
        mix = jd.Mixture(sources[::order])
        assert ids(mix) == [5, 6][::order] and everything(mix)["source"].tolist() == [0, 1]
