"""HDF5 files in every layout: what h5py reads is what a corpus gives, or the file is refused."""

import os
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.formats.hdf5 import format
from tests.helpers import flip, h5, python, shards

TOKENS = np.random.default_rng(0).integers(0, 100, 5000)
COMPILED = [
    {},
    {"chunks": (333,)},
    {"chunks": (333,), "compression": "gzip"},
    {"chunks": (333,), "compression": "gzip", "shuffle": True},
    {"userblock_size": 512},
]
BY_H5PY = [
    {"chunks": (333,), "userblock_size": 1024},
    {"chunks": (4000,), "maxshape": (None,)},
    {"compression": "lzf"},
    {"fletcher32": True},
    {"shuffle": True},
    {"scaleoffset": 0},
    dict(hdf5plugin.Zstd()),
]


@pytest.mark.parametrize("options", COMPILED + BY_H5PY, ids=str)
def test_layouts(tmp_path, options, monkeypatch):
    if options in COMPILED:
        monkeypatch.setattr(format.Hdf5, "read", None)
    corpus = jd.Corpus(shards(tmp_path, TOKENS.astype("u2"), **options))
    assert (corpus[:] == TOKENS).all()
    rows = jd.Windows(corpus, 50, remainder="drop").take([98, 33, 0, 33, 66])
    assert rows["targets"].tolist() == [
        TOKENS[i * 50 + 1 :][:50].tolist() for i in (98, 33, 0, 33, 66)
    ]


@pytest.mark.parametrize("dtype", [f"{o}{k}{w}" for o in "<>" for k in "iu" for w in (1, 2, 4, 8)])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip", "shuffle": True}, {"compression": "lzf"}]
)
def test_every_integer_type_to_its_limits(tmp_path, dtype, options):
    limits = np.iinfo(dtype)
    good = [0, 1, min(limits.max, 2**31 - 1)]
    assert jd.Corpus(h5(tmp_path / "a.h5", np.array(good, dtype), **options))[:].tolist() == good
    for bad in {limits.min, limits.max, limits.max // 2 + 1, min(limits.max, 2**31)}:
        if not -(2**31) <= bad < 2**31:
            corpus = jd.Corpus(h5(tmp_path / f"{bad}.h5", np.array([5, bad], dtype), **options))
            assert corpus[0] == 5
            with pytest.raises(jd.DataError, match=f"{bad}.h5.*int32"):
                corpus[:]
    if limits.min < 0:
        path = h5(tmp_path / "b.h5", np.array([[max(limits.min, -(2**31)), -1]], dtype), **options)
        assert jd.Samples(path)[0]["tokens"].tolist() == [max(limits.min, -(2**31)), -1]


def test_files_are_found_and_sorted_as_paths(tmp_path):
    for value, name in enumerate(["a/x_10.h5", "a/x_2.hdf5", "a-b/0.h5"]):
        h5(tmp_path / name, [value])
    h5(tmp_path / "a/empty.h5", np.array([]))
    for stray in (".hidden.h5", "._x_2.hdf5", "notes.txt", "x.h5.tmp", "stats.npy"):
        (tmp_path / "a" / stray).write_text("stray")
    folders = [tmp_path / "a-b", tmp_path / "a"]
    assert jd.Corpus(folders)[:].tolist() == jd.Corpus(f"{tmp_path}/*")[:].tolist() == [0, 1, 2]
    assert jd.Corpus(folders, sort=False)[:].tolist() == [2, 0, 1]
    assert jd.Corpus(f"{tmp_path}/**/*.h5")[:].tolist() == [0, 2]
    assert len(jd.Corpus(tmp_path / "a/empty.h5")[:]) == 0
    assert jd.Corpus(h5(tmp_path / "only.h5", [7], "group/ids"))[:].tolist() == [7]


def virtual(folder, size=20, count=2, step=10):
    layout = h5py.VirtualLayout((size,), "i8")
    for i in range(count):
        h5(folder / f"parts/{i}.h5", np.arange(10) + 10 * i)
        layout[step * i : step * i + 10] = h5py.VirtualSource(f"parts/{i}.h5", "data", (10,))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    return folder / "all.h5"


def test_virtual_datasets_never_read_as_zeros(tmp_path):
    corpus = jd.Corpus(virtual(tmp_path))
    assert corpus[:].tolist() == list(range(20))
    (tmp_path / "parts/1.h5").unlink()
    with pytest.raises(jd.DataError, match="1.h5 has gone"):
        corpus[:]
    with pytest.raises(jd.DataError, match="all.h5.*1.h5.*missing"):
        jd.Corpus(tmp_path)
    h5(tmp_path / "parts/1.h5", [1, 2])
    with pytest.raises(jd.DataError, match="all.h5 maps more"):
        jd.Corpus(tmp_path)
    for options in ({"size": 25}, {"step": 5}):
        with pytest.raises(jd.DataError, match="all.h5.*never written"):
            jd.Corpus(virtual(tmp_path, **options))
    assert jd.Corpus(virtual(tmp_path, 15, step=5))[-1] == 19


def test_a_link_to_a_virtual_dataset_finds_its_sources(tmp_path):
    target = virtual(tmp_path / "real")
    (tmp_path / "soft.h5").symlink_to(target)
    with h5py.File(tmp_path / "hard.h5", "w") as file:
        file["data"] = h5py.ExternalLink("real/all.h5", "data")
    assert jd.Corpus(tmp_path)[:].tolist() == list(range(20)) * 2


def test_an_external_link_reads_the_other_file(tmp_path):
    h5(tmp_path / "parts/real.h5", TOKENS)
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["data"] = h5py.ExternalLink("parts/real.h5", "data")
    assert (jd.Corpus(tmp_path)[:] == TOKENS).all()


def unfinished(path, **options):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("data", (100,), "u2", **options)
        if options:
            dataset.id.write_direct_chunk((0,), bytes(20))


def two_datasets(path):
    with h5py.File(path, "w") as file:
        file["alpha"], file["beta"] = [1], [2]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: p.write_text("hello"), "not an HDF5"),
        (lambda p: p.touch(), "not an HDF5"),
        (lambda p: os.truncate(h5(p, TOKENS), 9000), "truncated"),
        (lambda p: p.symlink_to("nowhere"), "missing"),
        (two_datasets, "'alpha', 'beta'"),
        (lambda p: h5(p, np.ones((2, 3), int)), "rank 1"),
        (lambda p: h5(p, 3), "rank 0"),
        (lambda p: h5(p, [1.0]), "float64"),
        (lambda p: h5(p, TOKENS, external=[(f"{p}.raw", 0, 10**6)]), "raw files"),
        (unfinished, "never written"),
        (lambda p: unfinished(p, chunks=(10,)), "never written"),
        (
            lambda p: unfinished(p, chunks=(10,), compression=399, allow_unknown_filter=True),
            "filter 399",
        ),
    ],
)
def test_bad_files_are_named(tmp_path, make, cause):
    h5(tmp_path / "a.h5", TOKENS)
    make(tmp_path / "bad.h5")
    with pytest.raises(jd.DataError, match=f"bad.h5.*{cause}"):
        jd.Corpus(tmp_path)


