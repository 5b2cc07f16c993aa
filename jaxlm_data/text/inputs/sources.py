"""From what a user gives as input to a `Reader` of its records, and the reader of files.

Paths, a data set, dicts and plain strings are all iterable, and one is easily passed for another.
Each such mistake is refused here, with the call that was meant.
"""

import dataclasses
import glob
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.errors import DataError, spell
from jaxlm_data.io import compression
from jaxlm_data.io.files import LOCAL
from jaxlm_data.io.finding import PathLike, Paths, make_absolute
from jaxlm_data.text.inputs import (
    conll,
    containers,
    csv_records,
    discover,
    json_records,
    memory,
    plain,
    tagging,
)
from jaxlm_data.text.inputs.base import LONGEST, Piece, Records
from jaxlm_data.text.inputs.records import Reader, ReadOptions
from jaxlm_data.urls import public_name, redact

if TYPE_CHECKING:
    from datasets import Dataset

Inputs = Paths | Iterable[Mapping[str, object]]  # a `datasets.Dataset` is such an iterable


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What the task needs, which settles the format of a file whose suffix leaves it open."""

    tags: bool  # it is the task "tags"
    has_fields: bool  # the user has named some
    annotations: str | os.PathLike[str] | None
    takes_text: bool = False  # a file of plain text will do too


def open_reader(inputs: Inputs, reading: ReadOptions, wanted: Wanted) -> Reader:
    """Takes paths, a `datasets.Dataset` or dicts. Use the reader in a `with`, or close it."""
    if isinstance(inputs, str | os.PathLike):
        return _file_reader([inputs], reading, wanted)
    _refuse_other_containers("inputs", inputs, "paths, a datasets.Dataset or an iterable of dicts")
    if _is_dataset(inputs):
        _refuse_options_of_files(reading, wanted)
        return memory.DatasetReader(inputs, reading)
    rest = iter(_without_added_nulls(inputs, reading))
    first: list[object] = list(itertools.islice(rest, 1))
    items = itertools.chain(first, rest)
    if first and isinstance(first[0], Mapping):
        _refuse_options_of_files(reading, wanted)
        return memory.SpoolReader(items, reading)
    return _file_reader(list(map(_require_path, items)), reading, wanted)


def memory_reader(records: Iterable[str | Mapping[str, object]], reading: ReadOptions) -> Reader:
    """Takes strings, dicts or a `datasets.Dataset`, to be read in this process without files."""
    if isinstance(records, str | os.PathLike):
        shown = redact(os.fspath(records))
        raise TypeError(
            f"records must be a list of strings or dicts, but is {shown!r:.60}. For one text, "
            "pass [text]. For files, call jd.prepare(paths, out, tokenizer)."
        )
    _refuse_other_containers("records", records, "strings, dicts or a datasets.Dataset")
    if not _is_dataset(records):
        return memory.ListReader(_without_added_nulls(records, reading), reading)
    reader = memory.DatasetReader(records, reading)
    reader.writes_files = False
    return reader


def _is_dataset(value: object) -> TypeGuard["Dataset"]:
    datasets = sys.modules.get("datasets")  # whoever has one has imported it
    return isinstance(value, getattr(datasets, "Dataset", ()))


def _without_added_nulls(records: Iterable[Any], reading: ReadOptions) -> Iterable[Any]:
    """Drops the nulls that a streamed data set, like any table, adds for other rows' keys."""
    is_streamed = isinstance(records, getattr(sys.modules.get("datasets"), "IterableDataset", ()))
    if is_streamed and (features := getattr(records, "features", None)):
        return map(
            containers.row_decoder(features.arrow_schema, reading, parses_json=False), records
        )
    return records


def _refuse_other_containers(name: str, value: object, rule: str) -> None:
    """Refuses what is not iterable, or would give its keys or its columns in place of records."""
    kind = type(value).__name__
    if isinstance(value, Corpus):
        remedy = "It is tokenized already. To store it, call jd.write(corpus, folder)."
    elif kind in ("DatasetDict", "IterableDatasetDict") and isinstance(value, Mapping):
        split = "train" if "train" in value else next(iter(value), "train")
        remedy = f"Pick one of its splits {list(value)}, as in {name}[{split!r}]."
    elif isinstance(value, Mapping):
        remedy = "For one record, pass [record]. For columns, pass a list with a dict for each row."
    elif kind == "DataFrame":
        method = "to_dicts()" if hasattr(value, "to_dicts") else "to_dict('records')"
        remedy = f"Pass {name}.{method}."
    elif kind in ("Table", "RecordBatch"):
        remedy = f"Pass {name}.to_pylist()."
    elif isinstance(value, bytes) or not (isinstance(value, Iterable) or hasattr(value, "__len__")):
        remedy = "Pass one of those."
    else:
        return
    raise TypeError(f"{name} must be {rule}, not a {kind}. {remedy}")


def _refuse_options_of_files(reading: ReadOptions, wanted: Wanted) -> None:
    for option, value in [("format", reading.format), ("annotations", wanted.annotations)]:
        if value is not None:
            raise ValueError(
                f"{spell(option)} is for files, but the input is records. Leave it out."
            )


def _require_path(item: object) -> PathLike:
    if not isinstance(item, str | os.PathLike):
        raise TypeError(
            f"inputs must be all paths or all dicts, but one is {item!r:.60}. For lists of ids, "
            "call jd.Corpus.from_documents(ids). Put a chat in a dict, as {'messages': chat}."
        )
    return item


