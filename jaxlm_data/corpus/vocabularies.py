"""Whether the tokenizers that made some corpora give each id the same meaning.

Their files cannot simply be compared: a chat model's tokenizer adds a few tokens to its base
model's, and tiktoken, SentencePiece and Hugging Face each spell one vocabulary differently. So
where the manifests' digests differ, each kept vocabulary is read as the bytes of every id.
"""

import base64
import functools
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.corpus.store import Store
from jaxlm_data.errors import DataError
from jaxlm_data.formats.records.example import wire_fields
from jaxlm_data.io.text import picking_apart

Vocabulary = dict[int, bytes]

_TAGS = "labels.json"
# Ids that a base model sets aside, and that its later versions give names to.
_RESERVED = re.compile(rb"(?i)[<\[]\|?(reserved|unused|control_|special_|dummy_)[a-z_]*\d+\|?[>\]]")
# Byte-level BPE writes each unprintable byte as a character from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_LEVEL = dict(enumerate(_UNPRINTABLE, 256))


class _Corpus(Protocol):
    """What is needed of a `Corpus`, which imports this module to check its own folders."""

    store: Store


def check_same_meaning(corpora: Iterable[tuple[str, _Corpus]]) -> None:
    """Raises `DataError` if the tokenizers that some corpora record disagree on an id, or their
    tags do. Folders are also refused if they cannot be shown to agree, but a corpus in memory is
    not: its maker has the tokenizer at hand, which may well be a wrapper of the other.

    Args:
        corpora: Each with what a message should call it.
    """
    distinct: dict[str, tuple[str, Mapping[str, Any], Store]] = {}
    tagged: dict[str, tuple[Mapping[str, Any], Store]] = {}
    for name, corpus in corpora:
        for record in corpus.store.tokenizers:
            home = record["folder"] or "in memory"
            where = f"{name} ({home})" if name else home
            if _TAGS in record.get("files", ()):
                tagged[record["folder"] or where] = record, corpus.store
            key = f"{record.get('digest')} {record.get('sample_ids')}"
            is_new = key not in distinct or not distinct[key][1]["folder"]
            if is_new and (record["folder"] or record["kind"] in _KINDS):
                maker = f"{where} by the tokenizer {record.get('name')!r}"
                distinct[key] = maker, record, corpus.store
    _check_same_tags(tagged)
    if len(distinct) < 2:
        return
    vocabularies = {maker: _vocabulary(each, store) for maker, each, store in distinct.values()}
    if opaque := [maker for maker, tokens in vocabularies.items() if tokens is None]:
        if not _agree_on_what_they_record([r for _, r, _ in distinct.values() if r["folder"]]):
            other = next(maker for maker in vocabularies if maker != opaque[0])
            raise _refusal(opaque[0], other, "The first keeps no vocabulary to show them alike")
        return
    known: dict[int, tuple[bytes, str]] = {}
    for maker, tokens in vocabularies.items():
        for number, token in (tokens or {}).items():
            first, first_maker = known.setdefault(number, (token, maker))
            if first != token:
                meanings = f"{repr(first)[1:60]} in one and {repr(token)[1:60]} in the other"
                raise _refusal(first_maker, maker, f"Id {number} is {meanings}")


def _check_same_tags(tagged: Mapping[str, tuple[Mapping[str, Any], Store]]) -> None:
    """A job numbers the tags that it finds, so one more kind of span shifts the others' ids."""
    if len(tagged) < 2:
        return
    tags = {
        store.read_asset(record["folder"], _TAGS): where
        for where, (record, store) in tagged.items()
    }
    if len(tags) > 1:
        first, second, *_ = tags.values()
        raise DataError(
            f"The tags of {first} and {second} have different ids in their {_TAGS}. Prepare both "
            "with the same labels=, which lists every kind of span. Or, to join them on purpose, "
            f"{how_to_ignore('tokenizer')}."
        )


def _agree_on_what_they_record(records: list[Mapping[str, Any]]) -> bool:
    """A user's own tokenizer is known by the ids of a fixed text, or in older folders by name."""
    samples = {str(record["sample_ids"]) for record in records if record.get("sample_ids")}
    all_sampled = all(record.get("sample_ids") for record in records)
    return len(samples) <= 1 and (all_sampled or len({r.get("digest") for r in records}) == 1)


