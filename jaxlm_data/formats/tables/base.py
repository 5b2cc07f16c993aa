"""Reads a file of records with named columns as a corpus, in which each record is a document.

Such files do not say where each record's tokens end, so the first opening scans one, and caches the
ends, the places of the values, and what the other columns say about padding and the loss. A format
only has to open its file as a `Table`. Where its values lie in plain blocks, they are then read in
place. Where they do not, `streams` decodes them.
"""

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Batch, Ints
from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign, meanings
from jaxlm_data.formats.base import LIBRARY, PLAIN, Files, Format, OpenOptions, Shard, StoredArray
from jaxlm_data.formats.meanings import Lists, ListsByColumn
from jaxlm_data.formats.tables import streams
from jaxlm_data.io.files import File
from jaxlm_data.log import progress

IDS, TEXT = "ids", "text"  # kinds of column. Any other kind is a word for error messages.
RUN = 1 << 20  # about how many bytes a format takes at a time

_USUAL = ("input_ids", "tokens", "token_ids", "ids", "text")


class Table:
    """An opened file, whose records are read a few columns at a time.

    Attributes:
        kinds: Of its columns, by name.
        lists: The columns that may have several numbers in a record.
        streams: How many parts it has that can each be read only from their start.
        has_schema: Whether `kinds` has the columns of all records, and not only of the first.
        stored_masks: The columns that can serve as `loss_mask` just as they are stored.
    """

    kinds: dict[str, str]
    lists: list[str]
    streams = 1
    has_schema = True
    stored_masks: Sequence[str] = ("loss_mask", "completion_mask", "assistant_masks")

    def runs(self, names: Sequence[str], stream: int) -> Iterator[ListsByColumn]:
        """Yields some of `lists`, a few megabytes at a time, or raises `DataError`.

        If they have blocks, the corpus reads them in place, and needs no stream after one scan. A
        format without a schema adds any other column to the run in which it first has values.
        """
        raise NotImplementedError

    def sample(self, name: str) -> Lists | None:
        """Returns a column of the first records, or None if it cannot be read."""
        runs = (run[name] for stream in range(self.streams) for run in self.runs([name], stream))
        try:
            return next((lists for lists in runs if len(lists.ends)), None)
        except DataError:
            return None

    def usual_column(self) -> str | None:
        """Returns the column that is meant as the tokens. If that is unfit, no other stands in."""
        ids = [name for name, kind in self.kinds.items() if kind == IDS]
        if "input_ids" in self.kinds:
            return "input_ids"
        if named := [name for name in _USUAL if name in ids]:
            return named[0]
        if TEXT in self.kinds.values():
            return None
        if unfit := [name for name in ("tokens", "token_ids") if name in self.kinds]:
            return unfit[0]
        if len(ids) == 1 and (ids[0] == "targets" or not meanings.describes_tokens(ids[0])):
            return ids[0]
        return None


def damage_error(path: str, cause: object) -> DataError:
    return DataError(f"{path} is truncated or damaged ({cause}). Copy or write it again.")


def with_nulls(path: str, name: str, ends: Ints) -> Lists:
    """Returns a column whose values cannot be read, which matters only if they are needed."""

    def refuse() -> NoReturn:
        raise DataError(
            f"{path} has nulls in its column {name!r}. Filter those rows out and save it again, or "
            "give it to `jaxlm-data prepare --task tokens --skip-bad`."
        )

    return Lists(ends, "", refuse)


