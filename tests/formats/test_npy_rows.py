"""`.npy` files of ready-made rows."""

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import everything
from tests.servers import serve

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = np.arange(24).reshape(6, 4)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", "i8"])
def test_rows_from_a_folder_a_glob_or_a_url(tmp_path, dtype):
    (folder := tmp_path / "rows").mkdir()
    np.save(folder / "0.npy", ROWS[:2].astype(dtype))
    np.save(folder / "1.npy", ROWS[2:].astype(dtype))
    jd.write(jd.Samples(folder), tmp_path / "out", "hdf5")
    with serve(tmp_path) as server:
        for paths in (folder, folder / "*.npy", f"{server.url}/rows", tmp_path / "out"):
            batch = everything(jd.Samples(paths))
            assert batch["tokens"].tolist() == ROWS.tolist() and batch["mask"].all()
    assert jd.info(folder).items() >= {"format": "npy", "rows": 6, "tokens": 24}.items()
    assert jd.verify(folder) == []
    assert jd.Batches(jd.Samples(folder), 1).trace(3, 0).spans == [(str(folder / "1.npy"), 1, 2)]
    with pytest.raises(jd.DataError, match="rank 1.*Samples"):
        jd.Corpus(folder)


def test_a_mask_beside_the_tokens(tmp_path):
    np.save(tmp_path / "input_ids.npy", ROWS)
    np.save(tmp_path / "attention_mask.npy", ROWS % 4 < 3)
    columns = {"tokens": "data", "mask": "attention_mask"}
    for rows in (jd.Samples(tmp_path), jd.Samples(tmp_path / "*input_ids*.npy", columns=columns)):
        assert (rows[1]["tokens"].tolist(), rows[1]["mask"].tolist()) == (
            [4, 5, 6, 7],
            [1, 1, 1, 0],
        )
    with pytest.raises(jd.DataError, match="attention_mask.npy is a column beside"):
        jd.Samples(tmp_path / "attention_mask.npy")
    with pytest.raises(jd.DataError, match="no array 'labels'"):
        jd.Samples(tmp_path / "input_ids.npy", columns={"targets": "labels"})


@pytest.mark.parametrize("column", ["position_ids", "token_type_ids", "completion_mask", "mask"])
def test_no_column_is_taken_for_more_rows(tmp_path, column):
    np.save(tmp_path / "tokens_0_input_ids.npy", ROWS)
    np.save(tmp_path / f"tokens_0_{column}.npy", ROWS % 2)
    with pytest.raises(jd.DataError, match=f"{column}.npy is a column beside"):
        jd.Samples(tmp_path / f"*{column}.npy")
    rows = jd.Samples(tmp_path / "*input_ids*.npy", columns={"tokens": "data", "other": column})
    assert everything(rows)["other"].tolist() == (ROWS % 2).tolist()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (ROWS.T, "ascontiguousarray"),
        (ROWS / 2, "must be integers"),
        (ROWS.astype(object), "must be integers"),
        (ROWS.ravel(), "Read it with Corpus"),
    ],
)
def test_arrays_that_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(jd.DataError, match=f"a.npy.*{message}"):
        jd.Samples(tmp_path)


def test_every_truncation_is_refused(tmp_path):
    np.save(path := tmp_path / "a.npy", ROWS.astype("u2"))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(jd.DataError, match="a.npy"):
            jd.Samples(path)
