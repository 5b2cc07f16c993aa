"""The one interface that every kind of tokenizer has.

The libraries disagree about a special token's name in a text, such as "<|endoftext|>". In a user's
data it must stay text, or a web page could end a document. In a chat template it must become the
token. So there are two ways to encode: `encode` for data, and `encode_template` for trusted text.
Where data is put into a template, `LITERAL` is written inside each name that came with the data.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import final

import numpy as np
from numpy.typing import NDArray

from jaxlm_data.digests import digest
from jaxlm_data.errors import DataError
from jaxlm_data.lazy import PicklesWithoutCache, cached_property

Ids = NDArray[np.int32]
RawIds = NDArray[np.integer]  # in whichever type a tokenizer's library gives

# Put inside a special token's name, it keeps that name as text. It is not itself encoded.
LITERAL = "\U0010fffe"

USUAL_EOS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"}


def match_any(names: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of these names, as its one group."""
    ordered = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, ordered)) or '(?!)'})")


class Unencodable(DataError):
    """A tokenizer cannot encode a text. The caller knows its place, and adds that."""


class BaseTokenizer(PicklesWithoutCache):
    """What `load_tokenizer` returns: one interface to the tokenizers of every library.

    No method adds a BOS or an EOS. A subclass needs only `encode` and `decode`.

    Attributes:
        vocab_size: One more than the largest id, or None if that is unknown.
        eos_id: The id that ends a document, if there is one.
        bos_id: The id that begins one, if there is one.
        pad_id: The id that its model is padded with, if it names one. It may be `eos_id` too.
        unknown_id: The id for text that the vocabulary lacks, if there is one.
        adds_bos: Whether the tokenizer's own library would begin each text with `bos_id`.
        prepends_space: Whether a text is encoded as if a space began it, as by SentencePiece.
        special_tokens: The id of each special token, by its name.
        named_tokens: The variables that a chat template gets, such as `bos_token`.
        chat_templates: Jinja sources, by name. A lone one is called "default".
    """

    kind = ""  # by which a manifest knows its class
    name = ""
    vocab_size: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None
    pad_id: int | None = None
    unknown_id: int | None = None
    adds_bos = prepends_space = False
    special_tokens: Mapping[str, int] = {}
    named_tokens: Mapping[str, str] = {}
    chat_templates: Mapping[str, str] = {}
    threads = 1  # batches that may be encoded at once
    word_format = "{}"  # how a word is written when words are encoded one by one

    def encode(self, text: str) -> Ids:
        """Returns the ids of a text as an int32 array. A special token's name in it stays text."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids, with the names of any special tokens."""
        raise NotImplementedError

    def encode_many(self, texts: Sequence[str]) -> list[RawIds]:
        """Returns the ids of each of several texts, as `encode` does, but often faster."""
        return [self.encode(text) for text in texts]

    @final
    def encode_template(self, text: str) -> RawIds:
        """Returns the ids of trusted text, in which a special token's name becomes that token."""
        return self.encode_templates([text])[0]

    def encode_templates(self, texts: Sequence[str]) -> list[RawIds]:
        """Returns the ids of each of several trusted texts, as `encode_template` does.

        A name with `LITERAL` inside it stays text.
        """
        return [self._encode_between_names(text) for text in texts]

    def _encode_between_names(self, text: str) -> RawIds:
        ids: list[int] = []
        for number, part in enumerate(self.special_names.split(text)):
            if number % 2:
                ids.append(self.special_tokens[part])
            elif part:
                ids += self.encode(part.replace(LITERAL, "")).tolist()
        return np.array(ids, np.int32)

    @cached_property
    def special_names(self) -> re.Pattern[str]:
        """A regular expression that matches any special token's name, as its one group."""
        return match_any(self.special_tokens)

    def token_id(self, token: str) -> int | None:
        """Returns the id of a token, such as "<|endoftext|>", or None if it is not one token.

        >>> jd.Characters("abc").token_id("b")
        1

        Args:
            token: The token's text.
        """
        try:
            ids = self.encode_template(token)
        except Unencodable:
            return None
        return int(ids[0]) if len(ids) == 1 else None

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns the string of each token id, as a list.

        >>> jd.Characters("abc").pieces([2, 0])
        ['c', 'a']

        Args:
            ids: A list or an array of ids.
        """
        return [self.decode([i]) for i in ids]

    def files(self) -> dict[str, bytes]:
        """Returns the files that decide its ids, which are kept beside a corpus."""
        return {}

    def config(self) -> dict[str, object] | None:
        """Returns a `tokenizer_config.json` with what `files` do not say, such as the EOS.

        It changes the meaning of no id, so it is not part of the digest in `record`.
        """
        return None

    def sample_ids(self) -> list[int] | None:
        """Returns the ids of a fixed text, if there are no `files` to tell two tokenizers apart."""
        return None

    @cached_property
    def _digest(self) -> str:
        files = {n: data.decode(errors="backslashreplace") for n, data in self.files().items()}
        return digest([self.kind, files or self.name])

    def record(self) -> dict[str, object]:
        """Returns the description of this tokenizer that a corpus's manifest stores."""
        return {
            "kind": self.kind,
            "name": self.name,
            "digest": self._digest,
            "vocab_size": self.vocab_size,
            "files": list(self.files()),
        } | ({} if (sample := self.sample_ids()) is None else {"sample_ids": sample})
