"""A key takes effect, or it is refused."""

import pytest

from tests.config.samples import MASKED, MEGATRON, NESTED, WEIGHED, ZIP
from tests.helpers import everything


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
def test_a_key_without_effect_is_refused_and_can_be_left_out(load_source, source, idle):
    key = idle.partition(":")[0]
    with pytest.raises(ValueError, match=f":4: sources.web.{key}: this key has no effect, since"):
        load_source(f"{source}, {idle}")
    assert load_source(f"{source}, {key}: null").train.state(2) == load_source(source).train.state(
        2
    )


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
def test_a_seed_that_is_taken_has_an_effect(load_source, source):
    first, second = (load_source(f"{source}, seed: {seed}").train for seed in (1, 2))
    assert str([first[step] for step in range(4)]) != str([second[step] for step in range(4)])


def test_other_keys_without_effect(load_source):
    with pytest.raises(ValueError, match="evals.held.weight: this key has no effect"):
        load_source("path: a.npy", evaluation="path: b.npy, weight: 1")
    with pytest.raises(ValueError, match="documents.missing: this key has no effect"):
        load_source("path: pages, documents: {missing: drop}")
    with pytest.raises(ValueError, match="cerebras.seed has no effect"):
        load_source(f"{WEIGHED}, cerebras: {{seed: 1}}")
    with pytest.raises(ValueError, match="A side takes no tokenizer"):
        load_source(ZIP.replace("examples", "examples, tokenizer: bytes"))


def test_a_megatron_eod_id_needs_a_flag(load_source):
    with pytest.raises(ValueError, match="megatron.eod_id: this key has no effect.*flags"):
        load_source(MEGATRON % ", eod_id: 9")
    batch = everything(load_source(MEGATRON % ", eod_id: 9, eod_mask_loss: true").rows)
    assert (batch["mask"] == (batch["tokens"] != 9)).all() and not batch["mask"].all()


def test_the_keys_of_a_last_batch_need_one(load_source):
    for key in ("remainder: drop", "filler: {tokens: 7}"):
        with pytest.raises(ValueError, match=f":3: {key[:6]}.*: this key has no effect.*never end"):
            load_source("path: a.npy, weight: 1", f"length: 4\n{key}")
    with pytest.raises(ValueError, match="evals.held.filler: this key has no effect.*dropped"):
        load_source(
            "path: a.npy", evaluation="path: b.npy, batch_remainder: drop, filler: {tokens: 7}"
        )
    held = load_source("path: a.npy", evaluation="path: b.npy, filler: {tokens: 7}").evals["held"]
    assert (held[-1]["tokens"][2:] == 7).all()


def test_repeat_beside_a_weight(load_source):
    with pytest.raises(ValueError, match="over max_epochs=2"):
        load_source("path: a.npy, weight: 1, max_epochs: 2", "length: 4\nsteps: 501")
    assert (
        len(load_source("path: a.npy, weight: 1, repeat: 2", "length: 4\nsize: epoch").rows) == 2000
    )


def test_a_default_at_the_top_may_be_unneeded_but_not_unheeded(load_source):
    assert load_source("path: a.npy, shuffle: false, length: 2", "length: 4\nseed: 1").train[0][
        "tokens"
    ].shape == (4, 2)
    with pytest.raises(ValueError, match=":3: seed: this key has no effect.*Megatron"):
        load_source(MEGATRON % "", "length: 4\nseed: 1")
    with pytest.raises(ValueError, match=":2: length: this key has no effect.*ready-made"):
        load_source("path: rows, rows: samples")
    for top in ("", "length: 8"):
        assert load_source("path: rows, rows: samples", top).train[0]["tokens"].shape == (4, 8)
