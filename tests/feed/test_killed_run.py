"""Real processes are killed, and go on with another number of hosts, whose devices do not divide
the batch. They also go on at four times the length."""

import json
import os
import subprocess
import sys

import jaxlm_data as jd
from tests.helpers import ROOT, python
from tests.phases import DOCUMENTS, targets_in, write_folders

RUN = """
length: 8
batch_size: 8
sources:
  web: {path: data/web}
  code: {path: data/code, rows: packed}
"""
LONG = "{extends: run.yaml, after: seen-10, length: 32, batch_size: 6}"


def test_each_token_is_scored_once(tmp_path):
    write_folders(tmp_path)
    (tmp_path / "run.yaml").write_text(RUN)
    (tmp_path / "long.yaml").write_text(LONG)
    paths = os.pathsep.join(map(str, [ROOT / "examples", ROOT]))
    options = {"env": os.environ | {"PYTHONPATH": paths}, "cwd": tmp_path}
    launch, host = ROOT / "examples/launch.py", ROOT / "tests/feed/killed_host.py"

    def logged(name):
        files = tmp_path.glob(f"{name}-*.jsonl")
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    command = [sys.executable, launch, "2", host, "run.yaml", "first", "12"]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert killed.returncode == 1
    assert sorted(step for step, *_ in logged("first")) == sorted([*range(13)] * 4), killed.stderr
    saved = (tmp_path / "state.json").read_text()
    python(launch, 3, host, "run.yaml", "padded", **options)
    train, padded = jd.load_config(tmp_path / "run.yaml").train, sorted(logged("padded"))
    for step in range(10, len(train)):
        expected = (train[step]["targets"] * train[step]["mask"]).tolist()
        assert [row for at, _, rows in padded if at == step for row in rows] == expected + [
            [0] * 8
        ] * 4
    assert len(padded) == 6 * (len(train) - 10) > 0

    (tmp_path / "state.json").write_text(saved)
    seen = "-m jaxlm_data seen run.yaml --state state.json --out seen-10"
    assert "goes on at step 10" in python(*seen.split(), **options)
    python(launch, 3, host, "long.yaml", "second", **options)

    # The model is restored with the state, so it has forgotten steps 10 to 12.
    first, second = [entry for entry in logged("first") if entry[0] < 10], logged("second")
    assert min(step for step, *_ in second) == 10
    assert len({device for _, device, _ in second}) == 6
    assert {len(row) for *_, rows in second for row in rows} == {32}
    got = [token for *_, rows in first + second for row in rows for token in row if token]
    assert sorted(got) == targets_in(DOCUMENTS["web"] + DOCUMENTS["code"])
