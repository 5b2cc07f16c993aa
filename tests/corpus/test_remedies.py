"""Each refusal of a file or an option, and the data that following its remedy gives."""

import contextlib
import gzip
import itertools
import json
import re
import shutil
from pathlib import Path

import datasets
import h5py
import numpy as np
import pyarrow as pa
import pytest

import jaxlm_data as jd
from jaxlm_data import Corpus, Samples
from jaxlm_data.corpus.id_files import read_ids
from tests import table_writers as writers
from tests.helpers import all_documents, array_record, everything, example, h5, megatron

PAIR = [[5, 6, 7, 2], [8, 9, 10, 2]]  # the documents, or the rows, that every remedy must give
IDS = np.int32(PAIR).ravel()
CORPUS = Corpus.from_documents(PAIR)
ROWS = jd.Windows(Corpus.from_documents([[*IDS, 0]]), 4)
FRESH = map("out{}".format, itertools.count())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(root := tmp_path_factory.mktemp("remedies")):
        make_flat_files()
        make_tables()
        make_rows()
    return root


def make_flat_files():
    for name in ("kinds", "nested/inner", "olmo"):
        Path(name).mkdir(parents=True)
    for name in ("a.npy", "kinds/a.npy", "nested/inner/a.npy", "olmo/input_ids.npy"):
        np.save(name, IDS)
    for name in ("a.bin", "bare.h5", "bare.tok", "kinds/a.bin"):
        IDS.tofile(name)
    np.save("olmo/position_ids.npy", [0, 1, 2, 3] * 2)
    Path("olmo/input_ids.csv.gz").write_bytes(gzip.compress(b"0,8\n"))
    megatron(Path("prefix"), [[document] for document in PAIR])
    h5("two.h5", IDS, "first")
    with h5py.File("two.h5", "a") as file, h5py.File("external.h5", "w") as other:
        file["group/second"] = [1]
        other.create_dataset("data", (8,), "<i4", external=[("a.bin", 0, 32)])
    h5("flat.h5", IDS)
    IDS.tofile("a.ds")
    np.int64([4, 8]).tofile("a.ds.index")
    jd.write(CORPUS, "corpus", "array_record")
    jd.write(Corpus.from_documents(PAIR, loss_mask=np.ones((2, 4), int)), "masked", "array_record")
    np.save("mask.npy", [True, True])
    np.save("numbers.npy", np.flatnonzero([True, True]))


def make_tables():
    array_record("other.array_record", [example(a=ids, b=[1]) for ids in PAIR])
    writers.tfrecord(Path("bytes.tfrecord"), input_ids=[np.uint16(ids).tobytes() for ids in PAIR])
    writers.parquet("a.parquet", input_ids=PAIR)
    writers.tfrecord(Path("a.tfrecord"), input_ids=PAIR)
    writers.tfrecord(Path("odd.tfrecord"), input_ids=list(map(bytes, PAIR)))
    tensors = [b"\x08\x11\x12\x00\x22\x08" + np.uint16(ids).tobytes() for ids in PAIR]
    writers.tfrecord(Path("tensors.tfrecord"), input_ids=tensors)
    writers.arrow("named.arrow", a=PAIR, b=[[1], [1]])
    writers.arrow("text.arrow", text=["a", "b"], a=PAIR)
    writers.arrow("nulls.arrow", input_ids=[*PAIR, None])
    writers.arrow("zstd.arrow", options=pa.ipc.IpcWriteOptions(compression="zstd"), input_ids=PAIR)
    writers.arrow("shifted.arrow", input_ids=PAIR, labels=np.roll(PAIR, -1).tolist())
    writers.arrow("negative.arrow", input_ids=PAIR, attention_mask=[[1, 1, 1, -1]] * 2)
    table = datasets.Dataset.from_dict({"input_ids": PAIR})
    datasets.DatasetDict(train=table, extra=table.select([0])).save_to_disk("splits")
    Path("b.mds.gz").write_bytes(
        gzip.compress(writers.mds(Path("b.mds"), tokens=PAIR).read_bytes())
    )


