"""Runs ops: the compiled path first, then what only Python can fetch, and the error messages."""

import collections
import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.compiled import Ints, address_of
from jaxlm_data.errors import DataError
from jaxlm_data.storage import fetch
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.files import File
from jaxlm_data.storage.shard import Array
from jaxlm_data.storage.streams import Column, Stream

# glibc gives freed megabytes back to the system, and each batch would fault them in again. Freeing
# one large block, once, raises the size that it keeps.
np.empty(31 << 20, np.uint8)

_RETRIES = 3  # a file may be touched again while it is being read
_FAULTS = {
    t.UNREADABLE: "could not be read. Check its disk, its permissions and `ulimit -n`.",
    t.DAMAGED: "is damaged: stored data fails its checksum or does not decode. Restore the file.",
    t.TOO_WIDE: "holds an id that does not fit int32. Check its type, and that it holds tokens.",
}


def gather(ops: Ints, columns: Sequence[NDArray[np.int32] | None]) -> None:
    """Carries out `ops` on the numbered, C-contiguous `columns`."""
    table = np.array([(0, 0) if c is None else (address_of(c), c.size) for c in columns], np.int64)
    pieces, reads, (fault, where, left) = fetch.run(ops, table)
    tries: collections.Counter[int] = collections.Counter()
    while fault:
        array, file = _owner(reads[where, t.PART])
        if file is None or tries[where] > _RETRIES:
            raise DataError(f"{array.path} {_FAULTS[fault]}")
        file.refresh()  # raises if the file has changed; one that was only touched is read again
        tries[where] += 1
        fault, where, more = fetch.deliver(pieces, reads, where)
        left += more
    if left:
        reads = reads[reads[:, t.READ_ADDRESS] == 0]
        buffers = _fetch_in_python(reads)
        reads[:, t.READ_ADDRESS] = [buffer.ctypes.data for buffer in buffers]
        fault, where, _ = fetch.deliver(pieces, reads, 0)
        if fault:
            raise DataError(f"{_owner(reads[where, t.PART])[0].path} {_FAULTS[fault]}")


def read(stream: Stream, starts: Any, counts: Any) -> NDArray[np.int32]:
    """Returns one or more spans of a stream, joined."""
    ops = np.zeros((np.size(starts), t.OP_WIDTH), np.int64)
    ops[:, t.OP_COUNT], ops[:, t.OP_WHAT], ops[:, t.OP_VALUE] = counts, stream.address, starts
    ops[1:, t.OP_OFFSET] = np.cumsum(ops[:-1, t.OP_COUNT])
    out = np.empty(ops[:, t.OP_COUNT].sum(), np.int32)
    gather(ops, [out])
    return out


def _owner(part: Any) -> tuple[Array, File | None]:
    record = (ctypes.c_int64 * t.PART_WIDTH).from_address(int(part))
    column = Column.alive[record[t.PART_OWNER]]
    array = column.arrays[record[t.PART_INDEX]]
    return array, column.files.get(array.path)


def _fetch_in_python(reads: Ints) -> list[NDArray[Any]]:
    """Has each format's library read its share, and sends all remote requests at once."""
    buffers: list[Any] = []
    requests: dict[Any, dict[int, tuple[File, int, int]]] = {}
    for part, group in itertools.groupby(reads.tolist(), lambda read: read[t.PART]):
        array, file = _owner(part)
        spans = [(read[t.OFFSET], read[t.SIZE]) for read in group]
        assert file is not None
        if array.codec == t.LIBRARY:
            width = np.dtype(array.dtype).itemsize
            elements = [(offset // width, (offset + size) // width) for offset, size in spans]
            buffers += [np.ascontiguousarray(v, array.dtype) for v in array.read(elements)]
        else:
            for span in spans:
                requests.setdefault(file.system, {})[len(buffers)] = (file, *span)
                buffers.append(None)
    for system, wanted in requests.items():
        for i, data in zip(wanted, system.read_many(list(wanted.values())), strict=True):
            buffers[i] = np.frombuffer(data, np.uint8)
    return buffers
