"""Parquet files, through pyarrow, for `Corpus` and `prepare` alike.

Pages are encoded, so nothing is read in place, and each row group is a stream. pyarrow believes the
counts in a file's footer, which has no checksum: one wrong bit there makes it give fewer rows with
no error. So `RowGroups` holds the counts against each other, and against what is read.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlm_data.errors import optional
from jaxlm_data.formats import foreign
from jaxlm_data.formats.meanings import Lists, ListsByColumn
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import arrow, base
from jaxlm_data.io.files import File, FileStream

if TYPE_CHECKING:
    import pyarrow

_AT_ONCE = 1 << 19  # values


class RowGroups:
    """An opened Parquet file.

    Attributes:
        counts: The rows in each group.
    """

    def __init__(self, file: File) -> None:
        parquet = optional("pyarrow.parquet", "parquet", f"Reading {file.path}")
        self.path = file.path
        with arrow.reporting_damage(self.path):
            self._reader = parquet.ParquetFile(
                FileStream(file),
                buffer_size=base.RUN,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            self.schema, metadata = self._reader.schema_arrow, self._reader.metadata
            self.names = self.schema.names
            self.counts = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            if sum(self.counts) != metadata.num_rows or (metadata.num_rows and not self.names):
                raise ValueError("its row groups do not add up")

    def size_of(self, group: int) -> int:
        """Returns the bytes in a row group, without compression."""
        return self._reader.metadata.row_group(group).total_byte_size

    def batches(
        self, group: int, names: Sequence[str] | None, rows: int
    ) -> Iterator["pyarrow.RecordBatch"]:
        """Yields some columns of a row group, or all for None, so many rows at a time."""
        found = 0
        with arrow.reporting_damage(self.path):
            for batch in self._reader.iter_batches(rows, [group], names, use_threads=False):
                found += len(batch)
                yield batch
            if found != self.counts[group]:
                raise ValueError(f"row group {group} has {found} of {self.counts[group]} rows")


@register_format
class Parquet(base.TableFormat):
    name, title = "parquet", foreign.PARQUET.name
    pattern = rf".*\.{foreign.SUFFIXES[name]}"

    def table(self, file: File, dtype: str | None) -> base.Table:
        return _ParquetTable(file)


class _ParquetTable(base.Table):
    def __init__(self, file: File) -> None:
        self._path, self._groups = file.path, RowGroups(file)
        self.kinds, self.lists = arrow.describe(file.path, self._groups.schema)
        self.streams = len(self._groups.counts)

    def runs(self, names: Sequence[str], stream: int) -> Iterator[ListsByColumn]:
        # An id takes about two bytes. The column's own metadata has the true count, but pyarrow
        # aborts the process there if that is damaged.
        values = max(1, self._groups.size_of(stream) // 2)
        rows = max(1, min(_AT_ONCE * self._groups.counts[stream] // values, 1 << 16))
        for batch in self._groups.batches(stream, list(names), rows):
            with arrow.reporting_damage(self._path):
                run = {name: self._lists(name, arrow.storage_of(batch[name])) for name in names}
            yield run

    def _lists(self, name: str, column: "pyarrow.Array") -> Lists:
        values, lengths = column.flatten(), column.value_lengths()
        ends = np.cumsum(lengths.fill_null(0) if column.null_count else lengths, dtype=np.int64)
        if column.null_count or values.null_count:
            return base.with_nulls(self._path, name, ends)
        if not arrow.dtype_of(values.type):
            return Lists(ends, "", values.to_numpy)
        return Lists.of(values.to_numpy(zero_copy_only=False), ends)
