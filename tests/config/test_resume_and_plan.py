"""Configs over the life of a run: advice on a resume, evaluation sets, and `plan`'s warnings."""

import re

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import assert_same, h5

NESTED = """\
length: 4
batch_size: 4
steps: 50
sources:
  code: {path: a.h5, weight: 3}
  web:
    weight: 1
    sources: {de: {path: a.h5, weight: 1}, fr: {path: b.h5, weight: 1}}
"""


@pytest.fixture
def load(tmp_path):
    h5(tmp_path / "a.h5", np.arange(900) % 11)
    h5(tmp_path / "b.h5", np.arange(900) + 1000)
    h5(tmp_path / "c.h5", np.arange(800) % 11)
    h5(tmp_path / "one.h5", [7])

    def run(text):
        (tmp_path / "run.yaml").write_text(text)
        return jd.load_config(tmp_path / "run.yaml")

    return run


def sources(train, steps):
    return {train.trace(step, row).source for step in steps for row in range(4)}


def test_advice_on_a_nested_mixture_takes_effect_at_once(load):
    state = load(NESTED).train.state(20)
    with pytest.raises(jd.ResumeError, match='"de": 0.5.*{"fr": 1.0}} now') as error:
        load(NESTED.replace("a.h5, weight: 1", "a.h5, weight: 0")).train.check(state)
    keys = re.search(r"in a config, (stages_by_row: .*?) under sources.web\)", str(error.value))[1]
    assert keys == "stages_by_row: {20: weights}"
    train = load(NESTED + "    " + keys.replace("weights", "{fr: 1}")).train
    assert train.check(state) == 20
    assert sources(train, range(20, 50)) == {"code", "web/fr"}


@pytest.mark.parametrize("keys", ["shuffle: true\n    size: 99", "size: 7"])
def test_a_mixture_that_cannot_take_a_stage_leaves_it_to_the_one_above(load, keys):
    text = f"{NESTED}    {keys}\n"
    state = load(text).train.state(20)
    with pytest.raises(jd.ResumeError, match="as a source with.*a stage at step 20"):
        load(text.replace("a.h5, weight: 1", "a.h5, weight: 2")).train.check(state)
    train = load(text + "  new: {path: b.h5}\nstages: {20: {new: 1}}").train
    assert train.check(state) == 20 and sources(train, [20]) == {"new"}


def test_a_second_skip_and_the_stages_after_it(load):
    first = load(NESTED + "stages: {30: {web: 1}}\nskip: [[5, 8]]").train
    second = load(NESTED + "stages: {30: {web: 1}}\nskip: [[5, 8], [10, 12]]").train
    assert second.check(first.state(9)) == 9
    assert_same(second[10], first[12])
    assert "code" in sources(second, [29]) - sources(second, [30])
    by_row = jd.Batches(first.rows, 4, skip=[range(5, 8), range(10, 12)])
    assert "code" in sources(by_row, [27]) - sources(by_row, [28])


def test_an_empty_skip_is_refused(load):
    with pytest.raises(ValueError, match=r":9: skip: .*from 5 to 5 is empty.*stop at 6"):
        load(NESTED + "skip: [[5, 5]]")
    assert load(NESTED + "skip: [[5, 6]]").train.position(5) == 24


@pytest.mark.parametrize("tail", ["", "\nevals: {a: {path:[c.h5]}}"])
def test_a_long_list_of_skips(load, tail):
    skips = [[3 * i, 3 * i + 1] for i in range(3000)]
    assert load(f"{NESTED}skip: {skips}{tail}").train.position(9000) == 4 * 12_000
    with pytest.raises(ValueError, match=r":10: sede: unknown key"):
        load(f"{NESTED}skip: {skips}\nsede: 1")
    with pytest.raises(ValueError, match="levels"):
        load(NESTED + "skip: " + "[" * 40_000)


@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        ("rows: windows", ""),
        ("rows: packed", ""),
        ("segments: true", ""),
        ("rows: packed, attention_span: true", "rows: packed"),
    ],
)
def test_evaluation_sets_get_the_training_columns(load, trained, scored):
    files = "path: a.h5, eos_id: 0"
    config = load(
        f"length: 4\nbatch_size: 2\nsources: {{a: &a {{{files}, {trained}}}, b: *a}}\n"
        f"evals: {{b: &b {{path: c.h5, eos_id: 0, {scored}}}, other: *b, "
        "mixed: {sources: {x: *b}}}"
    )
    for name, source in {"b": 1, "other": -1, "mixed": 0}.items():
        batch = config.evals[name][0]
        assert batch.keys() == config.train[0].keys() and batch["source"].tolist() == [source] * 2
    assert "step 0, row 1" in jd.show(config, 0, evaluation="b")


