"""Tokenizers that are code, of which only the methods are known: a user's own, or transformers'.

Such an object may add a BOS or an EOS to every text, and may not say so. A job adds those itself,
and encodes a document in pieces, so they would be doubled or land in the middle. The object is
therefore tried on a few words, and whatever ids surround all of them are taken off.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.checks import as_int32
from jaxlm_data.text.tokenizers.base import LITERAL, BaseTokenizer, Ids, RawIds, Unencodable
from jaxlm_data.text.tokenizers.config import templates_by_name

if TYPE_CHECKING:
    import transformers

_SAMPLE = "The 12 quick brown foxes jump, over a lazy dog."
_WORDS = ("The", "12", "a", "dog.", "quick")


class Tokenizer(Protocol):
    """The protocol for a tokenizer of your own: any object with `encode(text)` and `decode(ids)`.
    Pass it wherever a `tokenizer` is taken, with no need to subclass this.

    These attributes are optional, and each may be a value or a method without arguments:
    `vocab_size`, `eos_id`, `bos_id`, `pad_id`, `bos_token`, `eos_token`, and `special_tokens`,
    which is a dict of ids by name. For chats, it may also have a Jinja string `chat_template`.

    >>> class Digits:
    ...     vocab_size, eos_id = 11, 10
    ...
    ...     def encode(self, text):
    ...         return [int(digit) for digit in text]
    ...
    ...     def decode(self, ids):
    ...         return "".join(map(str, ids))
    >>> jd.tokenize(["31", "4"], Digits())[:].tolist()
    [3, 1, 10, 4, 10]

    If `encode` fails, or gives an id outside `vocab_size`, the job stops with a `DataError`.
    """

    def encode(self, text: str) -> ArrayLike:
        """Returns the token ids of a text, as a list or an array, with no BOS or EOS added."""

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of a list of token ids."""


