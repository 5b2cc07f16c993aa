"""Fine-tuning without a template: a document is some parts, of which some are scored."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.text.chat import conversation
from jaxlm_data.text.encoder import Counts, Encoding, Marked, encode_marked, utf8_size
from jaxlm_data.text.fields import Fields, Prompt, check_context, is_within
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured
from jaxlm_data.text.tasks.base import Encoded, Task, document_lengths, joined, lengths_of
from jaxlm_data.text.tokenizers.base import Unencodable


class Part(NamedTuple):
    text: str
    scored: bool
    template: bool = False  # ours, not the data's: it may name special tokens


@dataclasses.dataclass(frozen=True)
class InParts(Task[list[Part]]):
    """Each part is encoded on its own, as a prompt is at inference, so its bounds are exact.

    But a tokenizer that puts a space before each text gets the whole document at once.
    """

    columns = ("tokens", "loss_mask")
    fields: Fields

    def size(self, document: list[Part]) -> int:
        return sum(len(part.text) + 16 for part in document)

    def texts(self, document: list[Part]) -> Iterable[str]:
        return (part.text for part in document)

    def encode(self, documents: list[list[Part]], encoding: Encoding, counts: Counts) -> Encoded:
        encode = _encode_whole if encoding.tokenizer.prepends_space else _encode_parts
        encoded = encode(documents, encoding, counts)
        encoded = encoded.with_missing_bos(encoding.bos)
        lacks_eos = self.lacks_eos(documents, encoded, encoding)
        return encoded.with_eos(encoding.eos, lacks_eos, [parts[-1].scored for parts in documents])

    def lacks_eos(
        self, documents: list[list[Part]], encoded: Encoded, encoding: Encoding
    ) -> np.ndarray | bool:
        return encoded.lasts() != encoding.eos if encoding.gives_specials else True

    def identity(self, encoding: Encoding) -> dict[str, object]:
        return {"whole": True} if encoding.tokenizer.prepends_space else {}


def _encode_parts(documents: list[list[Part]], encoding: Encoding, counts: Counts) -> Encoded:
    parts = [part for document in documents for part in document]
    texts = iter(encoding.data([part.text for part in parts if not part.template], counts))
    templates = [part.text for part in parts if part.template]
    counts["text_bytes"] += utf8_size(templates)
    known = {text: encoding.tokenizer.encode_template(text) for text in set(templates)}
    encoded = [known[part.text] if part.template else next(texts) for part in parts]
    sizes = lengths_of(encoded)
    mask = np.repeat(np.array([part.scored for part in parts], np.int32), sizes)
    columns = {"tokens": joined(encoded), "loss_mask": mask}
    return Encoded(columns, document_lengths(documents, sizes))


def _encode_whole(documents: list[list[Part]], encoding: Encoding, counts: Counts) -> Encoded:
    marked = []
    for parts in documents:
        try:
            texts = [part.text if part.template else encoding.guarded(part.text) for part in parts]
        except BadRecord as error:
            raise Unencodable(str(error)) from error
        spans = itertools.pairwise([0, *itertools.accumulate(map(len, texts))])
        scored = [span for span, part in zip(spans, parts, strict=True) if part.scored]
        marked.append(Marked("".join(texts), scored))
    tokens, masks = encode_marked(marked, encoding, counts)
    return Encoded.of(tokens, loss_mask=masks)


def _move_spaces(prompt: str, answer: str) -> tuple[str, str]:
    """A word's token holds the space before it, so a prompt's last spaces go with its answer."""
    bare = prompt.rstrip(" ")
    return bare, prompt[len(bare) :] + answer


@dataclasses.dataclass(frozen=True)
class Completion(InParts):
    """The loss counts on the completion, and not on its prompt."""

    prompt: Prompt | None

    def parse(self, record: Record) -> list[Part] | None:
        first, second = self.fields.names
        if self.prompt:
            prompt = self.prompt.text(self.fields, record)
        else:
            prompt = self.fields.text(record, first)
        answer = self.fields.text(record, second)
        check_context(self.fields, record, prompt)
        prompt, answer = _move_spaces(prompt, answer)
        return [Part(prompt, False), Part(answer, True)] if prompt or answer else None


@dataclasses.dataclass(frozen=True)
class RoleChat(InParts):
    """The loss counts on what the `train_on` roles say, and on the end string of their turns."""

    roles: Mapping[str, Sequence[str]]
    train_on: Sequence[str]

    def __post_init__(self) -> None:
        if not self.roles or any(isinstance(v, str) or len(v) != 2 for v in self.roles.values()):
            raise ValueError("Chat needs a start and an end string for each role: give --role.")
        if not self.train_on or not set(self.train_on) <= self.roles.keys():
            raise ValueError(
                f"--train-on is {list(self.train_on)}, but the roles are {list(self.roles)}."
            )

    def read(self, record: Record) -> conversation.Conversation:
        return conversation.read(self.fields, record, conversation.Dialect(self.roles))

    def parse(self, record: Record) -> list[Part] | None:
        chat = self.read(record)
        for name in ("tools", "documents"):
            if name in chat.variables and name not in self.fields.settled:
                _refuse_unless(is_within(chat.variables[name], chat.messages), name)
        parts = []
        for message, is_weighted in zip(chat.messages, chat.weighted, strict=True):
            role = message["role"]
            if role not in self.roles:
                raise Unhonoured(
                    f"the role {role!r:.40} has no start and end. Give them with --role."
                )
            if len(message) > 2:
                for key in conversation.BEYOND_TEXT:
                    _refuse_unless(not message.get(key), key)
            start, end = self.roles[role]
            scored = is_weighted and role in self.train_on
            content = self.fields.clean(conversation.content_as_text(message), "content")
            start, content = _move_spaces(start, content)
            parts += [Part(start, False, True), Part(content, scored), Part(end, scored, True)]
        return parts or None

    def lacks_eos(
        self, documents: list[list[Part]], encoded: Encoded, encoding: Encoding
    ) -> np.ndarray:
        ends = {end for _, end in self.roles.values()}
        has_eos = {end: encoding.eos in encoding.tokenizer.encode_template(end) for end in ends}
        return np.array([not has_eos[parts[-1].text] for parts in documents])


def _refuse_unless(is_fine: bool, name: str) -> None:
    if not is_fine:
        remedy = "" if name == "tool_calls" else f" To do without, {how_to_ignore(name)}."
        raise Unhonoured(
            f"it has {name!r}, which --role cannot render. Use a --template in its place.{remedy}"
        )
