"""Small data whose every value says where it came from, and writers that are not ours."""

import functools
import json
import os
import re
import struct
import subprocess
import sys
import time
import tracemalloc
import types
from pathlib import Path

import h5py
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import jaxlm_data as jd
from jaxlm_data.formats import manifest

ROOT = Path(__file__).parent.parent


def h5(path, data, name="data", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", userblock_size=options.pop("userblock_size", None)) as file:
        file.create_dataset(name, data=data, **options)
    return path


def shards(folder, data, count=3, **options):
    for i, part in enumerate(np.array_split(data, count)):
        h5(folder / f"{i:04}.h5", part, **options)
    return folder


def counting(n, start=0):
    return jd.Corpus.from_documents([np.arange(start, start + n)])


def numbered(n, start=0):
    """Rows of one token: row i holds start + i."""
    return jd.Windows(counting(n, start), 1, targets=False)


def ids(rows, indices=None, epochs=0):
    indices = range(len(rows)) if indices is None else indices
    return rows.take(indices, epochs)["tokens"][:, 0].tolist()


def documents(lengths, start=1):
    ends = start + np.cumsum(lengths, dtype=int)
    return [np.arange(end - n, end) for end, n in zip(ends, lengths, strict=True)]


def all_documents(corpus):
    return [corpus.document(i).tolist() for i in range(corpus.num_documents)]


def everything(rows):
    return rows.take(range(len(rows)))


def advised_blocks(caught):
    """Returns the arguments of `shuffle` that the first of some warnings gives."""
    block, window = re.search(r"block=(\d+), window=(\d+)", str(caught[0].message)).groups()
    return {"block": int(block), "window": int(window)}


def assert_same(a, b):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_array_equal(a[name], b[name], name)


def as_released(state, version=2):
    """A state without reweights, as the releases before version 3 wrote it."""

    def older(part):
        return {key: value for key, value in part.items() if key != "data in full"}

    parts = {name: json.loads(state[name], object_hook=older) for name in ("batches", "rows")}
    return {"format": state["format"], "version": version, "step": state["step"], **parts}


def folder_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def amend_manifest(folder, **facts):
    path = Path(folder, manifest.NAME)
    path.write_text(json.dumps(manifest.sealed(json.loads(path.read_text()) | facts)))


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def with_transformers(script, *arguments):
    """Runs a script where transformers, and so tokenizers 0.2x, can be imported."""
    folder = Path(sys.prefix, "old-tokenizers")
    if not (folder / "transformers").is_dir():
        pytest.skip("transformers is installed by `make test`")
    path = os.pathsep.join(map(str, [folder, ROOT]))
    return python("-c", script, *arguments, env={**os.environ, "PYTHONPATH": path})


@functools.cache
def hub_tokenizer(name):
    try:
        return jd.load_tokenizer(name)
    except jd.DataError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def megatron(prefix, docs, dtype="<u2", code=8, modes=False, fairseq=False):
    """Each document is a list of sentences."""
    sentences = [np.asarray(s, dtype) for doc in docs for s in doc]
    lengths = np.array([len(s) for s in sentences], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, docs)]).astype("<i8")
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(lengths))
    index += b"" if fairseq else struct.pack("<Q", len(bounds))
    index += lengths.tobytes() + offsets.tobytes() + (b"" if fairseq else bounds.tobytes())
    Path(f"{prefix}.idx").write_bytes(index + bytes(len(lengths) * modes))
    Path(f"{prefix}.bin").write_bytes(b"".join(s.tobytes() for s in sentences))
    return prefix


@functools.cache
def example_class():
    """tf.train.Example, built with the real protobuf library."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    int64, raw, nested, text, one, many = 3, 12, 11, 9, 1, 3
    messages = {
        "Ints": [("value", 1, int64, many, None)],
        "Bytes": [("value", 1, raw, many, None)],
        "Feature": [
            ("bytes_list", 1, nested, one, "Bytes"),
            ("int64_list", 3, nested, one, "Ints"),
        ],
        "Features": [("feature", 1, nested, many, "Features.FeatureEntry")],
        "Example": [("features", 1, nested, one, "Features")],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field, number, kind, label, of in fields:
            message.field.add(name=field, number=number, type=kind, label=label, type_name=of)
    entry = file.message_type[3].nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=text, label=one)
    entry.field.add(name="value", number=2, type=nested, label=one, type_name="Feature")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def example(**features):
    message = example_class()()
    for name, values in features.items():
        if isinstance(values, bytes):
            message.features.feature[name].bytes_list.value.append(values)
        else:
            message.features.feature[name].int64_list.value.extend(np.asarray(values).tolist())
    return message.SerializeToString()


def parsed(record, name="text"):
    return example_class().FromString(record).features.feature[name].int64_list.value


def array_record(path, records, options="group_size:1,uncompressed"):
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def flip(path, at):
    with open(path, "r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 0x10]))


def wait_until(is_so):
    deadline = time.monotonic() + 30
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def traced(work):
    """Calls `work`. Returns its `result`, and the bytes `held` afterwards and at their `peak`."""
    tracemalloc.start()
    try:
        result = work()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return types.SimpleNamespace(result=result, held=held, peak=peak)
