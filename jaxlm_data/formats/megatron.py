"""Megatron's `.bin` of bare tokens with its `.idx`, and fairseq's variant without documents.

The index lists sequences, and groups them into documents. It is checked against the size of the
`.bin`, since nothing else shows that the two are a pair.
"""

import functools
import struct
from collections.abc import Iterator, Sequence, Set

import numpy as np

from jaxlm_data import cache
from jaxlm_data.arrays import Ints
from jaxlm_data.errors import DataError, Forbidden
from jaxlm_data.formats import flat, foreign
from jaxlm_data.formats.base import Files, Format, OpenOptions, Shard, StoredArray, numbers_in
from jaxlm_data.formats.registry import register_format
from jaxlm_data.io.files import File, truncation_error

_MAGIC = b"MMIDIDX\0\0"
_FEW = 1 << 16  # sequences
_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


@register_format
class Megatron(Format):
    name, pattern, generic = "megatron", r".*\.bin", True
    has_one_array, version = True, 2

    def claims(self, file: File, options: OpenOptions) -> bool:
        try:
            return self.matches(file.path) and _index_of(file, options) is not None
        except Forbidden:
            if flat.has_header(file.head(4)):
                return False
            raise

    def select(self, paths: Sequence[str]) -> set[str]:
        indexes = set(paths) - set(self.side_files(set(paths)))
        return {data for path in indexes if (data := self.stands_for(path, is_file=True))}

    def side_files(self, paths: Set[str]) -> Iterator[str]:
        """NeMo Automodel lists where its BOS ids lie, which `bos_id` finds too."""
        names = (path.removesuffix(".bin") for path in paths if path.endswith(".bin"))
        return (f"{name}.bos.idx" for name in names if f"{name}.bos.bin" not in paths)

    def stands_for(self, name: str, is_file: bool) -> str | None:
        if not is_file:
            return f"{name}.bin"
        return f"{name.removesuffix('.idx')}.bin" if name.endswith(".idx") else None

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        index = _index_of(file, options)
        assert index is not None
        dtype, start, sequences, bounds = _read_header(index)
        width = np.dtype(dtype).itemsize
        # A quick survey is not kept, but a blend may have a thousand indexes to go through.
        key = {"kind": "megatron-size", "file": index.content_key()} if sequences > _FEW else None
        check = functools.partial(_bytes_described, index, start, sequences, width)
        described = int(cache.cached(key, check, options.cache)["bytes"][0])
        if described != file.size:
            foreign.refuse_stand_in(file.path, file.head(256))
            raise DataError(
                f"{file.path} has {file.size} bytes, but {index.path} describes {described}. "
                "One is truncated, or they are not a pair. Copy both again."
            )
        table = start + 12 * sequences
        if bounds == 1 and sequences and index.read(table, 8) == bytes(8):
            bounds = 0  # NeoX and NeMo merge files so, and each sequence is then a document
        edges = (index.read(table + 8 * i, 8) for i in (0, bounds - 1))
        if bounds and [int.from_bytes(edge, "little") for edge in edges] != [0, sequences]:
            raise DataError(
                f"{index.path} is damaged: its documents must cover its sequences. Restore it."
            )
        tokens = StoredArray(file.path, dtype, (file.size // width,))
        notes = {"index": index.path, "table": [start, sequences, bounds]}
        return Shard(file.path, {"tokens": tokens}, bounds - 1 if bounds else sequences, notes)

    def document_ends(self, shard: Shard, files: Files) -> Iterator[Ints]:
        index, (start, sequences, bounds) = files[shard.notes["index"]], shard.notes["table"]
        ends, at = np.zeros(sequences + 1, np.int64), 0
        for lengths in numbers_in(index, start, sequences, "<i4"):
            ends[at + 1 : at + 1 + len(lengths)] = ends[at] + np.cumsum(lengths)
            at += len(lengths)
        if not bounds:
            yield ends[1:]
        for numbers in numbers_in(index, start + 12 * sequences + 8, bounds - 1, "<i8"):
            if numbers.min() < 0 or numbers.max() > sequences:
                raise DataError(
                    f"{index.path} is damaged: a document lies outside its sequences. Restore it."
                )
            yield ends[numbers]


def sequence_lengths(shard: Shard, files: Files) -> Iterator[Ints]:
    """Yields the lengths of a shard's sequences, of which a document may have several."""
    start, sequences, _ = shard.notes["table"]
    return numbers_in(files[shard.notes["index"]], start, sequences, "<i4")


def _index_of(file: File, options: OpenOptions) -> File | None:
    return options.beside(file, f"{file.path.removesuffix('.bin')}.idx")


def _read_header(index: File) -> tuple[str, int, int, int]:
    """Returns the tokens' type, where the tables start, and the counts of sequences and bounds."""
    head = index.head(34)
    if head.startswith(b"TNTIDX"):
        raise DataError(
            f"{index.path} is in fairseq's and old Megatron's 'lazy' or 'cached' form (TNTIDX), "
            "which is not read. Preprocess it again with --dataset-impl mmap."
        )
    if head[:9] != _MAGIC[: len(head)]:
        foreign.refuse_stand_in(index.path, index.head(256))
        raise DataError(
            f"{index.path} is not a Megatron index. Restore it; or, for bare tokens, remove it "
            "and give dtype."
        )
    version, code, sequences = struct.unpack("<QBQ", index.read(9, 17))
    if version != 1 or code not in _TYPES:
        what = "floats" if code in (6, 7) else f"version {version} and type code {code}"
        raise DataError(f"{index.path} must describe integer tokens, not {what}. Write it again.")
    if index.size == 26 + 12 * sequences:  # fairseq: each sequence is a document
        return _TYPES[code], 26, sequences, 0
    bounds = int.from_bytes(head[26:34], "little")
    tail = index.size - (34 + 12 * sequences + 8 * bounds)  # may hold a mode for each sequence
    if not bounds or tail not in (0, sequences):
        raise truncation_error(index.path)
    return _TYPES[code], 34, sequences, bounds


def _bytes_described(index: File, start: int, sequences: int, width: int) -> cache.Pieces:
    lengths = numbers_in(index, start, sequences, "<i4")
    offsets = numbers_in(index, start + 4 * sequences, sequences, "<i8")
    size = 0
    for some, where in zip(lengths, offsets, strict=True):
        ends = some * width + where
        if some.min() < 0 or where[0] != size or (where[1:] != ends[:-1]).any():
            raise DataError(
                f"{index.path} is damaged: its sequences must follow each other, but their "
                "lengths and offsets disagree. Restore it."
            )
        size = int(ends[-1])
    yield "bytes", np.array([size])
