"""The keys of a config file. A key that is left out takes the default of the Python argument."""

import json
from collections.abc import Collection
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import ErrorDetails

from jaxlm_data.checks import suggestion, token_count
from jaxlm_data.config.yaml import Document, Place, SpelledInt, scalar
from jaxlm_data.io.urls import redacted

# ----
# The types of a config's values, with the spellings that each accepts.


_YES_NO = {"yes": True, "on": True, "no": False, "off": False}


def _flag(value: object) -> object:
    return _YES_NO.get(value.lower(), value) if isinstance(value, str) else value


def _word(value: object) -> object:
    return value.spelling if isinstance(value, SpelledInt) else value


def _whole_number(value: object) -> object:
    """Lets `1e5` stand for an integer."""
    if isinstance(value, SpelledInt) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value


def _by_step(value: object) -> object:
    """Reads a mapping's keys as steps, where `1000` and `1_000` are the same."""
    if not isinstance(value, dict):
        return value
    steps = {_whole_number(scalar(key)): item for key, item in value.items()}
    if len(steps) < len(value):
        raise ValueError("duplicate key: one step is given twice")
    return steps


def _counts_by_step(value: object) -> object:
    return _by_step(value) if isinstance(value, dict) else {0: value}


def _size(value: object) -> object:
    if value not in (None, "epoch") and type(_whole_number(value)) is not int:
        raise ValueError("it must be a count or 'epoch'")
    return _whole_number(value)


def _ranges(value: object) -> object:
    if value is not None and not isinstance(value, str):
        raise ValueError("it must be a range of fractions, such as 0-0.95 for the first 95%")
    return value


def _tokens(value: object) -> object:
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        return value
    try:
        return token_count("it", value)
    except ValueError:
        raise ValueError("it must be a positive whole number, such as 2e12, 2T or 300B") from None


def _limit(value: object) -> object:
    each = value.values() if isinstance(value, dict) else [value]
    if not all(isinstance(n, int | float) and not isinstance(n, bool) and n > 0 for n in each):
        raise ValueError("it must be a positive number, or one for each of some sources")
    return {name: float(n) for name, n in value.items()} if isinstance(value, dict) else value


