"""The tasks that get their ids from elsewhere: from the record, or from the user's function.

Ids rarely come alone. Labels, masks and the bounds of packed documents lie beside them, under many
names, and must mean here just what they mean to `Corpus`, so `formats.meanings` reads them for
both. Records have no schema, though, so each new field is understood when it is first met.
"""

import contextlib
import inspect
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data.arrays import Ints
from jaxlm_data.checks import as_int32, how_to_ignore
from jaxlm_data.errors import DataError
from jaxlm_data.formats import meanings
from jaxlm_data.formats.meanings import Lists
from jaxlm_data.text.encoder import Counts, Encoder
from jaxlm_data.text.fields import field
from jaxlm_data.text.inputs.base import BadRecord, Record, Unhonoured
from jaxlm_data.text.tasks.base import Encoded, Task
from jaxlm_data.text.tokenizers.base import BaseTokenizer, Ids

_SCORING = (meanings.SCORED, meanings.LABELS)


class _Document(NamedTuple):
    tokens: Ids
    mask: Ids | None
    cuts: Ints | None = None  # where a packed record's later documents begin


class _FromIds(Task[_Document]):
    is_complete, has_text = True, False

    def size(self, document: _Document) -> int:
        return len(document.tokens)

    def count(self, document: _Document) -> int:
        return 1 if document.cuts is None else len(document.cuts) + 1

    def encode(self, documents: list[_Document], encoder: Encoder, counts: Counts) -> Encoded:
        masks = [document.mask for document in documents if document.mask is not None]
        columns = {"loss_mask": masks} if masks else {}
        encoded = Encoded.of([document.tokens for document in documents], **columns)
        if any(document.cuts is not None for document in documents):
            starts = zip(documents, encoded.lengths.cumsum() - encoded.lengths, strict=True)
            cuts = [
                document.cuts + start for document, start in starts if document.cuts is not None
            ]
            ends = np.sort(np.concatenate([encoded.lengths.cumsum(), *cuts]))
            encoded = encoded._replace(lengths=np.diff(ends, prepend=0))
        encoded = encoded.with_missing_bos(encoder.bos)
        scored = encoded.lasts("loss_mask").tolist() if masks else 0
        return encoded.with_eos(encoder.eos, encoded.lasts() != encoder.eos, scored)


