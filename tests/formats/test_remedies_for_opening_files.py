"""Each refusal of a file or an option, and the data that following its remedy gives."""

import contextlib
import gzip
import itertools
import json
import os
import re
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import datasets
import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pytest

import jaxlm_data as jd
from jaxlm_data import Corpus, Samples, core
from jaxlm_data.corpus.id_files import read_ids
from tests import table_writers as writers
from tests.helpers import all_documents, array_record, everything, example, h5, megatron
from tests.servers import serve

PAIR = [[5, 6, 7, 2], [8, 9, 10, 2]]  # the documents, or the rows, that every remedy must give
IDS = np.int32(PAIR).ravel()
CORPUS = Corpus.from_documents(PAIR)
ROWS = jd.Windows(Corpus.from_documents([[*IDS, 0]]), 4)
RECORDS = [{"input_ids": ids, "n": n} for n, ids in enumerate(PAIR)]
THREE = Corpus.from_documents([[1], *PAIR])
VIEW = THREE.drop([0])
PACKED = {"tokens": 0, "mask": 1, "targets": 2, "attention_span": 3, "positions": 4}
FRESH = map("out{}".format, itertools.count())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(root := tmp_path_factory.mktemp("remedies")):
        make_flat_files()
        make_tables()
        make_rows()
        make_virtual_datasets()
        make_odd_tables()
        make_odd_files()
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


def virtual(path, sources, dtype="i4", shape=(8,)):
    """Maps each part of a dataset to all of a file."""
    layout = h5py.VirtualLayout(shape, dtype)
    for part, source in sources:
        with h5py.File(source) as file:
            layout[part] = h5py.VirtualSource(file["data"])
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)
    return path


def make_virtual_datasets():
    virtual("clipped.h5", [(..., "flat.h5")], "i1")
    virtual("orphan.h5", [(..., h5("source.h5", IDS))])
    virtual("gap.h5", [(slice(8), "flat.h5")], shape=(9,))
    Path("source.h5").write_text("lost")
    for depth in range(9):
        virtual(f"deep{depth + 1}.h5", [(..., f"deep{depth}.h5" if depth else "flat.h5")])
    parts = [(np.s_[i::40], h5(f"strands/{i}.h5", np.tile(IDS, 10)[i::40])) for i in range(40)]
    virtual("woven.h5", parts, shape=(80,))
    layout, endless = h5py.VirtualLayout((8,), "i4", (None,)), slice(h5py.h5s.UNLIMITED)
    layout[endless] = h5py.VirtualSource("flat.h5", "data", (8,), maxshape=(None,))[endless]
    with h5py.File("endless.h5", "w") as file, h5py.File("link.h5", "w") as link:
        file.create_virtual_dataset("data", layout)
        link["data"] = h5py.ExternalLink("target.h5", "data")


def mds(path, encoding, cells):
    """Writes a shard of one column, whose cells are given as bytes."""
    settings = {"column_encodings": [encoding], "column_names": ["ids"], "column_sizes": [None]}
    parts = [json.dumps(settings).encode(), *(struct.pack("<I", len(c)) + c for c in cells)]
    offsets = 4 * len(cells) + 8 + np.cumsum(list(map(len, parts)))
    Path(path).write_bytes(np.uint32([len(cells), *offsets]).tobytes() + b"".join(parts))
    return path


def typed(ids, bits):
    return bytes([bits, 4, len(ids)]) + np.array(ids, f"u{bits // 8}").tobytes()


