"""tiktoken's encodings.

An encoding is known to tiktoken by a name, for which it downloads the vocabulary. Here the whole
vocabulary is held, so that no worker needs the network, and `show` decodes without tiktoken.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlm_data.lazy import cached_property
from jaxlm_data.text.tokenizers.base import USUAL_EOS, BaseTokenizer, Ids

if TYPE_CHECKING:
    import tiktoken


class Tiktoken(BaseTokenizer):
    kind = "tiktoken"
    threads, word_format = 2, " {}"

    def __init__(
        self, pattern: str, ranks: Mapping[bytes, int], special: Mapping[str, int], name: str
    ) -> None:
        self.pattern, self.ranks, self.name = pattern, dict(ranks), name
        self.special_tokens = dict(special)
        self.vocab_size = max([*ranks.values(), *special.values()]) + 1
        usual = USUAL_EOS & set(special)
        if len(usual) == 1:
            self.named_tokens = {"eos_token": min(usual)}
            self.eos_id = special[min(usual)]

    @classmethod
    def from_encoding(cls, encoding: "tiktoken.Encoding") -> "Tiktoken":
        parts = vars(encoding)  # tiktoken's own guide to extending an encoding reads these
        return cls(
            parts["_pat_str"], parts["_mergeable_ranks"], parts["_special_tokens"], encoding.name
        )

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Tiktoken":
        kept = json.loads(files["tiktoken.json"])
        ranks = {base64.b64decode(piece): rank for piece, rank in kept["ranks"].items()}
        return cls(kept["pattern"], ranks, kept["special_tokens"], "tiktoken.json")

    def files(self) -> dict[str, bytes]:
        ranks = {base64.b64encode(piece).decode(): rank for piece, rank in self.ranks.items()}
        kept = {"pattern": self.pattern, "special_tokens": self.special_tokens, "ranks": ranks}
        return {"tiktoken.json": json.dumps(kept, sort_keys=True).encode()}

    @cached_property
    def _inner(self) -> "tiktoken.Encoding":
        import tiktoken

        return tiktoken.Encoding(
            self.name,
            pat_str=self.pattern,
            mergeable_ranks=self.ranks,
            special_tokens=dict(self.special_tokens),
        )

    @cached_property
    def _bytes(self) -> dict[int, bytes]:
        special = {i: name.encode() for name, i in self.special_tokens.items()}
        return {rank: piece for piece, rank in self.ranks.items()} | special

    def encode(self, text: str) -> Ids:
        return np.array(self._inner.encode_ordinary(text), np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        parts = (self._bytes.get(i, b"<%d>" % i) for i in ids)
        return b"".join(parts).decode(errors="backslashreplace")
