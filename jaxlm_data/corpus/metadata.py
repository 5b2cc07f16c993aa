"""Per-document metadata: the fields that `prepare` and `tokenize` kept with `keep=`.

A field is stored as JSON beside each shard, and may hold any mix of numbers, strings, lists,
objects and nulls. Parsing that at every start would be slow, so each field is packed once into flat
arrays that the cache can map, and that give every value back exactly.
"""

from __future__ import annotations

import itertools
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Ints
from jaxlm_data.checks import INT32_MAX, INT32_MIN
from jaxlm_data.corpus.absent import NeedsMissingShard
from jaxlm_data.corpus.store import MemoryStore
from jaxlm_data.corpus.views import Opened
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError, adding_remedy
from jaxlm_data.formats import manifest, metadata
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.files import file_at, require_file

# Lists, objects and integers beyond int64 are kept as JSON.
_MISSING, _BOOL, _INT, _FLOAT, _TEXT, _JSON = range(6)
_KINDS = {type(None): _MISSING, bool: _BOOL, int: _INT, float: _FLOAT, str: _TEXT}
_KINDS |= {list: _JSON, dict: _JSON}
_EXACT, _EXACT_32 = 2**53, 2**24  # float64 and float32 hold every integer up to these
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class _MetadataFile(NamedTuple):
    """What a manifest says of a shard's metadata file."""

    names: list[str]
    checksum: str


class Metadata:
    """The fields of an opened corpus. One that only some folders have is missing in the rest."""

    def __init__(self, opened: Opened) -> None:
        self._opened, self._loaded = opened, dict[tuple[str, str], Values]()
        store = opened.store
        self._memory = store.metadata if isinstance(store, MemoryStore) else {}
        everywhere = {
            f"{folder}/{name}": _MetadataFile(listed["metadata"], entry["sha256"])
            for folder, listed in store.manifests.items()
            if "metadata" in listed
            for name, entry in manifest.entries(listed).items()
        }
        self._files = [everywhere.get(shard.path + metadata.SUFFIX) for shard in store.shards]
        stored = (name for file in self._files if file for name in file.names)
        self.names = tuple(dict.fromkeys([*self._memory, *stored]))

    def identity(self) -> str:
        """A hash of all the metadata, by which a job that copies it is named."""
        return digest([self._memory, self._files])

    def values(self, name: str) -> Values:
        if name not in self.names:
            known = f"It has {list(self.names)}" if self.names else "It has none"
            raise ValueError(
                f"This corpus has no metadata {name!r}. {known}. To store a field of the records, "
                f"prepare them with keep=[{name!r}]."
            )
        return self._load(name)

    def scalars(self, name: str) -> Values:
        """As `values`, but if each list in the field has one number, it stands for that number.

        A `tf.train.Example` stores every number so.
        """
        values = self.values(name)
        return self._load(name, _unwrap) if values.has_wrapped_numbers else values

    def numbers(self, name: str) -> Values:
        """As `scalars`, but text stands for the number or boolean that it spells, if any.

        A CSV file has only text.
        """
        return self._load(name, as_number) if self.values(name).has_text else self.scalars(name)

    def _load(self, name: str, convert: Callable[[Value], Value] | None = None) -> Values:
        form = convert.__name__ if convert else "as stored"
        if (name, form) not in self._loaded:
            opened, bare = self._opened, Metadata(self._opened)

            def build() -> cache.Pieces:
                batches = bare._read(name)
                return _pack(([*map(convert, each)] for each in batches) if convert else batches)

            key = opened.cache_key("metadata", name=name, files=digest(self._files), form=form)
            optional = not opened.store.listing  # see `Opened.bounds`
            arrays = cache.cached(key, build, opened.store.cache, optional=optional)
            self._loaded[name, form] = Values(arrays)
        return self._loaded[name, form]

    def _read(self, name: str) -> Iterator[list[Value]]:
        if name in self._memory:
            yield self._memory[name]
            return
        store, total = self._opened.store, 0
        for shard, listed in zip(store.shards, self._files, strict=True):
            if shard.documents is None:
                raise DataError(
                    f"{shard.path} stores no documents, so the metadata of the other files cannot "
                    "be lined up with it. Open it as a corpus of its own, or convert it first."
                )
            if listed is None or name not in listed.names or shard.path in store.lost:
                total += (count := store.count_documents(shard))
                yield [None] * count
                continue
            total += shard.documents
            path, count = shard.path + metadata.SUFFIX, 0
            why = f"{posixpath.dirname(path)}/{manifest.NAME} lists it. Restore it."
            if shard.path in store.missing and not file_at(store.systems(path), path):
                raise NeedsMissingShard(shard.path, f"values of {name!r}")
            file = store.files.get(shard.path)
            with adding_remedy(file.last_resort if file else ""):
                file = require_file(store.systems(path), path, why)
                for values in metadata.read(file, name, listed.checksum):
                    count += len(values)
                    yield values
            if count != shard.documents:
                fault = f"it has {count} values of {name!r} for {shard.documents} documents"
                raise metadata.damage_error(path, fault)
        # The last document has no value if it ends in a shard that was not opened.
        yield [None] * (self._opened.count - total)


