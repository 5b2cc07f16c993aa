"""NumPy's `.npy` files: the header, arrays of rank 2 or more as rows, and columns beside them.

`flat` reads rank 1. A mask or any other column is a file of its own, and only its name tells it
from more tokens: it has its tokens' name, with the column's in place of the word for tokens. So
`labels_mask_00.npy` goes with `token_ids_00.npy`.
"""

import dataclasses
import functools
import io
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm_data.arrays import Array
from jaxlm_data.checks import is_ignored_file
from jaxlm_data.errors import DataError, Forbidden
from jaxlm_data.formats import foreign, meanings
from jaxlm_data.formats.base import (
    Format,
    OpenOptions,
    Shard,
    StoredArray,
    forbidden_side_file,
    integer_dtype,
)
from jaxlm_data.formats.meanings import MEANINGS
from jaxlm_data.formats.registry import register_format
from jaxlm_data.io.files import File

TOKENS = ("input_ids", "token_ids", "tokens")
OLMO = ("label_mask", "labels_mask")

_REST = r"[^/]*\.(?:npy|bin)$"
_TOKENS = re.compile(rf"(?<!assistant_)(?<!special_)({'|'.join(TOKENS)})(?={_REST})")
_MASKS = list(filter(meanings.is_mask, MEANINGS))
_MASK = re.compile(rf"({'|'.join(_MASKS)}){_REST}")
_ANY_MASK = re.compile(rf"(?<![a-z])(?<!no_)masks?(?![a-z]){_REST}")
_DESCRIBING = re.compile(
    r"(?<![a-z])(offsets|lengths|lens|boundaries|indices|labels|targets|positions|weights)"
    r"[-_.\d]*\.(npy|bin)$"
)
_COLUMN = re.compile(rf"({'|'.join(MEANINGS)}){_REST}")

MAGIC = b"\x93NUMPY"
# A file with one of these words in place of the tokens' is not more rows of tokens.
_COLUMNS = (*meanings.MEANINGS, "masks", "mask", "loss_weights", "weights")


@dataclasses.dataclass
class NpyArray:
    """An array of any type in a file, as a `meanings.ArraySource`."""

    file: File
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0

    def __getitem__(self, rows: slice) -> Array:
        wanted, width = range(self.shape[0])[rows], math.prod(self.shape[1:]) * self.dtype.itemsize
        data = self.file.read(self.offset + wanted.start * width, len(wanted) * width)
        return np.frombuffer(data, self.dtype).reshape(len(wanted), *self.shape[1:])

    def stored(self, is_mask: bool = False) -> StoredArray:
        dtype = "|u1" if is_mask and self.dtype.kind == "b" else self.dtype.str
        return StoredArray(self.file.path, dtype, self.shape, self.offset)


def values_in(file: File) -> NpyArray:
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
    if dtype.hasobject:
        integer_dtype(file.path, dtype)
    expected = head.tell() + math.prod(shape) * dtype.itemsize
    if file.size != expected or min(shape, default=0) < 0:
        raise DataError(
            f"{file.path} is truncated or damaged: it has {file.size} bytes, but "
            f"{math.prod(shape)} values need {expected}. Copy or write it again."
        )
    return NpyArray(file, dtype, shape, head.tell())


@register_format
class NpyRows(Format):
    """It has no `pattern`, since `flat` picks the `.npy` files of a folder."""

    name, holds_rows = "npy", True
    version = 2

    def claims(self, file: File, options: OpenOptions) -> bool:
        return options.rows and file.head(len(MAGIC)) == MAGIC

    def inspect(self, file: File, options: OpenOptions) -> Shard:
        """The array is "data". Any other has its name in place of "input_ids" in the file's."""
        for name in TOKENS:
            if tokens := _open_sibling(file, _COLUMNS, name, options.hint_beside):
                raise DataError(
                    f"{file.path} is a column beside {tokens.path}, not more rows. Name only the "
                    f"files of tokens, with a glob such as *{name}*.npy."
                )
        rows = values_in(file)
        shard = Shard(file.path, {"data": rows.stored()})
        if len(shard.arrays["data"].shape) < 2:
            raise DataError(f"{file.path} is a flat corpus, not rows. Read it with Corpus.")
        for name in options.datasets:
            other = file if name == "data" else _open_sibling(file, TOKENS, name, options.beside)
            if other is None:
                raise DataError(
                    f"{file.path} has no array {name!r}. Its own is 'data', and others lie beside "
                    f"it, with their names in place of one of {TOKENS} in its own."
                )
            shard.arrays[name] = values_in(other).stored(is_mask=other.path != file.path)
        found = columns_beside(file, options, meanings.MEANINGS, options.datasets)
        others = {name: values_in(other) for name, other in found.items()}
        known = understand_files(meanings.meanings_beside_rows, rows, others)
        shard.arrays |= {name: others[name].stored(is_mask=True) for name in known}
        shard.notes = {"described": "data", "beside": known}
        return shard


