"""Digests of all of a corpus, for states. `fingerprint.py` has those of a sample.

Nobody can read terabytes at each start, so a column's digest is a CRC-32C, which can be put
together from those of its parts. The manifest has each shard's, and its value so far after every
two million tokens. The CRC of any range follows from those of all that precedes its start and its
stop, so a view costs one short read at each of its cuts, and a whole corpus none. The result
depends only on the values that the view shows, and not on formats, shards or what it leaves out.

A view with too many cuts for that has to go by the digest of the whole corpus.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxlm_data import cache, core
from jaxlm_data.arrays import Ints
from jaxlm_data.corpus.absent import NeedsMissingShard
from jaxlm_data.corpus.choices import ShuffledChoice
from jaxlm_data.corpus.gather import StoredColumn, Stream, read_range
from jaxlm_data.corpus.store import FileStore, Store
from jaxlm_data.corpus.views import Selection, View
from jaxlm_data.digests import digest
from jaxlm_data.formats.manifest import CONTENT_STRIDE
from jaxlm_data.lazy_table import Table
from jaxlm_data.order.ranges import merge_ranges, runs_between

_MOST_RUNS = 1 << 16
_MOST_READ = 1 << 24  # values of a column in files
_AT_ONCE = 1 << 17  # documents

Listed = dict[str, Any]  # a shard's entry in its manifest


def listed_shards(store: Store, unit: str) -> list[Listed]:
    """Returns the entry of each shard that is not lost, or none unless all tell their content.

    Args:
        unit: "tokens" or "rows", as the store is read.
    """
    shards = [shard for shard in store.shards if shard.path not in store.lost]
    for shard in shards:  # one that was named by itself has not been held to the manifest
        entry, count = store.listed.get(shard.path, {}), next(iter(shard.arrays.values())).shape[0]
        if "content" not in entry or entry.get(unit) != count:
            return []
        if (file := store.files.get(shard.path)) and entry["files"][0]["bytes"] != file.size:
            return []
    return [store.listed[shard.path] for shard in shards]


def join(parts: Iterable[tuple[int, int]]) -> str:
    """Returns the digest of some runs of values, end to end, from the CRC and length of each."""
    crc = 0
    for part, count in parts:
        crc = core.join_crcs(crc, part, 4 * count)
    return f"{crc:08x}"


def column_digests(view: View, names: Sequence[str]) -> dict[str, str]:
    """Returns the digest of each column for which one can be had with little reading."""
    store = view.opened.store
    shards = listed_shards(store, "tokens")
    if isinstance(store, FileStore):
        names = _columns_as_written(store, shards, names)
    if not names or (runs := _runs_of(view)) is None:
        return {}
    starts, stops = runs
    places = np.union1d(starts, stops)

    def find() -> dict[str, str]:
        digests = {}
        for name in names:
            known = _known_prefixes(shards, name, places)
            if crcs := _prefixes(view.opened.columns[name], known, places):
                # Joining is an exclusive or with a shift, so it also takes a prefix off.
                digests[name] = join(
                    (core.join_crcs(crcs[start], crcs[stop], 4 * (stop - start)), stop - start)
                    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
                )
        return digests

    listed = digest([shard["content"] for shard in shards])
    key = view.cache_key("content", columns=names, listed=listed)
    try:
        return cache.cached_json(key, find, store.cache, optional=True)
    except NeedsMissingShard:
        return {}


def _columns_as_written(store: FileStore, shards: list[Listed], names: Sequence[str]) -> list[str]:
    """Returns those of some columns that are read as just the values that were written."""
    if not shards or store.honoured or store._options.key not in (None, "data", "tokens"):
        return []
    if (store.identity or {}).get("labels") == "mask":
        names = [name for name in names if name != "loss_mask"]
    return [name for name in names if all(name in shard["content"] for shard in shards)]


def _runs_of(view: View) -> tuple[Ints, Ints] | None:
    """Returns the ranges of the store that a view shows, unless they are very many.

    Those of a selection are sorted and merged, since its own digest says in what order they come.
    """
    shown = view
    if isinstance(view, Selection) and isinstance(view.choice, ShuffledChoice):
        shown = view if view.parent.recipe else view.parent  # whose table may not be built
    table = shown.table
    if len(table) > _MOST_RUNS or not view.size:
        return None
    runs = runs_between(table, 0, view.size)
    return runs if view.recipe is None else merge_ranges(*runs)


def _known_prefixes(shards: list[Listed], name: str, places: Ints) -> dict[int, int]:
    """Returns the CRC of a column up to each shard's end, and to the marks near some places."""
    known, at = {0: 0}, 0
    for shard in shards:
        size, before = shard["tokens"], known[at]
        is_cut = places.searchsorted(at, "right") < places.searchsorted(at + size)
        crcs = shard.get("content_so_far", {}).get(name, "").split() if is_cut else []
        parts = zip(range(CONTENT_STRIDE, size, CONTENT_STRIDE), crcs, strict=False)
        for count, crc in [*parts, (size, shard["content"][name])]:
            known[at + count] = core.join_crcs(before, int(crc, 16), 4 * count)
        at += size
    return known


def _prefixes(column: StoredColumn, known: dict[int, int], places: Ints) -> dict[int, int] | None:
    """Returns the CRC of a column up to some sorted places, unless that takes too much reading."""
    marks = np.array(list(known))
    nearest = marks[marks.searchsorted(places, "right") - 1]
    firsts, groups = np.unique(nearest, return_index=True)
    lasts = places[np.append(groups[1:], len(places)) - 1]
    if column.memory is None and (lasts - firsts).sum() > _MOST_READ:
        return None
    stream, crcs = Stream(column), dict(known)
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        for start in range(first, last, CONTENT_STRIDE):
            stop, at = min(start + CONTENT_STRIDE, last), start
            values = read_range(stream, start, stop).astype("<i4", copy=False)
            for place in [*places[slice(*places.searchsorted([start + 1, stop]))].tolist(), stop]:
                crcs[place], at = core.crc32c(values[at - start : place - start], crcs[at]), place
    return crcs


def ends_digests(bounds: Table, key: dict[str, Any] | None, folder: cache.Folder) -> dict[str, str]:
    """Returns a digest of where all documents end, and one of which among them are empty.

    They are kept apart, since an empty document changes no window.
    """

    def find() -> dict[str, str]:
        ends, empty, origin = hashlib.sha256(), hashlib.sha256(), int(bounds[0])
        for first in range(0, len(bounds) - 1, _AT_ONCE):
            some = bounds[first : first + _AT_ONCE + 1] - origin
            is_empty = some[1:] == some[:-1]
            ends.update(some[1:][~is_empty].astype("<i8", copy=False).data)
            empty.update((first + np.flatnonzero(is_empty)).astype("<i8").data)
        return {"ends": ends.hexdigest()[:16], "empty": empty.hexdigest()[:16]}

    return cache.cached_json(key, find, folder, optional=len(bounds) <= _AT_ONCE)
