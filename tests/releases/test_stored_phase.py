"""A Seen file and the order of a later phase are stored formats. Never change a value here."""

import json

import pytest

import jaxlm_data as jd
from tests.helpers import ROOT, documents

STORED = ROOT / "tests/stored/seen"  # from first().seen(3)
A, B = (jd.Corpus.from_documents(documents([3, 9, 4, 2, 6, 5, 3, 14], n)) for n in (1, 101))
TOKENS = [[0, 8, 0, 1, 2, 3, 0, 0], [2, 2, 0, 1, 2, 1, 2, 7]]
ROWS = [
    [14, 15, 16, 0, 20, 21],
    [143, 144, 145, 0, 0, 0],
    [41, 42, 43, 44, 45, 46],
    [120, 121, 122, 126, 127, 128],
    [22, 0, 29, 0, 31, 32],
    [0, 0, 0, 114, 115, 116],
    [0, 34, 35, 36, 37, 0],
    [0, 0, 0, 0, 0, 0],
    [38, 39, 40, 41, 42, 43],
    [126, 127, 128, 129, 102, 103],
    [2, 3, 0, 5, 6, 7],
    [120, 121, 122, 123, 124, 146],
]


def mixture(length):
    windows, packed = jd.Windows(A, length, segments=True), jd.Packed(B, length)
    return jd.Mixture({"a": windows.shuffle(1), "b": packed.shuffle(2)}, {"a": 1, "b": 1})


def first():
    return jd.Batches(mixture(3), 4, skip=[range(1, 2)], exclude={2: {"b": [1]}})


@pytest.mark.parametrize("is_stored", [True, False])
def test_the_rows_of_a_later_phase(is_stored):
    seen = jd.Seen.load(STORED) if is_stored else first().seen(3)
    assert [seen.tokens(corpus).tolist() for corpus in (A, B)] == TOKENS
    later = jd.Batches(mixture(6), 2, steps=9, after=seen)
    assert later.check(first().state(3)) == 3
    assert [row for batch in later for row in (batch["targets"] * batch["mask"]).tolist()] == ROWS


def test_an_unchanged_source_goes_on_from_the_stored_file():
    later = jd.Batches(mixture(3), 4, after=STORED)
    assert later[3]["tokens"].tolist() == first()[3]["tokens"].tolist()


def test_todays_file_says_all_that_the_stored_one_does(tmp_path):
    """The sizes of the blocks are left out, since they depend on the build of zlib."""
    first().seen(3).save(tmp_path / "seen")
    stored, today = (
        json.loads(p.read_bytes().split(b"\n")[1]) for p in (STORED, tmp_path / "seen")
    )
    assert today | {"blocks": None} == stored | {"blocks": None}
