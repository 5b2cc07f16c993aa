"""How often an HDF5 shard's bytes are written, and what happens when the disk fills."""

import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import assert_same, documents, everything


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of writes")
@pytest.mark.parametrize("compress", [False, True])
def test_a_large_hdf5_shard_is_written_once(compress):
    docs = documents(np.arange(2200))
    corpus = jd.Corpus.from_documents(docs, loss_mask=[doc % 3 > 0 for doc in docs])
    pairs = jd.Pairs(corpus, corpus, 300, 500, target_prefix=[1])
    backwards = pairs.map(lambda rows: {"extra": rows["mask"], "tokens": rows["tokens"]})
    for name, source in {"corpus": corpus, "pairs": pairs, "backwards": backwards}.items():
        before = written()
        (shard,) = jd.write(source, name, "hdf5", compress=compress)["shards"]
        assert written() - before < 1.1 * shard["files"][0]["bytes"] + 10**5
        with h5py.File(f"{name}/{shard['files'][0]['name']}") as file:
            assert (file["data"].chunks is not None) == compress
            assert name != "corpus" or (file["data"][:] == corpus[:]).all()
    assert_same(
        *(everything(jd.Windows(c, 99, segments=True)) for c in (jd.Corpus("corpus"), corpus))
    )
    assert_same(everything(jd.Samples("pairs")), everything(pairs))
    assert_same(everything(jd.Samples("backwards")), everything(backwards))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("tokens", [150_000, 900_000])
def test_a_disk_that_fills_at_any_point_is_an_error(monkeypatch, compress, tokens):
    corpus = jd.Corpus.from_documents([np.random.default_rng(0).integers(0, 50_000, tokens)])
    pwrite, room = os.pwrite, [0]

    def filling(*arguments):
        room[0] -= 1
        if room[0] < 0:
            raise OSError(28, "No space left on device")
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", filling)
    for writes in (0, 1, 2, 3, 5, 20, 38, 10**6):
        room[0] = writes
        try:
            jd.write(corpus, "out", "hdf5", compress=compress)
            break
        except OSError as error:
            assert "No space left" in str(error) and os.listdir("out") == [".job"]
    assert writes > 2 and (jd.Corpus("out")[:] == corpus[:]).all()
