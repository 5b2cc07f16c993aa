"""Makes the rows of a source that reads files, before its transforms and its shuffle.

The kinds differ in what they are made of: one corpus, two, stored rows, or other sources. They also
differ in which of the run's defaults they take. Both are read from the registry and the kind's
signature, so a new kind needs nothing here.
"""

import fnmatch
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from jaxlm_data import cache
from jaxlm_data.compat.megatron import PARTS
from jaxlm_data.config import schema
from jaxlm_data.config.documents import DocumentFilter
from jaxlm_data.config.extends import Chain
from jaxlm_data.config.signatures import Section, Signature
from jaxlm_data.config.unused_keys import Defaults
from jaxlm_data.config.yaml import Place, Refusal, at
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.feed.exclusions import Listed
from jaxlm_data.io.finding import exists
from jaxlm_data.io.threads import on_threads
from jaxlm_data.rows.base import Rows, as_rows
from jaxlm_data.rows.packed import Packed
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.text.user_code import CODE_NAME, import_named

Whole = TypeVar("Whole", Corpus, Rows)

_AT_ONCE = 16  # remote corpora that are being opened
_ALIGNED = (
    "To hold out pairs or a zip by content, save the document_ids of one side's part, and name "
    "that file in documents: {select: FILE}, beside the sides or the target."
)


class Context(NamedTuple):
    """Where a source stands in the file, and what it gets from the rest of it.

    Attributes:
        path: Its name in the run, such as "web/de". A side has that of its zip.
        flags: The arguments, such as `segments`, that are on unless the source says otherwise.
        share: Of the run's rows at step 0. It is None while that is not known.
        zipped: The zip that it is a side of.
    """

    place: Place
    defaults: Defaults
    path: str = ""
    is_shuffled: bool = False
    flags: frozenset[str] = frozenset()
    weights_by: str = "rows"
    share: float | None = 1.0
    zipped: schema.OfSides | None = None

    @property
    def evaluation(self) -> str | None:
        return self.place[1] if self.place[:1] == ("evals",) else None

    def enter(self, source: str, share: float | None) -> Self:
        path = f"{self.path}/{source}" if self.path else source
        return self._replace(place=(*self.place, "sources", source), path=path, share=share)


