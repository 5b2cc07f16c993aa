"""Files that a folder or a glob must not join, and that each remedy gives the right ones."""

import ast
import gzip
import json
import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.checks import is_ignored_file
from jaxlm_data.io.file_sets import how_to_pass_over
from jaxlm_data.io.finding import from_shell
from tests import table_writers as writers
from tests.helpers import h5, megatron

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

A, B, C = "0a1b2c3d4e5f6a7b", "ffeeddccbbaa9988", "0123456789abcdef"


class Tokens:
    """Files whose one token is their number, and reading them back."""

    suffix = ".h5"

    def __init__(self, home):
        self.home, self.folder = home, home / "train_and_val"

    def make(self, names):
        paths = [self.folder / f"{name}{self.suffix}" for name in names]
        for number, path in enumerate(paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.write(path, number)
        return paths

    def write(self, path, number):
        h5(path, [number])

    def read(self, paths, **options):
        return sorted(pickle.loads(pickle.dumps(jd.Corpus(paths, **options)))[:].tolist())


class Texts(Tokens):
    suffix = ".jsonl"

    def write(self, path, number):
        path.write_text(json.dumps({"text": "abcdefghijklmnopqrstuvwxyz"[number]}))

    def read(self, paths, **options):
        jd.prepare(paths, self.home / "out", "bytes", eos="none", overwrite=True, **options)
        return sorted((jd.Corpus(self.home / "out")[:] - ord("a")).tolist())


@pytest.fixture(params=[Tokens, Texts])
def files(request, tmp_path):
    return request.param(tmp_path)


def remedied(read, paths, cause):
    """Returns what is read with the `ignore=` that the refusal spells."""
    with pytest.raises(jd.DataError, match=cause) as caught:
        read(paths)
    return read(paths, ignore=ast.literal_eval(re.search(r"ignore=(\[.*\])", str(caught.value))[1]))


@pytest.mark.parametrize(
    ("wanted", "unwanted", "cause"),
    [
        (["web_train_1", "interval"], ["web_val_0"], "held-out"),
        (["train"], ["dev", "eval", "test"], "held-out"),
        (["train_mix_train"], ["train_mix_val"], "held-out"),
        (["00", "01"], ["val"], "held-out"),
        (["train-1"], [f"test-{n}" for n in range(20)], "held-out"),
        (["a-0-of-2", "a-1-of-2"], ["a-0-of-1"], "two sets"),
        ([f"a-00000-of-00001-{B}"], [f"a-00000-of-00001-{A}"], "two sets"),
        ([f"a-0-of-3-{A}", f"a-2-of-3-{B}"], [], r"a-1-of-3-\*.*missing"),
        (["a-1-of-9", "a-9-of-9"], [], "a-2-of-9.*missing"),
        (["a_00000_of_00004", "a_00002_of_00004"], [], "a_00001_of_00004.*missing"),
        ([f"a_{n}_of_4" for n in range(4)], [f"a_{n}_of_3" for n in range(3)], "two sets"),
    ],
)
def test_files_that_are_not_one_set_are_refused(files, wanted, unwanted, cause):
    paths = files.make(wanted + unwanted)
    for name in (files.folder, files.folder / f"*{files.suffix}"):
        assert remedied(files.read, name, cause) == list(range(len(wanted)))
    assert files.read(paths) == list(range(len(paths)))  # a list joins them on purpose
    with pytest.raises(jd.DataError, match=cause):
        from_shell(list(map(str, paths)), ())


@pytest.mark.parametrize(
    "names",
    [
        ["val", "test"],
        ["latest", "constraint", "a test of time"],
        [f"a-0-of-2-{A}", f"a-1-of-2-{C}", "b-1-of-1"],
        ["a_1_of_2", "a_2_of_2", "best_of_8"],
    ],
)
def test_files_that_are_one_set_are_joined(files, names):
    files.make(names)
    assert files.read(files.folder) == list(range(len(names)))


@given(
    st.dictionaries(
        st.from_regex(r"/d/(s/)?[ab\[][0-2]{0,2}(-of-3)?\.h5", fullmatch=True), st.booleans()
    )
)
def test_a_remedy_passes_over_just_the_unwanted_files(is_wanted):
    wanted = ["/d/s/c.h5", *(path for path in is_wanted if is_wanted[path])]
    unwanted = ["/d/c.h5", *(path for path in is_wanted if not is_wanted[path])][:8]
    names = ast.literal_eval(how_to_pass_over(unwanted, wanted).partition("=")[2])
    assert [path for path in wanted + unwanted if is_ignored_file(path, names)] == unwanted


def test_splits_in_subfolders_are_not_joined(files):
    files.make(["train/a", "train/test_b", "test/a"])
    assert remedied(files.read, files.folder / "*", "held-out") == [0, 1]
    assert files.read([files.folder / "tr*", files.folder / "te*"]) == [0, 1, 2]
    if isinstance(files, Texts):
        assert remedied(files.read, files.folder, "held-out") == [0, 1]


def test_a_part_of_a_set_can_be_read_on_purpose(files):
    paths = files.make([f"a-{n}-of-4-{A}" for n in range(4)])
    assert files.read(files.folder / "a-[01]-*") == [0, 1]
    assert files.read(files.folder, ignore=[paths[1].name]) == [0, 2, 3]
    assert from_shell([str(paths[0]), str(paths[2])], ()) == [str(paths[0]), str(paths[2])]
    paths[1].unlink()
    with pytest.raises(jd.DataError, match="a-1-of-4.*missing"):
        files.read(files.folder / "a-[01]-*")
    with pytest.raises(jd.DataError, match="no files: ignore"):
        files.read(paths[0], ignore=[f"*{files.suffix}"])


def test_a_compressed_copy_beside_its_original_is_refused(files):
    (path,) = files.make(["a"])
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    for name in (files.folder, files.folder / "*"):
        assert remedied(files.read, name, "compressed copy") == [0]


def test_metadata_is_skipped(files):
    paths = list(map(str, files.make(["a", "b"])))
    for name in ("README.md", "LICENSE", "_SUCCESS", "dataset_infos.json", "metadata.json"):
        (files.folder / name).write_text('{"text": "z"}')
    assert files.read(files.folder) == files.read(files.folder / "*") == [0, 1]
    assert from_shell(sorted(map(str, files.folder.iterdir())), ()) == paths


def test_a_record_with_the_name_of_metadata_is_read(tmp_path):
    files = Texts(tmp_path)
    files.suffix = ".json"
    files.make(["city", "state"])
    assert files.read(files.folder) == [0, 1]


@pytest.mark.parametrize("name", ["b.csv", "b.dat", "b.jsonl.part"])
def test_loose_text_is_refused(tmp_path, name):
    files = Texts(tmp_path)
    files.make(["a"])
    (files.folder / name).write_text("text\nb\n")
    assert remedied(files.read, files.folder, f"{name} is of another kind") == [0]


LOOSE = {
    "b.parquet": lambda path: writers.parquet(path, input_ids=[[9]]),
    "b.npy": lambda path: np.save(path, [9]),
    "b.npz": lambda path: np.savez(path, [9]),
    "b.jsonl": lambda path: path.write_text('{"tokens": [9]}'),
    "b.h5.part": lambda path: h5(path, [9]),
}


@pytest.mark.parametrize("name", LOOSE)
@pytest.mark.parametrize("kind", ["ours", "hdf5", "megatron"])
def test_loose_tokens_are_refused_but_their_source_is_not(tmp_path, kind, name):
    folder, read = tmp_path / "d", Tokens(tmp_path).read
    folder.mkdir()
    if kind == "ours":
        jd.write(jd.Corpus.from_documents([[1, 2]]), folder)
    else:
        h5(folder / "a.h5", [1, 2]) if kind == "hdf5" else megatron(folder / "a", [[[1, 2]]])
    writers.parquet(folder / "source.parquet", text=["words"])
    (folder / "source.jsonl").write_text('{"text": "words"}')
    np.save(folder / "losses.npy", [0.5])
    np.save(folder / "a_train_indexmap_9ns_doc_idx.npy", [0])
    assert read(folder) == [1, 2]
    LOOSE[name](folder / name)
    for paths in (folder, folder / "*"):
        assert remedied(read, paths, name) == [1, 2]


def test_side_files_go_with_their_ignored_tokens(tmp_path):
    for number, split in enumerate(["train", "val"]):
        np.save(tmp_path / f"{split}_input_ids.npy", [number])
        np.save(tmp_path / f"{split}_label_mask.npy", [True])
        (tmp_path / "pairs").mkdir(exist_ok=True)
        megatron(tmp_path / "pairs" / split, [[[number]]])
    for folder in (tmp_path, tmp_path / "pairs"):
        assert remedied(Tokens(tmp_path).read, folder, "held-out") == [0]


@pytest.mark.parametrize("other", ["1.0.0/c4-extra", "0.9.0/c4-train"])
def test_splits_and_versions_of_tfds_are_not_joined(tmp_path, other):
    for number, name in enumerate(["1.0.0/c4-train", other]):
        path = tmp_path / f"{name}.tfrecord-00000-of-00001"
        path.parent.mkdir(exist_ok=True)
        writers.tfrecord(path, input_ids=[[number]])
        path.with_name("dataset_info.json").write_text("{}")
    with pytest.raises(jd.DataError, match="2 splits or versions") as caught:
        jd.Corpus(tmp_path / "*")
    assert jd.Corpus(re.search("'(.*)'", str(caught.value))[1])[:].tolist() == [0]


def test_the_metadata_of_other_stores_is_not_text(tmp_path):
    (tmp_path / "cache/input_ids/data").mkdir(parents=True)
    for name in ("shard_ledger.json", "input_ids/data/zarr.json"):
        (tmp_path / "cache" / name).write_text('{"text": "a b c d e f g h i j k"}')
    for read in (Tokens(tmp_path).read, Texts(tmp_path).read):
        with pytest.raises(jd.DataError, match="cache is a Levanter cache"):
            read(tmp_path / "cache")
    (tmp_path / "mds").mkdir()
    writers.mds(tmp_path / "mds/shard.00000.mds", input_ids=[[1]])
    for name in ("mds", "mds/*"):
        with pytest.raises(jd.DataError, match="MDS shards.*Corpus"):
            Texts(tmp_path).read(tmp_path / name)
