"""Loads a tokenizer from its name, its file, its object, or the copy that a corpus keeps.

One string may be a file, a folder, a hub name or "module:name", and one file name such as
`vocab.json` may hold several kinds of tokenizer, so the content decides. A library is imported only
once its tokenizer is chosen. A corpus's manifest may come from anyone, so it never imports code.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from jaxlm_data.corpus.corpus import Corpus
from jaxlm_data.errors import DataError, spell
from jaxlm_data.formats import manifest
from jaxlm_data.io.files import LOCAL, System, file_at
from jaxlm_data.io.finding import PathLike, look_up
from jaxlm_data.io.text import picking_apart
from jaxlm_data.text.inputs.base import whole_text
from jaxlm_data.text.tokenizers import hugging_face
from jaxlm_data.text.tokenizers.base import BaseTokenizer
from jaxlm_data.text.tokenizers.characters import Bytes, Characters
from jaxlm_data.text.tokenizers.config import (
    COMPANIONS,
    CONFIG,
    DEFINITIONS,
    TokenizerConfig,
    check_sentencepiece,
    check_tokenizer_json,
    check_word_piece,
    templates_by_name,
)
from jaxlm_data.text.tokenizers.custom import Custom, SlowTransformers, Tokenizer, named_tokens_of
from jaxlm_data.text.tokenizers.hub import download
from jaxlm_data.text.tokenizers.hugging_face import HuggingFace, is_word_piece, read_word_piece
from jaxlm_data.text.tokenizers.sentence_piece import SentencePiece
from jaxlm_data.text.tokenizers.subword import Subwords
from jaxlm_data.text.tokenizers.tik_token import Tiktoken
from jaxlm_data.text.user_code import CODE_NAME, import_named
from jaxlm_data.urls import public_name

if TYPE_CHECKING:
    import sentencepiece
    import tiktoken
    import transformers


_SENTENCEPIECE_NAME = re.compile(r".*\.(spm|model(\.v\d+)?)")


TokenizerLike = PathLike | Tokenizer | BaseTokenizer | Corpus
_ReadAsset = Callable[[str, str], bytes]  # from a corpus's folder and a file's name


def load_tokenizer(
    name: TokenizerLike,
    *,
    vocab: PathLike | None = None,
    extra_tokens: Sequence[str] = ("[CLS]", "[MASK]"),
    lowercase: bool | None = None,
) -> BaseTokenizer:
    """Loads a tokenizer from a Hugging Face hub name, a file, a folder, a corpus or another
    library's object, and gives it one interface: `encode(text)`, `decode(ids)`, `vocab_size`,
    `eos_id`, `bos_id` and `pad_id`. An id that the tokenizer does not define is None.

    `encode` returns an int32 array. It never truncates, pads or adds a BOS or EOS, and a special
    token's name in the text stays text. To get that token's id, call `token_id(name)`.

    >>> tokenizer = jd.load_tokenizer("bytes")
    >>> tokenizer.encode("Hi").tolist(), tokenizer.vocab_size, tokenizer.eos_id
    ([72, 105], 257, 256)
    >>> tokenizer.decode([72, 105, 256])
    'Hi<EOS>'
    >>> corpus = jd.tokenize(["abc", "cab"], "characters", eos="none")
    >>> jd.load_tokenizer(corpus).decode(corpus.document(1))
    'cab'

    Args:
        name: One of these.

            - "bytes", for UTF-8 bytes, with 256 as the EOS.
            - A Hugging Face `tokenizer.json`, a SentencePiece `.model` or a WordPiece `vocab.txt`;
              or the folder or hub name of one, such as "openai-community/gpt2". A hub name may
              end in "@" and a revision, which is a branch, a tag or a commit.
            - A folder that `prepare` wrote, or a `Corpus` from `prepare` or `tokenize` or a view of
              one, for the tokenizer that made it.
            - A `vocab.json` that lists characters.
            - A file of subword-nmt or fastBPE codes, with `vocab`.
            - An object of transformers, tokenizers, sentencepiece or tiktoken, or your own
              `Tokenizer`; or "module:name" to import such an object, or a function that makes one.
        vocab: The vocabulary file that goes with subword-nmt or fastBPE codes.
        extra_tokens: With `vocab`, special tokens to number after <PAD>, <GO>, <EOS> and <UNK>.
        lowercase: For a WordPiece `vocab.txt`, whether it is uncased. By default, that is what a
            `tokenizer_config.json` beside it says, or else what its pieces show.

    Raises:
        DataError: The file is missing or invalid, the hub does not give the tokenizer, the corpus
            does not keep it, or its class is one whose ids only transformers can give.
        ValueError: "module:name" cannot be imported, the object lacks `encode` or `decode`, or
            `lowercase` is given for another kind of tokenizer.
        ImportError: The tokenizer needs an optional package that is not installed.
    """
    if isinstance(name, str | os.PathLike):
        name = os.fspath(name)
        if vocab is None and name != "bytes" and not _names_code(name):
            return _from_file(name, lowercase)
    _refuse_lowercase(lowercase, name if isinstance(name, str) else type(name).__name__)
    if isinstance(name, BaseTokenizer):
        return name
    if isinstance(name, Corpus):
        return _require_kept(tokenizer_of(name), name.tokenizer, "The corpus")
    if not isinstance(name, str):
        return _from_object(name, type(name).__name__)
    if vocab is not None:
        return Subwords(whole_text(name), whole_text(vocab), extra_tokens, name)
    if name == "bytes":
        return Bytes()
    found = import_named(name)
    is_factory = isinstance(found, type) or (callable(found) and not hasattr(found, "encode"))
    return _from_object(found() if is_factory else found, name)


def _from_object(thing: Tokenizer, name: str) -> BaseTokenizer:
    """Goes by the package that defines `encode`, so a subclass with its own is a `Custom`."""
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


def _from_transformers(thing: transformers.PreTrainedTokenizerBase, name: str) -> BaseTokenizer:
    source = str(thing.name_or_path)
    name = (os.path.basename(source) if os.path.exists(source) else source) or name
    definition = None
    with contextlib.suppress(Exception):  # it has no such backend, or one with parts in Python
        definition = thing.backend_tokenizer.to_str()
    if definition is None:
        return SlowTransformers(thing, name)
    config = TokenizerConfig(
        named=named_tokens_of(thing), chat_templates=templates_by_name(thing.chat_template)
    )
    return HuggingFace(definition, name, config)


def _names_code(name: str) -> bool:
    return bool(CODE_NAME.fullmatch(name)) and not os.path.isfile(name)


def _refuse_lowercase(lowercase: bool | None, name: str) -> None:
    if lowercase is not None:
        raise ValueError(
            f"lowercase= is for a WordPiece vocab.txt, not for {public_name(name)}. Leave it out."
        )


def _from_file(name: str, lowercase: bool | None) -> BaseTokenizer:
    if kept := _from_corpus_folder(name):
        _refuse_lowercase(lowercase, name)
        return kept
    path = _find_definition(name)
    shown = os.path.basename(name) if os.path.exists(name) else name
    if _SENTENCEPIECE_NAME.fullmatch(path):
        _refuse_lowercase(lowercase, name)
        check_sentencepiece(name, config := TokenizerConfig.beside(path))
        return SentencePiece(Path(path).read_bytes(), shown, config)
    text = whole_text(path)
    if is_word_piece(path, text):
        check_word_piece(name, config := TokenizerConfig.beside(path))
        return read_word_piece(text, shown, config, lowercase)
    _refuse_lowercase(lowercase, name)
    if text.lstrip().startswith("["):
        return Characters.load(path)
    if not text.lstrip().startswith("{"):
        raise DataError(
            f"{path} is not JSON. If it holds BPE codes, give its {spell('vocab')} too."
        )
    config = TokenizerConfig.beside(path)
    if path != name:  # whoever names this file wants its ids, whatever the class would do
        check_tokenizer_json(name, config)
    return HuggingFace(text, shown, config)


def _from_corpus_folder(name: str) -> BaseTokenizer | None:
    """Returns the tokenizer of a folder of ours, given that folder or a file of the tokenizer."""
    folder, file = (name, None) if os.path.isdir(name) else os.path.split(name)
    return _kept_in(os.path.abspath(folder), file, LOCAL) if os.path.exists(name) else None


def _kept_in(folder: str, file: str | None, system: System) -> BaseTokenizer | None:
    record = (manifest.read(system, folder) or {}).get("tokenizer")
    if not record or file not in (None, *record["files"]):
        return None
    kept = _load_recorded(
        record | {"folder": folder}, functools.partial(manifest.read_asset, system)
    )
    return _require_kept(kept, record, folder)


def _require_kept(
    kept: BaseTokenizer | None, record: Mapping[str, Any] | None, whose: str
) -> BaseTokenizer:
    if record is None:
        raise DataError(f"{whose} does not record its tokenizer. Name the tokenizer itself.")
    if kept is None:
        raise DataError(
            f"{whose} was made by the tokenizer {record.get('name')}, which is code and is not "
            "kept there. Pass that object itself."
        )
    return kept


def load_remote(url: str) -> BaseTokenizer:
    """Loads a tokenizer's file or folder from a URL, to show or find text with.

    That is not enough for `prepare`, since a folder of further chat templates is not fetched.
    """
    system, name = look_up(url)
    named = file_at(system, name, may_be_folder=True)
    folder, file = posixpath.split(name) if named else (name, None)
    if kept := _kept_in(folder, file, system):
        return kept
    usual = (file_at(system, f"{folder}/{each}") for each in DEFINITIONS)
    if not (definition := named or next(filter(None, usual), None)):
        raise DataError(f"{name} is no tokenizer, nor a folder with one. Give its own file.")
    beside = [file_at(system, f"{folder}/{each}") for each in COMPANIONS if "*" not in each]
    with tempfile.TemporaryDirectory() as copy:
        for each in filter(None, [definition, *beside]):
            with open(Path(copy, posixpath.basename(each.path)), "wb") as opened:
                opened.writelines(each.chunks())
        try:
            return _from_file(os.path.join(copy, file) if file else copy, None)
        except DataError as error:
            raise DataError(str(error).replace(copy, folder)) from error


def _find_definition(name: str) -> str:
    """Returns the file that defines a tokenizer, given that file, its folder or its hub name."""
    if "://" in name:
        raise DataError(
            f"{public_name(name)} is a URL, but a tokenizer must be local. Download it."
        )
    if os.path.isfile(name):
        return name
    if os.path.isdir(name):
        usual = [Path(name, file) for file in DEFINITIONS if Path(name, file).is_file()]
        found = usual[:1] or list(Path(name).glob("*.model"))
        if len(found) != 1:
            raise DataError(
                f"{name} has no tokenizer.json, vocab.txt or single SentencePiece .model. Give "
                "the tokenizer's own file."
            )
        return str(found[0])
    if name == "characters":
        raise ValueError(
            "Only prepare and tokenize take 'characters', as they build it from their text. Give "
            "the vocab.json in the corpus's folder, or call jd.Characters.from_text(text)."
        )
    if name.endswith((".json", ".model", ".txt")) or name.startswith(("/", ".")):
        raise DataError(f"The tokenizer {name} does not exist. Check the path.")
    hugging_face.import_library()  # before a download that would be of no use
    return download(name)


def tokenizer_of(corpus: Corpus) -> BaseTokenizer | None:
    """Returns the tokenizer that made a corpus, or None if that is unknown or was not kept."""
    store, record = corpus.store, corpus.tokenizer
    if store.kept_tokenizer and store.kept_tokenizer.loaded:
        return store.kept_tokenizer.loaded
    return None if record is None else _load_recorded(record, store.read_asset)


def recorded_files(record: Mapping[str, Any], read: _ReadAsset) -> dict[str, bytes]:
    """Reads the files that a manifest's record of a tokenizer lists."""
    return {name: read(record["folder"], name) for name in map(os.path.basename, record["files"])}


