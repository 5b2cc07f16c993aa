"""Hugging Face `tokenizers`, both 0.2x and 1.x."""

import json
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxlm_data.errors import DataError, optional
from jaxlm_data.lazy import cached_property
from jaxlm_data.text import tokenizer_json
from jaxlm_data.text.base import LITERAL, USUAL_EOS, BaseTokenizer, Ids, RawIds
from jaxlm_data.text.tokenizer_config import Json, TokenizerConfig, config_for

if TYPE_CHECKING:
    import tokenizers


class HuggingFace(BaseTokenizer):
    """Never truncates, pads or adds tokens, and leaves a special token's name in a text as text."""

    kind = "huggingface"
    threads = 2
    vocab_size: int

    def __init__(self, definition: str, name: str, config: TokenizerConfig | None = None) -> None:
        self.definition, self.name = definition, name
        config = config or TokenizerConfig()
        version = library().__version__
        try:
            parts = json.loads(definition)
            if parts["model"].get("dropout"):  # first, as some versions refuse it without a remedy
                raise ValueError("it has BPE dropout, so its ids are random. Set it to null.")
            if tokenizer_json.apply_config(parts, config):
                self.definition = json.dumps(parts, ensure_ascii=False)
            self.vocab_size = max(self._inner.get_vocab().values()) + 1
        except Exception as error:  # the library raises plain Exception
            raise DataError(
                f"{name} is not a usable tokenizer.json for tokenizers {version}: {error}"
            ) from error
        self.word_format = " {}" if "ByteLevel" in json.dumps(parts.get("pre_tokenizer")) else "{}"
        self.prepends_space = tokenizer_json.prepends_space(parts)
        self.chat_templates = config.chat_templates
        self._name_tokens(parts, config)

    def _name_tokens(self, parts: Json, config: TokenizerConfig) -> None:
        added, find = parts["added_tokens"], self._inner.token_to_id
        self.special_tokens = {t["content"]: find(t["content"]) for t in added if t["special"]}
        defaults = {key: name for key, name in config.defaults().items() if find(name) is not None}
        self.named_tokens = defaults | config.named

        usual = USUAL_EOS & {token["content"] for token in added}
        eos = usual.pop() if len(usual) == 1 else defaults.get("eos_token")
        eos = config.named.get("eos_token") or eos
        self.eos_id = self.token_id(eos) if eos else None

        self.bos_id = tokenizer_json.first_added_id(parts)
        self.adds_bos = self.bos_id is not None
        if not self.adds_bos and self.named_tokens.get("bos_token"):
            self.bos_id = self.token_id(self.named_tokens["bos_token"])

        model = parts["model"]
        unknown = find(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        self.unknown_id = None if unknown in (self.eos_id, self.bos_id) else unknown

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "HuggingFace":
        return cls(files["tokenizer.json"].decode(), "tokenizer.json", TokenizerConfig.kept(files))

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.json": self.definition.encode()}

    def config(self) -> Json:
        generic = {"tokenizer_class": "PreTrainedTokenizerFast"}  # which changes none of its steps
        return generic | config_for(self.named_tokens, self.chat_templates)

    @cached_property
    def _inner(self) -> "tokenizers.Tokenizer":
        return _build(self.definition)

    @cached_property
    def _for_text(self) -> "tokenizers.Tokenizer":
        """The tokenizer in which no text spells a special token."""
        parts = json.loads(self.definition)
        if tokenizer_json.hide_special_tokens(parts):
            return _build(json.dumps(parts), names_are_text=True)
        if _is_version_0(self._inner):
            return _build(self.definition, names_are_text=True)
        return self._inner

    @cached_property
    def _with_aliases(self) -> tuple["tokenizers.Tokenizer", Ids]:
        """As `_for_text`, but each special token has an alias. Also what each id stands for."""
        parts = json.loads(self.definition)
        added = parts["added_tokens"] = parts.get("added_tokens") or []
        special = [token for token in added if token["special"]]
        plain = {"special": False, "normalized": False, "single_word": False}
        aliases = [
            token | plain | {"id": i, "content": self._alias(token["content"])}
            for i, token in enumerate(special, self.vocab_size)
        ]
        tokenizer_json.hide_special_tokens(parts)
        tokenizer_json.fill_gaps(parts)
        parts["added_tokens"] += aliases
        inner = _build(json.dumps(parts), names_are_text=True)
        meanings = np.arange(self.vocab_size + len(aliases), dtype=np.int32)
        for name, number in self.special_tokens.items():
            meanings[inner.token_to_id(self._alias(name))] = number
        return inner, meanings

    def _alias(self, name: str) -> str:
        return f"{LITERAL}<{self.special_tokens[name]}>"

    def _aliased(self, text: str) -> str:
        parts = self.special_names.split(text)
        parts[::2] = [part.replace(LITERAL, "") for part in parts[::2]]
        parts[1::2] = map(self._alias, parts[1::2])
        return "".join(parts)

    def encode_many(self, texts: Sequence[str]) -> list[RawIds]:
        return _encode(self._for_text, texts, names_are_text=True)

    def encode(self, text: str) -> Ids:
        return self.encode_many([text])[0].astype(np.int32)

    def encode_templates(self, texts: Sequence[str]) -> list[RawIds]:
        marked = {i: text for i, text in enumerate(texts) if LITERAL in text}
        others = ["" if i in marked else text for i, text in enumerate(texts)]
        encoded = _encode(self._inner, others, names_are_text=False)
        if marked:
            inner, meanings = self._with_aliases
            again = _encode(inner, list(map(self._aliased, marked.values())), names_are_text=True)
            for i, ids in zip(marked, again, strict=True):
                encoded[i] = meanings[ids]
        return encoded

    def token_id(self, token: str) -> int | None:
        known = self._inner.token_to_id(token)
        return super().token_id(token) if known is None else known

    def decode(self, ids: Sequence[int]) -> str:
        if len(ids) and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            return "".join(self.decode([i]) for i in ids) if len(ids) > 1 else f"<{ids[0]}>"
        return self._inner.decode([int(i) for i in ids], skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [(i >= 0 and self._inner.id_to_token(int(i))) or f"<{i}>" for i in ids]


def library() -> ModuleType:
    return optional("tokenizers", "tokenizers", "A Hugging Face tokenizer")


def _build(definition: str, names_are_text: bool = False) -> "tokenizers.Tokenizer":
    inner = library().Tokenizer.from_str(definition)
    if hasattr(inner, "compile"):  # 1.x, whose options are given with each call
        return inner.compile()
    inner.no_truncation()
    inner.no_padding()
    inner.encode_special_tokens = names_are_text
    return inner


def _encode(
    inner: "tokenizers.Tokenizer", texts: Sequence[str], names_are_text: bool
) -> list[RawIds]:
    if _is_version_0(inner):
        batch = inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in batch]
    batch = inner.encode_batch(
        texts,
        add_special_tokens=False,
        encode_special_tokens=names_are_text,
        padding=None,
        truncation=None,
    )
    return [cast(RawIds, np.from_dlpack(encoding.ids_dlpack)) for encoding in batch]


def _is_version_0(built: "tokenizers.Tokenizer") -> bool:
    return hasattr(built, "no_padding")
