"""The sources of a config that read files: from their keys to their rows."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxlm_data.compat.cerebras import from_cerebras
from jaxlm_data.compat.megatron import PARTS, from_megatron
from jaxlm_data.compat.replayed import Replayed
from jaxlm_data.config import documents, schema, stages
from jaxlm_data.config.run import Leaf
from jaxlm_data.config.unused_keys import ANY_SOURCE, Defaults
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.io import finding
from jaxlm_data.rows.base import Rows, as_rows
from jaxlm_data.rows.examples import Examples, Pairs
from jaxlm_data.rows.objectives import SpanCorrupted
from jaxlm_data.rows.packed import Packed
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.span_rows import SpanRows
from jaxlm_data.rows.windows import RandomWindows, Windows
from jaxlm_data.rows.zip import Zip
from jaxlm_data.text.user_code import CODE_NAME, import_named

Kind = Callable[..., Rows]
Whole = TypeVar("Whole", Corpus, Rows)

_KINDS: dict[str, Kind] = {
    "windows": Windows,
    "random_windows": RandomWindows,
    "packed": Packed,
    "samples": Samples,
    "pairs": Pairs,
    "examples": Examples,
    "span_corrupted": SpanCorrupted,
    "zip": Zip,
}
_LENGTHS: dict[Kind, tuple[str, ...]] = {  # the arguments that `length` stands for
    Pairs: ("input_length", "target_length"),
    SpanCorrupted: ("input_length",),
}
_FILE_KEYS = ("key", "dtype", "eos_id", "bos_id", "ignore", "sort", "storage_options")
_ANY_LEAF = {"path", "rows", "subset", "split"}


class Opener:
    """Opens each corpus once, however many sources read it. Paths are relative to `folder`."""

    def __init__(self, run: schema.Run, folder: str, allow_code: bool) -> None:
        self.folder, self._allow_code = folder, allow_code
        self.cache = run.cache and self.resolved(run.cache)
        self._corpora: dict[str, Corpus] = {}

    def imported(self, name: str) -> Any:
        self._check_allowed(name)
        return import_named(name)

    def keys_of(self, source: schema.Source) -> set[str]:
        """Returns the keys that go with a source's kind of rows."""
        kind = self._kind(source)
        if kind is Zip:
            return {"sides", "length", "documents", *_ANY_LEAF} - {"path"}
        keys = {*_ANY_LEAF, *_arguments(kind)}
        if kind is not Samples and _has_files(kind, source):
            keys |= {"length", "documents", *_FILE_KEYS}
        if kind is Pairs:
            keys.add("target")
        return keys if kind in _KINDS.values() else keys | {"options"}

    def leaf(
        self,
        source: schema.Source,
        defaults: Defaults,
        flags: frozenset[str],
        sides: dict[str, Rows],
    ) -> Leaf:
        """`flags` are the arguments that are on by default, where the kind has them."""
        kind, tokenizer = self._kind(source), self.tokenizer(defaults)
        options = _options(kind, source, defaults)
        if kind is Zip:
            rows: Rows = Zip(**sides)
        elif kind is Samples:
            rows = kind(self._paths(source), cache=self.cache, **options)
            if rows.shapes.get("tokens") == (defaults.peek("length"),):
                defaults.take("length")
            defaults.pass_over("length")
        elif not _has_files(kind, source):
            rows = as_rows(f"{source.rows}", kind(**options))
        elif kind is Pairs:
            pair = [self._corpus(source), self._corpus(source.target)]
            inputs, targets = (self._chosen(side, source, pair, defaults) for side in pair)
            rows = kind(inputs, targets, **options)
        else:
            view = self._view(source, defaults)
            rows = as_rows(f"{source.rows}", kind(view, **_flags(kind, flags) | options))
            return Leaf(rows, rows, tokenizer)
        return Leaf(rows, _part(rows, source), tokenizer)

    def _view(self, source: schema.Source, defaults: Defaults) -> Corpus:
        """Documents are chosen after a split, so that no choice moves the split."""
        corpus = _part(self._corpus(source), source)
        if source.rows is None and "loss_mask" in corpus.columns:
            raise ValueError(
                "its corpus has a loss_mask, so it holds examples, which windows would cut from "
                "their prompts. Say which rows you want: rows: packed, rows: examples, or to cut "
                "them all the same, rows: windows."
            )
        together = [corpus]
        if isinstance(source.documents, documents.ForSides):
            together = [_part(self._corpus(side), side) for side in source.documents.sides]
        return self._chosen(corpus, source, together, defaults)

    def _chosen(
        self, corpus: Corpus, source: schema.Source, together: list[Corpus], defaults: Defaults
    ) -> Corpus:
        if source.documents is None:
            return corpus
        chosen = documents.chosen(corpus, source.documents, together, self.resolved)
        return chosen.shuffle(defaults.take("seed")) if source.documents.shuffle else chosen

    def _kind(self, source: schema.Source) -> Kind:
        name = kind_name(source)
        if name not in _KINDS and not CODE_NAME.fullmatch(name):
            raise ValueError(f"it must be one of {list(_KINDS)} or module:name, but is {name!r}.")
        return _KINDS.get(name) or self.imported(name)

    def _check_allowed(self, name: str) -> None:
        if not self._allow_code:
            raise ValueError(
                f"{name.removesuffix(':__name__')} is code, which a config may import only with "
                "allow_code=True or --allow-code."
            )

    def resolved(self, path: str) -> str:
        return finding.resolved(path, self.folder)

    def _paths(self, files: schema.Files | None) -> list[str]:
        if files is None or files.path is None:
            raise ValueError("A source needs a path, and pairs also need target: {path: …}.")
        return [self.resolved(path) for path in files.path]

    def _corpus(self, files: schema.Files | None) -> Corpus:
        paths, options = self._paths(files), files.given(*_FILE_KEYS) if files else {}
        key = repr((paths, options))
        if key not in self._corpora:
            self._corpora[key] = Corpus(paths, cache=self.cache, **options)
        return self._corpora[key]

    def tokenizer(self, defaults: Defaults) -> str | None:
        name: str | None = defaults.take("tokenizer")
        if name and os.path.exists(self.resolved(name)):
            return self.resolved(name)
        if name and CODE_NAME.fullmatch(name):
            self._check_allowed(name)
        return name


