"""The tasks by name: the options that each takes, and the corpora that it makes of them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm_data.checks import integer, one_of, share
from jaxlm_data.ignoring import Ignore, ignored_names
from jaxlm_data.io.finding import PathLike
from jaxlm_data.text import tagging
from jaxlm_data.text.chat import conversation
from jaxlm_data.text.encoding import Encoding, TokenOrId, marker_id
from jaxlm_data.text.fields import FieldNames, Fields
from jaxlm_data.text.inputs import Record
from jaxlm_data.text.kept import kept_names
from jaxlm_data.text.prompt import Prompt
from jaxlm_data.text.records import Reader
from jaxlm_data.text.tasks import chat, fim, parts, plain, preference, tags, tokens
from jaxlm_data.text.tasks.base import Task
from jaxlm_data.text.user_code import import_named

Outputs = dict[str, Task]  # by subfolder, where "" is the output folder itself


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """The arguments of `prepare` and `tokenize` that say what to make of a record."""

    task: str = "text"
    field: FieldNames | None = None
    prompt: str | None = None
    bos: TokenOrId | None = "auto"
    eos: TokenOrId | None = None
    special_tokens: str = "text"
    lowercase: bool = False
    last_turn: str | None = None
    roles: Mapping[str, Sequence[str]] | None = None
    train_on: Sequence[str] = ("assistant",)
    template: PathLike | None = None
    template_variables: Mapping[str, Any] | None = None
    function: str | Callable[..., Any] | None = None
    labels: Sequence[str] | None = None
    annotations: PathLike | None = None
    fim_tokens: Sequence[TokenOrId] | None = None
    fim_rate: float | None = None
    spm_rate: float | None = None
    seed: int | None = None
    keep: FieldNames | None = None
    ignore: Ignore = None

    def __post_init__(self) -> None:
        one_of("task", self.task, *_TASKS)
        one_of("special_tokens", self.special_tokens, "text", "parse")
        usual, count = _TASKS[self.kind].fields, len(self.fields.names)
        if count != len(usual) and (self.kind, count) not in (("tokens", 2), ("preference", 2)):
            raise ValueError(
                f"--task {self.task} needs --field like {','.join(usual)}, but got {self.field!r}."
            )
        for name, kinds in _ONLY_FOR.items():
            if getattr(self, name) is not None and self.kind not in kinds:
                raise ValueError(
                    f"{name} goes with --task {kinds[0]}, but the task is {self.kind!r}."
                )
        for first, second in _RIVALS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"Give only one of {first} and {second}.")
        if self.function is not None and self.bos not in (None, "auto", "none"):
            raise ValueError(
                "A --function makes whole documents. Add the BOS there, without --bos."
            )

    @property
    def kind(self) -> str:
        """The task, which the field `input_ids` also settles."""
        has_ids = self.task == "text" and self._named[:1] == ["input_ids"] and self.function is None
        return "tokens" if has_ids else self.task

    @property
    def fields(self) -> Fields:
        usual = _TASKS[self.task].fields
        names = list(usual) if self.field is None else self._named
        if self.prompt is not None and len(names) == len(usual) - 1:
            names = [usual[0], *names]  # the prompt needs no field
        return Fields(names, self.lowercase)

    @property
    def _named(self) -> list[str]:
        return self.field.split(",") if isinstance(self.field, str) else list(self.field or ())

    @property
    def kept(self) -> tuple[str, ...]:
        return kept_names(self.keep)

    @property
    def ignored(self) -> tuple[str, ...]:
        return ignored_names(self.ignore)

    def needed(self) -> list[str] | None:
        """Returns the fields that each record must have, or None if all are to be read."""
        if self.function or self.kind == "tokens":
            return None
        if self.kind in ("chat", "preference") and self.field is None:
            return None
        names = self.fields.names
        return names if self.prompt is None else [*Prompt(self.prompt).names, *names[1:]]

    def optional(self) -> Sequence[str]:
        return (*_TASKS[self.kind].optional, *self.kept)

    def outputs(self, reader: Reader, encoding: Encoding) -> Outputs:
        return _TASKS[self.kind].outputs(self, reader, encoding)


def _prompt(options: TaskOptions) -> Prompt | None:
    return None if options.prompt is None else Prompt(options.prompt)


def _first(reader: Reader) -> Record:
    return next(reader.scan(lambda record: record), {})


def _text(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    if options.function is None:
        return {"": plain.Text(options.fields, _prompt(options))}
    given = options.function
    function = import_named(given) if isinstance(given, str) else given
    return {"": tokens.Function(function, encoding.tokenizer, options.ignored)}


def _pairs(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    fields = Fields(options.fields.names, lowercase=False)
    return {
        name: plain.PairSide(fields, _prompt(options), side, options.last_turn, options.lowercase)
        for side, name in enumerate(["inputs", "targets"])
    }


def _completion(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    first = _first(reader)
    names = options.fields.names
    if isinstance(first, dict) and all(isinstance(first.get(name), list) for name in names):
        return _chat(options, reader, encoding)
    if options.template is not None or options.template_variables is not None:
        raise ValueError("--template needs a prompt and a completion that are lists of messages.")
    return {"": parts.Completion(options.fields, _prompt(options))}


def _chat(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    return {"": _chat_task(options, options.fields, encoding)}


def _chat_task(options: TaskOptions, fields: Fields, encoding: Encoding) -> Task:
    if options.roles is not None:
        return parts.RoleChat(fields, options.roles, options.train_on)
    sources = chat.chosen_templates(encoding.tokenizer, options.template)
    variables = dict(options.template_variables or {})
    return chat.TemplateChat(fields, encoding, sources, variables, options.train_on)


def _preference(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    """Text is taken as a question and an answer only if a template or roles are asked for."""
    fields = Fields(preference.PARTS, options.lowercase)
    asked = options.template, options.template_variables, options.roles
    is_chat = any(asked) or preference.has_messages(options.fields, _first(reader))
    answer = _chat_task(options, fields, encoding) if is_chat else parts.Completion(fields, None)
    splitter = preference.Splitter(options.fields, _prompt(options), is_chat)
    sides = enumerate(preference.SIDES)
    return {name: preference.PreferenceSide(splitter, answer, side) for side, name in sides}


def _fim(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    given = options.fim_tokens or ()
    markers = [marker_id(encoding.tokenizer, "fim-tokens", token) for token in given]
    ids = tuple(marker for marker in markers if marker is not None)
    if len(set(ids)) != 3 or len(given) != 3:
        raise ValueError(
            "--task fim needs --fim-tokens with three different tokens or ids, for the prefix, the "
            f"suffix and the middle, but got {options.fim_tokens!r}."
        )
    fim_rate = 0.5 if options.fim_rate is None else share("fim_rate", options.fim_rate)
    spm_rate = 0.5 if options.spm_rate is None else share("spm_rate", options.spm_rate)
    seed = integer("seed", options.seed or 0)
    return {
        "": fim.FillInTheMiddle(options.fields, _prompt(options), ids, fim_rate, spm_rate, seed)
    }


def _tags(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    fields = options.fields
    if options.labels:
        kinds = options.labels
    elif reader.mead:
        kinds = reader.mead.kinds
    else:
        sentences = reader.scan(lambda record: tags.tagged_words(fields, record))
        kinds = sorted({kind for _, spans in sentences for _, _, kind in spans})
    return {"": tags.Tags(fields, tagging.label_ids(kinds))}


def _tokens(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    name, *others = options.fields.names
    labels = others[0] if others else None
    vocab_size = encoding.tokenizer.vocab_size
    return {
        "": tokens.Tokens(name, labels, vocab_size, _first(reader), options.ignored, options.kept)
    }


class _Entry(NamedTuple):
    fields: tuple[str, ...]  # unless the user names others
    outputs: Callable[[TaskOptions, Reader, Encoding], Outputs]
    optional: Sequence[str] = ()  # fields that are heeded where a record has them


_TASKS = {
    "text": _Entry(("text",), _text),
    "pairs": _Entry(("input", "target"), _pairs),
    "completion": _Entry(("prompt", "completion"), _completion, conversation.OPTIONAL),
    "chat": _Entry(("messages",), _chat, conversation.OPTIONAL),
    "preference": _Entry(("prompt", *preference.SIDES), _preference, conversation.OPTIONAL),
    "fim": _Entry(("text",), _fim),
    "tags": _Entry(("words", "spans"), _tags),
    "tokens": _Entry(("input_ids",), _tokens),
}
_ONLY_FOR = {
    "prompt": ("completion", "pairs", "text", "preference", "fim"),
    "last_turn": ("pairs",),
    "roles": ("chat", "preference"),
    "template": ("chat", "completion", "preference"),
    "template_variables": ("chat", "completion", "preference"),
    "labels": ("tags",),
    "annotations": ("tags",),
    "function": ("text",),
    **dict.fromkeys(["fim_tokens", "fim_rate", "spm_rate", "seed"], ("fim",)),
}
_RIVALS = [
    ("roles", "template"),
    ("roles", "template_variables"),
    ("function", "prompt"),
]
