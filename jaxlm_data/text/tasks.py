"""What each task makes of a record: first a document of parts, then its tokens and columns."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data.compiled import Ints
from jaxlm_data.storage.corpus import as_int32
from jaxlm_data.text import inputs, tagging
from jaxlm_data.text.inputs import BadRecord
from jaxlm_data.text.tokenizers import Base, Ids, Unencodable

FIELDS = {
    "text": ("text",),
    "pairs": ("input", "target"),
    "completion": ("prompt", "completion"),
    "chat": ("messages",),
    "tags": ("words", "spans"),
}
Encoded = tuple[dict[str, Ids], Ints]  # the columns, and each document's length


class Part(NamedTuple):
    text: str
    value: int  # its loss mask, or a word's label
    template: bool = False  # ours, not the data's: it may name special tokens


class Task:
    """Plain text, one document a record."""

    columns: tuple[str, ...] = ()

    def __init__(self, fields: Sequence[str], lowercase: bool) -> None:
        self.fields, self.lowercase = fields, lowercase

    def parse(self, record: Any) -> Any:
        """Returns a document, or None for an empty one, or raises `BadRecord`."""
        text = self._clean("text", record) if isinstance(record, str) else self._text(record, 0)
        return None if not text or text.isspace() else text

    def texts(self, document: Any) -> Iterator[str]:
        yield document

    def size(self, document: Any) -> int:
        return len(document)

    def encode(self, tokenizer: Base, documents: list[Any], eos: int | None) -> Encoded:
        encoded = tokenizer.encode_many(documents)
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        if eos is not None:
            ends = itertools.repeat(np.array([eos], encoded[0].dtype))
            encoded = list(itertools.chain.from_iterable(zip(encoded, ends, strict=False)))
        return {"tokens": _joined(encoded)}, lengths + (eos is not None)

    def _field(self, record: Any, name: str) -> Any:
        if not isinstance(record, Mapping):
            raise BadRecord(
                f"the field {name!r} is needed, but this is {record!r:.40}, not an object."
            )
        if name not in record:
            raise BadRecord(f"there is no field {name!r}. Choose --field from {list(record)[:20]}.")
        return record[name]

    def _text(self, record: Any, number: int) -> str:
        return self._clean(self.fields[number], self._field(record, self.fields[number]))

    def _clean(self, name: str, text: Any) -> str:
        if not isinstance(text, str):
            raise BadRecord(f"the field {name!r} must be text, but is {text!r:.40}.")
        if len(text) > inputs.LONGEST:
            raise inputs.too_long()
        if not inputs.is_unicode(text):
            raise BadRecord(f"the field {name!r} has half of a surrogate pair, which is not text.")
        return text.lower() if self.lowercase else text


class PairSide(Task):
    """One side of each pair. Both sides are checked, so that both skip the same records."""

    def __init__(self, fields: Sequence[str], lowercase: bool, side: int, turn: str | None) -> None:
        super().__init__(fields, False)
        self.side, self.turn, self.lower = side, turn, lowercase

    def parse(self, record: Any) -> Any:
        if isinstance(record, str):
            pair = record.rstrip("\t").split("\t")
            if len(pair) != 2:
                raise BadRecord(f"a pair needs exactly one tab, but this line has {len(pair) - 1}.")
        else:
            pair = [self._text(record, 0), self._text(record, 1)]
        if self.turn:
            turns = [turn.strip() for turn in pair[0].split(self.turn) if turn.strip()]
            pair[0] = turns[-1] if turns else ""
        if not all(text.strip() for text in pair):
            raise BadRecord("a pair needs text on both sides.")
        return pair[self.side].lower() if self.lower else pair[self.side]


class InParts(Task):
    """A document is a list of parts, each encoded on its own so that its bounds are exact."""

    columns: tuple[str, ...] = ("loss_mask",)

    def texts(self, document: Any) -> Iterator[str]:
        return (part.text for part in document)

    def size(self, document: Any) -> int:
        return sum(len(part.text) + 16 for part in document)

    def _encode_parts(
        self, tokenizer: Base, documents: list[list[Part]], eos: int | None, form: str = "{}"
    ) -> tuple[Ids, Ints, Ints, Ints]:
        """Returns the tokens; each part's value and length; and each document's length."""
        plain = [(i, p.text) for i, parts in enumerate(documents) for p in parts if not p.template]
        try:
            texts = iter(tokenizer.encode_many([form.format(text) for _, text in plain]))
        except Unencodable as error:
            error.index = plain[error.index][0]
            raise
        names = {part.text for parts in documents for part in parts if part.template}
        templates = {name: tokenizer.encode_template(name) for name in names}
        encoded: list[Any] = []
        values, lengths = [], []
        for parts in documents:
            ids = [templates[part.text] if part.template else next(texts) for part in parts]
            values += [part.value for part in parts]
            if eos is not None:
                ids.append(np.array([eos]))
                values.append(0 if "labels" in self.columns else parts[-1].value)
            encoded += ids
            lengths.append(sum(map(len, ids)))
        return _joined(encoded), np.array(values), np.array([*map(len, encoded)]), np.array(lengths)

    def encode(self, tokenizer: Base, documents: list[Any], eos: int | None) -> Encoded:
        tokens, values, sizes, lengths = self._encode_parts(tokenizer, documents, eos)
        return {"tokens": tokens, "loss_mask": np.repeat(values, sizes).astype(np.int32)}, lengths


class Completion(InParts):
    def parse(self, record: Any) -> Any:
        return [Part(self._text(record, 0), 0), Part(self._text(record, 1), 1)]


class Chat(InParts):
    """The loss counts on what the `train_on` roles say, and on the end string of their turns."""

    def __init__(
        self, fields: Sequence[str], lowercase: bool, roles: Any, train_on: Sequence[str]
    ) -> None:
        super().__init__(fields, lowercase)
        self.roles, self.train_on = roles or {}, train_on
        if not self.roles or any(isinstance(v, str) or len(v) != 2 for v in self.roles.values()):
            raise ValueError("Chat needs a start and an end string for each role: give --role.")
        if not train_on or not set(train_on) <= self.roles.keys():
            raise ValueError(
                f"--train-on is {list(train_on)}, but the roles are {list(self.roles)}."
            )

    def parse(self, record: Any) -> Any:
        messages, parts = self._field(record, self.fields[0]), []
        if not isinstance(messages, list):
            raise BadRecord(f"{self.fields[0]!r} must be a list, but is {messages!r:.40}.")
        for message in messages:
            role = self._field(message, "role")
            if not isinstance(role, str) or role not in self.roles:
                raise BadRecord(
                    f"the role {role!r:.40} has no start and end. Give them with --role."
                )
            (start, end), scored = self.roles[role], int(role in self.train_on)
            content = self._clean("content", self._field(message, "content"))
            parts += [Part(start, 0, True), Part(content, scored), Part(end, scored, True)]
        return parts or None


class Tags(InParts):
    """A word's first piece has its label. The others have label 0, and no loss."""

    columns = ("labels", "loss_mask")
    ids: Mapping[str, int]

    def spans(self, record: Any) -> tuple[list[str], list[tagging.Span]]:
        words = self._field(record, self.fields[0])
        if not isinstance(words, list):
            raise BadRecord(f"{self.fields[0]!r} must be a list of words, but is {words!r:.40}.")
        words = [self._clean(self.fields[0], word) for word in words]
        if not all(word.strip() for word in words):
            raise BadRecord("a word is blank, so it has no piece to label.")
        return words, tagging.checked_spans(self._field(record, self.fields[1]), len(words))

    def parse(self, record: Any) -> Any:
        words, spans = self.spans(record)
        return list(map(Part, words, tagging.word_labels(spans, len(words), self.ids))) or None

    def texts(self, document: Any) -> Iterator[str]:
        return (f"{part.text} " for part in document)

    def encode(self, tokenizer: Base, documents: list[Any], eos: int | None) -> Encoded:
        tokens, values, sizes, lengths = self._encode_parts(
            tokenizer, documents, eos, tokenizer.word
        )
        if not sizes.all():
            error = Unencodable("a word has no pieces, so its label would be lost. Remove it.")
            counts = np.cumsum([len(parts) + (eos is not None) for parts in documents])
            error.index = int(counts.searchsorted(sizes.argmin(), "right"))
            raise error
        labels = np.zeros(len(tokens), np.int32)
        labels[np.cumsum(sizes) - sizes] = values
        return {"tokens": tokens, "labels": labels, "loss_mask": np.sign(labels)}, lengths


class Function(Task):
    """The user's function makes each document's tokens and loss mask, EOS and all."""

    columns = ("loss_mask",)

    def __init__(self, function: Callable[..., Any], tokenizer: Base) -> None:
        self.function, self.vocab_size = function, tokenizer.vocab_size or 2**31
        self.extra = (tokenizer,) if len(inspect.signature(function).parameters) > 1 else ()

    def parse(self, record: Any) -> Any:
        try:
            made = self.function(record, *self.extra)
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

    def encode(self, tokenizer: Base, documents: list[Any], eos: int | None) -> Encoded:
        tokens, mask = np.concatenate(documents).T
        return {"tokens": tokens, "loss_mask": mask}, np.array([*map(len, documents)])


def _joined(arrays: Sequence[Any]) -> Ids:
    return np.concatenate(arrays, dtype=np.int32, casting="unsafe")
