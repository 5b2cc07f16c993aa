"""Files of records with named columns: what a format gives, and which columns hold a corpus."""

import atexit
import bisect
import collections
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import NO_INTS, Array, Batch, Ints
from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign, meanings
from jaxlm_data.formats.base import LIBRARY, PLAIN, Files, Format, OpenOptions, Shard, StoredArray
from jaxlm_data.formats.meanings import Lists, Run
from jaxlm_data.io.files import File
from jaxlm_data.io.threads import ReadingLock
from jaxlm_data.terminal import progress

IDS, TEXT = "ids", "text"  # kinds of column. Any other kind is a word for error messages.
RUN = 1 << 20  # about how many bytes a format takes at a time

_USUAL = ("input_ids", "tokens", "token_ids", "ids", "text")
_READ_IN_PLACE = ("loss_mask", "completion_mask", "assistant_masks")  # ours, and two of TRL's


class Table(Protocol):
    """An opened file.

    Attributes:
        kinds: Of its columns, by name.
        lists: The columns that may have several numbers in a record.
        streams: How many parts it has that can each be read only from their start.
        in_place: Whether its `Lists` have blocks, so that no stream is needed after one scan.
        has_schema: Whether `kinds` has the columns of all records, and not only of the first.
    """

    kinds: dict[str, str]
    lists: list[str]
    streams: int
    in_place: bool
    has_schema: bool

    def runs(self, names: Sequence[str], stream: int) -> Iterator[Run]:
        """Yields some of `lists`, a few megabytes at a time, or raises `DataError`.

        A format without a schema adds any other column to the run in which it first has values.
        """

    def sample(self, name: str) -> Lists | None:
        """Returns a column of the first records, or None if it cannot be read."""


def first_run(table: Table, name: str) -> Lists | None:
    runs = (run[name] for stream in range(table.streams) for run in table.runs([name], stream))
    try:
        return next((lists for lists in runs if len(lists.ends)), None)
    except DataError:
        return None


class Choice(NamedTuple):
    tokens: str
    mask: str | None  # the column that is read as `loss_mask`, unless others add to it
    known: dict[str, str]  # the meaning of each column that is honoured
    empty: list[str]  # the columns that have no values in the first records

    @property
    def arrays(self) -> dict[str, str]:
        """The column of each array of the corpus."""
        return {"tokens": self.tokens} | ({"loss_mask": self.mask} if self.mask else {})


def related(
    table: Table, tokens: str, ignore: Collection[str], more: Sequence[str] = ()
) -> dict[str, str]:
    """As `meanings.related`, for a table's columns and some `more`."""
    masks = filter(meanings.is_mask, table.kinds)
    return meanings.related(tokens, [*table.lists, *masks, *more], ignore, _usual(table.kinds))


def choose(path: str, table: Table, tokens: str, words: Mapping[str, str]) -> Choice:
    """Finds what the `related` columns mean for `tokens`, or refuses them."""
    first = table.sample(tokens) if words else None
    if first is None:  # there are no records, or the scan will say what is wrong with them
        return Choice(tokens, None, {}, [])
    sample = {name: table.sample(name) if name in table.lists else None for name in words}
    known = meanings.understand(path, first, sample, words)
    is_main = tokens == _usual(table.kinds) or tokens.endswith("input_ids")
    masks = {words[name]: name for name in known if is_main and table.kinds[name] == IDS}
    mask = next((masks[word] for word in _READ_IN_PLACE if word in masks), None)
    empty = [name for name, each in sample.items() if each and not each.size and name not in known]
    return Choice(tokens, mask, known, empty if table.has_schema else [])


def column_of_tokens(what: str, kinds: Mapping[str, str], key: str | None, for_text: str) -> str:
    """Takes `key`, else a usual name, else the only column of ids where there is no text."""
    ids = [name for name, kind in kinds.items() if kind == IDS]
    has_text = TEXT in kinds.values()
    tokens = key or _usual(kinds)
    if (tokens is None and has_text) or kinds.get(tokens or "") == TEXT:
        other = f", or name a column of ids with key= ({', '.join(ids)})" if ids else ""
        raise DataError(f"{what} of raw text, not token ids. {for_text}{other}.")
    if tokens is None or tokens not in ids:
        remedy = f"Name one of {ids} with key="
        if not ids or tokens in kinds:
            remedy = "Store the ids as flat arrays of integers"
            remedy += ", or name another column with key=" if ids else ""
        wanted = tokens or _USUAL[0]
        raise DataError(
            f"{what} without a column of ids {wanted!r}. It has {dict(kinds)}. {remedy}."
        )
    return tokens


def _usual(kinds: Mapping[str, str]) -> str | None:
    """Returns the column that is meant as the tokens. If that is unfit, no other stands in."""
    ids = [name for name, kind in kinds.items() if kind == IDS]
    if "input_ids" in kinds:
        return "input_ids"
    if named := [name for name in _USUAL if name in ids]:
        return named[0]
    if TEXT in kinds.values():
        return None
    if unfit := [name for name in ("tokens", "token_ids") if name in kinds]:
        return unfit[0]
    if len(ids) == 1 and (ids[0] == "targets" or not meanings.says_more(ids[0])):
        return ids[0]
    return None


def damaged(path: str, cause: object) -> DataError:
    return DataError(f"{path} is truncated or damaged ({cause}). Copy or write it again.")


def with_nulls(path: str, name: str, ends: Ints) -> Lists:
    """Returns a column whose values cannot be read, which matters only if they are needed."""

    def refuse() -> NoReturn:
        raise DataError(
            f"{path} has nulls in its column {name!r}. Filter those rows out and save it again, or "
            "give it to `jaxlm-data prepare --task tokens --skip-bad`."
        )

    return Lists(ends, "", refuse)


