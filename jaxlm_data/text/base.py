"""What every tokenizer has."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jaxlm_data import cache
from jaxlm_data.errors import DataError

Ids = NDArray[np.int32]
RawIds = NDArray[np.integer]  # in whichever type a tokenizer's library gives


class Unencodable(DataError):
    """A tokenizer cannot encode a text. The caller knows its place, and adds that."""


class BaseTokenizer:
    """The rest of what `prepare` and `show` use, in terms of `encode` and `decode`."""

    kind = name = ""
    vocab_size: int | None = None
    eos_id: int | None = None
    threads = 1  # batches that may be encoded at once
    word_format = "{}"  # how a word is written when words are encoded one by one

    def encode(self, text: str) -> Ids:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def encode_many(self, texts: Sequence[str]) -> list[RawIds]:
        return [self.encode(text) for text in texts]

    def encode_template(self, text: str) -> RawIds:
        """Encodes trusted text, in which a special token's name is that token."""
        return self.encode(text)

    def token_id(self, token: str) -> int | None:
        ids = self.encode_template(token)
        return int(ids[0]) if len(ids) == 1 else None

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns each id's own string."""
        return [self.decode([i]) for i in ids]

    def files(self) -> dict[str, bytes]:
        """Returns the files to keep beside a corpus, from which `recorded` makes this again."""
        return {}

    def sample_ids(self) -> list[int] | None:
        """Returns the ids of a fixed text, where `files` cannot tell two tokenizers apart."""
        return None

    def record(self) -> dict[str, object]:
        """Returns what a manifest says about this tokenizer."""
        files = {name: data.decode() for name, data in self.files().items()}
        return {
            "kind": self.kind,
            "name": self.name,
            "digest": cache.digest([self.kind, files or self.name]),
            "vocab_size": self.vocab_size,
            "files": list(files),
        }
