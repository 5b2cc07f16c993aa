import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import as_released, assert_same, counting, h5, numbered, shards


def run(
    seed=0, length=4, web=None, more=None, weights=None, stages=None, size=4, flip=False, **options
):
    sources = {
        "web": jd.Windows(web or counting(400), length).shuffle(seed),
        "code": jd.Windows(counting(90, 1000), length),
        **(more or {}),
    }
    weights = dict.fromkeys(sources, 0) | (weights or {"web": 0.7, "code": 0.3})
    sources = dict(reversed(sources.items())) if flip else sources
    return jd.Batches(jd.Mixture(sources, weights, stages_by_row=stages), size, **options)


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 10},
        {"steps": 99},
        {"weights": {"web": 7, "code": 3}},
        {"stages": {40: {"new": 1}}, "more": {"new": jd.Windows(counting(9), 4)}},
        {"stages": {7: {"web": 7, "code": 3}}},
        {"size": {0: 4, 5: 4, 10: 8}},
        {"skip": [range(10, 12)]},
        {"microbatches": 2},
    ],
)
def test_the_future_may_change(change):
    state = json.loads(json.dumps(run(steps=20).state(10)))
    assert iter(jd.Loader(run(**change), state=state)).step == 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed of source 'web'"),
        ({"length": 2}, "length of source 'web'"),
        ({"web": counting(400, 1)}, "data of source 'web'.*other content.*Restore the files"),
        ({"web": counting(500)}, "data of source 'web'.*more tokens.*list the old ones"),
        ({"weights": {"web": 1, "code": 1}}, "weights.*stages_by_row={40: "),
        ({"stages": {39: {"web": 1}}}, "weights"),
        ({"flip": True}, "index of source 'web'"),
        ({"size": {0: 4, 9: 8}}, "size.*from here on"),
        ({"skip": [range(9, 10)]}, r"skip.*range\(10"),
        ({"steps": 9}, "only 9 steps"),
    ],
)
def test_the_past_may_not(change, cause):
    batches = iter(jd.Loader(run(**change)))
    with pytest.raises(jd.ResumeError, match=cause):
        batches.set_state(run().state(10))
    assert batches.step == 0


def pipelines():
    web = jd.Windows(counting(30), 4)
    dropped = jd.Windows(counting(30), 4, remainder="drop")
    pair = [web.shuffle(0), dropped]
    kinds = [
        web,
        dropped,
        web.shuffle(0),
        web.shuffle(0, block=2),
        dropped.shuffle(0),
        web.sample(0),
    ]
    kinds += [web.subset(spec) for spec in ("0-0.5", "0-0.8", "0-0.3,0.5-1")]
    for order in ("even", "random", "greedy", "concat"):
        kinds += [
            jd.Mixture(pair, w, order=order, size=n) for w in ([1, 2], [1, 3]) for n in (7, 15)
        ]
        kinds += [jd.Mixture(pair, order=order), jd.Mixture(pair, [8, 7], order=order, size=15)]
    kinds += [rows.repeat(2) for rows in kinds if len(rows) < 99]
    kinds += [jd.Mixture(pair, [1, 2], stages_by_row={row: [1, 0]}) for row in (4, 9)]
    shaping = [{}, {"skip": [range(2, 3)]}, {"length": {0: 4, 2: 2}}, {"remainder": "drop"}]
    return [jd.Batches(rows, 3, **options) for rows in kinds for options in shaping]


@given(st.integers(1, 9))
def test_whatever_resumes_had_the_same_past(step):
    pasts = {}
    for batches in pipelines():
        if step <= len(batches):
            past = [batches[s][name].tolist() for s in range(step) for name in ("tokens", "mask")]
            assert pasts.setdefault(json.dumps(batches.state(step)), past) == past


def test_more_epochs_and_a_first_mixture_can_be_added():
    rows = numbered(8).shuffle(0)
    state = jd.Batches(rows.repeat(2), 2).state(6)
    blend = jd.Mixture(
        {"old": rows, "new": numbered(3)}, stages_by_row={0: {"old": 1}, 12: {"new": 1}}
    )
    assert jd.Batches(rows.repeat(), 2).check(state) == jd.Batches(blend, 2).check(state) == 6
    with pytest.raises(jd.ResumeError):  # the padded batch would now be full
        jd.Batches(rows.repeat(), 3).check(jd.Batches(rows, 3).state(3))


def test_a_corpus_is_known_by_content_not_by_files(tmp_path):
    jd.write(jd.Corpus(h5(tmp_path / "one/a.h5", np.arange(400)), eos_id=7), tmp_path / "records")
    for path in (shards(tmp_path / "many", np.arange(400, dtype="u2"), 9), tmp_path / "records"):
        resumed = iter(jd.Loader(run(web=jd.Corpus(path)), state=run().state(10**12)))
        assert_same(next(resumed), run()[10**12])


