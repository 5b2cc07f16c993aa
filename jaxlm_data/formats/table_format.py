"""What the formats of `tables.Table` share: each record is a document, found by one scan."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Batch, Ints
from jaxlm_data.errors import DataError
from jaxlm_data.formats import decoded, findings, foreign, meanings, tables
from jaxlm_data.formats.base import LIBRARY, PLAIN, Files, Format, OpenOptions, Shard, StoredArray
from jaxlm_data.formats.meanings import Lists
from jaxlm_data.formats.tables import Table
from jaxlm_data.io.files import File
from jaxlm_data.terminal import progress


class TableFormat(Format):
    """A subclass opens a file as a `Table`.

    Attributes:
        title: What messages call a file of it.
        for_text: The remedy for a file of text.
    """

    last_resort, version = True, 4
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

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        if not self.begins(file.head(foreign.HEAD)):
            foreign.refuse_as_tokens(file)
        table = self.table(file, options.dtype)
        if not table.kinds:  # a writer's shard that got no records
            return Shard(file.path, {"tokens": StoredArray(file.path, "<i4", (0,))}, 0)
        what = f"{file.path} is {self.title}"
        tokens = tables.column_of_tokens(what, table.kinds, options.key, self.for_text)
        words = tables.related(table, tokens, options.ignore)
        # All that the scan depends on, which is thus its name in the cache.
        scan = {"kind": self.name, "version": self.version, "file": file.content_key()}
        scan |= {"tokens": tokens, "words": words, "dtype": options.dtype}
        index = cache.cached(scan, lambda: _scan(file, table, tokens, words), options.cache)
        facts, documents = cache.json_in(index["facts"]), len(index["ends"])
        words = tables.related(table, tokens, options.ignore, facts["late"])
        meanings.refuse_late(file.path, {n: words[n] for n in facts["late"] if n in words})
        shard = Shard(file.path, {}, documents, {"scan": scan, "cache": options.cache})
        starts = facts["starts"]
        for name, column in facts["arrays"].items():
            array = StoredArray(file.path, facts["dtypes"][name], starts[-1:], name=column)
            if table.in_place:
                array.encoding = facts["encodings"].get(name, PLAIN)
                array.blocks = index[name].reshape(-1, 3)
                array.unit = 0 if array.encoding == PLAIN else array.size // max(1, documents)
            else:
                array.encoding, array.unit = LIBRARY, int(np.diff(starts).max(initial=0))
                array.notes = {"starts": starts, "scan": cache.digest(scan), "dtype": options.dtype}
                array.notes["columns"] = list(facts["arrays"].values())
            shard.arrays[name] = array
        findings.apply(shard, index)
        return shard

    def document_ends(self, shard: Shard, files: Files) -> list[Ints]:
        if not shard.documents:
            return []
        file, scan = files[shard.path], shard.notes["scan"]

        def again() -> cache.Pieces:
            return _scan(file, self.table(file, scan["dtype"]), scan["tokens"], scan["words"])

        return [cache.cached(scan, again, shard.notes["cache"])["ends"]]

    def read(self, array: StoredArray, ranges: list[tuple[int, int]], files: Files) -> list[Array]:
        notes = array.notes

        def chunks(stream: int) -> Iterator[Batch]:
            for run in self.table(files[array.path], notes["dtype"]).runs(notes["columns"], stream):
                yield {name: run[name].values() for name in notes["columns"]}

        source = decoded.Source(array.path, notes["scan"], notes["starts"], chunks)
        return [decoded.read(source, array.name, start, stop) for start, stop in ranges]


def _scan(file: File, table: Table, key: str, words: Mapping[str, str]) -> cache.Pieces:
    """Yields the records' ends, each array's blocks, the findings, and other facts as JSON."""
    choice = tables.choose(file.path, table, key, words)
    found = findings.Findings(file.path, choice.known, choice.mask)
    dtypes: dict[str, str] = {}
    encodings: dict[str, str] = {}
    late: list[str] = []
    starts, size, judged = [0], 0, {key, *choice.known}
    yield from ((name, NO_INTS) for name in ("ends", *choice.arrays))
    with progress(f"Indexing {posixpath.basename(file.path)}", 0, "record") as bar:
        bar.leave = False
        for stream in range(table.streams):
            for run in table.runs([key, *choice.known, *choice.empty], stream):
                tokens = run[key]
                if new := [name for name in run if name not in judged and run[name].size]:
                    late += meanings.mattering(key, run, new)
                    judged.update(new)
                for name, column in choice.arrays.items():
                    lists = run[column]
                    _check(file, column, lists, tokens, dtypes.setdefault(name, lists.dtype))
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


def _check(file: File, name: str, lists: Lists, tokens: Lists, dtype: str) -> None:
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
