"""Tasks that get their ids from elsewhere: from the record, or from the user's function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data.checks import as_int32
from jaxlm_data.formats.tables import MASKS
from jaxlm_data.text.base import BaseTokenizer, Ids
from jaxlm_data.text.encoding import Counts, Encoding
from jaxlm_data.text.fields import field
from jaxlm_data.text.inputs import BadRecord, Record
from jaxlm_data.text.tasks.base import Encoded, Task

_IGNORED = -100


class Example(NamedTuple):
    tokens: Ids
    mask: Ids | None


class _Given(Task[Example]):
    is_complete, has_text = True, False

    def size(self, document: Example) -> int:
        return len(document.tokens)

    def encode(self, documents: list[Example], encoding: Encoding, counts: Counts) -> Encoded:
        masks = [document.mask for document in documents if document.mask is not None]
        columns = {"loss_mask": masks} if masks else {}
        encoded = Encoded.of([document.tokens for document in documents], **columns)
        encoded = encoded.with_missing_bos(encoding.bos)
        scored = encoded.lasts("loss_mask").tolist() if masks else 0
        return encoded.with_eos(encoding.eos, encoded.lasts() != encoding.eos, scored)


class Tokens(_Given):
    """A record has `input_ids`, and perhaps says which of them are scored, or are padding."""

    def __init__(
        self,
        name: str,
        labels: str | None,
        vocab_size: int | None,
        first: Record,
        ignore: Sequence[str],
        kept: Sequence[str],
    ) -> None:
        self.ignore, self.kept = ignore, kept
        self.name, self.labels, self.vocab_size = name, labels or "labels", vocab_size or 2**31
        self.required = [labels] if labels else []  # the user named it
        self.is_masked = bool(self._masks_in(first))
        self.columns = ("tokens", "loss_mask") if self.is_masked else ("tokens",)

    def _masks_in(self, record: Record) -> list[str]:
        given = record if isinstance(record, dict) else {}
        usual = MASKS if self.required else (self.labels, *MASKS)
        return self.required + [name for name in usual if given.get(name) is not None]

    def parse(self, record: Record) -> Example | None:
        tokens, masks = _ids(record, self.name), self._masks_in(record)
        if ((tokens < 0) | (tokens >= self.vocab_size)).any():
            raise BadRecord(f"{self.name!r} has an id that is negative, or outside the vocabulary.")
        if bool(masks) != self.is_masked:
            raise BadRecord(f"either all records or none must have {self.labels!r} or a mask.")
        scored = np.ones(len(tokens), np.int32)
        for name in masks:
            if name == self.labels:
                scored &= self._scored(record, tokens)
            else:
                scored &= _mask(record, name, tokens)
        kept: slice | np.ndarray = slice(None)
        if isinstance(record, dict) and record.get("attention_mask") is not None:
            kept = _mask(record, "attention_mask", tokens) == 1
        example = Example(tokens[kept], scored[kept] if masks else None)
        return example if len(example.tokens) else None

    def _scored(self, record: Record, tokens: Ids) -> Ids:
        labels = _ids(record, self.labels)
        if labels.shape != tokens.shape or ((labels != tokens) & (labels != _IGNORED)).any():
            raise BadRecord(
                f"{self.labels!r} must repeat {self.name!r}, with {_IGNORED} where there is no "
                "loss. If they are shifted, shift them back. If they are tags or a decoder's "
                "targets, build the corpus with Corpus.from_documents."
            )
        return (labels != _IGNORED).astype(np.int32)


def _ids(record: Record, name: str) -> Ids:
    given = field(record, name)
    try:
        ids = as_int32(name, given if isinstance(given, list) else 0)
    except (TypeError, ValueError, OverflowError):
        ids = None
    if ids is None or ids.ndim != 1:
        raise BadRecord(f"{name!r} must be a flat list of integers, but is {given!r:.40}.")
    return ids


def _mask(record: Record, name: str, tokens: Ids) -> Ids:
    mask = _ids(record, name)
    if mask.shape != tokens.shape or (mask >> 1).any():
        raise BadRecord(f"{name!r} must have a 0 or 1 for each of the {len(tokens)} tokens.")
    return mask


class Function(_Given):
    """The user's function makes each document's tokens and loss mask, EOS and all."""

    columns = ("tokens", "loss_mask")

    def __init__(
        self, function: Callable[..., Any], tokenizer: BaseTokenizer, ignore: Sequence[str]
    ) -> None:
        self.ignore = ignore
        self.function, self.vocab_size = function, tokenizer.vocab_size or 2**31
        self.tokenizer, self.parameter = tokenizer, _tokenizer_parameter(function)

    def _call(self, record: Record) -> Any:
        if self.parameter is None:
            return self.function(record)
        if self.parameter == "tokenizer":
            return self.function(record, tokenizer=self.tokenizer)
        return self.function(record, self.tokenizer)

    def parse(self, record: Record) -> Example | None:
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
        return Example(tokens, mask) if len(tokens) else None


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
