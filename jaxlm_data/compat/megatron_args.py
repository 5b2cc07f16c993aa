"""Megatron's `--data-path` in all its forms, and its `--split`."""

import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxlm_data.errors import DataError
from jaxlm_data.io.finding import resolved
from jaxlm_data.io.urls import redacted
from jaxlm_data.text.inputs import json_object, whole_text

PARTS = ("train", "valid", "test")
USUAL_SPLIT = "969,30,1"

Words: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str] | float]
DataPath: TypeAlias = Words | Mapping[str, Words | None]


class Part(NamedTuple):
    """What one of the three parts is made of."""

    prefixes: list[str]
    weights: list[float] | None  # divided by their sum once
    shares: tuple[float, float]  # where it begins and ends among each prefix's sequences


def parts_of(data_path: DataPath, split: str, root: str) -> list[Part | None]:
    """Returns train, validation and test. Relative paths begin at `root`."""
    given: object = data_path
    origin = "data_path"
    if path := _args_file(data_path, root):
        given, origin = _contents(path), path
    if not isinstance(given, Mapping):
        prefixes, weights = _blend(given, origin, root)
        return [shares and Part(prefixes, weights, shares) for shares in _shares(split)]
    if not all(name in given for name in PARTS):
        raise ValueError(
            f"{origin} must have the keys 'train', 'valid' and 'test', but has {list(given)}. "
            "Give null, or None in Python, for a part without data."
        )
    if split != USUAL_SPLIT:
        raise ValueError(f"{origin} gives each part its own data, so leave out split={split!r}.")
    parts: list[Part | None] = [None, None, None]
    for i, name in enumerate(PARTS):
        if given[name] is not None:
            prefixes, weights = _blend(given[name], f"{name!r} in {origin}", root)
            # In this form, Megatron ignores the weight of a lone prefix.
            parts[i] = Part(prefixes, weights if len(prefixes) > 1 else None, (0.0, 1.0))
    return parts


def _args_file(data_path: DataPath, root: str) -> str | None:
    """Returns the file of arguments that `data_path` names, unless it is anything else."""
    if not isinstance(data_path, str | os.PathLike):
        return None
    path = resolved(os.fspath(data_path), root)
    is_data = path.endswith((".bin", ".idx")) or os.path.exists(f"{path}.idx")
    return path if os.path.isfile(path) and not is_data else None


def _contents(path: str) -> object:
    text = whole_text(path)
    if not path.lower().endswith(".json") and not text.lstrip().startswith("{"):
        return text
    return json_object(path, text, f"Correct it, so that it has the keys {PARTS}.")


def _words(given: object, origin: str) -> list[str]:
    if isinstance(given, str):
        return given.split()
    items = given if isinstance(given, Sequence) and not isinstance(given, bytes) else [given]
    words = []
    for item in items:
        if isinstance(item, str | os.PathLike):
            words.append(os.fspath(item).strip())
        elif isinstance(item, numbers.Real) and not isinstance(item, bool):
            words.append(str(item))
        else:
            raise TypeError(
                f"{origin} must be a string or a flat list of weights and prefixes, such as "
                f"[0.7, 'a', 0.3, 'b'], but holds {redacted(repr(item)):.80}."
            )
    return words


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _blend(given: object, origin: str, root: str) -> tuple[list[str], list[float] | None]:
    words = _words(given, origin)
    if not words:
        raise ValueError(f"{origin} is empty. Give 'PREFIX …' or 'WEIGHT PREFIX …'.")
    weights = [weight for weight in map(_number, words[::2]) if weight is not None]
    if 2 * len(weights) != len(words):
        for word in words:
            if _number(word) is not None and not os.path.exists(resolved(f"{word}.idx", root)):
                raise ValueError(
                    f"{origin} has the weight {word}, but is not pairs of a weight and a prefix: "
                    f"{redacted(' '.join(words))!r:.200}. Give every prefix a weight before it, "
                    "or none."
                )
        return [_prefix(word, origin, root) for word in words], None
    for weight, word in zip(weights, words[1::2], strict=True):
        if not 0 < weight < math.inf:
            raise ValueError(
                f"Megatron's weights are positive and finite, but {origin} gives "
                f"{redacted(word)} the weight {weight}. Correct it, or leave that prefix out."
            )
    prefixes = [_prefix(word, origin, root) for word in words[1::2]]
    return prefixes, (np.array(weights) / np.sum(weights)).tolist()


def _prefix(word: str, origin: str, root: str) -> str:
    prefix = resolved(word, root)
    if not os.path.exists(f"{prefix}.idx"):
        prefix = re.sub(r"\.(bin|idx)(?=$|\?)", "", prefix, count=1)
    for path in (f"{prefix}.idx", f"{prefix}.bin"):
        if "://" not in path and not os.path.isfile(path):
            raise DataError(
                f"{origin} names {word!r:.200}, but there is no file {path!r:.300}. A prefix is "
                "the path of a .bin and its .idx, without the ending, and a relative one begins "
                f"at {os.path.abspath(root)}. Correct it."
            )
    return prefix


def _shares(split: str) -> list[tuple[float, float] | None]:
    if not isinstance(split, str):
        raise TypeError(f"split must be a string such as {USUAL_SPLIT!r}, but is {split!r}.")
    words = re.findall(r"[.0-9]+", split)
    weights = [weight for weight in map(_number, words) if weight is not None]
    if len(weights) != len(words) or len(weights) > 3 or not 0 < sum(weights) < math.inf:
        raise ValueError(
            f"split must be up to three numbers, not all zero, such as {USUAL_SPLIT!r}, but is "
            f"{split!r}."
        )
    weights += [0.0] * (3 - len(weights))
    shares: list[tuple[float, float] | None] = []
    start = 0.0
    for share in (np.array(weights) / np.sum(weights)).tolist():
        stop = start + share
        shares.append((start, stop) if start < stop else None)
        start = stop
    return shares
