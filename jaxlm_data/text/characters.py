"""One id a character, and Graphcore's character data sets."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxlm_data.corpus.corpus import Corpus, corpus_of_tokens
from jaxlm_data.errors import DataError
from jaxlm_data.io.atomic import atomic
from jaxlm_data.text.base import BaseTokenizer, Ids, Unencodable
from jaxlm_data.text.inputs import whole_text


class Characters(BaseTokenizer):
    """A tokenizer in which a character's id is its place in `vocab`."""

    kind = name = "characters"

    def __init__(self, vocab: Iterable[str]) -> None:
        self.vocab = list(vocab)
        rule = "A vocabulary must list distinct single characters"
        if not self.vocab:
            raise ValueError(f"{rule}, but it is empty.")
        for item in self.vocab:
            if not isinstance(item, str) or len(item) != 1:
                raise ValueError(f"{rule}, but it has {item!r}.")
        if len(set(self.vocab)) < len(self.vocab):
            raise ValueError(f"{rule}, but it repeats one.")
        self.vocab_size = len(self.vocab)
        self.word_format = "{} " if " " in self.vocab else "{}"
        points = [ord(character) for character in self.vocab]
        self._ids = np.full(max(points) + 2, -1, np.int32)
        self._ids[points] = np.arange(len(points))

    @classmethod
    def from_text(cls, text: str | Iterable[str]) -> "Characters":
        """Numbers the distinct characters of one or more texts, in sorted order."""
        seen: set[str] = set()
        for part in [text] if isinstance(text, str) else text:
            seen.update(part)
        return cls(sorted(seen))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Characters":
        """Reads a `vocab.json`: a JSON list of characters."""
        text = whole_text(path)
        try:
            vocab = json.loads(text)
            if not isinstance(vocab, list):
                raise ValueError("it is not a list")
            return cls(vocab)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} must be a JSON list of characters: {error}") from error

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Characters":
        return cls(json.loads(files["vocab.json"]))

    def files(self) -> dict[str, bytes]:
        return {"vocab.json": json.dumps(self.vocab).encode()}

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic(Path(path)) as temporary:
            temporary.write_bytes(self.files()["vocab.json"])

    def encode(self, text: str) -> Ids:
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        ids = self._ids.take(points, mode="clip")
        if (ids < 0).any():
            at = int(ids.argmin())
            line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
            raise Unencodable(
                f"the character {text[at]!r} (U+{ord(text[at]):04X}), at line {line}, column "
                f"{column} of the text, is not in the vocabulary. Add it, or clean the text."
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.vocab[i] if 0 <= i < len(self.vocab) else f"<{i}>" for i in ids)


def load_graphcore(
    folder: str | os.PathLike[str], **parts: str | os.PathLike[str]
) -> tuple[dict[str, Corpus], Characters]:
    """Returns a corpus for each part of a data set, by name, and the tokenizer in `vocab.json`.

    Args:
        folder: The data set's folder.
        parts: Each part's file in it, as in `train="wiki.train.raw"`. By default, each `.txt`.
    """
    tokenizer = Characters.load(Path(folder, "vocab.json"))
    paths = {name: Path(folder, file) for name, file in parts.items()}
    paths = paths or {path.stem: path for path in sorted(Path(folder).glob("[!.]*.txt"))}
    if not paths:
        raise DataError(
            f"{folder} holds no .txt files. Give a folder with train.txt in it, or name each "
            "part's file, as in train='wiki.train.raw'."
        )
    corpora = {}
    for name, path in paths.items():
        text = whole_text(path, keep_newlines="\r" in tokenizer.vocab)
        try:
            corpora[name] = corpus_of_tokens(tokenizer.encode(text))
        except Unencodable as error:
            raise DataError(f"{path}: {error}") from error
    return corpora, tokenizer