class Custom(BaseTokenizer):
    """Gives an object's ids, less any that its `encode` puts around every text."""

    kind = "custom"

    def __init__(self, inner: Tokenizer, name: str) -> None:
        if not all(callable(getattr(inner, method, None)) for method in ("encode", "decode")):
            raise ValueError(f"The tokenizer {name} must have encode(text) and decode(ids).")
        self.inner, self.name = inner, name
        self.vocab_size = _number(inner, "vocab_size")
        self.eos_id = _number(inner, "eos_id", "eos_token_id")
        self.bos_id = _number(inner, "bos_id", "bos_token_id")
        self.pad_id = _number(inner, "pad_id", "pad_token_id")
        self.unknown_id = _number(inner, "unknown_id", "unk_id", "unk_token_id")
        self.prepends_space = _attribute(inner, "prepends_space") is True
        self.chat_templates = templates_by_name(getattr(inner, "chat_template", None))
        self._options: dict[str, bool] = {}  # for the object's `encode`
        self._find_added_ids()
        self._name_tokens()

    def _find_added_ids(self) -> None:
        before, after = self._before, self._after = self._surrounding_ids()
        if _has_parameter(self.inner.encode, "add_special_tokens"):
            self._options = {"add_special_tokens": False}
            self._before, self._after = self._surrounding_ids()
        if before:
            self.bos_id, self.adds_bos = before[0], True
        if after and self.eos_id is None:
            self.eos_id = after[-1]

    def _surrounding_ids(self) -> tuple[list[int], list[int]]:
        """Returns the ids that the object puts before and after any text."""
        empty = self._probe("")
        if empty:
            guesses = [(empty[:cut], empty[cut:]) for cut in range(len(empty), -1, -1)]
        elif self.bos_id is None and self.eos_id is None:
            return [], []
        else:  # an empty text may be a case apart
            bos, eos = ([] if i is None else [i] for i in (self.bos_id, self.eos_id))
            guesses = [(bos, eos), (bos, []), ([], eos)]
        samples = [ids for word in _WORDS if (ids := self._probe(word))]
        if len(set(map(tuple, samples))) > 1 or len({*empty, *(samples or [[]])[0]}) > 1:
            for before, after in guesses:
                if all(_is_surrounded(before, after, ids) for ids in samples):
                    return before, after
        return [], []

    def _probe(self, text: str) -> list[int]:
        try:
            return self._call(text, self._options).ravel().tolist()
        except Unencodable:
            return []

    def _name_tokens(self) -> None:
        listed = _attribute(self.inner, "special_tokens")
        special: dict[str, object] = {}
        if isinstance(listed, Mapping):
            special = dict(listed)
        elif isinstance(listed, Collection) and not isinstance(listed, str):
            special = {name: self._only_id(name) for name in listed if isinstance(name, str)}
        named = {}
        for key, number in (("bos_token", self.bos_id), ("eos_token", self.eos_id)):
            if isinstance(name := _attribute(self.inner, key), str) and name:
                named[key] = name
                special.setdefault(name, self._only_id(name) if number is None else number)
        self.named_tokens = named
        # A key such as "pad" is a token's purpose. As a name, it would be found within words.
        self.special_tokens = {
            name: int(number)
            for name, number in special.items()
            if isinstance(name, str) and name and isinstance(number, int | np.integer)
            if name in named.values() or not (name.isidentifier() and name[0].isalpha())
        }
        if self.bos_id is None:
            self.bos_id = self.special_tokens.get(named.get("bos_token", ""))
        if self.eos_id is None:
            self.eos_id = self.special_tokens.get(named.get("eos_token", ""))
        if self.unknown_id == self.eos_id:
            self.unknown_id = None

    def _only_id(self, name: str) -> int | None:
        with contextlib.suppress(Unencodable):
            ids = self.encode(name)
            if len(ids) == 1:
                return int(ids[0])
        return None

    def _call(self, text: str, options: Mapping[str, bool]) -> Ids:
        encode = cast(Callable[..., ArrayLike], self.inner.encode)
        try:
            return as_int32("its result", encode(text, **options))
        except Exception as error:
            raise Unencodable(f"the tokenizer {self.name} failed: {error!r}.") from error

    def encode(self, text: str) -> Ids:
        return self._encode_with(text, self._options)

    def _encode_with(self, text: str, options: Mapping[str, bool]) -> Ids:
        """As `encode`, with these keywords for the object's own."""
        ids = self._call(text, options)
        if ids.ndim == 1:
            if self._before and ids[: len(self._before)].tolist() == self._before:
                ids = ids[len(self._before) :]
            if self._after and ids[-len(self._after) :].tolist() == self._after:
                ids = ids[: -len(self._after)]
        if ids.ndim != 1 or ((ids < 0) | (ids >= (self.vocab_size or 2**31 - 1))).any():
            raise Unencodable(f"the tokenizer {self.name} gave ids outside its vocab_size.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode([int(i) for i in ids])

    def sample_ids(self) -> list[int] | None:
        try:
            return self.encode(_SAMPLE).tolist()
        except Unencodable:
            return None


def _is_surrounded(before: list[int], after: list[int], ids: list[int]) -> bool:
    stop = len(ids) - len(after)
    return stop > len(before) and ids[: len(before)] == before and ids[stop:] == after


def _has_parameter(method: Callable[..., object], keyword: str) -> bool:
    try:
        return keyword in inspect.signature(method).parameters
    except (TypeError, ValueError):  # a compiled method may have no signature
        return False


def _attribute(inner: object, name: str) -> object:
    """Returns an attribute's value or a method's result, or None if the object has neither."""
    try:
        value = getattr(inner, name, None)
        return value() if callable(value) else value
    except (NotImplementedError, TypeError):
        return None


def _number(inner: object, *names: str) -> int | None:
    for name in names:
        value = _attribute(inner, name)
        if isinstance(value, int | np.integer) and value >= 0:  # SentencePiece has -1 for none
            return int(value)
    return None


def named_tokens_of(thing: transformers.PreTrainedTokenizerBase) -> dict[str, str]:
    return {key: name for key, name in thing.special_tokens_map.items() if isinstance(name, str)}


class SlowTransformers(Custom):
    """A tokenizer that transformers implements in Python, such as ByT5's."""

    inner: transformers.PreTrainedTokenizerBase

    def __init__(self, inner: transformers.PreTrainedTokenizerBase, name: str) -> None:
        super().__init__(inner, name)
        self.vocab_size = len(inner)
        self.named_tokens = named_tokens_of(inner)
        names = inner.all_special_tokens
        self.special_tokens = dict(zip(names, inner.convert_tokens_to_ids(names), strict=True))
        self.prepends_space = "".join(inner.tokenize("a")).startswith("▁")
        self._options = {"add_special_tokens": False, "split_special_tokens": True}

    def encode_templates(self, texts: Sequence[str]) -> list[RawIds]:
        between = super().encode_templates
        return [
            between([text])[0] if LITERAL in text else self._encode_parsing_names(text)
            for text in texts
        ]

    def encode(self, text: str) -> Ids:
        # `split_special_tokens` spells out ordinary added tokens too, so it is a last resort.
        return (
            super().encode(text)
            if self.special_names.search(text)
            else self._encode_parsing_names(text)
        )

    def _encode_parsing_names(self, text: str) -> Ids:
        return self._encode_with(text, {"add_special_tokens": False})

    def pieces(self, ids: Sequence[int]) -> list[str]:
        known = range(self.vocab_size or 0)
        return [self.inner.convert_ids_to_tokens(int(i)) if i in known else f"<{i}>" for i in ids]
