import json
import math
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import ROOT, python, shards

TRAIN, LAUNCH = ROOT / "examples/train.py", ROOT / "examples/launch.py"


def logged(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_the_demo_learns_with_packed_rows(tmp_path):
    output = python(TRAIN, "--packed", "--steps", 60, "--eval-every", 40, "--log", tmp_path / "log")
    lines = logged(tmp_path / "log")
    losses = [line["loss"] for line in lines]
    assert [line["step"] for line in lines if "evals" in line] == [39, 59]
    leaves = lines[-1]["leaves"].values()
    assert sum(leaf["tokens_seen"] for leaf in leaves) == 60 * 16 * 64
    assert lines[-1]["loader"]["tokens"] == 60 * 16 * 64 and lines[-1]["loader"]["bytes"] > 0
    assert min(leaf["loss"] for leaf in leaves) < losses[-1] < max(leaf["loss"] for leaf in leaves)
    for each in [*leaves, *lines[-1]["evals"].values()]:  # a token is a byte, but for EOS
        assert each["bits_per_byte"] == pytest.approx(each["loss"] / math.log(2), rel=0.01)
    assert len(losses) == 60 and np.mean(losses[-10:]) < losses[0] - 1.5
    assert [float(p) < math.exp(4) for p in re.findall(r"perplexity (\S+)", output)] == [True] * 4


def test_a_run_killed_on_two_hosts_goes_on_exactly_on_three(tmp_path):
    shards(tmp_path / "data", np.random.default_rng(0).integers(0, 50, 9001))
    (config := tmp_path / "run.yaml").write_text("""{
        length: 8, batch_size: 8, steps: 40, stages: {25: {a: 1, b: 3}},
        sources: {a: {path: data, weight: 2}, b: {path: data, weight: 1, rows: packed, eos_id: 0}},
        evals: {held: {path: data, subset: 0-0.01, overlap: 2, overlaps_training: true}}}""")
    command = [
        TRAIN,
        config,
        "--vocab-size",
        "50",
        "--checkpoints",
        tmp_path / "saved",
        "--save-every",
        "8",
        "--log",
    ]
    with subprocess.Popen(
        [sys.executable, LAUNCH, "2", *command, tmp_path / "first"], start_new_session=True
    ) as run:
        while len(logged(tmp_path / "first")) < 11:
            assert run.poll() is None
            time.sleep(0.005)
        os.killpg(run.pid, signal.SIGKILL)
    assert "on 89 held-out tokens" in python(LAUNCH, 3, *command, tmp_path / "second")
    first, second = logged(tmp_path / "first"), logged(tmp_path / "second")
    resumed = second[0]["step"]
    assert 0 < resumed <= len(first) < 40
    unbroken = [
        (b["tokens"] * b["mask"]).ravel() @ np.arange(64) for b in jd.load_config(config).train
    ]
    assert [line["checksum"] for line in first[:resumed] + second] == unbroken


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("masked_lm", r"1[456]% of a batch"),
        ("chat", r"learns: '(\d+\\n<EOS>)+'"),
        ("dpo", r"step 0: loss 0\.693.*\n(.*\n)*step 40: loss 0\.[0-2]"),
        ("characters", r"^3\.\d+ bits"),
    ],
)
def test_the_short_examples(name, expected):
    assert re.search(expected, python(ROOT / f"examples/{name}.py"))


def test_the_reward_model_learns():
    found = re.findall(r"held-out accuracy (\d+)%", python(ROOT / "examples/reward_model.py"))
    assert int(found[0]) < 70 and int(found[-1]) > 90


def test_killing_the_launcher_stops_its_processes():
    script = "import time; print('up', flush=True); time.sleep(60)"
    command = [sys.executable, LAUNCH, "1", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline() == b"up\n"
        launcher.terminate()
        launcher.communicate(timeout=30)  # a process that lived on would hold the pipe open
    assert launcher.returncode == 143