def make_rows():
    for name, format in [("rows", "array_record"), ("lines", "jsonl"), ("tsv", "tsv")]:
        jd.write(ROWS, name, format)
    jd.write(ROWS, "plain", "hdf5")
    jd.write(ROWS, "inverted", "hdf5", inverted_mask=True)
    some = [{"input_ids": PAIR[0], "labels": PAIR[0]}, {"input_ids": PAIR[1]}]
    Path("some.jsonl").write_text("\n".join(map(json.dumps, some)))
    np.save("rows.npy", PAIR)
    h5("rows.h5", PAIR)
    h5("four.h5", np.int32(PAIR)[:, None].repeat(4, 1))
    with h5py.File("floats.h5", "w") as file, h5py.File("integers.h5", "w") as other:
        file.update(data=PAIR, loss_mask=np.ones((2, 4)))
        other.update(data=PAIR, loss_mask=np.ones((2, 4), int))
    lines = "".join(json.dumps({"input_ids": ids, "score": 0.5}) + "\n" for ids in PAIR)
    Path("a.jsonl").write_text(lines)
    Path("wide.jsonl").write_text(lines, "utf-16")
    Path("mlm").mkdir()
    h5("mlm/a.h5", np.int32(PAIR)[:, None].repeat(3, 1))
    Path("mlm/data_params.json").write_text('{"training_objective": "mlm"}')


def written(source, *arguments, **options):
    jd.write(source, out := next(FRESH), *arguments, **options)
    return Corpus(out) if isinstance(source, Corpus) else Samples(out)


def prepared(path, **options):
    jd.prepare(path, out := next(FRESH), task="tokens", workers=1, **options)
    return Corpus(out).select([0, 1])


def with_floats(rows):
    return rows.map(lambda batch: batch | {"weight": batch["mask"] / 2})


