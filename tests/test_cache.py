import concurrent.futures
import errno
import fcntl
import itertools
import json
import os
import pickle
import shutil
import tempfile

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data import lazy_table
from jaxlm_data.cache import cached
from jaxlm_data.digests import digest
from jaxlm_data.lazy_table import LazyTable, part_of
from tests.helpers import flip, python

KEY = {"kind": "squares", "n": 6}


def squares(calls):
    def build():
        calls.append(1)
        yield "values", np.arange(3) ** 2
        yield "values", np.arange(3, 6) ** 2

    return build


def test_an_entry_is_built_once_beside_a_readable_description(tmp_path):
    calls = []
    for _ in range(2):
        assert cached(KEY, squares(calls), tmp_path)["values"].tolist() == [0, 1, 4, 9, 16, 25]
    assert len(calls) == 1
    assert json.loads(next(tmp_path.glob("*/entry.json")).read_text())["description"]["n"] == 6
    cached(KEY | {"n": 7}, squares(calls), tmp_path)
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["entry.json", "values.bin"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-3], lambda b: b[::-1]])
def test_a_damaged_entry_is_rebuilt(tmp_path, name, damage):
    cached(KEY, squares([]), tmp_path)
    file = next(tmp_path.glob(f"*/{name}"))
    file.write_bytes(damage(file.read_bytes()))
    calls = []
    for _ in range(2):
        assert cached(KEY, squares(calls), tmp_path)["values"].tolist() == [0, 1, 4, 9, 16, 25]
    assert len(calls) == 1


def test_an_unwritable_cache_warns_and_works(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="in memory"):
        assert cached(KEY, squares([]), tmp_path / "file" / "cache")["values"][-1] == 25


def test_many_processes_build_once(tmp_path):
    script = """if True:
        import sys, time, numpy as np
        from jaxlm_data.cache import cached
        def build():
            print("built"); time.sleep(0.5)
            yield "x", np.arange(1000)
        print(cached({"kind": "k"}, build, sys.argv[1])["x"].sum())"""
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        words = " ".join(pool.map(lambda _: python("-c", script, tmp_path), range(4))).split()
    assert sorted(words) == ["499500"] * 4 + ["built"]


def tables_in(folder):
    return {path: (path.stat().st_ino, path.read_bytes()) for path in folder.glob("*/*.bin")}


def refuse(*arguments, **options):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture(params=["hard links", "none"])
def no_locks(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refuse)
    if request.param == "none":
        monkeypatch.setattr(os, "link", refuse)


def two_tables(start=0):
    return lambda: [("a", np.arange(start, start + 300)), ("b", np.ones(3))]


@pytest.mark.parametrize("rivals_start", [0, 7])
def test_a_rival_at_any_step_of_a_build_keeps_its_files(
    tmp_path, monkeypatch, no_locks, rivals_start
):
    def interrupted(function):
        def call(*arguments):
            if next(steps) == step:
                rivals.append(cached(KEY, two_tables(rivals_start), folder))
                before.update(tables_in(folder))
            return function(*arguments)

        return call

    for name in ("link", "rename", "replace"):
        monkeypatch.setattr(os, name, interrupted(getattr(os, name)))
    for step in itertools.count():
        folder, steps, rivals, before = tmp_path / str(step), itertools.count(), [], {}
        assert cached(KEY, two_tables(), folder)["a"].tolist() == list(range(300))
        if not rivals:
            break
        assert rivals[0]["a"][0] == rivals_start
        assert before and before.items() <= tables_in(folder).items()
        assert not list(folder.glob("*/*.tmp"))
    assert step >= 3


@pytest.mark.parametrize("has_links", [True, False])
def test_a_builder_killed_at_any_step_leaves_nothing_in_the_way(tmp_path, has_links):
    script = """if True:
        import itertools, os, sys, numpy as np
        from jaxlm_data.cache import cached
        def refuse(*arguments):
            raise PermissionError
        def fatal(function):
            return lambda *arguments: function(*arguments) if next(steps) < step else os._exit(9)
        if sys.argv[2] == "False":
            os.link = refuse
        for name in ("link", "rename", "replace", "unlink"):
            setattr(os, name, fatal(getattr(os, name)))
        for step in itertools.count():
            steps, tables = itertools.count(), [("a", np.arange(300)), ("b", np.ones(3))]
            if not os.fork():
                cached({"kind": "k"}, lambda: tables, f"{sys.argv[1]}/{step}")
                os._exit(0)
            if not os.wait()[1]:
                break"""
    python("-c", script, tmp_path, has_links)
    assert len(list(tmp_path.iterdir())) > 4
    for folder in tmp_path.iterdir():
        before = tables_in(folder)
        assert cached({"kind": "k"}, two_tables(), folder)["a"].tolist() == list(range(300))
        assert before.items() <= tables_in(folder).items()


def test_outdated_and_damaged_files_stay_and_none_is_stored_twice(tmp_path, no_locks):
    def load(start):
        return cached(KEY, two_tables(start), tmp_path, current=lambda old: old["a"][0] == start)

    load(0)
    before = tables_in(tmp_path)
    for start in (7, 0, 7, 0):
        assert load(start)["a"].tolist() == list(range(start, start + 300))
    assert before.items() < tables_in(tmp_path).items() and len(tables_in(tmp_path)) == 3
    flip(next(tmp_path.glob("*/b.*bin")), 0)
    before = tables_in(tmp_path)
    assert load(0)["b"].tolist() == [1, 1, 1]
    assert before.items() < tables_in(tmp_path).items() and len(tables_in(tmp_path)) == 4


