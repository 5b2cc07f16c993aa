"""Rows as JSON Lines or TSV."""

import contextlib
import json
import re
from collections.abc import Iterator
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


def _names(rows: Batch, tokenizer: BaseTokenizer | None) -> list[str]:
    return [*rows, *(f"{name}_str" for name in _SPELLED if tokenizer and name in rows)]


def lines(rows: Batch, format: str, tokenizer: BaseTokenizer | None) -> Iterator[bytes]:
    names = _names(rows, tokenizer)
    for i in range(len(next(iter(rows.values())))):
        flat = {name: values[i].ravel().tolist() for name, values in rows.items()}
        spelled = [tokenizer.pieces(flat[n]) for n in _SPELLED if tokenizer and n in rows]
        if format == "jsonl":
            fields = [*(values[i].tolist() for values in rows.values()), *spelled]
            line = json.dumps(dict(zip(names, fields, strict=True)), separators=(",", ":"))
        else:
            cells = [*(map(str, ids) for ids in flat.values()), *(map(_cell, s) for s in spelled)]
            line = "\t".join(map(" ".join, cells))
        yield f"{line}\n".encode()


class TextWriter:
    def __init__(self, path: Path, tokenizer: BaseTokenizer | None) -> None:
        self.paths, self.format, self.tokenizer = [path], path.suffix[1:], tokenizer
        self.file = open(path, "wb")  # noqa: SIM115

    def add_tokens(self, columns: Batch, ends: Ints | None) -> None:
        raise ValueError(f"{self.format} is for rows. Make them with Windows or Packed.")

    def add_rows(self, rows: Batch) -> None:
        if self.format == "tsv" and not self.file.tell():
            self.file.write("\t".join(map(_cell, _names(rows, self.tokenizer))).encode() + b"\n")
        self.file.writelines(lines(rows, self.format, self.tokenizer))

    def finish(self) -> None:
        self.file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
