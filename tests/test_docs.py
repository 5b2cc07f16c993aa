"""Runs the Python and the `jaxlm-data` commands of each page, in order, in an empty folder."""

import re
import shlex
from pydoc_data.topics import topics

import numpy as np
import pytest

from jaxlm_data.cli import main
from jaxlm_data.formats import registry
from tests.helpers import ROOT, h5, hub_tokenizer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_formats", registry.formats())
    (tmp_path / "book.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    for seed, name in enumerate(["web", "code", "math", "web-new"] * (page.name != "README.md")):
        h5(tmp_path / f"{name}.h5", np.random.default_rng(seed).integers(0, 500, 300_000))
    text, names = page.read_text(), {}
    for name in re.findall(r"--tokenizer (\w[\w-]*/[\w.-]+)", text):
        hub_tokenizer(name)  # which skips the page where the hub cannot be reached
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "yaml":
            (tmp_path / "run.yaml").write_text(code)
        for command in re.findall(r"^jaxlm-data (.*)", code, re.M):
            assert main(shlex.split(command, comments=True)) == 0
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
        assert (page.parent / target).exists()
        if anchor:
            headings = (page.parent / target).read_text().lower()
            assert f"# {anchor.replace('-', ' ')}\n" in headings
