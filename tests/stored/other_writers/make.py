"""Wrote the files beside it, with writers that are too heavy to install for the tests.

    pip install tensorflow-cpu==2.22.0 zstd xxhash brotli python-snappy pillow tqdm
    pip install --no-deps mosaicml-streaming==0.13.0
    python tests/stored/other_writers/make.py

The ids are made up. `tests/corpus/test_tables.py` makes the same with `documents`.
"""

import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np

HERE = Path(__file__).parent


def documents():
    lengths = [5, 1, 300, 17, 2, 64, 9, 33]
    return [(np.arange(n) * 7919 + 1009 * i) % 60_000 for i, n in enumerate(lengths)]


def write_mds():
    for name in (
        "torch",
        "torch.distributed",
        "streaming.base.distributed",
        "streaming.base.shared.prefix",
    ):
        sys.modules[name] = mock.MagicMock()  # only its reader uses them
    for name in ("streaming", "streaming.base"):  # their __init__ imports the readers too
        package = sys.modules[name] = types.ModuleType(name)
        package.__path__ = [str(Path(np.__path__[0]).parent.joinpath(*name.split(".")))]
    from streaming.base.format.mds import MDSWriter
    from streaming.base.util import merge_index

    def write(name, columns, sample, some=slice(None), **options):
        with MDSWriter(out=str(HERE / name), columns=columns, **options) as writer:
            for ids in documents()[some]:
                writer.write(sample(ids))

    def masked(ids):
        mask = (ids % 2).astype("u1")
        return {"id": len(ids), "loss_mask": mask, "tokens": ids.astype("i4"), "url": "abc"}

    def forms(ids):
        arrays = {"any": ids.astype("u2"), "fixed": np.resize(ids, 4), "floats": ids / 2}
        return arrays | {"labels": np.where(ids % 2, ids, -100), "tokens": ids.tobytes()}

    columns = {"id": "int", "loss_mask": "ndarray:uint8", "tokens": "ndarray:int32", "url": "str"}
    write("mds", columns, masked, size_limit=1900, hashes=["sha1"])
    write("mds_zstd", columns, masked, size_limit=1900, compression="zstd")
    write("mds_merged/0", columns, masked, slice(4))
    write("mds_merged/1", columns, masked, slice(4, None), compression="zstd:7")
    merge_index(
        [str(HERE / f"mds_merged/{i}/index.json") for i in (0, 1)], str(HERE / "mds_merged")
    )
    columns = {"any": "ndarray", "fixed": "ndarray:int64:4", "floats": "ndarray:float64"}
    write("mds_forms", columns | {"labels": "ndarray:int64", "tokens": "bytes"}, forms, slice(2))
    write(
        "mds_text", {"text": "str", "more": "pkl"}, lambda _: {"text": "Hi", "more": [1]}, slice(1)
    )


def write_tfrecords():
    import tensorflow as tf

    for suffix, compression in (("", ""), (".gz", "GZIP"), (".zlib", "ZLIB")):
        with tf.io.TFRecordWriter(str(HERE / f"ids.tfrecord{suffix}"), compression) as writer:
            for ids in documents():
                example = tf.train.Example()
                example.features.feature["input_ids"].int64_list.value.extend(ids)
                example.features.feature["loss_mask"].int64_list.value.extend(ids % 2)
                example.features.feature["url"].bytes_list.value.append(b"abc")
                writer.write(example.SerializeToString())


if __name__ == "__main__":
    for folder in HERE.glob("mds*"):
        shutil.rmtree(folder)
    write_tfrecords()
    write_mds()
