"""The names of the mask files that OLMo keeps beside its tokens."""

import re
from collections.abc import Iterable

_TOKENS = re.compile(r"(input_ids|token_ids|tokens)(?=[^/]*\.npy$)")
_MASK = re.compile(r"labels?_mask[^/]*\.npy$")


def is_mask(path: str) -> bool:
    return "_mask" in path and bool(_MASK.search(path))


def names_for(path: str) -> list[str]:
    """Returns the paths that the mask of a file of tokens may have."""
    found = [] if is_mask(path) else list(_TOKENS.finditer(path))
    return [
        path[: word.start()] + mask + path[word.end() :]
        for word in found[-1:]
        for mask in ("label_mask", "labels_mask")
    ]


def paired(paths: Iterable[str]) -> set[str]:
    """Returns the masks among `paths` whose tokens are among them too."""
    every = set(paths)
    masks = set(filter(is_mask, every))
    return masks and masks & {name for path in every for name in names_for(path)}
