"""TFRecord files of `tf.train.Example` as a corpus, plain or in a gzip or zlib stream.

One scan finds the records of a plain file, and the core then reads them in place. Both checksums of
a record are checked by the scan, and again whenever it is read.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxlm_data.formats import foreign
from jaxlm_data.formats.base import FRAMES, Blocks, Buffer
from jaxlm_data.formats.records import example, framing
from jaxlm_data.formats.records.example import StoredRecords, TokenFeature
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import base
from jaxlm_data.io.files import File


@register_format
class TFRecord(base.TableFormat):
    name, title = "tfrecord", foreign.TFRECORD.name
    pattern = rf".*\.{foreign.SUFFIXES[name]}"

    def table(self, file: File, dtype: str | None) -> base.Table:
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


class _Records(example.ExampleTable):
    int64_encoding, block_size = FRAMES, 512

    def __init__(self, file: File, dtype: str | None) -> None:
        self._file, some = file, next(framing.read(file, 1 << 16), None)
        first = np.split(np.asarray(some.data), some.ends[: example.SAMPLED])[:-1] if some else []
        super().__init__(file.path, [record.tobytes() for record in first], dtype)

    def stored_records(self) -> Iterator[StoredRecords]:
        return framing.read(self._file, base.RUN)
