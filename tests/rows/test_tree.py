"""The walk of a pipeline and the size of an epoch, against the rows that are really drawn."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.rows import tree
from tests.helpers import counting, ids, numbered

# A leaf's length, or a mixture's sources with their weights.
shapes = st.recursive(
    st.integers(1, 9),
    lambda inner: st.lists(st.tuples(inner, st.integers(1, 4)), min_size=1, max_size=3),
    max_leaves=6,
)


def build(shape, path, firsts):
    """Each leaf's ids begin at a thousand of its own, which `firsts` records by its path."""
    if isinstance(shape, int):
        firsts["/".join(path)] = start = 1000 * len(firsts)
        return numbered(shape, start).shuffle(0).map(dict)
    sources = {f"s{i}": build(each, (*path, f"s{i}"), firsts) for i, (each, _) in enumerate(shape)}
    return jd.Mixture(sources, {f"s{i}": weight for i, (_, weight) in enumerate(shape)}).map(dict)


@given(shapes.filter(lambda shape: isinstance(shape, list)), st.integers(1, 60))
def test_each_source_has_the_draws_that_the_rows_show(shape, draws):
    firsts = {}
    rows = build(shape, (), firsts)
    drawn = collections.Counter(id // 1000 * 1000 for id in ids(rows, range(draws)))
    assert list(tree.leaves_of(rows)) == [node.name for node in tree.ends(rows)] == list(firsts)
    for node in tree.sources_in(rows, draws):
        within = [first for path, first in firsts.items() if f"{path}/".startswith(f"{node.name}/")]
        assert node.draws == sum(drawn[first] for first in within)
        assert list(node.upwards())[-1].rows is rows


def test_a_shuffle_may_reach_its_whole_epoch():
    rows = numbered(10).shuffle(0).repeat()
    assert [node.draws for node in tree.walk(rows, 13)] == [13, 13, 20]
    assert [node.draws for node in tree.walk(rows, 13, in_order=True)] == [13, 13, 13]


class Same(jd.Transform):
    def apply(self, rows, keys):
        return rows


TEN_ROWS_AN_EPOCH = {
    "finite": lambda: numbered(10),
    "repeated": lambda: numbered(10).shuffle(0).repeat(),
    "sampled": lambda: numbered(10).sample(0),
    "cut": lambda: numbered(20).shuffle(0).subset("0-0.5").repeat(),
    "transformed": lambda: Same(numbered(10).repeat()),
    "zipped": lambda: jd.Zip(a=numbered(10).repeat(), b=numbered(10).repeat()),
    "random": lambda: Same(jd.RandomWindows(counting(41), 4, seed=0)),
}


@pytest.mark.parametrize("name", TEN_ROWS_AN_EPOCH)
def test_weights_limits_and_plan_agree_on_the_size_of_an_epoch(name):
    source = TEN_ROWS_AN_EPOCH[name]()
    assert jd.temperature_weights([source, 30], 1) == [0.25, 0.75]
    mixture = jd.Mixture({"a": source}, {"a": 1}, max_epochs=5)
    report = jd.plan(jd.Batches(mixture, 1, steps=50))
    assert np.isclose(report["sources"]["a"]["epochs"], 5)
    assert report["warnings"] == ["Source 'a' is repeated 5.0 times."]
    with pytest.raises(ValueError, match="5.1 epochs"):
        jd.Batches(mixture, 1, steps=51)
