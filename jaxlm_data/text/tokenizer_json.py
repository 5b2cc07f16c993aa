"""Reading and editing the parts of a tokenizer.json."""

from collections.abc import Iterator, Mapping

from jaxlm_data.text.tokenizer_config import FLAGS, Json, TokenizerConfig, added_token

_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def steps(part: Json | None) -> Iterator[Json]:
    """Yields a normalizer, pre-tokenizer or post-processor, or the members of a sequence."""
    if part and part.get("type") == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for member in part.get(key, ()):
                yield from steps(member)
    elif part:
        yield part


def first_added_id(parts: Json) -> int | None:
    """Returns the id that the post-processor puts before a text, if any."""
    for step in steps(parts.get("post_processor")):
        if "cls" in step:
            return int(step["cls"][1])
        if step.get("single") and "SpecialToken" in step["single"][0]:
            return int(step["special_tokens"][step["single"][0]["SpecialToken"]["id"]]["ids"][0])
    return None


def prepends_space(parts: Json) -> bool:
    if any(step.get("type") == "Prepend" for step in steps(parts.get("normalizer"))):
        return True
    for step in steps(parts.get("pre_tokenizer")):
        if step.get("type") == "Metaspace" and _scheme(step) != "never":
            return True
        if step.get("type") == "ByteLevel" and step.get("add_prefix_space"):
            return True
    return False


def _scheme(metaspace: Json) -> str:
    older = "always" if metaspace.get("add_prefix_space", True) else "never"
    return str(metaspace.get("prepend_scheme", older))


def vocabulary(parts: Json) -> Mapping[str, int]:
    """Returns the model's own ids, without the added tokens."""
    vocab = parts["model"]["vocab"]
    if isinstance(vocab, list):
        return {piece: i for i, (piece, _) in enumerate(vocab)}
    return vocab


def hide_special_tokens(parts: Json) -> bool:
    """Renames the special tokens that a model could find in a text. Returns whether it did.

    The library's own option for this is not enough: a Unigram or WordLevel model finds them in its
    vocabulary all the same.
    """
    model, added = parts["model"], parts.get("added_tokens") or []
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


def fill_gaps(parts: Json) -> None:
    """Gives each unused id a piece that no text spells, so that no new token is given that id."""
    vocab = parts["model"]["vocab"]
    if isinstance(vocab, dict):
        unused = set(range(max(vocab.values(), default=0))) - set(vocab.values())
        taken = {token["id"]: token["content"] for token in parts["added_tokens"]}
        vocab.update({taken.get(i, f"\0\U0010ffff-{i}\0"): i for i in sorted(unused)})


def apply_config(parts: Json, config: TokenizerConfig) -> bool:
    """Makes the changes that transformers makes on loading. Returns whether there were any."""
    changes = [_add_tokens(parts, config), _set_options(parts, config), _set_spaces(parts, config)]
    return any(changes)


def _update(part: Json, values: Json) -> bool:
    changed = any(part.get(key) != value for key, value in values.items())
    part.update(values)
    return changed


def _add_tokens(parts: Json, config: TokenizerConfig) -> bool:
    added = parts["added_tokens"] = parts.get("added_tokens") or []
    known = {token["content"]: token for token in added}
    changed = False
    if "added_tokens_decoder" in config.options:
        flags = [flag for flag in FLAGS if flag != "normalized" or parts.get("normalizer")]
        for token in config.added:
            if token["content"] in known:
                changed |= _update(known[token["content"]], {flag: token[flag] for flag in flags})

    named = [token for token in config.added + config.special if token["content"] not in known]
    usual = [name for name in config.defaults().values() if name not in known]
    if not named and not usual:
        return changed
    vocab = vocabulary(parts)
    # Like transformers, this numbers new tokens in turn, whatever ids the files give them.
    free = max([len(vocab), *(token["id"] + 1 for token in added)])
    for token in named + [added_token(name, True) for name in usual if name in vocab]:
        if token["content"] not in known:
            known[token["content"]] = token | {"id": vocab.get(token["content"], free)}
            added.append(known[token["content"]])
            free = max(free, added[-1]["id"] + 1)
            changed = True
    return changed


def _set_options(parts: Json, config: TokenizerConfig) -> bool:
    options, changed = config.options, False
    if config.family in ("bert", "distilbert", "electra"):
        values = {ours: options[key] for key, ours in _BERT_OPTIONS.items() if key in options}
        for step in steps(parts.get("normalizer")):
            if step.get("type") == "BertNormalizer":
                changed |= _update(step, values)
    space = options.get("add_prefix_space")
    if config.family in ("bart", "gpt2", "gptneox", "qwen2", "roberta") and space is not None:
        for step in steps(parts.get("pre_tokenizer")):
            if step.get("type") == "ByteLevel":
                changed |= _update(step, {"add_prefix_space": bool(space)})
    return changed


def _set_spaces(parts: Json, config: TokenizerConfig) -> bool:
    """Follows `legacy` and `add_prefix_space`, which say where a Llama tokenizer puts a space."""
    if config.family != "llama" or config.model_type not in ("", "llama"):
        return False
    if config.options.get("add_prefix_space") is False:
        scheme = "never"
    elif config.options.get("legacy") is False:
        scheme = "first"
    else:
        return False
    before = [step.get("type") for step in steps(parts.get("normalizer"))]
    splitter = parts.get("pre_tokenizer")
    if splitter and splitter.get("type") == "Metaspace":
        return _scheme(splitter) != scheme and _update(splitter, {"prepend_scheme": scheme})
    if splitter or before != ["Prepend", "Replace"]:
        return False
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return _update(parts, {"normalizer": None, "pre_tokenizer": metaspace})
