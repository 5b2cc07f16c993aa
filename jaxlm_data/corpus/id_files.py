"""Reads the files in which a config lists documents to select or drop.

One is a `.npy` array of numbers or a mask, or text with a number on each line. Other programs write
them, so an empty file, or a number beyond the corpus, is taken for a mistake and refused.
"""

import contextlib
import hashlib
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from jaxlm_data.arrays import Array, Ints
from jaxlm_data.errors import DataError
from jaxlm_data.io.finding import open_binary
from jaxlm_data.io.text import decode
from jaxlm_data.urls import public_name

_ID = re.compile(r"[0-9]{1,18}")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[io.BufferedReader]:
    try:
        with open_binary(path) as file:
            yield file
    except OSError as error:
        raise DataError(
            f"Cannot read {public_name(path)}: {error.strerror}. Give a .npy or text file of "
            "document numbers."
        ) from error


def file_digest(path: str) -> str:
    with _opened(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_ids(path: str, total: int | None = None) -> Ints:
    """Returns the numbers in a file, in order. Each must be one of `total`, if that is known."""
    with _opened(path) as file:
        path = public_name(path)
        is_array = file.read(6) == b"\x93NUMPY" or path.endswith(".npy")
        file.seek(0)
        ids = _from_array(path, file, total) if is_array else _from_text(path, file.read())
    if total is None or not len(ids):
        return ids.astype(np.int64)
    for number in (int(ids.min()), int(ids.max())):
        if not 0 <= number < total:
            raise DataError(
                f"{path} has the number {number}, but the corpus's documents go from 0 to "
                f"{total - 1}. Check that it was made for this corpus."
            )
    return ids.astype(np.int64)


def _from_array(path: str, file: BinaryIO, total: int | None) -> Array:
    remedy = "Write it with np.save(path, np.array(numbers, np.int64))."
    try:
        if "://" in path:
            array = np.lib.format.read_array(file, allow_pickle=False)
        else:
            array = np.lib.format.open_memmap(path, "r")  # which never unpickles
    except DataError:
        raise
    except (MemoryError, ValueError, EOFError, SyntaxError, OverflowError) as error:
        raise DataError(
            f"{path} is not a whole .npy array of numbers ({error}). {remedy}"
        ) from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise DataError(
            f"{path} must hold a flat array of integers, but has {array.dtype} of shape "
            f"{array.shape}. {remedy}"
        )
    if array.dtype != bool:
        return np.asarray(array)
    if total is None:
        raise DataError(f"{path} must hold numbers here, not a mask. Save np.flatnonzero(mask).")
    if len(array) != total:
        raise DataError(
            f"{path} is a mask of {len(array)} values, but the corpus has {total} documents. For a "
            "mask over a view, save view.document_ids[mask]."
        )
    return np.flatnonzero(array)


def _from_text(path: str, data: bytes) -> Ints:
    text = decode(data, path)
    if not text.strip():
        raise DataError(
            f"{path} is empty, as it would be if what wrote it failed. If it is meant to name no "
            "documents, write # in it."
        )
    numbers = []
    for count, line in enumerate(text.split("\n"), 1):
        word = line.partition("#")[0].strip()
        if _ID.fullmatch(word):
            numbers.append(int(word))
        elif word:
            raise DataError(
                f"{path}, line {count}: {word!r:.40} is not a document's number. Give one whole "
                "number a line, from 0, and begin any other line with #."
            )
    return np.array(numbers, np.int64)
