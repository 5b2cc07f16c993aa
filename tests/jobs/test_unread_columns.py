"""Writing ArrayRecord warns of columns that other readers of the records will not get."""

import pytest

import jaxlm_data as jd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RECORDS = [{"prompt": "1+1=", "completion": "2"}] * 3


def test_a_loss_mask_is_warned_of_and_kept(tmp_path):
    corpus = jd.tokenize(RECORDS, "bytes", task="completion")
    with pytest.warns(UserWarning, match="hold loss_mask.*train on every token") as caught:
        jd.write(corpus, tmp_path / "written")
        jd.prepare(RECORDS, tmp_path / "prepared", "bytes", task="completion", to="array_record")
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert "loss_mask" in jd.Corpus(tmp_path / "written").columns


def test_nothing_else_is(tmp_path):
    corpus = jd.tokenize(RECORDS, "bytes", task="completion")
    assert jd.write(corpus, tmp_path / "hdf5", "hdf5")
    assert "mask" in jd.write(jd.Packed(corpus, 8), tmp_path / "rows")["columns"]
    assert jd.prepare([{"text": "plain"}], tmp_path / "plain", "bytes", to="array_record")
