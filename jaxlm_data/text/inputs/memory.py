"""Records that Python hands over: a `datasets.Dataset`, or any iterable.

Workers are other processes, and a job may pass over its input twice. A data set can be sent to them
by its files' names. A generator cannot, so its records wait in a temporary file.
"""

import contextlib
import hashlib
import itertools
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from jaxlm_data.errors import DataError
from jaxlm_data.io.files import naming_read_errors
from jaxlm_data.owners import has_ended, owned_name
from jaxlm_data.text.inputs import base, containers
from jaxlm_data.text.inputs.base import MEMORY, BadRecord, Piece, Record, Records
from jaxlm_data.text.inputs.records import Reader, ReadOptions
from jaxlm_data.text.kept import kept_value

if TYPE_CHECKING:
    from datasets import Dataset

_AT_ONCE = 256  # rows
_SIMPLE = {str, int, float, bool, type(None)}
_SPOOL = ".jaxlm-data-records"
_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def _to_builtins(value: object) -> object:
    """Returns lists, dicts and numbers for arrays, tuples, mappings and NumPy's scalars."""
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, Mapping):
        return {key: _to_builtins(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _to_builtins(value.tolist())
    if isinstance(value, list | tuple):
        return list(value) if set(map(type, value)) <= _SIMPLE else list(map(_to_builtins, value))
    return value


def _to_record(item: object, options: ReadOptions) -> Record | BadRecord:
    """Fields that are not wanted keep only their names, for the errors that list them."""
    if not isinstance(item, Mapping):
        return BadRecord(f"a record must be a dict, but this is {item!r:.40}.")
    try:
        return dict.fromkeys(item) | {
            name: _to_builtins(item[name]) for name in options.wanted(item)
        }
    except RecursionError:
        return BadRecord("the record is nested too deeply, or holds itself.")


class ListReader(Reader):
    """Strings or dicts, which are read in this process."""

    writes_files = False

    def __init__(self, items: Iterable[object], options: ReadOptions) -> None:
        self._items = list(items)  # a vocabulary or the labels may take a pass of their own
        super().__init__([Piece("", MEMORY, len(self._items))], options)

    def cut(self, size: int) -> list[Piece]:
        (whole,) = self.files
        return [whole] if whole.size <= size else base.cut_evenly(whole, size, whole.size)

    def records(self, piece: Piece) -> Records:
        for number, item in enumerate(self._items[piece.start : piece.stop], piece.start + 1):
            if isinstance(item, str):
                yield number, str(item)
            elif isinstance(item, Mapping):
                yield number, _to_record(item, self.options)
            else:
                fault = f"a record must be a string or a dict, but this is {item!r:.40}."
                yield number, BadRecord(fault)


class DatasetReader(Reader):
    """A `datasets.Dataset`. It is sent to the workers, by its files' names if it has files."""

    def __init__(self, dataset: "Dataset", options: ReadOptions) -> None:
        identity = ["dataset", dataset._fingerprint, len(dataset)]
        paths = [file["filename"] for file in dataset.cache_files]
        self._is_transformed = dataset.format["type"] == "custom"  # its columns are its own then
        if not self._is_transformed:
            columns = options.columns("The data set", dataset.column_names)
            dataset = dataset.with_format(None).select_columns(columns)
        size = dataset.data.nbytes * len(dataset) // max(1, dataset.data.num_rows)
        super().__init__([Piece("", MEMORY, size)], options, identity, paths)
        self._dataset, self._schema = dataset, dataset.features.arrow_schema

    def cut(self, size: int) -> list[Piece]:
        (whole,) = self.files
        return [whole] if whole.size <= size else base.cut_evenly(whole, size, len(self._dataset))

    def records(self, piece: Piece) -> Records:
        stop = len(self._dataset) if piece.stop is None else piece.stop
        decode = containers.row_decoder(self._schema, self.options, parses_json=False)
        for start in range(piece.start, stop, _AT_ONCE):
            columns = self._dataset[start : min(start + _AT_ONCE, stop)]
            for number, values in enumerate(zip(*columns.values(), strict=True), start + 1):
                row = decode(dict(zip(columns, values, strict=True)))
                yield number, _to_record(row, self.options) if self._is_transformed else row


class SpoolReader(Reader):
    """Dicts that may come only once. They wait in a temporary file, which any worker can read.

    It has a line of JSON a record. A bad record is a string that says what is wrong with it.
    """

    def __init__(self, items: Iterable[object], options: ReadOptions) -> None:
        _remove_abandoned_spools()
        descriptor, self._path = tempfile.mkstemp(_SPOOL, f"{owned_name()}.")
        weakref.finalize(self, Path(self._path).unlink, missing_ok=True)  # not in a worker's copy
        digest, size = hashlib.sha256(), 0
        try:
            with open(descriptor, "wb", buffering=0) as file:
                for lines in _in_batches(_to_line(item, options) for item in items):
                    digest.update(lines)
                    size += len(lines)
                    self._write(file.fileno(), lines)
        except BaseException:
            self.close()
            raise
        super().__init__([Piece("", MEMORY, size)], options, ["records", digest.hexdigest()])

    def _write(self, descriptor: int, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        except OSError as error:
            raise OSError(
                f"Cannot keep the records in {self._path}: {error.strerror}. Set TMPDIR to a "
                "folder with room for them."
            ) from error

    def close(self) -> None:
        Path(self._path).unlink(missing_ok=True)

    def _lines(self, piece: Piece) -> Iterator[bytes]:
        if not os.path.exists(self._path):
            raise DataError(
                f"{self._path}, which holds the records, is not here. If workers run on other "
                "hosts, set TMPDIR to a folder that they share."
            )
        with naming_read_errors(self._path), open(self._path, "rb") as file:
            file.seek(piece.start)
            left = piece.size
            while left:
                line = file.readline()
                if not line.endswith(b"\n"):
                    raise DataError(f"{self._path}, which holds the records, was cut. Run again.")
                left -= len(line)
                yield line

    def cut(self, size: int) -> list[Piece]:
        (whole,) = self.files
        return base.cut_at(whole, size, itertools.accumulate(map(len, self._lines(whole))))

    def records(self, piece: Piece) -> Records:
        for number, line in enumerate(self._lines(piece), piece.before + 1):
            record = json.loads(line.decode(errors="surrogatepass"))
            yield number, BadRecord(record) if isinstance(record, str) else record


def _to_line(item: object, options: ReadOptions) -> bytes:
    record = _to_record(item, options)
    try:
        for name in options.kept:  # JSON would turn a key that is a number into a string
            kept_value(record, name)
        text = _JSON.encode(str(record) if isinstance(record, BadRecord) else record)
    except BadRecord as error:
        text = _JSON.encode(str(error))
    except (TypeError, ValueError, RecursionError) as error:
        text = _JSON.encode(f"a record may hold only text, numbers, lists and dicts ({error}).")
    return f"{text}\n".encode(errors="surrogatepass")


def _in_batches(lines: Iterable[bytes]) -> Iterator[bytes]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += len(line)
        if size >= 1 << 18:
            yield b"".join(batch)
            batch, size = [], 0
    yield b"".join(batch)


def _remove_abandoned_spools() -> None:
    """A process that was killed could not remove its own."""
    for path in Path(tempfile.gettempdir()).glob(f"*{_SPOOL}"):
        with contextlib.suppress(OSError):
            if has_ended(path.name):
                path.unlink()