class Opener:
    """Opens the files and the code that a config names."""

    def __init__(
        self, run: schema.Run, chain: Chain, allow_code: bool, allow_missing: bool
    ) -> None:
        self._chain, self._allow_code, self._allow_missing = chain, allow_code, allow_missing
        with at("cache"):
            self.cache = run.cache and cache.absolute(chain.resolve(run.cache, "cache"))
        self._exists = functools.cache(exists)  # all sources may have the same tokenizer
        self._corpora: dict[str, Corpus] = {}  # each is opened once, however many sources read it
        self.lists: dict[str, list[Listed]] = {}  # for `Schedule.lists`
        self._choices: dict[Place, DocumentFilter] = {}  # one for all the sides of a zip

    def import_code(self, name: str) -> Any:
        self._check_code_is_allowed(name)
        return import_named(name)

    def find_tokenizer(self, defaults: Defaults) -> str | None:
        """Returns a source's `tokenizer`, as `load_tokenizer` takes it."""
        name: str | None = defaults.take("tokenizer")
        place = defaults.place_of("tokenizer")
        if name and self._exists(path := self._chain.resolve(name, *place)):
            return path
        if name and CODE_NAME.fullmatch(name):
            self._check_code_is_allowed(name)
        return name

    def open_leaf(self, source: schema.Leaf, context: Context, sides: Mapping[str, Rows]) -> Rows:
        """`subset` and `split` cut the corpus where there is just one, and else the rows."""
        if isinstance(source, schema.OwnKind):
            return self._open_own_kind(source, context)
        signature, place = schema.KINDS[schema.kind_name(source)].signature, context.place
        arguments = _inherit_arguments(source, signature, context)
        if isinstance(source, schema.OfSides):
            rows = signature.call(source, place, **sides, **arguments)
        elif isinstance(source, schema.OfFiles):
            paths = self._paths(source, place)
            rows = signature.call(source, place, paths, cache=self.cache, **arguments)
            if rows.shapes.get("tokens") == (context.defaults.peek("length"),):
                context.defaults.take("length")
            context.defaults.overrule("length")
        elif isinstance(source, schema.OfTwoCorpora):
            pair = [self._open(source, place), self._open(source.target, (*place, "target"))]
            rows = signature.call(source, place, *self._choose(pair, source, context), **arguments)
        else:
            assert isinstance(source, schema.OfCorpus)
            return signature.call(source, place, self._open_view(source, context), **arguments)
        return _cut(rows, source)

    def open_megatron(self, source: schema.FromMegatron, context: Context) -> Rows:
        keys, defaults = source.megatron, context.defaults
        part = keys.part or ("train" if context.evaluation is None else "valid")
        arguments = {"segments": "segments" in context.flags, "length": _take_length(defaults)}
        arguments |= source.given("segments", "storage_options")
        root = self._chain.folder_of(*context.place, "megatron", "data_path")
        arguments |= {"only": part, "root": root, "cache": self.cache}
        arguments |= {"data_path": ""} | keys.given("data_path")  # a null is refused as empty
        if keys.get("seed") is None and source.seed is not None:
            arguments["seed"] = defaults.take("seed")
        elif keys.get("seed") is None:
            defaults.overrule("seed")  # it is Megatron's default, and not the run's
        parts = schema.MEGATRON.call(keys, (*context.place, "megatron"), **arguments)
        if (rows := parts[PARTS.index(part)]) is None:
            raise ValueError(
                f"The {part} part is empty. Give it data, a share in split, and samples."
            )
        return rows

    def _open_own_kind(self, source: schema.OwnKind, context: Context) -> Rows:
        """Its `options` may hold anything. Its other keys are those that our kinds have too."""
        name, place, defaults = schema.kind_name(source), context.place, context.defaults
        with at(*place, "rows"):
            make = self.import_code(name)
            signature = schema.signature_of_kind(make, inputs=0)
            takes = signature.keys.keys()
        has_files, options = source.path is not None, source.options or {}
        known = {*(schema.OwnKind if has_files else schema.Leaf).model_fields, *takes, "options"}
        known |= {*schema.TRANSFORMS, *schema.Evaluation.model_fields}
        for key in sorted(source.stated - known):
            raise Refusal((*place, key), schema.explain_misplaced_key(key, name, known))
        arguments = dict(options)
        for key in takes & {"length", "seed"} - options.keys():
            if (has_files and make is not Packed) or not defaults.is_from_top(key):
                arguments[key] = defaults.take(key)
        if not has_files:
            return _cut(as_rows(name, signature.call(source, place, **arguments)), source)
        if "length" not in options:
            has_both = {*source.stated, *options} >= {"input_length", "target_length"}
            arguments["length"] = defaults.take("length") if has_both else _take_length(defaults)
        arguments = _inherit_flags(source, signature, context.flags) | arguments
        view = self._open_view(source, context)
        return as_rows(name, signature.call(source, place, view, **arguments))

    def _open_view(self, source: schema.OfCorpus, context: Context) -> Corpus:
        """Documents are chosen after a split, so that no choice moves the split."""
        if context.zipped is not None and source.split and source.split.by == "content":
            raise ValueError(f"by: content would give each side other records. {_ALIGNED}")
        corpus = _cut(self._open(source, context.place), source)
        if corpus.store.lost and not len(corpus):
            raise ValueError(
                "all the tokens of its part were in lost shards. Take it out of the config, or "
                "restore a shard."
            )
        if source.rows is None and "loss_mask" in corpus.columns:
            raise ValueError(
                "its corpus has a loss_mask, so it holds examples, which windows would cut from "
                "their prompts. Say which rows you want: rows: packed, rows: examples, or to cut "
                "them all the same, rows: windows."
            )
        if context.zipped is None or context.zipped.documents is None:
            return self._choose([corpus], source, context)[0]
        place, sides = context.place[:-1], context.zipped.sides or {}
        if place not in self._choices:
            corpora = [_cut(self._open(side, (*place, name)), side) for name, side in sides.items()]
            self._choices[place] = self._filter(context.zipped.documents, corpora, context)
        return _select(corpus, self._choices[place], context.defaults)

    def _choose(
        self, corpora: list[Corpus], source: schema.OfCorpus, context: Context
    ) -> list[Corpus]:
        if (keys := (context.zipped or source).documents) is None:
            return corpora
        choice = self._filter(keys, corpora, context)
        return [_select(corpus, choice, context.defaults) for corpus in corpora]

    def _filter(
        self, keys: schema.Documents, corpora: list[Corpus], context: Context
    ) -> DocumentFilter:
        place = context.place[:-2] if context.zipped else context.place
        choice = DocumentFilter(keys, corpora, self._chain.resolver(*place, "documents"))
        if context.evaluation is None:
            self.lists[context.path] = choice.lists
        return choice

    def open_remote_corpora(self, run: schema.Run) -> None:
        """Opens those of the training sources several at a time, ahead of their turns."""
        openings: dict[str, Callable[[], Corpus]] = {}
        for place, source in _corpus_sources(run, ()):
            if any("://" in path for path in self._paths(source, place)):
                key, open_corpus = self._opening(source, place)
                openings.setdefault(key, at(*place)(open_corpus))
        # The first goes alone, to make the connections and try the login for all.
        for keys in filter(None, [list(openings)[:1], list(openings)[1:]]):
            with on_threads(keys, lambda key: openings[key](), _AT_ONCE) as corpora:
                self._corpora.update(zip(keys, corpora, strict=True))

    def _open(self, files: Section | None, place: Place) -> Corpus:
        key, open_corpus = self._opening(files, place)
        if key not in self._corpora:
            self._corpora[key] = open_corpus()
        return self._corpora[key]

    def _opening(self, files: Section | None, place: Place) -> tuple[str, Callable[[], Corpus]]:
        """Returns a corpus's key in `_corpora`, and a function that opens it."""
        paths = self._paths(files, place)
        assert files is not None
        options = files.given(*schema.CORPUS.keys)
        if place[0] == "evals" and (lost := self._lost_among(paths)):
            options["lost"] = [*options.get("lost", ()), *lost]
        others = {"cache": self.cache, "allow_missing": self._allow_missing}
        call = functools.partial(schema.CORPUS.call, files, place, paths, **options, **others)
        return repr((paths, options)), call

    def _lost_among(self, paths: list[str]) -> list[str]:
        """What training has lost, an evaluation set of the same folders has lost too."""
        lost = {path: None for corpus in self._corpora.values() for path in corpus.store.lost}
        named = [os.path.normpath(path) for path in paths]
        return [
            path
            for path in lost
            if any(
                fnmatch.fnmatchcase(os.path.normpath(path), f"{n}{end}")
                for n in named
                for end in ("", "/*")
            )
        ]

    def _paths(self, files: Section | None, place: Place) -> list[str]:
        if files is None or files.get("path") is None:
            raise ValueError("A source needs a path, and pairs also need target: {path: …}.")
        return [self._chain.resolve(path, *place, "path") for path in files.get("path")]

    def _check_code_is_allowed(self, name: str) -> None:
        if not self._allow_code:
            raise ValueError(
                f"{name.removesuffix(':__name__')} is code, which a config may import only with "
                "allow_code=True or --allow-code."
            )


