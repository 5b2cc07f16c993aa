"""The examples for Flax NNX and Tunix learn, and resume exactly."""

import importlib.util
import os
import re

import pytest

from tests.helpers import ROOT, python


def needs(package):
    reason = f"needs {package}: run make test-maxtext"
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=reason)


def losses(example, folder, steps):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    output = python(ROOT / "examples" / example, folder, steps, env=environment)
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


@needs("flax")
def test_flax_nnx(tmp_path):
    unbroken = losses("flax_nnx.py", tmp_path / "unbroken", 25)
    assert unbroken[24] < unbroken[0] - 2
    first, second = (losses("flax_nnx.py", tmp_path / "broken", steps) for steps in (13, 25))
    assert min(second) == 13 and first | second == unbroken


@needs("tunix")
def test_tunix(tmp_path):
    unbroken = losses("tunix_sft.py", tmp_path / "unbroken", 25)
    assert unbroken[25] < unbroken[0] - 2
    first, second = (losses("tunix_sft.py", tmp_path / "broken", steps) for steps in (13, 25))
    assert second == {13: first[13], 25: unbroken[25]}
