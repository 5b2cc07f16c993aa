"""A set of opened files: their shards, joined into columns."""

import concurrent.futures
import dataclasses
import json
import posixpath
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlm_data import cache
from jaxlm_data.compiled import Ints
from jaxlm_data.errors import DataError
from jaxlm_data.storage import discover, manifest, native
from jaxlm_data.storage import tables as t
from jaxlm_data.storage.files import File
from jaxlm_data.storage.shard import Array, Probe, Shard, module_of
from jaxlm_data.storage.streams import Column
from jaxlm_data.terminal import progress

Options = Mapping[str, Any] | None


def inspect(file: File, probe: Probe) -> Shard:
    shard = module_of(discover.format_of(file, probe)).inspect(file, probe)
    for array in shard.arrays.values():
        array.check_blocks((probe.seen.get(array.path) or file).size)
    return shard


class Store:
    """Opens files by their metadata. What is slow to learn, or large, is kept in the cache."""

    def __init__(
        self, paths: discover.Paths, probe: Probe, sort: bool = True, options: Options = None
    ) -> None:
        self.systems = discover.Systems(options)
        found = discover.find(paths, sort, self.systems)
        self.probe, self.options, self.manifests = probe, options, found.manifests
        self.cache, self._given = probe.cache, found.files
        description = {
            "kind": "layout",
            "first": found.files[0].path,
            "files": cache.digest([(f.path, f.size, f.version) for f in found.files]),
            "options": [probe.key, probe.dtype, probe.rows, probe.datasets],
            "codecs": [native.HAS_DEFLATE, native.HAS_ZSTD],
        }
        arrays = cache.cached(
            description, self._survey, self.cache, optional=True, current=self._is_current
        )
        layout = json.loads(arrays["layout"].tobytes())
        self.identity: dict[str, Any] | None = {
            "first": description["first"],
            "files": cache.digest([description["files"], description["options"], layout["others"]]),
        }
        self.files = {file.path: file for file in found.files}
        for path, stamp in layout["others"].items():
            if stamp:
                self.files[path] = File(self.systems(path), path, stamp)
        for path, sample in layout["samples"].items():
            self.files[path].sample = sample
        self.shards = [self._shard(**shard) for shard in layout["shards"]]
        for shard in self.shards:
            if shard.ours and posixpath.dirname(shard.path) in found.unmarked:
                raise manifest.unfinished(posixpath.dirname(shard.path))
        self.shards = [s for s in self.shards if _size(s) or s.documents] or self.shards[:1]
        self.columns = {
            name: Column([s.arrays[name] for s in self.shards], arrays[f"blocks{i}"], self.files)
            for i, name in enumerate(self.shards[0].arrays)
        }

    def _shard(self, arrays: dict[str, Any], **fields: Any) -> Shard:
        return Shard(arrays={n: Array(**a, files=self.files) for n, a in arrays.items()}, **fields)

    def _is_current(self, arrays: cache.Arrays) -> bool:
        others = json.loads(arrays["layout"].tobytes())["others"]
        return all(
            self.systems(path).stamp(path) == (stamp and tuple(stamp))
            for path, stamp in others.items()
        )

    def _inspected(self, probe: Probe) -> Iterator[Shard]:
        with progress("Opening", len(self._given), "file") as bar:
            if all(file.system.local for file in self._given):
                for file in self._given:
                    yield inspect(file, probe)
                    bar.update()
                return
            with concurrent.futures.ThreadPoolExecutor(32) as pool:
                for shard in pool.map(lambda file: inspect(file, probe), self._given):
                    yield shard
                    bar.update()

    def _survey(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yields each column's block table, and last the rest of the layout as JSON."""
        probe = dataclasses.replace(self.probe, seen={})
        shards: list[Shard] = []
        kept: list[Shard] = []
        totals: dict[str, int] = {}
        pending: dict[str, list[Ints]] = {}

        def flush() -> Iterator[tuple[str, Ints]]:
            for i, name in enumerate(totals):
                yield f"blocks{i}", np.concatenate(pending.pop(name))

        waiting = 0
        for shard in self._inspected(probe):
            shards.append(shard)
            if not _size(shard) and not shard.documents:
                continue
            kept.append(shard)
            _check_agreement(kept[0], shard)
            for name in kept[0].arrays:
                array = shard.arrays[name]
                blocks = np.full((len(array.blocks), t.BLOCK_WIDTH), len(kept) - 1, np.int64)
                blocks[:, : t.BLOCK_PART], array.blocks = array.blocks, None
                blocks[:, t.BLOCK_FIRST] += totals.setdefault(name, 0)
                totals[name] += array.size
                pending.setdefault(name, []).append(blocks)
                waiting += len(blocks)
            if waiting > 1 << 16:
                yield from flush()
                waiting = 0
        for name in (kept or shards)[0].arrays:
            last = np.array([[totals.setdefault(name, 0), 0, 0, 0]], np.int64)
            pending.setdefault(name, []).append(last)
        yield from flush()
        given = {file.path: file for file in self._given}
        others = {path: file for path, file in sorted(probe.seen.items()) if path not in given}
        files = [file for file in (given | others).values() if file and file.system.local]
        layout = {
            "shards": shards,
            "others": {path: file and (file.size, file.version) for path, file in others.items()},
            "samples": {file.path: file.take_sample() for file in files},
        }
        yield "layout", np.frombuffer(json.dumps(layout, default=_fields).encode(), np.uint8)

    def document_ends(self, shard: Shard) -> Iterator[Ints]:
        """Yields the document ends that a shard stores."""
        size, last = shard.arrays["tokens"].size, 0
        for ends in module_of(shard.format).document_ends(shard, self.files):
            if (np.diff(ends, prepend=last, append=size) < 0).any():
                raise DataError(
                    f"{shard.path} has a damaged index: document ends must rise, and stay within "
                    f"its {size} tokens. Restore the index."
                )
            last = int(ends[-1]) if len(ends) else last
            yield ends

    def __reduce__(self) -> tuple[Any, ...]:
        names = zlib.compress(json.dumps([file.path for file in self._given]).encode())
        return _reopen, (names, self.probe, self.options, self._contents())

    def _contents(self) -> str:
        return cache.digest([(file.size, file.sample) for file in self.files.values()])


def _reopen(names: bytes, probe: Probe, options: Options, contents: str) -> Store:
    store = Store(json.loads(zlib.decompress(names)), probe, False, options)
    if store._contents() != contents:
        raise DataError(
            f"{store.shards[0].path}, or a file read with it, changed after it was opened. "
            "Restore it, or start again on the new data."
        )
    return store


def _size(shard: Shard) -> int:
    return sum(array.size for array in shard.arrays.values())


def _fields(value: Array | Shard) -> dict[str, Any]:
    return {name: item for name, item in vars(value).items() if name not in ("blocks", "files")}


def _check_agreement(first: Shard, shard: Shard) -> None:
    def shapes(of: Shard) -> dict[str, list[int]]:
        return {name: list(array.shape[1:]) for name, array in of.arrays.items()}

    if shapes(first) != shapes(shard) or first.facts.get("rows") != shard.facts.get("rows"):
        raise DataError(
            f"Shards must agree in their columns and the shape of a row, but {shard.path} has "
            f"{shapes(shard)} and {first.path} has {shapes(first)}. Open them separately."
        )
    if len({array.shape[0] for array in shard.arrays.values()}) > 1:
        raise DataError(f"{shard.path} has arrays of unequal length. Write it again.")


class MemoryStore:
    """Columns held in this process."""

    identity, cache, systems = None, None, discover.Systems()

    def __init__(self, values: dict[str, NDArray[np.int32]], ends: Ints | None) -> None:
        self.values, self.ends = values, ends
        self.columns = {name: Column.in_memory(column) for name, column in values.items()}
        arrays = {name: column.arrays[0] for name, column in self.columns.items()}
        self.shards = [Shard("<memory>", "memory", arrays, None if ends is None else len(ends))]
        self.manifests: dict[str, dict[str, Any]] = {}

    def document_ends(self, shard: Shard) -> Iterator[Ints]:
        yield from () if self.ends is None else (self.ends,)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self.values, self.ends)
