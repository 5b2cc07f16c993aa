"""A mapping in place of a file."""

import collections
import copy
import types
from pathlib import Path

import numpy as np
import pytest

import jaxlm_data as jd

FILE = """\
length: 4
batch_size: {0: 2, 10: 4}
tokens: 2K
skip: [[3, 5], [7, 8]]
sources:
  a: {path: [a.h5, c.h5], eos_id: 0, weight: 0.1, shuffle: false}
  7: {path: b.h5, weight: 0.9}
stages: {20: {a: 1, 7: 1}}
exclude: {5: {a: [1, 2]}}
"""


def as_python_would_give_it():
    a = {"path": (Path("a.h5"), "c.h5"), "eos_id": np.uint8(0), "weight": np.float32(0.1)}
    return {
        "length": np.int64(4),
        "batch_size": {0: 2, np.int32(10): 4},
        "tokens": 2e3,
        "seed": None,
        "skip": [range(3, 5), (7, 8)],
        "sources": {"a": a | {"shuffle": np.False_}}
        | {"old": None, 7: {"path": Path("b.h5"), "weight": 0.9}},
        "stages": {20: {"a": 1, 7: 1, "old": 5}},
        "exclude": {5: {"a": np.array([1, 2])}},
    }


def without_builtins(value):
    if isinstance(value, dict):
        return types.MappingProxyType({key: without_builtins(v) for key, v in value.items()})
    return collections.UserList(map(without_builtins, value)) if type(value) is list else value


@pytest.fixture(autouse=True)
def in_the_folder(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("wrap", [dict, without_builtins])
def test_a_mapping_gives_the_run_of_its_file(load, wrap):
    given = as_python_would_give_it()
    before, config = repr(copy.deepcopy(given)), jd.load_config(wrap(given))
    assert config.train.state(130) == load(FILE).train.state(130)
    assert repr(given) == before and config.path is None


def test_a_mapping_extends_a_file_and_serves_the_commands(load, tmp_path, monkeypatch):
    expected = load(FILE + "seed: 3")
    (tmp_path / "run.yaml").write_text(FILE)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir("here")
    given = {"extends": Path("../run.yaml"), "seed": 3, "sources": {7: {"path": "../b.h5"}}}
    assert jd.plan(given) == jd.plan(expected)
    assert jd.show(given, step=30) == jd.show(expected, step=30)
    assert jd.find(given, [[1005, 1006]]) == jd.find(expected, [[1005, 1006]]) != []


class Unresolved(collections.UserDict):
    def __getitem__(self, key):
        raise RuntimeError("Missing mandatory value")


def endless():
    keys = {}
    keys["sources"] = keys
    return keys


def doubling():
    items = [1]
    for _ in range(25):
        items = [items, items]
    return items


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sede": 1}, "^<mapping>: sede: unknown key"),
        ({"sources": {"a": {"path": "gone.h5"}}}, "^<mapping>: sources.a: .*gone.h5"),
        ({"sources": {"a": {"path": {"a.h5"}}}}, "sources.a.path: .*but is a set"),
        ({"sources": {"a": {"path": b"a.h5"}}}, "sources.a.path: .*but is a bytes"),
        ({"sources": {False: {}}}, "sources: a key must be a word or a number"),
        ({"batch_size": {0: 2, "0": 4}}, "batch_size.0: duplicate key"),
        ({"skip": range(3, 5)}, "skip must be a list of range"),
        ({"skip": [range(3, 9, 2)]}, "skip must be a list of range"),
        ({"stages": Unresolved(x=1)}, "stages.x: it has no value: Missing mandatory"),
        (endless(), "32 levels"),
        ({"exclude": {0: doubling()}}, "200,000 values"),
    ],
    ids=range(11),
)
def test_an_error_names_the_key(keys, message):
    with pytest.raises(ValueError, match=message):
        jd.load_config({"length": 4, "batch_size": 2} | keys)