def make_odd_tables():
    mds("square.mds", "ndarray:int32:2,4", [IDS.tobytes()])
    mds("mixed.mds", "ndarray", [typed(PAIR[0], 8), typed(PAIR[1], 16)])
    mds("foundry.mds", "bytes", [np.int64(ids).tobytes() for ids in PAIR])
    shard = Path("b.mds").read_bytes()
    for name in ("mosaic", "unlisted", "packed"):
        Path(name).mkdir()
    Path("packed/a.mds.br").write_bytes(packed := zlib.compress(shard)[2:])  # stands in for Brotli
    raw = {"basename": "a.mds", "bytes": len(shard), "hashes": {}}
    zipped = {"basename": "a.mds.br", "bytes": len(packed), "hashes": {}}
    index = json.dumps({"version": 2, "shards": [{"raw_data": raw, "zip_data": zipped}]})
    for name in ("mosaic", "unlisted"):
        Path(name, "a.mds").write_bytes(shard)
    for name in ("mosaic", "packed"):
        Path(name, "index.json").write_text(index)
    length = struct.pack("<Q", 1 << 31)
    huge = length + struct.pack("<I", core.record_checksum(length))
    Path("huge.tfrecord").write_bytes(huge + bytes(8))
    writers.tfrecord(Path("kinds.tfrecord"), input_ids=[bytes(PAIR[0]), PAIR[1]])
    writers.arrow("weights.arrow", input_ids=PAIR, loss_mask=np.full((2, 4), 0.5).tolist())
    views = pa.ListViewArray.from_arrays([0, 4], [4, 4], IDS)
    writers.arrow("views.arrow", input_ids=views)
    writers.arrow("file.arrow", new=pa.ipc.new_file, input_ids=PAIR)
    state = Path(shutil.copytree("splits/train", "old"), "state.json")
    indices = {"_indices_data_files": [{"filename": "indices.arrow"}]}
    state.write_text(json.dumps(json.loads(state.read_text()) | indices))


def make_odd_files():
    jd.prepare(RECORDS, "kept", task="tokens", keep=["n"], workers=1)
    shutil.copytree("corpus", "loose", ignore=shutil.ignore_patterns("manifest.json"))
    shutil.copy("flat.h5", shutil.copytree("corpus", "grown"))
    for name in ("llm", "named", "masks", "twice", "once"):
        Path(name).mkdir()
    np.save("named/a.npy", PAIR[0])
    np.save("named/weights.npy", PAIR[1])
    IDS.tofile("masks/token_ids.npy")
    np.ones(8, bool).tofile("masks/labels_mask.npy")
    IDS.tofile("listed.npy")
    Path("listed.csv.gz").write_bytes(gzip.compress(b"0,4\n4,8\n"))
    for name in ("twice", "once"):
        h5(f"{name}/a.h5", [[ids, [1] * 4, ids, [3, 2, 1, 0], range(4)] for ids in PAIR])
    Path("twice/data_params.json").write_text('{"inverted_mask": true}')
    with h5py.File("once/a.h5", "a") as file:
        file["short"] = [[0], [0]]
    for name, magic in [("llm/tokens.bin", 20240520), ("llm/hellaswag.bin", 20240522)]:
        header = np.int32([magic, 1, 8, *[0] * 253])
        Path(name).write_bytes(header.tobytes() + np.uint16(IDS).tobytes())
    for name in ("stray", "lazy"):
        IDS.tofile(f"{name}.bin")
    Path("stray.idx").write_text("another tool's index")
    Path("lazy.idx").write_bytes(b"TNTIDX" + bytes(40))
    np.save("fortran.npy", np.asfortranarray(PAIR))
    np.save("floats.npy", np.float32(IDS))
    with h5py.File("scalar.h5", "w") as file, h5py.File("uneven.h5", "w") as other:
        file.update(data=8, ids=IDS)
        other.update(data=PAIR, more=[[1]])
    Path("fields.jsonl").write_text('{"tokens_str": ["a"]}')
    Path("array.jsonl").write_text(json.dumps(RECORDS, indent=1))
    Path("numbers.txt").write_text("# both\n0\n1")
    Path("titled.txt").write_text("both\n0\n1")
    Path("beyond.txt").write_text("0\n2")
    Path("text.npy").write_text("0\n1")
    os.mkfifo("pipe.npy")
    os.symlink("gone.npy", "dangling.npy")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.npy")


def cut(path, **options):
    return Corpus(path, eos_id=2, **options)


def after(_, result):
    """Puts two steps in one expression."""
    return result


def saved(array):
    np.save(path := f"{next(FRESH)}.npy", array)
    return path


def copied(path):
    with h5py.File(path) as file:
        return cut(h5(f"{next(FRESH)}.h5", file["data"][:]))


def chosen(path, corpus=CORPUS):
    return corpus.select(read_ids(path, corpus.num_documents))


def numbered(corpus):
    """Orders the first documents by their metadata."""
    return corpus.select(corpus.metadata("n")[:2].astype(int))


