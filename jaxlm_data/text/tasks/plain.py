"""The tasks whose documents are one text each: plain text, prompts, pairs, fill-in-the-middle.

Plain text is the bulk of all data, so its path copies the ids only once. Fill-in-the-middle encodes
three pieces of a text apart, and must keep a tokenizer from adding or dropping a space at the cuts.
"""

import dataclasses
import hashlib
from collections.abc import Iterable

import numpy as np

from jaxlm_data.order import hashing
from jaxlm_data.text.chat.turns import line_as_record, refuse_messages
from jaxlm_data.text.encoder import Counts, Encoder, utf8_size
from jaxlm_data.text.fields import Fields, Prompt, check_context
from jaxlm_data.text.inputs.base import BadRecord, Record
from jaxlm_data.text.tasks.base import Encoded, Task, join_ids, lengths_of
from jaxlm_data.text.tokenizers.base import RawIds


@dataclasses.dataclass(frozen=True)
class Text(Task[str]):
    """One text a record."""

    fields: Fields
    prompt: Prompt | None

    def parse(self, record: Record) -> str | None:
        if self.prompt:
            text = self.prompt.text(self.fields, record)
            check_context(self.fields, record, text)
        elif isinstance(record, str):
            text = self.fields.clean(record, "text")
        else:
            text = self.fields.text(record, self.fields.names[0])
        return None if not text or text.isspace() else text

    def size(self, document: str) -> int:
        return len(document)

    def texts(self, document: str) -> Iterable[str]:
        return (document,)

    def encode(self, documents: list[str], encoder: Encoder, counts: Counts) -> Encoded:
        texts = encoder.encode_data(documents, counts)
        if encoder.may_give_specials:  # then a text may have its own BOS and EOS
            encoded = Encoded.of(texts)
            encoded = encoded.with_missing_bos(encoder.bos)
            return encoded.with_eos(encoder.eos, encoded.lasts() != encoder.eos)
        if encoder.eos is None:
            return Encoded.of(texts).with_bos(encoder.bos)
        parts: list[RawIds] = [np.array([encoder.eos], np.int32)] * (2 * len(texts))
        parts[::2] = texts  # one pass, where inserting the EOS afterwards would take three
        return Encoded({"tokens": join_ids(parts)}, lengths_of(texts) + 1).with_bos(encoder.bos)


class TextPrompt(Text):
    """A text for a model to go on from. Like a completion's prompt, it must hold its context."""

    is_prompt = True

    def parse(self, record: Record) -> str | None:
        record = record if self.prompt else line_as_record(self.fields, record)
        refuse_messages(self.fields, record, self.prompt)
        text = super().parse(record)
        if text and not self.prompt:  # which has been checked already
            check_context(self.fields, record, text)
        return text


@dataclasses.dataclass(frozen=True)
class PairSide(Text):
    """One side of each pair. Both sides are checked, so that both skip the same records."""

    side: int  # 0 for the input, 1 for the target
    turn_end: str | None
    lowercase: bool  # here, not in `fields`, so that `turn_end` is found in its own case

    def parse(self, record: Record) -> str:
        if self.prompt:
            target = self.fields.text(record, self.fields.names[1])
            pair = [self.prompt.text(self.fields, record), target]
        elif isinstance(record, str):
            pair = record.rstrip("\t").split("\t")
            if len(pair) != 2:
                raise BadRecord(f"a pair needs exactly one tab, but this line has {len(pair) - 1}.")
        else:
            pair = [self.fields.text(record, name) for name in self.fields.names]
        check_context(self.fields, record, pair[0])
        if self.turn_end:
            turns = [turn.strip() for turn in pair[0].split(self.turn_end) if turn.strip()]
            pair[0] = turns[-1] if turns else ""
        if not all(text.strip() for text in pair):
            raise BadRecord("a pair needs text on both sides.")
        return pair[self.side].lower() if self.lowercase else pair[self.side]


_ANCHORS = "\u263a\u00a7|"  # characters that merge with next to nothing


