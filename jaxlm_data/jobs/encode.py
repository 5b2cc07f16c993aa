"""The part of `prepare` that runs on a worker: one shard from one group of input pieces."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Generic

import numpy as np

from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import Writer
from jaxlm_data.text.base import BaseTokenizer, Unencodable
from jaxlm_data.text.inputs import Piece
from jaxlm_data.text.records import Document, Reader
from jaxlm_data.text.tasks import Encoded, Task

_BATCH = 1 << 21  # characters that are encoded at a time
_Batch = list[tuple[Piece, int, Document]]  # documents, each with its place


@dataclasses.dataclass(frozen=True)
class Encoder(Generic[Document]):
    reader: Reader
    groups: Sequence[Sequence[Piece]]  # one for each shard
    task: Task[Document]
    tokenizer: BaseTokenizer
    eos: int | None

    def fill(self, writer: Writer, shard: int) -> dict[str, int]:
        """Writes a shard, and returns its counts for the manifest."""
        counts = collections.Counter(tokens=0, documents=0, skipped_bad=0, skipped_empty=0)
        empty = dict.fromkeys(self.task.columns, np.empty(0, np.int32))
        writer.add_tokens(empty, np.empty(0, np.int64))  # a shard without documents has them too
        for columns, lengths in self._encode_ahead(self._batches(self.groups[shard], counts)):
            writer.add_tokens(columns, np.cumsum(lengths, dtype=np.int64))
            counts.update(tokens=len(columns["tokens"]), documents=len(lengths))
        return dict(counts)

    def _batches(
        self, pieces: Sequence[Piece], counts: collections.Counter[str]
    ) -> Iterator[_Batch[Document]]:
        batch, size = [], 0
        for placed in self.reader.documents(pieces, self.task.parse, counts):
            batch.append(placed)
            size += self.task.size(placed[2]) + 32
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _encode_ahead(self, batches: Iterator[_Batch[Document]]) -> Iterator[Encoded]:
        """Encodes on other threads, so that this one reads and writes meanwhile."""
        ahead: collections.deque[concurrent.futures.Future[Encoded]] = collections.deque()
        with concurrent.futures.ThreadPoolExecutor(self.tokenizer.threads) as pool:
            for batch in batches:
                ahead.append(pool.submit(self._encode, batch))
                if len(ahead) > self.tokenizer.threads:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _encode(self, batch: _Batch[Document]) -> Encoded:
        try:
            return self.task.encode([placed[2] for placed in batch], self.tokenizer, self.eos)
        except Unencodable:
            for piece, number, document in batch:  # one at a time, to find which it was
                try:
                    self.task.encode([document], self.tokenizer, self.eos)
                except Unencodable as error:
                    raise DataError(f"{piece.place(number)}: {error}") from error
            raise
