"""Hugging Face `tokenizers`, both 0.2x and 1.x."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxlm_data.errors import DataError, optional
from jaxlm_data.lazy import cached_property
from jaxlm_data.text.base import BaseTokenizer, Ids, RawIds
from jaxlm_data.text.inputs import whole_text

if TYPE_CHECKING:
    import tokenizers

_USUAL_EOS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"}


class HuggingFace(BaseTokenizer):
    """Never truncates, pads or adds tokens, and leaves a special token's name in a text as text."""

    kind = "huggingface"
    threads = 2

    def __init__(self, definition: str, name: str, eos: str | None = None) -> None:
        self.definition, self.name = definition, name
        library = _library()
        try:
            parts = json.loads(definition)
            self.vocab_size = max(self._inner.get_vocab().values()) + 1
        except Exception as error:  # the library raises plain Exception
            raise DataError(
                f"{name} is not a tokenizer.json for tokenizers {library.__version__}: {error}"
            ) from error
        if parts["model"].get("dropout"):
            raise DataError(f"{name} has BPE dropout, so its ids are random. Set it to null.")
        usual = _USUAL_EOS & {token["content"] for token in parts.get("added_tokens") or ()}
        eos = eos or (usual.pop() if len(usual) == 1 else None)
        self.eos_id = self.token_id(eos) if eos else None
        self.word_format = " {}" if "ByteLevel" in json.dumps(parts.get("pre_tokenizer")) else "{}"

    @classmethod
    def load(cls, name: str) -> "HuggingFace":
        _library()
        eos = None
        definition = whole_text(name if os.path.isfile(name) else _file(name, "tokenizer.json"))
        with contextlib.suppress(ValueError, AttributeError):
            home = os.path.dirname(os.path.abspath(name)) if os.path.isfile(name) else name
            eos = json.loads(whole_text(_file(home, "tokenizer_config.json"))).get("eos_token")
        shown = os.path.basename(name) if os.path.exists(name) else name
        return cls(definition, shown, eos.get("content") if isinstance(eos, dict) else eos)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "HuggingFace":
        return cls(files["tokenizer.json"].decode(), "tokenizer.json")

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.json": self.definition.encode()}

    @cached_property
    def _inner(self) -> "tokenizers.Tokenizer":
        return _build(self.definition)

    @cached_property
    def _for_text(self) -> "tokenizers.Tokenizer":
        """The tokenizer with its special tokens renamed, so that no text spells one.

        The library's own option for this is not enough: a Unigram or WordLevel model finds them
        in its vocabulary all the same.
        """
        parts = json.loads(self.definition)
        model, added = parts["model"], parts.get("added_tokens") or []
        names = {token["content"] for token in added if token["special"]} - {model.get("unk_token")}
        hidden = {name: f"\0\U0010ffff{i}\0" for i, name in enumerate(sorted(names))}
        if isinstance(model["vocab"], list):
            model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
        elif model.get("type") == "WordLevel":
            model["vocab"] = {hidden.get(piece, piece): i for piece, i in model["vocab"].items()}
        elif _is_version_0(self._inner):
            hidden = {}
        else:
            return self._inner
        for token in added:
            token["content"] = hidden.get(token["content"], token["content"])
        inner = _build(json.dumps(parts))
        if _is_version_0(inner):
            inner.encode_special_tokens = True
        return inner

    def _encode(self, texts: Sequence[str], names_are_text: bool) -> list[RawIds]:
        inner = self._for_text if names_are_text else self._inner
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

    def encode_many(self, texts: Sequence[str]) -> list[RawIds]:
        return self._encode(texts, names_are_text=True)

    def encode(self, text: str) -> Ids:
        return self.encode_many([text])[0].astype(np.int32)

    def encode_templates(self, texts: Sequence[str]) -> list[RawIds]:
        return self._encode(texts, names_are_text=False)

    def token_id(self, token: str) -> int | None:
        known = self._inner.token_to_id(token)
        return super().token_id(token) if known is None else known

    def decode(self, ids: Sequence[int]) -> str:
        if len(ids) and not 0 <= min(ids) <= max(ids) < (self.vocab_size or 0):
            return "".join(self.decode([i]) for i in ids) if len(ids) > 1 else f"<{ids[0]}>"
        return self._inner.decode([int(i) for i in ids], skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [(i >= 0 and self._inner.id_to_token(int(i))) or f"<{i}>" for i in ids]


def _library() -> ModuleType:
    return optional("tokenizers", "tokenizers", "A Hugging Face tokenizer")


def _build(definition: str) -> "tokenizers.Tokenizer":
    inner = _library().Tokenizer.from_str(definition)
    if hasattr(inner, "compile"):  # 1.x, whose options are given with each call
        return inner.compile()
    inner.no_truncation()
    inner.no_padding()
    return inner


def _is_version_0(built: "tokenizers.Tokenizer") -> bool:
    return hasattr(built, "no_padding")


def _file(home: str, name: str) -> str:
    """Returns the path of a file in a folder, or in a repository on the hub."""
    if os.path.isdir(home):
        return os.path.join(home, name)
    if home.endswith(".json") or home.startswith(("/", ".")):
        raise DataError(f"The tokenizer {home} does not exist. Check the path.")
    hub = optional("huggingface_hub", "tokenizers", "A tokenizer from the hub")
    try:
        return hub.hf_hub_download(home, name)
    except Exception as error:  # the hub's client has many kinds
        raise DataError(
            f"The tokenizer {home!r} is not 'bytes', 'characters', a file or module:name, and the "
            f"hub gave no {name} for it ({type(error).__name__}). Check the name and your access."
        ) from error
