"""Chats in the form that a model's own template gives them."""

import contextlib
import dataclasses
import datetime
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import optional
from jaxlm_data.io.urls import unsigned
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.text.chat import conversation
from jaxlm_data.text.chat.conversation import Conversation, Dialect
from jaxlm_data.text.encoder import Counts, Encoding, Marked, encode_marked
from jaxlm_data.text.fields import Fields, checked_text
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured, whole_text
from jaxlm_data.text.tasks.base import Encoded, Task
from jaxlm_data.text.tokenizers.base import LITERAL, BaseTokenizer

if TYPE_CHECKING:
    from jaxlm_data.text.chat.renderer import Renderer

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
        shown = unsigned(os.fspath(given))
        raise ValueError(f"--template must be {names}a local file or Jinja text, but is {shown!r}.")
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
    adds_end: bool  # to a last answer that the template leaves open; not if the user chose an EOS
    now: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)

    def __post_init__(self) -> None:
        optional("jinja2", "chat", "A chat template")
        if not self.train_on or isinstance(self.train_on, str):
            raise ValueError(f"--train-on must list some roles, but is {self.train_on!r}.")
        if own := self.variables.keys() & {"messages", "add_generation_prompt"}:
            raise ValueError(f"--template-variable may not set {own.pop()!r}. Leave it out.")
        self._renderer("default", {})  # a template that cannot work is refused at once
        if unread := [name for name in self.variables if name not in self._dialect.keys]:
            raise ValueError(
                f"The chat template does not read the variable {unread[0]!r}. Correct its name, or "
                "leave it out."
            )

    def begun_at(self, time: datetime.datetime) -> Self:
        return dataclasses.replace(self, now=time)

    def identity(self, encoding: Encoding) -> dict[str, object]:
        tokens = dict(encoding.tokenizer.named_tokens)
        end = [encoding.tokenizer.eos_id] if self.adds_end else None
        return {"templates": self.sources, "tokens": tokens, "end": end}

    def assets(self) -> dict[str, bytes]:
        return {"chat_template.jinja": self.sources["default"].encode()}

    @cached_property
    def _renderers(self) -> dict[str, "Renderer"]:
        return {}

    def _renderer(self, name: str, variables: Mapping[str, Any]) -> "Renderer":
        from jaxlm_data.text.chat import renderer as answers
        from jaxlm_data.text.chat import sandbox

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

    @cached_property
    def _dialect(self) -> Dialect:
        from jaxlm_data.text.chat import sandbox

        templates = []
        for source in self.sources.values():
            with contextlib.suppress(sandbox.TemplateFailure):  # it is refused if a chat needs it
                templates.append(sandbox.compiled(source, self.now))
        roles = {role for template in templates for role in template.roles}
        keys = {name for template in templates for name in template.names}
        # An answer must get the role that is scored, even where a template takes another name too.
        roles -= {*conversation.SPEAKERS, *conversation.CALLERS}
        return Dialect(roles, keys, set(self.train_on) - conversation.ROLES)

    def read(self, record: Record) -> Conversation:
        return conversation.read(self.fields, record, self._dialect)

    def _check_roles(self, chat: Conversation) -> None:
        others = {message["role"] for message in chat.messages} - conversation.ROLES
        if others and others.isdisjoint(self.train_on):
            for role in sorted(others):
                if role not in self._dialect.roles:
                    raise Unhonoured(
                        f"the chat template does not know the role {role!r:.40}. Rename it to one "
                        f"of {sorted(conversation.ROLES)}. To leave such turns out, "
                        f"{how_to_ignore(role)}."
                    )

    def parse(self, record: Record) -> Marked | None:
        from jaxlm_data.text.chat.sandbox import TemplateFailure

        chat = self.read(record)
        if not chat.messages:
            return None
        self._check_roles(chat)
        try:
            return self._marked(chat)
        except TemplateFailure as error:
            raise BadRecord(f"the chat template refuses it: {error}.") from error
        except RecursionError as error:
            raise BadRecord("it is nested too deeply.") from error

    def _marked(self, chat: Conversation) -> Marked:
        from jaxlm_data.text.chat import renderer as answers

        settings = conversation.with_strings(chat.variables, self.encoding.guarded)
        data = {name: settings.pop(name) for name in ("tools", "documents") if name in settings}
        has_tools = {**self.variables, **data}.get("tools") is not None
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        renderer = self._renderer(name, settings)
        messages = renderer.adapted(chat.messages)  # first, as it may decode a string of JSON
        if self.fields.lowercase:
            lowered = (conversation.with_strings(turn["content"], str.lower) for turn in messages)
            messages = [m | {"content": text} for m, text in zip(messages, lowered, strict=True)]
        messages = conversation.with_strings(messages, self.encoding.guarded)
        whole = renderer.render(messages, data)
        checked_text(whole.text, self.fields.names[-1])
        remarks = ["unrendered_reasoning"] * answers.check_turns(
            renderer, messages, data, whole, self.fields.ignored
        )
        answers.check_variables(renderer, data, whole.text, self.fields.settled)

        roles = conversation.scored_roles(self.train_on)
        chosen = [
            i for i, turn in enumerate(messages) if turn["role"] in roles and chat.weighted[i]
        ]
        scored = renderer.scored(messages, data, whole, chosen)
        if not scored:
            return Marked(whole.text, scored, [*remarks, "unscored_chats"])
        stop, turns_stop = max(scored)[1], whole.end_of_turns()
        is_last = messages[-1]["role"] == "assistant" and chosen[-1] == len(messages) - 1
        is_open = stop <= turns_stop and not whole.text[stop:turns_stop].strip()
        if renderer.ends_answers or not (self.adds_end and is_last and is_open):
            return Marked(whole.text, scored, remarks)
        text = whole.text
        if not text[stop:].strip():
            text += renderer.end_of_answer("tool_calls" in messages[-1])
        lacks_end = not self.encoding.find_special_name(text[stop:])
        if lacks_end and self.encoding.tokenizer.eos_id is None:
            raise Unhonoured(
                "neither the chat template nor the tokenizer has a token that ends its last "
                "answer, so the model would not learn to stop. Give --eos TOKEN."
            )
        return Marked(text, [*scored, (stop, len(text))], remarks, lacks_end)

    def size(self, document: Marked) -> int:
        return 8 * len(document.text)  # small batches, to be encoded while the next is rendered

    def texts(self, document: Marked) -> Iterable[str]:
        return (document.text.replace(LITERAL, ""),)

    def encode(self, documents: list[Marked], encoding: Encoding, counts: Counts) -> Encoded:
        tokens, masks = encode_marked(documents, encoding, counts)
        encoded = Encoded.of(tokens, loss_mask=masks)
        encoded = encoded.with_missing_bos(encoding.bos)
        if self.adds_end:
            lacks_end = np.array([document.lacks_end for document in documents])
            eos = encoding.tokenizer.eos_id if lacks_end.any() else None
            return encoded.with_eos(eos, lacks_end, 1)
        scored = encoded.lasts("loss_mask").clip(0).tolist()
        # A template may put a newline after its EOS.
        lacks_eos = np.array([encoding.eos not in ids[-2:] for ids in tokens])
        return encoded.with_eos(encoding.eos, lacks_eos, scored)
