"""`tf.train.Example` records, read and written without protobuf. `core/example.c` has the loops."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Array, Int32s, Ints
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.formats.base import Buffer, OpenOptions
from jaxlm_data.formats.meanings import Lists, Run, says_more
from jaxlm_data.formats.tables import base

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


# ----
# Which feature of a file's `tf.train.Example` records holds the tokens, and their values.


USUAL = "text"  # MaxText's default name
_BYTES, _FLOAT = "bytes:", "<f4"
_TENSOR = [0x08, 0x12, 0x22]  # the tags of a TensorProto's type, shape and content


class TokenFeature(NamedTuple):
    name: str
    dtype: str = ""  # of the ids in a bytes feature, or of floats; an int64 feature has none

    @classmethod
    def of_encoding(cls, encoding: str, dtype: str) -> "TokenFeature":
        """Takes a `StoredArray`'s encoding and type."""
        return cls(encoding.partition(":")[2], dtype if encoding.startswith(_BYTES) else "")

    def encoding(self, for_int64: str) -> str:
        """Returns "bytes:" for a bytes feature, or else the format's own prefix, and the name."""
        return (_BYTES if self.dtype else for_int64) + self.name

    def decode(self, records: Buffer, record_ends: Ints, most: int) -> tuple[Array, Ints]:
        """As `example.decode`."""
        if not self.dtype:
            return decode(records, record_ends, self.name, most)
        data, width, parts = memoryview(records), np.dtype(self.dtype).itemsize, []  # type: ignore[arg-type]
        kind = "float" if self.dtype == _FLOAT else "bytes"
        for number, (start, stop) in enumerate(itertools.pairwise([0, *record_ends.tolist()])):
            feature = features(bytes(data[start:stop]), number).get(self.name)
            if feature is None or (feature.kind != kind and feature.wire):
                raise BadExample(f"has no {kind} feature {self.name!r}", number)
            parts.append(b"".join(value for _, value in core.wire_fields(feature.wire) or ()))
            if len(parts[-1]) % width:
                fault = f"has {len(parts[-1])} bytes, no whole number of {np.dtype(self.dtype)} ids"
                raise BadExample(f"{fault}, so dtype may be wrong", number)
        ends = np.cumsum([len(part) // width for part in parts])
        return np.frombuffer(b"".join(parts), self.dtype), ends


def _sampled(path: str, records: list[bytes]) -> tuple[dict[str, str], dict[str, list[bytes]]]:
    """Returns the kind of each feature of the first record, and the values of those of bytes."""
    try:
        examples = [features(record, i) for i, record in enumerate(records)]
    except BadExample as error:
        raise DataError(f"{path}: record {error.number} {error}. Write the file again.") from error
    kinds = {name: feature.kind for name, feature in examples[0].items()}
    strings = {
        name: [value for found in examples if name in found for value in found[name].strings()]
        for name, kind in kinds.items()
        if kind == "bytes"
    }
    return kinds, strings


def kinds_in(path: str, records: list[bytes]) -> dict[str, str]:
    """Returns the features of a file's first records as a `Table`'s kinds of column."""
    kinds, strings = _sampled(path, records)
    for name, kind in kinds.items():
        if kind == "bytes" and _is_text(b"".join(strings[name])):
            kinds[name] = base.TEXT
        elif kind != "float":
            kinds[name] = base.IDS
    return kinds or {USUAL: base.TEXT}  # records that are no Examples are bare text


def named(path: str, records: list[bytes], name: str, dtype: str | None) -> TokenFeature:
    """Returns any feature of numbers, going by a file's first records."""
    if _sampled(path, records)[0].get(name) == "float":
        return TokenFeature(name, _FLOAT)
    return choose(path, records, OpenOptions(name, dtype))


def sample(path: str, records: list[bytes], name: str, dtype: str | None) -> Lists | None:
    """As `Table.sample`. A record may lack the feature, or hold a number too wide for an id."""
    found = [features(record).get(name) for record in records]
    try:
        if any(each and each.kind == "bytes" for each in found):
            joined, ends = b"".join(records), np.cumsum(list(map(len, records)))
            return Lists.of(*named(path, records, name, dtype).decode(joined, ends, len(joined)))
        pairs = zip(records, found, strict=True)
        values = [numbers(record, name, each) if each else [] for record, each in pairs]
    except ValueError:
        return None
    return _joined(values)


def _joined(lists: Sequence[Sequence[float]]) -> Lists:
    return Lists.of(np.array([*itertools.chain(*lists)]), np.cumsum(list(map(len, lists))))


class Latecomers:
    """Finds the features that have no values in a file's first record, but do in a later one.

    Records have no schema. So the core hashes the names in each, and each new hash is looked into.
    """

    def __init__(self, first: bytes) -> None:
        self._names = set(_with_values(first))
        self._signatures: set[int] = set()

    def among(self, records: Buffer, record_ends: Ints) -> Run:
        """Returns the features of numbers that no earlier call has, for all of some records."""
        signatures, data = np.empty_like(record_ends), memoryview(records)  # type: ignore[arg-type]
        core.sign_examples(records, record_ends, signatures)
        if self._signatures.issuperset(signatures.tolist()):
            return {}
        parts = [data[a:b] for a, b in itertools.pairwise([0, *record_ends.tolist()])]
        new: set[str] = set()
        for signature, part in dict(zip(signatures.tolist(), parts, strict=True)).items():
            if signature not in self._signatures:
                self._signatures.add(signature)
                new |= _with_values(bytes(part)).keys() - self._names
        self._names |= new
        found = [_with_values(bytes(part)) for part in parts] if new else []
        return {name: _joined([each.get(name, []) for each in found]) for name in sorted(new)}


def _with_values(record: bytes) -> dict[str, list[int] | list[float]]:
    """Returns a record's lists of numbers that are not empty. Only a name tells that bytes are."""
    found = {}
    with contextlib.suppress(BadExample):  # it matters only in features that are read
        for name, feature in features(record).items():
            if feature.kind != "bytes":
                found[name] = numbers(record, name, feature)
            elif says_more(name) and not _is_text(data := b"".join(feature.strings())):
                found[name] = list(data)
    return {name: values for name, values in found.items() if values}


def choose(path: str, records: list[bytes], options: OpenOptions) -> TokenFeature:
    """Goes by a file's first records: `key`, else the usual name, else the only candidate."""
    kinds, strings = _sampled(path, records)
    numeric = [name for name, kind in kinds.items() if kind == "int64"]
    binary = [name for name, values in strings.items() if not _is_text(b"".join(values))]
    likely = numeric or binary
    is_only = USUAL not in kinds and len(likely) == 1
    usual = "input_ids" if "input_ids" in likely and USUAL not in likely else USUAL
    name = options.key or (likely[0] if is_only else usual)
    if name in numeric:
        return TokenFeature(name)
    as_bytes = name in strings and options.dtype and np.dtype(options.dtype).itemsize == 1
    if name in binary or as_bytes:
        if [tag for tag, _ in core.wire_fields(b"".join(strings[name][:1])) or ()] == _TENSOR:
            raise DataError(
                f"{path} keeps serialized tensors in {name!r}, which are not read. Write the ids "
                "as an int64 feature, or as their bare bytes."
            )
        if not options.dtype:
            raise DataError(
                f"{path} keeps {name!r} as bytes, so the type of its tokens is unknown. Give "
                "dtype, such as 'uint16' or 'int32'. If it is text in another encoding, tokenize "
                "it with `jaxlm-data prepare --encoding`."
            )
        return TokenFeature(name, options.dtype)
    others = numeric + binary
    if name in strings or not (others or "float" in kinds.values()):
        other = f", or name a feature of ids with key= ({', '.join(others)})" if others else ""
        raise DataError(
            f"{path} holds raw text, not token ids. Tokenize it with `jaxlm-data prepare`{other}."
        )
    raise DataError(f"{path} has no feature of ids {name!r}. Name one of {kinds} with key=.")


def _is_text(data: bytes) -> bool:
    """Real text may have a stray control character, where ids have many."""
    return foreign.is_utf8(data) and len(foreign.CONTROLS.findall(data)) <= len(data) // 64