def _load_recorded(record: Mapping[str, Any], read: _ReadAsset) -> BaseTokenizer | None:
    """Makes a corpus's tokenizer again. Code that a data file names is never imported."""
    home = public_name(record["folder"] or "memory")
    for kind in (Characters, HuggingFace, SentencePiece, Subwords, Tiktoken):
        if kind.kind == record["kind"]:
            with picking_apart(f"The tokenizer in {home}", "Restore its files."):
                tokenizer = kind.from_files(recorded_files(record, read))
            if tokenizer.config() is not None and CONFIG not in record["files"]:
                _set_bos_and_eos(tokenizer, record)
            return tokenizer
    return Bytes() if record["kind"] == Bytes.kind else None


def _set_bos_and_eos(tokenizer: BaseTokenizer, record: Mapping[str, Any]) -> None:
    """For a folder that has no config: takes them from its manifest, rather than guess them."""
    named = {key: name for key, name in tokenizer.named_tokens.items() if key != "eos_token"}
    eos, bos = record.get("eos_id"), record.get("bos_id")
    tokenizer.eos_id = eos if isinstance(eos, int) else None
    if tokenizer.eos_id is not None:
        (named["eos_token"],) = tokenizer.pieces([tokenizer.eos_id])
    if isinstance(bos, int):
        tokenizer.bos_id, tokenizer.adds_bos = bos, True
        (named["bos_token"],) = tokenizer.pieces([bos])
    tokenizer.named_tokens = named


def files_to_keep(tokenizer: BaseTokenizer) -> dict[str, bytes]:
    """Returns the files to keep beside a corpus, from which `tokenizer_of` makes it again."""
    config = tokenizer.config()
    return tokenizer.files() | (
        {} if config is None else {CONFIG: json.dumps(config, indent=1).encode()}
    )
