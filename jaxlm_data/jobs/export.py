"""Rows as JSON Lines or TSV."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.terminal import inert
from jaxlm_data.text.base import BaseTokenizer

FORMATS = ("jsonl", "tsv")
_SPELLED = ("tokens", "targets", "encoder_tokens")


def _cell(text: str) -> str:
    """Escapes a token, so that it splits nothing and a spreadsheet takes it for no formula."""
    text = inert(text.replace("\\", "\\\\"))
    return re.sub(r"""^[=+\-@"']|\s""", lambda found: f"\\u{ord(found[0]):04x}", text)


def names_of(columns: Collection[str], tokenizer: BaseTokenizer | None) -> list[str]:
    """Returns the fields that can be exported: the columns, and some of them as strings."""
    return [*columns, *(f"{name}_str" for name in _SPELLED if tokenizer and name in columns)]


def lines(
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
        self.file.writelines(lines(rows, self.format, self.tokenizer, self.fields))

    def finish(self) -> None:
        self.file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
