"""`from_megatron`: the samples of a Megatron run, in its order.

This file reads Megatron's `--data-path` in all its forms and its `--split`, and works out how many
samples Megatron would build from each prefix. Those counts decide the shuffles, so they are rounded
just as Megatron rounds them. `megatron_samples.py` has the order within one prefix.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jaxlm_data.cache import Folder
from jaxlm_data.checks import integer, one_of, token_id
from jaxlm_data.compat.megatron_samples import Masks, MegatronSamples, Prefix, plan_sizes
from jaxlm_data.compat.replayed import Replayed
from jaxlm_data.errors import DataError
from jaxlm_data.io.finding import StorageOptions, is_file, make_absolute, resolve_path
from jaxlm_data.io.text import parse_json
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.span_rows import LONGEST
from jaxlm_data.rows.tree import Node
from jaxlm_data.text.inputs.base import whole_text
from jaxlm_data.urls import public_name, redact

PARTS = ("train", "valid", "test")
USUAL_SPLIT = "969,30,1"

Words: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str] | float]
DataPath: TypeAlias = Words | Mapping[str, Words | None]


class _SplitPart(NamedTuple):
    """What one of the three parts is made of."""

    prefixes: list[str]
    weights: list[float] | None  # divided by their sum once
    shares: tuple[float, float]  # where it begins and ends among each prefix's sequences


def _split_parts(
    data_path: DataPath, split: str, root: str, options: StorageOptions
) -> list[_SplitPart | None]:
    """Returns train, validation and test. Relative paths begin at `root`."""
    given: object = data_path
    origin = "data_path"
    if path := _args_file(data_path, root, options):
        given, origin = _contents(path, options), public_name(path)
    if not isinstance(given, Mapping):
        prefixes, weights = _blend(given, origin, root)
        return [shares and _SplitPart(prefixes, weights, shares) for shares in _shares(split)]
    if not all(name in given for name in PARTS):
        raise ValueError(
            f"{origin} must have the keys 'train', 'valid' and 'test', but has {list(given)}. "
            "Give null, or None in Python, for a part without data."
        )
    if split != USUAL_SPLIT:
        raise ValueError(f"{origin} gives each part its own data, so leave out split={split!r}.")
    parts: list[_SplitPart | None] = [None, None, None]
    for i, name in enumerate(PARTS):
        if given[name] is not None:
            prefixes, weights = _blend(given[name], f"{name!r} in {origin}", root)
            # In this form, Megatron ignores the weight of a lone prefix.
            parts[i] = _SplitPart(prefixes, weights if len(prefixes) > 1 else None, (0.0, 1.0))
    return parts


def _args_file(data_path: DataPath, root: str, options: StorageOptions) -> str | None:
    """Returns the file of arguments that `data_path` names, unless it is anything else."""
    if not isinstance(data_path, str | os.PathLike):
        return None
    path = resolve_path(os.fspath(data_path), root)
    if "://" in path and len(os.fspath(data_path).split()) > 1:  # a blend, which is no URL
        return None
    if public_name(path).endswith((".bin", ".idx")) or not is_file(path, options):
        return None
    return None if is_file(f"{path}.idx", options) else path


def _contents(path: str, options: StorageOptions) -> object:
    text, path = whole_text(path, storage_options=options), public_name(path)
    if not path.lower().endswith(".json") and not text.lstrip().startswith("{"):
        return text
    return parse_json(text, path, f"Correct it, so that it has the keys {PARTS}.", dict)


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
                f"[0.7, 'a', 0.3, 'b'], but holds {redact(repr(item)):.80}."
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
            if _number(word) is not None and not os.path.exists(resolve_path(f"{word}.idx", root)):
                raise ValueError(
                    f"{origin} has the weight {word}, but is not pairs of a weight and a prefix: "
                    f"{redact(' '.join(words))!r:.200}. Give every prefix a weight before it, "
                    "or none."
                )
        return [_prefix(word, origin, root) for word in words], None
    for weight, word in zip(weights, words[1::2], strict=True):
        if not 0 < weight < math.inf:
            raise ValueError(
                f"Megatron's weights are positive and finite, but {origin} gives "
                f"{redact(word)} the weight {weight}. Correct it, or leave that prefix out."
            )
    prefixes = [_prefix(word, origin, root) for word in words[1::2]]
    return prefixes, (np.array(weights) / np.sum(weights)).tolist()


def _prefix(word: str, origin: str, root: str) -> str:
    prefix = resolve_path(word, root)
    if not os.path.exists(f"{prefix}.idx"):
        prefix = re.sub(r"\.(bin|idx)(?=$|\?)", "", prefix, count=1)
    for path in (f"{prefix}.idx", f"{prefix}.bin"):
        if "://" not in path and not os.path.isfile(path):
            raise DataError(
                f"{origin} names {word!r:.200}, but there is no file {path!r:.300}. A prefix is "
                "the path of a .bin and its .idx, without the ending, and a relative one begins "
                f"at {public_name(make_absolute(root)[0])}. Correct it."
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


def from_megatron(
    data_path: DataPath,
    length: int,
    *,
    samples: Sequence[int | None],
    split: str = USUAL_SPLIT,
    seed: int = 1234,
    surplus: float = 0.005,
    eod_id: int | None = None,
    pad_id: int | None = None,
    eod_mask_loss: bool = False,
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
    add_extra_token: bool = True,
    drop_last_partial_validation: bool = True,
    segments: bool = False,
    only: Literal["train", "valid", "test"] | None = None,
    root: str | os.PathLike[str] = "",
    cache: Folder = None,
    storage_options: StorageOptions = None,
) -> tuple[Rows | None, Rows | None, Rows | None]:
    """Returns the train, validation and test rows of a Megatron-core run, token for token and in
    the same order.

    The rows are shuffled already. A part without data is None. A *prefix* is the path of a `.bin`
    and `.idx` pair, without the extension. A blend of several has the column `source`, `.names`
    (the prefixes' file names) and `.drawn(row)`.

    >>> import struct  # to write the sequences [1, 2, 3, 4, 5] and [6, 7, 8, 9] as Megatron does
    >>> np.arange(1, 10, dtype="<u2").tofile("web.bin")
    >>> index = struct.pack("<9sQBQQ2i5q", b"MMIDIDX", 1, 8, 2, 3, 5, 4, 0, 10, 0, 1, 2)
    >>> np.frombuffer(index, np.uint8).tofile("web.idx")
    >>> train, valid, test = jd.from_megatron("web", 4, samples=(4, 0, 0), split="100,0,0")
    >>> train.take([0, 1])["tokens"].tolist(), valid
    ([[5, 6, 7, 8], [9, 1, 2, 3]], None)

    Args:
        data_path: The value of `--data-path`, as a string or a list. Or the file of
            `--data-args-path` or `--per-split-data-args-path`. Or a dict like the latter, with such
            a value or None for each of "train", "valid" and "test".
        length: `--seq-length`.
        samples: How many samples the whole run asked for in each of the three parts. The order
            depends on these. None is one epoch, as with `--full-validation`.
        split: `--split`: shares of each prefix's sequences. Data given by part is not split.
        seed: `--seed`.
        surplus: `--mid-level-dataset-surplus`.
        eod_id: The tokenizer's end-of-document (EOD) id, which the three EOD flags below need.
        pad_id: The tokenizer's pad id, if it has one that is no other special token. Where the data
            holds it, it becomes 0, and has no loss as a target.
        eod_mask_loss: No loss where the input is an EOD.
        reset_position_ids: `positions` start again after each EOD.
        reset_attention_mask: `segment_ids` rise after each EOD.
        add_extra_token: False cuts samples of `length` tokens, whose last token has no target.
        drop_last_partial_validation: False pads the validation set's last sample.
        segments: Gives `segment_ids` and `positions` without a reset flag too, to mix with rows
            that have them.
        only: Builds just this part, and gives None for the others.
        root: The folder that relative paths start from; by default the current one.
        cache: The cache folder or URL for the indexes; by default the user's cache.
        storage_options: Passed to fsspec for prefixes that are URLs.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `data_path`, `split` or `samples` is malformed, an EOD flag lacks `eod_id`, or a
            part has too little data for its samples.
        DataError: A `.bin` or `.idx` file is missing or damaged.
    """
    one_of("only", only, None, *PARTS)
    if isinstance(surplus, bool | str) or not 0 <= surplus < math.inf:
        raise ValueError(f"surplus must be a share such as 0.005, but is {surplus!r}.")
    needs_eod = eod_mask_loss or reset_position_ids or reset_attention_mask
    if needs_eod and eod_id is None:
        raise ValueError(
            "eod_mask_loss and the reset flags look for the tokenizer's EOD, which Megatron's "
            "files do not record. Give eod_id=, such as 50256 for GPT-2."
        )
    if pad_id is not None and pad_id == eod_id:
        raise ValueError(f"Megatron ignores a pad that is the EOD, so leave out pad_id={pad_id}.")
    masks = Masks(
        eod_id=token_id("eod_id", eod_id) if needs_eod else None,
        pad_id=None if pad_id is None else token_id("pad_id", pad_id),
        eod_mask_loss=bool(eod_mask_loss),
        reset_position_ids=bool(reset_position_ids),
        reset_attention_mask=bool(reset_attention_mask),
        segments=bool(segments or reset_position_ids or reset_attention_mask),
    )
    builder = _Builder(
        length=integer("length", length, 1, LONGEST),
        extra=1 if add_extra_token else 0,
        seed=integer("seed", seed, 0, 2**32 - 1),
        surplus=surplus,
        keeps_partial=not drop_last_partial_validation,
        masks=masks,
        cache=cache,
        storage_options=storage_options,
    )
    counts = _counts(samples)
    parts = _split_parts(data_path, split, os.fspath(root), storage_options)
    train, valid, test = (
        builder.rows(name, part, count) if part and only in (None, name) else None
        for name, part, count in zip(PARTS, parts, counts, strict=True)
    )
    return train, valid, test


def _counts(samples: Sequence[int | None]) -> list[int | None]:
    if isinstance(samples, str) or not hasattr(samples, "__len__") or len(samples) != 3:
        raise ValueError(
            "samples must be three counts, for train, validation and test, such as "
            f"(1000, 20, 0), but is {samples!r:.80}."
        )
    return [None if n is None else integer("each of samples", n, 0, 2**40) for n in samples]


@dataclasses.dataclass
class _Builder:
    length: int
    extra: int
    seed: int
    surplus: float
    keeps_partial: bool
    masks: Masks
    cache: Folder
    storage_options: StorageOptions
    opened: dict[str, Prefix] = dataclasses.field(default_factory=dict)

    def rows(self, name: str, part: _SplitPart, samples: int | None) -> Rows | None:
        if part.weights is None and len(part.prefixes) == 1:
            return self.source(name, part, part.prefixes[0], samples, is_needed=bool(samples))
        if samples == 0:
            return None
        asked: Sequence[int | None] = [None] * len(part.prefixes)
        if part.weights is not None:
            if samples is None:
                raise ValueError(
                    f"A blend with weights needs a count of {name} samples, not None. Give one in "
                    "samples, or leave out the weights."
                )
            targets = [math.ceil(samples * weight) for weight in part.weights]
            asked, samples = [math.ceil(n * (1 + self.surplus)) for n in targets], sum(targets)
        sources = {}
        for key, path, count in zip(_names(part.prefixes), part.prefixes, asked, strict=True):
            sources[key] = self.source(name, part, path, count, is_needed=True)
        lengths = [len(source or ()) for source in sources.values()]
        weights = None
        if samples is not None:
            weights = dict(zip(sources, part.weights or lengths, strict=True))
            samples = samples if part.weights else min(samples, sum(lengths))
        mixture = Mixture(sources, weights, order="greedy", size=samples, cache=self.cache)
        for path, source in zip(part.prefixes, Node(mixture, len(mixture)).below(), strict=True):
            if source.draws > len(source.rows):  # never where the lengths are the weights
                raise ValueError(
                    f"The {name} blend draws {source.draws:,} samples from "
                    f"{public_name(path)}, which has {len(source.rows):,}. Megatron refuses "
                    "that too. Raise surplus."
                )
        return Replayed(mixture)

    def source(
        self, name: str, part: _SplitPart, path: str, samples: int | None, is_needed: bool
    ) -> MegatronSamples | None:
        if path not in self.opened:
            self.opened[path] = Prefix(path, self.cache, self.storage_options)
        prefix = self.opened[path]
        count = len(prefix.bounds) - 1
        first, stop = (round(share * count) for share in part.shares)
        tokens = int(prefix.bounds[stop] - prefix.bounds[first])
        if tokens:
            keeps_partial = self.keeps_partial and name == "valid"
            sizes = plan_sizes(tokens, samples, self.length, self.extra, self.seed, keeps_partial)
            if sizes.rows:
                return MegatronSamples(prefix, range(first, stop), sizes, self.masks)
        if is_needed:
            raise ValueError(
                f"The {name} part of {public_name(path)} has {tokens} tokens in "
                f"{stop - first} of its {count} sequences, which make no sample. Give it a larger "
                "share in split, or a count of 0 in samples."
            )
        return None


def _names(prefixes: list[str]) -> list[str]:
    """Names sources by their files, with their positions first if two files have one name."""
    names = [posixpath.basename(public_name(prefix)) for prefix in prefixes]
    if len(set(names)) == len(names):
        return names
    return [f"{i}-{name}" for i, name in enumerate(names)]