def _arguments(kind: Kind) -> list[str]:
    """Returns the keys of a source that are arguments of its kind."""
    parameters = inspect.signature(kind).parameters
    names = set(parameters)
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if passes_on and isinstance(kind, type) and issubclass(kind, SpanRows):
        names |= set(_arguments(kind.__mro__[1]))
    if kind is Pairs:
        names.remove("targets")  # a corpus there, and a flag in a config
    names -= (ANY_SOURCE | _ANY_LEAF | {"options", "documents"}) - {"seed"}  # not arguments
    return sorted(names & schema.Source.model_fields.keys())


def _has_files(kind: Kind, source: schema.Source) -> bool:
    return source.path is not None or kind in _KINDS.values()


def _options(kind: Kind, source: schema.Source, defaults: Defaults) -> dict[str, Any]:
    """Returns a kind's arguments: the source's keys, and the `seed` and `length` that it needs."""
    arguments, own = _arguments(kind), source.options or {}
    options, has_files = source.given(*arguments) | own, _has_files(kind, source)
    for key in {"length", "seed"}.intersection(arguments) - own.keys():
        # Packed is shuffled afterwards, and a kind without files gets only its own keys.
        if not defaults.is_from_top(key) or (has_files and kind is not Packed):
            options[key] = defaults.take(key)
    if not has_files or kind in (Zip, Samples):
        return options
    for name in _LENGTHS.get(kind, ("length",)):
        if name not in options:
            options[name] = defaults.take("length")
        has_both = kind not in _LENGTHS and options.keys() >= set(_LENGTHS[Pairs])
        if options[name] is None and not has_both:
            raise ValueError("length is missing. Give it here, or at the top of the file.")
    for key in ("sentinel_id", "eos_id") if kind is SpanCorrupted else ():
        if key not in options:
            raise ValueError(f"span_corrupted needs the key {key}. Add it.")
    return options


