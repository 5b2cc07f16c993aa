"""Tells what kind of file something is by its first bytes, so that an error can name it.

People pass a tokenizer, an archive or the web page of a failed download where data was wanted.
Bare tokens can be any bytes, so such a file would be read without complaint. Each signature here
must therefore catch the real thing, and yet be long enough that no run of ids spells it by chance.
"""

import codecs
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from jaxlm_data import core
from jaxlm_data.errors import DataError, spell
from jaxlm_data.io.compression import GZIP_OR_ZLIB
from jaxlm_data.io.files import File

HEAD = 4096  # bytes that tell a kind
CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # which text does not have

# What follows the dot in the name of each container that both `Corpus` and `prepare` read.
_OF_N = r"(-\d+-of-\d+)?"
SUFFIXES = {
    "parquet": rf"(parquet|parq|pq){_OF_N}",
    "arrow": r"(arrows?|feather)",
    "array_record": rf"array_?record{_OF_N}",
    "tfrecord": r"tfrec(ords?)?(\.gz)?([-_]\d+(-of-\d+)?)?(\.gz|\.zlib)?",
}

_PREPARE = "Tokenize it with `jaxlm-data prepare`."
_IDS = "load them with its own library, and pass them to Corpus.from_documents."
_LOAD = f"If it holds or describes ids, {_IDS}"
_TABLE = "If it holds ids, rename it to end in .{}. If it holds text, use `jaxlm-data prepare`."
_EXPORT = "Save its text as JSON Lines or Parquet, and give that to `jaxlm-data prepare`."
_EXPORT_OR_IDS = f"{_EXPORT} If it holds ids, {_IDS}"
_TOKENS = "If it holds ids, open it with Corpus, or give it to `jaxlm-data convert`."
_UNPACK = "Unpack it first."
_COMPRESSED = f"{_UNPACK} Or, if it is text: {_PREPARE}"
_NO_DATA = "It holds no data, so leave it out. As a tokenizer, give the model's tokenizer.json."
_FETCH = "Fetch the real file with `git lfs pull`."


class FileKind(NamedTuple):
    name: str
    fits: Callable[[bytes], object]
    for_tokens: str  # the remedy where tokens were wanted
    for_text: str | None  # and where text was; None if it can be read as text
    format: str = ""  # its name among the formats of `prepare`, which is then the remedy for text


