import os
import tempfile

import hypothesis
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
_cache = tempfile.TemporaryDirectory()
os.environ["JAXLM_DATA_CACHE"] = _cache.name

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
