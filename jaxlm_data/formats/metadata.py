"""The `.metadata` file beside a shard of ours, with values for the documents that end in it.

Each line is the JSON `[name, values]`, with the next values of that name. A missing one is null.
A value is any JSON, within a limit on nesting.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlm_data.errors import DataError
from jaxlm_data.io.checksums import MEND, checked_chunks
from jaxlm_data.io.files import File
from jaxlm_data.io.text import split_lines, try_json

SUFFIX = ".metadata"
DEEPEST = 32  # lists and objects within each other, in one value
_LONGEST_LINE, _LINE_OF_NESTED = 1 << 16, 1 << 8  # values

Value = bool | int | float | str | list[Any] | dict[str, Any] | None


def path_beside(shard: Path) -> Path:
    return shard.with_name(shard.name + SUFFIX)


def append(path: Path, columns: Mapping[str, Sequence[Value]]) -> None:
    with open(path, "a", encoding="ascii", newline="\n") as file:
        for name, values in columns.items():
            step = _LONGEST_LINE if {list, dict}.isdisjoint(map(type, values)) else _LINE_OF_NESTED
            for start in range(0, len(values), step):
                line = [name, values[start : start + step]]
                file.write(json.dumps(line, separators=(",", ":")) + "\n")


def read(file: File, name: str, checksum: str) -> Iterator[list[Value]]:
    """Yields the values of one name, and then raises if the file fails its checksum."""
    prefix = f"[{json.dumps(name)},[".encode()
    for _, line in split_lines(checked_chunks(file, checksum), file.path):
        if line.startswith(prefix):
            yield _values(file, line)


def _values(file: File, line: bytes) -> list[Value]:
    pair = try_json(line, default=())
    if len(pair) != 2:
        raise damage_error(file.path, "a line is not JSON of a name and its values")
    return pair[1]


def damage_error(path: str, fault: str) -> DataError:
    return DataError(f"{path} is damaged ({fault}). {MEND}")
