"""A key takes effect or is refused, and an evaluation set is held out of training."""

import pickle
import re
import shutil
import traceback

import h5py
import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.helpers import documents, everything, megatron


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    np.save(folder / "a.npy", np.arange(4001) % 97)
    np.save(folder / "b.npy", np.arange(3001) % 89)
    shutil.copy(folder / "a.npy", folder / "copy.npy")
    with h5py.File(folder / "both.h5", "w") as file:
        file["train"], file["valid"] = np.arange(900), np.arange(90) + 1000
    megatron(folder / "books", [[each] for each in documents([9] * 100)])
    jd.write(jd.Windows(jd.Corpus(folder / "a.npy"), 8), folder / "rows", "hdf5")
    records = [{"prompt": f"{i}?", "chosen": "yes", "rejected": "no"} for i in range(40)]
    jd.prepare(records, folder / "answers", "bytes", task="preference")
    pages = [{"text": f"Page {i}.", "n": i} if i != 3 else {} for i in range(30)]
    jd.prepare(pages, folder / "pages", "bytes", keep="n", skip_bad=True)
    jd.prepare([{"text": "some letters"}], folder / "letters", "characters", eos="none")
    (folder / "first.txt").write_text("0\n1\n2\n")

    def run(source, top="length: 4", evaluation=None):
        text = f"batch_size: 4\n{top}\nsources:\n  web: {{{source}}}\n"
        text += f"evals:\n  held: {{{evaluation}}}\n" if evaluation else ""
        (folder / "run.yaml").write_text(text)
        return jd.load_config(folder / "run.yaml")

    return run


NESTED = "sources: {en: {path: a.npy}, de: {path: b.npy}}"
WEIGHED = "sources: {a: {path: a.npy, weight: 1}, b: {path: b.npy, weight: 1}}"
ZIP = "sides: {a: {path: answers/chosen, rows: examples},"
ZIP += " b: {path: answers/rejected, rows: examples}}"
SIDES = "sides: {a: {path: a.npy}, b: {path: copy.npy}}"
MASKED = "path: a.npy, shuffle: false, targets: false, masked: {mask_id: 0, vocab_size: 9%s}"
MEGATRON = "megatron: {data_path: books, samples: [50, 9, 0], split: '9,1'%s}"


@pytest.mark.parametrize(
    ("source", "idle"),
    [
        (NESTED, "seed: 1"),
        (NESTED, "tokenizer: bytes"),
        (NESTED, "shuffle: false"),
        (NESTED, "weights_by: tokens"),
        ("path: a.npy, shuffle: false", "seed: 1"),
        ("path: a.npy, block: 4", "shuffle: false"),
        ("path: a.npy", "window: 4"),
        ("path: a.npy, sample: true, weight: 1", "block: 4"),
        ("path: a.npy, sample: true, weight: 1", "shuffle: true"),
        ("path: a.npy", "ngram_filter: "),
        ("path: a.npy", "subset: "),
        (MASKED % ", seed: 2", "seed: 1"),
        (
            "path: a.npy, rows: span_corrupted, sentinel_id: 99, eos_id: 0, input_length: 8",
            "length: 9",
        ),
        (
            "path: pages, rows: pairs, target: {path: pages}, input_length: 8, target_length: 8",
            "length: 9",
        ),
        (ZIP.replace("examples", "examples, length: 9"), "length: 8"),
        (MEGATRON % ", seed: 2", "seed: 1"),
        ("path: a.npy, weight: 1", "repeat: 2"),
    ],
)
def test_a_key_without_effect_is_refused_and_can_be_left_out(load, source, idle):
    key = idle.partition(":")[0]
    with pytest.raises(ValueError, match=f":4: sources.web.{key}: this key has no effect, since"):
        load(f"{source}, {idle}")
    assert load(f"{source}, {key}: null").train.state(2) == load(source).train.state(2)


