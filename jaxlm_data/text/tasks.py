"""What each task makes of a record: first a document, then its tokens and other columns."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import as_int32
from jaxlm_data.text import tagging
from jaxlm_data.text.base import BaseTokenizer, Ids, RawIds, Unencodable
from jaxlm_data.text.fields import Fields, field
from jaxlm_data.text.inputs import BadRecord, Record
from jaxlm_data.text.records import Document

Encoded = tuple[dict[str, Ids], Ints]  # the columns, and each document's length


class Task(Generic[Document]):
    """Makes one corpus. It is sent to the workers, so it must pickle."""

    columns: ClassVar[tuple[str, ...]] = ("tokens",)

    def parse(self, record: Record) -> Document | None:
        """Returns a document, or None for an empty one, or raises `BadRecord`."""
        raise NotImplementedError

    def size(self, document: Document) -> int:
        """Returns about how many characters a document adds to a batch."""
        raise NotImplementedError

    def texts(self, document: Document) -> Iterable[str]:
        """Returns the text that a vocabulary must cover."""
        return ()

    def encode(
        self, documents: list[Document], tokenizer: BaseTokenizer, eos: int | None
    ) -> Encoded:
        raise NotImplementedError

    def assets(self) -> dict[str, bytes]:
        """Returns the files to keep beside the corpus."""
        return {}


@dataclasses.dataclass(frozen=True)
class Text(Task[str]):
    """One text a record."""

    fields: Fields

    def parse(self, record: Record) -> str | None:
        if isinstance(record, str):
            text = self.fields.clean(record, "text")
        else:
            text = self.fields.text(record, self.fields.names[0])
        return None if not text or text.isspace() else text

    def size(self, document: str) -> int:
        return len(document)

    def texts(self, document: str) -> Iterable[str]:
        return (document,)

    def encode(self, documents: list[str], tokenizer: BaseTokenizer, eos: int | None) -> Encoded:
        encoded = tokenizer.encode_many(documents)
        tokens, lengths = _joined(encoded), _lengths(encoded)
        if eos is None:
            return {"tokens": tokens}, lengths
        return {"tokens": np.insert(tokens, np.cumsum(lengths), eos)}, lengths + 1


@dataclasses.dataclass(frozen=True)
class PairSide(Text):
    """One side of each pair. Both sides are checked, so that both skip the same records."""

    side: int  # 0 for the input, 1 for the target
    turn_end: str | None
    lowercase: bool  # here, not in `fields`, so that `turn_end` is found in its own case

    def parse(self, record: Record) -> str:
        if isinstance(record, str):
            pair = record.rstrip("\t").split("\t")
            if len(pair) != 2:
                raise BadRecord(f"a pair needs exactly one tab, but this line has {len(pair) - 1}.")
        else:
            pair = [self.fields.text(record, name) for name in self.fields.names]
        if self.turn_end:
            turns = [turn.strip() for turn in pair[0].split(self.turn_end) if turn.strip()]
            pair[0] = turns[-1] if turns else ""
        if not all(text.strip() for text in pair):
            raise BadRecord("a pair needs text on both sides.")
        return pair[self.side].lower() if self.lowercase else pair[self.side]


class Part(NamedTuple):
    text: str
    value: int  # its loss mask, or a word's label
    template: bool = False  # ours, not the data's: it may name special tokens


@dataclasses.dataclass(frozen=True)
class InParts(Task[list[Part]]):
    """A document is a list of parts, each encoded on its own so that its bounds are exact."""

    columns: ClassVar[tuple[str, ...]] = ("tokens", "loss_mask")
    fields: Fields

    def size(self, document: list[Part]) -> int:
        return sum(len(part.text) + 16 for part in document)

    def texts(self, document: list[Part]) -> Iterable[str]:
        return (part.text for part in document)

    def encode(
        self, documents: list[list[Part]], tokenizer: BaseTokenizer, eos: int | None
    ) -> Encoded:
        parts = [part for document in documents for part in document]
        texts = iter(tokenizer.encode_many([part.text for part in parts if not part.template]))
        templates = {part.text for part in parts if part.template}
        known = {text: tokenizer.encode_template(text) for text in templates}
        encoded = [known[part.text] if part.template else next(texts) for part in parts]
        mask = np.repeat(np.array([part.value for part in parts], np.int32), _lengths(encoded))
        tokens, ends = _joined(encoded), _document_ends(documents, encoded)
        lengths = np.diff(ends, prepend=0)
        if eos is None:
            return {"tokens": tokens, "loss_mask": mask}, lengths
        mask = np.insert(mask, ends, [document[-1].value for document in documents])
        return {"tokens": np.insert(tokens, ends, eos), "loss_mask": mask}, lengths + 1


class Completion(InParts):
    """The loss counts on the completion, and not on its prompt."""

    def parse(self, record: Record) -> list[Part]:
        prompt, completion = (self.fields.text(record, name) for name in self.fields.names)
        return [Part(prompt, 0), Part(completion, 1)]


@dataclasses.dataclass(frozen=True)
class Chat(InParts):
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

    def parse(self, record: Record) -> list[Part] | None:
        messages = field(record, self.fields.names[0])
        if not isinstance(messages, list):
            raise BadRecord(f"{self.fields.names[0]!r} must be a list, but is {messages!r:.40}.")
        parts = []
        for message in messages:
            role = field(message, "role")
            if not isinstance(role, str) or role not in self.roles:
                raise BadRecord(
                    f"the role {role!r:.40} has no start and end. Give them with --role."
                )
            start, end = self.roles[role]
            mask = 1 if role in self.train_on else 0
            parts.append(Part(start, 0, template=True))
            parts.append(Part(self.fields.text(message, "content"), mask))
            parts.append(Part(end, mask, template=True))
        return parts or None


def tagged_words(fields: Fields, record: Record) -> tuple[list[str], list[tagging.Span]]:
    words_name, spans_name = fields.names
    given = field(record, words_name)
    if not isinstance(given, list):
        raise BadRecord(f"{words_name!r} must be a list of words, but is {given!r:.40}.")
    words = [fields.clean(word, words_name) for word in given]
    if not all(word.strip() for word in words):
        raise BadRecord("a word is blank, so it has no piece to label.")
    return words, tagging.checked_spans(field(record, spans_name), len(words))


@dataclasses.dataclass(frozen=True)
class Tags(InParts):
    """A word's first piece has its label. The others have label 0, and no loss."""

    columns = ("tokens", "labels", "loss_mask")
    label_ids: Mapping[str, int]

    def parse(self, record: Record) -> list[Part] | None:
        words, spans = tagged_words(self.fields, record)
        labels = tagging.word_labels(spans, len(words), self.label_ids)
        return list(map(Part, words, labels)) or None

    def texts(self, document: list[Part]) -> Iterable[str]:
        return (f"{word.text} " for word in document)

    def encode(
        self, documents: list[list[Part]], tokenizer: BaseTokenizer, eos: int | None
    ) -> Encoded:
        words = [word for document in documents for word in document]
        encoded = tokenizer.encode_many([tokenizer.word_format.format(w.text) for w in words])
        sizes = _lengths(encoded)
        if not sizes.all():
            raise Unencodable("a word has no pieces, so its label would be lost. Remove it.")
        tokens, ends = _joined(encoded), _document_ends(documents, encoded)
        labels, lengths = np.zeros_like(tokens), np.diff(ends, prepend=0)
        labels[np.cumsum(sizes) - sizes] = [word.value for word in words]
        if eos is not None:
            tokens, labels = np.insert(tokens, ends, eos), np.insert(labels, ends, 0)
            lengths += 1
        return {"tokens": tokens, "labels": labels, "loss_mask": np.sign(labels)}, lengths

    def assets(self) -> dict[str, bytes]:
        return {"labels.json": json.dumps(self.label_ids, indent=1).encode()}