def test_a_file_that_no_format_claims_is_not_called_damaged(tmp_path):
    (tmp_path / "a.unknown").write_bytes(bytes(range(256)))
    with pytest.raises(jd.DataError, match="a.unknown is in no known format.*dtype.*imports"):
        jd.Corpus(tmp_path / "a.unknown")
    assert len(jd.Corpus(tmp_path / "a.unknown", dtype="uint16")) == 128


@pytest.mark.parametrize("name", ["", "absent", "*.h5"])
def test_no_files(tmp_path, name):
    with pytest.raises(jd.DataError, match=tmp_path.name):
        jd.Corpus(tmp_path / name)


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_damaged_chunk_is_found_on_reading(tmp_path, options):
    with h5py.File(h5(tmp_path / "a.h5", TOKENS, chunks=(500,), **options)) as file:
        offset = file["data"].id.get_chunk_info(3).byte_offset
    flip(tmp_path / "a.h5", offset + 50)
    corpus = jd.Corpus(tmp_path)
    assert (corpus[:1500] == TOKENS[:1500]).all()
    with pytest.raises(jd.DataError, match="a.h5 is damaged"):
        corpus[1499:1501]


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_a_file_that_changes_mid_run(tmp_path, options):
    path = h5(tmp_path / "a.h5", np.tile(TOKENS, 20), **options)
    rows, original = jd.Windows(jd.Corpus(path), 8).shuffle(0), path.read_bytes()
    rows.take(range(200))
    os.truncate(path, 4096)
    with pytest.raises(jd.DataError, match="a.h5 was truncated"):
        rows.take(range(200))
    path.write_bytes(original[::-1])
    with pytest.raises(jd.DataError, match="a.h5 was replaced"):
        rows.take(range(200))


def test_more_shards_than_descriptors(tmp_path):
    shards(tmp_path, np.arange(30_000), 300)
    virtual(tmp_path / "v", 3000, 300)
    script = """if True:
        import resource, sys, numpy as np, jaxlm_data as jd
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        rows = jd.Windows(jd.Corpus(sys.argv[1]), 10, targets=False).shuffle(0)
        print((np.sort(rows.take(range(3000))["tokens"].ravel()) == np.arange(30_000)).all())
        print((jd.Corpus(sys.argv[1] + "/v")[:] == np.arange(3000)).all())"""
    assert python("-c", script, tmp_path) == "True\nTrue\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fadvise")
def test_a_cold_file_reads_the_same(tmp_path):
    with open(h5(tmp_path / "a.h5", np.arange(10**6)), "rb") as file:
        rows = jd.Windows(jd.Corpus(tmp_path), 100, targets=False)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert rows.take(range(0, 10**4, 37))["tokens"][:, 99].tolist() == list(range(99, 10**6, 3700))


def test_reopening_uses_the_cache_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm_data.cache._QUICK", 0)
    data = shards(tmp_path / "data", TOKENS)
    jd.Corpus(data, cache=tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(format.Hdf5, "inspect", None)
        assert (jd.Corpus(data, cache=tmp_path / "cache")[:] == TOKENS).all()
    h5(data / "0002.h5", [5])
    assert jd.Corpus(data, cache=tmp_path / "cache")[-2:].tolist() == [TOKENS[3333], 5]
    assert len(os.listdir(data)) == 3


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_rows_whose_later_axis_is_unlimited(tmp_path, compression):
    rows = TOKENS.reshape(-1, 10)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        options = {"maxshape": (500, None), "chunks": (8, 10), "compression": compression}
        file.create_dataset("data", data=rows, **options)
    assert (jd.Samples(tmp_path).take(range(500))["tokens"] == rows).all()


def test_a_file_that_is_still_being_written(tmp_path):
    with (
        h5py.File(h5(tmp_path / "a.h5", TOKENS), "r+"),
        pytest.raises(jd.DataError, match="Close it"),
    ):
        jd.Corpus(tmp_path)
