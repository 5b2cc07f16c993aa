"""Runs each page of the manual, block by block, in a folder of its own.

A block whose first line is a comment with a file's name is saved under that name. Other Python is
run, and other YAML is checked against the schema. Each `jaxlm-data` command is run too.
"""

import contextlib
import re
import shlex
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

from jaxlm_data.cli import main
from jaxlm_data.config.extends import Chain
from jaxlm_data.config.schema import read_run
from jaxlm_data.formats import registry
from tests.helpers import ROOT, h5, hub_tokenizer, megatron
from tools import api_page

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
REFERENCE = sorted(ROOT.glob("docs/reference/*.md"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FIRST = ROOT / "docs/guides/pretrain.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)


def named(page):
    return page.stem


def follow(page):
    text, names = page.read_text(), {}
    for name in re.findall(r"(?:--tokenizer |load_tokenizer\(\")(\w[\w-]*/[\w.-]+)", text):
        hub_tokenizer(name)  # which skips the page where the hub cannot be reached
    for language, code in BLOCK.findall(text):
        if file := re.match(r"# (\w+\.(yaml|py))\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "yaml":
            Path("unnamed.yaml").write_text(code)
            read_run(Chain("unnamed.yaml").data)
        for command in re.findall(r"^jaxlm-data (.*)", code, re.M):
            assert main(shlex.split(command, comments=True)) == 0


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_formats", registry.formats())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


@pytest.fixture(scope="module")
def after_pretraining(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("pretraining")):
        follow(FIRST)
    return folder


@pytest.mark.parametrize("page", GUIDES, ids=named)
def test_a_guide_needs_nothing_but_its_text(page, folder, request, capsys):
    """Its folder is empty, unless its opening says that it goes on from the first guide."""
    if page == FIRST:
        assert (request.getfixturevalue("after_pretraining") / "blend.png").exists()
        return
    if FIRST.name in page.read_text().partition("```python")[0]:
        shutil.copytree(request.getfixturevalue("after_pretraining"), folder, dirs_exist_ok=True)
    follow(page)
    printed = capsys.readouterr().out
    for language, shown in BLOCK.findall(page.read_text()):
        if language == "text" and shown.startswith(("…", "record ")):  # "…" is a folder's name
            assert shown.removeprefix("…") in printed


@pytest.mark.parametrize("page", REFERENCE, ids=named)
def test_a_reference_page(page, folder):
    (folder / "book.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    for seed, name in enumerate(["web", "code", "math", "web-new"]):
        h5(folder / f"{name}.h5", np.random.default_rng(seed).integers(0, 500, 300_000))
    for seed, name in enumerate(["books", "wiki"]):
        megatron(folder / name, np.random.default_rng(seed).integers(0, 500, (1000, 1, 100)))
    follow(page)


def test_the_readme(folder):
    follow(Path(shutil.copy(ROOT / "README.md", folder)))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=named)
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), (target, anchor)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_pages_that_messages_name_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("jaxlm_data/**/*.py"))
    pages = set(re.findall(r"docs/[\w/-]+\.md", sources))
    assert pages and all((ROOT / page).exists() for page in pages)


def test_the_api_page_is_up_to_date():
    stored = (ROOT / "docs/reference/api.md").read_text()
    assert stored.strip() == api_page.page(), (
        "Run: python tools/api_page.py > docs/reference/api.md"
    )


@pytest.mark.parametrize("name", api_page.EXPLAINED)
def test_a_member_without_a_summary_is_on_the_page_that_it_links_to(name):
    for target, members in api_page.EXPLAINED[name].items():
        text = BLOCK.sub("", (ROOT / "docs/reference" / target.partition("#")[0]).read_text())
        words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`|\*\w+\*", text))))
        assert set(members.split()) <= words, target
