"""Flat files: `.npy`, llm.c's `.bin`, datatrove's `.ds`, and bare tokens (nanoGPT, OLMo).

Bare tokens can be any bytes, and nothing in them says how wide an id is. So a file is taken for
them only once it has shown no header and no sign of another kind of file, and its first ids must be
plausible at the given width. Masks and lists of documents lie in other files beside it.
"""

import csv
import io
import itertools
import posixpath
import struct
from collections.abc import Iterator, Sequence, Set

import numpy as np

from jaxlm_data.arrays import Array, Ints
from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import DataError, Forbidden, NotACorpus
from jaxlm_data.formats import foreign, meanings, npy
from jaxlm_data.formats.base import (
    UNCOUNTED,
    Files,
    Format,
    OpenOptions,
    Shard,
    StoredArray,
    forbidden_side_file,
    numbers_in,
)
from jaxlm_data.formats.registry import register_format
from jaxlm_data.io import compression
from jaxlm_data.io.files import File, FileStream
from jaxlm_data.io.text import open_text

_OLMO_LIST = "*.csv.gz"

_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_EVALUATION = 20240522
# NeMo Automodel's header is llm.c's, with the width of an id as a fourth int.
_AUTOMODEL = 278895051
_LARGEST_VOCABULARY = 1 << 21  # twice that of any model that we know of
_IF_RIGHT = "If they are right as they are, store them with np.save, which records their type."


@register_format
class Flat(Format):
    name, pattern, magic, generic = "flat", r".*\.(bin|npy|ds)", npy.MAGIC, True
    has_one_array, version = True, 3

    def select(self, paths: Sequence[str]) -> set[str]:
        files = super().select(paths)
        if any(path.endswith((".idx", ".ds")) for path in paths):  # then .npy are their caches
            return {path for path in files if not path.endswith(".npy")}
        return files - npy.paired_columns(files)

    def side_files(self, paths: Set[str]) -> Iterator[str]:
        yield from npy.paired_columns(paths)
        for path in paths:
            if path.endswith(".ds"):
                yield from (f"{path}.index", f"{path}.loss", f"{path}.metadata")
            elif path.endswith(".npy"):
                yield _olmo_list_path(path)

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        head = file.head(foreign.HEAD)
        magic, version, count, width = struct.unpack_from("<4i", head.ljust(16, b"\0"))
        if npy.is_mask(file.path):
            raise DataError(
                f"{file.path} is named as a mask, and is read only beside its tokens, whose name "
                f"has one of {npy.TOKENS} in the mask's place. Open those, or restore them. To "
                f"leave it out of a folder, {how_to_ignore(posixpath.basename(file.path))}."
            )
        if head.startswith(self.magic):
            shard = _inspect_npy(file)
        elif (magic, version) == (_AUTOMODEL, 1) and width in (2, 4):
            shard = _describe(file, "automodel", f"<u{width}", 1024, count)
        elif has_header(head):
            if (magic, version) not in _LLM_C:
                raise DataError(
                    f"{file.path} has llm.c's header {magic}, version {version}, which is an "
                    "evaluation file or unknown, not a stream of tokens. Leave it out with a glob."
                )
            shard = _describe(file, "llm.c", _LLM_C[magic, version], 1024, count)
        elif file.path.endswith(".ds") and (index := options.beside(file, f"{file.path}.index")):
            shard = _inspect_datatrove(file, index, options)
        else:
            shard = _inspect_bare(file, head, options)
        stored = np.dtype(shard.arrays["tokens"].dtype)
        if options.dtype and file.size and np.dtype(options.dtype) != stored:
            raise DataError(
                f"{file.path} holds {stored}, not {np.dtype(options.dtype)}. Drop dtype."
            )
        if file.path.endswith(".npy"):
            _add_side_files(file, shard, options)
        elif file.path.endswith(".bin"):
            _add_columns(file, shard, npy.columns_beside(file, options, likely=()))
        elif file.path.endswith(".ds") and "loss_mask" not in options.ignore:
            loss = options.beside(file, f"{file.path}.loss")
            if loss and loss.size:
                shard.arrays["loss_mask"] = _as_mask(_open_column(loss), shard.arrays["tokens"])
        return shard

    def document_ends(self, shard: Shard, files: Files) -> Iterator[Ints]:
        index = files[shard.notes["index"]]
        if shard.documents == UNCOUNTED:
            return _read_olmo_list(index, shard.arrays["tokens"].size)
        return numbers_in(index, 0, shard.documents or 0, "<i8")


def has_header(head: bytes) -> bool:
    """Whether a file begins as llm.c's do."""
    magic = int.from_bytes(head[:4], "little")
    return magic in (_LLM_C_EVALUATION, _AUTOMODEL, *(known for known, _ in _LLM_C))


