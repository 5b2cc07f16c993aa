"""Runs each benchmark at a tiny size, so that none rots. No figure is held to a speed.

The cases themselves assert that we and the peer read the same tokens.
"""

import math
import os
import re

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import ROOT, assert_same, counting, h5, hub_tokenizer, python
from tools.benchmarks import command, peers, text
from tools.benchmarks.harness import LENGTH, ROWS, Bench, Figure

SCALE = 1 / 256
PAGE = (ROOT / "docs/reference/performance.md").read_text()


def without_numbers(table):
    """Returns the case, name, unit and peer of each line."""
    return re.findall(r"^\| (\w+) \| (.*?) \| \S+ (M/s|s|ms|%|MB|trips) \| ([^:|]*)", table, re.M)


def documented(name):
    return [line for line in without_numbers(PAGE) if line[0] == name]


@pytest.mark.parametrize("name", command.CASES)
def test_a_case_gives_the_figures_that_the_manual_lists(name, tmp_path, monkeypatch):
    if reason := command.lacking(name):
        pytest.skip(reason)
    if name == "prepare":  # these skip the test where the hub cannot be reached
        hub_tokenizer(text.TEXT_TOKENIZER)
        hub_tokenizer(text.CHAT_TOKENIZER)
    monkeypatch.setattr(os, "sync", lambda: None)
    figures = list(command.CASES[name](Bench(tmp_path, SCALE)))
    assert figures and all(0 < figure.value < math.inf for figure in figures)
    assert without_numbers("\n".join(each.format(name) for each in figures)) == documented(name)


def test_the_manual_lists_no_other_case():
    assert command.HEADER in PAGE
    assert list(dict.fromkeys(line[0] for line in without_numbers(PAGE))) == list(command.CASES)


def test_grains_batch_is_made_of_our_windows():
    size = 10 * LENGTH
    arrays = [np.arange(start, start + size) for start in (0, size)]
    batch = peers.grain_batches(*peers.window_reader(arrays))[0]
    indices = batch["tokens"][:, 0] // LENGTH
    assert set(indices) == set(range(19)) - {9}  # a peer reads no window that spans two files
    assert_same(batch, jd.Windows(counting(2 * size), LENGTH).take(indices))


def test_the_peers_that_need_no_litdata_give_our_rows_and_a_wrong_token_is_caught(tmp_path):
    values = Bench(tmp_path, SCALE).tokens(0, least_batches=2)
    check, records = (
        peers.batch_checker(h5(tmp_path / "a.h5", values)),
        peers.write_for_grain(tmp_path, values),
    )
    for batches in (
        peers.numpy_row_by_row(values, 8),
        peers.numpy_at_once(values, 8),
        peers.grain_on_records(records, 8),
    ):
        check(batch := next(batches), 8)
    batch["targets"][3, -1] += 1
    with pytest.raises(AssertionError, match="targets"):
        check(batch, 8)
    assert_same(
        {
            name: column.reshape(ROWS, LENGTH)
            for name, column in next(peers.plain_copy(values)).items()
        },
        jd.Windows(jd.Corpus.from_documents([values]), LENGTH).take(range(ROWS)),
    )


def test_a_line_has_three_digits_and_a_ratio():
    figure = Figure("Reading", 1234.5, "M/s", "grain", 0.061234)
    assert figure.format("x") == "| x | Reading | 1230 M/s | grain: 0.0612 M/s | 20000 |"


def test_the_command_prints_the_table():
    table = python(ROOT / "tools/benchmark.py", "pod", "--scale", SCALE)
    assert table.startswith(command.HEADER) and without_numbers(table) == documented("pod")


def test_the_chart_is_drawn(tmp_path):
    figures = [
        Figure(name, 2, unit, peer, 1) for _, name, unit, peer in documented(command.CHARTED)
    ]
    command.draw_chart(figures, chart := tmp_path / "speed.png")
    assert chart.read_bytes().startswith(b"\x89PNG")
