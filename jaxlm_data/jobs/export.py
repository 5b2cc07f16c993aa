"""Rows as JSON Lines or TSV."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlm_data.rows.plan import Batch
from jaxlm_data.storage.files import abandon, atomic
from jaxlm_data.terminal import inert
from jaxlm_data.text.tokenizers import Base

_SPELLED = ("tokens", "targets", "encoder_tokens")


def _cell(text: str) -> str:
    """Escapes a token, so that it splits nothing and a spreadsheet takes it for no formula."""
    text = inert(text.replace("\\", "\\\\"))
    return re.sub(r"""^[=+\-@"']|\s""", lambda found: f"\\u{ord(found[0]):04x}", text)


def _names(rows: Batch, tokenizer: Base | None) -> list[str]:
    return [*rows, *(f"{name}_str" for name in _SPELLED if tokenizer and name in rows)]


def lines(rows: Batch, format: str, tokenizer: Base | None) -> Iterator[bytes]:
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


class Writer:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.paths, self.format, self.tokenizer = [path], path.suffix[1:], settings.get("tokenizer")
        self.stack = contextlib.ExitStack()
        temporary = self.stack.enter_context(atomic(path))
        self.file = self.stack.enter_context(open(temporary, "wb"))  # noqa: SIM115

    def add_rows(self, rows: Batch) -> None:
        if self.format == "tsv" and not self.file.tell():
            self.file.write("\t".join(map(_cell, _names(rows, self.tokenizer))).encode() + b"\n")
        self.file.writelines(lines(rows, self.format, self.tokenizer))

    def finish(self) -> None:
        self.stack.close()

    def close(self) -> None:
        abandon(self.stack)
