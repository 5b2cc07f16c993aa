"""The memory of block shuffles, and the advice on them, which these tests follow."""

import collections
import gc
import os
import re
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.machine import memory_size
from jaxlm_data.order.hashing import permute_blocks
from jaxlm_data.rows import blocks
from tests.helpers import ROOT, advised_blocks, counting, h5, ids, numbered, traced

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def machine(monkeypatch):
    def with_memory(size):
        monkeypatch.setattr(blocks, "memory_size", lambda: size)

    gc.collect()
    monkeypatch.setattr(blocks, "_promised", {})
    return with_memory


class Counted(jd.Windows):
    """Notes how often each row is read."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.reads = collections.Counter()

    def spans(self, indices, epochs):
        self.reads.update(indices.tolist())
        return super().spans(indices, epochs)


def held_by(read):
    return traced(lambda: read() and None).held  # without the batch that is returned


@pytest.fixture
def chunked(tmp_path):
    tokens = np.arange(1 << 22, dtype=np.int32)
    return jd.Corpus(h5(tmp_path / "a.h5", tokens, chunks=(1 << 15,), compression="gzip"))


@pytest.mark.parametrize("megabytes", [128, 256])
def test_the_advised_shuffle_fits_mixes_well_and_reads_each_row_once(chunked, machine, megabytes):
    machine(megabytes << 20)
    rows = Counted(chunked, 64)
    with pytest.warns(UserWarning, match="batches of 512 rows. Keep window near") as caught:
        rows.shuffle(0)
    advice = advised_blocks(caught)
    train = jd.Batches(rows.shuffle(0, **advice), 512)
    assert megabytes << 16 < held_by(lambda: train[0]) < megabytes << 18
    for step, batch in enumerate(jd.Loader(train, prefetch=2)):
        places = set(batch["tokens"][:, 0] // 64 // advice["block"])
        assert len(places) > 256 or step >= len(train) - advice["block"]  # the last window is short
    assert set(rows.reads.values()) == {1}


def test_a_host_with_few_rows_of_each_batch_reads_only_those(chunked, machine):
    machine(256 << 20)
    rows = Counted(chunked, 64)
    with pytest.warns(UserWarning, match="unless a host reads only a few rows") as caught:
        rows.shuffle(0)
    host = jd.Batches(rows.shuffle(0, **advised_blocks(caught)), 512).shard(3, 64)
    assert held_by(lambda: [host[step] and None for step in range(4)]) < 1 << 20
    assert rows.reads.total() == 4 * 8


def test_a_sample_from_all_over_reads_no_blocks():
    rows = Counted(counting(1 << 20), 8)
    rows.shuffle(0, block=16, window=512).take(range(0, len(rows), 1024))
    assert rows.reads.total() == 128


def test_blocks_that_would_save_little_are_not_advised(chunked, machine):
    machine(32 << 20)
    with pytest.warns(UserWarning, match=r"Rewrite it with `jaxlm-data convert`\.$"):
        jd.Windows(chunked, 64).shuffle(0)


def test_random_windows_are_told_to_become_windows(chunked, machine):
    machine(256 << 20)
    with pytest.warns(UserWarning, match=r"use Windows and shuffle\(") as caught:
        jd.RandomWindows(chunked, 64, seed=0)
    assert jd.Windows(chunked, 64).shuffle(0, **advised_blocks(caught))[0]["mask"].all()


@pytest.mark.parametrize("window", [None, 64, 1000])
def test_blocks_that_do_not_fit_warn_once_with_numbers_that_do(machine, window):
    machine(64 << 20)
    rows = Counted(counting(1 << 22), 64)
    with pytest.warns(UserWarning, match="do not fit in 0.0156 GiB") as caught:
        train = jd.Batches(rows.shuffle(0, block=1000, window=window), 64)
        train[0], train[1]
    assert len(caught) == 1 and rows.reads.total() == 128
    rows.reads.clear()
    advice = advised_blocks(caught)
    jd.Batches(rows.shuffle(0, **advice), 64)[0]
    assert advice["window"] == 64 and rows.reads.total() > 32 * advice["block"]


def test_a_host_is_advised_a_window_for_the_global_batch(machine):
    machine(64 << 20)
    rows = jd.Windows(counting(1 << 22), 64).shuffle(0, block=1000)
    with pytest.warns(UserWarning, match="do not fit") as caught:
        jd.Batches(rows, 64).shard(1, 4)[0]
    assert advised_blocks(caught)["window"] == 64


def test_the_manuals_examples_take_the_memory_that_it_says(machine):
    machine(16 << 30)
    page = (ROOT / "docs/reference/performance.md").read_text().replace(",", "")
    table = re.findall(r"\| (\d+) \| (\d+) long \| (\d+) \| (\d+) \| ([\d.]+) GiB \|", page)
    assert len(table) == 3
    for *numbers, gibibytes in table:
        size, length, block, window = map(int, numbers)
        shapes, cache = (
            jd.Windows(counting(9), length).shapes,
            blocks.BlockCache(block, window, 10**9),
        )
        blocks._promised.clear()
        assert cache.is_worthwhile(shapes, np.arange(1), 1, 1.0)
        assert window == size and sum(blocks._promised.values()) == float(gibibytes) * 2**30


@pytest.mark.parametrize(("count", "rows", "size"), [(3, 4096, 64), (30, 4096, 64), (30, 16, 240)])
def test_block_shuffles_share_one_bound(machine, count, rows, size):
    machine(12 << 20)
    warnings.filterwarnings("ignore", "The blocks of this process")
    windows = jd.Windows(counting(rows * 256), 256, targets=False)
    mix = jd.Mixture([windows.shuffle(i, block=16) for i in range(count)], [1] * count)
    train = jd.Batches(mix, size)

    def read():
        for step in range(20):
            train[step]
        mix.take(range(20 * size, 20 * size + 6000))

    assert 1 << 19 < held_by(read) < 3.5 * 2**20


@given(
    st.integers(1, 200),
    st.integers(4, 30),
    st.integers(1, 4),
    st.lists(st.tuples(st.integers(0, 600), st.integers(1, 40)), min_size=1, max_size=12),
)
def test_kept_blocks_change_no_row_in_any_order_of_reads(count, block, window, reads):
    rows = numbered(count).shuffle(1, block=block, window=window).repeat()
    for first, size in reads:
        epochs, indices = np.divmod(np.arange(first, first + size), count)
        wanted = permute_blocks(indices, epochs, count, 1, block, window)
        assert ids(rows, range(first, first + size)) == wanted.tolist()


@pytest.mark.parametrize(
    ("groups", "limits", "least"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "memory.max": "9000"}, 5000),
        ("0::/unseen", {"memory.max": "7000\n"}, 7000),
        ("3:cpu:/a\n2:memory:/b", {"memory/b/memory.limit_in_bytes": "6000"}, 6000),
        ("2:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        (None, {}, None),
    ],
)
def test_memory_is_the_least_of_the_machines_and_its_groups_limits(tmp_path, groups, limits, least):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert memory_size(tmp_path) == (least or physical)
