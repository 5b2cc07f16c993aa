"""Each input format as numbered records: a string, a dict of fields, or a `BadRecord`."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from jaxlm_data.errors import DataError, optional
from jaxlm_data.storage import array_record, example
from jaxlm_data.text import inputs, tagging
from jaxlm_data.text.inputs import BadRecord, Piece

Records = Iterator[tuple[int, Any]]


def _parsed(line: str) -> Any:
    try:
        return from_json(line)  # twice as fast
    except ValueError:
        return json.loads(line)  # more lenient, and its errors say more


@dataclasses.dataclass(frozen=True)
class Reader:
    encoding: str
    documents: str  # in plain text: "line", "paragraph" or "file"
    fields: Sequence[str] | None  # those that are needed; None for all
    mead: tagging.Mead | None = None

    def cut(self, piece: Piece, size: int) -> list[Piece]:
        """Cuts a file into pieces of about `size` bytes, where its format allows."""
        unit = self.documents if piece.format == "text" else None
        if self.mead or piece.size <= size or unit == "file":
            return [piece]
        if piece.format == "parquet":
            count = self._parquet_file(piece).num_row_groups
        elif piece.format == "array_record":
            with array_record.opened(piece.path) as reader:
                count = reader.num_records()
        else:
            blank = piece.format == "conll" or unit == "paragraph"
            return inputs.cut_text(piece, size, self.encoding, blank)
        step = max(1, count * size // piece.size)
        spans = [(start, min(start + step, count)) for start in range(0, count, step)]
        return [
            Piece(piece.path, piece.format, piece.size * (b - a) // count, a, b) for a, b in spans
        ]

    def read(self, piece: Piece) -> Records:
        if self.mead:
            return self.mead.read(piece, self.encoding)
        return getattr(self, f"_{piece.format}")(piece)

    def _text(self, piece: Piece) -> Records:
        if self.documents == "file":
            yield inputs.contents(piece, self.encoding, inputs.LONGEST)
        elif self.documents == "paragraph":
            for number, run in self._runs(piece):
                yield number, run if isinstance(run, BadRecord) else "\n".join(run)
        else:
            for number, line in inputs.lines(piece, self.encoding):
                if isinstance(line, BadRecord) or (line and not line.isspace()):
                    yield number, line

    def _runs(self, piece: Piece) -> Iterator[tuple[int, list[str] | BadRecord]]:
        """Yields the runs of lines between blank ones. One bad line spoils its run."""
        run: list[str] = []
        first, size, spoiled = 0, 0, False
        for number, line in inputs.lines(piece, self.encoding):
            if isinstance(line, str) and not line.strip():
                if run:
                    yield first, run
                run, size, spoiled = [], 0, False
            elif not spoiled:
                size += 0 if isinstance(line, BadRecord) else len(line) + 1
                if isinstance(line, BadRecord) or size > inputs.LONGEST:
                    run, spoiled = [], True
                    yield number, line if isinstance(line, BadRecord) else inputs.too_long()
                else:
                    first = first if run else number
                    run.append(line)
        if run:
            yield first, run

    def _conll(self, piece: Piece) -> Records:
        for number, run in self._runs(piece):
            if isinstance(run, BadRecord):
                yield number, run
            else:
                yield from tagging.from_conll(number, run)

    def _jsonl(self, piece: Piece) -> Records:
        for number, line in inputs.lines(piece, self.encoding):
            if isinstance(line, BadRecord):
                yield number, line
            elif line and not line.isspace():
                try:
                    record = _parsed(line)
                    fault = None if isinstance(record, dict) else f"a {type(record).__name__}"
                except (ValueError, RecursionError) as error:
                    fault = f"not valid JSON ({getattr(error, 'msg', 'too deep or too large')})"
                rule = "each line must be one whole JSON object, but this is"
                yield number, BadRecord(f"{rule} {fault}.") if fault else record

    def _parquet_file(self, piece: Piece) -> Any:
        parquet = optional("pyarrow.parquet", "parquet", f"Reading {piece.path}")
        try:
            return parquet.ParquetFile(piece.path, buffer_size=1 << 20, pre_buffer=False)
        except (ValueError, OSError) as error:
            raise DataError(f"{piece.path} is not a whole Parquet file ({error}).") from error

    def _parquet(self, piece: Piece) -> Records:
        file = self._parquet_file(piece)
        names = file.schema_arrow.names
        if missing := [field for field in self.fields or () if field not in names]:
            raise DataError(
                f"{piece.path} has no column {missing[0]!r}. Choose --field from {names}."
            )
        number = 1 + sum(file.metadata.row_group(i).num_rows for i in range(piece.start))
        groups = range(piece.start, file.num_row_groups if piece.stop is None else piece.stop)
        try:
            for batch in file.iter_batches(256, list(groups), self.fields) if groups else ():
                yield from enumerate(batch.to_pylist(), number)
                number += len(batch)
        except (ValueError, OSError) as error:
            raise DataError(f"{piece.path} is damaged ({error}). Copy it again.") from error

    def _array_record(self, piece: Piece) -> Records:
        records = array_record.records(piece.path, piece.start, piece.stop)
        for number, data in enumerate(records, piece.start + 1):
            try:
                kinds = example.features(data)
                record: dict[str, Any] = dict.fromkeys(kinds)
                for name in self.fields or kinds:
                    if values := example.strings(data, name):
                        texts = [value.decode(self.encoding) for value in values]
                        record[name] = texts[0] if len(texts) == 1 else texts
                yield number, record or data.decode(self.encoding)
            except UnicodeDecodeError:
                yield number, BadRecord(f"the text is not valid {self.encoding}. Give --encoding.")