@pytest.mark.parametrize(
    "source",
    [
        "path: a.npy",
        "path: a.npy, sample: true, weight: 1",
        "path: a.npy, rows: random_windows, weight: 1",
        "path: pages, rows: packed, shuffle: false",
        "path: pages, shuffle: false, documents: {shuffle: true}",
        MASKED % "",
        "path: a.npy, shuffle: false, rows: span_corrupted, sentinel_id: 99, eos_id: 0, length: 40",
        f"{NESTED}, order: random",
        f"{NESTED}, shuffle: true",
        f"{WEIGHED}, cerebras: {{interleave: true}}",
        f"{ZIP}, length: 9",
        f"{ZIP}, length: 9, shuffle: false, documents: {{shuffle: true}}",
        MEGATRON % "",
    ],
)
def test_a_seed_that_is_taken_has_an_effect(load, source):
    first, second = (load(f"{source}, seed: {seed}").train for seed in (1, 2))
    assert str([first[step] for step in range(4)]) != str([second[step] for step in range(4)])


def test_other_keys_without_effect(load):
    with pytest.raises(ValueError, match="evals.held.weight: this key has no effect"):
        load("path: a.npy", evaluation="path: b.npy, weight: 1")
    with pytest.raises(ValueError, match="documents.missing: this key has no effect"):
        load("path: pages, documents: {missing: drop}")
    with pytest.raises(ValueError, match="cerebras.seed has no effect"):
        load(f"{WEIGHED}, cerebras: {{seed: 1}}")
    with pytest.raises(ValueError, match="A side takes no tokenizer"):
        load(ZIP.replace("examples", "examples, tokenizer: bytes"))


def test_a_megatron_eod_id_needs_a_flag(load):
    with pytest.raises(ValueError, match="megatron.eod_id: this key has no effect.*flags"):
        load(MEGATRON % ", eod_id: 9")
    batch = everything(load(MEGATRON % ", eod_id: 9, eod_mask_loss: true").rows)
    assert (batch["mask"] == (batch["tokens"] != 9)).all() and not batch["mask"].all()


def test_the_keys_of_a_last_batch_need_one(load):
    for key in ("remainder: drop", "filler: {tokens: 7}"):
        with pytest.raises(ValueError, match=f":3: {key[:6]}.*: this key has no effect.*never end"):
            load("path: a.npy, weight: 1", f"length: 4\n{key}")
    with pytest.raises(ValueError, match="evals.held.filler: this key has no effect.*dropped"):
        load("path: a.npy", evaluation="path: b.npy, batch_remainder: drop, filler: {tokens: 7}")
    held = load("path: a.npy", evaluation="path: b.npy, filler: {tokens: 7}").evals["held"]
    assert (held[-1]["tokens"][2:] == 7).all()


def test_repeat_beside_a_weight(load):
    with pytest.raises(ValueError, match="over max_epochs=2"):
        load("path: a.npy, weight: 1, max_epochs: 2", "length: 4\nsteps: 501")
    assert len(load("path: a.npy, weight: 1, repeat: 2", "length: 4\nsize: epoch").rows) == 2000


def test_a_default_at_the_top_may_be_unneeded_but_not_unheeded(load):
    assert load("path: a.npy, shuffle: false, length: 2", "length: 4\nseed: 1").train[0][
        "tokens"
    ].shape == (4, 2)
    with pytest.raises(ValueError, match=":3: seed: this key has no effect.*Megatron"):
        load(MEGATRON % "", "length: 4\nseed: 1")
    with pytest.raises(ValueError, match=":2: length: this key has no effect.*ready-made"):
        load("path: rows, rows: samples")
    for top in ("", "length: 8"):
        assert load("path: rows, rows: samples", top).train[0]["tokens"].shape == (4, 8)


def test_a_source_with_a_loss_mask_says_which_rows_it_wants(load):
    with pytest.raises(ValueError, match="sources.web: its corpus has a loss_mask.*rows: packed"):
        load("path: answers/chosen")
    for kind in ("packed", "examples", "windows"):
        batch = everything(load(f"path: answers/chosen, rows: {kind}", "length: 8").rows)
        assert sorted(batch["targets"][batch["mask"] == 1]) == sorted([*b"yes", 256] * 40)


def test_a_condition_passes_over_a_record_that_was_left_out(load):
    config = load("path: pages, rows: examples, documents: {where: n < 6}", "length: 9")
    assert sorted(everything(config.rows)["index"]) == [0, 1, 2, 4, 5]


def parts(source):
    return [f"{source}, split: {{weights: [9, 1], part: {part}}}" for part in (0, 1)]


