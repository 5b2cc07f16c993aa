"""TFRecord files of `tf.train.Example`, plain or in one gzip or zlib stream.

Both checksums of a record are checked by the scan, and again whenever it is read.
"""

import re
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxlm_data.arrays import Array, Ints, run_starts
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign
from jaxlm_data.formats.base import FRAMES, Blocks, Buffer
from jaxlm_data.formats.meanings import Lists, Run
from jaxlm_data.formats.records import example, framing
from jaxlm_data.formats.records.example import TokenFeature
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import base
from jaxlm_data.formats.tables.base import TableFormat
from jaxlm_data.io.files import File, truncated

_BLOCK = 512  # records that begin within so many bytes are read together
_SAMPLED = 4  # records that tell the kinds of the features


@register_format
class TFRecord(TableFormat):
    name, title = "tfrecord", foreign.TFRECORD.name
    pattern = r".*\.(tfrecords?|tfrec)(\.gz)?([-_]\d+(-of-\d+)?)?(\.gz|\.zlib)?"

    def table(self, file: File, dtype: str | None) -> "_Records":
        return _Records(file, dtype)

    def decode(self, encoding: str, dtype: str, blocks: Blocks) -> Sequence[Buffer]:
        """An encoding here is a `TokenFeature`'s. A block is one or more whole records."""
        records, record_ends = framing.unwrap(blocks.data)
        frame_ends, expected = framing.frame_ends(record_ends), blocks.counts.cumsum()
        if not len(frame_ends) or frame_ends[-1] != len(blocks.data):
            raise ValueError("a record's length is not what it was")
        feature = TokenFeature.of_encoding(encoding, dtype)
        values, ends = feature.decode(records, record_ends, int(expected[-1]))
        if not np.array_equal(ends[frame_ends.searchsorted(blocks.ends)], expected):
            raise ValueError("a record's length is not what it was")
        return [values]


class _Records:
    streams, has_schema = 1, False

    def __init__(self, file: File, dtype: str | None) -> None:
        self.file, self.dtype = file, dtype
        if not file.size and re.search(r"\.(gz|zlib)[^./]*$", file.path):
            raise truncated(file.path)  # a compressed stream of no records still has a header
        head = file.head(foreign.HEAD)
        self.in_place = foreign.is_tfrecord(head) or not foreign.is_deflated(head)
        self.first: list[bytes] = []
        for _, _, records, ends in self._unwrapped(1 << 16):
            self.first = [part.tobytes() for part in np.split(records, ends[:_SAMPLED])[:-1]]
            break
        self.kinds = example.kinds_in(file.path, self.first) if self.first else {}
        self.lists = [name for name, kind in self.kinds.items() if kind != base.TEXT]

    def sample(self, name: str) -> Lists | None:
        return example.sample(self.file.path, self.first, name, self.dtype)

    def runs(self, names: Sequence[str], stream: int) -> Iterator[Run]:
        chosen = [example.named(self.file.path, self.first, name, self.dtype) for name in names]
        latecomers = example.Latecomers(self.first[0])
        for before, offset, records, record_ends in self._unwrapped(base.RUN):
            run = latecomers.among(records, record_ends)
            bounds = offset + np.r_[0, framing.frame_ends(record_ends)]
            edges = run_starts(bounds[:-1] // _BLOCK)
            for feature in chosen:
                try:
                    values, ends = feature.decode(records, record_ends, len(records))
                except example.BadExample as error:
                    raise DataError(
                        f"{self.file.path}: record {before + error.number + 1} {error}. Write the "
                        "file again."
                    ) from error
                lists = Lists.of(values.copy(), ends)
                if self.in_place:
                    starts = bounds[edges[:-1]]
                    blocks = np.c_[np.r_[0, ends][edges[:-1]], starts, np.diff(bounds[edges])]
                    lists = lists._replace(blocks=blocks, encoding=feature.encoding(FRAMES))
                run[feature.name] = lists
            yield run

    def _unwrapped(self, step: int) -> Iterator[tuple[int, int, Array, Ints]]:
        """Yields runs of records and their ends, after the records and bytes that precede each."""
        path, pending, number, offset = self.file.path, bytearray(), 0, 0
        for data in self._stored(step) if self.in_place else self._inflated(step):
            pending += data
            length = foreign.length_in(bytes(pending[: framing.HEADER.size])) or 0
            if length > framing.LARGEST:
                raise DataError(f"{path} has a record of {length} bytes. Cut it up.")
            if len(pending) < length + framing.FRAME:
                continue
            try:
                records, ends = framing.unwrap(pending)
            except example.BadExample as error:
                raise base.damaged(path, f"record {number + error.number + 1} {error}") from error
            yield number, offset, records, ends
            used = int(framing.frame_ends(ends)[-1])
            del pending[:used]
            number, offset = number + len(ends), offset + used
        if pending:
            raise truncated(path)

    def _stored(self, step: int) -> Iterator[bytes]:
        for offset in range(0, self.file.size, step):
            yield self.file.read(offset, min(step, self.file.size - offset))

    def _inflated(self, step: int) -> Iterator[bytes]:
        """Takes gzip or zlib streams end to end, as `cat` joins them."""
        stream = zlib.decompressobj(foreign.GZIP_OR_ZLIB)
        try:
            for data in self._stored(step):
                while data:
                    if stream.eof:
                        stream = zlib.decompressobj(foreign.GZIP_OR_ZLIB)
                    yield stream.decompress(data, step)
                    data = stream.unused_data if stream.eof else stream.unconsumed_tail
            yield stream.flush()
        except zlib.error as error:
            raise base.damaged(self.file.path, error) from error
        if not stream.eof:
            raise truncated(self.file.path)