def _begins(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(pattern, re.DOTALL).match


def _is_gzip(head: bytes) -> bool:
    """Two tokens can spell its signature, so the data must inflate too."""
    try:
        return head.startswith(b"\x1f\x8b") and bool(zlib.decompressobj(31).decompress(head, HEAD))
    except zlib.error:
        return False


def is_plain_tfrecord(head: bytes) -> bool:
    """TFRecord has no signature, but it begins with a length of 8 bytes and their checksum."""
    return core.record_checksum(head[:8]).to_bytes(4, "little") == head[8:12]


def _is_tfrecord(head: bytes) -> bool:
    try:
        return is_plain_tfrecord(head) or is_plain_tfrecord(
            zlib.decompressobj(GZIP_OR_ZLIB).decompress(head, 12)
        )
    except zlib.error:
        return False


def is_utf8(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def is_printable(head: bytes) -> bool:
    return not CONTROLS.search(head) and is_utf8(head)


def is_text(head: bytes) -> bool:
    """Ids from a narrow range may be printable too, but their high bytes do not vary so."""
    if not is_printable(head):
        return False
    return all(re.search(rb"\s", half) and len(set(half)) > 4 for half in (head[::2], head[1::2]))


PAGE = FileKind(
    "a web page",
    _begins(rb"(?i)\s*(<!doctype html|<html|<\?xml[^>]*>\s*<Error>)"),
    "If a download failed, fetch the file again.",
    None,
)
POINTER = FileKind("a Git LFS pointer", _begins(rb"version https://git-lfs"), _FETCH, _FETCH)
TOKENIZER = FileKind(
    "a tokenizer model",
    _begins(rb'\s*\{\s*"version":\s*"1.0",\s*"truncation"|IQ== 0\r?\nIg== 1|AA== 0\r?\nAQ== 1'),
    _NO_DATA,
    None,
)
TEXT = FileKind(
    "text", is_text, f"{_PREPARE} To take each byte as a token, read it as uint8.", None
)
PARQUET = FileKind("a Parquet file", _begins(rb"PAR1\x15"), _TABLE.format("parquet"), "", "parquet")
TFRECORD = FileKind("a TFRecord file", _is_tfrecord, _TABLE.format("tfrecord"), "", "tfrecord")
ARROW = FileKind(
    "an Arrow file",
    _begins(rb"ARROW1\0\0|\xff{4}...\0[\x10\x14]\0{5}[\x0a\x0c]\0"),
    _TABLE.format("arrow"),
    "",
    "arrow",
)
ARRAY_RECORD = FileKind(
    "an ArrayRecord file",
    _begins(rb"\x83\xafp\xd1\r\x88J\?"),
    "Rename it to end in .array_record.",
    "",
    "array_record",
)
_KINDS = (
    PARQUET,
    TFRECORD,
    ARROW,
    ARRAY_RECORD,
    FileKind("an HDF5 file", _begins(rb"\x89HDF\r\n\x1a\n"), "Rename it to end in .h5.", _TOKENS),
    FileKind("a NumPy file", _begins(rb"\x93NUMPY"), "Rename it to end in .npy.", _TOKENS),
    FileKind("a Megatron index", _begins(rb"MMIDIDX\0\0"), "Give its .bin instead.", _TOKENS),
    FileKind(
        "a SentencePiece tokenizer model",
        _begins(rb"\n.\n.[<\[][ -~]{1,20}[>\]]\x15\0{4}\x18"),
        _NO_DATA,
        _NO_DATA,
    ),
    FileKind(
        "a zip archive, as .npz and PyTorch files are",
        _begins(rb"PK\x03\x04[\0\n\x14-]\0.[\0\x08][\0\x08]\0"),
        f"{_UNPACK} If it holds arrays of ids, {_IDS}",
        _UNPACK,
    ),
    FileKind("a pickle", _begins(rb"\x80[\x04\x05]\x95.{4}\0{4}"), _LOAD, _EXPORT),
    FileKind("a safetensors file", _begins(rb'.{3}\0{5}\{"[ -~]{16}'), _EXPORT_OR_IDS, _EXPORT),
    FileKind("a chunk of lit-gpt's packed data", _begins(rb"LITPKDS"), _LOAD, _EXPORT),
    FileKind("a Fast-LLM data set", _begins(rb"fast_llm_prepared_dataset"), _LOAD, _EXPORT),
    FileKind("an index of fairseq's", _begins(rb"TNTIDX\0\0"), _LOAD, _EXPORT),
    FileKind("a PyTorch file", _begins(rb"\x80\x02\x8a\nl\xfc\x9cF"), _LOAD, _EXPORT),
    FileKind("a pickle", _begins(rb"\x80[\x02\x03](c[\w.]+\n\w+\n|[\]}]q\0)"), _LOAD, _EXPORT),
    FileKind("a GGUF model", _begins(rb"GGUF[\x01-\x09]\0{3}"), _NO_DATA, _NO_DATA),
    FileKind("an SQLite database", _begins(rb"SQLite format 3\0"), _EXPORT_OR_IDS, _EXPORT),
    FileKind("an LMDB database", _begins(rb"\0{8}.{8}\xde\xc0\xef\xbe"), _EXPORT_OR_IDS, _EXPORT),
    FileKind("an Avro file", _begins(rb"Obj\x01.{1,64}avro\."), _EXPORT_OR_IDS, _EXPORT),
    FileKind("compressed with LZ4", _begins(rb'\x04"M\x18[@-\x7f][@P`p]'), _COMPRESSED, _UNPACK),
    FileKind(
        "the description of a Levanter cache, a Zarr array or LitData's chunks",
        _begins(rb'\s*\{[^\n]{0,200}?\s*"(total_num_rows|zarr_format|chunk_bytes)":'),
        _LOAD,
        None,
    ),
    FileKind("a tar archive", _begins(rb".{257}ustar(\x0000|  \0)"), _UNPACK, _UNPACK),
    FileKind("compressed with gzip", _is_gzip, _COMPRESSED, _UNPACK),
    FileKind(
        "compressed with zstd",
        _begins(rb"(P\*M\x18\x04\0\0\0.{4})?\(\xb5/\xfd"),  # pzstd puts a skippable frame first
        _COMPRESSED,
        _UNPACK,
    ),
    FileKind("compressed with bzip2", _begins(rb"BZh[1-9]1AY&SY"), _COMPRESSED, _UNPACK),
    FileKind("compressed with xz", _begins(rb"\xfd7zXZ\0"), _COMPRESSED, _UNPACK),
    POINTER,
    PAGE,
    TOKENIZER,
    TEXT,
)


def kind_of(head: bytes) -> FileKind | None:
    return next((kind for kind in _KINDS if kind.fits(head)), None)


def refuse_as_tokens(file: File, as_bytes: bool = False, head: bytes | None = None) -> None:
    """Raises if a file is of a known kind. With `as_bytes`, the bytes of a text count as tokens."""
    head = file.head(HEAD) if head is None else head
    kind = kind_of(head)
    if kind is None and re.search(r"\.(txt|jsonl?|csv|tsv)$", file.path) and head:
        kind = TEXT if is_printable(head) else None
    if kind and not (as_bytes and kind.for_text is None):
        raise DataError(f"{file.path} is {kind.name}, and is not read as tokens. {kind.for_tokens}")


def refuse_as_text(path: str, head: bytes, has_format_option: bool = True) -> None:
    kind = kind_of(head)
    if kind and kind.for_text is not None:
        remedy = kind.for_text or "Check the path."
        if kind.format and has_format_option:
            remedy = f"Pass {spell('format', kind.format)}."
        raise DataError(f"{path} is {kind.name}, not plain text. {remedy}")


def refuse_stand_in(path: str, head: bytes) -> None:
    """Raises if a side file is what a failed download leaves, which must not pass for no file."""
    for kind in (PAGE, POINTER):
        if kind.fits(head):
            raise DataError(f"{path} is {kind.name}, not the file itself. {kind.for_tokens}")
