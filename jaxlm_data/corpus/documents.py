"""Finds where documents begin and end, as *bounds*: document i is [bounds[i], bounds[i + 1]).

Some shards store their documents, and in others only an EOS or BOS id shows them, which takes a
scan of every token. One corpus may have both kinds. There may be billions of documents, so the ends
are yielded an array at a time, on their way to the cache.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.arrays import Int32s, Ints, count_up, run_starts
from jaxlm_data.checks import as_int32, how_to_ignore
from jaxlm_data.corpus import labels as labelling
from jaxlm_data.corpus.gather import StoredColumn, Stream, read_range, scan
from jaxlm_data.corpus.store import DOCUMENT_ENDS, MemoryStore, Store
from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import UNCOUNTED
from jaxlm_data.formats.registry import formats
from jaxlm_data.lazy_table import Table
from jaxlm_data.order.ranges import Ranges
from jaxlm_data.urls import redact

_STRETCH = 1 << 20  # tokens or documents at a time
_SAMPLED = 1 << 16  # tokens that `check_markers` looks at


class Markers(NamedTuple):
    """The ids that show where documents end, in files that do not store that."""

    eos_id: int | None = None
    bos_id: int | None = None

    @property
    def is_one_id(self) -> bool:
        """Whether one id is both BOS and EOS, as GPT-2's <|endoftext|> may be."""
        return self.eos_id is not None and self.eos_id == self.bos_id

    def ends_in(self, tokens: Int32s) -> Ints:
        """Returns the positions inside `tokens` that follow an EOS or precede a BOS."""
        is_end = np.zeros(len(tokens), bool)
        if self.eos_id is not None:
            is_end[1:] = tokens[:-1] == self.eos_id
        if self.bos_id is not None:
            is_end[1:] |= tokens[1:] == self.bos_id
        return is_end.nonzero()[0]


NO_MARKERS = Markers()


def documents_meeting(bounds: Table, start: int, stop: int) -> Ints:
    """Returns the indices of the documents that have a token in a range."""
    indices = np.arange(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop))
    return indices[bounds[indices] < bounds[indices + 1]]


def ends_of(store: Store, markers: Markers, listed: bool = True) -> Iterator[Ints]:
    """Yields the ends that shards store, and scans each run of shards that store none.

    Args:
        listed: False also scans the shards whose documents are listed beside them, as OLMo's are.
    """
    at, unstored = 0, (None,) if listed else (None, UNCOUNTED)
    for stored, run in itertools.groupby(store.shards, lambda each: each.documents not in unstored):
        first, shards = at, list(run)
        each_shards_ends = store.document_ends_of(shards if stored else ())
        for shard in shards:
            yield from (ends + at for ends in next(each_shards_ends, ()))
            at += shard.arrays["tokens"].size - shard.padding
        if not stored and first < at:
            yield from _scan_for_ends(store.columns["tokens"], first, at, markers)
            yield np.array([at], np.int64)


def check_markers(stream: Stream, store: Store, markers: Markers) -> None:
    """Refuses an EOS or BOS that would be passed over, although it lies inside stored records.

    Stored documents win over the ids. But another tool's record may be many documents end to end,
    and a user who gives the id then means to cut them apart. Only the first tokens are looked at.
    """
    shard = store.shards[0]
    has_records = formats()[shard.format].has_records
    if shard.ours or not has_records or "cuts" in shard.derived:
        return
    size = min(stream.column.starts[1], _SAMPLED)
    tokens, ends = read_range(stream, 0, size), np.zeros(1, np.int64)
    for some in store.document_ends(shard):
        ends = np.append(ends, some[: some.searchsorted(size, "right")])
        if len(some) and some[-1] > size:
            break
    near_ends = np.r_[ends - 1, ends, ends + 1, size - 1]  # a record may have the id at either end
    if len(np.setdiff1d(markers.ends_in(tokens), near_ends)):
        raise DataError(
            f"{shard.path} has a document for each record, but the given eos_id or bos_id lies "
            f"inside records too. To cut the documents at that id, {how_to_ignore(DOCUMENT_ENDS)}. "
            "To keep the records whole, leave the id out."
        )


