"""Fine-tuning without a template: a document is a list of passages, of which some are scored.

Each passage is encoded on its own, as a prompt is at inference, so that no token straddles the edge
of what is scored. But a tokenizer such as SentencePiece would put a space before each passage, so
it gets the whole document at once, and the mask is found from the passages' spans.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import spell
from jaxlm_data.text.chat import conversation, turns
from jaxlm_data.text.encoder import Counts, Encoder, ScoredText, encode_scored, utf8_size
from jaxlm_data.text.fields import Fields, Prompt, check_context, is_within
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured
from jaxlm_data.text.tasks.base import (
    WITH_MASK,
    Encoded,
    Task,
    document_lengths,
    join_ids,
    lengths_of,
)
from jaxlm_data.text.tokenizers.base import Unencodable


class Passage(NamedTuple):
    text: str
    scored: bool
    is_markup: bool = False  # a role's start or end, in which a special token's name is that token


@dataclasses.dataclass(frozen=True)
class _PassageTask(Task[list[Passage]]):
    columns = WITH_MASK
    fields: Fields

    def size(self, document: list[Passage]) -> int:
        return sum(len(passage.text) + 16 for passage in document)

    def texts(self, document: list[Passage]) -> Iterable[str]:
        return (passage.text for passage in document)

    def encode(self, documents: list[list[Passage]], encoder: Encoder, counts: Counts) -> Encoded:
        encoded = _encode_passages(documents, encoder, counts)
        lacks_eos = self.lacks_eos(documents, encoded, encoder)
        scored = [passages[-1].scored for passages in documents]
        return encoded.with_eos(encoder.eos, lacks_eos, scored)

    def lacks_eos(
        self, documents: list[list[Passage]], encoded: Encoded, encoder: Encoder
    ) -> np.ndarray | bool:
        return encoded.lasts() != encoder.eos if encoder.may_give_specials else True


def _encode_passages(documents: list[list[Passage]], encoder: Encoder, counts: Counts) -> Encoded:
    encode = _encode_whole if encoder.tokenizer.prepends_space else _encode_apart
    return encode(documents, encoder, counts).with_missing_bos(encoder.bos)


def _encode_apart(documents: list[list[Passage]], encoder: Encoder, counts: Counts) -> Encoded:
    passages = [passage for document in documents for passage in document]
    data = [passage.text for passage in passages if not passage.is_markup]
    encoded_data = iter(encoder.encode_data(data, counts))
    markup = [passage.text for passage in passages if passage.is_markup]
    counts["text_bytes"] += utf8_size(markup)
    known = {text: encoder.tokenizer.encode_template(text) for text in set(markup)}
    encoded = [known[p.text] if p.is_markup else next(encoded_data) for p in passages]
    sizes = lengths_of(encoded)
    mask = np.repeat(np.array([passage.scored for passage in passages], np.int32), sizes)
    columns = {"tokens": join_ids(encoded), "loss_mask": mask}
    return Encoded(columns, document_lengths(documents, sizes))


def _encode_whole(documents: list[list[Passage]], encoder: Encoder, counts: Counts) -> Encoded:
    wholes = []
    for passages in documents:
        try:
            texts = [
                passage.text if passage.is_markup else encoder.escape(passage.text)
                for passage in passages
            ]
        except BadRecord as error:
            raise Unencodable(str(error)) from error
        spans = itertools.pairwise([0, *itertools.accumulate(map(len, texts))])
        scored = [span for span, passage in zip(spans, passages, strict=True) if passage.scored]
        wholes.append(ScoredText("".join(texts), scored))
    tokens, masks = encode_scored(wholes, encoder, counts)
    return Encoded.of(tokens, loss_mask=masks)


def _move_spaces(prompt: str, answer: str) -> tuple[str, str]:
    """A word's token holds the space before it, so a prompt's last spaces go with its answer."""
    bare = prompt.rstrip(" ")
    return bare, prompt[len(bare) :] + answer


@dataclasses.dataclass(frozen=True)
class Completion(_PassageTask):
    """The loss counts on the completion, and not on its prompt."""

    prompt: Prompt | None

    def parse(self, record: Record) -> list[Passage] | None:
        turns.refuse_messages(self.fields, record, self.prompt)
        first, second = self.fields.names
        if self.prompt:
            prompt = self.prompt.text(self.fields, record)
        else:
            prompt = self.fields.text(record, first)
        answer = self.fields.text(record, second)
        check_context(self.fields, record, prompt)
        prompt, answer = _move_spaces(prompt, answer)
        return [Passage(prompt, False), Passage(answer, True)] if prompt or answer else None


@dataclasses.dataclass(frozen=True)
class RoleChat(_PassageTask):
    """The loss counts on what the `train_on` roles say, and on the end string of their turns."""

    roles: Mapping[str, Sequence[str]]
    purpose: conversation.Purpose

    def __post_init__(self) -> None:
        if not self.roles or any(isinstance(v, str) or len(v) != 2 for v in self.roles.values()):
            raise ValueError(
                f"Chat needs a start and an end string for each role: give {spell('roles')}."
            )
        if not set(self.purpose.train_on) <= self.roles.keys():
            raise ValueError(
                f"{spell('train_on')} is {list(self.purpose.train_on)}, but the roles are "
                f"{list(self.roles)}."
            )

    def read(self, record: Record) -> conversation.Conversation:
        dialect = conversation.Dialect(self.roles)
        return conversation.read(self.fields, record, dialect, self.purpose)

    def parse(self, record: Record) -> list[Passage] | None:
        return self._passages(self.read(record)) or None

    def _passages(self, chat: conversation.Conversation) -> list[Passage]:
        for name in ("tools", "documents"):
            is_given = name in chat.variables and name not in self.fields.named
            if is_given and not is_within(chat.variables[name], chat.messages):
                raise _cannot_render(name)
        passages = []
        for message, may_score in zip(chat.messages, chat.may_score, strict=True):
            role = message["role"]
            if role not in self.roles:
                raise Unhonoured(
                    f"the role {role!r:.40} has no start and end. Give them with {spell('roles')}."
                )
            if len(message) > 2 and (keys := list(filter(message.get, turns.BEYOND_TEXT))):
                raise _cannot_render(keys[0])
            start, end = self.roles[role]
            scored = may_score and (role in self.purpose.train_on or bool(self.purpose.extent))
            content = self.fields.clean(conversation.content_as_text(message), "content")
            start, content = _move_spaces(start, content)
            passages += [
                Passage(start, scored and self.purpose.extent == "all", is_markup=True),
                Passage(content, scored),
                Passage(end, scored, is_markup=True),
            ]
        return passages

    def lacks_eos(
        self, documents: list[list[Passage]], encoded: Encoded, encoder: Encoder
    ) -> np.ndarray:
        ends = {end for _, end in self.roles.values()}
        has_eos = {end: encoder.eos in encoder.tokenizer.encode_template(end) for end in ends}
        return np.array([not has_eos[passages[-1].text] for passages in documents])


class RolePrompt(RoleChat):
    """A chat up to where the model is to go on, which is where `RoleChat` would begin to score."""

    columns = ("tokens",)
    is_prompt = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._header is None:
            raise ValueError(
                f"A prompt ends with the assistant's start. Add it to {spell('roles')}."
            )

    @property
    def _header(self) -> str | None:
        names = ["assistant", *filter(turns.is_answer, turns.SPEAKERS)]
        return next((self.roles[name][0].rstrip(" ") for name in names if name in self.roles), None)

    def parse(self, record: Record) -> list[Passage] | None:
        chat = self.read(record)
        if not (passages := self._passages(chat)):
            return None
        if chat.is_open:
            return passages[:-1]
        return [*passages, Passage(self._header or "", False, is_markup=True)]

    def encode(self, documents: list[list[Passage]], encoder: Encoder, counts: Counts) -> Encoded:
        columns, lengths = _encode_passages(documents, encoder, counts)
        return Encoded({"tokens": columns["tokens"]}, lengths)


def _cannot_render(name: str) -> Unhonoured:
    remedy = "" if name == "tool_calls" else f" To do without, {how_to_ignore(name)}."
    return Unhonoured(
        f"it has {name!r}, which {spell('roles')} cannot render. Use a {spell('template')} in its "
        f"place.{remedy}"
    )
