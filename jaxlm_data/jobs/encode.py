"""Reads, parses and encodes a job's records, a batch at a time.

A record that is left out, because it is empty, bad or filtered, becomes an empty document: a
placeholder. So a document's number is its record's number, on each side of a pair alike, and the
fields that are kept as metadata stay in step with the documents.
"""

import collections
import concurrent.futures
import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Generic, Self

import numpy as np

from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.errors import CALLER, DataError
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import Writer
from jaxlm_data.formats.metadata import Value
from jaxlm_data.jobs.identity import InputChecksum
from jaxlm_data.jobs.output import add_metadata
from jaxlm_data.text.encoder import Counts, Encoder
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record
from jaxlm_data.text.inputs.records import Document, Reader
from jaxlm_data.text.kept import kept_value
from jaxlm_data.text.tasks.base import Encoded, Task
from jaxlm_data.text.tokenizers.base import Unencodable

_BATCH = 1 << 21  # characters that are encoded at a time
_RECHECKED_RECORDS, _RECHECKED_CHARACTERS = 100, 1 << 18  # at most, from the start of a shard
_TRIES = 30  # that must all agree before code counts as not random

_Batch = list[tuple[Piece, int, Document | None]]  # each with its place; None is a placeholder
Kept = dict[str, list[Value]]  # the metadata of some documents


@dataclasses.dataclass(frozen=True)
class RecordEncoder(Generic[Document]):
    """All that a worker needs to make one corpus's shards."""

    reader: Reader
    task: Task[Document]
    encoder: Encoder
    keep: Sequence[str] = ()
    groups: Sequence[Sequence[Piece]] = ()  # the input of each shard

    def read_input(self, shard: int, checksum: InputChecksum) -> Iterator[object]:
        return self.reader.documents(self.groups[shard], lambda _: None, Counts(), checksum.add)

    def fill(
        self, writer: Writer, shard: int, began: datetime.datetime, checksum: InputChecksum
    ) -> dict[str, int]:
        """Writes a shard, and returns its counts for the manifest."""
        counts = Counts(tokens=0, documents=0, skipped_bad=0, skipped_empty=0)
        if self.task.has_text:
            counts["text_bytes"] = 0
        empty = dict.fromkeys(self.task.columns, np.empty(0, np.int32))
        writer.add_tokens(empty, np.empty(0, np.int64))  # a shard without documents has them too
        add_metadata(writer, dict.fromkeys(self.keep, ()))
        batches = self._with_date(began).encode_pieces(self.groups[shard], counts, checksum)
        for (columns, lengths), kept in batches:
            add_metadata(writer, kept)
            writer.add_tokens(columns, np.cumsum(lengths, dtype=np.int64))
        return dict(counts)

    def _with_date(self, began: datetime.datetime) -> Self:
        return dataclasses.replace(self, task=self.task.with_date(began))

    def encode_pieces(
        self, pieces: Sequence[Piece], counts: Counts, checksum: InputChecksum | None = None
    ) -> Iterator[tuple[Encoded, Kept]]:
        """Encodes on other threads, so that this one reads and writes meanwhile."""
        threads = self.encoder.tokenizer.threads
        ahead: collections.deque[tuple[concurrent.futures.Future[tuple[Encoded, Counts]], Kept]]
        ahead = collections.deque()

        def take_oldest() -> tuple[Encoded, Kept]:
            future, kept = ahead.popleft()
            encoded, own_counts = future.result()
            own_counts.update({f"missing:{name}": kept[name].count(None) for name in kept})
            counts.update(+own_counts)  # without its zeros
            return encoded, kept

        with concurrent.futures.ThreadPoolExecutor(
            threads, initializer=CALLER.set, initargs=(CALLER.get(),)
        ) as pool:
            for batch, kept in self._read_batches(pieces, counts, checksum):
                ahead.append((pool.submit(self.encode_batch, batch), kept))
                if len(ahead) > threads:
                    yield take_oldest()
            while ahead:
                yield take_oldest()

    def _read_batches(
        self, pieces: Sequence[Piece], counts: Counts, checksum: InputChecksum | None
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
        for placed in self.reader.documents(
            pieces, parse, counts, checksum.add if checksum else None
        ):
            batch.append(placed)
            if kept:
                size += sum(len(str(v)) for v in values.values() if isinstance(v, list | dict))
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

    def encode_batch(self, batch: _Batch[Document]) -> tuple[Encoded, Counts]:
        counts = Counts()
        documents = [document for _, _, document in batch if document is not None]
        if not documents:
            columns = dict.fromkeys(self.task.columns, np.empty(0, np.int32))
            return Encoded(columns, np.zeros(len(batch), np.int64)), Counts(documents=len(batch))
        try:
            encoded = self.task.encode(documents, self.encoder, counts)
        except Unencodable:
            for piece, number, document in batch:  # one at a time, to find which it was
                try:
                    if document is not None:
                        self.task.encode([document], self.encoder, counts)
                except Unencodable as error:
                    raise DataError(f"{piece.place(number)}: {error}") from error
            raise
        if len(documents) < len(batch):  # put the placeholders back among them
            is_real = np.repeat(
                [document is not None for _, _, document in batch],
                [self._count(document) for _, _, document in batch],
            )
            lengths = np.zeros(len(is_real), np.int64)
            lengths[is_real] = encoded.lengths
            encoded = Encoded(encoded.columns, lengths)
        tokens, unknown = encoded.columns["tokens"], self.encoder.tokenizer.unknown_id
        counts.update(tokens=len(tokens), documents=len(encoded.lengths))
        if unknown is not None:
            counts["unknown_tokens"] = int(np.count_nonzero(tokens == unknown))
        return encoded, counts

    def is_reproduced(
        self, path: Path, shard: int, began: datetime.datetime, may_be_random: bool
    ) -> bool:
        """Whether the user's code still gives the first documents of a shard that is finished.

        Code may change through a closure, a global or a file that it reads, so only running it can
        tell. It is never run ahead of the job, on records that no shard holds yet: a function that
        drops repeats, or draws from a seeded generator, would then write other tokens.

        Args:
            may_be_random: Accepts other tokens if they also differ from one try to the next.
        """
        dated = self._with_date(began)
        now = dated._encode_start(shard)
        if _begins_with(Corpus(path, ignore=[manifest.NAME]), now):
            return True
        tries = (dated._encode_start(shard) for _ in range(_TRIES))
        return may_be_random and not all(_are_equal(now, again) for again in tries)

    def _encode_start(self, shard: int) -> Encoded:
        batch, size = [], 0
        for placed in self.reader.documents(self.groups[shard], self.task.parse, Counts()):
            batch.append(placed)
            size += 0 if placed[2] is None else self.task.size(placed[2])
            if len(batch) == _RECHECKED_RECORDS or size >= _RECHECKED_CHARACTERS:
                break
        return self.encode_batch(batch)[0]


def _are_equal(first: Encoded, second: Encoded) -> bool:
    return np.array_equal(first.lengths, second.lengths) and all(
        np.array_equal(values, second.columns[name]) for name, values in first.columns.items()
    )


def _begins_with(corpus: Corpus, encoded: Encoded) -> bool:
    ends = np.cumsum(encoded.lengths)
    return np.array_equal(corpus.bounds[1 : len(ends) + 1], ends) and all(
        name in corpus.columns and np.array_equal(corpus.read(name, slice(len(values))), values)
        for name, values in encoded.columns.items()
    )
