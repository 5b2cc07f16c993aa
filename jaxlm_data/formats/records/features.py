"""Which feature of a file's `tf.train.Example` records holds the tokens, and their values."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data import core
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.formats.base import Buffer, OpenOptions
from jaxlm_data.formats.meanings import Lists, Run, says_more
from jaxlm_data.formats.records import example
from jaxlm_data.formats.tables import base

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
            return example.decode(records, record_ends, self.name, most)
        data, width, parts = memoryview(records), np.dtype(self.dtype).itemsize, []  # type: ignore[arg-type]
        kind = "float" if self.dtype == _FLOAT else "bytes"
        for number, (start, stop) in enumerate(itertools.pairwise([0, *record_ends.tolist()])):
            feature = example.features(bytes(data[start:stop]), number).get(self.name)
            if feature is None or (feature.kind != kind and feature.wire):
                raise example.BadExample(f"has no {kind} feature {self.name!r}", number)
            parts.append(b"".join(value for _, value in core.wire_fields(feature.wire) or ()))
            if len(parts[-1]) % width:
                fault = f"has {len(parts[-1])} bytes, no whole number of {np.dtype(self.dtype)} ids"
                raise example.BadExample(f"{fault}, so dtype may be wrong", number)
        ends = np.cumsum([len(part) // width for part in parts])
        return np.frombuffer(b"".join(parts), self.dtype), ends


def _sampled(path: str, records: list[bytes]) -> tuple[dict[str, str], dict[str, list[bytes]]]:
    """Returns the kind of each feature of the first record, and the values of those of bytes."""
    try:
        examples = [example.features(record, i) for i, record in enumerate(records)]
    except example.BadExample as error:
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
    found = [example.features(record).get(name) for record in records]
    try:
        if any(each and each.kind == "bytes" for each in found):
            joined, ends = b"".join(records), np.cumsum(list(map(len, records)))
            return Lists.of(*named(path, records, name, dtype).decode(joined, ends, len(joined)))
        pairs = zip(records, found, strict=True)
        values = [example.numbers(record, name, each) if each else [] for record, each in pairs]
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
    with contextlib.suppress(example.BadExample):  # it matters only in features that are read
        for name, feature in example.features(record).items():
            if feature.kind != "bytes":
                found[name] = example.numbers(record, name, feature)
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
