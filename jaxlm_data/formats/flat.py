"""Flat files: `.npy`, llm.c's `.bin`, datatrove's `.ds`, and bare tokens (nanoGPT, OLMo)."""

import struct
import warnings
from collections.abc import Iterator, Sequence, Set

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.errors import DataError, NotACorpus
from jaxlm_data.formats import foreign, masks, npy
from jaxlm_data.formats.base import Files, Format, OpenOptions, Shard, StoredArray, numbers_in
from jaxlm_data.formats.registry import register_format
from jaxlm_data.io.files import File

_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_EVALUATION = 20240522


@register_format
class Flat(Format):
    name, pattern, magic, generic = "flat", r".*\.(bin|npy|ds)", npy.MAGIC, True
    version = 2

    def select(self, paths: Sequence[str]) -> set[str]:
        files = super().select(paths)
        if any(path.endswith((".idx", ".ds")) for path in paths):  # then .npy are their caches
            return {path for path in files if not path.endswith(".npy")}
        tokens = {path for path in files if not masks.is_mask(path)}
        if tokens and (unpaired := files - tokens - masks.paired(files)):
            warnings.warn(
                f"{min(unpaired)} is named as a mask, but has no tokens beside it, and is not "
                "read. A mask has its tokens' name, with label_mask for input_ids or token_ids.",
                stacklevel=2,
            )
        return tokens

    def side_files(self, paths: Set[str]) -> Iterator[str]:
        yield from masks.paired(paths)
        for path in paths:
            if path.endswith(".ds"):
                yield from (f"{path}.index", f"{path}.loss", f"{path}.metadata")

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        head = file.head(12)
        magic, version, count = struct.unpack("<iii", head.ljust(12, b"\0"))
        if head.startswith(self.magic):
            shard = _npy(file)
        elif magic in (_LLM_C_EVALUATION, *(known for known, _ in _LLM_C)):
            if (magic, version) not in _LLM_C:
                raise DataError(
                    f"{file.path} has llm.c's header {magic}, version {version}, which is an "
                    "evaluation file or unknown, not a stream of tokens. Leave it out with a glob."
                )
            shard = _shard(file, "llm.c", _LLM_C[magic, version], 1024, count)
        elif file.path.endswith(".ds") and (index := options.beside(file, f"{file.path}.index")):
            shard = _datatrove(file, index, options)
        else:
            shard = _headerless(file, options)
        stored = np.dtype(shard.arrays["tokens"].dtype)
        if options.dtype and file.size and np.dtype(options.dtype) != stored:
            raise DataError(
                f"{file.path} holds {stored}, not {np.dtype(options.dtype)}. Drop dtype."
            )
        for path in masks.names_for(file.path):
            if mask := options.beside(file, path):
                shard.arrays["loss_mask"] = _mask(mask, shard.arrays["tokens"])
        return shard

    def document_ends(self, shard: Shard, files: Files) -> Iterator[Ints]:
        return numbers_in(files[shard.notes["index"]], 0, shard.documents or 0, "<i8")


def _shard(file: File, kind: str, dtype: str, offset: int, count: int) -> Shard:
    expected = offset + count * np.dtype(dtype).itemsize
    if file.size != expected:
        raise DataError(
            f"{file.path} is truncated or damaged: it has {file.size} bytes, but {count} tokens "
            f"need {expected}. Copy or write it again."
        )
    tokens = StoredArray(file.path, dtype, (count,), offset)
    return Shard(file.path, {"tokens": tokens}, notes={"kind": kind})


def _headerless(file: File, options: OpenOptions) -> Shard:
    foreign.refuse_as_tokens(file, np.dtype(options.dtype or "u2").itemsize == 1)
    if options.dtype is None:
        index = " If it is Megatron's, its .idx is missing." if file.path.endswith(".bin") else ""
        raise DataError(
            f"{file.path} has no header, so the type of its tokens is unknown. Give dtype: "
            f"nanoGPT writes 'uint16', and OLMo 'uint16' or 'uint32'.{index}"
        )
    dtype = np.dtype(options.dtype)
    if file.size % dtype.itemsize:
        raise DataError(
            f"{file.path} has {file.size} bytes, which is no whole number of {dtype} tokens. "
            "It is truncated, or dtype is wrong."
        )
    return _shard(file, "raw", options.dtype, 0, file.size // dtype.itemsize)


def _mask(file: File, tokens: StoredArray) -> StoredArray:
    foreign.refuse_stand_in(file.path, head := file.head(256))
    if head.startswith(Flat.magic):
        mask = _npy(file, is_mask=True).arrays["tokens"]
    else:
        mask = StoredArray(file.path, "|u1", (file.size,))
    if mask.size != tokens.size:
        raise DataError(
            f"{file.path} masks {mask.size} tokens, but {tokens.path} has {tokens.size} of type "
            f"{np.dtype(tokens.dtype)}. Check dtype; if it is right, copy both again."
        )
    return mask


def _npy(file: File, is_mask: bool = False) -> Shard:
    array = npy.array_in(file, is_mask)
    if len(array.shape) != 1:
        error = NotACorpus if array.shape and not is_mask else DataError
        raise error(
            f"{file.path}: a corpus must have rank 1, but its shape is {array.shape}. Read rows "
            "with Samples, or save it flattened."
        )
    return Shard(file.path, {"tokens": array}, notes={"kind": "npy"})


def _datatrove(file: File, index: File, options: OpenOptions) -> Shard:
    foreign.refuse_stand_in(index.path, index.head(256))
    count = int.from_bytes(index.read(index.size - 8, 8), "little") if index.size >= 8 else 0
    widths = [2, 4]
    if notes := options.beside(file, f"{file.path}.metadata"):
        noted = notes.head(4096).split(b"\n")[0].rpartition(b"|")[2].strip()
        widths = [int(noted)] if noted in (b"2", b"4") else widths
    width = next((width for width in widths if count * width == file.size), None)
    if width is None or index.size % 8:
        raise DataError(
            f"{file.path} has {file.size} bytes, but {index.path} describes {count} tokens. "
            "One is truncated, or they are not a pair. Copy both again."
        )
    shard = _shard(file, "datatrove", f"<u{width}", 0, count)
    shard.documents, shard.notes["index"] = index.size // 8, index.path
    if (loss := options.beside(file, f"{file.path}.loss")) and loss.size:
        shard.arrays["loss_mask"] = _mask(loss, shard.arrays["tokens"])
    return shard
