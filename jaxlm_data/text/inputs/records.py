"""Any input as numbered records: each a string, a dict of fields, or a `BadRecord`."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

from jaxlm_data.errors import DataError
from jaxlm_data.io.files import LOCAL
from jaxlm_data.text.inputs import (
    columnar,
    conll,
    examples,
    json_array,
    json_lines,
    plain,
    table,
    tagging,
)
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records, Unhonoured
from jaxlm_data.text.inputs.options import ReadOptions

Document = TypeVar("Document")


class Reader:
    """Reads the records of some input, in pieces. It is sent to the workers, so it must pickle.

    Attributes:
        files: All of the input, before it is cut.
        identity: JSON that tells this input, as it is now, from all others.
        paths: The user's files that the records depend on.
    """

    mead: tagging.Mead | None = None
    skipping = "--skip-bad --overwrite begins again, and leaves such records out."

    def __init__(
        self,
        files: Sequence[Piece],
        options: ReadOptions,
        identity: Sequence[object] = (),
        paths: Sequence[str] = (),
    ) -> None:
        self.files, self.options = files, options
        self.identity, self.paths = list(identity), list(paths)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Removes any temporary file."""

    def cut(self, size: int) -> list[Piece]:
        """Cuts the input into pieces of about `size` bytes, where it can be cut."""
        return list(self.files)

    def records(self, piece: Piece) -> Records:
        raise NotImplementedError

    def _check_unchanged(self, piece: Piece) -> None:
        """Raises if the input is no longer what `identity` says."""

    def documents(
        self,
        pieces: Sequence[Piece],
        parse: Callable[[Record], Document | None],
        counts: collections.Counter[str],
    ) -> Iterator[tuple[Piece, int, Document | None]]:
        """Yields each record's place and document, which is None for one that is left out."""
        for piece in pieces:
            for number, record in self.records(piece):
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    document = None if record is None else parse(record)
                except BadRecord as error:
                    if not self.options.skip_bad:
                        self._check_unchanged(piece)
                        place = piece.place(number)
                        hint = "" if isinstance(error, Unhonoured) else f" ({self.skipping})"
                        raise DataError(f"{place}: {error}{hint}") from error
                    counts["skipped_bad"] += 1
                    document = None
                else:
                    if document is None:
                        counts["skipped_empty"] += 1
                yield piece, number, document

    def scan(self, parse: Callable[[Record], Document | None]) -> Iterator[Document]:
        """Yields every document, for what must be known before any is encoded."""
        for _, _, document in self.documents(self.files, parse, collections.Counter()):
            if document is not None:
                yield document


class FileReader(Reader):
    """Reads files, which must stay as they are now."""

    def __init__(
        self, files: Sequence[Piece], options: ReadOptions, mead: tagging.Mead | None
    ) -> None:
        self.mead = mead
        paths = [*(file.path for file in files), *(mead.files(files) if mead else ())]
        self._stamps = {path: LOCAL.stamp(path) or (0, None) for path in paths}
        for file in files:  # it may have changed since it was found
            self._stamps[file.path] = file.size, self._stamps[file.path][1]
        identity = [(path, *stamp) for path, stamp in self._stamps.items()]
        super().__init__(files, options, identity, list(self._stamps))

    def _check_unchanged(self, piece: Piece) -> None:
        for path in [piece.path, *(self.mead.files([piece]) if self.mead else ())]:
            if LOCAL.stamp(path) != self._stamps.get(path):
                raise DataError(
                    f"{path} changed while it was being tokenized. Wait until it is whole, and run "
                    "the command again with --overwrite."
                )

    def cut(self, size: int) -> list[Piece]:
        pieces = []
        for file in self.files:
            if self.mead or file.size <= size:
                pieces.append(file)
            else:
                pieces += _FORMATS[file.format].cut(file, size, self.options)
        return pieces

    def records(self, piece: Piece) -> Records:
        """A file that has changed is an error, before any fault that the change caused."""
        if self.mead:
            records = self.mead.read(piece, self.options.encoding)
        else:
            records = _FORMATS[piece.format].read(piece, self.options)
        try:
            yield from records
        except DataError:
            self._check_unchanged(piece)
            raise
        self._check_unchanged(piece)


def _whole(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return [file]


class _Format(NamedTuple):
    read: Callable[[Piece, ReadOptions], Records]
    cut: Callable[[Piece, int, ReadOptions], list[Piece]] = _whole


# A format is an entry here, and its suffixes in `discover`.
_FORMATS = {
    "text": _Format(plain.read, plain.cut),
    "jsonl": _Format(json_lines.read, json_lines.cut),
    "json": _Format(json_array.read),
    "csv": _Format(table.read),
    "tsv": _Format(table.read),
    "parquet": _Format(columnar.read_parquet, columnar.cut_parquet),
    "arrow": _Format(columnar.read_arrow, columnar.cut_arrow),
    "array_record": _Format(examples.read_array_record, examples.cut_array_record),
    "tfrecord": _Format(examples.read_tfrecord, examples.cut_tfrecord),
    "conll": _Format(conll.read, conll.cut),
}
