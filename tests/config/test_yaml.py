"""How YAML's scalars and merges are read."""

import pytest

from jaxlm_data.config.yaml import Document
from tests.config.samples import NESTED_RUN


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("[010, 1e5, .5e3, 1_000, tRUE, ~]", [10, 1e5, 500, 1000, True, None]),
        ("[2024-01-01, 1:30, 0x10, no, '1']", ["2024-01-01", "1:30", "0x10", "no", "1"]),
        ("{true: a, 00: b}", {"true": "a", "00": "b"}),
        (
            "{path:[a, b], split:{part: 0}, seed:}",
            {"path": ["a", "b"], "split": {"part": 0}, "seed": None},
        ),
        ("{<<: {a: 1}, <<: {a: 2, b: 2, c: 2}, c: 3}", {"a": 1, "b": 2, "c": 3}),
    ],
)
def test_yaml_as_people_write_it(tmp_path, text, data):
    (tmp_path / "run.yaml").write_text(text)
    assert Document(str(tmp_path / "run.yaml")).data == data


@pytest.mark.parametrize("tail", ["", "\nevals: {a: {path:[c.h5]}}"])
def test_a_long_list_of_skips(load, tail):
    skips = [[3 * i, 3 * i + 1] for i in range(3000)]
    assert load(f"{NESTED_RUN}skip: {skips}{tail}").train.position(9000) == 4 * 12_000
    with pytest.raises(ValueError, match=r":10: sede: unknown key"):
        load(f"{NESTED_RUN}skip: {skips}\nsede: 1")
    with pytest.raises(ValueError, match="levels"):
        load(NESTED_RUN + "skip: " + "[" * 40_000)
