"""Preferences: a prompt with a chosen and a rejected answer, as two corpora that stay in step.

Data sets disagree about where the prompt is. It may be a field of its own, the start that both
answers share, both of those at once, or the start of only one answer. It must reach each side
exactly once. Each side is then an ordinary completion or chat, and is encoded by that task.
"""

import dataclasses
import datetime
import os
import re
from collections.abc import Container, Iterable
from typing import Any, Generic, Self

from jaxlm_data.errors import spell
from jaxlm_data.text.chat.turns import as_turns, refuse_messages, role_of
from jaxlm_data.text.encoder import Counts, Encoder
from jaxlm_data.text.fields import Fields, Prompt, field
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured
from jaxlm_data.text.inputs.records import Document
from jaxlm_data.text.tasks.base import WITH_MASK, Encoded, Task

SPLIT_FIELDS = ["prompt", "completion"]  # the fields of the records that `Splitter` makes

Turns = list[Any]  # as the record has them


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Finds a record's prompt and its two answers."""

    fields: Fields  # the answers', after the prompt's if that is named
    prompt: Prompt | None
    is_chat: bool

    def split(self, record: Record) -> list[Record]:
        refuse_messages(self.fields, record, self.prompt, self.is_chat)
        *named, first, second = self.fields.names
        answers = [field(record, first), field(record, second)]
        others = self.fields.lift_neighbours(record) if isinstance(record, dict) else {}
        given: object = None
        if self.prompt:
            given = self.prompt.text(self.fields, record)
        elif named:
            given = others.get("prompt") if named == ["prompt"] else field(record, named[0])
        prompt = given
        if self.is_chat:
            prompt, answers = _split_chats(given, answers, self.fields.ignored)
        elif given is None:
            prompt, answers = _split_texts([self.fields.text(record, n) for n in (first, second)])
        if given is None and not prompt and not any(map(_has_question, answers)):
            raise Unhonoured(
                "there is no prompt, and the answers do not begin with one. Choose "
                f"{spell('field')} from {list(others)[:20]}, as in 'question,{first},{second}'. If "
                "there is none, give the record an empty 'prompt'."
            )
        if self.prompt:  # what it has used must not also become a turn
            others = {
                name: value for name, value in others.items() if name not in self.prompt.names
            }
        return [others | {"prompt": prompt, "completion": answer} for answer in answers]


@dataclasses.dataclass
class PreferenceSide(Task[Document], Generic[Document]):
    """One side of each preference. Both sides are checked, so that both skip the same records."""

    columns = WITH_MASK
    splitter: Splitter
    answer: Task[Document]
    side: int

    def __post_init__(self) -> None:
        self.is_complete = self.answer.is_complete

    def parse(self, record: Record) -> Document | None:
        documents = [self.answer.parse(part) for part in self.splitter.split(record)]
        return None if None in documents else documents[self.side]

    def size(self, document: Document) -> int:
        return self.answer.size(document)

    def texts(self, document: Document) -> Iterable[str]:
        return self.answer.texts(document)

    def encode(self, documents: list[Document], encoder: Encoder, counts: Counts) -> Encoded:
        return self.answer.encode(documents, encoder, counts)

    def assets(self) -> dict[str, bytes]:
        return self.answer.assets()

    def identity(self) -> dict[str, object]:
        return self.answer.identity()

    @property
    def is_dated(self) -> bool:
        return self.answer.is_dated

    def with_date(self, time: datetime.datetime) -> Self:
        return dataclasses.replace(self, answer=self.answer.with_date(time))


def _split_texts(texts: list[str]) -> tuple[str, list[object]]:
    """Returns the prompt and the answers, cut before the space and word where they first differ."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    last_word = re.match(r"\S*\s+", shared[::-1])
    size = len(shared) - (last_word.end() if last_word else 0)
    return shared[:size], [text[size:] for text in texts]


def _split_chats(
    prompt: object, answers: list[object], ignored: Container[str]
) -> tuple[object, list[object]]:
    """The answers may each begin with the whole conversation so far, whether it is given or not."""
    chosen, rejected = (as_turns(answer, "assistant", ignored) for answer in answers)
    if not chosen or not rejected:
        raise BadRecord("a preference needs an answer on both sides.")
    chosen, rejected = _with_question(chosen, rejected), _with_question(rejected, chosen)
    count = 0
    while count + 1 < min(len(chosen), len(rejected)) and chosen[count] == rejected[count]:
        count += 1
    shared, given = chosen[:count], as_turns(prompt or [], "user", ignored)
    is_repeated = shared[: len(given)] == given or _repeats(chosen[:-1], given)
    if not (shared or is_repeated) and str(prompt).strip():
        return prompt, [chosen, rejected]  # a text stays one, so that an error suits it
    return shared if is_repeated else given + shared, [chosen[count:], rejected[count:]]


def _with_question(turns: Turns, other: Turns) -> Turns:
    """ms-swift has the whole conversation on one side, and only its last answer on the other."""
    roles = list(map(role_of, other))
    opens_with_question = next((role for role in roles if role != "system"), "") == "user"
    if _has_question(turns) or not opens_with_question:
        return turns
    return other[: len(roles) - roles[::-1].index("user")] + turns


def _repeats(turns: Turns, prompt: Turns) -> bool:
    """Whether the turns ask what the prompt does, perhaps with more, such as a system turn."""
    texts = [_content(turn) for turn in turns]
    return _has_question(turns) and all(
        any(_content(turn).strip() in text for text in texts) for turn in prompt
    )


def _has_question(turns: object) -> bool:
    return isinstance(turns, list) and "user" in map(role_of, turns)


def _content(turn: object) -> str:
    return str(turn.get("content") or turn.get("value")) if isinstance(turn, dict) else ""
