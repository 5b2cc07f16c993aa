"""Runs each benchmark at a tiny size, so that none rots. No figure is held to a speed.

The cases themselves assert that we and the peer read the same tokens.
"""

import math
import os
import re

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import ROOT, assert_same, counting, hub_tokenizer, python
from tools import benchmark

SCALE = 1 / 256
PAGE = (ROOT / "docs/reference/performance.md").read_text()


def without_numbers(table):
    """Returns the case, name, unit and peer of each line."""
    return re.findall(r"^\| (\w+) \| (.*?) \| \S+ (M/s|s|ms|%|MB) \| ([^:|]*)", table, re.M)


def documented(name):
    return [line for line in without_numbers(PAGE) if line[0] == name]


@pytest.mark.parametrize("name", benchmark.CASES)
def test_a_case_gives_the_figures_that_the_manual_lists(name, tmp_path, monkeypatch):
    if name == "prepare":  # these skip the test where the hub cannot be reached
        hub_tokenizer(benchmark.TEXT_TOKENIZER)
        hub_tokenizer(benchmark.CHAT_TOKENIZER)
    monkeypatch.setattr(os, "sync", lambda: None)
    figures = list(benchmark.CASES[name](benchmark.Bench(tmp_path, SCALE)))
    assert figures and all(0 < figure.value < math.inf for figure in figures)
    assert without_numbers("\n".join(each.format(name) for each in figures)) == documented(name)


def test_the_manual_lists_no_other_case():
    assert benchmark.HEADER in PAGE
    assert list(dict.fromkeys(line[0] for line in without_numbers(PAGE))) == list(benchmark.CASES)


@pytest.mark.parametrize("peer", ["grain", "numpy"])
def test_a_peers_batch_is_made_of_our_windows(peer):
    size = 10 * benchmark.LENGTH
    arrays = [np.arange(start, start + size) for start in (0, size)]
    if peer == "grain":
        batch = benchmark.grain_batches(*benchmark.window_reader(arrays))[0]
    else:
        batch = next(benchmark.numpy_batches(arrays))
    indices = batch["tokens"][:, 0] // benchmark.LENGTH
    assert set(indices) == set(range(19)) - {9}  # a peer reads no window that spans two files
    assert_same(batch, jd.Windows(counting(2 * size), benchmark.LENGTH).take(indices))


def test_a_line_has_three_digits_and_a_ratio():
    figure = benchmark.Figure("Reading", 1234.5, "M/s", "grain", 0.061234)
    assert figure.format("x") == "| x | Reading | 1230 M/s | grain: 0.0612 M/s | 20000 |"


def test_the_command_prints_the_table_and_draws_the_chart(tmp_path):
    chart = tmp_path / "speed.png"
    table = python(ROOT / "tools/benchmark.py", "windows", "--scale", SCALE, "--chart", chart)
    assert table.startswith(benchmark.HEADER) and without_numbers(table) == documented("windows")
    assert chart.read_bytes().startswith(b"\x89PNG")
