"""Hugging Face's `tokenizers`, 0.2x or 1.x, for a `tokenizer.json` or a WordPiece `vocab.txt`.

Two things make this more than a wrapper. transformers edits a `tokenizer.json` as it loads it, by
the files beside it, and the same edits are made here. And the library has no way to keep some
special tokens' names as text while it parses others. So up to three tokenizers are built from one
definition: the plain one, one in which no text spells a special token, and one in which each
special token has an alias that only we write.
"""

import dataclasses
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxlm_data.errors import DataError, optional, spell
from jaxlm_data.lazy import cached_property
from jaxlm_data.text.tokenizers.base import LITERAL, USUAL_EOS, BaseTokenizer, Ids, RawIds
from jaxlm_data.text.tokenizers.config import FLAGS, Json, TokenizerConfig, added_token, config_json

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
        version = import_library().__version__
        try:
            spec = json.loads(definition)
            if spec["model"].get("dropout"):  # first, as some versions refuse it without a remedy
                raise ValueError("it has BPE dropout, so its ids are random. Set it to null.")
            if _apply_config(spec, config):
                self.definition = json.dumps(spec, ensure_ascii=False)
            self.vocab_size = max(self._inner.get_vocab().values()) + 1
        except Exception as error:  # the library raises plain Exception
            raise DataError(
                f"{name} is not a usable tokenizer.json for tokenizers {version}: {error}"
            ) from error
        self.word_format = " {}" if "ByteLevel" in json.dumps(spec.get("pre_tokenizer")) else "{}"
        self.prepends_space = _prepends_space(spec)
        self.chat_templates = config.chat_templates
        self._name_tokens(spec, config)

    def _name_tokens(self, spec: Json, config: TokenizerConfig) -> None:
        added, find = spec["added_tokens"], self._inner.token_to_id
        self.special_tokens = {t["content"]: find(t["content"]) for t in added if t["special"]}
        defaults = {key: name for key, name in config.defaults().items() if find(name) is not None}
        self.named_tokens = defaults | config.named

        usual = USUAL_EOS & {token["content"] for token in added}
        eos = usual.pop() if len(usual) == 1 else defaults.get("eos_token")
        eos = config.named.get("eos_token") or eos
        self.eos_id = self.token_id(eos) if eos else None

        self.bos_id = _first_added_id(spec)
        self.adds_bos = self.bos_id is not None
        if not self.adds_bos and self.named_tokens.get("bos_token"):
            self.bos_id = self.token_id(self.named_tokens["bos_token"])

        pad = self.named_tokens.get("pad_token")
        self.pad_id = self.token_id(pad) if pad else (spec.get("padding") or {}).get("pad_id")

        model = spec["model"]
        unknown = find(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        self.unknown_id = None if unknown in (self.eos_id, self.bos_id) else unknown

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "HuggingFace":
        return cls(
            files["tokenizer.json"].decode(), "tokenizer.json", TokenizerConfig.from_files(files)
        )

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.json": self.definition.encode()}

    def config(self) -> Json:
        generic = {"tokenizer_class": "PreTrainedTokenizerFast"}  # which changes none of its steps
        return generic | config_json(self.named_tokens, self.chat_templates)

    @cached_property
    def _inner(self) -> "tokenizers.Tokenizer":
        return _build(self.definition)

    @cached_property
    def _for_text(self) -> "tokenizers.Tokenizer":
        """The tokenizer in which no text spells a special token."""
        spec = json.loads(self.definition)
        if _hide_special_tokens(spec):
            return _build(json.dumps(spec), names_are_text=True)
        if _is_version_0(self._inner):
            return _build(self.definition, names_are_text=True)
        return self._inner

    @cached_property
    def _with_aliases(self) -> tuple["tokenizers.Tokenizer", Ids]:
        """As `_for_text`, but with an alias for each special token; and each id's original id."""
        spec = json.loads(self.definition)
        added = spec["added_tokens"] = spec.get("added_tokens") or []
        special = [token for token in added if token["special"]]
        plain = {"special": False, "normalized": False, "single_word": False}
        aliases = [
            token | plain | {"id": i, "content": self._alias(token["content"])}
            for i, token in enumerate(special, self.vocab_size)
        ]
        _hide_special_tokens(spec)
        _fill_gaps(spec)
        spec["added_tokens"] += aliases
        inner = _build(json.dumps(spec), names_are_text=True)
        originals = np.arange(self.vocab_size + len(aliases), dtype=np.int32)
        for name, number in self.special_tokens.items():
            originals[inner.token_to_id(self._alias(name))] = number
        return inner, originals

    def _alias(self, name: str) -> str:
        return f"{LITERAL}<{self.special_tokens[name]}>"

    def _write_aliases(self, text: str) -> str:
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
            inner, originals = self._with_aliases
            again = _encode(
                inner, list(map(self._write_aliases, marked.values())), names_are_text=True
            )
            for i, ids in zip(marked, again, strict=True):
                encoded[i] = originals[ids]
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


def import_library() -> ModuleType:
    return optional("tokenizers", "tokenizers", "A Hugging Face tokenizer")


def _build(definition: str, names_are_text: bool = False) -> "tokenizers.Tokenizer":
    inner = import_library().Tokenizer.from_str(definition)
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


# A WordPiece `vocab.txt`, read as BERT reads it.


def is_word_piece(path: str, text: str) -> bool:
    is_json = text.lstrip().startswith(("{", '["', "[\n", "[ "))
    return not is_json and (path.endswith("vocab.txt") or "\n[UNK]\n" in f"\n{text}\n")


def read_word_piece(
    text: str, name: str, config: TokenizerConfig, lowercase: bool | None
) -> HuggingFace:
    """Returns the tokenizer in which a piece's id is its line, from 0."""
    vocab = {piece: i for i, piece in enumerate(text.removesuffix("\n").split("\n"))}
    unknown = config.named.get("unk_token", "[UNK]")
    if unknown not in vocab:
        raise DataError(
            f"{name} has no line {unknown}, so it is not a WordPiece vocabulary. If it goes with "
            f"BPE codes, give those as {spell('tokenizer')} and this as {spell('vocab')}."
        )
    if lowercase is None:
        lowercase = config.options.get("do_lower_case")
    if lowercase is None:
        lowercase = _is_uncased(vocab, name, has_class=bool(config.family))
    options = config.options | {"do_lower_case": lowercase}
    config = dataclasses.replace(config, options=options, family="bert")
    named = config.defaults() | config.named
    first, last = named.get("cls_token"), named.get("sep_token")
    spec: Json = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }
    if first in vocab and last in vocab:
        ends = {"cls": [first, vocab[first]], "sep": [last, vocab[last]]}
        spec["post_processor"] = {"type": "BertProcessing", **ends}
    return HuggingFace(json.dumps(spec), name, config)


