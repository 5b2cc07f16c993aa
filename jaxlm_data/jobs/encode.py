"""Encodes the records of some pieces of input, a batch at a time."""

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
from jaxlm_data.text.inputs import Piece, Record
from jaxlm_data.text.kept import MISSING, kept_value
from jaxlm_data.text.records import Document, Reader
from jaxlm_data.text.tasks.base import Encoded, Task

_BATCH = 1 << 21  # characters that are encoded at a time
_Batch = list[tuple[Piece, int, Document]]  # documents, each with its place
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
        values: list[list[Value]] = []  # of each document in the batch

        def parse_and_keep(record: Record) -> Document | None:
            own = [kept_value(record, name) for name in self.keep]  # a function may change it
            document = self.task.parse(record)
            if document is not None:
                values.append(own)
            return document

        def take_kept() -> Kept:
            kept = {name: [own[i] for own in values] for i, name in enumerate(self.keep)}
            values.clear()
            return kept

        batch, size = [], 0
        parse = parse_and_keep if self.keep else self.task.parse
        for placed in self.reader.documents(pieces, parse, counts):
            batch.append(placed)
            size += self.task.size(placed[2]) + 32
            if size >= _BATCH:
                yield batch, take_kept()
                batch, size = [], 0
        if batch:
            yield batch, take_kept()

    def encode(self, batch: _Batch[Document]) -> tuple[Encoded, Counts]:
        counts = Counts(documents=len(batch))
        try:
            encoded = self.task.encode([placed[2] for placed in batch], self.encoding, counts)
        except Unencodable:
            for piece, number, document in batch:  # one at a time, to find which it was
                try:
                    self.task.encode([document], self.encoding, counts)
                except Unencodable as error:
                    raise DataError(f"{piece.place(number)}: {error}") from error
            raise
        tokens, unknown = encoded.columns["tokens"], self.encoding.tokenizer.unknown_id
        counts["tokens"] = len(tokens)
        if unknown is not None:
            counts["unknown_tokens"] = int(np.count_nonzero(tokens == unknown))
        return encoded, counts