@dataclasses.dataclass(frozen=True)
class FillInTheMiddle(Text):
    """Moves a document's middle to its end.

    The cuts depend on the text and the seed alone, so they are the same however the job is divided.
    """

    markers: tuple[int, ...]  # of the prefix, the suffix and the middle
    fim_rate: float
    spm_rate: float
    seed: int

    @property
    def added_ids(self) -> tuple[int, ...]:
        return self.markers

    def identity(self) -> dict[str, object]:
        return {
            "fim_tokens": self.markers,
            "fim_rate": self.fim_rate,
            "spm_rate": self.spm_rate,
            "seed": self.seed,
        }

    def encode(self, documents: list[str], encoder: Encoder, counts: Counts) -> Encoded:
        for own_bos in _spellings_of_bos(encoder):  # it must not end up behind a marker
            documents = [text.removeprefix(own_bos) for text in documents]
        digests = b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in documents)
        numbers = np.frombuffer(digests, "<i8").astype(np.int64)
        keys = hashing.row_keys(self.seed, hashing.FIM, np.zeros_like(numbers), numbers)
        is_cut = hashing.random_floats(keys, 0) < self.fim_rate
        is_spm = hashing.random_floats(keys, 1) < self.spm_rate
        sizes = np.array([len(text) for text in documents])
        cuts = np.sort(hashing.random_integers(keys[:, None], sizes[:, None] + 1, [2, 3]))
        prefixes, continuations = [], []
        for text, cut, (start, stop) in zip(documents, is_cut, cuts.tolist(), strict=True):
            if cut and encoder.parses_names:
                start, stop = _move_out_of_names(text, (start, stop), encoder)
            if cut and encoder.tokenizer.prepends_space:  # it may drop the blanks that end a text
                start, stop = len(text[:start].rstrip()), len(text[:stop].rstrip())
            prefixes.append(text[:start] if cut else text)
            continuations += [text[start:stop], text[stop:]] if cut else []
        counts["fim_documents"] += int(is_cut.sum())

        pre, suf, mid = (np.array([marker], np.int32) for marker in self.markers)
        later, tokens = iter(_encode_continuations(continuations, encoder, counts)), []
        for prefix, cut, spm in zip(
            encoder.encode_data(prefixes, counts), is_cut, is_spm, strict=True
        ):
            if not cut:
                tokens.append(prefix)
                continue
            middle, suffix = next(later), next(later)
            if spm:
                tokens.append(join_ids([pre, suf, suffix, mid, prefix, middle]))
            else:
                tokens.append(join_ids([pre, prefix, suf, suffix, mid, middle]))
        return Encoded.of(tokens).with_bos(encoder.bos).with_eos(encoder.eos)


def _spellings_of_bos(encoder: Encoder) -> list[str]:
    names = [name for name, i in encoder.tokenizer.special_tokens.items() if i == encoder.bos]
    stand_ins = [stand_in for stand_in, name in encoder.stand_ins.items() if name in names]
    return stand_ins + (names if encoder.parses_names else [])


def _move_out_of_names(text: str, cuts: tuple[int, int], encoder: Encoder) -> list[int]:
    """Moves a cut within a special token's name to the name's start."""
    names = [name.span() for name in encoder.tokenizer.special_names.finditer(text)]
    return [next((start for start, stop in names if start < cut < stop), cut) for cut in cuts]


def _encode_continuations(texts: list[str], encoder: Encoder, counts: Counts) -> list[RawIds]:
    """Encodes texts that go on from another, and so must not gain or lose a leading space.

    Each is encoded after an anchor character, whose ids are then taken off.
    """
    tokenizer = encoder.tokenizer
    if not tokenizer.prepends_space:
        return encoder.encode_data(texts, counts)
    known = (c for c in _ANCHORS if tokenizer.unknown_id not in tokenizer.encode(c))
    lead = next(known, _ANCHORS[0])  # an unknown one would fuse with an unknown first character
    anchor = tokenizer.encode(lead)
    anchored = encoder.encode_data([lead + text for text in texts], counts)
    counts["text_bytes"] -= len(texts) * utf8_size([lead])
    return [
        ids[len(anchor) :] if np.array_equal(ids[: len(anchor)], anchor) else tokenizer.encode(text)
        for text, ids in zip(texts, anchored, strict=True)
    ]