class Function(Task[Ids]):
    """The user's function makes each document's tokens and loss mask, EOS and all."""

    columns = ("tokens", "loss_mask")

    def __init__(self, function: Callable[..., Any], tokenizer: BaseTokenizer) -> None:
        self.function, self.vocab_size = function, tokenizer.vocab_size or 2**31
        self.tokenizer, self.parameter = tokenizer, _tokenizer_parameter(function)

    def _call(self, record: Record) -> Any:
        if self.parameter is None:
            return self.function(record)
        if self.parameter == "tokenizer":
            return self.function(record, tokenizer=self.tokenizer)
        return self.function(record, self.tokenizer)

    def parse(self, record: Record) -> Ids | None:
        try:
            made = self._call(record)
            if made is None:
                return None
            pair = (made["tokens"], made["loss_mask"]) if isinstance(made, Mapping) else made
            tokens, mask = (as_int32("its result", values) for values in pair)
        except Exception as error:
            raise BadRecord(f"the function failed: {error!r:.200}.") from error
        if tokens.ndim != 1 or mask.shape != tokens.shape or (mask >> 1).any():
            raise BadRecord("the function must give flat tokens, and a 0 or 1 for each.")
        if ((tokens < 0) | (tokens >= self.vocab_size)).any():
            raise BadRecord("the function gave an id outside the tokenizer's vocabulary.")
        return np.stack([tokens, mask], 1) if len(tokens) else None

    def size(self, document: Ids) -> int:
        return len(document)

    def encode(self, documents: list[Ids], tokenizer: BaseTokenizer, eos: int | None) -> Encoded:
        tokens, mask = np.concatenate(documents).T
        return {"tokens": tokens, "loss_mask": mask}, _lengths(documents)


def _tokenizer_parameter(function: Callable[..., Any]) -> str | None:
    """Returns "tokenizer" if the function asks for it by that name, "second" if by place, or None.

    A parameter that has a value already is the function's own, unless it is `tokenizer=None`.
    """
    parameters = list(inspect.signature(function).parameters.values())
    others = parameters[1:]
    for each in others:
        by_name = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        if each.name == "tokenizer" and by_name:
            return each.name if each.default is None or each.default is each.empty else None
    if not others or others[0].default is not others[0].empty:
        return None
    first = parameters[0]
    is_wrapper = first.kind is first.VAR_POSITIONAL  # as in (*args, **kwargs)
    by_place = others[0].kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
    return "second" if by_place or is_wrapper else None


def _joined(arrays: Sequence[RawIds]) -> Ids:
    return np.concatenate(arrays, dtype=np.int32, casting="unsafe")


def _lengths(arrays: Sequence[RawIds]) -> Ints:
    return np.fromiter(map(len, arrays), np.int64, len(arrays))


def _document_ends(documents: list[list[Part]], encoded_parts: Sequence[RawIds]) -> Ints:
    last_parts = np.cumsum([len(document) for document in documents]) - 1
    return np.cumsum(_lengths(encoded_parts))[last_parts]
