"""The keys of a config file, and the registries of the kinds of rows and the transforms.

A section declares only the keys that the config itself acts on. All others come from the signatures
that it names. So a new argument of `Packed` or `Mixture` is a key already, and a new kind of rows
needs one line in `KINDS`.

Each source is checked by a model of its own kind, so a key of another kind is refused like any
unknown one. Building a model takes milliseconds, so each is built when a file first needs it.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import ErrorDetails, core_schema

from jaxlm_data.checks import integer, suggestion, token_count
from jaxlm_data.compat.cerebras import from_cerebras
from jaxlm_data.compat.megatron import from_megatron
from jaxlm_data.config.signatures import (
    Flag,
    Int,
    Section,
    Signature,
    UnknownKey,
    Word,
    Words,
    as_whole_number,
    extend,
)
from jaxlm_data.config.yaml import Refusal, parse_scalar
from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.feed.schedule import Schedule
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.examples import Examples, Pairs
from jaxlm_data.rows.mixture import Mixture
from jaxlm_data.rows.objectives import Masked, NgramFilter, SpanCorrupted
from jaxlm_data.rows.packed import Packed
from jaxlm_data.rows.samples import Samples
from jaxlm_data.rows.windows import RandomWindows, Windows
from jaxlm_data.rows.zip import Zip
from jaxlm_data.text.user_code import CODE_NAME
from jaxlm_data.urls import redact

CORPUS = Signature(Corpus, but=("cache", "allow_missing"))
MIXTURE = Signature(Mixture, inputs=2, but=("cache",))
BATCHES = Signature(Schedule, inputs=2, but=("length",))  # that one is the key `piece_length`
EVAL_BATCHES = Signature(
    Schedule, inputs=2, but=("length", "remainder", "skip", "exclude", "tokens", "after", "epochs")
)
CEREBRAS = Signature(from_cerebras, inputs=2, but=("cache", "leaf"))
MEGATRON = Signature(
    from_megatron, inputs=0, but=("length", "segments", "only", "root", "cache", "storage_options")
)

_FORMS = ("path", "sources", "megatron", "sides")  # a source's data is given by one of these


def _by_step(value: object) -> object:
    """Reads a mapping's keys as steps, where `1000` and `1_000` are the same."""
    if not isinstance(value, dict):
        return value
    steps = {as_whole_number(parse_scalar(key)): item for key, item in value.items()}
    if len(steps) < len(value):
        raise ValueError("duplicate key: one step is given twice")
    return steps


class Tokens(int):
    """A batch size that counts tokens, and not rows."""


def _as_schedule(value: object) -> object:
    return value if isinstance(value, dict) else {"0": value}


def _as_batch_size(value: object) -> int:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value, str) and value[-1:].isalpha():  # a quoted number is not tokens
            return Tokens(token_count("it", value))
        return integer("it", as_whole_number(value), 1)
    raise ValueError("it must be a positive whole number of rows, or of tokens as in 4M")


def _as_size(value: object) -> object:
    if value != "epoch" and type(as_whole_number(value)) is not int:
        raise ValueError("it must be a count or 'epoch'")
    return as_whole_number(value)


def _as_fractions(value: object) -> object:
    if not isinstance(value, str):
        raise ValueError("it must be a range of fractions, such as 0-0.95 for the first 95%")
    return value


def _as_tokens(value: object) -> object:
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        return value
    try:
        return token_count("it", value)
    except ValueError:
        raise ValueError("it must be a positive whole number, such as 2e12, 2T or 300B") from None


def _as_limit(value: object) -> object:
    each = value.values() if isinstance(value, dict) else [value]
    if not all(isinstance(n, int | float) and not isinstance(n, bool) and n > 0 for n in each):
        raise ValueError("it must be a positive number, or one for each of some sources")
    return {name: float(n) for name, n in value.items()} if isinstance(value, dict) else value


def _as_stage(value: object) -> object:
    """A stage without a ramp may be just its weights."""
    if not isinstance(value, dict) or isinstance(value.get("weights"), dict):
        return value
    if isinstance(value.get("ramp"), str):
        raise ValueError("a stage with a ramp is written {weights: {…}, ramp: …}")
    return {"weights": value}


def _as_kind_name(name: str) -> str:
    if name not in KINDS and not CODE_NAME.fullmatch(name):
        raise ValueError(f"it must be one of {list(KINDS)} or module:name")
    return name