def _flags(kind: Kind, flags: frozenset[str]) -> dict[str, bool]:
    """Returns the flags that a kind gets from the run, unless its source gives them."""
    taken = _arguments(kind)
    return {flag: flag in flags for flag in {*flags, "segments"} if flag in taken}


def kind_name(source: schema.Source) -> str:
    return source.rows or ("windows" if source.sides is None else "zip")


def _part(whole: Whole, source: schema.Source) -> Whole:
    if source.subset is not None:
        whole = whole.subset(source.subset)
    if source.split is not None:
        weights, part = source.split.weights, source.split.part
        if part >= len(weights):
            raise ValueError(f"split.part counts from 0, so it is below {len(weights)}.")
        whole = whole.split(*weights)[part]
    return whole


# ----
# The keys `megatron` and `cerebras`: other tools' exact orders.


MEGATRON_KEYS = {"megatron", "length", "segments", "storage_options"}
_NOT_WITH_CEREBRAS = ("order", "size", "max_epochs", "weights", "weights_by", "stages_by_row")


def megatron(
    source: schema.Source, opener: Opener, defaults: Defaults, is_eval: bool, flags: frozenset[str]
) -> tuple[Rows, dict[str, Leaf]]:
    """Returns the rows, and their leaves by name. A lone prefix has the name ""."""
    keys, length = source.megatron, defaults.take("length")
    assert keys is not None
    if length is None:
        raise ValueError("length is missing. Give it here, or at the top of the file.")
    part = keys.part or ("valid" if is_eval else "train")
    given = source.given("segments", "storage_options")
    if keys.seed is None and source.seed is not None:  # else it is Megatron's, and not the run's
        given["seed"] = defaults.take("seed")
    elif keys.seed is None:
        defaults.pass_over("seed")
    given |= keys.given(*schema.Megatron.model_fields.keys() - {"part"})
    given.setdefault("segments", "segments" in flags)
    given.setdefault("data_path", "")  # a null is refused as empty
    parts = from_megatron(length=length, only=part, root=opener.folder, cache=opener.cache, **given)
    rows = parts[PARTS.index(part)]
    if rows is None:
        raise ValueError(f"The {part} part is empty. Give it data, a share in split, and samples.")
    tokenizer = opener.tokenizer(defaults)
    if not isinstance(rows, Replayed):
        return rows, {"": Leaf(rows, rows, tokenizer)}
    sources = rows.source_draws(0)
    return rows, {name or "": Leaf(each, each, tokenizer) for name, each, _ in sources}


def cerebras(
    blend: schema.Blend, sources: Mapping[str, Rows], defaults: Defaults, opener: Opener
) -> Rows:
    assert blend.cerebras is not None
    for key in (*_NOT_WITH_CEREBRAS, "stages"):
        if getattr(blend, key, None) is not None:
            raise ValueError(
                f"{key} does not apply beside cerebras, which decides the order and the size. "
                f"Make this mixture a source of another, and give {key} there."
            )
    if limits := stages.limits(blend):
        raise ValueError(
            f"max_epochs does not apply to {list(limits)}, since cerebras decides their epochs."
        )
    weights = {n: s.weight for n, s in (blend.sources or {}).items() if s.weight is not None}
    options = blend.cerebras.given("interleave", "seed") | blend.given("leaf")
    if "seed" in options and not blend.cerebras.interleave:
        raise ValueError("cerebras.seed has no effect without interleave: true. Leave it out.")
    if "seed" not in options and blend.cerebras.interleave:
        options["seed"] = defaults.take("seed")
    return from_cerebras(sources, weights, cache=opener.cache, **options)
