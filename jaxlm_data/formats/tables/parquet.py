"""Parquet files, through pyarrow. Their pages are encoded, so each row group is a stream."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlm_data.errors import DataError, optional
from jaxlm_data.formats import foreign
from jaxlm_data.formats.meanings import Lists, Run
from jaxlm_data.formats.registry import register_format
from jaxlm_data.formats.tables import base
from jaxlm_data.formats.tables.base import TableFormat
from jaxlm_data.io.files import File, FileStream

if TYPE_CHECKING:
    import pyarrow

_AT_ONCE = 1 << 19  # values


@register_format
class Parquet(TableFormat):
    name, title = "parquet", foreign.PARQUET.name
    pattern = r".*\.(parquet|parq|pq)(-\d+-of-\d+)?"

    def table(self, file: File, dtype: str | None) -> "_RowGroups":
        return _RowGroups(file)


class _RowGroups:
    in_place, has_schema = False, True

    def __init__(self, file: File) -> None:
        parquet = optional("pyarrow.parquet", "parquet", f"Reading {file.path}")
        self.path, self.arrow = file.path, optional("pyarrow", "parquet", f"Reading {file.path}")
        with self._reading():
            self.reader = parquet.ParquetFile(
                FileStream(file),
                buffer_size=base.RUN,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            types = {field.name: field.type for field in self.reader.schema_arrow}
            self.kinds = {name: self._kind(type) for name, type in types.items()}
            self.lists = [name for name, type in types.items() if self._has_numbers(type)]
            self.streams, metadata = self.reader.num_row_groups, self.reader.metadata
            rows = sum(metadata.row_group(i).num_rows for i in range(self.streams))
        if rows != metadata.num_rows or (rows and not self.kinds):
            raise base.damaged(self.path, "its row groups do not add up")

    def _is_list(self, type: "pyarrow.DataType") -> bool:
        types = self.arrow.types
        is_view = types.is_list_view(type) or types.is_large_list_view(type)
        is_plain = types.is_list(type) or types.is_large_list(type)
        return is_plain or is_view or types.is_fixed_size_list(type)

    def _is_number(self, type: "pyarrow.DataType") -> bool:
        types = self.arrow.types
        return types.is_integer(type) or types.is_floating(type) or types.is_boolean(type)

    def _has_numbers(self, type: "pyarrow.DataType") -> bool:
        return self._is_list(type) and (
            self._is_number(type.value_type) or self._is_list(type.value_type)
        )

    def _kind(self, type: "pyarrow.DataType") -> str:
        types, is_list = self.arrow.types, self._is_list(type)
        item = type.value_type if is_list else type
        if is_list and types.is_integer(item):
            return base.IDS
        if types.is_string(item) or types.is_large_string(item) or types.is_struct(item):
            return base.TEXT
        return str(type)

    def sample(self, name: str) -> Lists | None:
        return base.first_run(self, name)

    def runs(self, names: Sequence[str], stream: int) -> Iterator[Run]:
        with self._reading():
            group, rows = self.reader.metadata.row_group(stream), 0
            # An id takes about two bytes. `group.column(i)` has the true count, but pyarrow aborts
            # the process there if the column's metadata is damaged.
            values = max(1, group.total_byte_size // 2)
            step = max(1, min(_AT_ONCE * group.num_rows // values, 1 << 16))
            for batch in self.reader.iter_batches(step, [stream], list(names), use_threads=False):
                rows += len(batch)
                yield {name: self._lists(name, batch[name]) for name in names}
        if rows != group.num_rows:
            raise base.damaged(self.path, f"row group {stream} lacks some of its rows")

    def _lists(self, name: str, column: "pyarrow.Array") -> Lists:
        values, lengths = column.flatten(), column.value_lengths()
        ends = np.cumsum(lengths.fill_null(0) if column.null_count else lengths, dtype=np.int64)
        if column.null_count or values.null_count:
            return base.with_nulls(self.path, name, ends)
        if not self._is_number(values.type):
            return Lists(ends, "", values.to_numpy)
        return Lists.of(values.to_numpy(zero_copy_only=False), ends)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except (self.arrow.ArrowException, OSError, ValueError, KeyError) as error:
            raise base.damaged(self.path, str(error).strip()) from error
