"""SentencePiece models, with the ids that transformers gives them.

The model alone knows neither the tokens that transformers' files add, nor special tokens' names in
a text. So a text is split at those names first. The model puts a space before each text that it
encodes, and whether it should do so after a name depends on transformers' `legacy` setting.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlm_data.errors import DataError, optional
from jaxlm_data.lazy import cached_property
from jaxlm_data.text.tokenizers.base import LITERAL, BaseTokenizer, Ids, RawIds, match_any
from jaxlm_data.text.tokenizers.config import Json, TokenizerConfig, config_json

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

# `normalizer_spec { add_dummy_prefix: false }`. A protobuf's later fields replace its earlier ones.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePiece(BaseTokenizer):
    """A model's own ids, and after them any tokens that transformers' files add."""

    kind = "sentencepiece"
    vocab_size: int

    def __init__(self, model: bytes, name: str, config: TokenizerConfig | None = None) -> None:
        self.model, self.name = model, name
        config = config or TokenizerConfig()
        inner = self._inner
        self.vocab_size = inner.get_piece_size()
        self.unknown_id = inner.unk_id()
        self.prepends_space = "".join(inner.encode("a", out_type=str)).startswith("▁")
        self.adds_bos = bool(config.options.get("add_bos_token"))
        self.chat_templates = config.chat_templates
        self._legacy = bool(config.options.get("legacy", config.family != "llama"))
        self._add_tokens(config)
        self._name_tokens(config)

    def _add_tokens(self, config: TokenizerConfig) -> None:
        inner = self._inner
        controls = [i for i in range(self.vocab_size) if inner.is_control(i) or inner.is_unknown(i)]
        special = {inner.id_to_piece(i): i for i in controls}
        tokens = config.added + config.special
        if config.family == "t5":  # whose sentinels count down from the last id
            count = config.options.get("extra_ids", 100)
            names = [f"<extra_id_{i}>" for i in reversed(range(count))]
            tokens = [*({"content": name, "special": True} for name in names), *tokens]
        self._added: dict[str, int] = {}
        for token in tokens:
            name = token["content"]
            if self._piece_id(name) is None:
                self._added[name] = self.vocab_size
                self.vocab_size += 1
            # The model finds its ordinary pieces in any text, so those cannot be kept as text.
            if token["special"] and name in self._added:
                special[name] = self._added[name]
        self.special_tokens = special
        self._ordinary = {name: i for name, i in self._added.items() if name not in special}

    def _name_tokens(self, config: TokenizerConfig) -> None:
        inner = self._inner
        own = {"bos": inner.bos_id(), "eos": inner.eos_id(), "unk": inner.unk_id()}
        own["pad"] = inner.pad_id()
        named = {f"{key}_token": inner.id_to_piece(i) for key, i in own.items() if i >= 0}
        self.named_tokens = named | config.named
        self.bos_id = self._piece_id(self.named_tokens.get("bos_token", ""))
        self.eos_id = self._piece_id(self.named_tokens.get("eos_token", ""))
        self.pad_id = self._piece_id(self.named_tokens.get("pad_token", ""))
        self.adds_bos = self.adds_bos and self.bos_id is not None

    @classmethod
    def from_processor(cls, processor: "SentencePieceProcessor", name: str) -> "SentencePiece":
        """Takes the model alone, and not the processor's options, such as sampling."""
        model = processor.serialized_model_proto()
        if not model:
            raise ValueError(f"The tokenizer {name} has no model. Make it with model_file=.")
        made = cls(model, name)
        made.adds_bos = made.bos_id in processor.encode("a", out_type=int)
        return made

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "SentencePiece":
        added = json.loads(files.get("sentencepiece_added.json", b"[]"))
        config = dataclasses.replace(TokenizerConfig.from_files(files), added=added)
        return cls(files["tokenizer.model"], "tokenizer.model", config)

    def files(self) -> dict[str, bytes]:
        files = {"tokenizer.model": self.model}
        if self._added:
            added = [{"content": n, "special": n in self.special_tokens} for n in self._added]
            files["sentencepiece_added.json"] = json.dumps(added).encode()
        return files

    def config(self) -> Json:
        added = {
            str(i): {"content": name, "special": name in self.special_tokens}
            for name, i in self._added.items()
        }
        own = {
            "add_bos_token": self.adds_bos,
            "legacy": self._legacy,
            "added_tokens_decoder": added,
        }
        return own | config_json(self.named_tokens, self.chat_templates)

    def _load(self, model: bytes) -> "SentencePieceProcessor":
        library = optional("sentencepiece", "sentencepiece", "A SentencePiece model")
        processor = library.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(model)
        except (OSError, RuntimeError, ValueError) as error:
            raise DataError(
                f"{self.name} is not a SentencePiece model. Fetch it again, or if it is in "
                "tiktoken's format, as Llama 3's is, give the model's tokenizer.json."
            ) from error
        return processor

    @cached_property
    def _inner(self) -> "SentencePieceProcessor":
        return self._load(self.model)

    @cached_property
    def _without_space(self) -> "SentencePieceProcessor":
        return self._load(self.model + _NO_DUMMY_PREFIX)

    @cached_property
    def _all_names(self) -> re.Pattern[str]:
        return match_any([*self.special_tokens, *self._ordinary])

    @cached_property
    def _ordinary_names(self) -> re.Pattern[str]:
        return match_any(self._ordinary)

    def _piece_id(self, piece: str) -> int | None:
        number = self._inner.piece_to_id(piece)
        return number if self._inner.id_to_piece(number) == piece else self._added.get(piece)

    def _encode_split(self, parts: list[str]) -> Ids:
        """Encodes what `re.split` gives: a text, then a token's name, then a text, and so on."""
        ids = self._inner.encode(parts[0])
        for name, text in zip(parts[1::2], parts[2::2], strict=True):
            ids.append(self._piece_id(name))
            if not self._legacy or not self.prepends_space:
                ids += self._without_space.encode(text)
            elif text.startswith(" ") and text.strip(" "):  # transformers adds no second space
                ids += self._inner.encode(text[1:])
            else:
                ids += self._inner.encode(text)
        return np.array(ids, np.int32)

    def encode(self, text: str) -> Ids:
        return self._encode_split(self._ordinary_names.split(text) if self._ordinary else [text])

    def encode_many(self, texts: Sequence[str]) -> list[RawIds]:
        if self._ordinary or len(texts) < 2:
            return super().encode_many(texts)
        return [np.array(ids, np.int32) for ids in self._inner.encode(list(texts))]

    def encode_templates(self, texts: Sequence[str]) -> list[RawIds]:
        split = (self._all_names.split(text) for text in texts)
        return [self._encode_split([p.replace(LITERAL, "") for p in parts]) for parts in split]

    def token_id(self, token: str) -> int | None:
        known = self._piece_id(token)
        if known is None and (found := super().token_id(token)) != self.unknown_id:
            return found
        return known

    def pieces(self, ids: Sequence[int]) -> list[str]:
        size, added = self._inner.get_piece_size(), {i: name for name, i in self._added.items()}
        piece = self._inner.id_to_piece
        return [piece(int(i)) if 0 <= i < size else added.get(i, f"<{i}>") for i in ids]

    def decode(self, ids: Sequence[int]) -> str:
        size, special = self._inner.get_piece_size(), set(self.special_tokens.values())
        runs = itertools.groupby(map(int, ids), lambda i: 0 <= i < size and i not in special)
        texts: list[str] = []
        for is_text, group in runs:  # the library itself decodes a control token as nothing
            run = list(group)
            texts += [self._inner.decode(run)] if is_text else self.pieces(run)
        return "".join(texts)
