"""The tasks by name: the options that each takes, and the corpora that it makes of them."""

import contextlib
import dataclasses
import datetime
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm_data.checks import Ignore, ignored_names, integer, one_of, share
from jaxlm_data.errors import DataError
from jaxlm_data.formats.metadata import Value
from jaxlm_data.io.finding import PathLike
from jaxlm_data.text.chat import conversation
from jaxlm_data.text.encoder import Encoding, TokenOrId, marker_id
from jaxlm_data.text.fields import FIELDS, FieldNames, Fields, Prompt, field
from jaxlm_data.text.inputs import tagging
from jaxlm_data.text.inputs.base import BadRecord, Record
from jaxlm_data.text.inputs.records import Reader, ReadOptions
from jaxlm_data.text.tasks import chat, passages, plain, preference, tags, tokens
from jaxlm_data.text.tasks.base import Task
from jaxlm_data.text.user_code import import_named

# ----
# `keep`: the fields of a record that are stored beside its document.


MISSING = "missing:"  # with a name after it, counts the documents that have no such value


def kept_names(keep: str | Sequence[str] | None) -> tuple[str, ...]:
    if keep is None:
        return ()
    names = [name.strip() for name in keep.split(",")] if isinstance(keep, str) else keep
    if not isinstance(names, Sequence) or not all(isinstance(n, str) and n for n in names):
        raise TypeError(f"--keep takes a list of fields, such as id,score, but got {keep!r}.")
    if len(set(names)) < len(names):
        raise ValueError(f"--keep names a field twice in {keep!r}. Name each once.")
    return tuple(names)


def kept_value(record: object, name: str) -> Value:
    """Returns None for a field that is absent or null."""
    try:
        value = field(record, name)
    except BadRecord:
        return None
    if isinstance(value, list) and len(value) == 1 and type(value[0]) in (int, float):
        value = value[0]  # a tf.train.Example has only lists of numbers
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if value is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    remedy = "Convert it first"
    if isinstance(value, dict | list) and value:
        step = next(iter(value)) if isinstance(value, dict) else 0
        remedy = f"Name a part of it, such as '{name}.{step}'"
    raise BadRecord(
        f"--keep stores numbers and strings, but the field {name!r} is {value!r:.40}. {remedy}."
    )


def check_kept(reader: Reader, names: Sequence[str]) -> None:
    """Refuses a name that no record has, which would be stored as missing throughout."""
    unseen, has_records = set(names), False
    for record in reader.scan(lambda record: record) if names else ():
        has_records = True
        for name in list(unseen):
            with contextlib.suppress(BadRecord):
                field(record, name)
                unseen.remove(name)
        if not unseen:
            return
    if has_records:
        raise DataError(
            f"No record has the field {min(unseen)!r}. Check the names given to --keep."
        )


Outputs = dict[str, Task]  # by subfolder, where "" is the output folder itself


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """The arguments of `prepare` and `tokenize` that say what to make of a record."""

    task: str = "text"
    field: FieldNames | None = None
    prompt: str | None = None
    bos: TokenOrId | None = "auto"
    eos: TokenOrId | None = None
    special_tokens: str | None = None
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
        one_of("special_tokens", self.special_tokens, None, "text", "parse")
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
        if self.kind not in _WITH_TURNS:
            _refuse_train_on(self)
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
        named = [*names, *self._prompt_names, *self.kept, *self.ignored]
        if self.prompt is not None and len(names) == len(usual):
            del named[0]  # the prompt takes that field's place
        settled = {*named, *(name.partition(".")[0] for name in named)}
        asking = self._prompt_names or (names[:1] if len(names) == len(usual) else [])
        pattern = self.prompt or "".join(f"{{{name}}}" for name in asking)
        holders = [name.rpartition(".")[0] for name in asking if "." in name]
        return Fields(names, self.lowercase, self.ignored, settled, pattern, holders)

    @property
    def _prompt_names(self) -> list[str]:
        return [] if self.prompt is None else Prompt(self.prompt).names

    def text_fields(self) -> list[str]:
        """Returns the fields in which a record may have the text to encode."""
        names = self.fields.names[:1] if self.kind == "tags" else self.fields.names
        names = names if self.prompt is None else [*self._prompt_names, *names[1:]]
        return [*names, "conversations"] if names == ["messages"] else names

    @property
    def _named(self) -> list[str]:
        return self.field.split(",") if isinstance(self.field, str) else list(self.field or ())

    @property
    def kept(self) -> tuple[str, ...]:
        return kept_names(self.keep)

    @property
    def ignored(self) -> tuple[str, ...]:
        return ignored_names(self.ignore)

    def reading(
        self,
        skip_bad: bool,
        format: str | None = None,
        documents: str = "line",
        encoding: str = "utf-8",
    ) -> ReadOptions:
        has_chats = self.kind in _WITH_TURNS
        fields = self._needed(), self._optional(), self.ignored
        return ReadOptions(format, documents, encoding, skip_bad, *fields, drops_nulls=has_chats)

    def _needed(self) -> list[str] | None:
        """Returns the fields that each record must have, or None if all are to be read."""
        if self.function or self.kind == "tokens":
            return None
        if self.kind in ("chat", "preference") and self.field is None:
            return None
        names = self.fields.names
        return names if self.prompt is None else [*self._prompt_names, *names[1:]]

    def _optional(self) -> Sequence[str]:
        """Returns the fields that are read where a record has them."""
        heeded = (*(FIELDS if self.prompt else ()), *_TASKS[self.kind].optional)
        return (*(name for name in heeded if name not in self.ignored), *self.kept)

    def outputs(self, reader: Reader, encoding: Encoding) -> Outputs:
        return _TASKS[self.kind].outputs(self, reader, encoding)


