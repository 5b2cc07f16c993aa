"""Turns the options into a recipe: the tasks that make each corpus, and the encoder that they use.

The options alone do not settle it. A completion may be text or messages, the labels of tags and the
vocabulary of characters come from the data, and ids may or may not have a mask. So the input is
looked at here, once and before any shard is written, and every worker then gets the same recipe.

To add a task, list it in `choices.TASKS`, and give it a function in `_BUILDERS`.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jaxlm_data.checks import integer, share
from jaxlm_data.errors import DataError, optional, spell
from jaxlm_data.io.finding import PathLike
from jaxlm_data.text.chat import turns
from jaxlm_data.text.encoder import Encoder, TokenOrId
from jaxlm_data.text.fields import Fields, Prompt, leaves, name_in, values_in
from jaxlm_data.text.inputs import tagging
from jaxlm_data.text.inputs.base import whole_text
from jaxlm_data.text.inputs.records import Reader
from jaxlm_data.text.tasks import passages, plain, preference, tags, tokens
from jaxlm_data.text.tasks.base import Task
from jaxlm_data.text.tasks.options import PROMPT_FIELDS, TaskOptions
from jaxlm_data.text.tasks.survey import survey
from jaxlm_data.text.tokenizers.base import BaseTokenizer
from jaxlm_data.text.tokenizers.characters import Characters
from jaxlm_data.text.tokenizers.load import TokenizerLike, load_tokenizer
from jaxlm_data.text.user_code import import_named
from jaxlm_data.urls import public_name

if TYPE_CHECKING:
    from jaxlm_data.text.tasks.chat import TemplateChat

Tasks = dict[str, Task]  # by the subfolder of each one's corpus, where "" is the folder itself


@dataclasses.dataclass(frozen=True)
class Recipe:
    tasks: Tasks
    encoder: Encoder


def make_recipe(options: TaskOptions, reader: Reader, given: TokenizerLike | None) -> Recipe:
    if given is None and options.task != "tokens":
        raise ValueError(
            f"Give a {spell('tokenizer')}, or {spell('task', 'tokens')} for records that have "
            "input_ids."
        )
    if isinstance(given, str) and given == "characters":
        given = _collect_characters(options, reader)
    tokenizer = _NoTokenizer() if given is None else load_tokenizer(given)
    stand_ins = {} if options.prompt is None else Prompt(options.prompt, tokenizer).stand_ins
    encoder = Encoder(tokenizer, options.special_tokens == "parse", stand_ins=stand_ins)
    tasks = _BUILDERS[options.task](options, reader, encoder)
    task = next(iter(tasks.values()))  # the two sides of pairs or preferences are alike in all this
    bos, eos = _choose_bos(options, task, tokenizer), _choose_eos(options, task, tokenizer)
    survey(options, reader, task, encoder)
    return Recipe(tasks, dataclasses.replace(encoder, bos=bos, eos=eos))


class _NoTokenizer(BaseTokenizer):
    """Stands in where the records have ids already, or the vocabulary is yet to be built."""

    name = "(none was given)"

    def token_id(self, token: str) -> None:
        return None

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f" {i}" for i in ids)


def _collect_characters(options: TaskOptions, reader: Reader) -> Characters:
    """Builds a vocabulary of the text's characters, and of a BOS or EOS that is one character."""
    markers = [marker for marker in (options.bos, options.eos) if isinstance(marker, str)]
    seen = {marker for marker in markers if len(marker) == 1 and not marker.isdecimal()}
    options = dataclasses.replace(options, function=None)  # which would need the tokenizer
    for task in _BUILDERS[options.task](options, reader, Encoder(_NoTokenizer())).values():
        for document in reader.scan(task.parse):
            seen.update(*task.texts(document))
    return Characters.from_text(seen)


def _choose_bos(options: TaskOptions, task: Task, tokenizer: BaseTokenizer) -> int | None:
    if options.bos != "auto":
        return None if options.bos is None else _find_id(tokenizer, "bos", options.bos)
    return tokenizer.bos_id if tokenizer.adds_bos and not task.is_complete else None


def _choose_eos(options: TaskOptions, task: Task, tokenizer: BaseTokenizer) -> int | None:
    if options.function is not None or task.is_prompt or (options.eos is None and task.is_complete):
        return None
    if options.eos is not None:
        return _find_id(tokenizer, "eos", options.eos)
    if tokenizer.eos_id is None:
        raise _no_token(tokenizer, "eos", "has no known end-of-document token")
    return tokenizer.eos_id


