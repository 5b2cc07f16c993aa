"""Flat files of tokens: Megatron's and fairseq's pairs, `.npy`, llm.c, datatrove and bare ids."""

import os
import struct

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import all_documents, flip, megatron

SENTENCES = [[], [[1, 2], [3]], [], [[4, 5, 6]]]
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


@pytest.mark.parametrize("code", TYPES)
@pytest.mark.parametrize("modes", [False, True])
def test_megatron(tmp_path, code, modes):
    megatron(tmp_path / "a.b", SENTENCES, TYPES[code], code, modes)
    for name in ("a.b", "a.b.bin", "a.b.idx", "", "a.*"):
        assert all_documents(jd.Corpus(tmp_path / name)) == [[], [1, 2, 3], [], [4, 5, 6]]


def test_an_index_that_is_replaced_after_opening(tmp_path):
    corpus = jd.Corpus(megatron(tmp_path / "a", [[[1] * 4]] * 3))
    megatron(tmp_path / "b", [[[1] * n] for n in (1, 2, 9)])
    os.replace(tmp_path / "b.idx", tmp_path / "a.idx")
    with pytest.raises(jd.DataError, match="a.idx was replaced"):
        corpus.document(0)


def test_fairseq(tmp_path):
    prefix = megatron(tmp_path / "a", SENTENCES, fairseq=True)
    assert all_documents(jd.Corpus(prefix)) == [[1, 2], [3], [4, 5, 6]]
    (tmp_path / "a.idx").write_bytes(b"TNTIDX\0\0" + bytes(64))
    with pytest.raises(jd.DataError, match="a.idx.*fairseq"):
        jd.Corpus(prefix)


def test_megatron_offsets_past_four_gigabytes(tmp_path):
    lengths, offsets = [2**30, 2**30, 2], [0, 2**31, 2**32]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
    (tmp_path / "a.idx").write_bytes(head + struct.pack("<3i3q4q", *lengths, *offsets, 0, 1, 2, 3))
    with open(tmp_path / "a.bin", "wb") as sparse:
        sparse.seek(2**32)
        sparse.write(struct.pack("<2H", 7, 8))
    assert jd.Corpus(tmp_path).document(2).tolist() == [7, 8]


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: os.truncate(d / "a.bin", 10),
        lambda d: os.truncate(d / "a.bin", 14),
        lambda d: os.truncate(d / "a.idx", 60),
        lambda d: os.truncate(d / "a.idx", 5),
        lambda d: flip(d / "a.idx", 54),
        lambda d: flip(d / "a.idx", 70),
        lambda d: (d / "a.bin").unlink(),
        lambda d: (d / "a.idx").unlink(),
        lambda d: megatron(d / "a", SENTENCES, "f4", 7),
    ],
)
def test_a_bad_megatron_pair(tmp_path, damage):
    megatron(tmp_path / "a", SENTENCES)
    damage(tmp_path)
    with pytest.raises(jd.DataError, match=r"a\.(bin|idx)"):
        jd.Corpus(tmp_path)


def test_flat_files(tmp_path):
    tokens = np.array([11, 12, 13, 2, 21, 22, 2])
    np.save(tmp_path / "true.npy", tokens.astype(">i8"))
    for name, magic, version, dtype in [("c.bin", 20240520, 1, "u2"), ("d.bin", 20240801, 7, "u4")]:
        header = struct.pack("<3i", magic, version, 7).ljust(1024, b"\0")
        (tmp_path / name).write_bytes(header + tokens.astype(dtype).tobytes())
    tokens.astype("u4").tofile(tmp_path / "x.ds")
    np.array([4, 7], "<u8").tofile(tmp_path / "x.ds.index")
    (tmp_path / "x.ds.loss").write_bytes(bytes([0, 0, 1, 1, 0, 1, 1]))
    trove = jd.Corpus(tmp_path / "x.ds")
    assert all_documents(trove) == [[11, 12, 13, 2], [21, 22, 2]]
    assert jd.Windows(trove, 6)[0]["mask"].tolist() == [0, 1, 1, 0, 1, 1]
    for name in ("true.npy", "c.bin", "d.bin", "x.ds"):
        assert jd.Corpus(tmp_path / name)[:].tolist() == tokens.tolist()
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 4)
        with pytest.raises(jd.DataError, match=f"{name}.*truncated"):
            jd.Corpus(tmp_path / name)


@pytest.mark.parametrize("name", ["train.bin", "olmo.npy"])
def test_a_headerless_type_is_never_guessed(tmp_path, name):
    np.arange(3, dtype="u2").tofile(tmp_path / name)
    assert jd.Corpus(tmp_path, dtype="uint16")[:].tolist() == [0, 1, 2]
    for options in ({}, {"dtype": "uint32"}):
        with pytest.raises(jd.DataError, match=f"{name}.*dtype"):
            jd.Corpus(tmp_path, **options)


def test_one_kind_of_flat_file_never_hides_another(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    (tmp_path / "c.bin").write_bytes(bytes(8))
    with pytest.raises(jd.DataError, match="glob"):
        jd.Corpus(tmp_path, dtype="i8")
    megatron(tmp_path / "c", SENTENCES)  # Megatron keeps .npy caches beside its files
    (tmp_path / "a.npy").rename(tmp_path / "c_doc_idx.npy")
    assert len(jd.Corpus(tmp_path)) == 6


@pytest.mark.parametrize(
    ("stored", "given"), [("uint16", "uint32"), ("uint16", "int64"), ("uint32", "int64")]
)
def test_a_dtype_that_is_too_wide_is_refused(tmp_path, stored, given):
    ids = np.random.default_rng(0).integers(0, 50_000, 4000)
    ids.astype(stored).tofile(tmp_path / "a.bin")
    with pytest.raises(jd.DataError, match=f"a.bin seems to hold.*Give dtype='{stored}'"):
        jd.Corpus(tmp_path / "a.bin", dtype=given)
    assert (jd.Corpus(tmp_path / "a.bin", dtype=stored)[:] == ids).all()
