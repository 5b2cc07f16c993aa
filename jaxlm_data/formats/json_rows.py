"""Ready-made rows as JSON Lines: those that `write` exports, and mead's.

A file is parsed once, into int32 arrays in the cache, and read from there.
"""

import codecs
import posixpath
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Array, Batch
from jaxlm_data.checks import as_int32
from jaxlm_data.errors import DataError, NotACorpus
from jaxlm_data.formats import foreign, manifest, meanings
from jaxlm_data.formats.base import LIBRARY, Files, Format, OpenOptions, Shard, StoredArray
from jaxlm_data.formats.registry import register_format
from jaxlm_data.io.checksums import check_whole, checked_chunks
from jaxlm_data.io.files import File, System, file_at
from jaxlm_data.io.text import parse_json, split_lines
from jaxlm_data.lazy import bare_copy
from jaxlm_data.log import progress

NAME = "json_rows"
_SUFFIXES = (".jsonl", ".json", ".ndjson")
_METADATA = re.compile(r"\..*|(manifest|labels|vocab|(data_params|tokenizer)\w*)\.json")
_BEGINS_WITH_A_ROW = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{( *("[^"]*": *-?\d+, *)*"[^"]*": *[\[ ]*\[ *-?\d'
    rb'|[^\n]*"((tokens|x)": *\[ *\d|x_str": *\[))'
)
_USUAL = ("input_ids", "tokens", "token_ids")
_READ, _LONGEST = 1 << 22, 1 << 26  # bytes at a time, and in a line
_DOCUMENTS = "If its lines are documents, give it to `jaxlm-data prepare`."


class _Wanted(NamedTuple):
    """What to take from each line."""

    keys: Sequence[str]  # none stands for all
    tokens: str  # the key that others may describe
    beside: dict[str, str]  # the meanings of other keys that describe the tokens
    passed: Sequence[str]  # keys that are ignored, or that the first line shows to be harmless
    sha256: str | None = None  # of the file, if a manifest lists it


@register_format
class JsonRows(Format):
    """It has no `pattern`, since JSON beside other files of tokens is their metadata."""

    name, holds_rows = NAME, True
    version = 4

    def __init__(self) -> None:
        self._loaded: weakref.WeakKeyDictionary[File, dict[str, cache.Arrays]]
        self._loaded = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        return JsonRows, ()

    def claims(self, file: File, options: OpenOptions) -> bool:
        if not file.path.lower().endswith(_SUFFIXES) or options.dtype:
            return False
        if options.rows:
            return not file.head(4).startswith(b"\x89HDF")
        return not file.size or _has_rows(file)

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        if not options.rows:
            raise NotACorpus(
                f"{file.path} holds rows, not a corpus. Read it with Samples. {_DOCUMENTS}"
            )
        main = next((k for k in _USUAL if k in options.datasets), min(options.datasets, default=""))
        sha256 = options.manifest_entries.get(file.path, {}).get("sha256")
        try:
            wanted = _choose_keys(file, main, options)._replace(sha256=sha256)
            columns = _load_columns(file, wanted, options.cache)
        except DataError:
            if sha256:  # damage is the likelier cause, and has another remedy
                check_whole(file, sha256)
            raise
        notes = {"cache": options.cache, "wanted": wanted}
        arrays = {
            name: StoredArray(file.path, "<i4", v.shape, encoding=LIBRARY, name=name, notes=notes)
            for name, v in columns.items()
        }
        places = {name: [name, None] for name in arrays}
        facts = {"kind": "jsonl", "rows": places, "described": main, "beside": wanted.beside}
        return Shard(file.path, arrays, notes=facts, ours=_is_ours(file))

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        file, wanted = files[array.path], _Wanted(*array.notes["wanted"])
        loaded, keys = self._loaded.setdefault(file, {}), repr(wanted)
        if keys not in loaded:
            loaded[keys] = _load_columns(file, wanted, array.notes["cache"])
        values = loaded[keys][array.name].reshape(-1)
        return [values[start:stop] for start, stop in ranges]


def select(system: System, paths: Sequence[str]) -> list[str]:
    """Returns a folder's JSON files but for metadata, if any of them begins with a row."""
    named = [path for path in paths if path.lower().endswith(_SUFFIXES)]
    named = [path for path in named if not _METADATA.fullmatch(posixpath.basename(path))]
    files = filter(None, (file_at(system, path) for path in sorted(named)[:8]))
    return named if any(map(_has_rows, files)) else []


def _has_rows(file: File) -> bool:
    return bool(_BEGINS_WITH_A_ROW.match(file.head(foreign.HEAD)))


def _is_ours(file: File) -> bool:
    return bool(manifest.SHARD.fullmatch(file.path))


def _choose_keys(file: File, tokens: str, options: OpenOptions) -> _Wanted:
    """Without `columns`, every key is given in the rows, so none is passed over."""
    keys, ignore = list(options.datasets), list(options.ignore)
    if not keys:
        return _Wanted(keys, tokens, {}, ignore)
    for number, line in _read_lines(file):
        place = f"{file.path}:{number}"
        record = _parse_record(place, line, keys)
        lists = {name: each for name in record if (each := meanings.lists_of(name, record[name]))}
        if tokens not in lists or _is_ours(file):
            return _Wanted(keys, tokens, {}, [*ignore, *record])
        usual = next((name for name in _USUAL if name in lists), None)
        words = meanings.related_columns(tokens, lists, [*keys, *ignore], usual)
        known = meanings.find_meanings(place, lists[tokens], {n: lists[n] for n in words}, words)
        shown = [name for name, value in record.items() if value not in (None, [])]
        return _Wanted(keys, tokens, known, [*ignore, *shown])
    return _Wanted(keys, tokens, {}, ignore)


def _load_columns(file: File, wanted: _Wanted, folder: cache.Folder) -> cache.Arrays:
    """Returns an array for each column, with a row an entry."""
    keys = wanted.keys
    if not file.size:  # as mead's last file may be
        return _without_rows(keys)
    description = {"kind": "json-rows", "file": file.content_key(), "wanted": wanted}
    bare = bare_copy(file)  # `JsonRows` keeps the columns for as long as `file` lives
    arrays = cache.cached(description, lambda: _parse_file(bare, wanted), folder)
    shapes = cache.json_in(arrays["shapes"])
    columns = {name: arrays[str(i)].reshape(*shapes[name]) for i, name in enumerate(shapes)}
    return columns or _without_rows(keys)


def _without_rows(keys: Sequence[str]) -> cache.Arrays:
    return dict.fromkeys(keys or ["tokens"], np.empty((0, 1), np.int32))


def _parse_file(file: File, wanted: _Wanted) -> cache.Pieces:
    shapes: dict[str, tuple[int, ...]] = {}
    count, may_be_meads = 0, not wanted.keys and not _is_ours(file)
    for number, line in _read_lines(file, wanted.sha256):
        place = f"{file.path}:{number}"
        row = _parse_row(place, line, wanted)
        if may_be_meads and "x" in row and row.keys() <= {"x", "y"}:
            row = _from_mead(row)
        found = {name: values.shape for name, values in row.items()}
        shapes = shapes or found
        if found != shapes:
            raise DataError(
                f"{place}: all rows must have the same columns and shapes, but this has {found} "
                f"and the first has {shapes}. {_DOCUMENTS}"
            )
        yield from ((str(i), row[name]) for i, name in enumerate(shapes))
        count += 1
    whole = {name: [count, *shape] for name, shape in shapes.items()}
    yield "shapes", cache.json_piece(whole)


def _read_lines(file: File, sha256: str | None = None) -> Iterator[tuple[int, bytes]]:
    """Yields the lines that are not blank, with their numbers."""
    head = file.head(foreign.HEAD)
    if (kind := foreign.kind_of(head)) not in (None, foreign.TEXT):
        foreign.refuse_as_tokens(file)
    if kind is None and b"\0" in head:
        raise DataError(f"{file.path} is binary or UTF-16, but rows must be UTF-8. Resave it.")
    label = f"Parsing {posixpath.basename(file.path)}"
    with progress(label, file.size, "byte", leave=False) as bar:
        for number, line in split_lines(checked_chunks(file, sha256, _READ), file.path, _LONGEST):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, line
            bar.update(len(line))


def _parse_record(place: str, line: bytes, keys: Sequence[str]) -> dict[str, Any]:
    record = parse_json(line, place, "Write it as JSON Lines, with one whole object a line.", dict)
    if missing := [key for key in keys if key not in record]:
        raise DataError(f"{place} has no {missing[0]!r}. Choose columns= from {list(record)[:20]}.")
    return record


def _parse_row(place: str, line: bytes, wanted: _Wanted) -> Batch:
    record = _parse_record(place, line, wanted.keys)
    new = [name for name in record if name not in wanted.passed]
    names = wanted.keys or [name for name in new if not _is_spelling(name, record[name])]
    if not names:
        raise DataError(
            f"{place} has no ids, only {list(record)[:20]}. Write the rows again with their ids "
            "among the fields: tokens, or mead's x and y."
        )
    row = {}
    for name in names:
        try:
            row[name] = as_int32(name, record[name])
        except (ValueError, TypeError) as error:
            raise DataError(
                f"{place}: {name!r} must be an array of int32, but is {record[name]!r:.40}. Write "
                "it as integers, or name only the keys to read, as in "
                f"columns={{'tokens': 'input_ids'}}. {_DOCUMENTS}"
            ) from error
    if wanted.keys and new:
        _refuse_late(place, record, wanted.tokens, [n for n in new if n not in wanted.beside])
    for name in wanted.beside:
        lists = meanings.lists_of(name, record.get(name))
        width = max(each.size for each in row.values())
        try:
            if lists is None:
                raise meanings.BadColumn(name, "must be in every record, or in none")
            row[name] = as_int32(name, meanings.whole_numbers(name, lists))
        except ValueError as error:
            raise DataError(f"{place}: {error}") from error
        if wanted.beside[name] == meanings.LENGTHS:  # of which rows have different numbers
            row[name] = np.pad(row[name], (0, max(0, width - lists.size)))
    return row


def _refuse_late(place: str, record: dict[str, Any], tokens: str, new: list[str]) -> None:
    run = {n: each for n in new if record[n] and (each := meanings.lists_of(n, record[n]))}
    if run and (ids := meanings.lists_of(tokens, record[tokens])):
        words = meanings.related_columns(
            tokens, run, (), next((n for n in _USUAL if n in record), None)
        )
        late = meanings.find_significant(tokens, run | {tokens: ids}, words)
        meanings.refuse_late(place, {name: words[name] for name in late})


def _is_spelling(name: str, value: object) -> bool:
    """Whether it is the tokens' strings, which are there for people."""
    first = value[0] if isinstance(value, list) and value else value
    return name.endswith("_str") and isinstance(first, str)


def _from_mead(row: Batch) -> Batch:
    """mead scores the slots where `y` is not 0, which is its padding."""
    if "y" not in row:
        return {"tokens": row["x"], "mask": np.ones_like(row["x"])}
    return {"tokens": row["x"], "targets": row["y"], "mask": (row["y"] != 0).astype(np.int32)}
