"""The loader plans and reads many steps at once, and nothing but its speed shows that."""

import itertools
import mmap
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data import core
from jaxlm_data.feed import groups
from tests.helpers import assert_same, counting, h5, numbered


@pytest.fixture(autouse=True, scope="module")
def always_group():
    """Otherwise a busy machine would read step by step, and these tests would show nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "_GROUP_SECONDS", 1e3)
        patch.setattr(groups, "_PLAN_SECONDS", 1e3)
        yield


def first(batch):
    return int(batch["tokens"].ravel()[0])


def sources():
    random = np.random.default_rng(0)
    corpus = jd.Corpus.from_documents(
        [random.integers(5, 99, n) for n in random.integers(1, 20, 90)]
    )
    windows, packed = jd.Windows(corpus, 8, segments=True, overlap=2), jd.Packed(corpus, 8)
    return {
        "windows": windows.shuffle(0),
        "packed": packed.shuffle(1),
        "blocks": packed.shuffle(2, block=16, window=2),
        "mapped": windows.map(
            lambda r, keys: r | {"tokens": r["tokens"] + jd.random_integers(keys[:, None], 7)},
            seed=1,
        ),
        "foreign": list(packed),
    }


SOURCES = sources()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_each_batch_is_the_one_that_is_read_alone(data):
    names = data.draw(st.lists(st.sampled_from(list(SOURCES)), min_size=1, unique=True))
    rows = jd.Mixture({name: SOURCES[name] for name in names}, leaf=data.draw(st.booleans()))
    if data.draw(st.booleans()):
        rows = rows.map(lambda r: r | {"weights": r["mask"] / 2})
    step, readable = st.integers(1, 30), [name for name in names if name != "foreign"]
    options = {
        "size": {0: 2, data.draw(step): data.draw(st.sampled_from([2, 4, 6]))},
        "length": {0: data.draw(st.sampled_from([4, 8])), data.draw(step): 8},
        "skip": [range(start := data.draw(step), start + 3)],
        "microbatches": data.draw(st.sampled_from([None, 2])),
        "exclude": {data.draw(step): {name: range(i, 90, 4)} for i, name in enumerate(readable)},
    }
    options["filler"] = {"weights": 0} if "weights" in rows.shapes else None
    hosts = data.draw(st.integers(1, 3))
    train = jd.Batches(rows, **options).shard(data.draw(st.integers(0, hosts - 1)), hosts, pad=True)
    start, prefetch = data.draw(st.integers(0, 9)), data.draw(st.sampled_from([None, 0, 9]))
    loaded = list(jd.Loader(train, start=start, prefetch=prefetch))
    assert len(loaded) == len(train) - start
    for step, batch in enumerate(loaded, start):
        assert_same(batch, train[step])


def test_small_steps_share_their_calls(monkeypatch):
    calls, gather = [], core.gather
    monkeypatch.setattr(core, "gather", lambda *given: calls.append("read") or gather(*given))

    class Counted(jd.Windows):
        def spans(self, indices, epochs):
            calls.append("plan")
            return super().spans(indices, epochs)

    rows = Counted(counting(8001), 4)
    assert list(map(first, jd.Loader(jd.Batches(rows, 2)))) == list(range(0, 8000, 8))
    assert calls.count("plan") < 30 and calls.count("read") < 80


def test_a_users_function_gets_one_step_at_a_time():
    sizes = []
    rows = numbered(900).map(lambda rows: sizes.append(len(rows["tokens"])) or rows)
    assert len(list(jd.Loader(jd.Batches(rows, 3)))) == 300 and sizes == [3] * 300


def test_the_first_batch_waits_for_no_other_step():
    first_is_out = threading.Event()

    class Slow(jd.Windows):
        def spans(self, indices, epochs):
            assert indices.max() < 2 or first_is_out.wait(30)
            return super().spans(indices, epochs)

    with iter(jd.Loader(jd.Batches(Slow(counting(999), 4), 2))) as batches:
        assert first(next(batches)) == 0
        first_is_out.set()
        assert first(next(batches)) == 8


@pytest.mark.parametrize("prefetch", [None, 0, 40])
@pytest.mark.parametrize("where", ["spans", "map", "file", "core"])
def test_a_fault_in_a_group_comes_at_its_own_step(tmp_path, monkeypatch, where, prefetch):
    broken, tokens = {where}, np.arange(400, dtype=np.int32)
    tokens[150] = -1 if where == "file" else 150

    class Flaky(jd.Windows):
        def spans(self, indices, epochs):
            if "spans" in broken and 150 in indices:
                raise OSError("disk")
            return super().spans(indices, epochs)

    def once(rows):
        if first(rows) == 150 and "map" in broken:
            raise OSError("disk")
        return rows

    def failing(outputs, *rest, gather=core.gather):  # as a user's format may, with any error
        result = gather(outputs, *rest)
        if "core" in broken and any(150 in each for each in outputs):
            raise OSError("disk")
        return result

    rows = Flaky(jd.Corpus(h5(tmp_path / "a.h5", tokens)), 1, targets=False)
    train = jd.Batches(rows.map(once) if where == "map" else rows, 1)
    monkeypatch.setattr(core, "gather", failing)
    with iter(jd.Loader(train, prefetch=prefetch)) as batches:
        assert list(map(first, itertools.islice(batches, 150))) == list(range(150))
        for _ in range(2):
            with pytest.raises((OSError, jd.DataError), match="disk|a.h5 holds a negative id"):
                next(batches)
            assert batches.step == 150
        broken.clear()
        if where != "file":
            assert list(map(first, batches)) == list(range(150, 400))


def test_a_reweight_or_a_restore_within_a_group_takes_effect_at_once():
    train = jd.Batches(jd.Mixture([numbered(999), numbered(999)], [1, 0]), 1)
    with iter(jd.Loader(train)) as batches:
        before = list(itertools.islice(batches, 150))
        batches.reweight([0, 1])
        after = list(itertools.islice(batches, 150))
        assert [int(b["source"][0]) for b in before + after] == [0] * 150 + [1] * 150
        batches.set_state(batches.batches.state(298))
        assert_same(next(batches), after[148])


@pytest.mark.parametrize(
    ("prefetch", "length", "most"), [(None, 1 << 16, 20), (None, 1 << 19, 4), (9, 8, 9)]
)
def test_what_is_read_ahead_is_bounded(prefetch, length, most):
    rows = jd.Windows(counting(length + 1), length).repeat()
    with iter(jd.Loader(jd.Batches(rows, 1), prefetch=prefetch)) as batches:
        ready = []
        for _ in range(120):
            next(batches)
            time.sleep(0.003)
            ready.append(batches.metrics()["ready"])
    assert 0 < max(ready) <= most


def test_a_batch_that_is_kept_holds_only_its_own_memory():
    train = jd.Batches(jd.Windows(counting(1 << 16), 2000).repeat(), 9, steps=200)
    for batch in itertools.islice(jd.Loader(train), 0, None, 50):
        owner = batch["tokens"]
        while not isinstance(owner, mmap.mmap):
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        assert len(owner) <= 1.125 * sum(column.nbytes for column in batch.values())