@pytest.mark.parametrize(
    "change",
    [
        {"format": None},
        {"version": 4},
        {"version": "1"},
        {"step": -1},
        {"step": 4},
        {"step": 1.5},
        {"rows": "{}"},
        {"rows": "{"},
        {"rows": {"kind": "Mixture"}},
        {"rows": '{"kind": "Mixture"}'},
        {"batches": "[]"},
        {"reweights": "1"},
        {"budget": None},
        {"version": 2},
    ],
)
def test_a_malformed_or_newer_state(change):
    for state in (run().state(3) | change, "text", {}):
        with pytest.raises(jd.ResumeError):
            jd.Loader(run(), state=state)


def test_a_stage_can_follow_epochs_of_a_mixture_without_weights():
    sources = [numbered(5), numbered(3, 9)]
    before = jd.Batches(jd.Mixture(sources).repeat(), 2)
    after = jd.Batches(jd.Mixture(sources, [5, 3], stages_by_row={40: [0, 1]}), 2)
    assert after.check(before.state(20)) == 20
    for step in range(20):
        assert_same(before[step], after[step])


def listed_and_named(weights):
    rows, names = [numbered(9, 10 * i) for i in range(len(weights))], map(str, range(len(weights)))
    named = dict(zip(names, rows, strict=True))
    mixes = jd.Mixture(rows, weights), jd.Mixture(named, dict(zip(named, weights, strict=True)))
    return [jd.Batches(mix, 24) for mix in mixes]


def test_a_list_and_a_dict_that_break_ties_differently():
    both = listed_and_named([1] * 12)
    assert both[0][0]["tokens"].tolist() != both[1][0]["tokens"].tolist()
    for before, after in (both, both[::-1]):
        state = before.state(1)
        with pytest.raises(jd.ResumeError, match="ties.*Keep the sources as they were"):
            after.check(state)
        assert before.check(state) == 1
        first = as_released(state, 1)
        del first["rows"]["ties"]
        assert before.check(first) == 1


@pytest.mark.parametrize("weights", [[1] * 10, [2**i for i in range(12)], [1] * 10 + [0]])
def test_a_list_may_become_a_dict_that_breaks_ties_alike(weights):
    listed, named = listed_and_named(weights)
    assert listed.state(1) == named.state(1) and "ties" not in listed.state(1)["rows"]
    assert_same(listed[0], named[0])


def test_weights_are_shown_as_decimals():
    with pytest.raises(jd.ResumeError, match='"web": 0.7, "code": 0.3.*"web": 0.333333, '):
        run(weights={"web": 1, "code": 2}).check(run().state(1))
    with pytest.raises(jd.ResumeError, match='"web": 0.7, .*"web": 0.70000000'):
        run(weights={"web": 0.700000001, "code": 0.3}).check(run().state(1))


def test_a_leaf_keeps_its_number():
    def blend(languages, leaf=True, **later):
        web = jd.Mixture({name: numbered(9) for name in languages}, languages)
        sources = {"web": web, "code": numbered(9)} | {name: numbered(9) for name in later}
        return jd.Batches(jd.Mixture(sources, {"web": 1, "code": 1} | later, leaf=leaf), 4)

    before = blend({"en": 1})
    with pytest.raises(jd.ResumeError, match="leaf of source 'code'.* 1 in the state, but 2 now"):
        blend({"en": 1, "de": 0}).check(before.state(9))
    after = blend({"en": 1}, de=0)  # as the refusal advises
    assert after.check(before.state(9)) == 9
    assert_same(after[9], before[9])
    assert blend({"en": 1, "de": 0}, leaf=False).check(before.state(9)) == 9
    assert before.check(blend({"en": 1}, leaf=False).state(9)) == 9


def test_the_sides_of_a_transform_keep_their_names():
    class Joined(jd.Transform):
        def apply(self, rows, keys):
            return rows

        def settings(self):
            return {}

    def joined(*names):
        return jd.Batches(Joined(dict(zip(names, [numbered(9), numbered(9, 9)], strict=True))), 2)

    with pytest.raises(jd.ResumeError, match="sides of Joined.*their old names"):
        joined("rejected", "chosen").check(joined("chosen", "rejected").state(3))
    assert joined("chosen", "rejected").check(joined("chosen", "rejected").state(3)) == 3


def test_an_older_state_is_refused_where_documents_have_moved_outside_its_sample(tmp_path):
    tokens = np.tile(np.array([5, 6, 7, 0], np.uint16), 100_000)
    tokens[3000] = 0  # the only BOS, which lies between the sampled spans
    np.save(tmp_path / "a.npy", tokens)

    def run(segments=True, weight=1, **markers):
        rows = jd.Windows(jd.Corpus(tmp_path / "a.npy", eos_id=0, **markers), 8, segments=segments)
        other = jd.Windows(jd.Corpus.from_documents([range(99)]), 8, segments=segments)
        return jd.Batches(jd.Mixture({"a": rows, "b": other}, {"a": weight, "b": 1}), 4)

    state = as_released(run().state(500))
    with pytest.raises(jd.ResumeError, match="source 'a'.*cut at ids.*leave out bos_id"):
        run(bos_id=0).check(state)
    assert run().check(state) == run(bos_id=0).check(run(bos_id=0).state(500)) == 500
    for unaffected in ({"segments": False}, {"weight": 0}):
        assert run(**unaffected, bos_id=0).check(as_released(run(**unaffected).state(9))) == 9