Int = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[Int, Field(ge=0)]
Positive = Annotated[Int, Field(ge=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Word = Annotated[str, BeforeValidator(_word)]
Words = Annotated[list[Word], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
CountsByStep = Annotated[dict[Count, Positive], BeforeValidator(_counts_by_step)]
AboveZero = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Size = Annotated[Any, BeforeValidator(_size)]
Ranges = Annotated[str, BeforeValidator(_ranges)]
Tokens = Annotated[int, BeforeValidator(_tokens)]
Limit = Annotated[float | dict[str, float], BeforeValidator(_limit)]
BY_STEP = BeforeValidator(_by_step)
Options = Annotated[dict[str, Any], AfterValidator(lambda value: json.loads(json.dumps(value)))]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, defer_build=True)

    @property
    def stated(self) -> set[str]:
        """The keys that the file sets. A null takes back one that an alias has brought."""
        return {name for name in self.model_fields_set if getattr(self, name) is not None}

    def given(self, *names: str) -> dict[str, Any]:
        """Returns those of the keys that the file sets."""
        values = dict(self)
        return {name: values[name] for name in names if values[name] is not None}


class StageKeys(Section):
    weights: dict[str, Weight]
    ramp: Any = None


def _stage(value: object) -> object:
    """A stage without a ramp may be just its weights."""
    if not isinstance(value, dict) or isinstance(value.get("weights"), dict):
        return value
    if isinstance(value.get("ramp"), str):
        raise ValueError("a stage with a ramp is written {weights: {…}, ramp: …}")
    return {"weights": value}


Stage = Annotated[StageKeys, BeforeValidator(_stage)]


class Rule(Section):
    temperature: AboveZero | None = None
    unimax: AboveZero | None = None
    rows: Positive | None = None


class Split(Section):
    weights: list[Weight]
    part: Count


class Masking(Section):
    mask_id: Count
    vocab_size: Positive
    rate: float | None = None
    special_ids: list[Int] | None = None
    column: str | None = None
    seed: Count | None = None


class Ngrams(Section):
    min_period: Positive | None = None
    max_period: Positive | None = None
    count: Positive | None = None


class Mapped(Section):
    function: str
    seed: Count | None = None


class Wrapper(Section):
    kind: str
    options: Options | None = None


class Documents(Section):
    select: Words | None = None
    drop: Words | None = None
    where: Words | None = None
    missing: Literal["keep", "drop"] | None = None
    shuffle: Flag | None = None


class Megatron(Section):
    data_path: Any
    samples: list[Count | None]
    part: Literal["train", "valid", "test"] | None = None
    split: Word | None = None
    seed: Count | None = None
    surplus: Weight | None = None
    eod_id: Int | None = None
    pad_id: Int | None = None
    eod_mask_loss: Flag | None = None
    reset_position_ids: Flag | None = None
    reset_attention_mask: Flag | None = None
    add_extra_token: Flag | None = None
    drop_last_partial_validation: Flag | None = None


class Cerebras(Section):
    interleave: Flag | None = None
    seed: Count | None = None


class Files(Section):
    path: Words | None = None
    key: Word | None = None
    dtype: str | None = None
    eos_id: Int | None = None
    bos_id: Int | None = None
    ignore: Words | None = None
    sort: Flag | None = None
    storage_options: dict[str, Any] | None = None


class Blend(Section):
    sources: dict[str, "Source"] | None = None
    order: Literal["even", "random", "greedy", "concat"] | None = None
    size: Size = None
    max_epochs: Limit | None = None
    weights: Rule | None = None
    weights_by: Literal["rows", "tokens"] | None = None
    leaf: Flag | None = None
    stages_by_row: Annotated[dict[Count, Stage], BY_STEP] | None = None
    repeat: Positive | None = None
    cerebras: Cerebras | None = None


class Source(Files, Blend):
    weight: Weight | None = None
    rows: str | None = None
    options: Options | None = None
    subset: Ranges | None = None
    split: Split | None = None
    documents: Documents | None = None
    tokenizer: str | None = None
    length: Positive | None = None
    seed: Count | None = None
    overlap: Count | None = None
    targets: Flag | None = None
    remainder: Literal["pad", "drop"] | None = None
    segments: Flag | None = None
    prefix: list[Int] | None = None
    suffix: list[Int] | None = None
    pad_id: Int | None = None
    pad: Literal["right", "left"] | None = None
    first: Literal["stride", "full"] | None = None
    sides: dict[str, "Source"] | None = None
    sentinel_id: Count | None = None
    sentinels: Positive | None = None
    density: float | None = None
    mean_span: float | None = None
    long: Literal["fold", "drop", "truncate"] | None = None
    min_length: Count | None = None
    short_prob: float | None = None
    max_segments: Positive | None = None
    attention_span: Flag | None = None
    columns: Any = None
    inverted_mask: Flag | None = None
    target: Files | None = None
    input_length: Positive | None = None
    target_length: Positive | None = None
    keep: Literal["head", "tail"] | None = None
    input_prefix: list[Int] | None = None
    input_suffix: list[Int] | None = None
    target_prefix: list[Int] | None = None
    target_suffix: list[Int] | None = None
    masked: Masking | None = None
    ngram_filter: Ngrams | None = None
    map: Mapped | None = None
    wrap: list[Wrapper] | None = None
    shuffle: Flag | None = None
    block: Positive | None = None
    window: Positive | None = None
    sample: Flag | None = None
    megatron: Megatron | None = None


class Evaluation(Source):
    batch_size: Positive | None = None
    steps: Count | None = None
    microbatches: Positive | None = None
    overlaps_training: Flag | None = None
    batch_remainder: Literal["pad", "drop"] | None = None
    filler: dict[str, int | float] | None = None


class Run(Blend):
    sources: dict[str, Source]
    batch_size: CountsByStep
    length: Positive | None = None
    steps: Count | None = None
    seed: Count = 0
    tokens: Tokens | None = None
    stages: dict[str, Stage] | None = None
    remainder: Literal["pad", "drop"] | None = None
    skip: list[Annotated[list[Count], Field(min_length=2, max_length=2)]] | None = None
    microbatches: Positive | None = None
    piece_length: CountsByStep | None = None
    filler: dict[str, int | float] | None = None
    exclude: Annotated[dict[Count, Any], BY_STEP] | None = None
    imports: list[str] | None = None
    cache: Word | None = None
    tokenizer: str | None = None
    evals: dict[str, Evaluation] | None = None


def validated(document: Document) -> Run:
    try:
        return Run.model_validate(document.data)
    except pydantic.ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise ValueError(_message(document, faults[0])) from None


def _message(document: Document, fault: ErrorDetails) -> str:
    place = tuple(str(part) for part in fault["loc"] if part != "[key]")
    where = document.where(place)
    if fault["type"] == "extra_forbidden":
        return f"{where}: unknown key.{hint(place[-1], _keys_at(place[:-1]))}"
    if fault["type"] == "missing":
        return f"{where}: this key is required. Add it."
    rule = "it must be a mapping of keys" if fault["type"] == "model_type" else fault["msg"]
    rule = rule.removeprefix("Value error, ").replace("Input should", "it must")
    return f"{where}: {rule}, but is {redacted(repr(fault['input'])):.60}."


def hint(key: str, known: Collection[str]) -> str:
    """Says what may have been meant, after a space."""
    if key in ("temperature", "unimax") and "weights" in known:
        return f" Beside sources, write weights: {{{key}: …}}."
    if key in ("pack", "packed", "packing") and "rows" in known:
        return " To pack documents, write rows: packed."
    listed = f" The keys here are {', '.join(known)}." if len(known) < 8 else ""
    return suggestion(key, known) or listed or " docs/reference/config.md lists the keys."


def _keys_at(place: Place) -> list[str]:
    named: dict[str, type[Section]] = {
        "sources": Source,
        "sides": Source,
        "evals": Evaluation,
        "wrap": Wrapper,
        "stages": StageKeys,
        "stages_by_row": StageKeys,
    }
    inner: dict[str, type[Section]] = {
        "split": Split,
        "weights": Rule,
        "documents": Documents,
        "masked": Masking,
        "ngram_filter": Ngrams,
        "map": Mapped,
        "target": Files,
        "megatron": Megatron,
        "cerebras": Cerebras,
    }
    section: type[Section] = Run
    parts = iter(place)
    for part in parts:
        section = named.get(part) or inner[part]
        if part in named:
            next(parts)
    return list(section.model_fields)