class Tokens(_FromIds):
    """A record has `input_ids`, and perhaps other columns, which mean what they do to `Corpus`.

    Args:
        labels: The field of labels, if the user has named one.
        first: The first record, which shows whether there is a mask, and which fields are harmless.
    """

    def __init__(
        self,
        name: str,
        labels: str | None,
        vocab_size: int | None,
        first: Record,
        ignore: Sequence[str],
        kept: Sequence[str],
    ) -> None:
        self.name, self.vocab_size = name, vocab_size or 2**31
        self.named = {labels: meanings.LABELS} if labels else {}
        # The meaning of each field that has held a list, where None is no meaning for training.
        self.known: dict[str, str | None] = dict.fromkeys([name, *ignore]) | self.named
        if labels and labels != "labels":
            self.known["labels"] = None  # the user has chosen others
        self.kept = {*kept, *(path.partition(".")[0] for path in kept)}
        self.parent = name.rpartition(".")[0]
        with contextlib.suppress(BadRecord):  # which is reported when it is parsed
            self.known |= self._understand(self._fields(first), _as_lists(_read_ids(first, name)))
        self.is_masked = any(meaning in _SCORING for meaning in self.known.values())
        self.columns = ("tokens", "loss_mask") if self.is_masked else ("tokens",)

    def _fields(self, record: Record) -> dict[str, object]:
        """Returns a record's fields, with those that lie beside ids that are nested in it."""
        if not isinstance(record, dict):
            return {}
        inner = field(record, self.parent) if self.parent and self.name not in record else None
        if isinstance(inner, dict):
            return record | {f"{self.parent}.{name}": value for name, value in inner.items()}
        return record

    def _understand(self, fields: Mapping[str, object], tokens: Lists) -> dict[str, str | None]:
        """Returns the meanings of the fields that `known` lacks, or refuses them."""
        new = [
            name
            for name, value in fields.items()
            if name not in self.known and not meanings.is_plainly_harmless(name, value)
        ]
        lists = {name: each for name in new if (each := meanings.lists_of(name, fields[name]))}
        if not lists:
            return {}
        usual = "input_ids" if "input_ids" in fields else None
        words = meanings.related_columns(self.name, lists, (), usual)
        words = {n: w for n, w in words.items() if w in meanings.MEANINGS or n not in self.kept}
        found = meanings.find_meanings("A record", tokens, {n: lists[n] for n in words}, words)
        # A list of one value may be a lone number, or belong to one segment, so it proves nothing.
        return {name: None for name in lists if lists[name].size > 1} | found

    def parse(self, record: Record) -> _Document | None:
        tokens = _read_ids(record, self.name)
        fields, whole = self._fields(record), _as_lists(tokens)
        found = self._understand(fields, whole)
        # A harmless field stays so, or a later list of topics might look like bounds by chance.
        self.known |= {name: None for name, meaning in found.items() if meaning is None}
        known = self.known | found
        given = {
            n: field(record, n) if n in self.named else fields.get(n) for n in known if known[n]
        }
        present = {name: str(known[name]) for name, value in given.items() if value is not None}
        if any(meaning in _SCORING for meaning in present.values()) != self.is_masked:
            names = sorted(name for name, meaning in known.items() if meaning in _SCORING)
            raise Unhonoured(
                "either all records or none must have 'labels' or a mask. Give every record one; "
                f"or, to score every token, {how_to_ignore(*names)}."
            )
        scored = cuts = None
        if present:
            try:
                columns = {name: _read_column(name, given[name]) for name in present}
                kept, scored, _, cuts, _ = meanings.interpret(whole, columns, present)
            except meanings.BadColumn as error:
                raise BadRecord(str(error)) from error
            if kept is not None:
                tokens, scored = tokens[kept], None if scored is None else scored[kept]
        if not len(tokens):
            return None
        if int(tokens.view(np.uint32).max()) >= self.vocab_size:
            raise BadRecord(f"{self.name!r} has an id that is negative, or outside the vocabulary.")
        if self.is_masked and scored is None:
            scored = np.ones(len(tokens), np.int32)
        return _Document(tokens, scored, cuts)


def _as_lists(tokens: Ids) -> Lists:
    return Lists.of(tokens, np.array([len(tokens)]))


def _read_column(name: str, value: object) -> Lists:
    if (lists := meanings.lists_of(name, value)) is None:
        raise meanings.BadColumn(name, f"must be a flat list of numbers, but is {value!r:.40}")
    return lists


def _read_ids(record: Record, name: str) -> Ids:
    given = field(record, name)
    if isinstance(given, list):
        with contextlib.suppress(struct.error, TypeError):
            # As strict as `as_int32`, at three times the rate at which NumPy reads a list.
            return np.frombuffer(struct.pack(f"={len(given)}i", *given), np.int32)
    raise BadRecord(f"{name!r} must be a flat list of integers, but is {given!r:.40}.")


class Function(_FromIds):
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

    def parse(self, record: Record) -> _Document | None:
        try:
            made = self._call(record)
            if made is None:
                return None
            pair = (made["tokens"], made["loss_mask"]) if isinstance(made, Mapping) else made
            tokens, mask = (as_int32("its result", values) for values in pair)
        except Exception as error:
            raise BadRecord(f"the function failed: {error!r:.200}.") from error
        if isinstance(made, Mapping) and len(made) > 2:
            self._refuse_other_keys(made)
        if tokens.ndim != 1 or mask.shape != tokens.shape or (mask >> 1).any():
            raise BadRecord("the function must give flat tokens, and a 0 or 1 for each.")
        if ((tokens < 0) | (tokens >= self.vocab_size)).any():
            raise BadRecord("the function gave an id outside the tokenizer's vocabulary.")
        return _Document(tokens, mask) if len(tokens) else None

    def _refuse_other_keys(self, made: Mapping[str, object]) -> None:
        """Raises no `BadRecord`, since `skip_bad` would then skip every record."""
        if others := [str(key) for key in made if key not in (*self.columns, *self.ignore)]:
            raise DataError(
                f"The function returned {others}, but a corpus holds only its 'tokens' and "
                f"'loss_mask'. If that has no bearing on training, {how_to_ignore(*others)}."
            )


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
