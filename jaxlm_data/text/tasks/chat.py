"""Chats in the form that a model's own template gives them."""

import dataclasses
import datetime
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxlm_data.errors import optional
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.text.base import LITERAL, BaseTokenizer
from jaxlm_data.text.chat import conversation
from jaxlm_data.text.chat.conversation import Conversation
from jaxlm_data.text.chat.losses import has_nulls, unrendered
from jaxlm_data.text.encoding import Counts, Encoding
from jaxlm_data.text.fields import Fields, checked_text
from jaxlm_data.text.inputs import BadRecord, Record, whole_text
from jaxlm_data.text.marked import Marked, encode_marked
from jaxlm_data.text.tasks.base import Encoded, Task

if TYPE_CHECKING:
    from jaxlm_data.text.chat.answers import Renderer

_MOST_RENDERERS = 256  # one for each set of variables that records bring


def chosen_templates(
    tokenizer: BaseTokenizer, given: str | os.PathLike[str] | None
) -> dict[str, str]:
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
        raise ValueError(f"--template must be {names}a file or Jinja text, but is {given!r}.")
    raise ValueError(
        f"The tokenizer {tokenizer.name} has no default chat template. Give --template with "
        f"{names}a file or Jinja text, or give each role's strings with --role."
    )


@dataclasses.dataclass(frozen=True)
class TemplateChat(Task[Marked], PicklesWithoutCache):
    columns = ("tokens", "loss_mask")
    is_complete = True

    fields: Fields
    encoding: Encoding
    sources: Mapping[str, str]
    variables: Mapping[str, Any]
    train_on: Sequence[str]
    now: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)

    def __post_init__(self) -> None:
        optional("jinja2", "chat", "A chat template")
        if not self.train_on or isinstance(self.train_on, str):
            raise ValueError(f"--train-on must list some roles, but is {self.train_on!r}.")
        if own := self.variables.keys() & {"messages", "add_generation_prompt"}:
            raise ValueError(f"--template-variable may not set {own.pop()!r}. Leave it out.")
        self._renderer("default", {})  # a template that cannot work is refused at once

    def begun_at(self, time: datetime.datetime) -> Self:
        return dataclasses.replace(self, now=time)

    def identity(self, encoding: Encoding) -> dict[str, object]:
        return {"templates": self.sources, "tokens": dict(encoding.tokenizer.named_tokens)}

    def assets(self) -> dict[str, bytes]:
        return {"chat_template.jinja": self.sources["default"].encode()}

    @cached_property
    def _renderers(self) -> dict[str, "Renderer"]:
        return {}

    def _renderer(self, name: str, variables: Mapping[str, Any]) -> "Renderer":
        from jaxlm_data.text.chat import answers, sandbox

        key = json.dumps([name, variables])
        if key not in self._renderers:
            if len(self._renderers) >= _MOST_RENDERERS:
                self._renderers.clear()
            tokenizer = self.encoding.tokenizer
            tools: list[object] | None = [] if name == "tool_use" else None
            given = {
                "tools": tools,
                "documents": None,
                **tokenizer.named_tokens,
                **self.variables,
                **variables,
            }
            try:
                template = sandbox.compiled(self.sources[name], self.now)
                self._renderers[key] = answers.Renderer(template, given, tokenizer)
            except sandbox.TemplateFailure as error:
                raise BadRecord(
                    f"The chat template cannot be used for one question and its answer: {error}. "
                    "Give another with --template, any variable that it lacks with "
                    "--template-variable, or each role's strings with --role."
                ) from error
        return self._renderers[key]

    def parse(self, record: Record) -> Marked | None:
        from jaxlm_data.text.chat.sandbox import TemplateFailure

        chat = conversation.read(self.fields, record)
        if not chat.messages:
            return None
        try:
            return self._marked(self._cleaned(chat))
        except TemplateFailure as error:
            raise BadRecord(f"the chat template refuses it: {error}.") from error
        except RecursionError as error:
            raise BadRecord("it is nested too deeply.") from error

    def _cleaned(self, chat: Conversation) -> Conversation:
        guarded = self.encoding.guarded
        messages = conversation.with_strings(chat.messages, guarded)
        for message in messages:
            if self.fields.lowercase and "content" in message:
                message["content"] = conversation.with_strings(message["content"], str.lower)
        variables = conversation.with_strings(chat.variables, guarded)
        return chat._replace(messages=messages, variables=variables)

    def _marked(self, chat: Conversation) -> Marked:
        data = {
            name: value for name, value in chat.variables.items() if name in ("tools", "documents")
        }
        settings = {name: value for name, value in chat.variables.items() if name not in data}
        has_tools = {**self.variables, **data}.get("tools") is not None
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        renderer = self._renderer(name, settings)
        messages = renderer.adapted(chat.messages)
        whole = renderer.render(messages, data)
        roles = {conversation.SHAREGPT_ROLES.get(role, role) for role in self.train_on}
        roles.update(self.train_on)
        chosen = [
            i for i, turn in enumerate(messages) if turn["role"] in roles and chat.weighted[i]
        ]
        scored = renderer.scored(messages, data, whole, chosen)
        turns = [whole.turn(number) for number in range(len(messages))]
        remarks = list(unrendered(messages, data, turns, whole.text))
        remarks += [f"unused_{name}" for name in chat.unused]
        if has_nulls(messages, data):
            remarks.append("null_arguments")
        if not scored:
            remarks.append("unscored_chats")
        elif not renderer.ends_answers and max(scored)[1] == whole.end_of_turns():
            remarks.append("unended_chats")
        checked_text(whole.text, self.fields.names[-1])
        return Marked(whole.text, scored, remarks)

    def size(self, document: Marked) -> int:
        return 8 * len(document.text)  # small batches, to be encoded while the next is rendered

    def texts(self, document: Marked) -> Iterable[str]:
        return (document.text.replace(LITERAL, ""),)

    def encode(self, documents: list[Marked], encoding: Encoding, counts: Counts) -> Encoded:
        tokens, masks = encode_marked(documents, encoding.tokenizer, counts)
        encoded = Encoded.of(tokens, loss_mask=masks)
        encoded = encoded.with_missing_bos(encoding.bos)
        if encoding.eos is not None:
            del counts["unended_chats"]
        scored = encoded.lasts("loss_mask").clip(0).tolist()
        # A template may put a newline after its EOS.
        lacks_eos = np.array([encoding.eos not in ids[-2:] for ids in tokens])
        return encoded.with_eos(encoding.eos, lacks_eos, scored)