def remote(name, chain="", **options):
    fsspec.filesystem("memory").put_file(name, f"remedies/{name}")
    return cut(f"{chain}memory://remedies/{name}", storage_options=options)


def flattened():
    table = datasets.Dataset.from_dict({"input_ids": PAIR[::-1]}).select([1, 0])
    table.flatten_indices().save_to_disk(out := next(FRESH))
    return Corpus(out)


def unpacked():
    packed = Path("packed/a.mds.br").read_bytes()
    Path("packed/a.mds").write_bytes(zlib.decompress(packed, -15))
    return Corpus("packed")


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
        "Give a string with both",
        lambda: Corpus("prefix", cache=Path("memory://a")),
        lambda: Corpus("prefix", cache="memory://a"),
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
    ("is for rows. Make rows", lambda: written(CORPUS, "jsonl"), lambda: written(ROWS, "jsonl")),
    (
        "fields= picks columns of rows",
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
    (
        "mappings of a fixed size",
        lambda: cut("endless.h5"),
        lambda: cut(virtual("fixed.h5", [(..., "flat.h5")])),
    ),
    (
        "a type that holds them",
        lambda: cut("clipped.h5"),
        lambda: cut(virtual("i4.h5", [(..., "flat.h5")])),
    ),
    (
        "32 files. Copy its values",
        lambda: cut("woven.h5"),
        lambda: copied("woven.h5").select([0, 19]),
    ),
    ("8 deep. Copy its values", lambda: cut("deep9.h5"), lambda: copied("deep9.h5")),
    (
        "zeros. Write the file again",
        lambda: cut("gap.h5"),
        lambda: cut(virtual("gap.h5", [(..., "flat.h5")])),
    ),
    (
        "source.h5 is not an HDF5 file. Restore",
        lambda: cut("orphan.h5"),
        lambda: after(h5("source.h5", IDS), cut("orphan.h5")),
    ),
    (
        "be opened. Restore that",
        lambda: cut("link.h5"),
        lambda: after(h5("target.h5", IDS), cut("link.h5")),
    ),
    ("needs a local path", lambda: remote("deep1.h5"), lambda: cut("deep1.h5")),
    ("Check the key", lambda: cut("scalar.h5"), lambda: cut("scalar.h5", key="ids")),
    (
        "a sample for each document",
        lambda: Corpus("square.mds"),
        lambda: Corpus(mds("c.mds", "ndarray:int32:4", list(map(bytes, np.int32(PAIR))))),
    ),
    (
        "must have one type",
        lambda: Corpus("mixed.mds"),
        lambda: Corpus(mds("d.mds", "ndarray", [typed(ids, 16) for ids in PAIR])),
    ),
    ("writes 'int64'", lambda: Corpus("foundry.mds"), lambda: Corpus("foundry.mds", dtype="int64")),
    ("Unpack each shard beside itself", lambda: Corpus("packed"), unpacked),
    ("list the shards one by one", lambda: Corpus("unlisted"), lambda: Corpus(["unlisted/a.mds"])),
    ("call flatten_indices()", lambda: Corpus("old"), flattened),
    ("Cut it up", lambda: Corpus("huge.tfrecord"), lambda: Corpus("a.tfrecord")),
    (
        "has no bytes feature",
        lambda: Corpus("kinds.tfrecord", dtype="u1"),
        lambda: Corpus("odd.tfrecord", dtype="u1"),
    ),
    (
        "no row has a place for weights",
        lambda: Corpus("weights.arrow"),
        lambda: Corpus("weights.arrow", ignore=["loss_mask"]),
    ),
    ("Leave it out with a glob", lambda: cut("llm"), lambda: cut("llm/tokens*")),
    (
        "remove it and give dtype",
        lambda: cut("stray.bin"),
        lambda: after(os.remove("stray.idx"), cut("stray.bin", dtype="i4")),
    ),
    (
        "--dataset-impl mmap",
        lambda: Corpus("lazy.bin"),
        lambda: Corpus(megatron("lazy", [[ids] for ids in PAIR])),
    ),
    (
        "np.ascontiguousarray",
        lambda: Samples("fortran.npy"),
        lambda: Samples(saved(np.ascontiguousarray(np.load("fortran.npy")))),
    ),
    ("save it flattened", lambda: cut("rows.npy"), lambda: cut(saved(np.load("rows.npy").ravel()))),
    (
        "Store ids as integers",
        lambda: cut("floats.npy"),
        lambda: cut(saved(np.load("floats.npy").astype(int))),
    ),
    (
        "Its own is 'data'",
        lambda: Samples("rows.npy", columns={"tokens": "ids"}),
        lambda: Samples("rows.npy", columns={"tokens": "data"}),
    ),
    (
        "unequal length",
        lambda: Samples("uneven.h5", columns={"tokens": "data", "more": "more"}),
        lambda: Samples(h5("uneven.h5", PAIR)),
    ),
    (
        "list or dict of distinct names",
        lambda: Samples("rows.h5", columns="tokens"),
        lambda: Samples("rows.h5", columns=["tokens"]),
    ),
    (
        "their ids among the fields",
        lambda: Samples("fields.jsonl"),
        lambda: written(ROWS, "jsonl", fields=["tokens"]),
    ),
    ("Write it as JSON Lines", lambda: Samples("array.jsonl"), lambda: Samples("lines")),
    (
        "upload the result",
        lambda: remote("other.array_record"),
        lambda: remote(
            os.path.relpath(
                written(Corpus("other.array_record", key="a"), "hdf5").store.shards[0].path
            )
        ),
    ),
    (
        "give another cache_storage",
        lambda: remote("a.npy", "simplecache::", cache_storage="a.bin"),
        lambda: remote("a.npy", "simplecache::", cache_storage="blocks"),
    ),
    (
        "leave out simplecache::",
        lambda: remote("a.npy", "simplecache::", cache_storage="a.bin"),
        lambda: remote("a.npy"),
    ),
    (
        "must begin with one of",
        lambda: remote("a.npy", "mycache::"),
        lambda: remote("a.npy", "filecache::"),
    ),
    (
        "lies in an archive",
        lambda: cut("zip://a.npy::file://a.zip"),
        lambda: after(shutil.unpack_archive("a.zip", "unzipped"), cut("unzipped")),
    ),
    ("Save its content to one", lambda: cut("pipe.npy"), lambda: cut("a.npy")),
    ("Give a file, a folder or a glob", lambda: cut("fl"), lambda: cut("fl?t.h5")),
    (
        "missing. Restore that, or",
        lambda: cut("dangling.npy"),
        lambda: after(np.save("gone.npy", IDS), cut("dangling.npy")),
    ),
    (
        "call repeat(2) on its rows",
        lambda: cut(["a.npy"] * 2),
        lambda: jd.Windows(cut("a.npy"), 4, targets=False).repeat(2).subset("0.5-1"),
    ),
    (
        "Open it first",
        lambda: jd.Windows("corpus", 4),
        lambda: jd.Windows(Corpus("corpus"), 4, targets=False),
    ),
    (
        "jd.Corpus.from_documents(arrays)",
        lambda: jd.Windows(PAIR, 4),
        lambda: jd.Windows(Corpus.from_documents(PAIR), 4, targets=False),
    ),
    (
        "Check eos_id",
        lambda: Corpus("a.npy", eos_id=3).split(1, 1),
        lambda: cut(saved([*IDS, *IDS])).split(1, 1)[1],
    ),
    (
        "from this view's document_lengths",
        lambda: VIEW.select(THREE.document_lengths > 1),
        lambda: VIEW.select(VIEW.document_lengths > 1),
    ),
    (
        "np.isin(corpus.document_ids, numbers)",
        lambda: VIEW.select([1, 2]),
        lambda: VIEW.select(np.isin(VIEW.document_ids, [1, 2])),
    ),
    ("Give a .npy or text file", lambda: chosen("absent.txt"), lambda: chosen("numbers.txt")),
    ("made for this corpus", lambda: chosen("beyond.txt"), lambda: chosen("numbers.txt")),
    ("any other line with #", lambda: chosen("titled.txt"), lambda: chosen("numbers.txt")),
    (
        "Write it with np.save",
        lambda: chosen("text.npy"),
        lambda: chosen(saved(np.array([0, 1], np.int64))),
    ),
    (
        "a flat array of integers",
        lambda: chosen(saved([0.0, 1.0])),
        lambda: chosen(saved(np.array([0.0, 1.0], np.int64))),
    ),
    (
        "save view.document_ids[mask]",
        lambda: chosen("mask.npy", THREE),
        lambda: chosen(saved(VIEW.document_ids[np.load("mask.npy")]), THREE),
    ),
    (
        "prepare them with keep=['n']",
        lambda: numbered(Corpus("corpus")),
        lambda: numbered(Corpus("kept")),
    ),
    (
        "or convert it first",
        lambda: numbered(cut(["kept", "a.npy"])),
        lambda: numbered(cut(["kept", written(cut("a.npy")).store.shards[0].path])),
    ),
    (
        "Leave compress=True out",
        lambda: written(ROWS, "jsonl", compress=True),
        lambda: written(ROWS, "jsonl"),
    ),
    (
        "need a tokenizer and jsonl",
        lambda: written(ROWS, fields="tokens,tokens_str"),
        lambda: written(ROWS, "jsonl", fields="tokens,tokens_str", tokenizer="bytes"),
    ),
    (
        "positive number of megabytes",
        lambda: written(CORPUS, shard_size=0),
        lambda: written(CORPUS, shard_size=1),
    ),
    (
        "move it to a folder of its own",
        lambda: cut("grown"),
        lambda: after(os.renames("grown/flat.h5", "new/flat.h5"), cut("grown")),
    ),
    (
        "give the files as a list",
        lambda: cut("named"),
        lambda: cut(["named/a.npy", "named/weights.npy"]),
    ),
    (
        "type uint16. Check dtype",
        lambda: cut("masks", dtype="u2"),
        lambda: cut("masks", dtype="i4"),
    ),
    (
        "4 tokens. Check dtype",
        lambda: Corpus("listed.npy", dtype="i8"),
        lambda: Corpus("listed.npy", dtype="i4"),
    ),
    (
        "again without inverted_mask",
        lambda: Samples("twice"),
        lambda: Samples("once", ignore="short"),
    ),
    (
        "Check columns=",
        lambda: Samples("once", columns=PACKED | {"attention_span": "short"}),
        lambda: Samples("once", columns=PACKED, ignore="short"),
    ),
    ("Check the path", lambda: cut("kinds/*.h5"), lambda: cut("kinds/*.npy")),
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


@pytest.mark.parametrize(
    ("opened", "damaged", "old", "new", "words"),
    [
        (
            "loose/*.array_record",
            "loose/*.array_record",
            b"\x83",
            b"\x83\0",
            "Copy or write both again",
        ),
        ("loose/*.array_record", "loose/*.index", b'{"', b"{{", "damaged attribute.*Restore"),
        ("loose/*.array_record", "loose/*.index", b"a.checksums", b"a.checksumz", "lost.*Restore"),
        ("kept", "kept/*.metadata", b"[0,1]", b"[1,0]", "checksum.*Restore"),
        ("kept", "kept/*.metadata", b"[0,1]]", b"[0;1]\n", "not JSON.*Restore"),
        ("kept", "kept/manifest.json", b'"n"', b"1", "metadata are not names.*Restore"),
        ("prefix", "prefix.idx", b"MMID", b"mmid", "not a Megatron index. Restore"),
        ("prefix", "prefix.idx", b"\x08\x02", b"\x06\x02", "not floats. Write it again"),
        ("prefix", "prefix.idx", np.int64([1, 2]), np.int64([9, 2]), "lies outside.*Restore"),
        ("a.ds", "a.ds.index", np.int64([4, 8]), np.int64([9, 8]), "must rise.*Restore"),
        ("file.arrow", "file.arrow", b"\0ARROW1", b"\0ARROW2", "footer is missing.*Copy"),
        ("views.arrow", "views.arrow", np.int32([4, 4, 4]), np.int32([4, 4, 5]), "outside.*Copy"),
        ("mosaic", "mosaic/a.mds", b"{", b"{ ", "index.json says.*Copy"),
        ("mosaic", "mosaic/index.json", b": 2,", b": 3,", "version is 3.*Restore"),
        ("mosaic", "mosaic/index.json", b"a.mds", b"../b.mds", "outside its folder.*Restore"),
    ],
)
def test_an_altered_file_is_read_once_restored(
    folder, monkeypatch, tmp_path, opened, damaged, old, new, words
):
    def read():
        corpus = Corpus(sorted(folder.glob(opened)) or opened, cache=tmp_path)
        return all_documents(numbered(corpus) if corpus.metadata_names else corpus)

    monkeypatch.chdir(folder)
    (path,) = folder.glob(damaged)
    whole = path.read_bytes()
    path.write_bytes(whole.replace(bytes(old), bytes(new), 1))
    with pytest.raises(jd.DataError, match=words):
        read()
    path.write_bytes(whole)
    assert read() == PAIR


def test_damaged_metadata_is_written_again(tmp_path):
    jd.prepare(RECORDS, tmp_path, task="tokens", keep=["n"], workers=1)
    (path,) = tmp_path.glob("*.metadata")
    path.write_bytes(path.read_bytes().replace(b"0,1", b"1,0"))
    with pytest.raises(jd.DataError, match="delete it and run the command"):
        Corpus(tmp_path).metadata("n")
    path.unlink()
    jd.prepare(RECORDS, tmp_path, task="tokens", keep=["n"], workers=1)
    assert Corpus(tmp_path).metadata("n").tolist() == [0, 1]


def test_a_file_is_read_once_it_is_closed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = IDS
        file.flush()
        with pytest.raises(jd.DataError, match="Close it first"):
            cut(tmp_path)
    assert all_documents(cut(tmp_path)) == PAIR


def test_urls_are_given_as_strings_with_one_login(folder):
    with serve(folder) as server:
        with pytest.raises(TypeError, match="Give a string"):
            cut(Path(f"{server.url}/a.npy"))
        assert all_documents(cut(f"{server.url}/a.npy")) == PAIR
        one, other = (server.url.replace("//", f"//{name}:word@") for name in "ab")
        with pytest.raises(jd.DataError, match="Give them all the same"):
            cut([f"{one}/flat.h5", f"{other}/kinds/a.npy"])
        assert all_documents(cut([f"{one}/flat.h5", f"{one}/kinds/a.npy"])) == PAIR * 2


def test_text_is_found_in_batches():
    corpus = jd.tokenize(["a cat", "a dog"], "bytes")
    with pytest.raises(ValueError, match=re.escape("jd.find(batches, text)")):
        corpus.find("dog")
    batches = jd.Batches(jd.Examples(corpus, 8), 2)
    assert [hit["document"] for hit in jd.find(batches, "dog", tokenizer="bytes")] == [1]


def test_ids_that_only_seem_wider_are_saved_with_their_type(tmp_path):
    (ids := np.tile(np.uint16([40_000, 0, 50_000, 0]), 16)).tofile(tmp_path / "a.bin")
    with pytest.raises(jd.DataError, match="store them with np.save"):
        Corpus(tmp_path / "a.bin", dtype="u2")
    np.save(tmp_path / "a.npy", ids)
    assert Corpus(tmp_path / "a.npy")[:].tolist() == ids.tolist()


def test_a_long_file_is_divided_once_it_is_several(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxlm_data.formats.meanings._MOST_DIVIDED", 4)
    monkeypatch.setattr("jaxlm_data.formats.meanings._STRETCH", 4)
    for name, ids in [("whole", IDS), ("part0", PAIR[0]), ("part1", PAIR[1])]:
        np.save(tmp_path / f"{name}_input_ids.npy", ids)
        np.save(tmp_path / f"{name}_position_ids.npy", np.arange(len(ids)) % 2)
    with pytest.raises(jd.DataError, match="Store them in several files"):
        Corpus(tmp_path / "whole*")
    assert all_documents(Corpus(tmp_path / "part*")) == IDS.reshape(4, 2).tolist()


def test_verify_passes_with_the_right_dtype(tmp_path):
    np.uint16(IDS).tofile(tmp_path / "a.bin")
    assert "Check the tokenizer and dtype" in jd.verify(tmp_path, vocab_size=11, dtype="u4")[0]
    assert jd.verify(tmp_path, vocab_size=11, dtype="u2") == []