def _prompt(options: TaskOptions, encoding: Encoding) -> Prompt | None:
    return None if options.prompt is None else Prompt(options.prompt, encoding.tokenizer)


def _refuse_train_on(options: TaskOptions) -> None:
    if list(options.train_on) != ["assistant"]:
        raise ValueError(
            "--train-on chooses among turns, but these records have none. Leave it out."
        )


def _first(reader: Reader) -> Record:
    return next(reader.scan(lambda record: record), {})


def _text(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    if options.function is None:
        return {"": plain.Text(options.fields, _prompt(options, encoding))}
    given = options.function
    function = import_named(given) if isinstance(given, str) else given
    return {"": tokens.Function(function, encoding.tokenizer, options.ignored)}


def _pairs(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    fields = dataclasses.replace(options.fields, lowercase=False)
    return {
        name: plain.PairSide(
            fields, _prompt(options, encoding), side, options.last_turn, options.lowercase
        )
        for side, name in enumerate(["inputs", "targets"])
    }


def _completion(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    first = _first(reader)
    names = options.fields.names
    if options.prompt is None and all(preference.has_messages(first, name) for name in names):
        return _chat(options, reader, encoding)
    if options.template is not None or options.template_variables is not None:
        raise ValueError("--template needs a prompt and a completion that are lists of messages.")
    _refuse_train_on(options)
    return {"": passages.Completion(options.fields, _prompt(options, encoding))}


def _chat(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    task = _chat_task(options, options.fields, encoding)
    seen: set[str] = set()
    for found in reader.scan(task.read):  # which nearly always ends at the first
        seen.update(message["role"] for message in found.messages)
        if seen & conversation.scored_roles(options.train_on):
            return {"": task}
    if seen:
        raise DataError(
            f"No chat has a turn of {list(options.train_on)}, so nothing would be scored. The "
            f"roles are {sorted(seen)!s:.200}. Rename the one that answers, or if the model is to "
            "answer under that name, give it as --train-on."
        )
    return {"": task}


def _chat_task(
    options: TaskOptions, fields: Fields, encoding: Encoding
) -> passages.RoleChat | chat.TemplateChat:
    if options.roles is not None:
        return passages.RoleChat(fields, options.roles, options.train_on)
    sources = chat.chosen_templates(encoding.tokenizer, options.template)
    variables = dict(options.template_variables or {})
    return chat.TemplateChat(
        fields, encoding, sources, variables, options.train_on, options.eos is None
    )


def _preference(options: TaskOptions, reader: Reader, encoding: Encoding) -> Outputs:
    """Text is taken as a question and an answer only if a template or roles are asked for."""
    fields = dataclasses.replace(options.fields, names=preference.PARTS)
    asked = options.template, options.template_variables, options.roles
    first = _first(reader)
    is_chat = any(asked) or any(preference.has_messages(first, n) for n in options.fields.names)
    if not is_chat:
        _refuse_train_on(options)
    answer = _chat_task(options, fields, encoding) if is_chat else passages.Completion(fields, None)
    splitter = preference.Splitter(options.fields, _prompt(options, encoding), is_chat)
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
        "": plain.FillInTheMiddle(
            options.fields, _prompt(options, encoding), ids, fim_rate, spm_rate, seed
        )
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
    optional: Collection[str] = ()  # fields that are heeded where a record has them


_BESIDE_CHATS = (*FIELDS, *conversation.OPTIONAL)
_TASKS = {
    "text": _Entry(("text",), _text),
    "pairs": _Entry(("input", "target"), _pairs, FIELDS),
    "completion": _Entry(("prompt", "completion"), _completion, _BESIDE_CHATS),
    "chat": _Entry(("messages",), _chat, _BESIDE_CHATS),
    "preference": _Entry(("prompt", *preference.SIDES), _preference, _BESIDE_CHATS),
    "fim": _Entry(("text",), _fim),
    "tags": _Entry(("words", "spans"), _tags),
    "tokens": _Entry(("input_ids",), _tokens),
}
_WITH_TURNS = ("chat", "completion", "preference")
_ONLY_FOR = {
    "prompt": ("completion", "pairs", "text", "preference", "fim"),
    "last_turn": ("pairs",),
    "roles": ("chat", "preference"),
    "template": _WITH_TURNS,
    "template_variables": _WITH_TURNS,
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
