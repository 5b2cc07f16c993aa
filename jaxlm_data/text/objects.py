"""Telling whose a tokenizer object is, without importing its library."""

import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from jaxlm_data.text.base import LITERAL, BaseTokenizer, Ids, RawIds
from jaxlm_data.text.custom import Custom, Tokenizer
from jaxlm_data.text.hugging_face import HuggingFace
from jaxlm_data.text.sentence_piece import SentencePiece
from jaxlm_data.text.tik_token import Tiktoken
from jaxlm_data.text.tokenizer_config import TokenizerConfig, templates_by_name

if TYPE_CHECKING:
    import sentencepiece
    import tiktoken
    import transformers


def from_object(thing: Tokenizer, name: str) -> BaseTokenizer:
    """Returns a tokenizer with the object's ids. A subclass with its own `encode` is `Custom`."""
    owners = [kind for kind in type(thing).__mro__ if "encode" in vars(kind)]
    package = (owners or [type(thing)])[0].__module__.partition(".")[0]
    if package == "transformers" and hasattr(thing, "special_tokens_map"):
        return _from_transformers(thing, name)
    if package == "tokenizers":
        if not hasattr(thing, "to_str"):
            raise ValueError(f"The tokenizer {name} is compiled. Give it as before its compile().")
        return HuggingFace(thing.to_str(), name)
    if package == "sentencepiece":
        processor = cast("sentencepiece.SentencePieceProcessor", thing)
        return SentencePiece.from_processor(processor, name)
    if package == "tiktoken":
        return Tiktoken.from_encoding(cast("tiktoken.Encoding", thing))
    return Custom(thing, name)


def _from_transformers(thing: "transformers.PreTrainedTokenizerBase", name: str) -> BaseTokenizer:
    source = str(thing.name_or_path)
    name = (os.path.basename(source) if os.path.exists(source) else source) or name
    definition = None
    with contextlib.suppress(Exception):  # it has no such backend, or one with parts in Python
        definition = thing.backend_tokenizer.to_str()
    if definition is None:
        return SlowTransformers(thing, name)
    config = TokenizerConfig(
        named=_named_tokens(thing), chat_templates=templates_by_name(thing.chat_template)
    )
    return HuggingFace(definition, name, config)


def _named_tokens(thing: "transformers.PreTrainedTokenizerBase") -> dict[str, str]:
    return {key: name for key, name in thing.special_tokens_map.items() if isinstance(name, str)}


class SlowTransformers(Custom):
    """A tokenizer that transformers implements in Python, such as ByT5's."""

    inner: "transformers.PreTrainedTokenizerBase"

    def __init__(self, inner: "transformers.PreTrainedTokenizerBase", name: str) -> None:
        super().__init__(inner, name)
        self.vocab_size = len(inner)
        self.named_tokens = _named_tokens(inner)
        names = inner.all_special_tokens
        self.special_tokens = dict(zip(names, inner.convert_tokens_to_ids(names), strict=True))
        self.prepends_space = "".join(inner.tokenize("a")).startswith("▁")
        self.options = {"add_special_tokens": False, "split_special_tokens": True}

    def encode_templates(self, texts: Sequence[str]) -> list[RawIds]:
        between = super().encode_templates
        return [between([text])[0] if LITERAL in text else self._parsed(text) for text in texts]

    def encode(self, text: str) -> Ids:
        # `split_special_tokens` spells out ordinary added tokens too, so it is a last resort.
        return super().encode(text) if self.special_names.search(text) else self._parsed(text)

    def _parsed(self, text: str) -> Ids:
        return self.encode_with(text, {"add_special_tokens": False})

    def pieces(self, ids: Sequence[int]) -> list[str]:
        known = range(self.vocab_size or 0)
        return [self.inner.convert_ids_to_tokens(int(i)) if i in known else f"<{i}>" for i in ids]
