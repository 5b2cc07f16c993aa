"""The tokenizers that need no library: one id for each byte, or for each character.

Graphcore's data sets, which are text files with a list of their characters, are loaded here too.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxlm_data.corpus.corpus import Corpus, corpus_of_tokens
from jaxlm_data.errors import DataError
from jaxlm_data.io.atomic import atomic
from jaxlm_data.io.finding import PathLike
from jaxlm_data.io.text import parse_json
from jaxlm_data.text.inputs.base import whole_text
from jaxlm_data.text.tokenizers.base import BaseTokenizer, Ids, Unencodable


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


class Characters(BaseTokenizer):
    """A character-level tokenizer, in which each character's id is its index in `vocab`. It has no
    special tokens, so give `prepare` and `tokenize` an `eos`, or `eos="none"`.

    >>> characters = jd.Characters("abc")
    >>> characters.encode("cab").tolist(), characters.vocab_size
    ([2, 0, 1], 3)

    Args:
        vocab: The characters, in the order of their ids: a string, or a list of single characters.

    Attributes:
        vocab: The characters, as a list.
        vocab_size: Their number.

    Raises:
        ValueError: `vocab` is empty, repeats a character, or has an item that is not one character.
    """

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
    def from_text(cls, text: str | Iterable[str]) -> Characters:
        """Builds a tokenizer from the distinct characters of some text, numbered in sorted order.

        >>> jd.Characters.from_text(["hello", "hole"]).vocab
        ['e', 'h', 'l', 'o']

        Args:
            text: One string, or an iterable of strings, such as an open file.

        Raises:
            ValueError: The text is empty.
        """
        seen: set[str] = set()
        for part in [text] if isinstance(text, str) else text:
            seen.update(part)
        return cls(sorted(seen))

    @classmethod
    def load(cls, path: PathLike) -> Characters:
        """Reads a tokenizer from a `vocab.json` file, which holds a JSON list of characters.

        >>> jd.Characters("abc").save("vocab.json")
        >>> jd.Characters.load("vocab.json").vocab
        ['a', 'b', 'c']

        Args:
            path: The local file.

        Raises:
            DataError: The file is missing, or is not a JSON list of distinct characters.
        """
        vocab = parse_json(whole_text(path), path, "Write it as a JSON list of characters.", list)
        try:
            return cls(vocab)
        except ValueError as error:
            raise DataError(f"{path} must be a JSON list of characters: {error}") from error

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Characters:
        """Rebuilds a tokenizer from what its `files` method returned."""
        return cls(json.loads(files["vocab.json"]))

    def files(self) -> dict[str, bytes]:
        """Returns the files that `prepare` stores beside a corpus, as bytes by file name."""
        return {"vocab.json": json.dumps(self.vocab).encode()}

    def save(self, path: PathLike) -> None:
        """Writes the vocabulary as a JSON list, which `load` and `load_tokenizer` read.

        >>> jd.Characters("abc").save("vocab.json")
        >>> jd.load_tokenizer("vocab.json").decode([2, 0, 1])
        'cab'

        Args:
            path: The local file to write or replace.

        Raises:
            OSError: The file cannot be written.
        """
        with atomic(Path(path)) as temporary:
            temporary.write_bytes(self.files()["vocab.json"])

    def encode(self, text: str) -> Ids:
        """Returns the id of each character of a text, as an int32 array.

        >>> jd.Characters("abc").encode("cab")
        array([2, 0, 1], dtype=int32)

        Args:
            text: The text to encode.

        Raises:
            DataError: A character is not in the vocabulary. The message gives its line and column.
        """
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
        """Returns the text of some ids. An id outside the vocabulary appears as in "<7>".

        >>> jd.Characters("abc").decode([2, 0, 7])
        'ca<7>'

        Args:
            ids: A list or an array of ids.
        """
        return "".join(self.vocab[i] if 0 <= i < len(self.vocab) else f"<{i}>" for i in ids)


def load_graphcore(folder: PathLike, **parts: PathLike) -> tuple[dict[str, Corpus], Characters]:
    """Loads a character-level data set in Graphcore's layout: a folder with a `vocab.json`, and a
    text file for each split. Each split is tokenized into a `Corpus` in memory.

    >>> import pathlib
    >>> folder = pathlib.Path("data")
    >>> folder.mkdir()
    >>> jd.Characters("abc").save(folder / "vocab.json")
    >>> _ = (folder / "train.txt").write_text("cabba")
    >>> corpora, characters = jd.load_graphcore(folder)
    >>> corpora["train"][:].tolist(), characters.vocab_size
    ([2, 0, 1, 1, 0], 3)

    Args:
        folder: The data set's local folder.
        **parts: Each split's file in the folder, as in `train="wiki.train.raw"`. By default, each
            `.txt` file is a split, with the file's stem as its name.

    Returns:
        A dict of each split's corpus by name, and the `Characters` tokenizer. The corpora have no
        document boundaries.

    Raises:
        DataError: `vocab.json` or a text file is missing or invalid, or a text has a character
            that is not in the vocabulary.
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
