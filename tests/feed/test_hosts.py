import os

import pytest

from tests.helpers import ROOT, python


@pytest.mark.parametrize("count", [1, 2, 4])
def test_real_processes(count):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "examples")}
    output = python(
        ROOT / "examples/launch.py", count, ROOT / "tests/feed/hosts.py", env=environment
    )
    assert output.count("passed") == count