def _find(paths: list[PathLike], format: str | None, ignore: Sequence[str]) -> list[Piece]:
    """As `discover.find`, but says what to call if the paths are the texts themselves."""
    try:
        return discover.find(paths, format, ignore)
    except ValueError:
        for path in paths:
            if isinstance(path, str) and _is_prose(path):
                raise DataError(
                    f"{path!r:.80} does not exist. Give a file, a folder or a glob. To tokenize "
                    "strings in Python, call jd.tokenize(texts, tokenizer)."
                ) from None
        raise


def _is_prose(name: str) -> bool:
    if re.match(r"[~.]*/|\w+://", name) or not re.search(r"\s|^[^./*]*$", name):
        return False
    if len(name) > 1024 or "\0" in name:  # which `glob` cannot take
        return True
    return not (os.path.lexists(name) or glob.glob(name, recursive=True))


def _file_reader(paths: list[PathLike], reading: ReadOptions, wanted: Wanted) -> Reader:
    if wanted.annotations is not None:
        if "://" in (url := os.fspath(wanted.annotations)):
            raise DataError(
                f"{public_name(url)} is a URL, but annotations must be local. Download it."
            )
        files = _find(paths, reading.format or "text", reading.ignore)
        mead = tagging.Mead(os.path.dirname(files[0].path), make_absolute(wanted.annotations)[0])
        return FileReader([f for f in files if not f.path.endswith(".vocab")], reading, mead)
    files = _find(paths, reading.format, reading.ignore)
    files = [dataclasses.replace(f, format=_format_of(f, reading, wanted)) for f in files]
    texts = [file for file in files if file.format == "text"]
    takes_text = wanted.takes_text or list(reading.fields or ()) == ["text"]
    if texts and wanted.has_fields and not takes_text:
        raise ValueError(
            f"{texts[0].path} is read as plain text, which has no {spell('field')}. If it is "
            f"JSON Lines, give {spell('format', 'jsonl')}."
        )
    if texts and reading.documents == "file":  # refuse a long one before hours go to the others
        largest = max(texts, key=lambda file: file.size)
        if largest.size > LONGEST or re.search(f"({compression.SUFFIXES})$", largest.path):
            plain.whole_file(largest, reading.encoding)
    return FileReader(files, reading, None)


def _format_of(file: Piece, reading: ReadOptions, wanted: Wanted) -> str:
    """Settles what a suffix leaves open."""
    format = file.format
    if format == "text" and not reading.format:
        if wanted.has_fields and not discover.format_by_name(file.path):
            format = "jsonl"
        elif wanted.tags:
            format = "conll"
        elif wanted.has_fields and discover.has_suffix(file.path, "tsv"):
            format = "tsv"
    return json_records.format_of(file, reading.encoding) if format in ("json", "jsonl") else format


class FileReader(Reader):
    """Reads files, which must stay as they are now."""

    def __init__(
        self, files: Sequence[Piece], options: ReadOptions, mead: tagging.Mead | None
    ) -> None:
        self.mead = mead
        paths = [*(file.path for file in files), *(mead.files(files) if mead else ())]
        self._stamps = {path: LOCAL.stamp(path) or (0, None) for path in paths}
        for file in files:  # it may have changed since it was found
            self._stamps[file.path] = file.size, self._stamps[file.path][1]
        identity = [(path, *stamp) for path, stamp in self._stamps.items()]
        super().__init__(files, options, identity, list(self._stamps))

    def _check_unchanged(self, piece: Piece) -> None:
        for path in [piece.path, *(self.mead.files([piece]) if self.mead else ())]:
            if LOCAL.stamp(path) != self._stamps.get(path):
                raise DataError(
                    f"{path} changed while it was being tokenized. Wait until it is whole, and run "
                    f"the command again with {spell('overwrite', True)}."
                )

    def cut(self, size: int) -> list[Piece]:
        pieces = []
        for file in self.files:
            if self.mead or file.size <= size:
                pieces.append(file)
            else:
                pieces += _FORMATS[file.format].cut(file, size, self.options)
        return pieces

    def records(self, piece: Piece) -> Records:
        """If the file has changed, that is reported in place of any fault that it caused."""
        if self.mead:
            records = self.mead.read(piece, self.options.encoding)
        else:
            records = _FORMATS[piece.format].read(piece, self.options)
        try:
            yield from records
        except DataError:
            self._check_unchanged(piece)
            raise
        self._check_unchanged(piece)


def _leave_whole(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return [file]


class _Format(NamedTuple):
    read: Callable[[Piece, ReadOptions], Records]
    cut: Callable[[Piece, int, ReadOptions], list[Piece]] = _leave_whole


# A format is an entry here, its suffixes in `discover`, and its name in `choices`.
_FORMATS = {
    "text": _Format(plain.read, plain.cut),
    "jsonl": _Format(json_records.read_lines, json_records.cut_lines),
    "json": _Format(json_records.read_array),
    "csv": _Format(csv_records.read),
    "tsv": _Format(csv_records.read),
    "parquet": _Format(containers.read_parquet, containers.cut_parquet),
    "arrow": _Format(containers.read_arrow, containers.cut_arrow),
    "array_record": _Format(containers.read_array_record, containers.cut_array_record),
    "tfrecord": _Format(containers.read_tfrecord, containers.cut_tfrecord),
    "conll": _Format(conll.read, conll.cut),
}
