"""The options of `prepare` and `tokenize` that say what to make of a record.

An option that does not go with the task is refused, never passed over. The options also decide
which fields are read at all: a table's other columns may be large, or of types that cannot be read.
"""

# ruff: noqa: RUF009  # `_only_for` makes a field, not a default

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlm_data.checks import ignored_names, name_list, one_of
from jaxlm_data.errors import spell
from jaxlm_data.io.finding import PathLike
from jaxlm_data.text.chat import conversation
from jaxlm_data.text.choices import SPECIAL_TOKENS, TASKS
from jaxlm_data.text.encoder import TokenOrId
from jaxlm_data.text.fields import CHAT_FIELDS, CONTEXT_FIELDS, KTO_LABELS, Fields, Prompt, synonyms
from jaxlm_data.text.inputs.records import ReadOptions

_WITH_TURNS = ("chat", "completion", "preference", "prompt")  # whose records may be messages
_EXTENTS = ("all", "last")  # which `train_on` may be, in place of roles
PROMPT_FIELDS = ["prompt", *CHAT_FIELDS]  # of which a record has one, by default
_EXCLUSIVE = [("roles", "template"), ("roles", "template_variables"), ("function", "prompt")]


def _only_for(*tasks: str) -> Any:
    """Marks an option that must be None with other tasks. The error names the first task."""
    return dataclasses.field(metadata={"tasks": tasks})


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """`prepare` has the defaults, and says what each option means.

    A field that is added here is filled from `prepare`'s argument of that name, is taken by
    `tokenize`, and is part of a job's identity.
    """

    task: str
    field: tuple[str, ...] | None
    keep: tuple[str, ...]
    ignore: tuple[str, ...]
    bos: TokenOrId | None
    eos: TokenOrId | None
    special_tokens: str | None
    lowercase: bool
    train_on: Sequence[str]
    prompt: str | None = _only_for("completion", "pairs", "text", "preference", "prompt", "fim")
    last_turn: str | None = _only_for("pairs")
    roles: Mapping[str, Sequence[str]] | None = _only_for(*_WITH_TURNS)
    template: PathLike | None = _only_for(*_WITH_TURNS)
    template_variables: Mapping[str, Any] | None = _only_for(*_WITH_TURNS)
    function: str | Callable[..., Any] | None = _only_for("text")
    labels: Sequence[str] | None = _only_for("tags")
    annotations: PathLike | None = _only_for("tags")
    fim_tokens: Sequence[TokenOrId] | None = _only_for("fim")
    fim_rate: float | None = _only_for("fim")
    spm_rate: float | None = _only_for("fim")
    seed: int | None = _only_for("fim")

    @classmethod
    def pick(cls, arguments: Mapping[str, Any]) -> "TaskOptions":
        """Takes its own from among `prepare`'s arguments, and checks them."""
        own = {option.name: arguments[option.name] for option in dataclasses.fields(cls)}
        own["ignore"] = ignored_names(own["ignore"])
        own["keep"] = name_list("keep", own["keep"], "fields")
        own["train_on"] = name_list("train_on", own["train_on"], "roles")
        if own["field"] is not None:
            own["field"] = name_list("field", own["field"], "fields")
            is_plain_text = own["task"] == "text" and own["function"] is None
            if is_plain_text and own["field"][:1] == ("input_ids",):
                own["task"] = "tokens"
        options = cls(**own)
        options._check()
        return options

    def _check(self) -> None:
        one_of("task", self.task, *TASKS)
        one_of("special_tokens", self.special_tokens, None, *SPECIAL_TOKENS)
        usual, count = TASKS[self.task].fields, len(self.fields.names)
        # Ids may come with their labels, and two answers without their prompt.
        if count != len(usual) and not (count == 2 and self.task in ("tokens", "preference")):
            raise ValueError(
                f"{spell('task', self.task)} needs {spell('field')} like {','.join(usual)}, but "
                f"got {','.join(self.field or ())!r}."
            )
        if len(set(self.keep)) < len(self.keep):
            raise ValueError(
                f"{spell('keep')} names a field twice in {','.join(self.keep)!r}. Name each once."
            )
        for option in dataclasses.fields(self):
            tasks = option.metadata.get("tasks", [self.task])
            if getattr(self, option.name) is not None and self.task not in tasks:
                raise ValueError(
                    f"{spell(option.name)} goes with {spell('task', tasks[0])}, but the task is "
                    f"{self.task!r}."
                )
        for first, second in _EXCLUSIVE:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"Give only one of {spell(first)} and {spell(second)}.")
        if self.task == "prompt":
            self._check_prompt()
        elif self.task not in _WITH_TURNS:
            self.refuse_train_on()
        if not self.train_on or (len(self.train_on) > 1 and set(self.train_on) & {*_EXTENTS}):
            raise ValueError(
                f"{spell('train_on')} must list some roles, or be just 'all' or 'last', but is "
                f"{list(self.train_on)}."
            )
        if self.function is not None and self.bos not in (None, "auto", "none"):
            raise ValueError(
                f"A {spell('function')} makes whole documents. Add the BOS there, without "
                f"{spell('bos')}."
            )

    def _check_prompt(self) -> None:
        given = {"train_on": self.train_on != ("assistant",), "eos": self.eos not in (None, "none")}
        for name in filter(given.get, given):
            raise ValueError(f"A prompt has no EOS, and nothing scored. Leave {spell(name)} out.")
        if self.prompt is not None and self.field and self.field[0] not in self._in_prompt:
            raise ValueError(
                f"{spell('prompt')} builds the whole prompt, so the field {self.field[0]!r} would "
                f"not be read. Name it there in braces, or leave {spell('field')} out."
            )

    def refuse_train_on(self) -> None:
        """Raises if `train_on` was given. Call it once the records are known to have no turns."""
        if list(self.train_on) != ["assistant"]:
            raise ValueError(
                f"{spell('train_on')} chooses among turns, but these records have none. Leave it "
                "out."
            )

    @property
    def fields(self) -> Fields:
        usual = TASKS[self.task].fields
        names = list(usual if self.field is None else self.field)
        if self.prompt is not None and len(names) == len(usual) - 1:
            names = [usual[0], *names]  # the prompt needs no field
        has_first = len(names) == len(usual)  # the field of the prompt, which preferences may lack
        read = names[1:] if self.prompt is not None and has_first else names
        named = {*read, *self._in_prompt, *self.keep, *self.ignore}
        named |= {name.partition(".")[0] for name in named}
        if self.task == "prompt":  # whose label is its right answer, and is not taught
            named |= KTO_LABELS
        in_prompt = self._in_prompt or (names[:1] if has_first else [])
        pattern = self.prompt or "".join(f"{{{name}}}" for name in in_prompt)
        parents = [name.rpartition(".")[0] for name in in_prompt if "." in name]
        return Fields(names, self.lowercase, self.ignore, named, pattern, parents)

    def purpose(self, prompt: Prompt | None) -> conversation.Purpose:
        """Takes the `prompt` that a chat's reader is to apply."""
        extent = self.train_on[0] if self.train_on[0] in _EXTENTS else None
        roles = () if extent or self.task == "prompt" else self.train_on
        continues = (self.template_variables or {}).get("continue_final_message", False)
        return conversation.Purpose(self.task, roles, extent, prompt, continues)

    @property
    def has_fields(self) -> bool:
        """Whether the records are expected to be objects, and not bare texts."""
        names_fields = self.field is not None or self.prompt is not None or bool(self.keep)
        return names_fields or self.task in (*_WITH_TURNS, "tokens")

    @property
    def seeks_prompt(self) -> bool:
        """Whether a prompt may be in any of `PROMPT_FIELDS`, or be a line of plain text."""
        return self.task == "prompt" and self.field is None and self.prompt is None

    @property
    def _in_prompt(self) -> list[str]:
        return [] if self.prompt is None else Prompt(self.prompt).names

    @property
    def _task_fields(self) -> list[str]:
        """The task's fields, with those in `prompt` in place of the first."""
        names = self.fields.names
        return names if self.prompt is None else [*self._in_prompt, *names[1:]]

    def text_fields(self) -> list[str]:
        """Returns the fields in which a record may have the text to encode."""
        if self.seeks_prompt:
            return PROMPT_FIELDS
        names = self._task_fields[:1] if self.task == "tags" else self._task_fields
        return [each for name in names for each in synonyms(name)]

    def read_options(
        self,
        skip_bad: bool,
        format: str | None = None,
        documents: str = "line",
        encoding: str = "utf-8",
    ) -> ReadOptions:
        """Tells a reader which fields each record must have, and which to read if it has them."""
        has_turns = self.task in _WITH_TURNS
        # Chats, preferences and prompts go by several names. A function or ids may use any field.
        has_unknown_names = self.task in ("chat", "preference") and self.field is None
        reads_all = has_unknown_names or self.seeks_prompt or self.function or self.task == "tokens"
        has_prompt = has_turns or self.task == "pairs" or self.prompt
        beside = [*(CONTEXT_FIELDS if has_prompt else ()), *(conversation.OPTIONAL * has_turns)]
        rendered = [*self.text_fields(), *beside, "prompt", "chosen", "rejected"] * has_turns
        roots = {name.partition(".")[0] for name in rendered}
        return ReadOptions(
            format,
            documents,
            encoding,
            skip_bad,
            fields=None if reads_all else self._task_fields,
            optional=(*(name for name in beside if name not in self.ignore), *self.keep),
            ignore=self.ignore,
            drops_nulls=has_turns,
            kept=[name for name in self.keep if name.partition(".")[0] not in roots],
        )