@pytest.mark.parametrize(
    ("trained", "held_out", "share"),
    [
        ("path: a.npy", "path: a.npy, subset: 0.9-1", 100),
        ("path: a.npy, subset: 0-0.9", "path: a.npy, subset: 0.8-1", 49.9),
        ("path: a.npy, subset: 0-0.9", "path: copy.npy, subset: 0.8-1", 49.9),
        ("path: [a.npy, b.npy]", "path: b.npy", 100),
        (NESTED, "sources: {x: {path: b.npy}}", 100),
        (
            "path: pages, documents: {where: n > 1}",
            "path: pages, documents: {select: first.txt}",
            33.3,
        ),
        (
            "path: rows, rows: samples, subset: 0-0.6",
            "path: rows, rows: samples, subset: 0.5-1",
            20,
        ),
        (ZIP, parts(ZIP)[1], 100),
        (f"{SIDES}, subset: 0-0.6", f"{SIDES}, subset: 0.5-1", 20),
        (MEGATRON % "", "path: books", 90),
    ],
)
def test_an_evaluation_set_that_training_reads_is_refused(load, trained, held_out, share):
    with pytest.raises(ValueError, match=f":6: evals.held: {share}% of .* source 'web"):
        load(trained, "length: 8", held_out)
    assert load(trained, "length: 8", f"{held_out}, overlaps_training: true").evals["held"][0]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        parts("path: a.npy"),
        parts("path: pages, rows: packed, documents: {shuffle: true}"),
        parts("path: rows, rows: samples"),
        parts("path: pages, rows: pairs, target: {path: pages}"),
        parts(ZIP),
        parts(ZIP.replace("examples", "examples, ngram_filter: {}")),
        parts(SIDES),
        (parts("path: a.npy")[0], parts("path: copy.npy")[1]),
        ("path: both.h5, key: train", "path: both.h5, key: valid"),
        (
            "path: pages, documents: {drop: first.txt}",
            "path: pages, documents: {select: first.txt}",
        ),
        (MEGATRON % "", MEGATRON % ""),
    ],
)
def test_parts_that_are_apart(load, trained, held_out):
    assert len(load(trained, "length: 8", held_out).evals["held"])


def test_tokenizers_must_agree_in_a_mixture_and_with_an_evaluation_set(load, capsys):
    for source, held_out in [
        ("sources: {a: {path: pages}, b: {path: letters%s}}", None),
        ("path: pages%s", "path: letters"),
    ]:
        with pytest.raises(jd.DataError, match="cannot be joined") as error:
            load(source % "", evaluation=held_out)
        plan = ["plan", str(error.value).partition(":")[0]]
        assert main(plan) == 1
        remedy = re.search("give the source (ignore: .*]).$", capsys.readouterr().err)[1]
        assert load(source % f", {remedy}", evaluation=held_out).train[0] and main(plan) == 0


def test_the_batches_keep_nothing_of_the_file(load):
    top = "length: 4\nsteps: 9\nstages: {50%: {web: 1}}"
    train = load("path: a.npy, weight: 1", top, "path: b.npy").train
    assert b"b.npy" not in (pickled := pickle.dumps(train)) and len(pickled) < 10_000
    assert pickle.loads(pickled).state(8) == train.state(8)


def test_unimax_is_held_to_its_limit_through_later_stages(load):
    web = "weight: 1, weights: {unimax: 2%s}, "
    web += "sources: {en: {path: a.npy}, de: {path: b.npy, subset: 0-0.2}}"
    web += "}\n  code: {path: b.npy, weight: 3"
    top = "length: 4\nsteps: 560\nstages: {100: {web: 1}}"
    with pytest.raises(ValueError, match="cannot hold 'web/de' to 2 epochs.*rows: 7760 ") as error:
        load(web % "", top)
    assert "keeps its weights with rows: 2240" in str(error.value)
    assert jd.plan(load(web % ", rows: 7760", top))["sources"]["web/de"]["epochs"] <= 2
    unstaged = load(web % "", "length: 4\nsteps: 560").train
    assert load(web % ", rows: 2240", top).train.check(unstaged.state(100)) == 100


@pytest.mark.parametrize(
    "source", ["path: a.npy, '%s'", "path: {a: '%s'}", "path: a.npy, rows: '%s'", "path: '%s' ["]
)
def test_no_message_shows_the_secrets_of_a_misplaced_url(load, source):
    word = "hush"
    with pytest.raises(ValueError) as refusal:
        load(source % f"https://me:{word}@127.0.0.1/a.bin?key={word}")
    assert word not in "".join(traceback.format_exception(refusal.value))