# Words of the message, the call that is refused, and the call that follows the remedy.
CASES = [
    (
        "Give dtype: nanoGPT",
        lambda: Corpus("a.bin"),
        lambda: Corpus("a.bin", dtype="int32", eos_id=2),
    ),
    (
        "must be an integer type",
        lambda: Corpus("a.bin", dtype=float),
        lambda: Corpus("a.bin", dtype="i4", eos_id=2),
    ),
    (
        "Give a local one",
        lambda: Corpus("prefix", cache="memory://a"),
        lambda: Corpus("prefix", cache="a"),
    ),
    (
        "as their bare bytes",
        lambda: Corpus("tensors.tfrecord", dtype="u2"),
        lambda: Corpus("bytes.tfrecord", dtype="u2"),
    ),
    (
        "dtype may be wrong",
        lambda: Corpus("odd.tfrecord", dtype="u8"),
        lambda: Corpus("odd.tfrecord", dtype="u1"),
    ),
    (
        "Open them separately, and mix",
        lambda: Samples(["plain", "inverted"]),
        lambda: Samples("inverted"),
    ),
    (
        "give ignore=['labels']",
        lambda: Samples("some.jsonl", columns={"tokens": "input_ids"}),
        lambda: Samples("some.jsonl", columns={"tokens": "input_ids"}, ignore=["labels"]),
    ),
    ("Drop dtype", lambda: Corpus("a.npy", dtype="u2"), lambda: Corpus("a.npy", eos_id=2)),
    ("Leave key out", lambda: Corpus("a.npy", key="labels"), lambda: Corpus("a.npy", eos_id=2)),
    (
        "For bare tokens, give dtype",
        lambda: Corpus("bare.tok"),
        lambda: Corpus("bare.tok", dtype="i4", eos_id=2),
    ),
    (
        "rename it to end in .bin",
        lambda: Corpus("bare.h5", dtype="i4"),
        lambda: Corpus(shutil.copy("bare.h5", "b.bin"), dtype="i4", eos_id=2),
    ),
    (
        "a.bin. Open those with dtype='<i4'",
        lambda: Corpus("external.h5"),
        lambda: Corpus("a.bin", dtype="<i4", eos_id=2),
    ),
    (
        "Name one with key=",
        lambda: Corpus("two.h5", key="third"),
        lambda: Corpus("two.h5", key="first", eos_id=2),
    ),
    (
        "Pass eos_id=",
        lambda: Corpus("a.npy").shuffle(0),
        lambda: Corpus("a.npy", eos_id=2).select([0, 1]),
    ),
    ("Choose one with a glob", lambda: Corpus("kinds"), lambda: Corpus("kinds/*.npy", eos_id=2)),
    ("Subfolders are not searched", lambda: Corpus("nested"), lambda: Corpus("nested/*", eos_id=2)),
    (
        "To go by those, give ignore=['*.csv.gz']",
        lambda: Corpus("olmo"),
        lambda: Corpus("olmo", ignore=["*.csv.gz"]),
    ),
    ("Open them separately", lambda: Corpus(["corpus", "masked"]), lambda: Corpus("masked")),
    (
        "Take it out of ignore",
        lambda: Corpus("prefix.bin", ignore="*.bin"),
        lambda: Corpus("prefix.bin"),
    ),
    (
        "ignore takes names",
        lambda: Corpus("prefix", ignore=[1]),
        lambda: Corpus("prefix", ignore=["1"]),
    ),
    ("call jd.Corpus.from_documents", lambda: Corpus(PAIR), lambda: Corpus.from_documents(PAIR)),
    (
        "For files, call jd.Corpus(paths)",
        lambda: Corpus.from_documents(["corpus"]),
        lambda: Corpus(["corpus"]),
    ),
    (
        "For one document, pass [ids]",
        lambda: Corpus.from_documents(PAIR[0]),
        lambda: Corpus.from_documents(PAIR),
    ),
    (
        "Call its filled()",
        lambda: CORPUS.select(np.ma.array([1, 1], bool, mask=[0, 1])),
        lambda: CORPUS.select(np.ma.array([1, 1], bool, mask=[0, 1]).filled(True)),
    ),
    ("sorted(numbers)", lambda: CORPUS.select({1, 0}), lambda: CORPUS.select(sorted({1, 0}))),
    (
        "Save np.flatnonzero(mask)",
        lambda: read_ids("mask.npy"),
        lambda: CORPUS.select(read_ids("numbers.npy")),
    ),
    (
        "'int64'} with key=",
        lambda: Corpus("other.array_record"),
        lambda: Corpus("other.array_record", key="a"),
    ),
    (
        "Give dtype, such as 'uint16'",
        lambda: Corpus("bytes.tfrecord"),
        lambda: Corpus("bytes.tfrecord", dtype="uint16"),
    ),
    (
        "Name one of ['a', 'b'] with key=",
        lambda: Corpus("named.arrow"),
        lambda: Corpus("named.arrow", key="a"),
    ),
    (
        "column of ids with key= (a)",
        lambda: Corpus("text.arrow"),
        lambda: Corpus("text.arrow", key="a"),
    ),
    (
        "--task tokens --skip-bad",
        lambda: Corpus("nulls.arrow"),
        lambda: prepared("nulls.arrow", skip_bad=True),
    ),
    ("prepare --task tokens", lambda: Corpus("zstd.arrow"), lambda: prepared("zstd.arrow")),
    (
        "from_documents(ids, labels=",
        lambda: Corpus("shifted.arrow"),
        lambda: Corpus.from_documents(PAIR, labels=np.roll(PAIR, -1)),
    ),
    (
        "ignore=['attention_mask']",
        lambda: Corpus("negative.arrow"),
        lambda: Corpus("negative.arrow", ignore=["attention_mask"]),
    ),
    ("Name the folder of one split", lambda: Corpus("splits"), lambda: Corpus("splits/train")),
    ("Give the folder of one", lambda: Corpus("splits/*/*.arrow"), lambda: Corpus("splits/train")),
    ("Unpack", lambda: Corpus("b.mds.gz"), lambda: Corpus("b.mds")),
    (
        "holds rows, not a corpus. Read it with Samples",
        lambda: Corpus("rows"),
        lambda: Samples("rows"),
    ),
    ("Read it with Samples", lambda: Corpus("lines"), lambda: Samples("lines")),
    ("Read rows with Samples", lambda: Corpus("rows.npy"), lambda: Samples("rows.npy")),
    ("rows with Samples", lambda: Corpus("rows.h5"), lambda: Samples("rows.h5")),
    ("holds a corpus, not rows", lambda: Samples("corpus"), lambda: Corpus("corpus")),
    ("(megatron), not rows", lambda: Samples("prefix"), lambda: Corpus("prefix")),
    ("is a flat corpus", lambda: Samples("a.npy"), lambda: Corpus("a.npy", eos_id=2)),
    (
        "Read other files with Corpus",
        lambda: Samples("other.array_record"),
        lambda: Corpus("other.array_record", key="a"),
    ),
    ("Write them again as jsonl", lambda: Samples("tsv"), lambda: written(ROWS, "jsonl")),
    ("Leave columns= out", lambda: Samples("rows", columns=["tokens"]), lambda: Samples("rows")),
    (
        "dict from each new name to a key",
        lambda: Samples("lines", columns=["tokens"]),
        lambda: Samples("lines", columns={"tokens": "tokens"}),
    ),
    (
        "Name its columns=",
        lambda: Samples("four.h5"),
        lambda: Samples("four.h5", columns=["tokens", None, None, None]),
    ),
    (
        "Give a name, or None, for each",
        lambda: Samples("four.h5", columns=["tokens"]),
        lambda: Samples("four.h5", columns=[None, None, None, "tokens"]),
    ),
    (
        "Name them with columns=",
        lambda: Samples("mlm"),
        lambda: Samples("mlm", columns=["tokens", None, None]),
    ),
    ("Store it as integers", lambda: Samples("floats.h5"), lambda: Samples("integers.h5")),
    (
        "needs a stored mask",
        lambda: Samples("rows.h5", inverted_mask=True),
        lambda: Samples("rows.h5"),
    ),
    (
        "name only the keys to read",
        lambda: Samples("a.jsonl"),
        lambda: Samples("a.jsonl", columns={"tokens": "input_ids"}),
    ),
    (
        "Choose columns= from ['input_ids'",
        lambda: Samples("a.jsonl", columns={"tokens": "ids"}),
        lambda: Samples("a.jsonl", columns={"tokens": "input_ids"}),
    ),
    ("give it to `jaxlm-data prepare`", lambda: Corpus("a.jsonl"), lambda: prepared("a.jsonl")),
    (
        "Resave it",
        lambda: Samples("wide.jsonl"),
        lambda: Samples("a.jsonl", columns={"tokens": "input_ids"}),
    ),
    (
        "jd.write(jd.Corpus(path), folder)",
        lambda: written("prefix"),
        lambda: written(Corpus("prefix")),
    ),
    ("is for rows, uncompressed", lambda: written(CORPUS, "jsonl"), lambda: written(ROWS, "jsonl")),
    (
        "fields picks columns of rows",
        lambda: written(CORPUS, fields=["tokens"]),
        lambda: written(ROWS, fields=["tokens"]),
    ),
    (
        "only jsonl and tsv can hold",
        lambda: written(ROWS, tokenizer="bytes"),
        lambda: written(ROWS, "jsonl", tokenizer="bytes"),
    ),
    (
        "rows that are written as HDF5",
        lambda: written(ROWS, "jsonl", inverted_mask=True),
        lambda: written(ROWS, "hdf5", inverted_mask=True),
    ),
    (
        "Leave them out with fields",
        lambda: written(with_floats(ROWS)),
        lambda: written(with_floats(ROWS), fields=["tokens"]),
    ),
]


