"""The adapter's own logic, against a stand-in. `test_maxtext_runs.py` has the real MaxText."""

import json
import re
import sys

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data import cli
from jaxlm_data.trainers.maxtext import main, train
from tests.helpers import ROOT, assert_same, counting, documents, h5
from tests.trainers.stand_in import MaxText

ROWS = jd.Windows(counting(101), 4)
PACKED = jd.Packed(jd.Corpus.from_documents(documents([2, 3, 2, 4] * 20)), 4)


@pytest.fixture
def maxtext(monkeypatch, tmp_path):
    return MaxText(monkeypatch, tmp_path)


def firsts(batches):
    return [int(batch["inputs"][0, 0]) for batch in batches]


def test_step_s_gets_batch_s_and_maxtext_is_left_as_it_was(maxtext):
    batches, before = jd.Batches(PACKED.shuffle(seed=0), 2), maxtext.trainer.get_first_step
    train(batches, ["model.yml", "dataset_type=grain"])
    for step in range(6):
        assert_same(maxtext.trained[step], jd.to_maxtext(batches[step]))
    assert maxtext.arguments == ["model.yml", "dataset_type=grain", "dataset_type=olmo_grain"]
    assert maxtext.trainer.get_first_step is before and maxtext.inputs.create_data_iterator is None


def test_a_plain_window_is_one_segment_and_spare_rows_come_last(maxtext):
    maxtext.set(global_batch_size_to_load=3)
    train(jd.Batches(ROWS, 2), [])
    batch = {name: column.tolist() for name, column in maxtext.trained[0].items()}
    assert batch["targets"] == [[1, 2, 3, 4], [5, 6, 7, 8], [0] * 4]
    assert batch["inputs_position"] == [[0, 1, 2, 3], [0, 1, 2, 3], [0] * 4]
    assert batch["inputs_segmentation"] == [[1] * 4, [1] * 4, [0] * 4]
    assert batch["targets_segmentation"] == batch["inputs_segmentation"]


@pytest.mark.parametrize(("most", "expected"), [(-1, [0, 8, 16]), (2, [0, 8]), (9, [0, 8, 16])])
def test_each_evaluation_begins_at_the_start(maxtext, most, expected):
    maxtext.set(eval_interval=3, eval_steps=most)
    train(jd.Batches(ROWS, 2), [], evaluation=jd.Batches(jd.Windows(counting(21), 4), 2))
    assert [firsts(batches) for batches in maxtext.evaluated] == [expected] * 2


def test_a_state_without_its_checkpoint_is_not_used(maxtext, tmp_path):
    maxtext.dies_saving = 4
    with pytest.raises(KeyboardInterrupt):
        train(jd.Batches(ROWS, 2), [])
    left = tmp_path / "run/checkpoints-jaxlm-data/4.json"
    assert json.loads(left.read_text()) == jd.Batches(ROWS, 2).state(5)
    maxtext.dies_saving, skipping = None, jd.Batches(ROWS, 2, skip=[range(3, 4)])
    train(skipping, [])
    assert list(maxtext.trained) == [3, 4, 5] and firsts(maxtext.trained.values()) == [32, 40, 48]
    assert json.loads(left.read_text()) == skipping.state(5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("other rows", "Cannot resume at step 5: .*data"),
        ("missing", "no state of its data at .*4.json"),
        ("cut", "4.json is damaged"),
        ("nested", "4.json is damaged"),
        ("swapped", "must be at step 5, but is at step 3"),
    ],
)
def test_a_past_that_cannot_be_confirmed_is_refused(maxtext, tmp_path, fault, message):
    batches, state = jd.Batches(ROWS, 2), tmp_path / "run/checkpoints-jaxlm-data/4.json"
    train(batches, [])
    if fault == "other rows":
        batches = jd.Batches(jd.Windows(counting(101, 7), 4), 2)
    elif fault == "missing":
        state.unlink()
    elif fault == "nested":
        state.write_text("[" * 100_000)
    else:
        state.write_text("{" if fault == "cut" else state.with_name("2.json").read_text())
    with pytest.raises(jd.ResumeError, match=f"{message}.*unchecked_resume=True") as refusal:
        train(batches, [])
    assert not maxtext.trained and "Loader(" not in str(refusal.value)
    train(batches, [], unchecked_resume=True)
    assert list(maxtext.trained) == [5]
    np.testing.assert_array_equal(maxtext.trained[5]["inputs"], batches[5]["tokens"])


