"""Megatron's `.bin` of bare tokens with its `.idx`, and fairseq's variant without documents."""

import struct
from collections.abc import Iterator, Mapping

import numpy as np

from jaxlm_data.compiled import Ints
from jaxlm_data.errors import DataError
from jaxlm_data.storage.files import File, truncated
from jaxlm_data.storage.shard import Array, Probe, Shard, numbers_in

_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


def inspect(file: File, probe: Probe) -> Shard:
    index = probe.beside(file, f"{file.path[:-4]}.idx")
    assert index is not None
    if probe.rows:
        raise DataError(f"{file.path} is a Megatron corpus, not rows. Read it with Corpus.")
    head = index.head(34)
    if head.startswith(b"TNTIDX"):
        raise DataError(
            f"{index.path} is in fairseq's and old Megatron's 'lazy' or 'cached' form (TNTIDX), "
            "which is not read. Preprocess it again with --dataset-impl mmap."
        )
    if head[:9] != _MAGIC[: len(head)]:
        raise DataError(f"{index.path} is not a Megatron index. Restore or remove it.")
    version, code, sequences = struct.unpack("<QBQ", index.read(9, 17))
    if version != 1 or code not in _TYPES:
        what = "floats" if code in (6, 7) else f"version {version} and type code {code}"
        raise DataError(f"{index.path} must describe integer tokens, not {what}. Write it again.")
    bounds = int.from_bytes(head[26:34], "little")
    if index.size == 26 + 12 * sequences:  # fairseq: each sequence is a document
        start, bounds = 26, 0
    elif bounds and index.size - (34 + 12 * sequences + 8 * bounds) in (0, sequences):
        start = 34  # the optional tail has a mode for each sequence
    else:
        raise truncated(index.path)
    width, expected = np.dtype(_TYPES[code]).itemsize, 0
    lengths = numbers_in(index, start, sequences, "<i4")
    offsets = numbers_in(index, start + 4 * sequences, sequences, "<i8")
    for some, where in zip(lengths, offsets, strict=True):
        ends = expected + width * np.cumsum(some)
        if some.min() < 0 or (where != ends - width * some).any():
            raise DataError(
                f"{index.path} is damaged: its sequences must follow each other in {file.path}, "
                "but their lengths and offsets disagree. Restore it."
            )
        expected = int(ends[-1])
    if expected != file.size:
        raise DataError(
            f"{file.path} has {file.size} bytes, but {index.path} describes {expected}. "
            "One is truncated, or they are not a pair. Copy both again."
        )
    table = start + 12 * sequences
    edges = (index.read(table + 8 * i, 8) for i in (0, bounds - 1))
    if bounds and [int.from_bytes(edge, "little") for edge in edges] != [0, sequences]:
        raise DataError(f"{index.path} is damaged: its documents must cover its sequences.")
    tokens = Array(file.path, _TYPES[code], (file.size // width,)).at(0)
    facts = {"index": index.path, "start": start, "sequences": sequences, "bounds": bounds}
    documents = bounds - 1 if bounds else sequences
    return Shard(file.path, "megatron", {"tokens": tokens}, documents, facts=facts)


def document_ends(shard: Shard, files: Mapping[str, File]) -> Iterator[Ints]:
    index, start, sequences, bounds = (shard.facts[key] for key in shard.facts)
    file, ends = files[index], np.zeros(sequences + 1, np.int64)
    for i, lengths in enumerate(numbers_in(file, start, sequences, "<i4")):
        at = i << 20
        ends[at + 1 : at + 1 + len(lengths)] = ends[at] + np.cumsum(lengths)
    if not bounds:
        yield ends[1:]
    for numbers in numbers_in(file, start + 12 * sequences + 8, bounds - 1, "<i8"):
        if numbers.min() < 0 or numbers.max() > sequences:
            raise DataError(f"{index} is damaged: a document lies outside its sequences.")
        yield ends[numbers]
