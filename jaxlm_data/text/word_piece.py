"""A WordPiece `vocab.txt`, read as BERT reads it."""

import dataclasses
import json
import unicodedata

from jaxlm_data.errors import DataError
from jaxlm_data.text.hugging_face import HuggingFace
from jaxlm_data.text.tokenizer_config import Json, TokenizerConfig


def is_word_piece(path: str, text: str) -> bool:
    is_json = text.lstrip().startswith(("{", '["', "[\n", "[ "))
    return not is_json and (path.endswith("vocab.txt") or "\n[UNK]\n" in f"\n{text}\n")


def word_piece(
    text: str, name: str, config: TokenizerConfig, lowercase: bool | None
) -> HuggingFace:
    """Returns the tokenizer in which a piece's id is its line, from 0."""
    vocab = {piece: i for i, piece in enumerate(text.removesuffix("\n").split("\n"))}
    unknown = config.named.get("unk_token", "[UNK]")
    if unknown not in vocab:
        raise DataError(
            f"{name} has no line {unknown}, so it is not a WordPiece vocabulary. If it goes with "
            "BPE codes, give those as --tokenizer and this as --vocab."
        )
    if lowercase is None:
        lowercase = config.options.get("do_lower_case")
    if lowercase is None:
        lowercase = _is_uncased(vocab, name, has_class=bool(config.family))
    options = config.options | {"do_lower_case": lowercase}
    config = dataclasses.replace(config, options=options, family="bert")
    named = config.defaults() | config.named
    first, last = named.get("cls_token"), named.get("sep_token")
    parts: Json = {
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
        parts["post_processor"] = {"type": "BertProcessing", **ends}
    return HuggingFace(json.dumps(parts), name, config)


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
