"""What a job's shards are written as."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.checks import integer
from jaxlm_data.formats import metadata
from jaxlm_data.formats.base import WriteOptions, Writer
from jaxlm_data.formats.metadata import Value
from jaxlm_data.formats.registry import formats
from jaxlm_data.terminal import inert
from jaxlm_data.text.tokenizers.base import BaseTokenizer

# ----
# Rows as JSON Lines or TSV.


FORMATS = ("jsonl", "tsv")
_SPELLED = ("tokens", "targets", "encoder_tokens")


def _cell(text: str) -> str:
    """Escapes a token, so that it splits nothing and a spreadsheet takes it for no formula."""
    text = inert(text.replace("\\", "\\\\"))
    return re.sub(r"""^[=+\-@"']|\s""", lambda found: f"\\u{ord(found[0]):04x}", text)


def names_of(columns: Collection[str], tokenizer: BaseTokenizer | None) -> list[str]:
    """Returns the fields that can be exported: the columns, and some of them as strings."""
    return [*columns, *(f"{name}_str" for name in _SPELLED if tokenizer and name in columns)]


def text_lines(
    rows: Batch, format: str, tokenizer: BaseTokenizer | None, fields: Sequence[str] | None
) -> Iterator[bytes]:
    names = fields or names_of(rows, tokenizer)
    spelled = {f"{name}_str": name for name in _SPELLED if name in rows and f"{name}_str" in names}
    for i in range(len(next(iter(rows.values())))):
        strings = {}
        if tokenizer:
            strings = {k: tokenizer.pieces(rows[n][i].ravel().tolist()) for k, n in spelled.items()}
        if format == "jsonl":
            record = {n: strings[n] if n in strings else rows[n][i].tolist() for n in names}
            line = json.dumps(record, separators=(",", ":"))
        else:
            cells = [
                map(_cell, strings[n]) if n in strings else map(str, rows[n][i].ravel().tolist())
                for n in names
            ]
            line = "\t".join(map(" ".join, cells))
        yield f"{line}\n".encode()


class TextWriter:
    def __init__(
        self, path: Path, tokenizer: BaseTokenizer | None, fields: Sequence[str] | None
    ) -> None:
        self.paths, self.format, self.tokenizer = [path], path.suffix[1:], tokenizer
        self.fields = fields
        self.file = open(path, "wb")  # noqa: SIM115

    def add_tokens(self, columns: Batch, ends: Ints | None) -> None:
        raise NotImplementedError  # `write` gives these formats only rows

    def add_rows(self, rows: Batch) -> None:
        if self.format == "tsv" and not self.file.tell():
            names = self.fields or names_of(rows, self.tokenizer)
            self.file.write("\t".join(map(_cell, names)).encode() + b"\n")
        self.file.writelines(text_lines(rows, self.format, self.tokenizer, self.fields))

    def finish(self) -> None:
        self.file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()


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
        self._format = None if format in FORMATS else formats()[format]
        self.suffix = self._format.suffix if self._format else f".{format}"

    def identity(self) -> dict[str, Any]:
        recorded = {"recorded": self.tokenizer.record()} if self.tokenizer else {}
        return self.settings | recorded | ({"fields": self.fields} if self.fields else {})

    def writer(self, path: Path) -> Writer:
        if self._format is None:
            return TextWriter(path, self.tokenizer, self.fields)
        return self._format.writer(path, WriteOptions(**self.settings))


def add_metadata(writer: Writer, columns: Mapping[str, Sequence[Value]]) -> None:
    """Appends to the file beside a shard of any format, and makes it one of the shard's files."""
    if columns:
        path = metadata.path_beside(writer.paths[0])
        if path not in writer.paths:
            writer.paths.append(path)
        metadata.append(path, columns)


def writable_formats() -> list[str]:
    return [*(name for name, format in formats().items() if format.suffix), *FORMATS]


def writer_settings(compress: bool, record_tokens: int) -> dict[str, Any]:
    return {"compress": bool(compress), "record_tokens": integer("record_tokens", record_tokens, 1)}


def megabytes(size: float) -> int:
    if not 0 < size < math.inf:
        raise ValueError(f"shard_size must be a positive number of megabytes, but is {size!r}.")
    return max(1, int(size * 1e6))


def narrowest(largest_id: int) -> str:
    return next(name for name in ("|u1", "<u2", "<u4") if largest_id <= np.iinfo(name).max)
