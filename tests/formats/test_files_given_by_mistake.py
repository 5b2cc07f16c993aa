"""Files of a known other kind are named as such, and the remedies work."""

import bz2
import gzip
import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlm_data as jd
from jaxlm_data.formats import foreign
from tests.helpers import array_record, example, h5

TEXT = b"It was the best of times,\nit was the worst of times.\n" * 4
TABLE = pa.table({"text": ["ab", "c"]})


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def arrow(new):
    def save(buffer):
        with new(buffer, TABLE.schema) as writer:
            writer.write_table(TABLE)

    return saved(save)


BINARY = [
    ("Parquet", saved(lambda buffer: pq.write_table(TABLE, buffer))),
    ("Arrow", arrow(pa.ipc.new_file)),
    ("Arrow", arrow(pa.ipc.new_stream)),
    ("TFRecord", bytes.fromhex("0000000000000000 29039807 d8ea82a2")),  # one empty record
    ("tokenizer model", b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02"),
    ("zip archive", saved(lambda buffer: np.savez(buffer, ids=[1]))),
    ("pickle", pickle.dumps({"vocab_size": 65}, 4)),
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\nsize 12\n"),
]
TOKENIZERS = {
    "tokenizer.json": b'{\n  "version": "1.0",\n  "truncation": null\n}',
    "tokenizer.model": b"IQ== 0\nIg== 1\n",
}
OTHERS = [("is text", TEXT), ("gzip", gzip.compress(TEXT)), ("bzip2", bz2.compress(TEXT))]
OTHERS += [("tokenizer model", content) for content in TOKENIZERS.values()]


@pytest.mark.parametrize(("kind", "content"), BINARY + OTHERS, ids=lambda value: str(value)[:12])
@pytest.mark.parametrize("name", ["a", "a.bin", "a.h5", "a.array_record"])
def test_a_corpus_names_the_kind(tmp_path, kind, content, name):
    (tmp_path / name).write_bytes(content)
    for paths, dtype in [(tmp_path / name, None), (tmp_path / name, "u2"), (tmp_path, "u2")]:
        with pytest.raises(jd.DataError, match=kind) as error:
            jd.Corpus(paths, dtype=dtype)
        assert "ive dtype" not in str(error.value)


@pytest.mark.parametrize(
    ("kind", "content"),
    [*BINARY, ("TFRecord", gzip.compress(BINARY[3][1])), ("binary", bytes(range(1, 256)) * 2)],
    ids=lambda value: str(value)[:12],
)
@pytest.mark.parametrize("name", ["a", "a.jsonl"])
def test_prepare_names_the_kind(tmp_path, kind, content, name):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jd.DataError, match=kind):
        jd.prepare(tmp_path / name, tmp_path / "out", "bytes", skip_bad=True)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_is_no_text(tmp_path, name):
    (tmp_path / name).write_bytes(TOKENIZERS[name])
    with pytest.raises(jd.DataError, match=f"{name} is a tokenizer model"):
        jd.prepare(tmp_path / name, tmp_path / "out", "bytes", skip_bad=True)


def test_the_remedies(tmp_path):
    path = tmp_path / "a.bin"
    for save, suffix in [
        (lambda: h5(path, [1, 2]), ".h5"),
        (lambda: array_record(path, [example(text=[1, 2])]), ".array_record"),
    ]:
        save()
        with pytest.raises(jd.DataError, match=f"Rename it to end in {suffix}"):
            jd.Corpus(path, dtype="u2")
        assert jd.Corpus(path.rename(path.with_suffix(suffix)))[:].tolist() == [1, 2]
        assert jd.Corpus(save().rename(tmp_path / "bare"), dtype="u2")[:].tolist() == [1, 2]
    np.array([1, 2], "u2").tofile(tmp_path / "a.h5")
    with pytest.raises(jd.DataError, match="rename it to end in .bin and give dtype"):
        jd.Corpus(tmp_path / "a.h5")
    assert jd.Corpus((tmp_path / "a.h5").rename(path), dtype="u2")[:].tolist() == [1, 2]
    pq.write_table(TABLE, path)
    with pytest.raises(jd.DataError, match="format=.parquet"):
        jd.prepare(path, tmp_path / "out", "bytes")
    assert jd.prepare(path, tmp_path / "out", "bytes", format="parquet")["documents"] == 2


def test_tokens_are_not_taken_for_another_kind(tmp_path):
    rng = np.random.default_rng(0)
    for low in range(0, 65_000, 500):
        for ids in (np.arange(low, low + 40), rng.integers(low, low + 40, 300)):
            assert foreign.kind_of(ids.astype("u2").tobytes()) is None
    assert foreign.kind_of(np.array([0x8B1F, 8, 5, 6, 7, 8, 9], "u2").tobytes()) is None
    (tmp_path / "a.txt").write_bytes(TEXT)
    assert bytes(jd.Corpus(tmp_path / "a.txt", dtype="u1")[:].tolist()) == TEXT