@pytest.mark.parametrize(("words", "refused", "followed"), CASES, ids=[case[0] for case in CASES])
def test_a_remedy_gives_the_data(folder, monkeypatch, words, refused, followed):
    monkeypatch.chdir(folder)
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        refused()
    got = followed()
    is_corpus = isinstance(got, Corpus)
    assert (all_documents(got) if is_corpus else everything(got)["tokens"].tolist()) == PAIR


@pytest.mark.parametrize(
    ("opened", "damaged"),
    [
        ("a.npy", "a.npy"),
        ("prefix", "prefix.bin"),
        ("prefix", "prefix.idx"),
        ("olmo/input_ids.npy", "olmo/input_ids.csv.gz"),
        ("flat.h5", "flat.h5"),
        ("corpus", "corpus/*.array_record"),
        ("corpus/*.array_record", "corpus/*.index"),
        ("corpus", "corpus/manifest.json"),
        ("splits/train", "splits/train/*.arrow"),
        ("splits/train", "splits/train/state.json"),
        ("a.parquet", "a.parquet"),
        ("a.tfrecord", "a.tfrecord"),
        ("b.mds", "b.mds"),
        ("a.ds", "a.ds.index"),
    ],
)
def test_a_restored_file_is_read_through_the_same_cache(folder, monkeypatch, opened, damaged):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("jaxlm_data.cache._SMALL", -1)
    (path,) = folder.glob(damaged)
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    with pytest.raises(jd.DataError, match="Restore|Copy|again"):
        Corpus(opened, ignore="position_ids")
    path.write_bytes(whole)
    assert Corpus(opened, ignore="position_ids")[:].tolist() == IDS.tolist()
