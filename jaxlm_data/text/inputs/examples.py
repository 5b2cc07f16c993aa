"""ArrayRecord and TFRecord files, whose records are `tf.train.Example`s or bare text."""

import os
from collections.abc import Iterator

from jaxlm_data import core
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.formats.records import array_record, example, framing
from jaxlm_data.io.files import truncated
from jaxlm_data.text.inputs import base, compression
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records
from jaxlm_data.text.inputs.options import ReadOptions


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
        return BadRecord(f"the text is not valid {options.encoding}. Give --encoding.")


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
        length = framing.length_in(header)
        if length is None and number == 1:
            kind = foreign.kind_of(header + stream.read(foreign.HEAD))
            raise DataError(
                f"{piece.path} is {kind.name if kind else 'damaged or of an unknown kind'}, not a "
                "TFRecord file. Copy it again, or name its format with --format."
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
