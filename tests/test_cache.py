import concurrent.futures
import json

import numpy as np
import pytest

from jaxlm_data.cache import cached
from tests.helpers import python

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
