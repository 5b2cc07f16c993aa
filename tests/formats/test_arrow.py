"""Arrow files are read in place through pyarrow, whoever wrote them, and never in part."""

import contextlib
import functools
import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import jaxlm_data as jd
from jaxlm_data.text.inputs.records import ReadOptions
from jaxlm_data.text.inputs.sources import Wanted, open_reader
from tests import table_writers as writers
from tests.helpers import all_documents
from tests.servers import serve

DOCUMENTS = [[5, 6, 7], [], [8, 9]]
LONG = np.arange(12 * 50_000).reshape(12, -1).tolist()  # so that a batch's body is not fetched
WRITERS = pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])


def as_corpus(path):
    return all_documents(jd.Corpus(path))


def as_records(path):
    options = ReadOptions(None, "line", "utf-8", False, ["input_ids"])
    reader = open_reader(path, options, Wanted(False, False, None))
    return [record["input_ids"] for record in reader.scan(lambda record: record)]


def test_a_file_that_polars_wrote():
    """Polars 2.2.0's `write_ipc` begins with a bare schema, and has a categorical column here."""
    path = Path(__file__).with_name("polars.arrow")
    table = pa.ipc.open_file(path).read_all()
    assert as_corpus(path) == as_records(path) == table["input_ids"].to_pylist() == DOCUMENTS
    assert jd.Corpus(path).read("loss_mask", slice(None)).tolist() == [0, 1, 1, 1, 0]


@WRITERS
def test_a_first_scan_over_a_url_does_not_fetch_the_tokens(tmp_path, new):
    path = writers.arrow(tmp_path / "a.arrow", new=new, input_ids=LONG)
    with serve(tmp_path) as server:
        corpus = jd.Corpus(f"{server.url}/a.arrow")
        assert corpus.num_documents == len(LONG)
        assert 0 < sum(server.sent) < path.stat().st_size / 50
        assert all_documents(corpus) == LONG


@WRITERS
def test_large_and_empty_batches_beside_columns_of_any_type(tmp_path, new):
    words = pa.array([f"word {n}" * 999 for n in range(11)] + [None])
    columns = {
        "some": [None if n == 11 else n for n in range(12)],
        "coded": words.dictionary_encode(),
        "runs": pa.RunEndEncodedArray.from_arrays([12], [1]),
        "input_ids": LONG,
        **{f"field {n}": [n] * 12 for n in range(200)},  # for a header of many kilobytes
    }
    (batch,) = pa.table(columns).to_batches()
    with new(str(tmp_path / "a.arrow"), batch.schema) as writer:
        for start, stop in itertools.pairwise([0, 0, 1, 1, 12, 12]):
            writer.write_batch(batch[start:stop])
    assert as_corpus(tmp_path) == as_records(tmp_path) == LONG


def test_a_dictionary_that_grows_between_batches(tmp_path):
    words, options = (
        [None, *map(str, range(5000))],
        pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True),
    )
    sources = [pa.DictionaryArray.from_arrays([0] * 6, words[:size]) for size in (2000, 5000)]
    parts = zip((LONG[:6], LONG[6:]), sources, strict=True)
    batches = [pa.record_batch({"input_ids": ids, "source": source}) for ids, source in parts]
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    with serve(tmp_path) as server:
        assert as_corpus(tmp_path) == as_corpus(f"{server.url}/a.arrow") == LONG


@pytest.mark.parametrize("write", [writers.arrow, writers.parquet])
def test_a_tensor_of_fixed_shape_is_a_list(tmp_path, write):
    ids = np.arange(12).reshape(4, 3)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(ids)
    assert as_corpus(write(tmp_path / f"a.{write.__name__}", input_ids=column)) == ids.tolist()


@WRITERS
@pytest.mark.parametrize("codec", ["zstd", "lz4"])
@pytest.mark.parametrize("size", [3, 50_000])
def test_compressed_buffers_are_left_to_prepare(tmp_path, new, codec, size):
    documents, options = [ids[:size] for ids in LONG], pa.ipc.IpcWriteOptions(compression=codec)
    path = writers.arrow(tmp_path / "a.arrow", new=new, options=options, input_ids=documents)
    with pytest.raises(jd.DataError, match="compressed buffers.*prepare --task tokens"):
        jd.Corpus(path)
    assert as_records(path) == documents


@WRITERS
def test_two_columns_of_one_name_are_refused(tmp_path, new):
    table = pa.table([DOCUMENTS, DOCUMENTS[::-1]], names=["input_ids"] * 2)
    with new(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    for read in (as_corpus, as_records):
        with pytest.raises(jd.DataError, match="more than one column 'input_ids'"):
            read(tmp_path)


@WRITERS
@pytest.mark.parametrize("read", [as_corpus, as_records])
def test_two_files_end_to_end_are_not_taken_for_the_first(tmp_path, new, read):
    path = writers.arrow(tmp_path / "a.arrow", new=new, input_ids=DOCUMENTS)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(jd.DataError, match="a.arrow .*more after the end"):
        read(path)


@pytest.mark.parametrize("read", [as_corpus, as_records])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.arrow", writers.arrow),
        ("a.feather", functools.partial(writers.arrow, new=pa.ipc.new_file)),
        ("a.parquet", writers.parquet),
    ],
)
def test_no_wrong_bit_loses_a_row(tmp_path, read, name, write):
    """Counts and kinds of message are small numbers, so one of a byte's low bits changes them."""
    path = write(tmp_path / name, rows=2, input_ids=[*DOCUMENTS, [1]])
    whole, refused = path.read_bytes(), 0
    for at, bit in itertools.product(range(len(whole)), (1, 2)):
        if 0 < whole[at] < 16:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            refused += 1
            with contextlib.suppress(jd.DataError):
                assert len(read(path)) == 4, (at, bit)
                refused -= 1
    assert refused > 50