def test_no_entry_is_shared_with_a_release_that_replaces_files(tmp_path):
    cached(KEY, squares([]), tmp_path)
    assert not (tmp_path / f"squares-{digest(KEY | {'cache_version': 1})}").exists()


VALUES = np.arange(0, 300_000, 3)


def large(folder, calls, values=VALUES, **options):
    def build():
        calls.append(1)
        yield from (("x", piece) for piece in np.split(values, [0, 1, 128, 129, 256, 5000]))

    return cached(KEY, build, folder, **options)["x"]


def test_another_sound_table_in_its_place_is_not_taken_for_it(tmp_path):
    large(tmp_path / "a", []), large(tmp_path / "b", [], VALUES + 1)
    shutil.copy(next(tmp_path.glob("b/*/x.bin")), next(tmp_path.glob("a/*/x.bin")))
    assert large(tmp_path / "a", [])[5] == 15


READS = [
    lambda x: x[50_000],
    lambda x: x[-50_000],
    lambda x: x[[3, 50_000]],
    lambda x: x[np.int32([[3, 9], [-50_000, 4]]).T],
    lambda x: x[49_000:50_001],
    lambda x: x[::-1][49_999],
    lambda x: x[::10_000],
    lambda x: x[VALUES % 2 == 0],
    lambda x: x.searchsorted(150_000),
    lambda x: x.searchsorted([-1, 150_000, 150_001, 10**9], "right"),
    lambda x: x.reshape(-1, 1000)[50, 0],
    lambda x: part_of(x.reshape(-1, 2), np.s_[:, 0]).searchsorted(150_000),
    lambda x: part_of(x.reshape(-1, 500), np.s_[:, 0])[:],
    lambda x: part_of(x, np.s_[49_998::2])[1],
    lambda x: x == VALUES,
    lambda x: VALUES - x,
    lambda x: pickle.loads(pickle.dumps(x)),
    np.asarray,
    np.diff,
]


@pytest.mark.parametrize("read", READS)
def test_a_large_table_is_mended_when_its_damage_is_first_read(tmp_path, read):
    calls = []
    first, second = large(tmp_path, calls), large(tmp_path, calls)
    flip(path := next(tmp_path.glob("*/x.bin")), 8 * 50_000 + 3)
    before = tables_in(tmp_path)
    assert isinstance(first, LazyTable) and first[7] == 21 and len(calls) == 1
    for table in (first, second):  # the second finds what the first has built
        with pytest.warns(UserWarning, match=f"{path} was damaged"):
            np.testing.assert_array_equal(read(table), read(VALUES))
    np.testing.assert_array_equal(large(tmp_path, calls), VALUES)
    assert len(calls) == 2 and before.items() < tables_in(tmp_path).items()


@pytest.mark.filterwarnings("ignore:.*was damaged")
def test_threads_that_meet_damage_together_build_once(tmp_path, no_locks):
    calls, keys = [], np.random.default_rng(0).integers(300_000, size=(16, 20_000))
    table = large(tmp_path, calls)
    with open(next(tmp_path.glob("*/x.*bin")), "r+b") as file:
        file.seek(200_000)
        file.write(bytes(400_000))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(
            list(pool.map(table.searchsorted, keys)), VALUES.searchsorted(keys)
        )
    assert len(calls) == 2


def test_a_table_that_is_damaged_and_outdated_is_built_anew(tmp_path):
    large(tmp_path, [])
    flip(next(tmp_path.glob("*/x.bin")), 0)
    assert large(tmp_path, [], VALUES + 1, current=lambda old: old["x"][0] == 1)[0] == 1


def test_damage_that_cannot_be_mended_names_the_file_and_a_remedy(tmp_path, monkeypatch):
    large(tmp_path, [])
    changed = large(tmp_path, [], VALUES + 1)
    flip(path := next(tmp_path.glob("*/x.bin")), 0)
    with pytest.raises(jd.DataError, match=f"{path} is damaged.*have changed.*start again"):
        changed[0]
    assert large(tmp_path, [], VALUES + 1)[0] == 1

    first, second = large(tmp_path / "b", []), large(tmp_path / "b", [])
    flip(path := next(tmp_path.glob("b/*/x.bin")), 0)
    (lock := path.parent.with_suffix(".lock")).unlink()
    lock.mkdir()  # which not even root can write to
    with pytest.warns(UserWarning, match="was damaged"):
        assert first[:].tolist() == VALUES.tolist()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    with pytest.raises(jd.DataError, match=f"{path} is damaged.*a writable folder"):
        second[0]
    assert large(tmp_path / "c", [])[0] == 0


def test_a_warm_start_checks_only_a_little_of_each_table(tmp_path, monkeypatch):
    def first_batches():
        corpus = jd.Corpus(tmp_path / "a.npy", eos_id=0, cache=tmp_path / "cache")
        for view in (corpus, corpus.drop([5]).shuffle(1).split(9, 1)[0]):
            for rows in (
                jd.Windows(view, 8, segments=True),
                jd.Packed(view, 8),
                jd.Examples(view, 2, long="drop"),
            ):
                batches = jd.Batches(rows.shuffle(0), 2)
                batches.check(batches.state(0)), batches[0]

    def table(file, original=lazy_table.TableFile.table):
        tables.append(original(file))
        return tables[-1]

    np.save(tmp_path / "a.npy", np.random.default_rng(0).integers(3, size=900_000, dtype="u1"))
    first_batches()
    tables = []
    monkeypatch.setattr(lazy_table.TableFile, "table", table)
    first_batches()
    tables = [each for each in tables if each.nbytes > 1_000_000]
    assert len(tables) > 5
    for each in tables:
        _, (_, _, passed, _) = each.for_core
        assert np.unpackbits(passed).mean() < 0.15
