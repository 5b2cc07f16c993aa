import logging
import os
import shutil
import tempfile

import hypothesis
import pytest

from jaxlm_data import log

os.environ["JAX_PLATFORMS"] = "cpu"
# Without these, the clouds' clients may ask a metadata service who they are.
os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_NO_TELEMETRY"] = "1"
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
_cache = tempfile.TemporaryDirectory()
os.environ["JAXLM_DATA_CACHE"] = _cache.name

pytest.register_assert_rewrite("tests.phases")
hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def shared():
    from tests.helpers import ROOT

    if not (data := ROOT.parent / "shared" / "data").is_dir():
        pytest.skip("the folder of real files, ../shared/data, is absent")
    return data


@pytest.fixture(scope="session")
def lab_folders(tmp_path_factory):
    from tests.phases import write_folders

    write_folders(root := tmp_path_factory.mktemp("lab"))
    return root


@pytest.fixture
def lab(lab_folders, tmp_path, monkeypatch, capsys):
    from tests.phases import Lab

    monkeypatch.chdir(shutil.copytree(lab_folders, tmp_path / "lab"))
    monkeypatch.setenv("JAXLM_DATA_CACHE", str(tmp_path / "cache"))
    return Lab(capsys)


@pytest.fixture
def said(caplog, monkeypatch):
    """Returns the lines of a level. Half a minute passes in a twentieth of a second."""
    for name, value in {"LONG": 0.02, "_PACE": 0.05, "_TICK": 0.01, "_quick_lines": {}}.items():
        monkeypatch.setattr(log, name, value)
    caplog.set_level(logging.DEBUG, "jaxlm_data")
    return lambda level=None: [
        each.getMessage()
        for each in caplog.records
        if each.name == "jaxlm_data" and level in (None, each.levelname)
    ]