class Values:
    """One field of every document, in the arrays that `_pack` gives, read by document id.

    Attributes:
        column_dtype: Its type in a batch: float32 if any document has a float, and else int32.
        has_wrapped_numbers: It has lists, each of one number, and no objects.
        has_text: Some of its values are strings.
    """

    def __init__(self, arrays: cache.Arrays) -> None:
        self._arrays = arrays
        *dtypes, self.has_wrapped_numbers, self.has_text = cache.json_in(arrays["facts"])
        self._dtype, self.column_dtype = map(np.dtype, dtypes)

    def exact(self, ids: Ints) -> Array:
        """Returns Python objects, each just as it was stored."""
        kinds, numbers = self._arrays["kinds"][ids], self._arrays["numbers"][ids]
        values = np.full(len(ids), None, object)
        values[kinds == _BOOL] = numbers[kinds == _BOOL].astype(bool)
        values[kinds == _INT] = numbers[kinds == _INT]
        values[kinds == _FLOAT] = numbers[kinds == _FLOAT].view(np.float64)
        values[kinds == _TEXT] = np.array(self._texts(ids[kinds == _TEXT]), object)
        parsed = map(json.loads, self._texts(ids[kinds == _JSON]))
        values[kinds == _JSON] = np.fromiter(parsed, object)  # `array` would go into the lists
        return values

    def _texts(self, ids: Ints) -> list[str]:
        text, ends = self._arrays["text"], self._arrays["ends"]
        spans = zip(ends[ids].tolist(), ends[ids + 1].tolist(), strict=True)
        return [str(text[start:stop].data, "utf-8", "surrogatepass") for start, stop in spans]

    def typed(self, ids: Ints) -> Array:
        """Returns the plainest array that changes no value. All views get the same type."""
        if self._dtype.hasobject:
            return self.exact(ids)
        if self._dtype == np.float64:
            return self.floats(ids)
        return self._arrays["numbers"][ids].astype(self._dtype, copy=False)

    def floats(self, ids: Ints) -> Array:
        """Returns numbers and booleans as float64, and NaN for all else."""
        kinds, numbers = self._arrays["kinds"][ids], self._arrays["numbers"][ids]
        floats = np.where(kinds == _FLOAT, numbers.view(np.float64), numbers)
        floats[(kinds == _MISSING) | (kinds >= _TEXT)] = np.nan
        return floats

    def column(self, ids: Ints) -> Array:
        """Returns values that `fit_a_column`, as a batch has them."""
        return self.floats(ids).astype(self.column_dtype)

    def fit_a_column(self, ids: Ints) -> Array:
        """Whether each is a finite number that `column_dtype` holds. Only a float may round."""
        floats = self.floats(ids)
        if self.column_dtype == np.int32:
            return (floats >= INT32_MIN) & (floats <= INT32_MAX)
        is_float = self._arrays["kinds"][ids] == _FLOAT
        return np.abs(floats) <= np.where(is_float, float(np.finfo(np.float32).max), _EXACT_32)


def _pack(batches: Iterable[list[Value]]) -> cache.Pieces:
    """Yields each value's kind, its number or its float's bits, and where its text ends. Last come
    the types of the whole field, so that reading a few values need not look at the others."""
    at, present, has_large, are_wrapped = 0, set[int](), False, set[bool]()
    yield "ends", np.zeros(1, np.int64)
    for batch in itertools.chain([[]], batches):
        values = np.fromiter(batch, object, len(batch))
        kinds = np.fromiter(map(_KINDS.__getitem__, map(type, batch)), np.uint8, len(batch))
        are_wrapped.update(_unwrap(value) is not value for value in values[kinds == _JSON])
        integers = np.flatnonzero(kinds == _INT)
        kinds[integers[(values[integers] < -(2**63)) | (values[integers] >= 2**63)]] = _JSON
        numbers, sizes = np.zeros((2, len(batch)), np.int64)
        is_whole, is_text = (kinds == _BOOL) | (kinds == _INT), kinds >= _TEXT
        numbers[is_whole] = values[is_whole]
        present.update(np.flatnonzero(np.bincount(kinds)).tolist())
        has_large |= bool(((numbers < -_EXACT) | (numbers > _EXACT)).any())
        numbers.view(np.float64)[kinds == _FLOAT] = values[kinds == _FLOAT]
        texts = [
            (value if type(value) is str else json.dumps(value)).encode(errors="surrogatepass")
            for value in values[is_text]
        ]
        sizes[is_text] = list(map(len, texts))
        yield "kinds", kinds
        yield "numbers", numbers
        yield "ends", at + sizes.cumsum()
        yield "text", np.frombuffer(b"".join(texts), np.uint8)
        at += int(sizes.sum())
    if present in ({_INT}, {_BOOL}):
        dtype = "int64" if _INT in present else "bool"
    else:
        dtype = "float64" if present <= {_MISSING, _INT, _FLOAT} and not has_large else "object"
    column_dtype = "float32" if _FLOAT in present else "int32"
    yield "facts", cache.json_piece([dtype, column_dtype, are_wrapped == {True}, _TEXT in present])


def _unwrap(value: Value) -> Value:
    if isinstance(value, list) and len(value) == 1 and type(value[0]) in (int, float):
        return value[0]
    return value


def as_number(value: Value) -> Value:
    """Returns the number or boolean that a value spells or wraps, or else the value."""
    if not isinstance(value, str):
        return _unwrap(value)
    word = value.strip().lower()
    number = word == "true" if word in ("true", "false") else parse_number(word)
    return value if number is None else number


def parse_number(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text):
        return None
    return float(text) if set(text) & set(".eE") else int(text)
