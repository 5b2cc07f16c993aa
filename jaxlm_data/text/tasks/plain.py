"""Tasks whose documents are one text each."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from jaxlm_data.text.base import RawIds
from jaxlm_data.text.context import check_context
from jaxlm_data.text.encoding import Counts, Encoding
from jaxlm_data.text.fields import Fields
from jaxlm_data.text.inputs import BadRecord, Record
from jaxlm_data.text.prompt import Prompt
from jaxlm_data.text.tasks.base import Encoded, Task, joined, lengths_of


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

    def encode(self, documents: list[str], encoding: Encoding, counts: Counts) -> Encoded:
        texts = encoding.data(documents, counts)
        if encoding.gives_specials:  # then a text may have its own BOS and EOS
            encoded = Encoded.of(texts)
            encoded = encoded.with_missing_bos(encoding.bos)
            return encoded.with_eos(encoding.eos, encoded.lasts() != encoding.eos)
        if encoding.eos is None:
            return Encoded.of(texts).with_bos(encoding.bos)
        parts: list[RawIds] = [np.array([encoding.eos], np.int32)] * (2 * len(texts))
        parts[::2] = texts  # one pass, where inserting the EOS afterwards would take three
        return Encoded({"tokens": joined(parts)}, lengths_of(texts) + 1).with_bos(encoding.bos)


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