def _is_uncased(vocab: dict[str, int], name: str, has_class: bool) -> bool:
    """Answers only where the pieces leave no doubt, and transformers would not do otherwise."""
    words = [piece for piece in vocab if not piece.startswith(("[", "<"))]
    is_cased = sum(word != word.lower() for word in words) > len(words) / 100
    has_accents = sum(map(_has_accent, words)) > len(words) / 100
    if is_cased and not has_class:
        return False
    if not is_cased and not has_accents:  # any capital or accent that was kept would be unknown
        return True
    raise DataError(
        f"{name} has {'capitals' if is_cased else 'accents but no capitals'}, and nothing says "
        'whether text is lowercased and loses its accents. Put {"do_lower_case": false}, or true, '
        "in a tokenizer_config.json beside it, as the model was trained."
    )


def _has_accent(word: str) -> bool:
    return "Mn" in map(unicodedata.category, unicodedata.normalize("NFD", word))


# Reading and editing a tokenizer.json, whose parsed form is a `spec`.


_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def _steps(part: Json | None) -> Iterator[Json]:
    """Yields a normalizer, pre-tokenizer or post-processor, or the members of a sequence."""
    if part and part.get("type") == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for member in part.get(key, ()):
                yield from _steps(member)
    elif part:
        yield part


def _first_added_id(spec: Json) -> int | None:
    """Returns the id that the post-processor puts before a text, if any."""
    for step in _steps(spec.get("post_processor")):
        if "cls" in step:
            return int(step["cls"][1])
        if step.get("single") and "SpecialToken" in step["single"][0]:
            return int(step["special_tokens"][step["single"][0]["SpecialToken"]["id"]]["ids"][0])
    return None


def _prepends_space(spec: Json) -> bool:
    if any(step.get("type") == "Prepend" for step in _steps(spec.get("normalizer"))):
        return True
    for step in _steps(spec.get("pre_tokenizer")):
        if step.get("type") == "Metaspace" and _scheme(step) != "never":
            return True
        if step.get("type") == "ByteLevel" and step.get("add_prefix_space"):
            return True
    return False


def _scheme(metaspace: Json) -> str:
    older = "always" if metaspace.get("add_prefix_space", True) else "never"
    return str(metaspace.get("prepend_scheme", older))


