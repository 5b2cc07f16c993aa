"""Which files a folder or a glob gives, for corpora and for text."""

import errno
import glob
import os
import struct

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.io import finding
from jaxlm_data.io.files import LOCAL
from tests.helpers import all_documents, h5, megatron
from tests.servers import serve

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def brief_pauses(monkeypatch):
    monkeypatch.setenv("JAXLM_DATA_RETRY_SECONDS", "0")


@pytest.fixture
def tree(tmp_path):
    for i, name in enumerate("abc"):
        h5(tmp_path / "g" / name / "x.h5", [i])
        (tmp_path / "g" / name / "x.txt").write_text(name)
    (tmp_path / "g/empty").mkdir()
    return tmp_path / "g"


def prepared(inputs, out):
    jd.prepare(inputs, out, "bytes", eos="none")
    return bytes(jd.Corpus(out)[:].tolist())


@pytest.mark.parametrize(
    "pattern", ["*", "*/x.h5", "**/*.h5", "**", "[ab]/?.*", "*/deep/**/y", ".*/*", "*/.y", "no/*"]
)
def test_globs_match_what_pythons_do(tree, pattern):
    for name in ("a/deep/y", "a/deep/er/y", "a/.y", ".hidden/x.h5", "top.h5"):
        h5(tree / name, [1])
    ours = sorted(entry.path for entry in finding.glob_matches(LOCAL, f"{tree}/{pattern}"))
    assert ours == sorted(set(glob.glob(f"{tree}/{pattern}", recursive=True)) - {f"{tree}/"})


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ENOENT])
def test_a_glob_fails_when_a_local_listing_does(tree, tmp_path, monkeypatch, code):
    def scandir(path, real=os.scandir):
        if str(path).endswith("/g/b"):
            raise OSError(code, os.strerror(code))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    for pattern in ("[abc]", "*/x.h5", "**/*.h5"):
        with pytest.raises(jd.DataError, match="g/b .*list"):
            jd.Corpus(tree / pattern)
    with pytest.raises(jd.DataError, match="g/b .*list"):
        prepared(tree, tmp_path / "out")
    assert jd.Corpus(tree / "[ac]/*.h5")[:].tolist() == [0, 2]


@pytest.mark.parametrize("fault", ["busy", "reset", "gone", "page"])
@pytest.mark.parametrize("pattern", ["*/*.h5", "**/x.h5", "[abc]*"])
def test_a_glob_fails_when_a_listing_over_http_does(tree, fault, pattern):
    with serve(tree.parent) as server:
        assert jd.Corpus(f"{server.url}/g/{pattern}")[:].tolist() == [0, 1, 2]
        server.broken["/g/b"] = fault
        with pytest.raises(jd.DataError, match="g/b "):
            jd.Corpus(f"{server.url}/g/{pattern}")


def test_an_index_page_need_not_mark_its_folders(tree):
    with serve(tree.parent) as server:
        server.folder_mark = ""
        assert jd.Corpus(f"{server.url}/g/[abc]*")[:].tolist() == [0, 1, 2]


@pytest.mark.parametrize("side", ["x.ds.index", "x.ds.loss", "manifest.json"])
def test_a_page_or_a_dead_link_in_place_of_a_side_file_is_refused(tmp_path, side):
    np.array([5, 6], "u2").tofile(tmp_path / "x.ds")
    np.array([2], "u8").tofile(tmp_path / "x.ds.index")
    with serve(tmp_path) as server:
        server.broken[f"/{side}"] = "page"
        with pytest.raises(jd.DataError, match=f"{side}.*web page"):
            jd.Corpus(f"{server.url}/x.ds", dtype="u2")
    (tmp_path / side).write_text("<!DOCTYPE html><p>Please sign in")
    with pytest.raises(jd.DataError, match=f"{side} is a web page"):
        jd.Corpus(tmp_path, dtype="u2")
    (tmp_path / side).unlink()
    (tmp_path / side).symlink_to("nowhere")
    with pytest.raises(jd.DataError, match=f"{side} is a link to nowhere"):
        jd.Corpus(tmp_path, dtype="u2")


def test_a_file_reached_through_links_counts_once(tree, tmp_path):
    (tree / "0-latest").symlink_to("c")
    (tree / "a/up").symlink_to("..")
    for suffix in ("h5", "txt"):
        (tree / f"b/soft.{suffix}").symlink_to(f"x.{suffix}")
        os.link(tree / f"b/x.{suffix}", tree / f"b/y.{suffix}")
    assert jd.Corpus(tree / "b").files == [f"{tree}/b/x.h5"]
    for pattern in ("[0abc]*", "*/*.h5", "**/*.h5"):
        assert jd.Corpus(tree / pattern)[:].tolist() == [0, 1, 2]
    assert prepared(tree / "**/*.txt", tmp_path / "out") == b"abc"
    assert jd.Corpus([tree / "b/x.h5", tree / "b/soft.h5"])[:].tolist() == [1, 1]
    (tree / "d").symlink_to("unmounted")
    with pytest.raises(jd.DataError, match="g/d is a link to unmounted"):
        jd.Corpus(tree / "*/*.h5")


