"""The real MaxText trains a tiny model on CPUs. `make test-maxtext` installs it and runs these."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data import cli
from tests.helpers import ROOT, h5

MAXTEXT = importlib.util.find_spec("maxtext")
pytestmark = pytest.mark.skipif(not MAXTEXT, reason="needs MaxText: run make test-maxtext")

# With these, MaxText asks no cloud service for anything.
OFFLINE = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
LOCAL = """hardware=cpu skip_jax_distributed_system=true enable_goodput_recording=false
    monitor_goodput=false monitor_step_time_deviation=false enable_gcp_goodput_metrics=false
    gcs_metrics=false save_config_to_gcs=false managed_mldiagnostics=false
    managed_mldiagnostics_on_demand_profiling=false use_vertex_tensorboard=false
    enable_tensorboard=false"""
TINY = """attention=dot_product base_emb_dim=16 base_num_query_heads=2 base_num_kv_heads=2
    head_dim=8 base_mlp_dim=32 base_num_decoder_layers=1 dtype=float32 sharding_tolerance=1.0
    vocab_size=264 max_target_length=32 per_device_batch_size=2 learning_rate=0.01 steps=12
    learning_rate_schedule_steps=12 checkpoint_period=4 async_checkpointing=false log_config=false
    run_name=run"""
RUN = """
length: 32
batch_size: 8
steps: 12
sources:
  sums: {path: sums, weight: 1, rows: packed}
  words: {path: words, weight: 1}
