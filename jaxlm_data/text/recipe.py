"""All that turns records into tokens, and what the user must be told of the outcome."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence

from jaxlm_data.errors import in_callers_terms
from jaxlm_data.text.base import BaseTokenizer
from jaxlm_data.text.characters import Characters
from jaxlm_data.text.encoding import Encoding, TokenOrId, marker_id, no_marker
from jaxlm_data.text.kept import remarks_on_missing
from jaxlm_data.text.options import Outputs, TaskOptions
from jaxlm_data.text.records import Reader
from jaxlm_data.text.tasks.base import Task
from jaxlm_data.text.tokenizers import TokenizerLike, load_tokenizer

_MANY_UNKNOWN = 0.05
_USE_ANOTHER = "If that matters, give a --template that renders them."
_REMARKS = {
    "special_names": "Special tokens' names in the data stay text ({:,} of them). To make them "
    "those tokens, give --special-tokens parse.",
    "unrendered_tools": "The chat template leaves out the tools of {:,} chats. " + _USE_ANOTHER,
    "unrendered_documents": "The chat template leaves out {:,} documents. " + _USE_ANOTHER,
    "unrendered_tool_calls": "The chat template leaves out {:,} tool calls, so their turns teach "
    "the model to say nothing. Give a --template that renders them.",
    "unrendered_content": "The chat template leaves out the text of {:,} turns. " + _USE_ANOTHER,
    "unrendered_reasoning": "The chat template leaves out the reasoning of {:,} turns. Many keep "
    "only the last turn's; to train on each, give each a record of its own. If it keeps none, "
    "give another --template.",
    "unused_system": "The field 'system' of {:,} chats is left out, as by transformers. To keep "
    "it, make it their first turn, with the role 'system'.",
    "unused_functions": "The field 'functions' of {:,} chats is left out, as by transformers. To "
    "keep it, rename it 'tools'.",
    "null_arguments": "{:,} chats have a null among a call's arguments or a tool's parameters. "
    "Parquet, Arrow and Datasets add one for each key that only other rows have. If these are "
    "such, keep the turns and the tools as strings of JSON, or read JSON Lines.",
    "unscored_chats": "{:,} chats have no scored turn. Check their roles, and --train-on.",
    "unended_chats": "The chat template puts nothing after the last answer of {:,} chats, so they "
    "do not teach the model to stop. Give --eos TOKEN.",
}


class _NoTokenizer(BaseTokenizer):
    """Stands in where the records have ids already."""

    name = "(none was given)"

    def token_id(self, token: str) -> None:
        return None

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f" {i}" for i in ids)


@dataclasses.dataclass(frozen=True)
class Recipe:
    outputs: Outputs
    encoding: Encoding

    def assets(self) -> dict[str, bytes]:
        """Returns the files to keep beside each corpus."""
        own = {name: data for task in self.outputs.values() for name, data in task.assets().items()}
        return own | self.encoding.tokenizer.files()


def make_recipe(options: TaskOptions, reader: Reader, given: TokenizerLike | None) -> Recipe:
    if given is None and options.kind != "tokens":
        raise ValueError("Give a --tokenizer, or --task tokens for records that have input_ids.")
    if isinstance(given, str) and given == "characters":
        given = _characters(options, reader)
    tokenizer = _NoTokenizer() if given is None else load_tokenizer(given)
    encoding = Encoding(tokenizer, parses=options.special_tokens == "parse")
    outputs = options.outputs(reader, encoding)
    task = next(iter(outputs.values()))
    bos, eos = _bos(options.bos, task, tokenizer), _eos(options, task, tokenizer)
    return Recipe(outputs, dataclasses.replace(encoding, bos=bos, eos=eos))


def _characters(options: TaskOptions, reader: Reader) -> Characters:
    """Builds a vocabulary of the text's characters, and the BOS and EOS if those are one."""
    markers = [marker for marker in (options.bos, options.eos) if isinstance(marker, str)]
    seen = {marker for marker in markers if len(marker) == 1 and not marker.isdecimal()}
    without_function = dataclasses.replace(options, function=None)
    for task in without_function.outputs(reader, Encoding(_NoTokenizer())).values():
        for document in reader.scan(task.parse):
            seen.update(*task.texts(document))
    return Characters.from_text(seen)


def _bos(given: TokenOrId | None, task: Task, tokenizer: BaseTokenizer) -> int | None:
    if given not in (None, "auto"):
        return marker_id(tokenizer, "bos", given)
    return tokenizer.bos_id if tokenizer.adds_bos and not task.is_complete else None


def _eos(options: TaskOptions, task: Task, tokenizer: BaseTokenizer) -> int | None:
    if options.function is not None or (options.eos is None and task.is_complete):
        return None
    if options.eos is not None:
        return marker_id(tokenizer, "eos", options.eos)
    if tokenizer.eos_id is None:
        raise no_marker(tokenizer, "eos", "has no known end-of-document token")
    return tokenizer.eos_id


def report(counts: Mapping[str, int]) -> None:
    """Warns, once for each kind, of what a job has counted."""
    for remark in _remarks(counts):
        _warn(remark)


def _remarks(counts: Mapping[str, int]) -> Iterator[str]:
    for name, remark in _REMARKS.items():
        if counts.get(name):
            yield remark.format(counts[name])
    yield from remarks_on_missing(counts)
    unknown, tokens = counts.get("unknown_tokens", 0), counts.get("tokens", 0)
    if unknown > _MANY_UNKNOWN * tokens:
        yield (
            f"{unknown / tokens:.0%} of the tokens are the unknown token. Check that the tokenizer "
            "suits the text's language and case (see --lowercase)."
        )


def _warn(message: str) -> None:
    warnings.warn(in_callers_terms(message), stacklevel=4)
