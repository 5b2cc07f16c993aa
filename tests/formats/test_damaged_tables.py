"""Seeded damage to TFRecord, Arrow, Parquet and MDS files gives a `DataError` with their names."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlm_data as jd
from tests.core.test_fuzz import ROUNDS, damaged
from tests.helpers import all_documents, documents
from tests.table_writers import WRITERS, frame, write

DOCUMENTS = [ids.tolist() for ids in documents([3, 0, 40, 7, 1], start=1000)]


def read(path, data):
    """Returns the documents, or None for a proper refusal."""
    path.write_bytes(data)
    try:
        return all_documents(jd.Corpus(path))
    except jd.DataError as error:
        assert path.name in str(error)
        return None


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_or_extended_file_is_refused(tmp_path, name):
    path = write(tmp_path, name, input_ids=DOCUMENTS)
    whole = path.read_bytes()
    for size in range(len(whole) - 1, 0, -1 - len(whole) // 200):
        if (found := read(path, whole[:size])) is not None:
            # Nothing in a plain TFRecord file says how many records it has.
            assert name == "a.tfrecord" and found == DOCUMENTS[: len(found)]
            assert whole[size:].startswith(frame(whole[size + 12 :][: whole[size]]))
    assert read(path, whole + b"more") is None


@pytest.mark.parametrize("name", WRITERS)
def test_damage_is_refused_wherever_a_format_can_show_it(tmp_path, name):
    path, rng = write(tmp_path, name, input_ids=DOCUMENTS), np.random.default_rng(0)
    whole, refused, rounds = path.read_bytes(), 0, ROUNDS // 8
    for _ in range(rounds):
        found = read(path, damaged(rng, whole))
        refused += found is None
        if found is not None and ("tfrecord" in name or "parquet" in name):  # they have checksums
            assert found == DOCUMENTS
        elif found is not None:
            assert len(found) == len(DOCUMENTS)
            assert sum(map(len, found)) == sum(map(len, DOCUMENTS))
    assert refused > rounds // 2


def test_prepare_checks_the_pages_of_a_parquet_file_too(tmp_path):
    path, table = tmp_path / "a.parquet", pa.table({"input_ids": [list(range(1000, 1100))]})
    pq.write_table(table, path, compression="none", use_dictionary=False, write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(np.int64(1050).tobytes(), np.int64(7).tobytes()))
    with pytest.raises(jd.DataError, match="a.parquet is truncated or damaged .*checksum"):
        jd.prepare(path, tmp_path / "out", task="tokens")


def test_a_compressed_tfrecord_file_of_no_bytes_is_not_an_empty_shard(tmp_path):
    write(tmp_path, "a.tfrecord.gz", input_ids=[[1, 2]])
    (tmp_path / "b.tfrecord.gz").write_bytes(gzip.compress(b""))
    assert jd.Corpus(tmp_path)[:].tolist() == [1, 2]
    (tmp_path / "b.tfrecord.gz").write_bytes(b"")
    with pytest.raises(jd.DataError, match="b.tfrecord.gz is truncated"):
        jd.Corpus(tmp_path)
    with pytest.raises(jd.DataError, match="b.tfrecord.gz is truncated"):
        jd.prepare(tmp_path, tmp_path / "out", task="tokens")