stages: {7: {sums: 1, words: 3}}
evals: {held: {path: words, subset: 0-0.05, overlaps_training: true}}
"""
COMMAND = ["-m", "jaxlm_data.trainers.maxtext"]
HOST = Path(__file__).with_name("maxtext_host.py")
EVALUATING = "eval_interval=3"


def hosts(count):
    return [ROOT / "examples/launch.py", count, HOST]


class Run:
    """Starts MaxText, and keeps what it logged: each metric by step."""

    def __init__(self, command, output, settings="", *, devices=4, status=0, **environment):
        output.mkdir(exist_ok=True)
        log = output / "metrics.jsonl"
        log.write_text("")
        places = [f"base_output_directory={output}", f"metrics_file={log}", "jax_cache_dir=''"]
        arguments = [*command, *f"{LOCAL} {TINY}".split(), *places, *settings.split()]
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment |= OFFLINE | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": paths}
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | environment,
            cwd=output,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        self.output = done.stdout
        assert done.returncode == status, self.output[-6000:]
        self.lines = [json.loads(line) for line in log.read_text().splitlines()]
        self.losses = self.metric("learning/loss")
        self.evaluations = self.metric("eval/avg_loss", beside="eval/total_loss")

    def metric(self, name, beside=None):
        lines = [line for line in self.lines if (beside or name) in line]
        return {int(line["step"]): line[name] for line in lines}


def since(step, values):
    return {at: value for at, value in values.items() if at >= step}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    sums = [{"prompt": f"{a}+{b}=", "completion": str(a + b)} for a in range(30) for b in range(30)]
    jd.prepare(sums, folder / "sums", "bytes", task="completion")
    words = [" ".join(random.choice(["red", "green", "blue"], 9)) for _ in range(300)]
    jd.prepare([{"text": text} for text in words], folder / "words", "bytes")
    (folder / "run.yaml").write_text(RUN)
    return folder / "run.yaml"


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    return Run([HOST, config], tmp_path_factory.mktemp("unbroken"), EVALUATING)


@pytest.fixture(scope="module")
def stopped(config, tmp_path_factory):
    output = tmp_path_factory.mktemp("stopped")
    Run([*COMMAND, config], output, "steps=6 async_checkpointing=true")
    return output


def test_it_learns_from_our_batches_and_evaluates_on_the_whole_set(config, unbroken):
    run = jd.load_config(config)
    scored = {step: int(batch["mask"].sum()) for step, batch in enumerate(run.train)}
    assert unbroken.metric("learning/total_weights") == scored and len(set(scored.values())) > 6
    assert unbroken.losses[11] < unbroken.losses[0] - 0.5
    held = [int(batch["mask"].sum()) for batch in run.evals["held"]]
    assert len(held) > 1 and not run.evals["held"][-1]["mask"][-1].any()  # it ends in filler
    counted = unbroken.metric("eval/total_weights", beside="eval/total_loss")
    assert len(counted) == 4 and set(counted.values()) == {sum(held)}


def test_a_resumed_run_has_the_unbroken_runs_losses(config, unbroken, stopped, tmp_path):
    output = shutil.copytree(stopped, tmp_path / "output")
    resumed = Run([HOST, config], output, EVALUATING)
    assert resumed.losses == since(6, unbroken.losses)
    assert resumed.evaluations == since(6, unbroken.evaluations) != {}


def test_a_run_killed_on_two_hosts_goes_on_on_one(config, unbroken, tmp_path):
    settings = f"{EVALUATING} async_checkpointing=true"
    killed = Run([*hosts(2), config], tmp_path, settings, status=1, DIE_AT_CHECKPOINT="8")
    assert killed.losses[6] == pytest.approx(unbroken.losses[6], rel=1e-5)
    assert (tmp_path / "run/checkpoints-jaxlm-data/8.json").exists()
    assert not (tmp_path / "run/checkpoints/8").exists()
    resumed = Run([*hosts(1), config], tmp_path, f"{settings} per_device_batch_size=4")
    assert resumed.losses == pytest.approx(since(5, unbroken.losses), rel=1e-5)
    assert resumed.evaluations == pytest.approx(since(5, unbroken.evaluations), rel=1e-5)


def test_another_runs_checkpoint_goes_on_on_two_hosts(config, unbroken, stopped, tmp_path):
    settings = (
        f"load_full_state_path={stopped}/run/checkpoints/5/items {EVALUATING} "
        "gradient_accumulation_steps=2 per_device_batch_size=1 eval_per_device_batch_size=2"
    )
    resumed = Run([*hosts(2), config], tmp_path, settings)
    assert resumed.losses == pytest.approx(since(6, unbroken.losses), rel=1e-5)
    assert resumed.evaluations == pytest.approx(since(6, unbroken.evaluations), rel=1e-5)


@pytest.mark.parametrize(
    ("devices", "settings"),
    [
        (16, "per_device_batch_size=0.5 ici_tensor_parallelism=2"),
        (4, "shard_mode=explicit"),
    ],
)
def test_other_meshes_get_the_same_rows(config, unbroken, stopped, tmp_path, devices, settings):
    output = shutil.copytree(stopped, tmp_path / "output")
    resumed = Run([HOST, config], output, f"{settings} {EVALUATING}", devices=devices)
    assert resumed.losses == pytest.approx(since(6, unbroken.losses), rel=1e-5)
    assert resumed.evaluations == pytest.approx(since(6, unbroken.evaluations), rel=1e-5)


def test_a_changed_past_is_refused(config, stopped, tmp_path):
    output = shutil.copytree(stopped, tmp_path / "output")
    (changed := config.with_name("changed.yaml")).write_text(f"{RUN}seed: 1\n")
    refused = Run([*COMMAND, changed], output, status=1)
    assert re.search("error: Cannot resume at step 6: seed .*--unchecked-resume", refused.output)
    assert not refused.losses


def test_a_later_phase_goes_on_at_four_times_the_length(config, unbroken, stopped, tmp_path):
    output = shutil.copytree(stopped, tmp_path / "output")
    state, seen = output / "run/checkpoints-jaxlm-data/5.json", tmp_path / "seen-6"
    assert cli.main(["seen", str(config), "--state", str(state), "--out", str(seen)]) == 0
    (long := tmp_path / "long.yaml").write_text(f"extends: {config}\nafter: seen-6\nlength: 128\n")
    fresh = Run([*COMMAND, long], tmp_path / "fresh", "max_target_length=128", status=1)
    assert "error: MaxText begins at step 0" in fresh.output and not fresh.losses
    later = Run([*hosts(2), long], output, f"max_target_length=128 {EVALUATING}")
    batches = jd.load_config(long).train
    scored = {step: int(batches[step]["mask"].sum()) for step in range(6, 12)}
    assert later.metric("learning/total_weights") == scored and min(scored.values()) > 8 * 32
    assert later.losses[6] < unbroken.losses[0] - 0.3 and later.evaluations  # the model is kept
    last = json.loads(state.with_name("11.json").read_text())
    assert batches.check(last) == 12


def test_a_mismatch_is_refused_before_the_model_is_made(config, tmp_path):
    refused = Run([*COMMAND, config], tmp_path, "per_device_batch_size=3", status=1)
    assert "takes 12 a step" in refused.output and "Set per_device_batch_size=2," in refused.output
    assert "checkpoint manager exists so trying to load" not in refused.output


def test_a_data_error_in_a_call_from_python_is_no_clean_finish(tmp_path):
    h5(tmp_path / "ids.h5", np.arange(4000) // 32)
    (tmp_path / "call.py").write_text("""if True:
        import sys
        import jaxlm_data as jd
        from jaxlm_data.trainers import maxtext

        def fail_in_step_5(rows):
            if (rows["tokens"] == 42).any():
                raise jd.DataError("the disk is gone")
            return rows

        rows = jd.Windows(jd.Corpus("ids.h5"), 32).map(fail_in_step_5)
        maxtext.train(jd.Batches(rows, 8), sys.argv[1:])""")
    failed = Run(["call.py"], tmp_path, "async_checkpointing=true", status=1)
    assert "DataError: the disk is gone" in failed.output
    assert "Training stopped" not in failed.output and list(failed.losses) == [0, 1, 2, 3, 4]
    assert (tmp_path / "run/checkpoints/4").is_dir()


def test_a_bad_id_that_only_one_host_sees_ends_the_run(tmp_path):
    ids = np.arange(4000) % 50
    ids[47 * 32 + 9] = 9999  # in the last row of step 5
    h5(tmp_path / "ids.h5", ids)
    (tmp_path / "run.yaml").write_text(
        "{length: 32, batch_size: 8, sources: {a: {path: ids.h5, shuffle: false}}}"
    )
    failed = Run([*hosts(2), "run.yaml"], tmp_path, "async_checkpointing=true", status=1)
    assert "error: There is the id 9999 in step 5" in failed.output and 5 not in failed.losses
    assert (tmp_path / "run/checkpoints/4").is_dir()


def test_the_documented_command_reads_our_records_through_maxtexts_own_pipeline(tmp_path):
    lengths = np.random.default_rng(0).integers(5, 200, 100)  # most are longer than a row
    corpus = jd.Corpus.from_documents([np.arange(n) % 5 + 10 for n in lengths])
    jd.write(corpus, tmp_path / "records")
    page = (ROOT / "docs/guides/maxtext.md").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^python (-m maxtext\.trainers.*)", page, re.M)
    tokenizer = Path(MAXTEXT.origin).parent / "assets/tokenizers/tokenizer.llama2"
    if not tokenizer.exists():
        pytest.skip("this copy of MaxText lacks its tokenizers")
    command = [word for word in shlex.split(line) if word != "model.yml"]
    settings = f"tokenizer_path={tokenizer} grain_worker_count=0 enable_checkpointing=false"
    run = Run(command, tmp_path, settings)
    assert len(run.losses) == 12 and run.losses[11] < run.losses[0] - 0.5
    assert set(run.metric("learning/total_weights").values()) == {8 * 31}
