"""Each input format as numbered records: a string, a dict of fields, or a `BadRecord`."""

import codecs
import collections
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from jaxlm_data.checks import one_of
from jaxlm_data.errors import DataError, optional
from jaxlm_data.formats import array_record, example
from jaxlm_data.io.files import LOCAL
from jaxlm_data.text import inputs, tagging
from jaxlm_data.text.discover import FORMATS
from jaxlm_data.text.inputs import BadRecord, Piece, Record, Records

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

Document = TypeVar("Document")

# Faster parsers refuse a whole line for half a surrogate pair, even in a field that is not read.
_JSON = json.JSONDecoder()


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How files become records."""

    format: str | None  # None goes by each file's suffix
    documents: str  # what a record is in plain text
    encoding: str
    skip_bad: bool
    fields: Sequence[str] | None  # those that are needed; None for all

    def __post_init__(self) -> None:
        one_of("format", self.format, None, *FORMATS)
        one_of("documents", self.documents, "line", "paragraph", "file")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(
                f"There is no encoding {self.encoding!r}. Try utf-8 or latin-1."
            ) from None


class Reader:
    """Reads the records of some input files, which must stay as they are now.

    Attributes:
        stamps: The size and time of every file that the records depend on.
    """

    def __init__(
        self, files: Sequence[Piece], options: ReadOptions, mead: tagging.Mead | None
    ) -> None:
        self.files, self.options, self.mead = files, options, mead
        paths = [*(file.path for file in files), *(mead.files(files) if mead else ())]
        self.stamps = {path: LOCAL.stamp(path) or (0, None) for path in paths}
        for file in files:  # it may have changed since it was found
            self.stamps[file.path] = file.size, self.stamps[file.path][1]

    def _check_unchanged(self, piece: Piece) -> None:
        for path in [piece.path, *(self.mead.files([piece]) if self.mead else ())]:
            if LOCAL.stamp(path) != self.stamps.get(path):
                raise DataError(
                    f"{path} changed while it was being tokenized. Wait until it is whole, and run "
                    "the command again with --overwrite."
                )

    def cut(self, size: int) -> list[Piece]:
        """Cuts the files into pieces of about `size` bytes, where their formats allow."""
        pieces = []
        for file in self.files:
            if self.mead or file.size <= size:
                pieces.append(file)
            else:
                pieces += _FORMATS[file.format].cut(file, size, self.options)
        return pieces

    def records(self, piece: Piece) -> Records:
        """A file that has changed is an error, before any fault that the change caused."""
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

    def documents(
        self,
        pieces: Sequence[Piece],
        parse: Callable[[Record], Document | None],
        counts: collections.Counter[str],
    ) -> Iterator[tuple[Piece, int, Document]]:
        """Yields what `parse` makes of each record, with its place, and counts those left out."""
        for piece in pieces:
            for number, record in self.records(piece):
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    document = parse(record)
                except BadRecord as error:
                    if not self.options.skip_bad:
                        self._check_unchanged(piece)
                        raise DataError(
                            f"{piece.place(number)}: {error} (--skip-bad --overwrite begins again, "
                            "and leaves such records out.)"
                        ) from error
                    counts["skipped_bad"] += 1
                    continue
                if document is None:
                    counts["skipped_empty"] += 1
                else:
                    yield piece, number, document

    def scan(self, parse: Callable[[Record], Document | None]) -> Iterator[Document]:
        """Yields every document, for what must be known before any is encoded."""
        for _, _, document in self.documents(self.files, parse, collections.Counter()):
            yield document


def _read_text(piece: Piece, options: ReadOptions) -> Records:
    if options.documents == "file":
        yield inputs.contents(piece, options.encoding, inputs.LONGEST)
    elif options.documents == "paragraph":
        for number, lines in _paragraphs(piece, options.encoding):
            yield number, lines if isinstance(lines, BadRecord) else "\n".join(lines)
    else:
        for number, line in inputs.lines(piece, options.encoding):
            if isinstance(line, BadRecord) or (line and not line.isspace()):
                yield number, line


def _cut_text(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    if options.documents == "file":
        return [file]
    return inputs.cut_text(file, size, options.encoding, options.documents == "paragraph")


def _paragraphs(piece: Piece, encoding: str) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """Yields the runs of lines between blank ones. One bad line spoils its paragraph."""
    lines: list[str] = []
    first, size, spoiled = 0, 0, False
    for number, line in inputs.lines(piece, encoding):
        if isinstance(line, str) and not line.strip():
            if lines:
                yield first, lines
            lines, size, spoiled = [], 0, False
        elif spoiled:
            continue
        elif isinstance(line, BadRecord) or size + len(line) >= inputs.LONGEST:
            lines, spoiled = [], True
            yield number, line if isinstance(line, BadRecord) else inputs.too_long()
        else:
            first = first if lines else number
            size += len(line) + 1
            lines.append(line)
    if lines:
        yield first, lines


def _read_conll(piece: Piece, options: ReadOptions) -> Records:
    for number, lines in _paragraphs(piece, options.encoding):
        if isinstance(lines, BadRecord):
            yield number, lines
        else:
            yield from tagging.from_conll(number, lines)


def _cut_conll(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return inputs.cut_text(file, size, options.encoding, at_blank_lines=True)


def _read_jsonl(piece: Piece, options: ReadOptions) -> Records:
    for number, line in inputs.lines(piece, options.encoding):
        if isinstance(line, BadRecord):
            yield number, line
        elif line and not line.isspace():
            yield number, _json_object(line.strip(" \t"))


def _json_object(line: str) -> Record | BadRecord:
    try:
        record, end = _JSON.raw_decode(line)  # on short lines, twice as fast as `json.loads`
    except json.JSONDecodeError as error:
        fault = f"not valid JSON ({error.msg})"
    except (ValueError, RecursionError):
        fault = "not valid JSON (too deep or too large)"
    else:
        if end == len(line) and isinstance(record, dict):
            return record
        fault = "not valid JSON (Extra data)" if end < len(line) else f"a {type(record).__name__}"
    return BadRecord(f"each line must be one whole JSON object, but this is {fault}.")


def _cut_jsonl(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return inputs.cut_text(file, size, options.encoding, at_blank_lines=False)


def _open_parquet(path: str) -> "ParquetFile":
    parquet = optional("pyarrow.parquet", "parquet", f"Reading {path}")
    try:
        return parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (ValueError, OSError) as error:
        raise DataError(f"{path} is not a whole Parquet file ({error}).") from error


def _read_parquet(piece: Piece, options: ReadOptions) -> Records:
    file = _open_parquet(piece.path)
    names = file.schema_arrow.names
    if missing := [field for field in options.fields or () if field not in names]:
        raise DataError(f"{piece.path} has no column {missing[0]!r}. Choose --field from {names}.")
    number = 1 + sum(file.metadata.row_group(i).num_rows for i in range(piece.start))
    groups = range(piece.start, file.num_row_groups if piece.stop is None else piece.stop)
    try:
        for batch in file.iter_batches(256, list(groups), options.fields) if groups else ():
            yield from enumerate(batch.to_pylist(), number)
            number += len(batch)
    except (ValueError, OSError) as error:
        raise DataError(f"{piece.path} is damaged ({error}). Copy it again.") from error


def _cut_parquet(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return _cut_evenly(file, size, _open_parquet(file.path).num_row_groups)


def _read_array_record(piece: Piece, options: ReadOptions) -> Records:
    records = array_record.records(piece.path, piece.start, piece.stop)
    for number, data in enumerate(records, piece.start + 1):
        try:
            features = example.features(data)
            record: dict[str, object] = dict.fromkeys(features)
            for name in options.fields or features:
                if name in features and (values := features[name].strings()):
                    texts = [value.decode(options.encoding) for value in values]
                    record[name] = texts[0] if len(texts) == 1 else texts
            yield number, record or data.decode(options.encoding)
        except example.BadExample as error:
            yield number, BadRecord(f"the record {error}. Write the file again.")
        except UnicodeDecodeError:
            yield number, BadRecord(f"the text is not valid {options.encoding}. Give --encoding.")


def _cut_array_record(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    with array_record.opened(file.path) as reader:
        return _cut_evenly(file, size, reader.num_records())


def _cut_evenly(file: Piece, size: int, count: int) -> list[Piece]:
    """Cuts a file of `count` row groups or records, as if all were of one size."""
    step = max(1, count * size // file.size)
    spans = [(start, min(start + step, count)) for start in range(0, count, step)]
    return [Piece(file.path, file.format, file.size * (b - a) // count, a, b) for a, b in spans]


class _Format(NamedTuple):
    read: Callable[[Piece, ReadOptions], Records]
    cut: Callable[[Piece, int, ReadOptions], list[Piece]]


# A format is an entry here, and its suffixes in `discover`.
_FORMATS = {
    "text": _Format(_read_text, _cut_text),
    "jsonl": _Format(_read_jsonl, _cut_jsonl),
    "parquet": _Format(_read_parquet, _cut_parquet),
    "array_record": _Format(_read_array_record, _cut_array_record),
    "conll": _Format(_read_conll, _cut_conll),
}
