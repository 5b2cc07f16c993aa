import json

import h5py
import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import assert_same, everything, h5, shards

PLAIN = np.random.default_rng(0).integers(0, 2, (9, 3, 6)).astype("i4")
VSL = [[[11, 12, 21, 31, 0], [0, 1, 1, 1, 0], [12, 2, 2, 2, 0], [1, 0, 0, 0, 0], [0, 1, 0, 0, 0]]]


def params(folder, **content):
    (folder / "data_params.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("chunks", [None, (1, 3, 6), (2, 3, 6), (2, 1, 4)])
def test_three_rows(tmp_path, chunks):
    rows = jd.Samples(shards(tmp_path, PLAIN, chunks=chunks, compression=chunks and "gzip"))
    order = [8, 0, 4, 4, 3]
    expected = dict(zip(["tokens", "mask", "targets"], PLAIN[order].swapaxes(0, 1), strict=True))
    assert_same(rows.take(order), expected)
    assert jd.Batches(rows, 9).trace(0, 4).spans == [(str(tmp_path / "0001.h5"), 1, 2)]


def test_five_rows_give_segments_and_one_row_a_full_mask(tmp_path):
    assert jd.Samples(h5(tmp_path / "a.h5", VSL))[0]["segment_ids"].tolist() == [1, 1, 2, 3, 0]
    assert_same(jd.Samples(h5(tmp_path / "b.h5", [[4, 0]]))[0], {"tokens": [4, 0], "mask": [1, 1]})


def test_other_layouts_by_columns(tmp_path):
    with h5py.File(h5(tmp_path / "a.h5", PLAIN[:, :2]), "a") as file:
        file["labels"], file["next"] = PLAIN[:, 2:], np.arange(9)
    with pytest.raises(jd.DataError, match="a.h5.*columns="):
        jd.Samples(tmp_path)
    with pytest.raises(jd.DataError, match=r"a.h5 has \['labels'\].*ignore="):
        jd.Samples(tmp_path, columns=[None, "x"])
    rows = jd.Samples(tmp_path, columns=[None, "x"], ignore=["labels"])
    assert_same(everything(rows), {"x": PLAIN[:, 1]})
    rows = jd.Samples(tmp_path, columns={"tokens": 0, "targets": ("labels", 0), "n": "next"})
    assert_same(everything(rows), {"tokens": PLAIN[:, 0], "targets": PLAIN[:, 2], "n": range(9)})
    with pytest.raises(jd.DataError, match="does not fit"):
        jd.Samples(tmp_path, columns=["a", "b", "c"])


def test_data_params(tmp_path):
    features = ["input_ids", "attention_mask", "labels"]
    params(shards(tmp_path, PLAIN), features=features, processing={"inverted_mask": True})
    assert (everything(jd.Samples(tmp_path))["mask"] == 1 - PLAIN[:, 1]).all()
    assert (everything(jd.Samples(tmp_path, inverted_mask=False))["mask"] == PLAIN[:, 1]).all()
    with pytest.raises(jd.DataError, match="data_params.json.*token_type_ids"):
        jd.Samples(params(tmp_path, features=[*features[:2], "token_type_ids"]))
    (tmp_path / "data_params.json").write_text("{")
    with pytest.raises(jd.DataError, match="data_params.json"):
        jd.Samples(tmp_path)


def test_a_mask_that_was_inverted_twice_is_refused(tmp_path):
    h5(tmp_path / "a.h5", np.ones((2, 5, 4), int))
    with pytest.raises(jd.DataError, match="inverts twice"):
        jd.Samples(params(tmp_path, processing={"inverted_mask": True}))


def test_shards_must_agree(tmp_path):
    h5(tmp_path / "a.h5", PLAIN)
    with pytest.raises(jd.DataError, match="b.h5 has"):
        jd.Samples(h5(tmp_path / "b.h5", PLAIN[..., :4]).parent)


def test_known_answers(shared):
    for name, count, total in [("samples", 150, 60_942), ("vsl", 124, 61_039)]:
        rows = everything(jd.Samples(shared / f"hdf5/cerebras_{name}"))
        assert rows["mask"].shape == (count, 512) and rows["mask"].sum() == total
    assert ((rows["segment_ids"] > 0) == rows["mask"]).all()


def test_packed_columns_of_unequal_width_are_refused(tmp_path):
    with h5py.File(h5(tmp_path / "a.h5", np.ones((2, 5, 64), int)), "a") as file:
        file["short"] = np.ones((2, 3), int)
    columns = {"tokens": 0, "mask": 1, "targets": 2, "attention_span": "short", "positions": 4}
    with pytest.raises(jd.DataError, match="a.h5.*columns="):
        jd.Samples(tmp_path, columns=columns)
