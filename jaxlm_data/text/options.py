"""The tasks by name: the options that each takes, and the corpora that it makes of them."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm_data.checks import one_of
from jaxlm_data.text import tagging, tasks
from jaxlm_data.text.fields import Fields
from jaxlm_data.text.records import Reader

Outputs = dict[str, tasks.Task]  # by subfolder, where "" is the output folder itself


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    """The arguments of `prepare` that say what to make of a record."""

    task: str
    field: str | Sequence[str] | None
    lowercase: bool
    last_turn: str | None
    roles: Mapping[str, Sequence[str]] | None
    train_on: Sequence[str]
    function: str | Callable[..., Any] | None
    labels: Sequence[str] | None
    annotations: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        usual = _TASKS[one_of("task", self.task, *_TASKS)].fields
        if len(self.fields.names) != len(usual):
            raise ValueError(
                f"--task {self.task} needs --field like {','.join(usual)}, but got {self.field!r}."
            )
        for name, value, task in [
            ("last_turn", self.last_turn, "pairs"),
            ("roles", self.roles, "chat"),
            ("labels", self.labels, "tags"),
            ("annotations", self.annotations, "tags"),
            ("function", self.function, "text"),
        ]:
            if value is not None and task != self.task:
                raise ValueError(f"{name} goes with --task {task}, but the task is {self.task!r}.")

    @property
    def fields(self) -> Fields:
        names = _TASKS[self.task].fields if self.field is None else self.field
        return Fields(names.split(",") if isinstance(names, str) else list(names), self.lowercase)

    def outputs(self, reader: Reader) -> Outputs:
        return _TASKS[self.task].outputs(self, reader)


def _text(options: TaskOptions, reader: Reader) -> Outputs:
    return {"": tasks.Text(options.fields)}


def _pairs(options: TaskOptions, reader: Reader) -> Outputs:
    fields = Fields(options.fields.names, lowercase=False)
    return {
        name: tasks.PairSide(fields, side, options.last_turn, options.lowercase)
        for side, name in enumerate(["inputs", "targets"])
    }


def _completion(options: TaskOptions, reader: Reader) -> Outputs:
    return {"": tasks.Completion(options.fields)}


def _chat(options: TaskOptions, reader: Reader) -> Outputs:
    return {"": tasks.Chat(options.fields, options.roles or {}, options.train_on)}


def _tags(options: TaskOptions, reader: Reader) -> Outputs:
    fields = options.fields
    if options.labels:
        kinds = options.labels
    elif reader.mead:
        kinds = reader.mead.kinds
    else:
        sentences = reader.scan(lambda record: tasks.tagged_words(fields, record))
        kinds = sorted({kind for _, spans in sentences for _, _, kind in spans})
    return {"": tasks.Tags(fields, tagging.label_ids(kinds))}


class _Entry(NamedTuple):
    fields: tuple[str, ...]  # unless the user names others
    outputs: Callable[[TaskOptions, Reader], Outputs]


_TASKS = {
    "text": _Entry(("text",), _text),
    "pairs": _Entry(("input", "target"), _pairs),
    "completion": _Entry(("prompt", "completion"), _completion),
    "chat": _Entry(("messages",), _chat),
    "tags": _Entry(("words", "spans"), _tags),
}
