"""What every reader is told."""

import codecs
import dataclasses
from collections.abc import Collection, Sequence

from jaxlm_data.checks import one_of
from jaxlm_data.errors import DataError
from jaxlm_data.lazy import cached_property
from jaxlm_data.text.fields import root_of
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

    def __post_init__(self) -> None:
        one_of("format", self.format, None, *FORMATS)
        one_of("documents", self.documents, "line", "paragraph", "file")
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

    def missing(self, names: Collection[str]) -> list[str]:
        return [field for field in self.fields or () if root_of(field, names) is None]

    def columns(self, table: str, names: Sequence[str]) -> list[str]:
        """As `wanted`, but a table must have each needed column, and only once."""
        if missing := self.missing(names):
            raise DataError(f"{table} has no column {missing[0]!r}. Choose --field from {names}.")
        wanted = self.wanted(names)
        for name in wanted:
            if name and wanted.count(name) > 1:
                raise DataError(f"{table} has more than one column {name!r}. Rename the others.")
        return wanted