def _find_id(tokenizer: BaseTokenizer, option: str, given: TokenOrId) -> int | None:
    """Reads an option's value that is a token, an id or "none"."""
    if given == "none":
        return None
    if not isinstance(given, str) or given.isdecimal():
        return integer(option, int(given), 0, 2**31 - 1)
    found = tokenizer.token_id(given)
    if found is None:
        raise _no_token(tokenizer, option, f"has no token {given!r}")
    return found


def _no_token(tokenizer: BaseTokenizer, option: str, fault: str) -> ValueError:
    values = ("TOKEN", "ID", "none") if option in ("bos", "eos") else ("TOKEN", "ID")
    *forms, last = (spell(option, value) for value in values)
    return ValueError(f"The tokenizer {tokenizer.name} {fault}. Give {', '.join(forms)} or {last}.")


def _build_text(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    if options.function is None:
        return {"": plain.Text(options.fields, _make_prompt(options, encoder))}
    given = options.function
    function = import_named(given) if isinstance(given, str) else given
    return {"": tokens.Function(function, encoder.tokenizer, options.ignore)}


def _build_pairs(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    fields = dataclasses.replace(options.fields, lowercase=False)
    prompt = _make_prompt(options, encoder)
    return {
        name: plain.PairSide(fields, prompt, side, options.last_turn, options.lowercase)
        for side, name in enumerate(["inputs", "targets"])
    }


def _build_completion(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    names = list(options.fields.names[bool(options.prompt) :])
    # After a prompt of text, an answer in JSON may be just what is to be taught. It is refused.
    if isinstance(_first_values(reader, names).get(names[-1]), str):
        names.pop()
    if _is_chat(options, reader, names):
        return _build_chat(options, reader, encoder)
    options.refuse_train_on()
    return {"": passages.Completion(options.fields, _make_prompt(options, encoder))}


def _build_prompt(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    if options.seeks_prompt:
        values = _first_values(reader, [n for n in PROMPT_FIELDS if n not in options.ignore])
        found = [name for name, value in values.items() if value is not None]
        found = [name for name in found if name not in options.ignore]
        if len(found) > 1:
            raise DataError(
                f"The records have both {found[0]!r} and {found[1]!r}. Name the one that is the "
                f"prompt with {spell('field')}."
            )
        options = dataclasses.replace(options, field=tuple(found) or None)
    fields, prompt = options.fields, _make_prompt(options, encoder)
    if _is_chat(options, reader, [] if prompt else fields.names):
        return {"": _make_chat_task(options, fields, prompt, encoder)}
    return {"": plain.TextPrompt(fields, prompt)}


def _build_chat(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    task = _make_chat_task(options, options.fields, _make_prompt(options, encoder), encoder)
    seen: set[str] = set()
    for chat in reader.scan(task.read):  # which nearly always ends at the first
        seen.update(message["role"] for message in chat.messages)
        is_chosen = task.purpose.extent and any(chat.may_score)
        if is_chosen or seen & turns.scored_roles(task.purpose.train_on):
            return {"": task}
    extent = task.purpose.extent
    if extent and any(extent == "all" or turns.is_answer(role) for role in seen):
        raise DataError(
            f"With {spell('train_on', extent)}, nothing would be scored: each turn that it "
            "chooses is a prompt's, or is flagged as not to be learned. Put the answer in the "
            "completion, or remove its flag."
        )
    if seen:
        raise DataError(
            f"No chat has a turn of {list(task.purpose.train_on or ['assistant'])}, so nothing "
            f"would be scored. The roles are {sorted(seen)!s:.200}. Rename the one that answers, "
            f"or if the model is to answer under that name, give it as {spell('train_on')}."
        )
    return {"": task}


def _build_preference(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    is_chat = _is_chat(options, reader, options.fields.names)
    fields = dataclasses.replace(options.fields, names=preference.SPLIT_FIELDS)
    answer: Task
    if is_chat:
        answer = _make_chat_task(options, fields, None, encoder)
    else:
        options.refuse_train_on()
        answer = passages.Completion(fields, None)
    splitter = preference.Splitter(options.fields, _make_prompt(options, encoder), is_chat)
    return {
        name: preference.PreferenceSide(splitter, answer, side)
        for side, name in enumerate(["chosen", "rejected"])
    }


def _build_fim(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    found = [_find_id(encoder.tokenizer, "fim_tokens", token) for token in options.fim_tokens or ()]
    ids = tuple(marker for marker in found if marker is not None)
    if len(set(ids)) != 3 or len(found) != 3:
        raise ValueError(
            f"{spell('task', 'fim')} needs {spell('fim_tokens')} with three different tokens or "
            f"ids, for the prefix, the suffix and the middle, but got {options.fim_tokens!r}."
        )
    fim_rate = 0.5 if options.fim_rate is None else share("fim_rate", options.fim_rate)
    spm_rate = 0.5 if options.spm_rate is None else share("spm_rate", options.spm_rate)
    seed, prompt = integer("seed", options.seed or 0), _make_prompt(options, encoder)
    return {"": plain.FillInTheMiddle(options.fields, prompt, ids, fim_rate, spm_rate, seed)}


def _build_tags(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    fields = options.fields
    if options.labels:
        kinds = options.labels
    elif reader.mead:
        kinds = reader.mead.kinds
    else:
        sentences = reader.scan(lambda record: tags.read_tagged_words(fields, record))
        kinds = sorted({kind for _, spans in sentences for _, _, kind in spans})
    return {"": tags.Tags(fields, tagging.label_ids(kinds))}


def _build_tokens(options: TaskOptions, reader: Reader, encoder: Encoder) -> Tasks:
    name, *others = options.fields.names
    labels, vocab_size = others[0] if others else None, encoder.tokenizer.vocab_size
    first = next(reader.scan(lambda record: record), {})
    return {"": tokens.Tokens(name, labels, vocab_size, first, options.ignore, options.keep)}


_BUILDERS: dict[str, Callable[[TaskOptions, Reader, Encoder], Tasks]] = {
    "text": _build_text,
    "pairs": _build_pairs,
    "completion": _build_completion,
    "chat": _build_chat,
    "preference": _build_preference,
    "prompt": _build_prompt,
    "fim": _build_fim,
    "tags": _build_tags,
    "tokens": _build_tokens,
}


def _first_values(reader: Reader, names: Sequence[str]) -> dict[str, object]:
    """Returns these fields of the first record in which any of them has something."""
    for record in reader.scan(lambda record: record) if names else ():
        if isinstance(record, str):
            values: dict[str, object] = {names[0]: record}
        else:
            values = values_in(record, [name_in(record, name) for name in names])
        if any(str(leaf).strip() for value in values.values() for leaf in leaves(value)):
            return values
    return {}


def _is_chat(options: TaskOptions, reader: Reader, names: Sequence[str]) -> bool:
    """Text is taken as a question or an answer only beside messages, or if the options ask it.

    Where the first values are text, the task refuses any later ones that are messages.
    """
    if options.template or options.template_variables or options.roles:
        return True
    values = _first_values(reader, names).values()
    return any(turns.is_messages(value, options.ignore) for value in values)


def _make_prompt(options: TaskOptions, encoder: Encoder) -> Prompt | None:
    return None if options.prompt is None else Prompt(options.prompt, encoder.tokenizer)


def _make_chat_task(
    options: TaskOptions, fields: Fields, prompt: Prompt | None, encoder: Encoder
) -> "passages.RoleChat | TemplateChat":
    purpose = options.purpose(prompt)
    if options.roles is not None:
        with_roles = passages.RolePrompt if purpose.is_prompt else passages.RoleChat
        return with_roles(fields, options.roles, purpose)
    sources = _choose_templates(encoder.tokenizer, options.template)
    optional("jinja2", "chat", "A chat template")
    from jaxlm_data.text.tasks.chat import TemplateChat, TemplatePrompt

    variables = dict(options.template_variables or {})
    if purpose.is_prompt:
        variables.pop("continue_final_message", None)  # which is for us, and not for the template
    with_template = TemplatePrompt if purpose.is_prompt else TemplateChat
    return with_template(fields, encoder, sources, variables, purpose, options.eos is None)


def _choose_templates(tokenizer: BaseTokenizer, given: PathLike | None) -> dict[str, str]:
    """Returns the source of the "default" template, and of "tool_use" if that is another."""
    known = tokenizer.chat_templates
    if isinstance(given, str) and given in known:
        return {"default": known[given]}
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return {"default": given}
    if given is not None and os.path.isfile(given):
        return {"default": whole_text(given)}
    if given is None and "default" in known:
        return {name: known[name] for name in ("default", "tool_use") if name in known}
    names = f"one of {sorted(known)}, " if known else ""
    if given is not None:
        raise ValueError(
            f"{spell('template')} must be {names}a local file or Jinja text, but is "
            f"{public_name(os.fspath(given))!r}."
        )
    raise ValueError(
        f"The tokenizer {tokenizer.name} has no default chat template. Give {spell('template')} "
        f"with {names}a file or Jinja text, or give each role's strings with {spell('roles')}."
    )
