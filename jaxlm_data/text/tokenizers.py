"""The tokenizer protocol, the byte tokenizer, and choosing a tokenizer by name."""

import importlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from jaxlm_data.checks import as_int32
from jaxlm_data.errors import DataError
from jaxlm_data.io.files import existing
from jaxlm_data.io.finding import Systems
from jaxlm_data.text import hub, hugging_face
from jaxlm_data.text.base import BaseTokenizer, Ids, Unencodable
from jaxlm_data.text.characters import Characters
from jaxlm_data.text.hugging_face import HuggingFace
from jaxlm_data.text.inputs import whole_text
from jaxlm_data.text.subword import Subwords
from jaxlm_data.text.tokenizer_config import TokenizerConfig

CODE_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


class Tokenizer(Protocol):
    """What a tokenizer of your own needs. It may also have `vocab_size` and `eos_id`."""

    def encode(self, text: str) -> ArrayLike:
        """Returns the ids of `text`, with nothing added."""

    def decode(self, ids: Sequence[int]) -> str: ...


TokenizerLike = str | os.PathLike[str] | Tokenizer | BaseTokenizer


class Bytes(BaseTokenizer):
    """UTF-8 bytes as ids 0-255, and 256 as EOS."""

    kind = name = "bytes"
    vocab_size, eos_id, word_format = 257, 256, "{} "

    def encode(self, text: str) -> Ids:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        special = {256: b"<EOS>"}
        parts = (bytes([i]) if 0 <= i < 256 else special.get(i, b"<%d>" % i) for i in ids)
        return b"".join(parts).decode(errors="backslashreplace")


class Custom(BaseTokenizer):
    """A user's own tokenizer."""

    kind = "custom"

    def __init__(self, inner: Tokenizer, name: str) -> None:
        if not all(callable(getattr(inner, method, None)) for method in ("encode", "decode")):
            raise ValueError(f"The tokenizer {name} must have encode(text) and decode(ids).")
        self.inner, self.name = inner, name
        self.vocab_size = getattr(inner, "vocab_size", None)
        self.eos_id = getattr(inner, "eos_id", None)

    def encode(self, text: str) -> Ids:
        try:
            ids = as_int32("its result", self.inner.encode(text))
        except Exception as error:
            raise Unencodable(f"the tokenizer {self.name} failed: {error!r}.") from error
        if ids.ndim != 1 or ((ids < 0) | (ids >= (self.vocab_size or 2**31 - 1))).any():
            raise Unencodable(f"the tokenizer {self.name} gave ids outside its vocab_size.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode([int(i) for i in ids])

    def sample_ids(self) -> list[int] | None:
        try:
            return self.encode("The 12 quick brown foxes jump, over a lazy dog.").tolist()
        except Unencodable:
            return None


def import_named(name: str) -> Any:
    """Imports "module:name", looking in the current folder last."""
    if not CODE_NAME.fullmatch(name):
        raise ValueError(f"Code is named as module:name, not {name!r}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module, _, attributes = name.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import {name}: {error}. Check it and PYTHONPATH.") from error
    return found


def load_tokenizer(
    name: TokenizerLike,
    *,
    vocab: str | os.PathLike[str] | None = None,
    extra_tokens: Sequence[str] = ("[CLS]", "[MASK]"),
) -> BaseTokenizer:
    """Returns a tokenizer with `encode` and `decode`.

    Args:
        name: "bytes"; a `vocab.json` of characters; a Hugging Face `tokenizer.json`, folder or
            hub name; a file of BPE codes, with `vocab`; "module:name"; or a `Tokenizer`.
        vocab: The vocabulary file that goes with subword-nmt or fastBPE codes.
        extra_tokens: For those, the tokens to number after the four reserved ones.
    """
    if isinstance(name, BaseTokenizer):
        return name
    if not isinstance(name, str | os.PathLike):
        return Custom(name, type(name).__name__)
    name = os.fspath(name)
    if vocab is not None:
        return Subwords(whole_text(name), whole_text(vocab), extra_tokens, name)
    if name == "bytes":
        return Bytes()
    if os.path.isfile(name):
        text = whole_text(name)
        if text.lstrip().startswith("["):
            return Characters.load(name)
        if not text.lstrip().startswith("{"):
            raise DataError(f"{name} is not JSON. If it holds BPE codes, give its --vocab too.")
    elif CODE_NAME.fullmatch(name):
        found = import_named(name)
        is_factory = isinstance(found, type) or (callable(found) and not hasattr(found, "encode"))
        return Custom(found() if is_factory else found, name)
    hugging_face.library()
    if os.path.isdir(name):
        path = os.path.join(name, "tokenizer.json")
    elif os.path.isfile(name):
        path = name
    elif name.endswith(".json") or name.startswith(("/", ".")):
        raise DataError(f"The tokenizer {name} does not exist. Check the path.")
    else:
        path = hub.download(name)
    shown = os.path.basename(name) if os.path.exists(name) else name
    return HuggingFace(whole_text(path), shown, TokenizerConfig.beside(path))


def recorded_files(record: Mapping[str, Any], systems: Systems) -> dict[str, bytes]:
    """Reads the files that a manifest's record of a tokenizer lists."""
    files = {}
    for name in map(os.path.basename, record["files"]):
        path = f"{record['folder']}/{name}"
        file = existing(systems(path), path, "The manifest lists it. Restore it.")
        files[name] = file.head(file.size)
    return files


def recorded(record: Mapping[str, Any], systems: Systems) -> BaseTokenizer | None:
    """Makes a corpus's tokenizer again. Code that a data file names is never imported."""
    for kind in (Characters, HuggingFace, Subwords):
        if kind.kind == record["kind"]:
            return kind.from_files(recorded_files(record, systems))
    return Bytes() if record["kind"] == Bytes.kind else None
