"""What a job reads its input through: a `Reader` of numbered records, and its options.

A record is a string, a dict of fields, or a `BadRecord`. Readers yield a bad record rather than
raise it, so that it can be left out and the rest read on. It keeps its number even then, since a
document's number is that of its record.
"""

import codecs
import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Self, TypeVar

from jaxlm_data.checks import one_of
from jaxlm_data.errors import DataError, spell
from jaxlm_data.lazy import cached_property
from jaxlm_data.text.choices import DOCUMENTS
from jaxlm_data.text.fields import root_of
from jaxlm_data.text.inputs import tagging
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records, Unhonoured
from jaxlm_data.text.inputs.discover import FORMATS


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How files become records."""

    format: str | None  # None goes by each file's suffix
    documents: str  # what a record is in plain text
    encoding: str
    skip_bad: bool
    fields: Sequence[str] | None  # those that are needed; None for all
    optional: Sequence[str] = ()  # those that are read too, where there are any
    ignore: Sequence[str] = ()  # files and fields to pass over
    drops_nulls: bool = False  # those that a table adds within a column, for other rows' keys
    kept: Sequence[str] = ()  # those that are only stored, and must stay as they are

    def __post_init__(self) -> None:
        one_of("format", self.format, None, *FORMATS)
        one_of("documents", self.documents, *DOCUMENTS)
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(
                f"There is no encoding {self.encoding!r}. Try utf-8 or latin-1."
            ) from None

    def wanted(self, names: Collection[str]) -> list[str]:
        """Returns those of a record's or a table's names that are to be read."""
        if self.fields is None:
            return list(names)
        roots = {root_of(path, names) for path in self._nested}
        return [name for name in names if name in self._heeded or name in roots]

    @cached_property
    def _heeded(self) -> set[str]:
        return {*(self.fields or ()), *self.optional}

    @cached_property
    def _nested(self) -> list[str]:
        return [name for name in self._heeded if "." in name]

    def drops_nulls_of(self, column: str) -> bool:
        return self.drops_nulls and all(root_of(k, [column]) is None for k in self.kept)

    def missing(self, names: Collection[str]) -> list[str]:
        return [field for field in self.fields or () if root_of(field, names) is None]

    def columns(self, table: str, names: Sequence[str]) -> list[str]:
        """As `wanted`, but a table must have each needed column, and only once."""
        if missing := self.missing(names):
            remedy = f"Choose {spell('field')} from {names}."
            raise DataError(f"{table} has no column {missing[0]!r}. {remedy}")
        wanted = self.wanted(names)
        for name in wanted:
            if name and wanted.count(name) > 1:
                raise DataError(f"{table} has more than one column {name!r}. Rename the others.")
        return wanted


Document = TypeVar("Document")


class Reader:
    """Reads the records of some input, in pieces. It is sent to the workers, so it must pickle.

    Attributes:
        files: All of the input, before it is cut.
        identity: JSON that tells this input, as it is now, from all others.
        paths: The user's files that the records depend on.
    """

    mead: tagging.Mead | None = None
    writes_files = True  # so that a second attempt has to overwrite those of the first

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

    def _how_to_skip(self) -> str:
        skip = spell("skip_bad", True)
        if self.writes_files:
            again = spell("overwrite", True)
            return f"{skip} with {again} begins again, and leaves such records out."
        return f"{skip} leaves such records out."

    def documents(
        self,
        pieces: Sequence[Piece],
        parse: Callable[[Record], Document | None],
        counts: collections.Counter[str],
        watch: Callable[[Record | BadRecord | None], None] | None = None,
    ) -> Iterator[tuple[Piece, int, Document | None]]:
        """Yields each record's place and document, which is None for one that is left out.

        Args:
            watch: Is given each record as it was read.
        """
        for piece in pieces:
            for number, record in self.records(piece):
                if watch:
                    watch(record)
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    document = None if record is None else parse(record)
                except BadRecord as error:
                    if not self.options.skip_bad:
                        self._check_unchanged(piece)
                        hint = "" if isinstance(error, Unhonoured) else f" ({self._how_to_skip()})"
                        raise DataError(f"{piece.place(number)}: {error}{hint}") from error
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
