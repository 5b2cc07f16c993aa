"""What a job's shards are written as."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.checks import integer
from jaxlm_data.formats import metadata
from jaxlm_data.formats.base import WriteOptions, Writer
from jaxlm_data.formats.metadata import Value
from jaxlm_data.formats.registry import formats
from jaxlm_data.jobs import export
from jaxlm_data.text.base import BaseTokenizer


class Output:
    """A format with its settings. It is sent to the workers.

    Args:
        settings: The fields of `WriteOptions`. They are part of the job's identity.
        tokenizer: For the text formats.
        fields: The columns of rows to write, if not all.
    """

    def __init__(
        self,
        format: str,
        settings: dict[str, Any],
        tokenizer: BaseTokenizer | None = None,
        fields: list[str] | None = None,
    ) -> None:
        self.name, self.settings, self.tokenizer = format, settings, tokenizer
        self.fields = fields
        self._format = None if format in export.FORMATS else formats()[format]
        self.suffix = self._format.suffix if self._format else f".{format}"

    def identity(self) -> dict[str, Any]:
        recorded = {"recorded": self.tokenizer.record()} if self.tokenizer else {}
        return self.settings | recorded | ({"fields": self.fields} if self.fields else {})

    def writer(self, path: Path) -> Writer:
        if self._format is None:
            return export.TextWriter(path, self.tokenizer, self.fields)
        return self._format.writer(path, WriteOptions(**self.settings))


def add_metadata(writer: Writer, columns: Mapping[str, Sequence[Value]]) -> None:
    """Appends to the file beside a shard of any format, and makes it one of the shard's files."""
    if columns:
        path = metadata.path_beside(writer.paths[0])
        if path not in writer.paths:
            writer.paths.append(path)
        metadata.append(path, columns)


def writable_formats() -> list[str]:
    return [*(name for name, format in formats().items() if format.suffix), *export.FORMATS]


def writer_settings(compress: bool, record_tokens: int) -> dict[str, Any]:
    return {"compress": bool(compress), "record_tokens": integer("record_tokens", record_tokens, 1)}


def megabytes(size: float) -> int:
    if not 0 < size < math.inf:
        raise ValueError(f"shard_size must be a positive number of megabytes, but is {size!r}.")
    return max(1, int(size * 1e6))


def narrowest(largest_id: int) -> str:
    return next(name for name in ("|u1", "<u2", "<u4") if largest_id <= np.iinfo(name).max)