@pytest.mark.parametrize("files", ["path: c.h5", "path: c.h5, eos_id: 0"])
def test_an_older_evaluation_state_resumes_whatever_columns_training_adds(load, files):
    text = "length: 4\nbatch_size: 2\nsources: {a: {path: a.h5, eos_id: 0, rows: %s}}\n"
    text += f"evals: {{b: {{{files}}}, mixed: {{sources: {{x: {{{files}}}}}}}}}"
    plain, packed = load(text % "windows"), load(text % "packed")
    for name in ("b", "mixed"):
        assert "segment_ids" in packed.evals[name][0].keys() - plain.evals[name][0].keys()
        state = plain.evals[name].state(1)  # as versions 1 and 2 wrote it for both
        assert packed.evals[name].check(state | {"version": 2}) == 1
        with pytest.raises(jd.ResumeError, match="segments"):
            packed.evals[name].check(state)


def test_plan_warns_of_columns_that_cannot_be_added(load):
    text = "length: 4\nbatch_size: 2\nevals: {b: {path: b.h5}}\nsources: {a: {path: a.h5, %s}}"
    config = load(text % "eos_id: 0, rows: packed, attention_span: true")
    assert jd.plan(config)["warnings"] == [
        "Evaluation set 'b' lacks the training set's columns ['attention_span']."
    ]


@pytest.mark.parametrize(
    ("keys", "stage"),
    [
        ("stages: {49: {web: 1}}", None),
        ("stages: {50: {web: 1}}", "step 50 (row 200)"),
        ("stages: {30: {web: 1}}\nsize: 100\nrepeat: 2", "step 30 (row 120)"),
        ("stages_by_row: {20: {web: 1}, 24: {code: 1}}\nskip: [[4, 7]]", "step 4 (row 20)"),
        ("    stages_by_row: {49: {fr: 1}}", None),
        ("    stages_by_row: {50: {fr: 1}}", "row 50 of source 'web'"),
    ],
)
def test_plan_warns_of_a_stage_that_is_never_reached(load, keys, stage):
    warnings = [w.split(":")[0] for w in jd.plan(load(NESTED + keys))["warnings"] if "stage" in w]
    assert warnings == ([f"The stage at {stage} is never reached"] if stage else [])


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (NESTED.replace("b.h5", "one.h5"), "sources.web.sources.fr"),
        (NESTED + "evals: {x: {path: one.h5}}", "evals.x"),
        (NESTED + "evals: {x: {path: one.h5, block: 4, repeat: 2}}", "evals.x"),
    ],
)
def test_an_empty_source_is_named(load, text, place):
    with pytest.raises(ValueError, match=f"{place}: .*one.h5.* is empty"):
        load(text)


def test_the_kinds_for_fine_tuning_and_t5_have_keys(load, tmp_path):
    corpus = jd.Corpus(tmp_path / "a.h5", eos_id=0)
    left, right = (jd.Examples(corpus, 4, long="truncate", pad=pad) for pad in ("left", "right"))
    side = "path: a.h5, eos_id: 0, rows: examples, long: truncate"
    spans = {"sentinel_id": 999, "eos_id": 0, "density": 0.5, "sentinels": 2, "prefix": [5]}
    for keys, rows in {
        f"{side}, pad: left": left,
        f"sides: {{x: {{{side}, pad: left}}, y: {{{side}}}}}": jd.Zip(x=left, y=right),
        "path: a.h5, overlap: 1, first: full": jd.Windows(corpus, 4, overlap=1, first="full"),
        f"path: a.h5, rows: span_corrupted, {str(spans)[1:-1]}": jd.SpanCorrupted(
            corpus, 4, seed=3, **spans
        ),
    }.items():
        config = load(
            f"length: 4\nseed: 3\nbatch_size: 2\nsources: {{a: &a {{{keys}}}}}\n"
            "evals: {a: {<<: *a, overlaps_training: true}}"
        )
        train = jd.Batches(jd.Mixture({"a": rows.shuffle(3)}), 2)
        assert config.train.state(1) == train.state(1) and "row 0" in jd.show(config, 0)
        assert config.evals["a"][0].keys() == train[0].keys() and jd.plan(config)["rows"] == len(
            rows
        )
    text = "length: 4\nbatch_size: 9999\nfiller: {tokens: -5}\nsources: {a: {%s}}"
    assert load(text % "path: a.h5").train[0]["tokens"][-1].tolist() == [-5] * 4
    with pytest.raises(ValueError, match="sides.x.lnog: unknown key. The nearest is 'long'"):
        load(text % "sides: {x: {lnog: drop}}")
    with pytest.raises(ValueError, match="span_corrupted needs the key sentinel_id"):
        load(text % "path: a.h5, rows: span_corrupted")


@pytest.mark.parametrize("key", ["shuffle: true", "sample: true", "block: 4", "weight: 2"])
def test_a_side_is_not_reordered_or_weighed_alone(load, key):
    text = "length: 4\nbatch_size: 2\nsources: {a: {sides: {x: {path: a.h5, %s}, y: {path: b.h5}}}}"
    with pytest.raises(ValueError, match="sides.x: A side takes no .* Give it to the zip"):
        load(text % key)