def _vocabulary(spec: Json) -> Mapping[str, int]:
    """Returns the model's own ids, without the added tokens."""
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):
        return {piece: i for i, (piece, _) in enumerate(vocab)}
    return vocab


def _hide_special_tokens(spec: Json) -> bool:
    """Renames the special tokens that a model could find in a text. Returns whether it did.

    The library's own option for this is not enough: a Unigram or WordLevel model finds them in its
    vocabulary all the same.
    """
    model, added = spec["model"], spec.get("added_tokens") or []
    names = {token["content"] for token in added if token["special"]} - {model.get("unk_token")}
    hidden = {name: f"\0\U0010ffff{i}\0" for i, name in enumerate(sorted(names))}
    if isinstance(model["vocab"], list):
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    elif model.get("type") == "WordLevel":
        model["vocab"] = {hidden.get(piece, piece): i for piece, i in model["vocab"].items()}
    else:
        return False
    for token in added:
        token["content"] = hidden.get(token["content"], token["content"])
    return True


def _fill_gaps(spec: Json) -> None:
    """Gives each unused id a piece that no text spells, so that no new token is given that id."""
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        unused = set(range(max(vocab.values(), default=0))) - set(vocab.values())
        taken = {token["id"]: token["content"] for token in spec["added_tokens"]}
        vocab.update({taken.get(i, f"\0\U0010ffff-{i}\0"): i for i in sorted(unused)})


def _apply_config(spec: Json, config: TokenizerConfig) -> bool:
    """Makes the changes that transformers makes on loading. Returns whether there were any."""
    changes = [_add_tokens(spec, config), _set_options(spec, config), _set_spaces(spec, config)]
    return any(changes)


def _update(part: Json, values: Json) -> bool:
    changed = any(part.get(key) != value for key, value in values.items())
    part.update(values)
    return changed


def _add_tokens(spec: Json, config: TokenizerConfig) -> bool:
    added = spec["added_tokens"] = spec.get("added_tokens") or []
    known = {token["content"]: token for token in added}
    changed = False
    if "added_tokens_decoder" in config.options:
        flags = [flag for flag in FLAGS if flag != "normalized" or spec.get("normalizer")]
        for token in config.added:
            if token["content"] in known:
                changed |= _update(known[token["content"]], {flag: token[flag] for flag in flags})

    named = [token for token in config.added + config.special if token["content"] not in known]
    usual = [name for name in config.defaults().values() if name not in known]
    if not named and not usual:
        return changed
    vocab = _vocabulary(spec)
    # Like transformers, this numbers new tokens in turn, whatever ids the files give them.
    free = max([len(vocab), *(token["id"] + 1 for token in added)])
    for token in named + [added_token(name, True) for name in usual if name in vocab]:
        if token["content"] not in known:
            known[token["content"]] = token | {"id": vocab.get(token["content"], free)}
            added.append(known[token["content"]])
            free = max(free, added[-1]["id"] + 1)
            changed = True
    return changed


def _set_options(spec: Json, config: TokenizerConfig) -> bool:
    options, changed = config.options, False
    if config.family in ("bert", "distilbert", "electra"):
        values = {ours: options[key] for key, ours in _BERT_OPTIONS.items() if key in options}
        for step in _steps(spec.get("normalizer")):
            if step.get("type") == "BertNormalizer":
                changed |= _update(step, values)
    space = options.get("add_prefix_space")
    if config.family in ("bart", "gpt2", "gptneox", "qwen2", "roberta") and space is not None:
        for step in _steps(spec.get("pre_tokenizer")):
            if step.get("type") == "ByteLevel":
                changed |= _update(step, {"add_prefix_space": bool(space)})
    return changed


def _set_spaces(spec: Json, config: TokenizerConfig) -> bool:
    """Follows `legacy` and `add_prefix_space`, which say where a Llama tokenizer puts a space."""
    if config.family != "llama" or config.model_type not in ("", "llama"):
        return False
    if config.options.get("add_prefix_space") is False:
        scheme = "never"
    elif config.options.get("legacy") is False:
        scheme = "first"
    else:
        return False
    before = [step.get("type") for step in _steps(spec.get("normalizer"))]
    splitter = spec.get("pre_tokenizer")
    if splitter and splitter.get("type") == "Metaspace":
        return _scheme(splitter) != scheme and _update(splitter, {"prepend_scheme": scheme})
    if splitter or before != ["Prepend", "Replace"]:
        return False
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return _update(spec, {"normalizer": None, "pre_tokenizer": metaspace})
