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
from tools import api_page
from tools.api_page import MEMBERS, RETURNED

PACKAGE = ROOT / "jaxlm_data"
# Each layer may import from those after it. The other modules at the top lie just above the core.
LAYERS = "__main__ cli inspect trainers config compat jobs text feed rows corpus formats".split()  # noqa: SIM905
LAYERS += ["order", "cache", "bucket_cache", "io", "top", "core"]
MODULES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}

USED_MEMBERS = [
    f"{owner}.{name}"
    for owner, names in MEMBERS.items()
    for name in names.split()
    if owner != "Config"  # whose own example shows its properties
]
RAISES_NOTHING = {
    "Config",
    "DataError",
    "Format",
    "LoaderIterator.close",
    "ResumeError",
    "Seen",
    "Shard",
    "Tokenizer",
}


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


def circles(graph):
    """Returns each set of two or more modules that all import each other, by whatever path."""

    def reached(module):
        found, waiting = set(), [module]
        while waiting:
            new = graph[waiting.pop()] - found
            found |= new
            waiting += new
        return found

    reach = {module: reached(module) for module in graph}
    sets = {frozenset(b for b in reach[a] if a in reach[b]) for a in graph}
    return sorted(sorted(each) for each in sets if len(each) > 1)


def test_modules_import_each_other_only_where_a_method_makes_a_subclass_or_a_reader():
    """Imports within functions and under TYPE_CHECKING count too."""
    assert circles({1: {2}, 2: {3}, 3: {1, 4}, 4: set()}) == [[1, 2, 3]]
    trees = {".".join(path.with_suffix("").parts): tree for path, tree in MODULES.items()}
    graph = {
        module: {".".join(name[1:stop]) for name in imports(tree) for stop in (-1, None)}
        & trees.keys()
        for module, tree in trees.items()
    }
    rows = "base continued grouping index_rows origins reading span_rows transform tree".split()  # noqa: SIM905
    assert circles(graph) == [
        ["feed.batches", "feed.loader"],  # for iter(batches)
        [f"rows.{name}" for name in rows],  # for take, shuffle, repeat, subset and map
    ]


def examples(node, name):
    """Yields each docstring in a module that has an example, with its dotted name."""
    if ">>>" in (text := ast.get_docstring(node) or ""):
        yield name, text
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from examples(child, f"{name}.{child.name}")


# These come from the source, since doctest's finder misses inherited methods and cached properties.
EXAMPLES = {
    name: text
    for path, tree in sorted(MODULES.items())
    for name, text in examples(tree, ".".join(path.with_suffix("").parts))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_formats", registry.formats())
    names = {"jd": jd, "np": np, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], names, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def public(name):
    """Returns an export, a class that one returns, or a member of either."""
    owner, _, member = name.partition(".")
    found = api_page.public(owner)
    return getattr(found, member) if member else found


@pytest.mark.parametrize("name", [*jd.__all__, "LoaderIterator", *USED_MEMBERS])
def test_what_users_call_has_an_example_and_says_what_it_raises(name):
    found = public(name)
    text = inspect.cleandoc(found.__doc__ or "")
    has_example = text in EXAMPLES.values()
    assert has_example, f"{name} has no >>> example."
    if callable(found):  # and so not a property
        has_section = bool(re.search(r"^Raises:\n +\w+: ", text, re.MULTILINE))
        assert has_section or name in RAISES_NOTHING, f"{name} has no Raises section."


def signatures(found):
    """Yields each function that help() shows for a class or function, with its signature."""
    functions = [found]
    if inspect.isclass(found):
        members = inspect.getmembers(found, inspect.isroutine)
        functions = [each for name, each in members if not re.match("_[^_]", name)]
    for function in filter(callable, functions):
        if (getattr(function, "__module__", None) or "").startswith("jaxlm_data"):
            yield function, str(inspect.signature(function))


@pytest.mark.parametrize("name", [*jd.__all__, *RETURNED])
def test_signatures_show_no_module_paths(name):
    for function, text in signatures(public(name)):
        assert not re.search(r"jaxlm_data\.|collections\.abc\.|numpy\._typing", text), function
        for prefix in re.findall(r"(\w+)\.[A-Za-z]", text):  # such as cache.Folder
            module = getattr(inspect.getmodule(function), prefix, None)
            assert not (inspect.ismodule(module) and "jaxlm_data" in module.__name__), function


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


def test_all_is_the_union_of_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert extras.pop("all") == [f"jaxlm-data[{','.join(extras)}]"]
    assert project["version"] == jd.__version__
