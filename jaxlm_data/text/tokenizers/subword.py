"""Byte-pair codes from subword-nmt or fastBPE, with the ids that mead-baseline gives them.

The codes only split words into pieces, and the vocabulary file only lists pieces, so neither
defines an id. mead's numbering is followed here, so that its checkpoints can be used.
"""

import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlm_data.errors import DataError, optional
from jaxlm_data.lazy import cached_property
from jaxlm_data.text.tokenizers.base import BaseTokenizer, Ids

if TYPE_CHECKING:
    from subword_nmt.apply_bpe import BPE

RESERVED = ("<PAD>", "<GO>", "<EOS>", "<UNK>")
_PURPOSES = ("pad_token", "bos_token", "eos_token", "unk_token")
_UNKNOWN = RESERVED.index("<UNK>")
_MOST_CACHED = 1 << 19  # words, since subword-nmt never empties its cache


class Subwords(BaseTokenizer):
    """Ids are the reserved tokens, the extra tokens that the vocabulary lacks, then its lines."""

    kind = "subword"

    def __init__(self, codes: str, vocab: str, extra_tokens: Sequence[str], name: str) -> None:
        self.name = os.path.basename(name)
        self.sources = {"codes": codes, "vocab": vocab, "extra_tokens": list(extra_tokens)}
        listed = [line.split()[0] for line in vocab.split("\n") if line.strip()]
        if not listed:
            raise DataError(f"The vocabulary for {name} is empty. Give a file with a piece a line.")
        self.tokens = [
            *RESERVED,
            *(token for token in extra_tokens if token not in listed),
            *listed,
        ]
        self._ids = {token: i for i, token in enumerate(self.tokens)}
        self._text_ids = {token: self._ids[token] for token in listed}
        self.vocab_size, self.eos_id = len(self.tokens), self._ids["<EOS>"]
        self.bos_id, self.pad_id, self.unknown_id = self._ids["<GO>"], self._ids["<PAD>"], _UNKNOWN
        special = self.tokens[: len(self.tokens) - len(listed)]
        self.special_tokens = {token: self._ids[token] for token in special}
        self.named_tokens = dict(zip(_PURPOSES, RESERVED, strict=True))
        self._codes = _as_subword_nmt(codes, name)
        self._bpe  # noqa: B018  (report a missing extra now)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Subwords":
        return cls(**json.loads(files["subwords.json"]), name="subwords.json")

    def files(self) -> dict[str, bytes]:
        return {"subwords.json": json.dumps(self.sources).encode()}

    @cached_property
    def _bpe(self) -> "BPE":
        library = optional("subword_nmt.apply_bpe", "subword", "A file of BPE codes")
        return library.BPE(io.StringIO(self._codes), vocab=set(self._text_ids))

    def encode(self, text: str) -> Ids:
        if len(self._bpe.cache) > _MOST_CACHED:
            self._bpe.cache.clear()
        pieces = self._bpe.segment_tokens(text.split())
        return np.array([self._text_ids.get(piece, _UNKNOWN) for piece in pieces], np.int32)

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.tokens[i] if 0 <= i < len(self.tokens) else f"<{i}>" for i in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.pieces(ids)).replace("@@ ", "")


def _as_subword_nmt(codes: str, name: str) -> str:
    """Checks a file of merges, and gives it a version line and no counts."""
    lines = codes.split("\n")
    merges = [(number, line.split()) for number, line in enumerate(lines, 1) if line.strip()]
    header = None
    if lines[0].startswith("#version:"):
        header, merges = lines[0], merges[1:]
    for number, fields in merges or [(1, [])]:
        if len(fields) not in (2, 3):
            raise DataError(f"{name}:{number}: a merge is 'left right' or 'left right count'.")
    if header is None:  # fastBPE has counts, and ends words as version 0.2 does
        header = "#version: 0.2" if len(merges[0][1]) == 3 else "#version: 0.1"
    return "\n".join([header, *(" ".join(fields[:2]) for _, fields in merges)])
