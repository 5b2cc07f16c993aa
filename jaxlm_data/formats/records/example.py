"""`tf.train.Example` records, as ArrayRecord and TFRecord files hold them.

protobuf parses a record where Python needs its features. Ids are decoded and encoded in bulk by
`core/example.c`, at several times that rate.

Records have no schema: a file's first few decide what its columns are, a later record may add a
feature that matters, and a record may be bare text that merely parses as a message.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from jaxlm_data import arrays, core
from jaxlm_data.arrays import Array, Int32s, Ints, run_starts
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.formats.base import Buffer
from jaxlm_data.formats.meanings import Lists, ListsByColumn, describes_tokens
from jaxlm_data.formats.tables import base

USUAL = "text"  # MaxText's default name
SAMPLED = 4  # records that tell the kinds of a file's features

Feature = bytes  # a `tf.train.Feature`, which is parsed only if it is wanted

# How an Example begins, or how a feature follows its name. Neither occurs in a record of text.
_LOOKS_LIKE_ONE = re.compile(
    rb"\n.{1,5}\n.{1,5}\n.{1,128}\x12|.{1,128}\x12[\x80-\xff]*.[\n\x1a][\x80-\xff]*.\n", re.DOTALL
)
# How an Example without features begins, or a SequenceExample without a context.
_WITHOUT_FEATURES = (b"\n\0", b"\x12")
_KINDS = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int64", None: "int64"}
_INVALID = "is not a valid tf.train.Example"
_BYTES, _FLOAT = "bytes:", "<f4"


class BadExample(ValueError):
    """Says what is wrong with record `number` of those given."""

    def __init__(self, fault: str, number: int) -> None:
        super().__init__(fault)
        self.number = number

    def in_file(self, path: str, before: int = 0) -> DataError:
        """Returns the error for the user, who counts a file's records from 1."""
        return DataError(f"{path}: record {before + self.number + 1} {self}. Write the file again.")


def features(record: bytes, number: int = 0) -> dict[str, Feature] | None:
    """Returns a record's features by name, or None for bare text. A malformed Example raises.

    Much short text parses as a message of unknown fields, so parsing alone does not tell the two
    apart.
    """
    try:
        stored = _message_class("Example").FromString(record).features
    except DecodeError:
        pass
    else:
        found = {entry.key: entry.value for entry in stored.feature[:]}  # a list is quicker
        is_sound = "" not in found and not UnknownFieldSet(stored)
        if is_sound and (found or record.startswith(_WITHOUT_FEATURES)):
            return found
    if _LOOKS_LIKE_ONE.match(record):
        raise BadExample(_INVALID, number)
    return None


def contents_of(feature: Feature, number: int = 0) -> tuple[str, list[Any]]:
    """Returns a feature's kind ("bytes", "float" or "int64") and its values.

    A feature without a list counts as int64. An unknown field would hide values, and raises.
    """
    try:
        parsed = _message_class("Feature").FromString(feature)
    except DecodeError as error:
        raise BadExample(_INVALID, number) from error
    kind = parsed.WhichOneof("kind")
    holder = getattr(parsed, kind) if kind else parsed
    if UnknownFieldSet(holder):
        raise BadExample(_INVALID, number)
    return _KINDS[kind], holder.value[:] if kind else []


