"""Chats as a model's own template writes them: with the loss on the answers, or as prompts.

`chat.conversation` brings a record to one form, and `chat.renderer` renders it and finds the
answers. What is left for the task is to choose the template, to keep the data from forging special
tokens, and to see that a last answer ends, or the model would never learn to stop.

This module needs Jinja, which is optional, so it is imported only when a template is used.
"""

import contextlib
import dataclasses
import datetime
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import spell
from jaxlm_data.lazy import PicklesWithoutCache, cached_property
from jaxlm_data.text.chat import conversation, turns
from jaxlm_data.text.chat.conversation import Conversation, Dialect, Purpose
from jaxlm_data.text.chat.renderer import Renderer, check_turns, check_variables
from jaxlm_data.text.chat.sandbox import Rendering, TemplateFailure, compile_template
from jaxlm_data.text.chat.turns import Message
from jaxlm_data.text.encoder import Counts, Encoder, ScoredText, Span, encode_scored
from jaxlm_data.text.fields import Fields, check_text
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured
from jaxlm_data.text.tasks.base import WITH_MASK, Encoded, Task
from jaxlm_data.text.tokenizers.base import LITERAL

_MOST_RENDERERS = 256  # one for each set of variables that records bring


@dataclasses.dataclass(frozen=True)
class TemplateChat(Task[ScoredText], PicklesWithoutCache):
    """The loss counts on the turns that `train_on` chooses, without headers unless it is 'all'."""

    columns = WITH_MASK
    is_complete = True

    fields: Fields
    encoder: Encoder
    sources: Mapping[str, str]  # of the "default" template, and of any "tool_use"
    variables: Mapping[str, Any]
    purpose: Purpose
    adds_end: bool  # to a last answer that the template leaves open; not if the user chose an EOS
    now: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)

    def __post_init__(self) -> None:
        if own := self.variables.keys() & {"messages", "add_generation_prompt"}:
            raise ValueError(
                f"{spell('template_variables')} may not set {own.pop()!r}. Leave it out. To end "
                f"each chat with the assistant's header, use {spell('task', 'prompt')}."
            )
        self._get_renderer("default", {})  # a template that cannot work is refused at once
        if unread := [name for name in self.variables if name not in self._dialect.keys]:
            raise ValueError(
                f"The chat template does not read the variable {unread[0]!r}. Correct its name, or "
                "leave it out."
            )

    @property
    def is_dated(self) -> bool:
        return any("strftime_now" in source for source in self.sources.values())

    def with_date(self, time: datetime.datetime) -> Self:
        return dataclasses.replace(self, now=time)

    def identity(self) -> dict[str, object]:
        tokenizer = self.encoder.tokenizer
        end = [tokenizer.eos_id] if self.adds_end else None
        return {"template": self.sources, "named_tokens": tokenizer.named_tokens, "end": end}

    def assets(self) -> dict[str, bytes]:
        return {"chat_template.jinja": self.sources["default"].encode()}

    @cached_property
    def _renderers(self) -> dict[str, Renderer]:
        return {}

    def _get_renderer(self, name: str, variables: Mapping[str, Any]) -> Renderer:
        key = json.dumps([name, variables])
        if key not in self._renderers:
            if len(self._renderers) >= _MOST_RENDERERS:
                self._renderers.clear()
            tokenizer = self.encoder.tokenizer
            tools: list[object] | None = [] if name == "tool_use" else None
            given = {
                "tools": tools,
                "documents": None,
                **tokenizer.named_tokens,
                **self.variables,
                **variables,
            }
            try:
                template = compile_template(self.sources[name], self.now)
                self._renderers[key] = Renderer(template, given, tokenizer)
            except TemplateFailure as error:
                raise BadRecord(
                    f"The chat template cannot be used for one question and its answer: {error}. "
                    f"Give another with {spell('template')}, any variable that it lacks with "
                    f"{spell('template_variables')}, or each role's strings with {spell('roles')}."
                ) from error
        return self._renderers[key]

    @cached_property
    def _dialect(self) -> Dialect:
        templates = []
        for source in self.sources.values():
            with contextlib.suppress(TemplateFailure):  # it is refused if a chat needs it
                templates.append(compile_template(source, self.now))
        roles = {role for template in templates for role in template.roles}
        keys = {name for template in templates for name in template.names}
        # An answer must get the role that is scored, even where a template takes another name too.
        roles -= {*turns.SPEAKERS, *turns.CALLERS}
        return Dialect(roles, keys, set(self.purpose.train_on) - turns.ROLES)

    def read(self, record: Record) -> Conversation:
        return conversation.read(self.fields, record, self._dialect, self.purpose)

    def _check_roles(self, chat: Conversation) -> None:
        others = {message["role"] for message in chat.messages} - turns.ROLES
        if others and others.isdisjoint(self.purpose.train_on):
            for role in sorted(others):
                if role not in self._dialect.roles:
                    raise Unhonoured(
                        f"the chat template does not know the role {role!r:.40}. Rename it to one "
                        f"of {sorted(turns.ROLES)}. To leave such turns out, "
                        f"{how_to_ignore(role)}."
                    )

    def parse(self, record: Record) -> ScoredText | None:
        chat = self.read(record)
        if not chat.messages:
            return None
        self._check_roles(chat)
        try:
            return self._render(chat)
        except TemplateFailure as error:
            raise BadRecord(f"the chat template refuses it: {error}.") from error
        except RecursionError as error:
            raise BadRecord("it is nested too deeply.") from error

    def _render(self, chat: Conversation) -> ScoredText:
        settings = conversation.map_strings(chat.variables, self.encoder.escape)
        data = {name: settings.pop(name) for name in ("tools", "documents") if name in settings}
        has_tools = {**self.variables, **data}.get("tools") is not None
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        renderer = self._get_renderer(name, settings)
        messages = renderer.adapt(chat.messages)  # first, as it may decode a string of JSON
        if self.fields.lowercase:
            lowered = (conversation.map_strings(turn["content"], str.lower) for turn in messages)
            messages = [m | {"content": text} for m, text in zip(messages, lowered, strict=True)]
        messages = conversation.map_strings(messages, self.encoder.escape)
        prompting = self.is_prompt and not chat.is_open
        whole = renderer.render(messages, data, prompting)
        check_text(whole.text, self.fields.names[-1])
        counted = ["unrendered_reasoning"] * check_turns(
            renderer, messages, data, whole, self.fields.ignored, prompting
        )
        check_variables(renderer, data, whole.text, self.fields.named)
        if self.is_prompt:
            text = renderer.render_open(messages, data) if chat.is_open else whole.text
            return ScoredText(text, [], counted)

        chosen = self._choose(messages, chat.may_score)
        scored = renderer.find_scored(messages, data, whole, chosen)
        document = ScoredText(whole.text, scored, counted)
        is_last = messages[-1]["role"] == "assistant" and chosen[-1:] == [len(messages) - 1]
        if scored and self.adds_end and is_last and not renderer.ends_answers:
            has_calls = "tool_calls" in messages[-1]
            document = self._end_last_answer(document, renderer, whole, has_calls)
        if self.purpose.extent == "all":
            document = document._replace(scored=[*document.scored, *_unflagged(chat, whole)])
        if not document.scored:
            return document._replace(counted=[*counted, "unscored_chats"])
        return document

    def _choose(self, messages: list[Message], may_score: list[bool]) -> list[int]:
        """Returns the turns whose scored part must be found."""
        roles = turns.scored_roles(self.purpose.train_on or ["assistant"])
        # Of a whole chat only the last answer is looked for, since it may lack its end.
        first = len(messages) - 1 if self.purpose.extent == "all" else 0
        numbers = range(first, len(messages))
        return [i for i in numbers if messages[i]["role"] in roles and may_score[i]]

    def _end_last_answer(
        self, document: ScoredText, renderer: Renderer, whole: Rendering, has_calls: bool
    ) -> ScoredText:
        """Adds and scores the token that would end the answer if the chat went on."""
        stop, turns_stop = max(document.scored)[1], whole.end_of_turns()
        if stop > turns_stop or whole.text[stop:turns_stop].strip():  # something follows already
            return document
        text = whole.text
        if not text[stop:].strip():
            text += renderer.end_of_answer(has_calls)
        lacks_end = not self.encoder.find_special_name(text[stop:])
        if lacks_end and self.encoder.tokenizer.eos_id is None:
            raise Unhonoured(
                "neither the chat template nor the tokenizer has a token that ends its last "
                f"answer, so the model would not learn to stop. Give {spell('eos', 'TOKEN')}."
            )
        return ScoredText(text, [*document.scored, (stop, len(text))], document.counted, lacks_end)

    def size(self, document: ScoredText) -> int:
        return 8 * len(document.text)  # small batches, to be encoded while the next is rendered

    def texts(self, document: ScoredText) -> Iterable[str]:
        return (document.text.replace(LITERAL, ""),)

    def encode(self, documents: list[ScoredText], encoder: Encoder, counts: Counts) -> Encoded:
        tokens, masks = encode_scored(documents, encoder, counts)
        encoded = Encoded.of(tokens, loss_mask=masks)
        encoded = encoded.with_missing_bos(encoder.bos)
        if self.adds_end:
            lacks_end = np.array([document.lacks_end for document in documents])
            eos = encoder.tokenizer.eos_id if lacks_end.any() else None
            return encoded.with_eos(eos, lacks_end, 1)
        scored = encoded.lasts("loss_mask").clip(0).tolist()
        # A template may put a newline after its EOS.
        lacks_eos = np.array([encoder.eos not in ids[-2:] for ids in tokens])
        return encoded.with_eos(encoder.eos, lacks_eos, scored)


class TemplatePrompt(TemplateChat):
    """A chat up to where the model is to go on, as the template writes it for inference."""

    columns = ("tokens",)
    is_prompt = True

    def encode(self, documents: list[ScoredText], encoder: Encoder, counts: Counts) -> Encoded:
        tokens = encoder.encode_escaped([document.text for document in documents], counts)
        return Encoded.of(tokens).with_missing_bos(encoder.bos)


def _unflagged(chat: Conversation, whole: Rendering) -> list[Span]:
    """Returns all of a text but the turns that are flagged as not to be learned."""
    flagged = [number for number, may_score in enumerate(chat.may_score) if not may_score]
    if unplaced := [number for number in flagged if number not in whole.turns]:
        raise Unhonoured(
            f"turn {unplaced[0] + 1} is flagged as not to be learned, but the chat template gives "
            f"it no place of its own. Remove its flag, or give {spell('train_on')} some roles."
        )
    edges = [0, *(edge for number in flagged for edge in whole.turns[number]), len(whole.text)]
    return [span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1]]