def test_the_states_are_moved_with_their_checkpoints(maxtext, tmp_path):
    train(jd.Batches(ROWS, 2), [])
    maxtext.set(checkpoint_dir=f"{tmp_path}/checkpoints/")
    with pytest.raises(jd.ResumeError, match="move that folder with them"):
        train(jd.Batches(ROWS, 2), [])
    (tmp_path / "run/checkpoints-jaxlm-data").rename(tmp_path / "checkpoints-jaxlm-data")
    train(jd.Batches(ROWS, 2), [])
    assert firsts(maxtext.trained.values()) == [40]


def test_a_run_begun_from_anothers_checkpoint_is_checked_against_that_run(maxtext, tmp_path):
    train(jd.Batches(ROWS, 2), [])
    maxtext.set(
        checkpoint_dir=f"{tmp_path}/new/checkpoints/",
        load_full_state_path=f"{tmp_path}/run/checkpoints/4/items/",
    )
    with pytest.raises(jd.ResumeError, match="Cannot resume at step 5"):
        train(jd.Batches(ROWS.shuffle(seed=0), 2), [])
    train(jd.Batches(ROWS, 2), [])
    assert firsts(maxtext.trained.values()) == [40]


def test_a_ramp_is_refused_but_can_be_run_in_parts(maxtext):
    ramp = jd.Batches(ROWS, {0: 2, 3: 4})
    with pytest.raises(ValueError, match=r"from \(2, 4\) to \(4, 4\) at step 3.*Set steps=3"):
        train(ramp, [])
    maxtext.set(steps=3)
    train(ramp, [])
    maxtext.set(steps=6)
    with pytest.raises(ValueError, match="Set per_device_batch_size=4,"):
        train(ramp, [])
    maxtext.set(global_batch_size_to_train_on=4, global_batch_size_to_load=4)
    train(ramp, [])
    assert firsts(maxtext.trained.values()) == [24, 40, 56]


def assert_given(got, batches):
    for batch, ours in zip(got, batches, strict=True):
        np.testing.assert_array_equal(batch["inputs"][: len(ours["tokens"])], ours["tokens"])


def devices(count, per_device):
    """The sizes that MaxText derives. It loads at least one row a device."""
    return {
        "num_target_devices": count,
        "per_device_batch_size": per_device,
        "global_batch_size_to_train_on": int(count * per_device),
        "global_batch_size_to_load": int(count * max(per_device, 1)),
    }


@pytest.mark.parametrize(
    ("settings", "message", "remedy"),
    [
        (devices(4, 1), "Set per_device_batch_size=0.5, or", devices(4, 0.5)),
        (devices(3, 1), "devices that divides 2", devices(2, 1)),
        ({"vocab_size": 8}, "first training rows.*=8.*data's tokenizer", {"vocab_size": 221}),
        ({"max_segments_per_seq": 1}, "=1. Raise it to 3 or", {"max_segments_per_seq": 3}),
    ],
)
def test_settings_that_do_not_fit_are_refused_at_the_start(maxtext, settings, message, remedy):
    batches = jd.Batches(jd.Windows(PACKED.corpus, 4, segments=True), 2, steps=6)
    maxtext.set(**settings)
    with pytest.raises(ValueError, match=message):
        train(batches, [])
    assert not maxtext.trained
    maxtext.set(**remedy)
    train(batches, [])
    assert_given(maxtext.trained.values(), batches)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_target_length": 8},
        {"steps": 999},
        {"enable_rampup_batch_size": True},
        {"expansion_factor_real_data": 2.0},
        {"packing": False},
        {"eval_interval": 1},
    ],
)
def test_the_setting_that_a_refusal_names_trains_on_the_batches(maxtext, settings):
    rows = jd.Packed(jd.tokenize(["ab", "cd"] * 6, "bytes"), 4)
    batches = jd.Batches(rows.repeat(), 2, steps=6)
    maxtext.set(**settings)
    with pytest.raises(ValueError) as error:
        train(batches, [])
    assert not maxtext.trained
    name, value = re.search(r"[Ss]et (\w+)=(-?\w+)", str(error.value)).groups()
    maxtext.set(**{name: json.loads(value)})
    train(batches, [])
    assert_given(maxtext.trained.values(), batches)