class TableFormat(Format):
    """A format in which each record is a document. A subclass opens a file as a `Table`.

    Attributes:
        title: What messages call a file of it.
        for_text: The remedy for a file of text.
    """

    last_resort, has_records, version = True, True, 5
    title: str
    for_text = "Tokenize it with `jaxlm-data prepare`"

    def table(self, file: File, dtype: str | None) -> Table:
        raise NotImplementedError

    def begins(self, head: bytes) -> bool:
        """Whether a file's first bytes show it to be of this format."""
        kind = foreign.kind_of(head)
        return kind is not None and kind.name == self.title

    def claims(self, file: File, options: OpenOptions) -> bool:
        return self.matches(file.path) or self.begins(file.head(foreign.HEAD))

    def column_of_tokens(self, path: str, table: Table, key: str | None) -> str:
        """Takes `key`, else a usual name, else the only column of ids where there is no text."""
        kinds, what = table.kinds, f"{path} is {self.title}"
        ids = [name for name, kind in kinds.items() if kind == IDS]
        tokens = key or table.usual_column()
        if (tokens is None and TEXT in kinds.values()) or kinds.get(tokens or "") == TEXT:
            other = f", or name a column of ids with key= ({', '.join(ids)})" if ids else ""
            raise DataError(f"{what} of raw text, not token ids. {self.for_text}{other}.")
        if tokens is None or tokens not in ids:
            remedy = f"Name one of {ids} with key="
            if not ids or tokens in kinds:
                remedy = "Store the ids as flat arrays of integers"
                remedy += ", or name another column with key=" if ids else ""
            wanted = tokens or _USUAL[0]
            raise DataError(f"{what} without a column of ids {wanted!r}. It has {kinds}. {remedy}.")
        return tokens

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        if not self.begins(file.head(foreign.HEAD)):
            foreign.refuse_as_tokens(file)
        table = self.table(file, options.dtype)
        if not table.kinds:  # a writer's shard that got no records
            return Shard(file.path, {"tokens": StoredArray(file.path, "<i4", (0,))}, 0)
        tokens = self.column_of_tokens(file.path, table, options.key)
        words = _related_columns(table, tokens, options.ignore)
        # All that the scan depends on, which is thus its name in the cache.
        scan = {"kind": self.name, "version": self.version, "file": file.content_key()}
        scan |= {"tokens": tokens, "words": words, "dtype": options.dtype}
        index = cache.cached(scan, lambda: _scan(file, table, tokens, words), options.cache)
        facts, documents = cache.json_in(index["facts"]), len(index["ends"])
        words = _related_columns(table, tokens, options.ignore, facts["late"])
        meanings.refuse_late(file.path, {n: words[n] for n in facts["late"] if n in words})
        shard = Shard(file.path, {}, documents, {"scan": scan, "cache": options.cache})
        starts = facts["starts"]
        for name, column in facts["arrays"].items():
            array = StoredArray(file.path, facts["dtypes"][name], starts[-1:], name=column)
            if name in facts["encodings"]:  # it has blocks
                array.encoding, array.blocks = (
                    facts["encodings"][name],
                    index[name][:].reshape(-1, 3),
                )
                array.unit = 0 if array.encoding == PLAIN else array.size // max(1, documents)
            else:
                array.encoding, array.unit = LIBRARY, int(np.diff(starts).max(initial=0))
                array.notes = shard.notes | {"starts": starts, "source": digest(scan)}
                array.notes["columns"] = list(facts["arrays"].values())
            shard.arrays[name] = array
        meanings.apply_findings(shard, index)
        return shard

    def document_ends(self, shard: Shard, files: Files) -> list[Ints]:
        return [self.record_ends(files[shard.path], shard.notes)] if shard.documents else []

    def record_ends(self, file: File, notes: Mapping[str, Any]) -> Ints:
        """Returns where each record ends. The file is scanned again if the cache has lost that."""
        scan = notes["scan"]

        def again() -> cache.Pieces:
            return _scan(file, self.table(file, scan["dtype"]), scan["tokens"], scan["words"])

        return cache.cached(scan, again, notes["cache"])["ends"][:]

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        notes = array.notes

        def chunks(stream: int) -> Iterator[Batch]:
            table = self.table(files[array.path], notes["scan"]["dtype"])
            for run in table.runs(notes["columns"], stream):
                yield {name: run[name].values() for name in notes["columns"]}

        source = streams.StreamedFile(array.path, notes["source"], notes["starts"], chunks)
        return [streams.read(source, array.name, start, stop) for start, stop in ranges]


