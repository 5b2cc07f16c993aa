"""NumPy's `.npy` header, and arrays of rank 2 or more as ready-made rows. `flat` reads rank 1."""

import io
import math
import re

import numpy as np

from jaxlm_data.errors import DataError
from jaxlm_data.formats import foreign, tables
from jaxlm_data.formats.base import Format, OpenOptions, Shard, StoredArray
from jaxlm_data.formats.registry import register_format
from jaxlm_data.io.files import File

MAGIC = b"\x93NUMPY"
_TOKENS = ("input_ids", "token_ids", "tokens")
# Columns that give a warning if they are not read.
_BESIDE = (*tables.MASKS, "attention_mask", "labels_mask", "label_mask", "labels", "targets")
_POSITIONS = ("position_ids", "positions", "segment_ids", "token_type_ids")
_WEIGHTS = ("special_tokens_mask", "input_mask", "masks", "mask", "loss_weights", "weights")
_COLUMNS = (*_BESIDE, *_POSITIONS, *_WEIGHTS)  # none of which is more rows of tokens


@register_format
class NpyRows(Format):
    """It has no `pattern`, since `flat` picks the `.npy` files of a folder."""

    name, holds_rows = "npy", True

    def claims(self, file: File, options: OpenOptions) -> bool:
        return options.rows and file.head(len(MAGIC)) == MAGIC

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        """The array is "data". Any other has its name in place of "input_ids" in the file's."""
        for name in _TOKENS:
            if tokens := _named(file, _COLUMNS, name, options):
                raise DataError(
                    f"{file.path} is a column beside {tokens.path}, not more rows. Name only the "
                    f"files of tokens, with a glob such as *{name}*.npy."
                )
        shard = Shard(file.path, {"data": array_in(file)})
        if len(shard.arrays["data"].shape) < 2:
            raise DataError(f"{file.path} is a flat corpus, not rows. Read it with Corpus.")
        for name in options.datasets:
            other = file if name == "data" else _named(file, _TOKENS, name, options)
            if other is None:
                raise DataError(
                    f"{file.path} has no array {name!r}. Its own is 'data', and others lie beside "
                    f"it, with their names in place of one of {_TOKENS} in its own."
                )
            shard.arrays[name] = array_in(other, is_mask=other.path != file.path)
        for name in () if options.datasets else _BESIDE:
            if other := _named(file, _TOKENS, name, options):
                column = "mask" if "mask" in name else "targets"
                shard.cautions[name] = (
                    f"{other.path} lies beside {file.path}, and is not read. To read it, give "
                    f"Samples columns={ {'tokens': 'data', column: name} }."
                )
        return shard


def _named(file: File, words: tuple[str, ...], name: str, options: OpenOptions) -> File | None:
    """Opens the file that has `name` where this one's own name has one of `words`."""
    for word in re.finditer(rf"({'|'.join(words)})(?=[^/]*$)", file.path):
        path = file.path[: word.start()] + name + file.path[word.end() :]
        if other := options.beside(file, path):
            return other
    return None


def array_in(file: File, is_mask: bool = False) -> StoredArray:
    head = io.BytesIO(file.head(1 << 14))
    foreign.refuse_stand_in(file.path, head.getvalue())
    try:
        if np.lib.format.read_magic(head) == (1, 0):
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(head)
        else:
            shape, by_column, dtype = np.lib.format.read_array_header_2_0(head)
    except Exception as error:  # NumPy lets its tokenizer's errors through
        raise DataError(f"{file.path} has a damaged .npy header ({error}). Restore it.") from error
    if by_column and len(shape) > 1:
        raise DataError(
            f"{file.path} is in Fortran order, so a row's values do not lie together. Save "
            "np.ascontiguousarray(array) instead."
        )
    is_bool = is_mask and dtype.kind == "b"
    array = StoredArray(file.path, "|u1" if is_bool else dtype.str, shape, head.tell())
    expected = array.offset + math.prod(shape) * dtype.itemsize
    if file.size != expected or min(shape, default=0) < 0:
        raise DataError(
            f"{file.path} is truncated or damaged: it has {file.size} bytes, but {array.size} "
            f"tokens need {expected}. Copy or write it again."
        )
    return array