def _add_side_files(file: File, shard: Shard, options: OpenOptions) -> None:
    """Honours the masks and other columns beside a `.npy` file, and OLMo's list of documents."""
    is_bare, stored = shard.notes["kind"] == "raw", shard.arrays["tokens"]
    # Real .npy files seldom have OLMo's list, so a store that will not say is taken to have none.
    look, refusal = options.beside if is_bare else options.hint_beside, None
    try:
        index = look(file, _olmo_list_path(file.path))
    except Forbidden as error:
        index, refusal = None, error.__cause__
    also = [_OLMO_LIST] if refusal else []
    found = npy.columns_beside(file, options, npy.OLMO if is_bare else meanings.MEANINGS, (), also)
    if refusal:
        raise forbidden_side_file(refusal, _OLMO_LIST)
    _add_columns(file, shard, found)
    if index is None:
        return
    if shard.padding or shard.documents is not None:
        raise DataError(
            f"{index.path} lists documents, but {shard.honoured} beside it also pad or divide the "
            f"tokens. To go by those, {how_to_ignore(_OLMO_LIST)}."
        )
    _check_olmo_start(index, stored.size)
    if stored.size:
        shard.documents, shard.notes["index"] = UNCOUNTED, index.path
        shard.honoured.append(_OLMO_LIST)


def _add_columns(file: File, shard: Shard, found: dict[str, File]) -> None:
    if not found:
        return
    stored = shard.arrays["tokens"]
    tokens = npy.NpyArray(file, np.dtype(stored.dtype), tuple(stored.shape), stored.offset)
    others = {name: _open_column(other, stored) for name, other in found.items()}
    mask = next((name for name in reversed(npy.OLMO) if name in others), None)
    if mask:
        shard.arrays["loss_mask"] = _as_mask(_open_column(found[mask]), stored)
    known = npy.understand_files(meanings.meanings_beside_flat, tokens, others)
    if list(known) != [mask]:
        meanings.apply_to_flat(shard, tokens, others, known, mask)


def _describe(file: File, kind: str, dtype: str, offset: int, count: int) -> Shard:
    expected = offset + count * np.dtype(dtype).itemsize
    if file.size != expected:
        raise DataError(
            f"{file.path} is truncated or damaged: it has {file.size} bytes, but {count} tokens "
            f"need {expected}. Copy or write it again."
        )
    tokens = StoredArray(file.path, dtype, (count,), offset)
    return Shard(file.path, {"tokens": tokens}, notes={"kind": kind})


