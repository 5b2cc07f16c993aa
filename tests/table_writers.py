"""Writers of TFRecord, MDS, Arrow and Parquet files, for tests and benchmarks.

Those of TFRecord and MDS stand in for TensorFlow's and Mosaic's, whose bytes a test compares.
"""

import gzip
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from jaxlm_data import core
from tests.helpers import example


def frame(record):
    parts = struct.pack("<Q", len(record)), record
    return b"".join(part + struct.pack("<I", core.record_checksum(part)) for part in parts)


def rows_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def tfrecord(path, **columns):
    data = b"".join(frame(example(**row)) for row in rows_of(columns))
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def mds_cell(values):
    code = 0 if len(values) < 256 else 1 if len(values) < 65536 else 2
    return struct.pack(f"<B{'BHI'[code]}", 4 + code, len(values)) + np.int32(values).tobytes()


def mds(path, **columns):
    """Writes one shard, of `ndarray:int32` columns, and no index."""
    names, samples = sorted(columns), []
    for row in rows_of(columns):
        cells = [mds_cell(row[name]) for name in names]
        samples.append(np.uint32(list(map(len, cells))).tobytes() + b"".join(cells))
    settings = {"column_encodings": ["ndarray:int32"] * len(names), "column_names": names}
    text = json.dumps(settings | {"column_sizes": [None] * len(names)}).encode()
    offsets = np.cumsum([4 * len(samples) + 8 + len(text), *map(len, samples)])
    data = np.uint32([len(samples), *offsets]).tobytes() + text + b"".join(samples)
    path.write_bytes(zstandard.compress(data, 1) if path.suffix == ".zstd" else data)
    return path


def arrow(path, rows=3, new=pa.ipc.new_stream, options=None, **columns):
    table = pa.table(columns)
    with new(str(path), table.schema, options=options) as writer:
        writer.write_table(table, rows)
    return path


def parquet(path, rows=3, **columns):
    pq.write_table(pa.table(columns), path, rows, write_page_checksum=True)
    return path


WRITERS = {
    "a.tfrecord": tfrecord,
    "a.tfrecord.gz": tfrecord,
    "a.arrow": arrow,
    "a.parquet": parquet,
    "a.mds": mds,
    "a.mds.zstd": mds,
}


def write(folder, name, **columns):
    return WRITERS[name](folder / name, **columns)