def of_2(rows, **options):
    return jd.Batches(rows, 2, **options)


HALVED = ROWS.map(lambda rows: rows | {"mask": rows["mask"] / 2})
IGNORING = ROWS.map(lambda r: r | {"targets": np.where(r["tokens"] % 4, r["targets"], -100)})
UNSHIFTED = jd.Windows(counting(96), 4, targets=False)


@pytest.mark.parametrize(
    ("refused", "message", "mended", "scored"),
    [
        (of_2(ROWS).shard(0, 2), r"Leave out \.shard", ROWS, [1, 2, 3, 4]),
        (of_2(UNSHIFTED), "with their targets", ROWS, [1, 2, 3, 4]),
        (
            of_2(jd.Masked(UNSHIFTED, mask_id=99, vocab_size=100, seed=0)),
            "are Masked.*Use Windows",
            ROWS,
            [1, 2, 3, 4],
        ),
        (
            of_2(HALVED),
            "no fractional weights. Change it with map",
            HALVED.map(lambda rows: rows | {"mask": np.int32(rows["mask"] > 0)}),
            [1, 2, 3, 4],
        ),
        (
            of_2(IGNORING),
            "negative id -100.*a mask of 0",
            IGNORING.map(lambda rows: rows | {"mask": np.int32(rows["targets"] >= 0)}),
            [2, 3, 4],
        ),
    ],
)
def test_batches_that_cannot_work_are_refused(maxtext, refused, message, mended, scored):
    with pytest.raises(ValueError, match=message):
        train(refused, [])
    train(of_2(mended), [])
    assert firsts(maxtext.trained.values()) == [0, 8, 16, 24, 32, 40]
    first = maxtext.trained[0]
    assert first["targets"][0][first["targets_segmentation"][0] > 0].tolist() == scored


def test_a_negative_token_and_a_change_of_length_are_refused(maxtext):
    with pytest.raises(ValueError, match="negative id -5"):
        train(of_2(jd.Windows(counting(101), 4, prefix=[-5])), [])
    with pytest.raises(ValueError, match=r"from \(4, 2\) to \(2, 4\)"):
        train(of_2(ROWS, length={0: 2, 3: 4}), [])


def test_maxtext_accumulates_in_place_of_microbatches(maxtext):
    with pytest.raises(ValueError, match="Leave that out, and set gradient_accumulation_steps=2"):
        train(of_2(ROWS, microbatches=2), [])
    maxtext.set(gradient_accumulation_steps=2, per_device_batch_size=1.0)
    train(of_2(ROWS), [])
    assert firsts(maxtext.trained.values()) == [0, 8, 16, 24, 32, 40]


def test_a_mask_under_another_name_is_not_ignored(maxtext, tmp_path):
    path = h5(tmp_path / "rows.h5", np.tile([[1, 2, 3, 4], [0, 0, 1, 1], [2, 3, 4, 5]], (12, 1, 1)))
    with pytest.raises(ValueError, match="'loss_mask' but no 'mask'"):
        train(jd.Batches(jd.Samples(path, columns=["tokens", "loss_mask", "targets"]), 2), [])
    train(jd.Batches(jd.Samples(path, columns=["tokens", "mask", "targets"]), 2), [])
    assert maxtext.trained[0]["targets_segmentation"].tolist() == [[0, 0, 1, 1]] * 2


THREE = {"global_batch_size_to_eval_on": 3, "global_batch_size_to_load_eval": 3}


