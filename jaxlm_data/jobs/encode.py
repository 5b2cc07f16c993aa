"""Encodes the records of some pieces of input, a batch at a time.

A record that is left out, because it is empty, bad or filtered, becomes an empty document: a
placeholder. So a document's number is its record's number, on each side of a pair alike.
"""

import collections
import concurrent.futures
import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from typing import Generic

import numpy as np

from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import Writer
from jaxlm_data.formats.metadata import Value
from jaxlm_data.jobs.output import add_metadata
from jaxlm_data.jobs.run import Fill
from jaxlm_data.text.base import Unencodable
from jaxlm_data.text.encoding import Counts, Encoding
from jaxlm_data.text.inputs import BadRecord, Piece, Record
from jaxlm_data.text.kept import MISSING, kept_value
from jaxlm_data.text.records import Document, Reader
from jaxlm_data.text.tasks.base import Encoded, Task

_BATCH = 1 << 21  # characters that are encoded at a time
_Batch = list[tuple[Piece, int, Document | None]]  # each with its place; None is a placeholder
Kept = dict[str, list[Value]]  # the metadata of some documents


@dataclasses.dataclass(frozen=True)
class Encoder(Generic[Document]):
    reader: Reader
    groups: Sequence[Sequence[Piece]]  # one for each shard
    task: Task[Document]
    encoding: Encoding
    keep: Sequence[str] = ()

    def fill(self, writer: Writer, shard: int) -> dict[str, int]:
        """Writes a shard, and returns its counts for the manifest."""
        counts = Counts(tokens=0, documents=0, skipped_bad=0, skipped_empty=0)
        if self.task.has_text:
            counts["text_bytes"] = 0
        empty = dict.fromkeys(self.task.columns, np.empty(0, np.int32))
        writer.add_tokens(empty, np.empty(0, np.int64))  # a shard without documents has them too
        add_metadata(writer, dict.fromkeys(self.keep, ()))
        for (columns, lengths), kept in self.encoded(self.groups[shard], counts):
            add_metadata(writer, kept)
            writer.add_tokens(columns, np.cumsum(lengths, dtype=np.int64))
        return dict(counts)

    def fill_as_begun_at(self, time: datetime.datetime) -> Fill:
        return dataclasses.replace(self, task=self.task.begun_at(time)).fill

    def encoded(self, pieces: Sequence[Piece], counts: Counts) -> Iterator[tuple[Encoded, Kept]]:
        """Encodes on other threads, so that this one reads and writes meanwhile."""
        threads = self.encoding.tokenizer.threads
        ahead: collections.deque[tuple[concurrent.futures.Future[tuple[Encoded, Counts]], Kept]]
        ahead = collections.deque()

        def oldest() -> tuple[Encoded, Kept]:
            future, kept = ahead.popleft()
            encoded, own_counts = future.result()
            own_counts.update({MISSING + name: kept[name].count(None) for name in kept})
            counts.update(+own_counts)  # without its zeros
            return encoded, kept

        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            for batch, kept in self._batches(pieces, counts):
                ahead.append((pool.submit(self.encode, batch), kept))
                if len(ahead) > threads:
                    yield oldest()
            while ahead:
                yield oldest()

    def _batches(
        self, pieces: Sequence[Piece], counts: Counts
    ) -> Iterator[tuple[_Batch[Document], Kept]]:
        values: dict[str, Value] = {}  # of the record that was just read

        def keep_and_parse(record: Record) -> Document | None:
            faults = []
            for name in self.keep:  # before a function can change the record, or refuse it
                try:
                    values[name] = kept_value(record, name)
                except BadRecord as error:
                    faults.append(error)
            if faults:
                raise faults[0]
            return self.task.parse(record)

        batch, size = [], 0
        kept: Kept = {name: [] for name in self.keep}
        parse = keep_and_parse if self.keep else self.task.parse
        for placed in self.reader.documents(pieces, parse, counts):
            batch.append(placed)
            if kept:
                for name, column in kept.items():
                    column += [values.pop(name, None)] * self._count(placed[2])
            size += 32 if placed[2] is None else self.task.size(placed[2]) + 32
            if size >= _BATCH:
                yield batch, kept
                batch, size, kept = [], 0, {name: [] for name in self.keep}
        if batch:
            yield batch, kept

    def _count(self, document: Document | None) -> int:
        return 1 if document is None else self.task.count(document)

    def encode(self, batch: _Batch[Document]) -> tuple[Encoded, Counts]:
        counts = Counts()
        documents = [document for _, _, document in batch if document is not None]
        if not documents:
            columns = dict.fromkeys(self.task.columns, np.empty(0, np.int32))
            return Encoded(columns, np.zeros(len(batch), np.int64)), Counts(documents=len(batch))
        try:
            encoded = self.task.encode(documents, self.encoding, counts)
        except Unencodable:
            for piece, number, document in batch:  # one at a time, to find which it was
                try:
                    if document is not None:
                        self.task.encode([document], self.encoding, counts)
                except Unencodable as error:
                    raise DataError(f"{piece.place(number)}: {error}") from error
            raise
        if len(documents) < len(batch):
            is_real = np.repeat(
                [document is not None for _, _, document in batch],
                [self._count(document) for _, _, document in batch],
            )
            lengths = np.zeros(len(is_real), np.int64)
            lengths[is_real] = encoded.lengths
            encoded = Encoded(encoded.columns, lengths)
        tokens, unknown = encoded.columns["tokens"], self.encoding.tokenizer.unknown_id
        counts.update(tokens=len(tokens), documents=len(encoded.lengths))
        if unknown is not None:
            counts["unknown_tokens"] = int(np.count_nonzero(tokens == unknown))
        return encoded, counts