def _open_sibling(
    file: File, words: tuple[str, ...], name: str, look: Callable[[File, str], File | None]
) -> File | None:
    """Opens the file that has `name` where this one's own name has one of `words`."""
    for word in re.finditer(rf"({'|'.join(words)})(?=[^/]*$)", file.path):
        path = file.path[: word.start()] + name + file.path[word.end() :]
        if other := look(file, path):
            return other
    return None


def columns_beside(
    file: File,
    options: OpenOptions,
    likely: Iterable[str],
    read: Sequence[str] = (),
    also_refused: Sequence[str] = (),
) -> dict[str, File]:
    """Opens the files of other columns, but for those that are `read` already or ignored.

    If the folder cannot be listed, only the `likely` names are looked for. If a store refuses
    those, one remedy also covers what it has refused before.
    """
    paths = _column_paths(file.path, [*OLMO, *meanings.MEANINGS])
    if not paths:
        return {}
    listing, ignore = options.arrays_beside(file), options.ignore
    sure = set(likely).intersection(OLMO) if listing else set(likely)
    paths = {name: path for name, path in paths.items() if name in sure or path in (listing or ())}
    paths |= _unknown_beside(file.path, listing) if listing else {}
    found, refusals = {}, {}
    for name, path in paths.items():
        try:
            if name not in (*read, *ignore) and (other := options.beside(file, path)):
                found[name] = other
        except Forbidden as refusal:
            refusals[name] = refusal.__cause__ or refusal
    # A bucket that may not be listed answers 403 for each absent name. So that the user need not
    # ignore them one by one, ignoring the usual mask, or having any mask, settles them all.
    usual = OLMO[0]
    is_answered = usual in ignore or is_ignored_file(paths.get(usual, ""), ignore)
    has_mask = any(meanings.MEANINGS.get(name) == meanings.SCORED for name in (*found, *read))
    if refusals and not (is_answered or has_mask):
        name, cause = next(iter(refusals.items()))
        raise forbidden_side_file(cause, name, *also_refused)
    return found


def understand_files(
    understand: Callable[..., dict[str, str]], tokens: NpyArray, others: Mapping[str, NpyArray]
) -> dict[str, str]:
    """Calls `meanings_beside_flat` or `meanings_beside_rows` on arrays that are files.

    The remedy for a refused column must then ignore its file, which would be taken for more tokens.
    """
    try:
        return understand(tokens.file.path, tokens, others, {name: name for name in others})
    except meanings.NotUnderstood as error:
        paths = [posixpath.basename(others[name].file.path) for name in error.names]
        patterns = [f"*{name}*{posixpath.splitext(tokens.file.path)[1]}" for name in error.names]
        raise meanings.NotUnderstood(tokens.file.path, paths, patterns) from None


def describing(paths: Sequence[str]) -> list[str]:
    """Returns the arrays that are named as offsets, labels or the like, unless all are."""
    found = [path for path in paths if _DESCRIBING.search(path, path.rfind("/") + 1)]
    return found if len(found) < len(paths) else []


def is_mask(path: str) -> bool:
    if "mask" not in path:
        return False
    return bool(_MASK.search(path) or (_ANY_MASK.search(path) and not _TOKENS.search(path)))


def _split_at_word(path: str) -> tuple[str, str, str] | None:
    """Splits a path at the last word for tokens in its name."""
    found = [] if is_mask(path) else list(_TOKENS.finditer(path, path.rfind("/") + 1))
    return (path[: found[-1].start()], found[-1][0], path[found[-1].end() :]) if found else None


def _column_paths(path: str, columns: Iterable[str] = MEANINGS) -> dict[str, str]:
    """Returns the path that each column of a file of tokens would have."""
    parts = _split_at_word(path)
    return {name: parts[0] + name + parts[2] for name in columns} if parts else {}


def paired_columns(paths: Iterable[str]) -> set[str]:
    """Returns the columns among `paths` whose tokens are among them too."""
    every = set(paths)
    columns = {path for path in every if _COLUMN.search(path, path.rfind("/") + 1)}
    return columns and columns & {name for path in every for name in _column_paths(path).values()}


def _unknown_beside(path: str, listing: frozenset[str]) -> dict[str, str]:
    """Returns the files that may be other columns of a file of tokens, by the word in their names.

    Beside "input_ids" that is any word. "tokens" is too common a name to tell so much.
    """
    if not (parts := _split_at_word(path)):
        return {}
    before, word, after = parts
    others = (each for each in _unpaired(listing, word) if each.startswith(before))
    words = {each[len(before) : -len(after)]: each for each in others if each.endswith(after)}
    return {
        w: each for w, each in words.items() if word == TOKENS[0] or meanings.describes_tokens(w)
    }


@functools.lru_cache(maxsize=4)
def _unpaired(listing: frozenset[str], word: str) -> list[str]:
    return sorted(
        path for path in listing - paired_columns(listing) if word not in path.rpartition("/")[2]
    )