def _scan_for_ends(column: StoredColumn, first: int, stop: int, markers: Markers) -> Iterator[Ints]:
    """Reads a range of a column on several threads, and gives the document ends inside it."""
    stream, starts = Stream(column), range(first, stop, _STRETCH)
    alone = Markers(eos_id=markers.eos_id) if markers.is_one_id else markers
    ends = scan(
        "Finding documents", stream, starts, 1, lambda at, tokens: at + alone.ends_in(tokens)
    )
    return _ends_among(ends, first) if markers.is_one_id else ends


def _ends_among(positions: Iterable[Ints], first: int) -> Iterator[Ints]:
    """Takes the positions after an id that is both BOS and EOS, and keeps those after an EOS.

    Where a document has just ended, the id begins the next, so in a run of it every other one is a
    BOS. Documents that have it at only one end are thus found too.
    """
    last_end = first
    for some in positions:
        joined = np.append(last_end, some)
        edges = run_starts(joined - np.arange(len(joined)))
        ends = joined[count_up(0, np.diff(edges)) % 2 == 0]
        last_end = int(ends[-1])
        yield ends[1:]


def as_bounds(ends: Iterable[Ints], size: int) -> Iterator[tuple[str, Ints]]:
    """Turns ends into bounds, as pieces for the cache. Tokens after the last end are a document."""
    last = 0
    yield "bounds", np.zeros(1, np.int64)
    for piece in ends:
        last = int(piece[-1]) if len(piece) else last
        yield "bounds", piece
    if last < size:
        yield "bounds", np.array([size], np.int64)


def ends_within(bounds: Table, ranges: Ranges) -> Iterator[Ints]:
    """Yields the document ends of a view that joins some ranges. Each range ends a document.

    An empty document at a cut goes with the range before the cut.
    """
    at = 0
    for start, stop in ranges:
        first = int(bounds.searchsorted(start, "right")) if start else 1
        last = int(bounds.searchsorted(stop, "right"))
        for i in range(first, last, _STRETCH):
            yield bounds[i : min(i + _STRETCH, last)] + (at - start)
        at += stop - start
        if bounds[last - 1] != stop:
            yield np.array([at], np.int64)


def store_in_memory(
    tokens: Iterable[ArrayLike],
    labels: Iterable[ArrayLike] | None,
    loss_mask: Iterable[ArrayLike] | None,
) -> MemoryStore:
    """Checks and joins the arguments of `Corpus.from_documents`."""
    values, lengths = {}, []
    for name, column in (("tokens", tokens), ("labels", labels), ("loss_mask", loss_mask)):
        if column is None:
            continue
        parts = _as_documents(name, column)
        if name == "tokens":
            lengths = [len(part) for part in parts]
        for i, (a, b) in enumerate(itertools.zip_longest(lengths, map(len, parts))):
            if a != b:
                raise ValueError(
                    f"{name} needs one value for each token, but document {i} has {a} "
                    f"tokens and {b} values."
                )
        values[name] = np.concatenate([np.empty(0, np.int32), *parts])
    if "loss_mask" in values and (values["loss_mask"] >> 1).any():
        raise ValueError("loss_mask must hold only 0 and 1.")
    if "labels" in values and labelling.repeat_tokens([(values["tokens"], values["labels"])]):
        values["loss_mask"] = (values.pop("labels") >= 0) * values.get("loss_mask", np.int32(1))
    return MemoryStore(values, np.cumsum(lengths, dtype=np.int64))


def _as_documents(name: str, column: Iterable[ArrayLike]) -> list[Int32s]:
    """Returns a user's documents as arrays, or says what to call for what they are instead."""
    parts = []
    for i, part in enumerate(column):
        if isinstance(part, str | Mapping):
            shown = redact(repr(part)[:9999])
            raise TypeError(
                f"Document {i} of {name} must hold integers, but is {shown:.40}. For text or "
                "records, call jd.tokenize(records, tokenizer). For files, call jd.Corpus(paths)."
            )
        parts.append(as_int32(f"Document {i} of {name}", part))
        if parts[-1].ndim != 1:
            raise ValueError(
                f"{name} must be a list of documents, each a flat list of ids. For one document, "
                "pass [ids]."
            )
    return parts
