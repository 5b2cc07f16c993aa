"""A config gives the pipeline that Python would, or an error with its line."""

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import assert_same, h5

RUN = """\
length: 16
batch_size: {0: 4, 3: 8}
steps: 100_000
seed: 5
skip: [[1, 2]]
sources:
  web:  {path: data/web.h5, weight: 0.7, subset: 0.0-0.99}
  no:   {path: data/code.h5, weight: 3e-1, rows: packed, eos_id: 0}
stages:
  9e4: {web: 1e-5, no: 0.6}
evals:
  web: {path: data/web.h5, subset: 0.99-1, overlap: 4}
"""


@pytest.fixture
def load(tmp_path):
    h5(tmp_path / "data/web.h5", np.arange(9000))
    h5(tmp_path / "data/code.h5", np.arange(900) % 11)
    h5(tmp_path / "data/rows.h5", np.arange(960).reshape(-1, 3, 16))

    def run(text, **options):
        (tmp_path / "run.yaml").write_bytes(text.encode())
        return jd.load_config(tmp_path / "run.yaml", **options)

    run.web, run.code = (
        jd.Corpus(tmp_path / "data/web.h5"),
        jd.Corpus(tmp_path / "data/code.h5", eos_id=0),
    )
    return run


@pytest.mark.parametrize("text", [RUN, "\ufeff" + RUN.replace("\n", "\r\n")])
def test_it_is_the_same_pipeline_as_in_python(load, text):
    config = load(text)
    web = jd.Windows(load.web.subset("0.0-0.99"), 16, segments=True).shuffle(5)
    sources = {"web": web, "no": jd.Packed(load.code, 16).shuffle(5)}
    stages = {4 * 4 + 8 * 89_997: {"web": 1e-5, "no": 0.6}}
    mix = jd.Mixture(sources, {"web": 0.7, "no": 0.3}, stages_by_row=stages)
    train = jd.Batches(mix, {0: 4, 3: 8}, steps=100_000, skip=[range(1, 2)])
    assert config.train.state(100_000) == train.state(100_000)
    for step in (0, 1, 3, 89_999, 90_000):
        assert_same(config.train[step], train[step])
    held_out = jd.Windows(load.web.subset("0.99-1"), 16, overlap=4, segments=True)
    assert_same(config.evals["web"][0], jd.Batches(jd.Mixture([held_out]), 8)[0])
    assert config.evals["web"].state(1) == jd.Batches(held_out, 8).state(1)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("subset: 0.0-0.99", "subset: 0.99", ":7: sources.web.subset: .* 0-0.95 .*, but is 0.99"),
        ("rows: packed", "packed: true", ":8: sources.no.packed: unknown key.* rows: packed"),
    ],
)
def test_a_likely_slip_gets_the_right_spelling(load, right, wrong, message):
    with pytest.raises(ValueError, match=message):
        load(RUN.replace(right, wrong))


def test_a_loader_that_is_given_a_config_asks_for_its_batches(load):
    with pytest.raises(TypeError, match=r"not Config.*jd.Loader\(config.train\)"):
        jd.Loader(load(RUN))


def test_every_kind_of_rows(load, tmp_path):
    evals = load(
        RUN.replace(", rows: packed", "")
        + """\
  random: &random {path: [data/web.h5], rows: random_windows, length: 8, prefix: [1],
    overlaps_training: true}
  reseeded: {<<: *random, seed: 1}
  samples: {path: data/rows.h5, rows: samples, subset: 0.5-1, block: 2, repeat: 2}
  pairs: {path: data/code.h5, eos_id: 0, rows: pairs,
    target: {path: data/code.h5, eos_id: 0}, input_length: 4, keep: tail, overlaps_training: true}
  masked: {path: data/code.h5, eos_id: 0, targets: no, split: {weights: [1, 1], part: 1},
    masked: {mask_id: 1, vocab_size: 11}, map: {function: "builtins:dict"}, sample: true,
    overlaps_training: true}
  nested: {order: greedy, size: 9, overlaps_training: true,
    sources: {a: {path: data/web.h5, weight: 1}, 2024: {path: data/web.h5, weight: 2}}}
""",
        allow_code=True,
    ).evals
    half = jd.Windows(load.code.split(1, 1)[1], 16, targets=False)
    expected = {
        "random": jd.RandomWindows(load.web, 8, seed=5, prefix=[1]),
        "reseeded": jd.RandomWindows(load.web, 8, seed=1, prefix=[1]),
        "samples": jd.Samples(tmp_path / "data/rows.h5")
        .subset("0.5-1")
        .shuffle(5, block=2)
        .repeat(2),
        "pairs": jd.Pairs(load.code, load.code, 4, 16, keep="tail"),
        "masked": jd.Masked(half, mask_id=1, vocab_size=11, seed=5).map(dict).sample(5),
        "nested": jd.Mixture([jd.Windows(load.web, 16)] * 2, [1, 2], order="greedy", size=9),
    }
    for name, rows in expected.items():
        assert_same(evals[name][1], {"source": [-1] * 8} | jd.Batches(rows, 8)[1])


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


MERGES = "a0: &a0 {}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(12)
)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight: 0.7", "wieght: 0.7", r":7: sources.web.wieght: unknown key.*'weight'"),
        ("batch_size", "batchsize", r":2: batchsize: unknown key.*'batch_size'"),
        ("seed: 5", "seed: 5\nseed: 6", r":5: seed: duplicate"),
        ("3: 8", "3: 8, 0_3: 9", r":2: batch_size.0_3: duplicate"),
        ("length: 16", "length: long", r":1: length: .*integer.*'long'"),
        ("length: 16", "length: true", r":1: length: .*integer"),
        ("eos_id: 0", "eos_id: 0, overlap: 1", r":8: sources.no.overlap: .*not apply to packed"),
        ("web: 1e-5", "wbe: 1", r"stages.*wbe: no such source.*'web'"),
        ("stages:", "  new: {path: data/web.h5}\nstages:", r":6: sources: .*'new'.*no weight"),
        ("code.h5", "gone.h5", r":8: sources.no: .*gone.h5 does not exist"),
        ("seed: 5", "seed: !!python/object/apply:os.getpid []", r":4: seed: tags"),
        ("overlap: 4", "map: {function: 'os:getpid'}", r"--allow-code"),
        ("seed: 5", "\tseed: 5", r":4: this is not valid YAML"),
        ("seed: 5", BOMB, "aliases"),
        ("seed: 5", MERGES, "aliases"),
        ("seed: 5", "seed: &loop [*loop]", "aliases"),
        ("seed: 5", "seed: " + "[" * 5000, "levels"),
        (RUN, "", "mapping"),
        ("seed: 5", "seed: !!int 5", r":4: seed: tags"),
        ("overlap: 4", "<<: {seed: 1}, overlap: 4, overlap: 2", r":12: .*overlap: duplicate"),
    ],
    ids=range(20),
)
def test_errors_give_their_place(load, old, new, message):
    with pytest.raises(ValueError, match=f"run.yaml.*{message}"):
        load(RUN.replace(old, new))


def test_a_path_of_digits_keeps_its_spelling(load, tmp_path):
    h5(tmp_path / "0/a.h5", [0, 0])
    h5(tmp_path / "00/a.h5", [7, 7])
    assert load("{length: 1, batch_size: 1, sources: {a: {path: 00}}}").train[0]["tokens"] == [[7]]