def _related_columns(
    table: Table, tokens: str, ignore: Collection[str], more: Sequence[str] = ()
) -> dict[str, str]:
    """As `meanings.related_columns`, for a table's columns and some `more`."""
    masks = filter(meanings.is_mask, table.kinds)
    return meanings.related_columns(
        tokens, [*table.lists, *masks, *more], ignore, table.usual_column()
    )


class _Choice(NamedTuple):
    """The columns that a scan reads."""

    tokens: str
    mask: str | None  # the column that is read as `loss_mask`, unless others add to it
    known: dict[str, str]  # the meaning of each column that is honoured
    empty: list[str]  # the columns that have no values in the first records

    @property
    def arrays(self) -> dict[str, str]:
        """The column of each array of the corpus."""
        return {"tokens": self.tokens} | ({"loss_mask": self.mask} if self.mask else {})


def _choose(path: str, table: Table, tokens: str, words: Mapping[str, str]) -> _Choice:
    """Finds what the related columns mean for `tokens`, or refuses them."""
    first = table.sample(tokens) if words else None
    if first is None:  # there are no records, or the scan will say what is wrong with them
        return _Choice(tokens, None, {}, [])
    sample = {name: table.sample(name) if name in table.lists else None for name in words}
    known = meanings.find_meanings(path, first, sample, words)
    is_main = tokens == table.usual_column() or tokens.endswith("input_ids")
    masks = {words[name]: name for name in known if is_main and table.kinds[name] == IDS}
    mask = next((masks[word] for word in table.stored_masks if word in masks), None)
    empty = [name for name, each in sample.items() if each and not each.size and name not in known]
    return _Choice(tokens, mask, known, empty if table.has_schema else [])


def _scan(file: File, table: Table, key: str, words: Mapping[str, str]) -> cache.Pieces:
    """Yields the records' ends, each array's blocks, the findings, and other facts as JSON."""
    choice = _choose(file.path, table, key, words)
    found = meanings.Findings(file.path, choice.known, choice.mask)
    dtypes: dict[str, str] = {}
    encodings: dict[str, str] = {}
    late: list[str] = []
    starts, size, judged = [0], 0, {key, *choice.known}
    yield from ((name, NO_INTS) for name in ("ends", *choice.arrays))
    with progress(f"Indexing {posixpath.basename(file.path)}", 0, "record", leave=False) as bar:
        for stream in range(table.streams):
            for run in table.runs([key, *choice.known, *choice.empty], stream):
                tokens = run[key]
                if new := [name for name in run if name not in judged and run[name].size]:
                    late += meanings.find_significant(key, run, new)
                    judged.update(new)
                for name, column in choice.arrays.items():
                    lists = run[column]
                    _check_fits_tokens(
                        file, column, lists, tokens, dtypes.setdefault(name, lists.dtype)
                    )
                    if lists.blocks is not None:
                        encodings[name] = lists.encoding
                        yield name, lists.blocks + np.array([size, 0, 0])
                yield from found.add(tokens, run)
                yield "ends", tokens.ends + size
                size += tokens.size
                bar.update(len(tokens.ends))
            starts.append(size)
    yield from found.close()
    facts: dict[str, Any] = {"starts": starts, "encodings": encodings}
    facts |= {"arrays": choice.arrays, "late": late}
    facts["dtypes"] = dict.fromkeys(choice.arrays, "<i4") | dtypes
    yield "facts", cache.json_piece(facts)


def _check_fits_tokens(file: File, name: str, lists: Lists, tokens: Lists, dtype: str) -> None:
    if not lists.dtype:
        lists.values()  # raises the cause
    if not np.array_equal(lists.ends, tokens.ends):
        raise DataError(
            f"{file.path}: {name!r} must have a value for each token, but in some records their "
            "numbers differ. Write it again."
        )
    if lists.dtype != dtype:
        raise DataError(
            f"{file.path}: {name!r} must have one type, but has both {np.dtype(dtype)} and "
            f"{np.dtype(lists.dtype)}. Write it again."
        )
