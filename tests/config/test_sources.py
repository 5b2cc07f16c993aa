"""The kinds of sources, and the ones that are refused."""

import traceback

import pytest

import jaxlm_data as jd
from tests.config.samples import NESTED_RUN
from tests.helpers import everything


def test_a_source_with_a_loss_mask_says_which_rows_it_wants(load_source):
    with pytest.raises(ValueError, match="sources.web: its corpus has a loss_mask.*rows: packed"):
        load_source("path: answers/chosen")
    for kind in ("packed", "examples", "windows"):
        batch = everything(load_source(f"path: answers/chosen, rows: {kind}", "length: 8").rows)
        assert sorted(batch["targets"][batch["mask"] == 1]) == sorted([*b"yes", 256] * 40)


def test_a_condition_passes_over_a_record_that_was_left_out(load_source):
    config = load_source("path: pages, rows: examples, documents: {where: n < 6}", "length: 9")
    assert sorted(everything(config.rows)["index"]) == [0, 1, 2, 4, 5]


@pytest.mark.parametrize(
    "source", ["path: a.npy, '%s'", "path: {a: '%s'}", "path: a.npy, rows: '%s'", "path: '%s' ["]
)
def test_no_message_shows_the_secrets_of_a_misplaced_url(load_source, source):
    word = "hush"
    with pytest.raises(ValueError) as refusal:
        load_source(source % f"https://me:{word}@127.0.0.1/a.bin?key={word}")
    assert word not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (NESTED_RUN.replace("b.h5", "one.h5"), "sources.web.sources.fr"),
        (NESTED_RUN + "evals: {x: {path: one.h5}}", "evals.x"),
        (NESTED_RUN + "evals: {x: {path: one.h5, block: 4, repeat: 2}}", "evals.x"),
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


def test_a_zip_chooses_documents_only_among_corpora(load_source):
    sides = "sides: {x: {path: pages, rows: examples}, y: {path: rows, rows: samples}}"
    with pytest.raises(ValueError, match="sides.y: The zip's documents does not apply"):
        load_source(f"{sides}, documents: {{drop: first.txt}}")
