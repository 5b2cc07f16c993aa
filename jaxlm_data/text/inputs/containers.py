"""Parquet and Arrow files, through pyarrow."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from jaxlm_data import core
from jaxlm_data.errors import DataError, optional, spell
from jaxlm_data.formats import foreign
from jaxlm_data.formats.records import array_record, example, framing
from jaxlm_data.io.files import truncated
from jaxlm_data.text.inputs import base, compression
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records
from jaxlm_data.text.inputs.records import ReadOptions

if TYPE_CHECKING:
    from pyarrow import DataType, RecordBatch, Schema
    from pyarrow.parquet import ParquetFile


_AT_ONCE = 256  # rows
_FILE_MAGIC, _END_OF_STREAM = b"ARROW1", bytes(4)
_Decoder = Callable[[object], object]
Row = dict[str, object]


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


def row_decoder(schema: "Schema", options: ReadOptions, parses_json: bool) -> Callable[[Row], Row]:
    """Returns a function that mends a row of this schema in place."""
    found = {c.name: _decoder(c.type, parses_json, options.drops_nulls) for c in schema}
    decoders = [(name, decode) for name, decode in found.items() if decode]

    def decode_row(row: Row) -> Row:
        for name, decode in decoders:
            if name in row:
                row[name] = decode(row[name])
        return row

    return decode_row


def _records(batch: "RecordBatch", options: ReadOptions) -> list[Record]:
    records = batch.to_pylist()
    if any(
        column.type.num_fields or hasattr(column.type, "extension_name") for column in batch.schema
    ):
        return list(map(row_decoder(batch.schema, options, parses_json=True), records))
    return records


def _open_parquet(path: str) -> "ParquetFile":
    parquet = optional("pyarrow.parquet", "parquet", f"Reading {path}")
    try:
        return parquet.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
    except (ValueError, OSError) as error:
        raise DataError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from error


def read_parquet(piece: Piece, options: ReadOptions) -> Records:
    file = _open_parquet(piece.path)
    columns = None
    if options.fields is not None:
        columns = options.columns(piece.path, file.schema_arrow.names)
    number = 1 + sum(file.metadata.row_group(i).num_rows for i in range(piece.start))
    groups = range(piece.start, file.num_row_groups if piece.stop is None else piece.stop)
    try:
        for batch in file.iter_batches(_AT_ONCE, list(groups), columns) if groups else ():
            yield from enumerate(_records(batch, options), number)
            number += len(batch)
    except (ValueError, OSError, RecursionError) as error:
        raise DataError(f"{piece.path} is damaged ({error}). Copy it again.") from error


def cut_parquet(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return base.cut_evenly(file, size, _open_parquet(file.path).num_row_groups)


@contextlib.contextmanager
def _open_arrow(path: str) -> Iterator[tuple["Schema", Iterator["RecordBatch"]]]:
    """The file is mapped, so that batches which are passed over cost nothing."""
    arrow = optional("pyarrow", "parquet", f"Reading {path}")
    try:
        with arrow.memory_map(path) as source:
            if source.read(len(_FILE_MAGIC)) == _FILE_MAGIC:
                file = arrow.ipc.open_file(source)
                yield file.schema, map(file.get_batch, range(file.num_record_batches))
                return
            source.seek(0)
            stream = arrow.ipc.open_stream(source)

            def batches() -> Iterator["RecordBatch"]:
                """pyarrow takes a stream that is cut between two batches for a whole one."""
                end = source.tell()
                for batch in stream:
                    end = source.tell()
                    yield batch
                if source.tell() < end + len(_END_OF_STREAM):
                    raise OSError("its stream has no end mark")
                if source.tell() < source.size():
                    raise OSError("there is more after the end of its stream")

            yield stream.schema, batches()
    except DataError:
        raise
    except (arrow.ArrowException, ValueError, OSError, RecursionError) as error:
        raise DataError(
            f"{path} is truncated, damaged or not an Arrow file ({error}). Copy or write it again."
        ) from error


def read_arrow(piece: Piece, options: ReadOptions) -> Records:
    with _open_arrow(piece.path) as (schema, batches):
        columns, first = options.columns(piece.path, schema.names), 0
        for batch in batches:
            stop = len(batch) if piece.stop is None else min(len(batch), piece.stop - first)
            starts = range(max(piece.start - first, 0), stop, _AT_ONCE)
            if starts:
                chosen = batch.select(columns)
                chosen.validate(full=True)  # pyarrow trusts the offsets otherwise
                for start in starts:
                    some = chosen.slice(start, min(_AT_ONCE, stop - start))
                    yield from enumerate(_records(some, options), first + start + 1)
            first += len(batch)
            if piece.stop is not None and first >= piece.stop:
                return


def cut_arrow(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    with _open_arrow(file.path) as (_, batches):
        return base.cut_evenly(file, size, sum(map(len, batches)))


# ----
# ArrayRecord and TFRecord files, whose records are `tf.train.Example`s or bare text.


def _record(data: bytes, options: ReadOptions) -> Record | BadRecord:
    try:
        features = example.features(data)
        record: dict[str, object] = dict.fromkeys(features)
        for name in options.wanted(features):
            if features[name].kind != "bytes":
                record[name] = example.numbers(data, name, features[name])
            elif values := features[name].strings():
                texts = [value.decode(options.encoding) for value in values]
                record[name] = texts[0] if len(texts) == 1 else texts
        return record or data.decode(options.encoding)
    except example.BadExample as error:
        return BadRecord(f"the record {error}. Write the file again.")
    except UnicodeDecodeError:
        return BadRecord(f"the text is not valid {options.encoding}. Give {spell('encoding')}.")


def read_array_record(piece: Piece, options: ReadOptions) -> Records:
    records = array_record.records(piece.path, piece.start, piece.stop)
    for number, data in enumerate(records, piece.start + 1):
        yield number, _record(data, options)


def cut_array_record(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    with array_record.opened(file.path) as reader:
        return base.cut_evenly(file, size, reader.num_records())


def _damaged(piece: Piece, number: int) -> DataError:
    return DataError(
        f"{piece.place(number)} is damaged: it fails its checksum. Copy the file again."
    )


def _lengths(piece: Piece, stream: compression.Stream) -> Iterator[tuple[int, int]]:
    """Yields each record's number and length. The caller then moves past its data and footer."""
    number = piece.before
    while piece.stop is None or stream.tell() < piece.stop:
        header = stream.read(framing.HEADER.size)
        if not header:
            return
        number += 1
        length = foreign.length_in(header)
        if length is None and number == 1:
            kind = foreign.kind_of(header + stream.read(foreign.HEAD))
            raise DataError(
                f"{piece.path} is {kind.name if kind else 'damaged or of an unknown kind'}, not a "
                f"TFRecord file. Copy it again, or name its format with {spell('format')}."
            )
        if len(header) < framing.HEADER.size:
            raise truncated(piece.path)
        if length is None:
            raise _damaged(piece, number)
        if length > framing.LARGEST:
            raise DataError(
                f"{piece.place(number)} has more than {framing.LARGEST} bytes. Cut it up."
            )
        yield number, length


def read_tfrecord(piece: Piece, options: ReadOptions) -> Records:
    with compression.opened(piece.path) as (file, stream):
        if piece.start:
            file.seek(piece.start)
        for number, length in _lengths(piece, stream):
            data, footer = stream.read(length), stream.read(framing.FOOTER.size)
            if len(footer) < framing.FOOTER.size:
                raise truncated(piece.path)
            if (core.record_checksum(data),) != framing.FOOTER.unpack(footer):
                raise _damaged(piece, number)
            yield number, _record(data, options)


def cut_tfrecord(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    with compression.opened(file.path) as (raw, stream):
        if stream is not raw:
            return [file]
        ends = (
            raw.seek(length + framing.FOOTER.size, os.SEEK_CUR)
            for _, length in _lengths(file, stream)
        )
        return base.cut_at(file, size, ends)
