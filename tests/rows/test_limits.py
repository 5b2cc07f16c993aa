"""Limits on epochs and on memory, weights from arrays, and sources without rows."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import counting, ids, numbered

TEN = numbered(10)
SOURCES = {
    "infinite repeat": (TEN.shuffle(0).repeat().map(dict), "a"),
    "sample": (TEN.sample(0), "a"),
    "random windows": (jd.RandomWindows(counting(10), 1, seed=0, targets=False), "a"),
    "infinite mixture": (jd.Mixture({"b": TEN}, {"b": 1}), "a/b"),
    "long mixture": (jd.Mixture({"b": TEN}, {"b": 1}, size=200).shuffle(0), "a/b"),
    "repeated mixture": (jd.Mixture({"b": jd.Mixture({"c": TEN})}).shuffle(0).repeat(), "a/b/c"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_max_epochs_reaches_the_leaves(name):
    source, path = SOURCES[name]
    mix = jd.Mixture({"a": source}, {"a": 1}, max_epochs=1.5)
    assert len(jd.Batches(mix, 1, steps=15)) == 15
    with pytest.raises(ValueError, match=f"1.6 epochs from source '{path}'"):
        jd.Batches(mix, 1, steps=16)
    with pytest.raises(ValueError, match="infinite run.*steps="):
        jd.Batches(mix, 1)


def test_a_counted_repeat_is_one_epoch():
    for source in (TEN.repeat(3), jd.Mixture([TEN]).repeat(3)):
        assert len(jd.Mixture([source], max_epochs=1)) == 30
        with pytest.raises(ValueError, match="max_epochs"):
            jd.Mixture([source], [1], size=31, max_epochs=1)


@pytest.mark.parametrize("number", [np.float32, np.array, jnp.float32, jnp.asarray])
def test_weights_may_be_scalars_of_arrays(number):
    sources = [TEN, numbered(10, 10)]
    plain = jd.Mixture(sources, [0.1, 0.7], stages_by_row={9: [0.3, 0.1]})
    for weights in ([number(0.1), number(0.7)], jnp.array([0.1, 0.7])):
        mix = jd.Mixture(sources, weights, stages_by_row={9: [number(0.3), number(0.1)]})
        assert repr(mix) == repr(plain) and ids(mix, range(30)) == ids(plain, range(30))
    assert list(map(len, TEN.split(number(0.3), number(0.7)))) == [3, 7]
    assert jd.Mixture(sources, jnp.array([1, 3], jnp.bfloat16)).drawn(4) == [1, 3]
    with pytest.raises(ValueError, match=r"but is -0\.1\.$"):
        jd.Mixture(sources, [number(-0.1), 1])
    with pytest.raises(ValueError, match=r"weights \{'a': 0\.1\}"):
        jd.Mixture(sources, {"a": number(0.1)})
    with pytest.raises(TypeError, match="must be a number"):
        jd.Mixture(sources, [jnp.asarray(True), 1])


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: jd.Batches(rows, 2),
        lambda rows: jd.Batches(rows.shuffle(0, block=4), 2, length=2),
        lambda rows: jd.Mixture([rows.shuffle(0)]),
        lambda rows: jd.Mixture([jd.Windows(counting(9), 4, targets=False), rows], [1, 0]),
        lambda rows: rows.repeat(),
        lambda rows: rows.sample(0),
        lambda rows: rows.subset("0-1"),
        lambda rows: rows.map(dict).shapes,
        lambda rows: jd.Masked(rows.map(dict), mask_id=1, vocab_size=9, seed=0),
    ],
)
def test_empty_rows_are_named(use):
    with pytest.raises(ValueError, match=r"Windows\(.* is empty.*remainder='pad'"):
        use(jd.Windows(counting(3), 4, targets=False, remainder="drop"))
    use(jd.Windows(counting(3), 4, targets=False, remainder="pad"))


def test_a_split_needs_rows_and_two_parts():
    with pytest.raises(ValueError, match=r"Windows\(.* is empty"):
        jd.Windows(counting(3), 4, remainder="drop").split(1, 1)
    for whole in (counting(100), jd.Windows(counting(100), 1, targets=False)):
        with pytest.raises(ValueError, match=r"only 0.9.*split\(0.9, 0.1\)"):
            whole.split(0.9)
    assert list(map(len, whole.split(0.9, 0.1))) == [90, 10]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: jd.Transform({}), ValueError, "sides is empty"),
        (lambda: jd.Mixture([TEN], [1], stages_by_row=[[1]]), TypeError, "stages_by_row.*dict"),
        (lambda: jd.Layout(counting(9), 4, ["tokens"]), TypeError, "columns.*dict"),
        (lambda: jd.Masked(TEN, mask_id=0, vocab_size=9, seed=0, rate="a"), TypeError, "rate"),
        (lambda: jd.to_maxtext([1]), TypeError, "batch.*dict"),
        (lambda: jd.to_dpo([1], 2, 2), TypeError, "batch.*dict"),
        (lambda: jd.bidirectional_mask(TEN[0]), TypeError, "segment_ids.*array"),
        (lambda: jd.causal_mask([1, 1]), TypeError, "segment_ids.*array"),
        (lambda: jd.causal_mask(np.ones(2), [0, 1]), TypeError, "positions.*array"),
        (lambda: jd.causal_mask(np.ones(2), prefix=1), TypeError, "prefix.*array"),
    ],
)
def test_an_argument_of_the_wrong_form_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