@pytest.mark.parametrize(
    ("refused", "message", "remedy", "expected"),
    [
        (None, "Add evals.*evaluation=", of_2(ROWS, steps=2), [0, 8]),
        (jd.Batches(ROWS, 3, steps=2), "Set eval_per_device_batch_size=3", THREE, [0, 12]),
        (of_2(jd.Windows(counting(99), 8)), "length 8.*change the", of_2(ROWS, steps=2), [0, 8]),
        (of_2(ROWS.repeat()), "never end.*Set it to the number", {"eval_steps": 2}, [0, 8]),
        (of_2(ROWS, microbatches=2), r"Leave that out\.$", of_2(ROWS, steps=2), [0, 8]),
        (jd.Batches(ROWS, {0: 2, 1: 4}), "one batch size", of_2(ROWS, steps=2), [0, 8]),
        (of_2(ROWS, length={0: 2, 1: 4}), "and one length", of_2(ROWS, steps=2), [0, 8]),
        (
            of_2(jd.Windows(counting(9, 995), 4)),
            "first evaluation rows.*at least 1003",
            {"vocab_size": 1024},
            [995],
        ),
    ],
)
def test_an_evaluation_that_does_not_fit_is_refused(maxtext, refused, message, remedy, expected):
    """A remedy is other batches, or settings."""
    maxtext.set(eval_interval=9)
    with pytest.raises(ValueError, match=message):
        train(of_2(ROWS), [], evaluation=refused)
    assert not maxtext.trained
    settings, mended = (remedy, refused) if isinstance(remedy, dict) else ({}, remedy)
    maxtext.set(**settings)
    train(of_2(ROWS), [], evaluation=mended)
    assert firsts(maxtext.evaluated[0]) == expected


def test_a_recorded_vocabulary_must_fit_though_no_id_shows_it(maxtext, tmp_path):
    jd.prepare([{"text": "a" * 999}], tmp_path / "data", "bytes")
    batches = jd.Batches(jd.Windows(jd.Corpus(tmp_path / "data"), 4), 2)
    maxtext.set(vocab_size=256)
    with pytest.raises(ValueError, match="vocabulary of 257, but MaxText has vocab_size=256"):
        train(batches, [])
    maxtext.set(vocab_size=257)
    train(batches, [])
    assert firsts(maxtext.trained.values()) == [97] * 6


def test_a_late_id_beyond_the_vocabulary_is_not_trained_on(maxtext):
    maxtext.set(vocab_size=200, steps=30)
    with pytest.raises(ValueError, match="id 200 in step 24 of the training batches"):
        train(jd.Batches(jd.Windows(counting(999), 4), 2), [])
    assert max(maxtext.trained) == 23


def test_a_data_error_is_not_the_end_of_the_data(maxtext):
    def fail(rows):
        if (rows["tokens"] == 200).any():
            raise jd.DataError("the disk is gone")
        return rows

    maxtext.set(steps=30)
    with pytest.raises(jd.DataError, match="the disk is gone"):
        train(jd.Batches(jd.Windows(counting(999), 4).map(fail), 2), [])
    assert max(maxtext.trained) == 24 and maxtext.waited


def test_wrong_arguments_and_a_missing_or_changed_maxtext(maxtext, monkeypatch):
    with pytest.raises(TypeError, match="must be Batches, not Windows"):
        train(ROWS, [])
    with pytest.raises(TypeError, match="a list of strings"):
        train(jd.Batches(ROWS, 2), "model.yml steps=3")
    train(jd.Batches(ROWS, 2), ["model.yml", "steps=3"])
    assert maxtext.arguments[:2] == ["model.yml", "steps=3"]
    assert firsts(maxtext.trained.values())[:3] == [0, 8, 16]
    del maxtext.saving.save_checkpoint
    with pytest.raises(ImportError, match=r"has no common\.checkpointing\.save_checkpoint"):
        train(jd.Batches(ROWS, 2), [])
    monkeypatch.setitem(sys.modules, "maxtext.trainers.pre_train.train", None)
    with pytest.raises(ImportError, match="pip install 'maxtext"):
        train(jd.Batches(ROWS, 2), [])


def test_the_command(maxtext, tmp_path, capsys):
    h5(tmp_path / "a.h5", np.arange(101)[::-1])
    h5(tmp_path / "b.h5", np.arange(101))
    (config := tmp_path / "run.yaml").write_text("""{length: 4, batch_size: 2,
        sources: {a: {path: a.h5}}, evals: {x: {path: b.h5}, y: {path: b.h5, subset: 0.5-1}}}""")
    maxtext.set(eval_interval=9, eval_steps=1)
    for options, message in [([], "Choose one, as in --eval x"), (["--eval", "z"], "is 'z'")]:
        assert main([str(config), *options]) == 1 and message in capsys.readouterr().err
    assert main([str(config), "model.yml", "--eval", "y", "steps=6"]) == 0
    assert maxtext.arguments[:2] == ["model.yml", "steps=6"]
    assert firsts(maxtext.evaluated[0]) == [50]


