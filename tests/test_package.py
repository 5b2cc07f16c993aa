import ast
import doctest
import inspect
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.formats import registry
from tests.helpers import ROOT

PACKAGE = ROOT / "jaxlm_data"
# Each layer may import from those after it. The other modules at the top lie just above the core.
LAYERS = "__main__ cli inspect trainers config compat jobs text feed rows corpus formats".split()  # noqa: SIM905
LAYERS += ["io", "order", "top", "core"]
MODULES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def depth(name):
    assert name in LAYERS or (PACKAGE / f"{name}.py").exists() or name == "__version__"
    return LAYERS.index(name if name in LAYERS else "top")


def imports(tree):
    """Yields the dotted name of each thing that a module imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    for path, tree in MODULES.items():
        layer = path.with_suffix("").parts[0]
        for name in imports(tree):
            if name[0] == "jaxlm_data":
                assert depth(name[1]) >= depth(layer) if name[1:] else layer == "cli", (path, name)
            assert name[0] not in ("jax", "grain") or layer in ("feed", "trainers"), (path, name)
            assert name[0] != "ctypes", path


def private_reach(tree):
    """Returns the underscore names that a module uses, but does not define."""
    used, defined = {part for name in imports(tree) for part in name}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else used).add(node.attr)
    documented = {"_asdict", "_fields", "_replace", "_exit", "_typeshed", "_jaxlm_data_core"}
    documented.add("_fingerprint")  # of a datasets.Dataset
    return {name for name in used - defined - documented if re.match("_[^_]", name)}


def test_no_module_touches_anothers_underscore_names():
    assert private_reach(ast.parse("from a import _b\nself._c = x._c + x._d")) == {"_b", "_d"}
    assert {path: names for path, tree in MODULES.items() if (names := private_reach(tree))} == {}


@pytest.mark.parametrize("name", jd.__all__)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_formats", registry.formats())
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(jd, name), globs={"jd": jd, "np": np}):
        runner.run(example)
    assert not runner.failures


@pytest.mark.parametrize(
    ("setup", "cause"),
    [("sys.modules['_jaxlm_data_core'] = None", "is not built"), ("pass", "from other sources")],
)
def test_an_unbuilt_or_stale_core_says_what_to_run(tmp_path, setup, cause):
    shutil.copytree(PACKAGE, tmp_path / "jaxlm_data")
    with open(tmp_path / "jaxlm_data/core/pack.c", "a") as source:
        source.write("/* edited */")
    command = [sys.executable, "-c", f"import sys, jaxlm_data; {setup}; jaxlm_data.Corpus"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.match(f"ImportError: .*{cause}.*pip install", done.stderr.splitlines()[-1])


@pytest.mark.parametrize("name", jd.__all__)
def test_every_export_is_documented(name):
    assert inspect.getdoc(getattr(jd, name))
    assert re.search(rf"`{name}\b", (ROOT / "docs/api.md").read_text())


def test_all_is_the_union_of_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert extras.pop("all") == [f"jaxlm-data[{','.join(extras)}]"]
    assert project["version"] == jd.__version__
