"""The names of the files of masks and other columns that lie beside a `.npy` or `.bin` file.

Each has its tokens' name, with the column's in place of the word for tokens: `labels_mask_00.npy`
goes with `token_ids_00.npy`.
"""

import functools
import re
from collections.abc import Iterable, Sequence

from jaxlm_data.formats import meanings
from jaxlm_data.formats.meanings import MEANINGS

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


def describing(paths: Sequence[str]) -> list[str]:
    """Returns the arrays that are named as offsets, labels or the like, unless all are."""
    found = [path for path in paths if _DESCRIBING.search(path, path.rfind("/") + 1)]
    return found if len(found) < len(paths) else []


def is_mask(path: str) -> bool:
    if "mask" not in path:
        return False
    return bool(_MASK.search(path) or (_ANY_MASK.search(path) and not _TOKENS.search(path)))


def _around_word(path: str) -> tuple[str, str, str] | None:
    """Splits a path at the last word for tokens in its name."""
    found = [] if is_mask(path) else list(_TOKENS.finditer(path, path.rfind("/") + 1))
    return (path[: found[-1].start()], found[-1][0], path[found[-1].end() :]) if found else None


def names_for(path: str, columns: Iterable[str] = MEANINGS) -> dict[str, str]:
    """Returns the path that each column of a file of tokens would have."""
    parts = _around_word(path)
    return {name: parts[0] + name + parts[2] for name in columns} if parts else {}


def paired(paths: Iterable[str]) -> set[str]:
    """Returns the columns among `paths` whose tokens are among them too."""
    every = set(paths)
    columns = {path for path in every if _COLUMN.search(path, path.rfind("/") + 1)}
    return columns and columns & {name for path in every for name in names_for(path).values()}


def unknown_beside(path: str, listing: frozenset[str]) -> dict[str, str]:
    """Returns the files that may be other columns of a file of tokens, by the word in their names.

    Beside "input_ids" that is any word. "tokens" is too common a name to tell so much.
    """
    if not (parts := _around_word(path)):
        return {}
    before, word, after = parts
    others = (each for each in _unknown(listing, word) if each.startswith(before))
    words = {each[len(before) : -len(after)]: each for each in others if each.endswith(after)}
    return {w: each for w, each in words.items() if word == TOKENS[0] or meanings.says_more(w)}


@functools.lru_cache(maxsize=4)
def _unknown(listing: frozenset[str], word: str) -> list[str]:
    return sorted(path for path in listing - paired(listing) if word not in path.rpartition("/")[2])
