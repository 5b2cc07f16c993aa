"""Encodes the records of some pieces of input, a batch at a time.

A record that is left out, because it is empty, bad or filtered, becomes an empty document: a
placeholder. So a document's number is its record's number, on each side of a pair alike.
"""

import collections
import concurrent.futures
import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Generic

import numpy as np

from jaxlm_data.arrays import Array
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.errors import CALLER, DataError
from jaxlm_data.formats import manifest
from jaxlm_data.formats.base import Writer
from jaxlm_data.formats.metadata import Value
from jaxlm_data.jobs.output import add_metadata
from jaxlm_data.jobs.run import Fill
from jaxlm_data.text.encoder import Counts, Encoding
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record
from jaxlm_data.text.inputs.records import Document, Reader
from jaxlm_data.text.tasks.base import Encoded, Task
from jaxlm_data.text.tasks.options import MISSING, kept_value
from jaxlm_data.text.tokenizers.base import Unencodable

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

        with concurrent.futures.ThreadPoolExecutor(
            threads, "", CALLER.set, (CALLER.get(),)
        ) as pool:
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


# ----
# Tells whether a user's code still gives the tokens of a shard that it wrote before.
#
# Code may change through a closure, a global or a file that it reads, so only running it can tell.
# It is run only on records that a finished shard holds, never ahead of a job: a function that drops
# repeats, or that draws from a seeded generator, would otherwise write other tokens.


_RECORDS, _CHARACTERS = 100, 1 << 18  # at most, from the start of a shard
_TRIES = 30  # that must all agree before code counts as not random


def is_reproduced(
    encoder: Encoder[Any], shard: Path, number: int, began: datetime.datetime, may_be_random: bool
) -> bool:
    """Encodes a shard's first records again, with the date on which its job began.

    Args:
        may_be_random: Accepts other tokens if they also differ from one try to the next.
    """
    encoder = dataclasses.replace(encoder, task=encoder.task.begun_at(began))
    now = _first_records(encoder, number)
    if _is_stored(now, Corpus(shard, ignore=[manifest.NAME])):
        return True
    tries = (_first_records(encoder, number) for _ in range(_TRIES if may_be_random else 0))
    return any(not all(map(np.array_equal, _arrays(now), _arrays(again))) for again in tries)


def _first_records(encoder: Encoder[Any], number: int) -> Encoded:
    batch, size = [], 0
    for placed in encoder.reader.documents(encoder.groups[number], encoder.task.parse, Counts()):
        batch.append(placed)
        size += 0 if placed[2] is None else encoder.task.size(placed[2])
        if len(batch) == _RECORDS or size >= _CHARACTERS:
            break
    return encoder.encode(batch)[0]


def _arrays(encoded: Encoded) -> list[Array]:
    return [np.asarray(encoded.lengths), *encoded.columns.values()]


def _is_stored(encoded: Encoded, corpus: Corpus) -> bool:
    ends = np.cumsum(encoded.lengths)
    return np.array_equal(corpus.bounds[1 : len(ends) + 1], ends) and all(
        name in corpus.columns and np.array_equal(corpus.read(name, slice(len(values))), values)
        for name, values in encoded.columns.items()
    )