def _refusal(one: str, other: str, cause: str) -> DataError:
    return DataError(
        f"The ids of {one} cannot be joined with those of {other}. {cause}. Prepare both with one "
        f"tokenizer. Or, to join them on purpose, {how_to_ignore('tokenizer')}."
    )


def _vocabulary(record: Mapping[str, Any], store: Store) -> Vocabulary | None:
    """Returns None for a kind of tokenizer whose vocabulary is not kept."""

    def read(name: str) -> bytes:
        folder, is_kept = record["folder"], name in map(posixpath.basename, record["files"])
        return store.read_asset(folder, name) if is_kept else b""

    if record["kind"] not in _KINDS:
        return None
    parse, names = _KINDS[record["kind"]]
    files = tuple(map(read, names))
    with picking_apart(f"{record['folder']}/{''.join(names[:1])}", "Restore it."):
        return _parse(parse, files)


@functools.lru_cache(maxsize=4)  # a mixture asks again for what its sources have asked
def _parse(parse: Callable[..., Vocabulary], files: tuple[bytes, ...]) -> Vocabulary:
    return {i: token for i, token in parse(*files).items() if not _RESERVED.fullmatch(token)}


def _number_tokens(tokens: Iterable[str], first: int = 0) -> Vocabulary:
    return {i: _utf8(token) for i, token in enumerate(tokens, first)}


def _utf8(token: str) -> bytes:
    return token.encode(errors="surrogatepass")


def _bytes() -> Vocabulary:
    return {i: bytes([i]) for i in range(256)} | {256: b"<EOS>"}


def _characters(vocab: bytes) -> Vocabulary:
    return _number_tokens(json.loads(vocab))


def _hugging_face(definition: bytes) -> Vocabulary:
    parts = json.loads(definition)
    vocab = parts["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram's pieces, with their scores
        vocab = {piece: i for i, (piece, _) in enumerate(vocab)}
    tokens = {i: _utf8(piece) for piece, i in vocab.items()}
    if '"ByteLevel"' in json.dumps([parts.get("pre_tokenizer"), parts.get("decoder")]):
        unescaped = ((i, piece.translate(_BYTE_LEVEL)) for piece, i in vocab.items())
        tokens |= {i: piece.encode("latin-1") for i, piece in unescaped if max(piece + " ") < "Ā"}
    return tokens | {each["id"]: _utf8(each["content"]) for each in parts.get("added_tokens", ())}


def _tiktoken(definition: bytes) -> Vocabulary:
    parts = json.loads(definition)
    tokens = {i: base64.b64decode(piece) for piece, i in parts["ranks"].items()}
    return tokens | {i: _utf8(name) for name, i in parts["special_tokens"].items()}


def _sentence_piece(model: bytes, added: bytes) -> Vocabulary:
    first_field = 1  # the number of the model's pieces, and of the text of each
    pieces = [value for number, value in wire_fields(model) if number == first_field]
    if not pieces:
        raise ValueError("it has no pieces")
    tokens = {i: dict(wire_fields(piece))[first_field] for i, piece in enumerate(pieces)}
    return tokens | _number_tokens(
        (each["content"] for each in json.loads(added or "[]")), len(pieces)
    )


def _subwords(sources: bytes) -> Vocabulary:
    """Leaves out the four reserved tokens, which are the same in every such vocabulary."""
    parts = json.loads(sources)
    listed = [line.split()[0] for line in parts["vocab"].split("\n") if line.strip()]
    extra = [token for token in parts["extra_tokens"] if token not in listed]
    return _number_tokens([*extra, *listed], first=4)


_KINDS: dict[str, tuple[Callable[..., Vocabulary], tuple[str, ...]]] = {
    "bytes": (_bytes, ()),
    "characters": (_characters, ("vocab.json",)),
    "huggingface": (_hugging_face, ("tokenizer.json",)),
    "tiktoken": (_tiktoken, ("tiktoken.json",)),
    "sentencepiece": (_sentence_piece, ("tokenizer.model", "sentencepiece_added.json")),
    "subword": (_subwords, ("subwords.json",)),
}
