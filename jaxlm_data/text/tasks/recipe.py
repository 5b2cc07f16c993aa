"""All that turns records into tokens."""

import dataclasses
from collections.abc import Sequence

from jaxlm_data.text.encoder import Encoding, TokenOrId, marker_id, no_marker
from jaxlm_data.text.fields import Prompt
from jaxlm_data.text.inputs.records import Reader
from jaxlm_data.text.tasks.base import Task
from jaxlm_data.text.tasks.options import Outputs, TaskOptions, check_kept
from jaxlm_data.text.tasks.survey import survey
from jaxlm_data.text.tokenizers.base import BaseTokenizer
from jaxlm_data.text.tokenizers.characters import Characters
from jaxlm_data.text.tokenizers.load import TokenizerLike, load_tokenizer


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
    stand_ins = {} if options.prompt is None else Prompt(options.prompt, tokenizer).stand_ins
    encoding = Encoding(tokenizer, options.special_tokens == "parse", stand_ins=stand_ins)
    outputs = options.outputs(reader, encoding)
    task = next(iter(outputs.values()))
    bos, eos = _bos(options.bos, task, tokenizer), _eos(options, task, tokenizer)
    check_kept(reader, options.kept)
    survey(options, reader, task, encoding)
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
    if given != "auto":
        return None if given is None else marker_id(tokenizer, "bos", given)
    return tokenizer.bos_id if tokenizer.adds_bos and not task.is_complete else None


def _eos(options: TaskOptions, task: Task, tokenizer: BaseTokenizer) -> int | None:
    if options.function is not None or (options.eos is None and task.is_complete):
        return None
    if options.eos is not None:
        return marker_id(tokenizer, "eos", options.eos)
    if tokenizer.eos_id is None:
        raise no_marker(tokenizer, "eos", "has no known end-of-document token")
    return tokenizer.eos_id
