"""A hash of each document's tokens, by which `split(by="content")` places it.

The hash decides what is held out, so it is a stored format and may never change. It is the upper 32
bits of `hashing.row_keys(0, CONTENT, length, crc)`, where `crc` is the CRC-32C of the tokens as
little-endian int32. An empty document has the hash 0.

The CRCs of a document's *pieces* can be joined. So threads scan stretches of a fixed size, whatever
documents they cut, and each large shard of ours has its pieces cached by itself: a corpus that
gains a folder or loses a shard scans only what is new.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxlm_data import cache, core
from jaxlm_data.arrays import Int32s, Ints
from jaxlm_data.corpus.gather import Stream, scan
from jaxlm_data.corpus.store import Store
from jaxlm_data.formats.base import Shard
from jaxlm_data.lazy_table import Table
from jaxlm_data.log import progress
from jaxlm_data.order import hashing

HASHES = 1 << 32  # how many there are
_STRETCH = 1 << 20  # tokens
_LARGE = 1 << 23  # tokens of a shard that is worth an entry of its own in the cache


def hash_documents(store: Store, tokens: Stream, bounds: Table) -> cache.Pieces:
    """Yields the hashes of all of a store's documents, as pieces for the cache."""
    yield "hashes", np.zeros(bounds.searchsorted(0, "right") - 1, np.uint32)
    so_far = 0  # the CRC of the document that the last stretch left unfinished
    for start, stop, crcs in _stretches(store, tokens, bounds):
        first, last = bounds.searchsorted([start, stop], "right")
        edges = bounds[first - 1 : last]
        head = (edges[1] if len(edges) > 1 else stop) - start
        crcs[0] = core.join_crcs(so_far, int(crcs[0]), 4 * int(head))
        so_far, crcs = (0, crcs) if edges[-1] == stop else (int(crcs[-1]), crcs[:-1])
        lengths = np.diff(edges)
        keys = hashing.row_keys(0, hashing.CONTENT, lengths[lengths > 0], crcs)
        hashes = np.zeros(len(lengths), np.uint32)
        hashes[lengths > 0] = keys >> np.uint64(32)
        yield "hashes", hashes


def _stretches(store: Store, tokens: Stream, bounds: Table) -> Iterator[tuple[int, int, Ints]]:
    """Yields each stretch's start and stop, and the CRCs of its pieces, none of which is empty."""

    def sum_pieces(start: int, values: Int32s) -> Ints:
        first, last = bounds.searchsorted([start, start + len(values) - 1], "right")
        edges = bounds[first - 1 : last] - start
        ends = np.append(edges[1:][edges[1:] > edges[:-1]], len(values))
        crcs = np.empty_like(ends)
        core.sum_pieces(values.astype("<i4", copy=False), 4 * ends, crcs)
        return crcs

    def scanned(starts: range) -> Iterator[Ints]:
        return scan(None, tokens, starts, 0, sum_pieces)

    edges, keys = tokens.column.starts, [_key_of(store, shard) for shard in store.shards]
    with progress("Hashing documents", tokens.column.size, "token") as bar:
        # Neighbours without a key are scanned as one, to keep the threads busy.
        for key, run in itertools.groupby(range(len(keys)), keys.__getitem__):
            numbers = list(run)
            starts = range(edges[numbers[0]], edges[numbers[-1] + 1], _STRETCH)
            found = _cached(key, scanned, starts, store.cache) if key else scanned(starts)
            for start, crcs in zip(starts, found, strict=True):
                stop = min(start + _STRETCH, starts.stop)
                yield start, stop, crcs
                bar.update(stop - start)


def _key_of(store: Store, shard: Shard) -> dict[str, Any] | None:
    """Describes the pieces of a large shard of ours, which depend on nothing else."""
    file, size = store.files.get(shard.path), shard.arrays["tokens"].size
    if not (file and shard.ours and shard.documents and size >= _LARGE):
        return None
    files = filter(None, [file, store.files.get(shard.notes.get("index", ""))])
    stamps = [[each.path, each.size, each.version, each.change_time, each.sample] for each in files]
    seed = file.checksums and file.checksums.seed
    return {"kind": "pieces", "files": stamps, "seed": seed, "stretch": _STRETCH}


def _cached(
    key: dict[str, Any],
    scanned: Callable[[range], Iterator[Ints]],
    starts: range,
    folder: cache.Folder,
) -> list[Ints]:
    def build() -> cache.Pieces:
        for crcs in scanned(starts):
            yield "crcs", crcs.astype(np.uint32)
            yield "counts", np.array([len(crcs)])

    stored = cache.cached(key, build, folder)
    return np.split(stored["crcs"][:].astype(np.int64), stored["counts"][:-1].cumsum())