def _inspect_bare(file: File, head: bytes, options: OpenOptions) -> Shard:
    foreign.refuse_as_tokens(file, np.dtype(options.dtype or "u2").itemsize == 1, head)
    _refuse_unknown_header(file, head)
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
    _check_width(file, np.frombuffer(head, dtype))
    return _describe(file, "raw", options.dtype, 0, file.size // dtype.itemsize)


def _check_width(file: File, first: Array) -> None:
    """Ids that are read at twice their width join into numbers beyond any vocabulary. At half their
    width, they alternate with their high halves, which are tiny."""
    bits = 8 * first.itemsize
    if bits > 16 and len(first) >= 16 and _are_huge(first):
        narrower = 32 if bits == 64 and not _are_huge(first.view(f"{first.dtype.str[0]}u4")) else 16
        raise DataError(
            f"{file.path} seems to hold {narrower}-bit ids: read as {bits}-bit, most are over "
            f"{_LARGEST_VOCABULARY:,}. Give dtype='uint{narrower}'. {_IF_RIGHT}"
        )
    if bits == 64 or len(first) < 32 or file.size % (2 * first.itemsize):
        return
    ids = np.abs(first.astype(np.int64))
    high, low = sorted((int(ids[::2].max()), int(ids[1::2].max())))
    if high < (16 if bits == 16 else 1) and low > 16 * high and len(np.unique(ids)) > 2:
        raise DataError(
            f"{file.path} seems to hold {2 * bits}-bit ids: read as {bits}-bit, every other one "
            f"is at most {high}. Give dtype='uint{2 * bits}'. {_IF_RIGHT}"
        )


def _are_huge(ids: Array) -> bool:
    return bool(np.mean(np.abs(ids.astype(float)) > _LARGEST_VOCABULARY) > 0.5)


def _refuse_unknown_header(file: File, head: bytes) -> None:
    """Some headers have no signature, but give themselves away by stating the file's size."""
    words = struct.unpack_from("<3I", head := head[:1024].ljust(1024, b"\0"))
    count, what = words[0], None
    has_room = count and 4 * (count + 2) <= words[1] <= file.size
    if has_room and int.from_bytes(file.read(4 * count + 4, 4), "little") == file.size:
        what = "a table of offsets, as LitData's chunks and Mosaic's shards do"
    if words[2] and file.size - 1024 in (2 * words[2], 4 * words[2]) and not any(head[64:]):
        what = "a header like llm.c's, of an unknown version"
    if what:
        raise DataError(
            f"{file.path} begins with {what}, and is not read as bare tokens. Load them with its "
            "own library, and pass them to Corpus.from_documents."
        )


def _open_column(file: File, tokens: StoredArray | None = None) -> npy.NpyArray:
    """Without a header, it has a byte for each token, or else values of the tokens' type."""
    foreign.refuse_stand_in(file.path, head := file.head(256))
    if head.startswith(npy.MAGIC):
        return npy.values_in(file)
    if tokens and file.size == tokens.size * np.dtype(tokens.dtype).itemsize:
        return npy.NpyArray(file, np.dtype(tokens.dtype), (tokens.size,))
    return npy.NpyArray(file, np.dtype("u1"), (file.size,))


def _as_mask(values: npy.NpyArray, tokens: StoredArray) -> StoredArray:
    mask, file = values.stored(is_mask=True), values.file
    if mask.shape != tokens.shape:
        raise DataError(
            f"{file.path} masks {mask.size} tokens, but {tokens.path} has {tokens.size} of type "
            f"{np.dtype(tokens.dtype)}. Check dtype; if it is right, copy both again."
        )
    return mask


def _inspect_npy(file: File) -> Shard:
    array = npy.values_in(file).stored()
    if len(array.shape) != 1:
        error = NotACorpus if array.shape else DataError
        raise error(
            f"{file.path}: a corpus must have rank 1, but its shape is {array.shape}. Read rows "
            "with Samples, or save it flattened."
        )
    return Shard(file.path, {"tokens": array}, notes={"kind": "npy"})


def _inspect_datatrove(file: File, index: File, options: OpenOptions) -> Shard:
    foreign.refuse_stand_in(index.path, index.head(256))
    count = int.from_bytes(index.read(index.size - 8, 8), "little") if index.size >= 8 else 0
    widths = [2, 4]
    if notes := options.hint_beside(file, f"{file.path}.metadata"):
        noted = notes.head(4096).split(b"\n")[0].rpartition(b"|")[2].strip()
        widths = [int(noted)] if noted in (b"2", b"4") else widths
    width = next((width for width in widths if count * width == file.size), None)
    if width is None or index.size % 8:
        raise DataError(
            f"{file.path} has {file.size} bytes, but {index.path} describes {count} tokens. "
            "One is truncated, or they are not a pair. Copy both again."
        )
    shard = _describe(file, "datatrove", f"<u{width}", 0, count)
    shard.documents, shard.notes["index"] = index.size // 8, index.path
    return shard


def _olmo_list_path(path: str) -> str:
    return f"{path.removesuffix('.npy')}.csv.gz"


def _check_olmo_start(index: File, size: int) -> None:
    """Reads only the first rows, since a corpus may have billions and need none of them."""
    list(itertools.islice(_read_olmo_list(index, size, at_once=256), 2))


def _read_olmo_list(index: File, size: int, at_once: int = 1 << 16) -> Iterator[Ints]:
    """Yields the ends in OLMo's `.csv.gz`, which has a row of start, end, … for each document.

    Raises unless the documents follow each other over `size` tokens.
    """
    foreign.refuse_stand_in(index.path, index.head(256))
    last, stream = 0, io.BufferedReader(FileStream(index), 16 * at_once)
    try:
        with compression.decompressed(index.path, stream, "gzip") as plain:
            rows = filter(None, csv.reader(open_text(plain, "utf-8-sig", newline="")))
            while some := [(int(row[0]), int(row[1])) for row in itertools.islice(rows, at_once)]:
                starts, ends = np.array(some, np.int64).T
                if not np.array_equal(starts, np.append(last, ends[:-1])):
                    raise ValueError("a document does not begin where the one before it ends")
                if (last := int(ends[-1])) > size:
                    break
                yield ends
    except DataError:
        raise
    except (ValueError, IndexError, OverflowError, csv.Error) as e:
        raise DataError(
            f"{index.path} must list the start and the end of each document ({e!s:.100}). Restore "
            f"it; or, if it is about something else, {how_to_ignore(_OLMO_LIST)}."
        ) from e
    if last != size:
        raise DataError(
            f"{index.path} has documents up to token {last}, but the file beside it has {size} "
            "tokens. Check dtype; if it is right, copy both again."
        )
