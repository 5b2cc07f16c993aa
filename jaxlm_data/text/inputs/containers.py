"""The records of Parquet, Arrow, ArrayRecord and TFRecord files, as Python values.

formats/ opens and checks each of these, as it does for `Corpus`. What is left is to cut a file into
pieces for the workers, and to give each record back as it was before a table or an Example held it.
"""

import itertools
import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from jaxlm_data.errors import DataError, spell
from jaxlm_data.formats import foreign
from jaxlm_data.formats.records import array_record, example, framing
from jaxlm_data.formats.tables import arrow, parquet
from jaxlm_data.io.files import LOCAL, File, naming_read_errors, require_file
from jaxlm_data.text.inputs import base
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records
from jaxlm_data.text.inputs.records import ReadOptions

if TYPE_CHECKING:
    from pyarrow import DataType, RecordBatch, Schema

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 256, 1 << 18
_Decoder = Callable[[object], object]
Row = dict[str, object]


def _file_of(piece: Piece) -> File:
    return require_file(LOCAL, piece.path, "Restore it.")


def read_parquet(piece: Piece, options: ReadOptions) -> Records:
    groups = parquet.RowGroups(_file_of(piece))
    columns = None if options.fields is None else options.columns(piece.path, groups.names)
    number = 1 + sum(groups.counts[: piece.start])
    for group in range(len(groups.counts))[piece.start : piece.stop]:
        for batch in groups.batches(group, columns, _ROWS_AT_ONCE):
            yield from enumerate(_to_rows(piece, batch, options), number)
            number += len(batch)


def cut_parquet(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return base.cut_evenly(file, size, len(parquet.RowGroups(_file_of(file)).counts))


def read_arrow(piece: Piece, options: ReadOptions) -> Records:
    batches, first = arrow.ArrowFile(_file_of(piece), with_values=True), 0
    columns = options.columns(piece.path, batches.names)
    for batch in batches:
        stop = len(batch) if piece.stop is None else min(len(batch), piece.stop - first)
        if starts := range(max(piece.start - first, 0), stop, _ROWS_AT_ONCE):
            with arrow.reporting_damage(piece.path):
                chosen = batch.select(columns)
                chosen.validate(full=True)  # pyarrow trusts the offsets otherwise
            for start in starts:
                some = chosen.slice(start, min(_ROWS_AT_ONCE, stop - start))
                yield from enumerate(_to_rows(piece, some, options), first + start + 1)
        first += len(batch)
        if piece.stop is not None and first >= piece.stop:
            return


def cut_arrow(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    batches = arrow.ArrowFile(_file_of(file), with_values=True)
    return base.cut_evenly(file, size, sum(map(len, batches)))


def _to_rows(piece: Piece, batch: "RecordBatch", options: ReadOptions) -> list[Row]:
    with arrow.reporting_damage(piece.path):
        rows = batch.to_pylist()
        types = batch.schema.types
        if any(type.num_fields or hasattr(type, "extension_name") for type in types):
            return list(map(row_decoder(batch.schema, options, parses_json=True), rows))
    return rows


def row_decoder(schema: "Schema", options: ReadOptions, parses_json: bool) -> Callable[[Row], Row]:
    """Returns a function that applies `_decoder` to each column of a row, in place."""
    found = {c.name: _decoder(c.type, parses_json, options.drops_nulls_of(c.name)) for c in schema}
    decoders = [(name, decode) for name, decode in found.items() if decode]

    def decode_row(row: Row) -> Row:
        for name, decode in decoders:
            if name in row:
                row[name] = decode(row[name])
        return row

    return decode_row


def _decoder(type: "DataType", parses_json: bool, drops_nulls: bool) -> _Decoder | None:
    """Returns what makes a value of this type as it was written, or None if nothing need be done.

    `datasets` keeps values of mixed types, such as tools, as JSON inside lists and structs. And a
    struct has the keys of all rows, with a null for each that a row lacks. A null in JSON is real.
    """
    if getattr(type, "extension_name", None) == "arrow.json":
        return _parse_json if parses_json else None
    fields = [type.field(i) for i in range(type.num_fields)]
    inner = {f.name: found for f in fields if (found := _decoder(f.type, parses_json, drops_nulls))}
    has_nulls = drops_nulls and str(type).startswith("struct")

    def decode(value: object) -> object:
        if isinstance(value, dict):
            if has_nulls and None in value.values():
                value = {key: item for key, item in value.items() if item is not None}
            for name, each in inner.items():
                if name in value:
                    value[name] = each(value[name])
        elif isinstance(value, list) and len(fields) == len(inner) == 1:
            return list(map(inner[fields[0].name], value))
        return value

    return decode if inner or has_nulls else None


def _parse_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def read_array_record(piece: Piece, options: ReadOptions) -> Records:
    runs = array_record.read_records(piece.path, piece.start, piece.stop)
    return _parse_examples(itertools.chain.from_iterable(runs), piece.start, options)


def cut_array_record(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    with array_record.open_reader(file.path) as reader:
        return base.cut_evenly(file, size, reader.num_records())


def read_tfrecord(piece: Piece, options: ReadOptions) -> Records:
    file = _file_of(piece)
    head = file.head(foreign.HEAD)
    if head and not (foreign.is_plain_tfrecord(head) or framing.codec_of(file)):
        kind = foreign.kind_of(head)
        raise DataError(
            f"{piece.path} is {kind.name if kind else 'damaged or of an unknown kind'}, not a "
            f"TFRecord file. Copy it again, or name its format with {spell('format')}."
        )
    for some in framing.read(file, _BYTES_AT_ONCE, piece.start, piece.stop, piece.before):
        data, bounds = bytes(some.data), itertools.pairwise([0, *some.ends.tolist()])
        yield from _parse_examples((data[a:b] for a, b in bounds), some.before, options)


def cut_tfrecord(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    if framing.codec_of(_file_of(file)):
        return [file]
    with naming_read_errors(file.path), open(file.path, "rb") as stored:
        return base.cut_at(file, size, framing.record_stops(stored))


def _parse_examples(records: Iterable[bytes], before: int, options: ReadOptions) -> Records:
    for number, data in enumerate(records, before + 1):
        yield number, _parse_example(data, options)


def _parse_example(data: bytes, options: ReadOptions) -> Record | BadRecord:
    """Takes a `tf.train.Example` or bare text. Unwanted features keep only their names."""
    try:
        features = example.features(data)
        if features is None:
            return data.decode(options.encoding)
        record: Row = dict.fromkeys(features)
        for name in options.wanted(features):
            kind, values = example.contents_of(features[name])
            if kind != "bytes":
                record[name] = values
            elif values:
                texts = [value.decode(options.encoding) for value in values]
                record[name] = texts[0] if len(texts) == 1 else texts
        return record
    except example.BadExample as error:
        return BadRecord(f"the record {error}. Write the file again.")
    except UnicodeDecodeError:
        return BadRecord(f"the text is not valid {options.encoding}. Give {spell('encoding')}.")