# ----
# Reads ranges of compressed streams, which can be decoded only from their start.
#
# Each process keeps a few decoders where they stopped, so that reading in order decodes a stream
# once, and the latest chunks that they gave, so that a block shuffle decodes it only a few times.


MOST_PASSING, MOST_KEPT = 1 << 26, 1 << 32  # bytes
_MOST_DECODERS = 16
_LONG_READ = 1 << 18  # values that show a reader to be going in order

_Key = tuple[str, int]  # a source's name, and a stream's number


class Source(NamedTuple):
    path: str
    name: str  # changes with the file's content and the columns
    starts: Sequence[int]  # of each stream, in values, and the end of the last
    chunks: Callable[[int], Iterator[Batch]]  # decodes a stream into columns of equal length


class _Chunk(NamedTuple):
    start: int
    stop: int
    columns: Batch

    @property
    def size(self) -> int:
        return sum(values.nbytes for values in self.columns.values())


class _Pool:
    """Chunks by stream and start. Those of the stream that was used longest ago go first."""

    def __init__(self) -> None:
        self.streams: collections.OrderedDict[_Key, dict[int, _Chunk]] = collections.OrderedDict()
        self.size = 0

    def find(self, key: _Key, position: int) -> _Chunk | None:
        for chunk in self.streams.get(key, {}).values():
            if chunk.start <= position < chunk.stop:
                self.streams.move_to_end(key)
                return chunk
        return None

    def add(self, key: _Key, chunk: _Chunk, most: int) -> None:
        while self.streams and self.size + chunk.size > most:
            oldest, chunks = next(iter(self.streams.items()))
            self.size -= chunks.pop(next(iter(chunks))).size
            if not chunks:
                del self.streams[oldest]
        chunks = self.streams.setdefault(key, {})
        self.streams.move_to_end(key)
        if chunk.start not in chunks:
            chunks[chunk.start] = chunk
            self.size += chunk.size


class _Decoder(NamedTuple):
    position: int
    chunks: Iterator[Batch]
    is_repeat: bool  # the stream has been begun before


_lock = ReadingLock()
_passing, _kept = _Pool(), _Pool()
_decoders: dict[_Key, _Decoder] = {}
_begun: set[_Key] = set()
atexit.register(_decoders.clear)  # while the libraries that they are in can still close them


def read(source: Source, column: str, start: int, stop: int) -> Array:
    """Returns a range of a column's values, counted over all of a file's streams."""
    in_order = stop - start >= min(_LONG_READ, source.starts[-1])
    parts = []
    with _lock.held_for(source.path):
        while start < stop:
            key = source.name, bisect.bisect_right(source.starts, start) - 1
            chunk = _kept.find(key, start) or _passing.find(key, start)
            chunk = chunk or _decode(source, key, start, in_order)
            parts.append(chunk.columns[column][start - chunk.start : stop - chunk.start])
            start += len(parts[-1])
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")  # `_narrow` gives any types


def _decode(source: Source, key: _Key, position: int, in_order: bool) -> _Chunk:
    """Decodes up to a position. Much is kept only where short reads come back to a stream."""
    stream, decoder = key[1], _decoders.pop(key, None)
    if decoder is None or decoder.position > position:
        decoder = _Decoder(source.starts[stream], source.chunks(stream), key in _begun)
        _begun.add(key)
    stop = decoder.position
    for columns in decoder.chunks:
        start, stop = stop, stop + len(next(iter(columns.values())))
        if start == stop:  # it would take the place of the next chunk
            continue
        if decoder.is_repeat and not in_order:
            chunk = _Chunk(start, stop, {name: _narrow(each) for name, each in columns.items()})
            _kept.add(key, chunk, MOST_KEPT)
        else:
            chunk = _Chunk(start, stop, columns)
            _passing.add(key, chunk, MOST_PASSING)
        if stop > position:
            if stop < source.starts[stream + 1]:
                _decoders[key] = decoder._replace(position=stop)
            if len(_decoders) > _MOST_DECODERS:
                del _decoders[next(iter(_decoders))]
            return chunk
    raise damaged(source.path, "it has fewer tokens than when it was opened")


def _narrow(values: Array) -> Array:
    """Returns a copy, which holds on to no decoder's buffer, in as few bytes as will do."""
    if values.min(initial=0) < 0:
        return values.copy()
    return values.astype(np.min_scalar_type(values.max(initial=0)))


# ----
# What the formats of `tables.Table` share: each record is a document, found by one scan.


class TableFormat(Format):
    """A subclass opens a file as a `Table`.

    Attributes:
        title: What messages call a file of it.
        for_text: The remedy for a file of text.
    """

    last_resort, has_records, version = True, True, 4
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
        tokens = column_of_tokens(what, table.kinds, options.key, self.for_text)
        words = related(table, tokens, options.ignore)
        # All that the scan depends on, which is thus its name in the cache.
        scan = {"kind": self.name, "version": self.version, "file": file.content_key()}
        scan |= {"tokens": tokens, "words": words, "dtype": options.dtype}
        index = cache.cached(scan, lambda: _scan(file, table, tokens, words), options.cache)
        facts, documents = cache.json_in(index["facts"]), len(index["ends"])
        words = related(table, tokens, options.ignore, facts["late"])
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
        meanings.apply(shard, index)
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

        source = Source(array.path, notes["scan"], notes["starts"], chunks)
        return [read(source, array.name, start, stop) for start, stop in ranges]


def _scan(file: File, table: Table, key: str, words: Mapping[str, str]) -> cache.Pieces:
    """Yields the records' ends, each array's blocks, the findings, and other facts as JSON."""
    choice = choose(file.path, table, key, words)
    found = meanings.Findings(file.path, choice.known, choice.mask)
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