@pytest.mark.parametrize("pattern", ["*/*.h5", "**/*.h5"])
def test_a_dead_link_named_with_a_version_is_a_lost_folder(tree, pattern):
    (tree / "notes.md").symlink_to("nowhere")
    assert jd.Corpus(tree / pattern)[:].tolist() == [0, 1, 2]
    (tree / "dolma-v1.7").symlink_to("unmounted")
    with pytest.raises(jd.DataError, match="v1.7 is a link to unmounted"):
        jd.Corpus(tree / pattern)


@pytest.mark.parametrize(("pattern", "ids"), [("**/*.h5", [9, 0, 1, 2]), ("*/*.h5", [0, 1, 2])])
def test_a_glob_enters_unmarked_folders(tree, pattern, ids):
    h5(tree / "0.h5", [9])
    (tree / "LICENSE").write_text("free")
    with serve(tree) as server:
        server.folder_mark = ""
        assert jd.Corpus(f"{server.url}/{pattern}")[:].tolist() == ids


def test_verify_flags_a_mask_of_other_values(tmp_path):
    np.save(tmp_path / "input_ids.npy", np.arange(3))
    np.save(tmp_path / "label_mask.npy", np.array([0, 255, 255], "u1"))
    (problem,) = jd.verify(tmp_path)
    assert "label_mask.npy has mask values other than 0 and 1" in problem


def test_equal_shards_of_a_set_may_share_their_storage(tmp_path):
    os.link(h5(tmp_path / "a-0-of-2.h5", [7]), tmp_path / "a-1-of-2.h5")
    assert jd.Corpus(tmp_path)[:].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("tokens", "mask"),
    [("input_ids", "label_mask"), ("token_ids_part_0000", "labels_mask_part_0000")],
)
@pytest.mark.parametrize("save", [lambda path, values: values.tofile(path), np.save])
def test_a_mask_file_beside_tokens_is_read_as_their_mask(tmp_path, tokens, mask, save):
    tokens, mask = tmp_path / f"{tokens}.npy", tmp_path / f"{mask}.npy"
    save(tokens, np.arange(100, 108, dtype="u4"))
    assert jd.Corpus(tmp_path, dtype="u4").columns == ("tokens",)
    save(mask, np.arange(8) > 3)
    for paths in (tmp_path, tmp_path / "*.npy", tokens, [mask, tokens]):
        row = jd.Windows(jd.Corpus(paths, dtype="u4"), 7)[0]
        assert row["targets"].tolist() == list(range(101, 108))
        assert row["mask"].tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert jd.verify(tmp_path, dtype="u4") == []
    save(mask, np.ones(4, bool))
    with pytest.raises(jd.DataError, match="masks 4 tokens.*has 8"):
        jd.Corpus(tmp_path, dtype="u4")
    tokens.rename(tmp_path / "other.npy")
    with pytest.raises(jd.DataError, match=f"mask.*ignore=.'{mask.name}"):
        jd.Corpus(tmp_path, dtype="u4")
    assert len(jd.Corpus(tmp_path, dtype="u4", ignore=[mask.name])) == 8


def test_a_megatron_prefix_opens_beside_its_cache_folder(tmp_path):
    prefix = megatron(tmp_path / "web", [[[1, 2]], [[3]]])
    (prefix / "cache/GPTDataset_indices").mkdir(parents=True)
    for paths in (prefix, tmp_path, tmp_path / "*"):
        assert all_documents(jd.Corpus(paths)) == [[1, 2], [3]]


def test_a_merged_index_without_documents_has_one_for_each_sequence(tmp_path):
    megatron(tmp_path / "a", [[[1, 2], [3], [4, 5]]])
    index = (tmp_path / "a.idx").read_bytes()
    (tmp_path / "a.idx").write_bytes(index[:26] + struct.pack("<Q", 1) + index[34:-8])
    assert all_documents(jd.Corpus(tmp_path)) == [[1, 2], [3], [4, 5]]


def test_a_touched_file_is_read_on_only_if_it_is_known_to_be_the_same(tmp_path):
    def batches(name):
        return jd.Batches(jd.Windows(jd.Corpus(tmp_path / name), 4), 2)

    np.save(tmp_path / "small.npy", np.arange(99))
    np.save(tmp_path / "large.npy", np.arange(9999))
    small, large = batches("small.npy"), batches("large.npy")
    state = large.state(1)
    for path in tmp_path.iterdir():
        os.utime(path, (5, 5))
    assert small[1]["tokens"][0].tolist() == [8, 9, 10, 11]
    with pytest.raises(jd.DataError, match="large.npy was touched.*Open it again"):
        large[1]
    resumed = next(iter(jd.Loader(batches("large.npy"), state=state)))
    assert resumed["tokens"][0].tolist() == [8, 9, 10, 11]


def test_a_file_in_a_local_archive_is_refused(tmp_path):
    with pytest.raises(jd.DataError, match="lies in an archive"):
        jd.Corpus(f"zip://a.npy::{tmp_path}/a.zip")