def _read_by(read: Callable[[Any], Section]) -> pydantic.GetPydanticSchema:
    """Leaves a key to a function, so that its model is chosen and built only if the key is used."""
    return pydantic.GetPydanticSchema(lambda *_: core_schema.no_info_plain_validator_function(read))


Count = Annotated[Int, Field(ge=0)]
Positive = Annotated[Int, Field(ge=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
AboveZero = Annotated[float, Field(gt=0, allow_inf_nan=False)]
BatchSize = Annotated[Any, AfterValidator(_as_batch_size)]
Limit = Annotated[float | dict[str, float], BeforeValidator(_as_limit)]
Filler = dict[str, int | float]
JsonMapping = Annotated[dict[str, Any], AfterValidator(lambda value: json.loads(json.dumps(value)))]


class StageKeys(Section):
    weights: dict[str, Weight]
    ramp: Any = None


class WeightRule(Section):
    temperature: AboveZero | None = None
    unimax: AboveZero | None = None
    rows: Positive | None = None


class Split(Section):
    weights: list[Weight]
    part: Count
    by: Literal["position", "content"] | None = None


class Documents(Section):
    select: Words | None = None
    drop: Words | None = None
    where: Words | None = None
    missing: Literal["keep", "drop"] | None = None
    shuffle: Flag | None = None


class Map(Section):
    function: str
    seed: Count | None = None


class Wrapper(Section):
    kind: str
    options: JsonMapping | None = None


@CORPUS.add_keys
class Files(Section):
    path: Words | None = None
    dtype: str | None = None  # by its name


@MEGATRON.add_keys
class Megatron(Section):
    part: Literal["train", "valid", "test"] | None = None


@CEREBRAS.add_keys
class Cerebras(Section):
    pass


class Source(Section):
    """The keys of every source. It also has one for each of `TRANSFORMS`."""

    weight: Weight | None = None
    max_epochs: Limit | None = None
    seed: Count | None = None
    tokenizer: str | None = None
    map: Annotated[Map, _read_by(Map.model_validate)] | None = None
    wrap: list[Annotated[Wrapper, _read_by(Wrapper.model_validate)]] | None = None
    shuffle: Flag | None = None
    block: Positive | None = None
    window: Positive | None = None
    group: Positive | None = None
    sample: Flag | None = None
    repeat: Positive | None = None


@EVAL_BATCHES.add_keys
class Evaluation(Source):
    """The keys that a source also has when it is an evaluation set."""

    batch_size: Positive | None = None
    batch_remainder: Literal["pad", "drop"] | None = None  # `remainder` is that of its windows
    filler: Filler | None = None
    overlaps_training: Flag | None = None


AnySource = Annotated[Source, _read_by(lambda data: _read_source(data, Source))]
AnyEvaluation = Annotated[Evaluation, _read_by(lambda data: _read_source(data, Evaluation))]
StageOrWeights = Annotated[StageKeys, BeforeValidator(_as_stage)]


@MIXTURE.add_keys
class Blend(Section):
    """The keys of a mixture, at the top of the file or nested."""

    sources: dict[str, AnySource]
    weights: WeightRule | None = None
    weights_by: Literal["rows", "tokens"] | None = None
    stages_by_row: Annotated[dict[Count, StageOrWeights], BeforeValidator(_by_step)] | None = None
    size: Annotated[Any, BeforeValidator(_as_size)] | None = None
    max_epochs: Limit | None = None
    seed: Count | None = None
    repeat: Positive | None = None
    cerebras: Cerebras | None = None


@BATCHES.add_keys
class Run(Blend):
    """The keys at the top of the file."""

    extends: str | None = None
    batch_size: Annotated[dict[str, BatchSize], BeforeValidator(_as_schedule)]
    length: Positive | None = None
    seed: Count = 0
    tokenizer: str | None = None
    steps: Count | None = None
    tokens: Annotated[int, BeforeValidator(_as_tokens)] | None = None
    simulate: Annotated[int, BeforeValidator(_as_tokens)] | None = None
    stages: dict[str, StageOrWeights] | None = None
    skip: list[Annotated[list[Count], Field(min_length=2, max_length=2)]] | None = None
    piece_length: Annotated[dict[str, Positive], BeforeValidator(_as_schedule)] | None = None
    filler: Filler | None = None
    exclude: dict[str, Any] | None = None
    imports: list[str] | None = None
    cache: Word | None = None
    after: Word | None = None
    evals: dict[str, AnyEvaluation] | None = None


class Nested(Source, Blend):
    """A source that is a mixture."""


class FromMegatron(Source):
    megatron: Megatron
    length: Positive | None = None
    segments: Flag | None = None
    storage_options: dict[str, Any] | None = None


class Leaf(Source):
    """A source of one kind of rows. Each subclass has the keys for what some kinds are made of."""

    inputs: ClassVar[int] = 1  # how many of the kind's first arguments those keys give

    rows: Annotated[str, AfterValidator(_as_kind_name)] | None = None
    subset: Annotated[str, BeforeValidator(_as_fractions)] | None = None
    split: Annotated[Split, _read_by(Split.model_validate)] | None = None


class OfFiles(Leaf):
    path: Words | None = None


class OfDocuments(Leaf):
    length: Positive | None = None
    documents: Annotated[Documents, _read_by(Documents.model_validate)] | None = None


class OfCorpus(OfDocuments, Files):
    pass


class OfTwoCorpora(OfCorpus):
    inputs: ClassVar[int] = 2

    target: Files | None = None


class OfSides(OfDocuments):
    sides: dict[str, AnySource] | None = None


class OwnKind(OfCorpus):
    """A user's kind is not imported yet, so it passes with any key of any source for now."""

    options: JsonMapping | None = None


class Kind(NamedTuple):
    """A kind of rows.

    Attributes:
        make: Its class. The arguments after its inputs are keys of a source.
        section: The keys that give those inputs.
        has_segments: Its rows always have `segment_ids`, so those mixed with them need them too.
    """

    make: Callable[..., Rows]
    section: type[Leaf] = OfCorpus
    has_segments: bool = False

    @property
    def signature(self) -> Signature[Rows]:
        return signature_of_kind(self.make, self.section.inputs)


# The values of a source's key `rows`.
KINDS = {
    "windows": Kind(Windows),
    "random_windows": Kind(RandomWindows),
    "packed": Kind(Packed, has_segments=True),
    "samples": Kind(Samples, OfFiles),
    "pairs": Kind(Pairs, OfTwoCorpora),
    "examples": Kind(Examples, has_segments=True),
    "span_corrupted": Kind(SpanCorrupted),
    "zip": Kind(Zip, OfSides),
}

# Keys of any source, in the order in which they take effect. Each holds a mapping of arguments.
TRANSFORMS: dict[str, Signature[Rows]] = {
    "ngram_filter": Signature(NgramFilter),
    "masked": Signature(Masked),
}


@functools.cache
def signature_of_kind(make: Callable[..., Rows], inputs: int) -> Signature[Rows]:
    """An argument such as `window` is no key of a kind, since that key means something else."""
    taken = {*Leaf.model_fields, *Evaluation.model_fields, *TRANSFORMS} - {"seed"}
    renamed = (("documents", "document_column"),)
    return Signature(make, inputs, (*taken, "path", "options", "cache"), renamed)


def kind_name(keys: Source | dict[str, Any]) -> str:
    default = "windows" if keys.get("sides") is None else "zip"
    return default if keys.get("rows") is None else str(keys.get("rows"))


def sources_within(blend: Section, path: str = "") -> Iterator[tuple[str, Source]]:
    """Yields each source at any depth with its path, such as "web/de", before those within it."""
    for name, source in blend.sources.items() if isinstance(blend, Blend) else ():
        yield f"{path}{name}", source
        yield from sources_within(source, f"{path}{name}/")


def leaves_within(blend: Section) -> list[Source]:
    return [source for _, source in sources_within(blend) if not isinstance(source, Nested)]


def keys_of_former_kind(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    """Returns the keys of a source that lose their meaning when `new` keys make it another kind.

    Other rows of the same files lose only the arguments of the old kind. What chooses the data
    stays, so that it is refused if the new kind cannot honour it.
    """
    if any(new.get(key) is not None and old.get(key) is None for key in _FORMS):
        kept = {*Evaluation.model_fields, *TRANSFORMS}
        return _keys_of_all_sources() - (kept if new.get("sources") else kept | {"length"})
    before, after = kind_name(old), kind_name(old | new)
    if before == after:
        return set()
    if before not in KINDS or after not in KINDS:  # the arguments of a user's kind are not known
        return {"options"}
    takes = {*KINDS[after].signature.keys, *KINDS[after].section.model_fields}
    return {*KINDS[before].signature.keys, "target"} - takes


def read_run(data: Any) -> Run:
    """Checks the keys of a config and the types of their values. It opens and imports nothing."""
    if isinstance(data, dict):
        data = {k: v for k, v in data.items() if v is not None or k not in Run.model_fields}
    try:
        return Run.model_validate(data)
    except pydantic.ValidationError as error:
        faults = error.errors(include_url=False)
    for fault in faults:  # a misspelled key comes first, since it explains other faults
        if isinstance(unknown := fault.get("ctx", {}).get("error"), UnknownKey):
            raise Refusal((*map(str, fault["loc"]), unknown.key), _explain_key(unknown))
    place = tuple(str(part) for part in faults[0]["loc"] if part != "[key]")
    raise Refusal(place, _explain_value(faults[0]))


def _read_source(data: Any, role: type[Source]) -> Source:
    """Checks a source by the model that its keys ask for. `role` is `Source` or `Evaluation`."""
    keys = data if isinstance(data, dict) else {}
    transforms, kind = tuple(TRANSFORMS.items()), None
    section: type[Source]
    if keys.get("sources") is not None:
        name, section = "a nested mixture", Nested
    elif keys.get("megatron") is not None:
        name, section = "a Megatron run", FromMegatron
    elif kind := KINDS.get(name := kind_name(keys)):
        section = kind.section
    else:
        name, section = "your own kind", OwnKind
    model = _source_model(name, section, role, kind, transforms)
    if any(value is None for value in keys.values()):  # which takes back another kind's key, too
        known = _keys_of_all_sources()
        data = {key: value for key, value in keys.items() if value is not None or key not in known}
    return model.model_validate(data)


@functools.cache
def _source_model(
    name: str,
    section: type[Source],
    role: type[Source],
    kind: Kind | None,
    transforms: tuple[tuple[str, Signature[Rows]], ...],
) -> type[Source]:
    keys = {key: _transform_type(signature) for key, signature in transforms}
    if kind is not None:
        keys |= kind.signature.types()
    elif section is OwnKind:
        for each in KINDS.values():
            keys |= each.signature.types()
        for other in _sections_of_sources():
            keys |= {key: field.annotation for key, field in other.model_fields.items()}
    return extend(name, (section,) if role is Source else (section, role), keys)


def _transform_type(signature: Signature[Rows]) -> Any:
    model = functools.cache(lambda: signature.add_keys(Section))
    return Annotated[Section, _read_by(lambda data: model().model_validate(data))]


def _sections_of_sources() -> list[type[Source]]:
    return [Nested, FromMegatron, OwnKind, *(kind.section for kind in KINDS.values())]


def _keys_of_all_sources() -> set[str]:
    keys = {key for section in _sections_of_sources() for key in section.model_fields}
    return keys.union(TRANSFORMS, *(kind.signature.keys for kind in KINDS.values()))


def explain_misplaced_key(key: str, kind: str, known: Collection[str]) -> str:
    return f"this key does not apply to {kind}.{suggestion(key, known)}"


def _explain_key(unknown: UnknownKey) -> str:
    key, model = unknown.key, unknown.model
    known = list(model.model_fields)
    if issubclass(model, Source):
        if key in (others := _keys_of_all_sources()):
            return explain_misplaced_key(key, model.__name__, known)
        known += others
    if key in ("temperature", "unimax") and "weights" in known:
        return f"unknown key. Beside sources, write weights: {{{key}: …}}."
    if key in ("pack", "packed", "packing") and "rows" in known:
        return "unknown key. To pack documents, write rows: packed."
    listed = f" The keys here are {', '.join(known)}." if len(known) < 8 else ""
    hint = suggestion(key, known) or listed or " docs/reference/config.md lists the keys."
    return f"unknown key.{hint}"


def _explain_value(fault: ErrorDetails) -> str:
    if fault["type"] == "missing":
        return "this key is required. Add it."
    if fault["loc"][-1:] == ("documents",) and fault["input"] is True:
        return "this key chooses documents. For the column of their numbers, write document_column."
    rule = "it must be a mapping of keys" if fault["type"] == "model_type" else fault["msg"]
    rule = rule.removeprefix("Value error, ").replace("Input should", "it must")
    return f"{rule}, but is {redact(repr(fault['input'])):.60}."