@functools.cache
def _message_class(name: str) -> Any:
    """Builds "Example" or "Feature" without TensorFlow, whose classes protobuf does not ship.

    The map of features is declared as the list that it is on the wire, which keeps their order.
    Each is declared as bytes, so that a long one which is not read costs next to nothing.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    many = {"number": 1, "label": "LABEL_REPEATED"}
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, kind in enumerate(["bytes", "float", "int64"], 1):
        values = {"name": "value", "type": f"TYPE_{kind.upper()}", **many}
        file.message_type.add(name=f"{kind}_values", field=[values])
        feature.field.add(
            name=f"{kind}_list", number=number, type_name=f"{kind}_values", oneof_index=0
        )
    for message, fields in {
        "Entry": [
            {"name": "key", "number": 1, "type": "TYPE_STRING"},
            {"name": "value", "number": 2, "type": "TYPE_BYTES"},
        ],
        "Features": [{"name": "feature", "type_name": "Entry", **many}],
        "Example": [{"name": "features", "number": 1, "type_name": "Features"}],
    }.items():
        file.message_type.add(name=message, field=fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def wire_fields(message: bytes) -> list[tuple[int, Any]]:
    """Returns the number and value of each field of any protobuf message; none for other bytes."""
    from google.protobuf.empty_pb2 import Empty

    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        return []
    return [(field.field_number, field.data) for field in fields]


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


class TokenFeature(NamedTuple):
    """A feature whose numbers are read in bulk: the tokens, or a column beside them."""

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
        """As the function `decode`, for any kind of feature."""
        if not self.dtype:
            return decode(records, record_ends, self.name, most)
        data, width = memoryview(records), np.dtype(self.dtype).itemsize  # type: ignore[arg-type]
        wanted, parts = "float" if self.dtype == _FLOAT else "bytes", []
        for number, (start, stop) in enumerate(itertools.pairwise([0, *record_ends.tolist()])):
            feature = (features(bytes(data[start:stop]), number) or {}).get(self.name)
            kind, values = ("", []) if feature is None else contents_of(feature, number)
            if feature is None or (kind != wanted and values):
                raise BadExample(f"has no {wanted} feature {self.name!r}", number)
            parts.append(
                b"".join(values) if kind == "bytes" else np.array(values, _FLOAT).tobytes()
            )
            if len(parts[-1]) % width:
                fault = f"has {len(parts[-1])} bytes, no whole number of {np.dtype(self.dtype)} ids"
                raise BadExample(f"{fault}, so dtype may be wrong", number)
        ends = np.cumsum([len(part) // width for part in parts])
        return np.frombuffer(b"".join(parts), self.dtype), ends


class StoredRecords(NamedTuple):
    """Consecutive records of a file."""

    before: int  # how many records precede them
    data: Buffer  # the records, end to end
    ends: Ints  # of each in `data`
    bounds: Ints | None  # where each begins in the file and the last ends, if that is of any use


def join(records: Sequence[bytes]) -> tuple[bytes, Ints]:
    """Returns records end to end, and where each ends."""
    return b"".join(records), np.cumsum(list(map(len, records)))


class ExampleTable(base.Table):
    """A file of Examples, whose features are its columns. A subclass yields the records.

    Attributes:
        int64_encoding: What a block's encoding has before the name of an int64 feature.
        block_size: Records that begin within so many bytes are read together.
    """

    has_schema = False
    int64_encoding: str
    block_size = 1

    def __init__(self, path: str, first: list[bytes], dtype: str | None) -> None:
        self.path, self._first, self._dtype = path, first, dtype
        try:
            parsed = [features(record, number) for number, record in enumerate(first)]
            if parsed and parsed[0] == {}:
                raise BadExample("has no features", 0)
            self._sampled = [each or {} for each in parsed]
            leading = self._sampled[0] if first else {}
            self._wire_kinds = {name: contents_of(feature)[0] for name, feature in leading.items()}
            self._strings = {
                name: self._strings_of(name)
                for name, kind in self._wire_kinds.items()
                if kind == "bytes"
            }
        except BadExample as error:
            raise error.in_file(path) from error
        self.kinds = {n: k if k == "float" else base.IDS for n, k in self._wire_kinds.items()}
        self.kinds |= {n: base.TEXT for n, v in self._strings.items() if _is_text(b"".join(v))}
        if first and not self.kinds:  # records that are no Examples are bare text
            self.kinds = {USUAL: base.TEXT}
        self.lists = [name for name, kind in self.kinds.items() if kind != base.TEXT]

    def _strings_of(self, name: str) -> list[bytes]:
        return [v for kind, values in self._first_values(name) if kind == "bytes" for v in values]

    def _first_values(self, name: str) -> list[tuple[str, list[Any]]]:
        """Returns a feature's contents in each of the first records. An absent one is empty."""
        return [contents_of(each.get(name, b""), n) for n, each in enumerate(self._sampled)]

    def stored_records(self) -> Iterator[StoredRecords]:
        raise NotImplementedError

    def runs(self, names: Sequence[str], stream: int) -> Iterator[ListsByColumn]:
        chosen, latecomers = list(map(self._feature, names)), _Latecomers(self._first[0])
        for before, data, record_ends, bounds in self.stored_records():
            run = latecomers.find(data, record_ends)
            for feature in chosen:
                try:
                    values, ends = feature.decode(data, record_ends, len(data))
                except BadExample as error:
                    raise error.in_file(self.path, before) from error
                # A stream's chunks are kept, and must not hold on to the decoder's larger buffer.
                lists = Lists.of(values.copy() if bounds is None else values, ends)
                if bounds is not None:
                    edges = run_starts(bounds[:-1] // self.block_size)
                    firsts, places = np.r_[0, ends][edges[:-1]], bounds[edges]
                    blocks = np.c_[firsts, places[:-1], np.diff(places)]
                    encoding = feature.encoding(self.int64_encoding)
                    lists = lists._replace(blocks=blocks, encoding=encoding)
                run[feature.name] = lists
            yield run

    def sample(self, name: str) -> Lists | None:
        """A record may lack the feature, or hold a number too wide for an id."""
        try:
            found = self._first_values(name)
            if any(kind == "bytes" for kind, _ in found):
                data, ends = join(self._first)
                return Lists.of(*self._feature(name).decode(data, ends, len(data)))
            return _as_lists([values for _, values in found])
        except ValueError:
            return None

    def _feature(self, name: str) -> TokenFeature:
        is_float = self._wire_kinds.get(name) == "float"
        return TokenFeature(name, _FLOAT) if is_float else self.feature_of_ids(name)

    def feature_of_ids(self, key: str | None) -> TokenFeature:
        """Takes `key`, else the usual name, else the only feature that can hold ids."""
        kinds, dtype, path = self._wire_kinds, self._dtype, self.path
        numeric = [name for name, kind in kinds.items() if kind == "int64"]
        binary = [name for name in self._strings if self.kinds[name] == base.IDS]
        likely = numeric or binary
        is_only = USUAL not in kinds and len(likely) == 1
        usual = "input_ids" if "input_ids" in likely and USUAL not in likely else USUAL
        name = key or (likely[0] if is_only else usual)
        if name in numeric:
            return TokenFeature(name)
        if name in binary or (name in self._strings and dtype and np.dtype(dtype).itemsize == 1):
            if any(map(_is_tensor, self._strings[name][:1])):
                raise DataError(
                    f"{path} keeps serialized tensors in {name!r}, which are not read. Write the "
                    "ids as an int64 feature, or as their bare bytes."
                )
            if not dtype:
                raise DataError(
                    f"{path} keeps {name!r} as bytes, so the type of its tokens is unknown. Give "
                    "dtype, such as 'uint16' or 'int32'. If it is text in another encoding, "
                    "tokenize it with `jaxlm-data prepare --encoding`."
                )
            return TokenFeature(name, dtype)
        others = numeric + binary
        if name in self._strings or not (others or "float" in kinds.values()):
            other = f", or name a feature of ids with key= ({', '.join(others)})" if others else ""
            raise DataError(
                f"{path} holds raw text, not token ids. Tokenize it with `jaxlm-data prepare`"
                f"{other}."
            )
        raise DataError(f"{path} has no feature of ids {name!r}. Name one of {kinds} with key=.")


class _Latecomers:
    """Finds the features that have no values in a file's first record, but do in a later one.

    Records have no schema, and parsing each in Python would be slow. So the core hashes the names
    in each record, and only a record with a new hash is parsed.
    """

    def __init__(self, first: bytes) -> None:
        self._names = set(_numbers_in(first))
        self._signatures: set[int] = set()

    def find(self, records: Buffer, record_ends: Ints) -> ListsByColumn:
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
                new |= _numbers_in(bytes(part)).keys() - self._names
        self._names |= new
        found = [_numbers_in(bytes(part)) for part in parts] if new else []
        return {name: _as_lists([each.get(name, ()) for each in found]) for name in sorted(new)}


def _numbers_in(record: bytes) -> dict[str, Sequence[float]]:
    """Returns a record's lists of numbers that are not empty. Bytes count if their name says so."""
    found: dict[str, Sequence[float]] = {}
    with contextlib.suppress(BadExample):  # it matters only in features that are read
        for name, feature in (features(record) or {}).items():
            kind, values = contents_of(feature)
            if kind != "bytes":
                found[name] = values
            elif describes_tokens(name) and not _is_text(data := b"".join(values)):
                found[name] = data
    return {name: values for name, values in found.items() if values}


def _as_lists(lists: Sequence[Sequence[float]]) -> Lists:
    return Lists.of(np.array([*itertools.chain(*lists)]), np.cumsum(list(map(len, lists))))


def _is_text(data: bytes) -> bool:
    """Real text may have a stray control character, where ids have many."""
    return foreign.is_utf8(data) and len(foreign.CONTROLS.findall(data)) <= len(data) // 64


def _is_tensor(data: bytes) -> bool:
    """Whether bytes are what `tf.io.serialize_tensor` gives: a type, a shape and the content."""
    return [number for number, _ in wire_fields(data)] == [1, 2, 4]