@pytest.fixture
def long_config(maxtext, tmp_path, monkeypatch):
    """Trains up to checkpoint 4, and makes a later phase from the state that was saved with it."""
    monkeypatch.chdir(tmp_path)
    h5("a.h5", np.arange(201))
    (tmp_path / "run.yaml").write_text("{length: 4, batch_size: 2, sources: {a: {path: a.h5}}}")
    assert main(["run.yaml"]) == 0
    state = "run/checkpoints-jaxlm-data/4.json"
    assert cli.main(["seen", "run.yaml", "--state", state, "--out", "seen-5"]) == 0
    (tmp_path / "long.yaml").write_text("{extends: run.yaml, after: seen-5, length: 16}")
    maxtext.set(steps=len(jd.load_config("long.yaml").train))
    return "long.yaml"


def scored_in(trained, steps):
    batches = [trained[step] for step in steps]
    return [int(t) for b in batches for t in b["targets"][b["targets_segmentation"] > 0]]


def test_a_later_phase_goes_on_from_the_checkpoint_and_resumes(maxtext, long_config, capsys):
    got, steps = scored_in(maxtext.trained, range(5)), maxtext.config.steps
    assert main([long_config]) == 1 and "Set max_target_length=16" in capsys.readouterr().err
    maxtext.set(max_target_length=16, steps=8)
    assert main([long_config]) == 0 and list(maxtext.trained) == [5, 6, 7]
    got += scored_in(maxtext.trained, [5, 6])
    maxtext.set(steps=steps)
    assert main([long_config]) == 0  # from checkpoint 6, which is the phase's own
    assert sorted(got + scored_in(maxtext.trained, range(7, steps))) == list(range(1, 201))


@pytest.mark.parametrize("options", [[], ["--unchecked-resume"]])
@pytest.mark.parametrize(("checkpoints", "step"), [([], 0), ([0, 2], 3)])
def test_a_model_from_before_the_phase_is_refused(
    maxtext, long_config, tmp_path, capsys, options, checkpoints, step
):
    maxtext.set(max_target_length=16, checkpoint_dir=f"{tmp_path}/new/checkpoints/")
    maxtext.checkpoints = checkpoints.copy()
    assert main([long_config, *options]) == 1 and not maxtext.trained
    words = f"begins at step {step}, .* restore checkpoint 4 .* load_full_state_path"
    assert re.search(words, capsys.readouterr().err)
    maxtext.set(load_full_state_path=f"{tmp_path}/run/checkpoints/4/items")
    maxtext.checkpoints = [4]
    assert main([long_config, *options]) == 0 and min(maxtext.trained) == 5


def test_a_model_that_has_passed_the_phases_start_is_refused(maxtext, long_config, capsys):
    maxtext.set(steps=8)
    assert main(["run.yaml"]) == 0 and maxtext.checkpoints[-1] == 6
    maxtext.set(max_target_length=16)
    assert main([long_config]) == 1 and not maxtext.trained
    assert "make the Seen again from this state" in capsys.readouterr().err
    state = "run/checkpoints-jaxlm-data/6.json"
    assert cli.main(["seen", "run.yaml", "--state", state, "--out", "seen-5"]) == 0
    assert main([long_config]) == 0 and list(maxtext.trained) == [7]


def test_the_guides_later_phase(maxtext, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/guides/maxtext.md").read_text()
    for name, text in re.findall(r"^# (\w+\.yaml)\n(.*?)^```", page, re.M | re.S):
        (tmp_path / name).write_text(text)
    for name in ("prose", "code"):
        jd.prepare([{"text": f"{name} {i} " * 300} for i in range(50)], f"data/{name}", "bytes")
    maxtext.set(steps=11, max_target_length=2048, **devices(8, 4))
    assert main(["maxtext.yaml"]) == 0
    (seen,) = re.findall(r"^python -m jaxlm_data (seen .*)", page, re.M)
    assert cli.main(seen.replace("/shared/runs/first", "run").split()) == 0
    maxtext.set(steps=20, max_target_length=8192, **devices(8, 1))
    assert main(["long.yaml"]) == 0 and list(maxtext.trained) == list(range(11, 20))
