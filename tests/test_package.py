import ast
import inspect
import re
import tomllib

import pytest

import jaxlm_data as jd
from tests.helpers import ROOT

# Each layer may import from those after it.
LAYERS = ["__main__", "cli", "review", "config", "jobs", "text", "feed", "rows", "storage", "order"]
SHARED = {path.stem for path in (ROOT / "jaxlm_data").glob("*.py")} - {"__main__"} | {"__version__"}


def test_imports_point_down():
    for path in (ROOT / "jaxlm_data").rglob("*.py"):
        layer = path.relative_to(ROOT / "jaxlm_data").with_suffix("").parts[0]
        allowed = SHARED | set(LAYERS[LAYERS.index(layer) :] if layer in LAYERS else ())
        for node in ast.walk(ast.parse(path.read_text())) if layer != "__init__" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxlm_data"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert set(used) <= allowed, path


@pytest.mark.parametrize("name", jd.__all__)
def test_every_export_is_documented(name):
    assert inspect.getdoc(getattr(jd, name))
    assert re.search(rf"`{name}\b", (ROOT / "docs/api.md").read_text())


def test_all_is_the_union_of_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert extras.pop("all") == [f"jaxlm-data[{','.join(extras)}]"]
    assert project["version"] == jd.__version__
