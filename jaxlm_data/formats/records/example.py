"""`tf.train.Example` records, read and written without protobuf. `core/example.c` has the loops."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Int32s, Ints
from jaxlm_data.formats.base import Buffer

_FIRST, _SECOND = 0x0A, 0x12  # the tags of the nested fields with those numbers
_KINDS = {_FIRST: "bytes", _SECOND: "float"}
# How an Example begins, or how a feature follows its name. Neither occurs in a record of text.
_LOOKS_LIKE_ONE = re.compile(
    rb"\n.{1,5}\n.{1,5}\n.{1,128}\x12|.{1,128}\x12[\x80-\xff]*.[\n\x1a][\x80-\xff]*.\n", re.DOTALL
)
_VARINT = re.compile(rb"[\x80-\xff]{0,9}[\0-\x7f]")
_VARINTS = re.compile(rb"(?:%s)*+" % _VARINT.pattern)
_INVALID = "is not a valid tf.train.Example"


class BadExample(ValueError):
    """Says what is wrong with record `number` of those given."""

    def __init__(self, fault: str, number: int) -> None:
        super().__init__(fault)
        self.number = number


class Feature(NamedTuple):
    kind: str  # "bytes", "float" or "int64"
    wire: bytes  # its list of values

    def strings(self) -> list[bytes]:
        fields = core.wire_fields(self.wire) if self.kind == "bytes" else None
        return [value for _, value in fields or ()]


def features(record: bytes, number: int = 0) -> dict[str, Feature]:
    """Returns a record's features by name. Plain text has none, and a malformed Example raises."""
    try:
        found = _features(record)
    except ValueError:
        found = {}
    if not found and _LOOKS_LIKE_ONE.match(record):
        raise BadExample(_INVALID, number)
    return found


def _features(record: bytes) -> dict[str, Feature]:
    found = {}
    maps = b"".join(value for tag, value in _fields(record) if tag == _FIRST)
    for tag, entry in _fields(maps):
        fields = dict(_fields(entry))
        if tag != _FIRST or _FIRST not in fields or not fields.keys() <= {_FIRST, _SECOND}:
            raise ValueError
        kind, values = (_fields(fields.get(_SECOND, b"")) or [(0, b"")])[-1]
        if kind == _FIRST and any(inner != _FIRST for inner, _ in _fields(values)):
            raise ValueError
        found[fields[_FIRST].decode(errors="replace")] = Feature(_KINDS.get(kind, "int64"), values)
    return found


def _fields(message: bytes) -> list[tuple[int, bytes]]:
    fields = core.wire_fields(message)
    if fields is None:
        raise ValueError
    return fields


def numbers(record: bytes, name: str, feature: Feature) -> list[int] | list[float]:
    """Returns the values of one of a record's int64 or float features."""
    if feature.kind == "int64" and name:
        values, ends = np.empty(len(record), np.int32), np.empty(1, np.int64)
        status, _ = core.parse_examples(
            record, np.array([len(record)]), name.encode(), values, ends
        )
        if not status:
            return values[: ends[0]].tolist()
    fields = core.wire_fields(feature.wire)
    data = b"".join(value for _, value in fields or ())
    is_whole = len(data) % 4 == 0 if feature.kind == "float" else _VARINTS.fullmatch(data)
    if fields is None or not is_whole:
        raise BadExample(_INVALID, 0)
    if feature.kind == "float":
        return np.frombuffer(data, "<f4").tolist()
    varints = _VARINT.findall(data)  # wider than the core's int32, as hashes and times are
    unsigned = [sum((byte & 127) << 7 * i for i, byte in enumerate(each)) for each in varints]
    return [(number + 2**63) % 2**64 - 2**63 for number in unsigned]


def decode(records: Buffer, record_ends: Ints, key: str, most: int) -> tuple[Int32s, Ints]:
    """Returns the values of records that lie end to end, and where those of each end.

    An empty `key` takes every feature. More than `most` values in all count as damage.
    """
    values, ends = arrays.empty((most,), np.int32), np.empty_like(record_ends)
    status, number = core.parse_examples(records, record_ends, key.encode(), values, ends)
    if status:
        faults = {
            core.NO_FEATURE: f"has no int64 feature {key!r}",
            core.TOO_WIDE: "holds an id that does not fit int32",
        }
        raise BadExample(faults.get(status, _INVALID), number)
    return values[: ends.max(initial=0)], ends


def encode(names: Sequence[str], values: Int32s, ends: Ints) -> Iterator[bytes]:
    """Yields records. `values` holds one feature after another, and `ends` where each ends."""
    keys = [name.encode() for name in names]
    out = arrays.empty((10 * len(values) + len(ends) * (80 + max(map(len, keys))),), np.uint8)
    starts = np.empty(len(ends) // len(keys) + 1, np.int64)
    core.encode_examples(keys, np.ascontiguousarray(values, np.int32), ends, out, starts)
    data = out.data
    for start, stop in itertools.pairwise(starts.tolist()):
        yield data[start:stop].tobytes()