def _corpus_sources(blend: schema.Blend, place: Place) -> Iterator[tuple[Place, schema.OfCorpus]]:
    for name, source in blend.sources.items():
        if isinstance(source, schema.Nested):
            yield from _corpus_sources(source, (*place, "sources", name))
        elif isinstance(source, schema.OfCorpus) and source.path is not None:
            yield (*place, "sources", name), source


def _inherit_arguments(
    source: schema.Leaf, signature: Signature[Rows], context: Context
) -> dict[str, Any]:
    """Returns the arguments that a kind gets from the file, beside the keys of its source."""
    arguments: dict[str, Any] = _inherit_flags(source, signature, context.flags)
    required, defaults = signature.required, context.defaults
    # A kind that can do without a seed, as `Packed` can, does not get the one at the top.
    if "seed" in required or ("seed" in signature.keys and not defaults.is_from_top("seed")):
        arguments["seed"] = defaults.take("seed")
    for key in signature.keys:
        is_missing = key in required and source.get(key) is None and key not in arguments
        if key == "length" or (is_missing and key.endswith("_length")):
            arguments[key] = _take_length(defaults)
        elif is_missing:
            raise ValueError(f"{schema.kind_name(source)} needs the key {key}. Add it.")
    return arguments


def _inherit_flags(
    source: schema.Leaf, signature: Signature[Rows], flags: frozenset[str]
) -> dict[str, bool]:
    unstated = signature.keys.keys() & {*flags, "segments"} - source.stated
    return {flag: flag in flags for flag in unstated}


def _take_length(defaults: Defaults) -> Any:
    if (length := defaults.take("length")) is None:
        raise ValueError("length is missing. Give it here, or at the top of the file.")
    return length


def _select(corpus: Corpus, choice: DocumentFilter, defaults: Defaults) -> Corpus:
    view = choice.select_from(corpus)
    return view.shuffle(defaults.take("seed")) if choice.keys.shuffle else view


def _cut(whole: Whole, source: schema.Source) -> Whole:
    """Applies `subset`, and then `split`."""
    has_lost = isinstance(whole, Rows) and any(each.store.lost for each in corpora_of(whole))
    if has_lost and source.given("subset", "split"):
        raise ValueError(
            "subset and split count these rows, so a lost shard would move them, and held-out "
            "records into training. Name the part's records with documents: {select: FILE} instead."
        )
    if (subset := source.get("subset")) is not None:
        whole = whole.subset(subset)
    if (split := source.get("split")) is not None:
        if split.part >= len(split.weights):
            raise ValueError(f"split.part counts from 0, so it is below {len(split.weights)}.")
        if split.by != "content":
            return whole.split(*split.weights)[split.part]
        if not isinstance(whole, Corpus):
            raise ValueError(
                "by: content splits the documents of one corpus, and these rows are not that. "
                f"Leave it out to split the rows. {_ALIGNED}"
            )
        return whole.split(*split.weights, by="content")[split.part]
    return whole
